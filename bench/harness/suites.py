"""Suites of queries in TOML files, and the timing of one of their workloads on each engine."""

import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from . import BenchError
from .answers import Expected
from .peers import PEERS, DuckDB, Peer
from .program import create_tables, time_query

BENCH = Path(__file__).resolve().parent.parent
# The suites whose tables are in a folder below the data's own.
FOLDERS = {"tpcds": "tpcds", "clickbench": "hits", "h2o": "h2o", "groups": "groups"}


@dataclass(frozen=True)
class Workload:
    """One entry of a suite. `core.toml` describes the format."""

    name: str
    entry: dict[str, Any]
    files: dict[str, Path]
    to_file: bool

    def sql(self, engine: str = "manylane") -> str:
        """The query as `engine` spells it, or nothing if it sits the workload out."""
        return str(self.entry.get(engine, self.entry["sql"]))

    def expect(self, answer: pa.Table) -> Expected:
        return Expected(answer, self.entry.get("check"), self.entry.get("ordered", ()))

    def expected(self) -> Expected:
        """DuckDB's answer."""
        reference = DuckDB(in_memory=False)
        reference.load(self.files)
        return self.expect(reference.fetch(self.sql("duckdb")))

    def time_program(
        self, command: Sequence[str], in_memory: bool, runs: int, expected: Expected
    ) -> float:
        setup = create_tables(self.files, in_memory)
        ms, answer = time_query(
            command,
            setup,
            self.sql(),
            runs,
            to_file=self.to_file,
            keep_order="ordered" in self.entry,
        )
        if not expected.matches(answer):
            raise WrongAnswer(
                f"{self.name}: the answer of `{' '.join(command)}` is not DuckDB's"
            )
        return ms


class WrongAnswer(BenchError):
    pass


def load_suite(
    suite: str, data: Path, more: Path | None = None, only: Sequence[str] = ()
) -> list[Workload]:
    """The workloads of a suite in `bench/` or in the folder `more`, with their tables in `data`."""
    folders = [BENCH, more] if more else [BENCH]
    file = next(
        (path for folder in folders if (path := folder / f"{suite}.toml").exists()),
        None,
    )
    if not file:
        known = sorted(
            path.stem for folder in folders for path in folder.glob("*.toml")
        )
        raise BenchError(
            f"there is no {suite}.toml in {' or '.join(map(str, folders))}. The suites there are "
            f"{', '.join(known)}. Name a folder of others with --suites: the queries of ClickBench "
            "and TPC-DS are not in this repository, since they belong to others."
        )
    entries = tomllib.loads(file.read_text())
    if unknown := [name for name in only if name not in entries]:
        raise BenchError(
            f"{file.name} has no {', '.join(unknown)}, only {', '.join(entries)}"
        )
    folder, workloads = data.resolve() / FOLDERS.get(suite, ""), []
    for name in only or entries:
        files = {
            table: folder / f"{table}.parquet" for table in entries[name]["tables"]
        }
        if absent := [path for path in files.values() if not path.exists()]:
            raise BenchError(
                f"there is no {absent[0]}: see `python bench/make_data.py --help`"
            )
        workloads.append(Workload(name, entries[name], files, to_file=suite == "etl"))
    return workloads


class Race:
    """Times workloads on the peers, of which DuckDB is the reference, and then on the program."""

    def __init__(
        self,
        command: Sequence[str] | None,
        in_memory: bool,
        runs: int,
        peers: Sequence[str] = tuple(PEERS),
    ) -> None:
        self.command, self.in_memory, self.runs = command, in_memory, runs
        self.names = [name for name in peers if name != "duckdb"]
        self.peers: dict[str, Peer] = {}

    def run(self, workload: Workload) -> dict[str, float]:
        """Each engine's milliseconds and, if the program took part, the fastest peer's over its own as `ratio`."""
        # Loading takes longer than most queries, so the peers stay open while workloads share tables.
        if not self.peers or self.peers["duckdb"].tables.isdisjoint(workload.files):
            self.peers = {
                name: PEERS[name](self.in_memory) for name in ["duckdb", *self.names]
            }
        times = {}
        times["duckdb"], answer = self._time_peer("duckdb", workload)
        expected = workload.expect(answer)
        for name in filter(workload.sql, self.names):
            try:
                ms, answer = self._time_peer(name, workload)
            except Exception as error:  # noqa: BLE001 (each peer has its own exceptions)
                print(
                    f"{name} sits {workload.name} out: {str(error)[:80]!r}",
                    file=sys.stderr,
                )
                continue
            if expected.matches(answer):
                times[name] = ms
            else:
                print(
                    f"{name} sits {workload.name} out: it disagrees with duckdb",
                    file=sys.stderr,
                )
        if not self.command:
            return times
        ms = workload.time_program(self.command, self.in_memory, self.runs, expected)
        return times | {"manylane": ms, "ratio": min(times.values()) / ms}

    def _time_peer(self, name: str, workload: Workload) -> tuple[float, pa.Table]:
        self.peers[name].load(workload.files)
        return self.peers[name].time_query(
            workload.sql(name), self.runs, workload.to_file
        )
