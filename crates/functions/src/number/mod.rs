//! Exact arithmetic, casts and aggregates of integers and decimals.
