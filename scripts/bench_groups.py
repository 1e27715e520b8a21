"""Time GROUP BY beside DuckDB, from one group to ten million.

    pip install duckdb
    python scripts/bench_groups.py target/release/manylane [--device cpu] [--rows N]

The query counts the rows of each group and sums a decimal, from a table in memory into another. A
time is the best of three after a warm-up, in milliseconds. Both engines' answers are compared.
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

import duckdb

GROUPS = [1, 16, 128, 129, 1000, 10_000, 30_000, 100_000, 300_000]
GROUPS += [1_000_000, 3_000_000, 10_000_000]
RUNS = 4

# A key from the number of groups and a uniform `u` below one. Multiplying spreads the keys too far
# for an array. With the fourth power, a tenth of the rows go to a ten-thousandth of the groups.
KEYS = {
    "dense": "floor(u * {groups})::BIGINT",
    "uniform": "floor(u * {groups})::BIGINT * 104729000011",
    "skewed": "floor(u ^ 4 * {groups})::BIGINT * 104729000011",
}
QUERY = "CREATE OR REPLACE TABLE answer AS SELECT k, count(*) AS n, sum(v) AS s FROM t GROUP BY k"
CHECK = "SELECT count(*), sum(n * (k % 997)), sum(s * (k % 991)) FROM answer"


def time_duckdb(file: Path) -> tuple[float, str]:
    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute("CREATE TABLE t AS FROM read_parquet(?)", [str(file)])
        times = []
        for _ in range(RUNS):
            start = time.perf_counter()
            connection.execute(QUERY)
            times.append((time.perf_counter() - start) * 1000)
        check = connection.execute(CHECK).fetchall()[0]
    return min(times[1:]), ",".join(map(str, check))


def time_manylane(command: list[str], file: Path) -> tuple[float, str]:
    script = [f"CREATE TABLE t AS FROM '{file.name}'", *[QUERY] * RUNS, CHECK]
    done = subprocess.run(
        [*command, "--timing", "--format", "csv"],
        input=";".join(script),
        cwd=file.parent,
        text=True,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    times = re.findall(r"^Time: ([\d.]+) ms", done.stderr, re.MULTILINE)
    return min(map(float, times[2:-1])), done.stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("manylane", type=Path, help="the program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--groups", type=int, nargs="+", default=GROUPS)
    args = parser.parse_args()
    command = [str(args.manylane.resolve()), "--device", args.device]
    print("| Groups |", *(f"{kind} | DuckDB |" for kind in KEYS))
    print("|--:" * (1 + 2 * len(KEYS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "t.parquet")
        for groups in args.groups:
            cells = []
            for kind, key in KEYS.items():
                duckdb.sql(
                    f"""SELECT {key.format(groups=groups)} AS k, (range % 9973 / 100)::DECIMAL(15, 2) AS v
                    FROM (SELECT range, hash(range) // 2048 / 2 ^ 53 AS u FROM range({args.rows}))"""
                ).write_parquet(str(file))
                theirs, want = time_duckdb(file)
                ours, got = time_manylane(command, file)
                if got != want:
                    raise SystemExit(f"{groups} {kind} groups: got {got}, not {want}")
                cells.append(f"{ours:,.0f} | {theirs:,.0f} |")
            print(f"| {groups:,} |", *cells, flush=True)


if __name__ == "__main__":
    main()
