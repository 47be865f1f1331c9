"""Writes a saved model's card. It may be published, so it names no folders, prompts, rewards or addresses."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from safetensors import safe_open

from grpo.models.base_record import BaseRecord, read_base_record
from grpo.models.hardware import DTYPES
from grpo.runtime.config import flatten
from grpo.runtime.files import write_text

_SETTINGS = (
    "seed",
    "batch_size",
    "loss.",
    "optim.optimizer",
    "optim.learning_rate",
    "optim.lr_scheduler_type",
    "rollout.group_size",
    "rollout.prompts_per_step",
    "rollout.max_completion_length",
    "rollout.temperature",
    "loading.quantization",
    "loading.added_tokens",
    "loading.processor_kwargs.",
    "loading.train_vision",
    "lora.",
)
_NOT_WORTH_A_ROW = (("loading.quantization", "none"), ("loading.train_vision", False))
_METRICS = ("reward", "eval/reward", "teacher/kl", "eval/teacher/kl", "completions/mean_length")
_SUPERVISED_METRICS = ("loss", "eval/loss", "eval/accuracy")


def write_model_card(
    folder: Path,
    config: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]],
    *,
    model_name: str | None = None,
    dataset_name: str | None = None,
    tags: str | Sequence[str] | None = None,
) -> None:
    """Writes `README.md` beside a saved model. `config` is a run's, as JSON values, and `metrics` its rows."""
    settings = flatten(config)
    adapter_file = folder / "adapter_config.json"
    adapter = json.loads(adapter_file.read_bytes()) if adapter_file.exists() else {}
    base = adapter.get("base_model_name_or_path") or settings.get("model")
    data = dataset_name or settings.get("data.path")
    title = model_name or settings.get("run_name") or Path(settings.get("output_dir") or "model").name
    sees = _is_multimodal(folder)
    scores = _is_classifier(folder, adapter)
    is_supervised = "batch_size" in settings
    has_own_code = bool(settings.get("loading.trust_remote_code"))
    if scores:
        code = _scoring_code(is_adapter=bool(adapter), has_own_code=has_own_code)
    else:
        code = _loading_code(folder, is_adapter=bool(adapter), sees=sees, has_own_code=has_own_code)
    method = "trained as a reward model" if scores else "trained with SFT" if is_supervised else "trained with GRPO"
    task = "text-classification" if scores else "image-text-to-text" if sees else "text-generation"
    parts = [
        _header(base, data, tags, task, is_adapter=bool(adapter)),
        f"# {_literal(title)}",
        _summary(f"{'An adapter' if adapter else 'A model'} {method}", base, data, metrics),
        f"```python\n{code}\n```",
        _usage(config),
        _table(
            "Training",
            ("Metric", "First", "Last"),
            _first_and_last(metrics, _SUPERVISED_METRICS if is_supervised else _METRICS),
        ),
        _table("Settings", ("Setting", "Value"), _shown_settings(settings, adapter)),
    ]
    write_text(folder / "README.md", ["\n\n".join(filter(None, parts)), "\n"])


def _is_multimodal(folder: Path) -> bool:
    """Whether the saved model, or an adapter's base, has a vision tower. Its processor may not have loaded."""
    if (folder / "processor_config.json").exists():
        return True
    if (folder / "config.json").exists():
        return "vision_config" in json.loads((folder / "config.json").read_bytes())
    if not (folder / "adapter_model.safetensors").exists():
        return False
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        names = file.keys()
    return any(".language_model." in name or ".text_model." in name for name in names)


def _is_classifier(folder: Path, adapter: Mapping[str, Any]) -> bool:
    if adapter or not (folder / "config.json").exists():
        return adapter.get("task_type") == "SEQ_CLS"
    kinds = json.loads((folder / "config.json").read_bytes()).get("architectures") or []
    return any(kind.endswith("ForSequenceClassification") for kind in kinds)


def _header(base: Any, data: Any, tags: str | Sequence[str] | None, task: str, is_adapter: bool) -> str:
    """The YAML front matter that the Hub reads."""
    if isinstance(tags, str):
        tags = [tags]
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": task,
        "tags": list(dict.fromkeys(["grpo", *(tags or [])])),
    }
    if _is_hub_id(base):
        header["base_model"] = base
    if _is_hub_id(data):
        header["datasets"] = [data]
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---"


def _summary(subject: str, base: Any, data: Any, metrics: Sequence[Mapping[str, Any]]) -> str:
    summary = subject
    if base:
        summary += f" from {_source(base)}"
    if isinstance(data, str):
        summary += f" on {_source(data)}"
    if metrics:
        summary += f", up to step {metrics[-1]['step']}"
    return f"{summary}."


def _shown_settings(settings: dict[str, Any], adapter: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The rows of the table of settings. `adapter` is PEFT's saved config, or empty."""
    if adapter:  # it may have come from Python, and then the settings do not describe it
        settings = settings | {"lora.rank": adapter.get("r"), "lora.alpha": adapter.get("lora_alpha")}
    rows = []
    for key, value in settings.items():
        if not key.startswith(_SETTINGS) or value in (None, []) or (key, value) in _NOT_WORTH_A_ROW:
            continue
        if key == "loss.teacher_timeout" or (key.startswith("loss.teacher") and not settings["loss.teacher"]):
            continue
        if key == "loss.teacher" and "://" in value:
            value = "a vLLM server"
        may_be_path = key.startswith("loss.") and isinstance(value, str)
        rows.append((key, Path(value).name if may_be_path else value))
    return rows


def _loading_code(folder: Path, is_adapter: bool, sees: bool, has_own_code: bool) -> str:
    """Python that loads the saved model as it was trained, with transformers and PEFT alone."""
    record = read_base_record(str(folder)) if is_adapter else None
    arguments = _base_arguments(record) if record else []
    if has_own_code:
        arguments.append("trust_remote_code=True,")

    from_peft = []
    from_transformers = []
    statements = ['name = "FOLDER_OR_HUB_ID"']
    if sees and is_adapter:  # PEFT has no auto class for such a model
        from_peft += ["PeftConfig", "PeftModel"]
        from_transformers += ["AutoModelForImageTextToText"]
        base = ["adapter.base_model_name_or_path,", "revision=adapter.revision,"]
        statements += [
            "adapter = PeftConfig.from_pretrained(name)",
            _call("base = AutoModelForImageTextToText.from_pretrained", [*base, *arguments]),
            "model = PeftModel.from_pretrained(base, name)",
        ]
    elif is_adapter:
        from_peft += ["AutoPeftModelForCausalLM"]
        statements += [_call("model = AutoPeftModelForCausalLM.from_pretrained", ["name,", *arguments])]
    else:
        kind = "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"
        from_transformers += [kind]
        statements += [_call(f"model = {kind}.from_pretrained", ["name,", *arguments])]
    if (folder / "processor_config.json").exists():
        from_transformers.append("AutoProcessor")
        statements.append("processor = AutoProcessor.from_pretrained(name)")
    if record and record.quantization:
        from_transformers.append("BitsAndBytesConfig")
    if record:
        from_transformers.append("GenerationConfig")

    imports = ["import torch"] if record else []
    for library, names in (("peft", from_peft), ("transformers", from_transformers)):
        if names:
            imports.append(f"from {library} import {', '.join(names)}")
    return "\n".join([*imports, "", *statements])


def _scoring_code(is_adapter: bool, has_own_code: bool) -> str:
    """Python that loads a saved reward model."""
    library, kind = ("peft", "AutoPeftModel") if is_adapter else ("transformers", "AutoModel")
    kind += "ForSequenceClassification"
    arguments = ["name,", "num_labels=1,", *(["trust_remote_code=True,"] if has_own_code else [])]
    load = _call(f"model = {kind}.from_pretrained", arguments)
    return "\n".join([f"from {library} import {kind}", "", 'name = "FOLDER_OR_HUB_ID"', load])


def _base_arguments(record: BaseRecord) -> list[str]:
    """Lines of arguments that load the base as in training. PEFT alone would load it, and its stops, as published."""
    dtype = DTYPES[record.precision]
    lines = [f"dtype={dtype},", "generation_config=GenerationConfig.from_pretrained(name),"]
    if record.quantization:
        lines.append("quantization_config=BitsAndBytesConfig(")
        lines += [f"    {name}={value!r}," for name, value in record.quantization.items()]
        if record.quantization.get("load_in_8bit"):
            lines.append("    llm_int8_threshold=1e-7,  # as in training, only the weights are rounded")
        else:
            lines.append(f"    bnb_4bit_compute_dtype={dtype},")
        lines.append("),")
    return lines


def _call(function: str, lines: Sequence[str]) -> str:
    """A call whose arguments are these lines, each ending in a comma."""
    if len(lines) == 1:
        return f"{function}({lines[0].removesuffix(',')})"
    return "\n".join([f"{function}(", *(f"    {line}" for line in lines), ")"])


def _usage(config: Mapping[str, Any]) -> str:
    """A list of what training did that the saved files cannot do by themselves."""
    data = config.get("data", {})
    notes = []
    variables = data.get("chat_template_kwargs")
    if variables:
        given = ", ".join(f"{name}={_unless_prose(value)}" for name, value in variables.items())
        notes.append(f"Give `apply_chat_template` what it had in training: {_literal(given)}.")
    if data.get("chat") is False:
        notes.append("String prompts did not go through the chat template.")
    leads = [f"`data.{name}`" for name in ("system_prompt", "few_shot", "prefill") if data.get(name)]
    if leads:
        notes.append(f"Prompts also had the run's {' and '.join(leads)}, which this card leaves out.")
    stops = config.get("rollout", {}).get("stop_strings")
    if stops:
        notes.append(
            f"To end responses as in training, give `generate` the tokenizer and {_literal(f'stop_strings={stops}')}."
        )
    return "\n".join(f"- {note}" for note in notes)


def _unless_prose(value: Any) -> str:
    """The value if it is a switch, a number or a word, and otherwise dots, since it may be part of a prompt."""
    return repr(value) if re.fullmatch(r"[\w.-]{1,16}", str(value)) else "..."


def _is_hub_id(name: Any) -> bool:
    """Whether it names a repository on the Hub, which rejects a card whose header names anything else."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _source(name: str) -> str:
    return _literal(name if _is_hub_id(name) else Path(name).name)


def _first_and_last(metrics: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[tuple[str, ...]]:
    """A held-out metric has a row for each named set."""
    logged = dict.fromkeys(name for row in metrics for name in row)
    rows = []
    for name in logged:
        if name not in names and re.sub("^eval/[^/]+/", "eval/", name) not in names:
            continue
        known = [row for row in metrics if row.get(name) is not None]
        if known:
            rows.append((name, *(f"{row[name]:.4g} at step {row['step']}" for row in (known[0], known[-1]))))
    return rows


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    body = [[_literal(cell) for cell in row] for row in rows]
    lines = (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
    return f"## {title}\n\n" + "\n".join(lines) if body else ""


def _literal(value: Any) -> str:
    """The value on one line, escaped so that it is neither Markdown nor HTML. An underscore in a word needs none."""
    line = " ".join(str(value).split()).encode(errors="backslashreplace").decode()
    return re.sub(r"[\\`*\[\]<>|&#~$!:@]|\b_+|_+\b", lambda found: "".join(f"\\{one}" for one in found[0]), line)
