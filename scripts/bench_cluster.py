"""Time queries on a cluster of this machine, fused and under `--device off`, and on one process.

    pip install duckdb numpy pyarrow
    python scripts/bench_cluster.py target/release DATA QUERIES.toml [--executors cpu opencl]

The TOML file has a table for each query, with its `sql` and the `tables` that it reads. Those are
`DATA/NAME.parquet`. A time is the best of all runs, in milliseconds, and the three ways take turns. Every answer is
checked against DuckDB's.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# Of each way in each round. The first is not counted.
RUNS = 3


@contextmanager
def process(*command: str) -> Iterator[str]:
    """Gives the address of a scheduler or an executor."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout is not None
            yield child.stdout.readline().split()[-1]
        finally:
            child.terminate()


def run(command: list[str], script: list[str]) -> tuple[str, str]:
    ended = subprocess.run(
        command, input=";".join(script), text=True, capture_output=True, check=False
    )
    if ended.returncode:
        raise SystemExit(ended.stderr)
    return ended.stdout, ended.stderr


def check(got: pa.Table, want: pa.Table) -> None:
    names = [str(place) for place in range(want.num_columns)]
    got, want = got.rename_columns(names), want.rename_columns(names)
    # Where DuckDB gives a float, a decimal has been cut at its scale.
    slack = [
        10.0**-ty.scale if pa.types.is_decimal(ty) else 0 for ty in got.schema.types
    ]
    order = [(name, "ascending") for name in names]
    got, want = got.cast(want.schema).sort_by(order), want.sort_by(order)
    for ours, theirs, atol in zip(got.columns, want.columns, slack, strict=True):
        if pa.types.is_floating(theirs.type):
            np.testing.assert_allclose(ours, theirs, 1e-9, atol)
        else:
            assert ours.equals(theirs)


def best_time(command: list[str], views: list[str], sql: str, want: pa.Table) -> float:
    with tempfile.TemporaryDirectory() as folder:
        store = [f"CREATE OR REPLACE TABLE answer AS {sql}"] * RUNS
        _, err = run(
            [*command, "--timing"],
            [*views, *store, f"COPY answer TO '{folder}/answer.parquet'"],
        )
        check(pq.read_table(f"{folder}/answer.parquet"), want)
    return min(float(time) for time in re.findall(r"Time: ([\d.]+)", err)[-RUNS:-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("programs", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("queries", type=Path)
    parser.add_argument(
        "--executors", nargs="+", default=["cpu", "cpu"], metavar="DEVICE"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        help="a setting of the cluster, as name=value",
    )
    given = parser.parse_args()
    queries = tomllib.loads(given.queries.read_text())
    program = str(given.programs / "manylane-cluster")
    threads = max(1, len(os.sched_getaffinity(0)) // len(given.executors))
    with ExitStack() as cluster:
        scheduler = "--scheduler=" + cluster.enter_context(
            process(program, "scheduler", "--bind=127.0.0.1:0")
        )
        for device in given.executors:
            cluster.enter_context(
                process(
                    program,
                    "executor",
                    scheduler,
                    f"--device={device}",
                    f"--threads={threads}",
                )
            )
        ways = {
            "fused": [program, "sql", scheduler],
            "off": [program, "sql", scheduler, "--device=off"],
            "one process": [str(given.programs / "manylane"), "--device=cpu"],
        }
        rows = []
        for name in given.only or queries:
            sql, times = queries[name]["sql"], dict.fromkeys(ways, float("inf"))
            views = [
                f"CREATE VIEW {table} AS FROM '{given.data.resolve() / table}.parquet'"
                for table in queries[name]["tables"]
            ]
            remote = [*views, *(f"SET {setting}" for setting in given.set)]
            want = duckdb.connect().sql(";".join([*views, sql])).to_arrow_table()
            for _ in range(given.rounds):
                for way, command in ways.items():
                    setup = remote if scheduler in command else views
                    times[way] = min(times[way], best_time(command, setup, sql, want))
            plan, _ = run(
                [*ways["fused"], "--format=csv"], [*remote, f"EXPLAIN ANALYZE {sql}"]
            )
            sizes = [int(size) for size in re.findall(r"shuffle_bytes=(\d+)", plan)]
            shares = re.findall(r"rows_\w+=\d+", plan.rpartition("executors,")[2])
            rows.append(times | {"ratio": times["off"] / times["fused"]})
            cells = (f"{key} {value:8.2f}" for key, value in rows[-1].items())
            print(
                f"{name:10}",
                *cells,
                f"stages {len(sizes):2}",
                f"shuffled {sum(sizes) / 1e6:7.2f} MB",
                *shares,
                sep="  ",
                flush=True,
            )
    means = (
        f"{key} {statistics.geometric_mean(row[key] for row in rows):8.2f}"
        for key in rows[0]
    )
    print("geomean   ", *means, sep="  ")


if __name__ == "__main__":
    main()
