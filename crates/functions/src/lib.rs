//! The operators and functions whose answers are not DataFusion's, and that kernels compute too.
//!
//! `sql` puts them into plans, and `lower` recognises them there. What is here runs wherever a step is not fused, and
//! words the error of a row that fails in a kernel.
//!
//! | Module | Job |
//! |---|---|
//! | [`number`] | Exact arithmetic, casts and aggregates of integers and decimals |
//! | [`float`] | Math functions and NaN |
//! | [`time`] | Intervals, timestamps and time zones |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

pub mod float;
pub mod number;
pub mod time;
