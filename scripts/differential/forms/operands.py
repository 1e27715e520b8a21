"""Short names for types, and the pairs of types that an operator may be given."""

from ..tree import DATETIMES, INTEGERS, NUMBERS, Leeway, Type

SMALLINT, INT, BIGINT, DECIMAL, REAL, DOUBLE = NUMBERS
DATE, TIMESTAMP, TIMESTAMPTZ = DATETIMES
BOOLEAN, TEXT, TIME, INTERVAL = Type.BOOLEAN, Type.TEXT, Type.TIME, Type.INTERVAL
NONE, EQUAL, ROUNDED, SUMMED = Leeway
STAMPS = (TIMESTAMP, TIMESTAMPTZ)

COMPARISONS = ("=", "=", "<>", "<", "<=", ">", ">=")
# The types that become each type where both meet, as in a CASE or a UNION.
NARROWER = {
    INT: (SMALLINT,),
    BIGINT: (SMALLINT, INT),
    DECIMAL: INTEGERS,
    DOUBLE: (INT, BIGINT, DECIMAL, REAL),
    TIMESTAMP: (DATE,),
    TIMESTAMPTZ: (DATE, TIMESTAMP),
}
_MIXED = [(wide, narrow) for wide, types in NARROWER.items() for narrow in types]
# Each result type, with the types of two operands. Half of the pairs are of one type.
PAIRS = (
    [(t, (t, t)) for t in (*Type, INT, INT, TEXT, DECIMAL) for _ in range(2)]
    + [(wide, (wide, narrow)) for wide, narrow in _MIXED]
    + [(wide, (narrow, wide)) for wide, narrow in _MIXED]
)
