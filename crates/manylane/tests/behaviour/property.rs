//! Random queries over edge values give the same bits without kernels, and on every device.
//!
//! `MANYLANE_TEST_SEEDS=1000..5000` draws other queries, for a longer search on the CPU.

use std::ops::Range;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use futures::TryStreamExt;
use manylane::{Agreement, DeviceName, Session, message};
use manylane_kernel::suite::Rng;

use crate::expressions::{Generator, ROWS, table};
use crate::{assert_ran, block_on, cells, compile_for_cuda, devices, relations, session, verify};

/// The queries of each kind. A GPU's compiler takes about a second over one.
const SHARED_SEEDS: Range<u64> = 0..24;
const CPU_SEEDS: Range<u64> = 24..200;

pub fn cpu_seeds(usual: Range<u64>) -> Range<u64> {
    std::env::var("MANYLANE_TEST_SEEDS").map_or(usual, |seeds| {
        let (first, end) = seeds.split_once("..").expect("a range such as 0..100");
        first.parse().unwrap()..end.parse().unwrap()
    })
}

/// The answer, or `None` if the query fails with kernels and without, or is optimised away.
async fn answer(
    session: &Session,
    device: DeviceName,
    sql: &str,
    shared: bool,
) -> Option<Vec<Vec<String>>> {
    let Ok(mut execution) = session.sql(sql).await else {
        let error = message(&verify(session, sql).await.unwrap_err());
        assert!(!error.contains("verification"), "{sql}\n{error}");
        return None;
    };
    let batches: Result<Vec<RecordBatch>, _> = (&mut execution).try_collect().await;
    if execution
        .pipelines()
        .all(|pipeline| pipeline.usage().rows.is_empty())
    {
        return None;
    }
    assert_ran(&execution, device, sql);
    if shared {
        compile_for_cuda(&execution);
    }
    match verify(session, sql).await.map_err(|error| message(&error)) {
        Ok(verified) => assert!(
            verified.agreement() <= Some(Agreement::WithExceptions),
            "{sql}"
        ),
        Err(error) => assert!(
            batches.is_err() && !error.contains("verification"),
            "{sql}\n{error}"
        ),
    }
    // The text of a float tells its bits, and kernels write only one NaN.
    let mut rows = cells(&batches.ok()?);
    if sql.contains("GROUP BY") || sql.contains(" l ") {
        rows.sort();
    }
    Some(rows)
}

/// At least `answered` in 100 of the queries must run a kernel to its end.
fn check(may_fail: bool, answered: usize, query: fn(&mut Generator) -> String) {
    block_on(async || {
        let sessions: Vec<_> = devices()
            .into_iter()
            .map(|device| (device, session(device)))
            .collect();
        let table = table(&mut Rng(1));
        for (_, session) in &sessions {
            session
                .context()
                .register_table("t", table.clone())
                .unwrap();
        }
        let seeds: Vec<u64> = SHARED_SEEDS.chain(cpu_seeds(CPU_SEEDS)).collect();
        let mut answers = 0;
        for &seed in &seeds {
            let sql = query(&mut Generator {
                rng: Rng(seed),
                may_fail,
            });
            let shared = SHARED_SEEDS.contains(&seed);
            let on_cpu = answer(&sessions[0].1, DeviceName::CPU, &sql, shared).await;
            for (device, session) in sessions[1..].iter().filter(|_| shared) {
                assert!(
                    answer(session, *device, &sql, shared).await == on_cpu,
                    "on {device}: {sql}"
                );
            }
            answers += usize::from(on_cpu.is_some());
        }
        assert!(
            answers * 100 >= seeds.len() * answered,
            "only {answers} queries had an answer"
        );
    });
}

fn plain(_: &mut Rng, _: &DataType, expr: String) -> String {
    expr
}

#[test]
fn projections() {
    check(false, 95, |g| {
        format!("SELECT id, {} FROM t", g.items(5, plain))
    });
}

#[test]
fn filters() {
    check(false, 85, |g| {
        format!(
            "SELECT id, {} FROM t WHERE {}",
            g.items(2, plain),
            g.condition(3)
        )
    });
}

/// Float sums are left out, since their last bits depend on the order of addition.
#[test]
fn aggregates() {
    fn aggregate(rng: &mut Rng, ty: &DataType, expr: String) -> String {
        let functions = ["count", "min", "max", "sum"];
        let function = rng.pick(&functions[..3 + usize::from(ty.is_integer())]);
        // So many rows of the largest integers fit a sum.
        let term = if function == "sum" {
            format!("{expr} / 2048")
        } else {
            expr
        };
        format!(
            "{function}({term}) FILTER (WHERE {})",
            rng.pick(&["true", "bool_b", "id < 3"])
        )
    }
    check(false, 85, |g| {
        format!(
            "SELECT {} FROM t WHERE {}",
            g.items(4, aggregate),
            g.condition(2)
        )
    });
}

#[test]
fn groups() {
    check(false, 85, relations::groups);
}

#[test]
fn joins() {
    check(false, 85, relations::joins);
}

#[test]
fn top_k() {
    check(false, 95, relations::top);
}

/// A few rows at a time, so that some queries fail and others only just do not.
#[test]
fn failures() {
    check(true, 40, |g| {
        let (items, row) = (g.items(2, plain), g.rng.below(ROWS));
        format!(
            "SELECT id, {items} FROM t WHERE id % 499 = {} AND {}",
            row % 499,
            g.condition(2)
        )
    });
}
