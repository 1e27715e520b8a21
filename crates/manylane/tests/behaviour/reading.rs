//! CSV and JSON as people save them give the clean file's table, or a message that names the cause.

use datafusion::arrow::array::RecordBatch;
use futures::TryStreamExt;
use manylane::{message, sql_type};
use manylane_common::join;
use manylane_kernel::suite::Rng;

use crate::{block_on, cells, session_with_warnings};

/// The columns and rows of `sql`, or its error, and then its warnings. `@` is a folder that has `files`.
pub(crate) fn outcome(files: &[(&str, &[u8])], sql: &str) -> (Result<String, String>, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let (prefix, (session, warnings)) = (
        format!("{}/", folder.path().display()),
        session_with_warnings("cpu"),
    );
    let table = block_on(async || {
        let execution = session.sql(&sql.replace('@', &prefix)).await?;
        let fields = execution.schema().unwrap().fields().iter();
        let columns = join(
            fields.map(|field| format!("{} {}", field.name(), sql_type(field.data_type()))),
            ", ",
        );
        let batches: Vec<RecordBatch> = execution.try_collect().await?;
        Ok(format!(
            "{columns}\n{}",
            join(cells(&batches).iter().map(|row| row.join("|")), "\n")
        ))
    });
    let warnings = warnings.lock().unwrap().join("\n").replace(&prefix, "");
    (
        table.map_err(|error| message(&error).replace(&prefix, "")),
        warnings,
    )
}

pub(crate) fn read(text: impl AsRef<[u8]>, options: &str) -> (Result<String, String>, String) {
    outcome(
        &[("t.csv", text.as_ref())],
        &format!("FROM read_csv('@t.csv'{options})"),
    )
}

#[track_caller]
pub(crate) fn table(text: impl AsRef<[u8]>, options: &str) -> String {
    let (table, warnings) = read(text, options);
    assert_eq!(warnings, "");
    table.unwrap()
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{parts:?} in: {text}"
    );
}

#[track_caller]
pub(crate) fn refused(text: impl AsRef<[u8]>, options: &str, parts: &[&str]) {
    assert_has(&read(text, options).0.unwrap_err(), parts);
}

const CLEAN: &str = "id,name,day,price,zip,ok\n1,Zoë,2024-01-15,1234.5,01234,true\n\
    2,\"Smith, J\",2024-02-03,-0.25,90210,false\n3,NA,2024-12-31,,00501,true\n";
const TABLE: &str = "id BIGINT, name VARCHAR, day DATE, price DOUBLE, zip VARCHAR, ok BOOLEAN\n\
    1|Zoë|2024-01-15|1234.5|01234|true\n2|Smith, J|2024-02-03|-0.25|90210|false\n3|NA|2024-12-31|NULL|00501|true";

fn separated(separator: &str) -> String {
    CLEAN
        .replace(',', separator)
        .replace(&format!("Smith{separator} J"), "Smith, J")
}

#[test]
fn each_way_of_saving_gives_the_clean_table() {
    let days = |[a, b, c]: [&str; 3]| {
        CLEAN
            .replace("2024-01-15", a)
            .replace("2024-02-03", b)
            .replace("2024-12-31", c)
    };
    let quoted = CLEAN
        .replace("\"Smith, J\"", "@")
        .replace(',', "\",\"")
        .replace('@', "Smith, J");
    let forms = [
        CLEAN.to_owned(),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.trim_end().to_owned(),
        format!("\n{}\n\n", CLEAN.replace("\n2", "\n\n  \n2")),
        separated(";"),
        separated("\t").replace('"', ""),
        separated("|"),
        separated(", "),
        separated(" , "),
        format!("sep=;\n{}", separated(";")),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace("ok\n", "ok,\n"),
        CLEAN.replace("e\n", "e,\n"),
        CLEAN.replace('"', "'"),
        quoted
            .lines()
            .map(|line| format!("\"{line}\"\n"))
            .collect::<Vec<_>>()
            .concat(),
        separated(";").replace('.', ","),
        separated(";")
            .replace("1234.5", "1.234,5")
            .replace("0.25", "0,25"),
        separated(";")
            .replace("1234.5", "1\u{a0}234,5")
            .replace("-0.25", "−0,25"),
        CLEAN.replace("1234.5", "\"1,234.5\""),
        CLEAN.replace("1234.5", "1.2345E+03"),
        CLEAN.replace("true", "TRUE"),
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace(",,", ",NULL,"),
        CLEAN.replace(",,", ",#N/A,"),
        days(["15/01/2024", "03/02/2024", "31/12/2024"]),
        days(["1/15/24", "2/3/24", "12/31/24"]),
        days(["15.01.2024", "03.02.2024", "31.12.2024"]),
        days(["2024/01/15", "2024/2/3", "2024/12/31"]),
        days(["15 Jan 2024", "03-FEB-24", "\"December 31, 2024\""]),
    ];
    for form in forms {
        assert_eq!(table(&form, ""), TABLE, "{form}");
    }
    let utf16 = format!("\u{feff}{CLEAN}");
    assert_eq!(
        table(
            utf16
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
            ""
        ),
        TABLE
    );
}

#[test]
fn what_is_left_out_is_told() {
    let above = [
        "Sales report\n",
        "Sales report,,,,,\n,,,,,\n",
        "# a, b\n# c\n",
        "Made,today\nBy,me\n\n",
    ];
    for title in above {
        let (found, warnings) = read(format!("{title}{CLEAN}"), "");
        assert_eq!(found.unwrap(), TABLE, "{title}");
        let skip = format!("skip => {}", title.lines().count());
        assert_has(&warnings, &["above the header", &skip]);
        assert_eq!(
            table(format!("{title}{CLEAN}"), &format!(", {skip}")),
            TABLE
        );
    }
    let (found, warnings) = read(format!("{CLEAN},,,,,\n,,,,,\n"), "");
    assert_eq!(found.unwrap(), TABLE);
    assert_has(&warnings, &["rows without values", "2 from line 5"]);
    assert_eq!(
        table("a,b\n1,2\n,\n", ", keep_empty_rows => true"),
        "a BIGINT, b BIGINT\n1|2\nNULL|NULL"
    );
    let (found, warnings) = read("a,b\n1,2\n3\n4,5,6\n7,8\n", ", skip_bad_rows => true");
    assert_eq!(found.unwrap(), "a BIGINT, b BIGINT\n1|2\n7|8");
    assert_has(&warnings, &["bad rows", "2 from line 3"]);
    assert_has(
        &read("n\n1\n2\n3 kg\n", "").1,
        &["column n is read as text", "'3 kg' on line 4"],
    );
}

#[test]
fn headers_are_told_from_data() {
    let (found, warnings) = read("1,x\n2,y\n", "");
    assert_eq!(found.unwrap(), "column0 BIGINT, column1 VARCHAR\n1|x\n2|y");
    assert_has(&warnings, &["header => true"]);
    for (text, options, want) in [
        ("1,x\n", ", names => ['n', 's']", "n BIGINT, s VARCHAR\n1|x"),
        ("a,b\nx,y\n", "", "a VARCHAR, b VARCHAR\nx|y"),
        ("a,b\n", "", "a VARCHAR, b VARCHAR\n"),
        (
            "land,2019,2020\nx,1,2\n",
            "",
            "land VARCHAR, 2019 BIGINT, 2020 BIGINT\nx|1|2",
        ),
        (
            ",a,A,a\n0,1,2,3\n",
            "",
            "column0 BIGINT, a BIGINT, A_1 BIGINT, a_2 BIGINT\n0|1|2|3",
        ),
        (
            "full name\nAl B\nCy D\n",
            "",
            "full name VARCHAR\nAl B\nCy D",
        ),
        (
            "# of trips,km\n1,2\n",
            "",
            "# of trips BIGINT, km BIGINT\n1|2",
        ),
    ] {
        assert_eq!(table(text, options), want);
    }
}

#[test]
fn a_type_holds_every_value_of_its_column() {
    let late = |first: &str, last: &str| {
        let text = format!(
            "n,padding\n{}{last},z\n",
            format!("{first},{}\n", "x".repeat(200)).repeat(25_000)
        );
        outcome(
            &[("t.csv", text.as_bytes())],
            "SELECT n FROM '@t.csv' WHERE padding = 'z'",
        )
        .0
        .unwrap()
    };
    assert_eq!(late("7", "0.01"), "n DOUBLE\n0.01");
    assert_eq!(late("7", "007"), "n VARCHAR\n007");
    assert_eq!(late("NA", "5"), "n BIGINT\n5");
    assert_eq!(late("01/02/2024", "13/02/2024"), "n DATE\n2024-02-13");
    for (cells, want) in [
        (
            "9223372036854775807;-9223372036854775808",
            "BIGINT\n9223372036854775807\n-9223372036854775808",
        ),
        (
            "1;89014103211118510720",
            "DECIMAL(38, 0)\n1\n89014103211118510720",
        ),
        (
            "+4915112345678;+4915187654321",
            "VARCHAR\n+4915112345678\n+4915187654321",
        ),
        ("1;NaN;-inf", "DOUBLE\n1.0\nNaN\n-inf"),
        ("1.234;5.678", "DOUBLE\n1.234\n5.678"),
        (
            "192.168.100.200;172.168.100.201",
            "VARCHAR\n192.168.100.200\n172.168.100.201",
        ),
        ("1.2.10;3.4.11", "VARCHAR\n1.2.10\n3.4.11"),
        (
            "2024-01-02;2024-01-02 1:02 PM",
            "TIMESTAMP\n2024-01-02T00:00:00\n2024-01-02T13:02:00",
        ),
        (
            "2024-01-02T01:00:00.5+02:00",
            "TIMESTAMPTZ\n2024-01-01T23:00:00.500Z",
        ),
        (
            "1969-12-31 23:59:59.123456789",
            "TIMESTAMP\n1969-12-31T23:59:59.123456789",
        ),
        ("23:59:01", "TIME\n23:59:01"),
    ] {
        assert_eq!(
            table(format!("n\n{}\n", cells.replace(';', "\n")), ""),
            format!("n {want}")
        );
    }
}

#[test]
fn what_is_ambiguous_names_the_option_that_settles_it() {
    let days = "id,day\n1,01/02/2024\n";
    refused(
        days,
        "",
        &[
            "'t.csv'",
            "column day",
            "'01/02/2024' on line 2",
            "day_first => true",
        ],
    );
    assert_eq!(
        table(days, ", day_first => true"),
        "id BIGINT, day DATE\n1|2024-02-01"
    );
    assert_eq!(
        table(days, ", dateformat = '%m/%d/%Y'"),
        "id BIGINT, day DATE\n1|2024-01-02"
    );
    assert_eq!(
        outcome(&[("t.csv", days.as_bytes())], "SELECT id FROM '@t.csv'")
            .0
            .unwrap(),
        "id BIGINT\n1"
    );
    assert_eq!(
        table("a,b\n01/02/2024,01/13/2024\n", ""),
        "a DATE, b DATE\n2024-01-02|2024-01-13"
    );

    refused(
        "a;b\n1;1,234\n",
        "",
        &["column b", "'1,234' on line 2", "decimal_separator"],
    );
    refused("a;b\n2,5;1.234\n", "", &["column b", "decimal_separator"]);
    assert_eq!(
        table("a;b\n2,5;1.234\n", ", decimal_separator => ','"),
        "a DOUBLE, b BIGINT\n2.5|1234"
    );
    assert_eq!(
        table("a;b\n2,5;1,234\n", ""),
        "a DOUBLE, b DOUBLE\n2.5|1.234"
    );

    refused(
        b"name\nAl\nZo\xeb\n",
        "",
        &["line 3", "not UTF-8", "encoding =>"],
    );
    assert_eq!(
        table(b"name\nZo\xeb\n", ", encoding => 'latin-1'"),
        "name VARCHAR\nZoë"
    );
}

#[test]
fn a_bad_row_is_reported_with_its_file_line_and_column() {
    let rows = format!("a,b\n{}", "1,\"two\nlines\"\n".repeat(200_000));
    refused(
        format!("{rows}3\n"),
        "",
        &["'t.csv'", "line 400002", "column b", "null_padding"],
    );
    refused("a,b\n1,2\n3,4,5\n6,7\n", "", &["line 3", "after column b"]);
    refused(
        "a,b\n1,2\n3,\"x\n4,5\n",
        "",
        &["line 3, column b", "never closed"],
    );
    refused(
        "a,b\n1,\"x\"y\n",
        "",
        &["line 2, column b", "follows a closing quote"],
    );
    refused(
        "a,b\n1,300\n",
        ", types => {'B': 'TINYINT'}",
        &["line 2, column b", "'300' is no TINYINT"],
    );
    refused("a\n1\n", ", types => {'c': 'INT'}", &["types names c"]);
    refused(
        "a\n1\n",
        ", delimeter => ';'",
        &["no option delimeter", "delimiter"],
    );
    refused("price\n1,5\n2,5\n", "", &["line 2", "delimiter"]);
    refused(" \n", "", &["empty"]);
    assert_eq!(
        table("a,b\n1\n2,3\n", ", null_padding => true"),
        "a BIGINT, b BIGINT\n1|NULL\n2|3"
    );
}

#[test]
fn options_override_what_is_detected() {
    for (text, options, want) in [
        (
            "a,b\n1,\"x \\\"y\\\"\"\n",
            "",
            "a BIGINT, b VARCHAR\n1|x \"y\"",
        ),
        ("a\tb\n1\t\"Al\" B\n", "", "a BIGINT, b VARCHAR\n1|\"Al\" B"),
        ("a b\n1 x\n", ", sep := ' '", "a BIGINT, b VARCHAR\n1|x"),
        (
            "a,b\n-,NA\n1, x \n",
            ", nullstr => ['-', 'NA'], keep_spaces => true",
            "a BIGINT, b VARCHAR\nNULL|NULL\n1| x ",
        ),
        (
            "a,b\n007,1.255\n",
            ", types => {a: 'INT', b: 'DECIMAL(5, 2)'}",
            "a INTEGER, b DECIMAL(5, 2)\n7|1.26",
        ),
        ("a\n1.50\n", ", all_varchar => true", "a VARCHAR\n1.50"),
        (
            "a\n20240102\n",
            ", dateformat => '%Y%m%d', sample_size => 1",
            "a DATE\n2024-01-02",
        ),
    ] {
        assert_eq!(table(text, options), want);
    }
}

#[test]
fn limits_are_refused() {
    refused(
        format!("a,b\n1,\"{}", "x".repeat(33 << 20)),
        "",
        &["line 2", "limit of 32 MB"],
    );
    refused("a,".repeat(10_001), "", &["limit of 10000 columns"]);
    let json = |text: String| {
        outcome(
            &[("t.json", text.as_bytes())],
            "SELECT count(*) AS n FROM '@t.json'",
        )
        .0
    };
    let nested = |depth| format!("{{\"a\": {}{}}}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(json(nested(63)).unwrap(), "n BIGINT\n1");
    assert_has(
        &json(nested(100_000)).unwrap_err(),
        &["line 1", "limit of 64 levels"],
    );
    assert_has(
        &json(join((0..10_001).map(|n| format!("{{\"k{n}\": 1}}")), "\n")).unwrap_err(),
        &["limit of 10000 keys"],
    );
}

#[test]
fn json_is_lines_an_array_or_indented() {
    let rows = [
        r#"{"id": 1, "at": "2024-01-02", "tags": ["a]\""], "o": {"k": 1}, "any": 1}"#,
        r#"{"o": {"j": true}, "id": 2.5, "any": {"x": [1]}, "late": NaN}"#,
    ];
    let want = "id DOUBLE, at DATE, tags VARCHAR[], o STRUCT(k BIGINT, j BOOLEAN), any VARCHAR, late DOUBLE\n\
        1.0|2024-01-02|[a]\"]|{k: 1, j: NULL}|1|NULL\n2.5|NULL|NULL|{k: NULL, j: true}|{\"x\": [1]}|NaN";
    let json = |name, text: &str| outcome(&[(name, text.as_bytes())], &format!("FROM '@{name}'")).0;
    for (name, text) in [
        ("t.jsonl", rows.join("\n")),
        ("t.NDJSON", format!("\u{feff}{}\r\n\r\n", rows.join("\r\n"))),
        ("t.json", format!(" [{}]", rows.join(","))),
        ("t.json", rows.join("\n").replace(", \"", ",\n  \"")),
    ] {
        assert_eq!(json(name, &text).unwrap(), want, "{text}");
    }
    for (text, parts) in [
        (
            "{\"a\": 1}\n{\"a\": }\n",
            &["'t.json'", "line 2, byte 7", "not valid JSON"][..],
        ),
        ("[{\"a\": 1},", &["not closed"]),
        ("[1, 2]", &["must be a JSON object"]),
        ("{\"a\": 1, \"a\": 2}", &["key a twice"]),
    ] {
        assert_has(&json("t.json", text).unwrap_err(), parts);
    }
    let long = format!(
        "[{}{{\"n\": 0.5}}]",
        "{\"n\": 1, \"s\": \"}\\\\\"},".repeat(200_000)
    );
    let sum = outcome(
        &[("t.json", long.as_bytes())],
        "SELECT sum(n) AS n FROM read_json('@t.json')",
    );
    assert_eq!(sum.0.unwrap(), "n DOUBLE\n200000.5");
}

#[test]
fn files_are_united_by_name() {
    let files: [(&str, &[u8]); 3] = [
        ("1.csv", b"a,b\n1,01/02/2024\n"),
        ("2.tsv", b"B\tc\ta\n13/02/2024\tx\t0.5\n"),
        ("3.csv", b""),
    ];
    assert_eq!(
        outcome(&files, "SELECT * REPLACE (right(filename, 5) AS filename) FROM read_csv('@*', filename => true)").0.unwrap(),
        "a DOUBLE, b DATE, c VARCHAR, filename VARCHAR\n1.0|2024-02-01|NULL|1.csv\n0.5|2024-02-13|x|2.tsv"
    );
    for kind in ["parquet", "arrow", "json"] {
        let sql = format!(
            "COPY (SELECT 1::INT AS a, 'x' AS b) TO '@1.{kind}'; COPY (SELECT true AS c, 2.5 AS a) TO '@2.{kind}';
             SELECT * FROM '@*.{kind}' WHERE a > 0 ORDER BY a"
        );
        assert_eq!(
            outcome(&[], &sql).0.unwrap(),
            "a DOUBLE, b VARCHAR, c BOOLEAN\n1.0|x|NULL\n2.5|NULL|true"
        );
    }
    for (other, parts) in [
        (
            "'x' AS a",
            ["BIGINT in '1.parquet'", "VARCHAR in '2.parquet'"],
        ),
        ("1 AS \"A\"", ["has a", "has A"]),
    ] {
        let sql = format!(
            "COPY (SELECT 1 AS a) TO '@1.parquet'; COPY (SELECT {other}) TO '@2.parquet'; FROM read_parquet(['@1.parquet', '@2.parquet'])"
        );
        assert_has(&outcome(&[], &sql).0.unwrap_err(), &parts);
    }
}

#[test]
fn close_calls_are_read_right() {
    for (text, options, want) in [
        (
            "1,Heat,Action|Crime\n2,Up,Fun|Sad\n",
            "",
            "1|Heat|Action|Crime\n2|Up|Fun|Sad",
        ),
        (
            "1,A (b; c),200\n2,A (d; e),404\n",
            "",
            "1|A (b; c)|200\n2|A (d; e)|404",
        ),
        ("1,5;Al;Bo\n2,5;Cy;Di\n", "", "1.5|Al|Bo\n2.5|Cy|Di"),
        ("Sales, Q1\n\nregion,amount\nN,1\n", "", "N|1"),
        ("# Sales, Q1\nregion,amount\nN,1\n", "", "N|1"),
        ("name,age\n\nAl,NA\nBo,3\n", "", "Al|NULL\nBo|3"),
        ("d\n01.02.2024\n", "", "2024-02-01"),
        ("d\n01.02.2024\n", ", day_first => false", "2024-01-02"),
        ("d\n01.02.2024\n01.25.2024\n", "", "2024-01-02\n2024-01-25"),
        (
            "d\n9999-12-31\n",
            ", types => {'d': 'TIMESTAMP'}",
            "9999-12-31T00:00:00",
        ),
    ] {
        let table = read(text, options).0.unwrap();
        assert_eq!(table.split_once('\n').unwrap().1, want, "{text}");
    }
    let sql = "COPY (SELECT 'a;' || value AS tags FROM range(2)) TO '@t.csv'; FROM '@t.csv'";
    assert_eq!(outcome(&[], sql).0.unwrap(), "tags VARCHAR\na;0\na;1");
}

#[test]
fn a_key_comes_from_the_whole_path_unless_every_file_has_it() {
    let files = "COPY (SELECT 1 AS a, 7 AS y) TO '@y=7/1.parquet'; COPY (SELECT 2 AS a) TO '@y=8/1.parquet'";
    for (from, want) in [
        ("'@*/*'", "1|7\n2|8"),
        ("read_parquet(['@y=7', '@y=8'])", "1|7\n2|8"),
        ("'@y=8/*.parquet'", "2|8"),
    ] {
        let table = outcome(&[], &format!("{files}; FROM {from}")).0;
        assert_eq!(table.unwrap(), format!("a BIGINT, y BIGINT\n{want}"));
    }
}

#[test]
fn a_view_refuses_files_that_no_longer_fit_it() {
    let after = |kind: &str, query: &str| {
        let sql = format!(
            "COPY (SELECT 1 AS v) TO '@t.{kind}'; CREATE VIEW v AS FROM '@t.{kind}';
             COPY ({query}) TO '@t.{kind}'; FROM v"
        );
        outcome(&[], &sql).0
    };
    for kind in ["parquet", "arrow", "csv", "json"] {
        assert_eq!(
            after(kind, "SELECT 22::INT AS v, 3 AS w").unwrap(),
            "v BIGINT\n22"
        );
        assert_has(&after(kind, "SELECT 2.7 AS v").unwrap_err(), &["BIGINT"]);
        assert_has(
            &after(kind, "SELECT 22 AS w").unwrap_err(),
            &["no longer have the column v"],
        );
    }
}

#[test]
fn lists_of_either_length_are_united() {
    let sql = "COPY (SELECT [1] AS v) TO '@1.parquet';
        COPY (SELECT arrow_cast([2.5], 'LargeList(Float64)') AS v) TO '@2.parquet'; FROM '@*'";
    assert_eq!(outcome(&[], sql).0.unwrap(), "v DOUBLE[]\n[1.0]\n[2.5]");
}

#[test]
fn what_is_written_reads_back() {
    let pieces = [
        "a",
        "é",
        " ",
        "\"",
        ",",
        ";",
        "\n",
        "\r\n",
        "\t",
        "'",
        "\\",
        "NA",
        "0123456789012345678901234567890x",
    ];
    for (seed, name) in [
        "t.csv",
        "t.tsv.gz",
        "t.CSV.zst",
        "t.jsonl",
        "t.json.gz",
        "t.arrow",
    ]
    .into_iter()
    .enumerate()
    {
        let mut rng = Rng(seed as u64);
        let mut text = || match rng.below(7) {
            6 => "NULL".to_owned(),
            len => format!(
                "'{}'",
                join((0..len).map(|_| rng.pick(&pieces).replace('\'', "''")), "")
            ),
        };
        let rows = join(
            (0..300).map(|n| format!("(nullif({n} % 9, 0) / 7.0, {}, {})", text(), text())),
            ", ",
        );
        let table =
            format!("CREATE TABLE t AS FROM (VALUES {rows}, (NULL, NULL, NULL)) AS v(n, a, b)");
        let back = outcome(
            &[],
            &format!("{table}; COPY t TO '@{name}'; FROM '@{name}'"),
        );
        let (back, want) = (
            back.0.unwrap(),
            outcome(&[], &format!("{table}; FROM t")).0.unwrap(),
        );
        let differs = back.split('|').zip(want.split('|')).find(|(a, b)| a != b);
        assert_eq!((differs, back.len()), (None, want.len()), "{name}");
    }
}
