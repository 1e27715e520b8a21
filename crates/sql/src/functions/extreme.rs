//! `arg_min` and `arg_max`: a value from the row where another is least or greatest.

use datafusion::arrow::array::{Array, ArrayRef, make_comparator};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::function::{
    AccumulatorArgs, AggregateFunctionSimplification, StateFieldsArgs,
};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature, Volatility,
};

#[derive(Debug, PartialEq, Eq, Hash)]
struct ArgExtreme {
    is_max: bool,
    aliases: Vec<String>,
    signature: Signature,
}

pub(super) fn all() -> [AggregateUDF; 2] {
    [(false, ["argmin", "min_by"]), (true, ["argmax", "max_by"])].map(|(is_max, aliases)| {
        AggregateUDF::from(ArgExtreme {
            is_max,
            aliases: aliases.map(str::to_owned).into(),
            signature: Signature::any(2, Volatility::Immutable),
        })
    })
}

impl AggregateUDFImpl for ArgExtreme {
    fn name(&self) -> &str {
        if self.is_max { "arg_max" } else { "arg_min" }
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    /// Only windows need this. A group's is `first_value`, which DataFusion computes for many groups at once.
    fn accumulator(&self, arguments: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        let nulls = arguments
            .expr_fields
            .iter()
            .map(|field| ScalarValue::try_new_null(field.data_type()));
        Ok(Box::new(ExtremeAccumulator {
            is_max: self.is_max,
            row: nulls.collect::<Result<_>>()?,
        }))
    }

    fn state_fields(&self, arguments: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let fields = arguments.input_fields.iter().enumerate();
        let field = |(place, field): (usize, &FieldRef)| {
            Field::new(
                format!("{}[{place}]", arguments.name),
                field.data_type().clone(),
                true,
            )
        };
        Ok(fields.map(field).map(FieldRef::new).collect())
    }

    /// As in DuckDB, a row with NULL for either does not count.
    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        let is_max = self.is_max;
        Some(Box::new(move |mut call: AggregateFunction, _| {
            let params = &mut call.params;
            let conditions = params
                .args
                .iter()
                .map(|argument| argument.clone().is_not_null());
            let filter = conditions
                .chain(params.filter.take().map(|filter| *filter))
                .reduce(Expr::and);
            let key = params.args.remove(1).sort(!is_max, false);
            params.order_by.insert(0, key);
            (params.filter, params.distinct) = (filter.map(Box::new), false);
            Ok(Expr::AggregateFunction(AggregateFunction {
                func: first_value_udaf(),
                ..call
            }))
        }))
    }
}

#[derive(Debug)]
struct ExtremeAccumulator {
    is_max: bool,
    /// The value and its key.
    row: Vec<ScalarValue>,
}

impl Accumulator for ExtremeAccumulator {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let (keys, order) = (&columns[1], SortOptions::new(self.is_max, false));
        let nulls: Vec<_> = columns
            .iter()
            .filter_map(|column| column.logical_nulls())
            .collect();
        let rows = (0..keys.len()).filter(|&row| nulls.iter().all(|nulls| nulls.is_valid(row)));
        let compare = make_comparator(keys, keys, order)?;
        if let Some(best) = rows.min_by(|&a, &b| compare(a, b))
            && make_comparator(keys, &self.row[1].to_array()?, order)?(best, 0).is_lt()
        {
            self.row = columns
                .iter()
                .map(|column| ScalarValue::try_from_array(column, best))
                .collect::<Result<_>>()?;
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(self.row.clone())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.row[0].clone())
    }

    fn size(&self) -> usize {
        size_of_val(self) + ScalarValue::size_of_vec(&self.row)
    }
}
