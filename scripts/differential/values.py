"""Reads the text in which an engine gives a value, and says whether two answers are the same."""

import enum
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal, InvalidOperation
from typing import NamedTuple


class Kind(enum.Enum):
    """How a column's text is read."""

    BOOLEAN = enum.auto()
    EXACT = enum.auto()
    REAL = enum.auto()
    DOUBLE = enum.auto()
    TEXT = enum.auto()
    DATE = enum.auto()
    TIME = enum.auto()
    TIMESTAMP = enum.auto()
    INTERVAL = enum.auto()


class Real(float):
    """A float that had 32 bits."""


class Interval(NamedTuple):
    months: int
    days: int
    microseconds: int

    def span(self) -> int:
        """The length by which SQL compares intervals."""
        return (self.months * 30 + self.days) * 86_400_000_000 + self.microseconds


Value = None | bool | Decimal | float | str | datetime | time | Interval
Cells = tuple[str | None, ...]


@dataclass(frozen=True)
class Rows:
    """An answer, as the text that the engine gave."""

    kinds: tuple[Kind, ...]
    cells: list[Cells]

    def values(self) -> list[tuple[Value, ...]]:
        return [tuple(map(parse, self.kinds, row)) for row in self.cells]

    def __str__(self) -> str:
        rows = (", ".join("NULL" if c is None else c for c in r) for r in self.cells)
        return " | ".join(rows) or "no rows"


@dataclass(frozen=True)
class Tolerance:
    """How far the values of one column may differ. Relative errors, unless named otherwise."""

    double: float = 1e-14
    real: float = 5e-7
    # For an inexact decimal such as a quotient, of which 16 digits are promised.
    decimal: float = 0.0
    # For a decimal that is rounded at a fixed place.
    decimal_place: float = 0.0
    # For a float whose terms may cancel.
    absolute: float = 0.0
    # Whether either of two equal intervals, such as 1 day and 24 hours, is right.
    any_equal_interval: bool = False


ROUNDING = Tolerance()

_UNIT = re.compile(r"([-+]?\d+) (year|mon|day)")
_CLOCK = re.compile(r"([-+]?)(\d+):(\d\d):(\d\d)(?:\.(\d+))?")


def parse(kind: Kind, text: str | None) -> Value:
    """The value of a cell. One that Python cannot hold, such as a year BC, stays text."""
    if text is None:
        return None
    try:
        match kind:
            case Kind.BOOLEAN:
                return text in ("t", "true")
            case Kind.EXACT:
                number = Decimal(text)
                return number if number.is_finite() else float(number)
            case Kind.REAL:
                return Real(struct.unpack("f", struct.pack("f", float(text)))[0])
            case Kind.DOUBLE:
                return float(text)
            case Kind.DATE:
                return datetime.combine(date.fromisoformat(text), time())
            case Kind.TIME:
                return time.fromisoformat(text)
            case Kind.TIMESTAMP:
                return datetime.fromisoformat(text)
            case Kind.INTERVAL:
                return _interval(text)
            case Kind.TEXT:
                return text
    except (ValueError, InvalidOperation):
        return text.replace("(BC)", "BC").removeprefix("+")


def _interval(text: str) -> Interval:
    units = {unit: int(count) for count, unit in _UNIT.findall(text)}
    microseconds = 0
    if clock := _CLOCK.search(text):
        sign, hours, minutes, seconds, fraction = clock.groups("")
        whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
        microseconds = whole * 10**6 + int(fraction.ljust(6, "0")[:6])
        microseconds *= -1 if sign == "-" else 1
    elif not units:
        raise ValueError(text)
    months = units.get("year", 0) * 12 + units.get("mon", 0)
    return Interval(months, units.get("day", 0), microseconds)


def same_value(a: Value, b: Value, tolerance: Tolerance = ROUNDING) -> bool:
    """As in SQL, 1.50 is 1.5, -0 is 0, NaN is NaN and a date is its midnight."""
    if isinstance(a, Decimal) and isinstance(b, Decimal):
        relative = tolerance.decimal * float(max(abs(a), abs(b)))
        return a == b or float(abs(a - b)) < max(relative, tolerance.decimal_place)
    if isinstance(a, Decimal | float) and isinstance(b, Decimal | float):
        if math.isnan(a) or math.isnan(b):
            return math.isnan(a) and math.isnan(b)
        narrow = isinstance(a, Real) or isinstance(b, Real)
        relative = tolerance.real if narrow else tolerance.double
        return math.isclose(a, b, rel_tol=relative, abs_tol=tolerance.absolute)
    if isinstance(a, Interval) and isinstance(b, Interval):
        return a.span() == b.span() if tolerance.any_equal_interval else a == b
    return type(a) is type(b) and a == b


def same_rows(
    a: Rows, b: Rows, ordered: bool = False, tolerances: Sequence[Tolerance] = ()
) -> bool:
    """Whether two answers have the same rows, as often, and if `ordered` in the same order."""
    if len(a.cells) != len(b.cells) or len(a.kinds) != len(b.kinds):
        return False
    tolerances = tolerances or [ROUNDING] * len(a.kinds)

    def same(x: tuple[Value, ...], y: tuple[Value, ...]) -> bool:
        return all(map(same_value, x, y, tolerances))

    if ordered:
        return a == b or all(map(same, a.values(), b.values()))
    if a.kinds == b.kinds and sorted(a.cells, key=repr) == sorted(b.cells, key=repr):
        return True
    # Sorting pairs most rows. Those that rounding has moved are searched for.
    left, right = (sorted(rows.values(), key=_sort_key) for rows in (a, b))
    unpaired = [(x, y) for x, y in zip(left, right, strict=True) if not same(x, y)]
    rest = [y for _, y in unpaired]
    for x, _ in unpaired:
        match = next((i for i, y in enumerate(rest) if same(x, y)), None)
        if match is None:
            return False
        del rest[match]
    return True


def _sort_key(row: tuple[Value, ...]) -> list[tuple[str, Decimal | float]]:
    def key(value: Value) -> tuple[str, Decimal | float]:
        if isinstance(value, Decimal | float) and not math.isnan(value):
            return "", value
        if isinstance(value, Interval):
            return "", value.span()
        return str(value), 0

    return [key(value) for value in row]
