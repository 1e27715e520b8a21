//! The `bench` command. Nothing here asserts on speed: conclusions are tested on made-up times.

#[path = "../../src/bench/check.rs"]
mod check;
#[expect(dead_code, reason = "only the program makes some outcomes")]
#[path = "../../src/bench/report.rs"]
mod report;
#[path = "../../src/bench/summary.rs"]
mod summary;
#[path = "../../src/bench/words.rs"]
mod words;

use std::fs;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch};
use serde_json::{Value, json};

use crate::{Ended, Place, devices, finish};
use check::{Digest, TOLERANCE_F32, TOLERANCE_F64};
use report::{
    BenchReport, GpuReport, Lead, Measurement, ProfileReport, RunCost, RunMode, RunOutcome, Size,
    Timing, WorkloadReport,
};
use summary::Prices;

/// Runs `bench` on `devices`, with `options` between spaces.
fn bench(place: &Place, devices: &str, options: &str) -> Ended {
    let mut command = place.command(&["bench", "--device", devices, "--runs", "1"]);
    finish(command.args(options.split_whitespace()), "")
}

#[track_caller]
fn parsed(ended: &Ended, status: i32) -> Value {
    assert_eq!(ended.status, status, "{ended:?}");
    serde_json::from_str(&ended.out).unwrap()
}

fn read(place: &Place, name: &str) -> String {
    fs::read_to_string(place.0.path().join(name)).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

#[track_caller]
fn result<'a>(size: &'a Value, engine: &str, mode: &str) -> &'a Value {
    let is_it = |result: &&Value| result["engine"] == engine && result["mode"] == mode;
    items(&size["results"]).iter().find(is_it).unwrap()
}

fn gpus() -> Vec<String> {
    devices().split_off(1)
}

#[test]
fn every_workload_fuses_and_is_right_on_every_device() {
    let place = Place::new();
    // The Parquet job's paths become SQL.
    place.write("it's [here]/kept", "");
    let temporary = place.0.path().join("it's [here]");
    let mut command = place.command(&[
        "--device",
        &devices().join(","),
        "--format",
        "json",
        "bench",
    ]);
    command
        .args(["--rows", "3k,1e3", "--runs", "2"])
        .env("TMPDIR", &temporary);
    let report = parsed(&finish(&mut command, ""), 0);
    assert_eq!(fs::read_dir(temporary).unwrap().count(), 1);
    let names: Vec<&Value> = items(&report["workloads"])
        .iter()
        .map(|it| &it["name"])
        .collect();
    assert_eq!(
        names,
        [
            "vecadd",
            "disc",
            "leibniz",
            "haversine",
            "haversine_f32",
            "rollup",
            "sort",
            "matmul",
            "fft",
            "parquet"
        ]
    );
    for workload in items(&report["workloads"]) {
        let name = &workload["name"];
        let (sizes, is_of_vectors) = (items(&workload["sizes"]), name == "matmul" || name == "fft");
        assert_eq!(
            sizes.iter().map(|size| &size["rows"]).collect::<Vec<_>>(),
            [1000, 3000]
        );
        for size in sizes {
            assert_eq!(
                size["tolerance"],
                if name == "haversine_f32" || is_of_vectors {
                    1e-5
                } else {
                    1e-9
                }
            );
            assert_eq!(result(size, "datafusion", "warm")["kernel_rows"], json!({}));
            assert_eq!(result(size, "auto", "warm")["status"], "ok");
            for device in devices() {
                let run = result(
                    size,
                    &device,
                    if device == "cpu" { "warm" } else { "copied" },
                );
                assert!(
                    run["kernel_rows"][&device].as_u64()
                        >= size["rows"].as_u64().map(|rows| if is_of_vectors {
                            rows / 512
                        } else {
                            rows
                        }),
                    "{name}: {run}"
                );
                let runs = items(&run["runs_ms"]);
                let best = runs[0].as_f64().unwrap().min(runs[1].as_f64().unwrap());
                assert_eq!((runs.len(), &run["ms"]), (2, &json!(best)));
                let is_copied = device != "cpu" && name != "leibniz";
                assert!(
                    !is_copied || run["bytes_uploaded"].as_u64().unwrap() >= 1000,
                    "{run}"
                );
                assert_eq!(run["bytes_resident"], 0);
            }
        }
        let cold = |size: &Value| {
            items(&size["results"])
                .iter()
                .filter(|it| it["mode"] == "cold")
                .count()
        };
        assert_eq!([cold(&sizes[0]), cold(&sizes[1])], [devices().len() + 1, 0]);
        for gpu in gpus() {
            let run = result(&sizes[1], &gpu, "resident");
            match name == "leibniz" || name == "sort" || name == "parquet" {
                true => assert_eq!(run["status"], "not_applicable"),
                false => assert!(
                    run["bytes_resident"].as_u64()
                        >= Some(if is_of_vectors { 12_000 } else { 48_000 }),
                    "{run}"
                ),
            }
        }
    }
}

#[test]
fn without_a_gpu_the_cpu_is_compared_with_datafusion() {
    let place = Place::new();
    let options = "--only disc --rows 1.5k --threads 3 --memory 64MB --price cpu=0.5 --watts cpu=100 \
                   --kwh-price 0.2 --json b.json";
    let ended = bench(&place, "cpu", options);
    assert_eq!(ended.status, 0, "{ended:?}");
    for part in [
        "--device names no GPU",
        "threads: 3",
        "\ndisc: Counts the points",
        "\n  1500, cold ",
        "\n  price per billion rows ",
        "\n  watt-hours per billion rows ",
        "within 1e-9 of their size",
        "\nVerdict: No real GPU was measured. At the largest size, the CPU runs at ",
    ] {
        assert!(ended.out.contains(part), "{part}: {}", ended.out);
    }
    assert!(ended.err.contains("disc, 1500 rows: cpu") && !ended.out.contains("bench:"));
    let report: Value = serde_json::from_str(&read(&place, "b.json")).unwrap();
    let run = result(&report["workloads"][0]["sizes"][0], "datafusion", "warm");
    let hours = run["ms"].as_f64().unwrap() / 1500.0 * 1e9 / 3.6e6;
    for (key, rate) in [
        ("price", 0.5),
        ("watt_hours", 100.0),
        ("energy_price", 0.02),
    ] {
        let cost = run["per_billion_rows"][key].as_f64().unwrap();
        assert!((cost / (rate * hours) - 1.0).abs() < 1e-9, "{key}: {run}");
    }
}

#[test]
fn a_software_device_runs_only_when_named_and_every_output_says_what_it_is() {
    let place = Place::new();
    let options = "--only disc --rows 1k --json b.json --html b.html";
    let report = parsed(
        &bench(&place, "auto", &format!("{options} --format json")),
        0,
    );
    assert!(
        items(&report["gpus"])
            .iter()
            .all(|gpu| gpu["is_software"] == false)
    );
    let says_none = report["notes"]
        .to_string()
        .contains("No usable GPU was found");
    assert_eq!(says_none, items(&report["gpus"]).is_empty());
    for finding in manylane::hardware::survey() {
        if finding.is_software && gpus().contains(&finding.name) {
            let ended = bench(&place, &finding.name, options);
            for output in [ended.out, read(&place, "b.json"), read(&place, "b.html")] {
                assert!(output.contains("it runs on the CPU, and its timings are not a GPU"));
                assert!(output.contains("No real GPU was measured."), "{output}");
            }
        }
    }
}

#[test]
fn a_gpu_that_declines_or_runs_nothing_gets_no_time_and_the_run_goes_on() {
    let place = Place::new();
    place.write("text.sql", "SELECT 'a' AS letter");
    for gpu in gpus() {
        let mut command = place.command(&["bench", "--device", &gpu, "--format", "json"]);
        command
            .args(["--rows", "1k", "--only", "disc,leibniz"])
            .env("MANYLANE_GPU_WITHOUT", "f64");
        let report = parsed(&finish(&mut command, ""), 0);
        for index in 0..2 {
            let workload = &report["workloads"][index];
            let run = result(&workload["sizes"][0], &gpu, "copied");
            assert_eq!(
                (&run["status"], &run["ms"]),
                (&json!("declined"), &Value::Null)
            );
            let reason = run["reason"].as_str().unwrap();
            assert!(reason.contains("f64") && reason.contains("`cpu`"), "{run}");
            assert_eq!(workload["crossovers"][0]["status"], "not_measured");
        }
        let ended = bench(&place, &gpu, "-f text.sql");
        assert_eq!(ended.status, 0);
        assert!(
            ended
                .out
                .contains(&format!("copied: n/a: its rows did not run on {gpu}")),
            "{ended:?}"
        );
    }
}

#[test]
fn a_script_runs_at_each_size_or_else_once() {
    let place = Place::new();
    // The answer at the larger size is more than a timed run keeps.
    let script = "CREATE TABLE t AS SELECT value AS é FROM range($rows); -- é; not a statement\n\
                  SELECT 'é;'; SELECT é * 3, é + 1 FROM t;;\n-- the end;";
    place.write("sized.sql", script);
    let report = parsed(
        &bench(&place, "cpu", "-f sized.sql --rows 10,300k --format json"),
        0,
    );
    let workload = &report["workloads"][0];
    assert!(
        workload["sql"]
            .as_str()
            .unwrap()
            .starts_with("SELECT é * 3, ")
    );
    for (index, rows) in [10, 300_000].into_iter().enumerate() {
        assert_eq!(
            result(&workload["sizes"][index], "cpu", "warm")["kernel_rows"],
            json!({"cpu": rows})
        );
    }
    place.write(
        "once.sql",
        "COPY (SELECT value * 2 AS n FROM range(777)) TO 'o''k.csv'",
    );
    let report = parsed(&bench(&place, "cpu", "-f once.sql --format json"), 0);
    let sizes = items(&report["workloads"][0]["sizes"]);
    assert_eq!((sizes.len(), &sizes[0]["rows"]), (1, &json!(777)));
}

#[test]
fn a_wrong_answer_gets_no_time_and_fails_the_run() {
    let place = Place::new();
    let differs = "SELECT value FROM information_schema.df_settings WHERE name = 'manylane.device'";
    let large = format!("SELECT n, value FROM range(300000) AS t(n), ({differs})");
    for script in [
        differs,
        &format!("COPY ({differs}) TO 'out.parquet'"),
        &large,
    ] {
        place.write("job.sql", script);
        let ended = bench(&place, "cpu", "-f job.sql --json b.json");
        assert_eq!(ended.status, 1, "{ended:?}");
        assert!(
            ended
                .out
                .contains("cpu: WRONG: the answer is wrong: its values differ"),
            "{ended:?}"
        );
        assert!(
            ended
                .err
                .contains("error: job.sql on cpu (warm): the answer is wrong")
        );
        let report: Value = serde_json::from_str(&read(&place, "b.json")).unwrap();
        for mode in ["cold", "warm"] {
            let run = result(&report["workloads"][0]["sizes"][0], "cpu", mode);
            assert_eq!(
                (&run["status"], &run["ms"]),
                (&json!("wrong"), &Value::Null)
            );
        }
    }
    place.write("job.sql", "SELECT random()");
    let ended = bench(&place, "cpu", "-f job.sql");
    assert!(
        ended.status == 1 && ended.err.contains("changes from run to run"),
        "{ended:?}"
    );
}

#[test]
fn a_size_that_fails_keeps_the_times_before_it() {
    let place = Place::new();
    place.write(
        "job.sql",
        "CREATE TABLE t AS SELECT * FROM range($rows); SELECT sum(value) FROM t",
    );
    let ended = bench(
        &place,
        "cpu",
        "-f job.sql --rows 1k,1B --memory 4MB --format json",
    );
    let report = parsed(&ended, 1);
    assert_eq!(items(&report["workloads"][0]["sizes"]).len(), 1);
    assert!(
        ended
            .err
            .contains("error: job.sql stopped at 1B rows: out of memory"),
        "{ended:?}"
    );
}

#[test]
fn the_page_stands_alone_and_keeps_text_as_text() {
    let place = Place::new();
    place.write(
        "<i>&\".sql",
        "SELECT count(*) AS \"</pre><script>\" FROM range($rows) WHERE value % 3 = 0",
    );
    assert_eq!(
        bench(&place, "cpu", "-f <i>&\".sql --rows 1k,10k --html b.html").status,
        0
    );
    let page = read(&place, "b.html");
    assert!(page.contains("<h2>&lt;i&gt;&amp;&quot;.sql</h2>"));
    assert!(page.contains("&lt;/pre&gt;&lt;script&gt;"));
    for absent in ["<script", "<i>", "http", "src=", "href=", "url(", "NaN"] {
        assert!(!page.contains(absent), "{absent}");
    }
    // Three engines at two sizes, and two cold runs.
    assert_eq!(
        (
            page.matches("<svg").count(),
            page.matches("<circle").count()
        ),
        (1, 8)
    );
}

#[test]
fn wrong_calls_are_refused_before_anything_runs() {
    let place = Place::new();
    place.write("empty.sql", "-- nothing;");
    place.write("one.sql", "SELECT 1");
    place.write(
        "insert.sql",
        "CREATE TABLE t (a INT); INSERT INTO t VALUES (1)",
    );
    place.write("folder.sql", "COPY (SELECT 1) TO 'out/' STORED AS CSV");
    for (options, cause) in [
        ("--rows 0", "whole number of rows"),
        ("--rows 1.5", "whole number of rows"),
        ("--rows 1k,lots", "whole number of rows"),
        (
            "--rows 10M --memory 1MB",
            "vecadd needs about 153 MB of memory for 10M rows, and --memory allows 1.00 MB",
        ),
        ("--only nothing", "haversine_f32"),
        ("--price cpu", "a device and a number"),
        ("--price cpu=-1", "not a number above zero"),
        ("--watts cpu=inf", "not a number above zero"),
        ("--price cpu=1,cpu=2", "names cpu twice"),
        ("--watts cuda:7=300", "cuda:7, which is not being measured"),
        ("--kwh-price 0.3", "--watts"),
        ("--html no/b.html", "cannot write 'no/b.html'"),
        ("--json b --html ./b", "different files"),
        ("-f one.sql --json one.sql", "different files"),
        ("-f absent.sql", "cannot read SQL from 'absent.sql'"),
        ("-f empty.sql", "no statement to time"),
        ("-f insert.sql", "a query or a COPY, and not INSERT"),
        ("-f folder.sql", "must write one file"),
        ("-f one.sql --rows 5", "--rows needs $rows"),
    ] {
        bench(&place, "cpu", options).assert_fails(2, &[cause]);
    }
    bench(&place, "off", "").assert_fails(2, &["always runs plain DataFusion"]);
    place
        .run(&["--memory", "1MB", "bench"])
        .assert_fails(2, &["--memory allows"]);
    if cfg!(target_os = "linux") {
        bench(&place, "cpu", "--only parquet --rows 1e15")
            .assert_fails(2, &["this machine can spare"]);
    }
    assert_eq!(fs::read_dir(&place.0).unwrap().count(), 4);
}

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
        "it has 4 rows, and plain DataFusion's has 5"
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
         At the largest size, the CPU runs at 4.00 times plain DataFusion's speed, as a geometric mean."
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
