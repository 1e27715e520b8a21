//! Corrections of floats.

use crate::corrections::Corrections;

pub(crate) fn install(_corrections: &mut Corrections) {}
