//! Runs the sqllogictest files in `sql/` on every device.
//!
//! Every `SELECT` must run a kernel on the device under test, unless it ends in `-- not fused`. Its
//! answer, or the fact that it fails, must also be the same without kernels.

use std::path::Path;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use futures::TryStreamExt;
use manylane::{DeviceName, Session, message};
use manylane_gpu::testing::oclgrind_log;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::{assert_ran, block_on, cells, compile_for_cuda, devices, session, verify};

const GENERATED: &str = "SET manylane.machine_code = 'always'";
const MANY_PARTITIONS: &str = "SET manylane.machine_code = 'never'; SET manylane.threads = 16";

struct Database(Session, DeviceName);

#[async_trait]
impl AsyncDB for Database {
    type Error = std::io::Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Self::Error> {
        let Self(session, device) = self;
        let failed = |error| std::io::Error::other(message(&error));
        let mut execution = session.sql(sql).await.map_err(failed)?;
        let batches = (&mut execution).try_collect::<Vec<RecordBatch>>().await;
        if sql.ends_with("-- not fused") {
            assert_eq!(execution.pipelines().count(), 0, "{sql}");
        } else if sql.starts_with("SELECT") {
            assert_ran(&execution, *device, sql);
            compile_for_cuda(&execution);
            if let Err(error) = verify(session, sql).await {
                let error = message(&error);
                assert!(
                    batches.is_err() && !error.contains("verification"),
                    "{sql}: {error}"
                );
            }
        }
        let rows = cells(&batches.map_err(failed)?);
        Ok(match execution.schema() {
            Some(schema) => DBOutput::Rows {
                types: vec![DefaultColumnType::Any; schema.fields().len()],
                rows,
            },
            None => DBOutput::StatementComplete(0),
        })
    }

    async fn shutdown(&mut self) {}
}

fn run_file(topic: &str, device: DeviceName, settings: &str) {
    let file =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/behaviour/sql/{topic}.slt"));
    block_on(async || {
        let mut runner = Runner::new(|| async {
            let session = session(device);
            session.sql(settings).await.unwrap();
            Ok(Database(session, device))
        });
        let records = sqllogictest::parse_file(file).unwrap();
        let mut failures = Vec::new();
        for record in records {
            failures.extend(
                runner
                    .run_async(record)
                    .await
                    .err()
                    .map(|e| e.display(false).to_string()),
            );
        }
        assert!(failures.is_empty(), "on {device}:\n{}", failures.join("\n"));
    });
}

macro_rules! topics {
    ($($topic:ident)*) => {
        $(#[test]
        fn $topic() {
            devices().into_iter().for_each(|device| run_file(stringify!($topic), device, GENERATED));
            run_file(stringify!($topic), DeviceName::CPU, MANY_PARTITIONS);
        })*

        #[test]
        fn every_file_is_run() {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/behaviour/sql");
            assert_eq!(folder.read_dir().unwrap().count(), [$(stringify!($topic)),*].len());
        }
    };
}

topics!(
    aggregates arithmetic casts ctes decimals errors floats functions intervals logic mixed overflow pitfalls rewrites series
    set_operations statements subqueries text time_patterns time_zones times vectors windows
);

#[test]
fn a_sample_is_clean_under_oclgrind() {
    let opencl = "opencl".parse().unwrap();
    // Oclgrind cannot run some intrinsics that its own optimiser makes, such as `llvm.abs`.
    let log = oclgrind_log(&["--build-options", "-cl-opt-disable"], || {
        ["aggregates", "logic", "errors", "decimals", "vectors"]
            .iter()
            .for_each(|t| run_file(t, opencl, GENERATED))
    });
    assert_eq!(log.unwrap_or_default(), "");
}
