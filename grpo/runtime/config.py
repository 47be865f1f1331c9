"""Typed config sections, read from YAML and flags, with errors that say what to change."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from grpo.runtime.errors import UserError
from grpo.runtime.files import open_text
from grpo.runtime.secrets import MASK, masked, masks_in, redact, remember_keys
from grpo.runtime.yaml_text import MAX_CHARACTERS, parse_yaml

_PROBLEMS_SHOWN = 20


class Section(BaseModel):
    """A group of settings. A field's docstring is its help text and its line in the config reference.

    Keys are masked in its JSON form, which is the one to write, and in its repr. A plain `model_dump()` keeps them.
    """

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    foreign_names: ClassVar[Mapping[str, str]] = {}  # another program's, each with what to tell whoever uses it

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Takes settings as people type them: in any letter case, a section left empty, one item for a list."""
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            return given
        remember_keys(given)
        tidy = {}
        for typed, value in given.items():
            key = spelling(typed)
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

    @model_serializer(mode="wrap", when_used="json")
    def _mask_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        settings = serialize(self)
        remember_keys(settings)  # one may have been assigned since validation
        return masked(settings)

    def __repr_args__(self) -> Any:
        return masked(dict(super().__repr_args__())).items()

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A worker gets its settings pickled, and must know their keys too."""
        super().__setstate__(state)
        remember_keys(vars(self))


def _without_none(given: Any) -> Any:
    return [] if given in ("none", ["none"]) else given


Trackers = Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(_without_none)]
SectionT = TypeVar("SectionT", bound=Section)


def read_yaml(path: Path) -> dict[str, Any]:
    """The settings in a config file, not yet validated."""
    with open_text(path) as file:
        settings = parse_yaml(file.read(MAX_CHARACTERS + 1), path) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings, one `key: value` on each line.")
    return settings


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `overrides` laid over it, section by section."""
    merged = dict(base)
    as_typed = {spelling(key): key for key in base}
    for name, value in overrides.items():
        key = as_typed.get(name, name)
        both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_sections else value
    return merged


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def check_keys_given(config: Section) -> None:
    """Refuses settings that were read from a run's or an evaluation's folder, with a mask where a key belongs."""
    names = list(masks_in(config.model_dump(warnings=False)))
    if names:
        raise UserError(
            f"{', '.join(names[:_PROBLEMS_SHOWN])}: {MASK} stands for a key, which a saved config.yaml leaves out. "
            "Give your own config file or flags again, as at the start, or a copy of this file with the key put back."
        )


def check_unchanged(saved: Mapping[str, Any], config: Section, fixed: tuple[str, ...]) -> None:
    """Refuses a resume that changes a setting whose dotted name starts with one of `fixed`.

    A setting that is newer than `saved` had its default.
    """
    defaults = type(config).model_construct().model_dump(mode="json")
    before = flatten(merge(defaults, masked(saved)))
    now = flatten(config.model_dump(mode="json"))
    for key in before | now:
        if key.startswith(fixed) and before.get(key) != now.get(key):
            raise UserError(
                f"{key} = {now.get(key)!r}, but the run being resumed has {before.get(key)!r}. It cannot change."
            )


def validate(section: type[SectionT], settings: Mapping[str, Any]) -> SectionT:
    """The settings as a typed section. A mistake raises a `UserError` that says what to change."""
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise explained(section, error) from None


def explained(section: type[Section], error: ValidationError) -> UserError:
    """Pydantic's error as ours, with a line for each setting that is wrong."""
    problems: dict[str, list[str]] = {}  # a union has one for each of its alternatives
    for problem in error.errors()[:_PROBLEMS_SHOWN]:
        cause = problem.get("ctx", {}).get("error")
        if not problem["loc"] and isinstance(cause, UserError):
            return cause
        if problem["type"] == "extra_forbidden":
            key = ".".join(map(str, problem["loc"]))
            problems[key[:200]] = [unknown_setting(section, key)]
        else:
            setting, text = _described(section, problem)
            problems.setdefault(setting, []).append(text)
    lines = [f"{setting or 'config'}: {'; or: '.join(texts)}" for setting, texts in problems.items()]
    if error.error_count() > _PROBLEMS_SHOWN:
        lines.append(f"and {error.error_count() - _PROBLEMS_SHOWN} more")
    return UserError("\n".join(lines))


def _described(section: type[Section], problem: Mapping[str, Any]) -> tuple[str, str]:
    """One of Pydantic's problems as the setting with the value that it was given, and what is wrong with that."""
    fields = dict(settings_of(section))
    names = {part for name in fields for part in name.split(".")}
    mappings = {name.rpartition(".")[2] for name, field in fields.items() if get_origin(field.annotation) is dict}
    path = [str(part) for part in problem["loc"]]
    # Past the setting's own name, the location names the alternatives of a union.
    with_parent = zip(path, ["", *path], strict=False)
    key = ".".join(part for part, parent in with_parent if part in names or part.isdigit() or parent in mappings)

    text = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "string_type":
        text += ' (put it in "quotes")'
    elif problem["type"] == "model_type" and key in fields:
        text = _section_contents(section, key)
    if isinstance(problem["input"], str | int | float):
        return f"{key} = {redact(repr(problem['input'])):.80}", text
    return key, text


def unknown_setting(section: type[Section], key: str) -> str:
    """What to tell a user who set `key`, which takes no value. It suggests the nearest name."""
    names = [name for name, _ in settings_of(section)]
    key = spelling(key)[:200]
    if contents := _section_contents(section, key):
        return contents
    if key in names and "." in key:
        return f"write it inside {key.rpartition('.')[0]}, as nested keys"

    # Of settings with the same last name, the later wins: one in the key's own section, else the shallowest.
    deepest_first = sorted(names, key=lambda name: -name.count("."))
    in_own_section = [name for name in names if name.startswith(key.partition(".")[0] + ".")]
    advice = dict(section.foreign_names)
    for name in (*deepest_first, *in_own_section):
        advice[name.rpartition(".")[2]] = f"Did you mean {name}?"
    if close := get_close_matches(key.rpartition(".")[2], advice, n=1, cutoff=0.75):
        return f"no such setting. {advice[close[0]]}"
    if close := get_close_matches(key, names, n=1, cutoff=0.75):
        return f"no such setting. Did you mean {close[0]}?"
    return "no such setting"


def _section_contents(section: type[Section], key: str) -> str:
    """A message that lists the settings inside `key`. Empty if that is no section."""
    inside = [name.rpartition(".")[2] for name, _ in settings_of(section) if name.rpartition(".")[0] == key]
    return f"this is a section, whose settings are: {', '.join(inside)}" if inside else ""


def settings_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted name with its field, each section before its contents."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := section_of(field.annotation):
            yield from settings_of(inner, f"{prefix}{name}.")


def section_of(kind: Any) -> type[Section] | None:
    """The section that a setting of this type is, or holds."""
    plain = (one for one in (kind, *get_args(kind)) if get_origin(one) is None and isinstance(one, type))
    return next((one for one in plain if issubclass(one, Section)), None)


def spelling(key: Any) -> str:
    """A typed name as the config spells it."""
    return str(key).strip().lower().replace("-", "_")


def choices_of(kind: Any) -> list[Any]:
    """The literal values that a type allows."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices_of(part)]
