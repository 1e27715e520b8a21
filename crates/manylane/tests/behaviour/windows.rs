//! Random windows and sorts give DataFusion's answer, however the rows are cut into batches and buckets.

use datafusion::physical_plan::displayable;
use manylane::{Agreement, DeviceName, Session, message};
use manylane_common::join;
use manylane_gpu::testing::oclgrind_log;
use manylane_kernel::suite::Rng;

use crate::expressions::table;
use crate::property::cpu_seeds;
use crate::{assert_ran, block_on, devices, lines, session, verify};

/// Each takes a GPU a few hundred launches.
const SHARED_SEEDS: u64 = 12;

const KEYS: [&str; 16] = [
    "bool", "i8", "u8", "i16", "i32", "i64", "u64", "f32", "f64", "day", "time", "micros", "dec",
    "big", "str", "dict",
];

fn column(rng: &mut Rng, prefixes: &[&str]) -> String {
    format!("{}_{}", rng.pick(prefixes), rng.pick(&["a", "b", "b", "c"]))
}

fn direction(rng: &mut Rng) -> &'static str {
    rng.pick(&["", "", " DESC", " NULLS FIRST", " DESC NULLS LAST"])
}

/// A key to measure distances on, and some distances.
fn measurable(rng: &mut Rng) -> (String, [&'static str; 3]) {
    let days = ["INTERVAL '0' DAY", "INTERVAL '3' DAY", "INTERVAL '1' MONTH"];
    let hours = [
        "INTERVAL '1' SECOND",
        "INTERVAL '90' MINUTE",
        "INTERVAL '2' DAY",
    ];
    match rng.below(6) {
        0 => ("DATE '2024-01-20' + i8_b".to_owned(), days),
        1 => ("to_timestamp_seconds(i16_b * 61::BIGINT)".to_owned(), hours),
        2 => (
            column(rng, &["f32", "f64", "dec", "big"]),
            ["0", "1.5", "100"],
        ),
        3 => (column(rng, &["time", "micros", "day"]), days),
        _ => (
            column(rng, &["i8", "u8", "i16", "i64", "u64"]),
            ["0", "2", "100"],
        ),
    }
}

/// Frames that may be empty, and that may be wider than a batch.
fn frame(rng: &mut Rng, units: &str, distances: [&str; 3]) -> String {
    let before = distances
        .iter()
        .rev()
        .map(|distance| format!("{distance} PRECEDING"));
    let after = distances
        .iter()
        .map(|distance| format!("{distance} FOLLOWING"));
    let mut bounds = vec!["UNBOUNDED PRECEDING".to_owned(); 3];
    bounds.extend(before.chain(["CURRENT ROW".to_owned()]).chain(after));
    bounds.push("UNBOUNDED FOLLOWING".to_owned());
    let start = rng.below(bounds.len() - 1);
    let end = start.max(3) + rng.below(bounds.len() - start.max(3));
    format!("{units} BETWEEN {} AND {}", bounds[start], bounds[end])
}

/// Float sums are of whole numbers, infinities and NaN, so that they are exact in any order.
fn call(rng: &mut Rng) -> String {
    let (any, nulls) = (column(rng, &KEYS), rng.pick(&["", " IGNORE NULLS"]));
    match rng.below(9) {
        0 => rng
            .pick(&["row_number()", "rank()", "dense_rank()"])
            .to_owned(),
        1 => rng
            .pick(&["ntile(7)", "ntile(5000)", "percent_rank()", "cume_dist()"])
            .to_owned(),
        2 => format!(
            "{}({any}, {}){nulls}",
            rng.pick(&["lag", "lead"]),
            rng.pick(&[1, 2, 90, -3])
        ),
        3 => format!(
            "{}(i16_b, {}, 7){nulls}",
            rng.pick(&["lag", "lead"]),
            rng.pick(&[1, 4])
        ),
        4 => format!("{}_value({any}){nulls}", rng.pick(&["first", "last"])),
        5 => format!(
            "{}({})",
            rng.pick(&["min", "max"]),
            any.replace("dict", "str")
        ),
        6 => format!("count({})", rng.pick(&["*", &any])),
        7 if rng.below(2) == 0 => format!("sum({})", column(rng, &["i8", "dec"])),
        7 => format!(
            "sum({})",
            rng.pick(&crate::relations::LONG_TERMS)
                .replace('#', rng.pick(&["a", "b", "c"]))
        ),
        _ => {
            let odd =
                "CASE id % 211 WHEN 7 THEN 'inf'::DOUBLE WHEN 90 THEN 'nan'::DOUBLE ELSE i16_b END";
            let terms = rng.pick(&["i16_b::DOUBLE", odd, "dec_c"]);
            format!("{}({terms})", rng.pick(&["sum", "avg"]))
        }
    }
}

/// One huge partition, a few, or one for each row.
fn partitioning(rng: &mut Rng) -> String {
    match rng.below(7) {
        0 | 1 => String::new(),
        2 => format!("PARTITION BY {}", rng.pick(&["id", "id / 400", "id % 3"])),
        3 => format!("PARTITION BY bool_b, {}", column(rng, &KEYS)),
        _ => format!(
            "PARTITION BY {}",
            column(rng, &["bool", "str", "dict", "i8", "f32"])
        ),
    }
}

fn windows(rng: &mut Rng) -> String {
    let partitioning = partitioning(rng);
    let (key, distances) = measurable(rng);
    let (order, units, distances) = match rng.below(5) {
        0 | 1 => (format!("{key}{}", direction(rng)), "RANGE", distances),
        kind => {
            let keys = (0..1 + rng.below(2)).map(|_| column(rng, &KEYS) + direction(rng));
            let (keys, units) = (join(keys, ", "), if kind == 2 { "GROUPS" } else { "ROWS" });
            (keys + rng.pick(&["", ", id"]), units, ["1", "3", "150"])
        }
    };
    let calls = (0..1 + rng.below(3)).map(|n| {
        let frame = [String::new(), frame(rng, units, distances)];
        format!(
            "{} OVER (w {}) AS c{n}",
            call(rng),
            frame[rng.below(4).min(1)]
        )
    });
    let calls = join(calls, ", ").replace("(w ", &format!("({partitioning} ORDER BY {order} "));
    format!("SELECT id, {calls} FROM t ORDER BY id")
}

/// Windows on the results of windows, with filters and arithmetic between.
fn nested(rng: &mut Rng) -> String {
    let (first, order) = (partitioning(rng), column(rng, &KEYS) + direction(rng));
    let second = [first.clone(), partitioning(rng)][rng.below(4) / 3].clone();
    let filter = rng.pick(&["true", "bool_b", "str_b LIKE '%e%'", "a IS NOT NULL"]);
    format!(
        "SELECT id, a, {} OVER ({second} ORDER BY {order}, id) AS b, count(a) OVER ({second}) AS c \
         FROM (SELECT *, {} OVER ({first} ORDER BY {order}, id) AS a FROM t) WHERE {filter} ORDER BY id",
        call(rng),
        call(rng)
    )
}

fn first_rows(rng: &mut Rng) -> String {
    let (partitioning, key) = (partitioning(rng), column(rng, &KEYS) + direction(rng));
    let over = format!(
        "OVER ({partitioning} ORDER BY {key}{})",
        rng.pick(&["", ", id"])
    );
    let ranking = rng.pick(&["row_number", "row_number", "rank", "dense_rank"]);
    let wanted = rng.pick(&["= 1", "<= 3", "< 40", "IN (2, 5)", "BETWEEN 2 AND 4", "> 2"]);
    let other = [call(rng), "lead(id, 2)".to_owned(), "count(*)".to_owned()][rng.below(3)].clone();
    let group = column(rng, &KEYS);
    match rng.below(4) {
        0 => format!("SELECT DISTINCT ON ({group}) id FROM t ORDER BY {group}, {key}, id"),
        1 => format!("SELECT id, {ranking}() {over} AS n FROM t QUALIFY n {wanted} ORDER BY id"),
        _ => format!(
            "SELECT * FROM (SELECT id, {ranking}() {over} AS n, {other} {over} AS o FROM t) WHERE n {wanted} ORDER BY id"
        ),
    }
}

fn sorts(rng: &mut Rng) -> String {
    let key = |rng: &mut Rng| match rng.below(8) {
        0 => rng
            .pick(&[
                "i16_b % 7",
                "upper(str_b)",
                "id % 2 = 0",
                "id::VARCHAR",
                "-f64_b",
            ])
            .to_owned(),
        _ => column(rng, &KEYS),
    };
    let keys = join(
        (0..1 + rng.below(4)).map(|_| key(rng) + direction(rng)),
        ", ",
    );
    format!(
        "SELECT id, {}, [id] AS list FROM t ORDER BY {keys}, id",
        column(rng, &KEYS)
    )
}

/// The table of edge values, in a session whose batches have so many rows.
async fn with_batches(device: DeviceName, rows: usize) -> Session {
    let session = session(device);
    session
        .context()
        .register_table("edges", table(&mut Rng(1)))
        .unwrap();
    let script = format!(
        "SET datafusion.execution.batch_size = {rows}; CREATE TABLE t AS SELECT * FROM edges ORDER BY id"
    );
    session.sql(&script).await.unwrap();
    session
}

/// The rows of `sql`, with the assertion that its windows and sorts ran on `device`.
async fn run(session: &Session, device: DeviceName, sql: &str) -> Result<Vec<String>, String> {
    let mut execution = session.sql(sql).await.map_err(|error| message(&error))?;
    let rows = lines(&mut execution)
        .await
        .map_err(|error| message(&error))?;
    let plan = displayable(&**execution.plan().unwrap())
        .indent(false)
        .to_string();
    let others = plan.replace("FusedSortExec", "");
    assert!(
        !others.contains("WindowAggExec") && !others.contains("SortExec"),
        "{sql}\n{plan}"
    );
    assert_ran(&execution, device, sql);
    Ok(rows)
}

fn check(query: fn(&mut Rng) -> String) {
    block_on(async || {
        let whole = with_batches(DeviceName::CPU, 8192).await;
        let mut others = vec![(DeviceName::CPU, with_batches(DeviceName::CPU, 37).await)];
        for device in devices().into_iter().skip(1) {
            others.push((device, with_batches(device, 11).await));
        }
        let (seeds, mut failures) = (
            (0..SHARED_SEEDS).chain(cpu_seeds(SHARED_SEEDS..70)),
            Vec::new(),
        );
        for seed in seeds {
            let sql = query(&mut Rng(seed));
            let answer = run(&whole, DeviceName::CPU, &sql).await;
            match verify(&whole, &sql).await {
                Ok(mut verified) => {
                    assert!(
                        verified.agreement() <= Some(Agreement::WithExceptions),
                        "{sql}"
                    );
                    assert!(
                        Ok(lines(&mut verified).await.unwrap()) == answer,
                        "on one thread: {sql}"
                    );
                }
                Err(error) => failures.push(format!("{sql}\n{}", message(&error))),
            }
            for (device, session) in &others[..if seed < SHARED_SEEDS { others.len() } else { 1 }] {
                if run(session, *device, &sql).await != answer {
                    failures.push(format!("in small batches on {device}: {sql}"));
                }
            }
        }
        assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    });
}

#[test]
fn random_windows() {
    check(windows);
}

#[test]
fn random_nested_windows() {
    check(nested);
}

#[test]
fn random_first_rows() {
    check(first_rows);
}

#[test]
fn random_sorts() {
    check(sorts);
}

#[test]
fn a_sample_is_clean_under_oclgrind() {
    let log = oclgrind_log(
        &["--build-options", "-cl-opt-disable", "--max-wgsize", "64"],
        || {
            block_on(async || {
                let opencl = "opencl".parse().unwrap();
                let (cpu, gpu) = (
                    with_batches(DeviceName::CPU, 8192).await,
                    with_batches(opencl, 24).await,
                );
                for (seed, query) in [windows, windows, nested, first_rows, sorts]
                    .into_iter()
                    .enumerate()
                {
                    let sql = query(&mut Rng(seed as u64));
                    assert!(
                        run(&gpu, opencl, &sql).await == run(&cpu, DeviceName::CPU, &sql).await,
                        "{sql}"
                    );
                }
            });
        },
    );
    assert_eq!(log.unwrap_or_default(), "");
}
