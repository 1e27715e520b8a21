//! The form of manylane's functions on text and arrays, which the host computes.
//!
//! Many of them stand in for one of DataFusion's, their *stock* function. They take its signature and its way of naming a
//! column, and call it for the arguments that it gets right.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use manylane_common::join;
use manylane_common::types::refuse;

/// Computes a call. Its result is cast to the call's type, and may be an array of one value for constant arguments.
pub type Invoke = fn(ScalarFunctionArgs) -> Result<ColumnarValue>;

/// The types of the parameters and of the result for arguments of these types, if they will do.
pub type Typing = fn(&[DataType]) -> Option<(Vec<DataType>, DataType)>;

/// When a function may give NULL.
#[derive(Clone, Copy, Debug)]
pub enum Nulls {
    /// Where an argument is NULL.
    OfArguments,
    /// Where its first argument is.
    OfFirst,
    /// For any arguments.
    Anywhere,
    /// For none.
    Never,
}

/// A scalar function that the host computes.
#[derive(Debug)]
pub struct HostFunction {
    name: String,
    aliases: Vec<String>,
    signature: Signature,
    stock: Option<Arc<ScalarUDF>>,
    /// Its parameters, for a message.
    usage: &'static str,
    typing: Typing,
    nulls: Nulls,
    is_named_as_first: bool,
    simplify: fn(&[Expr]) -> Option<Expr>,
    invoke: Invoke,
}

impl HostFunction {
    /// A function that takes only the arguments that `typing` accepts, and `usage` describes.
    pub fn new(name: &str, usage: &'static str, typing: Typing, invoke: Invoke) -> Self {
        Self {
            name: name.to_owned(),
            aliases: Vec::new(),
            signature: Signature::user_defined(Volatility::Immutable),
            stock: None,
            usage,
            typing,
            nulls: Nulls::OfArguments,
            is_named_as_first: false,
            simplify: |_| None,
            invoke,
        }
    }

    /// A function with the names and the types of `stock`.
    pub fn replacing(stock: Arc<ScalarUDF>, invoke: Invoke) -> Self {
        let base = Self::new(stock.name(), "", |_| None, invoke);
        Self {
            aliases: stock.aliases().to_vec(),
            signature: stock.signature().clone(),
            stock: Some(stock),
            ..base
        }
    }

    /// Settles the types by `typing` first, and by the stock function where that gives none.
    pub fn typed(mut self, typing: Typing) -> Self {
        let names = self.signature.parameter_names.take();
        self.signature = Signature::user_defined(Volatility::Immutable);
        self.signature.parameter_names = names;
        Self { typing, ..self }
    }

    /// Leaves the stock function its names.
    pub fn renamed(mut self, name: &str) -> Self {
        (self.name, self.aliases) = (name.to_owned(), Vec::new());
        self
    }

    /// Says when the result may be NULL, where the stock function does not settle the types.
    pub fn with_nulls(self, nulls: Nulls) -> Self {
        Self { nulls, ..self }
    }

    /// Names a column as a cast does, after the first argument.
    pub fn named_as_first(mut self) -> Self {
        self.is_named_as_first = true;
        self
    }

    /// Has the optimizer replace a call by what `simplify` gives for its arguments.
    pub fn simplified_by(self, simplify: fn(&[Expr]) -> Option<Expr>) -> Self {
        Self { simplify, ..self }
    }

    /// The function of DataFusion's that this one corrects.
    pub fn stock(&self) -> Option<&Arc<ScalarUDF>> {
        self.stock.as_ref()
    }

    /// The function as plans hold it.
    pub fn build(self) -> Arc<ScalarUDF> {
        Arc::new(ScalarUDF::from(self))
    }
}

fn fields(types: impl IntoIterator<Item = DataType>) -> Vec<FieldRef> {
    let field = |ty| Arc::new(Field::new("argument", ty, true));
    types.into_iter().map(field).collect()
}

/// Calls `stock` on `arguments`, whatever type of result they expect.
pub fn call_stock(stock: &ScalarUDF, mut arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
    arguments.arg_fields = fields(arguments.args.iter().map(ColumnarValue::data_type));
    arguments.return_field = stock.return_field_from_args(ReturnFieldArgs {
        arg_fields: &arguments.arg_fields,
        scalar_arguments: &vec![None; arguments.args.len()],
    })?;
    stock.invoke_with_args(arguments)
}

impl PartialEq for HostFunction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for HostFunction {}

impl Hash for HostFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for HostFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.stock.as_ref()?.documentation()
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let mut names = arguments.iter().map(|one| one.schema_name().to_string());
        match &self.stock {
            _ if self.is_named_as_first => Ok(names.next().unwrap_or_default()),
            Some(stock) => stock.schema_name(arguments),
            None => Ok(format!("{}({})", self.name, join(names, ","))),
        }
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match ((self.typing)(types), &self.stock) {
            (Some((parameters, _)), _) => Ok(parameters),
            (None, Some(stock)) => {
                let coerced = fields_with_udf(&fields(types.to_vec()), stock.as_ref())?;
                Ok(coerced.iter().map(|one| one.data_type().clone()).collect())
            }
            (None, None) => refuse(&self.name, self.usage, types),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match ((self.typing)(types), &self.stock) {
            (Some((_, result)), _) => Ok(result),
            (None, Some(stock)) => stock.return_type(types),
            (None, None) => refuse(&self.name, self.usage, types),
        }
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        let given = arguments.arg_fields;
        let types: Vec<_> = given.iter().map(|one| one.data_type().clone()).collect();
        if let (None, Some(stock)) = ((self.typing)(&types), &self.stock) {
            return stock.return_field_from_args(arguments);
        }
        let is_nullable = match self.nulls {
            Nulls::OfArguments => given.iter().any(|one| one.is_nullable()),
            Nulls::OfFirst => given.first().is_some_and(|one| one.is_nullable()),
            Nulls::Anywhere => true,
            Nulls::Never => false,
        };
        let ty = self.return_type(&types)?;
        Ok(Arc::new(Field::new(&self.name, ty, is_nullable)))
    }

    fn simplify(&self, arguments: Vec<Expr>, _: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Ok(match (self.simplify)(&arguments) {
            Some(simpler) => ExprSimplifyResult::Simplified(simpler),
            None => ExprSimplifyResult::Original(arguments),
        })
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let ty = arguments.return_type().clone();
        if ty.is_null() {
            return Ok(ColumnarValue::Scalar(ScalarValue::Null));
        }
        let is_constant =
            (arguments.args.iter()).all(|one| matches!(one, ColumnarValue::Scalar(_)));
        Ok(match (self.invoke)(arguments)? {
            ColumnarValue::Scalar(value) => ColumnarValue::Scalar(value.cast_to(&ty)?),
            ColumnarValue::Array(array) if is_constant && array.len() == 1 => {
                ColumnarValue::Scalar(ScalarValue::try_from_array(&cast(&array, &ty)?, 0)?)
            }
            ColumnarValue::Array(array) => ColumnarValue::Array(cast(&array, &ty)?),
        })
    }
}
