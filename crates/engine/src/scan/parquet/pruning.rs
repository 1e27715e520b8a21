//! The rows of a file that its statistics, its Bloom filters and its page index leave.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::compute::sort_to_indices;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::physical_plan::parquet::{
    BloomFilterStatistics, PagePruningAccessPlanFilter, ParquetAccessPlan, RowGroupAccess,
    RowGroupAccessPlanFilter,
};
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use datafusion::parquet::arrow::{ParquetRecordBatchStreamBuilder, parquet_column};
use datafusion::parquet::file::metadata::RowGroupMetaData;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::snapshot_generation;
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};
use manylane_common::scan::FileRows;

use super::file::OpenFile;

/// Some rows of one row group.
pub(crate) struct GroupRows {
    pub(super) file: Arc<OpenFile>,
    pub group: usize,
    /// They ascend, and none is empty.
    pub ranges: VecDeque<Range<usize>>,
    /// The state of the predicate's dynamic filters that they were chosen by.
    generation: u64,
}

impl GroupRows {
    pub(in crate::scan) fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }

    /// Takes the first range, up to `most` rows of it.
    pub(super) fn take_range(&mut self, most: usize) -> Option<Range<usize>> {
        let first = self.ranges.front_mut()?;
        let taken = first.start..first.end.min(first.start.saturating_add(most));
        first.start = taken.end;
        self.ranges.pop_front_if(|first| Range::is_empty(first));
        Some(taken)
    }

    /// Takes the first `rows`.
    pub(super) fn take(&mut self, mut rows: usize) -> Self {
        let mut ranges = VecDeque::new();
        while rows > 0
            && let Some(range) = self.take_range(rows)
        {
            rows -= range.len();
            ranges.push_back(range);
        }
        Self {
            file: self.file.clone(),
            ranges,
            ..*self
        }
    }

    /// Whether a dynamic filter has tightened since they were chosen, and now rules them out.
    pub(super) fn are_ruled_out(&self) -> bool {
        let file = &self.file;
        let test = (file.generation() != self.generation).then(|| file.pruning_predicate());
        let is_ruled_out = test.flatten().is_some_and(|test| {
            let mut groups = RowGroupAccessPlanFilter::new(ParquetAccessPlan::new_all(1));
            file.prune_by_statistics(
                &mut groups,
                &file.footer.row_groups()[self.group..=self.group],
                &test,
            );
            groups.is_empty()
        });
        (file.metrics.row_groups_pruned_dynamic_filter).add(is_ruled_out.into());
        is_ruled_out
    }
}

impl OpenFile {
    pub(super) fn generation(&self) -> u64 {
        self.predicate.as_ref().map_or(0, snapshot_generation)
    }

    fn pruning_predicate(&self) -> Option<Arc<PruningPredicate>> {
        PruningPredicateBuilder::new()
            .with_file_schema(self.schema.clone())
            .with_max_in_list_size(self.scan.source.max_in_list_size())
            .build(self.predicate.clone()?)
    }

    fn prune_by_statistics(
        &self,
        groups: &mut RowGroupAccessPlanFilter,
        all: &[RowGroupMetaData],
        test: &PruningPredicate,
    ) {
        if self.scan.source.table_parquet_options().global.pruning {
            let leaves = self.footer.file_metadata().schema_descr();
            groups.prune_by_statistics(&self.schema, leaves, all, test, &self.metrics);
        }
    }

    /// The footer as the parquet crate's readers take it.
    pub(super) fn arrow_footer(&self) -> Result<ArrowReaderMetadata> {
        let options = ArrowReaderOptions::new().with_schema(self.schema.clone());
        Ok(ArrowReaderMetadata::try_new(self.footer.clone(), options)?)
    }

    async fn prune_by_bloom_filters(
        &self,
        groups: &mut RowGroupAccessPlanFilter,
        test: &PruningPredicate,
    ) -> Result<()> {
        let leaves = self.footer.file_metadata().schema_descr();
        let mut wanted = Vec::new();
        for name in test.literal_columns() {
            let leaf = parquet_column(leaves, &self.schema, &name).map(|found| found.0);
            let chunks = groups
                .row_group_indexes()
                .filter_map(|group| Some((group, leaf?)));
            let chunks = chunks.filter(|&(group, leaf)| {
                self.footer
                    .row_group(group)
                    .column(leaf)
                    .bloom_filter_offset()
                    .is_some()
            });
            wanted.extend(chunks.map(|chunk| (chunk, name.clone())));
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let mut reader = ParquetRecordBatchStreamBuilder::new_with_metadata(
            self.reader()?,
            self.arrow_footer()?,
        );
        let mut filters = vec![BloomFilterStatistics::new(); self.footer.num_row_groups()];
        for ((group, leaf), name) in wanted {
            // The rows tell the same as a filter that cannot be read.
            if let Ok(Some(filter)) = reader.get_row_group_column_bloom_filter(group, leaf).await {
                let column = leaves.column(leaf);
                filters[group].insert(name, filter, column.physical_type(), column.type_length());
            }
        }
        groups.prune_by_bloom_filters(test, &self.metrics, &filters);
        Ok(())
    }

    /// The part of the file that the scan has been given.
    fn given_rows(&self) -> Result<RowGroupAccessPlanFilter> {
        let (extensions, all) = (&self.listed.extensions, self.footer.row_groups());
        let given = (extensions.get::<FileRows>().map(FileRows::access_plan))
            .or_else(|| extensions.get::<ParquetAccessPlan>().cloned())
            .unwrap_or_else(|| ParquetAccessPlan::new_all(all.len()));
        if given.len() != all.len() {
            return exec_err!(
                "it has {} row groups, and the scan expects {}",
                all.len(),
                given.len()
            );
        }
        let mut groups = RowGroupAccessPlanFilter::new(given);
        if let Some(range) = &self.listed.range {
            groups.prune_by_range(all, range);
        }
        Ok(groups)
    }

    /// The numbers of the row groups, with those first that are likely to have the first rows of the top-k above.
    fn best_first(&self) -> Option<Vec<usize>> {
        let key = self.scan.best_first.as_ref()?;
        let (name, leaves) = (
            key.expr.downcast_ref::<Column>()?.name(),
            self.footer.file_metadata().schema_descr(),
        );
        let bounds = StatisticsConverter::try_new(name, &self.schema, leaves).ok()?;
        let best = match key.options.descending {
            true => bounds.row_group_maxes(self.footer.row_groups()),
            false => bounds.row_group_mins(self.footer.row_groups()),
        };
        let order = sort_to_indices(&best.ok()?, Some(key.options), None).ok()?;
        Some(order.values().iter().map(|&group| group as usize).collect())
    }

    /// The rows that may pass the scan's predicate, in the order to read them in.
    pub(in crate::scan) async fn prune(self: &Arc<Self>) -> Result<Vec<GroupRows>> {
        let (mut groups, generation) = (self.given_rows()?, self.generation());
        let options = &self.scan.source.table_parquet_options().global;
        if let Some(test) = (!groups.is_empty())
            .then(|| self.pruning_predicate())
            .flatten()
        {
            self.prune_by_statistics(&mut groups, self.footer.row_groups(), &test);
            if options.bloom_filter_on_read {
                self.prune_by_bloom_filters(&mut groups, &test).await?;
            }
        }
        let has_index =
            options.enable_page_index && self.footer.column_index().is_some() && !groups.is_empty();
        let mut access = groups.build();
        if let Some(predicate) = self.predicate.as_ref().filter(|_| has_index) {
            let leaves = self.footer.file_metadata().schema_descr();
            access = PagePruningAccessPlanFilter::new(predicate, self.schema.clone())
                .prune_plan_with_page_index(
                    access,
                    &self.schema,
                    leaves,
                    &self.footer,
                    &self.metrics,
                );
        }
        let rows_of = |group: usize| {
            let (mut ranges, mut at) = (VecDeque::new(), 0);
            match &access.inner()[group] {
                RowGroupAccess::Skip => {}
                RowGroupAccess::Scan => {
                    ranges.push_back(0..self.footer.row_group(group).num_rows() as usize)
                }
                RowGroupAccess::Selection(selection) => selection.iter().for_each(|run| {
                    ranges
                        .extend((!run.skip && run.row_count > 0).then_some(at..at + run.row_count));
                    at += run.row_count;
                }),
            }
            (!ranges.is_empty()).then(|| GroupRows {
                file: self.clone(),
                group,
                ranges,
                generation,
            })
        };
        let order = self
            .best_first()
            .unwrap_or_else(|| access.row_group_indexes());
        Ok(order.into_iter().filter_map(rows_of).collect())
    }
}
