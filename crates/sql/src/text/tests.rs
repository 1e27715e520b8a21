//! Each fault that is corrected here or in `functions`, on stock DataFusion and with the corrections.

use datafusion::arrow::util::display::array_value_to_string;
use datafusion::execution::SessionStateBuilder;
use datafusion::functions::expr_fn::upper;
use datafusion::prelude::{DataFrame, SessionContext, lit};

use crate::install_corrections;

/// A query without its `SELECT`, and PostgreSQL's answer.
const FAULTS: [(&str, &str); 19] = [
    ("'inv-01' SIMILAR TO '(inv|po)-%'", "true"),
    ("'a%' LIKE 'a#%' ESCAPE '#'", "true"),
    ("'ς' ILIKE 'Σ'", "false"),
    ("'é' ~ '[[:alpha:]]'", "true"),
    ("regexp_replace('abcd', 'ab|abc', '$1')", "$1d"),
    ("upper('ﬁ')", "ﬁ"),
    ("concat('a', true)", "at"),
    ("split_part('aaa', 'aa', -1)", "a"),
    ("to_hex((-1)::INT)", "ffffffff"),
    ("encode('a', 'base64')", "YQ=="),
    ("length('\\xc3a9'::BYTEA)", "2"),
    ("1::DOUBLE::TEXT", "1"),
    ("[1, 2]::TEXT", "{1,2}"),
    ("[1, 2][-1] IS NULL", "true"),
    ("array_remove([1, 2, 1], 1)", "[2]"),
    ("[1, NULL] < [1, 2]", "false"),
    ("[1, NULL] @> [NULL::INT]", "false"),
    ("lag(1, NULL) OVER () IS NULL", "true"),
    (
        "bit_xor(x) OVER (ORDER BY i ROWS CURRENT ROW) IS NULL \
         FROM (VALUES (1, 1), (2, NULL)) AS t(i, x) ORDER BY i DESC",
        "true",
    ),
];

fn corrected() -> SessionContext {
    let mut state = SessionStateBuilder::new().with_default_features().build();
    install_corrections(&mut state).unwrap();
    SessionContext::new_with_state(state)
}

async fn first_value(frame: DataFrame) -> Option<String> {
    array_value_to_string(frame.collect().await.ok()?[0].column(0), 0).ok()
}

async fn answer(context: &SessionContext, query: &str) -> Option<String> {
    first_value(context.sql(&format!("SELECT {query}")).await.ok()?).await
}

#[tokio::test]
async fn datafusion_still_has_each_fault() {
    for (query, right) in FAULTS {
        let stock = answer(&SessionContext::new(), query).await;
        assert_ne!(
            stock.as_deref(),
            Some(right),
            "DataFusion has mended {query}"
        );
    }
}

#[tokio::test]
async fn the_corrections_need_no_change_of_dialect() {
    let context = corrected();
    for (query, right) in FAULTS {
        assert_eq!(
            answer(&context, query).await.as_deref(),
            Some(right),
            "{query}"
        );
    }
}

#[tokio::test]
async fn the_dataframe_api_calls_the_corrected_functions() {
    let frame = corrected().read_empty().unwrap();
    let frame = frame.select([upper(lit("aß"))]).unwrap();
    assert_eq!(first_value(frame).await.unwrap(), "Aß");
}
