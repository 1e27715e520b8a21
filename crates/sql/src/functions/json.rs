//! `json_extract`, `json_extract_string`, `->` and `->>`, over the functions of `datafusion-functions-json`.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ScalarUDF, lit};
use datafusion::sql::sqlparser::ast::BinaryOperator;
use datafusion_functions_json::udfs::{json_as_text_udf, json_get_json_udf};

use super::{FunctionMacro, is_textual, literal_text};

pub(super) fn all() -> Vec<ScalarUDF> {
    vec![extract(false), extract(true)]
}

fn extract(is_unquoted: bool) -> ScalarUDF {
    ScalarUDF::from(FunctionMacro {
        name: if is_unquoted {
            "json_extract_string"
        } else {
            "json_extract"
        },
        usage: "JSON text, a key or an index or a path such as '$.a[0]'",
        returns: |types| {
            matches!(types, [json, step] if is_textual(json) && (is_textual(step) || step.is_integer())).then_some(DataType::Utf8)
        },
        expand: match is_unquoted {
            true => |arguments, _| Ok(json_as_text_udf().call(with_steps(arguments)?)),
            false => |arguments, _| Ok(json_get_json_udf().call(with_steps(arguments)?)),
        },
    })
}

fn with_steps(mut arguments: Vec<Expr>) -> Result<Vec<Expr>> {
    if let Some(path) = literal_text(&arguments[1]).filter(|path| path.starts_with('$')) {
        let steps = steps(&path[1..]).ok_or_else(|| {
            plan_datafusion_err!(
                "'{path}' is no JSON path of keys and indices, as '$.a.\"b c\"[0]' is"
            )
        })?;
        arguments.splice(1.., steps);
    } else if let Some(pointer) = literal_text(&arguments[1]).filter(|path| path.starts_with('/')) {
        return plan_err!(
            "'{pointer}' is a JSON pointer; write a path such as '$.a[0]', or '$.\"/a\"' for a key"
        );
    }
    Ok(arguments)
}

fn steps(mut path: &str) -> Option<Vec<Expr>> {
    let mut steps = Vec::new();
    while !path.is_empty() {
        let key;
        if let Some(rest) = path.strip_prefix('[') {
            (key, path) = rest.split_once(']')?;
            steps.push(lit(key.trim_start_matches('#').parse::<i64>().ok()?));
            continue;
        }
        let rest = path.strip_prefix('.')?;
        (key, path) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => Some(rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len())))
                .filter(|(key, _)| !matches!(*key, "" | "*" | "**"))?,
        };
        steps.push(lit(key));
    }
    Some(steps)
}

/// The crate's own `->` gives a union, which no file can hold, and neither of its arrows takes a path.
#[derive(Debug)]
pub(super) struct JsonOperators;

impl ExprPlanner for JsonOperators {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        Ok(match expr.op {
            BinaryOperator::Arrow | BinaryOperator::LongArrow => {
                let function = extract(expr.op == BinaryOperator::LongArrow);
                PlannerResult::Planned(function.call(vec![expr.left, expr.right]))
            }
            _ => PlannerResult::Original(expr),
        })
    }
}
