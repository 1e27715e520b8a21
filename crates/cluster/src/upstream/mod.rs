//! Corrections of faults in Ballista 55 and in DataFusion's format for plans. Each module names its tests, and says
//! when it can go.
//!
//! | Module | Fault |
//! |---|---|
//! | [`reoptimised_stages`] | Each stage is optimised once more without its inputs' order, which can shorten a top-k or drop a merge. |
//! | [`doubled_attempts`] | A stage that starts again after a loss has its earlier output read as well, which doubles rows. |
//! | [`stuck_jobs`] | A job can then wait for ever. |
//! | [`unretried_fetches`] | A transfer between executors that breaks off before its schema fails its job. |
//! | [`leaked_slots`] | The threads of failed jobs and repeated stages are never freed. |
//! | [`uncancellable_jobs`] | A job cannot be cancelled by its client. |
//! | [`uncancellable_tasks`] | A cancelled task runs on. |
//! | [`lossy_plan_format`] | A plan loses parts on its way, such as a window's `IGNORE NULLS` and `FILTER`. |
//! | [`lost_time_zone`] | `to_timestamp` loses its session's time zone. |
//! | [`private_connection_pool`] | The pool of connections to executors is private. |

pub mod doubled_attempts;
pub mod leaked_slots;
pub mod lossy_plan_format;
pub mod lost_time_zone;
pub mod private_connection_pool;
pub mod reoptimised_stages;
pub mod stuck_jobs;
pub mod uncancellable_jobs;
pub mod uncancellable_tasks;
pub mod unretried_fetches;
