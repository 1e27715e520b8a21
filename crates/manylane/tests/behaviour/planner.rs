//! The order of joins, their estimates, the filters that their keys make, and the time that planning takes.

use manylane::{DeviceName, Session};
use manylane_common::join;
use manylane_gpu::testing::Folder;
use manylane_kernel::suite::Rng;

use crate::{assert_ran, block_on, checked, devices, lines, session, text};

/// A snowflake. Each table has a size of its own.
const TABLES: [(&str, &str); 5] = [
    (
        "sales",
        "SELECT value AS sale, nullif(value * 7 % 5000, 14) * 1000003 AS buyer, value % 400 AS item, \
         'shop ' || (value % 90) AS shop, value % 97 AS amount FROM range(60000)",
    ),
    (
        "buyers",
        "SELECT value * 1000003 AS buyer, value % 50 AS town, value % 3 AS grade FROM range(5000)",
    ),
    (
        "items",
        "SELECT value AS item, 'kind ' || (value % 20) AS kind FROM range(400)",
    ),
    (
        "shops",
        "SELECT 'shop ' || value AS shop, value % 30 AS floors FROM range(90)",
    ),
    (
        "towns",
        "SELECT value AS town, value % 25 AS land FROM range(50)",
    ),
];

const KEYS: &str = "sales.buyer = buyers.buyer AND sales.item = items.item AND sales.shop = shops.shop \
                    AND buyers.town = towns.town";

/// The tables in memory, or as views of Parquet files in `folder`.
async fn with_tables(device: DeviceName, folder: Option<&Folder>) -> Session {
    let session = session(device);
    for (name, rows) in TABLES {
        let sql = match folder.map(|it| it.path().join(format!("{name}.parquet"))) {
            Some(path) => format!(
                "COPY ({rows}) TO '{0}'; CREATE VIEW {name} AS FROM '{0}'",
                path.display()
            ),
            None => format!("CREATE TABLE {name} AS {rows}"),
        };
        session.sql(&sql).await.unwrap();
    }
    session
}

/// The sorted rows that DataFusion gives if it joins in the written order.
async fn as_written(folder: Option<&Folder>, queries: &[String]) -> Vec<Vec<String>> {
    let session = with_tables(DeviceName::CPU, folder).await;
    let settings = "SET manylane.device = 'off'; SET datafusion.optimizer.join_reordering = false; \
                    SET datafusion.optimizer.enable_dynamic_filter_pushdown = false";
    session.sql(settings).await.unwrap();
    let mut answers = Vec::new();
    for sql in queries {
        let mut rows = lines(&mut session.sql(sql).await.unwrap()).await.unwrap();
        rows.sort();
        answers.push(rows);
    }
    answers
}

async fn assert_as_written(queries: &[String]) {
    for folder in [None, Some(Folder::new())] {
        let answers = as_written(folder.as_ref(), queries).await;
        for device in devices() {
            let session = with_tables(device, folder.as_ref()).await;
            for (sql, answer) in queries.iter().zip(&answers) {
                let mut execution = session.sql(sql).await.unwrap();
                let mut rows = lines(&mut execution).await.unwrap();
                assert_ran(&execution, device, sql);
                rows.sort();
                assert_eq!(&rows, answer, "{sql}");
            }
        }
    }
}

/// Each operator that `EXPLAIN ANALYZE` has an estimate for, with that and its actual rows.
async fn estimates(session: &Session, sql: &str) -> Vec<(String, f64, f64)> {
    let plan = text(session, &format!("EXPLAIN ANALYZE {sql}")).await;
    let parse = |line: &str| {
        let (name, counts) = line.split_once(": estimated_rows=")?;
        let (estimated, actual) = counts.split_once(", actual_rows=")?;
        let name = name.split_whitespace().last()?.to_owned();
        Some((name, estimated.parse().ok()?, actual.parse().ok()?))
    };
    plan.lines().filter_map(parse).collect()
}

/// The rows that the largest scan of `sql` hands on.
async fn most_rows_scanned(session: &Session, sql: &str) -> f64 {
    let all = estimates(session, sql).await.into_iter();
    let scans = all.filter(|it| it.0 == "DataSourceExec");
    scans.map(|it| it.2).reduce(f64::max).unwrap()
}

#[test]
fn the_order_of_the_from_clause_does_not_matter() {
    block_on(async || {
        for folder in [None, Some(Folder::new())] {
            let session = with_tables(DeviceName::CPU, folder.as_ref()).await;
            let (mut rng, mut names, mut first) = (Rng(1), TABLES.map(|it| it.0), None);
            for _ in 0..12 {
                (1..names.len()).for_each(|end| names.swap(end, rng.below(end + 1)));
                let sql = format!(
                    "SELECT sum(amount) FROM {} WHERE {KEYS} AND land = 3 AND kind < 'kind 2' AND floors < 20",
                    names.join(", ")
                );
                let all = estimates(&session, &sql).await;
                let shape = Vec::from_iter(all.into_iter().map(|it| (it.0, it.1)));
                assert_eq!(first.get_or_insert(shape.clone()), &shape, "{sql}");
            }
        }
    });
}

#[test]
fn no_two_large_tables_meet_before_the_filter_that_makes_one_small() {
    block_on(async || {
        let session = with_tables(DeviceName::CPU, None).await;
        // As written, the first join would give 37 million rows.
        let sql = "SELECT count(*) FROM sales AS a JOIN sales AS b USING (amount) \
                   JOIN buyers ON a.buyer = buyers.buyer JOIN items ON b.item = items.item \
                   WHERE buyers.buyer = 7000021 AND items.item = 1";
        let all = estimates(&session, sql).await;
        assert!(all.iter().any(|it| it.0 == "FusedExec"), "{all:?}");
        session.sql("SET manylane.device = 'off'").await.unwrap();
        let all = estimates(&session, sql).await;
        assert!(all.iter().all(|it| it.2 <= 60000.0), "{all:?}");
    });
}

#[test]
fn a_long_series_is_not_built_on() {
    block_on(async || {
        let session = with_tables(DeviceName::CPU, None).await;
        for from in ["sales, range(9000000)", "range(9000000), sales"] {
            let plan = text(&session, &format!("EXPLAIN SELECT item, value FROM {from}")).await;
            let (_, sides) = plan.split_once("CrossJoinExec").unwrap();
            let built = sides.lines().find(|it| it.contains("partitions=")).unwrap();
            assert!(built.contains("DataSourceExec"), "{plan}");
        }
    });
}

#[test]
fn estimates_are_near_the_actual_rows_and_last_through_inserts() {
    block_on(async || {
        for folder in [None, Some(Folder::new())] {
            let session = with_tables(DeviceName::CPU, folder.as_ref()).await;
            let mut script = "CREATE TABLE grown AS FROM sales WHERE sale < 3000;".to_owned();
            for start in (3000..60000).step_by(3000) {
                script += &format!(
                    "INSERT INTO grown FROM sales WHERE sale BETWEEN {start} AND {start} + 2999;"
                );
            }
            session.sql(&script).await.unwrap();
            for table in ["sales", "grown"] {
                for rest in [
                    "WHERE amount < 10".to_owned(),
                    "WHERE shop LIKE '%7' AND item >= 200".to_owned(),
                    "JOIN items USING (item) WHERE kind = 'kind 3'".to_owned(),
                    format!(
                        "JOIN buyers USING (buyer) JOIN towns USING (town) WHERE land < 5 AND {table}.amount > 48"
                    ),
                ] {
                    let sql = format!("SELECT sale + 1 FROM {table} {rest}");
                    let (_, estimated, actual) = estimates(&session, &sql).await[0];
                    assert!(
                        (0.5..2.0).contains(&(estimated / actual)),
                        "{estimated} for {actual}: {sql}"
                    );
                }
            }
        }
    });
}

#[test]
fn any_mix_of_joins_gives_the_rows_of_the_written_order() {
    let mut rng = Rng(22);
    let mut query = || {
        let mut sql = "FROM sales".to_owned();
        let mut steps = vec![
            ("buyers", "sales.buyer = buyers.buyer", "grade > 0"),
            ("items", "sales.item = items.item", "items.kind < 'kind 13'"),
            ("shops", "sales.shop = shops.shop", "floors > 25"),
            ("towns", "buyers.town = towns.town", "land < 4"),
            (
                "items AS other",
                "other.item = towns.town",
                "other.item > amount",
            ),
        ];
        steps.swap(1, rng.below(3));
        let mut tests = vec![format!("sale % {} = 0", rng.pick(&[1, 3, 50]))];
        for (table, keys, test) in steps {
            let kind = rng.pick(&["INNER", "INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL"]);
            sql += &format!(" {kind} JOIN {table} ON {keys}");
            match rng.below(5) {
                0 | 1 => sql += &format!(" AND {test}"),
                2 => tests.push(format!("({test}) IS NOT FALSE")),
                3 => tests.push(test.to_owned()),
                _ => {}
            }
        }
        tests.push(
            rng.pick(&[
                "true",
                "EXISTS (SELECT 1 FROM towns AS t WHERE t.town = amount AND t.land <> grade)",
                "NOT EXISTS (SELECT 1 FROM shops AS s WHERE s.floors = land + 20)",
                "sales.item NOT IN (SELECT town * 3 FROM towns)",
                "(floors IN (SELECT land FROM towns) OR grade = 1)",
            ])
            .to_owned(),
        );
        let counts = "count(*), count(grade), count(items.kind), sum(floors), sum(land), sum(other.item), sum(amount)";
        format!("SELECT {counts} {sql} WHERE {}", tests.join(" AND "))
    };
    let queries = Vec::from_iter((0..16).map(|_| query()));
    block_on(async || assert_as_written(&queries).await);
}

#[test]
fn more_tables_than_one_search_takes_are_joined() {
    let chain = |count: usize| {
        let tables = join((0..count).map(|n| format!("towns AS t{n}")), ", ");
        let keys = join(
            (1..count).map(|n| format!("t{}.town = t{n}.town", n / 2)),
            " AND ",
        );
        format!("SELECT count(*), sum(t1.land) FROM {tables} WHERE {keys} AND t5.land < 7")
    };
    block_on(async || {
        let session = with_tables(DeviceName::CPU, None).await;
        for count in [12, 70] {
            assert_eq!(
                checked(&session, DeviceName::CPU, &chain(count)).await,
                ["14 42"]
            );
        }
    });
}

/// Each keeps under a tenth of the sales, which its scan can know only from the keys of a join.
const FILTERED_BY_KEYS: [&str; 6] = [
    "SELECT sum(amount) FROM sales JOIN items USING (item) WHERE kind = 'kind 3'",
    "SELECT sum(amount) FROM sales JOIN shops USING (shop) WHERE floors = 3",
    "SELECT sum(amount) FROM sales JOIN buyers USING (buyer) JOIN towns USING (town) WHERE land = 3",
    "SELECT sum(amount) FROM sales WHERE buyer IN (SELECT buyer FROM buyers WHERE town = 3)",
    "SELECT sum(total) FROM (SELECT item, sum(amount) AS total FROM sales GROUP BY 1) JOIN items USING (item) \
     WHERE kind = 'kind 3'",
    "SELECT sum(amount) FROM (SELECT item, amount FROM sales UNION ALL SELECT item, -2 * amount FROM sales) \
     JOIN items USING (item) WHERE kind = 'kind 3'",
];

#[test]
fn the_keys_of_a_join_filter_the_scans_below_it() {
    block_on(async || {
        assert_as_written(&FILTERED_BY_KEYS.map(str::to_owned)).await;
        let folder = Folder::new();
        let session = with_tables(DeviceName::CPU, Some(&folder)).await;
        for sql in FILTERED_BY_KEYS {
            let rows = most_rows_scanned(&session, sql).await;
            assert!(rows < 6000.0, "{rows}: {sql}");
        }
    });
}

#[test]
fn no_filter_of_keys_drops_a_row_that_the_answer_needs() {
    let few = "(SELECT * FROM items WHERE kind = 'kind 3') AS few";
    let queries = [
        format!("SELECT count(*), count(kind) FROM sales LEFT JOIN {few} USING (item)"),
        format!("SELECT count(*) FROM sales ANTI JOIN {few} USING (item)"),
        format!("SELECT sum(sale) FROM (FROM sales ORDER BY sale LIMIT 999) JOIN {few} USING (item)"),
        format!("SELECT sum(n) FROM (SELECT item, rank() OVER (ORDER BY sale) AS n FROM sales) JOIN {few} USING (item)"),
        format!(
            "SELECT sum(n) FROM (SELECT max(item) AS item, count(*) AS n FROM sales GROUP BY sale % 20) \
             JOIN {few} USING (item)"
        ),
        format!(
            "SELECT count(*), sum(n) FROM (SELECT coalesce(item, 3) AS item, count(*) AS n FROM sales \
             GROUP BY ROLLUP (sales.item)) JOIN {few} USING (item)"
        ),
        "SELECT count(*) FROM sales AS a JOIN (FROM sales WHERE sale < 5) AS b ON a.buyer IS NOT DISTINCT FROM b.buyer"
            .to_owned(),
    ];
    block_on(async || assert_as_written(&queries).await);
}

/// So many CTEs, of which each applies `step` to the one before.
fn chain(len: usize, step: &str, last: &str) -> String {
    let steps = (0..len).map(|n| format!("c{} AS ({})", n + 1, step.replace('#', &n.to_string())));
    format!(
        "WITH c0 AS (SELECT item AS x, kind AS s FROM items), {} {}",
        join(steps, ", "),
        last.replace('#', &len.to_string())
    )
}

#[test]
fn the_plan_of_chained_ctes_grows_as_their_text_does() {
    let case = "SELECT CASE WHEN x > # THEN x - 1 ELSE x + 1 END AS x FROM c#";
    let text_case = "SELECT CASE WHEN s = 'kind #' THEN upper(s) ELSE s END AS s FROM c#";
    block_on(async || {
        let folder = Folder::new();
        let session = with_tables(DeviceName::CPU, Some(&folder)).await;
        for (step, last) in [
            (case, "SELECT count(*) FROM c# WHERE x > 5"),
            (case, "SELECT x FROM c# ORDER BY x LIMIT 3"),
            (
                case,
                "SELECT count(*) FROM c# JOIN towns ON x = town WHERE land = 1",
            ),
            (&format!("{case} WHERE x <> #"), "SELECT sum(x) FROM c#"),
            (
                "SELECT x + 1 AS x FROM c# WHERE x > #",
                "SELECT sum(x) FROM c#",
            ),
            (
                "SELECT s, x FROM c# WHERE x <> # AND 100 / (x - #) < 50",
                "SELECT sum(x) FROM c#",
            ),
            (text_case, "SELECT count(*) FROM c# WHERE s LIKE 'K%'"),
        ] {
            let mut lens = Vec::new();
            for len in [10, 40] {
                let sql = chain(len, step, last);
                lens.push(text(&session, &format!("EXPLAIN {sql}")).await.len());
                assert!(!checked(&session, DeviceName::CPU, &sql).await.is_empty());
            }
            assert!(lens[1] < 8 * lens[0], "{lens:?}: {step}");
        }
    });
}

#[test]
fn a_wide_summary_is_that_of_each_column() {
    block_on(async || {
        let session = with_tables(DeviceName::CPU, None).await;
        let column = |n: usize| match n % 3 {
            0 => format!("nullif(item % 7, {}) AS c{n}", n % 5),
            1 => format!("kind || {n} AS c{n}"),
            _ => format!("DATE '2020-01-01' + CAST(item % {n} AS INT) AS c{n}"),
        };
        // Up to the count of distinct values. Means and quantiles depend on the order of rows.
        let summary = async |columns: String| {
            let all = text(&session, &format!("SUMMARIZE SELECT {columns} FROM items")).await;
            let ends = |line: &str| {
                let cells = Vec::from_iter(line.split(' '));
                [&cells[..5], &cells[cells.len() - 2..]].concat().join(" ")
            };
            Vec::from_iter(all.lines().map(ends))
        };
        let wide = summary(join((0..37).map(column), ", ")).await;
        assert_eq!(wide.len(), 37);
        for (n, line) in wide.into_iter().enumerate() {
            assert_eq!(summary(column(n)).await, [line]);
        }
        // Only the last few have no mean.
        let numbers = join((0..16).map(|n| format!("item + {n} AS c{n}")), ", ");
        assert_eq!(summary(format!("{numbers}, kind")).await.len(), 17);
        let failing = join((0..37).map(|n| format!("1 / (item - {n}) AS c{n}")), ", ");
        let error = session
            .sql(&format!("SUMMARIZE SELECT {failing} FROM items"))
            .await;
        assert!(error.err().unwrap().to_string().contains("zero"));
    });
}
