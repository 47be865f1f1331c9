"""Mixtures of data sets: joins the sets into one table, and shares draws out among them by weight."""

from collections.abc import Sequence

from grpo.data.config import DataConfig, MixedSet
from grpo.data.rows import Row
from grpo.data.tables import MixturePart, Table


def settings_of_set(config: DataConfig, one: MixedSet) -> DataConfig:
    """The `data` settings, as they would be for one set of the mixture alone."""
    own: dict[str, object] = {"mixture": [], "path": one.path, "subset": one.subset, "split": one.split or config.split}
    if one.prompt_column or one.prompt_template:
        own |= {"prompt_column": one.prompt_column or "prompt", "prompt_template": one.prompt_template}
    return config.model_copy(update=own)


def joined(tables: Sequence[Table], weights: Sequence[float]) -> Table:
    """One table with the rows of each in turn. Every row gets every column, and has its prompt in `prompt`."""
    blank_row: Row = dict.fromkeys(column for table in tables for column in (*table.columns, "prompt"))
    rows: list[Row] = []
    places = []
    pictures = {}
    parts = []
    for table, weight in zip(tables, weights, strict=True):
        start = len(rows)
        for number, row in table.rows.items():
            if number in table.pictures:
                pictures[len(rows)] = table.pictures[number]
            rows.append(blank_row | row | {"prompt": row[table.prompt_column]})
            places.append(table.places[number])
        parts.append(MixturePart(table.name, weight, numbers=range(start, len(rows))))
    image_columns = frozenset(column for table in tables for column in table.image_columns)
    return Table(
        "data.mixture",
        list(blank_row),
        dict(enumerate(rows)),
        places,
        parts=tuple(parts),
        pictures=pictures,
        image_columns=image_columns,
    )


def next_set(weights: Sequence[float], taken: Sequence[int]) -> int:
    """The index of the set to draw from, given how many draws each has had.

    It is the one furthest behind its share (the Sainte-Laguë rule), so that even one batch is mixed as asked.
    """
    return min(range(len(weights)), key=lambda index: (taken[index] + 0.5) / weights[index])


def draws_by_weight(weights: Sequence[float], count: int) -> list[int]:
    """The index of the set that gives each of the first `count` draws."""
    taken = [0] * len(weights)
    draws = []
    for _ in range(count):
        index = next_set(weights, taken)
        taken[index] += 1
        draws.append(index)
    return draws
