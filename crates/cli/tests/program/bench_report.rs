//! What `bench` concludes from answers and times, which are made up here.

#[path = "../../src/bench/check.rs"]
mod check;
#[expect(dead_code, reason = "only the program makes some outcomes")]
#[path = "../../src/bench/report.rs"]
mod report;
#[path = "../../src/bench/summary.rs"]
mod summary;
#[path = "../../src/bench/words.rs"]
mod words;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch};

use check::{Digest, TOLERANCE_F32, TOLERANCE_F64};
use report::{
    BenchReport, GpuReport, Lead, Measurement, ProfileReport, RunCost, RunMode, RunOutcome, Size,
    Timing, WorkloadReport,
};
use summary::Prices;

/// A key and two floats.
type Row = (i64, Option<f64>, f64);

/// The digest of `rows`, in batches of three.
fn digest(rows: &[Row]) -> Digest {
    fill(Digest::new(false), rows)
}

fn fill(mut digest: Digest, rows: &[Row]) -> Digest {
    for rows in rows.chunks(3) {
        let columns: [(&str, ArrayRef); 3] = [
            (
                "key",
                Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0))),
            ),
            (
                "x",
                Arc::new(Float64Array::from_iter(rows.iter().map(|row| row.1))),
            ),
            (
                "y",
                Arc::new(Float64Array::from_iter_values(rows.iter().map(|row| row.2))),
            ),
        ];
        digest
            .add(&RecordBatch::try_from_iter(columns).unwrap())
            .unwrap();
    }
    assert_eq!(digest.rows(), rows.len() as u64);
    digest
}

#[test]
fn the_check_of_a_sort_minds_the_order() {
    let mut rows = [1.0, 2.0, 3.0, 4.0].map(|x| (7, Some(x), 0.0));
    let right = fill(Digest::new(true), &rows);
    let differs = |rows: &[Row]| fill(Digest::new(true), rows).difference(&right, TOLERANCE_F64);
    assert!(differs(&rows).is_none());
    rows.swap(0, 3);
    assert!(differs(&rows).is_some());
}

#[test]
fn the_check_allows_any_order_and_last_bits_and_no_more() {
    let right = [
        (1, Some(1.0), 10.0),
        (1, Some(3.0), 20.0),
        (2, Some(5.0), 0.0),
        (3, None, f64::NAN),
        (4, Some(f64::INFINITY), 1e300),
    ];
    let differs = |changes: &[(usize, Row)], tolerance| {
        let mut rows = right;
        changes.iter().for_each(|&(index, row)| rows[index] = row);
        rows.reverse();
        digest(&rows)
            .difference(&digest(&right), tolerance)
            .is_some()
    };
    assert!(!differs(&[], 0.0));
    assert!(!differs(
        &[
            (2, (2, Some(5.0 + 1e-10), 1e-13)),
            (3, (3, None, -f64::NAN))
        ],
        TOLERANCE_F64
    ));
    assert!(!differs(&[(2, (2, Some(5.000_001), 0.0))], TOLERANCE_F32));
    for changes in [
        &[(2, (2, Some(5.000_001), 0.0))][..],
        &[(2, (9, Some(5.0), 0.0))],
        &[(3, (3, Some(0.0), f64::NAN))],
        &[(3, (3, None, 0.0))],
        &[(4, (4, Some(f64::NEG_INFINITY), 1e300))],
        &[(4, (4, Some(f64::INFINITY), 1.001e300))],
        // Values under the wrong key, paired wrongly, and with errors that cancel.
        &[(0, (2, Some(1.0), 10.0)), (2, (1, Some(5.0), 0.0))],
        &[(0, (1, Some(1.0), 20.0)), (1, (1, Some(3.0), 10.0))],
        &[(0, (1, Some(2.0), 10.0)), (1, (1, Some(2.0), 20.0))],
    ] {
        assert!(differs(changes, TOLERANCE_F64), "{changes:?}");
    }
    let short = digest(&right[..4]).difference(&digest(&right), TOLERANCE_F64);
    assert_eq!(
        short.unwrap(),
        "it has 4 rows, and unfused DataFusion's has 5"
    );
}

#[test]
fn a_gpu_overtakes_only_where_it_stays_ahead() {
    let lead =
        |gpu: [f64; 3]| summary::lead(&[(10, gpu[0], 2.0), (20, gpu[1], 2.0), (30, gpu[2], 2.0)]);
    assert_eq!(lead([1.0, 1.0, 1.0]), Lead::Overtakes { rows: 10 });
    assert_eq!(lead([3.0, 1.0, 1.0]), Lead::Overtakes { rows: 20 });
    assert_eq!(lead([1.0, 3.0, 1.0]), Lead::Overtakes { rows: 30 });
    assert_eq!(lead([1.0, 1.0, 2.0]), Lead::Never { rows: 30 });
    assert_eq!(summary::lead(&[]), Lead::NotMeasured);
}

fn rates() -> Prices {
    let rates = |cpu, gpu| [("cpu".to_owned(), cpu), ("cuda:0".to_owned(), gpu)].into();
    Prices {
        hourly: rates(1.0, 4.0),
        watts: rates(100.0, 500.0),
        kwh_price: Some(0.5),
    }
}

#[test]
fn cost_is_of_a_billion_rows_at_the_dearest_device_used() {
    // A million rows in 1.8 s are a billion in half an hour.
    let cost = |devices| summary::cost(1800.0, 1_000_000, devices, &rates());
    let of = |price, watt_hours, energy_price| RunCost {
        price: Some(price),
        watt_hours: Some(watt_hours),
        energy_price: Some(energy_price),
    };
    assert_eq!(cost(&["cpu"]), of(0.5, 50.0, 0.025));
    assert_eq!(cost(&["cpu", "cuda:0"]), of(2.0, 250.0, 0.125));
    assert_eq!(cost(&["cpu", "opencl:0"]), RunCost::default());
}

#[test]
fn the_verdict_and_the_shares_follow_from_the_times() {
    let ways = [
        (report::DATAFUSION, RunMode::Warm),
        (report::CPU, RunMode::Warm),
        ("cuda:0", RunMode::Copied),
        ("cuda:0", RunMode::Resident),
    ];
    let workload = |name: &str, times: [f64; 4]| {
        let results = ways
            .iter()
            .zip(times)
            .map(|(&(engine, mode), ms)| Measurement {
                engine: engine.to_owned(),
                mode,
                outcome: RunOutcome::Ok(Timing {
                    ms,
                    bytes_uploaded: 1000,
                    bytes_resident: 1000,
                    ..Timing::default()
                }),
            });
        let size = Size {
            rows: Some(1000),
            results: results.collect(),
            ..Size::default()
        };
        WorkloadReport {
            name: name.to_owned(),
            sizes: vec![size],
            ..WorkloadReport::default()
        }
    };
    let profile = ProfileReport {
        upload_bytes_per_s: 1e5,
        memory_bytes_per_s: 1e6,
        ..ProfileReport::default()
    };
    let mut report = BenchReport {
        gpus: vec![GpuReport {
            device: "cuda:0".to_owned(),
            profile: Some(profile),
            ..GpuReport::default()
        }],
        workloads: vec![
            workload("light", [20.0, 10.0, 20.0, 4.0]),
            workload("heavy", [720.0, 90.0, 30.0, 10.0]),
        ],
        ..BenchReport::default()
    };
    summary::conclude(&mut report, &rates());
    assert_eq!(
        report.verdict,
        "At the largest size, cuda:0 beats the CPU on 1 of 2 workloads with its input copied (at best \
         3.00 times its speed, on heavy; cheaper on 0; less energy on 0), and on 2 of 2 workloads \
         with it resident (at best 9.00 times its speed, on heavy; cheaper on 1; less energy on 1). \
         At the largest size, the CPU runs at 4.00 times unfused DataFusion's speed, as a geometric mean."
    );
    let light = &report.workloads[0];
    let leads: Vec<Lead> = light
        .crossovers
        .iter()
        .map(|crossover| crossover.lead)
        .collect();
    assert_eq!(
        leads,
        [Lead::Never { rows: 1000 }, Lead::Overtakes { rows: 1000 }]
    );
    let shares = [RunMode::Copied, RunMode::Resident].map(|mode| {
        let timing = light.sizes[0].timing("cuda:0", mode).unwrap();
        (timing.share_of_upload, timing.share_of_memory)
    });
    assert_eq!(shares, [(Some(0.5), None), (None, Some(0.25))]);
}

#[test]
fn numbers_are_short_and_sizes_exact() {
    assert_eq!(
        [1500, 100_000, 2_500_000, 3_000_000_000].map(words::rows),
        ["1500", "100k", "2500k", "3B"]
    );
    assert_eq!(
        [0.0, 0.001_234, 12.34, 12_345.6].map(words::number),
        ["0", "0.00123", "12.3", "12346"]
    );
    assert_eq!(
        [0, 1536, 5 << 30].map(words::bytes),
        ["0 B", "1.50 KB", "5.00 GB"]
    );
}
