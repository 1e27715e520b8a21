//! Tables in memory: their compact forms, which no one should notice, and the limit on memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use futures::TryStreamExt;
use manylane::{DeviceName, Session, message};

use crate::{block_on, checked, devices, session, text};

const TABLE: &str = "CREATE TABLE t AS SELECT value AS id,
    CASE WHEN value % 10 > 0 THEN 'A rather long name ' || value % 10 END AS name,
    arrow_cast(value % 3 * 5, 'Utf8') AS digits, ((value % 1000) * 0.01)::DECIMAL(15, 2) AS price
    FROM range(70000)";

fn reserved(session: &Session) -> usize {
    session.context().runtime_env().memory_pool.reserved()
}

async fn error(session: &Session, sql: &str) -> String {
    let result = async { session.sql(sql).await?.try_collect::<Vec<_>>().await };
    message(&result.await.unwrap_err())
}

#[test]
fn compact_columns_keep_their_types_and_values() {
    block_on(async || {
        for device in devices() {
            // A GPU's morsels grow by the clock, and the spare room in the table's buffers would follow them.
            let session = session(DeviceName::CPU);
            let load = format!("{TABLE}; SET manylane.device = '{device}'");
            session.sql(&load).await.unwrap();
            checked(&session, device, "SELECT * FROM t WHERE id % 9999 = 0").await;
            // A row is 8 bytes of id, two keys of 2 and a price of 4, where it would be over 60.
            let len_bytes = reserved(&session);
            assert!((16 * 70000..20 * 70000).contains(&len_bytes), "{len_bytes}");
            let types = "SELECT arrow_typeof(digits), arrow_typeof(price), name FROM t LIMIT 1";
            assert_eq!(text(&session, types).await, "Utf8 Decimal128(15, 2) NULL");
            let sql =
                "SELECT * FROM t WHERE lower(name) LIKE 'a r%7' AND price > 9.9 AND id < 2000";
            assert_eq!(
                checked(&session, device, sql).await,
                [
                    "997 A rather long name 7 5 9.97",
                    "1997 A rather long name 7 10 9.97"
                ]
            );
            for sql in [
                "SELECT coalesce(right(name, 1), '-'), digits, sum(price) FROM t GROUP BY 1, 2",
                "SELECT count(*) FROM t WHERE (name IS DISTINCT FROM 'x') AND digits IN ('0', '5')",
                "SELECT id, name FROM t JOIN (VALUES ('10'), ('7')) ON digits = column1 AND id < 9",
            ] {
                checked(&session, device, sql).await;
            }
        }
    });
}

#[test]
fn an_expression_runs_once_for_each_distinct_string() {
    block_on(async || {
        for device in devices() {
            let (session, rows) = (session(device), Arc::new(AtomicUsize::new(0)));
            let counted = rows.clone();
            let same = move |arguments: &[ColumnarValue]| {
                counted.fetch_add(arguments[0].to_array(1)?.len(), Ordering::Relaxed);
                Ok(arguments[0].clone())
            };
            let (text_type, immutable) = (DataType::Utf8, Volatility::Immutable);
            let same = create_udf(
                "same",
                vec![text_type.clone()],
                text_type,
                immutable,
                Arc::new(same),
            );
            session.context().register_udf(same);
            session.sql(TABLE).await.unwrap();
            for (sql, want) in [
                ("SELECT count(*) FROM t WHERE same(digits) = '5'", "23333"),
                (
                    "SELECT count(*) AS n FROM t GROUP BY same(digits) ORDER BY n DESC LIMIT 1",
                    "23334",
                ),
                ("SELECT same(digits) FROM t WHERE id % 30000 = 1", "5\n5\n5"),
            ] {
                assert_eq!(text(&session, sql).await, want);
                // Three strings and NULL, in each of three partitions.
                assert!(rows.swap(0, Ordering::Relaxed) <= 12, "{sql}");
            }
        }
    });
}

#[test]
fn a_string_that_fails_matters_only_if_a_row_needs_it() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            let table = "CREATE TABLE t AS SELECT value AS id,
                CASE WHEN value = 5 THEN 'five' ELSE '7' END AS s FROM range(70000)";
            session.sql(table).await.unwrap();
            let sql = "SELECT sum(s::INT) FROM t WHERE id <> 5";
            assert_eq!(checked(&session, device, sql).await, ["489993"]);
            assert!(
                error(&session, "SELECT sum(s::INT) FROM t")
                    .await
                    .contains("'five'")
            );
        }
    });
}

#[test]
fn a_compact_table_can_be_changed() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        let script = format!(
            "{TABLE}; INSERT INTO t VALUES (-1, 'new', 'x', 9999999999999.99);
             UPDATE t SET name = 'changed' WHERE id = 11; DELETE FROM t WHERE id > 0 AND id % 10 > 1;
             INSERT INTO t SELECT * FROM t WHERE id < 0"
        );
        session.sql(&script).await.unwrap();
        let sql = "SELECT name, count(*), max(price) FROM t GROUP BY name ORDER BY name";
        assert_eq!(
            checked(&session, DeviceName::CPU, sql).await,
            [
                "A rather long name 1 6999 9.91",
                "changed 1 0.11",
                "new 2 9999999999999.99",
                "NULL 7000 9.90"
            ]
        );
        session.sql("DROP TABLE t").await.unwrap();
        assert_eq!(reserved(&session), 0);
    });
}

#[test]
fn under_a_limit_groups_spill_and_tables_are_refused() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            session
                .sql("SET manylane.memory = '8MB'; SET manylane.threads = 1")
                .await
                .unwrap();
            let groups = "SELECT count(*), sum(n) FROM
                (SELECT count(*) AS n FROM range(400000) GROUP BY value % 200000 * 999, value % 2)";
            assert_eq!(checked(&session, device, groups).await, ["200000 400000"]);
            for (sql, needy) in [
                ("CREATE TABLE t AS FROM range(9000000)", "the table t"),
                (
                    "SELECT count(*) FROM range(9000000) JOIN range(9000000) b USING (value)",
                    "the table of a join",
                ),
            ] {
                let error = error(&session, sql).await;
                assert!(
                    error.contains(needy) && error.contains("limit of 8.0 MB"),
                    "{error}"
                );
            }
            session
                .sql("RESET manylane.memory; CREATE TABLE t AS FROM range(2000000)")
                .await
                .unwrap();
        }
    });
}

#[test]
fn a_limit_leaves_room_for_what_fits() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        let script = "SET manylane.memory = '14MB'; CREATE TABLE t AS FROM range(1000000);
            DELETE FROM t WHERE value >= 200000";
        session.sql(script).await.unwrap();
        let sql = "SELECT count(*) FROM t a JOIN t b USING (value)";
        assert_eq!(checked(&session, DeviceName::CPU, sql).await, ["200000"]);
    });
}

#[test]
fn long_strings_are_made_only_for_joined_rows_and_a_batch_at_a_time() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            let script = "SET manylane.memory = '20MB';
                CREATE TABLE b AS SELECT value AS k, 's' || value AS s FROM range(30000)";
            session.sql(script).await.unwrap();
            let sql = "SELECT count(*) FROM b JOIN range(0, 900000000, 20000) ON k = value
                GROUP BY concat(s, repeat('x', 2500))";
            assert_eq!(checked(&session, device, sql).await, ["1", "1"]);
            let sql = "SELECT s FROM b JOIN range(40000) ON k % 2 = value % 2 AND k < 6";
            let batches: Vec<_> = session.sql(sql).await.unwrap().try_collect().await.unwrap();
            assert_eq!(
                batches.iter().map(|batch| batch.num_rows()).max(),
                Some(8192)
            );
        }
    });
}
