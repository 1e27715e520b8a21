//! The types of a statement's parameters and columns, before it has values.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CaseWhen, Expr, Query, Value, VisitorMut, visit_expressions,
};
use futures::future::BoxFuture;
use manylane_io::CopyJob;
use manylane_sql::{
    Parameters, ReportKind, Statement, copy_within, describe, placeholder_name, visit_statement,
};

use super::Session;

/// What [`Session::signature`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Signature {
    /// The types of `$1`, `$2` and so on.
    pub parameters: Vec<DataType>,
    /// Absent if it has no result.
    pub columns: Option<SchemaRef>,
}

/// The parameters for which DataFusion finds no type, or a wrong one.
#[derive(Default)]
struct ParameterTypes {
    /// After `ANY` or `ALL`. Each becomes a plain comparison, which gives the type of its items.
    lists: HashSet<String>,
    /// After `LIMIT` or `OFFSET`.
    counts: HashSet<String>,
}

impl VisitorMut for ParameterTypes {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        visit_expressions(&query.limit_clause, |expr| {
            self.counts
                .extend(placeholder_name(expr).map(|name| format!("${name}")));
            ControlFlow::Continue(())
        })
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Expr::AnyOp {
            left,
            compare_op,
            right,
            ..
        }
        | Expr::AllOp {
            left,
            compare_op,
            right,
        } = expr
            && let Some(name) = placeholder_name(right)
        {
            self.lists.insert(format!("${name}"));
            *expr = Expr::BinaryOp {
                left: left.clone(),
                op: compare_op.clone(),
                right: right.clone(),
            };
        } else if let Expr::Cast { expr: operand, .. } = expr
            && placeholder_name(operand).is_some()
        {
            // `CASE WHEN $1 = NULL::T THEN NULL::T END` has the cast's type, and gives it to the parameter.
            let parameter = std::mem::replace(operand, Box::new(Expr::value(Value::Null)));
            let condition = Expr::BinaryOp {
                left: parameter,
                op: BinaryOperator::Eq,
                right: Box::new(expr.clone()),
            };
            *expr = Expr::Case {
                case_token: AttachedToken::empty(),
                end_token: AttachedToken::empty(),
                operand: None,
                conditions: vec![CaseWhen {
                    condition,
                    result: expr.clone(),
                }],
                else_result: None,
            };
        }
        ControlFlow::Continue(())
    }
}

impl Session {
    /// Plans a statement without running it. A parameter whose type is not `known` takes that of what it is compared
    /// with or stored in. Any others are all text, or all `DOUBLE`, `DOUBLE[]` or `BIGINT`, whichever first makes sense.
    pub fn signature<'a>(
        &'a self,
        statement: &'a Statement,
        known: &'a [Option<DataType>],
    ) -> BoxFuture<'a, Result<Signature>> {
        Box::pin(async move {
            let (state, mut statement, mut types) =
                (self.current_state()?, statement.clone(), known.to_vec());
            copy_within(&mut statement.tree)
                .map(CopyJob::take)
                .transpose()?;
            let (mut tree, mut special) = (statement.tree.clone(), ParameterTypes::default());
            let _ = visit_statement(&mut tree, &mut special);
            if types.contains(&None)
                && let Ok(plan) = self.plan(tree, &state).await
            {
                let inferred = plan.get_parameter_types().unwrap_or_default();
                for (number, ty) in (1..).zip(&mut types).filter(|(_, ty)| ty.is_none()) {
                    let name = format!("${number}");
                    let found = inferred
                        .get(&name)
                        .cloned()
                        .flatten()
                        .filter(|ty| !ty.is_null());
                    *ty = match special.lists.contains(&name) {
                        true => Some(DataType::new_list(found.unwrap_or(DataType::Utf8), true)),
                        false if special.counts.contains(&name) => Some(DataType::Int64),
                        false => found,
                    };
                }
            }
            let attempt = async |guess: &DataType| {
                let parameters: Vec<_> = types
                    .iter()
                    .map(|ty| ty.as_ref().unwrap_or(guess).clone())
                    .collect();
                let nulls = (1..)
                    .zip(&parameters)
                    .map(|(number, ty)| Ok((format!("{number}"), ScalarValue::try_from(ty)?)));
                let mut bound = [statement.clone()];
                nulls
                    .collect::<Result<Parameters>>()?
                    .allow_unused()
                    .bind(&mut bound)?;
                let [bound] = bound;
                let (gives_rows, report) = (bound.may_give_rows(), bound.report);
                if !gives_rows && !types.contains(&None) {
                    return Ok(Signature {
                        parameters,
                        columns: None,
                    });
                }
                let columns = match self.plan(bound.tree, &state).await? {
                    plan if report == Some(ReportKind::Describe) => {
                        Some(describe::describe(plan.schema())?.schema())
                    }
                    plan if report.is_some() => {
                        let nothing = RecordBatch::new_empty(Arc::new(Schema::empty()));
                        Some(describe::summary(plan.schema().fields(), &nothing)?.schema())
                    }
                    plan @ (LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)) => {
                        Some(plan.schema().inner().clone())
                    }
                    // Its plan is stored where only running it can look.
                    LogicalPlan::Statement(_) if gives_rows => {
                        return not_impl_err!("the columns of EXECUTE are known only once it runs");
                    }
                    plan => {
                        Some(state.optimize(&plan)?.schema().inner().clone()).filter(|_| gives_rows)
                    }
                };
                Ok(Signature {
                    parameters,
                    columns,
                })
            };
            let first = attempt(&DataType::Utf8).await;
            let guesses = [
                DataType::Float64,
                DataType::new_list(DataType::Float64, true),
                DataType::Int64,
            ];
            for guess in guesses
                .iter()
                .filter(|_| first.is_err() && types.contains(&None))
            {
                if let Ok(signature) = attempt(guess).await {
                    return Ok(signature);
                }
            }
            first
        })
    }
}
