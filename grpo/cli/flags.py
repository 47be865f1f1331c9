"""Dotted flags, generated from a config's declarations. Values stay text until the config validates them."""

import argparse
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args, get_origin

from grpo.runtime.config import Section, choices_of, merge, settings_of, spelling, unknown_setting
from grpo.runtime.errors import UserError
from grpo.runtime.secrets import remember_keys
from grpo.runtime.yaml_text import parse_yaml


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_flags(section: type[Section], prog: str, argv: Sequence[str]) -> tuple[Path | None, dict[str, Any]]:
    """Returns the `--config` file, and the settings that flags give, nested."""
    remember_keys(list(argv))  # an error may quote a word
    fields = dict(settings_of(section))
    parsed, unknown = _parser(section, prog).parse_known_args([_respelt(word, fields) for word in argv])
    if unknown and not unknown[0].startswith("-"):
        raise UserError(f"Unexpected {unknown[0]!r}. Give a file with --config, and put a value with spaces in quotes.")
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise UserError(f"{flag}: {unknown_setting(section, flag.lstrip('-'))}")
    given, settings = vars(parsed), dict[str, Any]()
    file = given.pop("config", None)
    for name, text in given.items():
        value: Any = None if text == "null" else text
        if isinstance(text, list):
            value = [item for word in text for item in _items(word, fields[name].annotation, name)]
        elif get_origin(fields[name].annotation) is dict:
            value = parse_yaml(text, f"--{name}") if text.startswith("{") else text
        for key in reversed(name.split(".")):
            value = {key: value}
        settings = merge(settings, value)
    return file, settings


def _parser(section: type[Section], prog: str) -> argparse.ArgumentParser:
    usage = "%(prog)s [--config FILE] [--section.key VALUE ...]"
    parser = _Parser(prog, usage, section.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of settings. Flags win over it.")
    groups: dict[str, Any] = {"": parser}
    for name, field in settings_of(section):
        default = field.get_default(call_default_factory=True)
        if isinstance(default, Section):
            groups[name] = parser.add_argument_group(name, field.description)
        elif group := groups.get(name.rpartition(".")[0]):  # the fields of a list's items have no flags
            choices = choices_of(field.annotation)
            options: dict[str, Any] = {"metavar": "|".join(choices) if len(choices) > 1 else "VALUE"}
            if get_origin(field.annotation) is list:
                options |= {"nargs": "+", "action": "extend"}
            elif field.annotation is bool:
                options |= {"nargs": "?", "const": "true", "metavar": "true|false"}
            stated = (
                "" if default is None or field.is_required() or isinstance(default, list) else f" Default: {default}."
            )
            group.add_argument(f"--{name}", help=f"{field.description}{stated}".replace("%", "%%"), **options)
    return parser


def _respelt(word: str, names: Collection[str]) -> str:
    """A flag may be typed as a key in a file may: `--max-steps`."""
    flag, equals, value = word.partition("=")
    return f"--{name}{equals}{value}" if flag[:2] == "--" and (name := spelling(flag[2:])) in names else word


def _items(word: str, kind: Any, name: str) -> list[Any]:
    """A word is one item, unless it is a list or a mapping. For free text only JSON counts, so `[END]` stays whole."""
    is_text = get_args(kind)[0] is str or get_origin(get_args(kind)[0]) is Annotated
    value: Any = word
    if word.startswith(("[", "{")) and not is_text:
        value = parse_yaml(word, f"--{name}")
    elif word.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(word)
    return value if isinstance(value, list) else [value]
