//! The reports of all the jobs of one statement.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::common::lock;
use crate::report::TaskReport;

/// The rows that each device took, by executor.
pub type RowsByExecutor = BTreeMap<String, BTreeMap<String, u64>>;

#[derive(Debug)]
pub struct StatementReports {
    /// Whether the statement is `EXPLAIN ANALYZE`.
    pub explains: bool,
    jobs: Mutex<Vec<Vec<TaskReport>>>,
}

impl StatementReports {
    pub fn new(explains: bool) -> Self {
        Self {
            explains,
            jobs: Mutex::default(),
        }
    }

    pub fn add(&self, mut job: Vec<TaskReport>) {
        job.sort_by(|a, b| (a.stage, &a.executor).cmp(&(b.stage, &b.executor)));
        lock(&self.jobs).push(job);
    }

    /// In the order in which they ended, each in that of its stages.
    pub fn jobs(&self) -> Vec<Vec<TaskReport>> {
        lock(&self.jobs).clone()
    }

    pub fn rows_by_executor(&self) -> RowsByExecutor {
        rows_by_executor(lock(&self.jobs).iter().flatten())
    }
}

pub fn rows_by_executor<'a>(reports: impl IntoIterator<Item = &'a TaskReport>) -> RowsByExecutor {
    let mut rows_by_executor = RowsByExecutor::new();
    for report in reports {
        let own = rows_by_executor.entry(report.executor.clone()).or_default();
        for (device, rows) in &report.rows {
            *own.entry(device.clone()).or_default() += rows;
        }
    }
    rows_by_executor
}
