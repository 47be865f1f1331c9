"""Prints docs/settings.md from the declarations: python -m grpo.cli.reference > docs/settings.md"""

import json
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from grpo.cli.train import TrainCommand
from grpo.control.config import GymConfig
from grpo.evaluation.config import EvalConfig, EvalRewardConfig
from grpo.models.config import ExportConfig
from grpo.runtime.config import Section, section_of

COMMANDS: dict[str, type[Section]] = {
    "train": TrainCommand,
    "eval": EvalConfig,
    "eval-reward": EvalRewardConfig,
    "export": ExportConfig,
    "sac": GymConfig,
}
_KINDS = {str: "text", int: "integer", float: "number", bool: "`true`, `false`", dict: "mapping"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_INTRODUCTION = """\
# Settings

Each is a key in the YAML file given to `--config`, and a flag, which wins: `group_size` under `rollout` is
`--rollout.group_size`. The settings of an item in a list or mapping have no flags: give the whole as JSON. A setting
with no default shown can be unset with `null`. [Data](data.md#limits) has the limits on a file.

`python -m grpo.cli.reference > docs/settings.md` writes this page from the declarations."""


def as_markdown() -> str:
    titles: dict[type[Section], str] = {}
    tables = [table for name, config in COMMANDS.items() for table in _tables(config, name, "", titles)]
    return "\n\n".join([_INTRODUCTION, *tables])


def _tables(section: type[Section], command: str, key: str, titles: dict[type[Section], str]) -> Iterator[str]:
    """A section that several commands share is listed once, where it first appears."""
    rows, later = ["| Setting | Takes | Default | Meaning |", "| --- | --- | --- | --- |"], []
    for name, field in section.model_fields.items():
        dotted = f"{key}.{name}".lstrip(".")
        if (inner := section_of(field.annotation)) and inner not in titles:
            titles[inner] = f"{command} {dotted}"
            later.append((inner, dotted))
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        takes = _takes(field.annotation, field.metadata, titles)
        rows.append(f"| `{name}` | {takes} | {_default(field)} | {meaning} |")
    yield f"### {command} {key}" if key else f"## grpo {command}\n\n{section.__doc__}"
    yield "\n".join(rows)
    for inner, dotted in later:
        yield from _tables(inner, command, dotted, titles)


def _takes(kind: Any, bounds: list[Any], titles: dict[type[Section], str]) -> str:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part is not NoneType]
    if origin is Annotated:
        return _takes(parts[0], parts[1:], titles)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in parts)
    if origin in (Union, UnionType):
        return " or ".join(_takes(part, bounds, titles) for part in parts)
    if origin in (list, dict) and parts[-1] is not Any:
        return f"{'list' if origin is list else 'mapping'} of {_takes(parts[-1], [], titles)}"
    if kind in titles:
        return f"[{titles[kind]}](#{titles[kind].replace('.', '').replace(' ', '-')})"
    limits = [f"{sign} {getattr(one, key):g}" for key, sign in _BOUNDS.items() for one in bounds if hasattr(one, key)]
    return f"{_KINDS[origin or kind]} {', '.join(limits)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default is None or (default and section_of(field.annotation)):
        return ""
    return f"`{default if default and isinstance(default, str) else json.dumps(default)}`"


if __name__ == "__main__":
    print(as_markdown())
