"""A cluster's answers, against those of one machine."""

import math

import pytest

import manylane

SETUP = """
CREATE TABLE colours AS SELECT * FROM (VALUES ('red', 1), ('green', 2), (NULL, 3)) AS c(s, n);
CREATE FUNCTION twice(x DOUBLE) RETURNS DOUBLE RETURN x + x
"""

KINDS = ["INNER", "LEFT", "RIGHT", "FULL"]

JOINS = [
    *(
        f"SELECT a.id, b.id AS other FROM a {kind} JOIN b ON a.k = b.k"
        for kind in KINDS
    ),
    *(
        f"SELECT a.id, b.id AS other FROM b {kind} JOIN a ON a.k = b.k AND a.g < b.g"
        for kind in KINDS
    ),
    # What is above a join may rely on its partitions and its order.
    *(
        f"SELECT a.k, count(*), count(b.id) FROM a {kind} JOIN b ON a.k = b.k GROUP BY a.k"
        for kind in KINDS
    ),
    *(
        f"SELECT b.k, count(*), count(a.id) FROM a {kind} JOIN b ON a.k = b.k GROUP BY b.k"
        for kind in KINDS
    ),
    *(
        f"SELECT a.id, b.id AS other FROM a {kind} JOIN b ON a.k = b.k ORDER BY 1, 2"
        for kind in KINDS
    ),
    *(
        f"SELECT count(*), count(a.id), count(b.id) FROM a {kind} JOIN b ON a.k > b.k + 150"
        for kind in KINDS
    ),
    "SELECT a.id FROM a JOIN (FROM b WHERE id % 2 = 0) AS b ON a.id = b.id ORDER BY a.id DESC",
    "SELECT q.k, q.n, b.id FROM (SELECT k, count(*) AS n FROM a GROUP BY k) AS q JOIN b ON q.n = b.id",
    "SELECT q.k, sum(b.id) FROM (SELECT k, count(*) AS n FROM a GROUP BY k) AS q JOIN b ON q.n = b.g GROUP BY 1",
    "SELECT a.id, c.id AS other FROM b LEFT JOIN a ON a.k = b.k LEFT JOIN b AS c ON c.k = a.k AND c.g = 1",
    "SELECT a.s, count(*) FROM a JOIN b ON a.s = b.s AND a.x = b.x GROUP BY 1",
    "SELECT count(*) FROM a JOIN b ON a.k IS NOT DISTINCT FROM b.k",
    "SELECT k, count(*) FROM a FULL JOIN b USING (k) GROUP BY k",
    "SELECT count(*), sum(a.g * b.g) FROM a, b",
    "SELECT id FROM a WHERE k IN (SELECT k FROM b)",
    "SELECT id FROM b WHERE k IN (SELECT k FROM a)",
    "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)",
    "SELECT id FROM b WHERE k NOT IN (SELECT k FROM a WHERE k IS NOT NULL)",
    "SELECT id FROM b WHERE NOT EXISTS (SELECT 1 FROM a WHERE a.k = b.k AND a.g <> b.g)",
    "SELECT id FROM b WHERE NOT EXISTS (SELECT 1 FROM a WHERE a.k > b.k)",
    "SELECT id FROM b WHERE g = 0 OR EXISTS (SELECT 1 FROM a WHERE a.k = b.k)",
    "SELECT id, (SELECT count(*) FROM a WHERE a.k = b.k) AS n FROM b",
    "SELECT b.k, count(*) FROM b CROSS JOIN (SELECT max(length(s)) FROM a) LEFT JOIN b AS c ON c.k = b.k GROUP BY 1",
    "SELECT c.g, a.id FROM a LEFT JOIN (FROM b WHERE g = 1) AS c ON a.k = c.k ORDER BY 1, 2",
    "SELECT k FROM a INTERSECT SELECT k FROM b",
    "SELECT k FROM b EXCEPT SELECT k FROM a",
    "SELECT a.id FROM a JOIN b USING (k) UNION ALL SELECT b.id FROM b LEFT JOIN a USING (k) UNION ALL SELECT 7",
    "SELECT a.s, n, count(*) FROM a LEFT JOIN colours USING (s) GROUP BY 1, 2",
    "SELECT n, count(id) FROM colours LEFT JOIN a USING (s) GROUP BY 1",
    "SELECT count(*) FROM range(2000000) AS r JOIN b ON r.value = b.id * 4000",
]

OTHERS = [
    "FROM a ORDER BY id",
    "SELECT * EXCLUDE (v), x^2 AS square, twice(x) AS doubled FROM a WHERE x > 3 ORDER BY id",
    "SELECT count(*), min(x), max(x), max(s), sum(d) FROM a",
    "SELECT count(*), sum(k) FROM a WHERE id < 0",
    "SELECT id, s FROM a WHERE s = 'none'",
    "SELECT g, min(x), max(x), avg(d), count(DISTINCT k), sum(k) FILTER (WHERE s = 'red') FROM a GROUP BY g",
    "SELECT x, s, count(*) FROM a GROUP BY ALL",
    "SELECT g, s, count(*), grouping(s) FROM a GROUP BY ROLLUP (g, s)",
    "SELECT g, median(k), stddev(k), corr(id, k), bool_or(x > 9) FROM a GROUP BY g",
    "SELECT g, arg_max(s, id), first_value(k ORDER BY id DESC), last_value(k ORDER BY id DESC) FROM a GROUP BY g",
    "SELECT g, array_agg(id ORDER BY id DESC), string_agg(s, '/' ORDER BY id) FROM b GROUP BY g",
    "SELECT array_agg(id ORDER BY id), array_agg(k ORDER BY id DESC), last_value(s ORDER BY id) FROM b",
    "SELECT DISTINCT ON (g) g, id FROM a ORDER BY g, x DESC NULLS LAST, id",
    "SELECT DISTINCT s, g FROM a",
    "SELECT id, x FROM a ORDER BY x DESC, id LIMIT 20 OFFSET 5",
    "SELECT id FROM a ORDER BY s NULLS FIRST, -k, id",
    "SELECT k, max(id) AS last FROM a GROUP BY k ORDER BY last DESC LIMIT 3",
    "SELECT count(*) FROM (FROM a LIMIT 1000)",
    "SELECT count(*) AS n FROM a UNION ALL SELECT count(*) FROM b UNION ALL SELECT max(k) FROM a",
    "SELECT k, count(*) FROM (SELECT DISTINCT k FROM a UNION ALL SELECT DISTINCT k FROM b) GROUP BY k",
    "(SELECT id FROM a ORDER BY id DESC LIMIT 2) UNION ALL (SELECT id FROM b ORDER BY id LIMIT 2)",
    "SELECT id, rank() OVER (PARTITION BY g ORDER BY x), lag(s) OVER (PARTITION BY g ORDER BY id) FROM a",
    "SELECT id, sum(k) OVER (ORDER BY id ROWS 3 PRECEDING), count(*) OVER (), avg(d) OVER (PARTITION BY s) FROM a",
    "SELECT id, median(k) OVER (PARTITION BY g), ntile(3) OVER (PARTITION BY 1 ORDER BY id) FROM b",
    "SELECT id, lead(k) IGNORE NULLS OVER (PARTITION BY g ORDER BY id DESC) FROM b ORDER BY g, id",
    "SELECT id, count(*) OVER (ORDER BY t RANGE INTERVAL '5 minutes' PRECEDING) FROM b",
    "SELECT g, id FROM a QUALIFY row_number() OVER (PARTITION BY g ORDER BY k DESC, id) <= 2",
    "SELECT g, max(n) FROM (SELECT g, row_number() OVER (PARTITION BY g ORDER BY id) AS n FROM a) GROUP BY g",
    "SELECT id, count(*) FROM (SELECT id FROM one ORDER BY id DESC LIMIT 5 OFFSET 2) GROUP BY id",
    "SELECT id, count(*) FROM (SELECT id FROM a ORDER BY -id OFFSET 2997) GROUP BY id",
    "SELECT k FROM a UNION ALL SELECT g FROM b ORDER BY 1",
    "SELECT id FROM b WHERE arrow_cast(g, 'Float16') = (SELECT arrow_cast(max(g), 'Float16') FROM a)",
    "SELECT id, row_number() OVER (), last_value(k) IGNORE NULLS OVER (ROWS 2 PRECEDING) FROM a",
    "SELECT id, sum(k) FILTER (WHERE x > 0) OVER (PARTITION BY g ORDER BY id), count(*) FILTER (WHERE g = 1) OVER () FROM b",
    "SELECT id, count(DISTINCT s) OVER (PARTITION BY g), lag(k, 2, 0) OVER (ORDER BY id DESC), lag(k) OVER (ORDER BY id) FROM b",
    "SELECT id, k - (SELECT min(k) FROM b) AS above FROM a WHERE k > (SELECT avg(k) FROM a WHERE g < (SELECT 3))",
    "SELECT (SELECT max(id) FROM a) AS most, (SELECT k FROM b WHERE id < 0) AS nothing",
    "SELECT hash(id, s) AS h, strftime(t, '%d.%m.') AS day, regexp_extract(s, 'e+') AS e FROM b",
    "SELECT date_trunc('day', t) AS day, date_bin(INTERVAL '6 hours', t) AS part, count(*) FROM a GROUP BY ALL",
    "SELECT id, unnest(string_split(s, ' ')) AS word, {'k': k} AS pair FROM b",
    "SELECT id, (('{\"n\": ' || id || '}') ->> 'n') AS n, TRY_CAST(s AS INT) AS i, k IN (1, 201, NULL) AS is_in FROM b",
    "SELECT id, array_distance(v, [1, 0, 0, 1]) AS far, array_relu(v) AS r FROM b",
    "WITH m AS (FROM b ORDER BY id LIMIT 4) SELECT id, matmul(v, 'm', 'v') AS product FROM b",
    "WITH q AS (FROM b WHERE id < 5) SELECT query_id, rank, score FROM nearest('q', 'a', 'v', 2, 'l2')",
    "SELECT sum(value % 7), count(*), min(value) FROM generate_series(3000000, 1, -2)",
    "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 5) SELECT id FROM r JOIN a ON n = k",
    f"SELECT sum({' + '.join(['CASE WHEN k > 1 THEN abs(g) END'] * 150)}) AS total FROM a",
]


def rows(table, is_ordered):
    def plain(value):
        if isinstance(value, float):
            return "nan" if math.isnan(value) else float(f"{value:.11g}") + 0.0
        return value

    columns = (
        [plain(value) for value in column.to_pylist()] for column in table.columns
    )
    texts = [repr(row) for row in zip(*columns, strict=True)]
    return texts if is_ordered else sorted(texts)


def check(there, here, sql):
    got, want = there.sql(sql).to_arrow(), here.sql(sql).to_arrow()
    assert (got.column_names, got.schema.types) == (
        want.column_names,
        want.schema.types,
    )
    is_ordered = "ORDER BY" in sql.rpartition(")")[2]
    assert rows(got, is_ordered) == rows(want, is_ordered)


@pytest.fixture(scope="module")
def here(views):
    with manylane.connect("cpu") as connection:
        connection.sql(f"{views}; {SETUP}")
        yield connection


@pytest.fixture(scope="module")
def there(cluster, views):
    with cluster.connect(partitions=5) as connection:
        connection.sql(f"{views}; {SETUP}")
        yield connection


@pytest.mark.parametrize("broadcast_bytes", [0, 2**27])
@pytest.mark.parametrize("sql", JOINS)
def test_joins(there, here, sql, broadcast_bytes):
    there.sql(
        f"SET ballista.optimizer.broadcast_join_threshold_bytes = {broadcast_bytes}"
    )
    there.sql(
        f"SET ballista.optimizer.broadcast_join_threshold_rows = {broadcast_bytes}"
    )
    check(there, here, sql)


@pytest.mark.parametrize("sql", OTHERS, ids=lambda sql: sql[:100])
def test_other_queries(there, here, sql):
    check(there, here, sql)


@pytest.mark.parametrize(
    "setting",
    [
        "cluster.partitions = 1",
        "manylane.device = 'off'",
        "datafusion.optimizer.prefer_hash_join = false",
    ],
)
def test_other_settings(remote, views, here, setting):
    remote.sql(f"{views}; {SETUP}; SET {setting}")
    for sql in [*JOINS[::6], *OTHERS[21:25]]:
        check(remote, here, sql)


FEW = "(FROM b WHERE g = 1) AS b"
SUMS = "(SELECT k, sum(id) AS id FROM a GROUP BY k) AS a"


@pytest.mark.parametrize(
    ("sql", "is_reduced"),
    [
        (f"SELECT b.id, a.id AS n FROM {FEW} JOIN {SUMS} ON a.k = b.k", True),
        (f"SELECT b.id, a.id AS n FROM {FEW} LEFT JOIN a ON a.k = b.k", True),
        (
            f"SELECT id FROM {FEW} WHERE NOT EXISTS (FROM a WHERE a.k = b.k AND a.g > b.g)",
            True,
        ),
        (
            f"SELECT c.id, a.id AS n FROM {FEW} JOIN a AS c ON b.k = c.k LEFT JOIN {SUMS} ON a.k = c.k",
            True,
        ),
        (f"SELECT b.id, a.id AS n FROM {FEW} RIGHT JOIN {SUMS} ON a.k = b.k", False),
        (f"SELECT b.id, a.id AS n FROM {FEW} FULL JOIN {SUMS} ON a.k = b.k", False),
        (
            f"SELECT b.id, a.id AS n FROM {FEW} JOIN {SUMS} ON a.k IS NOT DISTINCT FROM b.k",
            False,
        ),
        (
            f"SELECT b.id, n FROM {FEW} JOIN (SELECT k, count(*) AS n FROM a GROUP BY ROLLUP (k)) AS a USING (k)",
            False,
        ),
        (f"SELECT id FROM {FEW} WHERE k NOT IN (SELECT k FROM a)", True),
    ],
)
def test_keys_are_probed_below_a_grouping_or_a_shuffle(
    remote, views, here, sql, is_reduced
):
    plan = remote.sql(f"{views}; EXPLAIN {sql}").to_arrow()["plan"].to_pylist()
    assert ("= semi_join_key@0" in str(plan)) == is_reduced, "\n".join(plan)
    check(remote, here, sql)


def test_rows_keep_the_order_of_their_files(there):
    for sql, want in [
        ("SELECT id FROM a WHERE g < 7", range(3000)),
        ("SELECT id FROM a WHERE g < 7 LIMIT 800 OFFSET 1", range(1, 801)),
        (
            "SELECT value AS id FROM range(2000000) WHERE value % 100000 = 0",
            range(0, 2000000, 100000),
        ),
    ]:
        assert there.sql(sql).to_arrow()["id"].to_pylist() == list(want)


def test_times_are_read_in_the_clients_zone(remote, views):
    script = f"{views}; SET TIME ZONE = 'Europe/Berlin'"
    with manylane.connect("cpu") as here:
        here.sql(script), remote.sql(script)
        times = "to_timestamp_seconds(id) AS zoned, extract(hour FROM to_timestamp(id)) AS hour"
        check(remote, here, f"SELECT {times} FROM b WHERE id < 9")


def test_tables_are_filled_from_the_cluster(there):
    there.sql("CREATE TABLE sums AS SELECT g, sum(id) AS total FROM a GROUP BY g")
    there.sql("INSERT INTO sums SELECT g, id FROM b")
    assert there.sql("SELECT sum(total) AS n FROM sums").to_arrow()["n"][
        0
    ].as_py() == sum(range(3000)) + sum(range(600))


@pytest.mark.parametrize(
    ("sql", "kind", "words"),
    [
        ("SELECT sum(1 / (id - 2999)) FROM a", manylane.DataError, "Divide by zero"),
        (
            "SELECT id FROM a WHERE k = (SELECT k FROM b)",
            manylane.DataError,
            "more than one row",
        ),
        ("SELECT nothing FROM a", manylane.SQLError, "there is no column nothing"),
        ("FROM 'absent.parquet'", manylane.FileError, "cannot read 'absent.parquet'"),
        (
            "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT id + 1 FROM r JOIN a ON n = id) FROM r",
            manylane.SQLError,
            "a recursive query cannot read files on a cluster",
        ),
        (
            "SELECT twice(random()) FROM a",
            manylane.SQLError,
            "executors do not have the function twice",
        ),
        (
            "SELECT array_agg(k) FILTER (WHERE g = 1) OVER () FROM b",
            manylane.SQLError,
            "array_agg cannot have a FILTER",
        ),
        (
            "SELECT count(*) FROM a GROUP BY GROUPING SETS (())",
            manylane.SQLError,
            "needs a key",
        ),
        ("FROM a LIMIT 4294967296", manylane.SQLError, "at most 4294967295"),
        ("SET cluster.partitions = 0", manylane.UsageError, "from 1 to 4096"),
        (
            "SELECT count(*), max(s || w) FROM a, (SELECT repeat('x', 1000) || value AS w FROM range(200000))",
            manylane.SQLError,
            "at most 128 MB",
        ),
    ],
)
def test_errors_name_their_cause(there, sql, kind, words):
    with pytest.raises(kind, match=words) as raised:
        there.sql(sql)
    assert len(str(raised.value)) < 300
