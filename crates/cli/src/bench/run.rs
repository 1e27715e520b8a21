//! Times one case on each engine, and checks each answer once the clock has stopped.

use std::error::Error;
use std::time::Instant;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result};
use futures::TryStreamExt;
use manylane::{DeviceName, Devices, Execution, Options, Session, Usage};
use manylane_kernel::DeviceError;
use manylane_shell::Failure;

use super::check::{Digest, TOLERANCE_F32, TOLERANCE_F64};
use super::job::BenchCase;
use super::report::{AUTO, CPU, DATAFUSION, Measurement, RunMode, RunOutcome, Size, Timing};
use super::{machine, milliseconds, progress, words};

/// The most of an answer that a timed run keeps for checking. Keeping more would time the allocator.
const HELD_BYTES: usize = 4 << 20;

pub struct BenchRunner {
    pub options: Options,
    pub gpus: Vec<DeviceName>,
    pub runs: u32,
}

/// A case whose input has been made.
struct PreparedCase<'a> {
    case: &'a BenchCase,
    session: Session,
    runs: u32,
    /// Unfused DataFusion's answer, and the tolerance that its plan calls for.
    expected: Option<(Digest, f64)>,
}

struct TimedRun {
    ms: f64,
    usage: Usage,
    rows: u64,
    /// Absent if the answer was too large to keep.
    answer: Option<Digest>,
    tolerance: f64,
}

/// Why an engine gets no time.
struct NoTiming(Box<RunOutcome>);

impl BenchRunner {
    /// Fails only if the setup or unfused DataFusion does. `is_first` says that no engine has met the
    /// job yet, and so that their first runs are cold.
    pub async fn measure(
        &self,
        job: &str,
        case: &BenchCase,
        is_first: bool,
    ) -> Result<Size, Failure> {
        let title = match case.rows {
            Some(rows) => format!("{job}, {} rows", words::rows(rows)),
            None => job.to_owned(),
        };
        progress(format_args!("{title}: setting up"));
        // A session for each case frees the last one's tables.
        let mut trial = PreparedCase {
            case,
            session: Session::new(self.options.clone())?,
            runs: self.runs,
            expected: None,
        };
        for statement in manylane::statements(&case.setup) {
            let mut execution = trial.session.execute(statement?).await?;
            while execution.try_next().await?.is_some() {}
        }
        let mut size = Size::default();
        for (engine, devices, mode) in self.engines() {
            progress(format_args!("{title}: {engine}, {}", mode.name()));
            let (cold, best) = match trial.series(&devices, mode).await {
                Ok((first, best)) => (RunOutcome::Ok(first), RunOutcome::Ok(best)),
                Err(NoTiming(outcome)) => ((*outcome).clone(), *outcome),
            };
            match &best {
                RunOutcome::Wrong { .. } if engine == DATAFUSION => {
                    return Err(Failure::Failed(
                        "unfused DataFusion's answer changes from run to run, so none can be checked; \
                         look for random(), now() or a LIMIT without ORDER BY"
                            .to_owned(),
                    ));
                }
                RunOutcome::Failed { reason } if engine == DATAFUSION => {
                    return Err(Failure::Failed(reason.clone()));
                }
                _ => {}
            }
            let is_cold = is_first && engine != AUTO && mode != RunMode::Resident;
            let outcomes = is_cold
                .then_some((RunMode::Cold, cold))
                .into_iter()
                .chain([(mode, best)]);
            size.results
                .extend(outcomes.map(|(mode, outcome)| Measurement {
                    engine: engine.clone(),
                    mode,
                    outcome,
                }));
        }
        let counted = size
            .timing(CPU, RunMode::Warm)
            .map(|cpu| cpu.kernel_rows.values().sum());
        size.rows = case.rows.or(counted.filter(|&rows| rows > 0));
        size.tolerance = trial
            .expected
            .map_or(TOLERANCE_F64, |(_, tolerance)| tolerance);
        Ok(size)
    }

    /// Unfused DataFusion is first, as it gives the expected answer. `auto` is last, so that it takes
    /// no other engine's cold run.
    fn engines(&self) -> Vec<(String, Devices, RunMode)> {
        let alone =
            |device: DeviceName, mode| (device.to_string(), Devices::Named(vec![device]), mode);
        let mut engines = vec![
            (DATAFUSION.to_owned(), Devices::Off, RunMode::Warm),
            alone(DeviceName::CPU, RunMode::Warm),
        ];
        for &gpu in &self.gpus {
            engines.extend([RunMode::Copied, RunMode::Resident].map(|mode| alone(gpu, mode)));
        }
        engines.push((AUTO.to_owned(), Devices::Auto, RunMode::Warm));
        engines
    }
}

impl PreparedCase<'_> {
    /// The first run, and the best of those after it.
    async fn series(
        &mut self,
        devices: &Devices,
        mode: RunMode,
    ) -> Result<(Timing, Timing), NoTiming> {
        self.session.sql(&machine::settings(devices, mode)).await?;
        let mut first = self.run().await?;
        if first.answer.is_none() {
            let again = self.session.sql(&self.case.query).await?;
            first.answer = Some(digest(again, self.case.is_ordered).await?);
        }
        if self.expected.is_none() {
            self.expected = first.answer.clone().map(|answer| (answer, first.tolerance));
        }
        self.check(&first, devices, mode)?;
        let mut timings = Vec::new();
        for _ in 0..self.runs {
            let run = self.run().await?;
            self.check(&run, devices, mode)?;
            if mode == RunMode::Resident && run.usage.bytes_resident == 0 {
                let reason = "no input stayed on the GPU, as only a pipeline's can, from a table in memory that fits there";
                return Err(RunOutcome::NotApplicable {
                    reason: reason.to_owned(),
                }
                .into());
            }
            timings.push(run.timing());
        }
        let runs_ms = timings.iter().map(|timing| timing.ms).collect();
        let best = timings.into_iter().min_by(|a, b| a.ms.total_cmp(&b.ms));
        let best = best.unwrap_or_else(|| first.timing());
        Ok((first.timing(), Timing { runs_ms, ..best }))
    }

    async fn run(&self) -> Result<TimedRun> {
        let (mut held, mut bytes, mut rows) = (Vec::new(), 0, 0);
        let started = Instant::now();
        let mut execution = self.session.sql(&self.case.query).await?;
        while let Some(batch) = execution.try_next().await? {
            rows += batch.num_rows() as u64;
            if bytes <= HELD_BYTES {
                bytes += batch.get_array_memory_size();
                held.push(batch);
            }
        }
        let ms = milliseconds(started.elapsed());
        let mut answer = None;
        if let Some(file) = &self.case.output {
            let written = read_back(file).await;
            let written =
                written.map_err(|error| error.context(format!("cannot read back '{file}'")))?;
            rows = answer.insert(written).rows();
        } else if bytes <= HELD_BYTES {
            let answer = answer.insert(Digest::new(self.case.is_ordered));
            held.iter().try_for_each(|batch| answer.add(batch))?;
        }
        Ok(TimedRun {
            ms,
            usage: execution.usage(),
            rows,
            answer,
            tolerance: tolerance(&execution)?,
        })
    }

    fn check(&self, run: &TimedRun, devices: &Devices, mode: RunMode) -> Result<(), NoTiming> {
        let difference = self.expected.as_ref().and_then(|(expected, tolerance)| {
            let in_full = |answer: &Digest| answer.difference(expected, *tolerance);
            (expected.difference_in_count(run.rows))
                .or_else(|| run.answer.as_ref().and_then(in_full))
        });
        if let Some(difference) = difference {
            let reason = format!("the answer is wrong: {difference}");
            return Err(RunOutcome::Wrong { reason }.into());
        }
        // A query that is not fused succeeds under a GPU's name too, on DataFusion.
        let used = run.usage.rows.iter().filter(|(_, rows)| **rows > 0);
        let used = Devices::Named(used.map(|(&device, _)| device).collect());
        if mode != RunMode::Warm && used != *devices {
            let reason =
                format!("its rows did not run on {devices}; EXPLAIN says what is not fused");
            return Err(RunOutcome::NotApplicable { reason }.into());
        }
        Ok(())
    }
}

impl TimedRun {
    fn timing(&self) -> Timing {
        let usage = &self.usage;
        Timing {
            ms: self.ms,
            runs_ms: vec![self.ms],
            compile_ms: milliseconds(usage.compile_time),
            copy_ms: milliseconds(usage.copy_time),
            kernel_ms: milliseconds(usage.kernel_time),
            bytes_uploaded: usage.bytes_uploaded,
            bytes_downloaded: usage.bytes_downloaded,
            bytes_resident: usage.bytes_resident,
            kernel_rows: (usage.rows.iter())
                .map(|(device, &rows)| (device.to_string(), rows))
                .collect(),
            ..Timing::default()
        }
    }
}

async fn digest(mut execution: Execution, is_ordered: bool) -> Result<Digest> {
    let mut digest = Digest::new(is_ordered);
    while let Some(batch) = execution.try_next().await? {
        digest.add(&batch)?;
    }
    Ok(digest)
}

/// A new session on unfused DataFusion remembers nothing of the file that was there before.
async fn read_back(file: &str) -> Result<Digest> {
    let session = Session::new(Options::default().with_devices(Devices::Off))?;
    let query = format!("SELECT * FROM '{}'", file.replace('\'', "''"));
    digest(session.sql(&query).await?, false).await
}

/// A sum of `REAL`s is a `DOUBLE`, so the answer's own types do not tell how exact it is.
fn tolerance(execution: &Execution) -> Result<f64> {
    let Some(plan) = execution.plan() else {
        return Ok(TOLERANCE_F64);
    };
    let is_real = |ty: &DataType| match ty {
        DataType::List(item) => *item.data_type() == DataType::Float32,
        ty => *ty == DataType::Float32,
    };
    let has_real = plan.exists(|node| {
        Ok((node.schema().fields().iter()).any(|field| is_real(field.data_type())))
    })?;
    Ok(if has_real {
        TOLERANCE_F32
    } else {
        TOLERANCE_F64
    })
}

impl From<RunOutcome> for NoTiming {
    fn from(outcome: RunOutcome) -> Self {
        Self(Box::new(outcome))
    }
}

impl From<DataFusionError> for NoTiming {
    fn from(error: DataFusionError) -> Self {
        let reason = manylane::message(&error);
        let mut causes = std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
        match causes.find_map(|cause| cause.downcast_ref()) {
            Some(DeviceError::Declined(_)) => RunOutcome::Declined { reason }.into(),
            _ => RunOutcome::Failed { reason }.into(),
        }
    }
}
