//! The `manylane.*` settings, which live in DataFusion's configuration.

use std::any::Any;

use datafusion::common::{Result, config_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};

use crate::options::Warnings;
use crate::{Devices, Options, placement};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub devices: Devices,
    pub warnings: Warnings,
}

impl Settings {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let devices = options.devices()?;
        placement::check_present(&devices)?;
        Ok(Self {
            devices,
            warnings: options.warnings.clone(),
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
        if key != "device" {
            return config_err!(
                "there is no setting manylane.{key}; try manylane.device or manylane.threads"
            );
        }
        let devices = value.parse()?;
        placement::check_present(&devices)?;
        self.devices = devices;
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        vec![ConfigEntry {
            key: "manylane.device".to_owned(),
            value: Some(self.devices.to_string()),
            description: "Where fused pipelines run: auto, off, or a list of cpu, cuda[:N] and \
                          opencl[:N]",
        }]
    }
}
