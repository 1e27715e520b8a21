"""Parquet as its writers leave it, and ours as other readers see it."""

import datetime as dt
import re
import struct
from decimal import Decimal

import duckdb
import footers
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from footers import BYTES, FALSE, I64

import manylane

FAR = [
    dt.datetime.fromisoformat(text)
    for text in ["2023-04-05 06:07:08.123456", "9999-12-31", "0001-01-01"]
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.parquet"


def values(con, sql):
    return con.sql(sql).to_arrow().column(0).to_pylist()


def write_int96(path, table, **options):
    options = {"store_schema": False, **options}
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, **options)


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False}, {"store_schema": True}]
)
def test_int96_holds_any_date(con, path, options):
    nested = {"t": FAR, "l": [[t, None] for t in FAR], "s": [{"t": t} for t in FAR]}
    write_int96(path, pa.table(nested), **options)
    con.sql(f"CREATE EXTERNAL TABLE e STORED AS PARQUET LOCATION '{path}'")
    for source in [f"'{path}'", "e"]:
        assert con.sql(f"FROM {source}").to_arrow().to_pydict() == nested
        assert values(con, f"SELECT t FROM {source} WHERE t > '3000-01-01'") == [FAR[1]]


def test_int96_keeps_nanoseconds_or_says_why_not(con, path):
    def table(nanos):
        return pa.table({"t": pa.array(nanos, pa.timestamp("ns"))})

    write_int96(path, table([1000, 1001]))
    assert values(con, f"SELECT t::BIGINT FROM '{path}'") == [1000, 1001]
    # It comes after the pages that decide the unit.
    write_int96(path, table([1000] * 20 + [1001]), row_group_size=1)
    with pytest.raises(manylane.FileError, match="t.parquet.*int96_unit => 'ns'"):
        values(con, f"FROM '{path}'")
    call = f"SELECT max(t)::BIGINT FROM read_parquet('{path}', int96_unit => '%s')"
    assert [values(con, call % unit) for unit in ["ns", "us"]] == [[1001], [1]]
    write_int96(path, pa.table({"t": FAR}))
    with pytest.raises(manylane.FileError, match="outside the years 1678 to 2261"):
        values(con, call % "ns")


def test_int96_in_files_of_different_units(con, tmp_path):
    write_int96(tmp_path / "1.parquet", pa.table({"t": FAR[:1]}))
    nanos = pa.table({"t": pa.array([1001], pa.timestamp("ns"))})
    write_int96(tmp_path / "2.parquet", nanos)
    con.sql(f"CREATE EXTERNAL TABLE e STORED AS PARQUET LOCATION '{tmp_path}/'")
    for source in [f"'{tmp_path}'", "e"]:
        assert values(con, f"SELECT min(t)::BIGINT FROM {source}") == [1001]
    write_int96(tmp_path / "3.parquet", pa.table({"t": FAR}))
    with pytest.raises(manylane.FileError, match="3.parquet.*int96_unit"):
        values(con, f"FROM '{tmp_path}'")


def test_rare_files_are_not_taken_for_damaged(con, path):
    pq.write_table(pa.table({"b": pa.nulls(2, pa.binary(100_000))}), path)
    assert values(con, f"SELECT b IS NULL FROM '{path}'") == [True, True]
    write_int96(
        path, pa.table([pa.array(FAR).dictionary_encode()], ["t"]), store_schema=True
    )
    assert values(con, f"FROM '{path}'") == FAR
    # fastparquet gives an empty list of row groups no type.
    with footers.footer(path) as tree:
        tree[4] = [footers.LIST, (0, [])]
    assert values(con, f"SELECT count(*) FROM '{path}'") == [0]


def bounds(low, high):
    def edit(own):
        own[6], own[5] = [BYTES, low], [BYTES, high]

    return edit


def deprecated(low, high):
    def edit(own):
        del own[5], own[6]
        own[2], own[1] = [BYTES, low], [BYTES, high]

    return edit


def cut_short(own):
    own[5], own[7] = [BYTES, b"ze"], [FALSE, None]


def without(*numbers):
    return lambda own: [own.pop(number, None) for number in numbers]


NAN, ONE = struct.pack("<d", float("nan")), struct.pack("<d", 1)
WORDS = pa.array(["apple", "zebra", "éclair", "m", "n", "o"])
CENTS = pa.array(map(Decimal, ["-1", "1", "2", "0", "0", "0"]), pa.decimal128(20, 0))

UNSOUND = {
    "no bounds": (WORDS, without(1, 2, 5, 6)),
    "no maximum": (pa.array([1, 9, 5, 2, 3, 4]), without(1, 5)),
    "no count of NULLs": (pa.array([1, None, 1, 2, 3, 4]), without(3)),
    "too many NULLs": (
        pa.array([1, 9, 5, 2, 3, 4]),
        lambda own: own.update({3: [I64, 3]}),
    ),
    "cut short": (pa.array(["a", "zebra", "zeal", "m", "n", "o"]), cut_short),
    "cut within a letter": (WORDS, bounds(b"apple", "é".encode()[:1])),
    "NaN": (pa.array([1.0, 9, 5, 2, 3, 4]), bounds(NAN, NAN)),
    "NaN above": (pa.array([1.0, 9, 5, 2, 3, 4]), bounds(ONE, NAN)),
    "signed strings": (WORDS, deprecated("éclair".encode(), b"zebra")),
    "signed unsigned": (
        pa.array([1, 2**32 - 1, 5, 2, 3, 4], pa.uint32()),
        deprecated(b"\xff" * 4, struct.pack("<i", 5)),
    ),
    "unsigned decimals": (CENTS, bounds(bytes(8) + b"\1", b"\xff" * 9)),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_unsound_statistics_change_no_answer(con, path, name):
    column, edit = UNSOUND[name]
    table = pa.table({"x": column})
    pq.write_table(table, path, row_group_size=3, write_page_index=False)
    with footers.footer(path) as tree:
        edit(footers.statistics(tree)[0])
    queries = [f"SELECT {call}(x) FROM @" for call in ["min", "max", "count"]]
    queries += [
        f"SELECT x FROM @ ORDER BY x {way} NULLS LAST LIMIT 1"
        for way in ["ASC", "DESC"]
    ]
    tests = ["IS NULL", "IS NOT NULL"]
    for value in column[:3].drop_null().to_pylist():
        literal = repr(value) if isinstance(value, str) else value
        tests += [f"{sign} {literal}" for sign in ["=", "<=", ">="]]
    queries += [f"SELECT count(*) FROM @ WHERE x {test}" for test in tests]
    with duckdb.connect() as oracle:
        oracle.register("t", table)
        for sql in queries:
            want = list(oracle.sql(sql.replace("@", "t")).fetchall()[0])
            assert values(con, sql.replace("@", f"'{path}'")) == want, sql


def test_nan_in_the_page_index_skips_no_page(con, path):
    table = pa.table({"x": [float(n) for n in range(1, 401)]})
    options = {"max_rows_per_page": 100, "use_dictionary": False, "compression": "gzip"}
    pq.write_table(table, path, write_page_index=True, **options)
    content, bound = path.read_bytes(), b"\x08" + struct.pack("<d", 101)
    at = content.rindex(bound)
    path.write_bytes(content[:at] + b"\x08" + NAN + content[at + 9 :])
    assert values(con, f"SELECT count(*) FROM '{path}' WHERE x < 150") == [149]


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb", "polars", "manylane"])
def test_sound_statistics_still_skip_row_groups(con, path, writer):
    ids = range(30_000)
    table = pa.table(
        {"n": ids, "x": [n / 2 for n in ids], "s": [f"{n:05}" for n in ids]}
    )
    copy = f"COPY t TO '{path}' (ROW_GROUP_SIZE 10240)"
    if writer == "pyarrow":
        pq.write_table(table, path, row_group_size=10240)
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(path, row_group_size=10240)
    else:
        engine = con if writer == "manylane" else duckdb.connect()
        engine.register("t", table.to_reader(2048).read_all())
        engine.sql(copy)
    total = pq.read_metadata(path).num_row_groups
    for test in ["n = 5", "x < 3", "s = '29999'"]:
        plan = con.sql(f"FROM '{path}' WHERE {test}").explain(analyze=True)
        counts = re.search(r"row_groups_pruned_statistics=(\d+) total → (\d+)", plan)
        assert int(counts[1]) / int(counts[2]) == total > 1, test


@pytest.mark.parametrize("stated", [0, 2, 1000, -1])
def test_the_row_groups_count_the_rows(con, path, stated):
    pq.write_table(pa.table({"n": range(5)}), path, row_group_size=3)
    with footers.footer(path) as tree:
        tree[3][1] = stated
    assert values(con, f"FROM '{path}'") == [0, 1, 2, 3, 4]
    assert values(con, f"SELECT count(*) FROM '{path}'") == [5]


@pytest.mark.parametrize("stated", [0, 4])
def test_a_row_group_that_miscounts_is_refused(con, path, stated):
    pq.write_table(pa.table({"n": range(5)}), path)
    with footers.footer(path) as tree:
        footers.groups(tree)[0][3][1] = stated
    with pytest.raises(manylane.FileError, match="t.parquet.* rows has 5 values"):
        values(con, f"SELECT count(*) FROM '{path}'")


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_files_are_not_united_at_the_cost_of_a_digit(con, tmp_path, kind):
    for name, value in [("a", 0.5), ("b", 2**53), ("c", 2**53 + 1)]:
        con.sql(f"COPY (SELECT {value} AS n, 1 AS m) TO '{tmp_path}/{name}.{kind}'")
    assert values(con, f"FROM '{tmp_path}/[ab].*'") == [0.5, 2**53]
    assert values(con, f"SELECT m FROM '{tmp_path}'") == [1, 1, 1]
    with pytest.raises(manylane.FileError, match=f"c.{kind}.*fewer digits"):
        values(con, f"FROM '{tmp_path}'")


def test_a_dictionary_at_offset_zero_is_none(con, path):
    pq.write_table(pa.table({"n": range(5)}), path, use_dictionary=False)
    with footers.footer(path) as tree:
        footers.chunks(tree)[0][11] = [I64, 0]
    assert values(con, f"FROM '{path}'") == [0, 1, 2, 3, 4]


def test_strings_without_their_annotation(con, path):
    call = f"read_parquet('{path}', binary_as_string => true)"
    table = pa.table({"s": ["é".encode(), b"a"], "l": [[b"x"], []]})
    pq.write_table(table, path, store_schema=False)
    assert values(con, f"FROM '{path}'") == ["é".encode(), b"a"]
    want = {"s": ["é"], "l": [["x"]]}
    assert con.sql(f"FROM {call} WHERE s > 'b'").to_arrow().to_pydict() == want
    pq.write_table(pa.table({"s": [b"\xff"]}), path)
    with pytest.raises(manylane.FileError, match="t.parquet.*UTF-8"):
        values(con, f"FROM {call}")


def test_other_readers_see_the_types_that_were_written(con, path):
    moment = dt.datetime.fromisoformat("2023-11-14 22:13:20")
    seconds = pa.timestamp("s")
    columns = {
        "TIMESTAMP": pa.array([moment], seconds),
        "TIMESTAMP WITH TIME ZONE": pa.array([moment], pa.timestamp("s", "UTC")),
        "TIME": pa.array([moment.time()], pa.time32("s")),
        "DATE": pa.array([moment.date()], pa.date64()),
        "TIMESTAMP[]": pa.array([[moment]], pa.list_(seconds)),
        "STRUCT(t TIMESTAMP)": pa.array([{"t": moment}], pa.struct({"t": seconds})),
        "UTINYINT": pa.array([255], pa.uint8()),
        "DECIMAL(5,2)": pa.array([Decimal("1.25")], pa.decimal32(5, 2)),
        "VARCHAR": pa.array(["a"]).dictionary_encode(),
    }
    table = pa.table({f"c{n}": column for n, column in enumerate(columns.values())})
    con.register("t", table)
    con.sql(f"COPY t TO '{path}'")
    assert list(map(str, duckdb.sql(f"FROM '{path}'").types)) == list(columns)
    assert pq.read_table(path).to_pylist() == table.to_pylist()
    assert pl.read_parquet(path).to_dicts() == table.to_pylist()
    assert con.sql(f"FROM '{path}'").to_arrow().to_pylist() == table.to_pylist()


def test_an_arrow_file_holds_only_the_strings_of_its_rows(con, tmp_path):
    rows = "SELECT value AS n, repeat('x', 100) || value AS s FROM range(100000)"
    con.sql(f"COPY ({rows}) TO '{tmp_path}/t.csv'")
    chosen = f"FROM '{tmp_path}/t.csv' LIMIT 10 OFFSET 50000"
    con.sql(f"COPY ({chosen}) TO '{tmp_path}/t.arrow'")
    assert (tmp_path / "t.arrow").stat().st_size < 5000


def test_a_partition_of_hudi_may_have_any_name(con, tmp_path):
    (tmp_path / ".hoodie_partition_metadata").touch()
    pq.write_table(pa.table({"n": [1]}), tmp_path / "a.parquet")
    with pytest.raises(manylane.FileError, match="a Hudi table"):
        values(con, f"FROM '{tmp_path}/*.parquet'")


MARKERS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-5f2c.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}


@pytest.mark.parametrize("name", MARKERS)
def test_a_table_format_is_not_read_as_plain_files(con, tmp_path, name):
    table = tmp_path / "lake/t"
    data = table / "data" if name == "Iceberg" else table
    for file in [table / MARKERS[name], data / "day=1/a.parquet"]:
        file.parent.mkdir(parents=True)
        file.write_text('{"n": 7}')
    pq.write_table(pa.table({"n": [1]}), file)
    sources = [table, data, data / "day=1", data / "*/*.parquet", tmp_path / "lake"]
    sources += [table / "**/*.parquet", f"{data}/day=1/*".replace("/t/", "/*/")]
    (tmp_path / "link").symlink_to(data / "day=1")
    sources.append(tmp_path / "link")
    statements = [f"FROM '{source}'" for source in sources]
    statements += [
        f"CREATE EXTERNAL TABLE e STORED AS PARQUET LOCATION '{data}/day=1/'; FROM e",
        f"COPY (SELECT 1 AS n) TO '{data}/day=2' (FORMAT parquet)",
        f"COPY (SELECT 1 AS n) TO '{table}' (FORMAT parquet, OVERWRITE)",
    ]
    for sql in statements:
        with pytest.raises(manylane.Error, match=f"'t' belongs to an? {name} table"):
            values(con, sql)
    assert values(con, f"SELECT n FROM '{file}'") == [1]
    log = (table / MARKERS[name]).parent
    assert values(con, f"FROM read_json('{log}/*')") == [7]
