//! The scalar functions of times, as DataFusion sees them. None holds any state, so each can travel as its name.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::functions::datetime as stock;
use datafusion::logical_expr::preimage::PreimageResult;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use manylane_common::join;

use super::values::{Call, texts};
use super::{UTC, Zone, arithmetic, build, cast, fields, is_instant, pattern, preimage};

/// A scalar function of times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TimeFunction {
    /// `date_part` and `extract`.
    Part,
    /// `date_trunc`.
    Trunc,
    /// `date_bin`.
    Bin,
    /// `timezone(zone, time)`, which is `time AT TIME ZONE zone`.
    AtTimeZone,
    /// `now`.
    Now,
    /// `to_char`.
    ToChar,
    /// `to_date`.
    ToDate,
    /// `to_timestamp`.
    ToTimestamp,
    /// `make_date`.
    MakeDate,
    /// `make_time`.
    MakeTime,
    /// `to_char` for a pattern that is chrono's even without a `%`.
    Strftime,
    /// Casts its first argument to the type of its second.
    Cast,
    /// The same, with NULL for a value that cannot be cast.
    TryCast,
    /// The nanoseconds by which a time or an interval is compared, as a decimal.
    Key,
    /// Its first argument, the key of a `RANGE` frame, if Arrow can add each of the others to it.
    FrameKey,
    /// A date plus days, or a timestamp or a time of day plus an interval.
    Add,
    /// The same, minus.
    Subtract,
    /// An interval times a number.
    Multiply,
    /// An interval over a number.
    Divide,
}

impl TimeFunction {
    /// Those that SQL can name.
    pub const LISTED: [Self; 10] = [
        Self::Part,
        Self::Trunc,
        Self::Bin,
        Self::AtTimeZone,
        Self::Now,
        Self::ToChar,
        Self::ToDate,
        Self::ToTimestamp,
        Self::MakeDate,
        Self::MakeTime,
    ];
    /// Those that only plans call.
    pub const UNLISTED: [Self; 9] = [
        Self::Strftime,
        Self::Cast,
        Self::TryCast,
        Self::Key,
        Self::FrameKey,
        Self::Add,
        Self::Subtract,
        Self::Multiply,
        Self::Divide,
    ];

    /// The one that `function` is, if any.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// As DataFusion takes it.
    pub fn udf(self) -> Arc<ScalarUDF> {
        Arc::new(self.into())
    }

    /// A call of it.
    pub fn call(self, arguments: Vec<Expr>) -> Expr {
        ScalarUDF::from(self).call(arguments)
    }

    fn compute(self, call: &Call<'_>) -> Result<ArrayRef> {
        match self {
            Self::Part => fields::date_part(call),
            Self::Trunc => fields::date_trunc(call),
            Self::Bin => fields::date_bin(call),
            Self::AtTimeZone => cast::at_time_zone(call),
            Self::Now => exec_err!("now() cannot be used here"),
            Self::ToChar | Self::Strftime => pattern::to_char(call),
            Self::ToDate | Self::ToTimestamp => match call.arguments.len() {
                1 => build::convert(call),
                2 => pattern::from_pattern(call),
                _ => exec_err!(
                    "{} takes several patterns only if they have a %",
                    self.name()
                ),
            },
            Self::MakeDate => build::make_date(call),
            Self::MakeTime => build::make_time(call),
            Self::Cast | Self::TryCast => cast::cast_time(
                &call.array(0)?,
                call.returns,
                call.zone,
                self == Self::TryCast,
            ),
            Self::Key => arithmetic::key(call),
            Self::FrameKey => arithmetic::frame_key(call),
            Self::Add => arithmetic::add(call, 1),
            Self::Subtract => arithmetic::add(call, -1),
            Self::Multiply | Self::Divide => arithmetic::multiply(call, self == Self::Divide),
        }
    }

    /// Whether a call's patterns are chrono's. A column must not mix the two kinds.
    fn has_percent_patterns(self, arguments: &[ColumnarValue]) -> Result<bool> {
        let (Self::ToChar | Self::ToDate | Self::ToTimestamp, [_, patterns, ..]) =
            (self, arguments)
        else {
            return Ok(self == Self::Strftime);
        };
        let patterns = texts(&match patterns {
            ColumnarValue::Scalar(pattern) => pattern.to_array()?,
            ColumnarValue::Array(patterns) => patterns.clone(),
        })?;
        let has = |percent| {
            patterns
                .iter()
                .flatten()
                .any(|text| text.contains('%') == percent)
        };
        match (has(true), has(false)) {
            (true, true) => exec_err!(
                "either all patterns of {} must have a %, or none",
                self.name()
            ),
            (has_percent, _) => Ok(has_percent),
        }
    }

    /// Has DataFusion's function of the same name apply chrono's patterns, in the session's zone.
    fn delegate(self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let mut config = (*call.config_options).clone();
        let zone = config
            .execution
            .time_zone
            .get_or_insert_with(|| UTC.to_owned())
            .clone();
        if let ty @ DataType::Timestamp(unit, _) = call.args[0].data_type()
            && is_instant(&ty)
        {
            call.args[0] =
                call.args[0].cast_to(&DataType::Timestamp(unit, Some(zone.into())), None)?;
        }
        let function = match self {
            Self::ToDate => stock::to_date(),
            Self::ToTimestamp => stock::to_timestamp_micros(&config),
            _ => stock::to_char(),
        };
        let returns = call.return_type().clone();
        let result = function.inner().invoke_with_args(call);
        result
            .or_else(|error| match error.to_string().ends_with("Format error") {
                true => exec_err!(
                    "a pattern with a % is C's, and to_char cannot write this one for this type; %% is a percent sign"
                ),
                false => Err(error),
            })?
            .cast_to(&returns, None)
    }
}

impl ScalarUDFImpl for TimeFunction {
    fn name(&self) -> &str {
        match self {
            Self::Part => "date_part",
            Self::Trunc => "date_trunc",
            Self::Bin => "date_bin",
            Self::AtTimeZone => "timezone",
            Self::Now => "now",
            Self::ToChar => "to_char",
            Self::ToDate => "to_date",
            Self::ToTimestamp => "to_timestamp",
            Self::MakeDate => "make_date",
            Self::MakeTime => "make_time",
            Self::Strftime => "format_time",
            Self::Cast => "cast_time",
            Self::TryCast => "try_cast_time",
            Self::Key => "time_key",
            Self::FrameKey => "frame_key",
            Self::Add => "time_add",
            Self::Subtract => "time_subtract",
            Self::Multiply => "interval_multiply",
            Self::Divide => "interval_divide",
        }
    }

    fn aliases(&self) -> &[String] {
        static ALIASES: LazyLock<[String; 4]> = LazyLock::new(|| {
            ["datepart", "datetrunc", "current_timestamp", "date_format"].map(str::to_owned)
        });
        let named = [Self::Part, Self::Trunc, Self::Now, Self::ToChar];
        let place = named.iter().position(|function| function == self);
        place.map_or(&[], |place| &ALIASES[place..=place])
    }

    /// A column has the name that the operator would give it.
    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let names = || arguments.iter().map(Expr::schema_name);
        Ok(match self {
            Self::Add => join(names(), " + "),
            Self::Subtract => join(names(), " - "),
            Self::Multiply => join(names(), " * "),
            Self::Divide => join(names(), " / "),
            _ => format!("{}({})", self.name(), join(names(), ",")),
        })
    }

    fn signature(&self) -> &Signature {
        static NONE: LazyLock<Signature> = LazyLock::new(|| Signature::nullary(Volatility::Stable));
        static OWN: LazyLock<Signature> =
            LazyLock::new(|| Signature::user_defined(Volatility::Immutable));
        if *self == Self::Now { &NONE } else { &OWN }
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.coerced(self.name(), types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.result(types, None)
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        let types: Vec<_> = call
            .arg_fields
            .iter()
            .map(|field| field.data_type().clone())
            .collect();
        let ty = self.result(&types, call.scalar_arguments.first().copied().flatten())?;
        let is_nullable = match self {
            Self::TryCast | Self::Part | Self::ToChar | Self::Strftime => true,
            Self::Cast => call.arg_fields[0].is_nullable(),
            _ => call.arg_fields.iter().any(|field| field.is_nullable()),
        };
        Ok(Arc::new(Field::new(self.name(), ty, is_nullable)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.has_percent_patterns(&call.args)? {
            return self.delegate(call);
        }
        let is_scalar = (call.args.iter()).all(|value| matches!(value, ColumnarValue::Scalar(_)));
        let result = self.compute(&Call {
            arguments: &call.args,
            rows: if is_scalar { 1 } else { call.number_rows },
            zone: Zone::of_session(&call.config_options)?,
            returns: call.return_type(),
        })?;
        Ok(match is_scalar {
            true => ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?),
            false => ColumnarValue::Array(result),
        })
    }

    fn simplify(
        &self,
        arguments: Vec<Expr>,
        context: &SimplifyContext,
    ) -> Result<ExprSimplifyResult> {
        Ok(match (self, context.query_execution_start_time()) {
            (Self::Now, Some(start)) => {
                let now = ScalarValue::TimestampMicrosecond(
                    Some(start.timestamp_micros()),
                    Some(UTC.into()),
                );
                ExprSimplifyResult::Simplified(lit(now))
            }
            _ => ExprSimplifyResult::Original(arguments),
        })
    }

    fn preimage(
        &self,
        arguments: &[Expr],
        result: &Expr,
        context: &SimplifyContext,
    ) -> Result<PreimageResult> {
        let range = (result.as_literal())
            .and_then(|result| preimage::preimage(*self, arguments, result, context));
        Ok(range.unwrap_or(PreimageResult::None))
    }

    fn output_ordering(&self, inputs: &[ExprProperties]) -> Result<SortProperties> {
        let is_constant =
            |input: &ExprProperties| input.sort_properties == SortProperties::Singleton;
        Ok(match (self, inputs) {
            (Self::Trunc | Self::Bin, [first, time, rest @ ..])
                if is_constant(first) && rest.iter().all(is_constant) =>
            {
                time.sort_properties
            }
            _ => SortProperties::Unordered,
        })
    }
}
