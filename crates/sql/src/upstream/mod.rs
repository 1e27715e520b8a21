//! Corrections of DataFusion's faults in syntax trees and logical plans.

pub mod literal_precision;
pub(crate) mod lost_dml_filters;
pub mod negation;
pub(crate) mod table_function_identity;
