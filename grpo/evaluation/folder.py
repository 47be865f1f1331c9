"""An evaluation's folder: logs that grow a row at a time, so that an interrupt loses only the work in flight."""

import hashlib
import inspect
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from grpo.data.rows import Row
from grpo.evaluation.config import Evaluation
from grpo.rewards.digests import digest_of_code
from grpo.rewards.functions import Reward
from grpo.rewards.service import Service
from grpo.runtime.config import check_keys_given, flatten
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.files import check_format, json_line, write_text
from grpo.runtime.interrupts import Interrupts
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.secrets import masked
from grpo.runtime.versions import versions
from grpo.runtime.yaml_text import dump_yaml

FORMAT_VERSION = 1

RESPONSES, BASELINE_RESPONSES, SCORES = _LOGS = "responses.jsonl", "baseline_responses.jsonl", "scores.jsonl"
_UNITS_TO_RETRY = 64
# Settings that change how fast the logs are written, or only how they are summed up.
_FREE_TO_CHANGE = {
    *("output_dir", "resume", "scoring", "k", "pass_threshold", "pass_reward", "run", "engine", "memory_gb", "vllm"),
    *("device", "tokens_per_batch", "api_key_env", "concurrency", "retries", "timeout"),
}


class EvaluationFolder:
    def __init__(self, config: Evaluation, command: str) -> None:
        """Refuses a folder in which this would destroy something. Writes nothing."""
        check_keys_given(config)
        self._config, self._command, self._run = config, command, RunFolder(config.output_dir)
        self.path, self._record = self._run.path, self._run.path / "evaluation.json"
        self._run.check_not_in_use()
        if not self._record.exists():
            names = ("run.json", "config.yaml", "results.json", *_LOGS)
            if taken := [name for name in names if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {taken[0]}, and is no evaluation. Choose another output_dir.")
            self._run.check(resume=False)
        elif not config.resume and self._has_rows():
            raise UserError(f"{self.path} already holds an evaluation. Go on with --resume true, or choose another.")

    @contextmanager
    def claimed(self, inputs: Mapping[str, str]) -> Iterator[None]:
        """`inputs` has a digest of each thing that the settings only name. Rows are kept only for the same ones."""
        settings = self._config.model_dump(mode="json")
        identity = flatten(_binding(settings)) | dict(inputs)
        interrupts = Interrupts()
        with self._run.locked():
            if self._has_rows():
                self._check_same(identity)
            record = {
                "format_version": FORMAT_VERSION,
                "command": self._command,
                "versions": versions("torch", "transformers"),
                "identity": identity,
            }
            write_text(self._record, [json.dumps(record, indent=2), "\n"])
            write_text(self.path / "config.yaml", [dump_yaml(settings)])
            try:
                with interrupts.caught(), interrupts.allowed():
                    yield
            except KeyboardInterrupt:
                say("Stopped. The same command goes on from here.")
                raise

    def recorded(self, name: str) -> str | None:
        """The digest of an input, as it was for the rows that the folder holds."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # `claimed` explains
            return json.loads(self._record.read_bytes())["identity"][name] if self._has_rows() else None
        return None

    def lacks(self, key: str) -> bool:
        """Whether the first response was saved without `key`, by a release that did not know it."""
        with suppress(OSError, ValueError), (self.path / RESPONSES).open("rb") as file:
            return key not in json.loads(file.readline())
        return False

    def units_done(self, log: str, has_failed: Callable[[Row], bool], rows_per_unit: int = 1) -> int:
        """Drops what a kill left of a unit; and recent failures, since an outage is the usual reason for a stop."""
        with (self.path / log).open("a+b") as file:
            file.seek(0)
            recent: deque[tuple[int, int]] = deque([(0, 0)], _UNITS_TO_RETRY + 1)  # units done, and where they end
            for number, line in enumerate(iter(file.readline, b""), 1):
                if line.endswith(b"\n") and number % rows_per_unit == 0:
                    recent.append((number // rows_per_unit, file.tell()))
            file.seek(recent[0][1])
            while len(recent) > 1 and not any(_is_bad(file.readline(), has_failed) for _ in range(rows_per_unit)):
                recent.popleft()
            units, end = recent[0]
            file.truncate(end)
        if units:
            say(f"Keeping the {units} {'examples' if log == SCORES else 'groups'} that {self.path / log} holds.")
        return units

    @contextmanager
    def appending(self, log: str) -> Iterator[Callable[[Iterable[Mapping[str, Any]]], object]]:
        with (self.path / log).open("a", buffering=1, encoding="utf-8") as file:
            yield lambda rows: file.write("".join(map(json_line, rows)))

    def write_results(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Returns them as written, with null for what is not finite."""
        written = json.loads(json_line({"format_version": FORMAT_VERSION, **results}))
        write_text(self.path / "results.json", [json.dumps(written, indent=2), "\n"])
        return written

    def _has_rows(self) -> bool:
        return any((self.path / log).exists() and (self.path / log).stat().st_size for log in _LOGS)

    def _check_same(self, identity: Mapping[str, Any]) -> None:
        try:
            record = json.loads(self._record.read_bytes())
            found, before = record["format_version"], masked(record["identity"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{self._record} is damaged, or another program's. Choose another output_dir.") from None
        check_format(self._record, found, FORMAT_VERSION)
        changed = [key for key, value in identity.items() if before.get(key, value) != value]
        if changed := ["the command"] * (record["command"] != self._command) or changed:
            raise UserError(
                f"{self.path} holds another evaluation, which differs in {', '.join(changed[:4])}. "
                "Choose another output_dir, or delete that one."
            )


def digest(values: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(json.dumps(value, default=lambda one: type(one).__name__).encode())
    return hasher.hexdigest()[:16]


def digest_of_model(name: str) -> str:
    """A folder's files by size and time, since reading them takes as long as loading them. Else its name."""
    files = sorted(path for path in Path(name).expanduser().glob("*") if path.is_file())
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files] or [name])


def digests_of_rewards(rewards: Sequence[Reward], sources: Iterable[str | None] = ()) -> dict[str, str]:
    """`digests_of_code`, and each function's own text, which is all that the first releases recorded."""
    digests = {}
    for reward in rewards:
        if not isinstance(reward.function, Service):
            with suppress(OSError, TypeError):  # Python cannot find the text of every callable
                code = reward.code or inspect.getsource(reward.function)
                digests[f"the code of {reward.name}"] = digest([repr(code)])
    return digests | digests_of_code(rewards, sources)


def digests_of_code(rewards: Sequence[Reward], sources: Iterable[str | None] = ()) -> dict[str, str]:
    """Of each reward, and of the other functions that `sources` name, with the modules that they import."""
    digests = {f"the code behind {source}": digest_of_code(None, source) for source in sources if source}
    for reward in rewards:
        if not isinstance(reward.function, Service):
            digests[f"the code behind {reward.name}"] = digest_of_code(reward.function, reward.source)
        elif reward.function.model_name:
            digests[f"the model of {reward.name}"] = digest_of_model(reward.function.model_name)
    return digests


def _is_bad(line: bytes, has_failed: Callable[[Row], bool]) -> bool:
    try:
        return has_failed(json.loads(line))
    except ValueError:  # a machine that loses power can leave anything at the end of a file
        return True


def _binding(settings: Any) -> Any:
    if isinstance(settings, list):
        return list(map(_binding, settings))
    if not isinstance(settings, dict):
        return settings
    kept = {key: value for key, value in settings.items() if key not in _FREE_TO_CHANGE}
    return {key: value if key in ("options", "extra_body") else _binding(value) for key, value in kept.items()}
