//! What `PREPARE` and `EXECUTE` need beside DataFusion's, which keeps the plans.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use datafusion::common::{Result, exec_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Execute, InvariantLevel, Prepare};
use manylane_common::lock;
use manylane_sql::cast_parameters;

/// How many parameters each statement has. DataFusion counts only those that it also casts.
#[derive(Default)]
pub(super) struct PreparedStatements(Mutex<HashMap<String, usize>>);

impl PreparedStatements {
    /// Gives `prepare` the form in which DataFusion takes it.
    pub fn add(
        &self,
        prepare: &mut Prepare,
        declares_types: bool,
        state: &SessionState,
    ) -> Result<()> {
        let names = prepare.input.get_parameter_names()?;
        let numbers = (names.iter()).filter_map(|name| name.strip_prefix('$')?.parse().ok());
        let count = numbers.fold(prepare.fields.len(), usize::max);
        cast_parameters(prepare, declares_types)?;
        // DataFusion checks the plan without analysing it, which is what makes some subqueries joins.
        if (prepare.input.check_invariants(InvariantLevel::Executable)).is_err() {
            let (input, options) = ((*prepare.input).clone(), state.config_options());
            let analyzed = (state.analyzer()).execute_and_check(input, options, |_, _| {})?;
            prepare.input = Arc::new(analyzed);
        }
        // A second statement of one name is refused.
        lock(&self.0).entry(prepare.name.clone()).or_insert(count);
        Ok(())
    }

    pub fn remove(&self, name: &str) {
        lock(&self.0).remove(name);
    }

    pub fn check(&self, Execute { name, parameters }: &Execute) -> Result<()> {
        match lock(&self.0).get(name) {
            Some(&count) if count != parameters.len() => exec_err!(
                "the prepared statement {name} takes {count} parameters, not {}",
                parameters.len()
            ),
            _ => Ok(()),
        }
    }
}
