//! PostgreSQL's arrays, over Arrow's lists.
//!
//! | Module | Job |
//! |---|---|
//! | `lists` | Reads a column of lists, and compares their elements |
//! | `elements` | Subscripts, and the functions that measure, search and edit an array |
//! | `comparisons` | `ANY`, `ALL`, order and containment |
//! | `text` | Arrays as text, and casts of their elements |

pub(crate) mod comparisons;
mod elements;
mod lists;
pub(crate) mod text;

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::functions_nested::expr_fn::{array_concat, array_element};
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr,
};
use datafusion::logical_expr::{Expr, GetFieldAccess, cast};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::literal_text;
use crate::corrections::Corrections;
use crate::rewrite::data_type;
use comparisons::{CONTAINS, OVERLAPS};
use elements::{SLICE, SUBSCRIPT};
pub(crate) use lists::element_type;

pub(super) fn install(corrections: &mut Corrections) {
    corrections.expr_planners.push(Arc::new(ArrayPlanner));
    elements::install(corrections);
    comparisons::install(corrections);
    text::install(corrections);
}

#[derive(Debug)]
struct ArrayPlanner;

fn is_positive(expr: &Expr) -> bool {
    let number = expr.as_literal().map(|own| own.cast_to(&DataType::Int64));
    matches!(
        number,
        Some(Ok(datafusion::common::ScalarValue::Int64(Some(1..))))
    )
}

impl ExprPlanner for ArrayPlanner {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator as B;
        if !matches!(
            expr.op,
            B::StringConcat | B::AtArrow | B::ArrowAt | B::PGOverlap
        ) {
            return Ok(PlannerResult::Original(expr));
        }
        let types = [
            data_type(&expr.left, schema)?,
            data_type(&expr.right, schema)?,
        ];
        let Some(element) = types.iter().find_map(element_type) else {
            return Ok(PlannerResult::Original(expr));
        };
        // Beside an array, `NULL` and `'{1,2}'` are arrays too.
        let is_untyped = |side: &Expr, ty: &DataType| {
            ty.is_null() && side.as_literal().is_some()
                || literal_text(side).is_some_and(|text| text.trim_start().starts_with('{'))
        };
        let has_untyped = is_untyped(&expr.left, &types[0]) || is_untyped(&expr.right, &types[1]);
        if expr.op == B::StringConcat && !has_untyped {
            return Ok(PlannerResult::Original(expr));
        }
        let typed = |side: Expr, ty| match is_untyped(&side, ty) {
            true => cast(side, DataType::new_list(element.clone(), true)),
            false => side,
        };
        let (left, right) = (typed(expr.left, &types[0]), typed(expr.right, &types[1]));
        Ok(PlannerResult::Planned(match expr.op {
            B::StringConcat => array_concat(vec![left, right]),
            B::AtArrow => CONTAINS.call(vec![left, right]),
            B::ArrowAt => CONTAINS.call(vec![right, left]),
            _ => OVERLAPS.call(vec![left, right]),
        }))
    }

    /// DataFusion counts a negative subscript from the end, and takes that of an `array_agg` before `DISTINCT`.
    fn plan_field_access(
        &self,
        access: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        let ty = data_type(&access.expr, schema);
        if !ty.is_ok_and(|ty| element_type(&ty).is_some()) {
            return Ok(PlannerResult::Original(access));
        }
        let is_distinct =
            matches!(&access.expr, Expr::AggregateFunction(call) if call.params.distinct);
        Ok(PlannerResult::Planned(match access.field_access {
            GetFieldAccess::ListIndex { key } if !is_positive(&key) => {
                SUBSCRIPT.call(vec![access.expr, *key])
            }
            GetFieldAccess::ListIndex { key } if is_distinct => array_element(access.expr, *key),
            GetFieldAccess::ListRange {
                start,
                stop,
                stride,
            } if is_positive(&stride) => SLICE.call(vec![access.expr, *start, *stop, *stride]),
            _ => return Ok(PlannerResult::Original(access)),
        }))
    }
}
