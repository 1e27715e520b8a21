//! `COPY`: its options, and output that appears whole or not at all.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::time::Duration;

use crate::{Ended, Place, finish};

/// Runs the program in a shell that has run `limits`.
fn run_limited(place: &Place, limits: &str, arguments: &[&str]) -> Ended {
    let (mut shell, script) = (Command::new("sh"), format!("{limits}; exec \"$@\""));
    shell.args(["-c", &script, "sh", env!("CARGO_BIN_EXE_manylane")]);
    finish(place.prepare(shell.args(arguments)), "")
}

#[test]
fn a_failed_copy_changes_nothing() {
    for name in ["t.parquet", "t.csv", "t.json.gz", "t.arrow"] {
        let place = Place::new();
        place.output(&[&format!(
            "COPY (SELECT value AS n FROM range(50000)) TO '{name}'"
        )]);
        for target in [
            format!("'{name}'"),
            "'new/folder/' STORED AS CSV".to_owned(),
        ] {
            let sql = format!("COPY (SELECT 1 / (n - 40000) AS n FROM '{name}') TO {target}");
            place.run(&[&sql]).assert_fails(1, &["Divide by zero"]);
        }
        let sql = format!(
            "COPY (SELECT n + 1 AS n FROM '{name}') TO '{name}'; SELECT sum(n) AS n FROM '{name}'"
        );
        assert_eq!(place.values(&sql), "1250025000");
        assert_eq!(place.names(), [name]);
    }
}

/// A limit on the size of files fails a write as a full disk does, and needs no privilege.
#[test]
fn a_write_that_runs_out_of_space_leaves_the_old_output() {
    for (target, options) in [
        ("t.parquet", ""),
        ("t.csv", ""),
        ("t.jsonl", ""),
        ("t.arrow", ""),
        ("t", "(FORMAT csv, PARTITION_BY k, OVERWRITE)"),
    ] {
        let place = Place::new();
        let copy = |rows| {
            format!(
                "COPY (SELECT value % 2 AS k, hash(value) AS n FROM range({rows})) TO '{target}' {options}"
            )
        };
        place.output(&[&copy(3)]);
        run_limited(&place, "trap '' XFSZ; ulimit -f 64", &[&copy(50_000)])
            .assert_fails(1, &[&format!("cannot write '{target}'"), "File too large"]);
        assert_eq!(
            place.values(&format!("SELECT count(*) AS n FROM '{target}'")),
            "3"
        );
        assert_eq!(place.names(), [target]);
    }
}

#[test]
fn small_partitions_need_not_all_be_open_at_once() {
    for format in ["parquet", "csv"] {
        let place = Place::new();
        let sql = format!(
            "COPY (SELECT value AS n, value % 3000 AS k FROM range(9000)) TO 'out' (FORMAT {format}, PARTITION_BY k)"
        );
        let ended = run_limited(
            &place,
            "ulimit -n 1024",
            &["--device=cpu", "--threads=2", &sql],
        );
        assert_eq!(ended.status, 0, "{ended:?}");
        assert_eq!(
            fs::read_dir(place.0.path().join("out")).unwrap().count(),
            3000
        );
    }
}

#[test]
fn a_copy_that_runs_out_of_open_files_leaves_nothing() {
    let place = Place::new();
    // Each file is too large to be written in one step, so it stays open.
    let sql = "COPY (SELECT repeat('x', 200) AS text, value % 40 AS k FROM range(1000000)) TO 'out' (FORMAT csv, PARTITION_BY k)";
    run_limited(
        &place,
        "ulimit -n 32",
        &["--device=cpu", "--threads=2", sql],
    )
    .assert_fails(1, &["Too many open files"]);
    assert_eq!(place.names(), [""; 0]);
}

#[test]
fn a_killed_copy_leaves_the_old_file() {
    let place = Place::new();
    place.write("t.csv", "n\n1\n");
    let mut child = place
        .command(&["COPY (SELECT value AS n FROM range(9000000000)) TO 't.csv'"])
        .spawn()
        .unwrap();
    let has_written = |name: &String| {
        fs::read_dir(place.0.path().join(name)).is_ok_and(|mut files| files.next().is_some())
    };
    while !place.names().iter().any(has_written) {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(place.values("FROM '.'"), "1");
}

#[test]
fn notes_beside_csv_files_are_neither_read_nor_deleted() {
    let place = Place::new();
    let copy = |target| format!("COPY (SELECT 2 AS n) TO '{target}' (FORMAT csv, OVERWRITE)");
    place.write("out/a.csv", "n\n1\n");
    place
        .run(&[&copy(".")])
        .assert_fails(1, &["the working folder"]);
    place.write("out/README.txt", "Mine\n");
    place
        .run(&[&copy("out")])
        .assert_fails(1, &["would delete 'README.txt'"]);
    place
        .run(&["FROM 'out'"])
        .assert_fails(1, &["differ in format"]);
}

#[test]
fn a_folder_with_files_is_replaced_or_added_to_only_when_asked() {
    let place = Place::new();
    let copy = |query, option| {
        format!("COPY ({query}) TO 'out' (FORMAT parquet, PARTITION_BY (k){option})")
    };
    let first = "SELECT column1 AS \"K\", column2 AS n FROM (VALUES ('a/b', 1), (NULL, 2), ('', 3), ('..', 4))";
    place.output(&[&copy(first, "")]);
    let all = "SELECT coalesce(k, 'none') || m AS n FROM 'out' AS t(m, k) ORDER BY m";
    assert_eq!(place.values(all), "a/b1 none2 3 ..4");
    place
        .run(&[&copy(first, "")])
        .assert_fails(1, &["the folder has files", "OVERWRITE"]);
    place.output(&[&copy("SELECT 'c' AS \"K\", 5 AS n", ", APPEND")]);
    place.output(&[&copy(
        "SELECT k, n * 10 AS n FROM 'out' WHERE n IN (2, 5)",
        ", OVERWRITE",
    )]);
    assert_eq!(place.values(all), "none20 c50");
    place
        .run(&["COPY (SELECT 1 AS n) TO 'out' (FORMAT csv, APPEND)"])
        .assert_fails(1, &["APPEND would put csv files beside"]);
    place.write("out/.git/HEAD", "mine");
    place
        .run(&[&copy(first, ", OVERWRITE")])
        .assert_fails(1, &["would delete '.git/HEAD'"]);
    assert_eq!(place.names(), ["out"]);
}

#[test]
fn every_format_can_be_partitioned() {
    for options in [
        "parquet, COMPRESSION zstd",
        "csv, COMPRESSION gzip",
        "json",
        "arrow",
    ] {
        let script = format!(
            "COPY (SELECT value AS n, value % 11 AS k, DATE '2024-01-01' + (value % 2)::INT AS day FROM range(44))
             TO 'out' (FORMAT {options}, PARTITION_BY (k, day));
             SELECT sum(n) + max(k) AS n FROM 'out' WHERE day > DATE '2024-01-01'"
        );
        assert_eq!(Place::new().values(&script), "494");
    }
}

#[test]
fn text_can_be_kept_from_becoming_a_formula() {
    let place = Place::new();
    let query = "SELECT '=1+1' AS \"+h\", -1 AS n, ' @x' AS a, 'x;=2' AS b, 'plain' AS c";
    let want = "\"'+h\",n,a,b,c\n\"'=1+1\",-1,\"' @x\",\"x;=2\",plain\n";
    assert_eq!(
        place.output(&[&format!(
            "COPY ({query}) TO '/dev/stdout' (ESCAPE_FORMULAS)"
        )]),
        want
    );
    assert_eq!(
        place.output(&["--format=csv", "--escape-formulas", query]),
        want
    );
    let plain =
        format!("COPY ({query}) TO '/dev/stdout' WITH (FORMAT csv, HEADER false, DELIMITER '|')");
    assert_eq!(place.output(&[&plain]), "=1+1|-1|\" @x\"|x;=2|plain\n");
}

#[test]
fn a_replaced_file_keeps_its_links_and_permissions() {
    let place = Place::new();
    place.write("real.csv", "n\n1\n");
    let (real, link) = (
        place.0.path().join("real.csv"),
        place.0.path().join("link.csv"),
    );
    fs::set_permissions(&real, fs::Permissions::from_mode(0o600)).unwrap();
    symlink(&real, &link).unwrap();
    assert_eq!(
        place.values("COPY (SELECT 2 AS n) TO 'link.csv'; FROM 'real.csv'"),
        "2"
    );
    assert!(link.is_symlink());
    assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
