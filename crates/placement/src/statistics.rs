//! What earlier runs of one kernel have shown, which its next run starts from.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::device::DeviceId;

/// How long a GPU is left out after it has failed, declined a kernel, or slowed one down.
pub(crate) const COOL_DOWN: Duration = Duration::from_secs(300);

/// The time for each thread over which GPUs are first judged. Each later verdict takes twice as
/// long, so that noise seldom drops one that helps.
const FIRST_VERDICT: f64 = 0.1;

/// With less of a speed-up than this over the CPU alone, a GPU is dropped.
const MIN_SPEED_UP: f64 = 1.03;

/// The weight that earlier morsels keep with each new one.
const DECAY: f64 = 0.9;

/// The measurements of one kernel, on the CPU and on each GPU.
#[derive(Debug, Default)]
pub struct RuntimeStatistics {
    /// The CPU's speed alone, once it has been timed.
    pub rates: Option<Rates>,
    /// The variant of the kernel that GPUs are compiled for, in the caller's own terms.
    shape: Option<Arc<dyn Any + Send + Sync>>,
    /// The seconds that would have been saved so far, had GPUs been ready and had they kept the
    /// table. Once that is as much as getting them there costs, it is done.
    pub regret: f64,
    /// For each GPU that has been considered.
    pub gpus: BTreeMap<DeviceId, GpuStatistics>,
    /// Since the last verdict: the threads' time with GPUs, and what those rows would have taken without.
    spent: f64,
    expected: f64,
    verdicts: i32,
}

/// One thread's seconds for a row on the CPU alone.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// In the kernel.
    pub kernel: f64,
    /// In all else that its partition waits for.
    pub other: f64,
}

/// The kernel on one GPU.
#[derive(Debug, Default)]
pub struct GpuStatistics {
    /// How far its warm-up has come.
    pub readiness: Readiness,
    /// Whether a table's columns are being uploaded in the background.
    pub is_caching: bool,
    /// When it declined the kernel, and why.
    pub refusal: Option<(Instant, String)>,
    /// For each [`InputMode`](crate::InputMode).
    pub calibrations: [Calibration; 2],
    /// The calibrations as they are on disk.
    pub saved: [Calibration; 2],
}

/// How far the warm-up of a GPU for a kernel has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readiness {
    /// It has not started, or has failed.
    #[default]
    Cold,
    /// The GPU is being opened and compiled for, in the background.
    Preparing,
    /// The GPU can take a morsel at once.
    Ready,
}

/// How a GPU's runs compared with its profile.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Calibration {
    /// Seconds that recent morsels took, and that the profile said.
    observed: f64,
    predicted: f64,
    /// If it was dropped: the speed-up with it, and the time in seconds since 1970.
    dropped: Option<(f64, f64)>,
}

impl RuntimeStatistics {
    /// What [`set_shape`](Self::set_shape) was last given.
    pub fn shape<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.shape.clone()?.downcast().ok()
    }

    /// Remembers the variant of the kernel that GPUs are compiled for. This crate never looks into it.
    pub fn set_shape<T: Any + Send + Sync>(&mut self, shape: Option<Arc<T>>) {
        self.shape = shape.map(|shape| shape as _);
    }

    /// Adds `rows` that took `spent` seconds of `threads`' time with GPUs at work. Returns their
    /// speed-up if it is now known to be too small.
    pub fn judge(&mut self, rows: f64, spent: f64, threads: f64) -> Option<f64> {
        let rates = self.rates?;
        self.spent += spent;
        self.expected += rows * (rates.kernel + rates.other);
        if self.spent / threads < FIRST_VERDICT * 2_f64.powi(self.verdicts.min(4)) {
            return None;
        }
        let speed_up = std::mem::take(&mut self.expected) / std::mem::take(&mut self.spent);
        self.verdicts = if speed_up < MIN_SPEED_UP {
            0
        } else {
            self.verdicts + 1
        };
        (speed_up < MIN_SPEED_UP).then_some(speed_up)
    }
}

/// How far the GPUs are from working on vectors. All such work has the same programs.
#[derive(Debug, Default)]
pub struct VectorStatistics {
    /// For each GPU whose warm-up has started.
    pub readiness: BTreeMap<DeviceId, Readiness>,
    /// The seconds that ready GPUs would have saved so far.
    pub regret: f64,
}

impl GpuStatistics {
    /// Why it declined the kernel, for as long as that keeps it out.
    pub fn refusal(&self) -> Option<&str> {
        let (since, why) = self.refusal.as_ref()?;
        (since.elapsed() < COOL_DOWN).then_some(why)
    }
}

fn now() -> f64 {
    let since = SystemTime::UNIX_EPOCH.elapsed();
    since.unwrap_or_default().as_secs_f64()
}

impl Calibration {
    /// Adds the seconds of one morsel to the moving averages.
    pub fn observe(&mut self, observed: f64, predicted: f64) {
        self.observed = DECAY * self.observed + observed;
        self.predicted = DECAY * self.predicted + predicted;
    }

    /// Leaves the GPU out for a while, as it gave only this `speed_up`.
    pub fn drop_at(&mut self, speed_up: f64) {
        self.dropped = Some((speed_up, now()));
    }

    /// The speed-up for which it is still left out.
    pub fn dropped(&self) -> Option<f64> {
        let (speed_up, when) = self.dropped?;
        ((now() - when).abs() < COOL_DOWN.as_secs_f64()).then_some(speed_up)
    }

    /// How many times as long as predicted its morsels took, if it has run any.
    pub fn slowdown(&self) -> Option<f64> {
        (self.predicted > 0.0).then(|| self.observed / self.predicted)
    }

    /// Whether it says enough more than `old` to be worth a write.
    pub(crate) fn differs_much_from(&self, old: &Self) -> bool {
        let [new_factor, old_factor] =
            [self, old].map(|calibration| calibration.slowdown().unwrap_or(1.0));
        self.dropped != old.dropped || (new_factor / old_factor).ln().abs() > 0.4
    }

    pub(crate) fn to_numbers(self) -> [f64; 4] {
        let (speed_up, when) = self.dropped.unwrap_or_default();
        [self.observed, self.predicted, speed_up, when]
    }

    pub(crate) fn from_numbers([observed, predicted, speed_up, when]: [f64; 4]) -> Self {
        Self {
            observed,
            predicted,
            dropped: (when > 0.0).then_some((speed_up, when)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_waits_for_evidence_and_drops_only_what_does_not_help() {
        let (kernel, other) = (9e-9, 1e-9);
        let mut statistics = RuntimeStatistics {
            rates: Some(Rates { kernel, other }),
            ..RuntimeStatistics::default()
        };
        assert_eq!(statistics.judge(1.0, 0.3, 4.0), None);
        assert_eq!(statistics.judge(1e8, 0.2, 4.0), None);
        assert_eq!(statistics.judge(2e7, 0.5, 4.0), None);
        let speed_up = statistics.judge(3e7, 0.5, 4.0).unwrap();
        assert!((speed_up - 0.5).abs() < 1e-9, "{speed_up}");
    }
}
