"""Arithmetic and functions of dates, times and intervals."""

from itertools import product

from ..samples import ZONES
from ..tree import (
    DATETIMES,
    Form,
)
from .catalog import Catalog
from .operands import (
    BOOLEAN,
    DATE,
    DECIMAL,
    DOUBLE,
    EQUAL,
    INT,
    INTERVAL,
    NONE,
    ROUNDED,
    SMALLINT,
    STAMPS,
    TEXT,
    TIME,
    TIMESTAMP,
    TIMESTAMPTZ,
)


def add_time_arithmetic(catalog: Catalog) -> None:
    add = catalog.add
    add(
        8,
        (
            Form(
                "time + interval",
                template,
                (of, INTERVAL),
                to,
                accepts=NONE,
                literals_from=start,
            )
            for of, to in (
                (DATE, TIMESTAMP),
                (TIMESTAMP, TIMESTAMP),
                (TIMESTAMPTZ, TIMESTAMPTZ),
                (TIME, TIME),
            )
            for template in ("({0} + {1})", "({0} - {1})", "({1} + {0})")
            for start in (1, None)
        ),
    )
    add(
        5,
        (Form("date + days", f"({{0}} {op} {{1}})", (DATE, INT), DATE) for op in "+-"),
    )
    add(1, [Form("date + time", "({0} + {1})", (DATE, TIME), TIMESTAMP)])
    add(1, [Form("date - date", "({0} - {1})", (DATE, DATE), INT)])
    add(
        8,
        (
            Form("time - time", "({0} - {1})", pair, INTERVAL)
            for pair in (
                *product(STAMPS, STAMPS),
                (TIMESTAMP, TIMESTAMP),
                (TIMESTAMP, DATE),
            )
        ),
    )
    add(
        4,
        (
            Form(
                "interval + interval",
                f"({{0}} {op} {{1}})",
                (INTERVAL, INTERVAL),
                INTERVAL,
            )
            for op in "+-"
        ),
    )
    add(
        3,
        (
            Form("interval * number", template, (INTERVAL, t), INTERVAL, accepts=NONE)
            for template in ("({0} * {1})", "({1} * {0})")
            for t in (INT, INT, SMALLINT, DOUBLE)
        ),
    )
    add(
        1,
        (
            Form(
                "interval / number",
                f"({{0}} / {n})",
                (INTERVAL,),
                INTERVAL,
                accepts=NONE,
            )
            for n in (2, 4, -3)
        ),
    )
    # The answer changes on only a few days, and then at one instant.
    add(
        0.7,
        (
            Form("now", template, (t,), BOOLEAN)
            for t in STAMPS
            for template in ("(now() - {0} < INTERVAL '30 days')", "({0} < now())")
        ),
    )


def add_time_functions(catalog: Catalog) -> None:
    add = catalog.add
    calendar = ("year", "quarter", "month", "week", "day", "dow", "doy", "isodow")
    clock = ("hour", "minute")
    parts = [
        *product(calendar, DATETIMES),
        *product(clock * 2, (*STAMPS, TIME)),
        *product(("year", "month", "day", "day", *clock, *clock), (INTERVAL,)),
    ]
    add(
        5,
        (
            Form(
                "extract",
                f"CAST(extract({part} FROM {{0}}) AS INT)",
                (t,),
                INT,
                accepts=NONE,
            )
            for part, t in parts
        ),
    )
    add(
        1,
        (
            Form(
                "extract",
                f"extract({part} FROM {{0}})",
                (t,),
                DECIMAL,
                accepts=NONE,
                gives=EQUAL,
            )
            for part, t in parts
        ),
    )
    add(
        2,
        (
            Form(
                "epoch",
                "date_part('epoch', {0})",
                (t,),
                DOUBLE,
                accepts=NONE,
                gives=ROUNDED,
            )
            for t in (*DATETIMES, TIME, INTERVAL)
        ),
    )
    add(
        4,
        (
            Form("date_trunc", f"date_trunc('{unit}', {{0}})", (t,), t)
            for unit in (
                "year",
                "quarter",
                "month",
                "week",
                "day",
                "day",
                "hour",
                "minute",
                "second",
            )
            for t in STAMPS
        ),
    )
    add(
        1,
        (
            Form(
                "date_bin",
                f"date_bin({arguments})",
                (TIMESTAMP,),
                TIMESTAMP,
                f"time_bucket({arguments})",
            )
            for width in ("15 minutes", "6 hours", "7 days")
            for arguments in [
                f"INTERVAL '{width}', {{0}}, TIMESTAMP '2001-01-01 00:00:00'"
            ]
        ),
    )
    add(
        4,
        (
            Form("AT TIME ZONE", f"({{0}} AT TIME ZONE '{zone}')", (of,), to)
            for zone in ZONES
            for of, to in (STAMPS, STAMPS[::-1])
        ),
    )
    patterns = (
        ("YYYY-MM", "%Y-%m"),
        ("DD/MM/YYYY HH24:MI:SS", "%d/%m/%Y %H:%M:%S"),
        ("Dy DD Mon", "%a %d %b"),
        ("HH12:MI AM", "%I:%M %p"),
    )
    add(
        2,
        (
            Form(
                "to_char",
                f"to_char({{0}}, '{ours}')",
                (t,),
                TEXT,
                f"strftime({{0}}, '{theirs}')",
            )
            for ours, theirs in patterns
            for t in DATETIMES
        ),
    )
    add(
        1,
        [
            Form(
                "to_date",
                "to_date(CAST({0} AS TEXT), 'YYYY-MM-DD')",
                (DATE,),
                DATE,
                "strptime(CAST({0} AS TEXT), '%Y-%m-%d')::DATE",
            ),
            Form("make_date", "make_date(2024, 2, abs({0} % 28) + 1)", (INT,), DATE),
            Form("to_timestamp", "to_timestamp({0})", (INT,), TIMESTAMPTZ),
            Form(
                "to_timestamp",
                "to_timestamp(CAST({0} AS TEXT) || ' 12:30', 'YYYY-MM-DD HH24:MI')",
                (DATE,),
                TIMESTAMPTZ,
                "strptime(CAST({0} AS TEXT) || ' 12:30', '%Y-%m-%d %H:%M')::TIMESTAMPTZ",
            ),
        ],
    )
