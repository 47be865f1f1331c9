"""The tokens that end a response, in a run and in the model that it saves."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig


def stop_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """Every id that ends a response. Chat models often have one for a turn and one for a document, in other files."""
    holders = (tokenizer, getattr(model, "generation_config", None), model.config.get_text_config())
    return {token for holder in holders for token in eos_ids(holder)}


def eos_ids(holder: Any) -> list[int]:
    """The EOS ids of a tokenizer or a config, which may name none, one or several."""
    found = getattr(holder, "eos_token_id", None)
    return [found] if isinstance(found, int) else list(found or [])


def generation_config_as_trained(model: Any, tokenizer: Any, settings: Mapping[str, Any]) -> GenerationConfig:
    """The model's generation config, with every token that ended responses. `settings` are a run's, as JSON values.

    A stop string counts if it is one token. A longer one is left out, since `generate` would then demand a tokenizer.
    """
    rollout = settings.get("rollout", {})
    stops = stop_token_ids(model, tokenizer) | set(rollout.get("stop_token_ids", []))
    for text in rollout.get("stop_strings", []):
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) == 1 and text in tokenizer.decode(ids):
            stops.update(ids)
    config = copy.deepcopy(model.generation_config)
    own = eos_ids(config)
    if stops != set(own):
        config.eos_token_id = [*own, *sorted(stops - set(own))]
        config._from_model_config = False  # or it could be made again from config.json
    return config
