//! Letter case, padding, `concat`, `split_part` and `to_hex`.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, StringViewArray, StringViewBuilder};
use datafusion::arrow::compute::{max, min};
use datafusion::arrow::datatypes::{DataType, Int32Type, Int64Type, UInt32Type};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::functions::{string, unicode};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF};
use manylane_functions::text::{HostFunction, Nulls, call_stock};
use manylane_functions::views;

use super::casts::as_text;
use crate::corrections::Corrections;
use crate::functions::arrays::text::output;
use crate::functions::calls::{Shared, columns, decoded, map_rows};

/// As many as always fit into a gigabyte.
const MAX_PADDED_CHARS: i64 = 1 << 28;

pub(super) fn install(corrections: &mut Corrections) {
    let functions = [
        HostFunction::replacing(string::upper(), |call| {
            all_at_once(&call, true).map_or_else(
                || change_case(&string::upper(), call, |c, _| uppercase(c)),
                Ok,
            )
        }),
        HostFunction::replacing(unicode::initcap(), |call| {
            change_case(&unicode::initcap(), call, |c, before| {
                match before.is_some_and(char::is_alphanumeric) {
                    true => lowercase(c),
                    false => uppercase(c),
                }
            })
        }),
        HostFunction::replacing(string::concat(), |call| concat(&string::concat(), call))
            .typed(concat_types)
            .with_nulls(Nulls::Never),
        HostFunction::replacing(string::concat_ws(), |call| {
            concat(&string::concat_ws(), call)
        })
        .typed(|types| concat_types(types).filter(|_| types.len() > 1))
        .with_nulls(Nulls::OfFirst),
        HostFunction::replacing(unicode::lpad(), |call| pad(&unicode::lpad(), call)),
        HostFunction::replacing(unicode::rpad(), |call| pad(&unicode::rpad(), call)),
        HostFunction::replacing(string::split_part(), split_part),
        HostFunction::replacing(string::to_hex(), to_hex),
    ];
    (corrections.functions).extend(functions.map(HostFunction::build));
    corrections.functions.push(LOWER.clone());
}

pub(super) static LOWER: Shared = Shared::new(|| {
    let invoke = |call| {
        all_at_once(&call, false).map_or_else(
            || change_case(&string::lower(), call, |c, _| lowercase(c)),
            Ok,
        )
    };
    HostFunction::replacing(string::lower(), invoke).build()
});

/// Unicode's simple mapping, of one character to one. DataFusion uses the full one, in which `ß` becomes `SS`.
pub(super) fn uppercase(c: char) -> char {
    let moved = |by| char::from_u32(u32::from(c) + by).unwrap_or(c);
    match c {
        // Greek letters with an iota below.
        '\u{1f80}'..='\u{1f87}' | '\u{1f90}'..='\u{1f97}' | '\u{1fa0}'..='\u{1fa7}' => moved(8),
        '\u{1fb3}' | '\u{1fc3}' | '\u{1ff3}' => moved(9),
        _ => {
            let mut full = c.to_uppercase();
            full.next().filter(|_| full.len() == 0).unwrap_or(c)
        }
    }
}

/// Likewise.
pub(super) fn lowercase(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

fn all_at_once(call: &ScalarFunctionArgs, is_upper: bool) -> Option<ColumnarValue> {
    let ColumnarValue::Array(given) = &call.args[0] else {
        return None;
    };
    let changed = views::in_ascii_case(given.as_string_view_opt()?, is_upper)?;
    Some(ColumnarValue::Array(Arc::new(changed)))
}

/// `change` gets each character and the one before it. ASCII is left to `stock`.
fn change_case(
    stock: &ScalarUDF,
    call: ScalarFunctionArgs,
    change: impl Fn(char, Option<char>) -> char,
) -> Result<ColumnarValue> {
    let given = call.args[0].to_array(1)?;
    let values = (given.as_any_dictionary_opt()).map_or(&given, |dictionary| dictionary.values());
    let is_ascii = match values.data_type() {
        DataType::Utf8 => values.as_string::<i32>().is_ascii(),
        DataType::LargeUtf8 => values.as_string::<i64>().is_ascii(),
        DataType::Utf8View => views::is_ascii(values.as_string_view()),
        _ => true,
    };
    if is_ascii {
        return call_stock(stock, call);
    }
    let (mut changed, mut buffer) = (StringViewBuilder::new(), String::new());
    for text in columns(&call.args)?[0].as_string_view() {
        let mut before = None;
        buffer.clear();
        let chars = text.unwrap_or_default().chars();
        buffer.extend(chars.map(|c| change(c, before.replace(c))));
        changed.append_option(text.map(|_| &buffer));
    }
    Ok(ColumnarValue::Array(Arc::new(changed.finish())))
}

/// Booleans and bytes are not cast, since that would give other text.
fn concat_types(types: &[DataType]) -> Option<(Vec<DataType>, DataType)> {
    let has = |wanted: &DataType| types.iter().any(|ty| decoded(ty) == wanted);
    let text = [DataType::LargeUtf8, DataType::Utf8View]
        .into_iter()
        .find(has);
    let text = text.unwrap_or(DataType::Utf8);
    let parameter = |ty| match decoded(ty) {
        ty if ty.is_binary() || *ty == DataType::Boolean => ty.clone(),
        _ => text.clone(),
    };
    (!types.is_empty()).then(|| (types.iter().map(parameter).collect(), text.clone()))
}

fn concat(stock: &ScalarUDF, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let ty = call.return_type().clone();
    for argument in call
        .args
        .iter_mut()
        .filter(|one| !one.data_type().is_string())
    {
        let values = argument.to_array(call.number_rows)?;
        let text = match values.data_type() {
            DataType::Boolean => output(&values, &call.config_options)?,
            _ => as_text(&values, &call.config_options)?,
        };
        *argument = ColumnarValue::Array(text).cast_to(&ty, None)?;
    }
    call_stock(stock, call)
}

/// DataFusion panics on a negative length, and allocates any other.
fn pad(stock: &ScalarUDF, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let given = call.args[1].to_array(1)?;
    let lengths = given.as_primitive::<Int64Type>();
    if let Some(length) = max(lengths).filter(|&length| length > MAX_PADDED_CHARS) {
        return exec_err!("the length {length} is too large for {}", stock.name());
    }
    if min(lengths).is_some_and(i64::is_negative) {
        let lengths = call.args[1].to_array(call.number_rows)?;
        let lengths = lengths
            .as_primitive::<Int64Type>()
            .unary::<_, Int64Type>(|length| length.max(0));
        call.args[1] = ColumnarValue::Array(Arc::new(lengths));
    }
    call_stock(stock, call)
}

/// DataFusion searches backwards for a field from the end, and so finds other separators where they overlap.
fn split_part(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    if matches!(
        call.args[2],
        ColumnarValue::Scalar(ScalarValue::Int64(Some(1..)))
    ) {
        return call_stock(&string::split_part(), call);
    }
    map_rows::<StringViewArray, _>(&columns(&call.args)?, |row| {
        let (text, separator, field) = (row.text(0), row.text(1), row.integer(2));
        let skipped = usize::try_from(field.unsigned_abs().saturating_sub(1)).unwrap_or(usize::MAX);
        let found = match field {
            0 => return exec_err!("split_part counts fields from 1, or from -1 at the end"),
            _ if separator.is_empty() => (skipped == 0).then_some(text),
            1.. => text.split(separator).nth(skipped),
            _ => (text.split(separator).count() - 1)
                .checked_sub(skipped)
                .and_then(|place| text.split(separator).nth(place)),
        };
        Ok(Some(found.unwrap_or_default()))
    })
}

/// A negative `INT` has 8 digits, not 16.
fn to_hex(mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    if call.args[0].data_type() == DataType::Int32 {
        let numbers = call.args[0].to_array(1)?;
        let bits = (numbers.as_primitive::<Int32Type>()).unary::<_, UInt32Type>(i32::cast_unsigned);
        call.args[0] = ColumnarValue::Array(Arc::new(bits));
    }
    call_stock(&string::to_hex(), call)
}
