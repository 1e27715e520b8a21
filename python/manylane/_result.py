"""A statement's result, in the forms that other libraries take."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _display, _native
from ._loader import Loader, settings
from .errors import UsageError

if TYPE_CHECKING:
    import numpy
    import pandas
    import polars
    import pyarrow


class Rows(ABC):
    """What a result can become."""

    @abstractmethod
    def _collect(self) -> "pyarrow.Table": ...

    def to_arrow(self) -> "pyarrow.Table":
        """All rows. Only text in views is copied, since pyarrow can do little with that layout."""
        from . import _arrow

        return _arrow.plain(self._collect())

    def to_polars(self) -> "polars.DataFrame":
        """All rows, without a copy where the layout allows."""
        import polars

        return polars.DataFrame(polars.from_arrow(self._collect(), rechunk=False))

    def to_pandas(self) -> "pandas.DataFrame":
        """All rows, converted as pyarrow converts them."""
        return self.to_arrow().to_pandas(ignore_metadata=True)

    def to_numpy(self) -> "dict[str, numpy.ndarray[Any, Any]]":
        """An array for each column. NULL is NaN among numbers, and otherwise `None` or NaT."""
        import pyarrow

        arrays: dict[str, Any] = {}
        table = self.to_arrow()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name in arrays:
                raise UsageError(f"two columns are named {name}; rename one with AS")
            if pyarrow.types.is_dictionary(column.type):
                # pyarrow would give one of the dictionary's values for NULL.
                column = column.cast(column.type.value_type)
            if pyarrow.types.is_fixed_size_list(column.type) and not column.null_count:
                flat = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
                arrays[name] = flat.reshape(len(column), column.type.list_size)
            else:
                arrays[name] = column.to_numpy()
        return arrays


class Result(Rows):
    """A planned query. Each method that gives rows runs it afresh."""

    def __init__(self, query: _native.Query, connection: object) -> None:
        self._query = query
        self._connection = connection

    @property
    def columns(self) -> list[str]:
        """The names of the columns. A statement such as `COPY` has none."""
        return [name for name, _ in self._query.columns()]

    @property
    def schema(self) -> "pyarrow.Schema":
        """The names and types of the columns."""
        from . import _arrow

        return _arrow.without_views(self._query.schema())

    def _collect(self) -> "pyarrow.Table":
        import pyarrow

        return pyarrow.table(self._query.collect())

    def stream(self) -> "pyarrow.RecordBatchReader":
        """The rows a batch at a time, in bounded memory. Dropping the reader cancels the query."""
        from . import _arrow

        return _arrow.reader(*self._query.stream(), self._connection, keeps_views=False)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        from . import _arrow

        reader = _arrow.reader(
            *self._query.stream(), self._connection, keeps_views=True
        )
        return reader.__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> object:
        return self._query.schema().__arrow_c_schema__()

    def write_parquet(
        self, path: str | os.PathLike[str], compression: str = "snappy"
    ) -> None:
        """Write the rows as `COPY` does: the file appears whole or not at all."""
        self._query.write_parquet(os.fspath(path), compression)

    def explain(self, analyze: bool = False) -> str:
        """The plan, with what is fused. `analyze` runs it, and adds what each device did."""
        parts = self._query.explain(analyze)
        return "\n".join(
            text.rstrip() for kind, text in parts if kind != "logical_plan"
        )

    def batches(
        self,
        size: int,
        *,
        shuffle: int | bool = 0,
        seed: int = 0,
        drop_last: bool = False,
        shard: tuple[int, int] = (0, 1),
        equal: bool = False,
        stack: Mapping[str, Sequence[str]] | None = None,
        dtype: str = "float32",
        fill: float | Mapping[str, float] | None = None,
        to: str = "cpu",
    ) -> Loader:
        """The rows as batches for training: dicts of tensors, which are computed ahead.

        Args:
            size: The rows in a batch.
            shuffle: The rows that are shuffled together, after row groups have been mixed.
                `True` is 100,000. Without it, rows come in the query's order.
            seed: With the epoch, it decides the order. All shards must have the same.
            drop_last: Whether to leave out a last batch that has fewer rows.
            shard: `(rank, world)`. Each row goes to exactly one of the `world` shards.
            equal: Whether to leave out up to `world - 1` rows, so that all shards have as many.
            stack: The columns of each matrix, as in `{"x": ["age", "fare"]}`. Any other column
                is a tensor under its own name.
            dtype: That of the matrices: `float16`, `float32` or `float64`.
            fill: What stands for NULL, in all columns or by column. Otherwise NULL is an error.
            to: `cpu`, or a GPU such as `cuda:0`, to which batches are uploaded ahead.
        """
        chosen = settings(
            size, shuffle, seed, drop_last, shard, equal, stack, dtype, fill, to
        )
        return Loader(self._query, chosen, self._connection)

    def __repr__(self) -> str:
        try:
            return _display.text(self._query)
        except UsageError as error:
            return f"<manylane.Result: {error}>"

    def _repr_html_(self) -> str:
        return _display.html(self._query)
