"""Reduces a finding to a small statement on few rows that has the same fault."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .database import Database, Settings, Table
from .engines import Failure
from .judge import REFUSALS, Judge, Outcome, Verdict
from .render import Renderer, Undetermined
from .simplify import simpler_statements
from .tree import Change, Column, Item, Join, Named, Node, Statement, rewrite, walk


@dataclass(frozen=True)
class Finding:
    """`index` is the statement's place in the run."""

    index: int
    database: Database
    statement: Statement
    outcome: Outcome

    def symptom(self) -> str:
        """An error's message, without what is particular to the statement."""
        outcome = self.outcome
        failure = outcome.postgres if outcome.manylane is None else outcome.manylane
        if not isinstance(failure, Failure):
            return ""
        text = re.split(r"[;\n]|: \w+, ", failure.message)[0]
        if failure.fault:
            return text.rpartition("/src/")[2]
        # Quoted text, calls, qualified or short names, and numbers.
        particular = r"'[^']*'|\"[^\"]*\"|\w*[({\[].*|\w+\.\w+|-?\b\d+\b|(?<=name )\w+"
        return " ".join(re.sub(particular, "_", text).split()[:16])


def size(statement: Statement) -> tuple[int, int]:
    """Every step lowers it, so that shrinking ends."""
    steps = Renderer().statement(statement).steps
    nodes = sum(2 if isinstance(node, Column) else 1 for node in walk(statement))
    return nodes, sum(map(len, steps))


class Shrinker:
    """Gives the best that it has after `seconds`, since each attempt at a hang takes a whole timeout."""

    def __init__(self, judge: Judge, finding: Finding, seconds: float = 120) -> None:
        self._judge = judge
        self._best = finding
        self._deadline = time.monotonic() + seconds
        self._tried: set[tuple[Database, tuple[str, ...]]] = set()

    def shrink(self) -> Finding:
        while True:
            before = self._best
            self._shrink_statement()
            self._try(*_only_what_is_read(self._best.database, self._best.statement))
            self._shrink_database()
            if self._best is before:
                return before

    def _shrink_statement(self) -> None:
        while time.monotonic() < self._deadline:
            best, limit = self._best, size(self._best.statement)
            for statement in simpler_statements(best.statement):
                try:
                    if size(statement) < limit and self._try(best.database, statement):
                        break
                except Undetermined:
                    continue
            else:
                return

    def _shrink_database(self) -> None:
        while any(self._try(d, self._best.statement) for d in _simpler(self._best)):
            pass

    def _try(self, database: Database, statement: Statement) -> bool:
        best = self._best
        key = (database, Renderer().statement(statement).steps)
        is_same = database == best.database and statement == best.statement
        if is_same or key in self._tried or time.monotonic() > self._deadline:
            return False
        self._tried.add(key)
        outcome = self._judge.judge(database, statement)
        candidate = Finding(best.index, database, statement, outcome)
        if not _keeps_fault(best, candidate):
            return False
        self._best = candidate
        return True


def _keeps_fault(old: Finding, new: Finding) -> bool:
    """A verdict may become surer, as what the oracles disagreed on falls away."""
    before, after = old.outcome.verdict, new.outcome.verdict
    if before is Verdict.DEPARTS:
        return after in (before, Verdict.WRONG, Verdict.UNFOUNDED)
    is_alike = after is before or (before in REFUSALS and after is Verdict.REFUSED)
    return is_alike and old.symptom() == new.symptom()


def _only_what_is_read(
    database: Database, statement: Statement
) -> tuple[Database, Statement]:
    nodes = list(walk(statement))
    tables = {node.name for node in nodes if isinstance(node, Named)}
    names = {"id"} | {node.name for node in nodes if isinstance(node, Column)}
    names |= {
        node.using.name for node in nodes if isinstance(node, Join) and node.using
    }
    if isinstance(statement, Change):
        tables.add(statement.original)
        names |= {node.name for node in nodes if isinstance(node, Item)}

    def narrow(node: Node) -> Node | None:
        if isinstance(node, Named) and node.is_table:
            return replace(
                node, fields=tuple(f for f in node.fields if f.name in names)
            )
        return None

    kept = tuple(
        replace(table, columns=tuple(c for c in table.columns if c.field.name in names))
        for table in database.tables
        if table.name in tables
    )
    return replace(database, tables=kept), rewrite(statement, narrow)


def _simpler(finding: Finding) -> Iterator[Database]:
    database = finding.database
    read = {node.name for node in walk(finding.statement) if isinstance(node, Named)}
    for index, table in enumerate(database.tables):
        before, after = database.tables[:index], database.tables[index + 1 :]
        simpler = list(_simpler_tables(table))
        if not read:
            # The fault is in making a table.
            yield replace(database, tables=before + after)
            simpler += [
                replace(table, columns=(table.columns[0], c)) for c in table.columns[1:]
            ]
        for other in simpler:
            yield replace(database, tables=(*before, other, *after))
    for name, plain in vars(Settings(device="off")).items():
        yield replace(database, settings=replace(database.settings, **{name: plain}))


def _simpler_tables(table: Table) -> Iterator[Table]:
    yield replace(table, is_parquet=False)
    run = len(table)
    while run:
        for start in range(0, len(table), run):
            columns = tuple(
                replace(c, cells=c.cells[:start] + c.cells[start + run :])
                for c in table.columns
            )
            yield replace(table, columns=columns)
        run //= 2
