"""Compares two answers of up to many million rows, and says where they differ.

Values must have the same bits, except that all NaNs are one.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# For sums of floats, whose last places depend on the order of addition. They are those of `--verify`.
RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12

# A NumPy array, with an int64 or a float64 for each row of both answers, first the one and then the other.
Words = Any


def difference(
    got: pa.Table, want: pa.Table, is_ordered: bool, has_sums: bool = False
) -> str | None:
    got, want = _plain(got), _plain(want)
    if got.schema.types != want.schema.types:
        return f"The types are {got.schema.types}, and on the CPU {want.schema.types}."
    rows = want.num_rows
    if got.num_rows != rows:
        return f"There are {got.num_rows} rows, and on the CPU {rows}."
    if not rows:
        return None
    columns = [
        words
        for own, other in zip(got.columns, want.columns, strict=True)
        for words in _words(pa.chunked_array(own.chunks + other.chunks))
    ]
    if is_ordered:
        left, right = np.arange(rows), np.arange(rows, 2 * rows)
    elif _same_rows(columns, rows):
        return None
    else:
        # The last key counts most. Floats may differ a little, so they count least.
        keys = sorted(columns, key=lambda words: words.dtype == np.float64)[::-1]
        if not has_sums:
            keys = [words.view(np.int64) for words in keys]
        left = np.lexsort([words[:rows] for words in keys])
        right = np.lexsort([words[rows:] for words in keys]) + rows
    agrees = np.ones(rows, bool)
    for words in columns:
        if has_sums and words.dtype == np.float64:
            agrees &= np.isclose(
                words[left],
                words[right],
                RELATIVE_TOLERANCE,
                ABSOLUTE_TOLERANCE,
                equal_nan=True,
            )
        else:
            agrees &= words.view(np.int64)[left] == words.view(np.int64)[right]
    if agrees.all():
        return None
    first = agrees.argmin()
    return (
        f"{rows - agrees.sum()} of {rows} rows differ{'' if is_ordered else ' once sorted'}. The first is\n"
        f"  {_row(got, left[first])}\nand on the CPU\n  {_row(want, right[first] - rows)}"
    )


def _plain(table: pa.Table) -> pa.Table:
    """With one type for all strings."""

    def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_dictionary(column.type):
            return plain(column.cast(column.type.value_type))
        if pa.types.is_string_view(column.type) or pa.types.is_string(column.type):
            return column.cast(pa.large_string())
        return column

    return pa.table([plain(column) for column in table.columns], table.column_names)


def _as_integers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())


def _words(column: pa.ChunkedArray) -> list[Words]:
    """Arrays that are equal in two rows just if `column` is."""
    nulls = [column.is_null().to_numpy().astype(np.int64)] if column.null_count else []
    if pa.types.is_floating(column.type):
        values = column.cast(pa.float64()).fill_null(0).to_numpy()
        return [*nulls, np.where(np.isnan(values), np.nan, values)]
    if pa.types.is_temporal(column.type):
        column = _as_integers(column)
    elif not pa.types.is_integer(column.type):
        # The chunks share one dictionary.
        column = pa.chunked_array(
            [chunk.indices for chunk in pc.dictionary_encode(column).chunks]
        )
    return [*nulls, column.fill_null(0).to_numpy().astype(np.int64)]


def _same_rows(columns: list[Words], rows: int) -> bool:
    """By the sums of the rows' hashes, which is many times faster than sorting."""
    hashes = np.zeros(2 * rows, np.uint64)
    for words in columns:
        hashes += words.view(np.uint64)
        # The finaliser of SplitMix64.
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            hashes ^= hashes >> np.uint64(shift)
            hashes *= np.uint64(factor)
        hashes ^= hashes >> np.uint64(31)
    return bool(hashes[:rows].sum() == hashes[rows:].sum())


def _row(table: pa.Table, index: int) -> str:
    """Dates and times are shown as counts, since Python has no form for the extreme ones."""
    row = table.slice(index, 1)
    columns = (
        _as_integers(c) if pa.types.is_temporal(c.type) else c for c in row.columns
    )
    return ", ".join(
        f"{name}={column[0].as_py()!r}"
        for name, column in zip(row.column_names, columns, strict=True)
    )
