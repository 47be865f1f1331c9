"""Writes a model that plain transformers or PEFT loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from grpo.models.architectures import is_classifier
from grpo.models.base_record import BaseRecord
from grpo.models.hardware import precision_of
from grpo.models.quantization import bitsandbytes_arguments, quantization_of
from grpo.models.stops import generation_config_as_trained
from grpo.models.vision.processor import Processor
from grpo.models.weight_files import write_weight_files
from grpo.models.weights import Weights


def save_pretrained(
    model: Any,
    tokenizer: Any,
    folder: Path,
    settings: Mapping[str, Any] | None = None,
    processor: Processor | None = None,
    weights: Weights | None = None,
) -> None:
    """Writes the model or its adapter, with its tokenizer, processor and stop tokens.

    `settings` are its run's, as JSON values. With `weights`, a whole model's come from there, a layer at a time.
    """
    if is_classifier(model):
        _save_model(model, folder, weights)
    else:
        _save_language_model(model, tokenizer, folder, settings or {}, weights)
    if hasattr(model, "get_base_model"):
        _finish_adapter(model, folder)
    if processor:
        processor.save(folder)
    tokenizer.save_pretrained(folder)


def has_adapter(model: Any) -> bool:
    """Whether saving the model writes an adapter, and not the whole of it."""
    return hasattr(model, "peft_config")


def _save_model(model: Any, folder: Path, weights: Weights | None) -> None:
    if weights is None or has_adapter(model):
        model.save_pretrained(folder)
    else:
        model.save_pretrained(folder, state_dict={})
        write_weight_files(model, weights, folder)


def _save_language_model(
    model: Any, tokenizer: Any, folder: Path, settings: Mapping[str, Any], weights: Weights | None
) -> None:
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    shipped = language_model.generation_config
    # Transformers loads sampling defaults that it then refuses to save, such as a temperature without do_sample.
    language_model.generation_config = GenerationConfig()
    try:
        _save_model(model, folder, weights)
    finally:
        language_model.generation_config = shipped
    generation = generation_config_as_trained(language_model, tokenizer, settings)
    generation.to_json_file(folder / "generation_config.json")


def _finish_adapter(model: Any, folder: Path) -> None:
    """Makes a saved adapter loadable from `folder` itself, and records how its base was loaded."""
    if model.active_adapter != "default":  # PEFT puts it in a subfolder, where its loaders do not look
        own = folder / model.active_adapter
        for file in own.iterdir():
            file.replace(folder / file.name)
        own.rmdir()
    quantization = bitsandbytes_arguments(quantization_of(model.config))
    BaseRecord(precision=precision_of(model.config.dtype), quantization=quantization).write(folder)
