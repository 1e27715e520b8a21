"""Files far larger than the memory limits, streamed through an OpenCL device.

The first file is ten times `--memory` and `--gpu-memory`, and the second ten times that. Peak memory is
the whole process's resident set, with the driver and, on PoCL, the device's buffers.
"""

import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from harness.answers import Expected
from harness.peers import connect_duckdb
from harness.processes import run_watched
from harness.results import Result
from harness.suites import WrongAnswer
from harness.tables import Cell, Table

from . import Setup

# Two random doubles do not compress.
ROW_BYTES = 16
LEAST_LIMIT_MB = 16
QUERIES = {
    "A count": "SELECT count(*) AS n FROM '{}' WHERE (x-25.6)^2 + (y-12.8)^2 < 225",
    "A grouping": "SELECT floor(x) AS k, count(*) AS n, max(y) AS top FROM '{}' GROUP BY 1",
    "A filter": "SELECT x + y AS z FROM '{}' WHERE x - y > 90",
}


def measure(setup: Setup) -> Result:
    limit_mb = max(setup.rows * ROW_BYTES // 10_000_000, LEAST_LIMIT_MB)
    command = [
        str(setup.program),
        "--device=opencl",
        f"--memory={limit_mb}MB",
        f"--gpu-memory={limit_mb}MB",
    ]
    files = [setup.data / "streaming" / f"{name}.parquet" for name in ("x1", "x10")]
    rows: list[list[Cell]] = []
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.parquet")
        for name, query in QUERIES.items():
            peaks = []
            # The first run fills the kernel cache, so that the compiler's memory is in neither figure.
            for file in [files[0], *files]:
                sql = query.format(file)
                peaks.append(run_watched([*command, f"COPY ({sql}) TO '{answer}'"])[1])
                if not Expected(connect_duckdb().sql(sql).to_arrow_table()).matches(
                    pq.read_table(answer)
                ):
                    raise WrongAnswer(f"{sql}: the answer is not DuckDB's")
            rows.append([name, *peaks[1:]])
    header = [
        "Query",
        *(
            f"Peak MB on a file of {file.stat().st_size / 1e6:,.0f} MB"
            for file in files
        ),
    ]
    return Result(
        {"streaming": Table(header, rows)},
        f"`--memory` and `--gpu-memory` at {limit_mb} MB. One run.",
    )
