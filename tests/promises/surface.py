"""The public surface as data. `python -m tests.promises.surface` records what has been added to it."""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import sys
from importlib import import_module
from pathlib import Path

import grpo
from grpo.cli import main
from grpo.runtime.config import Section

SNAPSHOT = Path(__file__).with_name("surface.json")
# Those of the commands' files and of the runner's `train_cfg`. An exported one, as `GRPOConfig` is, is found anyway.
CONFIGS = {
    "grpo eval --config": "grpo.evaluation.config:EvalConfig",
    "grpo eval-reward --config": "grpo.evaluation.config:EvalRewardConfig",
    "grpo export --config": "grpo.models.config:ExportConfig",
    "grpo sac --config": "grpo.control.config:GymConfig",
    "OffPolicyRunner train_cfg": "grpo.control.config:RunnerConfig",
}
SPECIAL = ("__call__", "__len__", "__iter__", "__getitem__", "__enter__")
LOWER, UPPER = ("minimum", "exclusiveMinimum", "minLength", "minItems"), ("maximum", "exclusiveMaximum")


def present():
    """Maps each name to what a program may rely on in it."""
    surface = dict(_commands())
    for package in ["grpo", *(one.name for one in pkgutil.iter_modules(grpo.__path__, "grpo.") if one.ispkg)]:
        for name in getattr(module := import_module(package), "__all__", ()):
            surface |= _described(f"{package}.{name}", getattr(module, name))
    for name, home in CONFIGS.items():
        with contextlib.suppress(ImportError, AttributeError):  # then its keys are reported as gone
            surface |= _keys(name, pkgutil.resolve_name(home))
    return surface


def recorded():
    return json.loads(SNAPSHOT.read_text())


def breaks(old, new):
    """How a program written against `old` could fail on `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        now = new[name]
        for aspect in sorted(before.keys() | now.keys()):
            if not _is_kept(aspect, before.get(aspect), now.get(aspect)):
                yield f"{name}: {aspect} was {before.get(aspect)}, and is {now.get(aspect)}"
    for name in sorted(new.keys() - old.keys()):
        if new[name].get("required") and re.sub(r"[ .][^ .]+$", "", name) in old:
            yield f"{name} is new, and required"


def _is_kept(aspect, before, now):
    match aspect:
        case "positional":
            return (now or [])[: len(before or [])] == (before or [])
        case "keywords" | "accepts":
            return set(before or []) <= set(now or [])
        case "needs":
            return set(now or []) <= set(before or [])
        case "defaults":
            return (before or {}).items() <= (now or {}).items()
        case "required":
            return bool(before or not now)
        case _ if aspect in LOWER + UPPER:
            return now is None or (before is not None and (now <= before if aspect in LOWER else now >= before))
    return before is None or before == now


def _help(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue())


def _commands():
    for command in re.search(r"\{(.+?)\}", _help())[1].split(","):
        yield f"grpo {command}", {}
        for flags in re.findall(r"^  (-\S.*?)(?:  |$)", _help(command), re.MULTILINE):
            yield from ((f"grpo {command} {flag.split()[0]}", {}) for flag in flags.split(", "))


def _described(name, thing):
    if inspect.isclass(thing) and issubclass(thing, Section):
        yield from _keys(name, thing)
    else:
        yield name, _signature(thing) if callable(thing) else {}
    ours = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("grpo.")]
    for member in sorted({member for kind in ours for member in vars(kind)}):
        if member in SPECIAL or not member.startswith(("_", "model_config", "model_post_init")):
            yield f"{name}.{member}", _member(thing, member)


def _member(kind, name):
    member = getattr(kind, name)
    if isinstance(member, property):
        return {"accepts": ["get", *["set"] * bool(member.fset)]}
    return _signature(member) if inspect.isroutine(member) else {}


def _signature(function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    keywords = [one.name for one in named if one.kind != one.POSITIONAL_ONLY]
    aspects = {
        "positional": [one.name for one in named if one.kind != one.KEYWORD_ONLY],
        "keywords": keywords + ["**" for one in parameters if one.kind == one.VAR_KEYWORD],
        "needs": [one.name for one in named if one.default is one.empty],
        "defaults": {one.name: _shown(one.default) for one in named if one.default is not one.empty},
    }
    return {"is_async": inspect.iscoroutinefunction(function)} | {key: one for key, one in aspects.items() if one}


def _shown(value):
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def _keys(name, section, separator=" "):
    schema = section.model_json_schema()
    properties = (schema if "properties" in schema else schema["$defs"][section.__name__])["properties"]
    if separator == " ":
        yield name, {}
    for key, field in section.model_fields.items():
        forms = list(_forms(properties[key]))
        aspects = {"accepts": sorted({str(one) for form in forms for one in _values(form)})}
        aspects |= {limit: form[limit] for form in forms for limit in LOWER + UPPER if limit in form}
        inner = list(_sections(field.annotation))
        if field.is_required():
            aspects["required"] = True
        elif not inner:
            aspects["default"] = repr(field.get_default(call_default_factory=True))
        yield f"{name}{separator}{key}", aspects
        for kind in inner:
            yield from _keys(f"{name}{separator}{key}", kind, ".")


def _forms(schema):
    for form in schema.get("anyOf", [schema]):
        yield form
        yield from _forms(form["items"]) if form.get("items") else ()


def _values(form):
    values = form.get("enum") or [form.get("const", form.get("type", "object"))]
    return [*values, "integer"] if values == ["number"] else values


def _sections(kind):
    if isinstance(kind, type) and issubclass(kind, Section):
        yield kind
    for part in getattr(kind, "__args__", ()):
        yield from _sections(part)


if __name__ == "__main__":
    surface = present()
    if broken := list(breaks(recorded(), surface)):
        sys.exit("\n".join(["Not recorded, since this would break users' programs:", *broken]))
    lines = (f"{json.dumps(name)}: {json.dumps(surface[name])}" for name in sorted(surface))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
