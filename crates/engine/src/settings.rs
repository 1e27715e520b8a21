//! The `manylane.*` settings, which live in DataFusion's configuration.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::{Result, config_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use manylane_common::memory::pool::LimitedPool;
use manylane_common::options::{Warnings, parse_size};
use manylane_cpu::{Cpu, JitMode};
use manylane_placement::{DeviceId, DeviceRegistry, KeepOnGpu, Placement, WarningHandler};

use crate::error::device_error;
use crate::options::{DeviceName, Devices, Options};

/// The groups at which a partition flushes its table. Past this, the final stage does most of the
/// work: with 2²¹, `bench/groups.toml` jumped at 3 million groups on Zen 5.
const MAX_GROUPS: usize = 1 << 23;

const UNLIMITED: &str = "unlimited";
const AUTO: &str = "auto";

const KEEP_ON_GPU: [(&str, KeepOnGpu); 3] = [
    ("never", KeepOnGpu::Never),
    ("reused", KeepOnGpu::Reused),
    ("always", KeepOnGpu::Always),
];

const JIT_MODES: [(&str, JitMode); 3] = [
    ("never", JitMode::Never),
    (AUTO, JitMode::Auto),
    ("always", JitMode::Always),
];

/// The one of `choices` that `value` names.
fn choose<T: Copy>(key: &str, choices: [(&str, T); 3], value: &str) -> Result<T> {
    let [first, second, third] = choices.map(|(name, _)| name);
    match choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(value))
    {
        Some(&(_, choice)) => Ok(choice),
        None => config_err!("manylane.{key} must be {first}, {second} or {third}"),
    }
}

fn name_of<T: PartialEq>(choices: [(&str, T); 3], chosen: T) -> Option<String> {
    let named = choices.into_iter().find(|(_, choice)| *choice == chosen);
    named.map(|(name, _)| name.to_owned())
}

/// The values of a context's `manylane.*` settings, as an extension of its configuration.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where operators run.
    pub devices: Devices,
    /// The limit on the host's memory, in bytes.
    pub memory: Option<usize>,
    /// The context's pool, if it is one that `memory` limits.
    pub pool: Option<Arc<LimitedPool>>,
    /// The limit on each GPU's memory, in bytes. Otherwise it is a part of what is free.
    pub gpu_memory: Option<usize>,
    /// When a table's columns enter the GPU column cache.
    pub keep_on_gpu: KeepOnGpu,
    /// When the CPU's kernels go through the JIT.
    pub jit_mode: JitMode,
    /// The machine's GPUs. Only tests change it.
    pub registry: Arc<DeviceRegistry>,
    /// The groups at which a partition flushes its table. Only tests change it.
    pub max_groups: usize,
}

impl Settings {
    /// The settings that `options` and the environment ask for. It fails if a GPU that they need is absent.
    pub fn new(options: &Options) -> Result<Self> {
        let (devices, registry) = (options.devices()?, DeviceRegistry::shared());
        check_present(&devices, &registry)?;
        Ok(Self {
            devices,
            memory: options.memory()?,
            pool: None,
            gpu_memory: options.gpu_memory()?,
            keep_on_gpu: KeepOnGpu::Reused,
            jit_mode: JitMode::Auto,
            registry,
            max_groups: MAX_GROUPS,
        })
    }

    /// Where the operators of one statement under `config` run.
    pub fn placement(&self, config: &ConfigOptions) -> Placement {
        let warnings = Warnings::of(config);
        Placement {
            devices: match &self.devices {
                Devices::Named(names) => names.iter().map(|name| name.0).collect(),
                _ => vec![DeviceId::CPU],
            },
            is_auto: self.devices == Devices::Auto,
            registry: self.registry.clone(),
            warn: WarningHandler(Arc::new(move |warning| warnings.send(warning))),
            warned: Arc::default(),
            memory: self.memory,
            gpu_memory: self.gpu_memory.map(|len_bytes| len_bytes as u64),
            keep_on_gpu: self.keep_on_gpu,
            cpu: Cpu::default().with_jit_mode(self.jit_mode),
            max_groups: self.max_groups,
        }
    }

    /// The settings in `config`, if it fuses anything.
    pub fn active(config: &ConfigOptions) -> Option<&Self> {
        config
            .extensions
            .get::<Self>()
            .filter(|settings| settings.devices != Devices::Off)
    }
}

impl ConfigExtension for Settings {
    const PREFIX: &'static str = "manylane";
}

impl ExtensionOptions for Settings {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, &self.pool) {
            ("device", _) => {
                let devices = value.parse()?;
                check_present(&devices, &self.registry)?;
                self.devices = devices;
            }
            ("memory", Some(pool)) => {
                self.memory = (value != UNLIMITED)
                    .then(|| parse_size(value))
                    .transpose()?;
                pool.set_limit(self.memory);
            }
            ("memory", None) => {
                return config_err!(
                    "this context has a memory pool of its own; set datafusion.runtime.memory_limit"
                );
            }
            ("gpu_memory", _) => {
                self.gpu_memory = (value != AUTO).then(|| parse_size(value)).transpose()?;
            }
            ("keep_on_gpu", _) => self.keep_on_gpu = choose(key, KEEP_ON_GPU, value)?,
            ("machine_code", _) => self.jit_mode = choose(key, JIT_MODES, value)?,
            _ => {
                return config_err!(
                    "there is no setting manylane.{key}; try manylane.device, manylane.threads, \
                     manylane.memory, manylane.gpu_memory, manylane.keep_on_gpu or \
                     manylane.machine_code"
                );
            }
        }
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let [memory, gpu_memory] = [self.memory, self.gpu_memory]
            .map(|size| size.map(|len_bytes| format!("{len_bytes}B")));
        vec![
            ConfigEntry {
                key: "manylane.device".to_owned(),
                value: Some(self.devices.to_string()),
                description: "Where fused pipelines run: auto, off, or a list of cpu, cuda[:N] and \
                              opencl[:N]",
            },
            ConfigEntry {
                key: "manylane.memory".to_owned(),
                value: Some(memory.unwrap_or(UNLIMITED.to_owned())),
                description: "The most memory for tables and operators' states, such as 512MB",
            },
            ConfigEntry {
                key: "manylane.gpu_memory".to_owned(),
                value: Some(gpu_memory.unwrap_or(AUTO.to_owned())),
                description: "The most memory to hold on each GPU, or auto for a part of what is free",
            },
            ConfigEntry {
                key: "manylane.keep_on_gpu".to_owned(),
                value: name_of(KEEP_ON_GPU, self.keep_on_gpu),
                description: "When a table's columns stay on a GPU: never, reused or always",
            },
            ConfigEntry {
                key: "manylane.machine_code".to_owned(),
                value: name_of(JIT_MODES, self.jit_mode),
                description: "When the CPU's kernels are compiled to machine code: never, auto or always",
            },
        ]
    }
}

/// Refuses an absent GPU at once, unless the CPU is named to take over from it.
pub(crate) fn check_present(devices: &Devices, registry: &DeviceRegistry) -> Result<()> {
    match devices {
        Devices::Named(names) if names.is_empty() => config_err!("the list of devices is empty"),
        Devices::Named(names) if !names.contains(&DeviceName::CPU) => names
            .iter()
            .try_for_each(|&name| registry.open(name.0).map(drop).map_err(device_error)),
        _ => Ok(()),
    }
}
