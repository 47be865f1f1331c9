"""Tells when a user's function has changed: its own code, or that of the modules which it imports."""

import ast
import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from grpo.data.digests import digest_of

_CONSTANTS = (str, bytes, int, float, re.Pattern)
_OURS = Path(__file__).parent.parent
# Stands for the code of the built-in rewards, so that stored runs and evaluations outlive an edit that changes no
# score. Give it a new value when a built-in reward comes to score a response differently.
_BUILT_IN_DIGEST = "2c90b0b1c2d97f34"


def digest_of_code(function: Any, source: str | None = None) -> str:
    """A digest that changes when the code behind `function` does.

    `source` is the `module:name` or `file.py:name` that a config gave, and stands for that whole file. Of a function
    from Python only what it refers to counts, since the script around it also holds the run's settings.
    """
    if source and source.startswith(("grpo.rewards:", "grpo.rewards.")):
        return _BUILT_IN_DIGEST
    return digest_of(sorted(_read(function, source).digests))


def packages_imported(function: Any, source: str | None) -> set[str]:
    """The top-level packages that the user's code behind `source`, or with none behind `function`, imports."""
    return _read(function, source).packages


def _read(function: Any, source: str | None) -> "_CodeReader":
    reader = _CodeReader()
    location = (source or "").rpartition(":")[0]
    if location.endswith(".py"):
        reader.read_file(Path(location).expanduser(), package="")
    elif location:
        if not location.startswith("grpo."):
            reader.own_package = location.partition(".")[0]
        reader.read_module(location)
    else:
        reader.read_object(function, _module_of(function))
    if location:
        reader.read_loaded(function)
    return reader


class _CodeReader:
    """Collects a digest of each piece of a user's code, following its imports and references.

    A library counts by its version and the one file that is imported.
    """

    def __init__(self) -> None:
        self.digests: list[str] = []
        self.packages: set[str] = set()
        self.own_package: str | None = None  # followed even if it is installed
        self._files: set[Path] = set()
        self._objects: dict[int, Any] = {}  # by id, and kept so that no id is used again

    def read_file(self, path: Path, package: str) -> None:
        if path in self._files:
            return
        self._files.add(path)
        with suppress(OSError, SyntaxError, ValueError):
            text = path.read_bytes()
            self.digests.append(digest_of([text]))
            for name in _imports(ast.parse(text), package):
                self.read_module(name)

    def read_loaded(self, function: Any) -> None:
        """Reads the user's modules that a function's file has loaded in ways that its text does not show."""
        names = getattr(function, "__globals__", {})
        if "__path__" in names:  # a package's names include whichever submodules anything has imported
            return
        for value in list(names.values()):
            file = vars(value).get("__file__") if type(value) is ModuleType else None
            if file and not _is_library(Path(file)):
                self.read_file(Path(file), value.__package__ or "")

    def read_module(self, name: str) -> None:
        if not name or name == "__main__":
            return
        self.packages.add(name.partition(".")[0])
        for module, path in _files_along(name):
            is_own = f"{module}.".startswith(f"{self.own_package}.")
            if path.suffix == ".py" and (is_own or not _is_library(path)):
                package = module if path.stem == "__init__" else module.rpartition(".")[0]
                self.read_file(path, package)
            elif module == name and name.partition(".")[0] not in (*sys.stdlib_module_names, "grpo"):
                self._read_library(name, path)

    def read_object(self, value: Any, home: str) -> None:
        """Reads a function, a class or an instance, and what it refers to.

        Objects of the module `home` and of the script are read one by one; any other stands for its whole module.
        Lists and dicts may be state, and are not read.
        """
        if id(value) in self._objects:
            return
        self._objects[id(value)] = value
        if isinstance(value, partial):
            self._read_named({"function": value.func, "arguments": value.args, **value.keywords}, home)
        elif isinstance(value, property):
            self.read_object(value.fget, home)
        elif isinstance(value, staticmethod | classmethod):
            self.read_object(value.__func__, home)
        elif _module_of(value) not in (home, "__main__"):
            self.read_module(_module_of(value))
        elif inspect.ismethod(value):
            self._read_named({"function": value.__func__, "self": value.__self__}, home)
        elif inspect.isfunction(value):
            self._read_function(value, home)
        elif inspect.isclass(value):
            own = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("__")}
            self._read_named(own, home)
            for base in value.__bases__:
                self.read_object(base, home)
        else:
            self._read_named({"class": type(value), **getattr(value, "__dict__", {})}, home)
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        if wrapped:
            self.read_object(wrapped, home)

    def _read_function(self, function: Any, home: str) -> None:
        """Reads a function's bytecode, and the defaults, closure, globals and imports that it uses."""
        if Path(function.__code__.co_filename).is_relative_to(_OURS):
            self.digests.append(_BUILT_IN_DIGEST)
            return
        named = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet assigned
                named[name] = cell.cell_contents
        assigned = set()
        for code in _with_nested_code(function.__code__):
            constants = [_printable(one) for one in code.co_consts if not isinstance(one, CodeType)]
            self.digests.append(digest_of([code.co_code, code.co_names, constants]))
            for instruction in dis.get_instructions(code):
                if instruction.opname == "IMPORT_NAME":
                    for name in (instruction.argval, *(f"{instruction.argval}.{one}" for one in code.co_names)):
                        self.read_module(name)
                elif instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
                    named[instruction.argval] = function.__globals__[instruction.argval]
                elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):  # such as a count of calls
                    assigned.add(instruction.argval)
        self._read_named({name: value for name, value in named.items() if name not in assigned}, home)

    def _read_named(self, named: dict[str, Any], home: str) -> None:
        for name, value in named.items():
            if _is_constant(value):
                self.digests.append(digest_of([name, _printable(value)]))
            else:
                self.read_object(value, home)

    def _read_library(self, name: str, path: Path) -> None:
        if path in self._files:
            return
        self._files.add(path)
        with suppress(OSError):
            self.digests.append(digest_of([path.read_bytes()]))
        with suppress(metadata.PackageNotFoundError):
            self.digests.append(digest_of([name, metadata.version(name.partition(".")[0])]))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The modules that a file imports anywhere, inside functions too. `package` is the file's own.

    Of `from a import b` it gives `a.b` too, which may be no module.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (parent, node.module)))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and _name_called(node) == "import_module":
            yield from (str(name.value) for name in node.args[:1] if isinstance(name, ast.Constant))


def _name_called(call: ast.Call) -> str:
    """`f`, of both `f()` and `module.f()`."""
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return call.func.id if isinstance(call.func, ast.Name) else ""


def _files_along(name: str) -> Iterator[tuple[str, Path]]:
    """The files that importing `name` runs, each with its module. It runs none of them."""
    parts = name.split(".")
    folders: list[str] = []
    for depth in range(1, len(parts) + 1):
        try:
            spec = PathFinder.find_spec(parts[depth - 1], folders) if depth > 1 else find_spec(parts[0])
            folders = list(spec.submodule_search_locations or []) if spec else []
        except (ImportError, ValueError, KeyError):
            return
        if spec and spec.has_location and spec.origin:
            yield ".".join(parts[:depth]), Path(spec.origin)
        if not folders:
            return


def _is_library(path: Path) -> bool:
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return is_installed or path.is_relative_to(_OURS) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _module_of(value: Any) -> str:
    if isinstance(value, partial):
        return _module_of(value.func)
    if isinstance(value, ModuleType):
        return value.__name__
    name = getattr(value if callable(value) else type(value), "__module__", "")
    return name if isinstance(name, str) else ""


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or (isinstance(value, tuple) and all(map(_is_constant, value)))


def _printable(constant: Any) -> Any:
    """A constant in a form whose `repr` is whole and alike in every process, as a pattern's and a set's are not."""
    if isinstance(constant, re.Pattern):
        return constant.pattern, constant.flags
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
