//! The shell, in a real terminal.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use manylane_gpu::testing::present;

use crate::Place;

const WIDTH: usize = 60;

/// The shell in a tmux server of its own.
struct Terminal<'a>(&'a Place);

impl<'a> Terminal<'a> {
    fn open(place: &'a Place) -> Option<Self> {
        present("tmux", Command::new("tmux").arg("-V").output())?;
        let (terminal, width) = (Self(place), WIDTH.to_string());
        let shell = "MANYLANE_HISTORY=history \"$0\"; echo ended with $?; sleep 60";
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            &width,
            "-y",
            "70",
            "sh",
            "-c",
            shell,
            env!("CARGO_BIN_EXE_manylane"),
        ]);
        terminal.wait_for("manylane>");
        Some(terminal)
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("tmux");
        command
            .args(["-u", "-f", "/dev/null", "-S", "socket"])
            .args(arguments)
            .env_remove("NO_COLOR");
        String::from_utf8(self.0.prepare(&mut command).output().unwrap().stdout).unwrap()
    }

    /// tmux would take a last semicolon for its own.
    fn write(&self, text: &str) {
        self.tmux(&["send-keys", "-l", &text.replace(';', "; ")]);
    }

    fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    /// The screen, once it shows `text`.
    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        let started = Instant::now();
        loop {
            let screen = self
                .tmux(&["capture-pane", "-p", "-J"])
                .lines()
                .map(str::trim_end)
                .collect::<Vec<_>>()
                .join("\n");
            if format!("{}$", screen.trim_end()).contains(text) {
                return screen;
            }
            assert!(
                started.elapsed() < Duration::from_secs(60),
                "no {text:?} on:\n{screen}"
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// The screen, once `line` has run and its output has ended with `last`.
    #[track_caller]
    fn run(&self, line: &str, last: &str) -> String {
        self.write(line);
        self.press("Enter");
        self.wait_for(&format!("{last}\nmanylane>$"))
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn statements_span_lines_and_are_coloured_completed_and_remembered() {
    let place = Place::new();
    place.write("flights.csv", "Carrier Name,arr_delay\nUA,11\n");
    let Some(terminal) = Terminal::open(&place) else {
        return;
    };
    terminal.write("CREATE TABLE journeys AS -- a comment;");
    terminal.press("Enter");
    terminal.write("FROM 'fl");
    terminal.press("Tab");
    terminal.run("';", "FROM 'flights.csv';");
    terminal.write("FROM jou\t");
    terminal.wait_for("FROM journeys$");
    terminal.write(" SELECT arr_\t");
    terminal.wait_for("arr_delay$");
    terminal.write(", car\t");
    terminal.wait_for("\"Carrier Name\"$");
    assert!(
        terminal
            .tmux(&["capture-pane", "-p", "-e"])
            .contains("\x1b[34mSELECT")
    );
    assert!(
        terminal
            .run(";", "1 row")
            .contains("│        11 │ UA           │")
    );
    terminal.run("SELECT delay FROM journeys;", "did you mean arr_delay?");
    terminal.run(".mode csv", ".mode csv");
    terminal.run("DESCRIBE journeys;", "arr_delay,BIGINT,YES");
    terminal.press("C-d");
    terminal.wait_for("ended with 0");
    drop(terminal);

    assert!(
        fs::read_to_string(place.0.path().join("history"))
            .unwrap()
            .contains("comment; \\nFROM")
    );
    let again = Place::new();
    again.write("history", fs::read(place.0.path().join("history")).unwrap());
    let terminal = Terminal::open(&again).unwrap();
    terminal.press("Up");
    terminal.wait_for("manylane> DESCRIBE journeys;$");
}

#[test]
fn a_table_fits_the_terminal() {
    let place = Place::new();
    let Some(terminal) = Terminal::open(&place) else {
        return;
    };
    let sql = "SELECT value, repeat('世界', 30) AS wide, repeat('a', 30) AS a, repeat('b', 30) AS b, chr(27) || '[2J' AS code FROM range(1234);";
    let screen = terminal.run(sql, "1,234 rows (40 shown), 5 columns (3 shown)");
    let rows: Vec<&str> = screen
        .lines()
        .filter(|line| line.starts_with('│'))
        .collect();
    let width = |row: &&str| row.chars().count() + row.matches(['世', '界']).count();
    assert!(
        rows.len() == 43 && rows.iter().all(|row| width(row) == WIDTH),
        "{screen}"
    );
    assert!(
        rows[42].contains(" 1233 │ 世界") && rows[42].ends_with("\\u{1b}[2J │"),
        "{screen}"
    );
}

#[test]
fn a_long_query_shows_progress_and_ctrl_c_stops_only_it() {
    let place = Place::new();
    let Some(terminal) = Terminal::open(&place) else {
        return;
    };
    terminal.run("CREATE TABLE t AS SELECT 7 AS n;", "AS n;");
    for _ in 0..2 {
        terminal.write(
            "CREATE OR REPLACE TABLE t AS SELECT sum(sin(value)) FROM range(9000000000000);",
        );
        terminal.press("Enter");
        assert!(terminal.wait_for("rows/s  on cpu").contains("0% "));
        terminal.press("C-c");
        assert!(
            !terminal
                .wait_for("interrupted\nmanylane>$")
                .contains("rows/s")
        );
    }
    terminal.write("SELECT 'half typed");
    terminal.wait_for("half typed$");
    terminal.press("C-c");
    terminal.wait_for("half typed\nmanylane>$");
    assert!(terminal.run("FROM t;", "1 row").contains("│      7 │"));
}

#[test]
fn other_shells_get_completions() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            Place::new()
                .output(&["completions", shell])
                .contains("gpu-memory")
        );
    }
}
