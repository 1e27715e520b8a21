//! Large sources that all threads share out, in order and not.

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::TryStreamExt;
use manylane::{DeviceName, Session};
use manylane_gpu::testing::Folder;

use crate::{assert_ran, block_on, devices, session, text};

const ROWS: i64 = 600_000;

/// The same rows as a series, a table, a CSV file, and Parquet in one row group, in many, and in many files.
async fn sources(session: &Session, folder: &Folder) -> Vec<String> {
    let path = folder.path().display();
    let script = format!(
        "CREATE TABLE held AS SELECT value FROM range({ROWS});
         COPY held TO '{path}/one.parquet';
         COPY held TO '{path}/many.parquet' (ROW_GROUP_SIZE 7000);
         COPY (SELECT value, value / 70000 AS part FROM held) TO '{path}/parts' (FORMAT parquet, PARTITION_BY (part));
         COPY held TO '{path}/rows.csv'"
    );
    session.sql(&script).await.unwrap();
    let files =
        ["one.parquet", "many.parquet", "parts", "rows.csv"].map(|name| format!("'{path}/{name}'"));
    [format!("range({ROWS})"), "held".to_owned()]
        .into_iter()
        .chain(files)
        .collect()
}

/// The partitions below the first ordered merge.
fn morsels(plan: &dyn ExecutionPlan) -> usize {
    match plan.children().first() {
        Some(input) if plan.name() == "InOrderExec" => {
            input.output_partitioning().partition_count()
        }
        input => input.map_or(0, |input| morsels(input.as_ref())),
    }
}

fn numbers(batches: &[RecordBatch]) -> Vec<i64> {
    let columns = batches
        .iter()
        .map(|batch| batch.column(0).as_primitive::<Int64Type>());
    columns
        .flat_map(|column| column.values().to_vec())
        .collect()
}

#[test]
fn every_source_is_cut_into_morsels_whose_rows_keep_their_order() {
    block_on(async || {
        let (writer, folder) = (session(DeviceName::CPU), Folder::new());
        let sources = sources(&writer, &folder).await;
        let want = Vec::from_iter((0..ROWS).filter(|n| n % 7 < 2).map(|n| n + 1));
        for device in devices() {
            let script = format!("SET manylane.device = '{device}'; SET manylane.threads = 16");
            writer.sql(&script).await.unwrap();
            for source in &sources {
                let sql = format!("SELECT value + 1 FROM {source} WHERE value % 7 < 2");
                let mut execution = writer.sql(&sql).await.unwrap();
                let batches: Vec<_> = (&mut execution).try_collect().await.unwrap();
                assert!(numbers(&batches) == want, "{sql}");
                assert_ran(&execution, device, &sql);
                let least = if source.contains("one.parquet") { 2 } else { 8 };
                assert!(
                    morsels(execution.plan().unwrap().as_ref()) >= least,
                    "{sql}"
                );
            }
        }
    });
}

#[test]
fn a_thread_takes_many_morsels_through_joins_into_a_file() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        let (sources, path) = (sources(&session, &folder).await, folder.path().display());
        let script = "CREATE TABLE names AS SELECT value AS k, 'a long name, number ' || value AS name FROM range(90)";
        session.sql(script).await.unwrap();
        for (source, device) in sources
            .iter()
            .zip(["cpu", "cpu", "off", "cpu", "cpu", "cpu"])
        {
            let script = format!(
                "SET manylane.device = '{device}';
                 COPY (SELECT value FROM {source} WHERE value > 5) TO '{path}/out.parquet'; FROM '{path}/out.parquet'"
            );
            let batches: Vec<_> = session
                .sql(&script)
                .await
                .unwrap()
                .try_collect()
                .await
                .unwrap();
            assert!(numbers(&batches) == Vec::from_iter(6..ROWS), "{source}");
            let script = format!(
                "COPY (SELECT value, name FROM {source} JOIN names ON value % 100 = k) TO '{path}/out.parquet';
                 SELECT count(*), count(DISTINCT value), count(*) FILTER (WHERE name = 'a long name, number ' || value % 100)
                 FROM '{path}/out.parquet'"
            );
            assert_eq!(
                text(&session, &script).await,
                "540000 540000 540000",
                "{source}"
            );
        }
    });
}

#[test]
fn a_copy_of_sorted_rows_has_our_writer_and_a_series_its_morsels() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        let path = folder.path().join("out.parquet").display().to_string();
        for (order, has_morsels) in [
            ("", true),
            ("ORDER BY value", true),
            ("ORDER BY value DESC", false),
        ] {
            let sql = format!(
                "COPY (SELECT value FROM range({ROWS}) WHERE value % 3 = 0 {order}) TO '{path}'"
            );
            let execution = session.sql(&sql).await.unwrap();
            let plan = execution.plan().unwrap();
            assert_eq!(plan.children()[0].name(), "KeepEncodedExec", "{sql}");
            assert_eq!(morsels(plan.as_ref()) >= 8, has_morsels, "{sql}");
            let batches: Vec<_> = session
                .sql(&format!("FROM '{path}'"))
                .await
                .unwrap()
                .try_collect()
                .await
                .unwrap();
            let mut want = Vec::from_iter((0..ROWS).step_by(3));
            want.sort_by_key(|&value| if has_morsels { value } else { -value });
            assert!(numbers(&batches) == want, "{sql}");
        }
    });
}

#[test]
fn repeated_strings_of_a_large_build_side_reach_the_file() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        let path = folder.path().join("out.parquet").display().to_string();
        let script = format!(
            "COPY (SELECT value, name, upper(name) AS loud FROM range(200000) LEFT JOIN (
                 SELECT value AS k, 'a long name, number ' || nullif(value % 5, 0) AS name FROM range(70000)
             ) ON value % 80000 = k) TO '{path}';
             SELECT count(*), count(name), count(*) FILTER (WHERE name = 'a long name, number ' || value % 5 AND loud = upper(name))
             FROM '{path}'"
        );
        assert_eq!(text(&session, &script).await, "200000 144000 144000");
    });
}

#[test]
fn an_aggregate_takes_each_row_once_whoever_steals_it() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        let sources = sources(&session, &folder).await;
        for threads in [2, 16] {
            for source in &sources[2..5] {
                let sql = format!(
                    "SET manylane.threads = {threads}; SET datafusion.optimizer.repartition_file_min_size = 1;
                     SELECT count(*), sum(value) FROM {source} WHERE value % 1000000 >= 0"
                );
                assert_eq!(
                    text(&session, &sql).await,
                    format!("{ROWS} {}", ROWS * (ROWS - 1) / 2)
                );
            }
        }
    });
}

#[test]
fn a_limit_takes_the_first_rows_and_an_error_is_that_of_the_first() {
    block_on(async || {
        let (session, folder) = (session(DeviceName::CPU), Folder::new());
        for source in sources(&session, &folder).await {
            let sql =
                format!("SELECT value FROM {source} WHERE value % 2 = 1 LIMIT 2 OFFSET 250000");
            assert_eq!(text(&session, &sql).await, "500001\n500003", "{source}");
            let sql = format!("SELECT (1 / (value - 300000) + value * value)::INT FROM {source}");
            let rows = session
                .sql(&sql)
                .await
                .unwrap()
                .try_collect::<Vec<_>>()
                .await;
            assert!(
                !rows
                    .unwrap_err()
                    .to_string()
                    .to_lowercase()
                    .contains("zero"),
                "{source}"
            );
        }
    });
}
