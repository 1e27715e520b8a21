//! The `bench` command. Nothing here asserts on speed.

use std::fs;

use serde_json::{Value, json};

use crate::{Ended, Place, devices, finish};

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
    bench(&place, "off", "").assert_fails(2, &["always runs unfused DataFusion"]);
    place
        .run(&["--memory", "1MB", "bench"])
        .assert_fails(2, &["--memory allows"]);
    if cfg!(target_os = "linux") {
        bench(&place, "cpu", "--only parquet --rows 1e15")
            .assert_fails(2, &["this machine can spare"]);
    }
    assert_eq!(fs::read_dir(&place.0).unwrap().count(), 4);
}
