//! Gathers cells into an array of a given type.

use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayBuilder, ArrayRef, BooleanBuilder, Decimal128Builder, Float64Builder, Int64Builder,
    StringViewBuilder,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, plan_err};
use manylane_common::datetime::{DateTime, NANOS_PER_SECOND};
use manylane_common::types::{is_text, per_second};

use super::datetime::{read_datetime, time_of_day};
use super::digits::{Decimal, Fit};
use super::lookalike::Amount;
use super::number::DecimalMark;
use super::plain::with_digits;
use super::{boolean, is_null_word, number, plain};

/// How a column's numbers and dates are spelled.
#[derive(Clone, Debug, Default)]
pub(crate) struct CellFormat {
    pub mark: DecimalMark,
    /// If this is not known, a date with two readings has none.
    pub day_first: Option<bool>,
    /// Tried before the usual spellings.
    pub date_formats: Vec<String>,
    /// Whether the user has given the type. Then it may round, and takes amounts.
    pub is_given: bool,
    /// Whether a number that a `DOUBLE` would change does not fit one. Inference may have ruled that out already.
    pub checks_doubles: bool,
}

impl CellFormat {
    fn number(&self, cell: &str, plain: &mut String) -> Option<Decimal> {
        if number::read(cell, self.mark, plain).is_some() {
            return Decimal::of(plain);
        }
        let amount = Amount::of(cell).filter(|_| self.is_given)?;
        let number =
            number::read(&amount.number, self.mark, plain).and_then(|_| Decimal::of(plain))?;
        Some(if amount.is_percent {
            number.percent()
        } else {
            number
        })
    }
}

pub(crate) struct ColumnBuilder {
    values: TypedBuilder,
    ty: DataType,
    cell_format: CellFormat,
    plain: String,
}

enum TypedBuilder {
    Text(StringViewBuilder),
    Booleans(BooleanBuilder),
    Integers(Int64Builder, RangeInclusive<i64>),
    /// With their scale.
    Decimals(Decimal128Builder, RangeInclusive<i128>, usize),
    Floats(Float64Builder),
    Dates(Int64Builder),
    /// With the ticks in a second.
    Timestamps(Int64Builder, i64),
    Times(Int64Builder),
}

impl ColumnBuilder {
    pub(crate) fn new(ty: &DataType, cell_format: CellFormat) -> Result<Self> {
        let integers = || Int64Builder::with_capacity(0);
        let decimals = |range, scale| {
            TypedBuilder::Decimals(Decimal128Builder::with_capacity(0), range, scale)
        };
        let bits = 8 * ty.primitive_width().unwrap_or(0);
        let values = match *ty {
            _ if is_text(ty) => TypedBuilder::Text(StringViewBuilder::with_capacity(0)),
            DataType::Boolean => TypedBuilder::Booleans(BooleanBuilder::with_capacity(0)),
            DataType::UInt64 => decimals(0..=u64::MAX.into(), 0),
            _ if ty.is_unsigned_integer() => {
                TypedBuilder::Integers(integers(), 0..=(1 << bits) - 1)
            }
            _ if ty.is_integer() => {
                let least = i64::MIN >> (64 - bits);
                TypedBuilder::Integers(integers(), least..=!least)
            }
            DataType::Decimal128(digits, scale @ 0..) => {
                let most = 10_i128.pow(digits.into()) - 1;
                decimals(-most..=most, scale as usize)
            }
            _ if ty.is_floating() => TypedBuilder::Floats(Float64Builder::with_capacity(0)),
            DataType::Date32 => TypedBuilder::Dates(integers()),
            DataType::Timestamp(unit, _) => {
                TypedBuilder::Timestamps(integers(), per_second(unit) as i64)
            }
            DataType::Time64(unit) if per_second(unit) == NANOS_PER_SECOND.into() => {
                TypedBuilder::Times(integers())
            }
            _ => {
                return plan_err!("text cannot be read as {ty}; read it as VARCHAR, and CAST that");
            }
        };
        Ok(Self {
            values,
            ty: ty.clone(),
            cell_format,
            plain: String::new(),
        })
    }

    pub(crate) fn push_null(&mut self) {
        match &mut self.values {
            TypedBuilder::Text(values) => values.append_null(),
            TypedBuilder::Booleans(values) => values.append_null(),
            TypedBuilder::Decimals(values, ..) => values.append_null(),
            TypedBuilder::Floats(values) => values.append_null(),
            TypedBuilder::Integers(values, _)
            | TypedBuilder::Dates(values)
            | TypedBuilder::Timestamps(values, _)
            | TypedBuilder::Times(values) => values.append_null(),
        }
    }

    /// Returns whether `cell` is of the column's type.
    #[must_use]
    pub(crate) fn push(&mut self, cell: &str) -> bool {
        self.push_within(cell, cell.as_bytes())
    }

    /// The same, but faster. `rest` is the text from the cell's start on.
    #[inline(always)]
    #[must_use]
    pub(crate) fn push_within(&mut self, cell: &str, rest: &[u8]) -> bool {
        match &mut self.values {
            TypedBuilder::Integers(values, range)
                if let Some(value) = with_digits(cell, rest, |digits| digits.integer())
                    .filter(|value| range.contains(value)) =>
            {
                values.append_value(value);
            }
            TypedBuilder::Floats(values)
                if self.cell_format.mark == DecimalMark::Point
                    && !self.cell_format.checks_doubles
                    && let Some(value) = plain::float(cell, rest) =>
            {
                values.append_value(value);
            }
            TypedBuilder::Text(values) => values.append_value(cell),
            _ => return self.push_any(cell.trim_ascii()).is_some(),
        }
        true
    }

    fn push_any(&mut self, cell: &str) -> Option<()> {
        if cell.is_empty() || is_null_word(cell) {
            self.push_null();
            return Some(());
        }
        let (cell_format, plain) = (&self.cell_format, &mut self.plain);
        let datetime = || {
            let formatted = |format: &String| DateTime::with_format(cell, format);
            (cell_format.date_formats.iter().find_map(formatted)).or_else(|| read_datetime(cell))
        };
        match &mut self.values {
            TypedBuilder::Text(values) => values.append_value(cell),
            TypedBuilder::Booleans(values) => values.append_value(match cell {
                "0" | "1" => cell == "1",
                _ => boolean(cell)?,
            }),
            TypedBuilder::Integers(values, range) => {
                let (value, is_whole) = cell_format.number(cell, plain)?.scaled(0)?;
                let value = value.try_into().ok().filter(|value| range.contains(value));
                values.append_value(value.filter(|_| is_whole)?);
            }
            TypedBuilder::Decimals(values, range, scale) => {
                let (value, is_exact) = cell_format.number(cell, plain)?.scaled(*scale)?;
                let fits = range.contains(&value) && (is_exact || cell_format.is_given);
                values.append_value(fits.then_some(value)?);
            }
            TypedBuilder::Floats(_)
                if cell_format.checks_doubles && Fit::of(cell, cell.as_bytes()) == Fit::Lost =>
            {
                return None;
            }
            TypedBuilder::Floats(values) => {
                let direct = (cell_format.mark == DecimalMark::Point)
                    .then(|| plain::float(cell, cell.as_bytes()));
                let spelled = || match number::read(cell, cell_format.mark, plain) {
                    Some(_) => plain.parse().ok().filter(|value: &f64| value.is_finite()),
                    None => cell_format.number(cell, plain)?.double(),
                };
                let value = direct.flatten().or_else(spelled);
                values.append_value(value.or_else(|| number::special(cell))?);
            }
            TypedBuilder::Dates(values) => {
                let datetime = datetime().filter(|datetime| datetime.nanos.unwrap_or(0) == 0)?;
                values.append_value(datetime.day(cell_format.day_first)?.into());
            }
            TypedBuilder::Timestamps(values, per_second) => {
                let is_cut =
                    |it: &DateTime| it.nanos.unwrap_or(0) % (NANOS_PER_SECOND / *per_second) != 0;
                let datetime = datetime().filter(|it| cell_format.is_given || !is_cut(it));
                values.append_value(datetime?.ticks(cell_format.day_first, *per_second)?);
            }
            TypedBuilder::Times(values) => {
                let with_seconds = || time_of_day(&format!("{cell}:00"));
                values.append_value(time_of_day(cell).or_else(with_seconds)?);
            }
        }
        Some(())
    }

    pub(crate) fn data_type(&self) -> &DataType {
        &self.ty
    }

    /// The cells since the last call.
    pub(crate) fn finish(&mut self) -> Result<ArrayRef> {
        let values: ArrayRef = match &mut self.values {
            TypedBuilder::Text(values) => ArrayBuilder::finish(values),
            TypedBuilder::Booleans(values) => ArrayBuilder::finish(values),
            TypedBuilder::Floats(values) => ArrayBuilder::finish(values),
            TypedBuilder::Decimals(values, _, scale) => {
                Arc::new(values.finish().with_precision_and_scale(38, *scale as i8)?)
            }
            TypedBuilder::Integers(values, _)
            | TypedBuilder::Dates(values)
            | TypedBuilder::Timestamps(values, _)
            | TypedBuilder::Times(values) => ArrayBuilder::finish(values),
        };
        Ok(cast(&values, &self.ty)?)
    }
}
