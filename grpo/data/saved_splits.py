"""A run's split on disk: writes and reads `split.json`, and rebuilds the split of a run that has none.

Release 1004eb5 stored no split. It held rows out by their position, and read folders through `datasets`. Everything
from `PositionalSplit` on is there so that its runs can be resumed and evaluated with the same held-out rows.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from grpo.data.config import UNNAMED, DataConfig
from grpo.data.folders import listed
from grpo.data.held_out import Keys, Split
from grpo.data.json_files import read_json
from grpo.data.messages import unpacked
from grpo.data.mixtures import draws_by_weight
from grpo.data.rows import BadRow
from grpo.data.sources import splits_of_folder
from grpo.data.tables import Table, sample
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import write_text
from grpo.runtime.run_folder import RunFolder

_FILE = "split.json"
_START_OF_FILE = b'{"columns": ['
_STEPS_CHECKED = 64


def write_split(run: Path, split: Split) -> None:
    """Writes `split.json` into a run's folder, but not over another program's file of that name."""
    path = run / _FILE
    if path.exists() and not RunFolder(run).facts() and not path.read_bytes().startswith(_START_OF_FILE):
        raise UserError(f"{run} is not a run, but holds {_FILE}. Choose another output_dir.")
    write_text(path, [json.dumps(split.state_dict(), default=np.ndarray.tolist), "\n"])


def has_split(run: Path) -> bool:
    return (run / _FILE).exists()


def read_split(run: Path, data: Mapping[str, Any], scene: Collection[str], now: DataConfig | None = None) -> Split:
    """A run's split. `data` is that section of the run's settings, and `now` names the data about to be read."""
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
    """The split of a run that stored none. Such a run held out row numbers, and trained on their copies.

    Rebuilding it needs the rows where they were, which the run's logged prompts show. Rows may have been appended.
    With no `run`, it is the choice of rows that an evaluation made then.
    """

    def __init__(self, scene: Collection[str], run: Path | None = None, data: Mapping[str, Any] | None = None) -> None:
        super().__init__(scene)
        self.keys_have_pictures = False
        self.is_of_a_run = True
        self._run = run
        self._data = DataConfig.model_validate(data) if data is not None else None
        self._rows_of_the_run = _recorded_row_count(run) if run else None

    def identify(self, table: Table) -> Keys:
        return self._identify_anew(table)

    def is_enough(self, first_rows: Table, size: int) -> bool:
        return True

    def take_out(self, table: Table, keys: Keys, size: int, is_stream: bool) -> list[int]:
        rows_then = len(keys) if is_stream else (self._rows_of_the_run or len(keys))
        has_grown = rows_then < len(keys)
        can_fit = rows_then == len(keys) or (has_grown and not table.parts)
        if not can_fit or not self._is_in_place(table, is_stream=is_stream, needs_proof=has_grown):
            raise UserError(
                f"{table.name} is not as it was for the run in {self._run}, which recorded its held-out rows by "
                "position alone. Resume it once with the data as it was; after that the data may change."
            )
        size_then = (self._data.eval_size or 0) if self._data else size
        if is_stream:
            self._record(table, keys, range(min(size_then, rows_then)))
            self.trained = set()
            self.shared = self.avoided
        else:
            numbers = _held_out_positions(table, rows_then, size_then)
            self._record(table, keys, numbers)
            self.trained = {keys[number] for number in set(range(rows_then)) - set(numbers)}
            self.shared = self.avoided & self.trained
        return self._take_out_again(table, keys, size)

    def choose(self, table: Table, size: int | None, set_name: str = UNNAMED) -> list[int]:
        numbers = _held_out_positions(table, len(table.rows), size) if size else list(table.rows)
        self._record(table, self.keys(table), numbers, set_name)
        self.shared = self.avoided
        return numbers

    def to_train_on(self, table: Table, keys: Keys, taken_out: Collection[int]) -> list[int]:
        if not taken_out:
            took_rows_out = self._data and self._data.eval_size and not self._data.names_held_out_set
            is_in_place = self._is_in_place(table, is_stream=False, needs_proof=True)
            self.rows_may_be_appended = is_in_place and not took_rows_out
        numbers = super().to_train_on(table, keys, taken_out)
        copied = self.shared.intersection(keys[number] for number in numbers)
        if copied:
            warn(f"This run keeps its split, in which {len(copied)} held-out prompts have copies that are trained on.")
        return numbers

    def _is_in_place(self, table: Table, is_stream: bool, needs_proof: bool) -> bool:
        """Whether each logged prompt is the one in its row. With `needs_proof`, there must be at least one."""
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
        """The prompts of the run's last steps, each after its row's number."""
        files = sorted(self._run.glob("rollouts/step-*.jsonl")) if self._run else []
        for file in files[-_STEPS_CHECKED:]:
            prompts = {response["prompt_id"]: response["prompt"] for _, response in read_json(file)}
            yield from prompts.items()


def _recorded_row_count(run: Path) -> int | None:
    facts = RunFolder(run).facts()
    counts: list[Any] = [facts.get(name) for name in ("train_prompts", "eval_prompts", "prompts_too_long")]
    return None if None in counts else sum(counts)


def _held_out_positions(table: Table, row_count: int, size: int) -> list[int]:
    """The numbers of the `size` rows that were held out of the first `row_count`. A mixture's sets gave by weight."""
    if not table.parts:
        return sorted(sample(row_count, size))
    total = table.parts[-1].numbers.stop
    if size >= total:
        return list(range(total))
    shares = Counter(draws_by_weight([part.weight for part in table.parts], size))
    numbers = []
    for index, part in enumerate(table.parts):
        numbers += [part.numbers[position] for position in sample(len(part.numbers), shares[index])]
    return sorted(numbers)


def is_within(prompt: Any, logged: Any) -> bool:
    """Whether a row's `prompt` is the one that a run `logged`.

    A logged prompt also has the system prompt, the examples, the prefill and an environment's first words.
    """
    text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content") or "")
    contents = [logged] if isinstance(logged, str) else [turn.get("content") for turn in logged]
    return any(_contains(content, text.strip()) for content in contents)


def _contains(content: Any, text: str) -> bool:
    """Whether a logged message's `content` has `text` in it.

    1004eb5 logged text parts, and messages saved as a string, as they stood. Those count as a match.
    """
    with suppress(BadRow):
        if not isinstance(unpacked(content), str):
            return True
    if not text:
        return True
    # "1 + 2" is not within "11 + 2", nor within "1 + 23".
    return any(not before[-1:].isalnum() and not after[:1].isdigit() for before, after in pairwise(content.split(text)))


def check_same_files(data: DataConfig) -> None:
    """Refuses a folder of which we would read other files than `datasets` did, or in another order.

    A run that knows its rows by position alone would then get other rows.
    """
    sets = [(one.path, one.subset, one.split or data.split) for one in data.mixture]
    if data.path:
        sets.append((data.path, data.subset, data.split))
    if data.eval_path:
        paths = data.eval_path.values() if isinstance(data.eval_path, dict) else [data.eval_path]
        sets += [(path, data.subset, data.eval_split or "test") for path in paths]
    elif data.eval_split:
        sets += [(path, subset, data.eval_split) for path, subset, _ in sets]
    for path, subset, split in sets:
        without_slices = re.sub(r"\[.*?]|\s", "", split)
        for name in without_slices.split("+"):
            _check_files_of_split(Path(path).expanduser(), subset, name)


def _check_files_of_split(folder: Path, subset: str | None, split: str) -> None:
    splits = splits_of_folder(folder, subset)
    if not splits:
        return
    now = [_in_real_folder(file) for file in splits.get(split, [])]
    before = [_in_real_folder(Path(file)) for file in _files_that_datasets_reads(folder, subset, split)]
    if before and before != now:
        added = [file for file in now if file not in before]
        change = f"It skipped {listed(added)}" if added else f"They are now {listed(now) or 'in another split'}"
        raise UserError(
            f"The run was saved by an earlier grpo, which read the {split} split of {folder} from {listed(before)}. "
            f"{change}, so the run would go on with other rows. To resume, leave only the run's files in the folder, "
            "or list them in that order under `configs` in its README.md. To train on all, use a new output_dir."
        )


def _in_real_folder(file: Path) -> Path:
    """The path with the links to its folder resolved. The file itself keeps its name, as it may link into a cache."""
    return Path(os.path.realpath(file.parent), file.name)


def _files_that_datasets_reads(folder: Path, subset: str | None, split: str) -> list[str]:
    """The files of a split. Empty if `datasets` cannot read the folder, which is then not the one that the run had."""
    try:
        return list(datasets.load_dataset_builder(str(folder), subset).config.data_files[split])
    except Exception:  # each builder has errors of its own
        return []
