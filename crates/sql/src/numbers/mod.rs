//! Corrections of numbers.

use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;

use crate::corrections::Corrections;

pub(crate) fn install(_corrections: &mut Corrections) {}

pub(crate) fn rewrite_syntax(_statement: &mut Statement, _state: &SessionState) -> Result<()> {
    Ok(())
}
