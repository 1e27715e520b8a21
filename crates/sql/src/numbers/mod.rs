//! The types and the checks of arithmetic, as PostgreSQL and DuckDB have them.
//!
//! A literal with a point, such as `0.15`, is exact. DataFusion plans it as a `DOUBLE`, and it becomes a *weak* decimal
//! here: one that owes its fraction only to literals. Arithmetic, comparisons, rounding and casts take it as the decimal
//! that it is, and beside a real decimal it gives a real one. Anything else gets the nearest `DOUBLE`: a float beside
//! it, a division, any other function, and the statement's result.
//!
//! | Module | Job |
//! |---|---|
//! | `literal` | Literals as decimals, with the digits that were written |
//! | `operand` | An expression with its type, and the type that several have in common |
//! | `exprs`, `calls`, `plans` | Settle the types of operators, of functions, and of a plan's columns |
//! | `recursion` | The types of a recursive query's columns |
//! | `checks` | After type coercion, makes operators and casts give the right value or an error |
//! | `numerics` | The integers whose quotients have a fraction |
//! | `any_total` | Stands in for `sum` and `avg` until their terms have a type |
//! | `exponent` | Lets text such as `1e3` be cast to a decimal |

mod any_total;
mod calls;
mod checks;
mod exponent;
mod exprs;
mod literal;
mod numerics;
mod operand;
mod plans;
mod recursion;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;
use manylane_functions::number;

use crate::corrections::Corrections;
pub(crate) use literal::rewrite_syntax;
pub use plans::{settle_numbers, with_exact_columns};

pub(crate) fn install(corrections: &mut Corrections) {
    corrections
        .expr_planners
        .push(Arc::new(any_total::PlanTotals));
    corrections.before_coercion.push(Arc::new(SettleNumbers));
    corrections.expr_rules.push(checks::check);
    corrections.functions.push(literal::exact_number());
    corrections.unlisted.push(exponent::without_exponent());
    corrections.unlisted.extend(number::functions());
}

#[derive(Debug)]
struct SettleNumbers;

impl AnalyzerRule for SettleNumbers {
    fn name(&self) -> &str {
        "manylane_numbers"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        settle_numbers(plan)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use crate::upstream::testing::first_row;

    #[tokio::test]
    async fn datafusion_still_has_each_fault() {
        for (sql, right) in [
            ("SELECT 9223372036854775807 + value FROM range(1, 2)", None),
            (
                "SELECT sum(9223372036854775807 - value) FROM range(2)",
                None,
            ),
            ("SELECT 2.7::DOUBLE::INT", Some("3")),
            ("SELECT 2::DECIMAL(9, 2) / 3 > 0.6666666", Some("true")),
            ("SELECT 10.10::DECIMAL(9, 2) + 0.20 = 10.30", Some("true")),
            ("SELECT 1e-20::DOUBLE > 0::DECIMAL(9, 2)", Some("true")),
            (
                "SELECT percentile_cont(value * 3, 1e-7) > 0 FROM range(2)",
                Some("true"),
            ),
        ] {
            // Where the right answer is an error, it gives a value too.
            let row = first_row(&SessionContext::new(), sql).await.unwrap();
            assert_ne!(Some(&*row), right, "DataFusion has mended this: {sql}");
        }
    }
}
