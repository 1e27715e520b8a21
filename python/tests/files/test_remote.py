"""Buckets and web servers that are slow, busy, elsewhere, or have odd keys."""

import io
import itertools
import json
import signal
import socket
import sys
import time
from email.utils import formatdate

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loopback import Answer, file_answer, serving, signer

CSV = b"n\n" + b"".join(b"%d\n" % n for n in range(3000))
PARQUET = io.BytesIO()
pq.write_table(pa.table({"n": range(3000)}), PARQUET)
FILES = {"t.csv": CSV, "t.parquet": PARQUET.getvalue()}
SUM, TOTAL = "SELECT sum(n) FROM '%s'", ["4498500"]
LARGE = (
    "COPY (SELECT repeat('x', 1000) AS s FROM range(40000)) TO 's3://data/large.csv'"
)


def test_markers_of_folders_are_no_files(program, bucket):
    markers = {"lake/": b"", "lake/k=1/": b"", "lake/k=1_$folder$": b"", "new/": b""}
    bucket.objects |= markers | {"lake/k=1/t.csv": CSV}
    for source in ["lake", "lake/", "lake/*/*", "lake/**/*"]:
        assert program.rows(SUM % f"s3://data/{source}") == TOTAL
    for target, option in [("new/", ""), ("lake/", ", OVERWRITE")]:
        sql = f"COPY (SELECT 7 AS n) TO 's3://data/{target}' (FORMAT csv{option})"
        assert program.rows(f"{sql}; FROM 's3://data/{target}'") == ["7"]


def test_a_key_that_is_no_path_fails_no_listing(program, bucket):
    bucket.objects |= {
        "a/1.csv": b"n\n1\n",
        "a//2.csv": b"n\n2\n",
        "a/b//c/3.csv": b"n\n3\n",
    }
    rows = program.rows("FROM read_csv('s3://data/a', filename => true) ORDER BY n")
    keys = ["a/1.csv", "a//2.csv", "a/b//c/3.csv"]
    assert rows == [f"{n},s3://data/{key}" for n, key in enumerate(keys, 1)]
    assert program.rows("FROM 's3://data/a/*/*.csv'") == ["2"]
    copy = "COPY (SELECT 1 AS n) TO 's3://data/a/' (FORMAT csv, OVERWRITE)"
    assert "key has //" in program.error(copy)
    bucket.objects |= {"a/../4.csv": b"n\n4\n", "a/x\ty/5.csv": b"n\n5\n"}
    assert program.rows("FROM 's3://data/a/*.csv'") == ["1"]
    assert "no URL can name" in program.error("FROM 's3://data/a'")


@pytest.fixture(params=["s3", "http"])
def remote(request, program, bucket):
    """The start of the URLs of `FILES`."""
    bucket.objects, bucket.is_public = dict(FILES), True
    web = f"{program.variables['AWS_ENDPOINT_URL']}/data"
    return "s3://data" if request.param == "s3" else web


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("stalls", [False, True])
def test_a_download_is_taken_up_where_it_stopped(program, bucket, remote, name, stalls):
    def respond(request):
        answer = bucket.usual(request)
        if len(answer.body) > 6000:
            answer.cut, answer.stalls = 6000, stalls
        return answer

    bucket.respond = respond
    # The whole takes longer than the retries of one request may.
    assert program.rows(SUM % f"{remote}/{name}", MANYLANE_HTTP_TIMEOUT="0.4") == TOTAL


@pytest.mark.parametrize("answer", [None, Answer(body=CSV, cut=0, stalls=True)])
def test_a_silent_server_is_given_up_on(program, bucket, remote, answer):
    def respond(request):
        usual = bucket.usual(request)
        usual.cut, usual.stalls = 0, True
        return usual if answer else None

    bucket.respond = respond
    message = program.error(SUM % f"{remote}/t.csv", MANYLANE_HTTP_TIMEOUT="0.3")
    assert "t.csv" in message and "has sent nothing for 0.3 s" in message


def test_a_busy_server_is_asked_again(program, bucket, remote):
    count = itertools.count()
    bucket.respond = lambda it: Answer(503) if next(count) < 6 else bucket.usual(it)
    assert program.rows(SUM % f"{remote}/t.csv", MANYLANE_HTTP_TIMEOUT="3") == TOTAL


def test_an_absent_server_fails_at_once(program):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "refused" in program.error(f"FROM '{url}/t.csv'")
        assert "refused" in program.error(
            "FROM 's3://data/t.csv'", AWS_ENDPOINT_URL=url
        )


def test_a_server_that_cannot_resume_sends_all_again(program):
    count = itertools.count()

    def respond(request):
        cut = 5000 if next(count) == 0 else None
        return Answer(body=CSV, headers={"ETag": '"1"'}, cut=cut)

    with serving(respond) as url:
        assert program.rows(SUM % f"{url}/t.csv") == TOTAL


def test_a_file_that_is_made_for_each_request_is_fetched_once(program):
    count = itertools.count()

    def respond(request):
        answer = file_answer(request, FILES["t.parquet"])
        del answer.headers["ETag"]
        answer.headers["Last-Modified"] = formatdate(
            time.time() + next(count), usegmt=True
        )
        return answer

    with serving(respond) as url:
        assert program.rows(SUM % f"{url}/t.parquet") == TOTAL


def test_an_answer_that_only_promises_a_file_is_none(program):
    with serving(lambda _: Answer(202, b'{"status": "pending"}')) as url:
        assert "202" in program.error(f"FROM '{url}/t.csv'")


@pytest.mark.parametrize("status", [403, 404, 405, 501])
def test_a_server_that_refuses_head(program, status):
    def respond(request):
        is_head = request.method == "HEAD"
        return Answer(status) if is_head else file_answer(request, FILES["t.parquet"])

    with serving(respond) as url:
        assert program.rows(SUM % f"{url}/t.parquet") == TOTAL


def test_a_bucket_in_another_region(program, bucket):
    bucket.region = "eu-north-1"
    sql = f"{LARGE}; COPY (SELECT 1 AS n) TO 's3://data/d/' (FORMAT csv); FROM 's3://data/d'"
    assert program.rows(sql) == ["1"]
    regions = [signer(request, "secret")[1] for request in bucket.requests]
    assert regions.count("us-east-1") == 1 and len(bucket.objects["large.csv"]) > 40e6


@pytest.fixture
def without_keys(program, bucket):
    bucket.objects["t.csv"] = CSV
    del (
        program.variables["AWS_ACCESS_KEY_ID"],
        program.variables["AWS_SECRET_ACCESS_KEY"],
    )
    (program.home / ".aws").mkdir()
    return SUM % "s3://data/t.csv"


GRANT = {
    "AccessKeyId": "key",
    "SecretAccessKey": "secret",
    "Expiration": "2999-01-01T00:00:00Z",
}


def test_profiles(program, bucket, without_keys):
    endpoint = program.variables.pop("AWS_ENDPOINT_URL")
    (program.home / "my grant").write_text(f"print({json.dumps(GRANT)!r})")
    (program.home / ".aws/credentials").write_text(
        "[default]\naws_access_key_id = key\n# Mine\naws_secret_access_key=secret\n"
        "[old]\naws_access_key_id = key\naws_secret_access_key = stale\n"
    )
    settings = (
        f"region = eu-west-3\nendpoint_url = {endpoint}\ns3 =\n  region = other\n"
    )
    (program.home / ".aws/config").write_text(
        f"[default]\n{settings}[profile old]\n{settings}[profile tool]\n{settings}"
        f'credential_process = {sys.executable} "{program.home}/my grant"\n'
        f"[profile work]\n{settings}sso_session = work\n"
    )
    bucket.region = "eu-west-3"
    assert program.rows(without_keys) == TOTAL
    assert program.rows(without_keys, AWS_SESSION_TOKEN="stale") == TOTAL
    assert "x-amz-security-token" not in bucket.requests[-1].headers
    assert program.rows(without_keys, AWS_PROFILE="tool") == TOTAL
    assert {signer(it, "secret") for it in bucket.requests} == {("key", "eu-west-3")}
    assert "~/.aws" in program.error(without_keys, AWS_PROFILE="old")
    absent = {"AWS_PROFILE": "absent", "AWS_ENDPOINT_URL": endpoint}
    assert "no such profile" in program.error(without_keys, **absent)
    tool = program.home / "aws"
    tool.write_text(f"#!/bin/sh\n[ \"$6\" = work ] && echo '{json.dumps(GRANT)}'")
    tool.chmod(0o755)
    path = f"{program.home}:{program.variables['PATH']}"
    assert program.rows(without_keys, AWS_PROFILE="work", PATH=path) == TOTAL


@pytest.mark.parametrize("token", [None, "open sesame"])
def test_a_container_s_credentials_need_no_token_file(
    program, bucket, without_keys, token
):
    def respond(request):
        assert request.headers.get("authorization") == token
        return Answer(body=json.dumps(GRANT | {"Token": "session"}).encode())

    with serving(respond) as url:
        variables = {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": url,
            "AWS_METADATA_ENDPOINT": url,
        }
        variables["AWS_CONTAINER_AUTHORIZATION_TOKEN"] = token or ""
        assert program.rows(without_keys, **variables) == TOTAL
    assert bucket.requests[-1].headers["x-amz-security-token"] == "session"


@pytest.mark.parametrize("step", ["a part", "the end", "a signal"])
def test_an_upload_that_fails_is_aborted(program, bucket, step):
    def respond(request):
        is_end = request.method == "POST" and "uploadId" in request.query
        if not (
            is_end if step == "the end" else request.query.get("partNumber") == "2"
        ):
            return bucket.usual(request)
        if step == "a signal":
            return process.send_signal(signal.SIGTERM)
        return Answer(400)

    bucket.respond = respond
    with program.start(LARGE) as process:
        assert process.wait() == (-signal.SIGTERM if step == "a signal" else 1)
    assert (bucket.uploads, bucket.objects) == ({}, {})
    assert not list(program.temp.iterdir())
