"""Runs a statement on the engines, and gives a verdict on manylane's answer."""

import contextlib
import enum
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from .database import Database
from .engines import Answer, DuckDB, Engine, Failure, Manylane, Postgres, SetupError
from .lenient import LenientRenderer
from .render import DuckDBRenderer, Renderer, Script
from .tree import Change, Leeway, Read, Statement, Type, equal_if_ambiguous
from .values import Rows, Tolerance, same_rows


class Verdict(enum.Enum):
    AGREES = "The same rows as PostgreSQL"
    FAILS_TOO = "An error, as in PostgreSQL"
    AVOIDS_ERROR = "The right rows, where PostgreSQL fails"
    NO_ORACLE = "PostgreSQL cannot run the statement"
    FAILS_AS_DUCKDB = "An error in the data, as in DuckDB but not in PostgreSQL"
    FEWER_DIGITS = "A small decimal quotient, right to 18 decimals but not to 16 digits"
    DEPARTS = "Not PostgreSQL's answer, which is not DuckDB's either"
    REFUSED_ALONE = "Refused, where only PostgreSQL gives its answer"
    REFUSED = "Refused, where the oracles agree"
    UNFOUNDED = "WRONG: rows that are not right, where both oracles fail"
    WRONG = "WRONG: other rows, where the oracles agree"
    FAULT = "FAULT: a crash, a panic or a hang"


GOOD = (Verdict.AGREES, Verdict.FAILS_TOO, Verdict.AVOIDS_ERROR)
REFUSALS = (Verdict.REFUSED, Verdict.REFUSED_ALONE)
INTOLERABLE = (Verdict.UNFOUNDED, Verdict.WRONG, Verdict.FAULT)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    postgres: Answer
    manylane: Answer | None = None
    duckdb: Answer | None = None
    # Known only if DuckDB was asked.
    oracles_agree: bool | None = None


def tolerance(type: Type, leeway: Leeway) -> Tolerance:
    """All that is forgiven: float rounding, and what follows the 16th digit of a quotient."""
    double = {Leeway.ROUNDED: 1e-14, Leeway.SUMMED: 1e-11}.get(leeway, 1e-15)
    # Only where PostgreSQL has a REAL is a REAL's precision enough.
    real = (1e-5 if leeway is Leeway.SUMMED else 2e-7) if type is Type.REAL else double
    return Tolerance(
        double=real if type is Type.REAL and leeway is Leeway.SUMMED else double,
        real=real,
        decimal={Leeway.ROUNDED: 1e-15, Leeway.SUMMED: double}.get(leeway, 0.0),
        # The terms of such a sum are at most 1,000.
        absolute=100 * real if leeway is Leeway.SUMMED else 0.0,
        any_equal_interval=leeway >= Leeway.EQUAL,
    )


def same_answer(
    statement: Statement, a: Answer, b: Answer, quotient_place: float = 0.0
) -> bool:
    if not isinstance(a, Rows) or not isinstance(b, Rows):
        return False
    if isinstance(statement, Change):
        types = [field.type for field in statement.target.fields]
        return same_rows(
            a, b, False, [tolerance(t, equal_if_ambiguous(t)) for t in types]
        )
    assert isinstance(statement, Read)
    query = statement.query
    tolerances = [
        replace(
            tolerance(item.expr.type, item.leeway),
            decimal_place=quotient_place if item.leeway is Leeway.ROUNDED else 0.0,
        )
        for item in query.outputs()
    ]
    return same_rows(a, b, query.is_ordered(), tolerances)


class _Loaded:
    """An engine, which is given a database when it first runs a statement on it."""

    def __init__(self, engine: Engine, preamble: Sequence[str] = ()) -> None:
        self.engine = engine
        self._preamble = preamble
        self._database: Database | None = None
        self._cleanup: list[str] = []
        self._failure: Failure | None = None
        self._loads = 0

    def run(self, database: Database, script: Script) -> Answer:
        if database is not self._database:
            self._load(database)
        if self._failure:
            return self._failure
        for sql in script.steps:
            answer = self.engine.run(sql)
            if isinstance(answer, Failure):
                break
        for sql in script.cleanup:
            self.engine.run(sql)
        return answer

    def _load(self, database: Database) -> None:
        for sql in self._cleanup:
            self.engine.run(sql)
        self._database, self._failure = database, None
        if isinstance(self.engine, Manylane):
            # A new folder, so that nothing that is cached of a file is taken for its successor's.
            shutil.rmtree(self.engine.folder / str(self._loads), ignore_errors=True)
            self._loads += 1
            (self.engine.folder / str(self._loads)).mkdir()
            setup = database.manylane_setup(f"{self._loads}/")
            self._cleanup = database.manylane_cleanup()
        else:
            setup, self._cleanup = database.oracle_setup(), database.oracle_cleanup()
        try:
            self.engine.prepare([*self._preamble, *setup])
        except SetupError as error:
            message = f"in making tables: {error.failure.message}"
            self._failure = Failure(message, fault=error.failure.fault)


class Judge:
    """DuckDB is asked only where its answer can change the verdict, unless `always_asks_duckdb`."""

    def __init__(
        self, program: str, postgres: str, always_asks_duckdb: bool = False
    ) -> None:
        self._always_asks_duckdb = always_asks_duckdb
        with contextlib.ExitStack() as stack:
            self._postgres = _Loaded(stack.enter_context(Postgres(postgres)))
            self._manylane = _Loaded(stack.enter_context(Manylane(program)))
            self._duckdb = _Loaded(
                stack.enter_context(DuckDB()),
                ["SET default_null_order = 'nulls_last_on_asc_first_on_desc'"],
            )
            self._engines = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engines.close()

    def ask_manylane(self, database: Database, script: Script) -> Answer:
        return self._manylane.run(database, script)

    def judge(self, database: Database, statement: Statement) -> Outcome:
        script = Renderer().statement(statement)
        expected = self._postgres.run(database, script)
        if isinstance(expected, Failure) and not _is_in_data(expected):
            return Outcome(Verdict.NO_ORACLE, expected)
        ours = self.ask_manylane(database, script)
        verdict = self._good_verdict(database, statement, expected, ours)
        if verdict and not self._always_asks_duckdb:
            return Outcome(verdict, expected, ours)
        second = self._duckdb.run(database, DuckDBRenderer().statement(statement))
        both_fail = all(
            isinstance(answer, Failure) and _is_in_data(answer)
            for answer in (expected, second)
        )
        agree = both_fail or same_answer(statement, expected, second)
        if not verdict and same_answer(statement, expected, ours, quotient_place=1e-18):
            verdict = Verdict.FEWER_DIGITS
        verdict = verdict or _bad_verdict(ours, second, agree)
        return Outcome(verdict, expected, ours, second, agree)

    def _good_verdict(
        self, database: Database, statement: Statement, expected: Answer, ours: Answer
    ) -> Verdict | None:
        if isinstance(expected, Rows):
            return Verdict.AGREES if same_answer(statement, expected, ours) else None
        if isinstance(ours, Failure):
            return None if ours.fault else Verdict.FAILS_TOO
        for stands_in_null in (True, False):
            script = LenientRenderer(stands_in_null).statement(statement)
            if not same_answer(statement, self._postgres.run(database, script), ours):
                return None
        return Verdict.AVOIDS_ERROR


def _is_in_data(failure: Failure) -> bool:
    """Whether it is about a value or a number of rows, and not about the statement's form."""
    duckdb_classes = ("Conversion Error", "Out of Range Error", "Invalid Input Error")
    return failure.sqlstate[:2] in ("21", "22") or failure.message.startswith(
        duckdb_classes
    )


def _bad_verdict(ours: Answer, duckdb: Answer, oracles_agree: bool) -> Verdict:
    if isinstance(ours, Rows):
        if not oracles_agree:
            return Verdict.DEPARTS
        return Verdict.WRONG if isinstance(duckdb, Rows) else Verdict.UNFOUNDED
    if ours.fault:
        return Verdict.FAULT
    if isinstance(duckdb, Failure) and _is_in_data(duckdb) and _is_in_data(ours):
        return Verdict.FAILS_AS_DUCKDB
    return Verdict.REFUSED if oracles_agree else Verdict.REFUSED_ALONE
