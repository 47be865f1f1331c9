"""Puts a PEFT adapter, new or saved, on a base model."""

import copy
from collections.abc import Sequence
from typing import Any

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import GenerationConfig

from grpo.models.architectures import head_modules, is_classifier
from grpo.models.base_record import find_file
from grpo.models.config import LoraConfig
from grpo.models.embeddings import embedding_layers, is_tied, resize
from grpo.models.lora_targets import default_targets, named_targets, outside_pattern
from grpo.models.quantization import quantized_layers
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError

_USUAL_HEADS = ("lm_head", "score", "classifier", "pre_classifier")  # PEFT lists the last three for any classifier


def lora_config(lora: LoraConfig, model: Any, towers: Sequence[Any] = ()) -> Any:
    """PEFT's config for a run's `lora` settings on `model`, which need have no weights.

    `towers` are the modules outside the text model that may be adapted too.
    """
    if lora.target_modules:
        targets = named_targets(model, lora.target_modules)
    else:
        targets = default_targets(model, towers)
        if lora.use_dora and targets.pop("target_parameters", None):
            warn("lora.use_dora: PEFT has no DoRA for fused experts, so the routed experts are not adapted.")
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        modules_to_save=list(lora.modules_to_save) or None,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        exclude_modules=outside_pattern(model, towers),
        **targets,
    )


def stored_adapter(settings: dict[str, Any]) -> Any:
    """PEFT's config for the adapter that a checkpoint describes, ready to train on."""
    return peft.PeftConfig.from_peft_type(**settings | {"inference_mode": False})


def trained_tokens(adapter: Any) -> set[int]:
    """The ids of the tokens whose embeddings the adapter holds."""
    indices = getattr(adapter, "trainable_token_indices", None) or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def check_beside_new_tokens(adapter: Any, model: Any) -> None:
    """Refuses an adapter on the embeddings or the head: PEFT cannot both adapt a layer and train some of its rows.

    `model` need have no weights.
    """
    if not adapter.target_modules:
        return
    for path in embedding_layers(model):
        if check_target_module_exists(adapter, path):
            name = path.rpartition(".")[2]
            raise UserError(
                f"target_modules has {name}, whose rows for the added tokens are trained, and LoRA cannot adapt it as "
                f"well. Leave {name} out, or move it to modules_to_save to train all of it."
            )


def add_new(model: Any, adapter: Any, new_tokens: tuple[int, ...], revision: str | None) -> Any:
    """The model under a new adapter, which also trains the embeddings of `new_tokens`."""
    if getattr(model, "peft_config", None):
        raise UserError(
            "This model already has an adapter inside it, which a new one would wipe. To go on with that one, "
            "give the earlier trainer's `model` and no peft_config; or load the model again."
        )
    adapter = copy.deepcopy(adapter)  # PEFT writes into it
    if is_classifier(model):
        train_head(adapter, model)
    names = getattr(adapter, "modules_to_save", None) or []
    trained_whole = [module for name in names for module in _modules_to_save(model, name)]
    if new_tokens:
        _train_token_rows(adapter, model, new_tokens, trained_whole)
    return peft.get_peft_model(model, adapter, revision=revision)


def train_head(adapter: Any, classifier: Any) -> None:
    """Sets the adapter to train and save all of a classifier's head, and nothing of a language model's."""
    if adapter.is_prompt_learning:
        raise UserError(f"A reward model's adapter must be LoRA or the like, and not a {type(adapter).__name__}.")
    others = [name for name in adapter.modules_to_save or [] if name not in _USUAL_HEADS]
    adapter.modules_to_save = list(dict.fromkeys([*others, *head_modules(classifier)]))
    adapter.task_type = "SEQ_CLS"


def _train_token_rows(adapter: Any, model: Any, new_tokens: tuple[int, ...], trained_whole: list[Any]) -> None:
    """Sets the adapter to train the new tokens' rows, in the embeddings and the head unless those are trained whole."""
    ids = sorted({*new_tokens, *trained_tokens(adapter)})
    layers = embedding_layers(model)
    by_rows = [name for name, layer in layers.items() if layer not in trained_whole]
    if is_tied(model):  # PEFT makes the head follow the embeddings
        is_either_whole = len(by_rows) < len(layers)
        adapter.ensure_weight_tying |= is_either_whole
        by_rows = [] if is_either_whole else by_rows[:1]
    adapter.trainable_token_indices = dict.fromkeys(by_rows, ids) or None


def add_saved(model: Any, name: str, adapter: Any, revision: str | None) -> Any:
    """The model under the saved adapter `name`, ready to train on.

    An adapter that was trained with another vocabulary holds its embeddings, whole or the new rows alone. The model is
    resized to fit them.
    """
    fit_embeddings(model, adapter, peft.load_peft_weights(name, "cpu", revision=revision))
    if find_file(name, "generation_config.json", revision):  # it has the tokens that the adapter learned to stop at
        model.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
    try:
        return peft.PeftModel.from_pretrained(model, name, is_trainable=True, revision=revision)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ValueError(str(error)) from None


def fit_embeddings(model: Any, adapter: Any, saved: dict[str, Any]) -> None:
    """Resizes the model's embeddings to the vocabulary of an adapter, whose tensors are `saved`."""
    ends = tuple(f".{layer}{part}.weight" for layer in embedding_layers(model) for part in ("", ".base_layer"))
    saved_rows = [len(weight) for key, weight in saved.items() if key.endswith(ends)]
    rows = max(saved_rows, default=model.config.get_text_config().vocab_size)
    rows_for_tokens = max(trained_tokens(adapter), default=-1) + 1
    resize(model, max(rows, rows_for_tokens))


def _modules_to_save(model: Any, name: str) -> list[Any]:
    """The modules that one name in `modules_to_save` matches. PEFT would pass over a name that matches nothing."""
    modules = [module for path, module in model.named_modules() if path.endswith(name)]
    if not modules:
        raise UserError(f"modules_to_save: the model has no module {name!r}.")
    if any(map(quantized_layers, modules)):
        raise UserError(f"modules_to_save: {name!r} is quantised, so it cannot be trained whole.")
    return modules
