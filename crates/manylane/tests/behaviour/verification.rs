//! `--verify` judges the run that the user gets, and says so where it cannot.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility, create_udf,
};
use manylane::{Agreement, Session, message};
use manylane_engine::Settings;
use manylane_gpu::testing::Folder;

use crate::{WarningLog, block_on, lines, session_with_warnings, text, verify};

/// The identity, with a fault like a race: beside kernels on several threads, it swaps each even number with the next.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Racy(Signature);

impl ScalarUDFImpl for Racy {
    fn name(&self) -> &str {
        "racy"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let config = &call.config_options;
        let races = Settings::active(config).is_some() && config.execution.target_partitions > 1;
        let numbers = call.args[0].to_array(call.number_rows)?;
        let numbers = numbers.as_primitive::<Int64Type>();
        let swapped = numbers.unary::<_, Int64Type>(|n| n ^ i64::from(races));
        Ok(ColumnarValue::Array(Arc::new(swapped)))
    }
}

fn racy_session() -> (Session, WarningLog) {
    let (session, warnings) = session_with_warnings("cpu");
    let signature = Signature::exact(vec![DataType::Int64], Volatility::Immutable);
    session.context().register_udf(Racy(signature).into());
    (session, warnings)
}

#[test]
fn a_fault_that_needs_several_threads_is_reported() {
    block_on(async || {
        let (session, warnings) = racy_session();
        let queries = [
            "SELECT value FROM range(100) ORDER BY racy(value) LIMIT 3",
            "SELECT value FROM range(100) ORDER BY racy(value)",
            "SELECT racy(value) - value FROM range(100) LIMIT 3",
            "SELECT value, row_number() OVER (ORDER BY racy(value)) FROM range(100)",
            "SELECT value / 10, array_agg(value ORDER BY racy(value)) FROM range(100) GROUP BY 1",
            "SELECT value % 2, sum(racy(value)::DOUBLE) FROM range(100) GROUP BY 1",
            "SELECT sum(value) FROM (SELECT value FROM range(100) ORDER BY racy(value) LIMIT 3)",
        ];
        for sql in queries {
            let error = message(&verify(&session, sql).await.unwrap_err());
            assert!(error.starts_with("verification failed"), "{sql}: {error}");
        }
        session.sql("SET manylane.threads = 1").await.unwrap();
        for sql in queries {
            let agreement = verify(&session, sql).await.unwrap().agreement();
            assert_eq!(agreement, Some(Agreement::Exact), "{sql}");
        }
        assert_eq!(*warnings.lock().unwrap(), [""; 0]);
    });
}

#[test]
fn a_choice_among_ties_is_judged_or_said_to_be_unverified() {
    block_on(async || {
        let (session, warnings) = racy_session();
        // The fault only reorders rows that tie.
        let rows = "SELECT racy(value) AS n FROM range(100)";
        let top = format!("SELECT n FROM ({rows}) ORDER BY n / 10 LIMIT 15");
        let mut execution = verify(&session, &top).await.unwrap();
        assert_eq!(execution.agreement(), Some(Agreement::WithExceptions));
        assert_eq!(lines(&mut execution).await.unwrap().len(), 15);
        let mut execution = verify(&session, &format!("{rows} LIMIT 1")).await.unwrap();
        assert_eq!(execution.agreement(), Some(Agreement::WithExceptions));
        assert_eq!(lines(&mut execution).await.unwrap(), ["1"]);
        assert_eq!(*warnings.lock().unwrap(), [""; 0]);

        let window = format!("SELECT n, row_number() OVER (ORDER BY n / 10) FROM ({rows})");
        let mut execution = verify(&session, &window).await.unwrap();
        assert_eq!(execution.agreement(), Some(Agreement::NotComparable));
        assert_eq!(lines(&mut execution).await.unwrap()[0], "1 1");
        let logged = warnings.lock().unwrap().join("\n");
        assert!(logged.contains("not verified, since a window"), "{logged}");
    });
}

#[test]
fn the_rows_that_are_stored_are_those_that_were_checked() {
    block_on(async || {
        let ((session, _), folder) = (session_with_warnings("cpu"), Folder::new());
        let seen = Arc::new(AtomicUsize::new(0));
        let counter = seen.clone();
        let counted = Arc::new(move |arguments: &[ColumnarValue]| {
            counter.fetch_add(arguments[0].to_array(1)?.len(), Ordering::Relaxed);
            Ok(arguments[0].clone())
        });
        let (int, stable) = (DataType::Int64, Volatility::Immutable);
        let counted = create_udf("counted", vec![int.clone()], int, stable, counted);
        session.context().register_udf(counted);
        let rows = "SELECT counted(value * 2) + 1 AS n FROM range(50000)";
        let file = format!("'{}'", folder.path().join("t.parquet").display());
        for (statement, table, want) in [
            (format!("CREATE TABLE t AS {rows}"), "t", "50000 2500000000"),
            (format!("INSERT INTO t {rows}"), "t", "100000 5000000000"),
            (
                format!("COPY ({rows}) TO {file}"),
                &file,
                "50000 2500000000",
            ),
        ] {
            let execution = verify(&session, &statement).await.unwrap();
            assert_eq!(execution.agreement(), Some(Agreement::Exact));
            assert_eq!(execution.written_rows(), Some(50000));
            assert!(!execution.usage().rows.is_empty());
            // Once with kernels, and once without.
            assert_eq!(seen.swap(0, Ordering::Relaxed), 100_000, "{statement}");
            let total = format!("SELECT count(*), sum(n) FROM {table}");
            assert_eq!(text(&session, &total).await, want);
        }
    });
}
