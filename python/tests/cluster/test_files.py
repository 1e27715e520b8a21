"""Files that executors read and write, in a shared folder and in a bucket."""

import contextlib
import gzip
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import time

import pyarrow as pa
import pyarrow.feather
import pytest

import manylane


def answer(connection, sql):
    return connection.sql(sql).to_arrow().to_pylist()


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture
def folder(tmp_path):
    """Its name needs escapes in a URL."""
    path = tmp_path / "50% of café #1"
    path.mkdir()
    return path


@pytest.mark.parametrize(
    ("files", "source"),
    [
        # Only the first file shows that commas are decimal, and that days come first.
        (
            {
                "1.csv": b"n;day\r\n1,5;31.01.2026\r\n",
                "2.csv": b"day;N\n02.03.2026;1,250\n",
                "3.csv": b"",
            },
            "'{}'",
        ),
        (
            {"1.csv": "name\nZoë\n".encode("cp1252")},
            "read_csv('{}', encoding => 'windows-1252', filename => true)",
        ),
        (
            {"1.txt": b"title\n1|x\nbad\n2|-\n"},
            (
                "read_csv('{}/1.txt', delimiter => '|', skip => 1, header => false, names => ['n', 's'], "
                "nullstr => '-', skip_bad_rows => true, types => {{'n': 'DECIMAL(5, 1)'}})"
            ),
        ),
        (
            {"1.csv.gz": gzip.compress(b'a,b\n1,"x\ny"\n'), "2.csv": b"a,c\n2,true\n"},
            "'{}/*'",
        ),
        (
            {
                "y=1/a.json": b'{"a": {"b": [1]}}\n',
                "y=2/a.json": b'[{"a": null, "c": "x"}]',
            },
            "'{}'",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::manylane.EngineWarning")
def test_text_is_read_as_on_one_machine(remote, con, tmp_path, files, source):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    sql = f"FROM {source.format(tmp_path)}"
    assert answer(remote, sql) == answer(con, sql) != []
    assert "tasks=" in str(answer(remote, f"EXPLAIN ANALYZE {sql}"))


def test_arrow_files_and_external_tables(remote, folder, tmp_path):
    pyarrow.feather.write_feather(
        pa.table({"s": pa.array(["x", "y", "x"]).dictionary_encode()}),
        folder / "a.arrow",
    )
    assert answer(
        remote, f"SELECT s, count(*) AS n FROM '{folder}/a.arrow' GROUP BY s ORDER BY s"
    ) == [
        {"s": "x", "n": 2},
        {"s": "y", "n": 1},
    ]
    (tmp_path / "t.csv").write_text("n\n1\n2\n")
    remote.sql(f"CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{tmp_path}/t.csv'")
    with pytest.raises(manylane.SQLError, match="an external table must be of Parquet"):
        remote.sql("FROM t")
    remote.sql(f"COPY (FROM '{tmp_path}/t.csv') TO '{tmp_path}/t.parquet'")
    remote.sql(
        f"CREATE EXTERNAL TABLE p STORED AS PARQUET LOCATION '{tmp_path}/t.parquet'"
    )
    assert answer(remote, "SELECT sum(n) AS n FROM p") == [{"n": 3}]


def test_an_executors_warnings_and_errors_reach_the_client(remote, folder):
    (folder / "late.csv").write_text("a,b\n" + "1,2\n" * 600_000 + "1,2,3\n")
    read = f"SELECT sum(a) FROM read_csv('{folder}/late.csv', sample_size => 10"
    with pytest.warns(
        manylane.EngineWarning, match="on the executor .* 1 from line 600002"
    ):
        remote.sql(read + ", skip_bad_rows => true)")
    with pytest.raises(
        manylane.FileError, match="on the executor .*late.csv.*line 600002"
    ):
        remote.sql(read + ")")


ROWS = "SELECT id, s, CASE WHEN g > 0 THEN g END AS g FROM a"
SUMS = "SELECT g, count(*) AS n, sum(id) AS total, count(s) AS texts FROM {} GROUP BY g ORDER BY g"


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("out.parquet", ""),
        ("out.csv.gz", ""),
        ("out/", "(FORMAT parquet, COMPRESSION zstd)"),
        ("out/", "(FORMAT csv, DELIMITER ';')"),
        ("out/", "(FORMAT json)"),
        ("out/", "(FORMAT arrow)"),
        ("out", "(FORMAT parquet, PARTITION_BY g)"),
    ],
)
def test_a_copy_reads_back_the_same(remote, views, folder, target, options):
    remote.sql(f"{views}; COPY ({ROWS}) TO '{folder}/{target}' {options}")
    assert answer(remote, SUMS.format(f"'{folder}/{target}'")) == answer(
        remote, SUMS.format(f"({ROWS})")
    )
    assert ".manylane" not in str(listing(folder))


def test_executors_write_a_folder_themselves(remote, views, folder):
    plan = answer(
        remote, f"{views}; EXPLAIN ANALYZE COPY a TO '{folder}/out/' (FORMAT parquet)"
    )
    assert "PartsExec" in plan[0]["plan"]
    assert len(listing(folder / "out")) == 2
    remote.sql(f"COPY b TO '{folder}/out/' (FORMAT parquet, APPEND)")
    assert answer(remote, f"SELECT count(*) AS n FROM '{folder}/out'") == [{"n": 3600}]
    remote.sql(
        f"COPY (FROM b WHERE id = 1 ORDER BY k) TO '{folder}/out/' (FORMAT parquet, OVERWRITE)"
    )
    assert answer(remote, f"SELECT id FROM '{folder}/out'") == [{"id": 1}]


def test_a_failed_copy_changes_nothing(remote, views, folder):
    remote.sql(f"{views}; COPY b TO '{folder}/out/' (FORMAT parquet)")
    before = listing(folder)
    with pytest.raises(manylane.DataError):
        remote.sql(
            f"COPY (SELECT 1 / (id - 2999) AS n FROM a) TO '{folder}/out/' (FORMAT parquet, OVERWRITE)"
        )
    assert listing(folder) == before


def test_a_folder_that_is_not_shared_is_named(bare, tmp_path):
    # With a mount of its own, an executor has an empty folder under the same path.
    hide = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        tmp_path,
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*hide, "true"], check=False).returncode
    ):
        pytest.skip("mounts cannot be made here")
    bare.add(within=hide)
    (tmp_path / "a.csv").write_text("n\n1\n")
    with bare.connect() as remote:
        with pytest.raises(
            manylane.FileError,
            match="every machine must have the files under the same path",
        ):
            remote.sql(f"FROM '{tmp_path}/a.csv'")
        with pytest.raises(
            manylane.Error, match="the output's folder is not on this executor"
        ):
            remote.sql(f"COPY (FROM range(1000000)) TO '{tmp_path}/out/' (FORMAT csv)")
    assert listing(tmp_path) == ["a.csv"]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """SeaweedFS with the bucket `data`, and what lists a folder of it."""
    program = shutil.which(os.environ.get("MANYLANE_TEST_WEED", "weed"))
    if not program:
        assert "seaweedfs" not in os.environ.get("MANYLANE_TEST_REQUIRE", "")
        pytest.skip("there is no SeaweedFS")
    names = [
        f"{part}.port{kind}"
        for part in ["master", "volume", "filer", "s3"]
        for kind in ["", ".grpc"]
    ]
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in names]
    ports = {
        name: free.getsockname()[1] for name, free in zip(names, sockets, strict=True)
    }
    for free in sockets:
        free.close()
    user = {
        "name": "user",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    (tmp_path / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=users.json -s3.port.iceberg=0"
    flags += " -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=30"
    command = [
        program,
        "server",
        *flags.split(),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    server = subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        while True:
            assert server.poll() is None
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                filer = http.client.HTTPConnection("127.0.0.1", ports["filer.port"])
                filer.request("POST", "/buckets/data/")
                if filer.getresponse().status in (201, 409):
                    break
            time.sleep(0.2)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        yield f"127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()
        server.wait()


def test_a_bucket(bucket, views, bare):
    from pyarrow import fs

    store = fs.S3FileSystem(
        access_key="key",
        secret_key="secret",
        region="us-east-1",
        endpoint_override=bucket,
        scheme="http",
    )

    def keys():
        found = store.get_file_info(fs.FileSelector("data", recursive=True))
        return sorted(file.path for file in found if file.is_file)

    def wait_for_keys(condition):
        deadline = time.monotonic() + 60
        while not condition(found := keys()):
            assert time.monotonic() < deadline, found
            time.sleep(0.05)

    with manylane.cluster.local() as remote:
        want = answer(remote, f"{views}; {SUMS.format(f'({ROWS})')}")
        for options in ["FORMAT parquet", "FORMAT parquet, PARTITION_BY g, OVERWRITE"]:
            remote.sql(f"COPY ({ROWS}) TO 's3://data/out/' ({options})")
            assert answer(remote, SUMS.format("'s3://data/out/'")) == want
        remote.sql("COPY (FROM 's3://data/out/') TO 's3://data/all.csv'")
        assert answer(remote, SUMS.format("'s3://data/all.csv'")) == want
        before = keys()
        assert "manylane" not in str(before).lower()
        with pytest.raises(manylane.DataError):
            remote.sql(
                "COPY (SELECT 1 / (id - 2999) AS n FROM a) TO 's3://data/out/' (FORMAT parquet, OVERWRITE)"
            )
        assert [key for key in keys() if "/.manylane-" not in key] == before
        # A task that was still writing removes its own files.
        wait_for_keys(lambda found: found == before)

        # That takes an upload in parts, which S3 refuses if they are small.
        wide = "SELECT value AS n, repeat('x', 20) AS text FROM range(1000001)"
        remote.sql(f"COPY ({wide}) TO 's3://data/wide/' (FORMAT csv)")
        sizes = store.get_file_info(fs.FileSelector("data/wide"))
        assert sum(file.size for file in sizes if file.is_file) > 27_000_000
        before = keys()

    endless = "SELECT value AS n FROM range(1000000000000000) WHERE sin(value) > 2"
    sql = f"COPY (FROM range(1000001) UNION ALL {endless}) TO 's3://data/half/' (FORMAT csv)"
    bare.add("--threads=2")
    with subprocess.Popen(bare.command(sql)) as client:
        try:
            wait_for_keys(lambda found: found != before)
        finally:
            client.send_signal(signal.SIGINT)
    wait_for_keys(lambda found: found == before)
