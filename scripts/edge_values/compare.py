"""Runs one form in PostgreSQL, and in manylane on columns and on constants."""

import enum
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from differential.engines import Answer, Engine, Failure
from differential.values import Tolerance, Value, same_value

from .forms import Form
from .trial import EACH_CASE, Runner, Table, Trial, sample_cases

_ROUNDED = ("/", "^", "avg", "exp", "ln", "log", "pow", "sqrt", "extract")
_MOMENTS = ("corr", "covar", "regr", "stddev", "var")


class Verdict(enum.Enum):
    DIFFERENT = "another value"
    ACCEPTED = "a value, where PostgreSQL has an error"
    REFUSED = "an error, where PostgreSQL has a value"
    FAULT = "a crash or an internal error"


@dataclass(frozen=True)
class Difference:
    form: Form
    verdict: Verdict
    # How the arguments were given.
    way: str
    # The case alone, on constants.
    sql: str
    postgres: Answer
    manylane: Answer
    # Asked only of a value that PostgreSQL refuses.
    is_duckdbs: bool = False

    def __str__(self) -> str:
        note = ", as in DuckDB" * self.is_duckdbs
        return (
            f"{self.verdict.name} ({self.way}{note}): {self.sql}\n"
            f"    PostgreSQL: {self.postgres}\n    manylane:   {self.manylane}"
        )


@dataclass(frozen=True)
class Effort:
    """The most cases of a form that are compared in each way."""

    columns: int
    constants: int
    # Each takes a statement of its own.
    errors: int
    # The sets of constants that are given beside a column.
    mixed: int
    # A failed statement is split until this many cases have failed alone.
    refusals: int
    # Whether each form runs on the first device's columns, and in only one of the other ways.
    takes_turns: bool = False


EFFORTS = {
    "quick": Effort(60, constants=4, errors=1, mixed=1, refusals=1, takes_turns=True),
    "usual": Effort(500, constants=8, errors=3, mixed=2, refusals=4, takes_turns=True),
    "full": Effort(2000, constants=40, errors=30, mixed=30, refusals=100),
}


def _is_rounded(a: Value, b: Value) -> bool:
    """Whether one is a decimal of 16 places or more, to which the other rounds."""
    if not (isinstance(a, Decimal | float) and isinstance(b, Decimal | float)):
        return False
    exponents = [x.as_tuple().exponent for x in (a, b) if isinstance(x, Decimal)]
    units = [Decimal(10) ** e for e in exponents if isinstance(e, int) and e <= -16]
    gap = abs(Decimal(a) - Decimal(b))
    return gap.is_finite() and any(gap <= unit for unit in units)


_FLOATS = ("REAL", "DOUBLE PRECISION")


def _are_halves_apart(a: Value, b: Value) -> bool:
    """Whether one is an even number, and the other the next one away from zero."""
    if not (isinstance(a, float) and isinstance(b, float)):
        return False
    even, away = sorted([abs(a), abs(b)])
    return a * b >= 0 and even % 2 == 0 and away == even + 1


def _is_same(form: Form, a: Answer, b: Answer) -> bool:
    if isinstance(a, Failure) or isinstance(b, Failure):
        return isinstance(a, Failure) and isinstance(b, Failure)
    if form.name == "round" and len(form.pools) == 1 and form.pools[0].type in _FLOATS:
        # PostgreSQL leaves a float's halves to the platform.
        return len(a.cells) == len(b.cells) and all(
            same_value(x, y, Tolerance()) or _are_halves_apart(x, y)
            for (x,), (y,) in zip(a.values(), b.values(), strict=True)
        )
    is_inexact = form.name.startswith(_ROUNDED + _MOMENTS)
    tolerance = Tolerance(
        decimal=1e-15 * is_inexact,
        any_equal_interval=form.name in ("min", "max") or "DISTINCT" in form.template,
    )
    if form.name == "CAST" and "AS DECIMAL" in form.template:
        # PostgreSQL keeps 6 digits of a REAL, and 15 of a DOUBLE.
        digits = {"REAL": 1e-5, "DOUBLE PRECISION": 1e-14}
        tolerance = Tolerance(decimal=digits.get(form.pools[0].type, 0))
    if form.name in ("pow", "power", "^") and "DECIMAL" in form.pools[1].type:
        # Decimals become floats, and a large power magnifies the rounding of its exponent up to 709 times.
        tolerance = Tolerance(double=1e-13, decimal=1e-13)
    if form.name.startswith(_MOMENTS):
        tolerance = Tolerance(double=1e-9, decimal=1e-9, absolute=1e-12)
    return len(a.cells) == len(b.cells) and all(
        same_value(x, y, tolerance) or (is_inexact and _is_rounded(x, y))
        for (x,), (y,) in zip(a.values(), b.values(), strict=True)
    )


def _split(
    run: Runner, numbers: Sequence[int], is_refused: Callable[[], bool]
) -> Iterator[tuple[int, Answer]]:
    """The answer to each case, or only to the first if the whole form is refused."""
    answers = run(numbers)
    if not isinstance(answers, Failure):
        yield from answers.items()
    elif len(numbers) == 1 or is_refused():
        yield numbers[0], answers
    else:
        yield from _split(run, numbers[: len(numbers) // 2], is_refused)
        yield from _split(run, numbers[len(numbers) // 2 :], is_refused)


class Comparison:
    """`ours` has a manylane for each device, of which the first also takes the constants."""

    def __init__(
        self,
        postgres: Engine,
        duckdb: Engine,
        ours: dict[str, Engine],
        effort: Effort,
        seed: int = 0,
    ) -> None:
        self.postgres, self.duckdb, self.ours = postgres, duckdb, ours
        self.effort, self.seed = effort, seed
        self.cases_compared = 0
        self._tables: dict[object, Table] = {}
        postgres.prepare([EACH_CASE])

    def differences(self, form: Form) -> list[Difference]:
        key = (form.pools, form.kind == "scalar")
        if key not in self._tables:
            draw = random.Random(f"{self.seed} {key}")
            cases = sample_cases(form, self.effort.columns, draw)
            self._tables[key] = Table(f"t{len(self._tables)}", form, cases)
        trial = Trial(form, self._tables[key], self.postgres)
        draw = random.Random(f"{self.seed} {form}")
        good, bad = trial.valid(draw), trial.invalid(draw)[: self.effort.errors]
        first = next(iter(self.ours.values()))

        ways: list[tuple[str, Runner, list[list[int]]]] = []
        for device, engine in self.ours.items():
            batches = [good, *([n] for n in bad[: 4 if ways else None])]
            ways.append((f"columns, {device}", trial.on_columns(engine), batches))
        some = draw.sample(good, min(len(good), self.effort.constants))
        batches = [some] if trial.can_share else [[n] for n in some[::4]]
        batches += ([n] for n in bad[-4:])
        ways.append(("constants", trial.on_constants(first), batches))
        if form.kind == "scalar" and len(form.pools) > 1:
            batches = trial.by_last_arguments(good)
            batches = draw.sample(batches, min(len(batches), self.effort.mixed))
            batches += ([n] for n in bad[:4])
            ways.append(("mixed", trial.on_columns(first, is_mixed=True), batches))
        if self.effort.takes_turns:
            ways = [ways[0], draw.choice(ways[1:])]

        found = []
        is_refused = functools.cache(lambda: trial.is_refused(first))
        for way, run, batches in ways:
            answers = (
                answer
                for batch in filter(None, batches)
                for answer in _split(run, batch, is_refused)
            )
            refusals = 0
            for number, answer in answers:
                if difference := self._judge(trial, way, number, answer):
                    found.append(difference)
                    refusals += isinstance(answer, Failure)
                    if refusals == self.effort.refusals or refusals and is_refused():
                        break
        return found

    def _judge(
        self, trial: Trial, way: str, number: int, ours: Answer
    ) -> Difference | None:
        self.cases_compared += 1
        form, right = trial.form, trial.expected[number]
        is_duckdbs = False
        if isinstance(ours, Failure) and (ours.fault or "Internal" in ours.message):
            verdict = Verdict.FAULT
        elif _is_same(form, ours, right):
            return None
        elif isinstance(ours, Failure):
            verdict = Verdict.REFUSED
        elif isinstance(right, Failure):
            verdict = Verdict.ACCEPTED
            is_duckdbs = _is_same(form, ours, self.duckdb.run(trial.alone(number)))
        else:
            verdict = Verdict.DIFFERENT
        sql = trial.alone(number)
        return Difference(form, verdict, way, sql, right, ours, is_duckdbs)
