//! Vectors and 16-bit floats, in numbers that fill many batches and pieces.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, FixedSizeListArray, Float16Array, Int64Array, RecordBatch, StringViewArray,
};
use datafusion::arrow::datatypes::Float32Type;
use manylane::{Agreement, DeviceName, Session, message};
use manylane_kernel::f16;
use manylane_kernel::suite::Rng;

use crate::{assert_ran, block_on, checked, devices, lines, session, text, verify};

/// Stores a table with an `id`, a `label` of so many bytes, and the vectors `v`.
pub(crate) async fn store(
    session: &Session,
    name: &str,
    vectors: Vec<Vec<f32>>,
    label_bytes: usize,
) {
    let (rows, len) = (vectors.len(), vectors[0].len() as i32);
    let vectors = vectors
        .into_iter()
        .map(|vector| Some(vector.into_iter().map(Some)));
    let columns: [(_, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..rows as i64))),
        (
            "label",
            Arc::new(StringViewArray::from_iter_values(
                (0..rows).map(|row| format!("{row:0label_bytes$}")),
            )),
        ),
        (
            "v",
            Arc::new(FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(vectors, len)),
        ),
    ];
    session
        .context()
        .register_batch("given", RecordBatch::try_from_iter(columns).unwrap())
        .unwrap();
    session
        .sql(&format!(
            "CREATE TABLE {name} AS FROM given; DROP TABLE given"
        ))
        .await
        .unwrap();
}

/// Whole numbers below `most`, so that a small one gives many ties.
pub(crate) fn draw(seed: u64, rows: usize, len: usize, most: usize) -> Vec<Vec<f32>> {
    let mut rng = Rng(seed);
    (0..rows)
        .map(|_| {
            (0..len)
                .map(|_| rng.below(most) as f32 - (most / 2) as f32)
                .collect()
        })
        .collect()
}

#[test]
fn nearest_is_the_start_of_each_querys_sorted_cross_join() {
    block_on(async || {
        for (seed, (queries, items, len, most, k)) in [
            (21, 1500, 37, 1000, 3),
            (1030, 70, 3, 3, 9),
            (2, 20_000, 2, 5, 700),
        ]
        .into_iter()
        .enumerate()
        {
            let mut wants = Vec::new();
            for device in devices() {
                let session = session(device);
                store(&session, "q", draw(seed as u64, queries, len, most), 1).await;
                store(&session, "i", draw(9 + seed as u64, items, len, most), 20).await;
                let metrics = [
                    ("cosine", "cosine_distance", ""),
                    ("l2", "array_distance", ""),
                    ("dot", "inner_product", "DESC"),
                ];
                for (index, (metric, function, order)) in metrics.into_iter().enumerate() {
                    if device == DeviceName::CPU {
                        let sql = format!(
                            "SET manylane.device = 'off';
                             SELECT *, row_number() OVER (PARTITION BY query ORDER BY score {order}, item) AS rank
                             FROM (SELECT q.id AS query, i.id AS item, i.label, {function}(q.v, i.v) AS score FROM q, i)
                             WHERE score IS NOT NULL QUALIFY rank <= {k} ORDER BY query, rank"
                        );
                        wants.push(text(&session, &sql).await);
                    }
                    let sql = format!(
                        "SET manylane.device = '{device}';
                         SELECT query_id, item_id, item_label, score, rank FROM nearest('q', 'i', 'v', {k}, '{metric}')"
                    );
                    let mut execution = session.sql(&sql).await.unwrap();
                    assert!(
                        lines(&mut execution).await.unwrap().join("\n") == wants[index],
                        "{sql}"
                    );
                    assert_ran(&execution, device, &sql);
                    assert_eq!(execution.usage().rows[&device], items as u64);
                }
            }
        }
    });
}

/// Every item displaces the last, so all of them pass through the payload.
#[test]
fn items_larger_than_memory_stream_through() {
    block_on(async || {
        for device in devices() {
            let sql = "SET manylane.memory = '12MB';
                WITH q AS (SELECT [1] AS v), i AS (SELECT repeat('x', 8000) || value AS s, [value] AS v FROM range(6000))
                SELECT substr(item_s, 8001), score FROM nearest('q', 'i', 'v', 100, 'dot') LIMIT 2";
            let session = session(device);
            session
                .sql("SET datafusion.execution.batch_size = 100")
                .await
                .unwrap();
            let mut execution = session.sql(sql).await.unwrap();
            assert_eq!(
                lines(&mut execution).await.unwrap(),
                ["5999 5999.0", "5998 5998.0"]
            );
            assert_ran(&execution, device, sql);
            let mut all = session.sql(&sql.replace("100,", "6000,")).await.unwrap();
            assert!(
                message(&lines(&mut all).await.unwrap_err()).contains("the matches of nearest")
            );
        }
    });
}

#[test]
fn a_filter_on_the_result_never_reaches_the_items() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        store(&session, "t", draw(1, 300, 8, 1000), 1).await;
        let sql = "SELECT count(*) FILTER (WHERE query_id <> item_id), count(*) > 0 FROM nearest('t', 't', 'v', 1, 'l2') WHERE random() < 0.5";
        assert_eq!(text(&session, sql).await, "0 true");
    });
}

#[test]
fn a_search_is_one_pass_with_datafusions_bits() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            store(&session, "whole", draw(2, 20_000, 19, 1 << 20), 1).await;
            let table =
                "CREATE TABLE t AS SELECT id, CAST(array_scale(v, 1e-6) AS REAL[]) AS v FROM whole";
            session.sql(table).await.unwrap();
            for function in ["cosine_distance", "array_distance", "inner_product"] {
                let sql = format!(
                    "SELECT id, {function}(v, range(19)) AS d FROM t WHERE id % 3 = 1 ORDER BY d LIMIT 10"
                );
                let execution = verify(&session, &sql).await.unwrap();
                assert_ran(&execution, device, &sql);
                assert_eq!(
                    (execution.pipelines().count(), execution.agreement()),
                    (1, Some(Agreement::Exact))
                );
                assert_eq!(execution.usage().rows[&device], 20_000);
            }
            let sql = "SELECT id, array_normalize(array_add(v, array_scale(v, id))) FROM t";
            assert_eq!(
                verify(&session, sql).await.unwrap().agreement(),
                Some(Agreement::Exact)
            );
        }
    });
}

#[test]
fn a_tables_vectors_stay_on_a_gpu_for_all_kinds_of_work() {
    block_on(async || {
        for device in devices().into_iter().skip(1) {
            let session = session(device);
            session
                .sql("SET manylane.keep_on_gpu = 'always'")
                .await
                .unwrap();
            store(&session, "t", draw(3, 20_000, 16, 100), 1).await;
            store(&session, "w", draw(4, 16, 16, 100), 1).await;
            let queries = [
                "SELECT max(inner_product(v, v)) FROM t",
                "SELECT item_id FROM nearest('w', 't', 'v', 2, 'l2')",
                "SELECT matmul(v, 'w', 'v') FROM t",
                "SELECT rfft(v) FROM t",
            ];
            for (run, sql) in queries.into_iter().enumerate() {
                let (execution, all_bytes) =
                    (verify(&session, sql).await.unwrap(), 20_000 * (8 + 64));
                assert_ran(&execution, device, sql);
                assert_eq!(execution.usage().bytes_resident, all_bytes, "{sql}");
                assert_eq!(
                    execution.usage().bytes_uploaded >= all_bytes,
                    run == 0,
                    "{sql}"
                );
            }
        }
    });
}

#[test]
fn a_transform_of_another_length_runs_on_the_cpu_and_says_so() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            store(&session, "t", draw(5, 10, 6, 100), 1).await;
            assert_eq!(
                checked(&session, DeviceName::CPU, "SELECT rfft(v) FROM t")
                    .await
                    .len(),
                10
            );
            let plan = text(&session, "EXPLAIN SELECT rfft(v) FROM t").await;
            let remark = "rfft stays on the CPU, since GPUs take powers of two and its length is 6";
            assert_eq!(plan.contains(remark), device != DeviceName::CPU, "{plan}");
        }
    });
}

#[test]
fn every_half_computes_as_in_datafusion_and_moves_as_two_bytes() {
    block_on(async || {
        for device in devices() {
            let (session, mut rng) = (session(device), Rng(6));
            let halves = |bits: Vec<u16>| {
                let halves = bits.into_iter().map(f16::from_bits);
                Arc::new(Float16Array::from_iter_values(
                    halves.map(|x| if x.is_nan() { f16::NAN } else { x }),
                )) as ArrayRef
            };
            let (all, others) = (
                (0..=u16::MAX).collect(),
                // No divisor is zero.
                (0..=u16::MAX)
                    .map(|_| rng.bits() as u16)
                    .map(|bits| bits | u16::from(bits << 1 == 0))
                    .collect(),
            );
            let batch =
                RecordBatch::try_from_iter([("x", halves(all)), ("y", halves(others))]).unwrap();
            session.context().register_batch("t", batch).unwrap();
            for items in [
                "x + y, x - y, x * y, x / y, x % y, -x, x * 3",
                "x < y, x = 0, x >= y, x IS NULL",
                "x::REAL AS a, x::DOUBLE AS b, TRY_CAST(x AS SMALLINT) AS c, sqrt(abs(x::REAL))",
                "arrow_cast(x::REAL * 1.0004883::REAL, 'Float16'), arrow_cast(x::DOUBLE * 1.00048828126, 'Float16')",
                "arrow_cast(TRY_CAST(x AS INT) * 3, 'Float16')",
            ] {
                let sql = format!("SELECT {items} FROM t");
                let execution = verify(&session, &sql)
                    .await
                    .unwrap_or_else(|error| panic!("{sql}: {error}"));
                assert_ran(&execution, device, &sql);
                assert!(
                    execution.agreement() <= Some(Agreement::WithExceptions),
                    "{sql}"
                );
                assert!(
                    !text(&session, &format!("EXPLAIN {sql}"))
                        .await
                        .contains("not fused"),
                    "{sql}"
                );
            }
            let usage = verify(&session, "SELECT x * x FROM t")
                .await
                .unwrap()
                .usage();
            let moved = if device == DeviceName::CPU {
                0
            } else {
                2 << 16
            };
            assert_eq!([usage.bytes_uploaded, usage.bytes_downloaded], [moved; 2]);
        }
    });
}
