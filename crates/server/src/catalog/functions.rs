//! The functions of PostgreSQL's that clients call, and that the library lacks or has for other types.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature,
    Volatility,
};
use pgwire::api::Type;

use crate::types::PgType;

/// The release of PostgreSQL whose catalog clients are to assume.
pub(crate) const VERSION: &str = "16.0";

type Compute = dyn Fn(&[Option<&str>]) -> Result<Option<String>> + Send + Sync;

/// A function that takes any arguments as text, and whose text is cast to its type.
struct TextArgumentFunction {
    name: &'static str,
    ty: DataType,
    signature: Signature,
    compute: Box<Compute>,
}

pub(crate) fn text_function(
    name: &'static str,
    ty: DataType,
    compute: impl Fn(&[Option<&str>]) -> Result<Option<String>> + Send + Sync + 'static,
) -> ScalarUDF {
    ScalarUDF::new_from_impl(TextArgumentFunction {
        name,
        ty,
        signature: Signature::one_of(
            vec![TypeSignature::Nullary, TypeSignature::VariadicAny],
            Volatility::Stable,
        ),
        compute: Box::new(compute),
    })
}

pub(crate) fn constant(name: &'static str, ty: DataType, value: Option<String>) -> ScalarUDF {
    text_function(name, ty, move |_| Ok(value.clone()))
}

fn number(arguments: &[Option<&str>], place: usize) -> Option<u32> {
    (*arguments.get(place)?)?.parse().ok()
}

fn format_type(arguments: &[Option<&str>]) -> Option<String> {
    let oid = number(arguments, 0)?;
    Some(
        match (
            PgType::of_oid(oid).filter(|ty| ty.oid() == oid),
            number(arguments, 1),
        ) {
            (_, Some(code @ 4..)) if oid == Type::NUMERIC.oid() => {
                format!("numeric({},{})", (code - 4) >> 16, (code - 4) & 0xffff)
            }
            (Some(ty), _) => ty.name(),
            _ => Type::from_oid(oid).map_or("???".to_owned(), |ty| ty.name().to_owned()),
        },
    )
}

/// Every built-in type has a number below this.
const TYPE_OIDS: u32 = 10_000;

fn to_regtype(arguments: &[Option<&str>]) -> Option<String> {
    let name = (*arguments.first()?)?
        .trim_start_matches("pg_catalog.")
        .to_lowercase();
    let is_named = |ty: &Type| {
        ty.name() == name
            || PgType::of_oid(ty.oid())
                .is_some_and(|own| own.oid() == ty.oid() && own.name() == name)
    };
    Some(
        (0..TYPE_OIDS)
            .filter_map(Type::from_oid)
            .find(is_named)?
            .oid()
            .to_string(),
    )
}

pub(super) fn all() -> Vec<ScalarUDF> {
    let version = format!(
        "PostgreSQL {VERSION} (manylane {})",
        env!("CARGO_PKG_VERSION")
    );
    let mut all = vec![
        constant("version", DataType::Utf8, Some(version)),
        constant(
            "pg_is_in_recovery",
            DataType::Boolean,
            Some(false.to_string()),
        ),
        text_function("format_type", DataType::Utf8, |arguments| {
            Ok(format_type(arguments))
        }),
        text_function("to_regtype", DataType::Int32, |arguments| {
            Ok(to_regtype(arguments))
        }),
    ];
    let visible = ["pg_type_is_visible", "pg_collation_is_visible"];
    all.extend(visible.map(|name| constant(name, DataType::Boolean, Some(true.to_string()))));
    // There are no comments, sequences, locks or indexes, and the catalog knows no sizes or definitions.
    let absent = [
        "obj_description",
        "col_description",
        "shobj_description",
        "pg_get_serial_sequence",
        "pg_get_indexdef",
        "pg_get_viewdef",
        "pg_table_size",
        "pg_size_pretty",
        "pg_advisory_unlock_all",
    ];
    all.extend(absent.map(|name| constant(name, DataType::Utf8, None)));
    all
}

impl ScalarUDFImpl for TextArgumentFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.ty.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let texts = call
            .args
            .iter()
            .map(|value| Ok(cast(&value.to_array(call.number_rows)?, &DataType::Utf8)?));
        let texts = texts.collect::<Result<Vec<ArrayRef>>>()?;
        let result = |row| {
            let arguments = texts.iter().map(|texts| {
                texts
                    .is_valid(row)
                    .then(|| texts.as_string::<i32>().value(row))
            });
            (self.compute)(&arguments.collect::<Vec<_>>())
        };
        let results: ArrayRef = Arc::new(
            (0..call.number_rows)
                .map(result)
                .collect::<Result<StringArray>>()?,
        );
        Ok(ColumnarValue::Array(cast(&results, &self.ty)?))
    }
}

impl PartialEq for TextArgumentFunction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for TextArgumentFunction {}

impl std::hash::Hash for TextArgumentFunction {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl std::fmt::Debug for TextArgumentFunction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}
