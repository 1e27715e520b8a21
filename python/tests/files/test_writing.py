"""What `COPY` deletes, and what is left after a kill or a signal."""

import contextlib
import os
import random
import signal
import subprocess
import time

import duckdb
import pytest
from loopback import Answer

MODES = ["APPEND", "OVERWRITE", "OVERWRITE_PARTITIONS"]


def copy(target, version, days, mode=None):
    rows = f"SELECT {version} AS v, value AS day FROM range({days.start}, {days.stop})"
    options = f", {mode}" if mode else ""
    return f"COPY ({rows}) TO '{target}' (FORMAT csv, PARTITION_BY day{options})"


def after(mode, old, version, days):
    """The pairs of a day and a version that such a `COPY` leaves."""
    kept = [
        row
        for row in old
        if mode == "APPEND" or mode != "OVERWRITE" and row[0] not in days
    ]
    return sorted(kept + [(day, version) for day in days])


def read(program, source):
    status, rows, err = program.run(f"SELECT day, v FROM '{source}' ORDER BY day, v")
    assert status == 0 and (not err or "has not finished" in err), err
    return [tuple(map(int, row.split(","))) for row in rows]


@pytest.mark.parametrize("target", ["lake", "s3://data/lake"])
def test_each_mode_deletes_what_it_says(program, bucket, target):
    program.rows(copy(target, 0, range(3)))
    message = program.error(copy(target, 1, range(1)))
    assert "APPEND keeps them all, OVERWRITE_PARTITIONS deletes only" in message
    assert "OVERWRITE deletes every file in the folder (3 now)" in message
    rows = after("APPEND", [], 0, range(3))
    for version, mode in enumerate(
        ["APPEND", "OVERWRITE_PARTITIONS"] * 2 + ["OVERWRITE"], 1
    ):
        days = range(version - 1, version + 1)
        program.rows(copy(target, version, days, mode))
        rows = after(mode, rows, version, days)
        assert read(program, target) == rows
        assert len(bucket.objects) + len(program.files()) == len(rows)
    program.rows(copy(target, 9, range(0), "OVERWRITE_PARTITIONS"))
    one = f"COPY (SELECT 9 AS v) TO '{target}/day=32' (FORMAT csv, OVERWRITE)"
    program.rows(f"{one}; {one}")
    assert read(program, target) == [*rows, (32, 9)]


@pytest.mark.parametrize(
    ("old", "value", "left"),
    [
        ("01", "1", 1),
        ("1.0", "1::DOUBLE", 1),
        ("2024-01-01%2010%3A00%3A00.000000", "TIMESTAMP '2024-01-01 10:00:00'", 1),
        ("True", "true", 1),
        ("01", "'1'", 2),
        ("2024-01-01 10:00:00", "DATE '2024-01-01'", 2),
    ],
)
def test_a_partition_is_replaced_however_it_is_spelled(program, old, value, left):
    (program.folder / f"lake/k={old}").mkdir(parents=True)
    (program.folder / f"lake/k={old}/old.csv").write_text("v\n0\n")
    options = "FORMAT csv, PARTITION_BY k, OVERWRITE_PARTITIONS"
    program.rows(f"COPY (SELECT 1 AS v, {value} AS k) TO 'lake' ({options})")
    assert len(program.files()) == left


def test_only_the_table_s_own_partitions_are_replaced(program):
    lake, sql = (
        program.folder / "lake",
        copy("lake", 1, range(1), "OVERWRITE_PARTITIONS"),
    )
    for name in [".snapshot", "_backup", "archive"]:
        (lake / name / "day=0").mkdir(parents=True)
        (lake / name / "day=0/old.csv").write_text("v\n0\n")
    assert "'archive/day=0/old.csv' is not partitioned by day" in program.error(sql)
    (lake / "archive").rename(program.folder / "archive")
    (lake / "day=0").symlink_to(program.folder / "archive/day=0")
    assert "'day=0' is a link" in program.error(sql)
    (lake / "day=0").unlink()
    program.rows(sql)
    assert len(program.files("lake")) == 3


def test_partitions_are_told_by_their_values(program):
    for folder in ["a=x%20y/b=1", "a=x y/b=2", "a=__HIVE_DEFAULT_PARTITION__/b=1"]:
        (program.folder / "lake" / folder).mkdir(parents=True)
        (program.folder / "lake" / folder / "old.csv").write_text("v\n0\n")
    rows = "FROM (VALUES (1, 'x y', 1), (1, NULL, 1)) AS t(v, a, b)"
    sql = (
        f"COPY ({rows}) TO 'lake' (FORMAT csv, OVERWRITE_PARTITIONS, PARTITION_BY (%s))"
    )
    assert "is not partitioned by a," in program.error(sql % "a")
    program.rows(sql % "a, b")
    assert program.rows("FROM 'lake' ORDER BY a, b") == ["1,x y,1", "0,x y,2", "1,,1"]
    (program.folder / "lake/a=x y/b=1/notes.md").write_text("Mine")
    assert "would delete 'a=x y/b=1/notes.md'" in program.error(sql % "a, b")
    bare = "COPY (SELECT 1 AS v) TO 'lake' (FORMAT csv, OVERWRITE_PARTITIONS)"
    assert "needs PARTITION_BY" in program.error(bare)


@pytest.mark.parametrize("mode", MODES)
def test_a_kill_on_a_disk_leaves_the_old_rows_or_the_new(program, trials, mode):
    rng, days, lake = random.Random(mode), range(20, 120), program.folder / "lake"
    program.rows(copy("lake", 0, range(100)))
    started = time.monotonic()
    program.rows(copy("lake", 1, days, mode))
    seconds, rows, outcomes = time.monotonic() - started, read(program, "lake"), set()
    for version in range(2, 2 + trials(6, 100)):
        if len(rows) > 400:
            program.rows(copy("lake", 0, range(100), "OVERWRITE"))
            rows = read(program, "lake")
        records = set(lake.glob(".manylane-*.*[nd]"))
        with program.start(copy("lake", version, days, mode)) as process:
            # The files move within a few milliseconds, which a moment at random would miss.
            awaited = [None, "*.begin", "*.end"][version % 3 * (mode != "OVERWRITE")]
            while (
                awaited
                and process.poll() is None
                and set(lake.glob(awaited)) <= records
            ):
                pass
            time.sleep(
                rng.uniform(0, 0.003) if awaited else rng.uniform(0.3, 1.2) * seconds
            )
            process.kill()
        old, rows = rows, read(program, "lake")
        assert rows in (old, after(mode, old, version, days)), version
        assert read(program, "lake/day=50") == [row for row in rows if row[0] == 50]
        outcomes.add(rows == old)
    assert trials(True, len(outcomes) == 2)
    program.rows(copy("lake", 0, range(1), "APPEND"))
    assert all(name.startswith("lake/day=") for name in program.files())
    seen = duckdb.sql(f"SELECT day, v FROM '{lake}/*/*.csv' ORDER BY day, v").fetchall()
    assert seen == sorted([(0, 0), *rows])


@pytest.mark.parametrize("mode", MODES)
def test_a_kill_in_a_bucket_leaves_the_old_rows_or_the_new(
    program, bucket, trials, mode
):
    rng, days, target = random.Random(mode), range(1, 4), "s3://data/lake"
    program.rows(copy(target, 0, range(3)))
    rows, outcomes, changes_left, victims = read(program, target), set(), [0], []

    def respond(request):
        changes_left[0] -= request.method not in ("GET", "HEAD")
        if changes_left[0] > 0 or not victims:
            return bucket.usual(request)
        victims[0].kill()
        return Answer(500)

    bucket.respond = respond
    for version in range(1, 1 + trials(8, 100)):
        # The quick run goes through the moments in turn.
        changes_left[0] = trials(version + 1, rng.randint(1, 12))
        with program.start(copy(target, version, days, mode)) as process:
            victims.append(process)
            process.wait()
        victims.clear()
        old, rows = rows, read(program, target)
        assert rows in (old, after(mode, old, version, days)), version
        assert read(program, f"{target}/day=2/*.csv") == [r for r in rows if r[0] == 2]
        outcomes.add(rows == old)
        if version % trials(1, 3) == 0:
            program.rows(copy(target, 0, range(0), "APPEND"))
            assert len(bucket.objects) == len(rows)
    assert len(outcomes) == 2 and not list(program.temp.iterdir())


def test_a_reader_sees_no_part_of_a_copy_that_passes_its_listing(program, bucket):
    program.rows(copy("s3://data/lake", 0, range(2)))

    def respond(request):
        if "list-type" not in request.query:
            return bucket.usual(request)
        # As between the pages of a listing.
        bucket.respond = bucket.usual
        bucket.objects["lake/day=1/new.csv"] = b"v\n1\n"
        answer = bucket.usual(request)
        bucket.objects["lake/day=0/new.csv"] = b"v\n1\n"
        return answer

    bucket.respond = respond
    assert read(program, "s3://data/lake") == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_record_does_not_mean_a_later_file_of_the_same_name(program, bucket):
    bucket.objects = {f"lake/day={day}/data.csv": b"v\n0\n" for day in range(2)}

    def respond(request):
        return process.kill() if "delete" in request.query else bucket.usual(request)

    bucket.respond = respond
    with program.start(copy("s3://data/lake", 1, range(2), "OVERWRITE")) as process:
        process.wait()
    bucket.respond = bucket.usual
    program.rows("COPY (SELECT 2 AS v) TO 's3://data/lake/day=1/data.csv'")
    assert "which has changed since; delete" in program.error("FROM 's3://data/lake'")
    program.rows("COPY (SELECT 22 AS v) TO 's3://data/lake/day=1/data.csv'")
    for _ in range(2):
        assert read(program, "s3://data/lake") == [(0, 1), (1, 1), (1, 22)]
        program.rows(copy("s3://data/lake", 0, range(0), "APPEND"))
    assert len(bucket.objects) == 3


def test_a_bucket_gets_no_file_and_folder_of_one_name(program, bucket):
    bucket.objects = {"a.csv": b"v\n0\n", "b.csv/1.csv": b"v\n0\n"}
    assert "it is a file" in program.error(
        copy("s3://data/a.csv", 1, range(1), "OVERWRITE")
    )
    assert "it is a folder" in program.error(
        "COPY (SELECT 1 AS v) TO 's3://data/b.csv'"
    )


@pytest.mark.parametrize("target", ["t/", "s3://data/t/"])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_failed_insert_adds_nothing_to_an_external_table(
    program, bucket, target, kind
):
    table = f"CREATE EXTERNAL TABLE t (v BIGINT, k BIGINT) STORED AS {kind} PARTITIONED BY (k) LOCATION '{target}'"
    insert = f"{table}; INSERT INTO t SELECT 1 / (value - 90000), value % 2 FROM range(%d)".replace(
        "% 2", "%% 2"
    )
    program.rows(insert % 4)
    assert "Divide by zero" in program.error(insert % 100_000)
    assert program.rows(f"{insert % 2}; SELECT count(*), sum(k) FROM t") == ["6,3"]
    assert len(bucket.objects) + len(program.files()) == 4
    sql = f"{table}; INSERT INTO t VALUES (7, NULL); FROM t WHERE k IS NULL"
    assert program.rows(sql) == ["7,"]


def test_a_later_read_says_that_a_copy_was_killed(program, bucket):
    target = "s3://data/lake/"
    program.rows(copy(target, 0, range(2)))

    def respond(request):
        if request.key.endswith(".end") and request.method == "PUT":
            process.kill()
            return Answer(500)
        return bucket.usual(request)

    bucket.respond = respond
    with program.start(copy(target, 1, range(2), "OVERWRITE")) as process:
        process.wait()
    _, rows, err = program.run(f"SELECT max(v) FROM '{target}'")
    assert rows == ["0"] and "until a later COPY to that folder deletes them" in err
    external = f"CREATE EXTERNAL TABLE e STORED AS CSV LOCATION '{target}'; SELECT max(v) FROM e"
    assert program.run(external)[1] == ["0"]


@pytest.mark.parametrize("target", ["lake", "s3://data/lake"])
@pytest.mark.parametrize("mode", MODES)
def test_copies_at_the_same_time_never_mix(program, bucket, target, mode):
    days = range(8)
    program.rows(copy(target, 0, days))
    with contextlib.ExitStack() as stack:
        all_four = [
            stack.enter_context(program.start(copy(target, v, days, mode)))
            for v in range(1, 5)
        ]
        done = [v for v, process in enumerate(all_four, 1) if process.wait() == 0]
    rows = read(program, target)
    if mode == "APPEND":
        assert rows == [(day, v) for day in days for v in range(5)]
    else:
        assert rows in [[(day, v) for day in days] for v in done or [0]]
        assert "s3" in target or len(done) == 4


def test_an_external_table_sees_each_copy_whole(program):
    days = range(7)
    program.rows(copy("lake", 0, days))
    writes = ";".join(copy("lake", v, days, "OVERWRITE_PARTITIONS") for v in range(40))
    table = "CREATE EXTERNAL TABLE e STORED AS CSV LOCATION 'lake/';"
    with program.start(writes) as writer:
        while writer.poll() is None:
            _, rows, err = program.run(table + "SELECT count(v) AS n FROM e;" * 9)
            assert set(rows) <= {"7", "n"} and (not err or "lake" in err), err
    assert program.rows(f"{table} SELECT count(v), min(v) FROM e") == ["7,39"]


def test_a_failed_upload_leaves_the_old_objects(program, bucket):
    program.rows(copy("s3://data/lake", 0, range(9)))
    before = dict(bucket.objects)
    bucket.respond = lambda it: Answer(400) if "day=5/" in it.key else bucket.usual(it)
    assert "400" in program.error(copy("s3://data/lake", 1, range(9), "OVERWRITE"))
    assert bucket.objects == before


def test_a_writer_need_not_be_allowed_to_read(program, bucket):
    def respond(request):
        is_read = request.method in ("GET", "HEAD") and request.key
        return Answer(403) if is_read else bucket.usual(request)

    bucket.respond = respond
    for version, mode in enumerate([None, "APPEND", "OVERWRITE"]):
        program.rows(copy("s3://data/lake", version, range(2), mode))
    assert list(bucket.objects.values()) == [b"v\n2\n"] * 2


def spilled(process):
    links = (
        f"/proc/{process.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{process.pid}/fd")
    )
    with contextlib.suppress(OSError):
        return any("/tmp/#" in os.readlink(link) for link in links)


SPILLING = "COPY (SELECT md5(value::TEXT) AS s FROM range(1000000000) WHERE value > (SELECT n FROM '-') ORDER BY s) TO 'out.csv'"


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_a_signal_leaves_no_temporary_files(program, number):
    with program.start("--memory=40MB", SPILLING, stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write("n\n1\n")
            process.stdin.close()
            while not spilled(process):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            # Another run leaves those of a live process alone.
            program.rows("COPY (SELECT 1 AS n) TO 'other.csv'")
            assert (
                len(os.listdir(program.temp))
                == len(os.listdir(program.folder)) - 1
                == 1
            )
            process.send_signal(number)
            assert process.wait(30) == -number
        finally:
            process.kill()
    if number == signal.SIGKILL:
        program.rows("COPY (SELECT 1 AS n) TO 'other.csv'")
    assert (os.listdir(program.temp), os.listdir(program.folder)) == ([], ["other.csv"])


def test_a_spill_that_fails_blames_the_temporary_folder(program):
    sql, limits = (
        SPILLING.replace("(SELECT n FROM '-')", "0"),
        "trap '' XFSZ; ulimit -f 64",
    )
    message = program.error("--memory=40MB", sql, limits=limits)
    assert f"cannot spill to '{program.temp}'" in message and "out.csv" not in message
