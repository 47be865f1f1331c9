"""The tokens that end a model's response, as its files have them before any weights load."""

import json
from pathlib import Path
from types import SimpleNamespace

from grpo.models.base_record import find_file
from grpo.models.source import ModelSource
from grpo.models.stops import eos_ids

_FILE = "generation_config.json"


def declared_stop_ids(source: ModelSource) -> set[int]:
    """What `stop_token_ids` will give once the model is loaded, less any id that the tokenizer does not have."""
    holders = [source.tokenizer, source.config.get_text_config()]
    of_adapter = find_file(source.model, _FILE, source.revision) if source.adapter else None
    file = of_adapter or find_file(source.base, _FILE, source.base_revision)
    if file:
        holders.append(SimpleNamespace(**json.loads(Path(file).read_bytes())))
    return {token for holder in holders for token in eos_ids(holder) if 0 <= token < len(source.tokenizer)}
