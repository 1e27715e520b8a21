//! Simplifies expressions, in the place of DataFusion's rule.
//!
//! Version 55 has identities that change answers. It takes `-n` for the bitwise NOT
//! (<https://github.com/apache/datafusion/issues/24665>), loses NULL in `n # n` and `s ~ '.*'`, takes a decimal's
//! `d % 1` for 0, and turns a `CASE` into `AND` and `OR`, which evaluate the branch that is not taken. Only rewrites
//! that later rules need are made here. The kernel's passes see to arithmetic.

use std::sync::Arc;

use datafusion::arrow::array::Array;
use datafusion::arrow::compute::is_not_null;
use datafusion::arrow::compute::kernels::zip::zip;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, ScalarValue, internal_err};
use datafusion::functions::core::coalesce::CoalesceFunc;
use datafusion::functions::core::nvl::NVLFunc;
use datafusion::functions::math::log::LogFunc;
use datafusion::functions::math::power::PowerFunc;
use datafusion::functions_nested::array_has::ArrayHas;
use datafusion::logical_expr::expr::{AggregateFunction, InList, ScalarFunction};
use datafusion::logical_expr::preimage::PreimageResult;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::utils::split_binary_owned;
use datafusion::logical_expr::{
    Between, BinaryExpr, Case, ColumnarValue, Expr, Like, LogicalPlan, Operator, ReturnFieldArgs,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, binary_expr, cast, ident,
    lit, when,
};
use datafusion::optimizer::OptimizerConfig;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::distinct_on::distinct_keys;
use super::effects::{can_fail, is_regex};
use super::logic::{as_condition, connect, is_short, negate, truth};
use super::{Rewritten, casts};
use crate::rewrite::{input_schema, keeping_names};
use crate::times::coalesce::Coalesce;

/// Simplifies the expressions of one node of a plan.
pub(super) fn simplify_node(node: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let context = SimplifyContext::builder()
        .with_schema(Arc::new(input_schema(&node)?))
        .with_config_options(config.options())
        .with_query_execution_start_time(config.query_execution_start_time())
        .build();
    let node = keeping_names(node, |expr| simplify(expr, &context).map(Transformed::yes))?;
    Ok(node.update_data(|mut node| {
        match &mut node {
            LogicalPlan::Filter(filter) => {
                filter.predicate = as_condition(std::mem::take(&mut filter.predicate));
            }
            LogicalPlan::Join(join) if !join.null_aware => {
                join.filter = join.filter.take().map(as_condition);
            }
            _ => {}
        }
        node
    }))
}

/// An expression with the value and the type of `expr`, whose types have been coerced.
pub(crate) fn simplify(expr: Expr, context: &SimplifyContext) -> Result<Expr> {
    Simplifier(context).tree(expr)
}

struct Simplifier<'a>(&'a SimplifyContext);

impl Simplifier<'_> {
    fn tree(&self, expr: Expr) -> Result<Expr> {
        // `transform_down` grows the stack when it runs short.
        let whole = |expr| {
            Ok(Transformed::new(
                self.root(expr)?,
                true,
                TreeNodeRecursion::Jump,
            ))
        };
        Ok(expr.transform_down(whole)?.data)
    }

    fn root(&self, expr: Expr) -> Result<Expr> {
        match expr {
            Expr::Column(_) | Expr::Literal(..) => Ok(expr),
            Expr::BinaryExpr(BinaryExpr {
                op: op @ (Operator::And | Operator::Or),
                ..
            }) => {
                let mut operands = Vec::new();
                for operand in split_binary_owned(expr, op) {
                    let operand = self.tree(operand)?;
                    if truth(&operand) == Some(Some(op == Operator::Or)) {
                        return Ok(operand);
                    }
                    operands.push(operand);
                }
                Ok(connect(op, operands))
            }
            Expr::Case(case) if case.expr.is_none() => self.case(case),
            _ => {
                let expr = expr.map_children(|child| self.tree(child).map(Transformed::yes))?;
                self.node(expr.data)
            }
        }
    }

    /// Drops the branches that are never taken, before any of their constants can fail.
    fn case(&self, case: Case) -> Result<Expr> {
        let (mut branches, mut last, mut dead) = (Vec::new(), case.else_expr, None);
        for (condition, value) in case.when_then_expr {
            let condition = self.tree(*condition)?;
            match truth(&condition) {
                Some(Some(true)) => {
                    last = Some(value);
                    break;
                }
                Some(_) => dead = Some(value),
                None => branches.push((Box::new(condition), Box::new(self.tree(*value)?))),
            }
        }
        let last = last.map(|value| self.tree(*value)).transpose()?;
        match (branches.is_empty(), last, dead) {
            (true, Some(value), _) => Ok(value),
            (true, None, Some(dead)) => self.null_like(&dead),
            (_, last, _) => Ok(Expr::Case(Case::new(None, branches, last.map(Box::new)))),
        }
    }

    fn null_like(&self, expr: &Expr) -> Result<Expr> {
        Ok(lit(ScalarValue::try_new_null(
            &self.0.get_data_type(expr)?,
        )?))
    }

    /// `expr`, whose operands are simplified.
    fn node(&self, expr: Expr) -> Result<Expr> {
        if is_constant(&expr)? {
            return ExprSimplifier::new(self.0.clone()).simplify(expr);
        }
        match expr {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => self.binary(*left, op, *right),
            Expr::Not(operand) => Ok(negate(*operand)),
            Expr::IsNull(operand) if self.is_never_null(&operand) => Ok(lit(false)),
            Expr::IsNotNull(operand) if self.is_never_null(&operand) => Ok(lit(true)),
            Expr::Between(between) => self.between(between),
            Expr::InList(list) => self.in_list(list),
            Expr::Like(like) if like.pattern.as_literal().is_some() => {
                self.pattern(*like.expr.clone(), |text| {
                    let expr = Box::new(text);
                    Expr::Like(Like { expr, ..like })
                })
            }
            Expr::ScalarFunction(call) => self.function(call),
            Expr::AggregateFunction(call) => self.aggregate(call),
            Expr::WindowFunction(mut call) => {
                (call.params.partition_by).retain(|key| key.as_literal().is_none());
                self.guard(&mut call.params.args, call.params.filter.as_deref())?;
                match call.simplify() {
                    Some(simplify) => simplify(*call, self.0),
                    None => Ok(Expr::WindowFunction(call)),
                }
            }
            _ => Ok(expr),
        }
    }

    /// Of other expressions, DataFusion's word is not to be relied on.
    fn is_never_null(&self, expr: &Expr) -> bool {
        expr.try_as_col().is_some() && matches!(self.0.nullable(expr), Ok(false))
    }

    fn binary(&self, left: Expr, op: Operator, right: Expr) -> Result<Expr> {
        let is_null = |expr: &Expr| expr.as_literal().is_some_and(ScalarValue::is_null);
        let is_comparison = casts::is_comparison(op);
        match (left.as_literal(), right.as_literal(), op.swap()) {
            (Some(_), Some(_), _) => return self.node(binary_expr(left, op, right)),
            _ if op.returns_null_on_null() && (is_null(&left) || is_null(&right)) => {
                return self.null_like(&binary_expr(left, op, right));
            }
            (Some(_), None, Some(swapped)) if is_comparison => {
                return self.binary(right, swapped, left);
            }
            (None, Some(value), _) if is_comparison && !value.is_null() => {
                if let Some(simpler) = self.comparison(&left, op, &right)? {
                    return Ok(simpler);
                }
            }
            (None, Some(value), _) if is_regex(op) => {
                // DataFusion would take a backslash for LIKE's escape.
                let text = value.try_as_str().flatten();
                if text.is_some_and(|text| text != ".*" && !text.contains('\\')) {
                    return self.pattern(left, |text| binary_expr(text, op, right));
                }
            }
            _ => {}
        }
        Ok(binary_expr(left, op, right))
    }

    /// A simpler form of a comparison with a `constant` that is not NULL.
    fn comparison(&self, left: &Expr, op: Operator, constant: &Expr) -> Result<Option<Expr>> {
        if let (Some(Some(value)), Operator::Eq | Operator::NotEq) = (truth(constant), op)
            && matches!(self.0.is_boolean_type(left), Ok(true))
        {
            let is_same = value == (op == Operator::Eq);
            return Ok(Some(if is_same {
                left.clone()
            } else {
                negate(left.clone())
            }));
        }
        let simpler = match (left, constant) {
            (Expr::ScalarFunction(call), _) if !left.is_volatile() => {
                match call.func.preimage(&call.args, constant, self.0)? {
                    PreimageResult::Range { expr, interval } => {
                        let (start, end) = interval.into_bounds();
                        casts::within(expr, op, start, end)
                    }
                    PreimageResult::None => None,
                }
            }
            (_, Expr::Literal(value, _)) => casts::unwrap(left, op, value, self.0.schema()),
            _ => None,
        };
        simpler.map(|expr| self.tree(expr)).transpose()
    }

    fn between(&self, between: Between) -> Result<Expr> {
        let bounds = vec![
            self.binary((*between.expr).clone(), Operator::GtEq, *between.low)?,
            self.binary(*between.expr, Operator::LtEq, *between.high)?,
        ];
        let inside = connect(Operator::And, bounds);
        Ok(if between.negated {
            negate(inside)
        } else {
            inside
        })
    }

    fn in_list(&self, list: InList) -> Result<Expr> {
        if let Some(unwrapped) = casts::unwrap_list(&list, self.0.schema()) {
            return self.in_list(unwrapped);
        }
        let is_unwrappable = casts::is_finer_timestamp(&list.expr, self.0.schema());
        if !is_short(&list) && !is_unwrappable {
            return Ok(Expr::InList(list));
        }
        let equal = |item| self.binary((*list.expr).clone(), Operator::Eq, item);
        let any = list.list.into_iter().map(equal).collect::<Result<_>>()?;
        let any = connect(Operator::Or, any);
        Ok(if list.negated { negate(any) } else { any })
    }

    /// DataFusion's cheaper form of a match of `text` against a constant pattern. It sees a column in the place of
    /// `text`, so that it rewrites nothing else.
    fn pattern(&self, text: Expr, matching: impl FnOnce(Expr) -> Expr) -> Result<Expr> {
        if text.is_volatile() {
            return Ok(matching(text));
        }
        let field = Field::new("text", self.0.get_data_type(&text)?, true);
        let schema = DFSchema::from_unqualified_fields(vec![field].into(), Default::default())?;
        let context = SimplifyContext::builder().with_schema(Arc::new(schema));
        let simpler = ExprSimplifier::new(context.build()).simplify(matching(ident("text")))?;
        let restored = simpler.transform_up(|expr| match expr {
            Expr::Column(_) => Ok(Transformed::yes(text.clone())),
            _ => Ok(Transformed::no(expr)),
        });
        Ok(restored?.data)
    }

    fn function(&self, call: ScalarFunction) -> Result<Expr> {
        let own = call.func.inner();
        // As a `CASE`, each argument would be evaluated twice.
        if (own.is::<Coalesce>() || own.is::<CoalesceFunc>() || own.is::<NVLFunc>())
            && call.args.iter().rev().skip(1).any(Expr::is_volatile)
        {
            return Ok(volatile_coalesce().call(call.args));
        }
        let is_unsound = own.is::<LogFunc>()
            || own.is::<PowerFunc>() && call.args.last().and_then(Expr::as_literal).is_none()
            || own.is::<ArrayHas>() && !call.args.first().is_some_and(is_list_without_nulls);
        if is_unsound {
            return Ok(Expr::ScalarFunction(call));
        }
        let ExprSimplifyResult::Simplified(simpler) =
            call.func.simplify(call.args.clone(), self.0)?
        else {
            return Ok(Expr::ScalarFunction(call));
        };
        let is_call_again =
            matches!(&simpler, Expr::ScalarFunction(new) if new.name() == call.name());
        let types = [&Expr::ScalarFunction(call), &simpler].map(|expr| self.0.get_data_type(expr));
        // Some functions give themselves as their simpler form.
        let simpler = match is_call_again {
            true => {
                simpler
                    .map_children(|child| self.tree(child).map(Transformed::yes))?
                    .data
            }
            false => self.tree(simpler)?,
        };
        match types {
            [Ok(old), Ok(new)] if old != new => self.node(cast(simpler, old)),
            _ => Ok(simpler),
        }
    }

    /// DataFusion evaluates `arguments` for the rows that `FILTER` leaves out too.
    fn guard(&self, arguments: &mut [Expr], filter: Option<&Expr>) -> Result<()> {
        let Some(filter) = filter.filter(|filter| !filter.is_volatile()) else {
            return Ok(());
        };
        let is_guarded = |argument: &Expr| match argument {
            Expr::Case(case) if case.else_expr.is_none() => {
                matches!(&case.when_then_expr[..], [(own, _)] if **own == *filter)
            }
            _ => false,
        };
        for argument in arguments {
            if !is_guarded(argument) && can_fail(argument, self.0.schema()) {
                *argument = when(filter.clone(), std::mem::take(argument)).end()?;
            }
        }
        Ok(())
    }

    fn aggregate(&self, mut call: AggregateFunction) -> Result<Expr> {
        call.params.order_by = distinct_keys(&call.params.order_by);
        self.guard(&mut call.params.args, call.params.filter.as_deref())?;
        if let Some(simplify) = call.func.simplify()
            && let simpler @ Expr::AggregateFunction(_) = simplify(call.clone(), self.0)?
        {
            return Ok(simpler);
        }
        Ok(Expr::AggregateFunction(call))
    }
}

/// Whether `expr` is an operation on literals that gives the same value for every row.
fn is_constant(expr: &Expr) -> Result<bool> {
    let is_operation = match expr {
        Expr::ScalarFunction(_) => !expr.is_volatile_node(),
        Expr::Cast(_) | Expr::TryCast(_) | Expr::Negative(_) | Expr::Not(_) | Expr::Case(_) => true,
        Expr::BinaryExpr(_) | Expr::Between(_) | Expr::InList(_) => true,
        Expr::Like(_) | Expr::SimilarTo(_) | Expr::IsNull(_) | Expr::IsNotNull(_) => true,
        Expr::IsTrue(_) | Expr::IsFalse(_) | Expr::IsUnknown(_) => true,
        Expr::IsNotTrue(_) | Expr::IsNotFalse(_) | Expr::IsNotUnknown(_) => true,
        Expr::Alias(alias) => alias.metadata.is_none(),
        _ => false,
    };
    let literal = |child: &Expr| match child {
        Expr::Literal(..) => Ok(TreeNodeRecursion::Continue),
        _ => Ok(TreeNodeRecursion::Stop),
    };
    Ok(is_operation && expr.apply_children(literal)? != TreeNodeRecursion::Stop)
}

/// For any other list, `array_has` is not the same as `IN`.
fn is_list_without_nulls(expr: &Expr) -> bool {
    matches!(expr.as_literal(), Some(ScalarValue::List(list))
        if !list.values().is_empty() && list.values().logical_null_count() == 0)
}

/// `coalesce`, with each argument evaluated once.
pub(super) fn volatile_coalesce() -> Arc<ScalarUDF> {
    let signature = Signature::variadic_any(Volatility::Immutable);
    Arc::new(ScalarUDF::from(VolatileCoalesce(signature)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct VolatileCoalesce(Signature);

impl ScalarUDFImpl for VolatileCoalesce {
    fn name(&self) -> &str {
        "volatile_coalesce"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types.first().cloned().unwrap_or(DataType::Null))
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        CoalesceFunc::new().return_field_from_args(call)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let mut arguments = ColumnarValue::values_to_arrays(&call.args)?.into_iter();
        let Some(mut first) = arguments.next() else {
            return internal_err!("coalesce has an argument");
        };
        for next in arguments {
            first = zip(&is_not_null(&first)?, &first, &next)?;
        }
        Ok(ColumnarValue::Array(first))
    }
}
