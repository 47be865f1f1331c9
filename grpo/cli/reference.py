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
from grpo.trainer.supervised.reward_config import RewardTrainingConfig
from grpo.trainer.supervised.sft_config import SFTConfig

COMMANDS: dict[str, type[Section]] = {
    "train": TrainCommand,
    "sft": SFTConfig,
    "train-reward": RewardTrainingConfig,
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
    """The whole page."""
    titles: dict[type[Section], str] = {}
    blocks = [_INTRODUCTION]
    for command, config in COMMANDS.items():
        blocks.append(f"## grpo {command}\n\n{config.__doc__}")
        blocks += _tables(config, command, prefix="", titles=titles)
    return "\n\n".join(blocks)


def _tables(section: type[Section], command: str, prefix: str, titles: dict[type[Section], str]) -> Iterator[str]:
    """Yields a section's table, then a heading and a table for each section inside it.

    `titles` collects the sections that have a table, so that one which commands share is listed only once.
    """
    rows = ["| Setting | Takes | Default | Meaning |", "| --- | --- | --- | --- |"]
    new_sections = {}
    for name, field in section.model_fields.items():
        inner = section_of(field.annotation)
        if inner and inner not in titles:
            titles[inner] = f"{command} {prefix}{name}"
            new_sections[name] = inner
        takes = _takes(field.annotation, field.metadata, titles)
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        rows.append(f"| `{name}` | {takes} | {_default(field)} | {meaning} |")
    yield "\n".join(rows)
    for name, inner in new_sections.items():
        yield f"### {titles[inner]}"
        yield from _tables(inner, command, f"{prefix}{name}.", titles)


def _takes(kind: Any, bounds: list[Any], titles: dict[type[Section], str]) -> str:
    """A type and its bounds in words. A section is a link to its table."""
    origin = get_origin(kind)
    parts = [part for part in get_args(kind) if part is not NoneType]
    if origin is Annotated:
        return _takes(parts[0], parts[1:], titles)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in parts)
    if origin in (Union, UnionType):
        return " or ".join(_takes(part, bounds, titles) for part in parts)
    if origin in (list, dict) and parts[-1] is not Any:
        container = "list" if origin is list else "mapping"
        return f"{container} of {_takes(parts[-1], [], titles)}"
    if kind in titles:
        anchor = titles[kind].replace(".", "").replace(" ", "-")
        return f"[{titles[kind]}](#{anchor})"
    limits = []
    for attribute, sign in _BOUNDS.items():
        limits += [f"{sign} {getattr(bound, attribute):g}" for bound in bounds if hasattr(bound, attribute)]
    return f"{_KINDS[origin or kind]} {', '.join(limits)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default is None or (default and section_of(field.annotation)):
        return ""
    if default and isinstance(default, str):
        return f"`{default}`"
    return f"`{json.dumps(default)}`"


if __name__ == "__main__":
    print(as_markdown())
