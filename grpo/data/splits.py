"""Opens the training and held-out rows, wherever they are."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import datasets

from grpo.data.config import DataConfig, EvalDataConfig
from grpo.data.held_out import Split
from grpo.data.mixtures import joined, settings_of_set
from grpo.data.sources import has_splits, numbered, read_rows
from grpo.data.streams import Stream
from grpo.data.tables import Table, checked_table, is_prefilled
from grpo.data.templates import PromptTemplate
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError

MAX_STREAMED_EVAL_ROWS = 10_000
ROWS_TRIED = 32  # of rows that may never end, for the checks at start-up
_ROWS_SEARCHED = 20_000  # of a stream, for different prompts or for those that a run held out


def open_tables(
    config: DataConfig,
    wanted: Collection[str] = (),
    train: Any = None,
    held_out: Any = None,
    split: Split | None = None,
) -> tuple[Table, Table | None]:
    """The rows to train on and to measure, which `split` decides and then records.

    `train` and `held_out` are rows from Python. Rewards ask for `wanted` columns.
    """
    if train is None and not config.path and not config.mixture:
        raise UserError("There is no data to train on. Set data.path to a file or a Hub id.")
    split = split or Split()
    rows = _read(config, wanted) if train is None else _given(train, "train_dataset", config, wanted)
    is_separate = held_out is not None or config.eval_path or config.eval_split
    size = 0 if is_separate else config.eval_size or 0
    table = _start_of(rows, size, config, wanted, split) if isinstance(rows, Stream) else rows
    keys = split.identify(table)
    taken_out = split.take_out(table, keys, size, isinstance(rows, Stream)) if size else []
    held = table.subset(taken_out) if size else open_held_out(config, wanted, held_out, split)
    if isinstance(rows, Stream):
        if held and not size:  # its start may be all held out
            table = _start_of(rows, 0, config, wanted, split)
            keys = split.keys(table)
        numbers = split.to_train_on(table, keys, set(taken_out))[:ROWS_TRIED]
        training = replace(table.subset(numbers), stream=replace(rows, start=size))
    else:
        training = table.subset(split.to_train_on(table, keys, set(taken_out)))
        split.trained.update(keys[number] for number in training.rows)
        if copies := len(table.rows) - len(training.rows) - len(taken_out):
            say(f"Left out {copies} rows of {table.name}: their prompts are held out.")
    _check_training_rows(training)
    return training, held


def open_held_out(config: DataConfig, wanted: Collection[str], rows: Any, split: Split) -> Table | None:
    """The held-out set that is apart from the training data, if there is one. `rows` are from Python."""
    if config.eval_size == 0:
        return None
    if rows is not None:
        return _to_measure(_given(rows, "eval_dataset", config, wanted), config, wanted, split)
    if not config.eval_path and not config.eval_split:
        return None
    paths: list[str | None] = [one.path for one in config.mixture] if config.mixture else [config.path]
    if not config.eval_path and not all(map(has_splits, paths)):
        raise UserError(
            "data.eval_split needs a Hub data set or a folder. Use data.eval_path or data.eval_size instead."
        )
    return _to_measure(_read(_of_held_out(config), wanted), config, wanted, split)


def open_table_to_measure(config: EvalDataConfig, wanted: Collection[str], split: Split | None = None) -> Table:
    """The held-out set, where the settings make one. A run's `split` makes it the rows that the run measured."""
    split = split or Split()
    is_separate = config.eval_path or config.eval_split
    chosen = _of_held_out(config) if is_separate else config
    name = None
    if not chosen.mixture:
        path, part = config.to_measure
        name = f"{path} ({part})" if has_splits(path) and part != "auto" else path
    rows = _read(chosen, wanted, name)
    if is_separate or not config.eval_size or not split.is_of_a_run:
        return _to_measure(rows, config, wanted, split)
    table = _start_of(rows, config.eval_size, config, wanted, split) if isinstance(rows, Stream) else rows
    return table.subset(split.take_out(table, split.identify(table), config.eval_size, isinstance(rows, Stream)))


def has_prompts(config: EvalDataConfig) -> bool:
    """Whether the first rows to measure have the columns that the prompt is made from."""
    chosen = _of_held_out(config) if config.eval_path or config.eval_split else config
    if not chosen.path:
        return bool(chosen.mixture)
    try:
        rows = _opened(chosen)
        checked_table(rows.name, rows.first(ROWS_TRIED), config, ())
    except UserError:
        return False
    return True


def _of_held_out(config: DataConfig) -> DataConfig:
    mixture = [] if config.eval_path else [one.model_copy(update={"split": None}) for one in config.mixture]
    changes = {"path": config.eval_path or config.path, "split": config.held_out_split, "mixture": mixture}
    return config.model_copy(update=changes)


def _given(rows: Any, name: str, config: DataConfig, wanted: Collection[str]) -> Table | Stream:
    if isinstance(rows, datasets.IterableDataset):
        return Stream(name, partial(numbered, rows, name))
    return checked_table(name, numbered(rows, name), config, wanted)


def _read(config: DataConfig, wanted: Collection[str], name: str | None = None) -> Table | Stream:
    if config.mixture:
        sets = (settings_of_set(config, one) for one in config.mixture)
        tables = [checked_table((rows := _opened(one)).name, rows.read(), one, wanted) for one in sets]
        return joined(tables, [one.weight for one in config.mixture])
    rows = _opened(config, name)
    return rows if config.streaming else checked_table(rows.name, rows.read(), config, wanted)


def _opened(config: DataConfig, name: str | None = None) -> Stream:
    assert config.path
    header = [config.prompt_column]
    if config.prompt_template:  # with two names or more, a missing column is left for the template to explain
        header += PromptTemplate(config.prompt_template).names
    read = partial(read_rows, config.path, config.subset, config.split, header, config.streaming)
    return Stream(name or config.path, read)


def _start_of(stream: Stream, size: int, config: DataConfig, wanted: Collection[str], split: Split) -> Table:
    """Enough rows to take `size` different prompts out, and to have some left."""
    count = size + ROWS_TRIED
    while True:
        table = checked_table(stream.name, stream.first(count), config, wanted)
        if len(table.rows) < count or count > size + _ROWS_SEARCHED or split.is_enough(table, size):
            return table
        count *= 4


def _check_training_rows(training: Table) -> None:
    if not training.rows:
        raise UserError(f"Every prompt of {training.name} is held out, which leaves none to train on.")
    for part in training.parts:
        if training.rows.keys().isdisjoint(part.numbers):
            raise UserError(f"The held-out set leaves no row of {part.name} to train on.")
    if prefilled := sum(is_prefilled(row[training.prompt_column]) for row in training.rows.values()):
        # Data for supervised training looks like this too, with the whole answer there.
        warn(f"{prefilled} of {len(training.rows)} prompts end with the assistant's turn, which the model continues.")


def _to_measure(rows: Table | Stream, config: DataConfig, wanted: Collection[str], split: Split) -> Table:
    if isinstance(rows, Table):
        return rows.subset(split.choose(rows, config.eval_size))
    first = rows.first(config.eval_size or MAX_STREAMED_EVAL_ROWS + 1)
    if not config.eval_size and len(first) > MAX_STREAMED_EVAL_ROWS:
        raise UserError(
            f"{rows.name} is a stream of more than {MAX_STREAMED_EVAL_ROWS:,} rows. "
            "Say in data.eval_size how many of them to measure."
        )
    table = checked_table(rows.name, first, config, wanted)
    return table.subset(split.choose(table, None))
