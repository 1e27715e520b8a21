//! Names one device.

use std::fmt;
use std::str::FromStr;

use manylane_gpu::Api;

/// The CPU, or a GPU by its API and its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(pub Option<(Api, usize)>);

impl DeviceId {
    /// The CPU.
    pub const CPU: Self = Self(None);

    /// Its API and its index there, unless it is the CPU.
    pub fn gpu(self) -> Option<(Api, usize)> {
        self.0
    }
}

impl FromStr for DeviceId {
    type Err = ();

    /// Takes `cpu`, `cuda` or `opencl:1`, in lower case.
    fn from_str(text: &str) -> Result<Self, ()> {
        let (api, index) = text.split_once(':').unwrap_or((text, "0"));
        match (
            Api::ALL.into_iter().find(|known| known.name() == api),
            index.parse(),
        ) {
            (Some(api), Ok(index)) => Ok(Self(Some((api, index)))),
            _ if text == "cpu" => Ok(Self::CPU),
            _ => Err(()),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            None => f.write_str("cpu"),
            Some((api, index)) => write!(f, "{}:{index}", api.name()),
        }
    }
}
