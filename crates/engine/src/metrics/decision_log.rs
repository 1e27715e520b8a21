//! The decision log: why `auto` placed a pipeline as it did, in words and numbers.

use std::fmt;

use manylane_kernel::Cost;
use manylane_placement::DeviceId;

pub(super) const NO_GPU: &str = "auto found no GPU";

/// The most events that are kept, half from each end, so that a long query's line stays short.
const MAX_EVENTS: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct DecisionLog {
    /// Why no GPU was wanted, which is told if nothing happened.
    pub verdict: Option<Decision>,
    events: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Decision {
    NoGpu,
    /// Each GPU is left out for a reason of its own.
    LeftOut(String),
    TooLight(Cost),
    TooLittleGain {
        rows: f64,
        on_cpu: f64,
        /// The CPU's name stands for a GPU that is not known yet.
        gpu: DeviceId,
        is_measured: bool,
        with_gpu: f64,
        setup: f64,
    },
}

/// Seconds, to be printed.
pub(crate) struct Seconds(pub f64);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..0.01 => write!(f, "{:.2} ms", self.0 * 1e3),
            ..10.0 => write!(f, "{:.0} ms", self.0 * 1e3),
            _ => write!(f, "{:.0} s", self.0),
        }
    }
}

impl DecisionLog {
    pub(crate) fn add(&mut self, event: String) {
        if !self.events.contains(&event) {
            self.events.push(event);
        }
        if self.events.len() > MAX_EVENTS {
            self.events.remove(MAX_EVENTS / 2);
        }
    }
}

impl fmt::Display for DecisionLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.verdict {
            _ if !self.events.is_empty() => f.write_str(&self.events.join("; ")),
            None => f.write_str("no rows came, so auto wanted no GPU"),
            Some(Decision::NoGpu) => f.write_str(NO_GPU),
            Some(Decision::LeftOut(why)) => f.write_str(why),
            Some(Decision::TooLight(cost)) => write!(
                f,
                "a row has {:.0} bytes to copy and arithmetic for {:.0} additions, so a GPU would only \
                 add to the work",
                cost.input_bytes + cost.output_bytes,
                cost.operations()
            ),
            Some(Decision::TooLittleGain {
                rows,
                on_cpu,
                gpu,
                is_measured,
                with_gpu,
                setup,
            }) => {
                let [on_cpu, with_gpu, setup] = [on_cpu, with_gpu, setup].map(|&s| Seconds(s));
                write!(f, "{rows:.0} rows take about {on_cpu} on the CPU, ")?;
                match on_cpu.0 < setup.0 {
                    true => write!(f, "which is too short a time for "),
                    false => write!(f, "and would take {with_gpu} with "),
                }?;
                match is_measured {
                    true => write!(f, "{gpu}"),
                    false => write!(f, "even the fastest GPU"),
                }?;
                match setup.0 > 0.0 {
                    true => write!(f, ", which needs {setup} to get ready"),
                    false => Ok(()),
                }
            }
        }
    }
}
