//! What was measured. These types are also the layout of the JSON.

use serde::Serialize;

pub const DATAFUSION: &str = "datafusion";
pub const CPU: &str = "cpu";
pub const AUTO: &str = "auto";

#[derive(Debug, Default, Serialize)]
pub struct BenchReport {
    pub version: &'static str,
    pub cpu: String,
    pub threads: usize,
    pub runs: u32,
    /// Loading the drivers and listing their devices.
    pub survey_ms: f64,
    pub gpus: Vec<GpuReport>,
    /// What a reader must know before the figures.
    pub notes: Vec<String>,
    pub workloads: Vec<WorkloadReport>,
    /// Wrong answers and failures. Any makes the exit status 1.
    pub faults: Vec<String>,
    pub verdict: String,
}

#[derive(Debug, Default, Serialize)]
pub struct GpuReport {
    pub device: String,
    pub model: String,
    pub is_software: bool,
    pub open_ms: f64,
    pub profile: Option<ProfileReport>,
}

/// What a GPU can do at best.
#[derive(Debug, Default, Serialize)]
pub struct ProfileReport {
    pub upload_bytes_per_s: f64,
    pub download_bytes_per_s: f64,
    pub memory_bytes_per_s: f64,
    pub launch_s: f64,
    pub f32_per_s: f64,
    pub f64_per_s: f64,
    pub text: String,
}

#[derive(Debug, Default, Serialize)]
pub struct WorkloadReport {
    pub name: String,
    pub about: String,
    /// The timed statement, at the largest size.
    pub sql: String,
    /// From the smallest to the largest, and never empty.
    pub sizes: Vec<Size>,
    pub crossovers: Vec<Crossover>,
}

#[derive(Debug, Default, Serialize)]
pub struct Size {
    /// Unknown if the script takes no size and runs no kernel.
    pub rows: Option<u64>,
    /// How far floats were allowed to differ, relative to their size.
    pub tolerance: f64,
    pub results: Vec<Measurement>,
}

#[derive(Debug, Serialize)]
pub struct Measurement {
    /// [`DATAFUSION`], [`CPU`], a GPU's name, or [`AUTO`].
    pub engine: String,
    pub mode: RunMode,
    #[serde(flatten)]
    pub outcome: RunOutcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunMode {
    /// The engine's first run of the workload in this process.
    Cold,
    Warm,
    /// Warm on a GPU, with the input copied to it in each run.
    Copied,
    /// Warm on a GPU that already holds the input.
    Resident,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum RunOutcome {
    Ok(Timing),
    Wrong { reason: String },
    Failed { reason: String },
    Declined { reason: String },
    NotApplicable { reason: String },
}

/// One run whose answer was right.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Timing {
    pub ms: f64,
    /// The times of all the runs of which this was the best.
    pub runs_ms: Vec<f64>,
    pub compile_ms: f64,
    /// Summed over threads, as is `kernel_ms`.
    pub copy_ms: f64,
    pub kernel_ms: f64,
    pub bytes_uploaded: u64,
    pub bytes_downloaded: u64,
    pub bytes_resident: u64,
    /// The input rows that each device's kernels took.
    pub kernel_rows: std::collections::BTreeMap<String, u64>,
    /// For a copied run, the part that it reached of the profile's upload speed.
    pub share_of_upload: Option<f64>,
    /// For a resident run, the same of the card's memory speed.
    pub share_of_memory: Option<f64>,
    pub per_billion_rows: RunCost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct RunCost {
    /// By `--price`.
    pub price: Option<f64>,
    /// By `--watts`.
    pub watt_hours: Option<f64>,
    /// By `--watts` and `--kwh-price`.
    pub energy_price: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Crossover {
    pub device: String,
    pub mode: RunMode,
    #[serde(flatten)]
    pub lead: Lead,
}

/// Where a GPU is faster than the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Lead {
    /// At this size, and at each larger one at which both have a time.
    Overtakes {
        rows: u64,
    },
    /// Not at this size, the largest at which both have a time.
    Never {
        rows: u64,
    },
    NotMeasured,
}

impl Size {
    pub fn outcome(&self, engine: &str, mode: RunMode) -> Option<&RunOutcome> {
        let is_it = |result: &&Measurement| result.engine == engine && result.mode == mode;
        self.results
            .iter()
            .find(is_it)
            .map(|result| &result.outcome)
    }

    pub fn timing(&self, engine: &str, mode: RunMode) -> Option<&Timing> {
        self.outcome(engine, mode)?.timing().ok()
    }
}

impl RunMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cold => "cold",
            Self::Warm => "warm",
            Self::Copied => "copied",
            Self::Resident => "resident",
        }
    }
}

impl RunOutcome {
    /// The timing, or else a word to stand in its place and the reason.
    pub fn timing(&self) -> Result<&Timing, (&'static str, &str)> {
        match self {
            Self::Ok(timing) => Ok(timing),
            Self::Wrong { reason } => Err(("WRONG", reason)),
            Self::Failed { reason } => Err(("FAILED", reason)),
            Self::Declined { reason } => Err(("declined", reason)),
            Self::NotApplicable { reason } => Err(("n/a", reason)),
        }
    }
}
