//! `substr`, `position`, `overlay` and the trims, on bytes as well as on text.
//!
//! Each byte becomes the character with its number, so that DataFusion's function of text counts and compares bytes.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BinaryViewArray, StringViewArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::{core, string, unicode};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult};
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF};
use manylane_functions::text::{HostFunction, call_stock};
use manylane_functions::views;

use crate::corrections::Corrections;
use crate::functions::calls::{Shared, columns, decoded, map_rows, parameters};

pub(super) fn install(corrections: &mut Corrections) {
    let trims = [
        HostFunction::replacing(string::btrim(), |call| invoke(&string::btrim(), call)),
        HostFunction::replacing(string::ltrim(), |call| invoke(&string::ltrim(), call)),
        HostFunction::replacing(string::rtrim(), |call| invoke(&string::rtrim(), call)),
    ];
    let typed = |trim: HostFunction| {
        trim.typed(|types| of_bytes(types, &["bb"], DataType::Binary))
            .build()
    };
    corrections.functions.extend(trims.map(typed));
    (corrections.functions).extend([SUBSTR.clone(), STRPOS.clone(), OVERLAY.clone()]);
    corrections.expr_planners.push(Arc::new(KeywordCalls));
}

pub(super) static SUBSTR: Shared = Shared::new(|| {
    HostFunction::replacing(unicode::substr(), |call| {
        short_parts(&call.args).map_or_else(|| invoke(&unicode::substr(), call), Ok)
    })
    .typed(|types| of_bytes(types, &["bi", "bii"], DataType::Binary))
    .build()
});

static STRPOS: Shared = Shared::new(|| {
    HostFunction::replacing(unicode::strpos(), |call| invoke(&unicode::strpos(), call))
        .typed(|types| of_bytes(types, &["bb"], DataType::Int32))
        .build()
});

static OVERLAY: Shared = Shared::new(|| {
    HostFunction::replacing(core::overlay(), |call| invoke(&core::overlay(), call))
        .typed(|types| of_bytes(types, &["bbi", "bbii"], DataType::Binary))
        .build()
});

/// Text beside bytes is read as bytes.
fn of_bytes(
    types: &[DataType],
    shapes: &[&str],
    result: DataType,
) -> Option<(Vec<DataType>, DataType)> {
    types.iter().find(|ty| decoded(ty).is_binary())?;
    let as_bytes = |ty: &DataType| {
        if ty.is_string() {
            DataType::Binary
        } else {
            ty.clone()
        }
    };
    let types: Vec<_> = types.iter().map(as_bytes).collect();
    Some((parameters(&types, shapes)?, result))
}

fn invoke(stock: &ScalarUDF, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let gives_bytes = call.return_type().is_binary();
    for bytes in call
        .args
        .iter_mut()
        .filter(|one| one.data_type().is_binary())
    {
        let column = columns(&[bytes.to_array(call.number_rows)?.into()])?;
        *bytes = map_rows::<StringViewArray, String>(&column, |row| {
            Ok(Some(row.bytes(0).iter().copied().map(char::from).collect()))
        })?;
    }
    let result = call_stock(stock, call)?;
    if !gives_bytes {
        return Ok(result);
    }
    map_rows::<BinaryViewArray, Vec<u8>>(&columns(&[result])?, |row| {
        Ok(Some(row.text(0).chars().map(|c| c as u8).collect()))
    })
}

/// `substr` of a few characters near the start, where that is quick.
fn short_parts(arguments: &[ColumnarValue]) -> Option<ColumnarValue> {
    use ColumnarValue::{Array, Scalar};
    let [
        Array(strings),
        Scalar(ScalarValue::Int64(Some(start @ 1..))),
        Scalar(ScalarValue::Int64(Some(len))),
    ] = arguments
    else {
        return None;
    };
    let parts = views::short_parts(
        strings.as_string_view_opt()?,
        (start - 1).try_into().ok()?,
        (*len).try_into().ok()?,
    )?;
    Some(Array(Arc::new(parts)))
}

/// Plans the calls that have keywords between their arguments.
#[derive(Debug)]
struct KeywordCalls;

impl ExprPlanner for KeywordCalls {
    fn plan_substring(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        Ok(PlannerResult::Planned(SUBSTR.call(arguments)))
    }

    fn plan_position(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        Ok(PlannerResult::Planned(STRPOS.call(arguments)))
    }

    fn plan_overlay(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        Ok(PlannerResult::Planned(OVERLAY.call(arguments)))
    }
}
