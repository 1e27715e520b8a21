//! Has no code. Its manifest asks for every feature that any crate of the workspace does, so that `cargo build`,
//! `cargo test -p X` and maturin all share one build of DataFusion.
//!
//! The programs depend on it. A library has it only as a dev-dependency, so its users get none of these features.
