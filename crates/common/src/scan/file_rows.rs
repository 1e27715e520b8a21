//! A part of a Parquet file, by its rows.

use std::ops::Range;
use std::sync::Arc;

use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, RowGroupAccess};
use datafusion::parquet::arrow::arrow_reader::RowSelection;

/// An extension of a guarded scan's file: the only rows of it to read. Unlike an access plan, it does not grow with the
/// file.
#[derive(Clone, Debug)]
pub struct FileRows {
    /// The first row of each row group, and then the count of all.
    pub group_starts: Arc<[usize]>,
    /// Counted from the start of the file.
    pub rows: Range<usize>,
}

impl FileRows {
    /// The same for DataFusion.
    pub fn access_plan(&self) -> ParquetAccessPlan {
        let access = |group: &[usize]| {
            let (start, len) = (group[0], group[1] - group[0]);
            let within = |row: usize| row.saturating_sub(start).min(len);
            match within(self.rows.start)..within(self.rows.end) {
                none if none.is_empty() => RowGroupAccess::Skip,
                all if all.len() == len => RowGroupAccess::Scan,
                some => RowGroupAccess::Selection(RowSelection::from_consecutive_ranges(
                    std::iter::once(some),
                    len,
                )),
            }
        };
        ParquetAccessPlan::new(self.group_starts.windows(2).map(access).collect())
    }
}
