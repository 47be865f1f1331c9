"""`GRPOConfig`: a run's settings, which also answer to TRL's names."""

import os
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import PrivateAttr

from grpo.compat.table import LACKING, POINTERS, RENAMED
from grpo.compat.translation import translate
from grpo.compat.trl_config import is_trl_config, keywords_of
from grpo.runtime.config import read_yaml, validate
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.trainer.config import RunConfig

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(RunConfig)

# TRL's names for settings that have another key here, each with that key.
_MOVED = {name: key for name, (key, _) in RENAMED.items() if key != name}
_NOT_FOR_PARSERS = (
    "TrlParser and HfArgumentParser cannot fill in grpo's GRPOConfig. Import GRPOConfig from trl and only "
    "GRPOTrainer from grpo, which takes TRL's config as args. See docs/trl.md."
)


class _RefusesParsers(ModelMetaclass):
    """Tells a script that hands the class to an argument parser what to do instead."""

    def __getattr__(cls, name: str) -> Any:
        if name == "__dataclass_fields__":  # TrlParser reads it. For `is_dataclass`, it must be an AttributeError.
            raise AttributeError(_NOT_FOR_PARSERS)
        if name == "_argument_group_name":  # the first thing that HfArgumentParser looks for
            raise UserError(_NOT_FOR_PARSERS)
        return super().__getattr__(name)  # type: ignore[misc]


class GRPOConfig(RunConfig, metaclass=_RefusesParsers):
    """Trains a language model with GRPO. A section can be given as a dict."""

    foreign_names: ClassVar[Mapping[str, str]] = POINTERS
    _trl_config: Any = PrivateAttr(default=None)  # the one that this was translated from

    @classmethod
    def from_trl(cls, source: Any = None, /, **settings: Any) -> Self:
        """Translates TRL's settings, and prints a note on each that has no effect here. See docs/trl.md.

        Args:
            source: A `trl.GRPOConfig`, or the path of a YAML file for TRL's scripts.
            settings: Keywords of TRL's `GRPOConfig`, `ModelConfig` or `ScriptArguments`. They win over `source`.
        """
        if is_trl_config(source):
            settings = keywords_of(source, overrides=settings)
        elif source and isinstance(source, str | os.PathLike):
            settings = read_yaml(Path(source).expanduser()) | settings
        elif source:
            raise UserError(f"from_trl takes a trl.GRPOConfig, a YAML file or keywords, not a {type(source).__name__}.")
        translation = translate(settings)
        config = validate(cls, translation.settings)
        if is_trl_config(source):
            config._trl_config = source
        if os.environ.get("RANK", "0") == "0":
            for note in translation.notes:
                warn(f"from_trl: {note}")
        return config

    def checked_copy(self) -> Self:
        copy = super().checked_copy()
        copy._trl_config = self._trl_config
        return copy

    def __getattr__(self, name: str) -> Any:
        """TRL's scripts and callbacks read their settings back, under its names."""
        if name in _MOVED:
            return attrgetter(_MOVED[name])(self)
        if name in LACKING:  # no other value is accepted
            return LACKING[name]
        if not name.startswith("_") and hasattr(self._trl_config, name):
            return getattr(self._trl_config, name)
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MOVED:
            section, _, key = _MOVED[name].rpartition(".")
            setattr(getattr(self, section) if section else self, key, value)
        elif name in POINTERS and name not in type(self).model_fields:
            raise UserError(f"{name} cannot be assigned. {POINTERS[name]}")
        else:
            super().__setattr__(name, value)
