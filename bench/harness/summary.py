"""What the report derives from several sections: the README's headline, the plot's bars and the list of losses."""

from collections.abc import Mapping
from itertools import takewhile

from .tables import RATIO, Cell, Table, format_number

ENGINES = ("manylane", "Polars", "DuckDB", "DataFusion")
# The tables that the headline and the plot are made from.
HEADLINE_TABLES = ("core", "etl", "tpch")
TITLES = {
    "disc": "Count the points in a circle",
    "vecadd": "Add two columns",
    "haversine": "Great-circle distances by vendor",
    "features": "Compute a logistic score",
    "rollup": "Hourly statistics for 1,000 hosts",
}


def _from_parquet(tables: Mapping[str, Table]) -> dict[str, dict[str, Cell]]:
    core = {
        str(row["Workload"]): row
        for row in tables["core"].records()
        if row["From"] == "Parquet"
    }
    etl, tpch = tables["etl"].records(), tables["tpch"].records()
    return {TITLES.get(name, name): row for name, row in core.items()} | {
        f"{len(etl) - 1} ETL jobs that write Parquet, geometric mean": etl[-1],
        "TPC-H, geometric mean": tpch[-1],
    }


def headline(tables: Mapping[str, Table]) -> Table:
    """Times from Parquet. The fastest in each row is bold, whoever it is."""
    rows = [
        [title, *(row[engine] for engine in ENGINES)]
        for title, row in _from_parquet(tables).items()
    ]
    return Table(["Workload", *ENGINES], rows, bold_least=True)


def plotted(tables: Mapping[str, Table]) -> dict[str, float]:
    rows = {
        f"{row['Workload']}, from {row['From']}": row
        for row in tables["core"].records()
    }
    means = {
        "etl": "ETL, from Parquet",
        "tpch": "TPC-H, from Parquet",
        "tpch-memory": "TPC-H, from memory",
    }
    rows |= {
        title: tables[name].records()[-1]
        for name, title in means.items()
        if name in tables
    }
    ratios = {
        title: ratio
        for title, row in rows.items()
        if isinstance(ratio := row[RATIO], float)
    }
    return dict(sorted(ratios.items(), key=lambda item: item[0].endswith("memory")))


def _label(row: Mapping[str, Cell]) -> str:
    """The cells before the first figure."""
    return ", ".join(
        map(str, takewhile(lambda cell: isinstance(cell, str), row.values()))
    )


def losses(tables: Mapping[str, Table]) -> Table:
    """Every row whose ratio prints as less than 1, under its table's title."""
    rows: list[list[Cell]] = []
    for title, table in tables.items():
        ratios = {
            _label(row): ratio
            for row in table.records()
            if isinstance(ratio := row.get(RATIO), float)
        }
        lost = sorted(
            (ratio, name) for name, ratio in ratios.items() if round(ratio, 2) < 1
        )
        if lost:
            listed = "; ".join(
                f"{name} ({format_number(ratio)})" for ratio, name in lost
            )
            rows.append([title, listed])
    return Table(["Section", "Losses, with their ratios"], rows)
