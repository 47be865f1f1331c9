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
    """A field's docstring is its help text and its line in the config reference.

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
    with open_text(path) as file:
        settings = parse_yaml(file.read(MAX_CHARACTERS + 1), path) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings, one `key: value` on each line.")
    return settings


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    as_typed = {spelling(key): key for key in base}
    for name, value in overrides.items():
        key = as_typed.get(name, name)
        both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_sections else value
    return merged


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def check_keys_given(config: Section) -> None:
    """Refuses settings that were read from a run's or an evaluation's folder, with a mask where a key belongs."""
    if names := list(masks_in(config.model_dump(warnings=False))):
        raise UserError(
            f"{', '.join(names[:_PROBLEMS_SHOWN])}: {MASK} stands for a key, which a saved config.yaml leaves out. "
            "Give your own config file or flags again, as at the start, or a copy of this file with the key put back."
        )


def check_unchanged(saved: Mapping[str, Any], config: Section, fixed: tuple[str, ...]) -> None:
    """For a resume. `fixed` holds the starts of dotted names; a setting newer than `saved` had its default."""
    before = flatten(merge(type(config).model_construct().model_dump(mode="json"), masked(saved)))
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
        raise explained(section, error) from None


def explained(section: type[Section], error: ValidationError) -> UserError:
    """A line for each setting that is wrong."""
    problems: dict[str, list[str]] = {}
    fields = dict(settings_of(section))
    names = {part for name in fields for part in name.split(".")}
    mappings = {name.rpartition(".")[2] for name, field in fields.items() if get_origin(field.annotation) is dict}
    for problem in error.errors()[:_PROBLEMS_SHOWN]:
        path = [str(part) for part in problem["loc"]]
        if not path and isinstance(cause := problem.get("ctx", {}).get("error"), UserError):
            return cause
        if problem["type"] == "extra_forbidden":
            problems[".".join(path)[:200]] = [unknown_setting(section, ".".join(path))]
            continue
        # Past the setting's own name, the location names the alternatives of a union.
        with_parent = zip(path, ["", *path], strict=False)
        key = ".".join(part for part, parent in with_parent if part in names or part.isdigit() or parent in mappings)
        given = f" = {redact(repr(problem['input'])):.80}" if isinstance(problem["input"], str | int | float) else ""
        text = problem["msg"].removeprefix("Value error, ")
        text += ' (put it in "quotes")' if problem["type"] == "string_type" else ""
        is_section = problem["type"] == "model_type" and key in fields
        problems.setdefault(key + given, []).append(_section_contents(section, key) if is_section else text)
    lines = [f"{key or 'config'}: {'; or: '.join(texts)}" for key, texts in problems.items()]
    more = error.error_count() - _PROBLEMS_SHOWN
    return UserError("\n".join(lines) + f"\nand {more} more" * (more > 0))


def unknown_setting(section: type[Section], key: str) -> str:
    names = [name for name, _ in settings_of(section)]
    key = spelling(key)[:200]
    if contents := _section_contents(section, key):
        return contents
    if key in names and "." in key:
        return f"write it inside {key.rpartition('.')[0]}, as nested keys"
    in_own_section = [name for name in names if name.startswith(key.partition(".")[0] + ".")]
    deepest_first = sorted(names, key=lambda name: -name.count("."))
    advice = {
        **section.foreign_names,
        **{name.rpartition(".")[2]: f"Did you mean {name}?" for name in (*deepest_first, *in_own_section)},
    }
    close = [advice[last] for last in get_close_matches(key.rpartition(".")[2], advice, 1, 0.75)]
    close = close or [f"Did you mean {name}?" for name in get_close_matches(key, names, 1, 0.75)]
    return ". ".join(["no such setting", *close])


def _section_contents(section: type[Section], key: str) -> str:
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
    return str(key).strip().lower().replace("-", "_")


def choices_of(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices_of(part)]
