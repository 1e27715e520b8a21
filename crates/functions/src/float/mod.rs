//! Math functions and NaN.
