//! What a context with corrections answers where stock DataFusion is wrong.

use datafusion::arrow::util::display::array_value_to_string;
use datafusion::prelude::{DataFrame, SessionContext};

use crate::install_corrections;

async fn context(is_corrected: bool) -> SessionContext {
    let context = SessionContext::new();
    if is_corrected {
        install_corrections(&mut context.state_ref().write()).unwrap();
    }
    for table in [
        "CREATE TABLE l(a BIGINT) AS VALUES (1), (1), (1), (2), (NULL), (NULL)",
        "CREATE TABLE r(b BIGINT) AS VALUES (1), (3), (NULL)",
    ] {
        context.sql(table).await.unwrap();
    }
    context
}

/// The first column's values, sorted, with `-` for NULL.
async fn values(frame: DataFrame) -> String {
    let mut values = Vec::new();
    for batch in frame.collect().await.unwrap() {
        for row in 0..batch.num_rows() {
            let value = array_value_to_string(batch.column(0), row).unwrap();
            values.push(if value.is_empty() {
                "-".to_owned()
            } else {
                value
            });
        }
    }
    values.sort();
    values.join(" ")
}

const FAULTS: [(&str, &str); 4] = [
    ("SELECT a FROM l EXCEPT ALL SELECT b FROM r", "- 1 1 2"),
    ("SELECT a FROM l INTERSECT ALL SELECT b FROM r", "- 1"),
    (
        "SELECT a FROM l WHERE a = 1 OR a NOT IN (SELECT b FROM r)",
        "1 1 1",
    ),
    (
        "SELECT a FROM l WHERE EXISTS (SELECT count(*) FROM r WHERE b = a)",
        "- - 1 1 1 2",
    ),
];

#[tokio::test]
async fn datafusion_still_has_the_faults_that_we_correct() {
    let (stock, corrected) = (context(false).await, context(true).await);
    for (sql, right) in FAULTS {
        assert_eq!(
            values(corrected.sql(sql).await.unwrap()).await,
            right,
            "{sql}"
        );
        let answer = values(stock.sql(sql).await.unwrap()).await;
        assert_ne!(answer, right, "DataFusion has mended {sql}");
    }
}

#[tokio::test]
async fn data_frames_count_copies() {
    let context = context(true).await;
    let (l, r) = (
        context.table("l").await.unwrap(),
        context.table("r").await.unwrap(),
    );
    assert_eq!(
        values(l.clone().except(r.clone()).unwrap()).await,
        "- 1 1 2"
    );
    assert_eq!(values(l.clone().intersect(r.clone()).unwrap()).await, "- 1");
    assert_eq!(values(l.except_distinct(r).unwrap()).await, "2");
}

#[tokio::test]
async fn an_optimised_plan_keeps_its_answer_when_analysed_again() {
    let context = context(true).await;
    let semi_join = (
        "SELECT a FROM l LEFT SEMI JOIN r ON a IS NOT DISTINCT FROM b",
        "- - 1 1 1",
    );
    for (sql, right) in FAULTS.into_iter().chain([semi_join]) {
        let plan = context
            .sql(sql)
            .await
            .unwrap()
            .into_optimized_plan()
            .unwrap();
        assert_eq!(
            values(DataFrame::new(context.state(), plan)).await,
            right,
            "{sql}"
        );
    }
}
