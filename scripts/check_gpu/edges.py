"""The table that random queries read: every type, with its edge values and with NULLs."""

import math
import struct
from dataclasses import dataclass
from decimal import Decimal
from random import Random

import pyarrow as pa

ROWS = 1500

WORDS = ("", "a", "b", " Ab ", "é%", "twelve bytes", "thirteen bytes", "thirteen bytez")


@dataclass(frozen=True)
class SqlType:
    # Of its columns' names.
    prefix: str
    sql: str
    arrow: pa.DataType


BOOL = SqlType("bool", "BOOLEAN", pa.bool_())
I64 = SqlType("i64", "BIGINT", pa.int64())
F64 = SqlType("f64", "DOUBLE", pa.float64())
DECIMAL = SqlType("dec", "DECIMAL(12, 2)", pa.decimal128(12, 2))
DATE = SqlType("day", "DATE", pa.date32())
TIMES = (
    SqlType("time", "TIMESTAMP(9)", pa.timestamp("ns")),
    SqlType("micros", "TIMESTAMP(6)", pa.timestamp("us")),
)
NUMBERS = (
    BOOL,
    SqlType("i8", "TINYINT", pa.int8()),
    SqlType("i16", "SMALLINT", pa.int16()),
    SqlType("i32", "INT", pa.int32()),
    I64,
    SqlType("u8", "TINYINT UNSIGNED", pa.uint8()),
    SqlType("u16", "SMALLINT UNSIGNED", pa.uint16()),
    SqlType("u32", "INT UNSIGNED", pa.uint32()),
    SqlType("u64", "BIGINT UNSIGNED", pa.uint64()),
    SqlType("f32", "REAL", pa.float32()),
    F64,
    DECIMAL,
    SqlType("big", "DECIMAL(38, 6)", pa.decimal128(38, 6)),
)
TYPES = (*NUMBERS, DATE, *TIMES)

Value = int | float | Decimal


def _range(arrow: pa.DataType) -> tuple[int, int]:
    """Of the integer that holds a value."""
    if pa.types.is_decimal(arrow):
        return 1 - 10**arrow.precision, 10**arrow.precision - 1
    if pa.types.is_unsigned_integer(arrow):
        return 0, 2**arrow.bit_width - 1
    return -(2 ** (arrow.bit_width - 1)), 2 ** (arrow.bit_width - 1) - 1


def _typed(arrow: pa.DataType, number: int) -> Value:
    return Decimal(f"{number}e-{arrow.scale}") if pa.types.is_decimal(arrow) else number


def edge_values(arrow: pa.DataType) -> list[Value]:
    if pa.types.is_boolean(arrow):
        return [False, True]
    if pa.types.is_floating(arrow):
        # The least subnormal, the least normal and the greatest number.
        extremes = {
            32: (2.0**-149, 2.0**-126, 3.4028234663852886e38),
            64: (5e-324, 2.0**-1022, 1.7976931348623157e308),
        }[arrow.bit_width]
        halves = (0.49999999999999994, 0.5, 1.5, 2.5)
        limits = (2.0**bits for bits in (7, 24, 31, 32, 53, 63, 64))
        sizes = (
            0.0,
            0.1,
            1.0,
            math.pi,
            710.0,
            1e22,
            math.inf,
            math.nan,
            *halves,
            *extremes,
            *limits,
        )
        return [size * sign for size in sizes for sign in (1, -1)]
    least, greatest = _range(arrow)
    near = [
        2**bits + step
        for bits in (3, 4, 5, 6, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1)
    ]
    numbers = [
        0,
        1,
        -1,
        2,
        -2,
        3,
        -7,
        10,
        100,
        least,
        least + 1,
        greatest - 1,
        greatest,
        *near,
    ]
    return [_typed(arrow, number) for number in numbers if least <= number <= greatest]


def random_value(rng: Random, arrow: pa.DataType) -> Value:
    """An edge value, a small one that other rows have too, or one of any size."""
    kind = rng.randrange(4)
    if kind == 0 or pa.types.is_boolean(arrow):
        return rng.choice(edge_values(arrow))
    if pa.types.is_floating(arrow):
        if kind == 1:
            return rng.randint(-40, 40) / 4
        if kind == 2:
            return rng.uniform(-1, 1) * 10.0 ** rng.randint(-3, 6)
        form = "f" if arrow.bit_width == 32 else "d"
        return float(struct.unpack(form, rng.randbytes(arrow.bit_width // 8))[0])
    least, greatest = _range(arrow)
    size = 20 if kind == 1 else 2 ** rng.randint(1, greatest.bit_length())
    return _typed(arrow, rng.randint(max(least, -size), min(greatest, size)))


def table(seed: int) -> pa.Table:
    """An `id`, and three columns of each type.

    The first has every edge value and no NULL, the second has NULLs throughout, and the third has them
    only late, so that a pipeline changes its kernel as it runs.
    """
    rng = Random(seed)
    columns = {"id": pa.array(range(ROWS))}
    for suffix, nulls_from in (("a", ROWS), ("b", 0), ("c", ROWS - 300)):

        def nulls(first: int = nulls_from) -> pa.Array:
            return pa.array(
                [row >= first and rng.random() < 0.2 for row in range(ROWS)]
            )

        for kind in TYPES:
            values = edge_values(kind.arrow) if suffix == "a" else []
            values += [random_value(rng, kind.arrow) for _ in range(ROWS - len(values))]
            columns[f"{kind.prefix}_{suffix}"] = pa.array(
                values, kind.arrow, mask=nulls()
            )
        for prefix in ("str", "dict"):
            words = pa.array(rng.choices(WORDS, k=ROWS), mask=nulls())
            columns[f"{prefix}_{suffix}"] = (
                words.dictionary_encode() if prefix == "dict" else words
            )
    return pa.table(columns)
