//! A CTE, view or subquery that a statement reads several times.

use manylane::{DeviceName, Session};

use crate::{block_on, checked, devices, options, session, text};

const TABLES: &str = "
    CREATE TABLE sales AS SELECT nullif(value % 300, 7) AS item, value % 4 AS year, value % 97 AS amount FROM range(60000);
    CREATE VIEW totals AS SELECT item, year, sum(amount) AS total, count(*) AS n FROM sales GROUP BY 1, 2";

const TOTALS: &str = "(SELECT item, sum(amount) AS total FROM sales GROUP BY 1)";

#[test]
fn what_is_costly_and_small_is_computed_once() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            session.sql(TABLES).await.unwrap();
            for (sql, scans) in [
                (format!("WITH t AS {TOTALS} SELECT item FROM t WHERE total = (SELECT max(total) FROM t)"), 1),
                (format!("SELECT count(*) FROM {TOTALS} AS a JOIN {TOTALS} AS b ON a.total = b.total + 1"), 1),
                // Each reader has its own columns and filter.
                (
                    "SELECT count(*), sum(a.total), sum(b.n) FROM totals AS a JOIN totals AS b ON a.item + 1 = b.item \
                     WHERE a.year = 1 AND b.year = 2"
                        .to_owned(),
                    1,
                ),
                (
                    format!(
                        "WITH t AS {TOTALS}, u AS (SELECT a.item % 3 AS k, sum(b.total) AS s FROM t AS a JOIN t AS b USING (item) GROUP BY 1) \
                         SELECT s FROM u UNION ALL SELECT k FROM u UNION ALL SELECT max(total) FROM t"
                    ),
                    1,
                ),
                (format!("WITH t AS NOT MATERIALIZED {TOTALS} SELECT item FROM t WHERE total = (SELECT max(total) FROM t)"), 2),
                (
                    "WITH t AS NOT MATERIALIZED (SELECT unnest([item, year]) AS k FROM totals), d AS (SELECT k + 1 AS k FROM t) \
                     SELECT sum(k) FROM d UNION ALL SELECT max(k) FROM d UNION ALL SELECT min(k) FROM t"
                        .to_owned(),
                    3,
                ),
                // To store these would cost more than to read them again.
                (
                    "WITH t AS (FROM sales WHERE amount > 3) SELECT sum(item) FROM t UNION ALL SELECT sum(year) FROM t".to_owned(),
                    2,
                ),
            ] {
                assert!(!checked(&session, device, &sql).await.is_empty(), "{sql}");
                let plan = text(&session, &format!("EXPLAIN {sql}")).await;
                assert_eq!(plan.matches("DataSourceExec").count(), scans, "{plan}");
            }
        }
    });
}

#[test]
fn each_run_computes_it_again() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        session.sql(TABLES).await.unwrap();
        let prepare = format!(
            "PREPARE most AS WITH t AS {TOTALS} SELECT item FROM t WHERE total = (SELECT max(total) FROM t)"
        );
        session.sql(&prepare).await.unwrap();
        for item in [1000, 2000] {
            let sql = format!("INSERT INTO sales VALUES ({item}, 0, {item}000); EXECUTE most");
            assert_eq!(text(&session, &sql).await, item.to_string());
        }
    });
}

#[test]
fn copies_that_differ_in_their_tables_are_not_mixed_up() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        let total =
            |rows| format!("(SELECT value % 2 AS k, count(*) AS n FROM range({rows}) GROUP BY 1)");
        let sql = format!(
            "SELECT sum(a.n), sum(b.n) FROM {} AS a JOIN {} AS b USING (k)",
            total(50000),
            total(70000)
        );
        assert_eq!(
            checked(&session, DeviceName::CPU, &sql).await,
            ["50000 70000"]
        );
    });
}

#[test]
fn its_error_reaches_the_statement() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        session.sql(TABLES).await.unwrap();
        let sql = "CREATE TABLE answer AS WITH t AS (SELECT item, sum(100 / amount) AS total FROM sales GROUP BY 1) \
                   SELECT count(*) FROM t AS a JOIN t AS b USING (total)";
        let error = session.sql(sql).await.err().unwrap().to_string();
        assert!(error.contains("zero"), "{error}");
    });
}

#[test]
fn sharing_raises_no_error_that_each_reader_avoids() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            session.sql(TABLES).await.unwrap();
            let sql = "WITH t AS (SELECT item, min(amount) AS n, 100 / (item - 5) AS share FROM sales GROUP BY 1) \
                       SELECT (SELECT sum(share) FROM t WHERE item IN (6, 15)), (SELECT count(n) FROM t)";
            let plan = text(&session, &format!("EXPLAIN {sql}")).await;
            assert_eq!(plan.matches("SharedScanExec").count(), 2, "{plan}");
            assert_eq!(checked(&session, device, sql).await, ["110 300"]);
        }
    });
}

#[test]
fn readers_with_a_limit_do_not_wait_for_all_rows() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        session.sql(TABLES).await.unwrap();
        for rows in [
            "SELECT value AS n FROM range(1000000000000) JOIN (SELECT DISTINCT year FROM sales) ON year = value % 4",
            "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r JOIN (SELECT max(year) AS y FROM sales) ON y = 3) FROM r",
        ] {
            let sql = format!(
                "WITH t AS ({rows}) SELECT count(*) FROM ((FROM t LIMIT 2) UNION ALL (FROM t WHERE n % 2 = 0 LIMIT 3))"
            );
            let plan = text(&session, &format!("EXPLAIN {sql}")).await;
            assert!(!plan.contains("SharedScanExec"), "{plan}");
            assert_eq!(text(&session, &sql).await, "5");
        }
    });
}

#[test]
fn rows_that_do_not_fit_are_computed_for_each_reader() {
    block_on(async || {
        let session = Session::new(options(DeviceName::CPU).with_memory(64 << 20)).unwrap();
        session.sql(TABLES).await.unwrap();
        let sql = "WITH t AS (SELECT repeat('x', 400000 + item) AS s FROM totals WHERE n > 0) \
                   SELECT count(*) FROM t WHERE s LIKE 'x%' UNION ALL SELECT count(s) FROM t";
        session
            .sql("SET datafusion.execution.batch_size = 16")
            .await
            .unwrap();
        let plan = text(&session, &format!("EXPLAIN {sql}")).await;
        assert_eq!(plan.matches("SharedScanExec").count(), 2, "{plan}");
        assert_eq!(text(&session, sql).await, "299\n299");
    });
}
