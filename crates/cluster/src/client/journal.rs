//! The reports of all the jobs of one statement.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::lock;
use crate::report::Report;

/// The rows that each device took, by executor.
pub type Shares = BTreeMap<String, BTreeMap<String, u64>>;

#[derive(Debug)]
pub struct Journal {
    /// Whether the statement is `EXPLAIN ANALYZE`.
    pub explains: bool,
    jobs: Mutex<Vec<Vec<Report>>>,
}

impl Journal {
    pub fn new(explains: bool) -> Self {
        Self {
            explains,
            jobs: Mutex::default(),
        }
    }

    pub fn add(&self, mut job: Vec<Report>) {
        job.sort_by(|a, b| (a.stage, &a.executor).cmp(&(b.stage, &b.executor)));
        lock(&self.jobs).push(job);
    }

    /// In the order in which they ended, each in that of its stages.
    pub fn jobs(&self) -> Vec<Vec<Report>> {
        lock(&self.jobs).clone()
    }

    pub fn shares(&self) -> Shares {
        shares(lock(&self.jobs).iter().flatten())
    }
}

pub fn shares<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Shares {
    let mut shares = Shares::new();
    for report in reports {
        let own = shares.entry(report.executor.clone()).or_default();
        for (device, rows) in &report.rows {
            *own.entry(device.clone()).or_default() += rows;
        }
    }
    shares
}
