"""Values go in and come out the same, as text and in binary."""

import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import psycopg
import pytest

VALUES = {
    "BOOLEAN": [True, False],
    "SMALLINT": [-32768, 32767],
    "INTEGER": [-(2**31), 2**31 - 1],
    "BIGINT": [-(2**63), 2**63 - 1],
    "REAL": [0.5, -math.inf, math.nan],
    "DOUBLE PRECISION": [0.1, -0.0, 5e-324, 1.7976931348623157e308, math.inf, math.nan],
    "NUMERIC(38, 4)": [
        Decimal("0.0001"),
        Decimal("-12345.6780"),
        Decimal("9" * 34 + ".9999"),
    ],
    "TEXT": ["", "NULL", 'it\'s \\ "é" 🦀\n; DROP TABLE points --'],
    "BYTEA": [b"", b"\x00\\\xff"],
    "DATE": [date(1, 1, 1), date(1969, 12, 31), date(9999, 12, 31)],
    "TIME": [time(0), time(23, 59, 59, 999999)],
    "TIMESTAMP": [
        datetime.fromisoformat(text)
        for text in ("1969-12-31 23:59:59.000001", "2024-02-29")
    ],
    "TIMESTAMPTZ": [datetime(2024, 3, 31, 1, 30, 0, 5, UTC)],
    "INTERVAL": [
        timedelta(0),
        timedelta(days=-3, microseconds=7),
        timedelta(days=2, hours=5),
    ],
    "BIGINT[]": [[1, None, -3], []],
    "DOUBLE PRECISION[]": [[0.25, math.inf]],
    "TEXT[]": [["", "NULL", None, 'a "b", {c} \\']],
}


@pytest.mark.parametrize("form", ["t", "b"])
@pytest.mark.parametrize("kind", VALUES)
def test_values_round_trip(db, kind, form):
    rows = list(enumerate([*VALUES[kind], None]))
    db.execute(f"CREATE OR REPLACE TABLE kept (n INT, v {kind})")
    db.cursor().executemany(f"INSERT INTO kept VALUES (%{form}, %{form})", rows)
    found = db.execute("SELECT * FROM kept ORDER BY n", binary=form == "b").fetchall()
    if kind == "TIMESTAMPTZ":
        assert found == rows
    else:
        # Unlike `==`, it tells the zeros apart and finds NaN.
        assert repr(found) == repr(rows)


@pytest.mark.parametrize("binary", [False, True])
def test_arrows_other_types_come_as_the_nearest(db, binary):
    sql = """SELECT arrow_cast('18446744073709551615', 'UInt64'), arrow_cast(1.5, 'Float16'),
        arrow_cast('a', 'Dictionary(Int8, Utf8)'), {'a': 1, 'b': [2]}, [[1], [2, 3]], NULL,
        '1969-12-31 23:59:59.9999999'::TIMESTAMP(9)"""
    last = datetime.fromisoformat("1969-12-31 23:59:59.999999")
    want = (Decimal(2**64 - 1), 1.5, "a", {"a": 1, "b": [2]}, [[1], [2, 3]], None, last)
    assert db.execute(sql, binary=binary).fetchone() == want


def test_times_are_in_the_connections_zone(server, db):
    db.execute("SET TIME ZONE 'Asia/Kolkata'")
    sql = "SELECT TIMESTAMPTZ '2024-01-01 05:30:00', now()"
    moment, now = db.execute(sql).fetchone()
    assert moment == datetime(2024, 1, 1, tzinfo=UTC)
    assert moment.tzinfo == now.tzinfo == ZoneInfo("Asia/Kolkata")
    with server.connect() as other:
        assert other.execute(sql).fetchone()[0] == datetime(
            2024, 1, 1, 5, 30, tzinfo=UTC
        )


def test_the_first_statements_know_the_zone(launch):
    with launch(init="CREATE TABLE t AS SELECT now()").start().connect() as db:
        assert db.execute("FROM t").fetchone()[0].utcoffset() == timedelta(0)


def test_a_value_that_cannot_be_held_is_refused(db, sqlstate):
    assert sqlstate(db, "SELECT %s", Decimal("1" * 39)) == "22P02"
    assert sqlstate(db, "SELECT id FROM points WHERE id = %s", "one") == "22P02"


def test_a_stored_time_is_computed_in_the_connections_zone(db):
    db.execute(
        "CREATE TABLE events (z TIMESTAMPTZ); INSERT INTO events VALUES ('2020-01-01 02:00:00+00')"
    )
    db.execute(
        "CREATE VIEW all_events AS FROM events; SET TIME ZONE 'America/New_York'"
    )
    db.execute("INSERT INTO events VALUES ('2020-06-01 12:00:00')")
    for table in ("events", "all_events", "(FROM events UNION FROM all_events)"):
        sql = f"SELECT extract(hour FROM z), z::DATE AS day, date_trunc('day', z), z = '2019-12-31 21:00:00' FROM {table} ORDER BY z"
        assert db.execute(sql).fetchall() == [
            (21, date(2019, 12, 31), datetime(2019, 12, 31, 5, tzinfo=UTC), True),
            (12, date(2020, 6, 1), datetime(2020, 6, 1, 4, tzinfo=UTC), False),
        ]
    sql = "SELECT count(*) FROM events a WHERE EXISTS (SELECT 1 FROM events b WHERE b.z > a.z)"
    assert db.execute(sql).fetchone() == (1,)


def test_values_written_as_literals_round_trip(db):
    row = (Decimal("-1234567890123456.780000000000000001"), b"\x00\xffA")
    db.execute("CREATE TABLE written (d NUMERIC(38, 18), b BYTEA)")
    psycopg.ClientCursor(db).execute("INSERT INTO written VALUES (%s, %s)", row)
    assert db.execute("FROM written").fetchall() == [row]


def test_a_cast_gives_a_parameter_its_type(db):
    db.pgconn.prepare(b"cast", b"SELECT $1::DOUBLE, $2::INT")
    described = db.pgconn.describe_prepared(b"cast")
    assert [db.adapters.types[described.param_type(n)].name for n in (0, 1)] == [
        "float8",
        "int4",
    ]


def test_far_timestamps_and_their_differences(db):
    sql = "SELECT TIMESTAMP '9999-12-31', (TIMESTAMP '9999-12-31 02:00' - TIMESTAMP '2000-01-01')"
    far = datetime(9999, 12, 31)
    assert db.execute(sql).fetchone() == (
        far,
        far.replace(hour=2) - datetime(2000, 1, 1),
    )
