//! What decorrelation must know of plans and expressions. Each answer errs on the safe side.

use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Distinct, Expr, ExprSchemable, FetchType, LogicalPlan, Operator, SkipType, SortExpr,
    WindowFrameUnits,
};

use super::materialized::Materialized;
use super::references::{any_expr, any_part, subquery_of};

/// Whether `expr` has one value for all rows.
fn is_constant(expr: &Expr) -> bool {
    !any_part(expr, |part| {
        matches!(part, Expr::Column(_) | Expr::OuterReferenceColumn(..))
            || subquery_of(part).is_some()
    })
}

/// Whether some row could make `expr` raise an error, so that it must see only the rows that the query gives it.
pub(super) fn may_fail(expr: &Expr, schema: &DFSchema) -> bool {
    fails(expr, schema, true)
}

/// Like [`may_fail`], but overlooks the overflow of `+`, `-`, `*` and a cast to a decimal.
pub(super) fn has_invalid_inputs(expr: &Expr, schema: &DFSchema) -> bool {
    fails(expr, schema, false)
}

fn fails(expr: &Expr, schema: &DFSchema, counts_overflow: bool) -> bool {
    use Operator as O;
    any_part(expr, |part| {
        let is_fallible = match part {
            Expr::BinaryExpr(binary) => match binary.op {
                O::Divide | O::Modulo => !is_constant(&binary.right),
                O::Plus | O::Minus | O::Multiply => {
                    counts_overflow && !part.get_type(schema).is_ok_and(|ty| ty.is_floating())
                }
                op => is_pattern(op),
            },
            Expr::Cast(cast) => match (cast.expr.get_type(schema), part.get_type(schema)) {
                (Ok(from), Ok(to)) if from.is_numeric() && to.is_decimal() && !counts_overflow => {
                    false
                }
                (Ok(from), Ok(to)) => !is_widening(&from, &to),
                _ => true,
            },
            Expr::ScalarFunction(call) => match call.name() {
                "checked_add" | "checked_sub" | "checked_mul" => counts_overflow,
                "checked_div" => counts_overflow || !call.args.iter().skip(1).all(is_constant),
                "coalesce" | "nullif" | "lower" | "upper" | "character_length" | "concat" => false,
                _ => true,
            },
            Expr::SimilarTo(_) | Expr::HigherOrderFunction(_) => true,
            Expr::Negative(_) => counts_overflow,
            Expr::ScalarSubquery(inner) if !has_at_most_one_row(&inner.subquery) => true,
            _ => subquery_of(part).is_some_and(|inner| plan_may_fail(&inner.subquery)),
        };
        is_fallible && !is_constant(part)
    })
}

fn is_pattern(op: Operator) -> bool {
    use Operator as O;
    matches!(
        op,
        O::RegexMatch | O::RegexIMatch | O::RegexNotMatch | O::RegexNotIMatch
    )
}

fn is_widening(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Null, _) | (DataType::Date32, DataType::Timestamp(..)) => true,
        (DataType::Dictionary(_, values), _) => **values == *to || is_widening(values, to),
        (DataType::Decimal128(digits, scale), DataType::Decimal128(more, finer)) => {
            i16::from(*digits) - i16::from(*scale) <= i16::from(*more) - i16::from(*finer)
                || *more == 38
        }
        _ if from.is_integer() && to.is_integer() => from.primitive_width() < to.primitive_width(),
        (_, DataType::Decimal128(digits, scale)) if from.is_integer() => {
            let needed = if from.primitive_width() == Some(8) {
                19
            } else {
                10
            };
            i16::from(*digits) - i16::from(*scale) >= needed
        }
        _ => to.is_string() || from.is_numeric() && to.is_floating(),
    }
}

fn any_node(plan: &LogicalPlan, test: impl Fn(&LogicalPlan) -> bool) -> bool {
    let found = plan.exists(|node| Ok(test(node)));
    found.expect("the test cannot fail")
}

pub(super) fn plan_may_fail(plan: &LogicalPlan) -> bool {
    any_node(plan, |node| {
        let schema = merge_schema(&node.inputs());
        any_expr(node, |expr| may_fail(expr, &schema))
    })
}

/// Whether `expr` is NULL wherever `column` is.
pub(super) fn is_null_with(expr: &Expr, column: &Column) -> bool {
    let follows = |operand: &Expr| is_null_with(operand, column);
    match expr {
        Expr::Column(own) => own == column,
        Expr::Cast(cast) => follows(&cast.expr),
        Expr::Not(operand) | Expr::Negative(operand) => follows(operand),
        Expr::BinaryExpr(binary) if binary.op.returns_null_on_null() => {
            follows(&binary.left) || follows(&binary.right)
        }
        Expr::ScalarFunction(call) if call.func.is_strict() => call.args.iter().any(follows),
        _ => false,
    }
}

/// Whether `plan` has one row, whatever its tables hold.
pub(super) fn has_one_row(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Aggregate(node) => node.group_expr.is_empty(),
        LogicalPlan::EmptyRelation(node) => node.produce_one_row,
        LogicalPlan::Projection(node) => has_one_row(&node.input),
        LogicalPlan::SubqueryAlias(node) => has_one_row(&node.input),
        _ => false,
    }
}

pub(super) fn has_at_most_one_row(plan: &LogicalPlan) -> bool {
    use LogicalPlan as P;
    match plan {
        P::Limit(node) if matches!(node.get_fetch_type(), Ok(FetchType::Literal(Some(0 | 1)))) => {
            true
        }
        P::Projection(_)
        | P::SubqueryAlias(_)
        | P::Subquery(_)
        | P::Filter(_)
        | P::Sort(_)
        | P::Limit(_)
        | P::Window(_)
        | P::Distinct(_) => has_at_most_one_row(plan.inputs()[0]),
        _ => has_one_row(plan),
    }
}

/// Whether `node` is a limit that keeps its input's first row.
pub(super) fn keeps_first_row(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Limit(limit)
        if matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
            && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(None | Some(1..)))))
}

/// Whether two evaluations of `plan` give the same rows, to the bit.
pub(super) fn is_repeatable(plan: &LogicalPlan) -> bool {
    let varies = |node: &LogicalPlan| {
        let by_order = match node {
            LogicalPlan::Limit(limit) => !is_totally_ordered(&limit.input),
            LogicalPlan::Sort(sort) => sort.fetch.is_some(),
            LogicalPlan::TableScan(scan) => scan.fetch.is_some(),
            LogicalPlan::Distinct(Distinct::On(_)) | LogicalPlan::Extension(_) => true,
            _ => false,
        };
        by_order || any_expr(node, |expr| any_part(expr, |part| part_varies(part, node)))
    };
    let search = plan.apply(|node| {
        Ok(match Materialized::of(node) {
            Some(_) => TreeNodeRecursion::Jump,
            None if varies(node) => TreeNodeRecursion::Stop,
            None => TreeNodeRecursion::Continue,
        })
    });
    search.is_ok_and(|end| end != TreeNodeRecursion::Stop)
}

/// Whether `plan` calls a function such as `random()`.
pub(crate) fn is_volatile(plan: &LogicalPlan) -> bool {
    let calls = |part: &Expr| {
        part.is_volatile_node() || subquery_of(part).is_some_and(|own| is_volatile(&own.subquery))
    };
    any_node(plan, |node| any_expr(node, |expr| any_part(expr, calls)))
}

/// Whether `plan` reads the last step of a recursive query that it is within.
pub(crate) fn reads_work_table(plan: &LogicalPlan) -> bool {
    let mut own = Vec::new();
    let search = plan.apply_with_subqueries(|node| {
        match node {
            LogicalPlan::RecursiveQuery(query) => own.push(query.name.clone()),
            LogicalPlan::TableScan(scan)
                if let Ok(table) = source_as_provider(&scan.source)
                    && let Some(table) = table.downcast_ref::<CteWorkTable>()
                    && !own.iter().any(|name| name == table.name()) =>
            {
                return Ok(TreeNodeRecursion::Stop);
            }
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    });
    search.is_ok_and(|end| end == TreeNodeRecursion::Stop)
}

fn part_varies(part: &Expr, node: &LogicalPlan) -> bool {
    let is_exact = |name: &str| {
        let ty = part.get_type(&merge_schema(&node.inputs()));
        match name {
            "count" | "min" | "max" | "bool_and" | "bool_or" | "bit_and" | "bit_or" => true,
            "sum" | "avg" => ty.is_ok_and(|ty| !ty.is_floating()),
            _ => false,
        }
    };
    match part {
        Expr::AggregateFunction(call) => !is_exact(call.func.name()),
        Expr::WindowFunction(call) => {
            let WindowFunction { fun, params } = call.as_ref();
            let frame = &params.window_frame;
            let has_all_peers = frame.units != WindowFrameUnits::Rows
                || frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
            match fun.name() {
                "rank" | "dense_rank" | "percent_rank" | "cume_dist" => false,
                name => !(has_all_peers && is_exact(name)),
            }
        }
        _ => match subquery_of(part) {
            Some(inner) => !is_repeatable(&inner.subquery),
            None => part.is_volatile_node(),
        },
    }
}

/// Whether `plan` is sorted so that only equal rows tie.
fn is_totally_ordered(plan: &LogicalPlan) -> bool {
    let covers = |keys: &[SortExpr], column: &Column| {
        (keys.iter()).any(|key| key.expr.try_as_col() == Some(column))
    };
    match plan {
        LogicalPlan::Projection(node) => is_totally_ordered(&node.input),
        LogicalPlan::Sort(node) => {
            (plan.schema().columns().iter()).all(|column| covers(&node.expr, column))
        }
        _ => has_at_most_one_row(plan),
    }
}
