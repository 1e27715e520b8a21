//! Corrections of rewrites.

use crate::corrections::Corrections;

pub(crate) fn install(_corrections: &mut Corrections) {}
