//! `BYTEA` as text and back, `encode`, `decode`, and the lengths of bytes.

use std::fmt::Write;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, AsArray, BinaryViewArray, Int32Array, Int64Array, StringViewArray,
};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::functions::{encoding, string, unicode};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF};
use manylane_functions::text::{HostFunction, Nulls, call_stock};
use manylane_functions::views;

use crate::corrections::Corrections;
use crate::functions::calls::{Shared, columns, decoded, map_rows, parameters};

const BASE64: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
/// The bytes on a line of base64.
const LINE_BYTES: usize = 57;

pub(super) fn install(corrections: &mut Corrections) {
    let measures = |types: &[DataType]| {
        matches!(types, [ty] if decoded(ty).is_binary())
            .then(|| (vec![DataType::BinaryView], DataType::Int32))
    };
    let functions = [
        HostFunction::replacing(unicode::character_length(), character_length).typed(measures),
        HostFunction::replacing(string::octet_length(), |call| {
            length(&string::octet_length(), call, 1)
        })
        .typed(measures),
        HostFunction::replacing(string::bit_length(), |call| {
            length(&string::bit_length(), call, 8)
        })
        .typed(measures),
        HostFunction::replacing(encoding::encode(), encode)
            .typed(|types| Some((parameters(types, &["bt", "tt"])?, DataType::Utf8))),
        HostFunction::replacing(encoding::decode(), decode)
            .typed(|types| Some((parameters(types, &["tt", "bt"])?, DataType::Binary))),
    ];
    (corrections.functions).extend(functions.map(HostFunction::build));
    corrections.functions.push(CONVERT_FROM.clone());
    (corrections.unlisted).extend([AS_BYTES.clone(), TRY_AS_BYTES.clone()]);
}

fn character_length(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let given = call.args[0].to_array(1)?;
    let Some(strings) = given.as_string_view_opt() else {
        return length(&unicode::character_length(), call, 1);
    };
    let lengths: Vec<i32> = match views::is_ascii(strings) {
        true => strings.lengths().map(|len| len as i32).collect(),
        false => (0..strings.len())
            .map(|row| strings.value(row).chars().count() as i32)
            .collect(),
    };
    let lengths = Int32Array::new(lengths.into(), strings.nulls().cloned());
    Ok(ColumnarValue::Array(Arc::new(lengths)))
}

fn length(stock: &ScalarUDF, call: ScalarFunctionArgs, per_byte: i64) -> Result<ColumnarValue> {
    if !decoded(&call.args[0].data_type()).is_binary() {
        return call_stock(stock, call);
    }
    let columns = columns(&call.args)?;
    map_rows::<Int64Array, _>(&columns, |row| {
        Ok(Some(row.bytes(0).len() as i64 * per_byte))
    })
}

/// `convert_from(bytes, 'UTF8')`: the text that the bytes spell.
pub(super) static CONVERT_FROM: Shared = Shared::new(|| {
    let typing = |types: &[DataType]| Some((parameters(types, &["bt"])?, DataType::Utf8View));
    let invoke = |call: ScalarFunctionArgs| {
        map_rows::<StringViewArray, _>(&columns(&call.args)?, |row| {
            let name = row.text(1);
            if !["utf8", "utf-8"]
                .iter()
                .any(|known| known.eq_ignore_ascii_case(name))
            {
                return exec_err!("convert_from reads only 'UTF8', not '{name}'");
            }
            let text = str::from_utf8(row.bytes(0));
            text.map(Some)
                .map_err(|error| exec_datafusion_err!("the bytes are no text: {error}"))
        })
    };
    HostFunction::new("convert_from", "bytes, 'UTF8'", typing, invoke).build()
});

/// The cast of text to `BYTEA`.
pub(super) static AS_BYTES: Shared = Shared::new(|| {
    HostFunction::new("as_bytes", "text", cast_types, |call| {
        map_rows::<BinaryViewArray, _>(&columns(&call.args)?, |row| match parse(row.text(0)) {
            None => exec_err!(
                "'{}' is no BYTEA: write \\x and pairs of hex digits, or \\\\ for a backslash",
                row.text(0)
            ),
            bytes => Ok(bytes),
        })
    })
    .build()
});

pub(super) static TRY_AS_BYTES: Shared = Shared::new(|| {
    HostFunction::new("try_as_bytes", "text", cast_types, |call| {
        map_rows::<BinaryViewArray, _>(&columns(&call.args)?, |row| Ok(parse(row.text(0))))
    })
    .with_nulls(Nulls::Anywhere)
    .build()
});

fn cast_types(types: &[DataType]) -> Option<(Vec<DataType>, DataType)> {
    Some((parameters(types, &["t"])?, DataType::BinaryView))
}

fn parse(text: &str) -> Option<Vec<u8>> {
    match text.as_bytes() {
        [b'\\', b'x', digits @ ..] => from_hex(digits),
        text => from_escapes(text),
    }
}

type Codec<T> = fn(&[u8]) -> Option<T>;

/// The call's first argument is text or bytes.
fn recode<A, T>(
    call: &ScalarFunctionArgs,
    [hex, base64, escape]: [Codec<T>; 3],
) -> Result<ColumnarValue>
where
    A: datafusion::arrow::array::Array + FromIterator<Option<T>> + 'static,
{
    let given = call.args[0].cast_to(&DataType::BinaryView, None)?;
    map_rows::<A, T>(&columns(&[given, call.args[1].clone()])?, |row| {
        let is = |name: &str| name.eq_ignore_ascii_case(row.text(1));
        let convert = match row.text(1) {
            _ if is("hex") => hex,
            _ if is("base64") || is("base64pad") => base64,
            _ if is("escape") => escape,
            other => return exec_err!("'{other}' is no encoding: use hex, base64 or escape"),
        };
        match convert(row.bytes(0)) {
            None => exec_err!(
                "decode: '{}' is not in {}",
                String::from_utf8_lossy(row.bytes(0)),
                row.text(1)
            ),
            converted => Ok(converted),
        }
    })
}

fn encode(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    // DataFusion's own encoding, which has no line breaks.
    if matches!(&call.args[1], ColumnarValue::Scalar(name) if name.try_as_str() == Some(Some("base64pad")))
    {
        return recode::<StringViewArray, _>(&call, [|bytes| Some(to_base64(bytes)); 3]);
    }
    let in_lines = |bytes: &[u8]| {
        let line = |part: &[u8]| to_base64(part) + if part.len() == LINE_BYTES { "\n" } else { "" };
        Some(bytes.chunks(LINE_BYTES).map(line).collect())
    };
    recode::<StringViewArray, String>(
        &call,
        [
            |bytes| Some(to_hex(bytes)),
            in_lines,
            |bytes| Some(to_escapes(bytes)),
        ],
    )
}

fn decode(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    recode::<BinaryViewArray, _>(&call, [from_hex, from_base64, from_escapes])
}

pub(super) fn to_hex(bytes: &[u8]) -> String {
    let digit = |half: u8| char::from(b"0123456789abcdef"[usize::from(half)]);
    (bytes
        .iter()
        .flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]))
    .collect()
}

fn is_space(byte: &u8) -> bool {
    b" \t\n\r".contains(byte)
}

/// Spaces may stand between pairs of digits.
fn from_hex(text: &[u8]) -> Option<Vec<u8>> {
    let byte = |pair: &[u8]| {
        let digit = |place| char::from(*pair.get(place)?).to_digit(16);
        u8::try_from(digit(0_usize)? * 16 + digit(1)?).ok()
    };
    (text
        .split(is_space)
        .flat_map(|word| word.chunks(2))
        .map(byte))
    .collect()
}

fn to_base64(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len().div_ceil(3) * 4);
    for group in bytes.chunks(3) {
        let bits = group
            .iter()
            .fold(0, |bits, &byte| bits << 8 | usize::from(byte));
        let bits = bits << (8 * (3 - group.len()));
        text.extend((0..4).map(|place| match place <= group.len() {
            true => char::from(BASE64[bits >> (18 - 6 * place) & 63]),
            false => '=',
        }));
    }
    text
}

fn from_base64(text: &[u8]) -> Option<Vec<u8>> {
    let symbols: Vec<u8> = text
        .iter()
        .copied()
        .filter(|byte| !is_space(byte))
        .collect();
    let padding = symbols
        .iter()
        .rev()
        .take_while(|&&symbol| symbol == b'=')
        .count();
    if !symbols.len().is_multiple_of(4) || padding > 2 {
        return None;
    }
    let digit = |symbol: u8| match symbol {
        b'A'..=b'Z' => Some(symbol - b'A'),
        b'a'..=b'z' => Some(symbol - b'a' + 26),
        b'0'..=b'9' => Some(symbol - b'0' + 52),
        b'+' => Some(62),
        b'/' => Some(63),
        _ => None,
    };
    let mut bytes = Vec::with_capacity(symbols.len() / 4 * 3);
    for group in symbols[..symbols.len() - padding].chunks(4) {
        let mut digits = group.iter().map(|&symbol| digit(symbol));
        let bits = digits.try_fold(0, |bits, digit| Some(bits << 6 | u32::from(digit?)))?;
        bytes.extend(&(bits << (6 * (4 - group.len()))).to_be_bytes()[1..group.len()]);
    }
    Some(bytes)
}

fn to_escapes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for &byte in bytes {
        match byte {
            b'\\' => text.push_str("\\\\"),
            1..=127 => text.push(char::from(byte)),
            _ => _ = write!(text, "\\{byte:03o}"),
        }
    }
    text
}

fn from_escapes(mut text: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(text.len());
    loop {
        let byte;
        (byte, text) = match *text {
            [] => return Some(bytes),
            [b'\\', b'\\', ref rest @ ..] => (b'\\', rest),
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                ref rest @ ..,
            ] => ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest),
            [b'\\', ..] => return None,
            [byte, ref rest @ ..] => (byte, rest),
        };
        bytes.push(byte);
    }
}
