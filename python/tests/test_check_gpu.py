"""`scripts/check-gpu`, on PoCL and on a stand-in for a faulty card."""

import lzma
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check-gpu"

# A program with a card, `cuda:0`, whose work the real program does on the CPU. `FAULT` is what the card
# does at a statement that contains `AT`, and `BY` is what a wrong answer puts in the place of that text.
STAND_IN = """
import os, signal, subprocess, sys, time

arguments = sys.argv[1:]
if arguments == ["devices"]:
    print("cpu        2 cores")
    if os.environ["FAULT"] != "absent":
        print("cuda:0     Stand-in (Nobody), 1000 MB\\n           driver: 1.2.3")
    sys.exit()
command = [os.environ["REAL"], *("cpu" if a == "cuda:0" else a for a in arguments)]
if "cuda:0" not in arguments:
    os.execv(command[0], command)

fault, at = os.environ["FAULT"], os.environ["AT"]
sql = open(command[-1]).read()
is_hit = at in sql
if fault == "wrong":
    sql = sql.replace(at, os.environ["BY"])
elif fault in ("crash", "hang") and is_hit:
    sql = sql[: sql.index(at)].rpartition(";")[0]
ended = subprocess.run(command[:-2], input=sql, text=True, stderr=subprocess.PIPE)
named = "cpu" if fault == "idle" and is_hit else "cuda:0"
print(ended.stderr.replace("kernels on cpu", f"kernels on {named}"), end="", file=sys.stderr, flush=True)
if fault == "crash" and is_hit:
    os.kill(os.getpid(), signal.SIGKILL)
if fault == "hang" and is_hit:
    time.sleep(100)
sys.exit(ended.returncode)
"""


@pytest.fixture
def program(tmp_path):
    if found := shutil.which("manylane"):
        return found
    launcher = tmp_path / "launcher"
    launcher.write_text(
        f"#!{sys.executable}\nfrom manylane.__main__ import main\nmain()\n"
    )
    launcher.chmod(0o755)
    return str(launcher)


@pytest.fixture
def check(tmp_path):
    """Gives the ended process, and the report if there is one."""

    def run(*arguments, **variables):
        # A quote in a path must not reach any SQL.
        scratch = tmp_path / "it's scratch"
        scratch.mkdir(exist_ok=True)
        ended = subprocess.run(
            [sys.executable, SCRIPT, "--rows", "2k", *arguments],
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(scratch), **variables},
            capture_output=True,
            text=True,
            check=False,
        )
        assert not any(scratch.iterdir())
        report = tmp_path / "gpu-report.md"
        return ended, report.read_text() if report.exists() else None

    return run


@pytest.fixture
def faulty(check, program, tmp_path):
    """Checks the stand-in, which is packed with xz."""
    packed = tmp_path / "stand-in.xz"
    packed.write_bytes(lzma.compress(f"#!{sys.executable}\n{STAND_IN}".encode()))

    def run(fault, *arguments, at="", by=""):
        return check(packed, *arguments, REAL=program, FAULT=fault, AT=at, BY=by)

    return run


def counts(report, step):
    """How many of a step's checks passed, failed and were cut short."""
    cells = re.search(rf"^\| {step} \|(.*)\|$", report, re.MULTILINE)[1].split("|")
    return int(cells[0]), int(cells[2]), int(cells[5])


def test_it_runs_to_its_end_on_pocl(check, program):
    only = "sql:logic,random:3,random:5,core:disc,etl:distances,tpch:q6,explain"
    ended, report = check(program, "--device", "opencl", "--only", only)
    if "there is no usable device" in ended.stderr:
        assert "opencl" not in os.environ.get("MANYLANE_TEST_REQUIRE", "").split(",")
        pytest.skip("there is no OpenCL device")
    assert ended.returncode == 0, report or ended.stderr
    assert report.split("\n\n")[1].startswith("**PASSED.**")
    assert counts(report, "random") == (2, 0, 0)
    assert [counts(report, suite) for suite in ("core", "etl", "tpch")] == [
        (3, 0, 0)
    ] * 3
    assert "rows_opencl0=2000" in report
    assert "not dbgen's" in report
    is_software = "it runs on the CPU" in report
    assert ("timings are not a GPU's" in ended.stdout) == is_software


def test_a_sound_card_passes_errors_and_all(faulty):
    ended, report = faulty("none", "--only", "sql:errors,random", "--queries", "9")
    assert ended.returncode == 0, report
    assert counts(report, "sql")[1:] == counts(report, "random")[1:] == (0, 0)
    assert "| Driver | 1.2.3 |" in report
    assert "not a GPU's" not in report


@pytest.mark.parametrize(
    ("part", "at", "by"),
    [
        ("sql:logic", "coalesce(p, q, -1)", "coalesce(q, p, -1)"),
        ("random:0", "SELECT id,", "SELECT id + id / 1499 AS id,"),
        ("core:vecadd", "x + y", "(x + y) * 1.0000000000000002"),
        ("groups:by_4", "sum(y)", "sum(y) * 1.000001"),
    ],
)
def test_a_wrong_answer_is_noticed(faulty, part, at, by):
    ended, report = faulty("wrong", "--only", part, at=at, by=by)
    assert ended.returncode == 1
    assert report.split("\n\n")[1].startswith("**FAILED.** 1 failed")
    assert "on cuda:0 gave a wrong answer" in report
    assert f"--only {part}" in report
    assert at in re.search("```sql\n(.*?)```", report, re.DOTALL)[1]


@pytest.mark.parametrize(("fault", "said"), [("crash", "crashed"), ("hang", "hung")])
def test_it_goes_on_in_a_new_process(faulty, fault, said):
    # The later queries of this file read a table that the lost process made.
    arguments = [
        "--only",
        "sql:logic",
        "--hang-limit",
        "5" if fault == "hang" else "60",
    ]
    ended, report = faulty(fault, *arguments, at="NOT (p = 5 AND q = 0)")
    assert ended.returncode == 1
    assert f"on cuda:0 {said}" in report
    passed, *others = counts(report, "sql")
    assert passed >= 5 and others == [1, 0]


def test_right_answers_from_the_cpu_do_not_pass_for_the_card_s(faulty):
    ended, report = faulty("idle", "--only", "core:disc", at="FROM points")
    assert ended.returncode == 1
    assert "disc on cuda:0 ran no kernel there" in report


def test_a_step_that_overruns_leaves_time_for_the_next(faulty):
    start = time.monotonic()
    arguments = ["--only", "sql:logic,random:5", "--time-limit", "14"]
    ended, report = faulty("hang", *arguments, at="NOT (p = 5 AND q = 0)")
    assert time.monotonic() - start < 14
    assert ended.returncode == 0
    assert "PASSED, IN PART" in report and "Cut short: sql." in report
    assert counts(report, "random") == (1, 0, 0)


def test_it_says_why_it_cannot_start(check, faulty, program):
    for (ended, report), message in [
        (check("nowhere/manylane"), "there is no program 'nowhere/manylane'"),
        (check(sys.executable), "this is not a manylane"),
        (check(program, "--only", "tpch:q23"), "tpch has no part 'q23'"),
        (faulty("absent"), "no GPU was found"),
        (faulty("none", "--device", "cuda:1"), "there is no usable device cuda:1"),
    ]:
        assert (ended.returncode, report) == (2, None)
        assert message in ended.stderr
