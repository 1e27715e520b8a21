//! Cuts a source into many small partitions of consecutive rows, for [`InOrderExec`](super::in_order::InOrderExec).
//!
//! DataFusion gives each thread one long range. In order, all but the first would soon fill the reorder buffer and wait.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::ExecutionPlanProperties;
use manylane_common::Plan;
use manylane_common::scan::{FileRows, contain_future, file_scan, name_error};

use super::parquet::ParquetScan;
use super::parquet::file::OpenFile;
use super::pieces::PiecesExec;
use super::series::SeriesExec;

/// A morsel costs some hundreds of microseconds to start, and its output should fit a thread's share of the reorder buffer.
const MIN_ROWS: usize = 1 << 16;
const MAX_ROWS: usize = 1 << 19;

/// Of its files, whether they are compressed or not.
const MAX_FILE_BYTES: u64 = 24 << 20;

/// A piece of a text file should fit what it may read ahead.
const MAX_PIECE_BYTES: u64 = 8 << 20;

/// A row group is cut into parts of no fewer rows, since each unpacks the dictionaries again.
const MIN_PART_ROWS: usize = 1 << 18;

/// A larger source has larger morsels, since each leaves its metrics behind.
const MAX_MORSELS: usize = 1 << 16;

/// So many for each thread let them end together.
const MORSELS_PER_THREAD: usize = 4;

/// The rows for each morsel of a source, or none if it is too small to cut.
pub(crate) fn morsel_rows(rows: usize, threads: usize) -> Option<usize> {
    let even = (rows / (MORSELS_PER_THREAD * threads)).clamp(MIN_ROWS, MAX_ROWS);
    (threads > 1 && rows > 2 * MIN_ROWS).then(|| even.max(rows / MAX_MORSELS))
}

/// `source` in morsels, if it is a large series or a large scan of files.
pub(crate) async fn split(source: &Plan, threads: usize) -> Result<Option<Plan>> {
    if let Some(series) = source.downcast_ref::<SeriesExec>() {
        let rows = morsel_rows(series.rows() as usize, threads);
        return Ok(rows.map(|rows| series.in_morsels(rows as u64)));
    }
    let Some(scan) = file_scan(source).filter(|scan| scan.output_partitioning.is_none()) else {
        return Ok(None);
    };
    let Some(files) = whole_files(scan) else {
        return Ok(None);
    };
    let rows = files
        .iter()
        .map(|file| file.1)
        .fold(0, usize::saturating_add);
    let len_bytes: u64 = files.iter().map(|file| file.0.object_meta.size).sum();
    let Some(most_rows) = morsel_rows(rows, threads) else {
        return Ok(None);
    };
    let rows_in = |bytes: u64| (rows as f64 * bytes as f64 / len_bytes as f64) as usize;
    let within = |bytes| most_rows.min(rows_in(bytes)).max(rows / MAX_MORSELS).max(1);
    let parquet = ParquetScan::of(source).map(|scan| Arc::new(scan.for_estimates()));
    if parquet.is_none() && files.len() == 1 && source.output_partitioning().partition_count() == 1
    {
        let piece_rows = within(MAX_PIECE_BYTES);
        return Ok(Some(Arc::new(PiecesExec::new(
            source.clone(),
            rows.div_ceil(piece_rows),
            piece_rows,
        ))));
    }
    let mut morsels = Morsels {
        most_rows: within(MAX_FILE_BYTES),
        groups: Vec::new(),
        rows: usize::MAX,
        rows_left: rows,
        threads,
    };
    for (file, rows) in files {
        match &parquet {
            Some(scan) if rows > morsels.most_rows => {
                let added = contain_future(morsels.add_parts(scan, &file)).await;
                added.map_err(|error| name_error(error, &file))?;
            }
            _ => morsels.add(file, rows),
        }
    }
    // Another reader has been given ranges of bytes, which are finer than its files.
    if parquet.is_none() && morsels.groups.len() <= scan.file_groups.len() {
        return Ok(None);
    }
    let mut scan = scan.clone();
    scan.file_groups = morsels.groups.into_iter().map(FileGroup::new).collect();
    Ok(Some(DataSourceExec::from_data_source(scan)))
}

/// The scan's files in order, each with its rows. Absent unless it reads each of them whole, in consecutive ranges.
fn whole_files(scan: &FileScanConfig) -> Option<Vec<(PartitionedFile, usize)>> {
    let (mut files, mut at) = (Vec::<(PartitionedFile, usize)>::new(), 0);
    for file in scan.file_groups.iter().flat_map(FileGroup::iter) {
        let (size, range) = (file.object_meta.size as i64, file.range.as_ref());
        let (start, end) = range.map_or((0, size), |range| (range.start, range.end));
        if start != at || start > 0 && files.last()?.0.object_meta != file.object_meta {
            return None;
        }
        if start == 0 {
            let rows = *file.statistics.as_ref()?.num_rows.get_value()?;
            files.push((
                PartitionedFile {
                    range: None,
                    ..file.clone()
                },
                rows,
            ));
        }
        at = if end >= size { 0 } else { end };
    }
    (at == 0).then_some(files)
}

struct Morsels {
    most_rows: usize,
    groups: Vec<Vec<PartitionedFile>>,
    /// Those in the last.
    rows: usize,
    /// Those that are in none yet.
    rows_left: usize,
    threads: usize,
}

impl Morsels {
    /// The most rows for the morsel that starts so many from here. The last ones are smaller, so that the threads end together.
    fn room(&self, ahead: usize) -> usize {
        let share = self.rows_left.saturating_sub(ahead) / (2 * self.threads);
        share.max(MIN_ROWS).min(self.most_rows)
    }

    fn add(&mut self, file: PartitionedFile, rows: usize) {
        if self.rows.saturating_add(rows) > self.room(0) {
            self.groups.push(Vec::new());
            self.rows = 0;
        }
        self.rows += rows;
        self.rows_left = self.rows_left.saturating_sub(rows);
        self.groups
            .last_mut()
            .into_iter()
            .for_each(|last| last.push(file.clone()));
    }

    /// Adds a Parquet file in parts, which have all its rows between them. Those that it can skip count for nothing.
    async fn add_parts(&mut self, scan: &Arc<ParquetScan>, listed: &PartitionedFile) -> Result<()> {
        let file = Arc::new(OpenFile::open(scan, listed.clone(), 0).await?);
        let ends = file.footer.row_groups().iter().scan(0, |end, group| {
            *end += group.num_rows() as usize;
            Some(*end)
        });
        let group_starts: Arc<[usize]> = [0].into_iter().chain(ends).collect();
        // Where each part starts, and the rows in it that are read.
        let mut parts = vec![(0, 0)];
        for wanted in file.prune().await? {
            let (first, len) = (
                group_starts[wanted.group],
                group_starts[wanted.group + 1] - group_starts[wanted.group],
            );
            // The pages before a part are found by their headers, so the parts of one group must be few.
            let count = (wanted.len() / self.most_rows.max(MIN_PART_ROWS)).clamp(1, 256);
            let count = if count > 1 && file.can_split_groups().await? {
                count
            } else {
                1
            };
            for (start, rows) in
                (0..count).map(|part| (first + len / count * part, wanted.len() / count))
            {
                match parts
                    .last_mut()
                    .filter(|last| last.1 == 0 || last.1 + rows <= self.room(start))
                {
                    Some(last) => last.1 += rows,
                    None => parts.push((start, rows)),
                }
            }
        }
        let ends = parts.iter().skip(1).map(|part| part.0).chain([usize::MAX]);
        for (&(start, rows), end) in parts.iter().zip(ends) {
            let part = FileRows {
                group_starts: group_starts.clone(),
                rows: start..end,
            };
            self.add(listed.clone().with_extension(part), rows);
        }
        Ok(())
    }
}
