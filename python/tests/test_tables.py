"""Data in and out, parameters, functions and errors."""

import datetime as dt
import decimal
import re

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import manylane

COLUMNS = {"N": [1, 2, 3], "s": ["a", None, "a longer text than twelve"]}
ROWS = [{"N": 2, "s": None}, {"N": 3, "s": "a longer text than twelve"}]


def one(result):
    return result.to_arrow()[0][0].as_py()


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pa.table,
        pa.record_batch,
        pl.DataFrame,
        lambda columns: pl.DataFrame(columns, schema_overrides={"s": pl.Categorical}),
        lambda columns: pd.DataFrame(columns, index=[7, 5, 9]),
        lambda columns: pa.table(columns).to_reader(),
        lambda columns: duckdb.from_arrow(pa.table(columns)),
        lambda columns: {
            "N": np.array([1, 0, 2, 0, 3])[::2],
            "s": pl.Series(columns["s"]),
        },
    ],
)
def test_each_kind_of_table_comes_in(con, make):
    con.register("My_Table", make(COLUMNS))
    for _ in range(2):
        assert con.sql("FROM My_Table WHERE n > 1").to_arrow().to_pylist() == ROWS


def test_a_result_goes_out_in_each_form(con, tmp_path):
    con.register("t", COLUMNS)
    result = con.sql("SELECT n, s::VARCHAR AS s FROM t WHERE n > 1")
    con.register("t", {"other": [1]})
    assert result.columns == result.schema.names == ["N", "s"]
    assert result.to_polars().to_dicts() == pl.DataFrame(result).to_dicts() == ROWS
    assert pa.table(result).to_pylist() == ROWS
    assert (
        result.to_arrow().sort_by("s").filter(pc.field("N") > 2).to_pylist() == ROWS[1:]
    )
    assert result.to_pandas()["s"].isna().tolist() == [True, False]
    assert result.to_numpy()["N"].tolist() == [2, 3]
    assert duckdb.sql("SELECT sum(N) FROM result").fetchall() == [(5,)]
    path = tmp_path / "it's; here.parquet"
    result.write_parquet(path, compression="zstd")
    assert pq.read_table(path).to_pylist() == ROWS
    con.register("back", path)
    con.register("again", con.sql("FROM back"))
    assert one(con.sql("SELECT count(*) FROM again")) == 2
    assert (con.unregister("again"), con.unregister("again")) == (True, False)


def test_categories_nulls_and_nested_text_keep_their_values(con):
    columns = {
        "c": ["x", None, "y"],
        "none": [None] * 3,
        "pair": [["a", "b"]] * 3,
        "tags": [["t"]] * 3,
    }
    kinds = {
        "c": pl.Categorical,
        "pair": pl.Array(pl.String, 2),
        "tags": pl.List(pl.Categorical),
    }
    con.register("t", pl.DataFrame(columns, schema_overrides=kinds))
    arrays = con.sql("FROM t").to_numpy()
    assert {
        name: np.array(list(each)).tolist() for name, each in arrays.items()
    } == columns
    assert con.sql("FROM t").to_pandas().shape == (3, 4)


def test_memory_is_shared_both_ways(con, device):
    con.sql(f"SET manylane.device = '{device}'")
    x, matrix = (
        np.random.default_rng(0).random(100_000),
        np.ones((100_000, 3), np.float32),
    )
    con.register("t", {"x": x, "v": matrix})
    table = con.sql("FROM t").to_arrow()
    assert np.shares_memory(table["x"].chunks[-1].to_numpy(), x)
    assert np.shares_memory(table["v"].chunks[0].flatten().to_numpy(), matrix)
    result = con.sql("SELECT x * 2 AS y, v FROM t")
    assert np.array_equal(result.to_numpy()["y"], x * 2)
    assert np.array_equal(result.to_numpy()["v"], matrix)
    assert f"rows_{device.replace(':', '')}=100000" in result.explain(analyze=True)


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        -(2**63),
        2**70,
        0.1,
        -5e-324,
        float("inf"),
        "'; DROP TABLE t; -- $2 \\ \0 é",
        b"\x00'\xff",
        b"",
        decimal.Decimal("-1.50"),
        dt.date(9999, 12, 31),
        dt.time(1, 2, 3, 4),
        dt.datetime.fromisoformat("9999-01-02T03:04:05.000006"),
        dt.datetime.fromisoformat("2024-01-02T03:04:05+02:00"),
        dt.timedelta(days=-3, microseconds=7),
        [1, None, 3],
        np.float32(0.1),
        np.int8(-3),
        pd.Timestamp("2020-01-01 00:00:00.123456789"),
        pd.Timedelta(1),
        np.datetime64("2020-01-01"),
        np.timedelta64(3, "s"),
    ],
)
def test_a_parameter_keeps_its_value(con, value):
    row = con.sql("SELECT $1, $2", [value, value]).to_arrow().to_pylist()
    assert row == [{"$1": value, "$2": value}]


def test_parameters_stand_wherever_literals_do(con, folder):
    sql = "SELECT id, $k ^ 2 AS k FROM read_parquet($path) WHERE id > $k LIMIT $n"
    result = con.sql(sql, {"path": folder, "k": 3, "n": 1})
    assert result.to_arrow().to_pylist() == [{"id": 4, "k": 9}]
    con.sql("CREATE TABLE t AS FROM range($1); INSERT INTO t VALUES ($2)", [3, 10])
    assert (
        one(con.sql("SELECT sum(value) FROM t WHERE value = ANY($1)", [[2, 10]])) == 12
    )
    assert (
        one(
            con.sql(
                "SELECT -$1 FROM range($2) WHERE $3 IS NULL", [-3, np.int32(1), pd.NaT]
            )
        )
        == 3
    )
    assert one(con.sql("PREPARE p(INT) AS SELECT $1 + 1; EXECUTE p(1)")) == 2
    for values, message in [
        (None, "no value is given for"),
        ([1, 2], "given for .2, which"),
    ]:
        with pytest.raises(manylane.SQLError, match=message):
            con.sql("SELECT $1", values)
    with pytest.raises(manylane.UsageError, match="has no SQL type"):
        con.sql("SELECT $1", [object()])


def test_the_steps_around_a_python_function_fuse(con, device):
    con.sql(f"SET manylane.device = '{device}'")
    con.register_function("Cube", lambda x: x.to_numpy() ** 3, [float], float)
    result = con.sql(
        "SELECT sum(cube(value * 2) + 1) FROM range(1000) WHERE value % 2 = 0"
    )
    assert one(result) == sum((n * 2) ** 3 + 1 for n in range(0, 1000, 2))
    plan = result.explain(analyze=True)
    assert re.findall(rf"rows_{device.replace(':', '')}=(\d+)", plan) == ["500", "1000"]


def test_a_function_may_give_any_kind_of_array_and_run_a_query():
    with manylane.connect("cpu", threads=1) as con:
        con.register("t", COLUMNS)
        for function in [
            pc.utf8_upper,
            lambda s: [text and text.upper() for text in s.to_pylist()],
            lambda s: s.to_pandas().str.upper(),
            lambda s: pl.Series(s).str.to_uppercase(),
            lambda s: con.sql("SELECT upper(unnest($1))", [s.to_pylist()]).to_arrow()[
                0
            ],
        ]:
            con.register_function("f", function, [str], str)
            upper = con.sql("SELECT f(s) FROM t WHERE n < 3").to_arrow()[0]
            assert upper.to_pylist() == ["A", None]


@pytest.mark.parametrize(
    ("function", "cause", "message"),
    [
        (lambda n: 1 / 0, ZeroDivisionError, "the function f raised ZeroDivisionError"),
        (lambda n: n[:1], ValueError, "1 values for 3 rows"),
        (lambda n: [0.5] * len(n), pa.ArrowInvalid, "truncated"),
    ],
)
def test_a_function_that_fails_is_the_cause(con, function, cause, message):
    con.register_function("f", function, [int], int)
    with pytest.raises(manylane.FunctionError, match=message) as raised:
        con.sql("SELECT f(value) FROM range(3)").to_arrow()
    assert isinstance(raised.value.__cause__, cause)


@pytest.mark.parametrize(
    ("sql", "kind", "message"),
    [
        ("SELEC 1", manylane.SQLError, "syntax error"),
        ("SELECT valu FROM range(1)", manylane.SQLError, "did you mean value"),
        ("SELECT 1 / value FROM range(3)", manylane.DataError, "ivide by zero"),
        ("FROM 'absent.csv'", manylane.FileError, "cannot read 'absent.csv'"),
        ("SET manylane.device = 'opencl:99'", manylane.DeviceError, "opencl|OpenCL"),
        (
            "SET manylane.memory = '1MB'; FROM range(9000000)",
            MemoryError,
            "out of memory",
        ),
    ],
)
def test_errors_have_kinds(con, sql, kind, message):
    with pytest.raises(kind, match=message):
        con.sql(sql).to_arrow()
    assert one(con.sql("SELECT 1")) == 1


def test_wrong_use_is_named(con):
    for options in [
        {"device": "tpu"},
        {"threads": 0},
        {"threads": 10**6},
        {"memory": "lots"},
    ]:
        with pytest.raises(manylane.UsageError):
            manylane.connect(**options)
    with pytest.raises(TypeError, match="a list is no table"):
        con.register("t", [1])
    with pytest.raises(TypeError, match="a dict is no column"):
        con.register("t", {"a": {0: 10}})
    with pytest.raises(manylane.DataError, match="expected length"):
        con.register("t", {"a": [1], "b": [1, 2]})
    with pytest.raises(manylane.UsageError, match="two columns are named a"):
        con.sql("FROM (SELECT 1 AS a) AS x, (SELECT 2 AS a) AS y").to_numpy()
    result = con.sql("SELECT 1")
    con.close()
    with pytest.raises(manylane.UsageError, match="closed"):
        result.to_arrow()


def test_warnings_are_pythons(con, tmp_path):
    (tmp_path / "t.csv").write_text("1,2\n3,4\n")
    with pytest.warns(manylane.EngineWarning, match="looks like data") as caught:
        con.register("t", tmp_path / "t.csv")
    assert caught[0].filename == __file__


def test_a_result_streams_and_shows_its_first_rows(con):
    endless = con.sql("SELECT value AS \"<n>\", '<b>\n' AS s FROM range(9000000000000)")
    assert endless.stream().read_next_batch()[0][5].as_py() == 5
    lines = repr(endless).splitlines()
    assert lines[:4] == [
        "<n>     s",
        "BIGINT  VARCHAR",
        "──────  ───────",
        "0       <b>\\n",
    ]
    assert lines[-1] == "the first 20 rows"
    html = endless._repr_html_()
    assert "<th>&lt;n&gt;</th>" in html and "<td>&lt;b&gt;\\n</td>" in html
    assert repr(con.sql("CREATE TABLE t AS SELECT 1 AS n")) == "(no result)"
    assert one(con.sql("DESCRIBE t")) == "n"
    with pytest.raises(manylane.DataError):
        con.sql("SELECT 1 / (value - 99999) FROM range(100000)").stream().read_all()


def test_no_month_of_an_interval_is_lost_from_parquet(con, tmp_path):
    path = tmp_path / "intervals.parquet"
    duckdb.sql(
        "SELECT INTERVAL '2 days 3 seconds' AS short, INTERVAL '1 month 2 days' AS long,"
        " [{'term': INTERVAL '1 year'}] AS nested"
    ).write_parquet(str(path))
    assert one(con.sql(f"SELECT short::TEXT FROM '{path}'")) == "2 days 00:00:03"
    for column in ["long", "nested"]:
        with pytest.raises(manylane.Error, match=f"column {column} .* have months"):
            one(con.sql(f"SELECT {column} FROM '{path}'"))
