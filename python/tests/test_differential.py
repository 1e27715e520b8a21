"""A short run of `scripts/differential`, and the checks that it can tell a wrong answer from a right one."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from differential import report, samples
from differential.database import Database, Settings
from differential.engines import Failure, Manylane, Postgres
from differential.expressions import call
from differential.judge import Judge, Verdict, same_answer, tolerance
from differential.render import Renderer, Script
from differential.run import Plan, Tally, Workers, choose
from differential.shrink import Finding, Shrinker, size
from differential.tree import Form, Item, Leeway, Read, Select, Type
from differential.values import Kind, Rows, same_rows

PROGRAM = "manylane"


class PlantedJudge(Judge):
    """Has a manylane that runs `wrong` wherever a statement says `right`."""

    right = wrong = ""

    def ask_manylane(self, database, script):
        steps = tuple(sql.replace(self.right, self.wrong) for sql in script.steps)
        return super().ask_manylane(database, replace(script, steps=steps))


@pytest.fixture(scope="module")
def judge(postgres_address):
    with Judge(PROGRAM, postgres_address) as judge:
        yield judge


@pytest.fixture(scope="module")
def planted(postgres_address):
    with PlantedJudge(PROGRAM, postgres_address) as judge:
        yield judge


def drawn(plan):
    for number in plan.database_numbers():
        database = plan.database(number)
        for index, statement in plan.draw(number, database):
            yield index, database, statement


def test_generated_statements_get_the_oracles_answers(judge):
    workers, tally = Workers([judge]), Tally()
    for part in workers.judge(Plan(200, statements_per_database=25)):
        tally.add(part)
    # So few statements cannot measure a share of 0.5%. Two refusals pass.
    if not tally.passes(most_refused=0.015):
        gravest = max(tally.verdicts, key=list(Verdict).index)
        worst = [f for f in tally.findings if f.outcome.verdict is gravest]
        shrunk = workers.shrink(choose(worst, 1))
        pytest.fail(f"{report.counts(tally)}\n\n{report.reproductions(shrunk)}")
    assert tally.verdicts[Verdict.AGREES] > 180
    assert tally.with_rows > 120


def test_a_planted_wrong_answer_is_found_and_shrunk(planted, tmp_path):
    planted.right, planted.wrong = "LEFT JOIN", "JOIN"
    findings = (
        Finding(index, database, statement, planted.judge(database, statement))
        for index, database, statement in drawn(Plan(1000))
        if "LEFT JOIN" in report.features(statement) and size(statement)[0] > 40
    )
    found = next(f for f in findings if f.outcome.verdict is Verdict.WRONG)
    shrunk = Shrinker(planted, found).shrink()
    assert shrunk.outcome.verdict is Verdict.WRONG
    assert report.features(shrunk.statement) <= {"LEFT JOIN", "USING", "LATERAL"}
    assert size(shrunk.statement)[0] <= 15
    assert sum(map(len, shrunk.database.tables)) <= 1

    script = report.reproduction(shrunk)
    command = [PROGRAM, "--format", "csv"]
    ran = subprocess.run(
        command,
        cwd=tmp_path,
        input=script,
        text=True,
        stdout=subprocess.PIPE,
        check=True,
    )
    assert len(ran.stdout.splitlines()[1:]) == len(shrunk.outcome.postgres.cells) == 1


@pytest.mark.parametrize(
    ("template", "ours", "verdict"),
    [
        ("({0} + 1)", "2147483648", Verdict.AVOIDS_ERROR),
        ("({0} + 1)", "-2147483648", Verdict.UNFOUNDED),
        ("({0} + 1)", "CAST(NULL AS INT)", Verdict.UNFOUNDED),
        ("({0} + 1)", "1 / 0", Verdict.FAILS_TOO),
        ("({0} % 0)", "CAST(NULL AS INT)", Verdict.UNFOUNDED),
        ("({0} - 1)", "2147483646", Verdict.AGREES),
        ("({0} - 1)", "2147483647", Verdict.WRONG),
        ("({0} - 1)", "1 / 0", Verdict.REFUSED),
        ("({0} / 2)", "1073741823.5", Verdict.DEPARTS),
        (
            "({0} * 1.0000000000 * 1.0000000000 * 1000000000000.0)",
            "1 / 0",
            Verdict.FAILS_AS_DUCKDB,
        ),
        ("({0} / 2)", "no_such(1)", Verdict.REFUSED_ALONE),
        ("no_such({0})", "1", Verdict.NO_ORACLE),
    ],
)
def test_each_verdict(planted, template, ours, verdict):
    form = Form("planted", template, (Type.INT,), Type.INT)
    expr = call(form, samples.literal(Type.INT, "2147483647"))
    planted.right, planted.wrong = Renderer().expr(expr), ours
    statement = Read(Select((Item("v", expr, Leeway.NONE),)))
    assert planted.judge(Database((), Settings()), statement).verdict is verdict


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ("0.0000000003333333333333333", Verdict.AGREES),
        ("0.000000000333333333", Verdict.FEWER_DIGITS),
        ("0.00000000033333333", Verdict.WRONG),
    ],
)
def test_a_quotient_with_few_digits_is_counted_apart(planted, ours, verdict):
    form = Form("planted", "({0} / 3000000000)", (Type.DECIMAL,), Type.DECIMAL)
    expr = call(form, samples.literal(Type.DECIMAL, "1.0"))
    planted.right, planted.wrong = Renderer().expr(expr), f"'{ours}'::DECIMAL(38, 30)"
    statement = Read(Select((Item("v", expr, Leeway.ROUNDED),)))
    assert planted.judge(Database((), Settings()), statement).verdict is verdict


@pytest.mark.parametrize(
    ("kind", "type", "leeway", "a", "b", "is_same"),
    [
        (Kind.EXACT, Type.DECIMAL, Leeway.NONE, "1.50", "1.5", True),
        (Kind.EXACT, Type.BIGINT, Leeway.NONE, "9007199254740993", "9007199254740992", False),
        (Kind.EXACT, Type.DECIMAL, Leeway.ROUNDED, "0.66666666666666666667", "0.6666666666666667", True),
        (Kind.EXACT, Type.DECIMAL, Leeway.ROUNDED, "0.66666666666666666667", "0.66666666666667", False),
        (Kind.DOUBLE, Type.DOUBLE, Leeway.NONE, "NaN", "nan", True),
        (Kind.DOUBLE, Type.DOUBLE, Leeway.SUMMED, "NaN", "Infinity", False),
        (Kind.DOUBLE, Type.DOUBLE, Leeway.SUMMED, "0", "1e-13", True),
        (Kind.DOUBLE, Type.DOUBLE, Leeway.ROUNDED, "0", "1e-13", False),
        (Kind.DOUBLE, Type.DOUBLE, Leeway.SUMMED, "1", "1.00000001", False),
        (Kind.TEXT, Type.TEXT, Leeway.NONE, "", None, False),
        (Kind.INTERVAL, Type.INTERVAL, Leeway.NONE, "1 mon -1 days", "1 month -1 day", True),
        (Kind.INTERVAL, Type.INTERVAL, Leeway.NONE, "1 day", "24:00:00", False),
        (Kind.INTERVAL, Type.INTERVAL, Leeway.EQUAL, "1 day", "24:00:00", True),
        (Kind.TIMESTAMP, Type.TIMESTAMPTZ, Leeway.NONE, "2024-01-01 01:00:00+01", "2024-01-01 00:00:00+00", True),
        (Kind.TIMESTAMP, Type.TIMESTAMPTZ, Leeway.NONE, "2024-01-01 00:00:00", "2024-01-01 00:00:00+00", False),
    ],
)  # fmt: skip
def test_only_rounding_is_forgiven(kind, type, leeway, a, b, is_same):
    left, right = Rows((kind,), [(a,)]), Rows((kind,), [(b,)])
    assert same_rows(left, right, False, [tolerance(type, leeway)]) == is_same


def test_copies_and_order_count():
    def rows(text):
        return Rows((Kind.EXACT,), [(digit,) for digit in text])

    assert same_rows(rows("112"), rows("211"))
    assert not same_rows(rows("112"), rows("211"), ordered=True)
    assert not same_rows(rows("112"), rows("122"))


def test_statements_are_valid_and_do_not_depend_on_the_order_of_rows(postgres_address):
    def turned(table):
        columns = (replace(c, cells=c.cells[::-1]) for c in table.columns)
        return replace(table, columns=tuple(columns))

    def answer(engine, script):
        answers = [engine.run(sql) for sql in (*script.steps, *script.cleanup)]
        failures = [a for a in answers if isinstance(a, Failure)]
        return failures[0] if failures else answers[len(script.steps) - 1]

    plan, compared = Plan(1000, seed=1, statements_per_database=250), 0
    for number in plan.database_numbers():
        database = plan.database(number)
        reverse = replace(database, tables=tuple(map(turned, database.tables)))
        with Postgres(postgres_address) as first, Postgres(postgres_address) as second:
            first.prepare(database.oracle_setup())
            second.prepare(reverse.oracle_setup())
            for _, statement in plan.draw(number, database):
                script = Renderer().statement(statement)
                a, b = answer(first, script), answer(second, script)
                if isinstance(a, Rows) and isinstance(b, Rows):
                    assert same_answer(statement, a, b), script
                    compared += 1
    assert compared > 0.93 * plan.statements


def test_every_kind_of_statement_is_drawn():
    seen = set().union(*(report.features(s) for _, _, s in drawn(Plan(2000))))
    wanted = """JOIN,LEFT JOIN,RIGHT JOIN,FULL JOIN,CROSS JOIN,USING,LATERAL,GROUP BY,HAVING,FILTER,ROLLUP
        DISTINCT aggregate,percentile_cont,ROWS window,RANGE window,GROUPS window,DISTINCT ON,LIMIT,OFFSET
        UNION,EXCEPT ALL,INTERSECT ALL,WITH,VIEW,INSERT,UPDATE,DELETE,EXISTS,NOT IN,ANY,ALL,scalar subquery
        AT TIME ZONE,time - time,interval * number,to_char,SIMILAR TO,precedence,merged IN lists,random"""
    assert {name.strip() for name in wanted.replace("\n", ",").split(",")} <= seen


def test_a_seed_gives_the_same_statements_in_any_process():
    code = """
from differential.run import Plan
plan = Plan(100, seed=7)
print(plan.database(0), list(plan.draw(0, plan.database(0))))"""
    scripts = Path(__file__).parents[2] / "scripts"
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=scripts,
            env={**os.environ, "PYTHONHASHSEED": seed},
        )
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize("is_parquet", [False, True])
def test_a_table_spans_16_partitions(judge, is_parquet):
    database = Plan(200).database(1)
    table = database.tables[0]
    table = replace(table, columns=table.columns[:2], is_parquet=is_parquet)
    script = Script(("EXPLAIN SELECT k, count(*) FROM t0 GROUP BY k",))
    plan = str(judge.ask_manylane(replace(database, tables=(table,)), script))
    assert ("16 groups" if is_parquet else "format=memory, partitions=16") in plan


@pytest.mark.parametrize(
    ("sent", "message"), [(signal.SIGKILL, "lost"), (signal.SIGSTOP, "no answer")]
)
def test_a_crash_or_a_hang_is_reported_and_survived(sent, message):
    with Manylane(PROGRAM, timeout_seconds=60) as engine:
        engine.prepare(["CREATE TABLE t AS SELECT 7 AS n"])
        engine.process.send_signal(sent)
        engine.timeout_seconds = 3
        failure = engine.run("SELECT n FROM t")
        assert failure.fault
        assert message in failure.message
        assert engine.run("SELECT n FROM t").cells == [("7",)]
