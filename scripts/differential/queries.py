"""Draws a query: its sources and joins, groups, order and set operations."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from .expressions import DIRECTIONS, Expressions, Scope, call
from .forms.conditions import AND, OR, comparison
from .forms.operands import COMPARISONS, NARROWER, PAIRS
from .samples import simplest
from .tree import (
    Derived,
    Expr,
    Field,
    Grouping,
    Item,
    Join,
    Leeway,
    Named,
    Order,
    Query,
    Select,
    SetOperation,
    SortKey,
    Source,
    Type,
    Values,
    With,
    equal_if_ambiguous,
)

_JOINS = (
    ("JOIN",) * 4
    + ("LEFT JOIN",) * 4
    + ("RIGHT JOIN", "FULL JOIN") * 2
    + ("CROSS JOIN",)
)
_MANY_JOINS = ("JOIN",) * 9 + ("LEFT JOIN",) * 5 + ("RIGHT JOIN", "FULL JOIN")
_SET_OPERATORS = (
    "UNION",
    "UNION ALL",
    "INTERSECT",
    "INTERSECT ALL",
    "EXCEPT",
    "EXCEPT ALL",
)
# Outputs reuse the names of stored columns, since an optimizer may match columns by name.
_NAMES = ("id", "k", "i", "d", "x", "u", "v", "w", "y", "z")
_COMPARABLE = {pair for _, pair in PAIRS}


class Queries(Expressions):
    def __init__(
        self, random: Random, extreme_share: float, tables: Sequence[Named]
    ) -> None:
        super().__init__(random, extreme_share)
        self.tables = list(tables)
        # The views and common table expressions that are in scope.
        self.defined: list[Named] = []
        self._numbers = itertools.count()

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, query: Query) -> None:
        fields = tuple(Field(i.name, i.expr.type, i.leeway) for i in query.outputs())
        self.defined.append(Named(name, name, fields, is_table=False))

    def query(
        self, types: Sequence[Type] | None, outer: Sequence[Expr], most: Leeway
    ) -> Query:
        """Without `types`, its columns are free. `most` is at least `EQUAL`."""
        if self.takes_query(0.07):
            name = self.fresh_name("w")
            definition = self.query(None, outer, most)
            self.define(name, definition)
            body = self.query(types, outer, most)
            self.defined.pop()
            return With(name, definition, body)
        if self.takes_query(0.1):
            return self._set_operation(types, outer, most)
        return self._select(types, outer, most)

    def rows_query(self, types: Sequence[Type] | None, outer: Sequence[Expr]) -> Query:
        types = types or [self.random.choice((Type.INT, Type.BIGINT))]
        return self.query(types, outer, Leeway.EQUAL)

    def scalar_query(self, type: Type, outer: Sequence[Expr], most: Leeway) -> Query:
        shape = self.random.choices(
            ("total", "first", "lookup", "any"), (50, 32, 16, 2)
        )[0]
        if shape == "total":
            return self._select([type], outer, most, is_total=True)
        if shape == "lookup":
            table = self._aliased(self.random.choice(self.tables))
            scope = Scope(table.columns(), outer)
            key = self.expr(Type.INT, Scope(outer), 0)
            where = call(comparison("=", Type.INT, Type.INT), table.columns()[0], key)
            return Select(self._items([type], scope, most), table, where)
        select = self._select([type], outer, most)
        if shape == "any":
            return select
        order = select.order or self._output_order(select.items)
        return _picking(replace(select, order=replace(order, limit=1)))

    def values(self, types: Sequence[Type], names: Sequence[str]) -> Values:
        first, *rest = (
            tuple(self.expr(type, Scope(), int(self.chance(0.15))) for type in types)
            for _ in range(self.random.randint(1, 4))
        )
        leeways = [max(e.leeway for e in column) for column in zip(first, *rest)]
        return Values(tuple(map(Item, names, first, leeways)), tuple(rest))

    def _set_operation(
        self, types: Sequence[Type] | None, outer: Sequence[Expr], most: Leeway
    ) -> Query:
        count = self.random.choice((1, 1, 2, 3))
        types = types or [self.any_type(Scope()) for _ in range(count)]
        narrower = [
            self.random.choice(NARROWER[t])
            if t in NARROWER and self.chance(0.15)
            else t
            for t in types
        ]
        left = self.query(types, outer, Leeway.EQUAL)
        right = self.query(narrower, outer, Leeway.EQUAL)
        query = SetOperation(self.random.choice(_SET_OPERATORS), left, right)
        if self.chance(0.25):
            return replace(
                query, order=self._limited(self._output_order(query.outputs()))
            )
        return query

    def _select(
        self,
        types: Sequence[Type] | None,
        outer: Sequence[Expr],
        most: Leeway,
        is_total: bool = False,
    ) -> Select:
        """One that `is_total` aggregates all its rows into one."""
        source = self.source(outer) if is_total or self.chance(0.98) else None
        scope = Scope(source.columns() if source else (), outer)
        select = Select((), source, self._where(scope))
        if source and (is_total or self.chance(0.28)):
            select, scope = self._grouped(select, scope, is_total)
        is_distinct = not is_total and self.chance(0.08)
        is_ordered = not is_total and self.chance(0.2 if outer else 0.3)
        most = Leeway.EQUAL if is_distinct else most
        has_windows = source is not None and self.chance(0.05 if outer else 0.17)
        scope = replace(
            scope, allows_windows=has_windows, has_key=select.key() is not None
        )
        items = self._items(types, scope, most)
        if types is None and source and not select.grouping and self.chance(0.3):
            # With its key among its outputs, the rows can be ordered further out.
            keys = source.key() or ()
            items += tuple(Item(f"id{n}", k, k.leeway) for n, k in enumerate(keys))
        select = replace(select, items=items, is_distinct=is_distinct)
        if is_ordered:
            select = self._ordered(select, scope)
        return _picking(select) if is_distinct or is_ordered else select

    def _where(self, scope: Scope) -> Expr | None:
        link = self._link(scope.terms, scope.outer) if self.chance(0.75) else None
        if link is None:
            return self.condition(scope) if self.chance(0.45) else None
        if self.chance(0.65):
            return link
        return call(AND if self.chance(0.7) else OR, link, self.condition(scope))

    def _link(
        self, left: Sequence[Expr], right: Sequence[Expr], is_equality: bool = False
    ) -> Expr | None:
        """A comparison of a column of each side."""
        left, right = (
            [c for c in side if c.leeway <= Leeway.EQUAL] for side in (left, right)
        )
        for _ in range(6 if left and right else 0):
            integers = [column for column in left if column.type is Type.INT]
            a = self.random.choice(integers if integers and self.chance(0.5) else left)
            mixes = self.chance(0.2)
            others = [
                b
                for b in right
                if b.type is a.type or (mixes and (a.type, b.type) in _COMPARABLE)
            ]
            if others:
                b = self.random.choice(others)
                operator = "="
                if not is_equality and self.chance(0.35):
                    operator = self.random.choice(
                        (*COMPARISONS, "IS NOT DISTINCT FROM")
                    )
                a, b = (a, b) if self.chance(0.5) else (b, a)
                return call(comparison(operator, a.type, b.type), a, b)
        return None

    def _grouped(
        self, select: Select, rows: Scope, is_total: bool
    ) -> tuple[Select, Scope]:
        count = 0 if is_total else self.random.choice((0, 1, 1, 1, 2, 2, 3))
        drawn = [self.key(rows) for _ in range(count)]
        keys = tuple(key for n, key in enumerate(drawn) if key not in drawn[:n])
        kind = ""
        if keys and self.chance(0.15):
            kind = self.random.choice(("ROLLUP", "ROLLUP", "CUBE", "GROUPING SETS"))
        terms = [replace(k, leeway=equal_if_ambiguous(k.type)) for k in keys]
        scope = Scope(terms, rows.outer, rows, has_grouping_sets=bool(kind))
        having = None
        if self.chance(0.08 if is_total else 0.3):
            having = self._having(scope)
        return replace(select, grouping=Grouping(keys, kind), having=having), scope

    def _having(self, scope: Scope) -> Expr:
        if self.chance(0.6):
            return self.condition(scope)
        form = comparison(self.random.choice(COMPARISONS), Type.BIGINT, Type.INT)
        return call(form, self.count_rows(), self.expr(Type.INT, scope, 0))

    def _items(
        self, types: Sequence[Type] | None, scope: Scope, most: Leeway
    ) -> tuple[Item, ...]:
        count = self.random.choice((1, 2, 2, 3, 3, 4))
        types = types or [self.any_type(scope) for _ in range(count)]
        items: list[Item] = []
        for type, name in zip(
            types, self.random.sample(_NAMES, len(types)), strict=True
        ):
            # Two rounded columns could not be put in a sure order.
            is_rounded = any(item.leeway >= Leeway.ROUNDED for item in items)
            allowed = Leeway.EQUAL if is_rounded else most
            expr = None
            if scope.rows and not scope.terms and not items:
                # Without keys, it takes an aggregate to make the rows one group.
                expr = self.aggregate(type, scope, allowed)
            expr = expr or self.expr(type, scope, self.any_depth(), allowed)
            items.append(Item(name, expr, expr.leeway))
        return tuple(items)

    def _output_order(self, items: tuple[Item, ...]) -> Order:
        names = [item.name for item in items if item.leeway <= Leeway.EQUAL]
        chosen = self.random.sample(
            names, min(len(names), self.random.choice((1, 1, 2)))
        )
        return Order(tuple(SortKey(n, self.random.choice(DIRECTIONS)) for n in chosen))

    def _ordered(self, select: Select, scope: Scope) -> Select:
        order = self._output_order(select.items)
        if not select.is_distinct and scope.terms and self.chance(0.5):
            drawn = [self.key(scope) for _ in range(self.random.choice((1, 1, 2)))]
            keys = [key for n, key in enumerate(drawn) if key not in drawn[:n]]
            order = Order(
                tuple(SortKey(k, self.random.choice(DIRECTIONS)) for k in keys)
            )
            if self.chance(0.3):
                select = replace(select, distinct_on=self.random.randint(1, len(keys)))
        if not select.is_distinct and scope.has_key and self.chance(0.5):
            order = replace(order, ends_in_key=True)
        return replace(select, order=self._limited(order))

    def _limited(self, order: Order) -> Order:
        limit = self.random.choice(
            (*[None] * 8, 0, 3, 5, 7, 1, 1, 1, 2, 2, 3, 3, 5, 5, 10, 10)
        )
        offset = self.random.choice((0, 1, 1, 2, 4)) if self.chance(0.25) else None
        return replace(order, limit=limit, offset=offset)

    def source(self, outer: Sequence[Expr]) -> Source:
        if not outer and self.takes_query(0.08):
            return self._many_joins(self.random.randint(4, 8))
        joins = self.random.choice(
            (0, 0, 0, 0, 1) if outer else (0, 0, 0, 0, 1, 1, 1, 2)
        )
        source = self._single_source(outer)
        if joins == 2 and self.chance(0.25):
            right = self._join(self._single_source(outer), outer)
            return self._joined(self.random.choice(_JOINS), source, right, outer)
        for _ in range(joins):
            source = self._join(source, outer)
        return self._respelled(source) if isinstance(source, Join) else source

    def _many_joins(self, tables: int) -> Source:
        """A tree of joins. Each has an equality, mostly on a side's key, so that the rows stay few."""
        if tables == 1:
            return self._single_source(())
        count = 1 if self.chance(0.75) else self.random.randint(1, tables - 1)
        left, right = self._many_joins(tables - count), self._many_joins(count)
        kind = self.random.choice(_MANY_JOINS)
        keys = (right.key() or ())[:1] if self.chance(0.8) else ()
        on = self._link(left.columns(), keys or right.columns(), is_equality=True)
        if on is None:
            return self._joined(kind, left, right, ())
        if self.chance(0.15):
            more = self._link(left.columns(), right.columns())
            on = call(AND, on, more or on)
        elif self.chance(0.1):
            on = call(AND, on, self.condition(Scope(left.columns() + right.columns())))
        return Join(kind, left, right, on)

    def _respelled(self, join: Join) -> Join:
        """Sometimes the last join has a comma or USING."""
        if join.kind == "CROSS JOIN":
            return replace(join, kind=",") if self.chance(0.5) else join
        if isinstance(join.left, Join) or not self.chance(0.15):
            return join
        left, right = (
            [Field(c.name, c.type) for c in side.columns() if c.leeway <= Leeway.EQUAL]
            for side in (join.left, join.right)
        )
        shared = [field for field in left if field in right]
        if not shared:
            return join
        key = self.random.choice(shared[:2] if self.chance(0.6) else shared)
        return replace(
            join, on=None, using=replace(key, leeway=equal_if_ambiguous(key.type))
        )

    def _aliased(self, named: Named) -> Named:
        return replace(named, alias=self.fresh_name("a"))

    def _single_source(self, outer: Sequence[Expr]) -> Source:
        if self.defined and self.chance(0.6):
            return self._aliased(self.random.choice(self.defined[-2:]))
        if self.takes_query(0.14):
            most = self.random.choice((Leeway.EQUAL, Leeway.EQUAL, Leeway.SUMMED))
            return Derived(self.query(None, outer, most), self.fresh_name("a"))
        if self.chance(0.03):
            types = [Type.INT, self.any_type(Scope())]
            return Derived(self.values(types, ("k", "v")), self.fresh_name("a"))
        weights = (8, 8, 6, 1, 12)[: len(self.tables)]
        return self._aliased(self.random.choices(self.tables, weights)[0])

    def _join(self, left: Source, outer: Sequence[Expr]) -> Join:
        if not self.takes_query(0.25):
            right = self._single_source(outer)
            return self._joined(self.random.choice(_JOINS), left, right, outer)
        query = self.query(None, [*left.columns(), *outer], Leeway.EQUAL)
        lateral = Derived(query, self.fresh_name("a"), is_lateral=True)
        kind = self.random.choice(("CROSS JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN"))
        if kind != "CROSS JOIN" and self.chance(0.6):
            return Join(kind, left, lateral, simplest(Type.BOOLEAN))
        return self._joined(kind, left, lateral, outer)

    def _joined(
        self, kind: str, left: Source, right: Source, outer: Sequence[Expr]
    ) -> Join:
        if kind == "CROSS JOIN":
            return Join(kind, left, right)
        # PostgreSQL has no FULL JOIN without an equality.
        is_full = kind == "FULL JOIN"
        on = self._link(left.columns(), right.columns(), is_full)
        scope = Scope(left.columns() + right.columns(), outer)
        if on is None or (not is_full and self.chance(0.06)):
            return Join(
                "LEFT JOIN" if is_full else kind, left, right, self.condition(scope)
            )
        if self.chance(0.3):
            more = (
                self._link(left.columns(), right.columns())
                if self.chance(0.3)
                else None
            )
            form = AND if is_full or self.chance(0.75) else OR
            on = call(form, on, more or self.condition(scope))
        return Join(kind, left, right, on)


def _picking(select: Select) -> Select:
    """Marks the outputs of a query that may keep any one of equal rows."""
    items = tuple(
        replace(item, leeway=max(item.leeway, equal_if_ambiguous(item.expr.type)))
        for item in select.items
    )
    return replace(select, items=items)
