"""Core workloads through the Python package and through the program, which take turns.

A time is the median over the rounds of each round's best run. Both run `CREATE OR REPLACE TABLE answer AS ...`,
and Python also runs `sql(...).to_arrow()`.
"""

import statistics

from harness.answers import Expected
from harness.program import create_tables, time_call
from harness.results import Result
from harness.suites import Workload, WrongAnswer, load_suite
from harness.tables import Cell, Table

from . import Setup, importable_package

WORKLOADS = [
    ("disc", "memory"),
    ("vecadd", "memory"),
    ("rollup", "memory"),
    ("disc", "Parquet"),
]
ROUNDS = 3


def time_package(
    workload: Workload, in_memory: bool, runs: int, expected: Expected
) -> tuple[float, float]:
    import manylane

    with manylane.connect("cpu") as connection:
        for statement in create_tables(workload.files, in_memory):
            connection.sql(statement)
        stored, _ = time_call(
            lambda: connection.sql(
                f"CREATE OR REPLACE TABLE answer AS {workload.sql()}"
            ),
            runs,
        )
        fetched, answer = time_call(
            lambda: connection.sql(workload.sql()).to_arrow(), runs
        )
    if not expected.matches(answer):
        raise WrongAnswer(
            f"{workload.name}: the Python package's answer is not DuckDB's"
        )
    return stored, fetched


def measure(setup: Setup) -> Result:
    # A process has memory to reuse for a large result only after a few runs.
    runs = 2 * setup.runs
    rows: list[list[Cell]] = []
    with importable_package(setup.program):
        for name, source in WORKLOADS:
            [workload] = load_suite("core", setup.data, only=[name])
            how = (source == "memory", runs, workload.expected())
            rounds = [
                (
                    workload.time_program(setup.command, *how),
                    *time_package(workload, *how),
                )
                for _ in range(ROUNDS)
            ]
            rows.append(
                [name, source, *map(statistics.median, zip(*rounds, strict=True))]
            )
    table = Table(["Workload", "From", "Program", "Python", "`to_arrow`"], rows)
    return Result(
        {"python": table},
        f"{setup.rows:,} rows. Median of {ROUNDS} rounds, each the best of {runs}.",
    )
