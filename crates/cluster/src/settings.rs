//! The settings of a cluster's queries: the user's, Ballista's, and what a client tells executors.

use ballista_core::config::{self as keys, BallistaConfig};
use datafusion::common::{Result, config_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::prelude::SessionConfig;
use manylane::{Devices, Options, Session};

/// The most bytes of a client's own rows that may be inlined in a plan.
pub const MAX_INLINED_BYTES: usize = 128 << 20;

/// The largest plan, with those rows and its lists of files.
pub const MAX_MESSAGE_BYTES: usize = 2 * MAX_INLINED_BYTES;

/// Each task of a stage sends a block to each partition of the next, and the scheduler keeps track of them all.
pub const MAX_PARTITIONS: usize = 4096;

/// `cluster.*`, in a client's session.
#[derive(Clone, Debug, Default)]
pub struct ClusterSettings {
    pub partitions: Option<usize>,
}

impl ConfigExtension for ClusterSettings {
    const PREFIX: &'static str = "cluster";
}

impl ExtensionOptions for ClusterSettings {
    fn as_any(&self) -> &dyn std::any::Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn std::any::Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.partitions = match (key, value.parse()) {
            ("partitions", Ok(count @ 1..=MAX_PARTITIONS)) => Some(count),
            ("partitions", _) if value.eq_ignore_ascii_case("auto") => None,
            ("partitions", _) => {
                return config_err!(
                    "cluster.partitions must be auto, or a number from 1 to {MAX_PARTITIONS}"
                );
            }
            _ => return config_err!("there is no setting cluster.{key}; try cluster.partitions"),
        };
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        vec![ConfigEntry {
            key: "cluster.partitions".to_owned(),
            value: Some(
                self.partitions
                    .map_or("auto".to_owned(), |count| count.to_string()),
            ),
            description: "The partitions of each stage on the cluster, or auto",
        }]
    }
}

/// What a client asks of each task, among the settings that Ballista hands on.
#[derive(Clone, Copy, Debug, Default)]
pub struct TaskOptions {
    pub fuses: bool,
    /// Whether to send back its plan, with what each operator did.
    pub explains: bool,
}

impl ConfigExtension for TaskOptions {
    const PREFIX: &'static str = "orders";
}

impl ExtensionOptions for TaskOptions {
    fn as_any(&self) -> &dyn std::any::Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn std::any::Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(*self)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "fuses" => self.fuses = value == "true",
            "explains" => self.explains = value == "true",
            _ => return config_err!("there is no order {key}"),
        }
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |(key, value): (&str, bool)| ConfigEntry {
            key: format!("{}.{key}", Self::PREFIX),
            value: Some(value.to_string()),
            description: "",
        };
        [("fuses", self.fuses), ("explains", self.explains)]
            .map(entry)
            .into()
    }
}

/// `config` with Ballista's settings, as manylane has them unless a user sets them.
pub fn with_ballista(config: SessionConfig) -> SessionConfig {
    (config.with_option_extension(BallistaConfig::default()))
        .set_usize(
            keys::BALLISTA_CLIENT_GRPC_MAX_MESSAGE_SIZE,
            MAX_MESSAGE_BYTES,
        )
        // Ballista waits three seconds, three times, before it takes an executor's rows for lost.
        .set_usize(keys::BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, 300)
        .set_bool(keys::BALLISTA_SCHEDULER_SHARE_FILE_STATISTICS_CACHE, false)
        .set_str(keys::BALLISTA_SHUFFLE_COMPRESSION_CODEC, "auto")
        // A kernel's morsel on the CPU is a batch, and these would have a quarter of a session's rows.
        .set_usize(keys::BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE, 32_768)
}

/// A session for its functions and its stores, which runs nothing.
pub fn plain_session() -> Result<Session> {
    Session::new(Options::default().with_devices(Devices::Off))
}
