//! Reads a parameter's value, in PostgreSQL's text or binary form.

use bytes::Buf;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use manylane::time::{Zone, cast_time};
use pgwire::api::Type;

use super::{EPOCH_DAYS, EPOCH_MICROS, PgType, ValueKind, numeric};

/// The value of the type `oid` in `bytes`, if they hold one. A time without an offset is in `zone`.
pub(crate) fn decode(
    oid: u32,
    bytes: Option<&[u8]>,
    is_binary: bool,
    zone: Zone,
) -> Option<ScalarValue> {
    let ty = PgType::of_oid(oid).unwrap_or(PgType::TEXT);
    let Some(bytes) = bytes else {
        return ScalarValue::try_from(ty.arrow()).ok();
    };
    let items = match (ty.is_array, is_binary) {
        (false, true) => return binary(oid, ty.kind, bytes),
        (false, false) => return text(ty.kind, str::from_utf8(bytes).ok()?, zone),
        (true, true) => binary_items(bytes, zone)?,
        (true, false) => {
            let item = |item: Option<String>| {
                item.map_or(Some(ScalarValue::Null), |item| text(ty.kind, &item, zone))
            };
            text_items(str::from_utf8(bytes).ok()?)?
                .into_iter()
                .map(item)
                .collect::<Option<_>>()?
        }
    };
    let scales = items.iter().map(|item| {
        if let ScalarValue::Decimal128(Some(_), _, scale) = item {
            *scale
        } else {
            0
        }
    });
    let item_type = match ty.kind {
        ValueKind::Numeric => DataType::Decimal128(38, scales.max().unwrap_or(0)),
        kind => kind.arrow(),
    };
    let items: Vec<_> = items
        .iter()
        .map(|item| item.cast_to(&item_type).ok())
        .collect::<Option<_>>()?;
    Some(ScalarValue::List(ScalarValue::new_list_nullable(
        &items, &item_type,
    )))
}

fn timestamp(kind: ValueKind, micros: i64) -> ScalarValue {
    ScalarValue::TimestampMicrosecond(
        Some(micros),
        (kind == ValueKind::TimestampTz).then(|| "UTC".into()),
    )
}

fn binary(oid: u32, kind: ValueKind, bytes: &[u8]) -> Option<ScalarValue> {
    let (short, word, long) = (
        bytes.try_into().ok().map(i16::from_be_bytes),
        bytes.try_into().ok().map(i32::from_be_bytes),
        bytes.try_into().ok().map(i64::from_be_bytes),
    );
    Some(match (kind, Type::from_oid(oid)) {
        (ValueKind::Bool, _) => (<[u8; 1]>::try_from(bytes).ok()? != [0]).into(),
        (ValueKind::Int2, _) => i64::from(short?).into(),
        (ValueKind::Int4, _) => i64::from(word?).into(),
        (ValueKind::Int8, _) => long?.into(),
        (ValueKind::Float4, _) => f32::from_bits(word? as u32).into(),
        (ValueKind::Float8, _) => f64::from_bits(long? as u64).into(),
        (ValueKind::Numeric, _) => numeric::parse(&numeric::to_text(bytes)?)?,
        (ValueKind::Bytes, _) => ScalarValue::Binary(Some(bytes.to_vec())),
        (ValueKind::Date, _) => ScalarValue::Date32(Some(word?.checked_add(EPOCH_DAYS)?)),
        (ValueKind::Time, _) => ScalarValue::Time64Microsecond(Some(long?)),
        (ValueKind::Timestamp | ValueKind::TimestampTz, _) => {
            timestamp(kind, long?.checked_add(EPOCH_MICROS)?)
        }
        (ValueKind::Interval, _) => {
            let mut parts = &<[u8; 16]>::try_from(bytes).ok()?[..];
            let (micros, days, months) = (parts.get_i64(), parts.get_i32(), parts.get_i32());
            ScalarValue::new_interval_mdn(months, days, micros.checked_mul(1000)?)
        }
        (_, Some(Type::UUID)) => {
            let hex = format!("{:032x}", u128::from_be_bytes(bytes.try_into().ok()?));
            [
                &hex[..8],
                &hex[8..12],
                &hex[12..16],
                &hex[16..20],
                &hex[20..],
            ]
            .join("-")
            .into()
        }
        // It starts with a version.
        (_, Some(Type::JSONB)) => str::from_utf8(bytes.strip_prefix(&[1])?).ok()?.into(),
        (
            _,
            Some(Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::JSON),
        ) => str::from_utf8(bytes).ok()?.into(),
        _ => return None,
    })
}

fn text(kind: ValueKind, whole: &str, zone: Zone) -> Option<ScalarValue> {
    let text = whole.trim();
    Some(match kind {
        ValueKind::Text | ValueKind::Json => whole.into(),
        ValueKind::Float4 => text.parse::<f32>().ok()?.into(),
        ValueKind::Float8 => text.parse::<f64>().ok()?.into(),
        ValueKind::Numeric => numeric::parse(text)?,
        ValueKind::Bytes => ScalarValue::Binary(Some(match whole.strip_prefix("\\x") {
            Some(hex) => (0..hex.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok())
                .collect::<Option<_>>()?,
            None => (!whole.contains('\\')).then(|| whole.into())?,
        })),
        _ => {
            let texts = ScalarValue::from(text).to_array().ok()?;
            ScalarValue::try_from_array(&cast_time(&texts, &kind.arrow(), zone, false).ok()?, 0)
                .ok()?
        }
    })
}

/// Of an array of at most one dimension.
fn binary_items(mut bytes: &[u8], zone: Zone) -> Option<Vec<ScalarValue>> {
    let mut next = || bytes.try_get_u32().ok();
    let (dimensions, _has_nulls, oid) = (next()?, next()?, next()?);
    let count = match dimensions {
        0 => 0,
        1 => (next()?, next()?).0,
        _ => return None,
    };
    PgType::of_oid(oid).filter(|ty| !ty.is_array)?;
    let item = |_| match usize::try_from(bytes.try_get_i32().ok()?) {
        Ok(len) => decode(oid, Some(bytes.split_off(..len)?), true, zone),
        Err(_) => Some(ScalarValue::Null),
    };
    (0..count).map(item).collect()
}

fn text_items(text: &str) -> Option<Vec<Option<String>>> {
    let inner = text.trim().strip_prefix('{')?.strip_suffix('}')?.trim();
    let (mut items, mut item, mut is_quoted, mut was_quoted) =
        (Vec::new(), String::new(), false, false);
    let mut characters = inner.chars().chain((!inner.is_empty()).then_some(','));
    while let Some(next) = characters.next() {
        match next {
            '\\' => item.push(characters.next()?),
            '"' => (is_quoted, was_quoted) = (!is_quoted, true),
            _ if is_quoted => item.push(next),
            '{' | '}' => return None,
            ',' => {
                let (item, is_exact) = (std::mem::take(&mut item), std::mem::take(&mut was_quoted));
                let item = if is_exact { &item } else { item.trim_end() };
                items.push(
                    (is_exact || !item.eq_ignore_ascii_case("null")).then(|| item.to_owned()),
                );
            }
            _ if next.is_whitespace() && (item.is_empty() || was_quoted) => {}
            _ => item.push(next),
        }
    }
    (!is_quoted && item.is_empty()).then_some(items)
}
