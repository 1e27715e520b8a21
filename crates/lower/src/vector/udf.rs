//! Tells DataFusion of the functions that a session adds for vectors, and recognises DataFusion's own.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, plan_err};
use datafusion::functions_nested::{
    array_add, array_normalize, array_scale, array_subtract, cosine_distance, distance,
    inner_product,
};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use manylane_common::types::refuse;
use manylane_kernel::vector::{Element, Floats, Map, Metric};

use super::column::{VectorColumn, element_of, item_of, list_of};
use super::function::{VectorCall, VectorFunction};

/// Does the work of a function that stands outside manylane's operators.
pub type RunVectorCall = fn(&VectorCall<'_>) -> Result<Floats>;

/// The functions that a session adds.
pub fn vector_functions(run: RunVectorCall) -> Vec<ScalarUDF> {
    use VectorFunction as F;
    let own = [F::Map(Map::Relu), F::Matmul, F::Rfft, F::Irfft].map(|function| {
        ScalarUDF::new_from_impl(VectorUdf(
            function,
            Signature::user_defined(Volatility::Immutable),
            run,
        ))
    });
    [
        &own[..],
        &[ScalarUDF::new_from_impl(DistanceUdf(
            distance::array_distance_udf(),
        ))],
    ]
    .concat()
}

/// Goes by the implementation, so that a user's function with one of these names is left alone.
pub(crate) fn metric_of(function: &ScalarUDF) -> Option<Metric> {
    let inner = function.inner();
    [
        (
            inner.is::<cosine_distance::CosineDistance>(),
            Metric::Cosine,
        ),
        (
            inner.is::<distance::ArrayDistance>() || inner.is::<DistanceUdf>(),
            Metric::L2,
        ),
        (inner.is::<inner_product::InnerProduct>(), Metric::Dot),
    ]
    .into_iter()
    .find_map(|(is_it, metric)| is_it.then_some(metric))
}

impl VectorFunction {
    /// The one that `function` is. It goes by the implementation, so a user's function of that name is none.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        let inner = function.inner();
        let maps = [
            (inner.is::<array_add::ArrayAdd>(), Map::Add),
            (inner.is::<array_subtract::ArraySubtract>(), Map::Subtract),
            (inner.is::<array_scale::ArrayScale>(), Map::Scale),
            (
                inner.is::<array_normalize::ArrayNormalize>(),
                Map::Normalize,
            ),
        ];
        let map = maps
            .into_iter()
            .find_map(|(is_it, map)| is_it.then_some(Self::Map(map)));
        map.or_else(|| Some(inner.downcast_ref::<VectorUdf>()?.0))
    }
}

/// Whether `ty` is a list of numbers, or might be.
pub fn is_vector(ty: &DataType) -> bool {
    ty.is_null() || item_of(ty).is_some_and(|item| item.is_numeric() || item.is_null())
}

#[derive(Debug)]
struct VectorUdf(VectorFunction, Signature, RunVectorCall);

impl PartialEq for VectorUdf {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for VectorUdf {}

impl Hash for VectorUdf {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl ScalarUDFImpl for VectorUdf {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    /// Otherwise DataFusion would make a column of a matrix that two calls share, with a copy for every row.
    fn short_circuits(&self) -> bool {
        self.0 == VectorFunction::Matmul
    }

    fn conditional_arguments<'a>(
        &self,
        arguments: &'a [Expr],
    ) -> Option<(Vec<&'a Expr>, Vec<&'a Expr>)> {
        let (vector, rest) = arguments.split_first().filter(|_| self.short_circuits())?;
        Some((vec![vector], rest.iter().collect()))
    }

    /// It takes anything, since DataFusion would bury a refusal from here in words of its own.
    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let coerce = |(index, ty): (usize, &DataType)| match index {
            0 if is_vector(ty) && element_of(ty).is_none() => list_of(Element::F64),
            1 if self.0 == VectorFunction::Irfft && (ty.is_integer() || ty.is_null()) => {
                DataType::Int64
            }
            _ => ty.clone(),
        };
        Ok(types.iter().enumerate().map(coerce).collect())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        use VectorFunction as F;
        if self.0 == F::Matmul && matches!(types, [_, table, _, ..] if table.is_string()) {
            return plan_err!(
                "matmul can name a table only in a query, and with the names written out"
            );
        }
        let (takes_rest, usage) = match (self.0, types.get(1..).unwrap_or_default()) {
            (F::Matmul, rest) => (
                matches!(rest, [matrix] | [matrix, _] if item_of(matrix).is_some_and(is_vector)),
                "vector, 'table', 'column'[, 'transposed']",
            ),
            (F::Irfft, rest) => (matches!(rest, [] | [DataType::Int64]), "vector[, length]"),
            (_, rest) => (rest.is_empty(), "vector"),
        };
        match types.first().and_then(element_of).filter(|_| takes_rest) {
            Some(_) if self.0 == F::Map(Map::Relu) => Ok(list_of(Element::F64)),
            Some(element) => Ok(list_of(element.precision())),
            None => refuse(self.name(), usage, types),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let is_scalar = call
            .args
            .iter()
            .all(|value| matches!(value, ColumnarValue::Scalar(_)));
        let rows = if is_scalar { 1 } else { call.number_rows };
        let results = self
            .0
            .evaluate(&call.args, rows, call.return_type(), &mut |call| {
                (self.2)(call)
            })?;
        Ok(match is_scalar {
            true => ColumnarValue::Scalar(ScalarValue::try_from_array(&results, 0)?),
            false => ColumnarValue::Array(results),
        })
    }
}

/// DataFusion's `array_distance`, with the lengths in its error.
#[derive(Debug, PartialEq, Eq, Hash)]
struct DistanceUdf(Arc<ScalarUDF>);

impl ScalarUDFImpl for DistanceUdf {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.0.documentation()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        // It has no form for lists of two kinds, or for a bare NULL.
        let types = self.0.coerce_types(types)?;
        inner_product::inner_product_udf().coerce_types(
            &types
                .into_iter()
                .map(|ty| match item_of(&ty) {
                    Some(_) => ty,
                    None => DataType::Null,
                })
                .collect::<Vec<_>>(),
        )
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (arguments, rows) = (call.args.clone(), call.number_rows.max(1));
        let with_lengths = || {
            let [a, b] = [0, 1].map(|side| VectorColumn::of_value(&arguments[side], rows).ok());
            let (a, b) = (a?, b?);
            let mut complete = (0..a.lists().rows().min(b.lists().rows()))
                .filter(|&row| a.is_complete(row) && b.is_complete(row));
            let row = complete.find(|&row| a.len_of(row) != b.len_of(row))?;
            let (a, b) = (a.len_of(row), b.len_of(row));
            Some(exec_datafusion_err!(
                "array_distance requires both list inputs to have the same length, got {a} and {b}"
            ))
        };
        self.0
            .invoke_with_args(call)
            .map_err(|error| with_lengths().unwrap_or(error))
    }
}
