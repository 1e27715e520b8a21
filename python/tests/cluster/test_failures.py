"""Executors, devices, clients and the scheduler that fail in mid-query."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import manylane

# By the moment of the kill, a job may have to start again.
pytestmark = pytest.mark.filterwarnings("ignore:.*; the query runs again")

ENDLESS = "SELECT count(*) FROM range(1000000000000000) WHERE value % 7 = 3"
ROWS = 3_000_000
TOTALS = [{"n": ROWS, "total": sum(range(ROWS))}]


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def wait_until_busy(executor):
    before = executor.ticks()
    wait_until(lambda: executor.ticks() > before + 20)


def is_idle(executor):
    before = executor.ticks()
    time.sleep(0.3)
    return executor.ticks() <= before + 1


def blocks(cluster, stage=None):
    """The files of shuffles, which are in a folder for each executor, job and stage."""
    places = [
        Path(folder, name).relative_to(cluster.folder)
        for folder, _, names in os.walk(cluster.folder)
        for name in names
    ]
    return [
        path
        for path in places
        if path.suffix == ".arrow" and stage in (None, path.parts[2])
    ]


@pytest.fixture
def pair(bare):
    for _ in range(2):
        bare.add("--device=cpu", "--threads=1")
    return bare


def kill_during(cluster, sql, is_time):
    """The second executor is held still until the first can die, so that the query cannot have ended."""
    victim, survivor = cluster.executors
    with ThreadPoolExecutor() as threads, cluster.connect(partitions=12) as remote:
        running = threads.submit(remote.sql, sql)
        wait_until(lambda: is_time() or running.done())
        survivor.process.send_signal(signal.SIGSTOP)
        assert not running.done()
        victim.kill()
        survivor.process.send_signal(signal.SIGCONT)
        return running.result().to_arrow().to_pylist()


# A stage that has lost its input starts again, and Ballista then lists its earlier output too.
@pytest.mark.parametrize("stage", ["1", "2", "3"])
def test_a_query_outlives_an_executor_in_any_stage(pair, stage):
    rows = 1_000_000
    groups = f"SELECT value % 200000 AS k, count(*) AS n, sum(value) AS total FROM range({rows}) GROUP BY k"
    fewer = f"SELECT k / 2 AS k, sum(n) AS n, sum(total) AS total FROM ({groups}) GROUP BY 1"
    got = kill_during(pair, fewer, lambda: len(blocks(pair, stage)) >= 5)
    assert len(got) == 100_000
    assert [sum(row[name] for row in got) for name in ["n", "total"]] == [
        rows,
        sum(range(rows)),
    ]


@pytest.mark.parametrize("target", ["out/", "out.csv"])
def test_a_copy_outlives_an_executor_with_each_row_once(pair, con, tmp_path, target):
    sql = f"COPY (FROM range({ROWS})) TO '{tmp_path}/{target}' (FORMAT csv)"
    kill_during(pair, sql, lambda: len(blocks(pair)) >= 5)
    sums = con.sql(
        f"SELECT count(*) AS n, sum(value) AS total FROM '{tmp_path}/{target}'"
    )
    assert sums.to_arrow().to_pylist() == TOTALS
    assert os.listdir(tmp_path) == [target.rstrip("/")]


def test_a_query_fails_once_no_executor_is_left(bare):
    with ThreadPoolExecutor() as threads, bare.connect() as remote:
        with pytest.raises(manylane.ClusterError, match="has no executors"):
            remote.sql(ENDLESS)
        executor = bare.add("--threads=1")
        running = threads.submit(remote.sql, ENDLESS)
        wait_until_busy(executor)
        executor.kill()
        with pytest.raises(manylane.ClusterError, match="the cluster has given up"):
            running.result()
    assert blocks(bare)
    bare.add()
    assert not blocks(bare)


def test_the_cpu_takes_over_within_a_task(bare, second_device):
    if second_device == "cpu":
        pytest.skip("there is no OpenCL")
    bare.add("--device=opencl,cpu", "--threads=1", MANYLANE_GPU_WITHOUT="f64")
    with (
        bare.connect() as remote,
        pytest.warns(manylane.EngineWarning, match="the CPU took over from opencl:0"),
    ):
        result = remote.sql(
            "SELECT sum(CAST(value AS DOUBLE) / 2) AS total FROM range(2000000)"
        )
    assert result.to_arrow()["total"][0].as_py() == sum(range(2000000)) / 2


def test_an_executor_keeps_to_its_memory(bare):
    bare.add("--memory=2MB", "--threads=1")
    sql = "SELECT count(*) FROM range(3000000) AS a JOIN range(3000000) AS b ON a.value * 77 = b.value * 91"
    with (
        bare.connect() as remote,
        pytest.raises(manylane.OutOfMemoryError, match="on the executor"),
    ):
        remote.sql(sql)


def test_a_query_ends_with_its_client_and_frees_its_threads(pair):
    with subprocess.Popen(pair.command(ENDLESS)) as client:
        for executor in pair.executors:
            wait_until_busy(executor)
        client.kill()
    wait_until(lambda: all(map(is_idle, pair.executors)))
    with pair.connect() as remote:
        # A task that fails leaves another running, whose thread must come free too.
        for _ in range(3):
            with pytest.raises(manylane.DataError):
                remote.sql("SELECT sum(1 / value) FROM range(1000000000000000)")
        plan = remote.sql("EXPLAIN ANALYZE SELECT sum(value) FROM range(1000000)")
    assert plan.to_arrow()["plan"][-1].as_py().count("rows_cpu=500000") == 2


def test_a_failed_copy_stops_its_other_writers(pair, tmp_path):
    rows = "SELECT 1 / (value - 3000000) AS n FROM range(1000000000000000)"
    with pair.connect() as remote:
        with pytest.raises(manylane.DataError):
            remote.sql(f"COPY ({rows}) TO '{tmp_path}/out/' (FORMAT csv)")
        wait_until(lambda: all(map(is_idle, pair.executors)))
    assert not os.listdir(tmp_path)


def test_results_are_removed_once_read(pair):
    with pair.connect() as remote:
        assert (
            remote.sql("SELECT DISTINCT value % 9 FROM range(1000000)")
            .to_arrow()
            .num_rows
            == 9
        )
        wait_until(lambda: not blocks(pair))


def test_losing_the_scheduler_costs_the_running_queries(pair):
    with ThreadPoolExecutor() as threads, pair.connect() as remote:
        remote.sql("CREATE VIEW million AS FROM range(1000000)")
        running = threads.submit(remote.sql, ENDLESS)
        wait_until_busy(pair.executors[0])
        pair.scheduler.kill()
        with pytest.raises(
            manylane.ClusterError, match="was lost, and the query with it"
        ):
            running.result()
        for executor in pair.executors:
            assert executor.process.wait() == 1
            assert "has gone" in executor.log.read_text()
        pair.start_scheduler(pair.scheduler.address)
        pair.add()
        assert remote.sql(
            "SELECT max(value) AS n FROM million"
        ).to_arrow().to_pylist() == [{"n": 999999}]


def test_an_executor_that_is_asked_to_stop_leaves_nothing(bare):
    executor = bare.add()
    executor.process.terminate()
    assert executor.process.wait() == 0
    assert not list(bare.folder.glob("manylane-executor-*"))
