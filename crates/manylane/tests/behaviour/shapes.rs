//! Groups, joins and top-k sorts on inputs of awkward shape: empty, sliced, of lengths around a tile
//! and a batch, and with tables so small that they are flushed again and again.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::datasource::MemTable;
use futures::TryStreamExt;
use manylane::{DeviceName, Devices, Session};
use manylane_engine::Settings;

use crate::{assert_ran, block_on, checked, devices, lines, options, session, verify};

/// NULLs, a long decimal and NaN each first appear well into the rows.
const ROWS: &str = "SELECT value AS id, nullif(value * 7 % 300, 2)::INT AS k,
    CASE WHEN value % 600 <> 599 THEN 'a name of some length ' || value % 41 END AS s,
    CASE WHEN value = 9000 THEN 1e19 ELSE value % 97 - 40 END::DECIMAL(30, 2) AS d,
    CASE WHEN value % 5000 = 4999 THEN 'NaN'::DOUBLE ELSE (value % 5 - 2) * 0.5 END AS x
    FROM range(17000)";

const QUERIES: [&str; 8] = [
    "SELECT k, s, count(*), sum(d), min(x), max(d), count(DISTINCT id % 3) FROM t GROUP BY k, s",
    "SELECT x * 0, avg(d), var_pop(id), bool_and(k > 0) FILTER (WHERE id > 9) FROM t GROUP BY 1",
    "SELECT t.id, u.id, t.s, u.d + t.d FROM u JOIN t ON t.k = u.k",
    "SELECT u.s, count(t.k), sum(t.d) FROM u RIGHT JOIN t ON t.s = u.s GROUP BY 1",
    "SELECT t.id, u.id FROM u FULL JOIN t ON t.k = u.k AND t.x < u.x",
    "SELECT id FROM u WHERE k NOT IN (SELECT k + 1 FROM t WHERE id < 80)",
    "SELECT id FROM t WHERE NOT EXISTS (SELECT 1 FROM u WHERE u.s = t.s AND u.d > t.d)",
    "SELECT id, s FROM t ORDER BY d DESC, id LIMIT 7 OFFSET 60",
];

async fn all_rows(session: &Session) -> RecordBatch {
    let batches: Vec<_> = session
        .sql(ROWS)
        .await
        .unwrap()
        .try_collect()
        .await
        .unwrap();
    concat_batches(&batches[0].schema(), &batches).unwrap()
}

/// Makes `name` a table of slices of `all` that have these lengths, and begin at odd rows.
fn register(session: &Session, name: &str, all: &RecordBatch, lengths: &[usize]) {
    let mut start = 3;
    let slices = lengths.iter().map(|&length| {
        start += length;
        all.slice(start - length, length)
    });
    let table = MemTable::try_new(all.schema(), vec![slices.collect()]).unwrap();
    session.context().deregister_table(name).unwrap();
    session
        .context()
        .register_table(name, Arc::new(table))
        .unwrap();
}

fn flush_at(session: &Session, groups: usize) {
    let state = session.context().state_ref();
    let mut state = state.write();
    let extensions = &mut state.config_mut().options_mut().extensions;
    extensions.get_mut::<Settings>().unwrap().max_groups = groups;
}

#[test]
fn any_length_of_input() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            let all = all_rows(&session).await;
            register(&session, "u", &all, &[1, 0, 64]);
            for lengths in [&[1][..], &[63, 65], &[511, 512, 513], &[8191, 0, 8193]] {
                register(&session, "t", &all, lengths);
                for sql in QUERIES {
                    checked(&session, device, sql).await;
                }
            }
        }
    });
}

#[test]
fn either_side_may_be_empty() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            let all = all_rows(&session).await;
            for (t, u) in [(0, 0), (0, 70), (70, 0)] {
                register(&session, "t", &all, &[t]);
                register(&session, "u", &all, &[u]);
                for sql in QUERIES {
                    let execution = verify(&session, sql).await.unwrap();
                    assert!(execution.pipelines().count() > 0, "{sql}");
                }
            }
        }
    });
}

#[test]
fn a_tiny_table_flushes_and_loses_no_row() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            let all = all_rows(&session).await;
            register(&session, "u", &all, &[100]);
            register(&session, "t", &all, &[150; 10]);
            flush_at(&session, 16);
            for sql in [QUERIES[0], QUERIES[3]] {
                checked(&session, device, sql).await;
            }
            let mut execution = session
                .sql("SELECT s, count(*) FROM t GROUP BY s")
                .await
                .unwrap();
            assert_eq!(lines(&mut execution).await.unwrap().len(), 42);
            let pipeline = execution.pipelines().next().unwrap();
            let states = datafusion::physical_plan::ExecutionPlan::metrics(pipeline).unwrap();
            assert!(states.output_rows().unwrap() >= 10 * 41, "{states}");
        }
    });
}

/// The table is soon flushed after every morsel, and the strings are no longer compared.
#[test]
fn keys_that_hardly_repeat_are_still_merged() {
    block_on(async || {
        let sql = "SELECT count(*), max(n), count(s) FROM (SELECT s, count(*) AS n FROM
            (SELECT nullif('key ' || value % 119999, 'key 7') AS s FROM range(120000 + 9))
            GROUP BY s, length(s))";
        for device in devices() {
            let session = session(device);
            session.sql("SET manylane.threads = 1").await.unwrap();
            assert_eq!(checked(&session, device, sql).await, ["119999 2 119998"]);
        }
    });
}

#[test]
fn devices_share_groups_and_joins() {
    block_on(async || {
        let all = options(DeviceName::CPU).with_devices(Devices::Named(devices()));
        let session = Session::new(all).unwrap();
        let all = all_rows(&session).await;
        register(&session, "u", &all, &[100]);
        register(&session, "t", &all, &[100; 160]);
        for sql in &QUERIES[..5] {
            let used = verify(&session, sql).await.unwrap().usage().rows;
            assert_eq!(used.len(), devices().len(), "{sql}");
        }
    });
}

/// One row has more matches than a batch has rows, and a whole answer would be huge.
#[test]
fn a_join_resumes_within_a_row_and_stops_at_a_limit() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            let tables = "CREATE TABLE few AS SELECT value AS id, value % 1 AS k FROM range(3);
                CREATE TABLE many AS SELECT value AS id, value % 1 AS k FROM range(20000);
                SET datafusion.optimizer.join_reordering = false";
            session.sql(tables).await.unwrap();
            let pairs = "SELECT many.id, few.id FROM many JOIN few USING (k)";
            let want = (0..3).flat_map(|few| (0..20000).map(move |many| format!("{many} {few}")));
            assert!(checked(&session, device, pairs).await.into_iter().eq(want));
            let sql = "SELECT a.k FROM many a JOIN many b USING (k) LIMIT 2";
            let mut execution = session.sql(sql).await.unwrap();
            assert_eq!(lines(&mut execution).await.unwrap(), ["0", "0"]);
            assert_eq!(
                execution.usage().rows[&device],
                0,
                "rows that were finished"
            );
        }
    });
}

#[test]
fn a_variance_is_accurate_far_from_zero() {
    block_on(async || {
        for device in devices() {
            let sql = "SELECT var_pop(1e15 + value % 2) FROM range(50000) GROUP BY value % 3 > 5";
            let mut execution = session(device).sql(sql).await.unwrap();
            assert_eq!(lines(&mut execution).await.unwrap(), ["0.25"]);
            assert_ran(&execution, device, sql);
        }
    });
}
