"""Dotted flags, generated from a config's declarations. Values stay text until the config validates them."""

import argparse
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from grpo.runtime.config import Section, choices_of, merge, read_yaml, settings_of, spelling, unknown_setting
from grpo.runtime.errors import UserError
from grpo.runtime.secrets import remember_keys
from grpo.runtime.yaml_text import parse_yaml


class _Parser(argparse.ArgumentParser):
    """Raises on a mistake, where argparse would print the whole usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_flags(section: type[Section], prog: str, argv: Sequence[str]) -> tuple[Path | None, dict[str, Any]]:
    """Returns the `--config` file, and the settings that flags give, nested."""
    remember_keys(list(argv))  # an error may quote a word
    fields = dict(settings_of(section))
    words = [_respelt(word, fields) for word in argv]
    parsed, unknown = _parser(section, prog).parse_known_args(words)
    if unknown and not unknown[0].startswith("-"):
        raise UserError(f"Unexpected {unknown[0]!r}. Give a file with --config, and put a value with spaces in quotes.")
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise UserError(f"{flag}: {unknown_setting(section, flag.lstrip('-'))}")

    given = vars(parsed)
    file = given.pop("config", None)
    settings: dict[str, Any] = {}
    for name, typed in given.items():
        value = _value(name, typed, fields[name].annotation)
        for key in reversed(name.split(".")):
            value = {key: value}
        settings = merge(settings, value)
    return file, settings


def settings_in(file: Path | None) -> dict[str, Any]:
    """The settings of a `--config` file, if one was given."""
    return read_yaml(file) if file else {}


def _parser(section: type[Section], prog: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=prog,
        usage="%(prog)s [--config FILE] [--section.key VALUE ...]",
        description=section.__doc__,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of settings. Flags win over it.")
    groups: dict[str, Any] = {"": parser}
    for name, field in settings_of(section):
        parent = name.rpartition(".")[0]
        if isinstance(field.get_default(call_default_factory=True), Section):
            groups[name] = parser.add_argument_group(name, field.description)
        elif parent in groups:  # the fields of a list's items have no flags
            groups[parent].add_argument(f"--{name}", help=_help(field), **_argparse_options(field))
    return parser


def _argparse_options(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"metavar": "true|false", "nargs": "?", "const": "true"}
    choices = choices_of(field.annotation)
    metavar = "|".join(choices) if len(choices) > 1 else "VALUE"
    if get_origin(field.annotation) is list:
        return {"metavar": metavar, "nargs": "+", "action": "extend"}
    return {"metavar": metavar}


def _help(field: FieldInfo) -> str:
    text = str(field.description)
    default = field.get_default(call_default_factory=True)
    if default is not None and not field.is_required() and not isinstance(default, list):
        text += f" Default: {default}."
    return text.replace("%", "%%")  # argparse formats it


def _respelt(word: str, names: Collection[str]) -> str:
    """A flag may be typed as freely as a key in a file: `--max-steps` becomes `--max_steps`."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    name = spelling(flag.removeprefix("--"))
    return f"--{name}{equals}{value}" if name in names else word


def _value(name: str, typed: str | list[str], kind: Any) -> Any:
    """The value that a flag's words stand for, in a setting of type `kind`."""
    if isinstance(typed, list):
        return [item for word in typed for item in _items(name, word, kind)]
    if get_origin(kind) is dict:
        return parse_yaml(typed, f"--{name}") if typed.startswith("{") else typed
    return None if typed == "null" else typed


def _items(name: str, word: str, kind: Any) -> list[Any]:
    """A word is one item, unless it is a list or a mapping. For free text only JSON counts, so `[END]` stays whole."""
    if not word.startswith(("[", "{")):
        return [word]
    item_kind = get_args(kind)[0]
    value: Any = word
    if item_kind is str or get_origin(item_kind) is Annotated:
        with suppress(ValueError, RecursionError):
            value = json.loads(word)
    else:
        value = parse_yaml(word, f"--{name}")
    return value if isinstance(value, list) else [value]
