//! Reads and writes arrays of any temporal type as nanoseconds, and the arguments of a call.

use std::rc::Rc;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, Int64Builder, IntervalMonthDayNanoArray, StringViewArray,
    StringViewBuilder,
};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Int64Type, IntervalMonthDayNano};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err};
use datafusion::logical_expr::ColumnarValue;
use manylane_common::types::{per_second, sql_type};

use super::calendar::{DAY, SECOND, floor_divide, out_of_range};
use super::{INTERVAL, Zone};

/// The nanoseconds that one step of a date, a time, a timestamp or a duration stands for.
pub fn tick(ty: &DataType) -> i128 {
    use DataType as T;
    match ty {
        T::Date32 => DAY,
        T::Date64 => SECOND / 1000,
        T::Timestamp(unit, _) | T::Time32(unit) | T::Time64(unit) | T::Duration(unit) => {
            SECOND / per_second(*unit)
        }
        _ => 1,
    }
}

/// Arrow's cast, which fails on a value that does not fit.
pub(super) fn arrow_cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    let options = CastOptions {
        safe: false,
        ..Default::default()
    };
    Ok(cast_with_options(array, to, &options)?)
}

fn is_narrow(ty: &DataType) -> bool {
    matches!(ty, DataType::Date32 | DataType::Time32(_))
}

/// Each value of `array` in nanoseconds since 1970, or since midnight.
pub(super) fn nanos(array: &dyn Array) -> Result<impl Iterator<Item = Option<i128>> + use<>> {
    let (ty, tick) = (array.data_type(), tick(array.data_type()));
    let ticks = match is_narrow(ty) {
        true => arrow_cast(&arrow_cast(array, &DataType::Int32)?, &DataType::Int64)?,
        false => arrow_cast(array, &DataType::Int64)?,
    };
    let ticks = ticks.as_primitive::<Int64Type>().clone();
    Ok((0..ticks.len())
        .map(move |row| (ticks.is_valid(row)).then(|| i128::from(ticks.value(row)) * tick)))
}

/// An array of the type `ty`, with each time rounded down. One that fails or does not fit is NULL if `is_safe`.
pub(super) fn from_nanos(
    times: impl Iterator<Item = Option<Result<i128>>>,
    ty: &DataType,
    is_safe: bool,
) -> Result<ArrayRef> {
    let (tick, is_narrow) = (tick(ty), is_narrow(ty));
    let count = |time: Result<i128>| {
        (i64::try_from(floor_divide(time?, tick)).ok())
            .filter(|&ticks| !is_narrow || i32::try_from(ticks).is_ok())
            .ok_or_else(|| out_of_range(&sql_type(ty).to_lowercase()))
    };
    let mut ticks = Int64Builder::with_capacity(times.size_hint().0);
    for time in times {
        ticks.append_option(match time.map(count) {
            Some(Err(_)) if is_safe => None,
            count => count.transpose()?,
        });
    }
    let ticks: Int64Array = ticks.finish();
    match is_narrow {
        true => arrow_cast(&arrow_cast(&ticks, &DataType::Int32)?, ty),
        false => arrow_cast(&ticks, ty),
    }
}

/// The nanoseconds of a date, a time, a timestamp or a duration other than NULL.
pub fn scalar_nanos(value: &ScalarValue) -> Option<i128> {
    let ty = value.data_type();
    if !ty.is_temporal() || matches!(ty, DataType::Interval(_)) {
        return None;
    }
    nanos(&value.to_array().ok()?).ok()?.next()?
}

/// The value of the type `ty` that is exactly `time`, if there is one.
pub fn exact_scalar(time: i128, ty: &DataType) -> Option<ScalarValue> {
    let array = from_nanos(std::iter::once(Some(Ok(time))), ty, false).ok()?;
    (ScalarValue::try_from_array(&array, 0).ok()).filter(|_| time % tick(ty) == 0)
}

/// An interval of these parts, if each fits.
pub(super) fn interval(months: i128, days: i128, nanos: i128) -> Result<IntervalMonthDayNano> {
    match (months.try_into(), days.try_into(), nanos.try_into()) {
        (Ok(months), Ok(days), Ok(nanos)) => Ok(IntervalMonthDayNano::new(months, days, nanos)),
        _ => Err(out_of_range("interval")),
    }
}

/// The months, days and nanoseconds of `value`.
pub(super) fn parts(value: IntervalMonthDayNano) -> [i128; 3] {
    [
        value.months.into(),
        value.days.into(),
        value.nanoseconds.into(),
    ]
}

/// An array of intervals, durations or times of day as intervals.
pub(super) fn intervals(array: &dyn Array) -> Result<IntervalMonthDayNanoArray> {
    match array.data_type() {
        DataType::Interval(_) | DataType::Null => {
            Ok(arrow_cast(array, &INTERVAL)?.as_primitive().clone())
        }
        _ => (nanos(array)?.map(|span| span.map(|span| interval(0, span / DAY, span % DAY))))
            .map(Option::transpose)
            .collect(),
    }
}

pub(super) fn texts(array: &dyn Array) -> Result<StringViewArray> {
    let views = arrow_cast(array, &DataType::Utf8View)?;
    Ok(views.as_string_view().clone())
}

/// An array of the text that `write` gives for each value.
pub(super) fn write_all<T>(
    values: impl Iterator<Item = Option<T>>,
    mut write: impl FnMut(T, &mut String) -> Result<()>,
) -> Result<ArrayRef> {
    let (mut all, mut text) = (StringViewBuilder::new(), String::new());
    for value in values {
        text.clear();
        let written = value.map(|value| write(value, &mut text)).transpose()?;
        all.append_option(written.map(|()| &text));
    }
    Ok(Arc::new(all.finish()))
}

/// The arguments of a call, and what it is to give.
pub(super) struct Call<'a> {
    pub arguments: &'a [ColumnarValue],
    pub rows: usize,
    /// The session's.
    pub zone: Zone,
    pub returns: &'a DataType,
}

impl Call<'_> {
    pub(super) fn argument(&self, place: usize) -> Result<&ColumnarValue> {
        (self.arguments.get(place)).ok_or_else(|| exec_datafusion_err!("an argument is missing"))
    }

    pub(super) fn array(&self, place: usize) -> Result<ArrayRef> {
        self.argument(place)?.to_array(self.rows)
    }

    /// An argument that must be the same text in each row. Absent if it is NULL.
    pub(super) fn constant(&self, place: usize, what: &str) -> Result<Option<&str>> {
        match self.argument(place)? {
            ColumnarValue::Scalar(value) => Ok(value.try_as_str().flatten()),
            ColumnarValue::Array(_) => exec_err!("{what} must be text in quotes"),
        }
    }

    /// What `parse` makes of each row's text. It runs once for each run of equal rows.
    pub(super) fn parsed<T>(
        &self,
        place: usize,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Vec<Option<Rc<T>>>> {
        if let ColumnarValue::Scalar(value) = self.argument(place)? {
            let parsed = value.try_as_str().flatten().map(parse).transpose()?;
            return Ok(vec![parsed.map(Rc::new); self.rows]);
        }
        let (texts, mut last) = (texts(&self.array(place)?)?, (None, None));
        let row = |text| {
            if text != last.0 {
                last = (text, Option::map(text, &parse).transpose()?.map(Rc::new));
            }
            Ok(last.1.clone())
        };
        texts.iter().map(row).collect()
    }
}
