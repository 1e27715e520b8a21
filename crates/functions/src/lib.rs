//! The operators and functions whose answers are not DataFusion's, and that kernels compute too.
//!
//! `sql` puts them into plans, and `lower` recognises them there. What is here runs wherever a step is not fused, and
//! words the error of a row that fails in a kernel.
//!
//! | Module | Job |
//! |---|---|
//! | [`number`] | Exact arithmetic, casts and aggregates of integers and decimals |
//! | [`float`] | Math functions and NaN |
//! | [`text`] | The form of the functions on text and arrays, which the host computes for a kernel |
//! | [`time`] | Intervals, timestamps and time zones |
//! | [`views`] | Tests and changes of many strings at once |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

pub mod float;
pub mod number;
pub mod text;
pub mod time;
pub mod views;
