"""`GRPOConfig`: a run's settings, which also answer to TRL's names."""

import os
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Self

from grpo.compat.table import POINTERS, RENAMED
from grpo.compat.translation import Translation
from grpo.runtime.config import read_yaml, validate
from grpo.runtime.console import warn
from grpo.trainer.config import RunConfig


class GRPOConfig(RunConfig):
    """Trains a language model with GRPO. A section can be given as a dict."""

    foreign_names: ClassVar[Mapping[str, str]] = POINTERS

    def __getattr__(self, name: str) -> Any:
        """TRL's scripts and callbacks read their settings back, under its names."""
        if "." not in (key := RENAMED.get(name, ("", None))[0]):
            return super().__getattr__(name)  # type: ignore[misc]
        return attrgetter(key)(self)

    def __setattr__(self, name: str, value: Any) -> None:
        section, _, key = RENAMED.get(name, ("", None))[0].rpartition(".")
        if section:
            return setattr(getattr(self, section), key, value)
        super().__setattr__(name, value)

    @classmethod
    def from_trl(cls, file: str | Path | None = None, /, **settings: Any) -> Self:
        """From the keywords of TRL's `GRPOConfig`, over a YAML file of its scripts. See docs/trl.md."""
        translation = Translation({**(read_yaml(Path(file).expanduser()) if file else {}), **settings})
        config = validate(cls, translation.settings)
        for note in translation.notes if os.environ.get("RANK", "0") == "0" else []:
            warn(f"from_trl: {note}")
        return config
