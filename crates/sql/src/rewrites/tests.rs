//! Each fault, on plain DataFusion and with the corrections. The right answers are PostgreSQL's.

use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::Result;
use datafusion::prelude::{SessionConfig, SessionContext};

use crate::install_corrections;

const TABLES: &str = "
    CREATE TABLE a (id INT, v INT) AS VALUES (1, 10), (2, 20), (3, 30), (5, 1), (NULL, NULL);
    CREATE TABLE b (id INT, v INT, w INT)
        AS VALUES (1, 10, 0), (2, 25, 0), (4, 40, 0), (1, 7, 2), (1, 3, 1), (NULL, NULL, NULL)";

/// The first column of the last statement of `script`.
async fn answer(script: &str, corrects: bool) -> Result<String> {
    let context = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
    if corrects {
        install_corrections(&mut context.state_ref().write())?;
    }
    let mut values = Vec::new();
    for sql in TABLES.split(';').chain(script.split(';')) {
        values.clear();
        for batch in context.sql(sql).await?.collect().await? {
            for row in 0..batch.num_rows() {
                values.push(array_value_to_string(batch.column(0), row)?);
            }
        }
    }
    Ok(values.join(" "))
}

async fn assert_corrected(cases: &[(&str, &str)]) {
    for &(script, right) in cases {
        assert_eq!(answer(script, true).await.unwrap(), right, "{script}");
        let plain = answer(script, false).await.ok();
        assert_ne!(
            plain.as_deref(),
            Some(right),
            "DataFusion has mended this: {script}"
        );
    }
}

#[tokio::test]
async fn simplification() {
    assert_corrected(&[
        ("SELECT value & -value FROM generate_series(12, 12)", "4"),
        (
            "SELECT count(*) FROM a WHERE id NOT IN (1, 2, 3, 4) OR id NOT IN (5, 6, 7, 8)",
            "4",
        ),
        ("SELECT count(CAST(v AS TEXT) ~ '.*') FROM a", "4"),
        (
            "SELECT count(CASE WHEN w <> 0 THEN v / w > 1 END) FROM b",
            "2",
        ),
        (
            "SELECT sum(v / w) FILTER (WHERE w <> 0) FROM b GROUP BY id HAVING id = 1",
            "6",
        ),
        (
            "PREPARE p(BIGINT) AS SELECT (value + $1) & -(value + $1) FROM range(1); EXECUTE p(12)",
            "4",
        ),
    ])
    .await;
}

#[tokio::test]
async fn casts() {
    assert_corrected(&[(
        "CREATE TABLE p (d DECIMAL(9, 2)) AS VALUES ('4.21'), ('4.20');
         SELECT count(*) FROM p WHERE CAST(d AS DECIMAL(9, 1)) = CAST('4.2' AS DECIMAL(9, 1))",
        "2",
    )])
    .await;
}

#[tokio::test]
async fn filters() {
    assert_corrected(&[
        (
            "SELECT count(*) FROM a HAVING (SELECT max(v) FROM b) < 0",
            "",
        ),
        (
            "SELECT count(*) FROM (SELECT random() < 0.5 AS k FROM range(999) GROUP BY 1) WHERE k",
            "1",
        ),
    ])
    .await;
}

#[tokio::test]
async fn joins() {
    assert_corrected(&[
        (
            "SELECT count(*) FROM a CROSS JOIN b JOIN a c ON a.v + b.w = c.v AND a.id = c.id",
            "12",
        ),
        (
            "SELECT count(*) FROM a JOIN b ON (a.id IS NOT DISTINCT FROM b.id) WHERE a.v = b.v",
            "1",
        ),
    ])
    .await;
}

#[tokio::test]
async fn dependencies() {
    assert_corrected(&[(
        "SELECT v FROM (SELECT id AS k FROM a GROUP BY id) JOIN b ON k = b.id GROUP BY k, v ORDER BY k, v",
        "3 7 10 25",
    )])
    .await;
}

#[tokio::test]
async fn projections() {
    assert_corrected(&[(
        "SELECT x + 1 AS x FROM (SELECT x + 1 AS x FROM (SELECT value AS x FROM range(1)))",
        "2",
    )])
    .await;
}

#[tokio::test]
async fn changes() {
    assert_corrected(&[
        ("DELETE FROM a WHERE 1 = 0", "0"),
        ("DELETE FROM a WHERE id + 1 BETWEEN 1 AND 3", "2"),
        (
            "UPDATE b SET v = (id + 1) * 2, w = id + 1; SELECT sum(w) FROM b",
            "14",
        ),
    ])
    .await;
}
