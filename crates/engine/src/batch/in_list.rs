//! `IN` with a few short strings, by comparing views.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringViewArray};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::{InListExpr, Literal};
use manylane_common::ExprRef;
use manylane_common::encoding::decode;
use manylane_functions::views::ShortStrings;

/// The values of `expr`, if it is such a test. `compute` gives those of its operand.
pub(super) fn evaluate(
    expr: &ExprRef,
    schema: &Schema,
    compute: impl Fn(&ExprRef) -> Result<ArrayRef>,
) -> Option<Result<ArrayRef>> {
    let test = expr.downcast_ref::<InListExpr>()?;
    (test.expr().data_type(schema).ok()? == DataType::Utf8View).then_some(())?;
    let items =
        (test.list().iter()).map(|item| item.downcast_ref::<Literal>()?.value().try_as_str()?);
    let items = ShortStrings::new(&items.collect::<Option<Vec<_>>>()?)?;
    let truths = |strings: &StringViewArray| {
        let found = items.find(strings);
        let truths = if test.negated() { !&found } else { found };
        Arc::new(BooleanArray::new(truths, strings.nulls().cloned())) as ArrayRef
    };
    let strings = compute(test.expr()).and_then(|it| decode(&it, &DataType::Utf8View));
    Some(strings.map(|it| truths(it.as_string_view())))
}
