//! TPC-H and the built-in workloads, on a scheduler and two executors: one on the CPU and one on OpenCL. The client
//! checks each answer against a session without kernels in its own process. The other tests are in `python/tests/cluster`.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use manylane::{Options, Session, workloads};
use tpchgen::csv::{
    CustomerCsv, LineItemCsv, NationCsv, OrderCsv, PartCsv, PartSuppCsv, RegionCsv, SupplierCsv,
};
use tpchgen::generators as rows;

const SCALE: f64 = 0.01;

/// Of each table, so that every executor has some.
const FILES: i32 = 4;

/// For each query in turn, with `|` between. They are those that TPC-H validates with, except where the small scale
/// would leave no row.
const PARAMETERS: [&str; 22] = [
    "90",
    "15|BRASS|EUROPE",
    "BUILDING|1995-03-15",
    "1993-07-01",
    "ASIA|1994-01-01",
    "1994-01-01|0.06|24",
    "FRANCE|GERMANY",
    "BRAZIL|AMERICA|ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY|0.0001",
    "MAIL|SHIP|1994-01-01",
    "special|requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9",
    "Brand#23|MED BAG",
    "250",
    "Brand#12|Brand#23|Brand#34|1|10|20",
    "forest|1994-01-01|CANADA",
    "SAUDI ARABIA",
    "13|31|23|29|30|18|17",
];

fn second_device() -> &'static str {
    let is_required =
        std::env::var("MANYLANE_TEST_REQUIRE").is_ok_and(|names| names.contains("opencl"));
    match Session::new(Options::default().with_devices("opencl".parse().unwrap())) {
        Ok(_) => "opencl:0",
        Err(error) if is_required => panic!("{error}"),
        Err(_) => {
            eprintln!("there is no OpenCL, so both executors use the CPU");
            "cpu"
        }
    }
}

/// Runs `setup` and `queries`. Each query must give rows and run kernels, and in all both executors must.
fn check(folder: &Path, setup: &str, queries: &[String]) {
    let device = second_device();
    let run = |flags: &[&str], script: &str| {
        std::fs::write(folder.join("script.sql"), script).unwrap();
        let ended = Command::new(env!("CARGO_BIN_EXE_manylane-cluster"))
            .args([
                "local",
                "--executor-device=cpu",
                "--executor-device",
                device,
                "--threads=1",
                "--device=cpu",
            ])
            .args(["--format=json", "--file=script.sql"])
            .args(flags)
            .current_dir(folder)
            .output()
            .unwrap();
        let [out, err] =
            [ended.stdout, ended.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(ended.status.success(), "{err}");
        (out, err)
    };
    run(&[], setup);
    let tables = std::fs::read_dir(folder.join("tables"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let views = tables.map(|name| format!("CREATE VIEW {0} AS FROM 'tables/{0}';", name.display()));
    let (out, err) = run(
        &["--verify", "--timing"],
        &(String::from_iter(views) + &queries.join(";")),
    );
    assert!(!out.contains("[]") && !out.contains("null"), "{out}");
    let times: Vec<&str> = err
        .lines()
        .filter(|line| line.contains("(kernels on"))
        .collect();
    assert_eq!(times.len(), queries.len(), "{err}");
    let is_shared = |line: &&&str| {
        line.matches(" at 127.0.0.1:").count() == 2 && line.contains(&format!("{device} at"))
    };
    assert!(
        times.iter().filter(is_shared).count() * 2 > queries.len(),
        "{err}"
    );
}

#[test]
fn tpch() {
    let (folder, mut setup) = (tempfile::tempdir().unwrap(), String::new());
    macro_rules! table {
        ($name:literal, $rows:ident, $csv:ident, $files:expr, $money:expr) => {
            std::fs::create_dir(folder.path().join($name)).unwrap();
            for file in 1..=$files {
                let mut text = format!("{}\n", $csv::header());
                for row in rows::$rows::new(SCALE, file, $files).iter() {
                    writeln!(text, "{}", $csv::new(row)).unwrap();
                }
                std::fs::write(folder.path().join(format!("{}/{file}.csv", $name)), text).unwrap();
            }
            let types = $money
                .split_whitespace()
                .map(|column| format!("'{column}': 'DECIMAL(15, 2)'"));
            let types = Vec::from_iter(types).join(", ");
            let types = if types.is_empty() {
                types
            } else {
                format!(", types => {{{types}}}")
            };
            write!(
                setup,
                "COPY (FROM read_csv('{0}'{types})) TO 'tables/{0}/' (FORMAT parquet);",
                $name
            )
            .unwrap();
        };
    }
    table!("region", RegionGenerator, RegionCsv, 1, "");
    table!("nation", NationGenerator, NationCsv, 1, "");
    table!("part", PartGenerator, PartCsv, FILES, "p_retailprice");
    table!(
        "supplier",
        SupplierGenerator,
        SupplierCsv,
        FILES,
        "s_acctbal"
    );
    table!(
        "partsupp",
        PartSuppGenerator,
        PartSuppCsv,
        FILES,
        "ps_supplycost"
    );
    table!(
        "customer",
        CustomerGenerator,
        CustomerCsv,
        FILES,
        "c_acctbal"
    );
    table!("orders", OrderGenerator, OrderCsv, FILES, "o_totalprice");
    table!(
        "lineitem",
        LineItemGenerator,
        LineItemCsv,
        FILES,
        "l_quantity l_extendedprice l_discount l_tax"
    );
    let query = |(number, parameters): (i32, &str)| {
        let template = tpchgen::q_and_a::queries::query(number).unwrap();
        let parameters = Vec::from_iter(parameters.split('|'));
        let fill = |sql: String, (index, value): (usize, &&str)| {
            sql.replace(&format!(":{}", index + 1), value)
        };
        let sql = parameters
            .iter()
            .enumerate()
            .rfold(template.to_owned(), fill);
        sql.replace(":s", "").replace("day (3)", "day")
    };
    check(
        folder.path(),
        &setup,
        &Vec::from_iter((1..).zip(PARAMETERS).map(query)),
    );
}

#[test]
fn the_core_workloads() {
    let (folder, mut setup, mut queries) =
        (tempfile::tempdir().unwrap(), String::new(), Vec::new());
    for name in ["vecadd", "disc", "leibniz", "haversine", "rollup"] {
        let workload = workloads::named(name).unwrap();
        setup += &workload.setup(40_000, folder.path());
        queries.push(workload.query(2_000_000, folder.path()));
    }
    for table in ["points", "trips", "metrics"] {
        write!(setup, "COPY {table} TO 'tables/{table}/' (FORMAT parquet);").unwrap();
    }
    let score = "1 / (1 + exp(4 * sqrt((lat1 - 40.75)^2 + (lon1 + 73.98)^2) - ln(1 + abs(fare))))";
    queries.push(format!(
        "SELECT avg(score), max(score) FROM (SELECT {score} AS score FROM trips)"
    ));
    check(folder.path(), &setup, &queries);
}
