//! The fusion rule, and the operators that run kernels. It knows nothing of SQL text or CSV.
//!
//! Each module uses only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `error` | The errors of devices, as those of queries |
//! | `options`, `settings` | What a caller chooses, and the `manylane.*` settings |
//! | `plan` | Helpers for plans |
//! | `upstream` | Corrections of DataFusion's faults |
//! | `batch`, `rendezvous` | Helpers for arrays, and for work that partitions share |
//! | `sample`, `shared` | Samples of columns, and rows that are computed once for several readers |
//! | `metrics` | What each device did, and its place in `EXPLAIN ANALYZE` |
//! | `table`, `scan` | Tables in memory, and the other inputs of a pipeline |
//! | `device` | Leases of devices, and the GPU column cache |
//! | `join`, `aggregate`, `topk` | The host's part in those steps of a pipeline |
//! | `sort`, `window`, `vector` | The operators that see more than a row at a time |
//! | `pipeline` | [`FusedExec`], which feeds morsels to devices |
//! | `operators` | The functions that must know every one of those operators |
//! | `optimizer` | The rules that place them |
//! | `planner` | Estimates, the order of joins, and where their keys filter |
//! | `explain` | The reasons where nothing was fused, and estimated beside actual rows |
//! | `accelerate` | Puts the rules into a context |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

mod accelerate;
mod aggregate;
mod batch;
mod device;
mod error;
mod explain;
mod join;
mod metrics;
mod operators;
mod optimizer;
mod options;
mod pipeline;
mod plan;
mod planner;
mod rendezvous;
mod sample;
mod scan;
mod settings;
mod shared;
mod sort;
mod table;
mod topk;
mod upstream;
mod vector;
mod window;

pub use accelerate::install;
pub use aggregate::merge::MergeGroupsExec;
pub use error::device_error;
pub use explain::reasons::{is_unfused, unfused_reasons};
pub use metrics::Usage;
pub use operators::{open as open_encoded, usage_of};
pub use optimizer::scan_order::{
    all_in_order, partitioned_plan, physical_plan, unordered_plan, with_encoded_input,
};
pub use optimizer::sort::SortRule;
pub use optimizer::stage::fuse_stage;
pub use optimizer::{FusionRule, fuse_operator};
pub use options::{DeviceName, Devices, Options};
pub use pipeline::FusedExec;
pub use plan::with_input;
pub use planner::is_worth_sharing;
pub use scan::series::{Series, SeriesExec};
pub use settings::Settings;
pub use shared::{SharedRows, all_operators};
pub use table::MemoryTable;
pub use table::pieces::{Piece, Pieces};
pub use table::scan::TableScan;
pub use upstream::bounded_windows::BoundedWindows;
pub use vector::nearest::{ColumnOrigin, NearestExec, SimilarityJoin};
pub use vector::run_vector_call;
