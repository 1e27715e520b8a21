//! Statements at and past the limits of nesting and size.

use std::sync::Arc;

use datafusion::physical_expr::expressions::{NegativeExpr, col};
use datafusion::physical_plan::projection::ProjectionExec;
use manylane::{DeviceName, FusedExec, MAX_NESTING, message, statements};
use manylane_common::{ExprRef, Plan};
use manylane_engine::{Settings, fuse_operator};

use crate::{block_on, checked, options, session, text};

fn chain(terms: usize) -> String {
    format!(
        "SELECT value{} AS n FROM range(2, 3)",
        " + value".repeat(terms - 1)
    )
}

/// On the test's own small stack.
#[test]
fn nesting_past_the_limit_is_refused() {
    for count in [MAX_NESTING + 1, 40_000, 300_000] {
        let shapes = [
            chain(count),
            chain(count) + " +",
            format!("SELECT {}1{}", "(".repeat(count), ")".repeat(count)),
            format!("SELECT {}1{}", "abs(".repeat(count), ")".repeat(count)),
            format!("SELECT 1{}", "::int".repeat(count)),
            format!("SELECT 1, 2{}", " UNION ALL SELECT 1, 2".repeat(count)),
            format!(
                "EXPLAIN COPY (SELECT 1{}) TO 'x.csv'",
                " + f(1, 2)".repeat(count)
            ),
            format!("{}SELECT 1", "EXPLAIN ".repeat(count)),
        ];
        for sql in shapes {
            let error = message(&statements(&sql).next().unwrap().err().unwrap());
            let named = ["1000 levels", "200000 tokens", "syntax error"]
                .iter()
                .any(|e| error.contains(e));
            assert!(named, "{}: {error}", &sql[..40]);
        }
    }
}

#[test]
fn long_flat_statements_are_not_refused() {
    let rows = format!("VALUES (0, 0){}", ", (1, 2)".repeat(100_000));
    let arms = format!("SELECT CASE {} END", "WHEN x = 1 THEN 2 ".repeat(5000));
    assert!(statements(&format!("{rows}; {arms}")).all(|statement| statement.is_ok()));
}

#[test]
fn subqueries_that_double_at_each_level_are_refused_past_a_limit() {
    let nested = |levels| {
        (0..levels).fold("SELECT a FROM t".to_owned(), |inner, _| {
            format!("SELECT a FROM t WHERE b = 7 OR b NOT IN ({inner})")
        })
    };
    block_on(async || {
        let session = session(DeviceName::CPU);
        let table = "CREATE TABLE t(a INT, b INT) AS VALUES (1, 2), (2, NULL), (3, 4)";
        session.sql(table).await.unwrap();
        assert_eq!(
            checked(&session, DeviceName::CPU, &nested(3)).await,
            ["1", "3"]
        );
        for levels in [8, 14] {
            let error = message(&session.sql(&nested(levels)).await.err().unwrap());
            assert!(error.contains("nested too deeply"), "{error}");
        }
    });
}

#[test]
fn deep_expressions_are_fused_or_left_with_a_reason() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        assert_eq!(
            checked(&session, DeviceName::CPU, &chain(256)).await,
            ["512"]
        );
        assert_eq!(text(&session, &chain(MAX_NESTING - 1)).await, "1998");
        let plan = text(&session, &format!("EXPLAIN {}", chain(257))).await;
        assert!(
            plan.contains("not fused: it nests more than 256 levels deep"),
            "{plan}"
        );
    });
}

#[test]
fn the_deepest_fused_expression_lowers_on_a_small_stack() {
    let input = block_on(async || {
        let execution = session(DeviceName::CPU)
            .sql("SELECT * FROM range(3)")
            .await
            .unwrap();
        execution.plan().unwrap().clone()
    });
    let value = col("value", &input.schema()).unwrap();
    let expr = (1..256).fold(value, |expr, _| {
        Arc::new(NegativeExpr::new(expr)) as ExprRef
    });
    let node: Plan = Arc::new(ProjectionExec::try_new([(expr, "n".to_owned())], input).unwrap());
    let placement = Settings::new(&options(DeviceName::CPU))
        .unwrap()
        .placement(&Default::default());
    assert!(
        fuse_operator(&node, &placement, 1)
            .unwrap()
            .is::<FusedExec>()
    );
}

#[test]
fn a_kernel_too_large_is_left_with_a_reason() {
    let items: Vec<String> = (0..50)
        .map(|n| format!("{n}{}", " * value".repeat(100)))
        .collect();
    let sql = format!("EXPLAIN SELECT {} FROM range(3)", items.join(", "));
    let plan = block_on(async || text(&session(DeviceName::CPU), &sql).await);
    assert!(plan.contains("not fused: it needs more than 4096 instructions"));
}

#[test]
fn a_mistake_does_not_hide_the_statements_before_it() {
    let parsed = |script| {
        statements(script)
            .map(|statement| statement.is_ok())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        parsed("\u{feff}SELECT ';';;\r\n-- a; comment\r\nSELECT 2;\r\n"),
        [true, true]
    );
    assert_eq!(
        parsed("SELECT 1; SELEC 2; SELECT 'open"),
        [true, false, false]
    );
    assert_eq!(parsed(" /* ; */ "), [false; 0]);
}
