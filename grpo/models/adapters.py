"""Puts a PEFT adapter, new or saved, on a base model."""

import copy
from typing import Any

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import GenerationConfig

from grpo.models.base_record import find_file
from grpo.models.config import LoraConfig
from grpo.models.embeddings import embedding_layers, is_tied, resize
from grpo.models.quantization import quantized_layers
from grpo.runtime.errors import UserError


def lora_config(lora: LoraConfig) -> Any:
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules="all-linear" if lora.target_modules in ([], ["all-linear"]) else lora.target_modules,
        modules_to_save=list(lora.modules_to_save) or None,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
    )


def trained_tokens(adapter: Any) -> set[int]:
    """Those whose embeddings the adapter holds."""
    indices = getattr(adapter, "trainable_token_indices", None) or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def check_beside_new_tokens(adapter: Any, model: Any) -> None:
    """PEFT cannot both adapt a layer and train some of its rows. `model` need have no weights."""
    for path in embedding_layers(model) if adapter.target_modules else ():
        if check_target_module_exists(adapter, path):
            name = path.rpartition(".")[2]
            raise UserError(
                f"target_modules has {name}, whose rows for the added tokens are trained, and LoRA cannot adapt it as "
                f"well. Leave {name} out, or move it to modules_to_save to train all of it."
            )


def add_new(model: Any, adapter: Any, new_tokens: tuple[int, ...], revision: str | None) -> Any:
    if getattr(model, "peft_config", None):
        raise UserError(
            "This model already has an adapter inside it, which a new one would wipe. To go on with that one, "
            "give the earlier trainer's `model` and no peft_config; or load the model again."
        )
    adapter = copy.deepcopy(adapter)  # PEFT writes into it
    whole = [module for name in getattr(adapter, "modules_to_save", None) or [] for module in _named(model, name)]
    if new_tokens:
        layers, ids = list(embedding_layers(model).items()), sorted({*new_tokens, *trained_tokens(adapter)})
        if is_tied(model):  # PEFT makes the head follow the embeddings
            adapter.ensure_weight_tying |= layers.pop()[1] in whole or layers[0][1] in whole
            layers = [] if model.get_output_embeddings() in whole else layers
        adapter.trainable_token_indices = {name: ids for name, layer in layers if layer not in whole} or None
    return peft.get_peft_model(model, adapter, revision=revision)


def add_saved(model: Any, name: str, adapter: Any, revision: str | None) -> Any:
    """One that was trained with another vocabulary holds its embeddings, whole or the new rows alone."""
    saved = peft.load_peft_weights(name, "cpu", revision=revision)
    ends = tuple(f".{layer}{part}.weight" for layer in embedding_layers(model) for part in ("", ".base_layer"))
    rows = [len(weight) for key, weight in saved.items() if key.endswith(ends)]
    least = max(trained_tokens(adapter), default=-1) + 1
    resize(model, max(least, *rows or [model.config.get_text_config().vocab_size]))
    if find_file(name, "generation_config.json", revision):  # it has the tokens that the adapter learned to stop at
        model.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
    try:
        return peft.PeftModel.from_pretrained(model, name, is_trainable=True, revision=revision)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ValueError(str(error)) from None


def _named(model: Any, name: str) -> list[Any]:
    """PEFT would pass over a name that matches nothing."""
    modules = [module for path, module in model.named_modules() if path.endswith(name)]
    if not modules:
        raise UserError(f"modules_to_save: the model has no module {name!r}.")
    if any(map(quantized_layers, modules)):
        raise UserError(f"modules_to_save: {name!r} is quantised, so it cannot be trained whole.")
    return modules
