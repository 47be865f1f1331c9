"""Dotted flags, generated from a config's declarations."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic import create_model
from pydantic_settings import BaseSettings, CliSettingsSource, SettingsError

from grpo.runtime.config import Section, settings_of, unknown_setting
from grpo.runtime.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_flags(section: type[Section], prog: str, argv: Sequence[str]) -> tuple[Path | None, dict[str, Any]]:
    """Returns the `--config` file, and the settings that flags give, nested and not yet validated."""
    parser = _Parser(prog, "%(prog)s [--config FILE] [--section.key VALUE ...]", section.__doc__, allow_abbrev=False)
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of settings. Flags win over it.")
    switches = {f"--{name}" for name, field in settings_of(section) if field.annotation is bool}

    def add_argument(group: Any, *names: str, **options: Any) -> Any:
        return group.add_argument(
            *names, **options, **({"nargs": "?", "const": "true"} if names[0] in switches else {})
        )

    fields: dict[str, Any] = {name: (field.annotation, field) for name, field in section.model_fields.items()}
    source: CliSettingsSource[Any] = CliSettingsSource(
        create_model("Flags", __base__=BaseSettings, **fields),
        root_parser=parser,
        add_argument_method=add_argument,
        cli_hide_none_type=True,
    )
    parsed, unknown = parser.parse_known_args(argv)
    if unknown and not unknown[0].startswith("-"):
        raise UserError(f"Unexpected {unknown[0]!r}. Give a file with --config, and repeat a flag to give a list.")
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise UserError(f"{flag}: {unknown_setting(section, flag.lstrip('-'))}")
    try:
        return parsed.config, source(parsed_args=parsed)()
    except SettingsError as error:
        raise UserError(f"{error}. Write a list or a mapping as JSON.") from None
