"""Writes a model that plain transformers or PEFT loads."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig


def save_pretrained(model: Any, tokenizer: Any, folder: Path) -> None:
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    shipped = language_model.generation_config
    # Transformers loads sampling defaults that it then refuses to save, such as a temperature without do_sample.
    language_model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        language_model.generation_config = shipped
    if language_model is model:
        shipped.to_json_file(folder / "generation_config.json")
    elif model.active_adapter != "default":  # PEFT puts it in a subfolder, where its loaders do not look
        for file in (own := folder / model.active_adapter).iterdir():
            file.replace(folder / file.name)
        own.rmdir()
    tokenizer.save_pretrained(folder)
