"""The logic of bench/ that could publish a wrong figure."""

import random
import sys
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import report
from harness import BenchError, summary
from harness.answers import Expected
from harness.results import Result, ResultStore
from harness.suites import load_suite
from harness.tables import Table, geometric_means, rewrite
from sections import cluster, planner

PAGE = """Before.
<!-- table: a -->
old
<!-- end -->
Between.
<!-- table: b -->
<!-- end -->
After.
"""
RESULT = Result({"core": Table(["Workload", "Ratio"], [["disc", 1.5]])}, "Once.")
FACTS = {"manylane": "1234", "machine": "two cores", "DuckDB": "2.0.1"}


def test_rewriting_changes_only_the_blocks():
    blocks = {"a": r"new \1", "b": "more", "elsewhere": "unused"}
    page = rewrite(PAGE, blocks)
    assert page == (
        "Before.\n<!-- table: a -->\n\nnew \\1\n\n<!-- end -->\n"
        "Between.\n<!-- table: b -->\n\nmore\n\n<!-- end -->\nAfter.\n"
    )
    assert rewrite(page, blocks) == page


def test_a_lost_end_marker_does_not_swallow_prose():
    with pytest.raises(BenchError, match="table: a --> has no"):
        rewrite(PAGE.replace("old\n<!-- end -->\n", ""), {"a": "", "b": ""})


def test_a_table_that_nothing_makes_is_an_error():
    with pytest.raises(BenchError, match="nothing makes the table b"):
        rewrite(PAGE, {"a": ""})


def test_the_pages_have_only_markers_that_the_report_fills():
    report.check_pages()


def test_markdown_has_three_digits_and_bold_ratios():
    rows = [["a", 1234.5, 0.456], ["b", 9.999, None], ["c", 7, 12.34]]
    assert Table(["Name", "Time", "Ratio"], rows).markdown().splitlines() == [
        "| Name | Time | Ratio |",
        "|---|--:|--:|",
        "| a | 1,234 | **0.46** |",
        "| b | 10.0 |  |",
        "| c | 7 | **12.3** |",
    ]


def test_the_headline_is_from_parquet_and_shows_a_loss():
    columns = ["manylane", "DuckDB", "Polars", "DataFusion", "Ratio"]
    win, loss = [1.0, 2.0, 3.0, 4.0, 2.0], [4.0, 3.0, 2.0, None, 0.5]
    core = [["vecadd", "Parquet", *loss], ["vecadd", "memory", *win]]
    suite = Table(["Workload", *columns], [["q1", *loss], ["Geometric mean", *win]])
    tables = {
        "core": Table(["Workload", "From", *columns], core),
        "etl": suite,
        "tpch": suite,
    }
    lines = summary.headline(tables).markdown().splitlines()
    assert lines[2] == "| Add two columns | 4.00 | **2.00** | 3.00 |  |"
    assert lines[4] == "| TPC-H, geometric mean | **1.00** | 3.00 | 2.00 | 4.00 |"
    assert summary.losses(tables).rows[0] == ["core", "vecadd, Parquet (0.50)"]


def test_an_engine_that_sat_out_has_no_mean():
    means = geometric_means([{"a": 2.0, "b": 1.0}, {"a": 8.0}])
    assert means == {"a": pytest.approx(4)}


def test_saved_results_resume_under_their_own_commit(tmp_path):
    ResultStore(tmp_path, "first").save("core", RESULT, FACTS)
    (tmp_path / "etl.partial").write_text('{"commit": ')
    store = ResultStore(tmp_path, "second")
    assert (store.commit, store.results) == ("first", {"core": RESULT})
    store.save("vectors", RESULT, FACTS | {"faiss": "1.13"})
    assert ResultStore(tmp_path, "third").facts == FACTS | {"faiss": "1.13"}


@pytest.mark.parametrize("key", FACTS)
def test_results_of_another_program_machine_or_peer_are_refused(tmp_path, key):
    other = FACTS | {key: "other"}
    ResultStore(tmp_path / "a", "first").save("core", RESULT, FACTS)
    with pytest.raises(BenchError, match=f"{key} = {FACTS[key]}.*with other"):
        ResultStore(tmp_path / "a", "first").save("etl", RESULT, other)

    ResultStore(tmp_path / "b", "first").save("etl", RESULT, other)
    (tmp_path / "b/etl.json").rename(tmp_path / "a/etl.json")
    with pytest.raises(BenchError, match="cannot be mixed"):
        ResultStore(tmp_path / "a", "first")


@pytest.mark.parametrize(
    ("got", "want", "agrees"),
    [
        ([2, None, 1], [1, 2, None], True),
        ([1, 1, 2], [1, 2, 2], False),
        ([1], [1, 1], False),
        ([2**60 + 1], [2**60], False),
        ([1 + 1e-12], [1.0], True),
        ([1 + 1e-7], [1.0], False),
        ([float("nan")], [float("nan")], True),
        ([float("nan"), 1.0], [None, 1.0], False),
        ([2.0], [2], True),
        ([2.5], [2], False),
        ([Decimal("0.33")], [1 / 3], True),
        ([Decimal("0.31")], [1 / 3], False),
        (["a"], [1], False),
    ],
)
def test_answers_are_compared_by_value(got, want, agrees):
    assert Expected(pa.table({"a": want})).matches(pa.table({"b": got})) == agrees


def test_rows_are_compared_whole_and_in_order_only_on_request():
    want = pa.table({"k": [1, 1, 2], "v": ["a", "b", "c"]})
    crossed = pa.table({"k": [1, 1, 2], "v": ["a", "c", "b"]})
    assert not Expected(want).matches(crossed)
    assert Expected(want, check=[0]).matches(crossed)
    assert Expected(want).matches(want.take([2, 0, 1]))
    assert not Expected(want, ordered=[0]).matches(want.take([2, 0, 1]))
    assert Expected(want, ordered=[0]).matches(want.take([1, 0, 2]))


def test_a_further_suite_is_found_or_explained(tmp_path):
    with pytest.raises(BenchError, match="no clickbench.toml.*--suites"):
        load_suite("clickbench", tmp_path)
    (tmp_path / "own.toml").write_text(
        '[q]\ntables = []\nsql = "SELECT 1"\npolars = ""'
    )
    [workload] = load_suite("own", tmp_path, tmp_path)
    assert (workload.sql(), workload.sql("polars")) == ("SELECT 1", "")


def test_the_cluster_estimate_on_a_case_worked_by_hand(monkeypatch):
    monkeypatch.setattr(cluster, "CORES", 2)
    monkeypatch.setattr(cluster, "THREADS", 1)
    figures = {
        "Fused": 299,
        "One process": 256,
        "Stages": 3,
        "MB read": 350,
        "MB shuffled": 0,
    }
    estimate = cluster.estimate(figures, task_s=0.007)
    # Three stages of 160 tasks cost 3.36 s, and each GB saves 1/3 - 1/12.5 s.
    assert estimate["10 machines beat one from, GB"] == 13
    assert estimate["100 machines beat 10 from, GB"] == 420
    assert estimate["The link at which cores become the limit, Gbit/s"] == 75


def test_shuffling_reorders_every_list_of_tables_and_nothing_else():
    sql = "select extract(year from d), x from a, b b1,\nc where x in (select y from e, f where z)"
    forms = {planner.shuffled(sql, random.Random(seed)) for seed in range(200)}
    assert len(forms) == 12
    assert (
        "select extract(year from d), x from c, a, b b1 where x in (select y from f, e where z)"
        in forms
    )
