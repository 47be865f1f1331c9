"""A model card. It may be published, so it names no folders, and leaves out prompts, rewards and addresses."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from grpo.runtime.config import flatten
from grpo.runtime.files import write_text

_SETTINGS = (
    "seed",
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
    "lora.",
)
_NOT_QUANTISED = ("loading.quantization", "none")
_METRICS = ("reward", "eval/reward", "completions/mean_length")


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
    adapter_file, settings = folder / "adapter_config.json", flatten(config)
    adapter = json.loads(adapter_file.read_bytes()) if adapter_file.exists() else {}
    base = adapter.get("base_model_name_or_path") or settings.get("model")
    data = dataset_name or settings.get("data.path")
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": list(dict.fromkeys(["grpo", *([tags] if isinstance(tags, str) else tags or [])])),
        **({"base_model": base} if _is_hub_id(base) else {}),
        **({"datasets": [data]} if _is_hub_id(data) else {}),
    }
    title = model_name or settings.get("run_name") or Path(settings.get("output_dir") or "model").name
    summary = ("An adapter" if adapter else "A model") + " trained with GRPO"
    summary += f" from {_source(base)}" if base else ""
    summary += f" on {_source(data)}" if isinstance(data, str) else ""
    summary += f", up to step {metrics[-1]['step']}." if metrics else "."
    library, kind = ("peft", "AutoPeftModelForCausalLM") if adapter else ("transformers", "AutoModelForCausalLM")
    # The adapter, or a quantised base, may have come from Python, and a loss may be named by its path.
    settings |= {"lora.rank": adapter.get("r"), "lora.alpha": adapter.get("lora_alpha")} if adapter else {}
    shown = [
        (key, Path(value).name if key.startswith("loss.") and isinstance(value, str) else value)
        for key, value in settings.items()
        if key.startswith(_SETTINGS) and value not in (None, []) and (key, value) != _NOT_QUANTISED
    ]
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_literal(title)}",
        summary,
        f'```python\nfrom {library} import {kind}\n\nmodel = {kind}.from_pretrained("FOLDER_OR_HUB_ID")\n```',
        _table("Training", ("Metric", "First", "Last"), _first_and_last(metrics)),
        _table("Settings", ("Setting", "Value"), shown),
    ]
    write_text(folder / "README.md", ["\n\n".join(filter(None, parts)), "\n"])


def _is_hub_id(name: Any) -> bool:
    """The Hub rejects a card whose header names anything else."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _source(name: str) -> str:
    return _literal(name if _is_hub_id(name) else Path(name).name)


def _first_and_last(metrics: Sequence[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    rows = []
    for name in _METRICS:
        if known := [row for row in metrics if row.get(name) is not None]:
            rows.append((name, *(f"{row[name]:.4g} at step {row['step']}" for row in (known[0], known[-1]))))
    return rows


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    body = [[_literal(cell) for cell in row] for row in rows]
    lines = (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
    return f"## {title}\n\n" + "\n".join(lines) if body else ""


def _literal(value: Any) -> str:
    """On one line, and neither Markdown nor HTML. An underscore inside a word does nothing."""
    line = " ".join(str(value).split()).encode(errors="backslashreplace").decode()
    return re.sub(r"[\\`*\[\]<>|&#~$!:@]|\b_+|_+\b", lambda found: "".join(f"\\{one}" for one in found[0]), line)
