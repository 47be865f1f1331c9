"""A run's folder: who may write to it, and its logs."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from grpo.records import Image
from grpo.runtime.config import flatten
from grpo.runtime.console import say, warn
from grpo.runtime.errors import DiskFull, UserError
from grpo.runtime.files import append_text, check_format, clear_leftovers, json_line, needing_room, write_text
from grpo.runtime.secrets import masked
from grpo.runtime.thumbnails import write_thumbnails
from grpo.runtime.yaml_text import dump_yaml

if TYPE_CHECKING:
    from grpo.runtime.checkpoint import Checkpoints
    from grpo.runtime.ranks import Ranks

FORMAT_VERSION = 3  # 2 had no images or branches, and 1 also no split.json and no masked keys. Both still open.

_KINDS = {"grpo": "a GRPO", "sac": "a SAC", "sft": "an SFT", "reward": "a reward model's"}
_OURS = ("config.yaml", "metrics.jsonl", "curriculum.jsonl", "rollouts", "checkpoints", "final")
_ANOTHER_TRAINERS = ("checkpoint-*", "model*.safetensors", "adapter_model.safetensors")


class RunFolder:
    """The files of one run: its lock, `run.json`, `config.yaml`, logs, checkpoints and `final/`.

    The logs never lag a checkpoint: what a full disk kept out of them stays pending, and is written before a save.
    """

    def __init__(self, path: str | Path, algorithm: str = "grpo") -> None:
        self.path = Path(path).expanduser()
        self.final = self.path / "final"
        self.logs = self.path / "logs"
        self.algorithm = algorithm
        self._metrics = self.path / "metrics.jsonl"
        self._choices = self.path / "curriculum.jsonl"
        self._rollouts = self.path / "rollouts"
        self._lock = self.path / ".lock"
        self._holds_lock = False
        self._pending_writes: deque[Callable[[], None]] = deque()

    @cached_property
    def checkpoints(self) -> "Checkpoints":
        from grpo.runtime.checkpoint import Checkpoints  # it imports torch, which a report does without

        return Checkpoints(self.path / "checkpoints", before_save=self.flush_logs)

    def share_with(self, ranks: "Ranks") -> None:
        """Refuses a folder that some rank cannot reach, and has the ranks verify checkpoints. Every rank calls it."""
        from grpo.runtime.shared_files import SharedFiles

        def check() -> None:
            self.check(resume=True)
            files.check_shared(self.path)

        if ranks.count > 1:
            files = SharedFiles(ranks)
            self.checkpoints.checksums = files.checksums
            ranks.lead(check)

    def check(self, resume: bool) -> None:
        """Refuses a folder in which this run would destroy something. Writes nothing."""
        existing = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"output_dir: {existing} is not a folder that can be written to.")
        self.check_not_in_use()
        facts = self.facts()
        if not facts:
            # A run that was stopped just before it wrote run.json has left an empty log.
            found = (path for name in (*_OURS, *_ANOTHER_TRAINERS) for path in self.path.glob(name))
            taken = [path.name for path in found if path != self._metrics or path.stat().st_size]
            if taken:
                raise UserError(f"{self.path} is not a run, but holds {', '.join(taken)}. Choose another output_dir.")
        elif facts["algorithm"] != self.algorithm:
            kind = _KINDS.get(facts["algorithm"], "another kind of")
            raise UserError(f"{self.path} holds {kind} run. Choose another output_dir.")
        elif self.final.exists() and not self.checkpoints.steps():
            raise UserError(f"{self.path} holds a finished run and no checkpoint of it. Choose another output_dir.")
        elif not resume and (self.checkpoints.steps() or any(row["step"] for row in self.read_metrics())):
            raise UserError(f"{self.path} already holds a run. Set `resume` to go on with it, or another output_dir.")

    def check_not_in_use(self) -> None:
        """Refuses a folder that another process has locked.

        Call it before the weights load, which could take the memory that the other process needs.
        """
        if not self._holds_lock and self._lock.exists():
            with self.locked():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the lock. It surrounds a run, so it also names a full disk that a tracker or a delivery meets."""
        with needing_room(f"{self.path} or a temporary file"):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                held = FileLock(self._lock).acquire(blocking=False)
            except Timeout:
                raise UserError(f"Another process is using {self.path}. Wait, or choose another output_dir.") from None
            self._holds_lock = True
            try:
                with held:
                    yield
            finally:
                self._holds_lock = False

    def facts(self) -> dict[str, Any]:
        """What `run.json` holds; nothing before the run starts."""
        path = self.path / "run.json"
        if not path.exists():
            return {}
        not_ours = UserError(f"{path} is damaged, or another program's. Choose another output_dir.")
        try:
            facts = json.loads(path.read_bytes())
            version = facts["format_version"]
        except (ValueError, KeyError, TypeError):
            raise not_ours from None
        check_format(path, version, FORMAT_VERSION)
        if "algorithm" not in facts:
            raise not_ours
        return facts

    def describe(self, config: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        """Writes `run.json` and `config.yaml`."""
        self.write_facts(facts)
        write_text(self.path / "config.yaml", [dump_yaml(config)])

    def note_changes(self, step: int, before: Mapping[str, Any], config: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Says which settings differ after `step`. Returns all such changes, since `config.yaml` keeps the last."""
        old = flatten(masked(before))  # a checkpoint of format 2 holds keys
        new = flatten(config)
        changes = [
            {"step": step, "setting": key, "from": old[key], "to": new[key]}
            for key in new
            if key in old and key != "resume" and old[key] != new[key]
        ]
        for change in changes:
            say("After step {step}, {setting} changes from {from!r} to {to!r}.".format_map(change))
        earlier = masked(self.facts().get("changes", []))
        return [change for change in earlier if change["step"] < step] + changes

    def write_facts(self, facts: Mapping[str, Any]) -> None:
        document = {"format_version": FORMAT_VERSION, "algorithm": self.algorithm, **facts}
        write_text(self.path / "run.json", [json.dumps(document, indent=2), "\n"])

    def read_metrics(self) -> list[dict[str, Any]]:
        return _read_log(self._metrics)

    def write_metrics(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self._metrics, map(json_line, rows))

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        self._pending_writes.append(partial(append_text, self._metrics, json_line(row)))
        self.flush_logs()

    def append_choices(self, step: int, outcomes: Sequence[Mapping[str, Any]]) -> None:
        """Adds a curriculum's outcomes to `curriculum.jsonl`."""
        if outcomes:
            lines = (json_line({"step": step, **outcome}) for outcome in outcomes)
            self._write_or_defer(partial(append_text, self._choices, "".join(lines)))

    def write_rollouts(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        self._write_or_defer(partial(write_text, self._rollouts / f"step-{step:06d}.jsonl", list(map(json_line, rows))))

    def write_thumbnails(self, images: Sequence[Image]) -> None:
        if images:
            self._write_or_defer(partial(write_thumbnails, self.path, images))

    def flush_logs(self) -> None:
        """Makes the pending writes, in order. Raises `DiskFull` if there is still no room."""
        while self._pending_writes:
            self._pending_writes[0]()
            self._pending_writes.popleft()

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forgets the logs of steps after `step`, which are about to be run again. Returns the metrics kept."""
        self.flush_logs()
        clear_leftovers(self._rollouts, "step-*")
        kept = [row for row in self.read_metrics() if row["step"] <= step]
        self.write_metrics(kept)
        if self._choices.exists():
            write_text(self._choices, (json_line(row) for row in _read_log(self._choices) if row["step"] <= step))
        for path in self._rollouts.glob("step-" + "[0-9]" * 6 + ".jsonl"):
            if int(path.stem.removeprefix("step-")) > step:
                path.unlink()
        return kept

    def _write_or_defer(self, write: Callable[[], None]) -> None:
        """Writes a log if there is room. A full disk stops the run only at the step's metrics, its last log."""
        self._pending_writes.append(write)
        with suppress(DiskFull):
            self.flush_logs()


def _read_log(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    rows = []
    for number, line in enumerate(lines[:-1], 1):  # a kill may have cut the last one short
        try:
            if line.strip():
                rows.append(json.loads(line))
        except ValueError:  # as after a loss of power, and no reason to give up the run
            warn(f"{path}, line {number} is damaged, and is left out.")
    return rows
