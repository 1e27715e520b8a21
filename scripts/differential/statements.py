"""Draws a whole statement for a database."""

from dataclasses import replace
from random import Random

from .database import TARGET, Database
from .expressions import Scope
from .queries import Queries
from .tree import (
    DATETIMES,
    NUMBERS,
    Delete,
    Derived,
    Field,
    Insert,
    Item,
    Leeway,
    Named,
    Query,
    Read,
    Sampled,
    Select,
    SetOperation,
    Statement,
    Type,
    Update,
    View,
    With,
)

_SAMPLED = tuple(
    f"SELECT count(*) FILTER (WHERE NOT ({condition})) AS n FROM ({inner}) AS sample WHERE {condition}"
    for condition, inner in (
        ("kept", "SELECT random() < 0.5 AS kept FROM {source}"),
        (
            "kept",
            "SELECT random() < 0.5 AS kept, count(*) AS n FROM {source} GROUP BY 1",
        ),
        ("v < 0.5", "SELECT random() AS v FROM {source} UNION ALL SELECT 0.25"),
        ("v < 0.5", "SELECT DISTINCT random() AS v FROM {source}"),
        (
            "v < 0.5",
            "SELECT v, count(*) OVER (PARTITION BY v) AS n FROM (SELECT random() AS v FROM {source}) AS drawn",
        ),
    )
)


def draw_statement(random: Random, database: Database) -> Statement:
    tables = [
        Named(table.name, table.name, table.fields(), is_table=True)
        for table in database.tables
        if table.name != TARGET
    ]
    draw = Queries(random, database.extreme_share, tables)
    draw.queries_left = random.choices((0, 1, 2, 3, 4), (22, 42, 22, 10, 4))[0]
    kind = random.choices(("query", "views", "change", "sample"), (88, 4, 7, 1))[0]
    if kind == "change":
        return _change(draw, tables[0])
    if kind == "sample":
        return Read(Sampled(random.choice(_SAMPLED), draw.source(())))
    views = []
    for _ in range(random.choice((1, 2, 2)) if kind == "views" else 0):
        view = View(
            draw.fresh_name("v"), draw.query(None, (), Leeway.EQUAL), draw.chance(0.4)
        )
        draw.define(view.name, view.query)
        views.append(view)
    query = draw.query(None, (), Leeway.SUMMED)
    return Read(_with_fewer_aliases(random, query), tuple(views))


def _with_fewer_aliases(random: Random, query: Query) -> Query:
    """Nothing reads the names of a statement's own results, and people often give none."""
    match query:
        case Select(items) if random.random() < 0.4:
            bare = (replace(item, has_alias=random.random() < 0.2) for item in items)
            return replace(query, items=tuple(bare))
        case SetOperation(_, left, right):
            left, right = (_with_fewer_aliases(random, q) for q in (left, right))
            return replace(query, left=left, right=right)
        case With(_, _, body):
            return replace(query, body=_with_fewer_aliases(random, body))
    return query


def _change(draw: Queries, original: Named) -> Statement:
    random = draw.random
    target = replace(original, name=TARGET, alias=TARGET)
    draw.tables.append(target)
    scope = Scope(target.columns())
    fields = random.sample(target.fields[1:], random.choice((1, 2, 3)))
    types = [_assignable(draw, field) for field in fields]
    names = [field.name for field in fields]
    kind = random.choice(("insert", "update", "delete"))
    if kind == "insert" and draw.chance(0.4):
        return Insert(target, original.name, draw.values(types, names))
    if kind == "insert":
        query = draw.query(types, (), Leeway.EQUAL)
        if not isinstance(query, Select) or query.order:
            derived = Derived(query, draw.fresh_name("a"))
            query = Select(
                tuple(Item(c.name, c, c.leeway) for c in derived.columns()), derived
            )
        items = tuple(
            replace(item, name=name)
            for item, name in zip(query.items, names, strict=True)
        )
        return Insert(target, original.name, replace(query, items=items))
    where = draw.condition(scope) if draw.chance(0.9) else None
    if kind == "delete":
        return Delete(target, original.name, where)
    exprs = [draw.expr(type, scope, draw.any_depth()) for type in types]
    assignments = tuple(Item(n, e, e.leeway) for n, e in zip(names, exprs, strict=True))
    return Update(target, original.name, assignments, where)


def _assignable(draw: Queries, field: Field) -> Type:
    """The column's type, or one that an assignment casts to it."""
    for family in (NUMBERS, DATETIMES):
        if field.type in family and draw.chance(0.3):
            return draw.random.choice(family)
    return field.type
