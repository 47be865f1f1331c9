"""Reads rows from Parquet and Arrow files, a batch at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path

import datasets
from pyarrow import parquet

from grpo.data.arrow_images import dataset_rows, decoded_rows
from grpo.data.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, PlacedRow, Row, too_long, too_many_columns
from grpo.runtime.errors import UserError, brief

_ROWS_PER_BATCH = 64
_MAX_CELL_BYTES = 4 * MAX_ROW_CHARACTERS  # in UTF-8


def read_arrow(path: Path, undecoded: Collection[str] = ()) -> Iterator[PlacedRow]:
    """The rows of a file, with the types that it stores. Images in the `undecoded` columns are left as files."""
    try:
        if path.suffix.lower() == ".arrow":
            rows = dataset_rows(datasets.Dataset.from_file(str(path)), undecoded)
        else:
            rows = _parquet_rows(path, undecoded)
        for number, row in enumerate(rows, 1):
            if len(row) > MAX_COLUMNS:
                raise too_many_columns(str(path))
            if any(isinstance(cell, str) and len(cell) > MAX_ROW_CHARACTERS for cell in row.values()):
                raise too_long(path, f"row {number}")
            yield f"row {number}", row
    except UserError:
        raise
    except Exception as error:  # Arrow and each of the features of `datasets` have errors of their own
        raise UserError(f"Cannot load the data set {path}. {brief(error)}") from None


def _parquet_rows(path: Path, undecoded: Collection[str]) -> Iterator[Row]:
    with parquet.ParquetFile(path) as file:
        _check_sizes(file.metadata, path)
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
        rows = (row for batch in file.iter_batches(_ROWS_PER_BATCH) for row in batch.to_pylist())
        yield from decoded_rows(rows, features, undecoded, path.parent.absolute())


def _check_sizes(metadata: parquet.FileMetaData, path: Path) -> None:
    """Refuses from the footer alone a column that is too large for its cells to be within the limit."""
    first = 1
    for group_index in range(metadata.num_row_groups):
        group = metadata.row_group(group_index)
        sizes = (group.column(index).total_uncompressed_size for index in range(group.num_columns))
        if group.num_rows and max(sizes, default=0) > group.num_rows * _MAX_CELL_BYTES:
            raise too_long(path, f"rows {first} to {first + group.num_rows - 1}")
        first += group.num_rows
