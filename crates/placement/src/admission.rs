//! Admission control: shares each GPU's queues between the pipelines that use it at the same time.
//!
//! A GPU serves morsels in the order in which they come. So it is fair if no pipeline has more of
//! them waiting than another.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::device::DeviceId;
use crate::lock;

/// For each GPU, the morsels that each pipeline has on it. None has zero.
#[derive(Debug, Default)]
pub struct AdmissionControl(Mutex<BTreeMap<DeviceId, BTreeMap<usize, usize>>>);

/// The right to have one morsel in flight on a GPU, until this is dropped.
#[derive(Debug)]
pub struct Permit {
    admission: Arc<AdmissionControl>,
    device: DeviceId,
    pipeline: usize,
}

impl AdmissionControl {
    /// A permit for `pipeline`, if it has less than its part of the `queues`. A partition that can do nothing
    /// else sets `must_run` and always gets one, so that it never waits for another to be polled.
    pub fn try_acquire(
        self: &Arc<Self>,
        device: DeviceId,
        pipeline: usize,
        queues: usize,
        must_run: bool,
    ) -> Option<Permit> {
        let mut all = lock(&self.0);
        let pipelines = all.entry(device).or_default();
        let own = pipelines.get(&pipeline).copied().unwrap_or(0);
        (must_run || own < (queues / pipelines.len().max(1)).max(1)).then(|| {
            pipelines.insert(pipeline, own + 1);
            Permit {
                admission: self.clone(),
                device,
                pipeline,
            }
        })
    }
}

impl Permit {
    /// The morsels on its GPU, of all pipelines.
    pub fn tasks_in_flight(&self) -> usize {
        lock(&self.admission.0)[&self.device].values().sum()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut all = lock(&self.admission.0);
        let pipelines = all.entry(self.device).or_default();
        if let Some(own) = pipelines.remove(&self.pipeline).filter(|&own| own > 1) {
            pipelines.insert(self.pipeline, own - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_pipeline_gets_half_of_the_queues() {
        let (admission, gpu) = (Arc::<AdmissionControl>::default(), "cuda".parse().unwrap());
        let fill = |pipeline| {
            std::iter::from_fn(|| admission.try_acquire(gpu, pipeline, 8, false))
                .collect::<Vec<_>>()
        };
        let mut first = fill(1);
        let second = fill(2);
        assert_eq!(
            (first.len(), second.len(), first[0].tasks_in_flight()),
            (8, 4, 12)
        );
        first.truncate(3);
        assert_eq!(fill(1).len(), 1);
        assert!(admission.try_acquire(gpu, 2, 8, true).is_some());
        drop(second);
        assert_eq!(fill(1).len(), 5);
    }
}
