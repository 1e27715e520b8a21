//! Quick tests of the crate's interface, on syntax trees. The behaviour tests of `manylane` go deeper.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, ScalarValue};
use datafusion::sql::sqlparser::ast::{Ident, ObjectName};

use super::*;

fn parse(sql: &str) -> Result<Statement> {
    statements(sql).next().expect("there is a statement")
}

/// `sql`, once it is bound to two tables `a` and `b`.
fn bound(sql: &str) -> Result<String> {
    let table = |(name, columns): (&str, &[&str])| {
        let fields = columns
            .iter()
            .map(|&name| Field::new(name, DataType::Int64, true));
        let schema = Schema::new(fields.collect::<Vec<_>>());
        (ObjectName::from(Ident::new(name)), Arc::new(schema))
    };
    let tables = [
        table(("a", &["id", "Price"])),
        table(("b", &["id", "Ab", "AB"])),
    ];
    let mut tree = parse(sql)?.tree;
    bind_names(&mut tree, &HashMap::from(tables))?;
    Ok(tree.to_string())
}

/// `sql`, with `values` for `$1`, `$2` and so on.
fn with_parameters(sql: &str, values: &[ScalarValue]) -> Result<String> {
    let names = (1..).map(|number: usize| number.to_string());
    let parameters: Parameters = names.zip(values.iter().cloned()).collect();
    let mut script = [parse(sql)?];
    parameters.bind(&mut script)?;
    Ok(script[0].tree.to_string())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, reason: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(reason), "{error}");
}

#[test]
fn each_statement_of_a_script_is_parsed_on_its_own() {
    let script = statements("SELECT ';';; SELEC 2; SELECT 3");
    let are_valid: Vec<_> = script.map(|statement| statement.is_ok()).collect();
    assert_eq!(are_valid, [true, false, true]);
}

#[test]
fn a_query_may_start_with_from() -> Result<()> {
    assert_eq!(parse("FROM t")?.tree.to_string(), "SELECT * FROM t");
    assert_eq!(
        parse("FROM t WHERE x>-1")?.tree.to_string(),
        "SELECT * FROM t WHERE x > -1"
    );
    Ok(())
}

#[test]
fn describe_reports_on_a_query() -> Result<()> {
    let statement = parse("DESCRIBE t")?;
    assert_eq!(statement.report, Some(ReportKind::Describe));
    assert_eq!(statement.tree.to_string(), "SELECT * FROM t");
    Ok(())
}

#[test]
fn deep_nesting_is_refused() {
    let sql = format!("SELECT 1{}", " + 1".repeat(MAX_NESTING));
    assert_refused(parse(&sql), "nests more than");
}

#[test]
fn a_name_without_quotes_matches_in_any_letter_case() -> Result<()> {
    assert_eq!(
        bound("SELECT price FROM a WHERE a.PRICE > 0")?,
        r#"SELECT "Price" FROM a WHERE a."Price" > 0"#
    );
    assert_eq!(
        bound(r#"SELECT "price" FROM a"#)?,
        r#"SELECT "price" FROM a"#
    );
    assert_refused(bound("SELECT ab FROM b"), r#"ab could be "Ab" or "AB""#);
    Ok(())
}

#[test]
fn a_using_key_comes_from_the_side_that_is_kept() -> Result<()> {
    assert_eq!(
        bound("SELECT id FROM a RIGHT JOIN b USING (id)")?,
        r#"SELECT b."id" FROM a RIGHT JOIN b ON a."id" = b."id""#
    );
    Ok(())
}

#[test]
fn a_parameter_becomes_a_literal() -> Result<()> {
    let values = ["it's".into(), 3_i64.into()];
    assert_eq!(
        with_parameters("SELECT $1 FROM t LIMIT $2", &values)?,
        r#"SELECT 'it''s' AS "$1" FROM t LIMIT 3"#
    );
    Ok(())
}

#[test]
fn parameters_and_values_must_match() {
    assert_refused(
        with_parameters("SELECT $1", &[]),
        "no value is given for $1",
    );
    assert_refused(
        with_parameters("SELECT 1", &[1_i64.into()]),
        "a value is given for $1",
    );
}
