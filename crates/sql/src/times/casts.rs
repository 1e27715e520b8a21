//! Replaces the casts of times that Arrow does otherwise than PostgreSQL, or in the zone of a type.

use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Cast, Expr, TryCast, lit};
use manylane_functions::time::{TimeFunction, Zone, cast_scalar, is_time_cast};

use super::types::type_of;

/// A literal is cast at once, so a bad one fails even if no row needs it.
pub(super) fn replace_cast(
    expr: Expr,
    schema: &DFSchema,
    config: &ConfigOptions,
) -> Result<Transformed<Expr>> {
    let is_safe = matches!(expr, Expr::TryCast(_));
    match expr {
        Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field })
            if is_time_cast(&type_of(&expr, schema), field.data_type()) =>
        {
            let to = field.data_type();
            let function = if is_safe {
                TimeFunction::TryCast
            } else {
                TimeFunction::Cast
            };
            Ok(Transformed::yes(match expr.as_literal() {
                Some(value) => lit(cast_scalar(value, to, Zone::of_session(config)?, is_safe)?),
                None => function.call(vec![*expr, lit(ScalarValue::try_from(to)?)]),
            }))
        }
        expr => Ok(Transformed::no(expr)),
    }
}
