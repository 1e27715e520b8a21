//! Runs manylane kernels on GPUs, through CUDA or OpenCL.
//!
//! Building needs no toolkit: each API's library is loaded when [`list`] or [`open`] first asks
//! for it.
//!
//! ```
//! use manylane_gpu::Api;
//!
//! for api in Api::ALL {
//!     match manylane_gpu::list(api) {
//!         Ok(devices) => devices.iter().for_each(|d| println!("{}: {}", d.name, d.model)),
//!         Err(reason) => println!("{}: {reason}", api.name()),
//!     }
//! }
//! ```
//!
//! A process must not exit while another thread is in a call to this crate: exiting destroys the
//! static data of a driver's compiler, which then crashes. If a device opens or compiles in the
//! background, join that thread first, or flush the output and end with `_exit`.
//!
//! | Module | Job |
//! |---|---|
//! | `devices`, `compile` | The entry points: list and open devices, or print and compile without one |
//! | `layout` | Where a kernel's arguments, columns and results lie in its buffers |
//! | `print` | Prints a kernel as C, after a short prelude for the API |
//! | `launch` | Packs morsels, launches and gathers results, in the same way for every API |
//! | `accelerator`, `profile` | What placement needs of a device: its memory and its speeds |
//! | `self_test` | Checks a device against the reference before its first use |
//! | `memory` | Memory accounting, and the cache of resident columns |
//! | `disk_cache` | The cache on disk |
//! | `driver` | Lists, compiles, allocates, copies, launches and waits, once for each API |

mod accelerator;
mod compile;
mod devices;
mod disk_cache;
mod driver;
mod info;
mod launch;
mod layout;
mod memory;
mod print;
mod profile;
mod self_test;
mod sync;
mod test_profile;
#[cfg(any(test, debug_assertions))]
#[doc(hidden)]
pub mod testing;
#[cfg(test)]
mod tests;

pub use accelerator::{Accelerator, CacheRequest};
pub use compile::{compile_for_cuda, nvrtc_status, set_wheel_folders, source};
pub use devices::{list, may_be_present, open, open_without_self_test};
pub use disk_cache::DiskCache;
pub use driver::cuda::{Upload, Uploader};
pub use info::{Api, Capabilities, DRIVER_ADVICE, DeviceInfo};
pub use launch::programs_built;
pub use layout::RESIDENT_COLUMNS;
pub use memory::{CacheEntry, MemoryBudget, MemoryUsage};
pub use profile::Profile;
pub use test_profile::test_profile;
