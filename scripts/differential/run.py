"""Judges many statements on several sets of engines at once, and shrinks some of the findings."""

import queue
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random
from typing import TypeVar

from .database import Database, draw_database
from .judge import GOOD, INTOLERABLE, REFUSALS, Judge, Verdict
from .shrink import Finding, Shrinker, size
from .statements import draw_statement
from .tree import Statement
from .values import Rows

A = TypeVar("A")
B = TypeVar("B")

MOST_REFUSED = 0.005


@dataclass(frozen=True)
class Plan:
    """What is drawn depends on nothing else, and a longer run begins as a shorter one."""

    statements: int
    seed: int = 0
    devices: tuple[str, ...] = ("cpu", "off")
    statements_per_database: int = 100
    # The places in the run of the only statements to draw, if there are such.
    chosen: tuple[int, ...] = ()

    def _indices(self) -> Sequence[int]:
        return self.chosen or range(self.statements)

    def database_numbers(self) -> list[int]:
        return sorted({i // self.statements_per_database for i in self._indices()})

    def database(self, number: int) -> Database:
        return draw_database(Random(f"{self.seed}/{number}"), number, self.devices)

    def draw(self, number: int, database: Database) -> Iterator[tuple[int, Statement]]:
        first = number * self.statements_per_database
        for index in range(first, first + self.statements_per_database):
            if index in self._indices():
                yield index, draw_statement(Random(f"{self.seed}:{index}"), database)


@dataclass
class Tally:
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    with_rows: int = 0
    duckdb_asked: int = 0
    oracles_differ: int = 0
    findings: list[Finding] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.verdicts += other.verdicts
        self.with_rows += other.with_rows
        self.duckdb_asked += other.duckdb_asked
        self.oracles_differ += other.oracles_differ
        self.findings += other.findings

    def count(self, verdicts: Iterable[Verdict]) -> int:
        return sum(self.verdicts[verdict] for verdict in verdicts)

    def passes(self, most_refused: float = MOST_REFUSED) -> bool:
        refused = self.count(REFUSALS) / self.verdicts.total()
        return self.count(INTOLERABLE) == 0 and refused < most_refused


def judge_database(judge: Judge, plan: Plan, number: int) -> Tally:
    tally, database = Tally(), plan.database(number)
    for index, statement in plan.draw(number, database):
        outcome = judge.judge(database, statement)
        tally.verdicts[outcome.verdict] += 1
        tally.with_rows += isinstance(outcome.postgres, Rows) and bool(
            outcome.postgres.cells
        )
        tally.duckdb_asked += outcome.oracles_agree is not None
        tally.oracles_differ += outcome.oracles_agree is False
        if outcome.verdict not in GOOD:
            tally.findings.append(Finding(index, database, statement, outcome))
    return tally


def choose(findings: Sequence[Finding], count: int) -> list[Finding]:
    """Takes findings from each verdict and message in turn, the smallest first."""
    groups: dict[tuple[Verdict, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: size(finding.statement)):
        if finding.outcome.verdict is not Verdict.NO_ORACLE:
            groups[finding.outcome.verdict, finding.symptom()].append(finding)
    # A wrong answer has no message to tell its cause by, so more of those are needed.
    ranked = [
        (rank * (8 if symptom else 1), -len(group), finding)
        for (_, symptom), group in groups.items()
        for rank, finding in enumerate(group)
    ]
    return [finding for *_, finding in sorted(ranked, key=lambda r: r[:2])[:count]]


class Workers:
    """Threads suffice, since nearly all the work is in the engines' processes."""

    def __init__(self, judges: Sequence[Judge]) -> None:
        self._count = len(judges)
        self._idle: queue.SimpleQueue[Judge] = queue.SimpleQueue()
        for judge in judges:
            self._idle.put(judge)

    def _map(self, work: Callable[[Judge, A], B], jobs: Iterable[A]) -> Iterator[B]:
        def run(job: A) -> B:
            judge = self._idle.get()
            try:
                return work(judge, job)
            finally:
                self._idle.put(judge)

        executor = ThreadPoolExecutor(self._count)
        try:
            yield from executor.map(run, jobs)
        finally:
            executor.shutdown(cancel_futures=True)

    def judge(self, plan: Plan) -> Iterator[Tally]:
        """The tally of each database."""
        return self._map(
            lambda judge, n: judge_database(judge, plan, n), plan.database_numbers()
        )

    def shrink(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        return self._map(lambda judge, found: Shrinker(judge, found).shrink(), findings)
