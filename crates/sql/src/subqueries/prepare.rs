//! Brings plans into the forms that decorrelation takes. It runs before type coercion, which then serves the
//! comparisons that it adds.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result, not_impl_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionState;
use datafusion::logical_expr::JoinType::{LeftAnti, LeftSemi};
use datafusion::logical_expr::expr::Exists;
use datafusion::logical_expr::utils::{conjunction, disjunction, merge_schema};
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, Projection, Sort, Values, cast, not};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use super::growth::GrowthLimit;
use super::outer_aggregates::{as_reference, refuse_unclaimed};
use super::plans::{
    Names, distinct, exprs_of, filter, named, one_row, project, subquery, union, unknown,
    with_columns,
};
use super::references::{
    Redirection, any_expr, any_part, each_part, free_in, has_subquery, is_lateral,
    seen_from_inside, subquery_of,
};
use super::set_operations::{self, is_set_operation};
use super::syntax::{row_fields, without_tag};
use crate::rewrite::keeping_names;

#[derive(Debug)]
pub(super) struct Prepare;

impl AnalyzerRule for Prepare {
    fn name(&self) -> &str {
        "manylane_prepare_subqueries"
    }

    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        let names = Names::new("__set_");
        let coerced = |plan: &LogicalPlan| coerced_schema(plan, config);
        let plan =
            plan.transform_down_with_subqueries(|node| match any_expr(&node, has_subquery) {
                true => keeping_names(node, |expr| {
                    expr.transform_up(|part| as_reference(part).map(Transformed::yes))
                }),
                false => Ok(Transformed::no(node)),
            })?;
        let prepared = plan.data.transform_up_with_subqueries(|node| {
            refuse_unclaimed(&node)?;
            let node = match node {
                LogicalPlan::Join(join) if is_set_operation(&join) => {
                    return set_operations::correct(join, coerced, &names).map(Transformed::yes);
                }
                LogicalPlan::Join(mut join) if is_lateral(&join) => {
                    let retyped = Redirection::retyping(&*coerced(&join.left)?)?;
                    join.right = Arc::new(retyped.in_plan(join.right.as_ref().clone())?);
                    LogicalPlan::Join(join)
                }
                LogicalPlan::Values(values) if is_computed(&values) => {
                    let rows = as_union(values)?;
                    return self.analyze(rows, config).map(Transformed::yes);
                }
                node if !any_expr(&node, has_subquery) => return Ok(Transformed::no(node)),
                node => node,
            };
            let columns = node.schema().columns();
            let node = match node {
                LogicalPlan::Sort(sort) => LogicalPlan::Sort(with_missing_columns(sort)?),
                node => node,
            };
            let mut retyped = Redirection::default();
            for input in node.inputs() {
                retyped
                    .0
                    .extend(Redirection::retyping(&*coerced(input)?)?.0);
            }
            let node = keeping_names(node, |expr| {
                let expr = expr.transform_up(|part| Ok(Transformed::yes(without_tag(part))))?;
                retyped.in_subqueries(expr.data).map(Transformed::yes)
            })?;
            with_columns(node.data, &columns).map(Transformed::yes)
        });
        Ok(prepared?.data)
    }
}

/// Spells out each `(a, b) IN (SELECT ...)` of a plan from manylane's dialect. It comes before the rules on numbers and
/// times, which then serve its comparisons.
pub fn expand_row_tests(plan: LogicalPlan) -> Result<LogicalPlan> {
    let names = Names::new("__row_");
    let is_row_test = |part: &Expr| matches!(part, Expr::InSubquery(test) if any_part(&test.expr, |own| row_fields(own).is_some()));
    let limit = GrowthLimit::of(&plan)?;
    let expanded = plan.transform_up_with_subqueries(|node| {
        if !any_expr(&node, |expr| any_part(expr, is_row_test)) {
            return Ok(Transformed::no(node));
        }
        let input = merge_schema(&node.inputs());
        let node = keeping_names(node, |expr| {
            expr.transform_up(|part| expand_row_test(without_tag(part), &input, &names))
        })?;
        limit.check(&node.data).map(|()| node)
    });
    Ok(expanded?.data)
}

/// The plan to store for a view of `query`, unless that has no subqueries. Its types are coerced. It is decorrelated
/// only in each statement that reads it, since its tables may have been replaced by then.
///
/// # Errors
/// If `state` cannot analyse the query.
pub fn view_with_subqueries(
    query: &LogicalPlan,
    state: &SessionState,
) -> Result<Option<LogicalPlan>> {
    let has_one = |node: &LogicalPlan| {
        Ok(matches!(node, LogicalPlan::Subquery(_)) || any_expr(node, has_subquery))
    };
    if !query.exists(has_one)? {
        return Ok(None);
    }
    let config = state.config_options();
    state
        .analyzer()
        .execute_and_check(query.clone(), config, |_, _| {})?;
    let prepared = Prepare.analyze(query.clone(), config)?;
    TypeCoercion::new()
        .analyze(prepared, &ConfigOptions::default())
        .map(Some)
}

/// The schema that `plan` will have. Until type coercion, a set operation has the types of its first input.
fn coerced_schema(plan: &LogicalPlan, config: &ConfigOptions) -> Result<Arc<DFSchema>> {
    let may_change = |node: &LogicalPlan| match node {
        LogicalPlan::Join(join) => Ok(matches!(join.join_type, LeftAnti | LeftSemi)),
        node => Ok(matches!(node, LogicalPlan::Union(_))),
    };
    if !plan.exists(may_change)? {
        return Ok(Arc::clone(plan.schema()));
    }
    // A plan's root would be coerced further, as a result.
    let wrapped = LogicalPlan::Subquery(subquery(plan.clone()));
    let coerced = TypeCoercion::new().analyze(wrapped, config)?;
    Ok(Arc::clone(coerced.schema()))
}

fn is_computed(values: &Values) -> bool {
    let mut cells = values.values.iter().flatten();
    cells.any(|cell| cell.contains_outer() || has_subquery(cell))
}

/// `VALUES` as a union of projections, in which subqueries and outer references have a row to be joined with.
fn as_union(values: Values) -> Result<LogicalPlan> {
    let columns = values.schema.columns();
    let rows = values.values.into_iter().map(|row| {
        let cells = row.into_iter().zip(values.schema.fields()).zip(&columns);
        let cells =
            cells.map(|((cell, field), name)| named(cast(cell, field.data_type().clone()), name));
        project(one_row(), cells.collect())
    });
    union(rows.collect::<Result<_>>()?, &columns)
}

/// Passes on to `sort` the columns that only its subqueries read. DataFusion's planner does that for its other ones.
fn with_missing_columns(mut sort: Sort) -> Result<Sort> {
    let mut missing: Vec<Column> = Vec::new();
    for key in &sort.expr {
        each_part(&key.expr, |part| {
            let free = subquery_of(part).map(|inner| free_in(&inner.subquery));
            for column in free.into_iter().flatten() {
                if !sort.input.schema().has_column(&column) && !missing.contains(&column) {
                    missing.push(column);
                }
            }
        });
    }
    match sort.input.as_ref() {
        LogicalPlan::Projection(Projection { expr, input, .. }) => {
            missing.retain(|column| input.schema().has_column(column));
            let exprs = [expr.clone(), exprs_of(&missing)].concat();
            sort.input = Arc::new(project(input.as_ref().clone(), exprs)?);
        }
        LogicalPlan::Distinct(Distinct::All(select))
            if let LogicalPlan::Projection(select) = select.as_ref()
                && let Some(column) = missing
                    .iter()
                    .find(|own| select.input.schema().has_column(own)) =>
        {
            return plan_err!(
                "For SELECT DISTINCT, ORDER BY expressions {column} must appear in select list"
            );
        }
        _ => {}
    }
    Ok(sort)
}

/// Spells `(a, b) IN (subquery)` with `EXISTS`.
///
/// It is unknown where no row is equal, and one differs only by NULLs. Such a pair has a NULL on one side or the
/// other, so only the rows that have one are compared with all of the other side.
fn expand_row_test(expr: Expr, input: &DFSchema, names: &Names) -> Result<Transformed<Expr>> {
    let Expr::InSubquery(test) = &expr else {
        return Ok(Transformed::yes(expr));
    };
    let (Some(values), LogicalPlan::Projection(select)) =
        (row_fields(&test.expr), test.subquery.subquery.as_ref())
    else {
        return Ok(Transformed::yes(expr));
    };
    let Some(members) = row_fields(&select.expr[0].clone().unalias()) else {
        return Ok(Transformed::yes(expr));
    };
    if any_part(&test.expr, Expr::is_volatile_node) {
        return not_impl_err!("a volatile function in a row before IN (SELECT ...)");
    }
    let values = values
        .into_iter()
        .map(|value| seen_from_inside(value, input));
    let values = values.collect::<Result<Vec<_>>>()?;
    let (members, columns) = names.assign("member", members);
    let rows = project(select.input.as_ref().clone(), members)?;
    let members = exprs_of(&columns);
    let pairs = values.iter().zip(&members);
    let is_equal = conjunction(pairs.map(|(value, member)| value.clone().eq(member.clone())));
    let is_equal = is_equal.expect("a row has a field");
    let has_null = |row: &[Expr]| disjunction(row.iter().cloned().map(Expr::is_null));
    let exists = |rows, conditions| {
        let rows = subquery(filter(rows, conditions)?);
        Result::<Expr>::Ok(Expr::Exists(Exists::new(rows, false)))
    };
    let is_unknown = is_equal.clone().is_null();
    let partial_rows = distinct(filter(rows.clone(), Vec::from_iter(has_null(&members)))?);
    let by_member = exists(partial_rows, vec![is_unknown.clone()])?;
    let by_value = has_null(&values).into_iter().chain([is_unknown]).collect();
    let by_value = exists(rows.clone(), by_value)?;
    let found = exists(rows, vec![is_equal])?.or(by_member.or(by_value).and(unknown()));
    Ok(Transformed::yes(if test.negated {
        not(found)
    } else {
        found
    }))
}
