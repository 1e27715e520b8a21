//! The operands that an expression compares, and the rule that normalises those that are constant.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use manylane_functions::float::{NormalForm, has_floats};

use crate::rewrite::keeping_names;

/// The form that the child of `expr` at `index` needs, if it is compared.
fn form_of_child(expr: &Expr, index: usize) -> Option<NormalForm> {
    match expr {
        Expr::BinaryExpr(binary) => NormalForm::for_operator(binary.op),
        Expr::InList(_) | Expr::Between(_) => Some(NormalForm::Key),
        Expr::Case(case) if case.expr.is_some() => {
            NormalForm::for_case(index, case.when_then_expr.len())
        }
        Expr::ScalarFunction(call) => NormalForm::for_function(&call.func),
        _ => None,
    }
}

/// The children that `expr` compares, each with its index and the form that it needs.
pub(super) fn compared(expr: &Expr) -> Vec<(usize, &Expr, NormalForm)> {
    let (mut operands, mut index) = (Vec::new(), 0);
    let _ = expr.apply_children(|child| {
        operands.extend(form_of_child(expr, index).map(|form| (index, child, form)));
        index += 1;
        Ok(TreeNodeRecursion::Continue)
    });
    operands
}

pub(super) fn is_normalised(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if NormalForm::of(&call.func).is_some())
}

/// Whether `operand` is a constant whose floats may not be in `form`.
fn needs(operand: &Expr, form: NormalForm) -> bool {
    let varies = |expr: &Expr| {
        Ok(matches!(
            expr,
            Expr::Column(_)
                | Expr::OuterReferenceColumn(..)
                | Expr::ScalarSubquery(_)
                | Expr::Placeholder(_)
        ))
    };
    let holds_floats = || (operand.get_type(&DFSchema::empty())).is_ok_and(|ty| has_floats(&ty));
    match operand {
        Expr::Literal(value, _) => {
            has_floats(&value.data_type())
                && (form.apply_to_scalar(value)).is_ok_and(|normal| normal != *value)
        }
        _ => {
            !is_normalised(operand) && matches!(operand.exists(varies), Ok(false)) && holds_floats()
        }
    }
}

fn normalise(expr: Expr) -> Result<Transformed<Expr>> {
    let operands = compared(&expr).into_iter();
    let needed = operands.filter(|&(_, operand, form)| needs(operand, form));
    let needed: Vec<_> = needed.map(|(index, _, form)| (index, form)).collect();
    let (mut needed, mut indices) = (needed.into_iter().peekable(), 0..);
    expr.map_children(|child| {
        let index = indices.next();
        Ok(match needed.next_if(|&(at, _)| Some(at) == index) {
            Some((_, form)) => Transformed::yes(form.call(child)),
            None => Transformed::no(child),
        })
    })
}

/// It runs before constants are folded in each pass, since merging two projections makes new ones.
#[derive(Debug)]
pub(super) struct ConstantOperands;

impl OptimizerRule for ConstantOperands {
    fn name(&self) -> &str {
        "manylane_float_constants"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        node: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let has_any = |expr: &Expr| {
            let mut operands = compared(expr).into_iter();
            Ok(operands.any(|(_, operand, form)| needs(operand, form)))
        };
        let search = node.apply_expressions(|expr| {
            Ok(match expr.exists(has_any)? {
                true => TreeNodeRecursion::Stop,
                false => TreeNodeRecursion::Continue,
            })
        });
        match search? {
            TreeNodeRecursion::Stop => keeping_names(node, |expr| expr.transform_up(normalise)),
            _ => Ok(Transformed::no(node)),
        }
    }
}
