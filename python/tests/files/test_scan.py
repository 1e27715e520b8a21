"""Parquet from pyarrow, DuckDB and Polars through our decoders, and ours through theirs. DuckDB has the answers."""

from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import manylane

ROWS = 50_000


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(1)

    def column(values, kind=None, nulls=0.2):
        return pa.array(values, kind, mask=rng.random(ROWS) < nulls)

    draws = rng.integers(0, 1000, ROWS)
    words = np.array(["ab", "Ba", "é", "special ", "x" * 130, " ", "%"])
    notes = ["".join(rng.choice(words, n % 5)) + str(n) * (n % 3) for n in range(ROWS)]
    cents = [Decimal(int(n)) / 100 for n in rng.integers(-(10**6), 10**6, ROWS)]
    return pa.table(
        {
            "id": np.arange(ROWS),
            "k": column(draws, pa.int16(), 0.05),
            "big": column(rng.integers(0, 2**64, ROWS, np.uint64)),
            "x": column(rng.normal(size=ROWS), nulls=0.9),
            "day": column(draws.astype(np.int32) // 7, pa.date32(), 0),
            "price": column(cents, pa.decimal128(12, 2)),
            "small": column(cents, pa.decimal128(8, 2)),
            "wide": column(cents, pa.decimal128(30, 2)),
            "host": column([f"a rather long host {n % 40}" for n in draws]),
            "note": column(notes),
            "flag": column(draws % 3 == 0),
            "tags": column([[int(n)] * (n % 3) for n in draws], pa.list_(pa.int64())),
        }
    )


def by_duckdb(options):
    def write(table, path):
        duckdb.sql(f"COPY (FROM \"table\") TO '{path}' ({options})")

    return write


def by_manylane(options):
    def write(table, path):
        with manylane.connect("cpu", threads=3) as con:
            con.register("t", table)
            con.sql(f"COPY t TO '{path}' ({options})")

    return write


WRITERS = {
    "pyarrow": lambda table, path: pq.write_table(
        table, path, dictionary_pagesize_limit=20_000, data_page_size=5_000
    ),
    "pyarrow v2": lambda table, path: pq.write_table(
        table,
        path,
        compression="zstd",
        data_page_version="2.0",
        write_page_index=True,
        max_rows_per_page=700,
        row_group_size=21_000,
    ),
    "duckdb": by_duckdb("ROW_GROUP_SIZE 20480"),
    "duckdb v2": by_duckdb("PARQUET_VERSION v2, COMPRESSION gzip"),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "manylane": by_manylane("ROW_GROUP_SIZE 30000"),
}

QUERIES = [
    "FROM t",
    "FROM t WHERE k = 7",
    "FROM t WHERE x <= -0.5 AND x > -2",
    "FROM t WHERE k = 1001",
    "FROM t WHERE k IS NULL AND day < DATE '1970-01-20'",
    "FROM t WHERE id BETWEEN 20990 AND 21700 OR id = 49999",
    "FROM t WHERE k < 300 AND price >= 12.5 AND small <> 0 AND host <> 'a rather long host 3'",
    "FROM t WHERE host IN ('a rather long host 1', 'none') AND x > 0",
    "FROM t WHERE note LIKE '%Baé%' AND NOT flag",
    "FROM t WHERE note LIKE '%ab_special %9%' OR wide < -9990",
    "SELECT id, upper(trim(note)), lower(host), length(note) FROM t WHERE note NOT LIKE '%special ab%'",
    "SELECT k, min(note), max(host), count(DISTINCT day), sum(price) FROM t GROUP BY k ORDER BY k",
    "SELECT id, note, tags FROM t ORDER BY note DESC NULLS LAST, id LIMIT 5",
]


@pytest.mark.parametrize("writer", WRITERS)
def test_scans_give_duckdbs_rows(table, tmp_path, device, writer):
    path = tmp_path / "t.parquet"
    WRITERS[writer](table, path)
    oracle = duckdb.connect()
    oracle.register("t", table)
    with manylane.connect(device, threads=3) as con:
        con.sql("SET datafusion.execution.batch_size = 4000")
        con.sql(f"CREATE VIEW t AS FROM '{path}'")
        for sql in QUERIES:
            got, want = con.sql(sql).to_arrow(), oracle.sql(sql).to_arrow_table()
            got = got.rename_columns(want.column_names).cast(want.schema)
            assert got.equals(want), sql
        assert "rows_" + device.replace(":", "") in con.sql(QUERIES[1]).explain(True)


@pytest.mark.parametrize("codec", ["snappy", "zstd", "none", "gzip"])
def test_others_read_what_passes_through_encoded(con, table, tmp_path, codec):
    source, path = tmp_path / "in.parquet", tmp_path / "out.parquet"
    WRITERS["pyarrow"](table, source)
    con.sql(
        f"COPY (FROM '{source}' WHERE id % 10 > 0) TO '{path}' (COMPRESSION {codec}, ROW_GROUP_SIZE 20000)"
    )
    want = table.filter(np.arange(ROWS) % 10 > 0)
    others = [
        pq.read_table(path),
        duckdb.read_parquet(str(path)).to_arrow_table(),
        pl.read_parquet(path).to_arrow(),
    ]
    for got in others:
        assert got.cast(want.schema).equals(want)
    footer = pq.read_metadata(path)
    groups = [footer.row_group(n) for n in range(footer.num_row_groups)]
    assert [group.num_rows for group in groups] == [20_000, 20_000, 5_000]
    for place, name in enumerate(table.column_names[:-1]):
        values = want[name].slice(20_000, 20_000).drop_null().to_pylist()
        stated = groups[1].column(place).statistics
        assert stated.null_count == 20_000 - len(values), name
        assert stated.min == min(values), name
        # A long string's bound is cut, and raised.
        assert stated.max == max(values) or name == "note" and stated.max > max(values)


def test_a_sorted_file_states_its_order(con, table, tmp_path):
    path, order = tmp_path / "t.parquet", "ORDER BY host DESC NULLS FIRST, price, id"
    con.register("t", table)
    con.sql(f"COPY (FROM t {order}) TO '{path}'")
    want = duckdb.sql(f'FROM "table" {order}').to_arrow_table()
    assert pq.read_table(path).cast(want.schema).equals(want)
    assert pq.read_metadata(path).row_group(0).sorting_columns == (
        pq.SortingColumn(8, descending=True, nulls_first=True),
        pq.SortingColumn(5),
        pq.SortingColumn(0),
    )


def test_the_file_does_not_depend_on_the_threads(tmp_path):
    def written(threads):
        with manylane.connect("cpu", threads=threads) as con:
            rows = "SELECT value % 9000 AS k, value * 7 AS n FROM range(500000)"
            con.sql(f"COPY ({rows}) TO '{tmp_path}/t.parquet'")
        return (tmp_path / "t.parquet").read_bytes()

    assert written(1) == written(16)


def test_a_scan_of_a_bucket_skips_pages_and_filters(program, bucket, table):
    WRITERS["pyarrow v2"](table, program.folder / "t.parquet")
    bucket.objects["t.parquet"] = (program.folder / "t.parquet").read_bytes()
    sql = "SELECT id, host, note, price, flag FROM '%s' WHERE id BETWEEN 9000 AND 30000 AND k < 9"
    want = program.rows("--device=off", sql % "t.parquet")
    assert len(want) > 100 and program.rows(sql % "s3://data/t.parquet") == want
