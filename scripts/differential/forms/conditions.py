"""Comparisons, logic, and the choice between values."""

from itertools import product

from ..tree import (
    DATETIMES,
    NUMBERS,
    Form,
    Type,
    equal_if_ambiguous,
)
from .catalog import Catalog
from .operands import (
    BOOLEAN,
    COMPARISONS,
    DATE,
    DECIMAL,
    DOUBLE,
    INT,
    INTERVAL,
    PAIRS,
    ROUNDED,
    SUMMED,
    TIME,
    TIMESTAMP,
    TIMESTAMPTZ,
)


def comparison(operator: str, left: Type, right: Type) -> Form:
    return Form("comparison", f"({{0}} {operator} {{1}})", (left, right), BOOLEAN)


AND = Form("AND", "({0} AND {1})", (BOOLEAN, BOOLEAN), BOOLEAN)
IS_NOT_TRUE = Form("IS TRUE", "({0} IS NOT TRUE)", (BOOLEAN,), BOOLEAN)
OR = Form("OR", "({0} OR {1})", (BOOLEAN, BOOLEAN), BOOLEAN)


def add_comparisons(catalog: Catalog) -> None:
    add = catalog.add
    add(20, (comparison(op, *pair) for op in COMPARISONS for _, pair in PAIRS))
    add(
        10,
        (
            Form("comparison", f"({{0}} {op} {{1}})", pair, BOOLEAN, literals_from=1)
            for op in COMPARISONS
            for _, pair in PAIRS
        ),
    )
    # A quotient is an integer exactly, or is far from one.
    add(
        2,
        (
            Form(
                "comparison",
                f"({{0}} {op} {{1}})",
                (INT, DECIMAL),
                BOOLEAN,
                accepts=ROUNDED,
            )
            for op in COMPARISONS
        ),
    )
    add(
        2,
        (
            Form("untyped literal", f"({{0}} {op} '{text}')", (type,), BOOLEAN)
            for op in COMPARISONS
            for type, text in (
                (INT, "2"),
                (DECIMAL, "1.5"),
                (DOUBLE, "0.1"),
                (DATE, "2024-03-10"),
                (TIME, "12:00:00"),
                (TIMESTAMP, "2024-03-10"),
                (TIMESTAMP, "2024-03-10 02:30"),
                (INTERVAL, "1 day"),
                (TIMESTAMPTZ, "2024-03-10"),
                (TIMESTAMPTZ, "2024-11-03 01:00:00-05"),
            )
        ),
    )
    add(
        5,
        (
            Form(
                "cast in comparison",
                f"(CAST({{0}} AS {to.value}) {op} {{1}})",
                (of, to),
                BOOLEAN,
                literals_from=1,
            )
            for op in COMPARISONS
            for family in (NUMBERS, DATETIMES, DATETIMES)
            for of, to in product(family, family)
            if of is not to
        ),
    )
    for negation in ("", "NOT "):
        add(2, (comparison(f"IS {negation}DISTINCT FROM", *pair) for _, pair in PAIRS))
        add(
            3,
            (
                Form(
                    "IS NULL",
                    f"({{0}} IS {negation}NULL)",
                    (t,),
                    BOOLEAN,
                    accepts=SUMMED,
                )
                for t in Type
            ),
        )
        add(
            1,
            (
                Form("IS TRUE", f"({{0}} IS {negation}{value})", (BOOLEAN,), BOOLEAN)
                for value in ("TRUE", "FALSE", "UNKNOWN")
            ),
        )
        add(
            2,
            (
                Form(
                    "BETWEEN",
                    f"({{0}} {negation}BETWEEN {{1}} AND {{2}})",
                    (a, b, b),
                    BOOLEAN,
                    literals_from=start,
                )
                for _, (a, b) in PAIRS
                for start in (1, None)
            ),
        )
        add(
            3,
            (
                Form(
                    "IN list",
                    f"({{0}} {negation}IN ({{1}}{{more}}{null}))",
                    pair,
                    BOOLEAN,
                    literals_from=start,
                )
                for _, pair in PAIRS
                for start in (1, 1, None)
                for null in ("", "", "", ", NULL")
            ),
        )


def add_logic(catalog: Catalog) -> None:
    add, three = catalog.add, (BOOLEAN,) * 3
    add(8, [AND])
    add(10, [OR])
    add(5, [Form("NOT", "(NOT {0})", (BOOLEAN,), BOOLEAN)])
    # What an optimizer simplifies, and may get wrong for NULL.
    add(
        2,
        (
            Form("repeated condition", template, three, BOOLEAN)
            for template in (
                "({0} AND {1} OR {0} AND {2})",
                "({0} OR NOT {0} OR {1} AND {2})",
                "(({0} OR {1}) AND ({0} OR {2}))",
                "({0} AND NOT {0} OR {1} AND ({1} OR {2}))",
            )
        ),
    )
    add(
        3,
        (
            Form(
                "merged IN lists",
                f"({{0}} {a}IN ({first}) {link} {{0}} {b}IN ({second}))",
                (t,) * 6,
                BOOLEAN,
                literals_from=1,
            )
            for t in Type
            for link in ("AND", "OR")
            for a, b in product(("", "NOT "), repeat=2)
            for first, second in (
                ("{1}, {2}", "{3}, {4}, {5}"),
                ("{1}, {2}, {3}, {4}", "{5}, {4}, {3}, {2}"),
            )
        ),
    )
    add(
        2,
        (
            Form(
                "merged comparisons",
                f"({{0}} {a} {{1}} {link} {{0}} {b} {{2}})",
                (t, t, t),
                BOOLEAN,
                literals_from=1,
            )
            for t in Type
            for link in ("AND", "OR")
            for a, b in product(COMPARISONS, repeat=2)
        ),
    )
    add(
        1,
        (
            Form("self comparison", f"({{0}} {op} {{0}})", (t,), BOOLEAN)
            for t in Type
            for op in COMPARISONS
        ),
    )
    add(
        2,
        (
            Form("precedence", template, (t, t, BOOLEAN), BOOLEAN)
            for t in Type
            for template in (
                "({0} IS DISTINCT FROM {1} AND {2})",
                "({0} IS NOT DISTINCT FROM {1} OR {2})",
                "({2} AND {0} IS DISTINCT FROM {1})",
                "(NOT {0} IS DISTINCT FROM {1} OR {2})",
                "({0} = {1} IS NULL OR {2})",
                "({0} < {1} IS DISTINCT FROM {2})",
            )
        ),
    )


def add_choices(catalog: Catalog) -> None:
    add = catalog.add
    add(
        4,
        (
            Form("CASE", template, (*pair, BOOLEAN, BOOLEAN)[:count], t, accepts=SUMMED)
            for t, pair in PAIRS
            for count, template in (
                (3, "CASE WHEN {2} THEN {0} ELSE {1} END"),
                (4, "CASE WHEN {2} THEN {0} WHEN {3} THEN {1} END"),
            )
        ),
    )
    add(
        1,
        (
            Form(
                "CASE",
                "CASE WHEN {1} THEN {0} ELSE NULL END",
                (t, BOOLEAN),
                t,
                accepts=SUMMED,
            )
            for t in Type
        ),
    )
    add(
        1,
        (
            Form("CASE", "CASE {0} WHEN {1} THEN {2} ELSE {3} END", (key, key, t, t), t)
            for key, t in product(Type, Type)
        ),
    )
    add(
        3,
        (
            Form("coalesce", "coalesce({0}, {1})", pair, t, accepts=SUMMED)
            for t, pair in PAIRS
        ),
    )
    add(1, (Form("nullif", "nullif({0}, {1})", (t, t), t) for t in Type))
    add(
        1.5,
        (
            Form(name, f"{name}({{0}}, {{1}})", pair, t, gives=equal_if_ambiguous(t))
            for name in ("least", "greatest")
            for t, pair in PAIRS
        ),
    )
