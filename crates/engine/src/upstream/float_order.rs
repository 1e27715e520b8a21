//! Has an unfused expression compare floats as kernels do, by putting its operands in a [`NormalForm`].
//!
//! DataFusion 55 takes a NaN with its sign bit set for the least of all floats. In `IN` and `CASE x WHEN` it also tells
//! `-0.0` from `0.0`. This module can go when the test `datafusion_orders_nan_by_its_sign` fails.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, InListExpr, Literal, in_list, lit,
};
use manylane_common::ExprRef;
use manylane_functions::float::{NormalForm, has_floats};

/// `expr` with its floats in `form`.
pub(crate) fn normalised(expr: &ExprRef, form: NormalForm, schema: &Schema) -> Result<ExprRef> {
    static CONFIG: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);
    let is_exact = |cast: &CastExpr| {
        let from = cast.expr().data_type(schema);
        from.is_ok_and(|ty| ty.is_integer() || ty.is_decimal())
    };
    if !has_floats(&expr.data_type(schema)?)
        || expr.downcast_ref().is_some_and(is_exact)
        || form_of(expr).is_some_and(|own| own == form || own == NormalForm::Key)
    {
        return Ok(expr.clone());
    }
    if let Some(value) = expr.downcast_ref().map(Literal::value) {
        let normal = form.apply_to_scalar(value)?;
        return Ok(if normal == *value {
            expr.clone()
        } else {
            lit(normal)
        });
    }
    let call = ScalarFunctionExpr::try_new(form.udf(), vec![expr.clone()], schema, CONFIG.clone());
    Ok(Arc::new(call?))
}

fn form_of(expr: &ExprRef) -> Option<NormalForm> {
    NormalForm::of(expr.downcast_ref::<ScalarFunctionExpr>()?.fun())
}

/// The argument of `expr`, if that only normalises it.
pub(super) fn as_written(expr: &ExprRef) -> Option<ExprRef> {
    form_of(expr).map(|_| expr.children()[0].clone())
}

/// `key` without its normalisation, if the engine's own sorts need none for its type.
pub(crate) fn plain_key(key: &ExprRef) -> &ExprRef {
    match key.downcast_ref::<ScalarFunctionExpr>() {
        Some(call)
            if NormalForm::of(call.fun()).is_some()
                && matches!(call.return_type(), DataType::Float32 | DataType::Float64) =>
        {
            &call.args()[0]
        }
        _ => key,
    }
}

/// The form that the child of `expr` at `index` needs, if it is compared.
fn form_of_child(expr: &ExprRef, index: usize) -> Option<NormalForm> {
    if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        NormalForm::for_operator(*binary.op())
    } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
        case.expr()?;
        NormalForm::for_case(index, case.when_then_expr().len())
    } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
        NormalForm::for_function(call.fun())
    } else {
        expr.is::<InListExpr>().then_some(NormalForm::Key)
    }
}

/// `expr`, in which all floats that are compared are normalised.
pub(super) fn in_sql_order(expr: &ExprRef, schema: &Schema) -> Result<ExprRef> {
    let rewrite = |node: ExprRef| {
        let children = node.children().into_iter().enumerate();
        let children = children.map(|(index, child)| match form_of_child(&node, index) {
            Some(form) => normalised(child, form, schema),
            None => Ok(child.clone()),
        });
        let mut children = children.collect::<Result<Vec<_>>>()?;
        if (children.iter().zip(node.children())).all(|(new, old)| Arc::ptr_eq(new, old)) {
            return Ok(Transformed::no(node));
        }
        // A list would keep the set that it has made of its items.
        Ok(Transformed::yes(match node.downcast_ref::<InListExpr>() {
            Some(list) => in_list(children.remove(0), children, &list.negated(), schema)?,
            None => node.with_new_children(children)?,
        }))
    };
    expr.clone().transform_up(rewrite).data()
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::{MENDED, context, first_column};

    #[tokio::test]
    async fn datafusion_orders_nan_by_its_sign() {
        let sql = "SELECT -CAST('NaN' AS DOUBLE) > 0";
        assert_eq!(first_column(&context(), sql).await, ["false"], "{MENDED}");
    }
}
