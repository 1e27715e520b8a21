//! The program as people call it.

mod bench;
mod bench_report;
mod copy;
mod devices;
mod docs;
mod files;
mod remote;
mod shell;

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use tempfile::TempDir;

/// A folder to run the program in.
struct Place(TempDir);

#[derive(Debug)]
struct Ended {
    status: i32,
    out: String,
    err: String,
}

impl Place {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_manylane"));
        self.prepare(command.args(arguments));
        command
    }

    fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .current_dir(&self.0)
            .env_remove("MANYLANE_DEVICE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
    }

    fn run(&self, arguments: &[&str]) -> Ended {
        finish(&mut self.command(arguments), "")
    }

    #[track_caller]
    fn output(&self, arguments: &[&str]) -> String {
        let ended = self.run(arguments);
        assert_eq!((ended.status, &*ended.err), (0, ""));
        ended.out
    }
}

fn finish(command: &mut Command, input: impl AsRef<[u8]>) -> Ended {
    let mut child = command.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_ref())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ended {
        status: output.status.code().unwrap(),
        out,
        err,
    }
}

impl Ended {
    #[track_caller]
    fn assert_fails(&self, status: i32, parts: &[&str]) {
        assert_eq!((self.status, &*self.out), (status, ""), "{self:?}");
        let short = self.err.starts_with("error: ") && self.err.len() < 600;
        assert!(
            short && parts.iter().all(|part| self.err.contains(part)),
            "{}",
            self.err
        );
    }
}

fn devices() -> Vec<String> {
    let gpus = manylane_gpu::testing::test_devices();
    std::iter::once("cpu")
        .chain(gpus.iter().map(|gpu| gpu.name()))
        .map(str::to_owned)
        .collect()
}

const POINTS: &str = "COPY (SELECT value % 100 * 1.0 AS x, value / 100 * 1.0 AS y FROM range(10000)) TO 'points.parquet'";

#[test]
fn the_disc_query_runs_on_every_device() {
    let place = Place::new();
    assert_eq!(place.output(&[POINTS]), "");
    let inside = |n: &i32| (f64::from(n % 100) - 25.6).hypot(f64::from(n / 100) - 12.8) < 15.0;
    let want = format!("count(*)\n{}\n", (0..10_000).filter(inside).count());
    let sql = "SELECT COUNT(*) FROM 'points.parquet' WHERE sqrt((x-25.6)^2 + (y-12.8)^2) < 15";
    for device in devices() {
        let ended = place.run(&[
            "--device", &device, "--format", "csv", "--timing", "--verify", sql,
        ]);
        assert_eq!(ended.out, want);
        let note = format!(" ms (kernels on {device}; costliest not fused: ");
        assert!(
            ended.err.starts_with("Time: ") && ended.err.contains(&note),
            "{}",
            ended.err
        );
    }
    let plain = finish(
        place
            .command(&["--format=csv", "--timing", sql])
            .env("MANYLANE_DEVICE", "off"),
        "",
    );
    assert!(
        plain.out == want && plain.err.contains("no kernel ran"),
        "{plain:?}"
    );
}

#[test]
fn sql_comes_from_an_argument_a_file_or_standard_input() {
    let place = Place::new();
    let script = "-- totals\r\nCREATE TABLE t AS SELECT 2 AS n;\r\nSELECT n + 1 AS m FROM t;\r\n";
    place.write("job.sql", format!("\u{feff}{script}"));
    let want = "+---+\n| m |\n+---+\n| 3 |\n+---+\n";
    assert_eq!(place.output(&[script]), want);
    assert_eq!(place.output(&["--threads", "1", "-f", "job.sql"]), want);
    let piped = finish(&mut place.command(&["--timing"]), script);
    assert_eq!((&*piped.out, piped.err.lines().count()), (want, 2));
}

#[test]
fn each_format_keeps_every_value() {
    let place = Place::new();
    let sql = "SELECT column1 AS x, column2 AS s, column3 AS l FROM
        (VALUES (0.1::DOUBLE + 0.2, 'a,\"b\"', [1, NULL]), (NULL, NULL, NULL), (-1e308 * 10, 'é', [2]))";
    let print = |format, sql| place.output(&["--format", format, sql]);
    assert_eq!(
        print("csv", sql),
        "x,s,l\n0.30000000000000004,\"a,\"\"b\"\"\",\"[1, NULL]\"\n,,\n-inf,é,[2]\n"
    );
    let rows = [
        r#"{"x":0.30000000000000004,"s":"a,\"b\"","l":[1,null]}"#,
        r#"{"x":null,"s":null,"l":null}"#,
        r#"{"x":"-Infinity","s":"é","l":[2]}"#,
    ];
    assert_eq!(print("ndjson", sql), rows.join("\n") + "\n");
    assert_eq!(print("json", sql), format!("[\n{}\n]\n", rows.join(",\n")));
    assert!(print("table", sql).contains("| NULL "));

    let none = "SELECT value AS n FROM range(3) WHERE value > 5";
    let printed = ["csv", "json", "ndjson", "table"].map(|format| print(format, none));
    assert_eq!(printed, ["n\n", "[]\n", "", "+---+\n| n |\n+---+\n+---+\n"]);

    let twice = "SELECT a.id, b.id, 3 AS id_1 FROM (SELECT 1 AS id) a, (SELECT 2 AS id) b";
    assert_eq!(print("ndjson", twice), "{\"id\":1,\"id_2\":2,\"id_1\":3}\n");

    let many = "SELECT value * 2 AS n FROM range(20000)";
    assert_eq!(print("csv", many).lines().count(), 20_001);
    assert_eq!(print("json", many).matches("},\n{").count(), 19_999);
}

#[test]
fn a_failed_statement_stops_the_script() {
    let place = Place::new();
    let ended = place.run(&[
        "--format=csv",
        "SELECT 1 AS n; SELEC 2; COPY (SELECT 3) TO 'late.csv'",
    ]);
    assert_eq!((ended.status, &*ended.out), (1, "n\n1\n"));
    assert!(
        ended.err.contains("syntax error") && ended.err.contains("Column: 16"),
        "{}",
        ended.err
    );
    assert!(!place.0.path().join("late.csv").exists());
}

#[test]
fn a_wrong_argument_type_is_not_called_a_bug() {
    let ended = Place::new().run(&["SELECT avg('NA')"]);
    ended.assert_fails(
        1,
        &["error: avg takes (a number or an interval), not (VARCHAR)"],
    );
    let ended = Place::new().run(&["SELECT median(true)"]);
    ended.assert_fails(
        1,
        &["error: No function matches", "'median(Boolean)'", "casts"],
    );
}

#[test]
fn a_wrong_call_exits_with_two() {
    let place = Place::new();
    place
        .run(&["--device", "gpu", "SELECT 1"])
        .assert_fails(2, &["`gpu` is not a device", "cuda[:N]"]);
    place
        .run(&["--threads", "0", "SELECT 1"])
        .assert_fails(2, &["from 1 to"]);
    place.run(&["--timng"]).assert_fails(2, &["--timng"]);
    place
        .run(&["-f", "absent.sql"])
        .assert_fails(2, &["'absent.sql'"]);
}

#[test]
fn an_absent_device_or_driver_names_the_remedy() {
    let place = Place::new();
    place
        .run(&["--device", "cuda:99", "SELECT 1"])
        .assert_fails(1, &[]);
    place.write("libOpenCL.so", "not a library");
    let broken = |arguments| {
        let library = place.0.path().join("libOpenCL.so");
        finish(
            place.command(arguments).env("OPENCL_DYLIB_PATH", library),
            "",
        )
    };
    broken(&["--device", "opencl", "SELECT 1"])
        .assert_fails(1, &["OpenCL", "correct it, or unset it"]);
    assert_eq!(broken(&["selftest", "--device", "opencl"]).status, 1);
    let listed = broken(&["devices"]);
    for part in [
        "cpu ",
        "opencl     not available",
        "nvidia-driver",
        "rocm-opencl",
        "intel-opencl-icd",
    ] {
        assert!(
            listed.status == 0 && listed.out.contains(part),
            "{part} in {listed:?}"
        );
    }
}

#[test]
fn selftest_passes() {
    let report = Place::new().output(&["selftest", "--device", "cpu"]);
    let passed = report
        .strip_prefix("cpu: ")
        .and_then(|rest| rest.strip_suffix(" passed, 0 declined, 0 failed\n"));
    assert!(passed.unwrap().parse::<u32>().unwrap() > 20, "{report}");
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let place = Place::new();
    let endless = "SELECT value * 2 FROM range(9223372036854775807)";
    for (format, sql, status) in [
        ("csv", endless, 0),
        ("table", &format!("{endless}; SELECT 1"), 141),
    ] {
        let mut child = place.command(&["--format", format, sql]).spawn().unwrap();
        child
            .stdout
            .take()
            .unwrap()
            .read_exact(&mut [0; 100])
            .unwrap();
        let ended = child.wait_with_output().unwrap();
        assert_eq!(
            (ended.status.code(), ended.stderr),
            (Some(status), Vec::new())
        );
    }
}

#[test]
fn the_readmes_example_runs() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/disc.sql");
    let smaller = fs::read_to_string(example)
        .unwrap()
        .replace("10000000", "10000");
    let ended = Place::new().run(&["--timing", "--format=csv", &smaller]);
    let counts: Vec<&str> = ended
        .out
        .lines()
        .filter_map(|line| line.rsplit(',').next())
        .collect();
    assert!(
        matches!(counts[..], [_, fused, _, plain] if fused == plain && fused != "0"),
        "{ended:?}"
    );
    assert!(ended.err.contains("kernels on cpu") && ended.err.contains("no kernel ran"));
}
