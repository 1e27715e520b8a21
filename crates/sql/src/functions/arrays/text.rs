//! Arrays as text and back, in PostgreSQL's form `{1,"a b",NULL}`, and casts of their elements.
//!
//! An element is cast as a value outside an array would be. Text may also have DuckDB's square brackets.

use std::iter::Peekable;
use std::str::Chars;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringViewArray, new_null_array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, exec_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::functions_nested::string::array_to_string_udf;
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, lit};
use manylane_common::join;
use manylane_common::types::sql_type;
use manylane_functions::text::{HostFunction, Nulls, call_stock};

use super::lists::{Lists, element_type, gather, leaf_type};
use crate::corrections::Corrections;
use crate::functions::calls::{Shared, decoded};
use crate::functions::evaluation::cast_values;

type Config = Arc<ConfigOptions>;

pub(super) fn install(corrections: &mut Corrections) {
    let joined = HostFunction::replacing(array_to_string_udf(), |mut call| {
        let lists = call.args[0].to_array(call.number_rows)?;
        let leaf = leaf_type(lists.data_type());
        if !(leaf.is_string() || leaf.is_integer() || leaf.is_null()) {
            call.args[0] = with_text_leaves(&lists, &call.config_options)?.into();
        }
        call_stock(&array_to_string_udf(), call)
    });
    corrections.functions.push(joined.build());
    (corrections.unlisted).extend([CAST_ARRAY.clone(), TRY_CAST_ARRAY.clone()]);
}

/// The text of `values` within an array or `concat`, where a boolean is one letter.
pub(crate) fn output(values: &ArrayRef, config: &Config) -> Result<ArrayRef> {
    let Some(flags) = values.as_boolean_opt() else {
        return cast_values(values, &DataType::Utf8View, false, config);
    };
    let letters = flags.iter().map(|flag| Some(if flag? { "t" } else { "f" }));
    Ok(Arc::new(letters.collect::<StringViewArray>()))
}

fn with_text_leaves(values: &ArrayRef, config: &Config) -> Result<ArrayRef> {
    if element_type(values.data_type()).is_none() {
        return output(values, config);
    }
    let lists = Lists::compact(values)?;
    lists.with_elements(with_text_leaves(lists.elements(), config)?)
}

/// The text of each list in `values`.
pub(crate) fn format_arrays(values: &ArrayRef, config: &Config) -> Result<ArrayRef> {
    let lists = Lists::compact(values)?;
    let is_nested = element_type(lists.elements().data_type()).is_some();
    let texts = output(lists.elements(), config)?;
    let is_special = |c: char| "{},\"\\".contains(c) || is_space(c);
    let element = |place| match texts.as_string_view().value(place) {
        _ if texts.is_null(place) => "NULL".to_owned(),
        text if is_nested => text.to_owned(),
        text if text.is_empty()
            || text.eq_ignore_ascii_case("null")
            || text.contains(is_special) =>
        {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
        }
        text => text.to_owned(),
    };
    let array = |row| Some(format!("{{{}}}", join(lists.range(row)?.map(element), ",")));
    Ok(Arc::new(
        (0..values.len()).map(array).collect::<StringViewArray>(),
    ))
}

fn is_space(c: char) -> bool {
    c.is_ascii_whitespace() || c == '\x0b'
}

/// The elements of `text`. One that is an array itself, which needs `is_nested`, stays text.
fn parse_array(text: &str, is_nested: bool) -> Option<Vec<Option<String>>> {
    let text = text.trim_matches(is_space);
    let within = |[open, close]: [char; 2]| {
        Some((text.strip_prefix(open)?.strip_suffix(close)?, [open, close]))
    };
    let (inside, brackets) = within(['{', '}']).or_else(|| within(['[', ']']))?;
    let (mut chars, mut elements) = (
        inside.trim_start_matches(is_space).chars().peekable(),
        vec![],
    );
    while chars.peek().is_some() {
        if !elements.is_empty() {
            chars.next_if_eq(&',')?;
        }
        while chars.next_if(|&c| is_space(c)).is_some() {}
        elements.push(match *chars.peek()? {
            first if first == brackets[0] && is_nested => Some(inner_array(&mut chars, brackets)?),
            first if first == '"' || first == '\'' && brackets[0] == '[' => {
                Some(quoted(&mut chars)?)
            }
            _ => bare(&mut chars, brackets)?,
        });
        while chars.next_if(|&c| is_space(c)).is_some() {}
    }
    Some(elements)
}

fn quoted(chars: &mut Peekable<Chars<'_>>) -> Option<String> {
    let (quote, mut element) = (chars.next()?, String::new());
    loop {
        match chars.next()? {
            '\\' => element.push(chars.next()?),
            c if c == quote => return Some(element),
            c => element.push(c),
        }
    }
}

fn bare(chars: &mut Peekable<Chars<'_>>, brackets: [char; 2]) -> Option<Option<String>> {
    let (mut element, mut kept, mut has_escape) = (String::new(), 0, false);
    while let Some(c) = chars.next_if(|&c| c != ',') {
        if c == '"' || brackets.contains(&c) {
            return None;
        }
        has_escape |= c == '\\';
        element.push(if c == '\\' { chars.next()? } else { c });
        if !is_space(c) {
            kept = element.len();
        }
    }
    element.truncate(kept);
    let is_null = !has_escape && element.eq_ignore_ascii_case("null");
    (kept > 0).then_some((!is_null).then_some(element))
}

fn inner_array(chars: &mut Peekable<Chars<'_>>, [open, close]: [char; 2]) -> Option<String> {
    let (mut text, mut depth, mut is_quoted) = (String::new(), 0, false);
    while text.is_empty() || depth > 0 {
        let c = chars.next()?;
        text.push(c);
        match c {
            '\\' => text.push(chars.next()?),
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            _ => depth += i32::from(c == open) - i32::from(c == close),
        }
    }
    Some(text)
}

/// Casts text or arrays to arrays of the type of the second argument.
static CAST_ARRAY: Shared = Shared::new(|| {
    let function = HostFunction::new("cast_array", "", cast_types, |call| convert(&call, false));
    function.with_nulls(Nulls::OfFirst).build()
});

static TRY_CAST_ARRAY: Shared = Shared::new(|| {
    let function = HostFunction::new("try_cast_array", "", cast_types, |call| {
        convert(&call, true)
    });
    function.with_nulls(Nulls::Anywhere).build()
});

fn cast_types(types: &[DataType]) -> Option<(Vec<DataType>, DataType)> {
    Some((
        types.to_vec(),
        DataType::new_list(types.get(1)?.clone(), true),
    ))
}

fn convert(call: &ScalarFunctionArgs, is_lenient: bool) -> Result<ColumnarValue> {
    let (mut values, element) = (call.args[0].to_array(1)?, call.args[1].data_type());
    if decoded(values.data_type()).is_string() {
        let (mut elements, mut rows) = (Vec::new(), Vec::new());
        for text in cast(&values, &DataType::Utf8View)?.as_string_view() {
            let parsed = text.and_then(|text| parse_array(text, element_type(&element).is_some()));
            if let (Some(text), None, false) = (text, &parsed, is_lenient) {
                return exec_err!(
                    "'{text}' is no array of {}, as in '{{1,2}}'",
                    sql_type(&element)
                );
            }
            rows.push(
                parsed
                    .as_ref()
                    .map(|own| elements.len()..elements.len() + own.len()),
            );
            elements.extend(parsed.into_iter().flatten());
        }
        values = gather(
            &(Arc::new(StringViewArray::from(elements)) as ArrayRef),
            rows,
        )?;
    }
    let lists = Lists::compact(&values)?;
    let elements = match lists.elements() {
        own if own.is_empty() => new_null_array(&element, 0),
        own => cast_values(own, &element, is_lenient, &call.config_options)?,
    };
    lists.with_elements(elements).map(ColumnarValue::Array)
}

/// `value`, of the type `from`, as a list of `element`s, unless Arrow's cast gives the same.
pub(crate) fn cast_to_array(
    value: &Expr,
    from: &DataType,
    element: &DataType,
    is_lenient: bool,
) -> Result<Option<Expr>> {
    let (old, new) = (decoded(leaf_type(from)), leaf_type(element));
    let is_same = match element_type(from) {
        None if old.is_string() => false,
        None if old.is_null() => true,
        None => return plan_err!("{} cannot be cast to an array", sql_type(from)),
        // A vector's cast stays, for kernels.
        Some(_) if old.is_floating() || old.is_integer() => {
            old == new || new.is_floating() || old.is_integer() && new.is_numeric()
        }
        Some(_) => {
            old == new || old.is_null() || old.is_nested() || old.is_string() && new.is_string()
        }
    };
    if is_same {
        return Ok(None);
    }
    let function = if is_lenient {
        &TRY_CAST_ARRAY
    } else {
        &CAST_ARRAY
    };
    let ty = lit(ScalarValue::try_new_null(element)?);
    Ok(Some(function.call(vec![value.clone(), ty])))
}
