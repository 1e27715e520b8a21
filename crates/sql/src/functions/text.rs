//! `regexp_extract`, `string_split`, `strip_accents` and `strptime`.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, ListBuilder, StringViewArray, StringViewBuilder,
    TimestampMicrosecondArray,
};
use datafusion::arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use manylane_common::datetime::DateTime;
use manylane_common::types::refuse;
use regex::Regex;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::{is_textual, udf};
use crate::time_format::chrono_format;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum TextFunctionKind {
    Extract,
    Split,
    StripAccents,
    /// With whether text that does not fit is NULL.
    Time(bool),
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct TextFunction(TextFunctionKind, Signature);

pub(super) fn all() -> Vec<ScalarUDF> {
    let function = |kind, aliases: &[_]| {
        udf(
            TextFunction(kind, Signature::user_defined(Volatility::Immutable)),
            aliases,
        )
    };
    vec![
        function(TextFunctionKind::Extract, &[]),
        function(TextFunctionKind::Split, &["str_split", "split"]),
        function(TextFunctionKind::StripAccents, &[]),
        function(TextFunctionKind::Time(false), &[]),
        function(TextFunctionKind::Time(true), &[]),
    ]
}

impl ScalarUDFImpl for TextFunction {
    fn name(&self) -> &str {
        match self.0 {
            TextFunctionKind::Extract => "regexp_extract",
            TextFunctionKind::Split => "string_split",
            TextFunctionKind::StripAccents => "strip_accents",
            TextFunctionKind::Time(false) => "strptime",
            TextFunctionKind::Time(true) => "try_strptime",
        }
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let (usage, texts) = match self.0 {
            TextFunctionKind::Extract => ("text, a pattern, perhaps a group's number", 2),
            TextFunctionKind::Split => ("text, a separator", 2),
            TextFunctionKind::StripAccents => ("text", 1),
            TextFunctionKind::Time(_) => ("text, a format", 2),
        };
        let mut wanted = vec![DataType::Utf8View; texts];
        match types
            .split_at_checked(texts)
            .filter(|(texts, _)| texts.iter().all(is_textual))
        {
            Some((_, [])) => {}
            Some((_, [group]))
                if self.0 == TextFunctionKind::Extract
                    && (group.is_integer() || group.is_null()) =>
            {
                wanted.push(DataType::Int64)
            }
            _ => return refuse(self.name(), usage, types),
        }
        Ok(wanted)
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(match self.0 {
            TextFunctionKind::Extract | TextFunctionKind::StripAccents => DataType::Utf8View,
            TextFunctionKind::Split => DataType::new_list(DataType::Utf8View, true),
            TextFunctionKind::Time(_) => DataType::Timestamp(TimeUnit::Microsecond, None),
        })
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = ColumnarValue::values_to_arrays(&arguments.args)?;
        let texts = arrays[0].as_string_view();
        let pairs = || {
            texts
                .iter()
                .zip(arrays[1].as_string_view())
                .map(|(a, b)| a.zip(b))
        };
        Ok(ColumnarValue::Array(match self.0 {
            TextFunctionKind::Extract => extract(pairs(), arrays.get(2))?,
            TextFunctionKind::Split => split(pairs()),
            TextFunctionKind::StripAccents => {
                let strip = |text: &str| {
                    text.nfd()
                        .filter(|&c| !is_combining_mark(c))
                        .nfc()
                        .collect::<String>()
                };
                Arc::new(
                    texts
                        .iter()
                        .map(|text| text.map(strip))
                        .collect::<StringViewArray>(),
                )
            }
            TextFunctionKind::Time(is_lenient) => times(pairs(), is_lenient)?,
        }))
    }
}

type TextPair<'a> = Option<(&'a str, &'a str)>;

/// What `make` gives for `key`, cached for the next row, which mostly has the same key.
fn cached<'a, 'b, T>(
    last: &'b mut Option<(&'a str, T)>,
    key: &'a str,
    make: impl Fn(&str) -> Result<T>,
) -> Result<&'b T> {
    let entry = match last.take() {
        Some(entry) if entry.0 == key => entry,
        _ => (key, make(key)?),
    };
    Ok(&last.insert(entry).1)
}

/// Empty text where there is no match.
fn extract<'a>(
    rows: impl Iterator<Item = TextPair<'a>>,
    groups: Option<&ArrayRef>,
) -> Result<ArrayRef> {
    let (groups, mut last) = (
        groups.map(|groups| groups.as_primitive::<Int64Type>()),
        None,
    );
    let compile = |pattern: &str| {
        Regex::new(pattern).map_err(|error| exec_datafusion_err!("regexp_extract: {error}"))
    };
    let part = |(row, pair): (usize, TextPair<'a>)| {
        let group = groups.map_or(Some(0), |groups| {
            groups.is_valid(row).then(|| groups.value(row))
        });
        let Some(((text, pattern), group)) = pair.zip(group) else {
            return Ok(None);
        };
        let regex = cached(&mut last, pattern, compile)?;
        let found = match usize::try_from(group) {
            Ok(0) => regex.find(text),
            Ok(group) if group < regex.captures_len() => {
                regex.captures(text).and_then(|found| found.get(group))
            }
            _ => return exec_err!("regexp_extract: '{pattern}' has no group {group}"),
        };
        Ok(Some(found.map_or("", |found| found.as_str())))
    };
    Ok(Arc::new(
        rows.enumerate()
            .map(part)
            .collect::<Result<StringViewArray>>()?,
    ))
}

/// An empty separator splits between characters.
fn split<'a>(rows: impl Iterator<Item = TextPair<'a>>) -> ArrayRef {
    let mut lists = ListBuilder::new(StringViewBuilder::new());
    for row in rows {
        match row {
            Some((text, "")) if !text.is_empty() => {
                lists.append_value(text.split_inclusive(|_| true).map(Some))
            }
            Some(("", _)) => lists.append_value([Some("")]),
            Some((text, separator)) => lists.append_value(text.split(separator).map(Some)),
            None => lists.append_null(),
        }
    }
    Arc::new(lists.finish())
}

/// A time that is read with its zone comes out in UTC.
fn times<'a>(rows: impl Iterator<Item = TextPair<'a>>, is_lenient: bool) -> Result<ArrayRef> {
    let mut last = None;
    let time = |row: TextPair<'a>| {
        let Some((text, format)) = row else {
            return Ok(None);
        };
        let translated = cached(&mut last, format, |format| chrono_format(format, true))?;
        match DateTime::with_format(text.trim(), translated)
            .and_then(|datetime| datetime.ticks(None, 1_000_000))
        {
            None if !is_lenient => exec_err!(
                "strptime: '{text}' does not fit '{format}'; try_strptime gives NULL instead"
            ),
            micros => Ok(micros),
        }
    };
    Ok(Arc::new(
        rows.map(time)
            .collect::<Result<TimestampMicrosecondArray>>()?,
    ))
}
