"""Puts a saved adapter on a sequence classifier: a reward model's adapter, or a language model's under a new head."""

import copy
import re
from typing import Any

import peft
from torch import Tensor

from grpo.models.adapters import fit_embeddings, train_head
from grpo.models.architectures import head_modules
from grpo.models.load_errors import explained
from grpo.models.lora_targets import outside_pattern
from grpo.models.source import ModelSource
from grpo.runtime.errors import UserError

_PREFIX = "base_model.model."  # of every tensor that PEFT saves
_LAST_LAYER = re.compile(r"base_model\.model\.(score|classifier|classifier\.out_proj)(\.base_layer)?\.weight")


def saved_labels(source: ModelSource) -> int | None:
    """How many labels the head in a saved adapter has. None if it holds no head."""
    return next((len(weight) for key, weight in _saved(source).items() if _LAST_LAYER.fullmatch(key)), None)


def saved_names(source: ModelSource) -> set[str]:
    """The names of a saved adapter's tensors, as its base would have them."""
    return {key.removeprefix(_PREFIX).replace(".base_layer", "") for key in _saved(source)}


def add_saved_to_classifier(model: Any, source: ModelSource) -> Any:
    """The classifier under the adapter of `source`, ready to train on. The head is trained, and saved with it.

    An adapter that holds no head starts from the model's. What it holds of a language model's head is left out.
    """
    adapter = copy.deepcopy(source.adapter)
    adapter.inference_mode = False
    saved = {key: weight for key, weight in _saved(source).items() if not key.startswith(f"{_PREFIX}lm_head.")}
    heads = tuple(f"{_PREFIX}{name}." for name in head_modules(model))
    if not any(key.startswith(heads) and ".lora_" in key for key in saved):
        train_head(adapter, model)
    elif source.has_new_head:
        raise UserError(f"{source.model} holds LoRA for a head that was random and was not saved, so it is of no use.")
    if isinstance(getattr(adapter, "trainable_token_indices", None), dict):
        adapter.trainable_token_indices.pop("lm_head", None)
    if model.config.get_text_config() is not model.config and any(map(_is_of_text_model, saved)):
        saved = _moved_into_whole_model(saved, adapter, model)
    fit_embeddings(model, adapter, saved)
    adapted = peft.get_peft_model(model, adapter, revision=adapter.revision)
    fresh = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    own_head = {key: weight for key, weight in fresh.items() if key.startswith(heads) and ".lora_" not in key}
    try:
        report = peft.set_peft_model_state_dict(adapted, own_head | saved)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ValueError(str(error)) from None
    missing = [key for key in report.missing_keys if ".lora_" in key]
    if missing:
        raise UserError(f"{source.model} has no weights for {missing[0]}, so its scores would be wrong.")
    if report.unexpected_keys:
        raise UserError(f"{source.model} holds {report.unexpected_keys[0]}, for which {source.base} has no place.")
    return adapted


def _saved(source: ModelSource) -> dict[str, Tensor]:
    with explained(f"the adapter {source.model}"):
        return dict(peft.load_peft_weights(source.model, "cpu", revision=source.revision))


def _is_of_text_model(key: str) -> bool:
    return key.startswith((f"{_PREFIX}model.layers.", f"{_PREFIX}model.embed_tokens."))


def _moved_into_whole_model(saved: dict[str, Tensor], adapter: Any, model: Any) -> dict[str, Tensor]:
    """Renames an adapter that was trained on the text model alone, as of Qwen3.5, whose classifier has a tower too.

    Changes `adapter`, and returns its tensors.
    """
    decoder = next(path for path, module in model.named_modules() if module is model.get_decoder())

    def moved(name: str) -> str:
        return re.sub(rf"^({re.escape(_PREFIX)})?model\.(?=layers|embed_tokens)", rf"\g<1>{decoder}.", name)

    if not isinstance(adapter.target_modules, str):
        adapter.target_modules = set(map(moved, adapter.target_modules))
    if isinstance(getattr(adapter, "trainable_token_indices", None), dict):
        adapter.trainable_token_indices = {moved(name): ids for name, ids in adapter.trainable_token_indices.items()}
    adapter.exclude_modules = outside_pattern(model, towers=[])
    return {moved(key): weight for key, weight in saved.items()}
