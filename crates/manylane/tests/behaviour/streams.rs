//! Stopping early, sharing work between devices, and devices that cannot do it.

use std::time::Duration;

use futures::TryStreamExt;
use manylane::{DeviceName, Devices, Session, message};
use manylane_gpu::testing::Child;

use crate::{
    assert_ran, block_on, checked, devices, lines, options, session, session_with_warnings, text,
    verify,
};

const ENDLESS: &str = "generate_series(1, 9223372036854775807)";

#[test]
fn a_limit_stops_the_kernel_early() {
    block_on(async || {
        for device in devices() {
            let sql = format!("SELECT value * 2 FROM {ENDLESS} WHERE value % 1000 = 0 LIMIT 3");
            let mut execution = session(device).sql(&sql).await.unwrap();
            assert_eq!(
                lines(&mut execution).await.unwrap(),
                ["2000", "4000", "6000"]
            );
            // One batch in the filter, and three rows in the projection above the limit.
            assert_eq!(execution.usage().rows[&device], 8192 + 3);
        }
    });
}

/// The runtime cannot shut down while a task never yields, so a failure here is a hang.
#[test]
fn an_endless_query_can_be_cancelled() {
    block_on(async || {
        for (device, items) in devices()
            .into_iter()
            .flat_map(|d| [(d, "sum(value)"), (d, "value")])
        {
            let sql = format!("SELECT {items} FROM {ENDLESS} WHERE value % 2 = 2");
            let mut execution = session(device).sql(&sql).await.unwrap();
            while execution.usage().rows.is_empty() {
                let waited =
                    tokio::time::timeout(Duration::from_millis(20), execution.try_next()).await;
                assert!(waited.is_err());
            }
            assert_ran(&execution, device, &sql);
        }
    });
}

#[test]
fn devices_share_a_query_and_keep_its_order() {
    block_on(async || {
        let all = options(DeviceName::CPU).with_devices(Devices::Named(devices()));
        let sql = "SELECT value * 3 FROM generate_series(1, 300000) WHERE value % 1000 = 0";
        let mut execution = verify(&Session::new(all).unwrap(), sql).await.unwrap();
        let want: Vec<String> = (1..=300).map(|n| (n * 3000).to_string()).collect();
        assert_eq!(lines(&mut execution).await.unwrap(), want);
        let rows = execution.usage().rows;
        assert_eq!(
            (rows.len(), rows.values().sum()),
            (devices().len(), 300_000)
        );
    });
}

#[test]
fn an_absent_gpu_is_refused_unless_the_cpu_is_named() {
    block_on(async || {
        assert!(Session::new(options("opencl:99".parse().unwrap())).is_err());
        let (session, warnings) = session_with_warnings("opencl:99,cpu");
        let sql = "SELECT sum(value) FROM generate_series(1, 300000)";
        assert_eq!(
            checked(&session, DeviceName::CPU, sql).await,
            ["45000150000"]
        );
        let warnings = warnings.lock().unwrap().clone();
        assert!(
            matches!(&warnings[..], [one] if one.contains("took over from opencl:99")),
            "{warnings:?}"
        );
        assert!(
            session
                .sql("SET manylane.device = 'cuda:99'")
                .await
                .is_err()
        );
        assert_eq!(
            text(&session, "SHOW manylane.device").await,
            "manylane.device opencl:99,cpu"
        );
    });
}

#[test]
fn a_device_without_f64_declines_with_the_reason() {
    let (doubles, integers) = (
        "SELECT sum(value * 0.5::DOUBLE) FROM range(5)",
        "SELECT sum(value) FROM range(5)",
    );
    let gpus = devices().split_off(1);
    Child::new().env("MANYLANE_GPU_WITHOUT", "f64").run(|| {
        block_on(async || {
            for gpu in gpus {
                assert_eq!(checked(&session(gpu), gpu, integers).await, ["10"]);
                let error = message(&verify(&session(gpu), doubles).await.unwrap_err());
                assert!(
                    error.starts_with(&gpu.to_string()) && error.contains("has no f64"),
                    "{error}"
                );

                let (session, warnings) = session_with_warnings(&format!("{gpu},cpu"));
                assert_eq!(checked(&session, DeviceName::CPU, doubles).await, ["5.0"]);
                assert!(warnings.lock().unwrap()[0].contains("has no f64"));
                assert!(
                    text(&session, &format!("EXPLAIN ANALYZE {doubles}"))
                        .await
                        .contains("has no f64")
                );
            }
        });
    });
}

#[test]
fn groups_that_come_in_order_are_streamed() {
    block_on(async || {
        let sql = format!("SELECT value, count(*) FROM {ENDLESS} GROUP BY 1 ORDER BY 1 LIMIT 2");
        let session = session(DeviceName::CPU);
        session.sql("SET manylane.threads = 1").await.unwrap();
        assert!(
            text(&session, &format!("EXPLAIN {sql}"))
                .await
                .contains("comes in order")
        );
        assert_eq!(text(&session, &sql).await, "1 1\n2 1");
    });
}

#[test]
fn two_gpus_and_the_cpu_share_a_query() {
    if !devices().contains(&"opencl".parse().unwrap()) {
        return;
    }
    Child::new().env("POCL_DEVICES", "pthread pthread").run(|| {
        block_on(async || {
            let (session, warnings) = session_with_warnings("cpu,opencl:0,opencl:1");
            let table =
                "CREATE TABLE t AS SELECT value AS n, 'k' || (value % 7) AS k FROM range(900000)";
            session.sql(table).await.unwrap();
            for sql in [
                "SELECT k, count(*), sum(n) FROM t WHERE n % 3 > 0 GROUP BY k",
                "SELECT n * 2 FROM t WHERE n % 1000 = 0",
            ] {
                let rows = verify(&session, sql).await.unwrap().usage().rows;
                assert_eq!((rows.len(), rows.values().sum()), (3, 900_000), "{rows:?}");
                assert!(rows.values().all(|&rows| rows > 0), "{rows:?}");
            }
            assert_eq!(*warnings.lock().unwrap(), [""; 0]);
        });
    });
}
