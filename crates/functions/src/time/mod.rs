//! Intervals, timestamps and time zones.
