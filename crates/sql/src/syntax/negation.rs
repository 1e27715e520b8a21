//! The minus before an unsigned integer, such as a rank, or before a difference of timestamps. DataFusion refuses both.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, DataFusionError, Result};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{ExprSchemable, cast};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator, Value, VisitorMut};
use manylane_functions::time::INTERVAL;

use super::dialect::visit_statement;

/// The binary operator that stands for a minus, since only those come to a planner. Its left operand is NULL.
const NEGATE: &str = "negate";

pub(super) fn is_refused_minus(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::Plan(why) if why.starts_with("Unary operator '-'"))
}

/// Hands each minus of `statement` to [`PlanNegation`], and returns whether there was one.
pub(crate) fn spell_negations(statement: &mut Statement) -> bool {
    let mut speller = Speller { has_changed: false };
    let ControlFlow::Continue(()) = visit_statement(statement, &mut speller);
    speller.has_changed
}

struct Speller {
    has_changed: bool,
}

impl VisitorMut for Speller {
    type Break = Infallible;

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        if let Expr::UnaryOp {
            op: UnaryOperator::Minus,
            expr: operand,
        } = expr
            && !matches!(**operand, Expr::Value(_))
        {
            let null = || Box::new(Expr::value(Value::Null));
            *expr = Expr::Nested(Box::new(Expr::BinaryOp {
                left: null(),
                op: BinaryOperator::PGCustomBinaryOperator(vec![NEGATE.to_owned()]),
                right: std::mem::replace(operand, null()),
            }));
            self.has_changed = true;
        }
        ControlFlow::Continue(())
    }
}

#[derive(Debug)]
pub(crate) struct PlanNegation;

impl ExprPlanner for PlanNegation {
    fn plan_binary_op(
        &self,
        raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        if !matches!(&raw.op, BinaryOperator::PGCustomBinaryOperator(name) if *name == [NEGATE]) {
            return Ok(PlannerResult::Original(raw));
        }
        Ok(PlannerResult::Planned(-match raw.right.get_type(schema)? {
            DataType::Duration(_) => cast(raw.right, INTERVAL),
            ty if ty.is_unsigned_integer() => cast(raw.right, DataType::Int64),
            _ => raw.right,
        }))
    }
}
