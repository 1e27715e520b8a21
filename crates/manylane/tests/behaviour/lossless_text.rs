//! Text files lose no digit and no row, and those that `COPY` writes read back as they were.

use manylane_common::join;
use manylane_kernel::suite::Rng;

use crate::reading::{assert_has, outcome, read, refused, table};

/// A file whose column `v` has these cells, which have `;` between them.
fn column(cells: &str) -> String {
    format!("v|n\n{}|1\n", cells.replace(';', "|1\n"))
}

/// The type and the values that it is read as, and the warnings.
fn values(cells: &str, options: &str) -> (String, String) {
    let sql = format!("SELECT v FROM read_csv('@t.csv'{options})");
    let (table, warnings) = outcome(&[("t.csv", column(cells).as_bytes())], &sql);
    (table.unwrap()[2..].replace('\n', ";"), warnings)
}

#[test]
fn a_double_is_chosen_only_if_it_keeps_the_digits() {
    for (cells, want, warning) in [
        (
            "0.30000000000000004;1e-3",
            "DOUBLE;0.30000000000000004;0.001",
            "",
        ),
        (
            "0.10000000000000001;1.000000000000000056e-01",
            "DOUBLE;0.1;0.1",
            "",
        ),
        ("1.500000000000000000;5e-324", "DOUBLE;1.5;5e-324", ""),
        ("9007199254740992;0.5", "DOUBLE;9007199254740992.0;0.5", ""),
        (
            "9007199254740993;0.5",
            "DECIMAL(38, 1);9007199254740993.0;0.5",
            "'9007199254740993' on line 2",
        ),
        (
            "91234567890123456.78;-0.01",
            "DECIMAL(38, 2);91234567890123456.78;-0.01",
            "",
        ),
        (
            "91.234.567.890.123.456,78",
            "DECIMAL(38, 2);91234567890123456.78",
            "",
        ),
        (
            "1.000000000000000001;0E-18",
            "DECIMAL(38, 18);1.000000000000000001;0.000000000000000000",
            "",
        ),
        (
            "712345678901234561;7.1E+17",
            "DECIMAL(38, 0);712345678901234561;710000000000000000",
            "",
        ),
        (
            "712345678901234561;NaN",
            "VARCHAR;712345678901234561;NaN",
            "neither DOUBLE nor DECIMAL",
        ),
        (
            "1e400;1e-400",
            "VARCHAR;1e400;1e-400",
            "types => {'v': 'DOUBLE'}",
        ),
        (
            "4821E907;73019244",
            "VARCHAR;4821E907;73019244",
            "may be a code",
        ),
        ("4821E12;1E5", "VARCHAR;4821E12;1E5", "'DOUBLE'"),
        (
            "9999-12-31 23:59:59.9999999",
            "VARCHAR;9999-12-31 23:59:59.9999999",
            "'TIMESTAMP'",
        ),
        ("t;f", "BOOLEAN;true;false", ""),
        ("f", "BOOLEAN;false", "has only f"),
        (
            "1234567890123456.75;1.25",
            "DECIMAL(38, 2);1234567890123456.75;1.25",
            "",
        ),
        ("1700000000.123456", "DOUBLE;1700000000.123456", ""),
        ("m;f", "VARCHAR;m;f", ""),
    ] {
        let (found, warnings) = values(cells, "");
        assert_eq!(
            (&*found, warnings.is_empty()),
            (want, warning.is_empty()),
            "{warnings}"
        );
        assert_has(&warnings, &[warning]);
    }
    refused(
        column("4821E907"),
        ", types => {v: 'DOUBLE'}",
        &["'4821E907' is no DOUBLE"],
    );
    // Some printers now and then end a double with a digit that is not the nearest.
    let doubles = join((1..500).map(|n| f64::from(n) / 7.0), ";");
    let (found, warnings) = values(&format!("{doubles};0.33333333333333332"), "");
    assert!(found.starts_with("DOUBLE"));
    assert_has(&warnings, &["changes the last digit", "'VARCHAR'"]);
    let amounts = format!("{}90071992547409.93", "12345678901234.56;".repeat(99));
    assert!(values(&amounts, "").0.ends_with(";90071992547409.93"));
}

#[test]
fn no_digit_is_lost_in_json_among_files_or_after_a_sample() {
    let json = br#"{"id": 712345678901234561, "o": [0.1], "x": 100e3} {"id": 0.5, "o": [1.000000000000000001], "x": 1E-2}"#;
    assert_eq!(
        outcome(&[("t.json", json)], "FROM '@t.json'").0.unwrap(),
        "id DECIMAL(38, 1), o DECIMAL(38, 18)[], x DOUBLE\n712345678901234561.0|[0.100000000000000000]|100000.0\n\
         0.5|[1.000000000000000001]|0.01"
    );
    let files: [(&str, &[u8]); 2] = [
        ("1.csv", b"v\n712345678901234561\n"),
        ("2.csv", b"v;n\n0,5;1\n"),
    ];
    assert_eq!(
        outcome(&files, "SELECT v FROM '@*'").0.unwrap(),
        "v DECIMAL(38, 1)\n712345678901234561.0\n0.5"
    );
    let late = column(&format!(
        "{}712345678901234561",
        "0.5000000000;".repeat(200_000)
    ));
    refused(
        late,
        ", sample_size => 10",
        &["'712345678901234561' is no DOUBLE"],
    );
}

#[test]
fn what_only_looks_typed_gets_a_warning_whose_option_reads_it() {
    let double = "types => {'v': 'DOUBLE'}";
    for (cells, option, want) in [
        (
            "$1,249.50;-$19.99;($3.00);4",
            double,
            "DOUBLE;1249.5;-19.99;-3.0;4.0",
        ),
        ("1.249,50 €;12,00-", double, "DOUBLE;1249.5;-12.0"),
        ("1 249,5;USD 3", double, "DOUBLE;1249.5;3.0"),
        ("12.5%;7 %", double, "DOUBLE;0.125;0.07"),
        (
            "25-03-98;01-12-05",
            "dateformat => '%d-%m-%y'",
            "DATE;1998-03-25;2005-12-01",
        ),
    ] {
        let (found, warnings) = values(cells, "");
        assert_eq!(found, format!("VARCHAR;{cells}"));
        assert_has(
            &warnings,
            &["column v is read as text", "on line 2", option],
        );
        assert_eq!(
            values(cells, &format!(", {option}")),
            (want.to_owned(), String::new())
        );
    }
    assert_eq!(
        values("$0.125", ", types => {v: 'DECIMAL(5, 2)'}").0,
        "DECIMAL(5, 2);0.13"
    );
}

#[test]
fn comments_and_notes_are_no_rows() {
    let rows = "5;8\n".repeat(300);
    for (text, count) in [
        (
            "# logger 4\n# at noon\nx;y\n# first run\n5;8\n5;8\n# stopped\n".to_owned(),
            2,
        ),
        ("x;y\n5;8\n#paused\n# a; \"b\n# 1;2\n5;8\n".to_owned(), 2),
        (format!("x;y\n{rows}# late; \"a\" b\n#1\n5;8"), 301),
        ("x;y\n# paused; for lunch\n5;8\n".to_owned(), 1),
        ("Sales report; first quarter\nx;y\n5;8\n".to_owned(), 1),
        ("Made by:;me\nOn:;2024-01-31\nx;y\n5;8\n".to_owned(), 1),
        ("North;South;East\nSales\nx;y\n5;8\n5;8\n".to_owned(), 2),
    ] {
        let (found, warnings) = read(&text, "");
        assert_eq!(
            found.unwrap(),
            format!("x BIGINT, y BIGINT{}", "\n5|8".repeat(count)),
            "{text}"
        );
        assert_has(&warnings, &["left out"]);
    }
    let (found, warnings) = read(
        "By Al, Bo, Cy and Di\nname,city\nAl,Rome\nBo,Oslo\nCy,Riga\n",
        "",
    );
    assert!(
        found.unwrap().starts_with("name VARCHAR, city VARCHAR\nAl"),
        "{warnings}"
    );
    for header in ["First Name, Age", "Name:,Age:"] {
        let found = read(format!("{header}\nann,unknown\nbob,7\n"), "")
            .0
            .unwrap();
        assert!(found.ends_with("\nann|unknown\nbob|7"), "{found}");
    }
    refused(
        "name,city\nann,rome\nbob,oslo,x\ncid,bern,3\ndan,graz,4\neve,linz,5\n",
        "",
        &["line 3 goes on"],
    );
    let colours = "colour,n\n#ff0000,1\n#00ff00,2\n";
    assert_eq!(
        table(colours, ""),
        "colour VARCHAR, n BIGINT\n#ff0000|1\n#00ff00|2"
    );
    refused(format!("{colours}#0000ff\n"), "", &["line 4 ends before"]);
    refused(
        "a,b\n1,2\n# c\n",
        ", comment => ''",
        &["line 3 ends before"],
    );
    assert_eq!(
        table("%a,\"b\nn\n%1\n2\n", ", comment => '%'"),
        "n BIGINT\n2"
    );
    let (found, warnings) = read("score\n3\n\n4\n", "");
    assert_eq!(found.unwrap(), "score BIGINT\n3\n4");
    assert_has(&warnings, &["1 from line 3", "keep_empty_rows"]);
}

#[test]
fn quotes_that_come_late_are_read_as_early_ones() {
    for (separator, last, want, warning) in [
        ("\t", "1\t\"Blue\" period\n", "1|\"Blue\" period", ""),
        ("\t", "1\t\"open\n2\tb\n", "1|\"open\n2|b", ""),
        ("\t", "1\t\"two\nlines\"\n", "1|two\nlines", ""),
        (
            "\t",
            "1\t\"open\n2\tb\n3\t12\"\n",
            "1|\"open\n2|b\n3|12\"",
            "quote => ''",
        ),
        (",", "1,\"a \\\"b\\\"\"\n", "1|a \"b\"", ""),
    ] {
        for before in [0, 300] {
            let rows = format!("0{separator}x\n").repeat(before);
            let (found, warnings) = read(format!("n{separator}s\n{rows}{last}"), "");
            assert_eq!(
                found.unwrap(),
                format!("n BIGINT, s VARCHAR\n{}{want}", "0|x\n".repeat(before))
            );
            assert_eq!(warnings.is_empty(), warning.is_empty(), "{warnings}");
            assert_has(&warnings, &[warning]);
        }
    }
}

#[test]
fn a_line_end_that_is_split_between_chunks_is_one() {
    // A row's `\r` is the last byte of the first chunk.
    let text = format!("n\r\n{}", "1\r\n".repeat(800_000));
    let sql = "SELECT count(*) AS n FROM read_csv('@t.csv', keep_empty_rows => true)";
    assert_eq!(
        outcome(&[("t.csv", text.as_bytes())], sql).0.unwrap(),
        "n BIGINT\n800000"
    );
}

#[track_caller]
fn assert_reads_back(query: &str, name: &str) {
    let table = format!("CREATE TABLE t AS {query}");
    let back = outcome(
        &[],
        &format!("{table}; COPY t TO '@{name}'; FROM '@{name}'"),
    );
    assert_eq!(
        back.0,
        outcome(&[], &format!("{table}; FROM t")).0,
        "{name}: {query}"
    );
    assert!(!back.1.contains("left out"), "{}: {query}", back.1);
}

#[test]
fn our_own_csv_keeps_empty_text_nulls_and_text_that_looks_typed() {
    let cells = [
        "NULL",
        "NULL",
        "NULL",
        "''",
        "''",
        "'1.50'",
        "'12'",
        "'NA'",
        "'t'",
        "'2024-01-31'",
        "'$5'",
        "'# a'",
        "'''b'''",
        "'1\n2\t3'",
        "'x'",
        "' x'",
        "'1,x'",
    ];
    let mut rng = Rng(5);
    for case in 0..120 {
        let names = &rng.pick(&[["a", "b", "\"c d\""], ["\"my col\"", "\"版本\"", "c"]])
            [..1 + rng.below(3)];
        let has_numbers = rng.below(3) == 0;
        let mut row = |place: usize| {
            let cell = |column: usize| match rng.pick(&cells) {
                "NULL" if column == 0 && has_numbers && place > 0 => "NULL::BIGINT".to_owned(),
                _ if column == 0 && has_numbers => format!("{place}::BIGINT"),
                cell => format!("{cell}::TEXT"),
            };
            format!("({})", join((0..names.len()).map(cell), ", "))
        };
        let rows = join((0..1 + case % 4).map(&mut row), ", ");
        let query = format!("FROM (VALUES {rows}) AS v({})", names.join(", "));
        assert_reads_back(&query, ["t.csv", "t.tsv"][case / 4 % 2]);
    }
    assert_reads_back("SELECT '' AS \"x;y\" FROM range(2)", "t.csv");
    assert_reads_back("SELECT 'x' AS a, '1\t2\n3\t4' AS c FROM range(3)", "t.csv");
    // Other programs' quotes are no marks.
    assert_eq!(read("\"id\"\r\r\n1\r\r\n", "").0.unwrap(), "id BIGINT\n1");
    assert_has(
        &read("amount\n\"10.5\"\n", "").1,
        &["is read as text", "'DOUBLE'"],
    );
    // These show only after their first rows that they need marks.
    for name in ["t.csv", "t.tsv.gz"] {
        for columns in [
            "n",
            "n, 'x' || n AS s",
            "n, CASE WHEN n > 900 THEN '1.0' END AS s",
        ] {
            let rows = "SELECT nullif(value, 999) AS n FROM range(1000)";
            assert_reads_back(&format!("SELECT {columns} FROM ({rows})"), name);
        }
    }
    let sql = "COPY (FROM (VALUES ('a', 1), (NULL, NULL))) TO '@t.csv' (HEADER false);
        FROM read_csv('@t.csv', names => ['s', 'n'], header => false)";
    assert_eq!(
        outcome(&[], sql).0.unwrap(),
        "s VARCHAR, n BIGINT\na|1\nNULL|NULL"
    );
}
