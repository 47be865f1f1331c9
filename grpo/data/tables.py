"""Opens the training and held-out rows, wherever they are, and checks their prompts."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grpo.data.config import DataConfig, EvalDataConfig
from grpo.data.files import Row, column_key, missing_column
from grpo.data.sources import Placed, has_splits, numbered, read_rows, tidied
from grpo.runtime.errors import UserError


@dataclass(frozen=True)
class Table:
    """`rows` maps a row's number in its source, which is its prompt id, to the row. Each has every column."""

    name: str
    columns: list[str]
    rows: dict[int, Row]

    def subset(self, numbers: Iterable[int]) -> "Table":
        return replace(self, rows={number: self.rows[number] for number in sorted(numbers)})


def open_tables(
    config: DataConfig, wanted: Collection[str] = (), train: Any = None, held_out: Any = None, name: str | None = None
) -> tuple[Table, Table | None]:
    """`train` and `held_out` are rows from Python, which `name` may have made. Rewards ask for `wanted` columns."""

    def table(rows: Any, argument: str, path: str | None, split: str) -> Table:
        if rows is not None:
            return checked_table(name or argument, numbered(rows, argument), config.prompt_column, wanted)
        if path is None:
            raise UserError("There is no data to train on. Set data.path to a file or a Hub id.")
        return checked_table(
            path, read_rows(path, config.subset, split, [config.prompt_column]), config.prompt_column, wanted
        )

    training = table(train, "train_dataset", config.path, config.split)
    if config.eval_size == 0:
        return training, None
    if held_out is not None or config.eval_path or config.eval_split:
        if held_out is None and not config.eval_path and not has_splits(config.path):
            raise UserError("data.eval_split needs a Hub data set. Use data.eval_path or data.eval_size instead.")
        separate = table(held_out, "eval_dataset", config.eval_path or config.path, config.eval_split or "test")
        return training, separate.subset(sample(len(separate.rows), config.eval_size or len(separate.rows)))
    if config.eval_size is None:
        return training, None
    if config.eval_size >= len(training.rows):
        raise UserError(
            f"data.eval_size = {config.eval_size} leaves none of the {len(training.rows)} rows to train on."
        )
    held = sample(len(training.rows), config.eval_size)
    return training.subset(training.rows.keys() - held), training.subset(held)


def open_table_to_measure(config: EvalDataConfig, wanted: Collection[str]) -> Table:
    """The held-out set, where the settings make one, so that those of a training run measure what it measured."""
    path, split = config.to_measure
    name = f"{path} ({split})" if has_splits(path) and split != "auto" else path
    table = checked_table(
        name, read_rows(path, config.subset, split, [config.prompt_column]), config.prompt_column, wanted
    )
    return table.subset(sample(len(table.rows), config.eval_size or len(table.rows)))


def sample(rows: int, size: int) -> set[int]:
    """Not drawn from the run's seed, so that runs with different seeds are measured on the same problems."""
    return set(np.random.default_rng(0).permutation(rows)[:size].tolist())


def checked_table(name: str, placed: Placed, prompt_column: str, wanted: Collection[str]) -> Table:
    rows = list(tidied(name, placed, (*wanted, prompt_column)))
    if not rows:
        raise UserError(f"{name} has no rows.")
    columns = list(dict.fromkeys(column for _, row in rows for column in row))
    if prompt_column not in columns:
        raise missing_column(name, prompt_column, columns)
    for place, row in rows:
        if problem := prompt_problem(row.get(prompt_column)):
            raise UserError(f"{name}, {place}: {prompt_column!r} {problem}.")
    blank = dict.fromkeys(columns)
    return Table(name, columns, {number: blank | row for number, (_, row) in enumerate(rows)})


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in value
    )


def prompt_problem(prompt: Any) -> str | None:
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        return "is empty"
    if isinstance(prompt, str):
        return None
    if not are_messages(prompt):
        return f"must be a string or a list of messages with `role` and `content`, not {prompt!r:.80}"
    if column_key(str(prompt[-1]["role"])) == "assistant":
        return "ends with the assistant's turn, which is the one that the model has to write"
    return None
