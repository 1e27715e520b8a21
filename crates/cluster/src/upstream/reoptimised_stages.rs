//! Hides the operators between two exchanges from Ballista's optimiser.
//!
//! - **Fault:** Ballista 55 puts each stage through some of DataFusion's rules once more, when its inputs have lost their
//!   order and their statistics. That shortens a top-k under an `OFFSET`, drops a merge, and adds exchanges within a task.
//! - **Correction:** those operators are sent as one [`OpaqueStageExec`], which a task expands. Ballista sees only what it
//!   must: the exchanges to cut at, and the scans and unions to divide among tasks.
//! - **Test:** the queries with `ORDER BY`, `LIMIT` and `OFFSET` of `test_other_queries` in
//!   `python/tests/cluster/test_answers.py`.
//! - **It can go** when that passes with [`wrap_stages`] returning its plan as it is.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::{
    Boundedness, EmissionType, replace_children_if_necessary,
};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, Partitioning, PhysicalExpr, PlanProperties,
};

use crate::common::Plan;

#[derive(Debug)]
pub struct OpaqueStageExec {
    /// Each of its leaves stands for one of `inputs`, in order.
    pub body: Plan,
    /// For each input, whether a task reads all of its partitions. Such a one may have a merge on top, which has only
    /// made Ballista cut there.
    pub are_whole: Vec<bool>,
    inputs: Vec<Plan>,
    properties: Arc<PlanProperties>,
}

fn stays_visible(node: &Plan) -> bool {
    node.children().is_empty() || node.is::<RepartitionExec>() || node.is::<UnionExec>()
}

fn map_children(node: &Plan, map: impl FnMut(&Plan) -> Result<Plan>) -> Result<Plan> {
    let children = node
        .children()
        .into_iter()
        .map(map)
        .collect::<Result<_>>()?;
    replace_children_if_necessary(node.clone(), children)
}

/// What takes the place of `input` in an operator that travels without it.
fn placeholder(input: &Plan) -> Plan {
    Arc::new(EmptyExec::new(input.schema()))
}

/// `node` with a placeholder for each of its inputs.
pub fn without_inputs(node: &Plan) -> Result<Plan> {
    map_children(node, |input| Ok(placeholder(input)))
}

/// A finished `plan`, with the operators between each two exchanges wrapped as one.
pub fn wrap_stages(plan: &Plan) -> Result<Plan> {
    if stays_visible(plan) {
        return map_children(plan, wrap_stages);
    }
    let mut inputs = Vec::new();
    let body = detach_inputs(plan, &mut inputs)?;
    let (inputs, are_whole) = inputs.into_iter().unzip();
    Ok(Arc::new(OpaqueStageExec::new(body, are_whole, inputs)?))
}

/// `node`, with placeholders for what is added to `inputs`.
fn detach_inputs(node: &Plan, inputs: &mut Vec<(Plan, bool)>) -> Result<Plan> {
    if node.is::<CoalescePartitionsExec>() || node.is::<SortPreservingMergeExec>() {
        return map_children(node, |input| {
            inputs.push((
                Arc::new(CoalescePartitionsExec::new(wrap_stages(input)?)),
                true,
            ));
            Ok(placeholder(input))
        });
    } else if !stays_visible(node) {
        return map_children(node, |input| detach_inputs(input, inputs));
    }
    inputs.push((wrap_stages(node)?, false));
    // DataFusion's exchange may keep an order, and a shuffle does not.
    Ok(
        match node
            .output_ordering()
            .filter(|_| node.is::<RepartitionExec>())
        {
            Some(order) => Arc::new(
                SortExec::new(order.clone(), placeholder(node)).with_preserve_partitioning(true),
            ),
            None => placeholder(node),
        },
    )
}

/// `body` on its `inputs`.
fn attach_inputs(body: &Plan, are_whole: &[bool], inputs: &[Plan]) -> Result<Plan> {
    let mut inputs = inputs.iter().zip(are_whole);
    let attach_inputs = |node: Plan| {
        if !node.children().is_empty() {
            return Ok(Transformed::no(node));
        }
        let (input, &is_whole) = inputs
            .next()
            .ok_or_else(|| internal_datafusion_err!("a stage lacks an input"))?;
        let merge = input
            .downcast_ref::<CoalescePartitionsExec>()
            .filter(|_| is_whole);
        Ok(Transformed::yes(
            merge.map_or(input, CoalescePartitionsExec::input).clone(),
        ))
    };
    Ok(body.clone().transform_up(attach_inputs)?.data)
}

impl OpaqueStageExec {
    pub fn new(body: Plan, are_whole: Vec<bool>, inputs: Vec<Plan>) -> Result<Self> {
        let partitions = attach_inputs(&body, &are_whole, &inputs)?
            .output_partitioning()
            .partition_count();
        let properties = PlanProperties::new(
            EquivalenceProperties::new(body.schema()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Ok(Self {
            body,
            are_whole,
            inputs,
            properties: Arc::new(properties),
        })
    }

    pub fn expand(&self) -> Result<Plan> {
        match self.properties.partitioning.partition_count() {
            // A branch of a union, of which this task has no share.
            0 => Ok(MemorySourceConfig::try_new_exec(&[], self.schema(), None)?),
            _ => attach_inputs(&self.body, &self.are_whole, &self.inputs),
        }
    }
}

impl DisplayAs for OpaqueStageExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for OpaqueStageExec {
    fn name(&self) -> &str {
        "OpaqueStageExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        let distribution = |&is_whole| match is_whole {
            true => Distribution::SinglePartition,
            false => Distribution::UnspecifiedDistribution,
        };
        InputDistributionRequirements::new(self.are_whole.iter().map(distribution).collect())
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.inputs.len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::new(
            self.body.clone(),
            self.are_whole.clone(),
            inputs,
        )?))
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("a task expands an opaque stage before it runs")
    }
}
