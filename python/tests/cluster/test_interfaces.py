"""The program's commands, and the Python package."""

import re
import socket
import subprocess
import time
from pathlib import Path

import pytest

import manylane

PROGRAM = "manylane-cluster"
SUM = "SELECT sum(value % 10) AS n FROM range(2000000)"


def run(*command, **options):
    ended = subprocess.run(
        command, capture_output=True, text=True, check=False, **options
    )
    return ended.returncode, ended.stdout, ended.stderr


def test_the_rows_of_each_executor_are_shown(cluster):
    _, out, _ = run(*cluster.command("--format=csv", f"EXPLAIN ANALYZE {SUM}"))
    shares = dict(
        re.findall(r"([\d.:]+): rows_cpu=(\d+)", out.partition("executors,")[2])
    )
    assert set(shares) == {executor.address for executor in cluster.executors}
    assert sum(map(int, shares.values())) == 2000000
    status, out, err = run(*cluster.command("--format=csv", "--timing", SUM))
    assert (status, out) == (0, "n\n9000000\n")
    assert all(f"cpu at {executor.address}" in err for executor in cluster.executors)
    assert "no kernel ran" in run(*cluster.command("--device=off", "--timing", SUM))[2]


def test_explain_shows_fused_stages_and_runs_nothing(cluster):
    status, out, _ = run(
        *cluster.command("EXPLAIN SELECT sum(1 / value) FROM range(1000000000000000)")
    )
    assert status == 0
    assert re.search(
        "stage 1.*partitions=3.*FusedExec.*stage 2.*not fused", out, re.DOTALL
    )


def test_standard_input_is_the_clients_own(cluster, views):
    sql = f"{views}; SELECT sum(id) AS n FROM '/dev/stdin' JOIN a USING (id)"
    assert run(*cluster.command("--format=csv", sql), input="id\n3\n4\n") == (
        0,
        "n\n7\n",
        "",
    )


def listening(pid):
    links = {path.readlink().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        line.split()
        for table in ["tcp", "tcp6"]
        if (path := Path("/proc/net", table)).exists()
        for line in path.read_text().splitlines()
    ]
    return [
        row[1].split(":")[0]
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in links
    ]


def test_only_loopback_is_bound(cluster):
    assert listening(cluster.executors[0].process.pid) == ["0100007F"] * 2
    assert "[default: 127.0.0.1:50050]" in " ".join(
        run(PROGRAM, "scheduler", "--help")[1].split()
    )


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["scheduler", "--bind=0.0.0.0:0"], 2, "say with --advertise"),
        (["executor", "--advertise=name:1"], 2, "without a port"),
        (["sql", "--scheduler=name", "SELECT 1"], 2, "give a host and a port"),
        (["local", "--executors=0"], 2, "--executors"),
        (
            ["local", "--executor-device=cuda:99", "SELECT 1"],
            1,
            "the cluster has not started",
        ),
        (["executor", "--work-dir=/absent"], 1, "cannot make a folder in '/absent'"),
    ],
)
def test_wrong_calls_name_their_cause(arguments, status, words):
    got, _, err = run(PROGRAM, *arguments)
    assert (got, words in err) == (status, True), err


def test_a_taken_port_and_an_absent_scheduler():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert (
            f"cannot listen on {address}"
            in run(PROGRAM, "scheduler", "--bind", address)[2]
        )
        with pytest.raises(
            manylane.ClusterError, match=f"cannot reach a scheduler at {address}"
        ):
            manylane.cluster.connect(address)
    with pytest.raises(manylane.UsageError, match="cannot start absent"):
        manylane.cluster.connect(program="absent")


def test_a_local_cluster_dies_with_its_client():
    command = [
        PROGRAM,
        "local",
        "--executors=2",
        "SELECT count(*) FROM range(1000000000000000) WHERE value % 7 = 3",
    ]
    with subprocess.Popen(command) as client:
        children = []
        while len(children) < 3:
            lists = Path(f"/proc/{client.pid}/task").glob("*/children")
            children = [child for path in lists for child in path.read_text().split()]
        client.kill()

    def is_alive(child):
        try:
            return Path(f"/proc/{child}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    while any(map(is_alive, children)):
        time.sleep(0.02)


def test_results_become_frames_and_tables(remote, con):
    sql = "SELECT value AS n, $name AS s FROM range(1000000) WHERE value < $most"
    result = remote.sql(sql, {"name": "'; --", "most": 2})
    assert result.columns == ["n", "s"]
    assert result.to_pandas().to_dict("list") == {"n": [0, 1], "s": ["'; --"] * 2}
    assert result.to_polars()["n"].to_list() == list(result.to_numpy()["n"]) == [0, 1]
    con.register("fetched", result)
    assert con.sql("SELECT count(*) AS n FROM fetched").to_arrow().to_pylist() == [
        {"n": 2}
    ]
    assert remote.sql("SET cluster.partitions = 2").columns == []
    remote.close()
    with pytest.raises(manylane.UsageError, match="closed"):
        remote.sql("SELECT 1")
