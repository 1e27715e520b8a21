//! Keeps a task from reading the same rows twice after a failure.
//!
//! When a stage loses its input half way, Ballista 55 runs all of it again, under the same numbers of tasks. The next
//! stage is then given the earlier output as well. So each attempt at a stage has files of its own, and a task that
//! finds any from a second attempt asks the scheduler which files count.

use std::collections::{HashMap, HashSet};

use ballista_core::JobId;
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;

use crate::Plan;
use crate::link::Link;

/// A file's id has the task's number in so many low bits, and the attempt's above.
const TASK_BITS: u32 = 32;

/// The id for the files of the task numbered `task`.
pub fn file_id(task: usize, context: &TaskContext) -> Result<usize> {
    // Only its name tells the attempt: `TID job/stage.attempt/task.attempt`.
    let attempt = || {
        context
            .task_id()?
            .split('/')
            .nth(1)?
            .split_once('.')?
            .1
            .parse::<usize>()
            .ok()
    };
    let attempt =
        attempt().ok_or_else(|| internal_datafusion_err!("a task's name has no attempt"))?;
    Ok(attempt << TASK_BITS | task)
}

/// The files that count, for each stage that `plan` reads and that has been repeated.
#[derive(Debug, Default)]
pub struct Current(HashMap<usize, HashSet<u64>>);

impl Current {
    pub async fn of(plan: &Plan, job: &JobId, link: &Link) -> Result<Self> {
        let is_later =
            |block: &PartitionLocation| block.file_id.is_some_and(|id| id >> TASK_BITS > 0);
        let (mut current, mut pending) = (Self::default(), vec![plan]);
        while let Some(node) = pending.pop() {
            pending.extend(node.children());
            if let Some(reader) = node.downcast_ref::<ShuffleReaderExec>()
                && reader.partition.iter().flatten().any(is_later)
            {
                // As an error of I/O, it has the task tried again.
                let files = link.files(job.as_str(), reader.stage_id).await;
                current.0.insert(
                    reader.stage_id,
                    files.map_err(|error| std::io::Error::other(error.to_string()))?,
                );
            }
        }
        Ok(current)
    }

    pub fn drop_others(&self, reader: &mut ShuffleReaderExec) {
        if let Some(files) = self.0.get(&reader.stage_id) {
            for blocks in &mut reader.partition {
                blocks.retain(|block| block.file_id.is_some_and(|id| files.contains(&id)));
            }
        }
    }
}
