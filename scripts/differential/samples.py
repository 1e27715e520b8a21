"""The values in tables and literals. They are few, so that equal ones meet."""

from decimal import Decimal
from random import Random

from .tree import Leeway, Literal, Type

# With and without daylight saving, whose step is half an hour on Lord Howe Island.
ZONES = (
    "UTC",
    "America/New_York",
    "Europe/Berlin",
    "Australia/Lord_Howe",
    "Asia/Kolkata",
)
DECIMAL_SIZES = ((4, 1), (9, 2), (10, 0), (18, 4), (20, 6), (38, 10))


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.split("|"))


_SMALL = "1|0|1|2|2|3|4|5|-1|-2|7|10|-13"
_FLOATS = "1|0|-0|2|-1|0.5|1.5|2.5|-2.5|3|0.1|0.15|4.2|-0.9|100.25"
_NOT_FINITE = "NaN|NaN|Infinity|-Infinity"

# The first of each is the simplest. Times lie around the changes of daylight saving in `ZONES`.
ORDINARY = {
    Type.SMALLINT: _split(_SMALL),
    Type.INT: _split(f"{_SMALL}|25|100|1000"),
    Type.BIGINT: _split(f"{_SMALL}|100|-1000|86400"),
    Type.DECIMAL: _split(
        "1.0|0.0|2.0|2.00|-1.0|0.5|1.5|2.5|-2.5|0.1|0.15|4.20|3.0|10.10|19.99|-0.05|0.125|100.25"
    ),
    Type.REAL: _split(_FLOATS),
    Type.DOUBLE: _split(f"{_FLOATS}|0.001"),
    Type.BOOLEAN: ("true", "false"),
    Type.TEXT: _split("a||a|b|A|ab|abc|ba|a b| a |a_c|10%|12|-3|a,b,c|it's|€5|日本"),
    Type.DATE: _split(
        "2024-03-10|2024-03-09|2024-03-11|2024-03-31|2024-02-29|2024-01-31|2024-11-03|2024-10-27"
        "|2024-10-06|2023-12-31|2021-01-03|1970-01-01|1969-12-31"
    ),
    Type.TIME: _split("12:00:00|00:00:00|02:30:00|06:15:30|23:59:59|12:00:00.5"),
    Type.TIMESTAMP: _split(
        "2024-03-10 00:00:00|2024-03-09 12:00:00|2024-03-10 02:30:00|2024-03-10 12:00:00"
        "|2024-03-11 00:00:00|2024-03-31 02:30:00|2024-11-03 01:30:00|2024-10-27 02:30:00"
        "|2024-10-06 02:15:00|2024-01-31 23:59:59|2024-02-29 06:00:00.25|1969-12-31 23:59:59"
    ),
    Type.TIMESTAMPTZ: _split(
        "2024-03-10 00:00:00+00|2024-03-10 05:00:00+00|2024-03-10 00:00:00-05|2024-03-09 07:30:00+00"
        "|2024-03-10 07:00:00+00|2024-03-30 23:00:00+00|2024-03-31 01:00:00+00"
        "|2024-11-03 05:30:00+00|2024-11-03 06:30:00+00|2024-10-27 00:30:00+00"
        "|2024-04-06 15:15:00+00|2024-01-31 23:30:00+05:30|2024-02-29 06:00:00.25+00"
        "|2024-03-11 00:00:00|2024-07-01 12:00:00|1969-12-31 23:59:59+00"
    ),
    Type.INTERVAL: _split(
        "1 day|24 hours|36 hours|1 day 12 hours|0 seconds|1 hour|90 minutes|-1 day|-2 hours|30 days"
        "|1 month|1 year|2 months 3 days|1 day -1 hour|1.5 seconds|7 days"
    ),
}

# Large floats are all positive, so that a column's sum does not cancel to its rounding errors.
EXTREME = {
    Type.SMALLINT: _split("32767|-32768|200"),
    Type.INT: _split("2147483647|-2147483648|100000|16777217|32768"),
    Type.BIGINT: _split(
        "9223372036854775807|-9223372036854775808|9007199254740993|2147483648|4000000000"
    ),
    Type.DECIMAL: _split(
        "999.9|9999999.99|-9999999.99|0.0001|0.0000000001|2147483647.5|900000000.0"
        "|99999999999999.9999|9007199254740993.0|9999999999999999999999999999.9999999999"
    ),
    Type.REAL: _split(f"{_NOT_FINITE}|16777216|3e38|1e-30"),
    Type.DOUBLE: _split(f"{_NOT_FINITE}|9007199254740992|2147483647.5|1e300|1e-300"),
    Type.BOOLEAN: ("true", "false"),
    Type.TEXT: ("longer than twelve bytes", "longer than twelve bytez", "😀", "a\nb"),
    Type.DATE: _split("9999-12-31|1600-02-29|2262-04-12|1900-03-01"),
    Type.TIME: _split("23:59:59.999999|00:00:00.000001"),
    Type.TIMESTAMP: _split(
        "9999-12-31 00:00:00|1600-02-29 12:00|2262-04-12 00:00:00|1969-12-31 23:59:59.999999"
    ),
    Type.TIMESTAMPTZ: _split(
        "9999-12-30 00:00:00+00|2262-07-12 00:00:00+00|1950-06-01 00:00:00.000001+00"
    ),
    Type.INTERVAL: _split("100 years|100000 hours|1 microsecond|-1 month 30 days"),
}


def draw_text(random: Random, type: Type, extreme_share: float) -> str:
    """A value, as text that can be cast to `type`."""
    share = extreme_share
    if random.random() < share:
        return random.choice(EXTREME[type])
    if share and type in (Type.REAL, Type.DOUBLE) and random.random() < share:
        return random.choice(_split(_NOT_FINITE))
    return random.choice(ORDINARY[type])


def fits(text: str, precision: int, scale: int) -> bool:
    """Whether a decimal column of this size holds the value, once that is rounded."""
    limit: int = 10 ** (precision - scale)
    unit = Decimal(1).scaleb(-scale)
    return 2 * (limit - Decimal(text).copy_abs()) > unit


def quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def literal(type: Type, text: str | None) -> Literal:
    """The usual way to write a value, in a form that has this type in PostgreSQL."""
    if text is None:
        sql = f"CAST(NULL AS {type.value})"
    elif type in (Type.INT, Type.DECIMAL):
        sql = f"({text})" if text.startswith("-") else text
    elif type in (Type.SMALLINT, Type.BIGINT):
        sql = f"CAST({text} AS {type.value})"
    elif type in (Type.REAL, Type.DOUBLE):
        sql = f"CAST('{text}' AS {type.value})"
    elif type is Type.BOOLEAN:
        sql = text
    elif type is Type.TEXT:
        sql = quote(text)
    else:
        sql = f"{type.value} '{text}'"
    return Literal(type, Leeway.NONE, sql)


def simplest(type: Type) -> Literal:
    return literal(type, ORDINARY[type][0])
