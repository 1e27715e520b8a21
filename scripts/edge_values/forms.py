"""What is compared: every signature of every shared name, the operators, the casts, and SQL's own syntax."""

import itertools
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from differential.engines import Answer, Engine, Failure
from differential.values import Rows

from . import pools as p
from .pools import TYPES, Pool, quote, words


@dataclass(frozen=True)
class Form:
    """An expression, in which `{0}` and so on are values from `pools`.

    An aggregate or a window takes several rows, whose order is the column `n`. A window has `{partition}` too.
    """

    name: str
    template: str
    pools: tuple[Pool, ...]
    kind: str = "scalar"

    def __str__(self) -> str:
        return self.template.format(*(pool.type for pool in self.pools), partition="")


# Shared names whose results cannot be compared. PostgreSQL's `interval_avg` is a step of its `avg`.
NOT_COMPARED = {"now", "random", "version", "interval_avg"}

_SIGNATURES = """
    SELECT proname, prokind, array_to_string(array(
        SELECT typname FROM unnest(proargtypes) WITH ORDINALITY AS a(oid, place)
        JOIN pg_type USING (oid) ORDER BY place), ' ')
    FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace ORDER BY 1, 3"""
_OPERATORS = """
    SELECT oprname, concat_ws(' ', l.typname, r.typname) FROM pg_operator
    LEFT JOIN pg_type l ON l.oid = oprleft JOIN pg_type r ON r.oid = oprright ORDER BY 1, 2"""

_ARRAYS = {"anyarray", "anycompatiblearray"}
_ELEMENTS = {"anyelement", "anycompatible", "anynonarray", "any"}
_NUMBERS = ("int2", "int4", "int8", "numeric", "float4", "float8")
_SCALARS = tuple(name for name in TYPES if not name.startswith("_"))
_COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")

_SEARCH = {0: p.SUBJECTS, 1: p.REGEXES}
# The pools that take the place of their types', by a parameter's position.
_PARAMETERS: dict[str, dict[int, Pool]] = {
    **{name: {1: p.COUNTS} for name in ("lpad", "rpad", "repeat", "round", "trunc")},
    **{
        name: {0: p.SUBJECTS, 1: p.LIKE_PATTERNS}
        for name in ("~~", "~~*", "!~~", "!~~*")
    },
    **dict.fromkeys(("~", "~*", "!~", "!~*"), _SEARCH),
    "right": {1: p.LENGTHS},
    "chr": {0: p.CODE_POINTS},
    "factorial": {0: words("BIGINT", "-1 0 1 5 20 21 33 34")},
    "encode": {1: p.ENCODINGS},
    "decode": {0: p.ENCODED, 1: p.ENCODINGS},
    "like_escape": {0: p.LIKE_PATTERNS, 1: p.ESCAPES},
    "similar_to_escape": {0: p.SIMILAR_PATTERNS, 1: p.ESCAPES},
    "make_date": {
        0: words("INTEGER", "2024 2023 1 0 9999"),
        1: words("INTEGER", "1 2 12 0 13"),
        2: words("INTEGER", "1 29 31 0 32"),
    },
    "make_time": {
        0: words("INTEGER", "0 23 24 -1"),
        1: words("INTEGER", "0 59 60"),
        2: words("DOUBLE PRECISION", "0 1.5 59 60 -1"),
    },
}

_FRAMES = (
    "",
    "ROWS BETWEEN 1 PRECEDING AND CURRENT ROW",
    "ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING",
)
_OFFSETS = ("0", "1", "2", "-1", "2147483647", "NULL")
_STATISTICS = ("sum", "avg", "corr", "covar", "regr", "stddev", "var")


def required(answer: Answer, sql: str) -> Rows:
    """The rows of a statement that the comparison itself needs."""
    if not isinstance(answer, Failure):
        return answer
    raise RuntimeError(f"{answer}, in {sql[:2000]}")


def _rows(engine: Engine, sql: str) -> list[tuple[str, ...]]:
    answer = engine.run(sql)
    return [tuple(cell or "" for cell in row) for row in required(answer, sql).cells]


def shared_names(postgres: Engine, program: str) -> set[str]:
    """Asks the program itself, since its server adds stand-ins for the catalog functions that clients call."""
    sql = "SELECT routine_name FROM information_schema.routines"
    command = [program, "--device", "off", "--format", "csv"]
    ours = subprocess.check_output(command, input=sql, text=True).split()
    return {row[0] for row in _rows(postgres, _SIGNATURES)}.intersection(ours)


def all_forms(postgres: Engine, shared: set[str]) -> list[Form]:
    forms: list[Form] = []
    for name, kind, signature in _rows(postgres, _SIGNATURES):
        if name in shared - NOT_COMPARED:
            forms += _special(name, signature) or (
                form
                for types in _concrete(signature)
                for form in _calls(name, kind, types)
            )
    for name, signature in _rows(postgres, _OPERATORS):
        for types in _concrete(signature):
            template = f"{{0}} {name} {{1}}" if len(types) == 2 else f"{name} {{0}}"
            forms.append(Form(name, template, _pools(name, types)))
    return list(dict.fromkeys([*forms, *_mixed_numbers(), *_casts(), *_syntax()]))


def _concrete(signature: str) -> Iterator[tuple[str, ...]]:
    """The signature with each choice for its polymorphic types, if we have all of its types."""
    names = signature.split()
    choices: tuple[str, ...] = _SCALARS if _ELEMENTS & {*names} else ("",)
    if _ARRAYS & {*names}:
        choices = ("int4", "float8", "text")
    for choice in choices:
        chosen = dict.fromkeys(_ARRAYS, f"_{choice}") | dict.fromkeys(_ELEMENTS, choice)
        types = tuple(chosen.get(name, name) for name in names)
        if all(name in TYPES for name in types):
            yield types


def _pools(name: str, types: tuple[str, ...]) -> tuple[Pool, ...]:
    own = _PARAMETERS.get(name, {})
    if name.startswith("regexp_"):
        own = {
            place: p.FLAGS if type_name == "text" else p.PLACES
            for place, type_name in enumerate(types)
        } | _SEARCH
        own |= {2: p.REPLACEMENTS} if name == "regexp_replace" else {}
    elif name == "substring" and types[1] == "text":
        own = _SEARCH
        if len(types) == 3:
            own = {0: p.SUBJECTS, 1: p.SIMILAR_PATTERNS, 2: p.ESCAPES}
    elif "~" in name and types[0] != "text":
        own = {}
    usual = TYPES | p.TERMS if name.startswith(_STATISTICS) else TYPES
    return tuple(own.get(place, usual[t]) for place, t in enumerate(types))


def _special(name: str, signature: str) -> list[Form]:
    """The forms of a signature whose types say too little."""
    if name == "convert_from":
        return [Form(name, "convert_from({0}, 'UTF8')", (TYPES["bytea"],))]
    if name == "timezone" and "timestamp" in signature:
        zones = p.ZONES if signature.startswith("text") else p.ZONE_OFFSETS
        return [Form(name, _call(name, 2), (zones, TYPES[signature.split()[1]]))]
    if name == "json_object_keys":
        keys = """json_object_keys('{{"a": 1, "b c": {{"d": 2}}}}')"""
        return [Form(name, keys, ())]
    if name == "generate_series" and signature in ("int4 int4 int4", "int8 int8"):
        bounds = words(TYPES[signature[:4]].type, "0 1 -2 3")
        count = len(signature.split())
        return [Form(name, _call(name, count), (bounds,) * count)]
    if name == "generate_series":
        clocks = Pool("TIMESTAMP", ("2024-01-31", "2024-02-01 12:00:00", "2024-04-30"))
        steps = Pool("INTERVAL", ("1 month", "-700 hours", "0 days"))
        return [Form(name, _call(name, 3), (clocks, clocks, steps))]
    return []


def _call(name: str, count: int) -> str:
    return f"{name}({', '.join(f'{{{place}}}' for place in range(count))})"


def _calls(name: str, kind: str, types: tuple[str, ...]) -> Iterator[Form]:
    pools = _pools(name, types)
    call = _call(name, len(types))
    if kind == "a":
        yield from _aggregates(name, types, pools)
    elif kind == "w":
        yield from _windows(name, types, pools)
    elif name in ("date_part", "date_trunc"):
        zone = ", 'Asia/Kolkata'" * (len(types) - 2)
        for field in p.PARTS if name == "date_part" else p.FIELDS:
            yield Form(name, f"{name}('{field}', {{0}}{zone})", pools[1:2])
    elif name == "date_bin":
        for stride in ("15 minutes", "7 days", "1 month", "0 seconds"):
            origin = f"{pools[1].type} '2001-01-01 00:00:07'"
            call = f"date_bin(INTERVAL '{stride}', {{0}}, {origin})"
            yield Form(name, call, pools[1:2])
    elif name == "to_char":
        for pattern in ("990.99",) if types[0] in _NUMBERS else p.TIME_PATTERNS:
            yield Form(name, f"to_char({{0}}, {quote(pattern)})", pools[:1])
    elif name in ("to_date", "to_timestamp") and len(types) == 2:
        yield Form(name, f"{name}({{0}}, 'YYYY-MM-DD HH24:MI:SS')", (p.DATED,))
    elif name == "position":
        yield Form(name, "position({0} IN {1})", pools)
    elif name == "overlay":
        length = " FOR {3}" * (len(types) - 3)
        yield Form(name, f"overlay({{0}} PLACING {{1}} FROM {{2}}{length})", pools)
    elif name in ("concat", "concat_ws"):
        for last in (pools[-1], TYPES["_float8"]):
            yield Form(name, _call(name, 3), (TYPES["text"], last, last))
    else:
        yield Form(name, call, pools)


def _aggregates(
    name: str, types: tuple[str, ...], pools: tuple[Pool, ...]
) -> Iterator[Form]:
    if name in ("rank", "dense_rank", "percent_rank", "cume_dist"):
        call = f"{name}(1) WITHIN GROUP (ORDER BY {{0}})"
        yield Form(name, call, (TYPES["int4"],), "aggregate")
        return
    if name == "percentile_cont":
        fractions = ("0", "0.3", "1", "1.5", "NULL")
        values = p.TERMS.get(types[1], pools[1])
        for fraction in fractions if types[0] == "float8" else ("ARRAY[0.5]",):
            call = f"{name}({fraction}) WITHIN GROUP (ORDER BY {{0}})"
            yield Form(name, call, (values,), "aggregate")
        return
    if types == ("_float8",):
        pools = (p.FLOAT_ARRAYS,)
    arguments = _call("", len(types))[1:-1] or "*"
    if name == "string_agg":
        yield Form(name, f"{name}({arguments} ORDER BY n)", pools, "aggregate")
        arguments, pools = f"{{0}}, CAST(',' AS {pools[0].type})", pools[:1]
    order = " ORDER BY n DESC" * (name in ("string_agg", "array_agg"))
    # The server sends an array of arrays as JSON.
    cast = "::TEXT" * (name == "array_agg" and types[0].startswith("_"))
    yield Form(name, f"{name}({arguments}{order}){cast}", pools, "aggregate")
    # Which of two equal values stays, 0 or -0, 1 day or 24 hours, is not defined.
    if len(pools) == 1 and not (order and types[0].endswith(("4", "8", "interval"))):
        yield Form(name, f"{name}(DISTINCT {arguments}){cast}", pools, "aggregate")
    for frame in _FRAMES:
        call = f"{name}({arguments}) OVER ({{partition}} ORDER BY n {frame}){cast}"
        yield Form(name, call, pools, "window")


def _windows(
    name: str, types: tuple[str, ...], pools: tuple[Pool, ...]
) -> Iterator[Form]:
    def form(arguments: str, *own: Pool, order: str = "n") -> Form:
        call = f"{name}({arguments}) OVER ({{partition}} ORDER BY {order})"
        return Form(name, call, own, "window")

    if not types:
        ties = ", n" * (name == "row_number")
        for key in _SCALARS:
            yield form("", TYPES[key], order="{0}" + ties)
    elif name == "ntile":
        yield from (form(count, TYPES["bool"]) for count in _OFFSETS)
    elif len(types) == 1:
        frames = _FRAMES if name.endswith("_value") else ("",)
        yield from (form("{0}", pools[0], order=f"n {frame}") for frame in frames)
    elif types[0] in ("int4", "text"):
        for offset in _OFFSETS:
            for default in ("", f", {pools[0].sql(3)}")[len(types) - 2 :][:1]:
                yield form(f"{{0}}, {offset}{default}", pools[0])
        yield form("{0}, {1}", pools[0], p.PLACES)
    elif len(types) == 3 and types[0] in _NUMBERS:
        yield form("{0}, 1, 0.5", pools[0])
        yield form("{0}, 1, {0}", pools[0])


def _mixed_numbers() -> Iterator[Form]:
    """The pairs for which PostgreSQL has no operator, but casts one side."""
    for a, b in itertools.permutations(("int4", "int8", "numeric", "float8"), 2):
        if not (a.startswith("int") and b.startswith("int")):
            for name in ("+", "*", "/", "=", "<"):
                yield Form(name, f"{{0}} {name} {{1}}", (TYPES[a], TYPES[b]))


def _casts() -> Iterator[Form]:
    clocks = ("date", "time", "timestamp", "timestamptz")
    languages = dict.fromkeys(_NUMBERS, "number") | dict.fromkeys(clocks, "clock")
    for source, target in itertools.permutations(TYPES, 2):
        pool = TYPES[source]
        if source == "text":
            pool = p.READABLE.get(languages.get(target, target), p.READABLE["array"])
        yield Form("CAST", f"CAST({{0}} AS {TYPES[target].type})", (pool,))
    # A `CHAR(n)` has no padding, which shows only if it is printed.
    for limited in ("VARCHAR(2)", "CHARACTER VARYING(1)", "CHAR(3)", "CHAR"):
        for source in ("text", "int4", "bool"):
            yield Form("CAST", f"CAST({{0}} AS {limited}) || '|'", (TYPES[source],))
    yield Form("CAST", "CAST({0} AS DECIMAL(5,1))", (TYPES["numeric"],))


def _syntax() -> Iterator[Form]:
    def form(name: str, template: str, *types: str) -> Form:
        return Form(name, template, tuple(TYPES[t] for t in types))

    for t in TYPES:
        # Which of two equal intervals these give is not defined.
        for name in ("coalesce", "nullif", "greatest", "least")[: 4 - 2 * ("erv" in t)]:
            yield form(name, _call(name, 2), t, t)
        yield form("IS", "{0} IS DISTINCT FROM {1}", t, t)
        yield form("IN", "{0} NOT IN ({1}, {2})", t, t, t)
        yield form("BETWEEN", "{0} BETWEEN {1} AND {2}", t, t, t)
        yield form("CASE", "CASE {0} WHEN {1} THEN 1 ELSE 0 END", t, t)
    for template in ("{0} AND {1}", "{0} OR {1}", "(NOT {0}) IS UNKNOWN = {1}"):
        yield form("logic", template, "bool", "bool")
    for test in ("TRUE", "NOT TRUE", "FALSE", "NOT FALSE", "NOT NULL"):
        yield form("IS", f"{{0}} IS {test}", "bool")
    for t in _NUMBERS:
        yield form("quoted", "{0} < '10'", t)
        yield form("quoted", "CASE WHEN {0} > 1 THEN {0} ELSE '01' END", t)
        yield form("quoted", "coalesce({0}, '01')", t)
    yield form("quoted", "{0} = 'yes'", "bool")
    yield form("quoted", "{0} || '\\x00' = '\\x6100'", "bytea")
    yield form("quoted", "{0} || '{{1}}' || NULL = '{{1,1}}'", "_int4")
    yield form("quoted", "{0} = ANY('{{1,NULL}}')", "int4")
    for t in ("int4", "float8", "text"):
        for op, quantifier in itertools.product(_COMPARISONS, ("ANY", "ALL")):
            yield form(quantifier, f"{{0}} {op} {quantifier}({{1}})", t, f"_{t}")
    yield form("[]", "({0})[{1}]", "_int4", "int4")
    for bounds in ("{1}:{2}", ":{1}", "{2}:"):
        yield form("[]", f"({{0}})[{bounds}]", "_text", "int4", "int4")
    fields = (words("INTEGER", "1 2"),) * 4
    for op in (*_COMPARISONS, "IS DISTINCT FROM", "IS NOT DISTINCT FROM"):
        yield Form("ROW", f"({{0}}, {{1}}) {op} ({{2}}, {{3}})", fields)
    yield Form("ROW", "({0}, {1}) NOT IN (({2}, {3}), (2, 2))", fields)
    yield Form("ROW", "ROW({0}, {1}) BETWEEN ({2}, 2) AND (2, {3})", fields)
    yield Form("ROW", "({0}, {1}) IS NULL OR ({2}, {3}) IS NOT NULL", fields)
    for name, patterns in (
        ("LIKE", p.LIKE_PATTERNS),
        ("NOT ILIKE", p.LIKE_PATTERNS),
        ("SIMILAR TO", p.SIMILAR_PATTERNS),
        ("NOT SIMILAR TO", p.SIMILAR_PATTERNS),
    ):
        for escape in ("", " ESCAPE '#'", " ESCAPE ''"):
            yield Form(name, f"{{0}} {name} {{1}}{escape}", (p.SUBJECTS, patterns))
    yield Form("~", "({0} ~ {1})", (p.texts("aa"), p.UNSUPPORTED_REGEXES))
    for side in ("LEADING", "TRAILING", "BOTH"):
        yield form("trim", f"trim({side} {{1}} FROM {{0}})", "text", "text")
    for t in ("date", "timestamp", "interval"):
        for field in ("second", "epoch", "year"):
            yield form("extract", f"extract({field} FROM {{0}})", t)
    for t in ("timestamp", "timestamptz"):
        yield form("AT TIME ZONE", "{0} AT TIME ZONE 'America/New_York'", t)
