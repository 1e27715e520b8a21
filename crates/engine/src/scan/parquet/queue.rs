//! A partition's files and row groups. Where the order of the rows does not matter, a partition that has run out takes
//! from the queues of the others.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::TaskContext;
use manylane_common::lock;
use manylane_common::scan::{contain_future, name_error};

use super::ParquetScan;
use super::file::OpenFile;
use super::pruning::GroupRows;

/// A shared queue's last row group is halved down to this, so that all threads end together. Each half unpacks the
/// dictionaries again.
const MIN_SPLIT_ROWS: usize = 1 << 17;

#[derive(Default)]
struct Work {
    /// Of the file that was opened last.
    groups: VecDeque<GroupRows>,
    files: VecDeque<PartitionedFile>,
}

type SharedWork = tokio::sync::Mutex<Work>;

/// The queues of the partitions of one scan that are running, each with its query.
#[derive(Debug, Default)]
pub(crate) struct SharedQueues(Mutex<Vec<(usize, Weak<SharedWork>)>>);

pub(super) struct Queue {
    own: Arc<SharedWork>,
    shared: Option<(Arc<SharedQueues>, usize)>,
}

impl Queue {
    pub(super) fn new(
        files: Vec<PartitionedFile>,
        shared: Option<&Arc<SharedQueues>>,
        context: &Arc<TaskContext>,
    ) -> Self {
        let (files, query) = (files.into(), Arc::as_ptr(context).addr());
        let own = Arc::new(SharedWork::new(Work {
            files,
            ..Work::default()
        }));
        if let Some(shared) = shared {
            let mut queues = lock(&shared.0);
            queues.retain(|(_, queue)| queue.strong_count() > 0);
            queues.push((query, Arc::downgrade(&own)));
        }
        let shared = shared.map(|shared| (shared.clone(), query));
        Self { own, shared }
    }

    /// The running queues of this query, its own among them.
    fn all(&self) -> Vec<Arc<SharedWork>> {
        let of_query = |(shared, query): &(Arc<SharedQueues>, usize)| {
            let queues = lock(&shared.0);
            let ours = queues.iter().filter(|(other, _)| other == query);
            ours.filter_map(|(_, queue)| queue.upgrade()).collect()
        };
        self.shared.as_ref().map(of_query).unwrap_or_default()
    }

    pub(super) async fn next(
        &self,
        scan: &Arc<ParquetScan>,
        partition: usize,
    ) -> Result<Option<GroupRows>> {
        let all = self.all();
        let (earlier, later) = all.split_at(partition % all.len().max(1));
        for queue in [&self.own].into_iter().chain(later).chain(earlier) {
            if let Some(rows) = queue
                .lock()
                .await
                .take(scan, partition, all.len() > 1)
                .await?
            {
                return Ok(Some(rows));
            }
        }
        Ok(None)
    }
}

impl Work {
    async fn take(
        &mut self,
        scan: &Arc<ParquetScan>,
        partition: usize,
        is_shared: bool,
    ) -> Result<Option<GroupRows>> {
        while self.groups.is_empty()
            && let Some(listed) = self.files.pop_front()
        {
            tokio::task::consume_budget().await;
            let open = async {
                Arc::new(OpenFile::open(scan, listed.clone(), partition).await?)
                    .prune()
                    .await
            };
            self.groups = contain_future(open)
                .await
                .map_err(|error| name_error(error, &listed))?
                .into();
        }
        if let [last] = self.groups.make_contiguous()
            && is_shared
            && self.files.is_empty()
            && last.len() >= 2 * MIN_SPLIT_ROWS
            && (last.file.can_split_groups().await)
                .map_err(|error| name_error(error, &last.file.listed))?
        {
            return Ok(Some(last.take(last.len() / 2)));
        }
        Ok(self.groups.pop_front())
    }
}
