"""Draws an expression of a given type."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random

from . import samples
from .forms.aggregates import (
    AGGREGATES,
    BOUNDED,
    COUNT_ROWS,
    GROUPING,
    WINDOW_FUNCTIONS,
)
from .forms.conditions import IS_NOT_TRUE
from .forms.operands import COMPARISONS, PAIRS
from .forms.scalars import SCALARS
from .tree import (
    AMBIGUOUS,
    DATETIMES,
    FLOATS,
    INTEGERS,
    Aggregate,
    Call,
    Column,
    Expr,
    Form,
    Leeway,
    Literal,
    Query,
    SortKey,
    Subquery,
    Type,
    Window,
    walk,
)

DIRECTIONS = ("", "", " ASC", " DESC", " DESC", " NULLS FIRST", " DESC NULLS LAST")
_TYPES = (
    *Type,
    *[Type.BOOLEAN] * 4,
    Type.INT,
    Type.INT,
    Type.BIGINT,
    Type.DECIMAL,
    Type.DOUBLE,
    Type.TEXT,
)


@dataclass(frozen=True)
class Scope:
    """What an expression may refer to."""

    # Columns, or after GROUP BY its keys.
    terms: Sequence[Expr] = ()
    # The columns of enclosing queries.
    outer: Sequence[Expr] = ()
    # After GROUP BY: the scope of an aggregate's arguments.
    rows: "Scope | None" = None
    has_grouping_sets: bool = False
    allows_windows: bool = False
    has_key: bool = False
    # What has been drawn here, and may be repeated as a common subexpression.
    drawn: list[Expr] = field(default_factory=list, init=False)

    def visible_inside(self) -> list[Expr]:
        """The columns that a subquery may be correlated on."""
        own = [t for t in self.terms if isinstance(t, Column) and t.table]
        return [*own, *self.outer]


def call(form: Form, *args: Expr) -> Call:
    return Call(form.result, _leeway(form, args), form, args)


def _leeway(form: Form, args: Sequence[Expr]) -> Leeway:
    if form.result not in AMBIGUOUS or form.settles:
        return form.gives
    return max([form.gives, *(arg.leeway for arg in args)])


class Expressions(abc.ABC):
    def __init__(self, random: Random, extreme_share: float) -> None:
        self.random = random
        self._extreme_share = extreme_share
        # How many more nested queries the statement may have.
        self.queries_left = 0

    @abc.abstractmethod
    def rows_query(self, types: Sequence[Type] | None, outer: Sequence[Expr]) -> Query:
        """A subquery with any number of rows."""

    @abc.abstractmethod
    def scalar_query(self, type: Type, outer: Sequence[Expr], most: Leeway) -> Query:
        """A subquery that as a rule has at most one row."""

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def takes_query(self, share: float) -> bool:
        """Decides on a nested query, and counts it."""
        takes = self.queries_left > 0 and self.chance(share)
        self.queries_left -= takes
        return takes

    def any_type(self, scope: Scope) -> Type:
        if scope.terms and self.chance(0.5):
            return self.random.choice(scope.terms).type
        return self.random.choice(_TYPES)

    def any_depth(self) -> int:
        return self.random.choice((0, 0, 1, 1, 1, 2))

    def literal(self, type: Type) -> Literal:
        if self.chance(0.03):
            return samples.literal(type, None)
        text = samples.draw_text(self.random, type, self._extreme_share)
        return samples.literal(type, text)

    def condition(self, scope: Scope) -> Expr:
        """A filter. One that keeps no rows tests little, so the draw leans the other way."""
        queries_left = self.queries_left
        for _ in range(3):
            self.queries_left = queries_left
            expr = self.expr(
                Type.BOOLEAN, scope, self.random.choice((1, 1, 1, 2, 2, 3))
            )
            if any(
                isinstance(node, Aggregate) or node in scope.terms
                for node in walk(expr)
            ):
                break
        return call(IS_NOT_TRUE, expr) if self.chance(0.1) else expr

    def key(self, scope: Scope) -> Expr:
        """Something to group or sort by, which is a constant only if there is nothing else."""
        usable = [term for term in scope.terms if term.leeway <= Leeway.EQUAL]
        if not usable or self.chance(0.25):
            expr = self.expr(self.any_type(scope), scope, 1)
            if not usable or any(node in usable for node in walk(expr)):
                return expr
        small = [t for t in usable if isinstance(t, Column) and t.name == "k"]
        return self.random.choice(small if small and self.chance(0.25) else usable)

    def expr(
        self, type: Type, scope: Scope, depth: int, most: Leeway = Leeway.EQUAL
    ) -> Expr:
        if (
            scope.drawn
            and self.chance(0.15)
            and (earlier := _fitting(scope.drawn, type, most))
        ):
            return self.random.choice(earlier)
        expr = self._new_expr(type, scope, depth, most)
        if not isinstance(expr, Column | Literal):
            scope.drawn.append(expr)
        return expr

    def _new_expr(self, type: Type, scope: Scope, depth: int, most: Leeway) -> Expr:
        if type is Type.BOOLEAN and self.takes_query(0.3 if depth < 2 else 0.15):
            return self.quantified(scope)
        if (most or type not in AMBIGUOUS) and self.takes_query(0.05):
            return self.scalar_subquery(type, scope, most)
        if (
            scope.allows_windows
            and self.chance(0.6 if depth == 0 else 0.3)
            and (window := self.window_function(type, scope, most))
        ):
            return window
        if depth > 0 and (form := SCALARS.draw(self.random, type, most)):
            args = self._arguments(form, scope, depth - 1, most)
            if "{more}" in form.template:
                for _ in range(self.random.choice((0, 1, 2, 4, 9))):
                    args.append(self.literal(form.parameters[-1]))
            return call(form, *args)
        return self._leaf(type, scope, most)

    def _arguments(
        self, form: Form, scope: Scope, depth: int, most: Leeway
    ) -> list[Expr]:
        passes_on = form.result in AMBIGUOUS and not form.settles
        most = min(most, form.accepts) if passes_on else form.accepts
        start = form.literals_from or len(form.parameters)
        return [
            self.literal(type)
            if index >= start
            else self.expr(type, scope, depth - self.chance(0.3), most)
            for index, type in enumerate(form.parameters)
        ]

    def _leaf(self, type: Type, scope: Scope, most: Leeway) -> Expr:
        own, outer = (
            _fitting(scope.terms, type, most),
            _fitting(scope.outer, type, most),
        )
        if outer and self.chance(0.12 if own or scope.rows else 0.6):
            return self.random.choice(outer)
        if (
            scope.rows
            and self.chance(0.5 if own else 0.9)
            and (aggregate := self.aggregate(type, scope, most))
        ):
            return aggregate
        if own and self.chance(0.9):
            return self.random.choice(own)
        return self.literal(type)

    def scalar_subquery(self, type: Type, scope: Scope, most: Leeway) -> Expr:
        query = self.scalar_query(type, scope.visible_inside(), max(most, Leeway.EQUAL))
        leeway = query.outputs()[0].leeway
        return Subquery(type, leeway, "scalar subquery", "({query})", (), query)

    def quantified(self, scope: Scope) -> Expr:
        """EXISTS, IN, ANY or ALL."""
        operator = self.random.choice(COMPARISONS)
        ((name, count, template),) = self.random.choices(
            (
                ("EXISTS", 0, "EXISTS ({query})"),
                ("NOT EXISTS", 0, "(NOT EXISTS ({query}))"),
                ("IN", 1, "({0} IN ({query}))"),
                ("NOT IN", 1, "({0} NOT IN ({query}))"),
                ("ANY", 1, f"({{0}} {operator} ANY ({{query}}))"),
                ("ALL", 1, f"({{0}} {operator} ALL ({{query}}))"),
                ("row IN", 2, "(({0}, {1}) IN ({query}))"),
                ("row NOT IN", 2, "(({0}, {1}) NOT IN ({query}))"),
            ),
            (20, 14, 20, 20, 12, 12, 1, 1),
        )
        args, types = [], []
        for _ in range(count):
            type = self.any_type(scope)
            args.append(self.expr(type, scope, self.random.choice((0, 0, 0, 1))))
            types.append(self.random.choice([b for _, (a, b) in PAIRS if a is type]))
        query = self.rows_query(types or None, scope.visible_inside())
        template = f"({template})" if name == "EXISTS" else template
        return Subquery(Type.BOOLEAN, Leeway.NONE, name, template, tuple(args), query)

    def aggregate(self, type: Type, scope: Scope, most: Leeway) -> Expr | None:
        assert scope.rows
        if scope.has_grouping_sets and type is Type.INT and self.chance(0.3):
            key = self.random.choice(scope.terms)
            grouping = Form("GROUPING", GROUPING, (key.type,), type)
            return Aggregate(type, Leeway.NONE, grouping, (key,))
        form = AGGREGATES.draw(self.random, type, most)
        if form is None:
            return None
        aggregate = self._apply(form, scope.rows, most)
        columns = [node for node in walk(aggregate) if isinstance(node, Column)]
        # One that reads only outer columns would be an aggregate of the outer query.
        if not any(column in scope.rows.terms for column in columns):
            aggregate = self._apply(form, replace(scope.rows, outer=()), most)
        is_distinct = "{distinct}" in form.template and self.chance(0.2)
        return replace(aggregate, is_distinct=is_distinct)

    def count_rows(self) -> Expr:
        return Aggregate(Type.BIGINT, Leeway.NONE, COUNT_ROWS, ())

    def _apply(self, form: Form, scope: Scope, most: Leeway) -> Aggregate:
        args = self._arguments(form, scope, self.random.choice((0, 0, 1)), most)
        is_stored = bool(args) and isinstance(args[0], Column) and args[0].is_stored
        if is_stored and (
            form.name in ("sum", "avg")
            or (form.name == "percentile_cont" and args[0].type is Type.INT)
        ):
            form = replace(form, template=form.template.replace(BOUNDED, "{0}"))
        takes_filter = form.name == "count" or (args and not form.needs_total_order)
        filter = None
        if takes_filter and self.chance(0.15):
            filter = self.expr(Type.BOOLEAN, replace(scope, rows=None), 1)
        leeway = _leeway(form, args)
        return Aggregate(form.result, leeway, form, tuple(args), filter=filter)

    def window_function(self, type: Type, scope: Scope, most: Leeway) -> Expr | None:
        form = WINDOW_FUNCTIONS.draw(self.random, type, most)
        if form is None or (form.needs_total_order and not scope.has_key):
            return None
        inner = replace(scope, allows_windows=False)
        function = self._apply(form, inner, most)
        partition = [self.key(inner) for _ in range(self.random.choice((0, 1, 1, 2)))]
        order = [
            SortKey(self.key(inner), self.random.choice(DIRECTIONS))
            for _ in range(self.random.choice((0, 1, 1, 1, 2)))
        ]
        frame = self._frame(order, scope.has_key, form.needs_total_order)
        is_total = form.needs_total_order or frame.startswith("ROWS")
        window = Window(tuple(partition), tuple(order), frame, is_total)
        return replace(function, over=window)

    def _frame(self, order: list[SortKey], has_key: bool, is_total: bool) -> str:
        unit = self.random.choice(("", "", "ROWS", "ROWS", "RANGE", "RANGE", "GROUPS"))
        if (
            not unit
            or (unit == "ROWS" and not has_key)
            or (unit == "GROUPS" and not order)
        ):
            return ""
        offsets: tuple[str, ...] = ("0", "1", "1", "2", "5")
        if unit == "RANGE":
            key = order[0].key if len(order) == 1 and not is_total else None
            offsets = _range_offsets(key.type) if isinstance(key, Expr) else ()
        bounds = ["UNBOUNDED PRECEDING", "CURRENT ROW", "UNBOUNDED FOLLOWING"]
        if offsets:
            bounds[1:2] = ["{} PRECEDING", "CURRENT ROW", "{} FOLLOWING"]
        start = self.random.randrange(len(bounds) - 1)
        end = self.random.randrange(max(start, 1), len(bounds))
        first, last = (
            bounds[index].format(self.random.choice(offsets or ("",)))
            for index in (start, end)
        )
        return f"{unit} BETWEEN {first} AND {last}"


def _range_offsets(type: Type) -> tuple[str, ...]:
    if type in INTEGERS:
        return ("0", "1", "2", "10")
    if type is Type.DECIMAL or type in FLOATS:
        return ("0", "1", "0.5", "2.5")
    if type in DATETIMES or type is Type.INTERVAL:
        return ("INTERVAL '1 day'", "INTERVAL '24 hours'", "INTERVAL '30 days'")
    return ()


def _fitting(exprs: Sequence[Expr], type: Type, most: Leeway) -> list[Expr]:
    return [expr for expr in exprs if expr.type is type and expr.leeway <= most]
