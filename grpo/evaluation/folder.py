"""An evaluation's folder: logs that grow a row at a time, so that an interrupt loses only the work in flight."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from grpo.data.rows import Row
from grpo.evaluation.config import Evaluation
from grpo.runtime.config import check_keys_given, flatten
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.files import check_format, json_line, write_text
from grpo.runtime.interrupts import Interrupts
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.secrets import masked
from grpo.runtime.versions import versions
from grpo.runtime.yaml_text import dump_yaml

FORMAT_VERSION = 2  # 1 had no images, and is read as it is

RESPONSES = "responses.jsonl"
BASELINE_RESPONSES = "baseline_responses.jsonl"
SCORES = "scores.jsonl"
_LOGS = (RESPONSES, BASELINE_RESPONSES, SCORES)
_UNITS_TO_RETRY = 64
# Settings that change how fast the logs are written, or only how they are summed up.
_FREE_TO_CHANGE = {
    "api_key_env",
    "concurrency",
    "device",
    "engine",
    "k",
    "memory_gb",
    "output_dir",
    "pass_reward",
    "pass_threshold",
    "resume",
    "retries",
    "run",
    "scoring",
    "timeout",
    "tokens_per_batch",
    "trust_remote_code",
    "vllm",
}


class EvaluationFolder:
    """The `output_dir` of `grpo eval` or `grpo eval-reward`.

    Its `evaluation.json` holds the evaluation's identity: the settings and inputs that the logged rows depend on.
    Rows are only ever added under the same identity.
    """

    def __init__(self, config: Evaluation, command: str) -> None:
        """Refuses a folder in which this would destroy something. Writes nothing."""
        check_keys_given(config)
        self._config = config
        self._command = command
        self._run = RunFolder(config.output_dir)
        self.path = self._run.path
        self._record = self.path / "evaluation.json"
        self._run.check_not_in_use()
        if not self._record.exists():
            for name in ("run.json", "config.yaml", "results.json", *_LOGS):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} holds {name}, and is no evaluation. Choose another output_dir.")
            self._run.check(resume=False)
        elif not config.resume and self._has_rows():
            raise UserError(f"{self.path} already holds an evaluation. Go on with --resume true, or choose another.")

    def check_holds_no_rows(self) -> None:
        """Refuses to put the evaluations of named sets inside that of a single set."""
        if self._has_rows():
            raise UserError(f"{self.path} holds another evaluation, of one data set. Choose another output_dir.")

    @contextmanager
    def claimed(self, inputs: Mapping[str, str]) -> Iterator[None]:
        """Locks the folder for the block and records the identity, or refuses if its rows have another.

        `inputs` has a digest of each thing that the settings only name.
        """
        settings = self._config.model_dump(mode="json")
        identity = flatten(_without_free_settings(settings)) | dict(inputs)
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
        """Whether the first response was saved without `key`, as 0.1.0 saved it without `string_prompt`."""
        with suppress(OSError, ValueError), (self.path / RESPONSES).open("rb") as file:
            return key not in json.loads(file.readline())
        return False

    def units_done(self, log: str, has_failed: Callable[[Row], bool], rows_per_unit: int = 1) -> int:
        """Cuts a log back to the units that need not be done again, and returns their number.

        A unit is a group or an example. One that a kill left half written goes. So does everything from the first
        recent failure on, since an outage is the usual reason for a stop.
        """
        with (self.path / log).open("a+b") as file:
            # The places at which the log may be cut: a number of whole units, and the byte at which they end.
            cuts: deque[tuple[int, int]] = deque([(0, 0)], maxlen=_UNITS_TO_RETRY + 1)
            file.seek(0)
            for number, line in enumerate(iter(file.readline, b""), start=1):
                if line.endswith(b"\n") and number % rows_per_unit == 0:
                    cuts.append((number // rows_per_unit, file.tell()))
            units, end = cuts.popleft()
            file.seek(end)
            for cut in cuts:
                if any(_is_bad(file.readline(), has_failed) for _ in range(rows_per_unit)):
                    break
                units, end = cut
            file.truncate(end)
        if units:
            noun = "examples" if log == SCORES else "groups"
            say(f"Keeping the {units} {noun} that {self.path / log} holds.")
        return units

    @contextmanager
    def appending(self, log: str) -> Iterator[Callable[[Iterable[Mapping[str, Any]]], object]]:
        """Gives a function that adds rows to a log, and writes them through at once."""
        with (self.path / log).open("a", buffering=1, encoding="utf-8") as file:
            yield lambda rows: file.write("".join(map(json_line, rows)))

    def write_results(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Writes `results.json`, and returns the results as written, with null for what is not finite."""
        written = json.loads(json_line({"format_version": FORMAT_VERSION, **results}))
        write_text(self.path / "results.json", [json.dumps(written, indent=2), "\n"])
        return written

    def _has_rows(self) -> bool:
        return any((self.path / log).exists() and (self.path / log).stat().st_size for log in _LOGS)

    def _check_same(self, identity: Mapping[str, Any]) -> None:
        try:
            record = json.loads(self._record.read_bytes())
            version = record["format_version"]
            before = masked(record["identity"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{self._record} is damaged, or another program's. Choose another output_dir.") from None
        check_format(self._record, version, FORMAT_VERSION)
        if record["command"] != self._command:
            changed = ["the command"]
        else:
            changed = [key for key, value in identity.items() if key in before and before[key] != value]
        if changed:
            raise UserError(
                f"{self.path} holds another evaluation, which differs in {', '.join(changed[:4])}. "
                "Choose another output_dir, or delete that one."
            )


def _is_bad(line: bytes, has_failed: Callable[[Row], bool]) -> bool:
    try:
        return has_failed(json.loads(line))
    except ValueError:  # a machine that loses power can leave anything at the end of a file
        return True


def _without_free_settings(settings: Any) -> Any:
    """Settings without those that are free to change, at any depth but within a user's own mappings."""
    if isinstance(settings, list):
        return list(map(_without_free_settings, settings))
    if not isinstance(settings, dict):
        return settings
    kept = {key: value for key, value in settings.items() if key not in _FREE_TO_CHANGE}
    return {
        key: value if key in ("options", "extra_body") else _without_free_settings(value) for key, value in kept.items()
    }
