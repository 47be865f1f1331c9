"""How the base under a saved adapter was loaded, which PEFT's own files leave out."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from transformers.utils import cached_file

from grpo.models.hardware import Precision
from grpo.runtime.errors import UserError, brief

_FILE = "base_loading.json"


class BaseRecord(BaseModel):
    """The precision and quantisation in which a saved adapter's base must be loaded."""

    precision: Precision
    quantization: dict[str, Any] = Field(default_factory=dict)  # the arguments of a `BitsAndBytesConfig`

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self.model_dump(), indent=2), encoding="utf-8")


def read_base_record(adapter: str, revision: str | None = None) -> BaseRecord | None:
    """The record of the adapter in a folder or on the Hub. One that another program saved has none."""
    file = find_file(adapter, _FILE, revision)
    try:
        return BaseRecord.model_validate_json(Path(file).read_bytes()) if file else None
    except ValidationError as error:
        raise UserError(f"{file} is damaged. {brief(error)}") from None


def find_file(model: str, name: str, revision: str | None) -> str | None:
    """The path of a file that a folder or a Hub repository may have."""
    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
