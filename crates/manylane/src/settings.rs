//! The `manylane.*` settings, which live in DataFusion's configuration.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::{Result, config_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};

use crate::memory::Pool;
use crate::options::Warnings;
use crate::{Devices, Options, parse_size, placement};

/// The groups at which a partition flushes its table. Past this, the final stage does most of the
/// work: with 2²¹, `scripts/bench_groups.py` jumped at 3 million groups on Zen 5.
const MAX_GROUPS: usize = 1 << 23;

const UNLIMITED: &str = "unlimited";

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub devices: Devices,
    pub warnings: Warnings,
    pub memory: Option<usize>,
    /// The context's pool, if it is one that `memory` limits.
    pub pool: Option<Arc<Pool>>,
    /// Only tests change it.
    pub max_groups: usize,
}

impl Settings {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let devices = options.devices()?;
        placement::check_present(&devices)?;
        Ok(Self {
            devices,
            warnings: options.warnings.clone(),
            memory: options.memory()?,
            pool: None,
            max_groups: MAX_GROUPS,
        })
    }

    /// The settings in `config`, if it fuses anything.
    pub(crate) fn active(config: &ConfigOptions) -> Option<&Self> {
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
                placement::check_present(&devices)?;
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
            _ => {
                return config_err!(
                    "there is no setting manylane.{key}; try manylane.device, manylane.memory or \
                     manylane.threads"
                );
            }
        }
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let memory = self.memory.map(|len_bytes| format!("{len_bytes}B"));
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
        ]
    }
}
