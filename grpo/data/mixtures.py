"""Joins data sets into one table, and shares rows out among them by weight."""

from collections.abc import Sequence

from grpo.data.config import DataConfig, MixedSet
from grpo.data.rows import Row
from grpo.data.tables import Part, Table, sample


def settings_of_set(config: DataConfig, one: MixedSet) -> DataConfig:
    """Those of `data`, as they would be for this set alone."""
    own: dict[str, object] = {"mixture": [], "path": one.path, "subset": one.subset, "split": one.split or config.split}
    if one.prompt_column or one.prompt_template:
        own |= {"prompt_column": one.prompt_column or "prompt", "prompt_template": one.prompt_template}
    return config.model_copy(update=own)


def joined(tables: Sequence[Table], weights: Sequence[float]) -> Table:
    blank: Row = dict.fromkeys(column for table in tables for column in (*table.columns, "prompt"))
    rows: list[Row] = []
    parts = []
    for table, weight in zip(tables, weights, strict=True):
        parts.append(Part(table.name, weight, range(len(rows), len(rows) + len(table.rows))))
        rows += (blank | row | {"prompt": row[table.prompt_column]} for row in table.rows.values())
    places = [table.places[number] for table in tables for number in table.rows]
    return Table("data.mixture", list(blank), dict(enumerate(rows)), places, parts=tuple(parts))


def next_set(weights: Sequence[float], taken: Sequence[int]) -> int:
    """The set furthest behind its share (the Sainte-Laguë rule), so that even one batch is mixed as asked."""
    return min(range(len(weights)), key=lambda index: (taken[index] + 0.5) / weights[index])


def sample_by_weight(parts: Sequence[Part], size: int) -> set[int]:
    weights, shares = [part.weight for part in parts], [0] * len(parts)
    if size >= (total := parts[-1].numbers.stop):
        return set(range(total))
    for _ in range(size):
        shares[next_set(weights, shares)] += 1
    samples = (sample(len(part.numbers), share) for part, share in zip(parts, shares, strict=True))
    return {part.numbers[index] for part, chosen in zip(parts, samples, strict=True) for index in chosen}
