//! Separates the parts of an expression that have a kernel form from those that DataFusion must
//! compute, the *host's* parts.
//!
//! A part may move to another operator only if that changes no error. A *conditional* part, which
//! is evaluated on some rows only, therefore stays where it is unless it cannot fail.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::HigherOrderFunctionExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr_common::physical_expr::{
    is_volatile, with_new_children_if_necessary,
};
use manylane_common::ExprRef;
use manylane_lower::{
    Fallibility, Lowered, NotFused, check_node, fallibility, is_derived, is_leaf,
};

use crate::plan::{cannot_fail, is_lazy};

/// The deepest expression that is fused. Lowering recurses, and must fit a thread's usual stack.
const MAX_DEPTH: usize = 256;

/// Refuses an expression that must not be taken apart. Everything else here assumes that it passed.
pub(crate) fn check_shape(expr: &ExprRef) -> Lowered<()> {
    let mut pending = vec![(expr, 1)];
    while let Some((expr, depth)) = pending.pop() {
        if depth > MAX_DEPTH {
            return Err(NotFused(format!(
                "it nests more than {MAX_DEPTH} levels deep"
            )));
        }
        // A lambda's variables are numbered after the input's columns, so those cannot change.
        if let Some(call) = expr.downcast_ref::<HigherOrderFunctionExpr>() {
            return Err(NotFused::no_form(format_args!(
                "the function {}",
                call.name()
            )));
        }
        pending.extend(expr.children().into_iter().map(|child| (child, depth + 1)));
    }
    Ok(())
}

/// Why `expr` as a whole has no kernel form, if it has none.
pub(crate) fn obstacle(expr: &ExprRef, schema: &SchemaRef) -> Option<NotFused> {
    fn first(expr: &ExprRef, schema: &SchemaRef) -> Option<NotFused> {
        match is_leaf(expr) || is_derived(expr, schema) {
            true => None,
            false => (check_node(expr, schema).err()).or_else(|| {
                expr.children()
                    .into_iter()
                    .find_map(|child| first(child, schema))
            }),
        }
    }
    check_shape(expr).err().or_else(|| first(expr, schema))
}

/// Expressions that another operator computes, and that arrive as columns from `first_index` on.
pub(super) struct ComputedColumns {
    pub exprs: Vec<ExprRef>,
    first_index: usize,
    prefix: &'static str,
}

impl ComputedColumns {
    pub(super) fn new(first_index: usize, prefix: &'static str) -> Self {
        Self {
            exprs: Vec::new(),
            first_index,
            prefix,
        }
    }

    pub(super) fn name(&self, position: usize) -> String {
        match self.exprs[position].downcast_ref::<Column>() {
            Some(column) => column.name().to_owned(),
            None => format!("{}_{}", self.prefix, position + 1),
        }
    }

    /// The expressions, as a projection's.
    pub(super) fn items(&self) -> impl Iterator<Item = ProjectionExpr> {
        let exprs = self.exprs.iter().enumerate();
        exprs.map(|(position, expr)| ProjectionExpr::new(expr.clone(), self.name(position)))
    }

    /// The column that stands for `expr`.
    pub(super) fn column(&mut self, expr: &ExprRef) -> ExprRef {
        let known = self.exprs.iter().position(|known| known == expr);
        let position = known.filter(|_| !is_volatile(expr)).unwrap_or_else(|| {
            self.exprs.push(expr.clone());
            self.exprs.len() - 1
        });
        Arc::new(Column::new(
            &self.name(position),
            self.first_index + position,
        ))
    }
}

/// `expr` for a kernel, with its host's parts moved to `below`. If `expr` is wholly the host's, the
/// result is a column.
pub(super) fn hoist(
    expr: &ExprRef,
    conditional: bool,
    schema: &SchemaRef,
    below: &mut ComputedColumns,
) -> Lowered<ExprRef> {
    if is_leaf(expr) {
        return Ok(expr.clone());
    }
    if is_derived(expr, schema) {
        return match conditional && fallibility(expr, schema) == Fallibility::Fails {
            true => Err(NotFused(
                "it might fail on strings that the query skips".to_owned(),
            )),
            false => Ok(expr.clone()),
        };
    }
    let known = below.exprs.len();
    let fused = check_node(expr, schema).and_then(|()| {
        let children = children(expr, conditional);
        let children =
            children.map(|(child, conditional)| hoist(child, conditional, schema, below));
        Ok(with_new_children_if_necessary(
            expr.clone(),
            children.collect::<Lowered<_>>()?,
        )?)
    });
    fused.or_else(|why| {
        below.exprs.truncate(known);
        match !conditional || cannot_fail(expr, schema) {
            true => Ok(below.column(expr)),
            false => Err(why),
        }
    })
}

/// `expr` for the host, with its columns and its wholly fusable parts moved to `below`.
pub(super) fn lift(
    expr: &ExprRef,
    conditional: bool,
    schema: &SchemaRef,
    below: &mut ComputedColumns,
) -> Result<ExprRef> {
    // A lone cast is not worth a kernel.
    let pays = !(is_leaf(expr) || expr.is::<CastExpr>() && is_leaf(expr.children()[0]));
    if expr.is::<Column>() || pays && !conditional && obstacle(expr, schema).is_none() {
        return Ok(below.column(expr));
    }
    let children = children(expr, conditional);
    let children = children.map(|(child, conditional)| lift(child, conditional, schema, below));
    with_new_children_if_necessary(expr.clone(), children.collect::<Result<_>>()?)
}

/// The children of `expr`, each with whether it is conditional.
fn children(expr: &ExprRef, conditional: bool) -> impl Iterator<Item = (&ExprRef, bool)> {
    let (lazy, children) = (is_lazy(expr), expr.children().into_iter().enumerate());
    children.map(move |(index, child)| (child, conditional || lazy && index > 0))
}

/// Whether `expr` does more with strings than compare them, so that it should see few rows.
pub(super) fn is_costly(expr: &ExprRef, schema: &SchemaRef) -> bool {
    match is_derived(expr, schema) {
        true => fallibility(expr, schema) > Fallibility::None,
        false => expr
            .children()
            .into_iter()
            .any(|child| is_costly(child, schema)),
    }
}
