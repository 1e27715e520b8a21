//! [`FusedExec`], the operator that runs a pipeline as one kernel.
//!
//! It keeps the DataFusion operators that it replaces, as its *steps*. They say what its ordering,
//! partitioning and statistics are, and they word the error when a row fails.

mod batch;
mod display;
mod pushdown;
mod series;
mod stream;
mod usage;
mod worker;

use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::{CardinalityEffect, replace_children_if_necessary};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::filter_pushdown::{FilterDescription, FilterPushdownPhase};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{ExecutionPlan, PlanProperties, SortOrderPushdownResult};
use manylane_kernel::Kernel;

use crate::Plan;
use crate::lower::{Expr, Lowered, Lowering, NotFused, Variant, lower};
use crate::placement::Placement;
pub(crate) use series::SeriesExec;
use usage::Ledger;
pub use usage::Usage;

/// Filters, projections and perhaps a whole-table aggregate, run as one kernel.
#[derive(Debug)]
pub struct FusedExec {
    /// Each step is the input of the next. There is at least one.
    steps: Vec<Plan>,
    placement: Placement,
    /// The most rows that a partition gives.
    fetch: Option<usize>,
    metrics: ExecutionPlanMetricsSet,
    ledger: Arc<Ledger>,
}

impl FusedExec {
    /// Fuses `steps`, if the largest kernel that they could need has a kernel form.
    pub(crate) fn try_new(steps: Vec<Plan>, placement: Placement) -> Lowered<Self> {
        let fused = Self::unchecked(steps, placement, None);
        let nullable = (0..fused.input().schema().fields().len()).collect();
        lower(
            &fused.steps,
            &Variant {
                nullable,
                ..fused.plain_variant()
            },
        )?;
        Ok(fused)
    }

    fn unchecked(steps: Vec<Plan>, placement: Placement, fetch: Option<usize>) -> Self {
        Self {
            steps,
            placement,
            fetch,
            metrics: Default::default(),
            ledger: Default::default(),
        }
    }

    fn with_steps(&self, steps: Vec<Plan>) -> Plan {
        Arc::new(Self::unchecked(steps, self.placement.clone(), self.fetch))
    }

    /// This pipeline with one more step, which reads this one's output.
    pub(crate) fn then(&self, step: Plan) -> Lowered<Self> {
        if self.reduces() || self.fetch.is_some() {
            return Err(NotFused("the pipeline has ended".to_owned()));
        }
        let mut steps = self.steps.clone();
        steps.push(replace_children_if_necessary(
            step,
            vec![self.top().clone()],
        )?);
        Self::try_new(steps, self.placement.clone())
    }

    /// What the devices have done for this operator so far.
    pub fn usage(&self) -> Usage {
        self.ledger.total()
    }

    /// The kernels that have run: one for each pattern of columns with NULLs that was met. Before
    /// any has, the kernel for input without NULLs.
    pub fn kernels(&self) -> Result<Vec<Kernel>> {
        match self.ledger.kernels() {
            none if none.is_empty() => {
                Ok(vec![relower(&self.steps, &self.plain_variant())?.kernel])
            }
            kernels => Ok(kernels),
        }
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.placement
    }

    /// Whether it ends in an aggregate.
    pub(crate) fn reduces(&self) -> bool {
        self.top().is::<AggregateExec>()
    }

    fn filters(&self) -> bool {
        self.steps.iter().any(|step| step.is::<FilterExec>())
    }

    fn input(&self) -> &Plan {
        self.steps[0].children()[0]
    }

    fn top(&self) -> &Plan {
        &self.steps[self.steps.len() - 1]
    }

    fn series(&self) -> Option<&SeriesExec> {
        self.input().downcast_ref()
    }

    fn plain_variant(&self) -> Variant {
        Variant {
            series: self.series().map(SeriesExec::start_and_step),
            ..Variant::default()
        }
    }

    /// A pipeline like this one, from a rewritten copy of its top step.
    fn with_top(&self, top: Plan) -> Plan {
        let chain = std::iter::successors(Some(top), |step| step.children().pop().cloned());
        let mut steps: Vec<Plan> = chain.take(self.steps.len()).collect();
        steps.reverse();
        self.with_steps(steps)
    }
}

/// `steps`, reading from `input` instead.
pub(crate) fn rebuild(steps: &[Plan], mut input: Plan) -> Result<Vec<Plan>> {
    let rebuilt = steps.iter().map(|step| {
        input = replace_children_if_necessary(step.clone(), vec![input.clone()])?;
        Ok(input.clone())
    });
    rebuilt.collect()
}

/// Lowers steps that [`FusedExec::try_new`] has accepted.
fn relower(steps: &[Plan], variant: &Variant) -> Result<Lowering> {
    lower(steps, variant)
        .map_err(|NotFused(why)| internal_datafusion_err!("a fused pipeline has no kernel: {why}"))
}

impl ExecutionPlan for FusedExec {
    fn name(&self) -> &str {
        "FusedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.top().properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![self.input()]
    }

    // `maintains_input_order` is left false although rows keep their order, as `properties` says:
    // DataFusion would take it as leave to move a sort below, by column numbers that differ there.

    /// Dealing batches round costs more than most kernels, and would lose the order of the rows.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![self.reduces() && self.series().is_none()]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        for step in &self.steps {
            if step.apply_expressions(f)? == TreeNodeRecursion::Stop {
                return Ok(TreeNodeRecursion::Stop);
            }
        }
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children
            .pop()
            .ok_or_else(|| internal_datafusion_err!("FusedExec has input"))?;
        Ok(self.with_steps(rebuild(&self.steps, input)?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        stream::execute(self, partition, context)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let mut steps = self.steps.iter();
        steps.try_fold(input[0].clone(), |below, step| {
            step.statistics_from_inputs(&[below], args)
        })
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        match (self.reduces(), self.filters()) {
            (true, _) => CardinalityEffect::Unknown,
            (false, true) => CardinalityEffect::LowerEqual,
            (false, false) => CardinalityEffect::Equal,
        }
    }

    fn supports_limit_pushdown(&self) -> bool {
        !self.reduces() && !self.filters()
    }

    fn fetch(&self) -> Option<usize> {
        self.fetch
    }

    fn with_fetch(&self, fetch: Option<usize>) -> Option<Plan> {
        (self.filters() && !self.reduces()).then(|| {
            Arc::new(Self::unchecked(
                self.steps.clone(),
                self.placement.clone(),
                fetch,
            )) as _
        })
    }

    fn gather_filters_for_pushdown(
        &self,
        _phase: FilterPushdownPhase,
        filters: Vec<Expr>,
        _config: &ConfigOptions,
    ) -> Result<FilterDescription> {
        pushdown::filters_for_input(self, &filters)
    }

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
    ) -> Result<SortOrderPushdownResult<Plan>> {
        match self.fetch {
            Some(_) => Ok(SortOrderPushdownResult::Unsupported),
            None => self
                .top()
                .try_pushdown_sort(order)?
                .try_map(|top| Ok(self.with_top(top))),
        }
    }

    fn with_preserve_order(&self, preserve_order: bool) -> Option<Plan> {
        self.top()
            .with_preserve_order(preserve_order)
            .map(|top| self.with_top(top))
    }
}
