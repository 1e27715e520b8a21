//! Required properties: which rows of a window the operators above it need.
//!
//! A filter on `row_number` or `rank`, `DISTINCT ON`, or a `LIMIT` above a window needs only the first rows
//! of each group. A [`GroupTopKExec`] then drops most of the others before they are sorted.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, InListExpr, Literal};
use datafusion::physical_expr::{PhysicalSortExpr, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use manylane_common::{ExprRef, Plan};

use crate::batch::ranks::{has_fixed_ranks, has_order};
use crate::operators;
use crate::plan::with_input;
use crate::topk::grouped::{GroupTopK, GroupTopKExec};
use crate::upstream::float_order::plain_key;
use crate::window::WindowSpec;

/// With more rows of each group, a sort is as fast.
const MAX_GROUP_ROWS: usize = 1 << 16;

/// What an operator wants of its input.
#[derive(Clone, Debug, Default)]
pub(super) struct RequiredProperties {
    /// Whether a `LIMIT` wants only the start of it.
    pub is_limited: bool,
    /// If so, and no row is dropped on the way, how many rows.
    rows: Option<usize>,
    /// Columns, each with the most that it is in any wanted row.
    bounds: Vec<(usize, usize)>,
}

impl RequiredProperties {
    /// What `node` wants, if its own parent wants `above`.
    pub(super) fn by(node: &Plan, above: Option<&Self>) -> Self {
        let above = above.cloned().unwrap_or_default();
        if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
            let source = |(column, bound): (usize, usize)| {
                Some((
                    projection.expr()[column]
                        .expr
                        .downcast_ref::<Column>()?
                        .index(),
                    bound,
                ))
            };
            let bounds = above.bounds.into_iter().filter_map(source).collect();
            return Self { bounds, ..above };
        }
        let is_limited = node.fetch().is_some() && !node.is::<SortExec>();
        if let Some(filter) = node.downcast_ref::<FilterExec>() {
            let conjuncts = split_conjunction(filter.predicate()).into_iter();
            return Self {
                is_limited: is_limited || above.is_limited,
                rows: None,
                bounds: conjuncts.filter_map(upper_bound).collect(),
            };
        }
        let skip = match node.downcast_ref::<GlobalLimitExec>() {
            Some(limit) => Some(limit.skip()),
            None => node.is::<LocalLimitExec>().then_some(0),
        };
        Self {
            is_limited,
            rows: skip
                .zip(node.fetch())
                .map(|(skip, fetch)| skip.saturating_add(fetch)),
            bounds: Vec::new(),
        }
    }

    /// `input`, without rows on which no wanted result of `window` depends.
    pub(super) fn prune_input(&self, input: Plan, window: &WindowSpec) -> Plan {
        let aheads = window.calls.iter().map(|call| call.rows_ahead());
        let Some(ahead) = aheads
            .collect::<Option<Vec<_>>>()
            .and_then(|all| all.into_iter().max())
        else {
            return input;
        };
        let ranked = self.bounds.iter().filter_map(|&(column, bound)| {
            let call = &window.calls[column.checked_sub(window.passed_columns())?];
            // Peers may go on for any number of rows, and so would what they look ahead to.
            call.leading_rows(bound)
                .filter(|_| ahead == 0 || !call.uses_peers())
        });
        let Some(rows) = ranked.chain(self.rows).min() else {
            return input;
        };
        let (schema, keys) = (input.schema(), &window.keys);
        let groups = keys
            .partition
            .iter()
            .map(|key| key.expr(&schema).expr)
            .collect();
        let order: Vec<_> = keys.order.iter().map(|key| key.expr(&schema)).collect();
        let keeps_ties = window.calls.iter().any(|call| call.uses_peers());
        group_top(
            &input,
            groups,
            &order,
            rows.saturating_add(ahead),
            keeps_ties,
        )
        .unwrap_or(input)
    }
}

/// A column, and the most that it can be if `condition` holds.
fn upper_bound(condition: &ExprRef) -> Option<(usize, usize)> {
    let number = |expr: &ExprRef| match expr.downcast_ref::<Literal>()?.value() {
        ScalarValue::UInt64(Some(number)) => usize::try_from(*number).ok(),
        _ => None,
    };
    let column = |expr: &ExprRef| expr.downcast_ref().map(Column::index);
    if let Some(list) = condition
        .downcast_ref::<InListExpr>()
        .filter(|list| !list.negated())
    {
        let numbers = list.list().iter().map(number).collect::<Option<Vec<_>>>()?;
        return column(list.expr()).zip(numbers.into_iter().max());
    }
    let binary = condition.downcast_ref::<BinaryExpr>()?;
    let (left, op, right) = match binary.left().is::<Literal>() {
        true => (binary.right(), binary.op().swap()?, binary.left()),
        false => (binary.left(), *binary.op(), binary.right()),
    };
    match op {
        Operator::Eq | Operator::LtEq => column(left).zip(number(right)),
        Operator::Lt => column(left).zip(number(right)?.checked_sub(1)),
        Operator::Or => {
            let (left, right) = (upper_bound(left)?, upper_bound(right)?);
            (left.0 == right.0).then_some(left.max(right))
        }
        _ => None,
    }
}

/// `node` over only the first rows of each group, if it is an aggregate that wants no others, as `DISTINCT ON` does.
pub(super) fn first_of_groups(node: &Plan) -> Option<Plan> {
    let aggregate = node.downcast_ref::<AggregateExec>()?;
    let (calls, keys) = (aggregate.aggr_expr(), aggregate.group_expr());
    let order = calls.first()?.order_bys();
    let takes_first = calls.iter().all(|call| {
        *call.fun() == *first_value_udaf() && call.order_bys() == order && !call.ignore_nulls()
    });
    let input = aggregate.input();
    if !takes_first
        || *aggregate.mode() != AggregateMode::Partial
        || keys.has_grouping_set()
        || aggregate.filter_expr().iter().any(Option::is_some)
        || input.boundedness().is_unbounded()
        || input.output_ordering().is_some()
    {
        return None;
    }
    let groups = keys.input_exprs();
    let order: Vec<_> = (order.iter())
        .map(|key| PhysicalSortExpr::new(plain_key(&key.expr).clone(), key.options))
        .filter(|key| !groups.contains(&key.expr))
        .collect();
    with_input(node, group_top(input, groups, &order, 1, false)?).ok()
}

fn group_top(
    input: &Plan,
    groups: Vec<ExprRef>,
    order: &[PhysicalSortExpr],
    rows: usize,
    keeps_ties: bool,
) -> Option<Plan> {
    let ty = |expr: &ExprRef| {
        expr.data_type(&input.schema())
            .ok()
            .filter(|_| !is_volatile(expr))
    };
    let mut keeps_ties = keeps_ties || order.len() > 1;
    match order.first().map(|key| ty(&key.expr)) {
        Some(Some(DataType::Decimal128(digits, _))) => keeps_ties |= digits > 18,
        Some(Some(ty)) if has_fixed_ranks(&ty) => {}
        None if !keeps_ties => {}
        _ => return None,
    }
    let can_group = groups
        .iter()
        .all(|key| ty(key).is_some_and(|ty| has_order(&ty)));
    let top = GroupTopK {
        groups,
        key: order.first().cloned(),
        rows: rows.max(1),
        keeps_ties,
    };
    (can_group && rows <= MAX_GROUP_ROWS).then(|| {
        Arc::new(GroupTopKExec::new(
            input.clone(),
            operators::open,
            Arc::new(top),
        )) as Plan
    })
}
