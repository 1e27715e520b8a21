"""The aggregates and window functions that statements are made of. `{distinct}` is where DISTINCT may go."""

from ..tree import FLOATS, INTEGERS, Form, Leeway, Type, equal_if_ambiguous
from .catalog import Catalog
from .operands import (
    BIGINT,
    BOOLEAN,
    DECIMAL,
    DOUBLE,
    EQUAL,
    INT,
    INTERVAL,
    NONE,
    ROUNDED,
    SMALLINT,
    SUMMED,
    TEXT,
)

# The rounding error of a float sum grows with its terms. Bounding them keeps the tolerance small.
# A stored column needs no bound, and so brings NaN, infinities and large values to sums.
BOUNDED = "CASE WHEN {0} BETWEEN -1000 AND 1000 THEN {0} END"

COUNT_ROWS = Form("count", "count(*)", (), BIGINT)
GROUPING = "GROUPING({0})"

AGGREGATES = Catalog()
WINDOW_FUNCTIONS = Catalog()


def _plain(name: str, of: Type, result: Type, gives: Leeway = NONE) -> Form:
    argument = BOUNDED if gives is SUMMED else "{0}"
    return Form(name, f"{name}({{distinct}}{argument})", (of,), result, gives=gives)


def _add_to_both(weight: float, forms: list[Form]) -> None:
    AGGREGATES.add(weight, forms)
    WINDOW_FUNCTIONS.add(weight, forms)


def _add_aggregates() -> None:
    add = _add_to_both
    add(3, [COUNT_ROWS])
    add(3, [_plain("count", t, BIGINT) for t in Type])
    add(
        3,
        [
            _plain(name, t, t, equal_if_ambiguous(t))
            for name in ("min", "max")
            for t in Type
            if t is not BOOLEAN
        ],
    )
    add(3, [_plain(name, BOOLEAN, BOOLEAN) for name in ("bool_and", "bool_or")])
    add(
        4,
        [
            _plain("sum", SMALLINT, BIGINT),
            _plain("sum", INT, BIGINT),
            _plain("sum", BIGINT, DECIMAL),
            _plain("sum", DECIMAL, DECIMAL, EQUAL),
            _plain("sum", DECIMAL, DECIMAL, EQUAL),
            *(_plain("sum", t, t, SUMMED) for t in FLOATS),
        ],
    )
    add(3, [_plain("avg", t, DECIMAL, ROUNDED) for t in (*INTEGERS, DECIMAL, DECIMAL)])
    add(2, [_plain("avg", t, DOUBLE, SUMMED) for t in FLOATS])
    add(1, [_plain("sum", INTERVAL, INTERVAL, EQUAL)])
    add(0.3, [Form("avg", "avg({0})", (INTERVAL,), INTERVAL, accepts=NONE)])
    add(
        2,
        [
            Form(name, f"{name}({BOUNDED})", (t,), DOUBLE, gives=SUMMED)
            for name in ("var_samp", "var_pop", "stddev_samp", "stddev_pop")
            for t in (INT, DECIMAL, DOUBLE)
        ],
    )
    add(
        0.3,
        [
            Form(name, f"{name}({{0}})", (t,), t)
            for name in ("bit_and", "bit_or")
            for t in INTEGERS
        ],
    )
    AGGREGATES.add(
        3,
        (
            Form(
                "percentile_cont",
                f"percentile_cont({share}) WITHIN GROUP (ORDER BY {BOUNDED}{direction})",
                (t,),
                DOUBLE,
                gives=SUMMED,
            )
            for share in (0, 0.25, 0.5, 0.95, 1)
            for t in (INT, BIGINT, DOUBLE, DOUBLE, DECIMAL)
            for direction in ("", "", " DESC")
        ),
    )
    AGGREGATES.add(
        2,
        (
            Form(
                "string_agg",
                f"string_agg({{0}}, ',' ORDER BY {{0}}{direction})",
                (TEXT,),
                TEXT,
            )
            for direction in ("", " DESC")
        ),
    )


def _add_window_functions() -> None:
    add = WINDOW_FUNCTIONS.add
    add(4, (Form(name, f"{name}()", (), BIGINT) for name in ("rank", "dense_rank")))
    add(
        2,
        (
            Form(name, f"{name}()", (), DOUBLE, gives=ROUNDED)
            for name in ("percent_rank", "cume_dist")
        ),
    )
    add(4, [Form("row_number", "row_number()", (), BIGINT, needs_total_order=True)])
    add(
        1,
        (
            Form("ntile", f"ntile({n})", (), INT, needs_total_order=True)
            for n in (1, 3, 30)
        ),
    )
    add(
        4,
        (
            Form(
                template.partition("(")[0],
                template,
                (t,) * (1 + ("{1}" in template)),
                t,
                accepts=SUMMED,
                literals_from=1,
                needs_total_order=True,
            )
            for t in Type
            for template in (
                "lag({0})",
                "lead({0})",
                "lag({0}, 2)",
                "lead({0}, 0)",
                "lag({0}, 1, {1})",
                "first_value({0})",
                "last_value({0})",
                "nth_value({0}, 2)",
            )
        ),
    )


_add_aggregates()
_add_window_functions()
