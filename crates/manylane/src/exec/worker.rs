//! Runs one partition's morsels on the pipeline's devices, in turn.
//!
//! A morsel counts whole or not at all, so one that a GPU fails on is simply run again elsewhere.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err, internal_err};
use datafusion::physical_plan::ExecutionPlan;
use manylane_kernel::{DeviceError, Morsel, Outcome, RunStats, Runner, Scalar, Sink};

use super::usage::{Ledger, Usage, lock};
use super::{FusedExec, batch, relower};
use crate::lower::{Argument, Lowering, Output, Variant, kernel_scalar};
use crate::placement::{self, Placement, device_error};
use crate::{DeviceName, Plan};

/// The input of one run.
#[derive(Debug)]
pub(super) struct Work {
    /// For a series, these have no columns.
    pub batches: Vec<RecordBatch>,
    /// For a series, the position of the first row in it.
    pub first_row: u64,
}

/// What one run gave.
#[derive(Debug, Default)]
pub(super) struct Done {
    /// The output of the rows before any that failed.
    pub batches: Vec<RecordBatch>,
    /// The position in the work of the first row that failed.
    pub failed_row: Option<usize>,
}

/// A device, and the current kernel on it once that has been needed.
struct Seat {
    device: DeviceName,
    runner: Option<Box<dyn Runner>>,
}

pub(super) struct Worker {
    steps: Vec<Plan>,
    schema: SchemaRef,
    placement: Placement,
    variant: Variant,
    lowering: Lowering,
    seats: Vec<Seat>,
    turn: usize,
    morsel_rows: usize,
    /// For an aggregate, each output so far. `None` is NULL.
    totals: Vec<Option<Scalar>>,
    ledger: Arc<Ledger>,
    usage: Arc<Mutex<Usage>>,
}

impl Worker {
    pub(super) fn new(fused: &FusedExec, partition: usize) -> Result<Self> {
        let variant = fused.plain_variant();
        let lowering = relower(&fused.steps, &variant)?;
        let of_no_rows = |output: &Output| {
            matches!(output, Output::Reduced { rows: None, .. }).then(|| Scalar::from(0_i64))
        };
        let seats = fused.placement.devices.iter().map(|&device| Seat {
            device,
            runner: None,
        });
        Ok(Self {
            steps: fused.steps.clone(),
            schema: fused.schema(),
            placement: fused.placement.clone(),
            totals: lowering.outputs.iter().map(of_no_rows).collect(),
            variant,
            lowering,
            seats: seats.collect(),
            turn: partition,
            morsel_rows: 1,
            ledger: fused.ledger.clone(),
            usage: fused.ledger.open_account(),
        })
    }

    /// Whether a run may wait for a driver.
    pub(super) fn blocks(&self) -> bool {
        self.seats.iter().any(|seat| seat.device != DeviceName::CPU)
    }

    /// The rows that the devices opened so far would like in a morsel.
    pub(super) fn morsel_rows(&self) -> usize {
        self.morsel_rows
    }

    pub(super) fn run(&mut self, work: &Work) -> Result<Done> {
        self.admit_nulls(&work.batches)?;
        let outcome = self.outcome(work)?;
        let Outcome::Failed { row } = outcome else {
            return Ok(Done {
                batches: self.output(work, outcome)?,
                failed_row: None,
            });
        };
        // The rows before it still count: a LIMIT above may be satisfied with them.
        let mut done = Done {
            batches: Vec::new(),
            failed_row: Some(row),
        };
        if row > 0 && matches!(self.lowering.kernel.sink(), Sink::Emit(_)) {
            let before = Work {
                batches: slice(&work.batches, 0, row),
                first_row: work.first_row,
            };
            let outcome = self.outcome(&before)?;
            done.batches = self.output(&before, outcome)?;
        }
        Ok(done)
    }

    /// An aggregate's partial state.
    pub(super) fn state(&self) -> Result<RecordBatch> {
        let fields = self.schema.fields().iter().zip(&self.totals);
        let columns = fields.map(|(field, &total)| batch::reduced_array(field.data_type(), total));
        batch::record_batch(&self.schema, columns.collect::<Result<_>>()?, 1)
    }

    /// Moves to a kernel that expects NULLs in every column where they have been seen.
    fn admit_nulls(&mut self, batches: &[RecordBatch]) -> Result<()> {
        let has_nulls = |&&index: &&usize| {
            batches
                .iter()
                .any(|batch| batch.column(index).logical_null_count() > 0)
        };
        let new: Vec<usize> = self
            .lowering
            .reads
            .difference(&self.variant.nullable)
            .filter(has_nulls)
            .copied()
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        self.variant.nullable.extend(new);
        self.lowering = relower(&self.steps, &self.variant)?;
        self.seats.iter_mut().for_each(|seat| seat.runner = None);
        self.admit_nulls(batches)
    }

    fn outcome(&mut self, work: &Work) -> Result<Outcome> {
        let inputs = &self.lowering.inputs;
        let validities: Vec<_> = work
            .batches
            .iter()
            .map(|b| batch::validities(b, inputs))
            .collect();
        let chunks = work.batches.iter().zip(&validities);
        let chunks = chunks.map(|(batch, validities)| batch::chunk(batch, inputs, validities));
        let morsel = Morsel {
            first_row: work.first_row,
            chunks: chunks.collect::<Result<_>>()?,
        };
        loop {
            let seat = self.turn % self.seats.len();
            let device = self.seats[seat].device;
            match self.run_on(seat, &morsel)? {
                Ok(outcome) => {
                    self.turn = seat + 1;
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

    /// The inner error is the device's.
    fn run_on(&mut self, seat: usize, morsel: &Morsel<'_>) -> Result<Result<Outcome, DeviceError>> {
        let device = self.seats[seat].device;
        let runner = match self.seats[seat].runner.take() {
            Some(runner) => Ok(runner),
            None => self.start(device, &self.arguments()?),
        };
        Ok(runner.and_then(|runner| {
            let mut stats = RunStats::default();
            let outcome = self.seats[seat]
                .runner
                .insert(runner)
                .run(morsel, &mut stats)?;
            lock(&self.usage).record(device, morsel.rows(), &stats);
            Ok(outcome)
        }))
    }

    fn start(
        &mut self,
        name: DeviceName,
        arguments: &[Scalar],
    ) -> Result<Box<dyn Runner>, DeviceError> {
        let started = Instant::now();
        let device = placement::open(name)?;
        let runner = device.compile(&self.lowering.kernel)?.start(arguments)?;
        lock(&self.usage).compile_time += started.elapsed();
        self.ledger.note_kernel(&self.lowering.kernel);
        self.morsel_rows = self.morsel_rows.max(device.morsel_rows());
        Ok(runner)
    }

    /// Scalar subqueries have their values by the time that the first batch arrives.
    fn arguments(&self) -> Result<Vec<Scalar>> {
        let one_row = batch::record_batch(&Arc::new(Schema::empty()), Vec::new(), 1)?;
        let scalars = self.lowering.arguments.iter().map(|argument| {
            let (Argument::Value(expr) | Argument::Validity(expr)) = argument;
            let value = ScalarValue::try_from_array(&expr.evaluate(&one_row)?.into_array(1)?, 0)?;
            match argument {
                Argument::Validity(_) => Ok(Scalar::from(!value.is_null())),
                Argument::Value(_) => {
                    kernel_scalar(&value).map_err(|why| internal_datafusion_err!("{}", why.0))
                }
            }
        });
        scalars.collect()
    }

    fn output(&mut self, work: &Work, outcome: Outcome) -> Result<Vec<RecordBatch>> {
        let outputs = &self.lowering.outputs;
        match (outcome, self.lowering.kernel.sink()) {
            (Outcome::Emitted(emitted), _) => {
                batch::emitted_batches(&self.schema, outputs, &work.batches, emitted)
            }
            (Outcome::Reduced(scalars), Sink::Reduce(reductions)) => {
                for (output, total) in outputs.iter().zip(&mut self.totals) {
                    if let Output::Reduced { value, rows } = *output
                        && rows.is_none_or(|rows| scalars[rows].bits() > 0)
                    {
                        let (op, next) = (reductions[value].op, scalars[value]);
                        *total = Some(total.map_or(next, |total| op.merge(total, next)));
                    }
                }
                Ok(Vec::new())
            }
            (outcome, _) => internal_err!("a kernel gave {outcome:?} out of turn"),
        }
    }
}

/// The rows of `batches` from `start` up to `end`, counted across them all.
pub(super) fn slice(batches: &[RecordBatch], start: usize, end: usize) -> Vec<RecordBatch> {
    let mut passed = 0;
    let parts = batches.iter().filter_map(|batch| {
        let [from, to] = [start, end].map(|row| row.saturating_sub(passed).min(batch.num_rows()));
        passed += batch.num_rows();
        (from < to).then(|| batch.slice(from, to - from))
    });
    parts.collect()
}
