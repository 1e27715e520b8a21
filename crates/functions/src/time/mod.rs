//! Dates, times, timestamps and intervals, with PostgreSQL's answers.
//!
//! A timestamp whose type has a zone is an *instant*. Which zone the type names has no effect: the day or the hour of an
//! instant is that in the zone of the call's settings, or in UTC. A timestamp without a zone is a *local time*. Arrow's
//! `Duration`, which is the difference of two timestamps, stands for an interval of whole days and the rest.
//!
//! | Module | Job |
//! |---|---|
//! | `function`, `signature` | The scalar functions as DataFusion sees them, and their types |
//! | `values`, `calendar`, `zone` | Arrays of any unit as nanoseconds; days and months; offsets from UTC |
//! | `cast`, `text`, `interval_text` | Casts, and the forms as text |
//! | `arithmetic`, `aggregate` | Operators, and the aggregates of intervals |
//! | `fields`, `build` | `date_part`, `date_trunc` and `date_bin`; `make_date` and its like |
//! | `pattern` | The patterns of `to_char`, `to_date` and `to_timestamp` |
//! | `preimage` | Turns a comparison of a function into a range of its column, which a scan can prune by |

mod aggregate;
mod arithmetic;
mod build;
mod calendar;
mod cast;
mod fields;
mod function;
mod interval_text;
mod pattern;
mod preimage;
mod signature;
mod text;
mod values;
mod zone;

use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};

pub use aggregate::IntervalAggregate;
pub use arithmetic::{add_interval, interval_span};
pub use cast::{cast_scalar, cast_time, is_time_cast, rounds};
pub use fields::Field;
pub use function::TimeFunction;
pub use interval_text::{parse_interval, write_interval};
pub use text::{format_timestamp, parse_timestamp};
pub use values::{exact_scalar, scalar_nanos, tick};
pub use zone::Zone;

/// The zone in the type of a `TIMESTAMPTZ`, as in those that files give.
pub const UTC: &str = "+00:00";
/// The type `TIMESTAMP`.
pub const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
/// The type `INTERVAL`.
pub const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

/// The type `TIMESTAMPTZ`.
pub fn timestamptz() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into()))
}

/// Whether `ty` is a timestamp with a zone.
pub fn is_instant(ty: &DataType) -> bool {
    matches!(ty, DataType::Timestamp(_, Some(_)))
}

/// Whether SQL calls `ty` an interval.
pub fn is_interval(ty: &DataType) -> bool {
    matches!(ty, DataType::Interval(_) | DataType::Duration(_))
}

/// Whether `ty` is a date.
pub fn is_date(ty: &DataType) -> bool {
    matches!(ty, DataType::Date32 | DataType::Date64)
}

/// Whether `ty` is a date or a timestamp.
pub fn is_dated(ty: &DataType) -> bool {
    is_date(ty) || matches!(ty, DataType::Timestamp(..))
}

/// Whether `ty` is a time of day.
pub fn is_time_of_day(ty: &DataType) -> bool {
    matches!(ty, DataType::Time32(_) | DataType::Time64(_))
}

/// The type of the values of `ty`, if that is a dictionary, or else itself.
pub fn decoded(ty: &DataType) -> &DataType {
    match ty {
        DataType::Dictionary(_, values) => values,
        ty => ty,
    }
}
