//! What `EXPLAIN` shows, and what survives fusion in a plan.

use insta::assert_snapshot;
use manylane::{DeviceName, Session};
use tempfile::TempDir;

use crate::{block_on, checked, devices, lines, rows_scanned, session, text};

const POINTS: &str =
    "CREATE TABLE points(x DOUBLE, y DOUBLE, name VARCHAR) AS VALUES (20, 10, 'a'), (0, 0, 'b')";
const DISC: &str = "SELECT count(*) FROM points WHERE sqrt((x-25.6)^2 + (y-12.8)^2) < 15";

/// What `EXPLAIN` says after the logical plan.
fn explain(sql: &str) -> String {
    let script =
        format!("{POINTS}; SET datafusion.explain.physical_plan_only = true; EXPLAIN {sql}");
    block_on(async || text(&session(DeviceName::CPU), &script).await)
}

#[test]
fn the_disc_query_is_one_pipeline() {
    assert_snapshot!(explain(DISC), @r"
    physical_plan ProjectionExec: expr=[count(Int64(1))@0 as count(*)]
      AggregateExec: mode=Final, gby=[], aggr=[count(Int64(1))]
        FusedExec: device=cpu, steps=[filter(sqrt(power(x@0 - 25.6, 2) + power(y@1 - 12.8, 2)) < 15) -> aggregate(count(1))]
          DataSourceExec: format=memory, partitions=1, projection=[x, y]

    fusion AggregateExec: not fused: it merges one row from each partition
    ");
}

#[test]
fn verbose_adds_the_ir_and_the_source() {
    let verbose = explain(&format!("VERBOSE {DISC}"));
    let (ir, source) = verbose
        .split_once("kernel_ir ")
        .unwrap()
        .1
        .split_once("kernel_cuda ")
        .unwrap();
    assert_snapshot!(ir, @r"
    ; filter(sqrt(power(x@0 - 25.6, 2) + power(y@1 - 12.8, 2)) < 15) -> aggregate(count(1))
    v0: bool = true
    v1: f64 = column 0
    v2: f64 = argument 0
    v3: f64 = sub v1, v2
    v4: f64 = mul v3, v3
    v5: f64 = column 1
    v6: f64 = argument 1
    v7: f64 = sub v5, v6
    v8: f64 = mul v7, v7
    v9: f64 = add v4, v8
    v10: f64 = sqrt v9
    v11: f64 = argument 2
    v12: bool = lt v10, v11
    filter v12
    reduce count where v0
    ");
    assert!(
        source.contains("__global__") && source.contains("sqrt"),
        "{source}"
    );
}

#[test]
fn what_is_left_has_a_reason() {
    let sql = "SELECT upper(name), approx_median(x) FROM points WHERE x > 1 AND cbrt(y) < 9 GROUP BY 1 ORDER BY 2";
    assert_snapshot!(explain(sql).split_once("fusion ").unwrap().1, @r"
    AggregateExec: not fused: it merges the partial results of all partitions
    AggregateExec: not fused: the aggregate approx_median has no kernel form
    ProjectionExec: cbrt(y@1): not fused: the function cbrt has no kernel form
    ");
}

#[test]
fn analyze_counts_each_devices_rows() {
    block_on(async || {
        for device in devices() {
            let sql = "EXPLAIN ANALYZE SELECT sum(value * 2) FROM generate_series(1, 1500000)";
            let plan = text(&session(device), sql).await;
            let rows = format!("rows_{}=1500000,", device.to_string().replace(':', ""));
            for part in [
                &rows,
                "bytes_uploaded=",
                "compile_time=",
                "copy_time=",
                "kernel_time=",
                "placement=",
            ] {
                assert!(plan.contains(part), "{part} in {plan}");
            }
        }
    });
}

/// A session whose view `t` is a Parquet file of 100,000 rows, in 100 row groups, in order of `id`.
async fn with_file(device: DeviceName) -> (Session, TempDir) {
    let (session, folder) = (session(device), TempDir::new().unwrap());
    let file = folder.path().join("t.parquet").display().to_string();
    let script = format!(
        "SET datafusion.optimizer.repartition_file_min_size = 1;
         COPY (SELECT value AS id, value * 0.5 AS x FROM range(100000)) TO '{file}' OPTIONS (max_row_group_size 1000);
         CREATE VIEW t AS SELECT * FROM '{file}'"
    );
    session.sql(&script).await.unwrap();
    (session, folder)
}

async fn rows_read(session: &Session, device: DeviceName, sql: &str) -> usize {
    checked(session, device, sql).await;
    let mut execution = session.sql(sql).await.unwrap();
    lines(&mut execution).await.unwrap();
    rows_scanned(&execution)
}

#[test]
fn parquet_is_still_pruned() {
    block_on(async || {
        for device in devices() {
            let (session, _folder) = with_file(device).await;
            let rows = async |sql| rows_read(&session, device, sql).await;
            assert_eq!(
                rows("SELECT sum(x) FROM t WHERE id BETWEEN 5100 AND 5200").await,
                1000
            );
            assert_eq!(rows("SELECT sum(x) FROM t WHERE sin(x) > 0").await, 100_000);
        }
    });
}

#[test]
fn a_joins_dynamic_filter_reaches_the_scan() {
    block_on(async || {
        for device in devices() {
            let (session, _folder) = with_file(device).await;
            session
                .sql("CREATE TABLE few(k BIGINT) AS VALUES (7001), (7002)")
                .await
                .unwrap();
            let join = |items| {
                format!(
                    "SELECT k, x FROM few JOIN (SELECT {items} FROM t WHERE x * x > 1) ON k = id"
                )
            };
            assert_eq!(rows_read(&session, device, &join("x, id")).await, 1000);
            // This `id` is not the file's, so the filter must stop at the kernel.
            let rows = checked(&session, device, &join("x, id - 50000 AS id")).await;
            assert_eq!(rows, ["7001 28500.5", "7002 28501.0"]);
        }
    });
}

#[test]
fn rows_keep_the_files_order() {
    block_on(async || {
        for device in devices() {
            let (session, _folder) = with_file(device).await;
            let want: Vec<String> = (0..100_000)
                .step_by(7)
                .map(|id| (id * 2).to_string())
                .collect();
            let sql = "SELECT id * 2 FROM t WHERE id % 7 = 0";
            assert!(checked(&session, device, sql).await == want);
            assert_eq!(
                checked(&session, device, &format!("{sql} LIMIT 3")).await,
                want[..3]
            );
            session
                .sql("CREATE TABLE held AS SELECT id + 0 * id AS id FROM t")
                .await
                .unwrap();
            assert!(checked(&session, device, &sql.replace("FROM t", "FROM held")).await == want);
        }
    });
}
