//! Takes the [sample](crate::sample) of a column of Parquet files on a disk, and remembers it for that version of them.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex};

use datafusion::arrow::array::UInt32Array;
use datafusion::arrow::compute::concat;
use datafusion::common::{Result, internal_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileSource};
use datafusion::execution::object_store::ObjectStoreUrl;
use manylane_common::encoding::decode;
use manylane_common::scan::{contain_future, file_scan};
use manylane_common::{Plan, lock};

use super::ParquetScan;
use super::columns::GroupColumns;
use super::file::{OpenFile, Output};
use crate::sample::{ColumnSample, SAMPLE_ROWS, SampleWindow, sampled_rows};

/// Each window unpacks a dictionary and a few pages. A table that they would cover is sampled throughout.
const WINDOWS: usize = 4;
const WINDOW_ROWS: usize = 1 << 15;

/// The process forgets all samples once they take this much.
const CACHE_BYTES: usize = 16 << 20;

/// By a hash of the files and the column, which at worst spoils an estimate. Absent where none can be taken.
#[derive(Default)]
struct SampleCache {
    samples: HashMap<u64, Option<Arc<ColumnSample>>>,
    len_bytes: usize,
}

static CACHE: LazyLock<Mutex<SampleCache>> = LazyLock::new(Mutex::default);

/// Samples the columns of one scan.
pub(crate) struct ParquetSampler {
    scan: Arc<ParquetScan>,
    /// At most one for each window.
    files: Vec<PartitionedFile>,
    version: u64,
}

impl ParquetSampler {
    /// Absent for a bucket or a server, where a sample would cost a query more requests.
    pub(crate) fn of(plan: &Plan) -> Option<Self> {
        let config = file_scan(plan)
            .filter(|it| it.object_store_url == ObjectStoreUrl::local_filesystem())?;
        let mut all = Vec::from_iter(config.file_groups.iter().flat_map(FileGroup::iter));
        all.sort_by_key(|file| file.path());
        all.dedup_by_key(|file| file.path());
        let count = all.len().min(WINDOWS);
        let files = Vec::from_iter((0..count).map(|index| all[index * all.len() / count].clone()));
        let mut hasher = foldhash::quality::FixedState::default().build_hasher();
        for meta in files.iter().map(|file| &file.object_meta) {
            (&meta.location, meta.size, meta.last_modified, &meta.e_tag).hash(&mut hasher);
        }
        Some(Self {
            scan: Arc::new(ParquetScan::of(plan)?.for_estimates()),
            files,
            version: hasher.finish(),
        })
    }

    /// The sample of a column of the scan's output. A file that cannot be read has none, and the scan will say why.
    pub(crate) fn column(&self, index: usize) -> Option<Arc<ColumnSample>> {
        let (item, field) = (
            self.scan.source.projection()?.iter().nth(index)?,
            self.scan.schema.field(index),
        );
        let key = foldhash::quality::FixedState::default().hash_one((
            self.version,
            &item.expr,
            field.data_type(),
        ));
        if let Some(known) = lock(&CACHE).samples.get(&key) {
            return known.clone();
        }
        // An optimiser's rule cannot await, and a runtime's own thread must not block on it. A disk needs none of those.
        let runtime = tokio::runtime::Handle::try_current().ok()?;
        let read = || runtime.block_on(contain_future(self.read(index))).ok();
        let sample = std::thread::scope(|scope| {
            std::thread::Builder::new()
                .spawn_scoped(scope, read)
                .ok()?
                .join()
                .ok()?
        });
        let (sample, cache) = (sample.map(Arc::new), &mut *lock(&CACHE));
        cache.len_bytes += sample.as_ref().map_or(64, |sample| sample.len_bytes());
        match cache.len_bytes > CACHE_BYTES {
            true => *cache = SampleCache::default(),
            false => drop(cache.samples.insert(key, sample.clone())),
        }
        sample
    }

    async fn read(&self, index: usize) -> Result<ColumnSample> {
        let (mut parts, mut windows) = (Vec::new(), Vec::new());
        for listed in &self.files {
            let file = Arc::new(OpenFile::open(&self.scan, listed.clone(), 0).await?);
            let column = match file.outputs[index] {
                Output::Read(column) if file.columns[column].leaf.is_some() => column,
                _ => return internal_err!("only a flat column of the file is sampled"),
            };
            let (rows, count) = (
                file.footer.file_metadata().num_rows() as usize,
                WINDOWS / self.files.len(),
            );
            let (count, len) = if rows <= count * WINDOW_ROWS {
                (1, rows)
            } else {
                (count, WINDOW_ROWS)
            };
            for start in (0..count).map(|window| (2 * window + 1) * rows / (2 * count) - len / 2) {
                let wanted = Vec::from_iter(sampled_rows(
                    start..start + len,
                    SAMPLE_ROWS / self.files.len() / count,
                ));
                windows.push(SampleWindow {
                    rows: len,
                    sampled: wanted.len(),
                });
                let (mut first, mut rest) = (0, &wanted[..]);
                for (group, about) in file.footer.row_groups().iter().enumerate() {
                    let end = first + about.num_rows() as usize;
                    let own;
                    (own, rest) = rest.split_at(rest.partition_point(|&row| row < end));
                    if let (Some(low), Some(high)) = (own.first(), own.last()) {
                        let (range, mut columns) = (
                            low - first..high + 1 - first,
                            GroupColumns::new(file.clone(), group),
                        );
                        columns
                            .open(vec![column], std::slice::from_ref(&range))
                            .await?;
                        let kept =
                            UInt32Array::from_iter_values(own.iter().map(|row| (row - low) as u32));
                        let values = columns.read(column, range, Some(&kept)).await?;
                        parts.push(decode(&values, self.scan.schema.field(index).data_type())?);
                    }
                    first = end;
                }
            }
        }
        ColumnSample::new(
            &concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref)))?,
            windows,
        )
    }
}
