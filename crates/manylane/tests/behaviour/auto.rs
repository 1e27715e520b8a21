//! `auto`, with a software device that passes for a GPU.
//!
//! Nothing here asserts on speed. A query runs until what is awaited has happened.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::physical_plan::displayable;
use futures::TryStreamExt;
use manylane::{DeviceName, Execution, Session};
use manylane_gpu::testing::{Child, Fault, FaultInjector, Folder};
use manylane_gpu::{Accelerator, Profile};

use crate::vectors::{draw, store};
use crate::{
    WarningLog, block_on, cells, checked, lines, session_with_warnings, set_only_gpu, text,
};

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Far faster than PoCL is, and ready at once.
const FAST_PROFILE: &str = "h100,open=0,compile=0";

fn gpu_name() -> DeviceName {
    "opencl".parse().unwrap()
}

fn decision_log(execution: &Execution) -> String {
    displayable(execution.plan().unwrap().as_ref())
        .indent(false)
        .to_string()
}

fn gpu_rows(execution: &Execution) -> u64 {
    execution
        .usage()
        .rows
        .get(&gpu_name())
        .copied()
        .unwrap_or(0)
}

/// Reads an endless query, checking that each multiple of 4,096 comes once and in order, until
/// `has_happened` and then for some rows more.
async fn read_until(session: &Session, has_happened: impl Fn(&Execution) -> bool) -> Execution {
    // With much smaller batches, an unoptimised build spends so long on each that PoCL does help.
    let sql = "SET manylane.threads = 1; SET datafusion.execution.batch_size = 16384;
               SELECT value FROM generate_series(0, 9000000000000000000)
               WHERE sin(value % 1000) + exp(cos(value % 999)) + value % 4096 * 10 < 5";
    let mut execution = session.sql(sql).await.unwrap();
    let (started, mut next, mut afterwards) = (Instant::now(), 0, 0);
    while afterwards < 3 {
        assert!(started.elapsed() < TIMEOUT, "{}", decision_log(&execution));
        let batch = execution.try_next().await.unwrap().unwrap();
        for row in cells(&[batch]) {
            assert_eq!(row, [next.to_string()]);
            next += 4096_u64;
        }
        afterwards += u32::from(has_happened(&execution));
    }
    execution
}

#[test]
#[cfg(target_os = "linux")]
fn a_gpu_joins_a_running_query_and_is_dropped_when_it_does_not_help() {
    if FaultInjector::new(false).is_none() {
        return;
    }
    let cache = Folder::new();
    // On one core, PoCL can only take time from the CPU.
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.split_once("Cpus_allowed_list:").unwrap().1.trim();
    let mut taskset = Command::new("taskset");
    taskset.args(["--cpu-list", cores.split(['-', ',', '\n']).next().unwrap()]);
    let child = Child::under(taskset).env("MANYLANE_CACHE_DIR", cache.path());
    child.env("MANYLANE_TEST_PROFILE", FAST_PROFILE).run(|| {
        block_on(async || {
            let (session, warnings) = session_with_warnings("auto");
            let execution =
                read_until(&session, |it| decision_log(it).contains("was dropped")).await;
            let log = decision_log(&execution);
            let [ready, joined, dropped] = ["was made ready", "joined at", "was dropped at"]
                .map(|event| log.find(&format!("opencl:0 {event}")).expect(&log));
            assert!(ready < joined && joined < dropped, "{log}");
            assert!(gpu_rows(&execution) > 0 && execution.usage().rows[&DeviceName::CPU] > 0);
            assert_eq!(*warnings.lock().unwrap(), [""; 0]);
        });
    });
}

fn session_with_faulty_gpu(fault: Fault) -> Option<(Session, WarningLog, Arc<dyn Accelerator>)> {
    let gpu = FaultInjector::new(false)?.open(fault).0;
    let (session, warnings) = session_with_warnings("auto");
    set_only_gpu(&session, &gpu, FAST_PROFILE.parse().unwrap());
    Some((session, warnings, gpu))
}

#[test]
fn a_gpu_that_is_lost_is_left_out_with_one_warning() {
    block_on(async || {
        // While it compiles, and while it takes its first morsel.
        for call in [0, 18] {
            let Some((session, warnings, _)) = session_with_faulty_gpu(Fault::Lost(call)) else {
                return;
            };
            read_until(&session, |_| !warnings.lock().unwrap().is_empty()).await;
            let sql = "EXPLAIN ANALYZE SELECT sum(sin(value)) FROM range(100000)";
            let plan = text(&session, sql).await;
            assert!(
                plan.contains("opencl:0 is left out: opencl:0 failed to"),
                "{plan}"
            );
            assert_eq!(warnings.lock().unwrap().len(), 1);
        }
    });
}

#[test]
fn the_reason_for_staying_on_the_cpu_has_its_numbers() {
    block_on(async || {
        let Some((session, _, gpu)) = session_with_faulty_gpu(Fault::Once(usize::MAX)) else {
            return;
        };
        set_only_gpu(&session, &gpu, Profile::PUBLISHED[0].1);
        let table = "CREATE TABLE t AS SELECT value * 0.5 AS x, value * 2.0 AS y FROM range(50000)";
        session.sql(table).await.unwrap();
        for (sql, reason) in [
            (
                "SELECT x + y FROM t",
                "a row has 24 bytes to copy and arithmetic for 1 additions",
            ),
            ("SELECT sum(sin(x)) FROM t", "50000 rows take about "),
            (
                "SELECT max(exp(x / y)) FROM t WHERE y > 0",
                "opencl:0, which needs 600 ms to get ready",
            ),
        ] {
            let plan = text(&session, &format!("EXPLAIN ANALYZE {sql}")).await;
            assert!(
                plan.contains("device=auto") && plan.contains(reason),
                "{plan}"
            );
        }
        assert_eq!(gpu.memory_usage().peak_bytes, 0);
    });
}

#[test]
fn a_short_query_that_keeps_coming_gets_its_table_onto_the_gpu() {
    block_on(async || {
        let Some((session, _, gpu)) = session_with_faulty_gpu(Fault::Once(usize::MAX)) else {
            return;
        };
        // Over this link, streaming never pays.
        set_only_gpu(
            &session,
            &gpu,
            "open=0.02,compile=0.02,upload=1e8".parse().unwrap(),
        );
        let table = "CREATE TABLE t AS SELECT value % 1000 * 0.5 AS x FROM range(600000)";
        session.sql(table).await.unwrap();
        let sql = "SELECT count(*) FROM t WHERE sin(x) + exp(cos(x)) > 2";
        let want = checked(&session, DeviceName::CPU, sql).await;
        let started = Instant::now();
        loop {
            let mut execution = session.sql(sql).await.unwrap();
            assert_eq!(lines(&mut execution).await.unwrap(), want);
            assert!(started.elapsed() < TIMEOUT, "{}", decision_log(&execution));
            if execution.usage().bytes_resident > 0 {
                break;
            }
        }
        assert_eq!(gpu.memory_usage().resident_bytes, 4_800_000);
    });
}

#[test]
fn a_similarity_join_brings_a_gpu_in_only_if_that_would_help() {
    block_on(async || {
        let Some((session, warnings, gpu)) = session_with_faulty_gpu(Fault::Once(usize::MAX))
        else {
            return;
        };
        store(&session, "q", draw(1, 512, 64, 100), 1).await;
        store(&session, "i", draw(2, 20_000, 64, 100), 1).await;
        let sql = "SELECT item_id, score FROM nearest('q', 'i', 'v', 2, 'l2')";
        set_only_gpu(&session, &gpu, "f32=1e6".parse().unwrap());
        let mut execution = session.sql(sql).await.unwrap();
        let want = lines(&mut execution).await.unwrap();
        assert!(
            decision_log(&execution).contains("20000 rows take about"),
            "{}",
            decision_log(&execution)
        );
        assert_eq!(gpu.memory_usage().peak_bytes, 0);

        set_only_gpu(
            &session,
            &gpu,
            "open=0,compile=0,launch=0,upload=1e13,download=1e13,f32=1e15"
                .parse()
                .unwrap(),
        );
        let started = Instant::now();
        while execution.usage().bytes_resident == 0 {
            execution = session.sql(sql).await.unwrap();
            assert!(lines(&mut execution).await.unwrap() == want);
            assert!(started.elapsed() < TIMEOUT, "{}", decision_log(&execution));
        }
        assert!(
            gpu_rows(&execution) > 0 && decision_log(&execution).contains("opencl:0 took pieces")
        );
        assert_eq!(*warnings.lock().unwrap(), [""; 0]);
    });
}
