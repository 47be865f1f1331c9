"""Typed config sections, read from YAML and flags, with errors that say what to change."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text

MAX_CONFIG_CHARACTERS = 1_000_000
MAX_CONFIG_VALUES = 100_000


class Section(BaseModel):
    """A field's docstring is its help text and its line in the config reference."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Takes settings as people type them: in any letter case, a section left empty, one item for a list."""
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            return given
        tidy = {}
        for typed, value in given.items():
            key = _spelling(typed)
            if key in tidy:
                raise ValueError(f"{key} is set twice")
            if key in cls.model_fields:
                kind = cls.model_fields[key].annotation
                if get_origin(kind) is list and (value is None or isinstance(value, str)):
                    value = [value] if value else []
                elif isinstance(value, str) and value.lower() in choices_of(kind):
                    value = value.lower()
            tidy[key] = str(value) if isinstance(value, Path) else value
        return tidy


def _without_none(given: Any) -> Any:
    return [] if given in ("none", ["none"]) else given


Trackers = Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(_without_none)]
SectionT = TypeVar("SectionT", bound=Section)


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for text.
_UniqueKeyLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read(MAX_CONFIG_CHARACTERS + 1)
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise UserError(f"{path} is longer than the {MAX_CONFIG_CHARACTERS:,} characters that a config may have.")
    try:
        settings = yaml.load(text, _UniqueKeyLoader) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as YAML: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings, one `key: value` on each line.")
    values: list[Any] = [settings]
    for value in values:  # aliases let a few lines stand for any number of values
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MAX_CONFIG_VALUES:
            raise UserError(f"{path} holds more than the {MAX_CONFIG_VALUES:,} values that a config may have.")
    return settings


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    as_typed = {_spelling(key): key for key in base}
    for name, value in overrides.items():
        key = as_typed.get(name, name)
        both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_sections else value
    return merged


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def check_unchanged(saved: Mapping[str, Any], config: Section, fixed: tuple[str, ...]) -> None:
    """For a resume. `fixed` holds the starts of dotted names; a setting newer than `saved` had its default."""
    before = flatten(merge(type(config).model_construct().model_dump(mode="json"), saved))
    now = flatten(config.model_dump(mode="json"))
    for key in before | now:
        if key.startswith(fixed) and before.get(key) != now.get(key):
            raise UserError(
                f"{key} = {now.get(key)!r}, but the run being resumed has {before.get(key)!r}. It cannot change."
            )


def validate(section: type[SectionT], settings: Mapping[str, Any]) -> SectionT:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            path = [str(part) for part in problem["loc"]]
            if problem["type"] == "extra_forbidden":
                problems[".".join(path)] = [unknown_setting(section, ".".join(path))]
                continue
            # Past the setting's own name, the location names the alternatives of a union.
            names = {part for name, _ in settings_of(section) for part in name.split(".")}
            mappings = {name.rpartition(".")[2] for name, field in settings_of(section) if _is_mapping(field)}
            with_parent = zip(path, ["", *path], strict=False)
            key = ".".join(
                part for part, parent in with_parent if part in names or part.isdigit() or parent in mappings
            )
            given = f" = {problem['input']!r:.80}" if isinstance(problem["input"], str | int | float) else ""
            hint = ' (put it in "quotes")' if problem["type"] == "string_type" else ""
            problems.setdefault(key + given, []).append(problem["msg"].removeprefix("Value error, ") + hint)
        lines = [f"{key or 'config'}: {'; or: '.join(texts)}" for key, texts in problems.items()]
        raise UserError("\n".join(lines)) from None


def unknown_setting(section: type[Section], key: str) -> str:
    names = [name for name, _ in settings_of(section)]
    key = _spelling(key)
    in_own_section = [name for name in names if name.startswith(key.partition(".")[0] + ".")]
    deepest_first = sorted(names, key=lambda name: -name.count("."))
    by_last_part = {name.rpartition(".")[2]: name for name in (*deepest_first, *in_own_section)}
    close = [by_last_part[last] for last in get_close_matches(key.rpartition(".")[2], by_last_part, 1, 0.75)]
    close = [name for name in close or get_close_matches(key, names, 1, 0.75) if name != key]
    if key in names:
        return f"write it as nested keys, or as the flag --{key}"
    return "no such setting" + (f". Did you mean {close[0]}?" if close else "")


def settings_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted name with its field, each section before its contents."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
                yield from settings_of(kind, f"{prefix}{name}.")


def _is_mapping(field: Any) -> bool:
    return get_origin(field.annotation) is dict


def _spelling(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def choices_of(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices_of(part)]
