//! Rewrites one operator as a chain of parts, each wholly for a kernel or wholly for DataFusion.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{Column, Literal, lit};
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalSortExpr, conjunction, split_conjunction};
use datafusion::physical_plan::aggregates::{AggregateExec, PhysicalGroupBy};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use manylane_common::{ExprRef, Plan};
use manylane_lower::{
    Lowered, NotFused, TopKFilterExec, check_aggregate, is_derived, is_leaf, value_type,
};

use super::is_one_row;
use super::isolate::{ComputedColumns, check_shape, hoist, is_costly, lift, obstacle};
use super::sort::source_column;
use crate::plan::{estimated_rows, merged};
use crate::scan::parquet::is_own_scan;
use crate::table::scan::TableScan;
use crate::upstream::float_order::plain_key;

/// The largest `LIMIT` of a top-k. Each partition keeps twice as many words.
const MAX_TOP_ROWS: usize = 1 << 20;

pub(super) enum SplitPart {
    Kernel(Plan),
    Host(Plan),
}

/// Parts, each the input of the next.
struct Chain {
    parts: Vec<SplitPart>,
    top: Plan,
}

/// The parts of `node`, lowest first.
pub(super) fn split(node: &Plan) -> Lowered<Vec<SplitPart>> {
    let chain = |input: &Plan| Chain {
        parts: Vec::new(),
        top: input.clone(),
    };
    if let Some(filter) = node.downcast_ref::<FilterExec>() {
        chain(filter.input()).filter(filter)
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        chain(projection.input()).projection(projection)
    } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        chain(aggregate.input()).aggregate(aggregate)
    } else if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        probe(join)
    } else if let Some(join) = with_one_row(node)? {
        probe(&join)
    } else if let Some(sort) = node.downcast_ref::<SortExec>() {
        top(sort).map(|top| vec![SplitPart::Kernel(top), SplitPart::Host(node.clone())])
    } else {
        Err(NotFused::no_form("this operator"))
    }
}

/// Whether `column` of `plan` is a source's that comes as codes into a small dictionary.
fn is_dictionary(mut plan: &Plan, mut column: usize) -> bool {
    while let Some(below) = source_column(plan, column) {
        (plan, column) = (plan.children()[0], below);
    }
    if let Some(table) = TableScan::of(plan) {
        return table.dictionaries().contains(&column);
    }
    // Without a dictionary, the length before each string takes four bytes alone.
    let statistics = is_own_scan(plan).then(|| {
        StatisticsContext::new()
            .compute(plan.as_ref(), &StatisticsArgs::new())
            .ok()
    });
    statistics.flatten().is_some_and(|all| {
        let sizes = all.column_statistics[column]
            .byte_size
            .get_value()
            .zip(all.num_rows.get_value());
        sizes.is_some_and(|(len_bytes, rows)| len_bytes / 3 < *rows)
    })
}

/// `node` as a hash join on a constant, if it is a join without keys that builds on at most one row.
fn with_one_row(node: &Plan) -> Lowered<Option<HashJoinExec>> {
    let nested = node.downcast_ref::<NestedLoopJoinExec>();
    if nested.is_none() && !node.is::<CrossJoinExec>() {
        return Ok(None);
    }
    let (build, rows) = (node.children()[0], node.children()[1]);
    if !is_one_row(build) && estimated_rows(build).is_none_or(|rows| rows > 1) {
        return Err(NotFused::no_form(
            "a join without keys of more than one row",
        ));
    }
    let kind = nested.map_or(JoinType::Inner, |join| *join.join_type());
    let join = HashJoinExecBuilder::new(build.clone(), rows.clone(), vec![(lit(0), lit(0))], kind)
        .with_filter(nested.and_then(|join| join.filter().cloned()))
        .with_projection_ref(nested.and_then(|join| join.projection().clone()))
        .with_partition_mode(PartitionMode::CollectLeft);
    Ok(Some(join.build()?))
}

/// A join has one table for all partitions, and is fused whole or not at all.
fn probe(join: &HashJoinExec) -> Lowered<Vec<SplitPart>> {
    if join.fetch().is_some() || join.left().boundedness().is_unbounded() {
        return Err(NotFused::no_form(
            "a join with a limit of its own or an endless build side",
        ));
    }
    let keys = join
        .on()
        .iter()
        .map(|(_, key)| (key, join.right().schema()));
    let residual = join.filter().map(|f| (f.expression(), f.schema().clone()));
    if let Some(why) = keys
        .chain(residual)
        .find_map(|(expr, schema)| obstacle(expr, &schema))
    {
        return Err(why);
    }
    let step = (join.builder())
        .with_partition_mode(PartitionMode::CollectLeft)
        .with_new_children(vec![merged(join.left().clone()), join.right().clone()])?
        .recompute_properties();
    Ok(vec![SplitPart::Kernel(step.build_exec()?)])
}

/// The step that spares `sort` the rows which cannot be among its first.
fn top(sort: &SortExec) -> Lowered<Plan> {
    let (input, key) = (sort.input(), sort.expr().first());
    let rows = (sort.fetch()).ok_or_else(|| NotFused::no_form("a sort without a LIMIT"))?;
    if rows > MAX_TOP_ROWS {
        return Err(NotFused(format!("its LIMIT is above {MAX_TOP_ROWS}")));
    }
    if input
        .equivalence_properties()
        .ordering_satisfy([key.clone()])?
    {
        return Err(NotFused(
            "its input is in order of its first key".to_owned(),
        ));
    }
    let key = PhysicalSortExpr::new(plain_key(&key.expr).clone(), key.options);
    obstacle(&key.expr, &input.schema()).map_or(Ok(()), Err)?;
    Ok(Arc::new(TopKFilterExec {
        input: input.clone(),
        key,
        rows,
    }))
}

impl Chain {
    fn push(&mut self, part: fn(Plan) -> SplitPart, node: impl ExecutionPlan) {
        self.top = Arc::new(node);
        self.parts.push(part(self.top.clone()));
    }

    fn host_columns(&self) -> ComputedColumns {
        ComputedColumns::new(self.top.schema().fields().len(), "__host")
    }

    /// Has DataFusion append `hosted` to the columns.
    fn append(&mut self, hosted: &ComputedColumns) -> Lowered<()> {
        if hosted.exprs.is_empty() {
            return Ok(());
        }
        let schema = self.top.schema();
        let kept = schema.fields().iter().enumerate().map(|(index, field)| {
            ProjectionExpr::new(Arc::new(Column::new(field.name(), index)), field.name())
        });
        let exprs = kept.chain(hosted.items());
        self.push(
            SplitPart::Host,
            ProjectionExec::try_new(exprs, self.top.clone())?,
        );
        Ok(())
    }

    /// Where a conjunct must see only the rows that those before it keep, the filter becomes two.
    fn filter(mut self, filter: &FilterExec) -> Lowered<Vec<SplitPart>> {
        if filter.fetch().is_some() {
            return Err(NotFused::no_form("a filter with a limit of its own"));
        }
        check_shape(filter.predicate())?;
        let schema = filter.input().schema();
        let all_columns: Vec<usize> = (0..schema.fields().len()).collect();
        let mut rest = &split_conjunction(filter.predicate())[..];
        let mut runs: Vec<(Vec<ExprRef>, Option<ComputedColumns>)> = Vec::new();
        while !rest.is_empty() {
            let mut hosted = self.host_columns();
            let conjuncts = rest.iter().enumerate();
            let fused: Vec<ExprRef> = conjuncts
                .take_while(|(index, expr)| *index == 0 || !is_costly(expr, &schema))
                .map_while(|(index, &expr)| hoist(expr, index > 0, &schema, &mut hosted).ok())
                .collect();
            let (taken, left) = rest.split_at(fused.len().max(1));
            let is_hosted =
                |(fused, original): (&ExprRef, &&ExprRef)| is_leaf(fused) && !is_leaf(original);
            let taken_exprs = taken.iter().copied().cloned();
            match (fused.iter().zip(taken).all(is_hosted), runs.last_mut()) {
                (true, Some((conjuncts, None))) => conjuncts.extend(taken_exprs),
                (true, _) => runs.push((taken_exprs.collect(), None)),
                (false, _) => runs.push((fused, Some(hosted))),
            }
            rest = left;
        }
        if runs.iter().all(|(_, hosted)| hosted.is_none()) {
            return Err(NotFused::no_form("its condition"));
        }
        let last = runs.len() - 1;
        for (index, (conjuncts, hosted)) in runs.into_iter().enumerate() {
            hosted.iter().try_for_each(|hosted| self.append(hosted))?;
            let columns = filter.projection().as_deref().filter(|_| index == last);
            let node = FilterExecBuilder::new(conjunction(conjuncts), self.top.clone())
                .apply_projection(Some(columns.unwrap_or(&all_columns).to_vec()))?
                .with_default_selectivity(filter.default_selectivity())
                .with_batch_size(filter.batch_size())
                .build()?;
            self.push(
                if hosted.is_some() {
                    SplitPart::Kernel
                } else {
                    SplitPart::Host
                },
                node,
            );
        }
        Ok(self.parts)
    }

    /// Items that are wholly the host's go above the kernel, where they do not part it from a filter.
    fn projection(mut self, projection: &ProjectionExec) -> Lowered<Vec<SplitPart>> {
        let (schema, output) = (projection.input().schema(), projection.schema());
        let mut hosted = self.host_columns();
        let mut fused = Vec::new();
        for ProjectionExpr { expr, alias } in projection.expr() {
            check_shape(expr)?;
            let known = hosted.exprs.len();
            let hoisted = hoist(expr, false, &schema, &mut hosted)?;
            let passes = expr.is::<Column>() || expr.is::<Literal>();
            let computes = is_leaf(&hoisted) == is_leaf(expr)
                && (is_derived(expr, &schema) || value_type(&expr.data_type(&schema)?).is_ok());
            if !(passes || computes) {
                hosted.exprs.truncate(known);
            }
            fused.push((passes || computes).then(|| ProjectionExpr::new(hoisted, alias)));
        }
        self.append(&hosted)?;
        if let Some(exprs) = fused.iter().cloned().collect::<Option<Vec<_>>>() {
            let node =
                ProjectionExec::try_new_with_schema_metadata(exprs, self.top.clone(), &output)?;
            self.push(SplitPart::Kernel, node);
            return Ok(self.parts);
        }
        let mut computed = ComputedColumns::new(0, "__fused");
        let mut above = Vec::new();
        for (fused, ProjectionExpr { expr, alias }) in fused.iter().zip(projection.expr()) {
            let expr = match fused {
                Some(fused) if !expr.is::<Literal>() => computed.column(&fused.expr),
                _ => lift(expr, false, &schema, &mut computed)?,
            };
            above.push(ProjectionExpr::new(expr, alias));
        }
        if computed.exprs.iter().all(is_leaf) {
            return Err(NotFused::no_form("what it computes"));
        }
        self.push(
            SplitPart::Kernel,
            ProjectionExec::try_new(computed.items(), self.top.clone())?,
        );
        let node = ProjectionExec::try_new_with_schema_metadata(above, self.top.clone(), &output)?;
        self.push(SplitPart::Host, node);
        Ok(self.parts)
    }

    fn aggregate(mut self, aggregate: &AggregateExec) -> Lowered<Vec<SplitPart>> {
        let calls = || aggregate.aggr_expr().iter().zip(aggregate.filter_expr());
        for (call, filter) in calls() {
            call.expressions()
                .iter()
                .chain(filter)
                .try_for_each(check_shape)?;
        }
        let keys = aggregate.group_expr().expr();
        keys.iter().try_for_each(|(key, _)| check_shape(key))?;
        check_aggregate(aggregate)?;
        let orders_strings = |call: &AggregateFunctionExpr| {
            let mut columns = call
                .expressions()
                .into_iter()
                .flat_map(|it| collect_columns(&it));
            call.field().data_type().is_string()
                && !columns.all(|it| is_dictionary(aggregate.input(), it.index()))
        };
        if calls().any(|(call, _)| orders_strings(call)) {
            return Err(NotFused(
                "a kernel would have to hash each string of its min or max, since they have no dictionary".to_owned(),
            ));
        }
        let schema = aggregate.input().schema();
        let mut hosted = self.host_columns();
        let keys = keys
            .iter()
            .map(|(key, name)| Ok((hoist(key, false, &schema, &mut hosted)?, name.clone())));
        let keys = match keys.collect::<Lowered<Vec<_>>>()? {
            none if none.is_empty() => aggregate.group_expr().clone(),
            keys => PhysicalGroupBy::new_single(keys),
        };
        let (mut fused_calls, mut fused_filters) = (Vec::new(), Vec::new());
        for (call, filter) in calls() {
            let mut fuse =
                |expr: &ExprRef, conditional| hoist(expr, conditional, &schema, &mut hosted);
            fused_filters.push(
                filter
                    .as_ref()
                    .map(|filter| fuse(filter, false))
                    .transpose()?,
            );
            let arguments = call.expressions();
            let fused = arguments
                .iter()
                .map(|argument| fuse(argument, filter.is_some()));
            let order = call
                .order_bys()
                .iter()
                .map(|key| key.expr.clone())
                .collect();
            let call = call.with_new_expressions(fused.collect::<Lowered<_>>()?, order);
            fused_calls.push(Arc::new(
                call.ok_or_else(|| NotFused::no_form("this aggregate"))?,
            ));
        }
        self.append(&hosted)?;
        let node = AggregateExec::try_new(
            *aggregate.mode(),
            keys,
            fused_calls,
            fused_filters,
            self.top.clone(),
            self.top.schema(),
        )?;
        self.push(SplitPart::Kernel, node);
        Ok(self.parts)
    }
}
