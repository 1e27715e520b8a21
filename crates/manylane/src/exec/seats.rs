//! A partition's devices, which take its morsels in turn.
//!
//! A run on a GPU counts whole or not at all, so one that fails is simply repeated elsewhere.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use datafusion::common::Result;
use manylane_kernel::{
    DeviceError, Groups, Holding, Kernel, Morsel, Outcome, RunStats, Runner, Scalar, Table,
};

use super::usage::{Ledger, Usage, lock};
use crate::DeviceName;
use crate::placement::{self, Placement, device_error};

/// A kernel with all that it takes.
pub(super) struct Bound<'a> {
    pub kernel: &'a Kernel,
    pub arguments: &'a [Scalar],
    pub tables: &'a [Table],
}

/// A device, and the current kernel on it once that has been needed.
struct Seat {
    device: DeviceName,
    runner: Option<Box<dyn Runner>>,
}

pub(super) struct Seats {
    placement: Placement,
    seats: Vec<Seat>,
    turn: usize,
    /// The rows that the devices opened so far would like in a morsel.
    pub morsel_rows: usize,
    ledger: Arc<Ledger>,
    usage: Arc<Mutex<Usage>>,
}

impl Seats {
    pub(super) fn new(placement: &Placement, ledger: &Arc<Ledger>, partition: usize) -> Self {
        let seats = placement.devices.iter().map(|&device| Seat {
            device,
            runner: None,
        });
        Self {
            placement: placement.clone(),
            seats: seats.collect(),
            turn: partition,
            morsel_rows: 1,
            ledger: ledger.clone(),
            usage: ledger.open_account(),
        }
    }

    /// Whether a run may wait for a driver.
    pub(super) fn block(&self) -> bool {
        self.seats.iter().any(|seat| seat.device != DeviceName::CPU)
    }

    /// The groups that the CPU holds. No other device does.
    pub(super) fn held(&self) -> Holding {
        let cpu = self
            .seats
            .iter()
            .find(|seat| seat.device == DeviceName::CPU);
        let runner = cpu.and_then(|seat| seat.runner.as_ref());
        runner.map(|runner| runner.held()).unwrap_or_default()
    }

    pub(super) fn flush(&mut self) -> Vec<Groups> {
        let runners = self.seats.iter_mut().flat_map(|seat| &mut seat.runner);
        runners.flat_map(|runner| runner.flush()).collect()
    }

    /// Forgets the current kernel.
    pub(super) fn clear(&mut self) {
        self.seats.iter_mut().for_each(|seat| seat.runner = None);
    }

    /// A device that stops in a morsel keeps its turn.
    pub(super) fn run(&mut self, bound: &Bound<'_>, morsel: &Morsel<'_>) -> Result<Outcome> {
        loop {
            let seat = self.turn % self.seats.len();
            let device = self.seats[seat].device;
            match self.run_on(seat, bound, morsel) {
                Ok(outcome) => {
                    self.turn = seat + usize::from(!matches!(outcome, Outcome::Stopped(..)));
                    return Ok(outcome);
                }
                Err(error) if device != DeviceName::CPU && self.placement.has_cpu() => {
                    let warning = format!("the CPU took over from {device}: {error}");
                    if self.ledger.note_failure(device, &warning) {
                        self.placement.warnings.send(&warning);
                    }
                    self.seats.remove(seat);
                }
                Err(error) => return Err(device_error(error)),
            }
        }
    }

    fn run_on(
        &mut self,
        seat: usize,
        bound: &Bound<'_>,
        morsel: &Morsel<'_>,
    ) -> Result<Outcome, DeviceError> {
        let device = self.seats[seat].device;
        let runner = match self.seats[seat].runner.take() {
            Some(runner) => runner,
            None => self.start(device, bound)?,
        };
        let mut stats = RunStats::default();
        let outcome = self.seats[seat]
            .runner
            .insert(runner)
            .run(morsel, &mut stats)?;
        let rows = match outcome {
            Outcome::Stopped(_, rest) => rest.row,
            _ => morsel.rows(),
        };
        lock(&self.usage).record(device, rows, &stats);
        Ok(outcome)
    }

    fn start(
        &mut self,
        name: DeviceName,
        bound: &Bound<'_>,
    ) -> Result<Box<dyn Runner>, DeviceError> {
        let started = Instant::now();
        let device = placement::open(name)?;
        let runner = device
            .compile(bound.kernel)?
            .start_with(bound.arguments, bound.tables)?;
        lock(&self.usage).compile_time += started.elapsed();
        self.ledger.note_kernel(bound.kernel);
        self.morsel_rows = self.morsel_rows.max(device.morsel_rows());
        Ok(runner)
    }
}
