"""The public surface as data: the commands, settings and Python names that the manual shows.

`python -m tests.promises.surface` records what has been added to it.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import sys
from pathlib import Path

from grpo.cli import main
from grpo.cli.reference import COMMANDS
from grpo.runtime.config import Section

SNAPSHOT = Path(__file__).with_name("surface.json")
# Each Python name of the manual, by the path that users import, with the members that the manual shows.
PYTHON_NAMES = {
    "grpo:GRPOConfig": "from_trl",
    "grpo:GRPOTrainer": """
        train evaluate save_model push_to_hub add_callback create_model_card log_metrics save_metrics save_state end""",
    "grpo:Learner": """
        __enter__ logprobs scores forward_backward forward optim_step zero_grad keep_reference sample save load
        save_model close""",
    "grpo:NotFinite": "",
    "grpo:Sample": "",
    "grpo.buffer:DetachedReplayBuffer": "append extend sample get_length clear state_dict load_state_dict close",
    "grpo.buffer:GroupAwareReplayBuffer": """
        start_group add_response sample_ready sample_batch reject counts state_dict load_state_dict""",
    "grpo.cli:main": "",  # users copy recipes/grpo.py, which calls it
    "grpo.control:Dock": "get_observations step set_tasks set_next_tasks",
    "grpo.control:OffPolicyRunner": """
        learn current_learning_iteration save load get_inference_policy export_policy_to_onnx export_policy_to_jit
        add_git_repo_to_log close""",
    "grpo.control:Reach": "get_observations step",
    "grpo.control:SAC": "act store_transition update get_inference_policy state_dict load_state_dict",
    "grpo.curriculum:TaskManager": "get_tasks update state_dict load_state_dict",
    "grpo.curriculum:TaskSettings": "",
    "grpo.envs:Doors": "",
    "grpo.envs:EnvPool": "__enter__ acquire release lease update_scenario shutdown size available scenario_path",
    "grpo.envs:RustEnvHandle": "reset step close",
    "grpo.envs:calculator": "",
    "grpo.rewards:episode_return": "",
    "grpo.rewards:format_check": "",
    "grpo.rewards:length": "",
    "grpo.rewards:length_penalty": "",
    "grpo.rewards:math_answer": "",
    "grpo.rewards:math_solution": "",
    "grpo.rewards:tag_count": "",
}
# Users give these settings as a dict, so their keys are promised and the place of their class is not.
RUNNER_CONFIG = "grpo.control.runner_config:RunnerConfig"
NOT_FOR_USERS = ("self", "launch")  # parameters. The trainer gives its learner the ranks that it has joined.
LOWER_LIMITS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER_LIMITS = ("maximum", "exclusiveMaximum")


def present():
    """Maps each name to what a program may rely on in it."""
    surface = dict(_commands())
    for command, config in COMMANDS.items():
        if command != "train":  # its keys are GRPOConfig's
            surface.update(described(f"grpo {command} --config", config))
    surface.update(described("OffPolicyRunner train_cfg", pkgutil.resolve_name(RUNNER_CONFIG)))
    for path, members in PYTHON_NAMES.items():
        name = path.replace(":", ".")
        try:
            thing = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue  # `breaks` reports it as gone
        surface.update(described(name, thing))
        for member in members.split():
            if hasattr(thing, member):
                surface.update(described(f"{name}.{member}", getattr(thing, member)))
    return surface


def recorded():
    return json.loads(SNAPSHOT.read_text())


def breaks(old, new):
    """Yields each way in which a program written against the surface `old` could fail on `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        now = new[name]
        for aspect in sorted(before.keys() | now.keys()):
            if not _is_kept(aspect, before.get(aspect), now.get(aspect)):
                yield f"{name}: {aspect} was {before.get(aspect)}, and is {now.get(aspect)}"
    for name in sorted(new.keys() - old.keys()):
        parent = re.sub(r"[ .][^ .]+$", "", name)
        if new[name].get("required") and parent in old:
            yield f"{name} is new, and required"


def described(name, thing):
    """Yields the surface's entries for one Python object."""
    if inspect.isclass(thing) and issubclass(thing, Section):
        yield name, {}
        yield from _settings(f"{name} ", thing)
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield name, {}
    elif isinstance(thing, property):
        yield name, {"accepts": ["get", "set"] if thing.fset else ["get"]}
    else:
        yield name, _signature(thing)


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
        case _ if aspect in LOWER_LIMITS:
            return now is None or (before is not None and now <= before)
        case _ if aspect in UPPER_LIMITS:
            return now is None or (before is not None and now >= before)
    return before is None or before == now


def _help(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue())


def _commands():
    """Yields an entry for each command and flag that `--help` lists."""
    for command in re.search(r"\{(.+?)\}", _help())[1].split(","):
        yield f"grpo {command}", {}
        for spellings in re.findall(r"^  (-\S.*?)(?:  |$)", _help(command), re.MULTILINE):
            for flag in spellings.split(", "):
                yield f"grpo {command} {flag.split()[0]}", {}


def _signature(function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name not in NOT_FOR_USERS]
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
    if isinstance(value, frozenset):  # its order differs from one process to the next
        value = sorted(value)
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def _settings(prefix, section):
    """Yields an entry for each setting: the values it accepts, its limits and its default."""
    schema = section.model_json_schema()
    if "properties" not in schema:
        schema = schema["$defs"][section.__name__]
    for key, field in section.model_fields.items():
        forms = list(_forms(schema["properties"][key]))
        aspects = {"accepts": sorted({str(one) for form in forms for one in _values(form)})}
        aspects |= {limit: form[limit] for form in forms for limit in LOWER_LIMITS + UPPER_LIMITS if limit in form}
        inner_sections = list(_sections(field.annotation))
        if field.is_required():
            aspects["required"] = True
        elif not inner_sections:
            aspects["default"] = repr(field.get_default(call_default_factory=True))
        yield prefix + key, aspects
        for inner in inner_sections:
            yield from _settings(f"{prefix}{key}.", inner)


def _forms(schema):
    """Yields the schema of each alternative of a union, and of the items of each list."""
    for form in schema.get("anyOf", [schema]):
        yield form
        if form.get("items"):
            yield from _forms(form["items"])


def _values(form):
    values = form.get("enum") or [form.get("const", form.get("type", "object"))]
    return [*values, "integer"] if values == ["number"] else values


def _sections(kind):
    if isinstance(kind, type) and issubclass(kind, Section):
        yield kind
    for part in getattr(kind, "__args__", ()):
        yield from _sections(part)


def record():
    surface = present()
    broken = list(breaks(recorded(), surface))
    if broken:
        sys.exit("\n".join(["Not recorded, since this would break users' programs:", *broken]))
    lines = (f"{json.dumps(name)}: {json.dumps(surface[name])}" for name in sorted(surface))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
