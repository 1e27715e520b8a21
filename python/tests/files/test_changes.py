"""A file that changes under a query is an error."""

import os

import pytest


def cut(file):
    content = file.read_bytes()
    os.truncate(file, content.index(b"\n", len(content) // 2) + 1)


def overwrite(file):
    with file.open("r+b") as opened:
        opened.write(file.read_bytes())


def replace(file):
    copy = file.with_name("copy")
    copy.write_bytes(file.read_bytes())
    copy.replace(file)


@pytest.mark.parametrize("kind", ["csv", "json", "parquet", "arrow"])
@pytest.mark.parametrize("change", [cut, overwrite, replace, os.remove])
def test_between_planning_and_reading(program, kind, change):
    program.rows(f"COPY (SELECT value AS n FROM range(1000)) TO 't.{kind}'")
    os.mkfifo(program.folder / "later.csv")
    sql = f"SELECT sum(t.n) FROM 't.{kind}' AS t, 'later.csv' AS u"
    with program.start(sql) as process:
        # This opens once the program has finished with the first file's schema.
        with (program.folder / "later.csv").open("w") as pipe:
            change(program.folder / f"t.{kind}")
            pipe.write("m\n1\n")
        out, err = process.communicate()
    assert (process.returncode, out) == (1, "")
    cause = "it is no longer where" if change is os.remove else "it changed while"
    assert f"cannot read 't.{kind}': {cause}" in err


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_while_its_rows_are_streamed(program, kind):
    rows = "SELECT value AS n, repeat('x', 50) AS s FROM range(600000)"
    options = "(ROW_GROUP_SIZE 10000)" if kind == "parquet" else ""
    program.rows(f"COPY ({rows}) TO 't.{kind}' {options}")
    with program.start(f"FROM 't.{kind}'") as process:
        process.stdout.readline()
        process.stdout.readline()
        cut(program.folder / f"t.{kind}")
        process.stdout.read()
        assert "it changed while" in process.stderr.read()
    assert process.returncode == 1


def test_an_object_that_is_replaced_between_the_passes(program, bucket):
    def respond(request):
        answer = bucket.usual(request)
        if request.method == "GET":
            bucket.objects["t.csv"] = b"n\n3\n4\n"
        return answer

    bucket.objects["t.csv"], bucket.respond = b"n\n1\n2\n", respond
    assert "it changed while" in program.error("FROM 's3://data/t.csv'")
