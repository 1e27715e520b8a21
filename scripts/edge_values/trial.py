"""The cases of a form, and the statements that compute them.

A *case* is the form's arguments in one row, or in a few for an aggregate or a window. Many cases share a statement,
which is split only if it fails.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

from differential.engines import Answer, Engine, Failure
from differential.values import Rows

from .forms import Form, required
from .pools import quote

# For each row, the place of each argument in its pool.
Case = tuple[tuple[int, ...], ...]
# Runs the cases with these numbers in one statement.
Runner = Callable[[Sequence[int]], dict[int, Rows] | Failure]

# Gives each case's values as text, or its error.
EACH_CASE = """
    CREATE FUNCTION each_case(query text, cases int) RETURNS TABLE(id int, v text, error text)
    LANGUAGE plpgsql AS $$ BEGIN FOR number IN 0..cases - 1 LOOP BEGIN
        RETURN QUERY EXECUTE 'SELECT $1, CASE num_nulls(v) WHEN 0 THEN concat(v) END, NULL FROM ('
            || query || ' OFFSET 0) AS s' USING number;
    EXCEPTION WHEN OTHERS THEN RETURN QUERY SELECT number, NULL, SQLERRM;
    END; END LOOP; END $$"""

_MOST_ROWS = 5
_NO_TABLE = "42P01"
_SETS = ("generate_series", "json_object_keys")


def _query(form: Form, arguments: Sequence[str], source: str, is_one: bool) -> str:
    """Selects each case's `id`, unless there is only one, and its values `v` in order."""
    value = form.template.format(*arguments, partition="PARTITION BY id" * (not is_one))
    ending = {"window": " ORDER BY n", "aggregate": " GROUP BY id" * (not is_one)}
    key = "id, " * (not is_one)
    return f"SELECT {key}{value} AS v{source}{ending.get(form.kind, '')}"


def _by_case(answer: Answer, numbers: Sequence[int]) -> dict[int, Rows] | Failure:
    if isinstance(answer, Failure):
        return answer
    found = {number: Rows(answer.kinds[1:], []) for number in numbers}
    for number, value in answer.cells:
        found.setdefault(int(number or ""), Rows((), [])).cells.append((value,))
    return found


def sample_cases(form: Form, most: int, draw: random.Random) -> list[Case]:
    """All cases if they are few enough, or else a sample in which each value has its share."""
    sizes = [len(pool) for pool in form.pools]
    if form.kind == "scalar" and math.prod(sizes) <= most:
        return [(row,) for row in itertools.product(*map(range, sizes))]

    def deal(size: int) -> Iterator[int]:
        while True:
            yield from draw.sample(range(size), size)

    rows = zip(*map(deal, sizes), strict=False) if sizes else itertools.repeat(())
    if form.kind == "scalar":
        return [(row,) for row in itertools.islice(rows, most)]
    nulls = tuple(size - 1 for size in sizes)
    cases: list[Case] = [(nulls,)]
    for _ in range(min(most, 100)):
        # Repeated values and NULLs matter to an aggregate.
        choices = [next(rows), next(rows), next(rows), nulls]
        cases.append(tuple(draw.choices(choices, k=draw.randint(1, _MOST_ROWS))))
    return cases


class Table:
    """Has the columns `id`, `n` and one for each argument. An engine gets it when first asked."""

    def __init__(self, name: str, form: Form, cases: list[Case]) -> None:
        self.name, self.cases = name, cases
        self.columns = [f"a{place}" for place in range(len(form.pools))]
        self._engines: set[Engine] = set()
        # Each row is one number, since a long VALUES is slow to plan.
        sizes = [*map(len, form.pools), _MOST_ROWS]
        units = [math.prod(sizes[:place]) for place in range(len(sizes) + 1)]
        codes = ",".join(
            str(sum(d * u for d, u in zip((*row, n, number), units, strict=True)))
            for number, case in enumerate(cases)
            for n, row in enumerate(case)
        )
        items = [f"code / {units[-1]} AS id", f"code / {units[-2]} % {_MOST_ROWS} AS n"]
        for pool, unit, column in zip(form.pools, units, self.columns, strict=False):
            arms = " ".join(f"WHEN {n} THEN {pool.sql(n)}" for n in range(len(pool)))
            items.append(f"CASE code / {unit} % {len(pool)} {arms} END AS {column}")
        self._definition = (
            f"CREATE TABLE {name} AS SELECT {', '.join(items)} FROM (SELECT"
            f" unnest(CAST(string_to_array('{codes}', ',') AS BIGINT[])) AS code) AS c"
        )

    def ask(self, engine: Engine, sql: str) -> Answer:
        if engine not in self._engines:
            required(engine.run(self._definition), self._definition)
            self._engines.add(engine)
        answer = engine.run(sql)
        if isinstance(answer, Failure) and answer.sqlstate == _NO_TABLE:
            # After a crash the engine has started again, without its tables.
            engine.run(self._definition)
            return engine.run(sql)
        return answer


class Trial:
    """A form's cases with PostgreSQL's answers, and the ways of asking for ours."""

    def __init__(self, form: Form, table: Table, postgres: Engine) -> None:
        self.form, self.table = form, table
        # A function that gives a set needs a statement of its own.
        self.can_share = form.kind == "scalar" and form.name not in _SETS
        self.expected: dict[int, Answer] = {}
        numbers = range(len(table.cases))
        answers = self.on_columns(postgres)(numbers)
        if not isinstance(answers, Failure):
            self.expected |= answers
            return
        source = f" FROM {table.name} WHERE id = "
        shape = postgres.run(_query(form, table.columns, f"{source}-1", False))
        if isinstance(shape, Failure):
            self.expected = dict.fromkeys(numbers, shape)
            return
        self.expected = {number: Rows(shape.kinds[1:], []) for number in numbers}
        query = quote(_query(form, table.columns, f"{source}$1", False))
        each = postgres.run(f"SELECT * FROM each_case({query}, {len(numbers)})")
        for number, value, error in required(each, query).cells:
            known = self.expected[int(number or "")]
            if error is not None:
                self.expected[int(number or "")] = Failure(error)
            elif isinstance(known, Rows):
                known.cells.append((value,))

    def valid(self, draw: random.Random) -> list[int]:
        numbers = [n for n, answer in self.expected.items() if isinstance(answer, Rows)]
        return draw.sample(numbers, len(numbers))

    def invalid(self, draw: random.Random) -> list[int]:
        """Each of PostgreSQL's messages comes once before any comes again."""
        by_message: dict[str, list[int]] = {}
        for number in draw.sample(list(self.expected), len(self.expected)):
            if isinstance(answer := self.expected[number], Failure):
                by_message.setdefault(answer.message[:24], []).append(number)
        turns = itertools.chain(*itertools.zip_longest(*by_message.values()))
        return [number for number in turns if number is not None]

    def by_last_arguments(self, numbers: Sequence[int]) -> list[list[int]]:
        groups: dict[tuple[int, ...], list[int]] = {}
        for number in numbers:
            groups.setdefault(self.table.cases[number][0][1:], []).append(number)
        return list(groups.values())

    def _constants(self, row: tuple[int, ...]) -> list[str]:
        return [pool.sql(at) for pool, at in zip(self.form.pools, row, strict=True)]

    def alone(self, number: int) -> str:
        """A statement that needs no table."""
        case, columns = self.table.cases[number], self.table.columns
        if self.form.kind == "scalar":
            return _query(self.form, self._constants(case[0]), "", True)
        rows = (", ".join([str(n), *self._constants(r)]) for n, r in enumerate(case))
        names = ", ".join(["n", *columns])
        source = f" FROM (VALUES ({'), ('.join(rows)})) AS t({names})"
        return _query(self.form, columns, source, True)

    def is_refused(self, engine: Engine) -> bool:
        """Whether the form fails on columns, whatever they hold."""
        source = f" FROM {self.table.name} WHERE id % 2 = 2"
        sql = _query(self.form, self.table.columns, source, False)
        return isinstance(self.table.ask(engine, sql), Failure)

    def on_columns(self, engine: Engine, is_mixed: bool = False) -> Runner:
        """If `is_mixed`, all arguments but the first are constants, which the cases share."""

        def run(numbers: Sequence[int]) -> dict[int, Rows] | Failure:
            arguments, source = self.table.columns, f" FROM {self.table.name}"
            if is_mixed:
                constants = self._constants(self.table.cases[numbers[0]][0])
                arguments = [arguments[0], *constants[1:]]
            others = {*range(len(self.table.cases))}.difference(numbers)
            if len(others) > len(numbers):
                source += f" WHERE id IN ({', '.join(map(str, numbers))})"
            elif others:
                source += f" WHERE id NOT IN ({', '.join(map(str, others))})"
            sql = _query(self.form, arguments, source, False)
            return _by_case(self.table.ask(engine, sql), numbers)

        return run

    def on_constants(self, engine: Engine) -> Runner:
        def run(numbers: Sequence[int]) -> dict[int, Rows] | Failure:
            if len(numbers) == 1:
                answer = engine.run(self.alone(numbers[0]))
                return answer if isinstance(answer, Failure) else {numbers[0]: answer}
            items = (self.alone(n).removeprefix("SELECT ") + str(n) for n in numbers)
            answer = engine.run(f"SELECT {', '.join(items)}")
            if isinstance(answer, Failure):
                return answer
            cells = zip(numbers, answer.kinds, answer.cells[0], strict=True)
            return {number: Rows((kind,), [(cell,)]) for number, kind, cell in cells}

        return run
