//! A join or a window, with the requirements and properties that it has across machines.
//!
//! DataFusion assumes that all partitions are in one process, where a join can note which rows of a broadcast side any
//! partition has matched. This wrapper requires the distribution that is right across machines, and promises only the
//! partitioning and order that every executor's form of the operator keeps. A task expands it.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{JoinType, Result, Statistics, internal_err, plan_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode, PiecewiseMergeJoinExec,
};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, Partitioning, PhysicalExpr, PlanProperties,
};

use crate::common::{Plan, window_functions};

#[derive(Debug)]
pub struct DistributedExec {
    pub inner: Plan,
    properties: Arc<PlanProperties>,
}

/// Whether a join gives rows of its build side by whether anything matched them, which no one task could know if
/// all had that side whole.
fn awaits_all_probes(kind: JoinType) -> bool {
    use JoinType::{Full, Left, LeftAnti, LeftMark, LeftSemi};
    matches!(kind, Left | LeftSemi | LeftAnti | LeftMark | Full)
}

/// Whether both sides of `join` will be shuffled by their keys.
pub fn is_shuffled(join: &HashJoinExec) -> bool {
    *join.partition_mode() == PartitionMode::Partitioned || awaits_all_probes(*join.join_type())
}

pub fn estimated_rows(plan: &Plan) -> Option<usize> {
    let statistics = StatisticsContext::new().compute(&**plan, &StatisticsArgs::new());
    statistics.ok()?.num_rows.get_value().copied()
}

impl DistributedExec {
    /// `node` wrapped, if it is a join or a window. DataFusion has not yet placed any exchange.
    pub fn of(node: &Plan) -> Result<Option<Self>> {
        Ok(Some(Self::new(match node.downcast_ref::<HashJoinExec>() {
            Some(join) if join.null_aware || awaits_all_probes(*join.join_type()) => {
                let mode = if join.null_aware {
                    PartitionMode::CollectLeft
                } else {
                    PartitionMode::Partitioned
                };
                join.builder()
                    .with_partition_mode(mode)
                    .recompute_properties()
                    .build_exec()?
            }
            Some(_) => node.clone(),
            None if node.is::<NestedLoopJoinExec>() || node.is::<CrossJoinExec>() => node.clone(),
            None if node.is::<PiecewiseMergeJoinExec>() => {
                return plan_err!("a cluster cannot run a piecewise merge join");
            }
            None if window_functions(node).is_some() => node.clone(),
            None => return Ok(None),
        })))
    }

    pub fn new(inner: Plan) -> Self {
        let mut equivalences = inner.equivalence_properties().clone();
        equivalences.clear_orderings();
        let mut properties =
            PlanProperties::clone(inner.properties()).with_eq_properties(equivalences);
        // A task may swap such a join's sides, and a kernel gives all unmatched rows in one partition.
        if partitioned_join(&inner).is_some_and(|join| *join.join_type() != JoinType::Inner) {
            let partitions = inner.output_partitioning().partition_count();
            properties =
                properties.with_partitioning(Partitioning::UnknownPartitioning(partitions));
        }
        Self {
            inner,
            properties: Arc::new(properties),
        }
    }

    /// Whether every task reads the whole of its first input.
    pub fn broadcasts(&self) -> bool {
        self.children().len() == 2 && partitioned_join(&self.inner).is_none()
    }

    /// The operator itself. A task knows how many rows its shuffles have brought, and builds on the side with fewer.
    pub(super) fn expand(&self) -> Result<Plan> {
        match partitioned_join(&self.inner) {
            Some(join)
                if estimated_rows(join.left())
                    .zip(estimated_rows(join.right()))
                    .is_some_and(|(left, right)| left > right) =>
            {
                join.swap_inputs(PartitionMode::Partitioned)
            }
            _ => Ok(self.inner.clone()),
        }
    }
}

fn partitioned_join(node: &Plan) -> Option<&HashJoinExec> {
    let join = node.downcast_ref::<HashJoinExec>();
    join.filter(|join| *join.partition_mode() == PartitionMode::Partitioned)
}

impl DisplayAs for DistributedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt_as(format, f)
    }
}

impl ExecutionPlan for DistributedExec {
    fn name(&self) -> &str {
        "DistributedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inner.children()
    }

    /// It asks for no order, since a task sorts for a window itself.
    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        let is_constant = |function: &Arc<dyn WindowExpr>| {
            function
                .partition_by()
                .iter()
                .all(|key| key.is::<Literal>())
        };
        let needs_one_task = match (
            self.inner.downcast_ref::<HashJoinExec>(),
            self.inner.downcast_ref::<NestedLoopJoinExec>(),
        ) {
            (Some(join), _) => join.null_aware,
            (_, Some(join)) => awaits_all_probes(*join.join_type()),
            _ => window_functions(&self.inner).is_some_and(|all| all.iter().any(is_constant)),
        };
        match needs_one_task {
            true => InputDistributionRequirements::new(vec![
                Distribution::SinglePartition;
                self.children().len()
            ]),
            false => self.inner.input_distribution_requirements(),
        }
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.inner.apply_expressions(f)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::new(replace_children_if_necessary(
            self.inner.clone(),
            children,
        )?)))
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("a task expands a distributed operator before it runs")
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.inner.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.inner.statistics_from_inputs(inputs, args)
    }
}
