//! Gives each window node one set of keys, and columns to partition and sort by.
//!
//! DataFusion plans all calls of a node by the keys of the first. A rule that casts or moves a key may have changed only
//! those of another. And it may sort by an expression that is equal to a computed key, and then not find that key in the order.
//! Nor does it find a key whose range of values it fails to work out.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, Result};
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::utils::generate_sort_key;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, Window};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct SplitWindows;

impl OptimizerRule for SplitWindows {
    fn name(&self) -> &str {
        "manylane_split_windows"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        node: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Window(window) = &node else {
            return Ok(Transformed::no(node));
        };
        let keys = |call: &Expr| match call.clone().unalias_nested().data {
            Expr::WindowFunction(call) => {
                generate_sort_key(&call.params.partition_by, &call.params.order_by).ok()
            }
            _ => None,
        };
        let runs: Vec<_> = (window.window_expr.chunk_by(|a, b| keys(a) == keys(b))).collect();
        if runs.len() < 2 && computed_keys(&window.window_expr).is_empty() {
            return Ok(Transformed::no(node));
        }
        let stacked = runs.into_iter().try_fold((*window.input).clone(), stack)?;
        let columns = window.schema.columns();
        if stacked.schema().columns() == columns {
            return Ok(Transformed::yes(stacked));
        }
        let columns = columns.into_iter().map(Expr::Column).collect();
        let projection = Projection::try_new(columns, Arc::new(stacked))?;
        Ok(Transformed::yes(LogicalPlan::Projection(projection)))
    }
}

/// What a call partitions and sorts by. The cast of a sort key stays, since a `RANGE` frame is read through it.
fn keys_of(call: &mut WindowFunctionParams) -> impl Iterator<Item = &mut Expr> {
    let sort_keys = call.order_by.iter_mut().map(|sort| match &mut sort.expr {
        Expr::Cast(cast) => &mut *cast.expr,
        key => key,
    });
    call.partition_by.iter_mut().chain(sort_keys)
}

/// The keys of `calls`, other than columns and literals.
fn computed_keys(calls: &[Expr]) -> Vec<Expr> {
    let mut keys = Vec::new();
    for call in calls {
        if let Expr::WindowFunction(mut call) = call.clone().unalias_nested().data {
            for key in keys_of(&mut call.params) {
                if !matches!(key, Expr::Column(_) | Expr::Literal(..)) && !keys.contains(key) {
                    keys.push(key.clone());
                }
            }
        }
    }
    keys
}

/// A window of `calls` over `input`, with more columns for their computed keys.
fn stack(mut input: LogicalPlan, calls: &[Expr]) -> Result<LogicalPlan> {
    let keys = computed_keys(calls);
    let is_free = |name: &String| !input.schema().has_column_with_unqualified_name(name);
    let names = (1..)
        .map(|number| format!("__window_key_{number}"))
        .filter(is_free);
    let names: Vec<_> = names.take(keys.len()).collect();
    if !keys.is_empty() {
        let columns = input.schema().columns().into_iter().map(Expr::Column);
        let named = keys
            .iter()
            .zip(&names)
            .map(|(key, name)| key.clone().alias(name));
        input = LogicalPlan::Projection(Projection::try_new(
            columns.chain(named).collect(),
            Arc::new(input),
        )?);
    }
    let rewrite = |call: &Expr| {
        let Expr::WindowFunction(mut window) = call.clone().unalias_nested().data else {
            return call.clone();
        };
        for key in keys_of(&mut window.params) {
            if let Some(place) = keys.iter().position(|own| own == key) {
                *key = Expr::Column(Column::new_unqualified(&names[place]));
            }
        }
        let (table, name) = call.qualified_name();
        Expr::WindowFunction(window).alias_qualified(table, name)
    };
    Window::try_new(calls.iter().map(rewrite).collect(), Arc::new(input)).map(LogicalPlan::Window)
}
