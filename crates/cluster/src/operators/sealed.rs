//! The operators between two exchanges, as one.
//!
//! Ballista puts each stage through some of DataFusion's rules once more, when its inputs have lost their order and
//! their statistics. That shortens a top-k under an `OFFSET`, drops a merge, and adds exchanges within a task. Of a
//! sealed plan it sees only what it must: the exchanges to cut at, and the scans and unions to share out.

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

use crate::Plan;

#[derive(Debug)]
pub struct SealedExec {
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
fn stand_in(input: &Plan) -> Plan {
    Arc::new(EmptyExec::new(input.schema()))
}

/// `node` with a stand-in for each of its inputs.
pub fn without_inputs(node: &Plan) -> Result<Plan> {
    map_children(node, |input| Ok(stand_in(input)))
}

/// All of a finished `plan`, sealed.
pub fn seal(plan: &Plan) -> Result<Plan> {
    if stays_visible(plan) {
        return map_children(plan, seal);
    }
    let mut inputs = Vec::new();
    let body = hollow(plan, &mut inputs)?;
    let (inputs, are_whole) = inputs.into_iter().unzip();
    Ok(Arc::new(SealedExec::new(body, are_whole, inputs)?))
}

/// `node`, with stand-ins for what is added to `inputs`.
fn hollow(node: &Plan, inputs: &mut Vec<(Plan, bool)>) -> Result<Plan> {
    if node.is::<CoalescePartitionsExec>() || node.is::<SortPreservingMergeExec>() {
        return map_children(node, |input| {
            inputs.push((Arc::new(CoalescePartitionsExec::new(seal(input)?)), true));
            Ok(stand_in(input))
        });
    } else if !stays_visible(node) {
        return map_children(node, |input| hollow(input, inputs));
    }
    inputs.push((seal(node)?, false));
    // DataFusion's exchange may keep an order, and a shuffle does not.
    Ok(
        match node
            .output_ordering()
            .filter(|_| node.is::<RepartitionExec>())
        {
            Some(order) => Arc::new(
                SortExec::new(order.clone(), stand_in(node)).with_preserve_partitioning(true),
            ),
            None => stand_in(node),
        },
    )
}

/// `body` on its `inputs`.
fn fill(body: &Plan, are_whole: &[bool], inputs: &[Plan]) -> Result<Plan> {
    let mut inputs = inputs.iter().zip(are_whole);
    let fill = |node: Plan| {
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
    Ok(body.clone().transform_up(fill)?.data)
}

impl SealedExec {
    pub fn new(body: Plan, are_whole: Vec<bool>, inputs: Vec<Plan>) -> Result<Self> {
        let partitions = fill(&body, &are_whole, &inputs)?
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

    pub(super) fn open(&self) -> Result<Plan> {
        match self.properties.partitioning.partition_count() {
            // A branch of a union, of which this task has no share.
            0 => Ok(MemorySourceConfig::try_new_exec(&[], self.schema(), None)?),
            _ => fill(&self.body, &self.are_whole, &self.inputs),
        }
    }
}

impl DisplayAs for SealedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for SealedExec {
    fn name(&self) -> &str {
        "SealedExec"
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
        internal_err!("a task opens a sealed stage before it runs")
    }
}
