"""The workloads of bench/, at the size asked for, and the statements that time them."""

import re
import tomllib
from dataclasses import dataclass

from . import CHECKOUT
from .check import select
from .data import tpch_scale
from .options import FULL_ROWS, Options

SUITES = ("core", "groups", "etl", "tpch")

# The workloads of these suites share a process. With one each, opening the card and testing it would
# take most of the time.
SHARING = ("groups", "tpch")

WARM_RUNS = 3

# Few groups make a card's threads contend for them, and many do not fit its shared memory.
GROUP_COUNTS = (1, 4, 100, 10_000, 1_000_000)


@dataclass(frozen=True)
class Workload:
    suite: str
    name: str
    tables: list[str]
    sql: str

    @property
    def part(self) -> str:
        return f"{self.suite}:{self.name}"

    @property
    def uses_files(self) -> bool:
        """Whether it goes from Parquet to Parquet, and not from memory to memory."""
        return self.suite == "etl"

    @property
    def has_sums(self) -> bool:
        return re.search(r"\b(sum|avg)\(", self.sql, re.IGNORECASE) is not None

    def cache(self, device: str) -> str:
        """The name of the cache on disk that its process starts with, empty."""
        return f"{self.suite}-{'' if self.suite in SHARING else self.name}-{device.partition(':')[0]}"

    def setup(self) -> list[str]:
        kind = "VIEW" if self.uses_files else "TABLE"
        return [
            f"CREATE {kind} {table} AS SELECT * FROM '{table}.parquet'"
            for table in self.tables
        ]

    def answer_file(self, device: str, run: str) -> str:
        return (
            f"answers/{self.suite}-{self.name}-{device.partition(':')[0]}-{run}.parquet"
        )

    def statements(self, device: str) -> list[tuple[str, bool]]:
        """A cold run and the warm ones, and whether each statement is timed.

        The first and last answers are both saved, since only a warm run reads columns that the card keeps.
        """
        cold, warm = (f"'{self.answer_file(device, run)}'" for run in ("cold", "warm"))
        if self.uses_files:
            return [
                (f"COPY ({self.sql}) TO {file}", True)
                for file in [cold] + [warm] * WARM_RUNS
            ]
        run = (f"CREATE OR REPLACE TABLE answer AS {self.sql}", True)
        return [
            run,
            (f"COPY answer TO {cold}", False),
            *[run] * WARM_RUNS,
            (f"COPY answer TO {warm}", False),
        ]


def load(options: Options, suite: str) -> list[Workload]:
    if suite == "groups":
        sql = "SELECT CAST(x * 1e6 AS BIGINT) % {} AS g, count(*) AS n, sum(y) AS total FROM points GROUP BY 1"
        entries = {
            f"by_{n}": {"tables": ["points"], "sql": sql.format(n)}
            for n in GROUP_COUNTS
        }
    else:
        entries = tomllib.loads(
            (CHECKOUT / f"bench/{suite}.toml").read_text(encoding="utf-8")
        )
    return [
        Workload(
            suite,
            name,
            list(entries[name]["tables"]),
            _scaled(str(entries[name]["sql"]), options.rows),
        )
        for name in select(options, suite, entries)
    ]


def _scaled(sql: str, rows: int) -> str:
    """Scales the length of a series, and Q11's fraction as TPC-H does above scale factor 1."""
    sql = re.sub(
        r"(?<=generate_series\(1, )\d+",
        lambda n: str(max(1, int(n[0]) * rows // FULL_ROWS)),
        sql,
    )
    return sql.replace("* 0.0001 ", f"* {0.0001 / max(1, tpch_scale(rows))} ").strip()
