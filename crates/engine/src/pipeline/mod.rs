//! [`FusedExec`], the operator that runs a pipeline as one kernel.
//!
//! It keeps the DataFusion operators that it replaces, as its *steps*. They say what its ordering,
//! partitioning and statistics are, and they word the error when a row fails. Limits and dynamic filters pass
//! through it to the scan.
//!
//! Each partition pulls its own batches, and none waits for another to be polled. A morsel counts whole or
//! not at all, so one that a GPU fails on can be run again on the CPU. Columns that the kernel does not read
//! never reach a device: its bitmap of kept rows filters them.
//!
//! | Module | Job |
//! |---|---|
//! | `stream`, `driver`, `dispatcher` | One partition: its output, its morsels, and which device takes the next |
//! | `source`, `emit` | Gathers the input into morsels, and turns a kernel's rows into batches |
//! | `worker`, `runner` | The kernel on one device, and the fallback to the CPU |
//! | `scheduler`, `sample` | Brings GPUs in under `auto`, and drops them |
//! | `pushdown` | DataFusion's dynamic filters, on their way to the scan |
//! | `semi_join` | A join's keys as a step before an aggregate below it |
//! | `display` | What `EXPLAIN` shows |

mod dispatcher;
mod display;
mod driver;
mod emit;
mod pushdown;
mod runner;
mod sample;
mod scheduler;
mod semi_join;
mod source;
pub(crate) mod stream;
mod worker;

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::{CardinalityEffect, replace_children_if_necessary};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterDescription, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, PlanProperties, SortOrderPushdownResult};
use manylane_common::{ExprRef, Plan};
use manylane_kernel::Kernel;
use manylane_lower::{
    Lowered, Lowering, NotFused, TopKFilterExec, Variant, ends_pipeline, lower, marks_build,
    passthrough, step_input,
};
use manylane_placement::Placement;

use crate::join::build::Builds;
use crate::join::key_filter::{JoinFilters, PipelineFilters};
use crate::metrics::{DeviceMetrics, Usage};
use crate::plan::{build_input, estimated_rows, merged, with_input};
use crate::rendezvous::Rendezvous;
use crate::scan::OpenInput;
use crate::scan::parquet::is_own_scan;
use crate::scan::series::SeriesExec;
use crate::table::scan::TableScan;
use scheduler::AdaptiveScheduler;
use source::Stealing;
use stream::IdleDrivers;

/// Each new step lowers all before it again, so a longer pipeline would take quadratic time to plan.
const MAX_STEPS: usize = 40;

/// Filters, projections and the probes of joins, and perhaps an aggregate or a top-k, run as one
/// kernel. Its children are its input, and then the build side of each join.
#[derive(Debug)]
pub struct FusedExec {
    /// Each step is the input of the next. There is at least one.
    steps: Vec<Plan>,
    open_input: OpenInput,
    properties: Arc<PlanProperties>,
    placement: Placement,
    /// The most rows that a partition gives.
    fetch: Option<usize>,
    filters: Arc<PipelineFilters>,
    /// Whether its reader takes all partitions at once, and does not mind which has a row.
    is_unordered: bool,
    rendezvous: Rendezvous<(Builds, IdleDrivers)>,
    stealing: Stealing,
    /// The partitions that are running own it.
    scheduler: Mutex<Weak<AdaptiveScheduler>>,
    metrics: ExecutionPlanMetricsSet,
    pub(crate) device_metrics: Arc<DeviceMetrics>,
}

impl FusedExec {
    /// Fuses `steps`, if the largest kernel that they could need has a kernel form.
    pub(crate) fn try_new(
        steps: Vec<Plan>,
        open_input: OpenInput,
        placement: Placement,
    ) -> Lowered<Self> {
        let fused = Self::unchecked(steps, open_input, placement);
        let variant = Variant {
            is_dry_run: true,
            ..fused.plain_variant()
        };
        lower(&fused.steps, &variant)?;
        Ok(fused)
    }

    fn unchecked(steps: Vec<Plan>, open_input: OpenInput, placement: Placement) -> Self {
        let top = &steps[steps.len() - 1];
        let mut properties = top.properties().clone();
        if top.is::<AggregateExec>() {
            // Groups come in no order, whatever the order of their rows.
            let mut equivalences = properties.eq_properties.clone();
            equivalences.clear_orderings();
            properties =
                Arc::new(PlanProperties::clone(&properties).with_eq_properties(equivalences));
        }
        Self {
            steps,
            open_input,
            properties,
            placement,
            fetch: None,
            filters: Arc::default(),
            is_unordered: false,
            rendezvous: Rendezvous::default(),
            stealing: Stealing::default(),
            scheduler: Mutex::default(),
            metrics: Default::default(),
            device_metrics: Default::default(),
        }
    }

    fn with_steps(&self, steps: Vec<Plan>) -> Self {
        Self {
            fetch: self.fetch,
            filters: self.filters.clone(),
            is_unordered: self.is_unordered,
            ..Self::unchecked(steps, self.open_input, self.placement.clone())
        }
    }

    /// This pipeline with one more step, which reads this one's output.
    pub(crate) fn then(&self, step: Plan) -> Lowered<Self> {
        let top = self.top();
        let has_ended = self.ends_in_top() || top.downcast_ref().is_some_and(ends_pipeline);
        if has_ended || self.reduces() || self.fetch.is_some() || self.steps.len() >= MAX_STEPS {
            return Err(NotFused("the pipeline has ended".to_owned()));
        }
        let mut steps = self.steps.clone();
        steps.push(with_input(&step, top.clone())?);
        Self::try_new(steps, self.open_input, self.placement.clone())
    }

    /// This pipeline with other `children`, and the `filters` that have been attached to those.
    pub(crate) fn with_filters(&self, children: &[Plan], filters: PipelineFilters) -> Result<Plan> {
        let filters = Arc::new(filters);
        Ok(Arc::new(Self {
            filters,
            ..self.with_steps(rebuild(&self.steps, children)?)
        }))
    }

    /// This pipeline as the build side of a join, where the partitions of a Parquet scan may steal from each other.
    pub(crate) fn in_any_order(&self) -> Plan {
        let is_unordered = self.fetch.is_none() && is_own_scan(self.input());
        Arc::new(Self {
            is_unordered,
            ..self.with_steps(self.steps.clone())
        })
    }

    /// The column of its input that `column` is a copy of, if it only filters and projects.
    pub(crate) fn source_column(&self, column: usize) -> Option<usize> {
        let is_plain = |step: &Plan| step.is::<ProjectionExec>() || step.is::<FilterExec>();
        let copies = self
            .steps
            .iter()
            .all(is_plain)
            .then(|| passthrough(&self.steps))?;
        Some((*copies.get(column)?)?.1)
    }

    /// What the devices have done for this operator so far.
    pub fn usage(&self) -> Usage {
        self.device_metrics.total()
    }

    /// The kernels that have run: one for each pattern of NULLs and long decimals that was met.
    /// Before any has, the kernel for input without those, and for joins on repeated keys.
    pub fn kernels(&self) -> Result<Vec<Kernel>> {
        match self.device_metrics.kernels() {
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
    #[doc(hidden)]
    pub fn reduces(&self) -> bool {
        self.top().is::<AggregateExec>()
    }

    /// Whether it ends in a top-k filter.
    #[doc(hidden)]
    pub fn ends_in_top(&self) -> bool {
        self.top().is::<TopKFilterExec>()
    }

    /// Whether each row of its input gives its output at once, whatever other rows the partition has.
    pub(crate) fn is_row_by_row(&self) -> bool {
        !self.reduces() && !self.ends_in_top() && !self.joins().any(marks_build)
    }

    /// Whether it may give another number of rows than it takes, an aggregate aside.
    fn filters(&self) -> bool {
        let keeps_rows = |step: &Plan| step.is::<ProjectionExec>() || step.is::<AggregateExec>();
        !self.steps.iter().all(keeps_rows)
    }

    pub(crate) fn steps(&self) -> &[Plan] {
        &self.steps
    }

    pub(crate) fn joins(&self) -> impl Iterator<Item = &HashJoinExec> {
        self.steps.iter().filter_map(|step| step.downcast_ref())
    }

    fn joins_and_filters(&self) -> impl Iterator<Item = (Arc<HashJoinExec>, JoinFilters)> {
        let joins = self.steps.iter().cloned();
        let joins = joins.filter_map(|step| Arc::downcast(step as Arc<dyn Any + Send + Sync>).ok());
        joins.zip(
            (self.filters.joins.iter().cloned())
                .chain(std::iter::repeat_with(JoinFilters::default)),
        )
    }

    /// About how many rows its input has, if DataFusion can tell.
    fn input_rows(&self) -> Option<usize> {
        estimated_rows(self.input())
    }

    fn partitions(&self) -> usize {
        self.input()
            .properties()
            .partitioning
            .partition_count()
            .max(1)
    }

    /// The partitions that run at once. Below an ordered merge there are many more.
    fn threads(&self, context: &TaskContext) -> usize {
        (context.session_config().target_partitions()).min(self.partitions())
    }

    pub(crate) fn input(&self) -> &Plan {
        step_input(&self.steps[0])
    }

    pub(crate) fn top(&self) -> &Plan {
        &self.steps[self.steps.len() - 1]
    }

    fn series(&self) -> Option<&SeriesExec> {
        self.input().downcast_ref()
    }

    fn plain_variant(&self) -> Variant {
        Variant {
            series: self.series().map(SeriesExec::extent),
            dictionaries: TableScan::of(self.input())
                .map(TableScan::dictionaries)
                .unwrap_or_default(),
            ..Variant::default()
        }
    }

    /// A pipeline like this one, from a rewritten copy of its top step.
    fn with_top(&self, top: Plan) -> Plan {
        let chain = std::iter::successors(Some(top), |step| step.children().pop().cloned());
        let mut steps: Vec<Plan> = chain.take(self.steps.len()).collect();
        steps.reverse();
        Arc::new(self.with_steps(steps))
    }
}

/// `steps`, with other `children`: the input, and then the build side of each join.
fn rebuild(steps: &[Plan], children: &[Plan]) -> Result<Vec<Plan>> {
    let joins = steps
        .iter()
        .filter(|step| step.is::<HashJoinExec>())
        .count();
    if children.len() != 1 + joins {
        return internal_err!("a FusedExec has a child for its input and each join");
    }
    let (mut input, mut builds) = (children[0].clone(), children[1..].iter());
    let rebuilt = steps.iter().map(|step| {
        let build = step.is::<HashJoinExec>().then(|| builds.next()).flatten();
        let children = build
            .cloned()
            .map(merged)
            .into_iter()
            .chain([input.clone()]);
        input = replace_children_if_necessary(step.clone(), children.collect())?;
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
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        [self.input()]
            .into_iter()
            .chain(self.joins().map(build_input))
            .collect()
    }

    // `maintains_input_order` is left false although rows keep their order, as `properties` says: DataFusion
    // would take it as permission to move a sort below, by column numbers that differ there.

    /// Round-robin repartitioning costs more than most kernels, and would lose the order of the rows.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        let is_split = self.series().is_some() || TableScan::of(self.input()).is_some();
        let mut benefits = vec![false; self.children().len()];
        benefits[0] = (self.reduces() || benefits.len() > 1) && !is_split;
        benefits
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        for step in &self.steps {
            if step.apply_expressions(f)? == TreeNodeRecursion::Stop {
                return Ok(TreeNodeRecursion::Stop);
            }
        }
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(self.with_steps(rebuild(&self.steps, &children)?)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = stream::open(self, partition, context, false);
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        let builds = self.joins().map(|_| ChildStats::At(None));
        [ChildStats::At(partition)]
            .into_iter()
            .chain(builds)
            .collect()
    }

    fn statistics_from_inputs(
        &self,
        children: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let mut builds = children[1..].iter().cloned();
        self.steps
            .iter()
            .try_fold(children[0].clone(), |below, step| {
                let build = step.is::<HashJoinExec>().then(|| builds.next()).flatten();
                let inputs: Vec<_> = build.into_iter().chain([below]).collect();
                step.statistics_from_inputs(&inputs, args)
            })
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        match (
            self.reduces() || self.joins().next().is_some(),
            self.filters(),
        ) {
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
        let is_limited = self.filters() && !self.reduces() && !self.ends_in_top();
        is_limited.then(|| {
            let copy = self.with_steps(self.steps.clone());
            Arc::new(Self { fetch, ..copy }) as _
        })
    }

    fn gather_filters_for_pushdown(
        &self,
        _phase: FilterPushdownPhase,
        filters: Vec<ExprRef>,
        _config: &ConfigOptions,
    ) -> Result<FilterDescription> {
        pushdown::describe(self, &filters)
    }

    fn handle_child_pushdown_result(
        &self,
        _phase: FilterPushdownPhase,
        result: ChildPushdownResult,
        _config: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Plan>> {
        Ok(FilterPushdownPropagation::if_any(result))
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
