//! The statements that are not wholly DataFusion's.

pub mod describe;
pub mod variables;
