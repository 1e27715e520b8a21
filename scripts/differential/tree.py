"""The typed tree of a statement. Nodes are immutable, and equal when they have the same structure."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar


class Type(enum.Enum):
    """PostgreSQL's type of an expression. The value is how a `CAST` spells it."""

    SMALLINT = "SMALLINT"
    INT = "INT"
    BIGINT = "BIGINT"
    DECIMAL = "DECIMAL(18,4)"
    REAL = "REAL"
    DOUBLE = "DOUBLE PRECISION"
    BOOLEAN = "BOOLEAN"
    TEXT = "TEXT"
    DATE = "DATE"
    TIME = "TIME"
    TIMESTAMP = "TIMESTAMP"
    TIMESTAMPTZ = "TIMESTAMPTZ"
    INTERVAL = "INTERVAL"


INTEGERS = (Type.SMALLINT, Type.INT, Type.BIGINT)
FLOATS = (Type.REAL, Type.DOUBLE)
NUMBERS = (*INTEGERS, Type.DECIMAL, *FLOATS)
DATETIMES = (Type.DATE, Type.TIMESTAMP, Type.TIMESTAMPTZ)
# The types that have values which are equal but not alike.
AMBIGUOUS = (Type.DECIMAL, *FLOATS, Type.INTERVAL)


class Leeway(enum.IntEnum):
    """How far SQL leaves a value open. No operation is drawn that would magnify its argument's."""

    NONE = 0
    # Any of several equal values: 0 or -0, 1.5 or 1.50, 1 day or 24 hours.
    EQUAL = 1
    # The last digits of a math function or a quotient.
    ROUNDED = 2
    # The order of a sum of floats, whose terms may cancel.
    SUMMED = 3


@dataclass(frozen=True)
class Node:
    pass


@dataclass(frozen=True)
class Expr(Node):
    type: Type
    leeway: Leeway = field(compare=False)


@dataclass(frozen=True)
class Literal(Expr):
    sql: str


@dataclass(frozen=True)
class Column(Expr):
    """`table` is an alias, which no other in the statement shares. The key of `USING` has none."""

    table: str
    name: str
    is_stored: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Form:
    """An operator or a function on certain types.

    In `template`, `{0}` is the first argument, and `{more}` is any number of further ones like the last.
    """

    name: str
    template: str
    parameters: tuple[Type, ...]
    result: Type
    # DuckDB's spelling, if it has another for the same meaning.
    duckdb: str | None = None
    accepts: Leeway = Leeway.EQUAL
    gives: Leeway = Leeway.NONE
    # Whether the result has no more leeway than `gives`, whatever the arguments have.
    settles: bool = False
    # The arguments from this one on are literals.
    literals_from: int | None = None
    # Whether it depends on the order of rows that its window takes for peers.
    needs_total_order: bool = False


@dataclass(frozen=True)
class Call(Expr):
    form: Form
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class SortKey(Node):
    """`key` is an expression, or the name of an output column."""

    key: Expr | str
    direction: str = ""


@dataclass(frozen=True)
class Window(Node):
    """If it `is_total`, the unique key of its rows is rendered after `order`."""

    partition: tuple[Expr, ...]
    order: tuple[SortKey, ...]
    frame: str
    is_total: bool


@dataclass(frozen=True)
class Aggregate(Expr):
    """An aggregate, or with `over` a window function."""

    form: Form
    args: tuple[Expr, ...]
    is_distinct: bool = False
    filter: Expr | None = None
    over: Window | None = None


@dataclass(frozen=True)
class Item(Node):
    """An output column. Its leeway can be more than its expression's, as under `DISTINCT`."""

    name: str
    expr: Expr
    leeway: Leeway = field(compare=False)
    # Without its alias, it can be referred to only by its place.
    has_alias: bool = True


@dataclass(frozen=True)
class Order(Node):
    """Always total: after `keys` come the other outputs, or if it `ends_in_key` the rows' unique key."""

    keys: tuple[SortKey, ...]
    ends_in_key: bool = False
    limit: int | None = None
    offset: int | None = None


@dataclass(frozen=True)
class Query(Node):
    def outputs(self) -> tuple[Item, ...]:
        raise NotImplementedError

    def is_ordered(self) -> bool:
        return False


@dataclass(frozen=True)
class Subquery(Expr):
    """`template` has `{query}`, and `{0}` and so on for `args`."""

    name: str
    template: str
    args: tuple[Expr, ...]
    query: Query


@dataclass(frozen=True)
class Source(Node):
    def columns(self) -> tuple[Column, ...]:
        raise NotImplementedError

    def key(self) -> tuple[Expr, ...] | None:
        """Columns that tell all its rows apart, if it is known to have such."""
        return None


@dataclass(frozen=True)
class Field:
    name: str
    type: Type
    leeway: Leeway = Leeway.NONE


@dataclass(frozen=True)
class Named(Source):
    """A table, whose `id` is unique, or else a view or a common table expression."""

    name: str
    alias: str
    fields: tuple[Field, ...]
    is_table: bool

    def columns(self) -> tuple[Column, ...]:
        return tuple(
            Column(f.type, f.leeway, self.alias, f.name, self.is_table)
            for f in self.fields
        )

    def key(self) -> tuple[Expr, ...] | None:
        return self.columns()[:1] if self.is_table else None


@dataclass(frozen=True)
class Derived(Source):
    query: Query
    alias: str
    is_lateral: bool = False

    def columns(self) -> tuple[Column, ...]:
        return tuple(
            Column(item.expr.type, item.leeway, self.alias, item.name)
            for item in self.query.outputs()
        )

    def key(self) -> tuple[Expr, ...] | None:
        query = self.query
        if not isinstance(query, Select) or query.grouping or not query.source:
            return None
        inner = query.source.key()
        exprs = [item.expr for item in query.items]
        if inner is None or any(column not in exprs for column in inner):
            return None
        return tuple(self.columns()[exprs.index(column)] for column in inner)


@dataclass(frozen=True)
class Join(Source):
    kind: str
    left: Source
    right: Source
    on: Expr | None = None
    using: Field | None = None

    def columns(self) -> tuple[Column, ...]:
        both = self.left.columns() + self.right.columns()
        if self.using is None:
            return both
        return (Column(self.using.type, self.using.leeway, "", self.using.name), *both)

    def key(self) -> tuple[Expr, ...] | None:
        left, right = self.left.key(), self.right.key()
        return None if left is None or right is None else left + right


@dataclass(frozen=True)
class Grouping(Node):
    """`kind` is `ROLLUP`, `CUBE`, `GROUPING SETS` or empty. Without keys, all rows are one group."""

    keys: tuple[Expr, ...]
    kind: str = ""


@dataclass(frozen=True)
class Select(Query):
    items: tuple[Item, ...]
    source: Source | None = None
    where: Expr | None = None
    grouping: Grouping | None = None
    having: Expr | None = None
    is_distinct: bool = False
    # How many of the first keys of `order` are those of DISTINCT ON.
    distinct_on: int = 0
    order: Order | None = None

    def outputs(self) -> tuple[Item, ...]:
        return self.items

    def is_ordered(self) -> bool:
        return self.order is not None

    def key(self) -> tuple[Expr, ...] | None:
        """What tells apart the rows that its windows and its `ORDER BY` see."""
        if self.grouping:
            return None if self.grouping.kind else self.grouping.keys
        return self.source.key() if self.source else ()


@dataclass(frozen=True)
class Values(Query):
    """`items` is the first row."""

    items: tuple[Item, ...]
    further_rows: tuple[tuple[Expr, ...], ...]

    def outputs(self) -> tuple[Item, ...]:
        return self.items


@dataclass(frozen=True)
class SetOperation(Query):
    operator: str
    left: Query
    right: Query
    order: Order | None = None

    def outputs(self) -> tuple[Item, ...]:
        return tuple(
            replace(a, leeway=max(a.leeway, b.leeway, equal_if_ambiguous(a.expr.type)))
            for a, b in zip(self.left.outputs(), self.right.outputs(), strict=False)
        )

    def is_ordered(self) -> bool:
        return self.order is not None


@dataclass(frozen=True)
class With(Query):
    name: str
    definition: Query
    body: Query

    def outputs(self) -> tuple[Item, ...]:
        return self.body.outputs()

    def is_ordered(self) -> bool:
        return self.body.is_ordered()


@dataclass(frozen=True)
class Sampled(Query):
    """Counts the rows that fail a filter on `random()` after they have passed it, which none may."""

    template: str
    source: Source

    def outputs(self) -> tuple[Item, ...]:
        return (Item("n", Literal(Type.BIGINT, Leeway.NONE, "0"), Leeway.NONE),)


@dataclass(frozen=True)
class View(Node):
    """One that `is_replaced` has no rows until all views have been made."""

    name: str
    query: Query
    is_replaced: bool = False


@dataclass(frozen=True)
class Statement(Node):
    pass


@dataclass(frozen=True)
class Read(Statement):
    query: Query
    views: tuple[View, ...] = ()


@dataclass(frozen=True)
class Change(Statement):
    """Changes `target`, which starts as a copy of the table `original`, and then reads it."""

    target: Named
    original: str


@dataclass(frozen=True)
class Insert(Change):
    """The names of the query's outputs are the columns that it fills."""

    query: Query


@dataclass(frozen=True)
class Update(Change):
    assignments: tuple[Item, ...]
    where: Expr | None


@dataclass(frozen=True)
class Delete(Change):
    where: Expr | None


N = TypeVar("N", bound=Node)


def equal_if_ambiguous(type: Type) -> Leeway:
    """The leeway of a value that is picked from equal ones."""
    return Leeway.EQUAL if type in AMBIGUOUS else Leeway.NONE


def walk(part: object) -> Iterator[Node]:
    """Every node in a node or a tuple, parents first."""
    if isinstance(part, Node):
        yield part
        part = tuple(vars(part).values())
    if isinstance(part, tuple):
        for child in part:
            if isinstance(child, Node | tuple):
                yield from walk(child)


def rewrite(root: N, change: Callable[[Node], Node | None]) -> N:
    """Replaces each outermost node for which `change` gives another."""

    def visit(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        if not isinstance(part, Node):
            return part
        if (new := change(part)) is not None:
            return new
        return type(part)(**{name: visit(value) for name, value in vars(part).items()})

    result: N = visit(root)
    return result
