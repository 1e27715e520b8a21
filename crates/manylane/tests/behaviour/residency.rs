//! What stays on a GPU, and how little room a query needs there.

use std::sync::Arc;

use manylane::{DeviceName, Session, Usage, message};
use manylane_gpu::testing::Folder;
use manylane_gpu::{Accelerator, DiskCache, Profile, open_without_self_test};

use crate::{
    WarningLog, assert_ran, block_on, devices, lines, session_with_warnings, set_only_gpu, verify,
};

/// For each GPU, a session that has it to itself.
async fn sessions(settings: &str) -> Vec<(Session, Arc<dyn Accelerator>, WarningLog)> {
    let mut all = Vec::new();
    for (api, index) in devices().into_iter().filter_map(|device| device.0.gpu()) {
        let gpu = open_without_self_test(api, index, &DiskCache::usual(), |_| {}).unwrap();
        let (session, warnings) = session_with_warnings("off");
        set_only_gpu(&session, &gpu, Profile::PUBLISHED[0].1);
        let script = format!("{settings}; SET manylane.device = 'opencl'");
        session.sql(&script).await.unwrap();
        all.push((session, gpu, warnings));
    }
    all
}

/// Of a query that ran on the GPU and agrees with DataFusion.
async fn usage(session: &Session, sql: &str) -> Usage {
    let execution = verify(session, sql).await;
    let execution = execution.unwrap_or_else(|error| panic!("{sql}: {error}"));
    assert_ran(&execution, "opencl".parse().unwrap(), sql);
    execution.usage()
}

fn table(name: &str, first: u32) -> String {
    format!(
        "CREATE OR REPLACE TABLE {name} AS SELECT value AS n, nullif(value % 5, 0) * 0.5 AS x, \
         'host ' || ((value + {first}) % 11) AS host, -value AS unused \
         FROM range({first}, {first} + 100000)"
    )
}

const SUM: &str = "SELECT sum(n) FROM t";
const BY_HOST: &str = "SELECT host, sum(n), count(x), max(x) FROM t GROUP BY host";

#[test]
fn only_the_columns_used_stay_and_only_once_they_are_reused() {
    block_on(async || {
        for (session, gpu, _) in sessions(&table("t", 0)).await {
            let plain = async |sql| {
                let mut execution = session.sql(sql).await.unwrap();
                lines(&mut execution).await.unwrap();
                let usage = execution.usage();
                (usage.bytes_uploaded >= 800_000, usage.bytes_resident)
            };
            assert_eq!(plain(SUM).await, (true, 0));
            assert_eq!(gpu.memory_usage().resident_bytes, 0);
            assert_eq!(plain(SUM).await, (true, 800_000));
            assert_eq!(plain("SELECT max(n % 77) FROM t").await, (false, 800_000));
            assert_eq!(gpu.memory_usage().resident_bytes, 800_000);

            usage(&session, BY_HOST).await;
            assert_eq!(usage(&session, BY_HOST).await.bytes_uploaded, 0);
            session
                .sql("SET manylane.keep_on_gpu = 'never'")
                .await
                .unwrap();
            assert_eq!(plain(SUM).await, (true, 0));
            session.sql("DROP TABLE t").await.unwrap();
            assert_eq!(gpu.memory_usage().resident_bytes, 0);
        }
    });
}

#[test]
fn a_copy_is_never_stale() {
    block_on(async || {
        let setup = format!("{}; SET manylane.keep_on_gpu = 'always'", table("t", 0));
        for (session, ..) in sessions(&setup).await {
            for change in [
                "INSERT INTO t VALUES (7000000, NULL, 'new', 0), (-5, 1e9, 'host 3', 0)",
                "UPDATE t SET n = n + 1, host = 'moved' WHERE n % 3 = 0",
                "DELETE FROM t WHERE n < 500",
                &table("t", 4),
                &format!("DROP TABLE t; {}", table("t", 9)),
                "INSERT INTO t SELECT n * 2, x, host, unused FROM t",
            ] {
                assert!(usage(&session, BY_HOST).await.bytes_resident > 0);
                session.sql(change).await.unwrap();
                usage(
                    &session,
                    "SELECT n + 1, host FROM t WHERE x > 1.5 AND n % 999 = 0",
                )
                .await;
            }
            assert!(usage(&session, BY_HOST).await.bytes_resident > 0);
        }
    });
}

#[test]
fn the_column_used_least_recently_goes_first() {
    block_on(async || {
        let setup = format!(
            "{}; SET manylane.keep_on_gpu = 'always'; SET manylane.gpu_memory = '2500KB'",
            ["a", "b", "c"].map(|name| table(name, 0)).join(";")
        );
        for (session, gpu, _) in sessions(&setup).await {
            let mut uploads = Vec::new();
            for name in ["a", "b", "a", "c", "a", "b"] {
                let usage = usage(&session, &format!("SELECT sum(n) FROM {name}")).await;
                uploads.push(usage.bytes_uploaded > 0);
            }
            assert_eq!(uploads, [true, true, false, true, false, true]);
            assert!(gpu.memory_usage().peak_bytes <= 2500 << 10);
        }
    });
}

#[test]
fn a_file_ten_times_the_limits_streams_through() {
    block_on(async || {
        let folder = Folder::new();
        let file = folder.path().join("rows.parquet");
        let setup = format!(
            "COPY (SELECT value AS n, sin(value) AS x FROM range(1400000)) TO '{}';
             SET manylane.gpu_memory = '1MB'; SET manylane.memory = '1MB'",
            file.display()
        );
        for (session, gpu, _) in sessions(&setup).await {
            assert!(file.metadata().unwrap().len() >= 10 << 20);
            for sql in [
                "SELECT count(*), sum(n) FROM '{}' WHERE x > 0.25",
                "SELECT n % 50, max(x) FROM '{}' GROUP BY 1",
                "SELECT n + 1, x * 2 FROM '{}' WHERE x * x > 0.9999",
            ] {
                let sql = sql.replace("{}", file.to_str().unwrap());
                assert!(usage(&session, &sql).await.bytes_uploaded >= 16 * 1_400_000);
            }
            assert!(
                gpu.memory_usage().peak_bytes <= 1 << 20,
                "{:?}",
                gpu.memory_usage()
            );
        }
    });
}

#[test]
fn a_join_too_large_for_the_gpu_stays_on_the_cpu() {
    block_on(async || {
        let setup =
            "CREATE TABLE small AS SELECT value * 1000003 AS k, value AS v FROM range(60000);
                     CREATE TABLE large AS SELECT value * 1000003 AS k FROM range(200000);
                     SET manylane.gpu_memory = '512KB'";
        let sql = "SELECT sum(v) FROM large JOIN small USING (k)";
        for (session, gpu, warnings) in sessions(setup).await {
            let error = message(&verify(&session, sql).await.unwrap_err());
            assert!(
                error.contains("too large") && error.contains("--gpu-memory"),
                "{error}"
            );
            session
                .sql("SET manylane.device = 'opencl,cpu'")
                .await
                .unwrap();
            assert_ran(&verify(&session, sql).await.unwrap(), DeviceName::CPU, sql);
            assert!(warnings.lock().unwrap()[0].contains("too large"));
            assert!(gpu.memory_usage().peak_bytes <= 512 << 10);
        }
    });
}
