"""Shuffled batches with 20 derived features from Parquet, beside tf.data and PyTorch's DataLoader.

Each loader runs in a process of its own, reads one epoch to warm up, and is then timed from the start
of an epoch to its last batch, which its framework holds as a tensor. All compute the features in
float64, shuffle within 100,000 rows, and give float32. Their sums are compared.
"""

import math
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from harness import BenchError
from harness.processes import in_new_process, peak_mb
from harness.results import Result
from harness.tables import RATIO, Cell, Table

from . import Setup, importable_package

BATCH = 1024
WINDOW = 98 * BATCH
RADIANS = math.pi / 180
EPOCHS = 2

SQL = f"""
    SELECT (lat - 40.7) / 0.1, (lon + 74) / 0.1, (to_lat - 40.7) / 0.1, (to_lon + 74) / 0.1,
      abs(to_lat - lat) + abs(to_lon - lon),
      sqrt((to_lat - lat) * (to_lat - lat) + (to_lon - lon) * (to_lon - lon)),
      (to_lon - lon) * cos(lat * {RADIANS}), ln(1 + km), ln(1 + fare), ln(1 + seconds),
      fare / (km + 0.1), km * 3600 / seconds, sqrt(km), least(greatest(fare, 5), 60) / 60,
      sin(hour * {15 * RADIANS}), cos(hour * {15 * RADIANS}),
      CASE WHEN hour BETWEEN 16 AND 19 THEN 1.0 ELSE 0.0 END,
      CASE WHEN people > 1 THEN 1.0 ELSE 0.0 END, fare / people, 1 / (1 + exp(5 - km)),
      (tip / fare)::REAL AS y
    FROM read_parquet($1)"""

Epoch = Callable[[], Iterable[tuple[Any, Any]]]


def features(xp: Any, cast: Callable[[Any], Any], columns: Iterable[Any]) -> list[Any]:
    """The same as `SQL`, in NumPy's or TensorFlow's functions. The label comes last."""
    lat, lon, to_lat, to_lon, km, fare, tip, seconds, hour, people = map(cast, columns)
    north, east, angle = to_lat - lat, to_lon - lon, hour * (15 * RADIANS)
    return [
        *(
            (degrees - centre) / 0.1
            for degrees, centre in [
                (lat, 40.7),
                (lon, -74),
                (to_lat, 40.7),
                (to_lon, -74),
            ]
        ),
        xp.abs(north) + xp.abs(east),
        xp.sqrt(north * north + east * east),
        east * xp.cos(lat * RADIANS),
        *(xp.log(1 + amount) for amount in (km, fare, seconds)),
        fare / (km + 0.1),
        km * 3600 / seconds,
        xp.sqrt(km),
        xp.minimum(xp.maximum(fare, 5), 60) / 60,
        xp.sin(angle),
        xp.cos(angle),
        cast((hour >= 16) & (hour <= 19)),
        cast(people > 1),
        fare / people,
        1 / (1 + xp.exp(5 - km)),
        tip / fare,
    ]


def groups(path: str) -> list[int]:
    count = pq.ParquetFile(path).num_row_groups
    return random.sample(range(count), count)


def chunks(path: str, some: Iterable[int]) -> Iterator[tuple[Any, ...]]:
    for batch in pq.ParquetFile(path).iter_batches(WINDOW, row_groups=list(some)):
        yield tuple(column.to_numpy() for column in batch.columns)


def with_manylane(path: str) -> Epoch:
    import torch

    import manylane

    result = manylane.connect("cpu").sql(SQL, [path])
    loader = result.batches(BATCH, shuffle=WINDOW, stack={"x": result.columns[:-1]})
    return lambda: (
        (torch.from_dlpack(b["x"]), torch.from_dlpack(b["y"])) for b in loader
    )


def with_torch(path: str, workers: int) -> Epoch:
    """An iterable dataset that splits its row groups among the workers, and makes whole batches."""
    import torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    order = groups(path)

    class Trips(IterableDataset):  # type: ignore[misc]
        def __iter__(self) -> Iterator[tuple[Any, Any]]:
            worker, rng = get_worker_info(), np.random.default_rng()
            for chunk in chunks(path, order[worker.id :: workers] if worker else order):
                *x, y = features(
                    np, lambda column: column.astype(float, copy=False), chunk
                )
                mixed = rng.permutation(len(y))
                matrix = np.array(x, np.float32).T.copy().take(mixed, axis=0)
                tensors = (
                    torch.from_numpy(each) for each in (matrix, y.astype("f4")[mixed])
                )
                yield from zip(
                    *(tensor.split(BATCH) for tensor in tensors), strict=True
                )

    loader = DataLoader(
        Trips(),
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    return lambda: loader


def with_tensorflow(path: str) -> Epoch:
    """Parallel reads, a vectorised map and a prefetch. It shuffles within chunks, which is several times faster
    than its shuffle of single rows."""
    import tensorflow as tf

    def derive(*columns: Any) -> tuple[Any, Any]:
        *x, y = features(tf.math, lambda column: tf.cast(column, tf.float64), columns)
        return tf.stack([tf.cast(one, tf.float32) for one in x], 1), tf.cast(
            y, tf.float32
        )

    def shuffle(x: Any, y: Any) -> tuple[Any, Any]:
        mixed = tf.random.shuffle(tf.range(tf.shape(y)[0]))
        return tf.gather(x, mixed), tf.gather(y, mixed)

    kinds = [field.type.to_pandas_dtype() for field in pq.read_schema(path)]
    signature, auto = (
        tuple(tf.TensorSpec([None], kind) for kind in kinds),
        tf.data.AUTOTUNE,
    )

    def read(group: Any) -> Any:
        return tf.data.Dataset.from_generator(
            lambda number: chunks(path, [number]),
            args=[group],
            output_signature=signature,
        )

    data = tf.data.Dataset.from_tensor_slices(groups(path))
    data = data.interleave(read, num_parallel_calls=auto, deterministic=False).map(
        derive, auto
    )
    data = data.map(shuffle, auto).rebatch(BATCH)
    return lambda: data.prefetch(auto)


LOADERS: dict[str, Callable[[str], Epoch]] = {
    "manylane": with_manylane,
    "`DataLoader`, no workers": lambda path: with_torch(path, 0),
    "`DataLoader`, 2 workers": lambda path: with_torch(path, 2),
    "tf.data": with_tensorflow,
}


def time_loader(name: str, file: Path) -> tuple[float, float, Any]:
    """Millions of rows a second, peak memory in MB, and a checksum of each feature."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    epoch, sums, rates = LOADERS[name](str(file)), np.zeros(21), []
    for x, y in epoch():
        sums += np.abs(np.column_stack([x.numpy(), y.numpy()])).sum(0, np.float64)
    for _ in range(EPOCHS):
        started = time.perf_counter()
        rows = sum(x.shape[0] for x, _ in epoch())
        rates.append(rows / (time.perf_counter() - started) / 1e6)
    return max(rates), peak_mb(os.getpid()), sums


def measure(setup: Setup) -> Result:
    with importable_package(setup.program):
        runs = {
            name: in_new_process(time_loader, name, setup.data / "rides.parquet")
            for name in LOADERS
        }
        larger = in_new_process(
            time_loader, "manylane", setup.data / "rides_x10.parquet"
        )
    ours, _, expected = runs["manylane"]
    rows: list[list[Cell]] = []
    for name, (rate, peak, sums) in runs.items():
        if not np.allclose(sums, expected, rtol=1e-6):
            raise BenchError(f"the features of {name} are not manylane's")
        rows.append([name, rate, None if name == "manylane" else ours / rate, peak])
    rows.append(["manylane, ten times the rows", larger[0], None, larger[1]])
    table = Table(["Loader", "Million rows a second", RATIO, "Peak memory, MB"], rows)
    return Result(
        {"loader": table}, f"{setup.rows // 5:,} rows. Best of {EPOCHS} epochs."
    )
