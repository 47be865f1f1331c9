"""Which prompts a run holds out. They are known by their content, so they stay the same when rows move."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from grpo.data.digests import cells_key, prompt_key
from grpo.data.mixtures import next_set
from grpo.data.rows import Row
from grpo.data.tables import Table
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError

Keys = dict[int, int]  # each row's prompt key, by the row's number
_NOWHERE = -1


class HeldOut(NamedTuple):
    number: int  # where the row was last seen
    key: int
    cells: int  # the key of its other columns, by which it is still known if its prompt is reworded


class Split:
    """A run's record of the prompts on either side. It only grows: a prompt never changes sides.

    `scene` names the columns that an environment is given, with `seed`. They are part of a prompt's key, since the
    model sees what they make. Other columns, such as an id or the answer, do not make a prompt a different one.
    """

    def __init__(self, scene: Collection[str] = ()) -> None:
        self._has_environment = "seed" in scene
        self.columns = list(scene)
        self.held_out: list[HeldOut] = []
        self.trained: set[int] = set()  # the keys of all rows that training could draw; of a stream, none
        self.shared: set[int] = set()  # held-out keys whose copies are trained on all the same
        self.row_count = 0  # of the table in which the held-out rows were last seen
        self.is_of_a_run = False  # whether a run has already trained with it
        self.rows_may_be_appended = True  # whether a checkpoint that lists no prompts was about the first of them

    def state_dict(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "held_out": np.array(self.held_out, np.int64).reshape(-1, len(HeldOut._fields)),
            "trained": np.array(sorted(self.trained), np.int64),
            "shared": np.array(sorted(self.shared), np.int64),
            "row_count": self.row_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The arrays may be lists."""
        self.columns = list(state["columns"])
        self.held_out = [HeldOut(*entry) for entry in np.asarray(state["held_out"]).tolist()]
        self.trained = set(np.asarray(state["trained"]).tolist())
        self.shared = set(np.asarray(state["shared"]).tolist())
        self.row_count = state.get("row_count", 0)
        self.is_of_a_run = True

    @property
    def avoided(self) -> set[int]:
        """The keys that training must not draw."""
        return {entry.key for entry in self.held_out} - self.shared

    def keys(self, table: Table) -> Keys:
        return {
            number: prompt_key(row[table.prompt_column], [row.get(name) for name in self.columns])
            for number, row in table.rows.items()
        }

    def identify(self, table: Table) -> Keys:
        """The keys of a run's own rows. If they all have one prompt, their other columns are what tells them apart."""
        return self.keys(table) if self.is_of_a_run else self._identify_anew(table)

    def gets_new_seeds(self, rows: Iterable[Row]) -> bool:
        """Whether an environment makes a different episode of each copy of these rows."""
        return self._has_environment and all(row.get("seed") in (None, "") for row in rows)

    def is_enough(self, first_rows: Table, size: int) -> bool:
        """Whether the start of a stream has the `size` rows to take out of it, and one to train on."""
        found = set(self.keys(first_rows).values())
        wanted = {entry.key for entry in self.held_out[:size]}
        return len(found) > size and wanted <= found and not found <= self.avoided

    def take_out(self, table: Table, keys: Keys, size: int, is_stream: bool) -> list[int]:
        """The numbers of up to `size` rows of the training data, to measure."""
        if self.is_of_a_run:
            return self._take_out_again(table, keys, size)
        different = len(set(keys.values()))
        if size >= len(keys):
            raise UserError(f"data.eval_size = {size} leaves none of the {len(keys)} rows to train on.")
        if size >= different and not self.gets_new_seeds(table.rows.values()):
            raise UserError(
                f"data.eval_size = {size} leaves none of {table.name} to train on: its {len(keys)} rows have only "
                f"{different} different prompts, and no copy of a held-out prompt is trained on."
            )
        numbers = _pick(table, keys, size, is_stream)
        self._hold(table, keys, numbers)
        if size >= different:
            self.shared |= self.avoided
        return numbers

    def choose(self, table: Table, size: int | None) -> list[int]:
        """The numbers of the rows to measure, of a set apart from the training data. `size` is the most."""
        keys = self.keys(table)
        known = {entry.key for entry in self.held_out}
        unseen = {number: key for number, key in keys.items() if key in known or key not in self.trained}
        if unseen and len(unseen) < len(keys):
            say(f"Left out {len(keys) - len(unseen)} rows of {table.name}: the run has had their prompts to train on.")
            keys = unseen
        if not size or size >= len(keys):
            numbers = list(keys)
        else:
            numbers = self._find(table, keys)[:size]
            taken = {keys[number] for number in numbers}
            others = {number: key for number, key in keys.items() if key not in taken}
            numbers += _pick(table, others, size - len(numbers), in_order=False)
        self._hold(table, keys, numbers)
        return numbers

    def to_train_on(self, table: Table, keys: Keys, taken_out: Collection[int]) -> list[int]:
        """The numbers of the rows that are neither `taken_out` nor copies of a held-out prompt."""
        avoided = self.avoided
        if not taken_out and avoided.issuperset(keys.values()):
            self.share(table)
            return list(keys)
        return [number for number, key in keys.items() if key not in avoided and number not in taken_out]

    def share(self, table: Table) -> None:
        """For a user who gave the training data as the held-out set, and so asks for a score on trained prompts."""
        self.shared |= self.avoided
        if not self.gets_new_seeds(table.rows.values()):
            warn(f"Every prompt of {table.name} is in the held-out set, so its scores are those of trained prompts.")

    def _identify_anew(self, table: Table) -> Keys:
        keys = self.keys(table)
        if len(keys) > 1 and len(set(keys.values())) == 1:
            self.columns = [name for name in table.columns if name not in ("prompt", table.prompt_column)]
            return self.keys(table)
        return keys

    def _take_out_again(self, table: Table, keys: Keys, size: int) -> list[int]:
        found = self._find(table, keys)
        if not self.held_out:
            raise UserError(f"data.eval_size = {size}, but the run held no rows out. Name others in data.eval_path.")
        if not found:
            raise UserError(
                f"{table.name} has none of the {len(self.held_out)} prompts that the run held out, and others may have "
                "been trained on. Use data that has them, or name a held-out set in data.eval_path. "
                "To reword the prompts, resume once with no row added or moved."
            )
        if len(found) < size:
            say(f"{table.name} has {len(found)} of the prompts that the run held out, so only those are measured.")
        return found[:size]

    def _find(self, table: Table, keys: Keys) -> list[int]:
        """Where the held-out rows now are."""
        first_with = {key: number for number, key in reversed(keys.items())}
        for place in self._reworded(table, keys):
            entry = self.held_out[place]
            self.held_out[place] = entry._replace(key=keys[entry.number])
            self.held_out.append(entry._replace(number=_NOWHERE))  # its old words stay held out too
        found = []
        for place, entry in enumerate(self.held_out):
            if entry.key in first_with:
                number = entry.number if keys.get(entry.number) == entry.key else first_with[entry.key]
                self.held_out[place] = entry._replace(number=number)
                found.append(number)
        self.row_count = len(table.rows)
        return list(dict.fromkeys(found))

    def _reworded(self, table: Table, keys: Keys) -> list[int]:
        """The places in `held_out` of the rows that have a new prompt where they stood, as after an edit of a template.

        The other columns must be as they were. Where other rows have the same ones, as with answers from A to D, a
        trained row may have moved into that place. So then nothing may show that rows have moved.
        """
        present = set(keys.values())
        new = present - self.trained - {entry.key for entry in self.held_out}
        replaced = {
            place: entry
            for place, entry in enumerate(self.held_out)
            if entry.key not in present and keys.get(entry.number) in new
        }
        if not replaced:
            return []
        cells = {number: cells_key(table.rows[number], table.prompt_column) for number in keys}
        alike = [place for place, entry in replaced.items() if cells[entry.number] == entry.cells]
        if len(table.rows) == self.row_count and len(alike) == len(replaced):
            return alike
        prompts_with = Counter(cell for cell, _ in {(cells[number], key) for number, key in keys.items()})
        return [place for place in alike if prompts_with[replaced[place].cells] == 1]

    def _hold(self, table: Table, keys: Keys, numbers: Sequence[int]) -> None:
        self.row_count = len(table.rows)
        known = {entry.key for entry in self.held_out}
        for number in numbers:
            if keys[number] not in known:
                self.held_out.append(HeldOut(number, keys[number], cells_key(table.rows[number], table.prompt_column)))


def _pick(table: Table, keys: Keys, size: int, in_order: bool) -> list[int]:
    """Rows with different prompts: the first, or those with the lowest keys. A mixture's sets give by weight.

    Not drawn from the run's seed, so that runs with different seeds are measured on the same problems.
    """
    ordered = list(keys) if in_order else sorted(keys, key=keys.__getitem__)
    sets = [[number for number in ordered if number in part.numbers] for part in table.parts] or [ordered]
    weights = [part.weight for part in table.parts] or [1.0]
    queues = list(map(iter, sets))
    turns = [0] * len(queues)
    picked: dict[int, int] = {}  # by key
    for _ in range(size):
        index = next_set(weights, turns)
        turns[index] += 1
        number = next((number for number in queues[index] if keys[number] not in picked), None)
        if number is not None:
            picked[keys[number]] = number
    numbers = dict.fromkeys(picked.values())
    if len(set(keys.values())) < size:  # copies make up the number
        numbers |= dict.fromkeys(keys)
    return list(numbers)[:size]
