//! Corrections of DataFusion's faults in the operators that finish a kernel's work.

pub mod float_extremes;
