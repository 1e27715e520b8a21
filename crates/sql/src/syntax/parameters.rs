//! Gives `$1` and `$name` their values, as nodes of a statement's tree. So a value is never parsed as SQL, and may
//! stand wherever an expression can, as in `read_csv($1)` or `LIMIT $2`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::{
    Array, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Select, SelectItem, Value,
    VisitorMut, visit_expressions,
};
use datafusion::sql::sqlparser::parser::Parser;
use manylane_common::join;
use manylane_common::types::sql_type;

use super::dialect::{ManylaneDialect, visit_statement};
use super::parse::Statement;

/// Values for the statements of a script, by the names that follow `$`. Those of a list are `1`, `2` and so on.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    values: BTreeMap<String, ScalarValue>,
    used: BTreeSet<String>,
}

impl FromIterator<(String, ScalarValue)> for Parameters {
    fn from_iter<I: IntoIterator<Item = (String, ScalarValue)>>(values: I) -> Self {
        Self {
            values: values.into_iter().collect(),
            used: BTreeSet::new(),
        }
    }
}

impl Parameters {
    /// Lets a value go without a parameter.
    pub fn allow_unused(mut self) -> Self {
        self.used.extend(self.values.keys().cloned());
        self
    }

    /// Puts the values into `statements`. Each parameter must have one, and each value a parameter.
    pub fn bind(mut self, statements: &mut [Statement]) -> Result<()> {
        for statement in statements {
            // Their parameters are their own.
            if let parser::Statement::Statement(tree) = &statement.tree
                && matches!(
                    **tree,
                    ast::Statement::Prepare { .. } | ast::Statement::CreateFunction(_)
                )
            {
                continue;
            }
            if let ControlFlow::Break(error) = visit_statement(&mut statement.tree, &mut self) {
                return Err(error);
            }
        }
        match self.values.keys().find(|name| !self.used.contains(*name)) {
            Some(name) => plan_err!("a value is given for ${name}, which the SQL does not have"),
            None => Ok(()),
        }
    }
}

/// What follows the `$`, if `expr` is a parameter.
pub fn placeholder_name(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(value) if let Value::Placeholder(name) = &value.value => name.strip_prefix('$'),
        _ => None,
    }
}

impl VisitorMut for Parameters {
    type Break = DataFusionError;

    /// Otherwise a column would be named after a value, and two equal values would clash.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        let find = |expr: &Expr| {
            placeholder_name(expr).map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
        };
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && visit_expressions(expr, find).is_break()
            {
                let alias = Ident::with_quote('"', expr.to_string());
                *item = SelectItem::ExprWithAlias {
                    expr: expr.clone(),
                    alias,
                };
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        let Some(name) = placeholder_name(expr) else {
            return ControlFlow::Continue(());
        };
        self.used.insert(name.to_owned());
        let value = self
            .values
            .get(name)
            .ok_or_else(|| plan_datafusion_err!("no value is given for ${name}"));
        match value.and_then(|value| {
            node(value).map_err(|error| error.context(format!("cannot bind ${name}")))
        }) {
            Ok(node) => *expr = node,
            Err(error) => return ControlFlow::Break(error),
        }
        ControlFlow::Continue(())
    }
}

fn text(text: &str) -> Expr {
    Expr::value(Value::SingleQuotedString(text.to_owned()))
}

fn call(name: &str, arguments: [Expr; 2]) -> Result<Expr> {
    let mut call = Parser::new(&ManylaneDialect)
        .try_with_sql(&format!("{name}()"))?
        .parse_expr()?;
    if let Expr::Function(function) = &mut call
        && let FunctionArguments::List(list) = &mut function.args
    {
        let argument = |value| FunctionArg::Unnamed(FunctionArgExpr::Expr(value));
        list.args.extend(arguments.map(argument));
    }
    Ok(call)
}

fn items_of(value: &ScalarValue) -> Option<ArrayRef> {
    match value {
        ScalarValue::List(list) => Some(list.value(0)),
        ScalarValue::LargeList(list) => Some(list.value(0)),
        ScalarValue::FixedSizeList(list) => Some(list.value(0)),
        _ => None,
    }
}

fn node(value: &ScalarValue) -> Result<Expr> {
    use ScalarValue as S;
    Ok(match value {
        S::Null | S::Utf8(None) => Expr::value(Value::Null),
        _ if value.is_null() => call(
            "arrow_cast",
            [
                Expr::value(Value::Null),
                text(&value.data_type().to_string()),
            ],
        )?,
        _ if let Some(Some(value)) = value.try_as_str() => text(value),
        S::Boolean(Some(value)) => Expr::value(Value::Boolean(*value)),
        S::Int64(Some(value @ ..0)) => Expr::UnaryOp {
            op: ast::UnaryOperator::Minus,
            expr: Box::new(Expr::value(Value::Number(
                value.unsigned_abs().to_string(),
                false,
            ))),
        },
        S::Int64(Some(value)) => Expr::value(Value::Number(value.to_string(), false)),
        S::Binary(Some(bytes)) | S::LargeBinary(Some(bytes)) | S::BinaryView(Some(bytes)) => {
            let digits = bytes.iter().map(|byte| format!("{byte:02x}"));
            Expr::value(Value::HexStringLiteral(digits.collect()))
        }
        _ if let Some(items) = items_of(value) => {
            if items.data_type().is_floating() && items.null_count() == 0 && !items.is_empty() {
                // A vector is one node, since planning hundreds takes longer than a search.
                let numbers = cast(&items, &DataType::Utf8)?;
                let numbers = join(numbers.as_string::<i32>().iter().flatten(), ",");
                let ty = DataType::new_list(items.data_type().clone(), true);
                let words = call("string_to_array", [text(&numbers), text(",")])?;
                return call("arrow_cast", [words, text(&ty.to_string())]);
            }
            let item = |index| node(&S::try_from_array(&items, index)?);
            Expr::Array(Array {
                elem: (0..items.len()).map(item).collect::<Result<_>>()?,
                named: false,
            })
        }
        _ if value.data_type().is_nested() => {
            return plan_err!("a {} cannot be a parameter", sql_type(&value.data_type()));
        }
        _ => {
            let (array, ty) = (value.to_array()?, value.data_type());
            // Arrow reads no duration from text.
            let plain = match ty {
                DataType::Duration(_) => node(&value.cast_to(&DataType::Int64)?)?,
                _ => text(cast(&array, &DataType::Utf8)?.as_string::<i32>().value(0)),
            };
            call("arrow_cast", [plain, text(&ty.to_string())])?
        }
    })
}
