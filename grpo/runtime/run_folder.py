"""A run's folder: who may write to it, and its logs."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from grpo.runtime.checkpoint import Checkpoints
from grpo.runtime.errors import UserError
from grpo.runtime.files import check_format, json_line, write_text

FORMAT_VERSION = 1

_OURS = ("config.yaml", "metrics.jsonl", "curriculum.jsonl", "rollouts", "checkpoints", "final")
_ANOTHER_TRAINERS = ("checkpoint-*", "model*.safetensors", "adapter_model.safetensors")


class RunFolder:
    def __init__(self, path: str | Path, algorithm: str = "grpo") -> None:
        self.path, self._algorithm = Path(path).expanduser(), algorithm
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.final = self.path / "final"
        self.logs = self.path / "logs"
        self._metrics = self.path / "metrics.jsonl"
        self._choices = self.path / "curriculum.jsonl"
        self._rollouts = self.path / "rollouts"

    def check(self, resume: bool) -> None:
        """Refuses a folder in which this run would destroy something. Writes nothing."""
        existing = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"output_dir: {existing} is not a folder that can be written to.")
        if not self.facts():
            if taken := [path.name for name in (*_OURS, *_ANOTHER_TRAINERS) for path in self.path.glob(name)]:
                raise UserError(f"{self.path} is not a run, but holds {', '.join(taken)}. Choose another output_dir.")
        elif (algorithm := self.facts().get("algorithm", "grpo")) != self._algorithm:
            raise UserError(f"{self.path} holds a {algorithm.upper()} run. Choose another output_dir.")
        elif self.final.exists() and not self.checkpoints.steps():
            raise UserError(f"{self.path} holds a finished run and no checkpoint of it. Choose another output_dir.")
        elif not resume and (self.checkpoints.steps() or any(row["step"] for row in self.read_metrics())):
            raise UserError(f"{self.path} already holds a run. Set `resume` to go on with it, or another output_dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        with held:
            yield

    def facts(self) -> dict[str, Any]:
        """What `run.json` holds; nothing before the run starts."""
        path = self.path / "run.json"
        if not path.exists():
            return {}
        try:
            facts = json.loads(path.read_bytes())
            version = facts["format_version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or another program's. Choose another output_dir.") from None
        check_format(path, version, FORMAT_VERSION)
        return facts

    def describe(self, config: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        self.write_facts({"algorithm": self._algorithm, **facts})
        write_text(self.path / "config.yaml", [yaml.safe_dump(config, sort_keys=False, allow_unicode=True)])

    def write_facts(self, facts: Mapping[str, Any]) -> None:
        write_text(self.path / "run.json", [json.dumps({"format_version": FORMAT_VERSION, **facts}, indent=2), "\n"])

    def read_metrics(self) -> list[dict[str, Any]]:
        return _read_log(self._metrics)

    def write_metrics(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self._metrics, map(json_line, rows))

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        _append(self._metrics, [row])

    def append_choices(self, step: int, outcomes: Sequence[Mapping[str, Any]]) -> None:
        if outcomes:
            _append(self._choices, ({"step": step, **outcome} for outcome in outcomes))

    def write_rollouts(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self._rollouts / f"step-{step:06d}.jsonl", map(json_line, rows))

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forgets the logs of steps after `step`, which are about to be run again. Returns the metrics kept."""
        kept = [row for row in self.read_metrics() if row["step"] <= step]
        self.write_metrics(kept)
        if self._choices.exists():
            write_text(self._choices, (json_line(row) for row in _read_log(self._choices) if row["step"] <= step))
        for path in self._rollouts.glob("step-" + "[0-9]" * 6 + ".jsonl"):
            if int(path.stem.removeprefix("step-")) > step:
                path.unlink()
        return kept


def _read_log(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1] if line.strip()]  # a kill may have cut the last one short


def _append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))
