//! What a context with corrections answers, in DataFusion's own dialect, where stock DataFusion is wrong.

use datafusion::prelude::SessionContext;

use crate::install_corrections;
use crate::upstream::testing::first_row;

/// Each query with PostgreSQL's answer.
const CASES: [(&str, &str); 7] = [
    ("SELECT INTERVAL '36 hours' > INTERVAL '1 day'", "true"),
    (
        "SELECT extract(hour FROM DATE '2024-03-01' + INTERVAL '6 hours')",
        "6",
    ),
    (
        "SELECT CAST(TIMESTAMP '9999-12-31 10:05' AS TEXT)",
        "9999-12-31 10:05:00",
    ),
    ("SELECT to_char(DATE '2024-03-01', 'YYYY-MM')", "2024-03"),
    (
        "SELECT extract(second FROM TIMESTAMP '2024-03-01 00:00:01.5')",
        "1.5",
    ),
    (
        "SELECT extract(hour FROM TIMESTAMPTZ '2025-07-01 02:30:00Z' AT TIME ZONE 'America/Chicago')",
        "21",
    ),
    (
        "SELECT CAST(TIMESTAMP '2024-03-10 02:30:00' AT TIME ZONE 'America/New_York' AS TIMESTAMPTZ)",
        "2024-03-10T07:30:00Z",
    ),
];

#[tokio::test]
async fn corrections_give_postgresqls_answers() {
    let context = SessionContext::new();
    install_corrections(&mut context.state_ref().write()).unwrap();
    for (sql, answer) in CASES {
        assert_eq!(first_row(&context, sql).await.unwrap(), answer, "{sql}");
    }
}

#[tokio::test]
async fn datafusion_still_gives_other_answers() {
    for (sql, answer) in CASES {
        let row = first_row(&SessionContext::new(), sql).await.ok();
        assert_ne!(
            row.as_deref(),
            Some(answer),
            "DataFusion has mended {sql}: its correction may go"
        );
    }
}
