//! Corrections of floats: PostgreSQL's functions, and its order of NaN and zero.
//!
//! Kernels compare floats in that order. DataFusion's operators do once the operands are in a
//! [normal form](manylane_functions::float::NormalForm). Keys get theirs here, so that every sort and exchange is
//! planned for it, on a cluster too. The engine sees to the comparisons that it leaves unfused, since a function
//! around a column would hide it from pruning.
//!
//! | Module | Job |
//! |---|---|
//! | `functions` | Replaces DataFusion's functions of floats |
//! | `operands` | Normalises the constants that are compared, before they are folded |
//! | `keys` | Normalises the keys of sorts, windows, joins and ordered or distinct aggregates |

mod functions;
mod keys;
mod operands;

use std::sync::Arc;

use manylane_functions::float::{Math, Statistic, unlisted_functions};

use crate::corrections::Corrections;

pub(crate) fn install(corrections: &mut Corrections) {
    corrections.functions.extend(Math::all().map(Math::udf));
    (corrections.aggregates).extend(Statistic::ALL.map(Statistic::udaf));
    corrections.unlisted.extend(unlisted_functions());
    corrections.expr_rules.push(functions::replace);
    (corrections.optimizer).insert(0, Arc::new(operands::ConstantOperands));
    corrections.optimizer.push(Arc::new(keys::FloatKeys));
}
