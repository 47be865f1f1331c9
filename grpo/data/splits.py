"""Opens the training rows and the held-out rows, from wherever the settings or the caller put them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import datasets

from grpo.data.config import UNNAMED, DataConfig, EvalDataConfig, set_names
from grpo.data.held_out import Split
from grpo.data.messages import is_prefilled
from grpo.data.mixtures import joined, settings_of_set
from grpo.data.rows import CONVERSATIONS, empty_prompt
from grpo.data.sources import RowStream, has_splits, numbered, read_rows
from grpo.data.tables import Table, checked_table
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
) -> tuple[Table, dict[str, Table]]:
    """The table to train on, and the held-out ones by name.

    Args:
        config: The `data` settings.
        wanted: The columns that rewards and environments ask for by name.
        train: Rows from Python, in place of `data.path`.
        held_out: Rows from Python, or a mapping of names to rows, in place of `data.eval_path`.
        split: Decides which prompts are held out, and then records it. A resumed run passes its own.
    """
    if train is None and not config.path and not config.mixture:
        raise UserError("There is no data to train on. Set data.path to a file or a Hub id.")
    split = split or Split()
    rows = _from_settings(config, wanted) if train is None else _from_python(train, "train_dataset", config, wanted)
    has_separate_set = held_out is not None or config.names_held_out_set
    size = 0 if has_separate_set else (config.eval_size or 0)  # the number of rows to take out of the training data

    table = _in_memory(rows, size, config, wanted, split)
    _count_rows_without_prompt(table, config, wanted)
    keys = split.identify(table)
    if size:
        taken_out = set(split.take_out(table, keys, size, is_stream=isinstance(rows, RowStream)))
        held = {UNNAMED: table.subset(taken_out)}
    else:
        taken_out = set()
        held = open_held_out(config, wanted, held_out, split)

    if isinstance(rows, RowStream):
        if held and has_separate_set:  # the start of the stream may be all held out
            table = _in_memory(rows, 0, config, wanted, split)
            keys = split.keys(table)
        first_rows = table.subset(split.to_train_on(table, keys, taken_out)[:ROWS_TRIED])
        training = replace(first_rows, stream=replace(rows, start=size))
    else:
        training = table.subset(split.to_train_on(table, keys, taken_out))
        split.trained.update(keys[number] for number in training.rows)
        copies = len(table.rows) - len(training.rows) - len(taken_out)
        if copies:
            say(f"Left out {copies} rows of {table.name}: their prompts are held out.")
    _check_training_rows(training)
    return training, held


def open_held_out(config: DataConfig, wanted: Collection[str], rows: Any, split: Split) -> dict[str, Table]:
    """The held-out sets that are apart from the training data, by name. `rows` are from Python, or None."""
    if config.eval_size == 0:
        return {}
    sets = _sets_from_settings(config, wanted) if rows is None else _sets_from_python(rows, config, wanted)
    return {name: _choose_held_out(own, config, wanted, split, name) for name, own in sets.items()}


def named_sets(rows: Any) -> dict[str, Any]:
    """An `eval_dataset` as data sets by name. It is one data set, or a dict or `DatasetDict` of them."""
    if not isinstance(rows, Mapping):
        return {UNNAMED: rows}
    if not rows:
        raise UserError("eval_dataset is an empty dict. Give a data set for each name, or None for no held-out set.")
    for name, own in rows.items():
        if isinstance(own, list) and own and not isinstance(own[0], Mapping):
            raise UserError(
                f"eval_dataset: a dict names several data sets, and {name!r:.80} is no list of rows. "
                "For a dict of columns, pass datasets.Dataset.from_dict(...)."
            )
    return dict(zip(set_names(rows), rows.values(), strict=True))


def _sets_from_python(rows: Any, config: DataConfig, wanted: Collection[str]) -> dict[str, Table | RowStream]:
    return {
        name: _from_python(own, f"eval_dataset[{name!r}]" if name else "eval_dataset", config, wanted)
        for name, own in named_sets(rows).items()
    }


def _sets_from_settings(config: DataConfig, wanted: Collection[str]) -> dict[str, Table | RowStream]:
    if not config.names_held_out_set:
        return {}
    paths: list[str | None] = [one.path for one in config.mixture] if config.mixture else [config.path]
    if not config.eval_path and not all(map(has_splits, paths)):
        raise UserError(
            "data.eval_split needs a Hub data set or a folder. Use data.eval_path or data.eval_size instead."
        )
    return {name: _from_settings(_settings_to_measure(own), wanted) for name, own in config.by_held_out_set.items()}


def open_table_to_measure(
    config: EvalDataConfig, wanted: Collection[str], split: Split | None = None, set_name: str = UNNAMED
) -> Table:
    """The rows that an evaluation measures. With a run's `split`, they are those that it held out as `set_name`."""
    split = split or Split()
    settings = _settings_to_measure(config)
    name = None
    if not settings.mixture:
        path, split_name = config.to_measure
        name = f"{path} ({split_name})" if has_splits(path) and split_name != "auto" else path
    rows = _from_settings(settings, wanted, name)
    if config.names_held_out_set or not config.eval_size or not split.is_of_a_run:
        return _choose_held_out(rows, config, wanted, split, set_name)

    # The run took its held-out rows out of this very data.
    table = _in_memory(rows, config.eval_size, config, wanted, split)
    keys = split.identify(table)
    return table.subset(split.take_out(table, keys, config.eval_size, is_stream=isinstance(rows, RowStream)))


def has_prompts(config: EvalDataConfig) -> bool:
    """Whether the first rows to measure have the columns that the prompt is made from."""
    settings = _settings_to_measure(config)
    if not settings.path:
        return bool(settings.mixture)
    try:
        stream = _open_stream(settings)
        checked_table(stream.name, stream.first(ROWS_TRIED), config, wanted=())
    except UserError:
        return False
    return True


def has_columns_of_images(config: EvalDataConfig) -> bool:
    """Whether the first rows to measure, of any set, have images in `data.image_columns`."""
    settings = _settings_to_measure(config)
    for one in [settings_of_set(settings, one) for one in settings.mixture] or [settings]:
        with suppress(UserError):  # opening the rows will say so
            if one.path:
                stream = _open_stream(one)
                if checked_table(stream.name, stream.first(ROWS_TRIED), one, wanted=()).image_columns:
                    return True
    return False


def _settings_to_measure(config: DataConfig) -> DataConfig:
    """The settings with the separate held-out set, if they name one, in the place of the training data."""
    if not config.names_held_out_set:
        return config
    mixture = [] if config.eval_path else [one.model_copy(update={"split": None}) for one in config.mixture]
    changes = {"path": config.held_out_path, "split": config.held_out_split, "mixture": mixture}
    return config.model_copy(update=changes)


def _from_python(rows: Any, name: str, config: DataConfig, wanted: Collection[str]) -> Table | RowStream:
    if isinstance(rows, datasets.IterableDataset):
        return RowStream(name, partial(numbered, rows, name, _with_images(config)))
    return checked_table(name, numbered(rows, name, _with_images(config)), config, wanted)


def _from_settings(config: DataConfig, wanted: Collection[str], name: str | None = None) -> Table | RowStream:
    """The rows at `data.path` or in `data.mixture`. `name` stands for the path in messages."""
    if config.mixture:
        tables = [_read_table(settings_of_set(config, one), wanted) for one in config.mixture]
        return joined(tables, [one.weight for one in config.mixture])
    if config.streaming:
        return _open_stream(config, wanted, name)
    return _read_table(config, wanted, name)


def _read_table(config: DataConfig, wanted: Collection[str], name: str | None = None) -> Table:
    stream = _open_stream(config, wanted, name)
    return checked_table(stream.name, stream.read(), config, wanted)


def _open_stream(config: DataConfig, wanted: Collection[str] = (), name: str | None = None) -> RowStream:
    assert config.path
    header_names = [config.prompt_column]
    if config.prompt_template:  # with two names or more, a missing column is left for the template to explain
        header_names += PromptTemplate(config.prompt_template).names
    elif config.prompt_optional:
        header_names += wanted
    read = partial(
        read_rows,
        config.path,
        config.subset,
        config.split,
        header_names,
        streaming=config.streaming,
        undecoded=_with_images(config),
    )
    return RowStream(name or config.path, read)


def _with_images(config: DataConfig) -> list[str]:
    """The columns in which a row may have images for the model."""
    if config.prompt_template:
        return config.image_columns
    return [*config.image_columns, config.prompt_column, CONVERSATIONS]


def _in_memory(rows: Table | RowStream, size: int, config: DataConfig, wanted: Collection[str], split: Split) -> Table:
    """All of a table; or enough of the start of a stream to take `size` different prompts out, and have some left."""
    if isinstance(rows, Table):
        return rows
    count = size + ROWS_TRIED
    while True:
        table = checked_table(rows.name, rows.first(count), config, wanted)
        has_ended = len(table.rows) < count
        if has_ended or count > size + _ROWS_SEARCHED or split.is_enough(table, size):
            return table
        count *= 4


def _choose_held_out(
    rows: Table | RowStream, config: DataConfig, wanted: Collection[str], split: Split, set_name: str
) -> Table:
    """Up to `data.eval_size` rows of a set that is only for measuring. Of a stream they are the first."""
    if isinstance(rows, Table):
        _count_rows_without_prompt(rows, config, wanted)
        return rows.subset(split.choose(rows, config.eval_size, set_name))
    first = rows.first(config.eval_size or MAX_STREAMED_EVAL_ROWS + 1)
    if not config.eval_size and len(first) > MAX_STREAMED_EVAL_ROWS:
        raise UserError(
            f"{rows.name} is a stream of more than {MAX_STREAMED_EVAL_ROWS:,} rows. "
            "Say in data.eval_size how many of them to measure."
        )
    table = checked_table(rows.name, first, config, wanted)
    _count_rows_without_prompt(table, config, wanted)
    return table.subset(split.choose(table, size=None, set_name=set_name))


def _count_rows_without_prompt(table: Table, config: DataConfig, wanted: Collection[str]) -> None:
    """Says how many there are, since their prompts may be in a column that nothing reads."""
    count = sum(row[table.prompt_column] == empty_prompt() for row in table.rows.values())
    if count and config.prompt_optional:
        others = ", ".join(str(column) for column in table.columns if column not in (table.prompt_column, *wanted))
        advice = f" If one of these columns has it, set data.prompt_column: {others:.1000}." if others else ""
        say(f"{count} of {len(table.rows)} rows of {table.name} have no prompt.{advice}")


def _check_training_rows(training: Table) -> None:
    if not training.rows:
        raise UserError(f"Every prompt of {training.name} is held out, which leaves none to train on.")
    for part in training.parts:
        if training.rows.keys().isdisjoint(part.numbers):
            raise UserError(f"The held-out set leaves no row of {part.name} to train on.")
    prefilled = sum(is_prefilled(row[training.prompt_column]) for row in training.rows.values())
    if prefilled:
        # Data for supervised training looks like this too, with the whole answer there.
        warn(f"{prefilled} of {len(training.rows)} prompts end with the assistant's turn, which the model continues.")
