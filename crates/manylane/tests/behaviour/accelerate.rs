//! [`accelerate`] on a context that is already in use, and what verification catches.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::SessionContext;
use manylane::{Agreement, DeviceName, Session, accelerate, message};

use crate::{block_on, cells, checked, devices, options, session, verify};

async fn ask(context: &SessionContext, sql: &str) -> String {
    cells(&context.sql(sql).await.unwrap().collect().await.unwrap())
        .concat()
        .join(" ")
}

#[test]
fn the_context_keeps_its_tables_files_and_dialect() {
    block_on(async || {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("t.csv");
        std::fs::write(&file, "n\n3\n4\n").unwrap();
        let context = SessionContext::new().enable_url_table();
        ask(&context, "CREATE TABLE t(n BIGINT) AS VALUES (3), (4)").await;
        let (earlier_clone, id) = (context.clone(), context.session_id());
        for device in devices() {
            assert_eq!(
                accelerate(context.clone(), options(device))
                    .unwrap()
                    .session_id(),
                id
            );
            for table in ["t".to_owned(), format!("'{}'", file.display())] {
                // In DataFusion's own dialect, ^ is XOR.
                let sql = format!("SELECT sum(n ^ 1) FROM {table}");
                assert_eq!(ask(&earlier_clone, &sql).await, "7");
                let plan = ask(&earlier_clone, &format!("EXPLAIN ANALYZE {sql}")).await;
                assert_eq!(plan.matches("FusedExec: device").count(), 1, "{plan}");
                assert!(plan.contains(&format!("rows_{}=2,", device.to_string().replace(':', ""))));
            }
        }
    });
}

#[test]
fn the_context_gets_the_corrections_once() {
    block_on(async || {
        for device in devices() {
            let context = accelerate(SessionContext::new(), options(device)).unwrap();
            let context = accelerate(context, options(device)).unwrap();
            for (sql, answer) in [
                ("CREATE TABLE t(n BIGINT) AS VALUES (1), (6), (12)", ""),
                ("SELECT n & -n FROM t ORDER BY n", "1 2 4"),
                (
                    "PREPARE lowest(BIGINT) AS SELECT n & -n FROM t WHERE n = $1",
                    "",
                ),
                ("EXECUTE lowest(12)", "4"),
                ("DELETE FROM t WHERE 1 = 0", "0"),
                ("DELETE FROM t WHERE n IN (SELECT value FROM range(2))", "1"),
                ("UPDATE t SET n = n + (SELECT min(n) FROM t)", "2"),
                ("SELECT n FROM t ORDER BY n", "12 18"),
            ] {
                assert_eq!(ask(&context, sql).await, answer, "{sql}");
            }
            let limited = context.sql("DELETE FROM t LIMIT 1").await.unwrap();
            let error = limited.collect().await.unwrap_err().to_string();
            assert!(error.contains("cannot have a LIMIT"), "{error}");
        }
    });
}

#[test]
fn a_users_function_with_a_builtins_name_is_not_replaced() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        let same = Arc::new(|arguments: &[ColumnarValue]| Ok(arguments[0].clone()));
        let double = DataType::Float64;
        session.context().register_udf(create_udf(
            "sin",
            vec![double.clone()],
            double,
            Volatility::Immutable,
            same,
        ));
        let sql = "SELECT sin(value) * 2 FROM range(3, 4)";
        assert_eq!(checked(&session, DeviceName::CPU, sql).await, ["6.0"]);
    });
}

#[test]
fn verification_shows_the_first_differing_row() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        let calls = AtomicI64::new(0);
        let drifts = Arc::new(move |_: &[ColumnarValue]| {
            Ok(ColumnarValue::Scalar(ScalarValue::from(
                calls.fetch_add(1, Ordering::Relaxed),
            )))
        });
        let int = DataType::Int64;
        session.context().register_udf(create_udf(
            "drifts",
            vec![int.clone()],
            int,
            Volatility::Immutable,
            drifts,
        ));
        let error = verify(
            &session,
            "SELECT value, value * drifts(value) AS n FROM range(3)",
        )
        .await;
        assert_eq!(
            message(&error.unwrap_err()),
            "verification failed: row 2 of the sorted answers differs\n  \
             with kernels:    value = 1, n = 0\n  without kernels: value = 1, n = 1"
        );
        assert!(
            verify(
                &session,
                "CREATE TABLE t AS SELECT drifts(value) FROM range(3)"
            )
            .await
            .is_err()
        );
        assert!(!session.context().table_exist("t").unwrap());
    });
}

#[test]
fn verification_says_how_close_the_answers_are() {
    block_on(async || {
        let options = options(DeviceName::CPU).with_warning_handler(|_| ());
        let session = Session::new(options).unwrap();
        let agreement = async |items| {
            let sql = format!("SELECT {items} FROM range(1, 100000)");
            verify(&session, &sql).await.unwrap().agreement().unwrap()
        };
        assert_eq!(agreement("value * 0.1").await, Agreement::Exact);
        assert_eq!(agreement("tan(value)").await, Agreement::Exact);
        assert_eq!(
            agreement("sum(1.0 / value)").await,
            Agreement::WithinTolerance
        );
        assert_eq!(
            agreement("value * random()").await,
            Agreement::NotComparable
        );
    });
}

#[test]
fn a_sum_that_cancels_is_verified_against_its_terms() {
    block_on(async || {
        let sql =
            "SELECT sum(value / 10.0 - 5000.05) * 2, count(*) FROM generate_series(1, 100000)";
        for device in devices() {
            checked(&session(device), device, sql).await;
        }
    });
}
