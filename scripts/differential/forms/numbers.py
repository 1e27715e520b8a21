"""Arithmetic, and casts."""

from itertools import product

from ..samples import DECIMAL_SIZES
from ..tree import (
    DATETIMES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Form,
    Leeway,
    Type,
)
from .catalog import Catalog
from .operands import (
    BOOLEAN,
    DECIMAL,
    DOUBLE,
    EQUAL,
    INT,
    INTERVAL,
    NONE,
    PAIRS,
    REAL,
    ROUNDED,
    SUMMED,
    TEXT,
    TIME,
    TIMESTAMP,
)


def add_arithmetic(catalog: Catalog) -> None:
    add = catalog.add
    pairs = [(t, pair) for t, pair in PAIRS if t in NUMBERS]
    add(
        10,
        (
            Form(op, f"({{0}} {op} {{1}})", pair, t, literals_from=start)
            for op in "+-*"
            for t, pair in pairs
            for start in (1, None)
        ),
    )
    add(
        1,
        (Form("precedence", "({0} - {1} * {2} + {0})", (t, t, t), t) for t in NUMBERS),
    )
    divisors = ("nullif({1}, 0)",) * 7 + ("{1}",)
    # DuckDB's `//` is PostgreSQL's `/`.
    add(
        3,
        (
            Form(
                "/",
                f"({{0}} / {by})",
                pair,
                t,
                f"({{0}} // {by})",
                gives=ROUNDED if t is DECIMAL else NONE,
            )
            for t, pair in pairs
            for by in divisors
        ),
    )
    add(
        1,
        (
            Form(
                "guarded /",
                "CASE WHEN {1} <> 0 THEN {0} / {1} END",
                (t, t),
                t,
                "CASE WHEN {1} <> 0 THEN {0} // {1} END",
                gives=ROUNDED if t is DECIMAL else NONE,
            )
            for t in NUMBERS
        ),
    )
    add(
        2,
        (
            Form("%", f"({{0}} % {by})", pair, t)
            for t, pair in pairs
            if t not in FLOATS
            for by in divisors
        ),
    )
    add(
        1.5,
        (
            Form("negation", "(-{0})", (t,), t, accepts=SUMMED)
            for t in (*NUMBERS, INTERVAL)
        ),
    )
    add(1.5, (Form("abs", "abs({0})", (t,), t, accepts=SUMMED) for t in NUMBERS))
    add(
        1,
        (
            Form(
                "bit operation", template, (t, t)[: 1 + ("{1}" in template)], t, duckdb
            )
            for t in INTEGERS
            for template, duckdb in (
                ("({0} & {1})", None),
                ("({0} | {1})", None),
                ("({0} # {1})", "xor({0}, {1})"),
                ("({0} & -{0})", None),
            )
        ),
    )
    add(
        2,
        (
            Form(name, f"{name}({{0}})", (t,), t)
            for name in ("floor", "ceil", "round", "trunc")
            for t in (DECIMAL, DOUBLE)
        ),
    )
    add(
        1,
        (
            Form(name, f"{name}({{0}}, {n})", (DECIMAL,), DECIMAL)
            for name in ("round", "trunc")
            for n in (-1, 0, 1, 3)
        ),
    )
    add(
        1.5,
        [
            Form(
                "round",
                "round({0}, 2)",
                (DECIMAL,),
                DECIMAL,
                accepts=ROUNDED,
                gives=EQUAL,
                settles=True,
            )
        ],
    )
    add(
        3,
        (
            Form(template.partition("(")[0], template, (t,), DOUBLE, gives=ROUNDED)
            for t in (DOUBLE, DOUBLE, REAL, INT)
            for template in (
                "sqrt(abs({0}))",
                "sqrt({0})",
                "ln(abs({0}) + 1)",
                "ln({0})",
                "exp(least({0}, 50))",
                "sin({0})",
                "cos({0})",
                "atan({0})",
                "power({0}, 2)",
                "power(abs({0}), 0.5::DOUBLE PRECISION)",
            )
        ),
    )


def add_casts(catalog: Catalog) -> None:
    def cast(of: Type, to: Type, spelling: str = "", accepts: Leeway = EQUAL) -> Form:
        return Form(
            f"cast to {to.name}",
            f"CAST({{0}} AS {spelling or to.value})",
            (of,),
            to,
            accepts=accepts,
        )

    add = catalog.add
    add(
        4,
        (
            cast(of, to)
            for of, to in product(NUMBERS, NUMBERS)
            if to is not DECIMAL and of is not to
        ),
    )
    add(
        4,
        (
            cast(of, DECIMAL, f"DECIMAL({p},{s})")
            for of in (*NUMBERS, DECIMAL)
            for p, s in DECIMAL_SIZES[1:]
        ),
    )
    add(0.5, [cast(BOOLEAN, INT), cast(INT, BOOLEAN)])
    add(4, (cast(of, to) for of, to in product(DATETIMES, DATETIMES) if of is not to))
    add(2, [cast(TIMESTAMP, TIME)])
    # The oracles seldom print a float alike.
    add(4, (cast(of, TEXT, accepts=NONE) for of in Type if of not in FLOATS))
    add(0.1, (cast(of, TEXT, accepts=NONE) for of in FLOATS))
    add(
        0.5,
        (
            Form("cast from text", f"CAST(CAST({{0}} AS TEXT) AS {t.value})", (t,), t)
            for t in Type
            if t is not TEXT
        ),
    )
