"""What a statement's form costs: the order of its FROM clauses, and its length."""

import random
import re
import statistics
from collections.abc import Callable
from dataclasses import replace

from harness.program import time_script
from harness.results import Result
from harness.suites import Workload, load_suite
from harness.tables import Cell, Table

from . import Setup

SHUFFLES = 3
ROUNDS = 3
# Two or more tables between commas, each perhaps with an alias.
FROM_LIST = re.compile(r"(?<=\bfrom\s)(?:\w+(?:\s\w+)?,\s)+\w+(?:\s\w+)?(?=\swhere\b)")
SOURCE = "CREATE TABLE t AS SELECT value AS x FROM range(1000)"


def shuffled(sql: str, rng: random.Random) -> str:
    def shuffle(found: re.Match[str]) -> str:
        tables = re.split(r",\s", found[0])
        return ", ".join(rng.sample(tables, len(tables)))

    return FROM_LIST.sub(shuffle, sql)


def slowdowns(setup: Setup, workload: Workload, rng: random.Random) -> list[float]:
    """Each shuffled form's time over that of the query as written."""
    forms = [workload] + [
        replace(workload, entry=workload.entry | {"sql": shuffled(workload.sql(), rng)})
        for _ in range(SHUFFLES)
    ]
    expected = workload.expected()
    rounds = [
        [it.time_program(setup.command, False, setup.runs, expected) for it in forms]
        for _ in range(ROUNDS)
    ]
    written, *others = map(min, zip(*rounds, strict=True))
    return [ms / written for ms in others]


def from_order(setup: Setup) -> Table:
    rng = random.Random(0)
    found = [
        (slowdown, workload.name)
        for workload in load_suite("tpch", setup.data)
        if FROM_LIST.search(workload.sql())
        for slowdown in slowdowns(setup, workload, rng)
    ]
    most, name = max(found)
    mean = statistics.geometric_mean(slowdown for slowdown, _ in found)
    return Table(
        ["Shuffled queries", "Geometric mean", "Most", "In"],
        [[len(found), mean, most, name]],
    )


def chained_ctes(step: str, count: int) -> list[str]:
    steps = "".join(f", c{n + 1} AS ({step.format(n=n)})" for n in range(count))
    return [f"WITH c0 AS (SELECT x FROM t){steps} SELECT sum(x) FROM c{count}"]


def cases(count: int) -> list[str]:
    step = "SELECT CASE WHEN x > {n} THEN x - 1 ELSE x + 1 END AS x FROM c{n}"
    return chained_ctes(step, count)


def filters(count: int) -> list[str]:
    return chained_ctes("SELECT x + 1 AS x FROM c{n} WHERE x > {n}", count)


def summary(count: int) -> list[str]:
    columns = ", ".join(f"x + {n} AS c{n}" for n in range(count))
    return [f"SUMMARIZE SELECT {columns} FROM t"]


def inserts(count: int) -> list[str]:
    return [
        statement
        for n in range(count)
        for statement in (f"INSERT INTO t VALUES ({n})", "SELECT sum(x) FROM t")
    ]


JOBS: dict[str, tuple[Callable[[int], list[str]], int]] = {
    "Chained CTEs, each with a `CASE`": (cases, 12),
    "Chained CTEs, each with a filter": (filters, 15),
    "Columns in a `SUMMARIZE`": (summary, 200),
    "Pairs of `INSERT` and `SELECT`": (inserts, 300),
}


def growth(setup: Setup) -> Table:
    def best(script: list[str]) -> float:
        return min(
            sum(time_script(setup.command, [SOURCE, *script])[1:])
            for _ in range(setup.runs)
        )

    rows: list[list[Cell]] = []
    for title, (script, count) in JOBS.items():
        small, large = best(script(count)), best(script(10 * count))
        rows.append([title, count, small, large, large / small])
    return Table(["Job", "How many", "Time", "With ten times as many", "Growth"], rows)


def measure(setup: Setup) -> Result:
    return Result(
        {"planner": growth(setup), "from-order": from_order(setup)},
        f"TPC-H at scale {setup.scale:g}, best of {ROUNDS * setup.runs}. "
        f"The long statements read 1,000 rows, best of {setup.runs} with no warm-up.",
    )
