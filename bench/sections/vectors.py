"""The work on vectors, beside faiss, DuckDB, NumPy and SciPy on the same cores. All data is in memory before a clock starts."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.fft
from harness.peers import connect_duckdb
from harness.processes import CORES, peak_mb, reset_peak
from harness.program import create_tables, time_call, time_query
from harness.results import Result
from harness.suites import WrongAnswer
from harness.tables import RATIO, Cell, Table

from . import Setup

QUERIES, LENGTH, K = 1000, 384, 10
TYPES = {"REAL": np.float32, "DOUBLE": np.float64}
# For some seconds the allocator keeps what reading the files freed. This outlasts that.
PAUSE = "SELECT max(value % 7) FROM range(5000000000)"
Rows = Iterator[list[Cell]]


def draw(rows: int, length: int, kind: Any = np.float32) -> Any:
    return np.random.default_rng(rows).standard_normal((rows, length), kind)


def store(folder: Path, **matrices: Any) -> list[str]:
    """Writes each matrix as a table of `id` and `v`, and gives the statements that load them."""
    files = {name: folder / f"{name}.parquet" for name in matrices}
    for name, matrix in matrices.items():
        vectors = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
        table = pa.table({"id": np.arange(len(matrix)), "v": vectors})
        pq.write_table(table, files[name], row_group_size=32_768, use_dictionary=False)
    return create_tables(files, in_memory=True)


def as_matrix(column: Any) -> Any:
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def row(job: str, ours: float, peer: str, theirs: float, agrees: bool) -> list[Cell]:
    if not agrees:
        raise WrongAnswer(f"{job}: manylane's answer is not that of {peer}")
    return [job, ours, peer, theirs, theirs / ours]


def query_peak_mb(setup: Setup, load: list[str], sql: str) -> float:
    """The most memory that the process has while it runs the query, which leaves out the peak of loading."""
    peaks = []

    def watch(pid: int, ended: int) -> None:
        if ended == len(load) + 1:
            reset_peak(pid)
        elif ended == len(load) + 2:
            peaks.append(peak_mb(pid))

    time_query(setup.command, [*load, PAUSE], sql, 1, after_statement=watch)
    return peaks[0]


def nearest(setup: Setup, folder: Path, count: int) -> Rows:
    queries, items = draw(QUERIES, LENGTH), draw(count, LENGTH)
    items /= np.linalg.norm(items, axis=1, keepdims=True)
    load = store(folder, q=queries, i=items)
    for metric, kind in {
        "l2": faiss.IndexFlatL2,
        "cosine": faiss.IndexFlatIP,
        "dot": faiss.IndexFlatIP,
    }.items():
        sql = f"SELECT item_id FROM nearest('q', 'i', 'v', {K}, '{metric}')"
        ours, answer = time_query(setup.command, load, sql, setup.runs, keep_order=True)
        index = kind(LENGTH)
        index.add(items)
        theirs, (_, found) = time_call(partial(index.search, queries, K), setup.runs)
        job = f"`nearest`, {metric}"
        if metric == "l2":
            beyond_mb = (
                query_peak_mb(setup, load, sql) - (items.nbytes + queries.nbytes) / 1e6
            )
            job += f", in {beyond_mb:,.0f} MB beyond the vectors"
        # faiss computes in 32 bits, so a few near-ties fall the other way.
        agreement = (answer["item_id"].to_numpy().reshape(-1, K) == found).mean()
        yield row(job, ours, "faiss", theirs, agreement > 0.995)

    vector = queries[0].tolist()
    search = "SELECT id FROM i WHERE id % 4 <> 0 ORDER BY {}(v, {}) LIMIT 10"
    ours, answer = time_query(
        setup.command,
        load,
        search.format("cosine_distance", vector),
        setup.runs,
        keep_order=True,
    )
    duckdb = connect_duckdb()
    duckdb.execute(
        f"CREATE TABLE i AS SELECT id, v::FLOAT[{LENGTH}] AS v FROM '{folder}/i.parquet'"
    )
    sql = search.format("array_cosine_distance", f"{vector}::FLOAT[{LENGTH}]")
    theirs, want = time_call(lambda: duckdb.sql(sql).to_arrow_table(), setup.runs)
    agrees = answer["id"].to_pylist() == want["id"].to_pylist()
    yield row("A filter and `ORDER BY cosine_distance`", ours, "DuckDB", theirs, agrees)


def matmul(setup: Setup, folder: Path, count: int) -> Rows:
    for name, kind in TYPES.items():
        rows, weights = draw(count, 512, kind), draw(512, 512, kind)
        load = store(folder, t=rows, w=weights)
        sql = "SELECT matmul(v, 'w', 'v') AS r FROM t"
        ours, answer = time_query(setup.command, load, sql, setup.runs, keep_order=True)
        theirs, want = time_call(partial(np.matmul, rows, weights), setup.runs)
        agrees = np.allclose(as_matrix(answer["r"]), want, atol=1e-3)
        yield row(f"`matmul`, `{name}`", ours, "NumPy", theirs, agrees)


def rfft(setup: Setup, folder: Path, numbers: int) -> Rows:
    for name, kind in TYPES.items():
        for length in (64, 1000, 1009, 1024, 65_536):
            rows = draw(max(numbers // length, 1), length, kind)
            load = store(folder, t=rows)
            ours, answer = time_query(
                setup.command,
                load,
                "SELECT rfft(v) AS r FROM t",
                setup.runs,
                keep_order=True,
            )
            theirs, want = time_call(
                partial(scipy.fft.rfft, rows, workers=CORES), setup.runs
            )
            agrees = np.allclose(as_matrix(answer["r"]), want.view(kind), atol=1e-2)
            yield row(
                f"`rfft` of length {length:,}, `{name}`", ours, "SciPy", theirs, agrees
            )


def measure(setup: Setup) -> Result:
    items, products, numbers = setup.rows // 50, setup.rows // 400, setup.rows
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [
            *nearest(setup, folder, items),
            *matmul(setup, folder, products),
            *rfft(setup, folder, numbers),
        ]
    method = (
        f"The {K} nearest of {items:,} items for each of {QUERIES:,} queries, in {LENGTH} dimensions. "
        f"Products of {products:,} × 512 × 512. Transforms of {numbers:,} numbers. {setup.best_of}"
    )
    return Result(
        {"vectors": Table(["Job", "manylane", "Peer", "Its time", RATIO], rows)}, method
    )
