//! The options that more than one layer reads.

use std::any::Any;
use std::fmt;
use std::io::Write;
use std::sync::Arc;

use datafusion::common::{Result, config_datafusion_err, config_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};

/// The bytes in a size such as `512MB` or `1.5 GiB`. Both spellings count in powers of 1,024.
///
/// ```
/// # use manylane_common::options::parse_size;
/// assert_eq!(parse_size("1.5 KB")?, 1536);
/// # Ok::<(), datafusion::error::DataFusionError>(())
/// ```
pub fn parse_size(text: &str) -> Result<usize> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let letter = ["ib", "b"].iter().find_map(|end| unit.strip_suffix(end));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&known| known == letter.unwrap_or(unit));
    let bytes = power
        .filter(|_| !unit.is_empty())
        .zip(number.trim().parse::<f64>().ok());
    let bytes = bytes.map(|(power, number)| number * 1024_f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (1.0..isize::MAX as f64).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or_else(|| {
        config_datafusion_err!("`{text}` is not a size; write one like 512MB or 4GB")
    })
}

/// The most threads. Each costs a stack and a partition in every plan.
pub const MAX_THREADS: usize = 1024;

/// Where warnings go: by default, to standard error.
#[derive(Clone)]
pub struct Warnings(Arc<dyn Fn(&str) + Send + Sync>);

impl Warnings {
    /// Sends each warning to `handler`.
    pub fn new(handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Arc::new(handler))
    }

    /// The handler that `config` carries, or else the default.
    pub fn of(config: &ConfigOptions) -> Self {
        config.extensions.get::<Self>().cloned().unwrap_or_default()
    }

    /// Passes `warning` to the handler, on the calling thread.
    pub fn send(&self, warning: &str) {
        (self.0)(warning);
    }
}

impl Default for Warnings {
    fn default() -> Self {
        // A closed standard error is no reason to fail a query.
        Self(Arc::new(|warning| {
            drop(writeln!(std::io::stderr(), "warning: {warning}"))
        }))
    }
}

impl fmt::Debug for Warnings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Warnings")
    }
}

impl ConfigExtension for Warnings {
    const PREFIX: &'static str = "manylane_warnings";
}

/// The handler is stored in DataFusion's configuration, which is all that some layers are given. SQL cannot set it.
impl ExtensionOptions for Warnings {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, _: &str) -> Result<()> {
        config_err!("there is no setting {}.{key}", Self::PREFIX)
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}
