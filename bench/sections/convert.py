"""The conversion of CSV to Parquet, beside DuckDB.

The engines take turns, each in a new process and with its default options. A time is the statement's in the best run,
and peak memory the most that the process had resident in any. The two outputs are compared row by row.
"""

import sys
import tempfile
from pathlib import Path

from harness import BenchError
from harness.peers import connect_duckdb
from harness.processes import run_watched
from harness.program import TIMING
from harness.results import Result
from harness.tables import RATIO, Cell, Table

from . import Setup

FILES = {
    "trips": "Trips, of mixed types",
    "integers": "Small integers",
    "floats": "Long floats",
    "text": "Text with quotes",
}
RUNS = 2
PEER = """
import duckdb, sys, time
duckdb.execute("SET enable_progress_bar = false")
start = time.perf_counter()
duckdb.execute(sys.argv[1])
print(f"Time: {(time.perf_counter() - start) * 1000:.3f} ms", file=sys.stderr)
"""
DIGEST = "SELECT count(*), sum(hash(t)) FROM (FROM read_parquet(?, file_row_number = true)) AS t"


def convert(setup: Setup, file: Path, folder: Path) -> list[Cell]:
    commands = [[*setup.command, "--timing"], [sys.executable, "-c", PEER]]
    outputs = [folder / "manylane.parquet", folder / "duckdb.parquet"]
    runs: list[list[tuple[float, float]]] = [[], []]
    for _ in range(RUNS):
        for command, output, each in zip(commands, outputs, runs, strict=True):
            messages, peak = run_watched(
                [*command, f"COPY (FROM '{file}') TO '{output}'"]
            )
            each.append((float(TIMING.findall(messages)[0]), peak))
    got, want = (
        connect_duckdb().execute(DIGEST, [str(output)]).fetchall() for output in outputs
    )
    if got != want:
        raise BenchError(f"{file.name}: manylane's output is not DuckDB's")
    ours, theirs = (min(ms for ms, _ in each) for each in runs)
    peaks = (f"{max(peak for _, peak in each):,.0f}" for each in runs)
    sizes = (f"{output.stat().st_size / 1e6:,.0f}" for output in outputs)
    return [ours, theirs, theirs / ours, " / ".join(peaks), " / ".join(sizes)]


def measure(setup: Setup) -> Result:
    files = {title: setup.data / "csv" / f"{name}.csv" for name, title in FILES.items()}
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            [title, *convert(setup, file, Path(folder))]
            for title, file in files.items()
        ]
    header = ["File", "manylane", "DuckDB", RATIO, "Peak memory, MB", "Output, MB"]
    size_mb = sum(file.stat().st_size for file in files.values()) / len(files) / 1e6
    return Result(
        {"csv": Table(header, rows)},
        f"Files of about {size_mb:,.0f} MB. Best of {RUNS}, with no warm-up.",
    )
