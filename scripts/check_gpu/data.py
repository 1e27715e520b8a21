"""Writes the workloads' tables: `python -m check_gpu.data ROWS SEED TABLE...`.

It is a process of its own, so that it can be stopped and so that its memory is given back. A file has
its name only once it is whole.
"""

import runpy
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import CHECKOUT, tpch
from .options import FULL_ROWS

OF_BENCH = ("points", "trips", "metrics")


def tpch_scale(rows: int) -> float:
    return max(rows / FULL_ROWS, tpch.LEAST_SCALE)


def _write(pieces: Iterable[tuple[str, pa.Table]]) -> None:
    writers: dict[str, pq.ParquetWriter] = {}
    for name, piece in pieces:
        if name not in writers:
            writers[name] = pq.ParquetWriter(
                f"{name}.partial", piece.schema, store_decimal_as_integer=True
            )
        # Enough row groups for every thread to read some.
        writers[name].write_table(piece, row_group_size=1 << 17)
    for name, writer in writers.items():
        writer.close()
        Path(f"{name}.partial").rename(f"{name}.parquet")


def main(rows: int, seed: int, tables: set[str]) -> None:
    bench = runpy.run_path(str(CHECKOUT / "bench/make_data.py"))

    def write_of_bench(name: str) -> None:
        rng = np.random.default_rng([seed, OF_BENCH.index(name)])
        _write([(name, bench[name](rng, rows))])

    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(write_of_bench, name) for name in OF_BENCH if name in tables
        ]
        if tables.difference(OF_BENCH):
            _write(tpch.Generator(tpch_scale(rows), seed).tables())
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), set(sys.argv[3:]))
