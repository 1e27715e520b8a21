"""Random expressions over the table of edge values.

In a template's braces, `x` and `y` have the wanted type, `p` is a condition, `o` and `k` share another
type, `n` is a number, `m` a short decimal, `d` a date, `t` a timestamp and `s` a string. `y` may be a
literal, and `k` and the string `w` are. Bars separate choices.
"""

import re
from random import Random

import pyarrow as pa

from .edges import (
    BOOL,
    DATE,
    DECIMAL,
    F64,
    I64,
    NUMBERS,
    TIMES,
    TYPES,
    WORDS,
    SqlType,
    random_value,
)

PART = "'{year|quarter|month|week|day|doy|dow|isodow|isoyear|hour|minute|second|microsecond}'"
SPAN = "INTERVAL '{1|3|7|40} {months|days|hours|nanoseconds|years}'"

OF_ANY_TYPE = (
    "CASE WHEN {p} THEN {x} ELSE {y} END",
    "CASE WHEN {p} THEN {y} WHEN {p} THEN {x} END",
    "CASE {o} WHEN {o} THEN {x} WHEN {k} THEN {y} ELSE {y} END",
    "coalesce({x}, {y}, {y})",
    "nullif({x}, {y})",
    "least({x}, {y})",
    "greatest({x}, {y}, {x})",
)

# For each family of types, the templates that cannot fail, and those that can.
TEMPLATES = (
    (
        pa.types.is_boolean,
        [
            "{o} {=|<>|<|<=|>|>=} {o}",
            "{o} {=|<>|<|<=|>|>=} {k}",
            "{p} {AND|OR} {p}",
            "{p} {AND|OR} {y}",
            "NOT {p}",
            "{p} IS {TRUE|NOT TRUE|FALSE|NOT FALSE|UNKNOWN}",
            "{o} IS {NULL|NOT NULL}",
            "{o} IS {DISTINCT|NOT DISTINCT} FROM {o}",
            "{o} {BETWEEN|NOT BETWEEN} {k} AND {o}",
            "{o} {IN|NOT IN} ({k}, {k}, {k}, {k}, {k})",
            "CAST({n} AS DOUBLE) <> 0",
            "{s} {=|<>|<|LIKE|NOT LIKE} {w}",
            "{s} {IN|NOT IN} ({w}, {w}, {w}, {w})",
        ],
        ["{p} {AND|OR} {p}"],
    ),
    (
        pa.types.is_date,
        ["CAST(TRY_CAST({t} AS TIMESTAMP) AS DATE)"],
        ["CAST({t} AS DATE)", "CAST({x} {+|-} " + SPAN + " AS DATE)"],
    ),
    (
        pa.types.is_timestamp,
        [
            "TRY_CAST({d} AS {type})",
            "date_bin(" + SPAN + ", {c})",
            "date_bin(" + SPAN + ", {c}, TIMESTAMP '1961-03-31T07:00:00')",
            "date_trunc('{microsecond|second|hour|day}', {c})",
        ],
        [
            "CAST({d} AS {type})",
            "{x} {+|-} " + SPAN,
            "date_trunc('{week|month|quarter|year}', {x})",
        ],
    ),
    (
        pa.types.is_decimal,
        [
            "TRY_CAST({n} AS {type})",
            "TRY_CAST({m} {+|-|*} {m} AS {type})",
            "TRY_CAST({m} * {m} * {m} AS {type})",
            "TRY_CAST({m} {/|%} nullif({m}, 0) AS {type})",
            "TRY_CAST({x} % nullif({y}, CAST(0 AS {type})) AS {type})",
            "{-|abs}({x})",
        ],
        ["CAST({x} {+|-|*|/|%} {y} AS {type})", "CAST({n} AS {type})"],
    ),
    (
        pa.types.is_floating,
        [
            "{x} {+|-|*|%} {y}",
            "{y} {+|-|*} {x}",
            "{y} / nullif({x}, CAST(0 AS {type}))",
            "-{x}",
            "TRY_CAST({n} AS {type})",
            "{abs|signum|floor|ceil|round|trunc}({x})",
            "{round|trunc}({x}, {-3|-1|0|1|2|4})",
            "TRY_CAST({radians|degrees|exp|atan|tanh}({x}) AS {type})",
            "CAST({ln|log2|log10}(nullif(abs({x}), 0)) AS {type})",
            "CAST({sin|cos|tan}(nullif(abs({x}), CAST('inf' AS {type}))) AS {type})",
            "CAST({asin|acos}(tanh({x})) AS {type})",
            "CAST(atan2({x}, {y}) AS {type})",
            "CAST(sqrt(abs({x})) AS {type})",
            "TRY_CAST(power({x}, 2) AS {type})",
            "TRY_CAST(power(abs({x}), abs({y})) AS {type})",
        ],
        [
            "CAST({sqrt|ln|sin|asin}({x}) AS {type})",
            "CAST(power({x}, {y}) AS {type})",
            "{x} / {y}",
        ],
    ),
    (
        pa.types.is_integer,
        [
            "{x} / CAST(2 AS {type}) + {y} / CAST(2 AS {type})",
            "({x} % CAST(11 AS {type})) * ({y} % CAST(11 AS {type}))",
            "TRY_CAST({x} / 4 - {y} / 4 AS {type})",
            "{x} {&|#|>>} {y}",
            "{x} | {y}",
            "{x} {/|%} CAST({1|2|3|7|10|64|100} AS {type})",
            "{x} % nullif({y}, CAST(0 AS {type}))",
            "TRY_CAST({n} AS {type})",
            "TRY_CAST(date_part(" + PART + ", {t}) AS {type})",
            "TRY_CAST(date_part(" + PART + ", {d}) AS {type})",
        ],
        ["CAST({x} {+|-|*|/|%|<<} {y} AS {type})", "abs({x})", "CAST({n} AS {type})"],
    ),
)


class Expressions:
    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.may_fail = False

    def pick(self, *choices: str) -> str:
        return self.rng.choice(choices)

    def column(self, *prefixes: str) -> str:
        return f"{self.pick(*prefixes)}_{self.pick('a', 'b', 'c')}"

    def any_type(self) -> SqlType:
        return self.rng.choice((*TYPES, F64, F64, I64, BOOL))

    def condition(self, depth: int) -> str:
        return self.expression(BOOL, depth)

    def text(self) -> str:
        form = self.pick(
            "#", "#", "lower(#)", "trim(#)", "substr(#, 2, 11)", "coalesce(#, 'a')"
        )
        return form.replace("#", self.column("str", "dict"))

    def literal(self, kind: SqlType) -> str:
        value = random_value(self.rng, kind.arrow)
        if self.rng.random() < 0.05:
            text = "NULL"
        elif kind is DATE:
            text = str(int(value) % 100_000)
        elif kind in TIMES:
            text = f"'{self.rng.randint(1950, 1990)}-01-01'"
        else:
            text = f"'{value}'"
        return f"CAST({text} AS {kind.sql})"

    def _in_calendar(self, time: str, kind: SqlType) -> str:
        if self.may_fail and self.rng.random() < 0.3:
            return time
        return f"least(greatest({time}, '1720-01-01'::{kind.sql}), '2200-01-01'::{kind.sql})"

    def expression(self, kind: SqlType, depth: int) -> str:
        if depth == 0:
            return self.column(kind.prefix)
        safe, risky = next(both for is_of, *both in TEMPLATES if is_of(kind.arrow))
        if self.rng.random() < 0.25:
            template = self.pick(*OF_ANY_TYPE)
        else:
            template = self.pick(
                *(risky if self.may_fail and self.rng.random() < 0.4 else safe)
            )
        other = self.any_type()
        types = {
            "x": kind,
            "y": kind,
            "c": kind,
            "p": BOOL,
            "o": other,
            "k": other,
            "n": self.rng.choice(NUMBERS),
            "m": DECIMAL,
            "d": DATE,
            "t": self.rng.choice(TIMES),
        }

        def fill(found: re.Match[str]) -> str:
            match name := found[1]:
                case "type":
                    return kind.sql
                case "s":
                    return self.text()
                case "w":
                    return f"'{self.pick(*WORDS)}'"
                case "k" | "y" if name == "k" or self.rng.random() < 0.5:
                    return self.literal(types[name])
                case _ if name in types:
                    below = max(self.rng.randrange(depth), self.rng.randrange(depth))
                    inner = self.expression(types[name], below)
                    return (
                        self._in_calendar(inner, types[name])
                        if name in "cdt"
                        else inner
                    )
                case _:
                    return self.pick(*name.split("|"))

        return "(" + re.sub(r"\{(.*?)\}", fill, template) + ")"
