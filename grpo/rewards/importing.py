"""Imports a user's function from its source: the `module:function` or `file.py:function` that a setting gives."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from grpo.runtime.errors import UserError, brief
from grpo.runtime.seeds import derive_seed


@dataclass(frozen=True)
class UserFunction:
    """A function that was given from Python, or named in the setting that a subclass says."""

    setting: ClassVar[str]

    function: Callable[..., Any]
    source: str | None = None  # how a config names it
    code: bytes | None = None  # its file's text when the run began

    @classmethod
    def find(cls, given: Callable[..., Any] | str) -> Self:
        if callable(given):
            return cls(given)
        function, code = find_function(given, cls.setting)
        return cls(function, given, code)

    @classmethod
    def imported(cls, source: str, code: bytes | None) -> Self:
        return cls(import_function(source, code, cls.setting), source, code)

    def __reduce__(self) -> tuple[Any, ...]:
        """One with a source is imported again where it is unpickled, since its globals may not pickle."""
        return (self.imported, (self.source, self.code)) if self.source else (type(self), (self.function,))


def find_function(source: str, setting: str, or_else: str = "") -> tuple[Callable[..., Any], bytes | None]:
    """The function at `source`, and the text of its file if `source` names one.

    For errors: `setting` is where the user wrote it, and `or_else` is what else that setting takes.
    """
    location, _, name = source.rpartition(":")
    if not location or not name:
        raise UserError(f"{setting}: write {source!r} as module:function or file.py:function{or_else}.")
    code = None
    if location.endswith(".py"):
        path = Path(location).expanduser()
        if not path.is_file():
            raise UserError(f"{setting}: there is no file {location} (looked from {Path.cwd()}).")
        code = path.read_bytes()
    return import_function(source, code, setting), code


def import_function(source: str, code: bytes | None, setting: str = "rewards") -> Callable[..., Any]:
    """The function at `source`. A file is run from `code`, its text as `find_function` read it, and not from disk."""
    location, _, name = source.rpartition(":")
    path = Path(location).expanduser().absolute()
    # At the end of the path, a user's files can import their neighbours and cannot hide a library.
    folder = str(Path.cwd() if code is None else path.parent)
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(location) if code is None else _import_file(path, code)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{location}, line {lines[-1]}" if lines else location
        raise UserError(f"{setting}: cannot import {where}. {brief(error)}") from None
    function: Any = module
    for attribute in name.split("."):
        function = getattr(function, attribute, None)
    if not callable(function):
        offered = [key for key, value in vars(module).items() if inspect.isfunction(value) and key[0] != "_"]
        raise UserError(f"{setting}: {location} has no function {name!r}. It has: {', '.join(offered) or 'none'}.")
    return function


def call_imported(source: str, code: bytes | None, *arguments: Any) -> Any:
    """Imports a function and calls it. A `partial` of this pickles, where a function from a file would not."""
    return import_function(source, code)(*arguments)


@cache
def _import_file(path: Path, code: bytes) -> Any:
    """Runs a file once for all its functions, and again if it has been edited."""
    spec = importlib.util.spec_from_file_location(f"grpo_reward_{derive_seed(str(path)):x}", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    exec(compile(code, path, "exec"), vars(module))
    return module
