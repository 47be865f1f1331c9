"""Reads rows that have the `Image` feature of `datasets` without decoding those images, as `datasets` would."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from grpo.data.image_cells import ImageCell, image_cell
from grpo.data.rows import Row, column_key

_ReadRow = Callable[[], Row]


def dataset_rows(dataset: Any, undecoded: Collection[str]) -> Iterable[Row]:
    """The rows of a `Dataset` or an `IterableDataset`, with the images of the `undecoded` columns left as files."""
    features = dataset.features or {}
    changed = _changed_features(features, undecoded)
    if not changed:
        return dataset
    if isinstance(dataset, datasets.IterableDataset):
        for column, feature in changed.items():
            dataset = dataset.cast_column(column, feature)
        return (_with_cells(row, features, changed, Path.cwd()) for row in dataset)
    if dataset.format["type"] == "custom":  # the user's transform expects PIL images
        return dataset
    view = copy.deepcopy(dataset)  # which shares the table, where `cast` would write all of it again
    view.info.features = datasets.Features({**features, **changed})
    return (
        _with_cells(row, features, changed, Path.cwd(), read_row=partial(view.__getitem__, index))
        for index, row in enumerate(view)
    )


def decoded_rows(
    stored: Iterable[Row], features: datasets.Features, undecoded: Collection[str], folder: Path
) -> Iterator[Row]:
    """Rows as Arrow stores them, decoded by their features but for the images of the `undecoded` columns."""
    changed = _changed_features(features, undecoded)
    decode = datasets.Features({**features, **changed}).decode_example
    for row in stored:
        yield _with_cells(decode(row), features, changed, folder)


def _changed_features(features: Any, undecoded: Collection[str]) -> dict[str, Any]:
    """For each of the `undecoded` columns that has images, a feature that does not decode them."""
    keys = set(map(column_key, undecoded))
    lazy = {column: _without_decoding(feature) for column, feature in features.items() if column_key(column) in keys}
    return {column: feature for column, feature in lazy.items() if feature != features[column]}


def _without_decoding(feature: Any) -> Any:
    if isinstance(feature, datasets.Image):
        return replace(feature, decode=False)
    if isinstance(feature, dict):
        return {name: _without_decoding(inner) for name, inner in feature.items()}
    if isinstance(feature, datasets.List | datasets.LargeList):
        return replace(feature, feature=_without_decoding(feature.feature))
    return feature


def _with_cells(
    row: Row, features: Any, columns: Collection[str], folder: Path, read_row: _ReadRow | None = None
) -> Row:
    """The row with an `ImageCell` for each image of these columns. With `read_row`, no cell holds its bytes."""

    def cell(stored: Any, feature: datasets.Image, *keys: str | int) -> ImageCell | None:
        made = image_cell(stored, folder)
        if made and made.is_embedded and read_row:
            made = replace(made, read=partial(_bytes_in, read_row, keys), is_embedded=False)
        return replace(made, restore=partial(_decoded, feature)) if made else None

    for column in columns:
        feature = features[column]
        if not row.get(column):
            continue
        if isinstance(feature, datasets.Image):
            row[column] = cell(row[column], feature, column)
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            row[column] = [cell(stored, feature.feature, column, index) for index, stored in enumerate(row[column])]
    return row


def _decoded(feature: datasets.Image, read: Callable[[], bytes]) -> Any:
    return feature.decode_example({"bytes": read(), "path": None})


def _bytes_in(read_row: _ReadRow, keys: Iterable[str | int]) -> bytes:
    stored: Any = read_row()
    for key in keys:
        stored = stored[key]
    return stored["bytes"]
