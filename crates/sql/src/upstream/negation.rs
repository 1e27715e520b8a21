//! Keeps `-n` arithmetic beside bit operations.
//!
//! DataFusion 55's simplifier reads it as the bitwise NOT: `n & -n` becomes 0, and `-(a & b)`
//! becomes `-a | -b`. It leaves `0 - n` alone (<https://github.com/apache/datafusion/issues/24665>).
//! This can go when `datafusion_still_takes_negation_for_bitwise_not` fails.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, lit};
use datafusion::optimizer::AnalyzerRule;

use crate::rewrite::keeping_names;

/// Writes each integer `-n` as `0 - n` in a plan that has a bit operation.
///
/// It takes the whole plan, since merging two projections can bring the two together. Other plans
/// keep `-n`, which Parquet pruning understands.
#[derive(Debug)]
pub struct ArithmeticNegation;

impl AnalyzerRule for ArithmeticNegation {
    fn name(&self) -> &str {
        "arithmetic_negation"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        protect_negation(plan)
    }
}

/// Applies [`ArithmeticNegation`] to `plan`. `PREPARE` needs that done beforehand, since it simplifies without
/// analysing.
pub fn protect_negation(plan: LogicalPlan) -> Result<LogicalPlan> {
    let search = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            Ok(match expr.exists(|part| Ok(is_bitwise(part)))? {
                true => TreeNodeRecursion::Stop,
                false => TreeNodeRecursion::Continue,
            })
        })
    })?;
    if search != TreeNodeRecursion::Stop {
        return Ok(plan);
    }
    let rewritten = plan.transform_up_with_subqueries(|node| {
        let schema = merge_schema(&node.inputs());
        keeping_names(node, |expr| protect_expr(expr, &schema))
    })?;
    Ok(rewritten.data)
}

/// `expr`, with each integer `-n` as `0 - n`.
pub(crate) fn protect_expr(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_up(|part| subtract_from_zero(part, schema))
}

fn is_bitwise(expr: &Expr) -> bool {
    use Operator::{BitwiseAnd, BitwiseOr, BitwiseXor};
    matches!(expr, Expr::BinaryExpr(binary) if matches!(binary.op, BitwiseAnd | BitwiseOr | BitwiseXor))
}

fn subtract_from_zero(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let Expr::Negative(operand) = expr else {
        return Ok(Transformed::no(expr));
    };
    Ok(match operand.get_type(schema) {
        Ok(kind) if kind.is_signed_integer() => {
            Transformed::yes(lit(ScalarValue::new_zero(&kind)?) - *operand)
        }
        _ => Transformed::no(Expr::Negative(operand)),
    })
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use crate::upstream::testing::first_row;

    #[tokio::test]
    async fn datafusion_still_takes_negation_for_bitwise_not() {
        let sql = "SELECT value & -value, -(value & 6) FROM generate_series(12, 12)";
        let row = first_row(&SessionContext::new(), sql).await.unwrap();
        assert_ne!(
            row, "4 -4",
            "DataFusion has mended this: remove this module"
        );
    }
}
