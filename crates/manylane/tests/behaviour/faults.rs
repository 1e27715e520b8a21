//! A GPU that fails, at every point of a query.

use std::sync::Arc;

use manylane::{Session, message};
use manylane_gpu::Profile;
use manylane_gpu::testing::{Fault, FaultInjector};

use crate::{WarningLog, block_on, lines, session_with_warnings, set_only_gpu, text};

const TABLES: &str = "
    SET manylane.threads = 1;
    SET datafusion.execution.batch_size = 1024;
    CREATE TABLE facts AS SELECT value % 100 AS id, nullif(value % 17, 3) AS amount FROM range(5000);
    CREATE TABLE names AS SELECT value AS id, 'name ' || (value % 7) AS name FROM range(90)";

const GROUPED_JOIN: &str = "
    SELECT name, count(*), sum(amount), max(amount) FROM facts JOIN names USING (id)
    GROUP BY name ORDER BY name";

/// Runs `sql` with a fault at the driver's first call, then at its second, and so on until there is
/// none left to fail. Returns the number of calls.
async fn fail_each_call(
    injector: &Arc<FaultInjector>,
    (session, warnings): &(Session, WarningLog),
    fault: fn(usize) -> Fault,
    sql: &str,
) -> usize {
    let want = text(session, &format!("SET manylane.device = 'off'; {sql}")).await;
    let mut counted = None;
    for call in 0.. {
        let (gpu, tally) = injector.open(fault(call));
        set_only_gpu(session, &gpu, Profile::PUBLISHED[0].1);
        // Storing the rows again drops the copies on the last GPU.
        let script = format!(
            "CREATE OR REPLACE TABLE facts AS FROM facts; SET manylane.device = 'opencl,cpu'; {sql}"
        );
        session.sql("SET manylane.device = 'off'").await.unwrap();
        let mut execution = session.sql(&script).await.unwrap();
        let got = lines(&mut execution).await.unwrap().join("\n");
        assert_eq!(got, want, "{:?}", fault(call));
        let usage = execution.usage();
        let rows = usage.rows.values().sum::<u64>();
        assert_eq!(rows, *counted.get_or_insert(rows), "{:?}", fault(call));
        assert!(rows >= 5000);

        let logged = std::mem::take(&mut *warnings.lock().unwrap());
        assert_eq!(logged.len(), usize::from(tally.has_failed()), "{logged:?}");
        assert!(logged.iter().all(|line| line.contains("injected fault")));

        session.sql("SET manylane.device = 'off'").await.unwrap();
        session
            .sql("CREATE OR REPLACE TABLE facts AS FROM facts")
            .await
            .unwrap();
        drop(execution);
        gpu.release();
        assert_eq!(gpu.memory_usage().len_bytes, 0, "{:?}", fault(call));
        set_only_gpu(
            session,
            &injector.open(Fault::Corrupts).0,
            Profile::PUBLISHED[0].1,
        );
        drop(gpu);
        assert_eq!(tally.live(), 0, "{:?}", fault(call));
        if !tally.has_failed() {
            assert_eq!(usage.rows.len(), 2);
            return call;
        }
    }
    unreachable!()
}

#[test]
fn a_grouped_join_survives_a_fault_at_every_call() {
    block_on(async || {
        for (shares_memory, keep_on_gpu) in [(false, "never"), (false, "always"), (true, "always")]
        {
            let Some(injector) = FaultInjector::new(shares_memory) else {
                return;
            };
            let session = session_with_warnings("off");
            let script = format!("{TABLES}; SET manylane.keep_on_gpu = '{keep_on_gpu}'");
            session.0.sql(&script).await.unwrap();
            for fault in [Fault::Once, Fault::Lost] {
                assert!(fail_each_call(&injector, &session, fault, GROUPED_JOIN).await > 20);
            }
        }
    });
}

#[test]
fn rows_keep_their_order_through_a_fault_at_every_call() {
    block_on(async || {
        let Some(injector) = FaultInjector::new(false) else {
            return;
        };
        let session = session_with_warnings("off");
        session.0.sql(TABLES).await.unwrap();
        let sql = "SELECT id * 3, amount + id FROM facts WHERE id % 9 = 0";
        assert!(fail_each_call(&injector, &session, Fault::Once, sql).await > 10);
    });
}

#[test]
fn a_sort_and_a_window_survive_a_fault_at_every_call() {
    block_on(async || {
        let Some(injector) = FaultInjector::new(false) else {
            return;
        };
        let session = session_with_warnings("off");
        session.0.sql(TABLES).await.unwrap();
        let sql = "SELECT id, amount, sum(amount) OVER (PARTITION BY id ORDER BY amount) FROM facts ORDER BY 2, 1";
        assert!(fail_each_call(&injector, &session, Fault::Once, sql).await > 20);
    });
}

#[test]
fn without_the_cpu_a_fault_is_an_error_and_the_next_query_runs() {
    block_on(async || {
        let Some(injector) = FaultInjector::new(false) else {
            return;
        };
        let (session, _) = session_with_warnings("off");
        session.sql(TABLES).await.unwrap();
        let want = text(&session, GROUPED_JOIN).await;
        set_only_gpu(
            &session,
            &injector.open(Fault::Once(12)).0,
            Profile::PUBLISHED[0].1,
        );
        session.sql("SET manylane.device = 'opencl'").await.unwrap();
        let mut execution = session.sql(GROUPED_JOIN).await.unwrap();
        let error = message(&lines(&mut execution).await.unwrap_err());
        assert!(error.starts_with("opencl:0 failed to"), "{error}");
        assert_eq!(text(&session, GROUPED_JOIN).await, want);
    });
}

#[test]
fn the_work_on_vectors_survives_a_fault_at_every_call() {
    block_on(async || {
        let Some(injector) = FaultInjector::new(false) else {
            return;
        };
        let session = session_with_warnings("off");
        let table = "SET manylane.threads = 1; SET manylane.keep_on_gpu = 'always';
            CREATE TABLE facts AS SELECT value AS id, [value % 7, value % 11]::DOUBLE[] AS v FROM range(5000)";
        session.0.sql(table).await.unwrap();
        for sql in [
            "SELECT item_id FROM nearest((SELECT [3, 4] AS v), 'facts', 'v', 3, 'l2')",
            "SELECT rfft(array_scale(matmul(v, [[1, 2], [3, 4]]), 2)) FROM facts",
        ] {
            let want = text(&session.0, &format!("SET manylane.device = 'off'; {sql}")).await;
            for call in 0.. {
                let (gpu, tally) = injector.open(Fault::Once(call));
                set_only_gpu(&session.0, &gpu, Profile::PUBLISHED[0].1);
                let script = format!(
                    "CREATE OR REPLACE TABLE facts AS FROM facts; SET manylane.device = 'opencl,cpu'; {sql}"
                );
                let mut execution = session.0.sql(&script).await.unwrap();
                assert!(
                    lines(&mut execution).await.unwrap().join("\n") == want,
                    "{call}: {sql}"
                );
                let logged = std::mem::take(&mut *session.1.lock().unwrap());
                assert_eq!(logged.len(), usize::from(tally.has_failed()), "{logged:?}");
                if !tally.has_failed() {
                    assert!(call > 10 && execution.usage().bytes_resident > 0);
                    break;
                }
            }
        }
    });
}
