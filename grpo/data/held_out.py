"""Decides which prompts a run holds out, and remembers it.

A prompt is known by its key, a hash of its words and images, so it stays on its side when rows are added or moved.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from grpo.data.config import UNNAMED
from grpo.data.digests import cells_key, prompt_key
from grpo.data.mixtures import draws_by_weight
from grpo.data.rows import Row
from grpo.data.tables import Table
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError

Keys = dict[int, int]  # each row's prompt key, by the row's number
_NO_ROW = -1


class HeldOutPrompt(NamedTuple):
    """What a run records of one held-out prompt."""

    number: int  # of the row in which it was last seen
    key: int
    cells_key: int  # of the row's other columns, by which it is still known if its prompt is reworded


@dataclass
class HeldOutSet:
    """What a run records of one held-out set."""

    prompts: list[HeldOutPrompt] = field(default_factory=list)
    row_count: int = 0  # of the table in which they were last seen

    def state_dict(self) -> dict[str, Any]:
        prompts = np.array(self.prompts, np.int64).reshape(-1, len(HeldOutPrompt._fields))
        return {"held_out": prompts, "row_count": self.row_count}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        prompts = [HeldOutPrompt(*entry) for entry in np.asarray(state["held_out"]).tolist()]
        return cls(prompts, state.get("row_count", 0))


class Split:
    """A run's record of which prompts are trained on and which are held out.

    It only grows: a prompt never changes sides. Each held-out set has its own record, so that which of its rows are
    measured does not depend on the others.

    `scene` names the columns that an environment is given, with `seed`. They are part of a prompt's key, since the
    model sees what they make. Other columns, such as an id or the answer, do not make a prompt a different one.

    Pictures are part of a key only if the policy is shown them. `can_see` says so, and is asked once a row has one.

    Where rows choose among environments in `kind_column`, the rules for rows that are all alike hold for each one's.
    """

    def __init__(
        self, scene: Collection[str] = (), can_see: Callable[[], bool] = lambda: True, kind_column: str | None = None
    ) -> None:
        self._can_see = can_see
        self._kind_column = kind_column
        self.keys_have_pictures: bool | None = None  # None until a row has had one
        self._has_environment = "seed" in scene
        self.key_columns = list(scene)  # those that are part of a prompt's key
        self.sets: dict[str, HeldOutSet] = defaultdict(HeldOutSet)  # by name
        self.trained: set[int] = set()  # the keys of all rows that training could draw; of a stream, none
        self.shared: set[int] = set()  # held-out keys whose copies are trained on all the same
        self.is_of_a_run = False  # whether a run has already trained with it
        self.rows_may_be_appended = True  # whether a checkpoint that lists no prompts was about the first of them

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "columns": self.key_columns,
            **self.sets[UNNAMED].state_dict(),
            "trained": np.array(sorted(self.trained), np.int64),
            "shared": np.array(sorted(self.shared), np.int64),
        }
        named = {name: one.state_dict() for name, one in self.sets.items() if name}
        if named:
            state["sets"] = named
        if self.keys_have_pictures:
            state["pictures"] = True
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes a state from a checkpoint, or from JSON, where its arrays are lists."""
        self.key_columns = list(state["columns"])
        states = {UNNAMED: state, **state.get("sets", {})}
        self.sets = defaultdict(HeldOutSet, {name: HeldOutSet.from_state(own) for name, own in states.items()})
        self.trained = set(np.asarray(state["trained"]).tolist())
        self.shared = set(np.asarray(state["shared"]).tolist())
        self.keys_have_pictures = state.get("pictures", False)
        self.is_of_a_run = True

    @property
    def avoided(self) -> set[int]:
        """The keys that training must not draw."""
        return self._held_out_keys() - self.shared

    def keys(self, table: Table) -> Keys:
        """The key of each row's prompt."""
        return {
            number: prompt_key(
                row[table.prompt_column],
                cells=[row.get(name) for name in self.key_columns],
                pictures=self.picture_keys(table, number),
            )
            for number, row in table.rows.items()
        }

    def picture_keys(self, table: Table, number: int) -> list[str]:
        """The hashes of the pictures that are part of a row's prompt."""
        pictures = table.pictures.get(number, ())
        if pictures and self.keys_have_pictures is None:
            self.keys_have_pictures = self._can_see()
        return [picture.key for picture in pictures] if self.keys_have_pictures else []

    def identify(self, table: Table) -> Keys:
        """The keys of the training rows. A new run first settles on them which columns are part of a key."""
        if self.is_of_a_run:
            return self.keys(table)
        return self._identify_anew(table)

    def gets_new_seeds(self, rows: Iterable[Row]) -> bool:
        """Whether an environment makes a different episode of each copy of these rows."""
        return self._has_environment and all(row.get("seed") in (None, "") for row in rows)

    def is_enough(self, first_rows: Table, size: int) -> bool:
        """Whether the start of a stream has the `size` rows to take out of it, and one to train on."""
        found = set(self.keys(first_rows).values())
        already_held_out = {entry.key for entry in self.sets[UNNAMED].prompts[:size]}
        return len(found) > size and already_held_out <= found and not found <= self.avoided

    def take_out(self, table: Table, keys: Keys, size: int, is_stream: bool) -> list[int]:
        """Holds out up to `size` rows of the training data, and returns their numbers."""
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
        numbers = _pick(table, keys, size, in_order=is_stream)
        self._record(table, keys, numbers)
        if size >= different:
            self.shared |= self.avoided
        return numbers

    def choose(self, table: Table, size: int | None, set_name: str = UNNAMED) -> list[int]:
        """Holds out up to `size` rows of a set apart from the training data, and returns their numbers."""
        keys = self.keys(table)
        held_out_keys = self._held_out_keys()
        unseen = {number: key for number, key in keys.items() if key in held_out_keys or key not in self.trained}
        if unseen and len(unseen) < len(keys):
            say(f"Left out {len(keys) - len(unseen)} rows of {table.name}: the run has had their prompts to train on.")
            keys = unseen
        if not size or size >= len(keys):
            numbers = list(keys)
        else:
            numbers = self._locate_held_out(table, keys, self.sets[set_name])[:size]
            taken = {keys[number] for number in numbers}
            others = {number: key for number, key in keys.items() if key not in taken}
            numbers += _pick(table, others, size - len(numbers), in_order=False)
        self._record(table, keys, numbers, set_name)
        return numbers

    def to_train_on(self, table: Table, keys: Keys, taken_out: Collection[int]) -> list[int]:
        """The numbers of the rows that are neither `taken_out` nor copies of a held-out prompt."""
        if not taken_out and self.avoided.issuperset(keys.values()):
            self.share(table)
            return list(keys)
        if self._kind_column:
            self._share_whole_kinds(table, keys)
        avoided = self.avoided
        return [number for number, key in keys.items() if key not in avoided and number not in taken_out]

    def share(self, table: Table) -> None:
        """Lets training draw the held-out prompts, for a user who gave the training data as the held-out set."""
        self.shared |= self.avoided
        if not self.gets_new_seeds(table.rows.values()):
            warn(f"Every prompt of {table.name} is in the held-out set, so its scores are those of trained prompts.")

    def _share_whole_kinds(self, table: Table, keys: Keys) -> None:
        """Lets training draw the held-out rows of an environment that has no others, if it makes each episode anew."""
        for numbers in self._rows_of_each_kind(table):
            own = {keys[number] for number in numbers}
            if own <= self.avoided and self.gets_new_seeds(table.rows[number] for number in numbers):
                self.shared |= own

    def _rows_of_each_kind(self, table: Table) -> list[list[int]]:
        """The numbers of each environment's rows. With no `kind_column`, all are of one."""
        numbers: dict[str, list[int]] = defaultdict(list)
        for number, row in table.rows.items():
            numbers[str(row.get(self._kind_column)) if self._kind_column else ""].append(number)
        return list(numbers.values())

    def _held_out_keys(self) -> set[int]:
        return {entry.key for one in self.sets.values() for entry in one.prompts}

    def _identify_anew(self, table: Table) -> Keys:
        """The keys of the rows. If they all have one prompt, their other columns are what tells them apart."""
        keys = self.keys(table)
        kinds = [[keys[number] for number in numbers] for numbers in self._rows_of_each_kind(table)]
        if any(len(own) > 1 and len(set(own)) == 1 for own in kinds):
            self.key_columns = [name for name in table.columns if name not in ("prompt", table.prompt_column)]
            return self.keys(table)
        return keys

    def _record(self, table: Table, keys: Keys, numbers: Sequence[int], set_name: str = UNNAMED) -> None:
        """Adds the prompts of these rows to a held-out set."""
        held = self.sets[set_name]
        held.row_count = len(table.rows)
        known = {entry.key for entry in held.prompts}
        for number in numbers:
            if keys[number] not in known:
                other_cells = cells_key(table.rows[number], table.prompt_column)
                held.prompts.append(HeldOutPrompt(number, keys[number], other_cells))

    def _take_out_again(self, table: Table, keys: Keys, size: int) -> list[int]:
        """The numbers of up to `size` of the rows that the run held out. No other row may join them."""
        held = self.sets[UNNAMED]
        found = self._locate_held_out(table, keys, held)
        if not held.prompts:
            raise UserError(f"data.eval_size = {size}, but the run held no rows out. Name others in data.eval_path.")
        if not found:
            raise UserError(
                f"{table.name} has none of the {len(held.prompts)} prompts that the run held out, and others may have "
                "been trained on. Use data that has them, or name a held-out set in data.eval_path. "
                "To reword the prompts, resume once with no row added or moved."
            )
        if len(found) < size:
            say(f"{table.name} has {len(found)} of the prompts that the run held out, so only those are measured.")
        return found[:size]

    def _locate_held_out(self, table: Table, keys: Keys, held: HeldOutSet) -> list[int]:
        """The numbers of the rows that now have the held-out prompts. Brings the record up to date with them."""
        for index in self._reworded(table, keys, held):
            entry = held.prompts[index]
            held.prompts[index] = entry._replace(key=keys[entry.number])
            held.prompts.append(entry._replace(number=_NO_ROW))  # its old words stay held out too

        first_row_with = {key: number for number, key in reversed(keys.items())}
        found = []
        for index, entry in enumerate(held.prompts):
            if entry.key not in first_row_with:
                continue
            has_stayed = keys.get(entry.number) == entry.key
            number = entry.number if has_stayed else first_row_with[entry.key]
            held.prompts[index] = entry._replace(number=number)
            found.append(number)
        held.row_count = len(table.rows)
        return list(dict.fromkeys(found))

    def _reworded(self, table: Table, keys: Keys, held: HeldOutSet) -> list[int]:
        """The indices in `held` of the prompts whose rows now have new words, as after an edit of a template.

        The row's other columns must be as they were. Where other rows have the same ones, as with answers from A to D,
        a trained row may have moved into its place. Such a row counts only if nothing shows that rows have moved.
        """
        present = set(keys.values())
        new_keys = present - self.trained - {entry.key for entry in held.prompts}
        replaced = {
            index: entry
            for index, entry in enumerate(held.prompts)
            if entry.key not in present and keys.get(entry.number) in new_keys
        }
        if not replaced:
            return []

        cells_keys = {number: cells_key(table.rows[number], table.prompt_column) for number in keys}
        with_same_cells = [index for index, entry in replaced.items() if cells_keys[entry.number] == entry.cells_key]
        nothing_moved = len(table.rows) == held.row_count and len(with_same_cells) == len(replaced)
        if nothing_moved:
            return with_same_cells

        different_rows = {(cells_keys[number], key) for number, key in keys.items()}
        prompts_with_cells = Counter(cells for cells, _ in different_rows)
        return [index for index in with_same_cells if prompts_with_cells[replaced[index].cells_key] == 1]


def _pick(table: Table, keys: Keys, size: int, in_order: bool) -> list[int]:
    """The numbers of `size` rows with different prompts: the first, or else those with the lowest keys.

    A mixture's sets give by weight. The run's seed plays no part, so that runs with different seeds are measured on
    the same problems.
    """
    ordered = list(keys) if in_order else sorted(keys, key=lambda number: keys[number])
    if table.parts:
        weights = [part.weight for part in table.parts]
        queues = [iter([number for number in ordered if number in part.numbers]) for part in table.parts]
    else:
        weights = [1.0]
        queues = [iter(ordered)]

    picked: dict[int, int] = {}  # row numbers, by key
    for index in draws_by_weight(weights, size):
        number = next((number for number in queues[index] if keys[number] not in picked), None)
        if number is not None:
            picked[keys[number]] = number

    numbers = list(picked.values())
    if len(set(keys.values())) < size:  # copies make up the number
        numbers = list(dict.fromkeys([*numbers, *keys]))
    return numbers[:size]
