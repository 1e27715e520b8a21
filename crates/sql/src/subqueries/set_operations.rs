//! `EXCEPT` and `INTERSECT`.
//!
//! DataFusion plans each as an anti or semi join on all columns, in which NULL equals NULL. That keeps the left side's
//! types, and under `ALL` it ignores how many copies of a row the sides have
//! (<https://github.com/apache/datafusion/issues/12956>). Here the sides get common types, and the nth copy on the
//! left has a match if the right has n copies or more.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, NullEquality, Result};
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::binary::type_union_resolution;
use datafusion::logical_expr::{Distinct, Expr, Join, JoinType, LogicalPlan, cast, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::plans::{
    Names, aggregate, distinct, exprs_of, named, number_rows, outputs, project, with_columns,
    without_casts,
};

/// Whether `join` has the form that DataFusion gives to `EXCEPT` and `INTERSECT`.
pub(crate) fn is_set_operation(join: &Join) -> bool {
    // A view's keys have been coerced.
    let keys = join
        .on
        .iter()
        .cloned()
        .map(|(left, right)| (without_casts(left), without_casts(right)));
    let (left, right): (Vec<_>, Vec<_>) = keys.unzip();
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
        && join.filter.is_none()
        && !left.is_empty()
        && left == outputs(&join.left)
        && right == outputs(&join.right)
}

fn has_no_copies(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Distinct(Distinct::All(_)) => true,
        LogicalPlan::Aggregate(node) => {
            (node.group_expr.iter()).all(|key| !matches!(key, Expr::GroupingSet(_)))
        }
        _ => false,
    }
}

/// Corrects a set operation. `coerced` gives the types that a side will have.
pub(super) fn correct(
    join: Join,
    coerced: impl Fn(&LogicalPlan) -> Result<Arc<DFSchema>>,
    names: &Names,
) -> Result<LogicalPlan> {
    let columns = join.schema.columns();
    let left = with_common_types(&join.left, &*coerced(&join.left)?, &*coerced(&join.right)?)?;
    let (mut left, mut right) = (left, join.right.as_ref().clone());
    let (mut on, mut filter) = (join.on, None);
    if !has_no_copies(&left) {
        let (copy, copies) = (names.next("copy"), names.next("copies"));
        let (renamed, keys) = names.assign("key", outputs(&right));
        let counted = vec![named(count(lit(1_i64)), &copies)];
        right = aggregate(project(right, renamed)?, exprs_of(&keys), counted)?;
        on = outputs(&left).into_iter().zip(exprs_of(&keys)).collect();
        left = number_rows(left, exprs_of(&columns), Vec::new(), &copy)?;
        filter = Some(cast(Expr::Column(copy), DataType::Int64).lt_eq(Expr::Column(copies)));
    }
    let join = Join::try_new(
        Arc::new(left),
        Arc::new(right),
        on,
        filter,
        join.join_type,
        join.join_constraint,
        join.null_equality,
        false,
    )?;
    with_columns(LogicalPlan::Join(join), &columns)
}

/// `left`, whose types will be those of `own`, with the types that a union with `other` would have.
fn with_common_types(left: &LogicalPlan, own: &DFSchema, other: &DFSchema) -> Result<LogicalPlan> {
    let common = |own: &DataType, other: &DataType| {
        let is_alike = own.is_null()
            || own.is_numeric() && other.is_numeric()
            || *own == DataType::Date32 && matches!(other, DataType::Timestamp(..));
        let common = type_union_resolution(&[own.clone(), other.clone()]);
        common.filter(|common| is_alike && own != other && common != own)
    };
    let types = own.fields().iter().zip(other.fields());
    let types: Vec<_> = types
        .map(|(own, other)| common(own.data_type(), other.data_type()))
        .collect();
    if types.iter().all(Option::is_none) {
        return Ok(left.clone());
    }
    let exprs = (left.schema().columns().into_iter().zip(types)).map(|(column, ty)| match ty {
        Some(ty) => named(cast(Expr::Column(column.clone()), ty), &column),
        None => Expr::Column(column),
    });
    match left {
        LogicalPlan::Distinct(Distinct::All(input)) => {
            project(input.as_ref().clone(), exprs.collect()).map(distinct)
        }
        _ => project(left.clone(), exprs.collect()),
    }
}

/// Repeats a key of each join that the optimizer has given the form of a set operation, such as
/// `ANTI JOIN ... ON a IS NOT DISTINCT FROM b`. An optimised plan may be analysed again, and must then keep its copies.
#[derive(Debug)]
pub(super) struct MarkPlainJoins;

impl OptimizerRule for MarkPlainJoins {
    fn name(&self) -> &str {
        "manylane_mark_plain_joins"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        Ok(match plan {
            LogicalPlan::Join(mut join)
                if is_set_operation(&join) && !has_no_copies(&join.left) =>
            {
                join.on.push(join.on[0].clone());
                Transformed::yes(LogicalPlan::Join(join))
            }
            plan => Transformed::no(plan),
        })
    }
}
