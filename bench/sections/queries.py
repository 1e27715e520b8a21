"""The sections that are suites of queries, timed as race.py times them."""

from collections.abc import Mapping, Sequence

from harness.peers import PEERS
from harness.results import Result
from harness.suites import Race, Workload, load_suite
from harness.tables import RATIO, Cell, Table, geometric_means

from . import Setup

COLUMNS = {
    "manylane": "manylane",
    "duckdb": "DuckDB",
    "polars": "Polars",
    "datafusion": "DataFusion",
    "ratio": RATIO,
}
SOURCES = ("Parquet", "memory")
Times = dict[str, dict[str, float]]


def race(
    setup: Setup,
    workloads: Sequence[Workload],
    source: str,
    peers: Sequence[str] = tuple(PEERS),
) -> Times:
    engines = Race(setup.command, source == "memory", setup.runs, peers)
    return {workload.name: engines.run(workload) for workload in workloads}


def described(workloads: Sequence[Workload], times: Times) -> Times:
    return {workload.entry["about"]: times[workload.name] for workload in workloads}


def with_mean(times: Times) -> Times:
    return times | {"Geometric mean": geometric_means(list(times.values()))}


def cells(times: Mapping[str, float]) -> list[Cell]:
    return [times.get(key) for key in COLUMNS]


def table(times: Times) -> Table:
    return Table(
        ["Workload", *COLUMNS.values()],
        [[name, *cells(row)] for name, row in times.items()],
    )


def table_by(column: str, variants: Mapping[str, Times]) -> Table:
    rows: list[list[Cell]] = [
        [name, variant, *cells(row)]
        for variant, times in variants.items()
        for name, row in times.items()
    ]
    return Table(["Workload", column, *COLUMNS.values()], rows)


def core(setup: Setup) -> Result:
    workloads = load_suite("core", setup.data)
    variants = {
        "Parquet": race(
            setup, [workload for workload in workloads if workload.files], "Parquet"
        ),
        "memory": race(setup, workloads, "memory"),
    }
    return Result(
        {"core": table_by("From", variants)}, f"{setup.rows:,} rows. {setup.best_of}"
    )


def etl(setup: Setup) -> Result:
    times = race(setup, load_suite("etl", setup.data), "Parquet")
    size = f"{setup.rows:,} rows, and TPC-H's tables at scale {setup.scale:g}."
    return Result({"etl": table(with_mean(times))}, f"{size} {setup.best_of}")


def tpch(setup: Setup, name: str = "tpch", source: str = "Parquet") -> Result:
    times = race(setup, load_suite("tpch", setup.data), source)
    return Result(
        {name: table(with_mean(times))}, f"Scale {setup.scale:g}. {setup.best_of}"
    )


def tpch_memory(setup: Setup) -> Result:
    return tpch(setup, "tpch-memory", "memory")


def h2o(setup: Setup) -> Result:
    times = race(setup, load_suite("h2o", setup.data), "Parquet")
    return Result(
        {"h2o": table(with_mean(times))}, f"{setup.rows // 2:,} rows. {setup.best_of}"
    )


def everyday(setup: Setup) -> Result:
    workloads = load_suite("everyday", setup.data)
    variants = {
        source: described(workloads, race(setup, workloads, source))
        for source in SOURCES
    }
    return Result(
        {"everyday": table_by("From", variants)},
        f"{setup.rows:,} rows. {setup.best_of}",
    )


def windows(setup: Setup) -> Result:
    variants = {
        order: race(setup, load_suite("windows", setup.data / order), "memory")
        for order in ("ordered", "shuffled")
    }
    return Result(
        {"windows": table_by("Rows", variants)},
        f"{setup.rows // 5:,} rows. {setup.best_of}",
    )


def sorts(setup: Setup) -> Result:
    workloads = load_suite("sorts", setup.data)
    times = described(workloads, race(setup, workloads, "memory"))
    return Result({"sorts": table(times)}, f"{setup.rows // 5:,} rows. {setup.best_of}")


def groups(setup: Setup) -> Result:
    workloads = load_suite("groups", setup.data)
    times = described(workloads, race(setup, workloads, "memory", ["duckdb"]))
    rows: list[list[Cell]] = [
        [name, row["manylane"], row["duckdb"], row["ratio"]]
        for name, row in times.items()
    ]
    return Result(
        {"groups": Table(["Keys", "manylane", "DuckDB", RATIO], rows)},
        f"{setup.rows // 2:,} rows. {setup.best_of}",
    )
