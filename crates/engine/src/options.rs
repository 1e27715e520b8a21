//! What a caller chooses: the devices, the limits, and where warnings go.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use datafusion::common::{DataFusionError, Result, config_datafusion_err};
use manylane_common::join;
use manylane_common::options::{Warnings, parse_size};
use manylane_placement::DeviceId;

/// How manylane runs a context's queries.
///
/// ```
/// # use manylane_engine as manylane;
/// let options = manylane::Options::default()
///     .with_devices("cuda,cpu".parse()?)
///     .with_warning_handler(|warning| println!("{warning}"));
/// # Ok::<(), datafusion::error::DataFusionError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Options {
    devices: Option<Devices>,
    pub(crate) threads: Option<NonZeroUsize>,
    memory: Option<usize>,
    gpu_memory: Option<usize>,
    pub(crate) warnings: Warnings,
}

impl Options {
    /// Chooses the devices. Otherwise `MANYLANE_DEVICE` does, or else [`Devices::Auto`].
    pub fn with_devices(mut self, devices: Devices) -> Self {
        self.devices = Some(devices);
        self
    }

    /// Splits each query's work this many ways. Otherwise the context's `target_partitions` does.
    pub fn with_threads(mut self, threads: NonZeroUsize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Limits the memory of tables and of operators' states, by giving the context a pool of its own.
    /// Otherwise `MANYLANE_MEMORY` does, or else the context keeps its pool.
    pub fn with_memory(mut self, len_bytes: usize) -> Self {
        self.memory = Some(len_bytes);
        self
    }

    /// Limits what is held on each GPU. Otherwise `MANYLANE_GPU_MEMORY` does, or else the limit is half
    /// of what other processes leave free.
    pub fn with_gpu_memory(mut self, len_bytes: usize) -> Self {
        self.gpu_memory = Some(len_bytes);
        self
    }

    /// Sends warnings, such as that a GPU's work moved to the CPU, to `handler`. Otherwise they go
    /// to standard error.
    pub fn with_warning_handler(mut self, handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.warnings = Warnings::new(handler);
        self
    }

    pub(crate) fn memory(&self) -> Result<Option<usize>> {
        size_or_variable(self.memory, "MANYLANE_MEMORY")
    }

    pub(crate) fn gpu_memory(&self) -> Result<Option<usize>> {
        size_or_variable(self.gpu_memory, "MANYLANE_GPU_MEMORY")
    }

    pub(crate) fn devices(&self) -> Result<Devices> {
        match (&self.devices, std::env::var("MANYLANE_DEVICE")) {
            (Some(devices), _) => Ok(devices.clone()),
            (None, Ok(text)) if !text.is_empty() => text.parse(),
            (None, _) => Ok(Devices::Auto),
        }
    }
}

fn size_or_variable(size: Option<usize>, variable: &str) -> Result<Option<usize>> {
    match (size, std::env::var(variable)) {
        (None, Ok(text)) if !text.is_empty() => parse_size(&text).map(Some),
        (size, _) => Ok(size),
    }
}

/// Where fused pipelines run. It parses from the text that `--device` takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Devices {
    /// The CPU starts at once, and GPUs join it for as long as they are measured to help.
    #[default]
    Auto,
    /// Nothing is fused. The answers are the same.
    Off,
    /// Each of these takes a morsel whenever it is free. If the CPU is one, it takes over from a GPU that fails.
    Named(Vec<DeviceName>),
}

/// One device: `cpu`, `cuda:0`, `opencl:1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceName(#[doc(hidden)] pub DeviceId);

impl DeviceName {
    /// The CPU.
    pub const CPU: Self = Self(DeviceId::CPU);
}

impl FromStr for DeviceName {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_lowercase();
        text.parse().map(Self).map_err(|()| {
            config_datafusion_err!(
                "`{text}` is not a device; choose auto, off, or a list of cpu, cuda[:N] and \
                 opencl[:N] with commas between"
            )
        })
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Devices {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            list => {
                let mut names = Vec::new();
                for name in list.split(',') {
                    let name = name.parse()?;
                    if !names.contains(&name) {
                        names.push(name);
                    }
                }
                Ok(Self::Named(names))
            }
        }
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Off => f.write_str("off"),
            Self::Named(names) => f.write_str(&join(names, ",")),
        }
    }
}
