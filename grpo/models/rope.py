"""LongRoPE, whose rotary frequencies depend on the length of what the model is given.

Past a switch, transformers encodes every position of a sequence anew, with other frequencies. So a token is sampled
and scored with the frequencies of its own context: no pass, and no cache, serves contexts on both sides.

Dynamic NTK scaling changes only past `max_position_embeddings`, which no run reaches.
"""

from typing import Any


def rope_switch(config: Any) -> int | None:
    """The longest context that gets the short frequencies; None if the model has only one set."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [one for one in rope.values() if isinstance(one, dict)]
    for parameters in (rope, *by_layer_type):
        if parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None
