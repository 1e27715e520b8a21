//! Writes a batch's rows as `DataRow` messages, in PostgreSQL's text or binary forms.

use std::fmt::{Display, LowerExp, Write};
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use chrono::{Datelike, NaiveDate};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, RecordBatch};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{
    DataType, Date32Type, Float32Type, Float64Type, Int64Type, IntervalMonthDayNanoType,
    Time64MicrosecondType, TimeUnit, TimestampMicrosecondType,
};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use manylane::time::{Zone, cast_time, format_timestamp, write_interval};

use super::{EPOCH_DAYS, EPOCH_MICROS, PgType, ValueKind, numeric};

/// The columns of one batch, each in the one Arrow type that its kind is written from.
pub(crate) struct RowEncoder {
    columns: Vec<EncodedColumn>,
    zone: Zone,
}

struct EncodedColumn {
    kind: ValueKind,
    is_binary: bool,
    /// For arrays, a `LargeList` whose items are the values.
    lists: Option<ArrayRef>,
    values: ArrayRef,
}

fn cast(array: &ArrayRef, ty: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(
        array,
        ty,
        &CastOptions {
            safe: false,
            ..Default::default()
        },
    )?)
}

fn plain(array: &ArrayRef, kind: ValueKind) -> Result<ArrayRef> {
    match (kind, array.data_type()) {
        (_, DataType::Dictionary(_, values)) => plain(&cast(array, values)?, kind),
        (ValueKind::Json, ty) if ty.is_nested() => {
            let lines = manylane::json_lines(&RecordBatch::try_from_iter([("", array.clone())])?)?;
            let lines = String::from_utf8_lossy(&lines);
            let values = lines
                .lines()
                .enumerate()
                .map(|(row, line)| line.get(4..line.len() - 1).filter(|_| array.is_valid(row)));
            Ok(Arc::new(values.collect::<LargeStringArray>()))
        }
        (ValueKind::Numeric | ValueKind::Text | ValueKind::Json, _) => {
            cast(array, &DataType::LargeUtf8)
        }
        (ValueKind::Bytes, _) => cast(array, &DataType::LargeBinary),
        // Arrow would round a time before 1970 upwards.
        (
            ValueKind::Timestamp | ValueKind::TimestampTz,
            DataType::Timestamp(TimeUnit::Nanosecond, _),
        ) => {
            let nanos = cast(array, &DataType::Int64)?;
            Ok(Arc::new(
                nanos
                    .as_primitive::<Int64Type>()
                    .unary::<_, TimestampMicrosecondType>(|n| n.div_euclid(1000)),
            ))
        }
        // Arrow would leave the days of a difference in its hours.
        (ValueKind::Interval, _) => cast_time(array, &kind.arrow(), Zone::UTC, false),
        _ => cast(array, &kind.arrow()),
    }
}

impl RowEncoder {
    /// Each column comes with its type, and whether it is to be binary.
    pub(crate) fn new(
        batch: &RecordBatch,
        forms: impl Iterator<Item = (PgType, bool)>,
        zone: Zone,
    ) -> Result<Self> {
        let column = |(array, (PgType { kind, is_array }, is_binary)): (&ArrayRef, _)| {
            let item = match array.data_type() {
                DataType::List(item)
                | DataType::LargeList(item)
                | DataType::FixedSizeList(item, _) => item.data_type(),
                other => other,
            };
            let lists = is_array
                .then(|| cast(array, &DataType::new_large_list(item.clone(), true)))
                .transpose()?;
            // A slice of a list has the items of all rows.
            let values =
                lists
                    .as_ref()
                    .map(|lists| lists.as_list::<i64>())
                    .map_or(array.clone(), |lists| {
                        let [start, end] =
                            [0, lists.len()].map(|row| lists.value_offsets()[row] as usize);
                        lists.values().slice(start, end - start)
                    });
            Ok(EncodedColumn {
                kind,
                is_binary,
                values: plain(&values, kind)?,
                lists,
            })
        };
        Ok(Self {
            columns: batch
                .columns()
                .iter()
                .zip(forms)
                .map(column)
                .collect::<Result<_>>()?,
            zone,
        })
    }

    /// Writes all of the message, or nothing.
    pub(crate) fn write(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        let start = out.len();
        out.put_u8(b'D');
        let written = with_length(out, 4, |out| {
            out.put_u16(self.columns.len() as u16);
            self.columns
                .iter()
                .try_for_each(|column| match &column.lists {
                    Some(lists) => field(lists.is_valid(row), out, |out| {
                        column.array(lists, row, self.zone, out)
                    }),
                    None => field(column.values.is_valid(row), out, |out| {
                        column.value(row, self.zone, out)
                    }),
                })
        });
        written.inspect_err(|_| out.truncate(start))
    }
}

/// Writes the length of what `write` writes, and so many bytes `more`, before it.
fn with_length(
    out: &mut BytesMut,
    more: usize,
    write: impl FnOnce(&mut BytesMut) -> Result<()>,
) -> Result<()> {
    let start = out.len();
    out.put_i32(0);
    write(out)?;
    let Ok(len) = i32::try_from(out.len() - start - 4 + more) else {
        return exec_err!("a row is larger than the 2 GB that the protocol can carry");
    };
    out[start..start + 4].copy_from_slice(&len.to_be_bytes());
    Ok(())
}

fn field(
    is_valid: bool,
    out: &mut BytesMut,
    write: impl FnOnce(&mut BytesMut) -> Result<()>,
) -> Result<()> {
    if is_valid {
        return with_length(out, 0, write);
    }
    out.put_i32(-1);
    Ok(())
}

impl EncodedColumn {
    fn array(&self, lists: &ArrayRef, row: usize, zone: Zone, out: &mut BytesMut) -> Result<()> {
        let offsets = lists.as_list::<i64>().value_offsets();
        let mut items =
            (offsets[row] - offsets[0]) as usize..(offsets[row + 1] - offsets[0]) as usize;
        if self.is_binary {
            out.put_i32((!items.is_empty()).into());
            out.put_i32(items.clone().any(|at| self.values.is_null(at)).into());
            out.put_u32(
                PgType {
                    kind: self.kind,
                    is_array: false,
                }
                .oid(),
            );
            if !items.is_empty() {
                [items.len() as i32, 1]
                    .into_iter()
                    .for_each(|bound| out.put_i32(bound));
            }
            return items.try_for_each(|at| {
                field(self.values.is_valid(at), out, |out| {
                    self.value(at, zone, out)
                })
            });
        }
        let (mut item, first) = (BytesMut::new(), items.start);
        out.put_u8(b'{');
        for at in items {
            out.put_bytes(b',', usize::from(at > first));
            if self.values.is_null(at) {
                out.put_slice(b"NULL");
                continue;
            }
            item.clear();
            self.value(at, zone, &mut item)?;
            let is_special = |byte: &u8| b"{},\"\\ \t\n\r\x0b\x0c".contains(byte);
            let quotes = usize::from(
                item.is_empty()
                    || item.eq_ignore_ascii_case(b"null")
                    || item.iter().any(is_special),
            );
            out.put_bytes(b'"', quotes);
            for &byte in item.iter() {
                out.put_bytes(b'\\', usize::from(matches!(byte, b'"' | b'\\')));
                out.put_u8(byte);
            }
            out.put_bytes(b'"', quotes);
        }
        out.put_u8(b'}');
        Ok(())
    }

    fn value(&self, row: usize, zone: Zone, out: &mut BytesMut) -> Result<()> {
        let written = match self.is_binary {
            true => self.binary(row, out),
            false => self.text(row, zone, out),
        };
        written.ok_or_else(|| {
            exec_datafusion_err!(
                "a value is out of range for {}",
                PgType {
                    kind: self.kind,
                    is_array: false
                }
                .name()
            )
        })
    }

    fn binary(&self, row: usize, out: &mut BytesMut) -> Option<()> {
        let values = &self.values;
        let integer = || values.as_primitive::<Int64Type>().value(row);
        match self.kind {
            ValueKind::Bool => out.put_u8(values.as_boolean().value(row).into()),
            ValueKind::Int2 => out.put_i16(integer().try_into().ok()?),
            ValueKind::Int4 => out.put_i32(integer().try_into().ok()?),
            ValueKind::Int8 => out.put_i64(integer()),
            ValueKind::Float4 => out.put_f32(values.as_primitive::<Float32Type>().value(row)),
            ValueKind::Float8 => out.put_f64(values.as_primitive::<Float64Type>().value(row)),
            ValueKind::Numeric => numeric::to_binary(values.as_string::<i64>().value(row), out)?,
            ValueKind::Text | ValueKind::Json => {
                out.put_slice(values.as_string::<i64>().value(row).as_bytes())
            }
            ValueKind::Bytes => out.put_slice(values.as_binary::<i64>().value(row)),
            ValueKind::Date => out.put_i32(
                values
                    .as_primitive::<Date32Type>()
                    .value(row)
                    .checked_sub(EPOCH_DAYS)?,
            ),
            ValueKind::Time => {
                out.put_i64(values.as_primitive::<Time64MicrosecondType>().value(row))
            }
            ValueKind::Timestamp | ValueKind::TimestampTz => {
                out.put_i64(
                    values
                        .as_primitive::<TimestampMicrosecondType>()
                        .value(row)
                        .checked_sub(EPOCH_MICROS)?,
                );
            }
            ValueKind::Interval => {
                let interval = values.as_primitive::<IntervalMonthDayNanoType>().value(row);
                out.put_i64(interval.nanoseconds / 1000);
                out.put_i32(interval.days);
                out.put_i32(interval.months);
            }
        }
        Some(())
    }

    fn text(&self, row: usize, zone: Zone, out: &mut BytesMut) -> Option<()> {
        let values = &self.values;
        match self.kind {
            ValueKind::Bool => out.write_char(if values.as_boolean().value(row) {
                't'
            } else {
                'f'
            }),
            ValueKind::Int2 | ValueKind::Int4 | ValueKind::Int8 => {
                write!(out, "{}", values.as_primitive::<Int64Type>().value(row))
            }
            ValueKind::Float4 => float(values.as_primitive::<Float32Type>().value(row), 1e6, out),
            ValueKind::Float8 => float(values.as_primitive::<Float64Type>().value(row), 1e15, out),
            ValueKind::Numeric | ValueKind::Text | ValueKind::Json => {
                out.write_str(values.as_string::<i64>().value(row))
            }
            ValueKind::Bytes => {
                out.put_slice(b"\\x");
                values
                    .as_binary::<i64>()
                    .value(row)
                    .iter()
                    .try_for_each(|byte| write!(out, "{byte:02x}"))
            }
            ValueKind::Date => {
                let date =
                    NaiveDate::from_epoch_days(values.as_primitive::<Date32Type>().value(row))?;
                day(date, out).and_then(|()| era(date, out))
            }
            ValueKind::Time => clock(
                values
                    .as_primitive::<Time64MicrosecondType>()
                    .value(row)
                    .try_into()
                    .ok()?,
                out,
            ),
            ValueKind::Timestamp | ValueKind::TimestampTz => {
                let micros = values.as_primitive::<TimestampMicrosecondType>().value(row);
                let zone = (self.kind == ValueKind::TimestampTz).then_some(zone);
                out.write_str(&format_timestamp(i128::from(micros) * 1000, zone).ok()?)
            }
            ValueKind::Interval => {
                let mut value = values.as_primitive::<IntervalMonthDayNanoType>().value(row);
                value.nanoseconds -= value.nanoseconds % 1000;
                let mut text = String::new();
                write_interval(value, &mut text);
                out.write_str(&text)
            }
        }
        .ok()
    }
}

/// The shortest text that reads back the same, with an exponent from `large` on.
fn float<T: Display + LowerExp + Into<f64> + Copy>(
    value: T,
    large: f64,
    out: &mut BytesMut,
) -> std::fmt::Result {
    match value.into() {
        f64::INFINITY => out.write_str("Infinity"),
        f64::NEG_INFINITY => out.write_str("-Infinity"),
        wide if wide == 0.0 || wide.is_nan() || (1e-4..large).contains(&wide.abs()) => {
            write!(out, "{value}")
        }
        _ => {
            let text = format!("{value:e}");
            let (digits, exponent) = text.split_once('e').ok_or(std::fmt::Error)?;
            write!(
                out,
                "{digits}e{:+03}",
                exponent.parse::<i32>().map_err(|_| std::fmt::Error)?
            )
        }
    }
}

fn day(date: NaiveDate, out: &mut BytesMut) -> std::fmt::Result {
    write!(
        out,
        "{:04}-{:02}-{:02}",
        date.year_ce().1,
        date.month(),
        date.day()
    )
}

fn era(date: NaiveDate, out: &mut BytesMut) -> std::fmt::Result {
    out.write_str(if date.year_ce().0 { "" } else { " BC" })
}

fn clock(micros: u64, out: &mut BytesMut) -> std::fmt::Result {
    let seconds = micros / 1_000_000;
    write!(
        out,
        "{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )?;
    match micros % 1_000_000 {
        0 => Ok(()),
        part => write!(out, ".{}", format!("{part:06}").trim_end_matches('0')),
    }
}
