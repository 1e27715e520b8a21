"""A scheduler and executors as real processes on loopback."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import manylane

PROGRAM = "manylane-cluster"


class Process:
    def __init__(self, folder, arguments, variables, within=()):
        self.log = folder / f"{len(list(folder.glob('*.log')))}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*within, PROGRAM, *arguments],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**os.environ, **variables},
            )
        line = self.process.stdout.readline()
        assert " ready at " in line, self.log.read_text()
        self.address = line.split()[-1]

    def ticks(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        return int(fields[13]) + int(fields[14])

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


class Cluster:
    def __init__(self, folder):
        self.folder, self.executors = folder, []
        self.start_scheduler("127.0.0.1:0")

    def start_scheduler(self, address):
        flags = ["scheduler", "--bind", address, "--executor-timeout=4"]
        self.scheduler = Process(self.folder, flags, {})

    def add(self, *flags, within=(), **variables):
        common = ["executor", "--scheduler", self.scheduler.address, "--work-dir=."]
        self.executors.append(
            Process(self.folder, [*common, *flags], variables, within)
        )
        return self.executors[-1]

    def connect(self, **options):
        return manylane.cluster.connect(self.scheduler.address, **options)

    def command(self, *arguments):
        return [PROGRAM, "sql", "--scheduler", self.scheduler.address, *arguments]

    def stop(self):
        for process in [*self.executors, self.scheduler]:
            process.kill()


@pytest.fixture
def bare(tmp_path_factory):
    """A cluster of the test's own, without executors."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.stop()


@pytest.fixture(scope="session")
def second_device():
    try:
        manylane.connect("opencl").close()
    except manylane.DeviceError:
        if "opencl" in os.environ.get("MANYLANE_TEST_REQUIRE", "").split(","):
            raise
        return "cpu"
    return "opencl:0"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two executors on the CPU, whose tasks have up to two partitions and one."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    cluster.add("--device=cpu", "--threads=2")
    cluster.add("--device=cpu", "--threads=1")
    yield cluster
    cluster.stop()


@pytest.fixture
def remote(cluster):
    with cluster.connect() as connection:
        yield connection


@pytest.fixture(scope="session")
def views(tmp_path_factory):
    """The SQL that makes `a` and `b`, of several files with awkward values, and `one`, of one of them."""
    folder, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(1)
    for name, rows, keys in [("a", 3000, (0, 400)), ("b", 600, (200, 700))]:
        ids = np.arange(rows)
        floats = rng.integers(-40, 40, rows) / 4
        floats[rng.integers(0, rows, 12)] = [np.nan, np.inf, -0.0] * 4
        words = np.array(["", "é", "red", "green", "a text too long for a view"])
        table = pa.table(
            {
                "id": ids,
                "k": pa.array(rng.integers(*keys, rows), mask=rng.random(rows) < 0.05),
                "g": rng.integers(0, 7, rows).astype("int32"),
                "x": pa.array(floats, mask=rng.random(rows) < 0.1),
                "s": pa.array(rng.choice(words, rows), mask=rng.random(rows) < 0.1),
                "d": pa.array(rng.integers(0, 9999, rows).astype("int32")).cast(
                    pa.decimal128(12, 2)
                ),
                "t": np.datetime64("2026-03-28", "us") + ids * np.timedelta64(97, "s"),
                "v": rng.integers(-3, 4, (rows, 4)).astype("float32").tolist(),
            }
        )
        (folder / name).mkdir()
        for part in range(4):
            pq.write_table(
                table.slice(part * rows // 4, rows // 4),
                folder / name / f"{part}.parquet",
            )
    sources = {"a": "a", "b": "b", "one": "a/0.parquet"}
    return ";".join(
        f"CREATE VIEW {name} AS FROM '{folder / path}'"
        for name, path in sources.items()
    )
