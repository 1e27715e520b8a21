"""The tables and the settings that a run of statements shares, and the SQL that makes them."""

from dataclasses import dataclass, replace
from random import Random

from . import samples
from .tree import Field, Type

# The table that INSERT, UPDATE and DELETE change. It has the columns of the first.
TARGET = "target"

_COLUMNS = {
    "s": Type.SMALLINT,
    "i": Type.INT,
    "b": Type.BIGINT,
    "d": Type.DECIMAL,
    "e": Type.DECIMAL,
    "r": Type.REAL,
    "f": Type.DOUBLE,
    "p": Type.BOOLEAN,
    "x": Type.TEXT,
    "dt": Type.DATE,
    "tm": Type.TIME,
    "ts": Type.TIMESTAMP,
    "tz": Type.TIMESTAMPTZ,
    "iv": Type.INTERVAL,
}
# The first table has a row for each of 16 partitions. The last may be empty.
_ROW_COUNTS = ((16, 20), (5, 9), (4, 7), (0, 3))


@dataclass(frozen=True)
class StoredColumn:
    field: Field
    sql_type: str
    is_nullable: bool
    cells: tuple[str | None, ...]

    def literal(self, row: int) -> str:
        text = self.cells[row]
        if text is None:
            return "NULL"
        if self.field.type is Type.DECIMAL:
            return f"CAST('{text}' AS {self.sql_type})"
        if self.field.type in (Type.SMALLINT, Type.INT, Type.BIGINT):
            return text
        return samples.literal(self.field.type, text).sql


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[StoredColumn, ...]
    is_parquet: bool = False

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def fields(self) -> tuple[Field, ...]:
        return tuple(column.field for column in self.columns)

    def setup(self, name: str) -> list[str]:
        declarations = ", ".join(
            f"{c.field.name} {c.sql_type}{'' if c.is_nullable else ' NOT NULL'}"
            for c in self.columns
        )
        rows = ", ".join(
            f"({', '.join(column.literal(row) for column in self.columns)})"
            for row in range(len(self))
        )
        create = f"CREATE TABLE {name} ({declarations})"
        return [create, f"INSERT INTO {name} VALUES {rows}"] if rows else [create]

    def parquet_setup(self, prefix: str, files: int) -> list[str]:
        """A small file is read by one partition, so each partition needs its own."""
        rows, path = f"{self.name}_rows", f"'{prefix}{self.name}.parquet'"
        copy = f"COPY {rows} TO {path} (FORMAT parquet, ROW_GROUP_SIZE 2)"
        if files > 1:
            path = f"'{prefix}{self.name}_files'"
            numbered = f"SELECT *, id % {files} AS part FROM {rows}"
            # The files are there already if the engine has been started again.
            options = "FORMAT parquet, PARTITION_BY part, OVERWRITE"
            copy = f"COPY ({numbered}) TO {path} ({options})"
        names = ", ".join(field.name for field in self.fields())
        view = f"CREATE VIEW {self.name} AS SELECT {names} FROM {path}"
        return [*self.setup(rows), copy, view]


@dataclass(frozen=True)
class Settings:
    """All but `zone` are manylane's own, and must change no answer."""

    zone: str = "UTC"
    device: str = "cpu"
    partitions: int = 1
    batch_rows: int = 32768
    machine_code: str = "auto"
    partitions_joins: bool = False


@dataclass(frozen=True)
class Database:
    tables: tuple[Table, ...]
    settings: Settings
    # How often a value is one of the extreme ones.
    extreme_share: float = 0.0

    def oracle_setup(self) -> list[str]:
        made = [sql for table in self.tables for sql in table.setup(table.name)]
        return [f"SET TIME ZONE '{self.settings.zone}'", *made]

    def manylane_setup(self, file_prefix: str = "") -> list[str]:
        """A table keeps the batches in which it was filled, and a partition takes whole batches."""
        settings = self.settings
        stored_rows = 1 if settings.partitions > 1 else settings.batch_rows
        script = [
            f"SET TIME ZONE '{settings.zone}'",
            f"SET manylane.device = '{settings.device}'",
            f"SET manylane.threads = {settings.partitions}",
            f"SET manylane.machine_code = '{settings.machine_code}'",
            f"SET datafusion.execution.batch_size = {stored_rows}",
        ]
        for table in self.tables:
            if table.is_parquet:
                script += table.parquet_setup(file_prefix, settings.partitions)
            else:
                script += table.setup(table.name)
        if stored_rows != settings.batch_rows:
            script.append(
                f"SET datafusion.execution.batch_size = {settings.batch_rows}"
            )
        if settings.partitions_joins:
            script += [f"SET {name} = 0" for name in _SHARED_BUILD]
        return script

    def oracle_cleanup(self) -> list[str]:
        return [f"DROP TABLE IF EXISTS {table.name}" for table in self.tables]

    def manylane_cleanup(self) -> list[str]:
        script = [f"RESET {name}" for name in _SHARED_BUILD]
        for table in self.tables:
            if table.is_parquet:
                script.append(f"DROP VIEW IF EXISTS {table.name}")
                script.append(f"DROP TABLE IF EXISTS {table.name}_rows")
            else:
                script.append(f"DROP TABLE IF EXISTS {table.name}")
        return script


_SHARED_BUILD = (
    "datafusion.optimizer.hash_join_single_partition_threshold",
    "datafusion.optimizer.hash_join_single_partition_threshold_rows",
)


def draw_database(random: Random, number: int, devices: tuple[str, ...]) -> Database:
    """Consecutive numbers go through 1 and 16 partitions on each device."""
    partitions = (1, 16)[number % 2]
    settings = Settings(
        zone=random.choice(samples.ZONES),
        device=devices[number // 2 % len(devices)],
        partitions=partitions,
        batch_rows=random.choice((3, 8, 32768, 32768)),
        machine_code=random.choice(("auto", "always")),
        partitions_joins=partitions > 1 and random.random() < 0.3,
    )
    extreme_share = random.choice((0.0, 0.0, 0.02, 0.1))
    tables = [
        _draw_table(random, f"t{n}", random.randint(*counts), extreme_share)
        for n, counts in enumerate(_ROW_COUNTS)
    ]
    columns = [replace(c, is_nullable=True, cells=()) for c in tables[0].columns]
    target = Table(TARGET, tuple(columns))
    return Database((*tables, target), settings, extreme_share)


def _draw_table(random: Random, name: str, rows: int, extreme_share: float) -> Table:
    is_parquet = rows > 0 and random.random() < 0.25
    ids = [str(n + 1) for n in range(rows)]
    if random.random() < 0.5:
        random.shuffle(ids)
    keys = [random.choice(("0", "1", "1", "2", "2", "3", "4", None)) for _ in ids]
    columns = [
        StoredColumn(Field("id", Type.INT), "INT", False, tuple(ids)),
        StoredColumn(Field("k", Type.INT), "INT", True, tuple(keys)),
    ]
    for column, type in _COLUMNS.items():
        # Parquet's own interval has neither a sign nor microseconds.
        if not (is_parquet and type is Type.INTERVAL):
            columns.append(
                _draw_column(random, Field(column, type), rows, extreme_share)
            )
    return Table(name, tuple(columns), is_parquet)


def _draw_column(
    random: Random, field: Field, rows: int, extreme_share: float
) -> StoredColumn:
    size = random.choice(samples.DECIMAL_SIZES) if field.type is Type.DECIMAL else None

    def value() -> str:
        text = samples.draw_text(random, field.type, extreme_share)
        return text if size is None or samples.fits(text, *size) else value()

    # A column of one value, or of few, has statistics from which an optimizer concludes much.
    pool = [value() for _ in range(random.choice((1, 3, 6, 6, 20, 20, 20, 20)))]
    null_share = random.choices((0.0, 0.15, 0.4, 1.0), (25, 60, 13, 2))[0]
    cells = [
        None if random.random() < null_share else random.choice(pool)
        for _ in range(rows)
    ]
    sql_type = f"DECIMAL({size[0]},{size[1]})" if size else field.type.value
    is_nullable = null_share > 0 or random.random() < 0.4
    return StoredColumn(field, sql_type, is_nullable, tuple(cells))
