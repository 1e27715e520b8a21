"""The statements that are one step simpler than a given one.

Each keeps its types, and gives no value more leeway. The few that break a rule of scope are left for
PostgreSQL to reject.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from . import samples
from .tree import (
    Aggregate,
    Call,
    Change,
    Column,
    Delete,
    Derived,
    Expr,
    Grouping,
    Join,
    Literal,
    N,
    Named,
    Node,
    Order,
    Query,
    Read,
    Select,
    SetOperation,
    SortKey,
    Source,
    Statement,
    Subquery,
    Update,
    Values,
    View,
    Window,
    With,
    rewrite,
    walk,
)

T = TypeVar("T")


def simpler_statements(statement: Statement) -> Iterator[Statement]:
    """The largest steps come first. Equal nodes change together, as a group's key and its uses must."""
    nodes = list(dict.fromkeys(walk(statement)))
    views = statement.views if isinstance(statement, Read) else ()
    for node in nodes:
        if isinstance(node, Select | SetOperation | With):
            read = Read(node, views)
            if isinstance(statement, Change):
                read = _renamed(read, statement.target.name, statement.original)
            yield _without_dangling_columns(read)
    for node in sorted(nodes, key=lambda node: isinstance(node, Expr)):
        for simpler in _simpler(node):
            yield _without_dangling_columns(_substitute(statement, node, simpler))


def _substitute(root: Statement, old: Node, new: Node) -> Statement:
    return rewrite(root, lambda node: new if node == old else None)


def _renamed(root: N, old: str, new: str) -> N:
    return rewrite(
        root,
        lambda n: (
            replace(n, name=new) if isinstance(n, Named) and n.name == old else None
        ),
    )


def _without_dangling_columns(statement: Statement) -> Statement:
    """Puts literals in the place of columns whose source has gone."""
    known = {c for n in walk(statement) if isinstance(n, Source) for c in n.columns()}
    return rewrite(
        statement,
        lambda n: (
            samples.simplest(n.type)
            if isinstance(n, Column) and n not in known
            else None
        ),
    )


def _each_dropped(parts: tuple[T, ...], least: int = 0) -> Iterator[tuple[T, ...]]:
    for index in range(len(parts) if len(parts) > least else 0):
        yield parts[:index] + parts[index + 1 :]


def _simpler(node: Node) -> Iterator[Node]:
    match node:
        case Expr():
            yield from _simpler_exprs(node)
        case Query():
            yield from _simpler_queries(node)
        case Join(kind, left, right, on, using):
            yield from (left, right)
            yield Join("CROSS JOIN", left, right)
            if kind != "JOIN" and (on or using):
                yield replace(node, kind="JOIN")
        case Derived(query, alias, is_lateral):
            if isinstance(query, Select) and isinstance(query.source, Named):
                yield replace(query.source, alias=alias)
            if is_lateral:
                yield Derived(query, alias)
        case Grouping(keys):
            yield Grouping(keys)
            yield from (replace(node, keys=k) for k in _each_dropped(keys, 1))
        case Order(keys):
            yield from (replace(node, limit=None), replace(node, offset=None))
            yield from (replace(node, keys=k) for k in _each_dropped(keys))
        case Window(partition, order):
            yield replace(node, frame="")
            yield from (replace(node, partition=p) for p in _each_dropped(partition))
            yield from (replace(node, order=o) for o in _each_dropped(order))
        case SortKey(key):
            yield SortKey(key)
        case View(name, query):
            yield View(name, query)
        case Read(query, views):
            yield from (Read(query, v) for v in _each_dropped(views))
            for view in views:
                others = tuple(v for v in views if v is not view)
                yield _inlined(Read(query, others), view.name, view.query)
        case Change():
            yield from _simpler_changes(node)


def _simpler_changes(change: Change) -> Iterator[Node]:
    if isinstance(change, Update | Delete):
        yield replace(change, where=None)
    if isinstance(change, Update):
        for assignments in _each_dropped(change.assignments, 1):
            yield replace(change, assignments=assignments)


def _simpler_exprs(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, Literal):
        yield samples.simplest(expr.type)
        return
    for part in walk(tuple(vars(expr).values())):
        if (
            isinstance(part, Expr)
            and part.type is expr.type
            and part.leeway <= expr.leeway
        ):
            yield part
    yield samples.simplest(expr.type)
    if isinstance(expr, Column):
        return
    yield samples.literal(expr.type, samples.ORDINARY[expr.type][1])
    yield samples.literal(expr.type, None)
    if isinstance(expr, Call):
        count = len(expr.form.parameters)
        for more in _each_dropped(expr.args[count:]):
            yield replace(expr, args=expr.args[:count] + more)
    if isinstance(expr, Aggregate):
        yield from (replace(expr, filter=None), replace(expr, is_distinct=False))


def _simpler_queries(query: Query) -> Iterator[Query]:
    match query:
        case With(name, definition, body):
            yield _inlined(body, name, definition)
        case SetOperation(_, left, right):
            yield from (left, right, replace(query, order=None))
            for index in range(len(query.outputs())):
                if narrower := _without_output(query, index):
                    yield narrower
        case Values(items, rows):
            yield from (Values(items, fewer) for fewer in _each_dropped(rows))
            if rows:
                first = (
                    replace(i, expr=e) for i, e in zip(items, rows[0], strict=True)
                )
                yield Values(tuple(first), rows[1:])
            for index in range(len(items)):
                if narrower := _without_output(query, index):
                    yield narrower
        case Select():
            yield from _simpler_selects(query)


def _simpler_selects(select: Select) -> Iterator[Query]:
    for index in range(len(select.items)):
        if narrower := _without_output(select, index):
            yield narrower
    yield replace(select, where=None)
    yield replace(select, having=None)
    yield replace(select, order=None, distinct_on=0)
    yield replace(select, is_distinct=False, distinct_on=0)
    yield replace(select, grouping=None, having=None)
    yield replace(select, source=None)
    # A part of an output may show the difference, whatever its type.
    parts = [(item, e) for item in select.items for e in _operands(item.expr)]
    parts += [(select.items[0], e) for e in (select.where, select.having) if e]
    for item, part in parts:
        alone = replace(item, expr=part, leeway=max(item.leeway, part.leeway))
        where = None if part is select.where else select.where
        having = None if part is select.having else select.having
        yield replace(select, items=(alone,), where=where, having=having)


def _operands(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Call | Aggregate | Subquery) else ()


def _without_output(query: Query, index: int) -> Query | None:
    outputs = query.outputs()
    if len(outputs) <= max(index, 1):
        return None

    def cut(parts: tuple[T, ...]) -> tuple[T, ...]:
        return parts[:index] + parts[index + 1 :]

    def unsorted(order: Order | None) -> Order | None:
        keys = [k for k in order.keys if k.key != outputs[index].name] if order else []
        return order and replace(order, keys=tuple(keys))

    match query:
        case Select(items):
            return replace(query, items=cut(items), order=unsorted(query.order))
        case Values(items, rows):
            return Values(cut(items), tuple(map(cut, rows)))
        case With(name, definition, body):
            narrower = _without_output(body, index)
            return narrower and With(name, definition, narrower)
        case SetOperation(operator, left, right, order):
            a, b = _without_output(left, index), _without_output(right, index)
            return SetOperation(operator, a, b, unsorted(order)) if a and b else None
    return None


def _inlined(root: N, name: str, definition: Query) -> N:
    return rewrite(
        root,
        lambda n: (
            Derived(definition, n.alias)
            if isinstance(n, Named) and n.name == name
            else None
        ),
    )
