"""Opens the training and held-out rows, wherever they are."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import datasets

from grpo.data.config import DataConfig, EvalDataConfig
from grpo.data.mixtures import joined, sample_by_weight, settings_of_set
from grpo.data.sources import has_splits, numbered, read_rows
from grpo.data.streams import Stream
from grpo.data.tables import Table, checked_table, is_prefilled, sample
from grpo.data.templates import PromptTemplate
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError

MAX_STREAMED_EVAL_ROWS = 10_000
ROWS_TRIED = 32  # of rows that may never end, for the checks at start-up


def open_tables(
    config: DataConfig, wanted: Collection[str] = (), train: Any = None, held_out: Any = None, name: str | None = None
) -> tuple[Table, Table | None]:
    """`train` and `held_out` are rows from Python, which `name` may have made. Rewards ask for `wanted` columns."""
    if train is None and not config.path and not config.mixture:
        raise UserError("There is no data to train on. Set data.path to a file or a Hub id.")
    rows = _read(config, wanted) if train is None else _given(train, name or "train_dataset", config, wanted)
    size, separate = config.eval_size, None
    if size != 0 and held_out is not None:
        separate = _given(held_out, "eval_dataset", config, wanted)
    elif size != 0 and (config.eval_path or config.eval_split):
        paths: list[str | None] = [one.path for one in config.mixture] if config.mixture else [config.path]
        if not config.eval_path and not all(map(has_splits, paths)):
            raise UserError("data.eval_split needs a Hub data set. Use data.eval_path or data.eval_size instead.")
        separate = _read(_of_held_out(config), wanted)
    training, held = _split(rows, 0 if separate else size or 0, config, wanted)
    if prefilled := sum(is_prefilled(row[training.prompt_column]) for row in training.rows.values()):
        # Data for supervised training looks like this too, with the whole answer there.
        warn(f"{prefilled} of {len(training.rows)} prompts end with the assistant's turn, which the model continues.")
    return training, _to_measure(separate, config, wanted) if separate else held


def open_table_to_measure(config: EvalDataConfig, wanted: Collection[str]) -> Table:
    """The held-out set, where the settings make one, so that those of a training run measure what it measured."""
    chosen = _of_held_out(config) if config.eval_path or config.eval_split else config
    if chosen.mixture:
        return _to_measure(_read(chosen, wanted), config, wanted)
    path, split = config.to_measure
    name = f"{path} ({split})" if has_splits(path) and split != "auto" else path
    return _to_measure(_read(chosen, wanted, name), config, wanted)


def _of_held_out(config: DataConfig) -> DataConfig:
    mixture = [] if config.eval_path else [one.model_copy(update={"split": None}) for one in config.mixture]
    changes = {"path": config.eval_path or config.path, "split": config.eval_split or "test", "mixture": mixture}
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


def _split(rows: Table | Stream, size: int, config: DataConfig, wanted: Collection[str]) -> tuple[Table, Table | None]:
    """Takes `size` rows out of the training data: of a stream, the first."""
    if isinstance(rows, Stream):
        table = checked_table(rows.name, rows.first(size + ROWS_TRIED), config, wanted)
        held, stream = set(range(size)), replace(rows, start=size)
    else:
        table, held, stream = rows, _sample(rows, size), None
    if size >= len(table.rows):
        raise UserError(f"data.eval_size = {size} leaves none of the {len(table.rows)} rows to train on.")
    for part in table.parts:
        if held.issuperset(part.numbers):
            raise UserError(f"data.eval_size = {size}, shared out by weight, leaves no row of {part.name} to train on.")
    return replace(table.subset(table.rows.keys() - held), stream=stream), table.subset(held) if size else None


def _to_measure(rows: Table | Stream, config: DataConfig, wanted: Collection[str]) -> Table:
    if isinstance(rows, Table):
        return rows.subset(_sample(rows, config.eval_size)) if config.eval_size else rows
    first = rows.first(config.eval_size or MAX_STREAMED_EVAL_ROWS + 1)
    if not config.eval_size and len(first) > MAX_STREAMED_EVAL_ROWS:
        raise UserError(
            f"{rows.name} is a stream of more than {MAX_STREAMED_EVAL_ROWS:,} rows. "
            "Say in data.eval_size how many of them to measure."
        )
    return checked_table(rows.name, first, config, wanted)


def _sample(table: Table, size: int) -> set[int]:
    return sample_by_weight(table.parts, size) if table.parts else sample(len(table.rows), size)
