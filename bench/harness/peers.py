"""DuckDB, Polars and DataFusion behind one interface, each with its default settings."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from .program import time_call


def connect_duckdb() -> Any:
    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    return connection


class Peer(ABC):
    """An engine whose tables are copies in memory, or views of their Parquet files."""

    def __init__(self, in_memory: bool) -> None:
        self.in_memory = in_memory
        self.tables: set[str] = set()

    @abstractmethod
    def register(self, name: str, file: Path) -> None: ...

    @abstractmethod
    def fetch(self, sql: str) -> pa.Table: ...

    @abstractmethod
    def write(self, sql: str, file: Path) -> None:
        """Writes the result as Parquet, compressed with Snappy."""

    def load(self, files: Mapping[str, Path]) -> None:
        for name, file in files.items():
            if name not in self.tables:
                self.register(name, file)
                self.tables.add(name)

    def time_query(
        self, sql: str, runs: int, to_file: bool = False
    ) -> tuple[float, pa.Table]:
        """As `program.time_query`."""
        if not to_file:
            return time_call(lambda: self.fetch(sql), runs)
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "answer.parquet")
            ms, _ = time_call(lambda: self.write(sql, file), runs)
            return ms, pq.read_table(file)


class DuckDB(Peer):
    def __init__(self, in_memory: bool) -> None:
        super().__init__(in_memory)
        self.connection = connect_duckdb()

    def register(self, name: str, file: Path) -> None:
        kind = "TABLE" if self.in_memory else "VIEW"
        self.connection.execute(f"CREATE {kind} {name} AS FROM '{file}'")

    def fetch(self, sql: str) -> pa.Table:
        return self.connection.sql(sql).to_arrow_table()

    def write(self, sql: str, file: Path) -> None:
        self.connection.sql(sql).write_parquet(str(file))


class Polars(Peer):
    def __init__(self, in_memory: bool) -> None:
        import polars

        super().__init__(in_memory)
        self.context = polars.SQLContext()
        self.read = polars.read_parquet if in_memory else polars.scan_parquet
        self.level = polars.CompatLevel.newest()

    def register(self, name: str, file: Path) -> None:
        self.context.register(name, self.read(file))

    def fetch(self, sql: str) -> pa.Table:
        return self.context.execute(sql).collect().to_arrow(compat_level=self.level)

    def write(self, sql: str, file: Path) -> None:
        self.context.execute(sql).sink_parquet(file, compression="snappy")


class DataFusion(Peer):
    def __init__(self, in_memory: bool) -> None:
        import datafusion

        super().__init__(in_memory)
        self.context = datafusion.SessionContext()

    def register(self, name: str, file: Path) -> None:
        self.context.register_parquet(f"{name}_file" if self.in_memory else name, file)
        if self.in_memory:
            self.context.sql(
                f"CREATE TABLE {name} AS SELECT * FROM {name}_file"
            ).collect()

    def fetch(self, sql: str) -> pa.Table:
        return self.context.sql(sql).to_arrow_table()

    def write(self, sql: str, file: Path) -> None:
        self.context.sql(sql).write_parquet(file, "snappy")


# By the name of the Python package, which is also the key of its spelling in a suite.
PEERS: dict[str, type[Peer]] = {
    "duckdb": DuckDB,
    "polars": Polars,
    "datafusion": DataFusion,
}
