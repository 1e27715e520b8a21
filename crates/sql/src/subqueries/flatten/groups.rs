//! Flattens the operators that take several rows together. Each must keep the rows of different outer rows apart.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result, ScalarValue, internal_err};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, GroupingSet, JoinType, LogicalPlan, Window, cast, lit,
};

use super::{Flat, Flattener, Link, as_key};
use crate::subqueries::plans::{self, binary, choose, exprs_of, named, null_of, outputs};

impl Flattener<'_> {
    /// `flat`, and columns of it that are equal in two rows just if those belong to the same outer rows.
    fn keyed(&self, mut flat: Flat) -> Result<(Flat, Vec<Expr>)> {
        let has_only_keys = flat.has_only_keys();
        let conditions = match &mut flat.link {
            Link::Conditions(conditions) if has_only_keys => conditions,
            _ => return self.bind(flat).map(|(flat, keys)| (flat, exprs_of(&keys))),
        };
        let (mut keys, mut computed) = (Vec::new(), Vec::new());
        for condition in conditions {
            let Some((inner, op, outer)) = as_key(condition) else {
                continue;
            };
            let mut key = inner.clone();
            if key.try_as_col().is_none() {
                let column = self.names.next("key");
                computed.push(named(key, &column));
                key = Expr::Column(column);
                *condition = binary(key.clone(), op, outer.clone());
            }
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Ok((flat.map_plan(|plan| plans::extend(plan, computed))?, keys))
    }

    /// The groups of `node` for each outer row. Without `GROUP BY`, an outer row that has no input lacks its one group.
    pub fn groups(&self, node: &Aggregate) -> Result<Flat> {
        // A key that is repeated has one column.
        let own_keys = grouping_set_to_exprlist(&node.group_expr)?;
        let key_count = own_keys.len();
        let exprs: Vec<_> = (own_keys.into_iter().chain(&node.aggr_expr).cloned()).collect();
        let (flat, exprs) = self.evaluating(self.flatten(&node.input)?, &exprs)?;
        let (flat, keys) = self.keyed(flat)?;
        let exprs = exprs.into_iter().zip(node.schema.columns());
        let mut groups: Vec<_> = exprs.map(|(expr, name)| named(expr, &name)).collect();
        let mut calls = groups.split_off(key_count);
        if !flat.order.is_empty() {
            let order = |part: Expr| match part {
                Expr::AggregateFunction(mut call)
                    if matches!(
                        call.func.name(),
                        "array_agg" | "string_agg" | "first_value" | "last_value"
                    ) && call.params.order_by.is_empty()
                        && !call.params.distinct =>
                {
                    call.params.order_by.clone_from(&flat.order);
                    Ok(Transformed::yes(Expr::AggregateFunction(call)))
                }
                part => Ok(Transformed::no(part)),
            };
            let ordered = calls
                .into_iter()
                .map(|call| Ok(call.transform_up(order)?.data));
            calls = ordered.collect::<Result<_>>()?;
        }
        for key in keys {
            if !groups.contains(&key) {
                groups.push(key);
            }
        }
        Ok(Flat::new(
            plans::aggregate(flat.plan, groups, calls)?,
            flat.link,
        ))
    }

    pub(super) fn aggregate(&self, node: &Aggregate) -> Result<Flat> {
        if let [Expr::GroupingSet(sets)] = &node.group_expr[..] {
            return self.flatten(&self.union_of_sets(node, sets)?);
        }
        let groups = self.groups(node)?;
        if !node.group_expr.is_empty() {
            return Ok(groups);
        }
        let (domain, keys) = self.domain()?;
        let conditions = self.substitute_all(&self.conditions(&groups)?, &keys, domain.schema())?;
        let plan = plans::join(domain, groups.plan, JoinType::Left, conditions)?;
        let mut exprs = Vec::new();
        for (call, column) in node.aggr_expr.iter().zip(node.schema.columns()) {
            let value = with_empty_value(call, Expr::Column(column.clone()), plan.schema())?;
            exprs.push(named(value, &column));
        }
        self.project(Flat::new(plan, Link::Domain(keys)), exprs)
    }

    /// Grouping sets as a union of plain aggregates, since the empty set has a row even without input.
    fn union_of_sets(&self, node: &Aggregate, sets: &GroupingSet) -> Result<LogicalPlan> {
        let sets = enumerate(sets);
        let all_keys = grouping_set_to_exprlist(&node.group_expr)?;
        let type_at = |place: usize| node.schema.field(place).data_type();
        let (mut branches, mut masks) = (Vec::new(), Vec::new());
        for set in &sets {
            let (mut keys, mut exprs, mut mask) = (Vec::new(), Vec::new(), 0_u64);
            for (place, key) in all_keys.iter().copied().enumerate() {
                mask = mask << 1 | u64::from(!set.contains(key));
                exprs.push(match set.contains(key) {
                    true => {
                        let column = self.names.next("group");
                        keys.push(named(key.clone(), &column));
                        Expr::Column(column)
                    }
                    false => null_of(type_at(place))?,
                });
            }
            // DataFusion's id has a bit for each absent key, and above those the number of equal sets before.
            let repeats = masks.iter().filter(|earlier| **earlier == mask).count() as u64;
            let id = repeats.checked_shl(all_keys.len() as u32).unwrap_or(0) | mask;
            masks.push(mask);
            exprs.push(lit(ScalarValue::from(id).cast_to(type_at(all_keys.len()))?));
            let (calls, columns) = self.names.assign("value", node.aggr_expr.clone());
            exprs.extend(exprs_of(&columns));
            let groups = match keys.is_empty() && calls.is_empty() {
                true => plans::one_row(),
                false => plans::aggregate(node.input.as_ref().clone(), keys, calls)?,
            };
            branches.push(plans::project(groups, self.names.assign("value", exprs).0)?);
        }
        plans::union(branches, &node.schema.columns())
    }

    pub(super) fn distinct(&self, input: &LogicalPlan) -> Result<Flat> {
        let (flat, _) = self.keyed(self.flatten(input)?)?;
        let flat = self.project(Flat::new(flat.plan, flat.link), outputs(input))?;
        flat.map_plan(|plan| Ok(plans::distinct(plan)))
    }

    pub(super) fn window(&self, node: &Window) -> Result<Flat> {
        let (flat, calls) = self.evaluating(self.flatten(&node.input)?, &node.window_expr)?;
        let (flat, keys) = self.keyed(flat)?;
        let names = node
            .schema
            .columns()
            .split_off(node.input.schema().fields().len());
        let partition = |(call, name): (Expr, Column)| match call.unalias_nested().data {
            Expr::WindowFunction(mut call) => {
                let own = &mut call.params.partition_by;
                own.retain(|key| !keys.contains(key));
                own.splice(0..0, keys.iter().cloned());
                Ok(named(Expr::WindowFunction(call), &name))
            }
            other => internal_err!("{other} is no window function"),
        };
        let calls = calls
            .into_iter()
            .zip(names)
            .map(partition)
            .collect::<Result<_>>()?;
        flat.map_plan(|plan| Window::try_new(calls, Arc::new(plan)).map(LogicalPlan::Window))
    }

    pub(super) fn limit(
        &self,
        flat: Flat,
        skip: Option<Expr>,
        fetch: Option<Expr>,
    ) -> Result<Flat> {
        let or = |count: Option<Expr>, default: i64| match count {
            None => lit(default),
            Some(count) => choose(count.clone().is_null(), lit(default), Some(count)),
        };
        let (flat, counts) = self.evaluating(flat, &[or(skip, 0), or(fetch, i64::MAX)])?;
        let (flat, keys) = self.keyed(flat)?;
        let (column, order) = (self.names.next("row"), flat.order.clone());
        let number = cast(Expr::Column(column.clone()), DataType::Int64);
        let conditions = vec![
            number.clone().gt(counts[0].clone()),
            (number - counts[0].clone()).lt_eq(counts[1].clone()),
        ];
        flat.map_plan(|plan| {
            plans::filter(plans::number_rows(plan, keys, order, &column)?, conditions)
        })
    }
}

fn enumerate(sets: &GroupingSet) -> Vec<Vec<Expr>> {
    match sets {
        GroupingSet::GroupingSets(sets) => sets.clone(),
        GroupingSet::Rollup(keys) => (0..=keys.len())
            .map(|count| keys[..count].to_vec())
            .collect(),
        GroupingSet::Cube(keys) => keys.iter().fold(vec![Vec::new()], |sets, key| {
            let both = |set: Vec<Expr>| [[&set[..], std::slice::from_ref(key)].concat(), set];
            sets.into_iter().flat_map(both).collect()
        }),
    }
}

/// The value of the aggregate `call`, where `value` is NULL for an outer row without input: a count is then 0.
pub(in crate::subqueries) fn with_empty_value(
    call: &Expr,
    value: Expr,
    schema: &DFSchema,
) -> Result<Expr> {
    let Expr::AggregateFunction(call) = call.clone().unalias_nested().data else {
        return internal_err!("{call} is no aggregate");
    };
    let empty = call.func.default_value(&value.get_type(schema)?)?;
    Ok(match empty.is_null() {
        true => value,
        false => choose(value.clone().is_null(), lit(empty), Some(value)),
    })
}
