//! Parquet files whose strings and decimals reach a kernel in compact forms, and whose scan filters early.

use datafusion::arrow::datatypes::DataType;
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use manylane::{DeviceName, Session};
use manylane_engine::open_encoded;
use manylane_gpu::testing::Folder;

use crate::{block_on, checked, devices, lines, rows_scanned, session, text};

/// Three files of one table. The first has dictionaries that differ by row group, the second has none, and
/// the third has one host and lacks a column.
async fn write(session: &Session, folder: &Folder) {
    let rows = "SELECT value AS n, CASE WHEN value % 11 > 0 THEN 'a rather long host ' || (value % 9 + value / 1000) END \
                AS host, CAST(nullif(value % 1000 - 300, 5) / 8.0 AS DECIMAL(15, 2)) AS price, \
                CAST(999999999999999999 - value AS DECIMAL(18, 0)) AS huge, md5('' || value) AS note FROM range(6000)";
    let path = folder.path().display();
    let script = format!(
        "COPY ({rows}) TO '{path}/day=1/a.parquet' OPTIONS (max_row_group_size 1000, bloom_filter_on_write true);
         COPY ({rows}) TO '{path}/day=2/b.parquet' OPTIONS (dictionary_enabled false);
         COPY (SELECT n, 'only' AS host, huge, note FROM ({rows})) TO '{path}/day=3/c.parquet';
         CREATE VIEW t AS FROM '{path}/'; CREATE VIEW a AS FROM '{path}/day=1/a.parquet'"
    );
    session.sql(&script).await.unwrap();
}

#[test]
fn answers_are_the_same_whatever_form_each_file_has() {
    block_on(async || {
        for device in devices() {
            let (session, folder) = (session(device), Folder::new());
            write(&session, &folder).await;
            for sql in [
                "SELECT host, day, count(*), sum(price), max(huge) FROM t GROUP BY 1, 2",
                "SELECT host, note, price, huge, n + 1 FROM t WHERE n % 500 = 3",
                "SELECT sum(price * price) FROM t WHERE host LIKE '%3' AND price > -1.5",
                "SELECT count(*) FROM t WHERE host IN ('only', 'a rather long host 4') OR host IS NULL",
                "SELECT upper(host), count(DISTINCT price) FROM t WHERE n < 3000 GROUP BY 1",
                "SELECT count(*), sum(t.price) FROM t JOIN (SELECT * FROM a WHERE n < 9) AS few USING (host)",
                "SELECT host, price FROM t WHERE n % 2 = 0 ORDER BY price DESC NULLS LAST, host LIMIT 3",
            ] {
                assert!(!checked(&session, device, sql).await.is_empty(), "{sql}");
            }
        }
    });
}

#[test]
fn the_scan_gives_compact_forms_and_still_prunes() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        write(&session, &folder).await;
        let execution = session
            .sql("SELECT host, price, note FROM a WHERE n % 2 = 0")
            .await
            .unwrap();
        let scan = execution.pipelines().next().unwrap().children()[0].clone();
        let mut batches = open_encoded(&scan, 0, &session.context().task_ctx()).unwrap();
        let batch = batches.try_next().await.unwrap().unwrap();
        let ty = |name| {
            batch
                .column(scan.schema().index_of(name).unwrap())
                .data_type()
                .clone()
        };
        assert!(matches!(ty("host"), DataType::Dictionary(..)));
        assert_eq!(ty("price"), DataType::Decimal64(5, 0));

        for (condition, rows) in [
            ("host = 'a rather long host 0'", 3000),
            ("huge < 999999999999994500", 1000),
        ] {
            let sql = format!("SELECT host, sum(huge) FROM a WHERE {condition} GROUP BY 1");
            let (read, _) = rows_read(&session, &sql).await;
            assert!((1..=rows).contains(&read), "{read} rows for {sql}");
        }
    });
}

/// The rows that the scan reads, and those that reach the kernel.
async fn rows_read(session: &Session, sql: &str) -> (usize, u64) {
    let mut execution = session.sql(sql).await.unwrap();
    lines(&mut execution).await.unwrap();
    (
        rows_scanned(&execution),
        execution.usage().rows.values().sum(),
    )
}

#[test]
fn a_scan_drops_rows_itself_only_for_a_filter_that_keeps_few() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        let path = folder.path().display();
        let rows = "SELECT value * 7919 % 20000 AS id, nullif('host ' || (value % 500), 'host 9') AS host, \
                    CAST(value % 1000 AS DECIMAL(9, 2)) AS price, \
                    CASE value WHEN 15000 THEN -CAST('NaN' AS DOUBLE) ELSE value % 2000 END AS x FROM range(20000)";
        let script = format!(
            "SET datafusion.execution.batch_size = 8192; SET manylane.threads = 1;
             COPY ({rows}) TO '{path}/a.parquet'; COPY ({rows}) TO '{path}/b.parquet';
             CREATE VIEW t AS FROM '{path}/'"
        );
        session.sql(&script).await.unwrap();
        for (condition, rows) in [
            ("id = 77", 2),
            ("id IN (1, 2, 3, 4, 5) OR host IS NULL", 90),
            ("host LIKE '%t 77'", 80),
            ("lower(host) = 'host 77'", 80),
            ("price < 250", 10000),
            ("id < 15000", 40000),
            ("id + 0 * id = 77", 40000),
            ("id = 77 AND 1 / (id - 78) < 5", 2),
        ] {
            let sql = format!("SELECT * FROM t WHERE {condition}");
            assert!(!checked(&session, DeviceName::CPU, &sql).await.is_empty());
            assert_eq!(rows_read(&session, &sql).await.1, rows, "{sql}");
        }

        let sql = "SELECT count(id) FROM t WHERE x > 1998";
        let mut execution = session.sql(sql).await.unwrap();
        assert_eq!(lines(&mut execution).await.unwrap(), ["22"]);
        assert_eq!(rows_read(&session, sql).await.1, 22);
    });
}

#[test]
fn a_row_group_whose_dictionary_lacks_a_value_is_not_decoded() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        let path = folder.path().join("t.parquet").display().to_string();
        let script = format!(
            "COPY (SELECT nullif(value * 7919 % 1000 * 2, 0) AS k FROM range(200000)) TO '{path}' (COMPRESSION none)"
        );
        session.sql(&script).await.unwrap();
        for (condition, rows) in [
            ("k = 501", "0"),
            ("k IN (3, 5, 7, 9)", "0"),
            ("k = 500", "200"),
        ] {
            let sql = format!("SELECT count(*) FROM '{path}' WHERE {condition}");
            let mut execution = session.sql(&sql).await.unwrap();
            assert_eq!(lines(&mut execution).await.unwrap(), [rows]);
            let metrics =
                std::iter::successors(execution.plan(), |plan| plan.children().pop()).last();
            let read = metrics
                .unwrap()
                .metrics()
                .unwrap()
                .sum_by_name("bytes_scanned")
                .unwrap();
            assert_eq!(read.as_usize() < 100_000, rows == "0", "{sql}: {read}");
        }
    });
}

#[test]
fn the_least_and_greatest_strings_of_groups_are_fused() {
    block_on(async || {
        for device in devices() {
            let (session, folder) = (session(device), Folder::new());
            write(&session, &folder).await;
            let sql = "SELECT n % 11 AS k, min(host), max(host) FILTER (WHERE n < 3000), count(DISTINCT n % 1) \
                       FROM a GROUP BY 1 ORDER BY 1 LIMIT 2";
            let rows = checked(&session, device, sql).await;
            assert!(rows[0] == "0 NULL NULL 1", "{rows:?}");
            assert!(
                rows[1] == "1 a rather long host 0 a rather long host 9 1",
                "{rows:?}"
            );
            assert!(
                !text(&session, &format!("EXPLAIN {sql}"))
                    .await
                    .contains("mode=Partial,")
            );
            let distinct = text(
                &session,
                "EXPLAIN SELECT n % 11, max(note) FROM a GROUP BY 1",
            )
            .await;
            assert!(distinct.contains("they have no dictionary"), "{distinct}");
        }
    });
}

#[test]
fn statistics_hide_no_nan() {
    block_on(async || {
        for device in devices() {
            let (session, folder) = (session(device), Folder::new());
            let path = folder.path().join("t.parquet").display().to_string();
            let script = format!(
                "CREATE TABLE held AS SELECT value AS n, CAST(x AS REAL) AS y, x, x * 0 + 1 AS one,
                     -x AS minus, -(x * 0) AS zero FROM (
                     SELECT value, CASE value WHEN 1500 THEN CAST('NaN' AS DOUBLE) ELSE 9000 - value END AS x
                     FROM range(9000));
                 COPY held TO '{path}' OPTIONS (max_row_group_size 1000, bloom_filter_on_write true);
                 CREATE VIEW t AS FROM '{path}';
                 CREATE EXTERNAL TABLE e STORED AS PARQUET LOCATION '{path}'; SET manylane.threads = 1"
            );
            session.sql(&script).await.unwrap();
            for (sql, want) in [
                ("SELECT max(x) FROM e", "NaN"),
                ("SELECT one + 0 FROM e WHERE n = 1500", "NaN"),
                ("SELECT n FROM t WHERE x > 10000", "1500"),
                ("SELECT n FROM t WHERE 9500 <= y AND n > 5", "1500"),
                ("SELECT n FROM t WHERE one <> 1", "1500"),
                ("SELECT n FROM t WHERE x = CAST('NaN' AS DOUBLE)", "1500"),
                ("SELECT n FROM t WHERE NOT (x BETWEEN 0 AND 9000)", "1500"),
                ("SELECT n FROM t ORDER BY x DESC LIMIT 1", "1500"),
                ("SELECT max(x), max(y), sum(one) FROM t", "NaN NaN NaN"),
                ("SELECT max(x) FROM t", "NaN"),
                ("SELECT n FROM t WHERE minus > 10000", "1500"),
                ("SELECT count(*) FROM t WHERE minus < 0", "8999"),
                ("SELECT minus > 0 FROM t WHERE n = 1500", "true"),
                (
                    "SELECT sum(CAST(b AS INT)) FROM (SELECT minus > 0 AS b FROM t)",
                    "1",
                ),
                ("SELECT n FROM t ORDER BY minus LIMIT 1", "0"),
                ("SELECT count(*) FROM t WHERE zero = 0", "8999"),
            ] {
                for (devices, filters_in_scan) in [
                    (device.to_string(), false),
                    ("off".to_owned(), false),
                    ("off".to_owned(), true),
                ] {
                    let script = format!(
                        "SET manylane.device = '{devices}';
                         SET datafusion.execution.parquet.pushdown_filters = {filters_in_scan}; {sql}"
                    );
                    assert_eq!(text(&session, &script).await, want, "{script}");
                }
            }
            let reset = format!(
                "SET manylane.device = '{device}'; SET datafusion.execution.parquet.pushdown_filters = false"
            );
            session.sql(&reset).await.unwrap();
            checked(&session, device, "SELECT n FROM t ORDER BY x DESC LIMIT 2").await;
            let bounded = "SELECT count(*) FROM t WHERE x > 100 AND x < 200";
            assert_eq!(rows_read(&session, bounded).await, (1000, 99));
        }
    });
}

#[test]
fn intervals_are_written_as_durations_unless_they_have_months() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        let path = folder.path().join("waits.parquet").display().to_string();
        let script = format!(
            "COPY (SELECT avg(TIMESTAMP '2024-01-02 10:00' - TIMESTAMP '2024-01-01') AS wait, \
             INTERVAL '-1.5 seconds' AS early, NULL::INTERVAL AS none) TO '{path}';
             SELECT wait::TEXT, early::TEXT, none IS NULL FROM '{path}'"
        );
        assert_eq!(
            text(&session, &script).await,
            "1 day 10:00:00 -00:00:01.5 true"
        );
        let months = format!("COPY (SELECT INTERVAL '1 month') TO '{path}'");
        let error = session.sql(&months).await.unwrap_err().to_string();
        assert!(error.contains("with months or years"), "{error}");
    });
}
