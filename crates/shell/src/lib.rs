//! What the programs `manylane` and `manylane-cluster` share: running SQL from the command line.
//!
//! It knows nothing of the server, of time series or of Ballista. Its functions take boxed closures and futures, so
//! that their code is compiled once, here.
//!
//! | Module | Job |
//! |---|---|
//! | `arguments` | The options of scripts and of the engine |
//! | `program`, `failure`, `interrupt` | Threads, the exit status, and Ctrl-C |
//! | `script`, `repl` | Statements from a script, and from the interactive shell |
//! | `output`, `terminal_table`, `progress` | Results, and the progress bar |

mod arguments;
mod failure;
mod interrupt;
mod output;
mod program;
mod progress;
mod repl;
mod script;
mod terminal_table;

pub use arguments::{EngineArguments, Format, ScriptArguments, parse_devices, parse_size};
pub use failure::Failure;
pub use interrupt::SHUTDOWN_GRACE;
pub use program::{block_on, run, run_statements, runtime, shut_down};
pub use script::{read_file, session};
