//! Has `EXECUTE` convert its arguments as a `CAST` would.
//!
//! DataFusion 55 gives them to Arrow's cast, which cuts a fraction and knows nothing of the session's zone. It also rounds
//! one to the type of a decimal that it is only compared with. This can go when `datafusion_still_cuts_an_argument` fails.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, Prepare, cast};

use crate::rewrite::keeping_names;

/// Moves the types of the parameters of `prepare` into casts within its plan. `are_declared` says that the statement named
/// them.
pub fn cast_parameters(prepare: &mut Prepare, are_declared: bool) -> Result<()> {
    let convert = |expr: Expr| {
        let is_operator = matches!(
            expr,
            Expr::BinaryExpr(_) | Expr::Between(_) | Expr::InList(_)
        );
        expr.map_children(|child| Ok(converted(child, is_operator && !are_declared)))
    };
    let plan = (*prepare.input)
        .clone()
        .transform_up_with_subqueries(|node| {
            keeping_names(node, |expr| {
                let expr = expr.transform_up(convert)?;
                expr.transform_data(|expr| Ok(converted(expr, false)))
            })
        })?;
    prepare.input = Arc::new(plan.data);
    prepare.fields.clear();
    Ok(())
}

/// If `keeps_digits`, an argument for a decimal stays the number that it is.
fn converted(expr: Expr, keeps_digits: bool) -> Transformed<Expr> {
    let Expr::Placeholder(Placeholder {
        id,
        field: Some(field),
    }) = expr
    else {
        return Transformed::no(expr);
    };
    // Without any field, DataFusion would infer the type again.
    let (ty, null) = (field.data_type(), Field::new("", DataType::Null, true));
    let untyped = Expr::Placeholder(Placeholder {
        id,
        field: Some(null.into()),
    });
    Transformed::yes(match keeps_digits && ty.is_decimal() {
        true => untyped,
        false => cast(untyped, ty.clone()),
    })
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use crate::upstream::testing::first_row;

    #[tokio::test]
    async fn datafusion_still_cuts_an_argument() {
        let context = SessionContext::new();
        first_row(&context, "PREPARE p(INT) AS SELECT $1")
            .await
            .unwrap();
        assert_eq!(first_row(&context, "EXECUTE p(2.7)").await.unwrap(), "2");
    }
}
