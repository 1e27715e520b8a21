"""The sections of docs/performance.md. Each is a function from a `Setup` to a `Result`, in a module of this folder."""

import importlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.needs import NATIVE_LIBRARY
from harness.results import Result

REPOSITORY = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Setup:
    program: Path
    data: Path
    # As in make_data.py. Every section's size is in proportion to one of the two.
    rows: int
    scale: float
    # How many timed runs follow a warm-up.
    runs: int

    @property
    def command(self) -> list[str]:
        return [str(self.program), "--device=cpu"]

    @property
    def best_of(self) -> str:
        return f"Best of {self.runs}."


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    # As `module.function`. It is imported only in the process that measures.
    function: str
    # Sets of make_data.py, and names that `harness.needs.find` knows.
    data: tuple[str, ...]
    needs: tuple[str, ...]
    # Besides the one that has the section's name.
    more_tables: tuple[str, ...] = ()

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.name, *self.more_tables)

    def measure(self, setup: Setup) -> Result:
        module, function = self.function.split(".")
        result: Result = getattr(
            importlib.import_module(f"{__name__}.{module}"), function
        )(setup)
        return result


ENGINES = ("duckdb", "polars", "datafusion")
# Polars compares the answers.
DUCKDB = ("duckdb", "polars")
# The most important come first.
SECTIONS = [
    Section("core", "Core workloads", "queries.core", ("core",), ENGINES),
    Section("etl", "ETL", "queries.etl", ("core", "tpch"), ENGINES),
    Section("tpch", "TPC-H from Parquet", "queries.tpch", ("tpch",), ENGINES),
    Section(
        "tpch-memory", "TPC-H from memory", "queries.tpch_memory", ("tpch",), ENGINES
    ),
    Section("h2o", "db-benchmark", "queries.h2o", ("h2o",), ENGINES),
    Section(
        "planner", "The planner", "planner.measure", ("tpch",), DUCKDB, ("from-order",)
    ),
    Section("everyday", "Everyday queries", "queries.everyday", ("everyday",), ENGINES),
    Section("windows", "Windows", "queries.windows", ("windows",), ENGINES),
    Section("sorts", "Sorts", "queries.sorts", ("sorts",), ENGINES),
    Section("groups", "Groups", "queries.groups", ("groups",), DUCKDB),
    Section("csv", "CSV to Parquet", "convert.measure", ("csv",), DUCKDB),
    Section(
        "vectors",
        "Vectors",
        "vectors.measure",
        (),
        (*DUCKDB, "faiss", "numpy", "scipy"),
    ),
    Section(
        "loader",
        "The loader",
        "loader.measure",
        ("loader",),
        ("package", "torch", "tensorflow"),
    ),
    Section("python", "Python", "python.measure", ("core",), (*DUCKDB, "package")),
    Section(
        "server", "The server", "server.measure", (), ("postgresql",), ("server-load",)
    ),
    Section("tsdb", "Time series", "tsdb.measure", (), (*DUCKDB, "victoria-metrics")),
    Section(
        "streaming",
        "Streaming",
        "streaming.measure",
        ("streaming",),
        (*DUCKDB, "opencl"),
    ),
    Section(
        "cluster",
        "The cluster",
        "cluster.measure",
        ("core", "tpch"),
        (*DUCKDB, "cluster"),
        ("cluster-tasks", "cluster-estimate"),
    ),
]


@contextmanager
def importable_package(program: Path) -> Iterator[None]:
    """Makes `import manylane` load the library that was built with `program`. An installed one may be older."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "manylane")
        shutil.copytree(
            REPOSITORY / "python/manylane",
            package,
            ignore=shutil.ignore_patterns("*.so"),
        )
        (package / "_native.abi3.so").symlink_to(program.with_name(NATIVE_LIBRARY))
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            sys.path.remove(folder)
