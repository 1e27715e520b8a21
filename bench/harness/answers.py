"""The comparison of an engine's answer with the expected one."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

RELATIVE_TOLERANCE = 1e-9


class Expected:
    """An answer that others must match, in any order of rows and whatever their columns' names.

    `check` lists the only columns to compare, for a query whose rows can tie under `LIMIT`.
    `ordered` lists columns that must also agree row by row, which are the keys of a sort.
    """

    def __init__(
        self,
        table: pa.Table,
        check: Sequence[int] | None = None,
        ordered: Sequence[int] = (),
    ) -> None:
        self.shape = table.shape
        self.columns = range(table.num_columns) if check is None else check
        self.ordered = [str(column) for column in ordered]
        self.rows = self._frame(table)

    def matches(self, answer: pa.Table) -> bool:
        if answer.shape != self.shape:
            return False
        if not self.columns:
            return True
        got = self._frame(answer)
        # Where one engine gives a float and the other a decimal, the decimal was cut at its scale.
        slack = {
            name: 10.0**-dtype.scale
            for name, dtype in got.schema.items()
            if dtype.is_decimal()
        }
        # A float stays one, since a cast to an integer would hide its fraction.
        types = {
            name: dtype
            for name, dtype in self.rows.schema.items()
            if dtype.is_float() or not got.schema[name].is_float()
        }
        try:
            got = got.cast(types)
        except pl.exceptions.PolarsError:
            return False
        if not _same_rows(
            got.select(self.ordered), self.rows.select(self.ordered), slack
        ):
            return False
        return _same_rows(got, self.rows, slack) or _same_rows(
            got.sort(self._sort_keys), self._sorted, slack
        )

    def _frame(self, table: pa.Table) -> pl.DataFrame:
        names = [str(column) for column in range(table.num_columns)]
        return pl.DataFrame(table.rename_columns(names).select(list(self.columns)))

    @cached_property
    def _sort_keys(self) -> list[str]:
        """Floats come last, since rounding may order them differently in two right answers."""
        return sorted(
            self.rows.columns, key=lambda name: self.rows.schema[name].is_float()
        )

    @cached_property
    def _sorted(self) -> pl.DataFrame:
        return self.rows.sort(self._sort_keys)


def _same_rows(got: pl.DataFrame, want: pl.DataFrame, slack: dict[str, float]) -> bool:
    return all(
        _same_values(a, b, slack.get(a.name, 0)) for a, b in zip(got, want, strict=True)
    )


def _same_values(got: pl.Series, want: pl.Series, slack: float) -> bool:
    if not got.dtype.is_float():
        return bool(got.equals(want))
    if not want.dtype.is_numeric() or not got.is_null().equals(want.is_null()):
        return False
    left, right = (column.cast(pl.Float64).to_numpy() for column in (got, want))
    return bool(np.allclose(left, right, RELATIVE_TOLERANCE, slack, equal_nan=True))
