"""Random queries over the table of edge values, `t`.

Each has one right answer, to the bit. So every order is total, and floats are summed only where the sum
is exact.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

from .edges import ROWS, TYPES
from .expressions import Expressions

FIXED_WIDTH = tuple(kind.prefix for kind in TYPES)
KEYS = (*FIXED_WIDTH, "str", "str", "dict")
EXACT_KEYS = tuple(prefix for prefix in KEYS if prefix not in ("f32", "f64"))


@dataclass(frozen=True)
class Query:
    kind: str
    sql: str
    is_ordered: bool
    # If so, it computes one row, so that only one error is right.
    may_fail: bool


def _long_sum(g: Expressions) -> str:
    """Of terms that are long, but leave room for the sum of a million."""
    integer = f"{g.column('i64', 'u64')} / 1048576"
    decimal = f"TRY_CAST({g.column('big')} AS DECIMAL(32, 6))"
    return f"sum({g.pick(integer, integer, decimal)})"


def query(seed: int, number: int) -> Query:
    """It depends on no other query, so that one can be run alone."""
    make = KINDS[number % len(KINDS)]
    generator = Expressions(Random(f"{seed}:{number}"))
    sql = make(generator)
    return Query(make.__name__, sql, make in (top_k, sort), generator.may_fail)


def _items(expressions: Iterable[str]) -> str:
    return ", ".join(f"{sql} AS c{n}" for n, sql in enumerate(expressions))


def _expressions(g: Expressions, count: int) -> str:
    return _items(g.expression(g.any_type(), 3) for _ in range(count))


def _direction(g: Expressions) -> str:
    return g.pick("", "", " DESC", " NULLS FIRST", " DESC NULLS LAST")


def projection(g: Expressions) -> str:
    return f"SELECT id, {_expressions(g, 5)} FROM t"


def selection(g: Expressions) -> str:
    return f"SELECT id, {_expressions(g, 2)} FROM t WHERE {g.condition(3)}"


def failure(g: Expressions) -> str:
    g.may_fail = True
    return f"SELECT id, {_expressions(g, 5)} FROM t WHERE id % {ROWS} = {g.rng.randrange(ROWS)}"


def _aggregate_call(g: Expressions) -> str:
    call = g.pick(
        "count(*)",
        f"count({g.pick('', 'DISTINCT ')}{g.column(*EXACT_KEYS)})",
        f"bool_{g.pick('and', 'or')}({g.condition(1)})",
        f"{g.pick('sum(', 'avg(', 'sum(DISTINCT ')}{g.column('i16', 'u8', 'dec')})",
        _long_sum(g),
        f"min({g.expression(g.any_type(), 2)})",
        f"max({g.expression(g.any_type(), 2)})",
    )
    return call + g.pick("", "", " FILTER (WHERE bool_b)", " FILTER (WHERE id < 700)")


def aggregate(g: Expressions) -> str:
    return f"SELECT {_items(_aggregate_call(g) for _ in range(4))} FROM t WHERE {g.condition(2)}"


def group(g: Expressions) -> str:
    keys = [
        g.pick(
            g.column(*KEYS), g.column(*KEYS), g.text(), g.expression(g.any_type(), 1)
        )
        for _ in range(g.rng.randint(1, 3))
    ]
    calls = [_aggregate_call(g) for _ in range(g.rng.randint(1, 4))]
    positions = ", ".join(str(n + 1) for n in range(len(keys)))
    return f"SELECT {_items(keys + calls)} FROM t WHERE id % 7 > 0 GROUP BY {positions}"


def _side(g: Expressions) -> str:
    """Either side of a join may be the smaller, or be empty."""
    limit = g.rng.choice([0, 30, 200, ROWS, ROWS, ROWS, ROWS])
    return f"(SELECT * FROM t WHERE id % {g.pick('3', '5', '11')} = 1 AND id % 2 + id < {limit})"


def _join_condition(g: Expressions) -> str:
    equal = g.pick("=", "=", "=", "IS NOT DISTINCT FROM")
    terms = []
    for _ in range(g.rng.choice([1, 1, 2])):
        key = g.pick(*KEYS)
        same_type = f"(l.{g.column(key)} {equal} r.{g.column(key)})"
        terms.append(g.pick(same_type, same_type, f"(l.id % 40 {equal} r.i8_b)"))
    if g.rng.random() < 0.5:
        terms.append(
            g.pick(
                "l.i16_b < r.i16_c",
                "(l.bool_b OR r.str_b LIKE '%a%')",
                "l.dec_a + r.dec_b > 0",
            )
        )
    return " AND ".join(terms)


def join(g: Expressions) -> str:
    left, right, on = f"{_side(g)} l", f"{_side(g)} r", _join_condition(g)
    kept, added, key = (
        f"l.{g.column(*KEYS)}",
        f"r.{g.column(*KEYS)}",
        g.column(*EXACT_KEYS),
    )
    negation = g.pick("", "NOT ")
    exists = f"{negation}EXISTS (SELECT 1 FROM {right} WHERE {on})"
    joined = f"{left} {g.pick('INNER', 'INNER', 'LEFT', 'RIGHT', 'FULL')} JOIN {right} ON {on}"
    pairs = f"SELECT {_items(['l.id', 'r.id', kept, added, 'l.i32_b::BIGINT + r.i32_c'])} FROM {joined}"
    return g.pick(
        pairs,
        pairs,
        pairs,
        f"SELECT {_items([kept, added, 'count(*)', 'sum(r.dec_b)', 'max(l.id)'])} FROM {joined} GROUP BY 1, 2",
        f"SELECT l.id, {kept} FROM {left} WHERE {exists}",
        f"SELECT l.id, {kept} FROM {left} WHERE l.bool_c OR {exists}",
        f"SELECT l.id FROM {left} WHERE {key} {negation}IN (SELECT {key} FROM {right})",
    )


def top_k(g: Expressions) -> str:
    key = g.column(*FIXED_WIDTH)
    limit, offset = g.pick("1", "3", "40", "400", "2000"), g.pick("0", "0", "5", "1499")
    return f"SELECT id, {key}, str_b FROM t ORDER BY {key}{_direction(g)}, id LIMIT {limit} OFFSET {offset}"


def sort(g: Expressions) -> str:
    computed = ("i16_b % 7", "upper(str_b)", "id % 2 = 0", "-f64_b")
    keys = (
        (g.pick(*computed) if g.rng.random() < 0.15 else g.column(*KEYS))
        + _direction(g)
        for _ in range(g.rng.randint(1, 4))
    )
    return f"SELECT id, {g.column(*KEYS)} FROM t ORDER BY {', '.join(keys)}, id"


def _frame(g: Expressions, units: str, distances: tuple[str, ...]) -> str:
    bounds = [
        "UNBOUNDED PRECEDING",
        *(f"{distance} PRECEDING" for distance in reversed(distances)),
        "CURRENT ROW",
        *(f"{distance} FOLLOWING" for distance in distances),
        "UNBOUNDED FOLLOWING",
    ]
    start = g.rng.randrange(len(bounds) - 1)
    return f"{units} BETWEEN {bounds[start]} AND {g.pick(*bounds[max(start, 1) :])}"


def _window_call(g: Expressions, has_ties: bool) -> str:
    """With ties, only functions that give all tied rows one value."""
    column, nulls = g.column(*FIXED_WIDTH, "str"), g.pick("", " IGNORE NULLS")
    odd = "CASE id % 211 WHEN 7 THEN 'inf'::DOUBLE WHEN 90 THEN 'nan'::DOUBLE ELSE i16_b END"
    calls = [
        g.pick("rank()", "dense_rank()", "percent_rank()", "cume_dist()"),
        f"{g.pick('min', 'max')}({column})",
        f"count({g.pick('*', column)})",
        g.pick(f"sum({g.column('i8', 'dec')})", _long_sum(g)),
        f"{g.pick('sum', 'avg')}({g.pick('i16_b::DOUBLE', odd, 'dec_c')})",
    ]
    if not has_ties:
        calls += [
            g.pick("row_number()", "ntile(7)", "ntile(5000)"),
            f"{g.pick('lag', 'lead')}({column}, {g.pick('1', '2', '90', '-3')}){nulls}",
            f"{g.pick('first', 'last')}_value({column}){nulls}",
        ]
    return g.pick(*calls)


def window(g: Expressions) -> str:
    few = g.column("bool", "str", "dict", "i8", "f32")
    keys = g.pick("", few, few, "id / 400", "id", f"bool_b, {g.column(*KEYS)}")
    units = g.pick("ROWS", "ROWS", "GROUPS", "RANGE")
    key, distances = g.column(*KEYS), ("1", "3", "150")
    if units == "RANGE":
        key, distances = g.rng.choice(
            [
                (g.column("i8", "u8", "i16", "i64", "u64"), ("0", "2", "100")),
                (g.column("f32", "f64", "dec", "big"), ("0", "1.5", "100")),
                (
                    "DATE '2024-01-20' + i8_b",
                    ("INTERVAL '0' DAY", "INTERVAL '3' DAY", "INTERVAL '1' MONTH"),
                ),
            ]
        )
    over = f"{keys and 'PARTITION BY '}{keys} ORDER BY {key}{_direction(g)}".strip()
    over += ", id" if units == "ROWS" else ""
    if g.rng.random() < 0.15:
        ranking = "row_number" if units == "ROWS" else g.pick("rank", "dense_rank")
        return f"SELECT id, {ranking}() OVER ({over}) AS n FROM t QUALIFY n <= {g.pick('1', '3', '40')}"
    calls = (
        f"{_window_call(g, units != 'ROWS')} OVER ({over} {_frame(g, units, distances)})"
        for _ in range(g.rng.randint(1, 3))
    )
    return f"SELECT id, {_items(calls)} FROM t"


KINDS: tuple[Callable[[Expressions], str], ...] = (
    projection,
    selection,
    aggregate,
    group,
    join,
    top_k,
    sort,
    window,
    failure,
)
