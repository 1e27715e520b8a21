//! How far a session's latest statement has come.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use manylane_common::Plan;
use manylane_engine::{DeviceName, FusedExec, SeriesExec, usage_of};
use manylane_io::InferenceProgress;

/// See [`Session::progress`](crate::Session::progress).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// Whether it is still inferring the schema of text files. The rows are counted again afterwards.
    pub is_surveying: bool,
    /// The rows that have been read.
    pub rows: u64,
    /// The part of the input that has been read, from 0 to 1, if its size is known.
    pub fraction: Option<f64>,
    /// The devices that have run kernels.
    pub devices: BTreeSet<DeviceName>,
}

impl Progress {
    pub(super) fn of_inference(progress: &InferenceProgress) -> Self {
        let (read, total) = (
            progress.len_bytes.load(Relaxed),
            progress.total_bytes.load(Relaxed),
        );
        Self {
            is_surveying: total > 0,
            rows: progress.rows.load(Relaxed),
            fraction: (total > 0).then(|| (read as f64 / total as f64).min(1.0)),
            devices: BTreeSet::new(),
        }
    }

    pub(super) fn of_plan(plan: &Plan) -> Self {
        let (mut progress, mut total) = (Self::default(), Some(0_u64));
        // Each node with the rows that a kernel has taken from it, since it may read a table or a series itself.
        let mut pending = vec![(plan, 0)];
        while let Some((node, mut taken)) = pending.pop() {
            let usage = usage_of(node).unwrap_or_default();
            progress.devices.extend(usage.rows.keys());
            if node.is::<FusedExec>() {
                taken = usage.rows.values().sum();
            }
            let children = node.children();
            if children.is_empty() {
                let given = node.metrics().and_then(|metrics| {
                    let dropped = metrics.sum_by_name("pushdown_rows_pruned");
                    Some(metrics.output_rows()? + dropped.map_or(0, |rows| rows.as_usize()))
                });
                progress.rows += given
                    .filter(|&rows| rows > 0)
                    .map_or(taken, |rows| rows as u64);
                total = (total.zip(rows_of(node))).map(|(total, rows)| total.saturating_add(rows));
            }
            pending.extend(
                children
                    .into_iter()
                    .enumerate()
                    .map(|(index, child)| (child, if index == 0 { taken } else { 0 })),
            );
        }
        let fraction = total
            .filter(|&total| total > 0)
            .map(|total| (progress.rows as f64 / total as f64).min(1.0));
        Self {
            fraction,
            ..progress
        }
    }
}

/// The rows that `source` has in all, if it knows.
fn rows_of(source: &Plan) -> Option<u64> {
    if let Some(series) = source.downcast_ref::<SeriesExec>() {
        return Some(series.rows());
    }
    let statistics = StatisticsContext::new().compute(source.as_ref(), &StatisticsArgs::new());
    Some(*statistics.ok()?.num_rows.get_value()? as u64)
}
