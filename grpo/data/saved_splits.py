"""A run's split as its folder and its checkpoints store it, and that of a run which stored none."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from grpo.data.cells import BadRow
from grpo.data.config import DataConfig
from grpo.data.held_out import Keys, Split
from grpo.data.json_files import read_json
from grpo.data.messages import unpacked
from grpo.data.mixtures import sample_by_weight
from grpo.data.old_folders import check_same_files
from grpo.data.tables import Table, sample
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import write_text
from grpo.runtime.run_folder import RunFolder

_FILE = "split.json"
_STEPS_CHECKED = 64


def write_split(run: Path, split: Split) -> None:
    path = run / _FILE
    if path.exists() and not RunFolder(run).facts() and not path.read_bytes().startswith(b'{"columns": ['):
        raise UserError(f"{run} is not a run, but holds {_FILE}. Choose another output_dir.")
    write_text(path, [json.dumps(split.state_dict(), default=np.ndarray.tolist), "\n"])


def has_split(run: Path) -> bool:
    return (run / _FILE).exists()


def read_split(run: Path, data: Mapping[str, Any], scene: Collection[str], now: DataConfig | None = None) -> Split:
    """`data` is that section of the run's settings, and `now` names the data that is about to be read."""
    if not has_split(run):
        if now:
            check_same_files(now)
        return PositionalSplit(scene, run, data)
    split = Split(scene)
    try:
        split.load_state_dict(json.loads((run / _FILE).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {run / _FILE}, which says what the run held out. {brief(error)}") from None
    return split


class PositionalSplit(Split):
    """Rebuilds the split of a run that stored none. Such a run held out row numbers, and trained on their copies.

    That needs the rows where they were, which the run's logged prompts show. Rows may have been appended.
    """

    def __init__(self, scene: Collection[str], run: Path | None = None, data: Mapping[str, Any] | None = None) -> None:
        super().__init__(scene)
        self.is_of_a_run = True
        self._run = run
        self._data = DataConfig.model_validate(data) if data is not None else None
        facts = RunFolder(run).facts() if run else {}
        counts = [facts.get(name) for name in ("train_prompts", "eval_prompts", "prompts_too_long")]
        self._rows_of_the_run = None if None in counts else sum(filter(None, counts))

    def identify(self, table: Table) -> Keys:
        return self._identify_anew(table)

    def take_out(self, table: Table, keys: Keys, size: int, is_stream: bool) -> list[int]:
        count = len(keys) if is_stream else self._rows_of_the_run or len(keys)
        has_grown = count < len(keys)
        can_fit = count == len(keys) or (has_grown and not table.parts)
        if not can_fit or not self._is_in_place(table, is_stream, needs_proof=has_grown):
            raise UserError(
                f"{table.name} is not as it was for the run in {self._run}, which recorded its held-out rows by "
                "position alone. Resume it once with the data as it was; after that the data may change."
            )
        own_size = (self._data.eval_size or 0) if self._data else size
        numbers = range(min(own_size, count)) if is_stream else _positions(table, count, own_size)
        self._hold(table, keys, numbers)
        self.trained = set() if is_stream else {keys[number] for number in set(range(count)) - set(numbers)}
        self.shared = self.avoided if is_stream else self.avoided & self.trained
        return self._take_out_again(table, keys, size)

    def is_enough(self, first_rows: Table, size: int) -> bool:
        return True

    def choose(self, table: Table, size: int | None) -> list[int]:
        numbers = _positions(table, len(table.rows), size) if size else list(table.rows)
        self._hold(table, self.keys(table), numbers)
        self.shared = self.avoided
        return numbers

    def to_train_on(self, table: Table, keys: Keys, taken_out: Collection[int]) -> list[int]:
        if not taken_out:
            data = self._data
            took_rows_out = data and data.eval_size and not data.eval_path and not data.eval_split
            is_in_place = self._is_in_place(table, is_stream=False, needs_proof=True)
            self.rows_may_be_appended = is_in_place and not took_rows_out
        numbers = super().to_train_on(table, keys, taken_out)
        if copied := self.shared.intersection(keys[number] for number in numbers):
            warn(f"This run keeps its split, in which {len(copied)} held-out prompts have copies that are trained on.")
        return numbers

    def _is_in_place(self, table: Table, is_stream: bool, needs_proof: bool) -> bool:
        """Whether each logged prompt is the one in its row."""
        has_proof = False
        for number, logged in self._logged_prompts():
            if number in table.rows:
                has_proof = True
                if not is_within(table.rows[number][table.prompt_column], logged):
                    return False
            elif not is_stream:
                return False
        return has_proof or not needs_proof

    def _logged_prompts(self) -> Iterator[tuple[int, Any]]:
        files = sorted(self._run.glob("rollouts/step-*.jsonl")) if self._run else []
        for file in files[-_STEPS_CHECKED:]:
            yield from {row["prompt_id"]: row["prompt"] for _, row in read_json(file)}.items()


def _positions(table: Table, count: int, size: int) -> list[int]:
    return sorted(sample_by_weight(table.parts, size) if table.parts else sample(count, size))


def is_within(prompt: Any, logged: Any) -> bool:
    """A logged prompt also has the system prompt, the examples, the prefill and an environment's first words."""
    text = (prompt if isinstance(prompt, str) else str(prompt[-1].get("content") or "")).strip()
    contents = [logged] if isinstance(logged, str) else [turn.get("content") for turn in logged]
    return any(_holds(content, text) for content in contents)


def _holds(content: Any, text: str) -> bool:
    """Text parts, and messages saved as a string, were once logged as they stood. Those count as a match."""
    with suppress(BadRow):
        if not isinstance(unpacked(content), str):
            return True
    pieces = content.split(text) if text else ["", ""]
    # "1 + 2" is not within "11 + 2", nor within "1 + 23".
    return any(not before[-1:].isalnum() and not after[:1].isdigit() for before, after in pairwise(pieces))
