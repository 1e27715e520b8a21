//! Builds nodes and expressions whose types are already coerced.
//!
//! Columns are found by name, and each that a rewrite adds has a name of its own. So their order does not matter
//! until [`with_columns`] restores it.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, NullEquality, Result, ScalarValue};
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::{
    conjunction, disjunction, split_binary_owned, split_conjunction_owned,
};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Case, Distinct, DistinctOn, EmptyRelation, Expr, ExprSchemable, Filter,
    Join, JoinConstraint, JoinType, Limit, LogicalPlan, Operator, Projection, Sort, SortExpr,
    Subquery, Union, Window, WindowFrame, cast, lit,
};

/// A source of names that no other column has.
pub(super) struct Names {
    prefix: &'static str,
    count: Cell<usize>,
}

impl Names {
    pub fn new(prefix: &'static str) -> Self {
        let count = Cell::new(0);
        Self { prefix, count }
    }

    pub fn next(&self, role: &str) -> Column {
        self.count.set(self.count.get() + 1);
        Column::new_unqualified(format!("{}{role}_{}", self.prefix, self.count.get()))
    }

    /// Each of `exprs` under a new name, and those names.
    pub fn assign(
        &self,
        role: &str,
        exprs: impl IntoIterator<Item = Expr>,
    ) -> (Vec<Expr>, Vec<Column>) {
        let assign = |expr| {
            let column = self.next(role);
            (named(expr, &column), column)
        };
        exprs.into_iter().map(assign).unzip()
    }
}

/// `expr` as an output whose name is that of `column`.
pub(super) fn named(expr: Expr, column: &Column) -> Expr {
    match expr.unalias() {
        Expr::Column(own) if own == *column => Expr::Column(own),
        expr => expr.alias_qualified(column.relation.clone(), &column.name),
    }
}

pub(super) fn exprs_of(columns: &[Column]) -> Vec<Expr> {
    columns.iter().cloned().map(Expr::Column).collect()
}

pub(super) fn outputs(plan: &LogicalPlan) -> Vec<Expr> {
    exprs_of(&plan.schema().columns())
}

/// `expr`, with each column of `from` replaced by the expression at its place in `to`.
pub(super) fn replace_columns(expr: Expr, from: &[Column], to: &[Expr]) -> Result<Expr> {
    let place = |column: &Column| {
        let by_name = |known: &Column| column.relation.is_none() && known.name == column.name;
        let exact = from.iter().position(|known| known == column);
        exact.or_else(|| from.iter().position(by_name))
    };
    let replaced = expr.transform_up(|part| {
        Ok(match part.try_as_col().and_then(place) {
            Some(place) => Transformed::yes(to[place].clone()),
            None => Transformed::no(part),
        })
    });
    Ok(replaced?.data)
}

pub(super) fn null_of(ty: &DataType) -> Result<Expr> {
    Ok(lit(ScalarValue::try_from(ty)?))
}

pub(super) fn unknown() -> Expr {
    lit(ScalarValue::Boolean(None))
}

/// `expr` as a `ty`. Unlike `cast_to`, this never enters a subquery.
pub(super) fn typed(expr: Expr, ty: &DataType, schema: &DFSchema) -> Result<Expr> {
    Ok(match expr.get_type(schema)? == *ty {
        true => expr,
        false => cast(expr, ty.clone()),
    })
}

/// `CASE WHEN condition THEN value ELSE otherwise END`.
pub(super) fn choose(condition: Expr, value: Expr, otherwise: Option<Expr>) -> Expr {
    let arms = vec![(Box::new(condition), Box::new(value))];
    Expr::Case(Case::new(None, arms, otherwise.map(Box::new)))
}

/// `condition IS TRUE`, which DataFusion's logical and physical plans disagree on the nullability of.
pub(super) fn is_true(condition: Expr) -> Expr {
    choose(condition, lit(true), Some(lit(false)))
}

pub(super) fn without_casts(mut expr: Expr) -> Expr {
    while let Expr::Cast(cast) = expr {
        expr = *cast.expr;
    }
    expr
}

pub(super) fn binary(left: Expr, op: Operator, right: Expr) -> Expr {
    Expr::BinaryExpr(BinaryExpr::new(Box::new(left), op, Box::new(right)))
}

/// `left IS NOT DISTINCT FROM right`.
pub(super) fn same(left: Expr, right: Expr) -> Expr {
    binary(left, Operator::IsNotDistinctFrom, right)
}

pub(super) fn subquery(plan: LogicalPlan) -> Subquery {
    Subquery {
        outer_ref_columns: plan.all_out_ref_exprs(),
        subquery: Arc::new(plan),
        spans: Default::default(),
    }
}

pub(super) fn one_row() -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation {
        produce_one_row: true,
        schema: Arc::new(DFSchema::empty()),
    })
}

pub(super) fn project(plan: LogicalPlan, exprs: Vec<Expr>) -> Result<LogicalPlan> {
    Projection::try_new(exprs, Arc::new(plan)).map(LogicalPlan::Projection)
}

/// `plan` with `exprs` after its own columns.
pub(super) fn extend(plan: LogicalPlan, exprs: Vec<Expr>) -> Result<LogicalPlan> {
    if exprs.is_empty() {
        return Ok(plan);
    }
    let exprs = [outputs(&plan), exprs].concat();
    project(plan, exprs)
}

/// `plan` with just `columns`, in their order.
pub(super) fn with_columns(plan: LogicalPlan, columns: &[Column]) -> Result<LogicalPlan> {
    match plan.schema().columns() == columns {
        true => Ok(plan),
        false => project(plan, exprs_of(columns)),
    }
}

pub(super) fn filter(plan: LogicalPlan, conjuncts: Vec<Expr>) -> Result<LogicalPlan> {
    match conjunction(conjuncts) {
        Some(predicate) => Filter::try_new(predicate, Arc::new(plan)).map(LogicalPlan::Filter),
        None => Ok(plan),
    }
}

pub(super) fn aggregate(
    plan: LogicalPlan,
    keys: Vec<Expr>,
    calls: Vec<Expr>,
) -> Result<LogicalPlan> {
    Aggregate::try_new(Arc::new(plan), keys, calls).map(LogicalPlan::Aggregate)
}

pub(super) fn distinct(plan: LogicalPlan) -> LogicalPlan {
    LogicalPlan::Distinct(Distinct::All(Arc::new(plan)))
}

pub(super) fn sort(plan: LogicalPlan, order: Vec<SortExpr>) -> LogicalPlan {
    match order.is_empty() {
        true => plan,
        false => LogicalPlan::Sort(Sort {
            expr: order,
            input: Arc::new(plan),
            fetch: None,
        }),
    }
}

pub(super) fn limit(plan: LogicalPlan, rows: i64) -> LogicalPlan {
    LogicalPlan::Limit(Limit {
        skip: None,
        fetch: Some(Box::new(lit(rows))),
        input: Arc::new(plan),
    })
}

/// `UNION ALL` of `inputs`, whose types agree, under the names of `columns`.
pub(super) fn union(inputs: Vec<LogicalPlan>, columns: &[Column]) -> Result<LogicalPlan> {
    let places: Vec<_> = (0..columns.len())
        .map(|place| Column::new_unqualified(format!("column{place}")))
        .collect();
    let rename = |plan: LogicalPlan, names: &[Column]| {
        let exprs = outputs(&plan).into_iter().zip(names);
        project(plan, exprs.map(|(expr, name)| named(expr, name)).collect())
    };
    let inputs = match <[_; 1]>::try_from(inputs) {
        Ok([only]) => return rename(only, columns),
        Err(inputs) => inputs.into_iter(),
    };
    let inputs = inputs.map(|input| rename(input, &places).map(Arc::new));
    let union = Union::try_new_with_loose_types(inputs.collect::<Result<_>>()?)?;
    rename(LogicalPlan::Union(union), columns)
}

/// `plan` with one more column, `name`, which counts the rows of each partition from 1.
pub(super) fn number_rows(
    plan: LogicalPlan,
    partition_by: Vec<Expr>,
    order_by: Vec<SortExpr>,
    name: &Column,
) -> Result<LogicalPlan> {
    let mut call = WindowFunction::new(row_number_udwf(), Vec::new());
    call.params.window_frame = WindowFrame::new(None);
    (call.params.partition_by, call.params.order_by) = (partition_by, order_by);
    Window::try_new(vec![named(call.into(), name)], Arc::new(plan)).map(LogicalPlan::Window)
}

/// `DISTINCT ON` as the first row of each partition of a window.
pub(super) fn first_rows(node: DistinctOn, names: &Names) -> Result<LogicalPlan> {
    let order = node.sort_expr.unwrap_or_default();
    // The order starts with the `ON` expressions.
    let width = node.on_expr.len();
    let ties = order.iter().skip(width).map(|key| key.expr.clone());
    let (computed, keys) = names.assign("order", node.on_expr.into_iter().chain(ties));
    let order = order.iter().zip(exprs_of(&keys));
    let order: Vec<_> = order.map(|(key, column)| key.with_expr(column)).collect();
    let (partition, number) = (exprs_of(&keys[..width]), names.next("row"));
    let input = extend(Arc::unwrap_or_clone(node.input), computed)?;
    let plan = number_rows(input, partition, order.clone(), &number)?;
    let plan = filter(plan, vec![Expr::Column(number).eq(lit(1_u64))])?;
    // The sort comes last, since the join of a subquery would not keep its order.
    let (selected, columns) = names.assign("selected", node.select_expr);
    let plan = sort(extend(plan, selected)?, order);
    let exprs = exprs_of(&columns).into_iter().zip(node.schema.columns());
    project(plan, exprs.map(|(expr, name)| named(expr, &name)).collect())
}

pub(super) fn join(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    conditions: Vec<Expr>,
) -> Result<LogicalPlan> {
    let mut schema = left.schema().as_ref().clone();
    schema.merge(right.schema());
    let conditions = (conditions.into_iter()).map(|condition| as_equalities(condition, &schema));
    let join = Join::try_new(
        Arc::new(left),
        Arc::new(right),
        Vec::new(),
        conjunction(conditions.collect::<Result<Vec<_>>>()?),
        kind,
        JoinConstraint::On,
        NullEquality::NullEqualsNothing,
        false,
    );
    join.map(LogicalPlan::Join)
}

/// Spells `IS NOT DISTINCT FROM` with `=`. All of a join's keys must treat NULL alike, so it could otherwise be a key
/// only where no plain equality is.
fn as_equalities(condition: Expr, schema: &DFSchema) -> Result<Expr> {
    let Expr::BinaryExpr(BinaryExpr {
        left,
        op: Operator::IsNotDistinctFrom,
        right,
    }) = &condition
    else {
        return Ok(condition);
    };
    let (left, right) = (left.as_ref().clone(), right.as_ref().clone());
    let ty = left.get_type(schema)?;
    if ty.is_null() {
        return Ok(lit(true));
    }
    if !left.nullable(schema)? && !right.nullable(schema)? {
        return Ok(left.eq(right));
    }
    let filler = match ScalarValue::new_default(&ty) {
        Ok(filler) if !ty.is_nested() && filler.data_type() == ty => lit(filler),
        _ => return Ok(condition),
    };
    let filled = |side: &Expr| choose(side.clone().is_null(), filler.clone(), Some(side.clone()));
    let values = filled(&left).eq(filled(&right));
    // DataFusion names a join's keys without their casts, and two keys must not differ only by those.
    let is_null = |side: Expr| without_casts(side).is_null();
    Ok(values.and(is_null(left).eq(is_null(right))))
}

/// A join's keys and its filter, as conjuncts.
pub(super) fn join_conditions(join: &Join) -> Vec<Expr> {
    let op = match join.null_equality {
        NullEquality::NullEqualsNothing => Operator::Eq,
        NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
    };
    let keys = (join.on.iter()).map(|(left, right)| binary(left.clone(), op, right.clone()));
    keys.chain(join.filter.iter().cloned().flat_map(conjuncts))
        .collect()
}

/// Conditions that are all true just where `predicate` is. Those that every arm of an `OR` has come out of it.
pub(super) fn conjuncts(predicate: Expr) -> Vec<Expr> {
    let factor = |conjunct: Expr| {
        let arms = split_binary_owned(conjunct.clone(), Operator::Or);
        let arms: Vec<_> = arms.into_iter().map(split_conjunction_owned).collect();
        let mut common = arms[0].clone();
        common.retain(|part| !part.is_volatile() && arms.iter().all(|arm| arm.contains(part)));
        if common.is_empty() {
            return vec![conjunct];
        }
        let rest =
            |arm: Vec<Expr>| conjunction(arm.into_iter().filter(|part| !common.contains(part)));
        let rest: Option<Vec<_>> = arms.into_iter().map(rest).collect();
        common.extend(rest.and_then(disjunction));
        common
    };
    let conjuncts = split_conjunction_owned(predicate);
    conjuncts.into_iter().flat_map(factor).collect()
}
