//! The host's part in a hash join. The probe is a step of its pipeline's kernel.

pub(crate) mod build;
pub(crate) mod key_range;
pub(crate) mod keys;
pub(crate) mod outer;
