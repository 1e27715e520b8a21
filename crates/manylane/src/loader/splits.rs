//! Cuts a query into splits that can run alone, in any order, and whatever the number of threads.
//!
//! A query that takes the rows of Parquet files or of a table one by one has a split for each row group or run of
//! rows. Any other is one split, planned for one thread so that the order of its rows repeats.

use std::hash::Hasher;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, Statistics, config_err, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::parquet::ParquetAccessPlan;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::unnest::UnnestExec;
use futures::{StreamExt, TryStreamExt};
use manylane_common::Plan;
use manylane_common::encoding::decoded;
use manylane_common::scan::parquet_source;
use manylane_common::task::spawn;
use manylane_engine::{
    DeviceName, Devices, FusedExec, MergeGroupsExec, Settings, TableScan, all_in_order,
    unordered_plan, with_input,
};
use object_store::ObjectStoreExt;
use twox_hash::XxHash64;

use crate::session::query::Query;

/// The rows in a split of a table in memory.
const TABLE_SPLIT_ROWS: usize = 1 << 16;

/// The most rows in a batch of the query. With its many columns, a larger one would leave the cache.
const BATCH_ROWS: usize = 8192;

/// The files whose row groups are looked up at once.
const FOOTERS_AT_ONCE: usize = 16;

pub(super) struct Splits {
    state: SessionState,
    threads: usize,
    rows: SplitPlan,
    /// The same rows without their columns. It is absent if each split gives as many as it reads.
    counter: Option<SplitPlan>,
}

/// A plan, and the splits of its source.
struct SplitPlan {
    logical: Arc<LogicalPlan>,
    /// The operators above the source, from the top. With `source`, they are absent if the plan is one split.
    steps: Vec<Plan>,
    source: Option<SplitSource>,
    /// The rows that each split reads.
    sizes: Vec<usize>,
}

enum SplitSource {
    /// A scan without files. A split is one of the row groups of a file, which has so many.
    Parquet(
        Box<FileScanConfig>,
        Vec<(Arc<PartitionedFile>, usize, usize)>,
    ),
    /// The scan, and its batches, each with its first row.
    Table(Plan, Vec<(usize, RecordBatch)>),
}

impl Splits {
    pub(super) async fn new(query: &Query) -> Result<Self> {
        use LogicalPlan as L;
        let (mut state, logical) = (SessionState::clone(&query.state), &query.optimised);
        let batch_rows = state.config().batch_size().min(BATCH_ROWS);
        *state.config_mut() = state.config().clone().with_batch_size(batch_rows);
        let keeps_rows = |node: &L| match node {
            L::TableScan(scan) => scan.filters.is_empty() && scan.fetch.is_none(),
            _ => matches!(node, L::Projection(_) | L::SubqueryAlias(_)),
        };
        let is_by_row = |node: &L| {
            keeps_rows(node) || matches!(node, L::TableScan(_) | L::Filter(_) | L::Unnest(_))
        };
        let is_by_row = !logical.exists(|node| Ok(!is_by_row(node)))?;
        let config = state.config_mut().options_mut();
        let threads = std::mem::replace(&mut config.execution.target_partitions, 1);
        // The order of a sum, and so its last bits, would depend on which device takes which rows.
        let settings = config.extensions.get_mut::<Settings>();
        if let Some(settings) =
            settings.filter(|settings| !is_by_row && settings.devices != Devices::Off)
        {
            settings.devices = Devices::Named(vec![DeviceName::CPU]);
        }
        let rows = SplitPlan::new(logical.clone(), is_by_row, &state).await?;
        let mut counter = None;
        if rows.source.is_none() || logical.exists(|node| Ok(!keeps_rows(node)))? {
            let plan = LogicalPlanBuilder::from(logical.clone()).project([lit(true)])?;
            let plan = Arc::new(state.optimize(&plan.build()?)?);
            counter = Some(SplitPlan::new(plan, rows.source.is_some(), &state).await?);
        }
        Ok(Self {
            state,
            threads,
            rows,
            counter,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.rows.sizes.len()
    }

    pub(super) fn is_divided(&self) -> bool {
        self.rows.source.is_some()
    }

    pub(super) fn context(&self) -> Arc<TaskContext> {
        self.state.task_ctx()
    }

    /// It has one partition.
    pub(super) async fn plan(&self, split: usize) -> Result<Plan> {
        self.rows.plan(split, &self.state).await
    }

    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = XxHash64::default();
        for &size in &self.rows.sizes {
            hasher.write(&(size as u64).to_le_bytes());
        }
        hasher.finish()
    }

    /// Refuses a query that may choose other rows each time that it runs.
    pub(super) fn check_repeatable(&self) -> Result<()> {
        let Some(counter) = &self.counter else {
            return Ok(());
        };
        let mut chooser = &counter.logical;
        // In a query that is one split, the order of the rows must repeat too.
        if !self.is_divided() {
            chooser = &self.rows.logical;
            while let LogicalPlan::Projection(projection) = &**chooser {
                chooser = &projection.input;
            }
        }
        let search = chooser.apply_with_subqueries(|node| {
            node.apply_expressions(|expr| {
                Ok(if expr.is_volatile() {
                    TreeNodeRecursion::Stop
                } else {
                    TreeNodeRecursion::Continue
                })
            })
        })?;
        match search {
            TreeNodeRecursion::Stop => config_err!(
                "the query chooses or orders its rows at random, so they cannot be counted, shared out or resumed; use \
                 hash(key)"
            ),
            _ => Ok(()),
        }
    }

    /// The rows that each split gives.
    pub(super) async fn count(&self) -> Result<Vec<usize>> {
        self.check_repeatable()?;
        let Some(counter) = &self.counter else {
            return Ok(self.rows.sizes.clone());
        };
        if counter.sizes != self.rows.sizes {
            return exec_err!("the files changed while the loader was made; make it again");
        }
        let count = |split| async move {
            let plan = counter.plan(split, &self.state).await?;
            let rows = plan.execute(0, self.context())?;
            let total = rows.try_fold(0, async |total, batch| Ok(total + batch.num_rows()));
            spawn(total).await
        };
        let counts = futures::stream::iter(0..self.len()).map(count);
        counts.buffered(self.threads).try_collect().await
    }
}

/// A new file would be read by the old one's footer.
async fn check_unchanged(
    file: &PartitionedFile,
    scan: &FileScanConfig,
    state: &SessionState,
) -> Result<()> {
    let (old, store) = (
        &file.object_meta,
        state.runtime_env().object_store(&scan.object_store_url)?,
    );
    let new = store.head(&old.location).await?;
    let tags = old.e_tag.as_ref().zip(new.e_tag.as_ref());
    match old.size == new.size
        && tags.is_none_or(|(old, new)| old.trim_matches('"') == new.trim_matches('"'))
    {
        true => Ok(()),
        false => exec_err!(
            "'{}' has changed since the loader was made; make it again",
            old.location.filename().unwrap_or_default()
        ),
    }
}

/// Puts groups in the order of their keys, since they would otherwise come as the batches fall.
fn sort_groups(plan: Plan) -> Result<Plan> {
    let sort = |node: Plan| {
        let merged = node.downcast_ref().map(MergeGroupsExec::aggregate);
        let aggregate = merged.or(node.downcast_ref()).filter(|aggregate| {
            *aggregate.mode() != AggregateMode::Partial && node.output_ordering().is_none()
        });
        let keys = aggregate
            .into_iter()
            .flat_map(AggregateExec::output_group_expr);
        Ok(
            match LexOrdering::new(keys.map(PhysicalSortExpr::new_default)) {
                Some(keys) => Transformed::yes(Arc::new(
                    SortExec::new(keys, node).with_preserve_partitioning(true),
                ) as Plan),
                None => Transformed::no(node),
            },
        )
    };
    plan.transform_up(sort).data()
}

/// Whether `node` takes the rows of one input one by one.
fn is_step(node: &Plan) -> bool {
    let fused = node.downcast_ref::<FusedExec>();
    let is_simple = fused.is_some_and(|fused| !fused.reduces() && !fused.ends_in_top())
        || node.is::<ProjectionExec>()
        || node.is::<FilterExec>()
        || node.is::<UnnestExec>()
        || node.is::<CooperativeExec>();
    is_simple && node.children().len() == 1 && node.fetch().is_none()
}

impl SplitPlan {
    async fn new(
        logical: Arc<LogicalPlan>,
        may_divide: bool,
        state: &SessionState,
    ) -> Result<Self> {
        let mut split_plan = Self {
            logical,
            steps: Vec::new(),
            source: None,
            sizes: vec![0],
        };
        if !may_divide {
            return Ok(split_plan);
        }
        let mut node = unordered_plan(state, &split_plan.logical).await?;
        while is_step(&node) {
            let input = node.children()[0].clone();
            split_plan.steps.push(std::mem::replace(&mut node, input));
        }
        let scan = node
            .downcast_ref::<DataSourceExec>()
            .filter(|_| node.fetch().is_none());
        if let Some(table) = scan.and(TableScan::of(&node)) {
            let (mut total, mut batches) = (0, Vec::new());
            for batch in table.stored(0) {
                let batch = batch?;
                let first = total;
                total += batch.num_rows();
                batches.push((first, batch));
            }
            let starts = (0..total).step_by(TABLE_SPLIT_ROWS);
            split_plan.sizes = starts
                .map(|start| TABLE_SPLIT_ROWS.min(total - start))
                .collect();
            split_plan.source = Some(SplitSource::Table(node, batches));
        } else if let Some(scan) =
            scan.and_then(|it| it.data_source().downcast_ref::<FileScanConfig>())
            && let Some(source) = parquet_source(scan)
            && let Some(factory) = source.parquet_file_reader_factory()
        {
            let files: Vec<_> = scan
                .file_groups
                .iter()
                .flat_map(FileGroup::iter)
                .cloned()
                .collect();
            let footers = futures::stream::iter(files).map(|file| {
                let reader = factory.create_reader(
                    0,
                    file.clone(),
                    file.metadata_size_hint,
                    &Default::default(),
                );
                async move { Result::<_>::Ok((Arc::new(file), reader?.get_metadata(None).await?)) }
            });
            let (mut footers, mut groups) = (footers.buffered(FOOTERS_AT_ONCE).boxed(), Vec::new());
            split_plan.sizes.clear();
            while let Some((file, footer)) = footers.try_next().await? {
                for (index, group) in footer.row_groups().iter().enumerate() {
                    groups.push((file.clone(), index, footer.num_row_groups()));
                    split_plan.sizes.push(group.num_rows() as usize);
                }
            }
            let mut scan = scan.clone();
            scan.file_groups.clear();
            split_plan.source = Some(SplitSource::Parquet(Box::new(scan), groups));
        }
        Ok(split_plan)
    }

    async fn plan(&self, split: usize, state: &SessionState) -> Result<Plan> {
        let size = self.sizes[split];
        let source: Plan = match &self.source {
            None => return all_in_order(sort_groups(unordered_plan(state, &self.logical).await?)?),
            Some(SplitSource::Parquet(scan, groups)) => {
                let (file, group, count) = &groups[split];
                check_unchanged(file, scan, state).await?;
                let mut access = ParquetAccessPlan::new_none(*count);
                access.scan(*group);
                let statistics =
                    Statistics::new_unknown(scan.file_source.table_schema().table_schema());
                let scan = FileScanConfigBuilder::from(FileScanConfig::clone(scan))
                    .with_file(PartitionedFile::clone(file).with_extension(access))
                    .with_statistics(statistics.with_num_rows(Precision::Inexact(size)));
                DataSourceExec::from_data_source(scan.build())
            }
            Some(SplitSource::Table(scan, batches)) => {
                let (start, schema) = (split * TABLE_SPLIT_ROWS, scan.schema());
                let from = batches.partition_point(|(first, _)| *first <= start) - 1;
                let within = batches[from..]
                    .iter()
                    .take_while(|(first, _)| *first < start + size);
                let slices = within.map(|(first, batch)| {
                    let (skip, end) = (
                        start.saturating_sub(*first),
                        batch.num_rows().min(start + size - first),
                    );
                    decoded(&batch.slice(skip, end - skip), &schema)
                });
                MemorySourceConfig::try_new_exec(&[slices.collect::<Result<_>>()?], schema, None)?
            }
        };
        self.steps
            .iter()
            .try_rfold(source, |input, step| with_input(step, input))
    }
}
