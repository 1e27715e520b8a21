"""Writes a tree as SQL. Tie-breakers are added here, so that no shrinking can lose them."""

from dataclasses import dataclass

from .tree import (
    Aggregate,
    Call,
    Change,
    Column,
    Delete,
    Derived,
    Expr,
    Form,
    Grouping,
    Insert,
    Item,
    Join,
    Leeway,
    Literal,
    Named,
    Order,
    Query,
    Read,
    Sampled,
    Select,
    SetOperation,
    SortKey,
    Source,
    Statement,
    Subquery,
    Update,
    Values,
    Window,
    With,
)


@dataclass(frozen=True)
class Script:
    """The answer to a statement is the first failure in `steps`, or else the rows of the last."""

    steps: tuple[str, ...]
    cleanup: tuple[str, ...] = ()


class Undetermined(Exception):
    """The tree needs a total order of rows that have no unique key."""


class Renderer:
    """The SQL that PostgreSQL and manylane get."""

    def __init__(self) -> None:
        # The unique key of the rows in each SELECT that is being written.
        self._keys: list[tuple[Expr, ...] | None] = []

    def statement(self, statement: Statement) -> Script:
        if isinstance(statement, Read):
            return self._read(statement)
        assert isinstance(statement, Change)
        target = statement.target.name
        steps = (
            f"DELETE FROM {target}",
            f"INSERT INTO {target} SELECT * FROM {statement.original}",
            self._change(statement),
            f"SELECT * FROM {target}",
        )
        return Script(steps)

    def _read(self, read: Read) -> Script:
        made, replaced = [], []
        for view in read.views:
            sql = self.query(view.query)
            if view.is_replaced:
                replaced.append(f"CREATE OR REPLACE VIEW {view.name} AS {sql}")
                sql = f"SELECT * FROM ({sql}) AS earlier WHERE false"
            made.append(f"CREATE VIEW {view.name} AS {sql}")
        cleanup = [f"DROP VIEW IF EXISTS {view.name}" for view in reversed(read.views)]
        return Script((*made, *replaced, self.query(read.query)), tuple(cleanup))

    def _change(self, change: Change) -> str:
        target = change.target.name
        match change:
            case Insert(query=query):
                names = ", ".join(item.name for item in query.outputs())
                return f"INSERT INTO {target} ({names}) {self.query(query)}"
            case Update(assignments=items, where=where):
                sets = ", ".join(f"{i.name} = {self.expr(i.expr)}" for i in items)
                return f"UPDATE {target} SET {sets}{self._clause('WHERE', where)}"
            case Delete(where=where):
                return f"DELETE FROM {target}{self._clause('WHERE', where)}"
        raise TypeError(change)

    def query(self, query: Query) -> str:
        match query:
            case Select():
                self._keys.append(query.key())
                sql = self._select(query)
                self._keys.pop()
                return sql
            case SetOperation(operator, left, right, order):
                sql = f"{self._operand(left)} {operator} {self._operand(right)}"
                return sql + self._order(order, query.outputs())
            case With(name, definition, body):
                inner = self.query(body)
                inner = inner[len("WITH") :] if isinstance(body, With) else inner
                link = "," if isinstance(body, With) else " "
                return f"WITH {name} AS ({self.query(definition)}){link}{inner}"
            case Values(items, further_rows):
                rows = (tuple(item.expr for item in items), *further_rows)
                return "VALUES " + ", ".join(f"({self._list(row)})" for row in rows)
            case Sampled(template, source):
                return template.format(source=self._source(source))
        raise TypeError(query)

    def _operand(self, query: Query) -> str:
        is_plain = isinstance(query, Select) and query.order is None
        return self.query(query) if is_plain else f"({self.query(query)})"

    def _select(self, select: Select) -> str:
        sql = "SELECT DISTINCT " if select.is_distinct else "SELECT "
        if select.distinct_on and select.order:
            keys = select.order.keys[: select.distinct_on]
            on = ", ".join(self._sorted_by(key, select.items) for key in keys)
            sql += f"DISTINCT ON ({on}) "
        sql += ", ".join(self._item(item) for item in select.items)
        if select.source:
            sql += f" FROM {self._source(select.source)}"
        sql += self._clause("WHERE", select.where)
        if select.grouping and select.grouping.keys:
            sql += f" GROUP BY {self._grouping(select.grouping)}"
        sql += self._clause("HAVING", select.having)
        return sql + self._order(select.order, select.items)

    def _item(self, item: Item) -> str:
        return self.expr(item.expr) + (f" AS {item.name}" if item.has_alias else "")

    def _grouping(self, grouping: Grouping) -> str:
        keys = [self._typed(key) for key in grouping.keys]
        if grouping.kind == "GROUPING SETS":
            return f"GROUPING SETS ({', '.join(f'({key})' for key in keys)}, ())"
        listed = ", ".join(keys)
        return f"{grouping.kind} ({listed})" if grouping.kind else listed

    def _order(self, order: Order | None, items: tuple[Item, ...]) -> str:
        if order is None:
            return ""
        keys = list(order.keys)
        if order.ends_in_key:
            keys += self._tie_breakers(order.keys)
        else:
            # A rounded column comes last, where it orders only rows that are otherwise alike.
            rest = sorted(items, key=lambda item: item.leeway >= Leeway.ROUNDED)
            named = {key.key for key in keys if isinstance(key.key, str)}
            keys += [SortKey(item.name) for item in rest if item.name not in named]
        listed = ", ".join(self._sorted_by(key, items) + key.direction for key in keys)
        sql = f" ORDER BY {listed}" if listed else ""
        sql += "" if order.limit is None else f" LIMIT {order.limit}"
        return sql + ("" if order.offset is None else f" OFFSET {order.offset}")

    def _tie_breakers(self, keys: tuple[SortKey, ...]) -> list[SortKey]:
        unique = self._keys[-1] if self._keys else None
        if unique is None:
            raise Undetermined
        return [SortKey(e) for e in unique if all(e != key.key for key in keys)]

    def _sorted_by(self, key: SortKey, items: tuple[Item, ...] = ()) -> str:
        if isinstance(key.key, Expr):
            return self._typed(key.key)
        names = [item.name for item in items]
        if key.key not in names:
            raise Undetermined
        place = names.index(key.key)
        return key.key if key.direction and items[place].has_alias else str(place + 1)

    def _source(self, source: Source) -> str:
        match source:
            case Named(name, alias):
                return f"{name} AS {alias}"
            case Derived(query, alias, is_lateral):
                sql = f"{'LATERAL ' if is_lateral else ''}({self.query(query)}) AS {alias}"
                if isinstance(query, Values):
                    sql += f"({', '.join(item.name for item in query.items)})"
                return sql
            case Join(kind, left, right, on, using):
                second = self._source(right)
                second = f"({second})" if isinstance(right, Join) else second
                link = ", " if kind == "," else f" {kind} "
                sql = self._source(left) + link + second + self._clause("ON", on)
                return f"{sql} USING ({using.name})" if using else sql
        raise TypeError(source)

    def _clause(self, keyword: str, expr: Expr | None) -> str:
        return "" if expr is None else f" {keyword} {self.expr(expr)}"

    def _list(self, exprs: tuple[Expr, ...]) -> str:
        return ", ".join(map(self.expr, exprs))

    def _typed(self, expr: Expr) -> str:
        """For places where a bare literal would be a position, or would have no type."""
        if isinstance(expr, Literal) and not expr.sql.startswith("CAST"):
            return f"CAST({expr.sql} AS {expr.type.value})"
        return self.expr(expr)

    def expr(self, expr: Expr) -> str:
        match expr:
            case Column(table=table, name=name):
                return f"{table}.{name}" if table else name
            case Literal(sql=sql):
                return sql
            case Call():
                return self.call(expr, [self.expr(arg) for arg in expr.args])
            case Aggregate():
                return self.aggregate(expr, [self._typed(arg) for arg in expr.args])
            case Subquery():
                return self.subquery(expr, self.query(expr.query))
        raise TypeError(expr)

    def template(self, form: Form) -> str:
        return form.template

    def call(self, call: Call, args: list[str]) -> str:
        more = "".join(f", {arg}" for arg in args[len(call.form.parameters) :])
        return self.template(call.form).format(*args, more=more)

    def aggregate(self, call: Aggregate, args: list[str]) -> str:
        distinct = "DISTINCT " if call.is_distinct else ""
        if call.form.literals_from is not None:
            start = call.form.literals_from
            args[start:] = map(self.expr, call.args[start:])
        sql = self.template(call.form).format(*args, distinct=distinct)
        if call.filter:
            sql += f" FILTER (WHERE {self.expr(call.filter)})"
        return f"{sql} OVER ({self._window(call.over)})" if call.over else sql

    def _window(self, window: Window) -> str:
        parts = []
        if window.partition:
            parts.append(
                "PARTITION BY " + ", ".join(map(self._typed, window.partition))
            )
        keys = list(window.order)
        keys += self._tie_breakers(window.order) if window.is_total else []
        if keys:
            listed = ", ".join(self._sorted_by(key) + key.direction for key in keys)
            parts.append(f"ORDER BY {listed}")
        return " ".join([*parts, window.frame]).strip()

    def subquery(self, subquery: Subquery, query: str) -> str:
        return subquery.template.format(*map(self.expr, subquery.args), query=query)


class DuckDBRenderer(Renderer):
    """The same statement, with DuckDB's spelling of the few forms that it spells otherwise."""

    def template(self, form: Form) -> str:
        return form.duckdb or form.template
