//! Makes the operators for a [tree](super::join_order) of a graph's joins. Each keeps only the columns needed above it.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{JoinSide, JoinType, NullEquality, Result, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::filter::FilterExecBuilder;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode,
};
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_common::{ExprRef, Plan};

use super::join_graph::{Dependence, JoinGraph, Key, RelationSet};
use super::join_order::JoinTree;
use crate::plan::map_columns;

/// The graph's numbers of some columns.
type ColumnSet = BTreeSet<usize>;

/// A plan, with the graph's number of each of its columns.
struct Numbered {
    plan: Plan,
    columns: Vec<usize>,
}

impl Numbered {
    fn position(&self, number: usize) -> Option<usize> {
        self.columns.iter().position(|&own| own == number)
    }

    /// `expr`, which reads the graph's columns, on these.
    fn bind(&self, expr: &ExprRef) -> ExprRef {
        map_columns(expr, |it| {
            Arc::new(Column::new(
                it.name(),
                self.position(it.index()).unwrap_or(usize::MAX),
            ))
        })
    }

    fn filter(self, conditions: Vec<ExprRef>, needed: &ColumnSet) -> Result<Self> {
        if conditions.is_empty() {
            return Ok(self);
        }
        let (projection, columns) = keep(&self.columns, needed);
        let filter = FilterExecBuilder::new(self.bind(&conjunction(conditions)), self.plan);
        Ok(Self {
            plan: Arc::new(filter.apply_projection(Some(projection))?.build()?),
            columns,
        })
    }
}

/// The positions among `columns` of those that are `needed`, and their numbers.
fn keep(columns: &[usize], needed: &ColumnSet) -> (Vec<usize>, Vec<usize>) {
    (columns.iter().copied().enumerate())
        .filter(|(_, number)| needed.contains(number))
        .unzip()
}

fn read_by<'a>(exprs: impl IntoIterator<Item = &'a ExprRef>) -> ColumnSet {
    exprs
        .into_iter()
        .flat_map(collect_columns)
        .map(|it| it.index())
        .collect()
}

/// How DataFusion or a cluster is to share out a hash join that builds on so many rows and columns.
pub(super) fn partition_mode(rows: f64, width: usize, config: &ConfigOptions) -> PartitionMode {
    let limits = &config.optimizer;
    let is_small = rows < limits.hash_join_single_partition_threshold_rows as f64
        && rows * 8.0 * (width as f64) < limits.hash_join_single_partition_threshold as f64;
    match is_small || config.execution.target_partitions == 1 || !limits.repartition_joins {
        true => PartitionMode::CollectLeft,
        false => PartitionMode::Partitioned,
    }
}

pub(super) struct JoinPlanner<'a> {
    pub graph: &'a JoinGraph,
    pub config: &'a ConfigOptions,
}

impl JoinPlanner<'_> {
    /// The plan of `tree` that gives `output`, under the names of `schema`.
    pub(super) fn plan(
        &self,
        tree: &JoinTree,
        output: &[ExprRef],
        schema: &Schema,
    ) -> Result<Plan> {
        let joined = self.subtree(tree, &read_by(output))?;
        let items = output.iter().zip(schema.fields());
        let items = Vec::from_iter(
            items.map(|(expr, field)| ProjectionExpr::new(joined.bind(expr), field.name())),
        );
        let is_in_place = |(index, item): (usize, &ProjectionExpr)| {
            item.expr.downcast_ref().map(Column::index) == Some(index)
        };
        if *joined.plan.schema() == *schema && items.iter().enumerate().all(is_in_place) {
            return Ok(joined.plan);
        }
        Ok(Arc::new(ProjectionExec::try_new_with_schema_metadata(
            items,
            joined.plan,
            schema,
        )?))
    }

    /// The conditions that can be applied to `set`, and to none of its `parts`.
    fn conditions(&self, set: RelationSet, parts: &[RelationSet]) -> Vec<ExprRef> {
        // That on a dependent relation alone was written above its join.
        let is_ready = |read: RelationSet, set: RelationSet| {
            read & !set == 0 && self.dependence(set).is_none()
        };
        let is_new = |read| is_ready(read, set) && !parts.iter().any(|&part| is_ready(read, part));
        (self
            .graph
            .conditions
            .iter()
            .filter(|it| is_new(it.relations)))
        .map(|it| it.expr.clone())
        .collect()
    }

    fn dependence(&self, set: RelationSet) -> Option<&Dependence> {
        set.is_power_of_two().then(|| {
            self.graph.relations[set.ilog2() as usize]
                .dependence
                .as_ref()
        })?
    }

    /// The equalities between the two sides, each with the build side's key first.
    fn keys(&self, build: &JoinTree, probe: &JoinTree) -> Vec<(ExprRef, ExprRef)> {
        let has = |tree: &JoinTree, key: &Key| tree.set >> key.relation & 1 == 1;
        // All of a class are equal by now. That of the pipeline's own input needs no lookup.
        let nearest = |mut tree: &JoinTree, class: &[Key]| {
            while let Some([build, probe]) = tree.sides.as_deref() {
                tree = if class.iter().any(|key| has(probe, key)) {
                    probe
                } else {
                    build
                };
            }
            Some(class.iter().find(|key| has(tree, key))?.expr.clone())
        };
        let classes = self.graph.classes.iter().map(|class| &class[..]);
        let all = classes.chain(self.graph.equalities.iter().map(|pair| &pair[..]));
        all.filter_map(|class| nearest(build, class).zip(nearest(probe, class)))
            .collect()
    }

    fn subtree(&self, tree: &JoinTree, needed: &ColumnSet) -> Result<Numbered> {
        let Some([build, probe]) = tree.sides.as_deref() else {
            let relation = &self.graph.relations[tree.set.ilog2() as usize];
            let columns = (relation.first_column..)
                .take(relation.plan.schema().fields().len())
                .collect();
            return Numbered {
                plan: relation.plan.clone(),
                columns,
            }
            .filter(self.conditions(tree.set, &[]), needed);
        };
        let (mut on, mut above) = (
            self.keys(build, probe),
            self.conditions(tree.set, &[build.set, probe.set]),
        );
        let (mut kind, mut residual) = (JoinType::Inner, None);
        let dependence = self.dependence(probe.set).or(self.dependence(build.set));
        if let Some(join) = dependence {
            let equal = |(a, b)| Arc::new(BinaryExpr::new(a, Operator::Eq, b)) as ExprRef;
            above.splice(
                ..0,
                std::mem::replace(&mut on, join.on.clone())
                    .into_iter()
                    .map(equal),
            );
            (kind, residual) = (join.kind, join.residual.clone());
            if self.dependence(build.set).is_some() {
                kind = kind.swap();
                on.iter_mut().for_each(|(a, b)| std::mem::swap(a, b));
            }
        } else if on.is_empty() && !above.is_empty() {
            residual = Some(conjunction(std::mem::take(&mut above)));
        }

        let given = needed | &read_by(&above);
        let taken = &given | &read_by(on.iter().flat_map(|(a, b)| [a, b]).chain(&residual));
        let (left, right) = (self.subtree(build, &taken)?, self.subtree(probe, &taken)?);
        let mark = Vec::from_iter(dependence.and_then(|join| join.mark));
        let all = match kind {
            JoinType::Inner | JoinType::Left | JoinType::Right => {
                [&left.columns[..], &right.columns].concat()
            }
            JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => {
                [&left.columns[..], &mark].concat()
            }
            _ => [&right.columns[..], &mark].concat(),
        };
        let residual = residual
            .map(|it| join_filter(&it, &left, &right))
            .transpose()?;
        let (projection, mut columns) = keep(&all, &given);
        let plan: Plan = if !on.is_empty() {
            let on = on
                .iter()
                .map(|(a, b)| (left.bind(a), right.bind(b)))
                .collect();
            let is_null_aware = dependence.is_some_and(|join| join.is_null_aware);
            HashJoinExecBuilder::new(left.plan, right.plan, on, kind)
                .with_filter(residual)
                .with_projection((columns.len() < all.len()).then_some(projection))
                .with_null_equality(
                    dependence.map_or(NullEquality::NullEqualsNothing, |join| join.null_equality),
                )
                .with_null_aware(is_null_aware)
                .with_partition_mode(match is_null_aware {
                    true => PartitionMode::CollectLeft,
                    false => partition_mode(build.rows, left.columns.len(), self.config),
                })
                .build_exec()?
        } else {
            columns = all;
            match residual.is_none() && kind == JoinType::Inner {
                true => Arc::new(CrossJoinExec::new(left.plan, right.plan)),
                false => Arc::new(NestedLoopJoinExec::try_new(
                    left.plan, right.plan, residual, &kind, None,
                )?),
            }
        };
        // Above the join, a part that has no kernel form does not keep the join from having one.
        Numbered { plan, columns }.filter(above, needed)
    }
}

fn join_filter(condition: &ExprRef, left: &Numbered, right: &Numbered) -> Result<JoinFilter> {
    let (read, mut indices, mut fields, mut columns) =
        (read_by([condition]), Vec::new(), Vec::new(), Vec::new());
    for (side, input) in [(JoinSide::Left, left), (JoinSide::Right, right)] {
        let (positions, numbers) = keep(&input.columns, &read);
        indices.extend(positions.iter().map(|&index| ColumnIndex { index, side }));
        fields.extend(
            positions
                .iter()
                .map(|&index| input.plan.schema().fields()[index].clone()),
        );
        columns.extend(numbers);
    }
    if columns.len() != read.len() {
        return Err(internal_datafusion_err!(
            "a join's condition reads a column that neither side has"
        ));
    }
    let pairs = Numbered {
        plan: left.plan.clone(),
        columns,
    };
    Ok(JoinFilter::new(
        pairs.bind(condition),
        indices,
        Arc::new(Schema::new(fields)),
    ))
}
