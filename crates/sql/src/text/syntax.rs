//! Spells out the syntax of text and arrays that DataFusion's planner would misread or refuse.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    AccessExpr, BinaryOperator, CastKind, CharacterLength, DataType, Expr, Function, FunctionArg,
    FunctionArgExpr, FunctionArguments, Ident, Select, SelectItem, Subscript, UnaryOperator, Value,
    VisitorMut, visit_expressions,
};

use super::casts::{LIMIT_LENGTH, TYPED_LIKE};
use super::patterns::{LIKE_ESCAPE, SIMILAR_TO_ESCAPE};
use super::regex::SUBSTRING;
use super::rows;
use crate::functions::arrays::comparisons::{ALL, ANY};
use crate::syntax::ast::call;
use crate::syntax::dialect::visit_statement;

pub(crate) fn rewrite_syntax(statement: &mut Statement, _: &SessionState) -> Result<()> {
    (visit_statement(statement, &mut TextSyntax).break_value()).map_or(Ok(()), Err)
}

struct TextSyntax;

impl VisitorMut for TextSyntax {
    type Break = DataFusionError;

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        adjust(expr);
        match replacement(expr) {
            Ok(Some(new)) => *expr = new,
            Ok(None) => {}
            Err(error) => return ControlFlow::Break(error),
        }
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        for item in &mut select.projection {
            match item {
                SelectItem::ExprWithAlias { expr, .. } => _ = unnest_sets(expr),
                SelectItem::UnnamedExpr(expr) => {
                    if let Some(alias) = unnest_sets(expr).map(Ident::new) {
                        *item = SelectItem::ExprWithAlias {
                            expr: expr.clone(),
                            alias,
                        };
                    }
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }
}

/// Makes rows of the functions that give a set in PostgreSQL and a list in DataFusion. Returns the name of one.
fn unnest_sets(expr: &mut Expr) -> Option<String> {
    match expr {
        Expr::Cast {
            data_type: DataType::Array(_),
            ..
        } => None,
        Expr::Nested(inner)
        | Expr::Cast { expr: inner, .. }
        | Expr::UnaryOp { expr: inner, .. } => unnest_sets(inner),
        Expr::BinaryOp { left, right, .. } => [unnest_sets(left), unnest_sets(right)]
            .into_iter()
            .flatten()
            .next(),
        _ => {
            let (name, _) = called(expr)?;
            matches!(&*name, "generate_series" | "json_object_keys").then(|| {
                *expr = call("unnest", [expr.clone()]);
                name
            })
        }
    }
}

/// The function's name in lower case and its arguments, if `expr` is a call without named ones.
pub(super) fn called(expr: &Expr) -> Option<(String, Vec<&Expr>)> {
    let Expr::Function(Function {
        name,
        args: FunctionArguments::List(list),
        ..
    }) = expr
    else {
        return None;
    };
    let arguments = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    Some((
        name.to_string().to_ascii_lowercase(),
        arguments.collect::<Option<_>>()?,
    ))
}

pub(super) fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp {
        left: left.into(),
        op,
        right: right.into(),
    }
}

/// `terms` joined by `op`, as a balanced tree since there may be thousands.
pub(super) fn joined(mut terms: Vec<Expr>, op: &BinaryOperator) -> Option<Expr> {
    if terms.len() < 2 {
        return terms.pop();
    }
    let right = joined(terms.split_off(terms.len().div_ceil(2)), op)?;
    Some(binary(joined(terms, op)?, op.clone(), right))
}

fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast {
        kind: CastKind::Cast,
        expr: expr.into(),
        data_type,
        array: false,
        format: None,
    }
}

fn number(number: impl ToString) -> Expr {
    Expr::value(Value::Number(number.to_string(), false))
}

fn literal(expr: &Expr) -> Option<&Value> {
    match expr {
        Expr::Nested(inner) => literal(inner),
        Expr::Value(value) => Some(&value.value),
        _ => None,
    }
}

fn quoted(expr: &Expr) -> Option<&str> {
    match literal(expr)? {
        Value::SingleQuotedString(text) | Value::EscapedStringLiteral(text) => Some(text),
        _ => None,
    }
}

/// Whether DataFusion's planner refuses this `ESCAPE`, which takes only one ASCII character.
fn is_unusual(escape: &Value) -> bool {
    !matches!(escape, Value::SingleQuotedString(text) if text.len() == 1)
}

/// Changes the parts of `expr`.
fn adjust(expr: &mut Expr) {
    match expr {
        Expr::Value(value) => {
            if let Value::UnicodeStringLiteral(text) = &value.value {
                value.value = Value::SingleQuotedString(text.clone());
            }
        }
        Expr::Like {
            pattern,
            escape_char,
            ..
        }
        | Expr::ILike {
            pattern,
            escape_char,
            ..
        } => {
            if let Some(escape) = escape_char.take_if(|escape| is_unusual(&escape.value)) {
                **pattern = call(LIKE_ESCAPE.name(), [*pattern.clone(), Expr::Value(escape)]);
            }
        }
        Expr::CompoundFieldAccess { access_chain, .. } => {
            for access in access_chain {
                if let AccessExpr::Subscript(Subscript::Slice {
                    lower_bound,
                    upper_bound,
                    stride: None,
                }) = access
                {
                    lower_bound.get_or_insert_with(|| number(1));
                    upper_bound.get_or_insert_with(|| number(i32::MAX));
                }
            }
        }
        Expr::Case {
            conditions,
            else_result,
            ..
        } => {
            let results = conditions.iter_mut().map(|arm| &mut arm.result);
            type_quoted_numbers(results.chain(else_result.as_deref_mut()).collect());
        }
        Expr::Function(Function {
            name,
            args: FunctionArguments::List(list),
            ..
        }) => {
            if let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(first))) = list.args.first_mut()
                && let Some(ty) = literal_type(&name.to_string().to_ascii_lowercase(), first)
            {
                *first = cast(first.clone(), ty);
            }
        }
        _ => {}
    }
}

/// The type that PostgreSQL gives a literal as the first argument of `function`, where ours would change the answer.
fn literal_type(function: &str, argument: &Expr) -> Option<DataType> {
    match (function, argument) {
        ("encode" | "sha224" | "sha256" | "sha384" | "sha512", _) => {
            quoted(argument)?.contains('\\').then_some(DataType::Bytea)
        }
        ("convert_from", _) => quoted(argument).map(|_| DataType::Bytea),
        (
            "to_hex",
            Expr::UnaryOp {
                op: UnaryOperator::Minus,
                expr,
            },
        ) => {
            let fits = matches!(literal(expr)?, Value::Number(digits, _) if format!("-{digits}").parse::<i32>().is_ok());
            fits.then_some(DataType::Int(None))
        }
        _ => None,
    }
}

/// A quoted number among the results of a `CASE` has the type of the others. DataFusion would make text of those.
fn type_quoted_numbers(results: Vec<&mut Expr>) {
    let is_number =
        |expr: &Expr| quoted(expr).is_some_and(|text| text.trim().parse::<f64>().is_ok());
    if !results.iter().any(|result| is_number(result)) {
        return;
    }
    // It is copied for its type, so copies within it would multiply.
    let is_model = |expr: &Expr| {
        let search = visit_expressions(expr, |part| match part {
            Expr::Case { .. } | Expr::Subquery(_) => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        quoted(expr).is_none() && literal(expr) != Some(&Value::Null) && search.is_continue()
    };
    if let Some(model) = results
        .iter()
        .find(|result| is_model(result))
        .map(|own| (**own).clone())
    {
        for result in results.into_iter().filter(|result| is_number(result)) {
            *result = call(TYPED_LIKE, [result.clone(), model.clone()]);
        }
    }
}

/// What stands for `expr`, if anything else does.
fn replacement(expr: &Expr) -> Result<Option<Expr>> {
    let is_subquery = |mut expr: &Expr| {
        while let Expr::Nested(inner) = expr {
            expr = inner;
        }
        matches!(expr, Expr::Subquery(_))
    };
    let quantified = |name, left: &Expr, op: &BinaryOperator, right: &Expr| {
        let operator = Expr::value(Value::SingleQuotedString(op.to_string()));
        Some(call(name, [left.clone(), operator, right.clone()]))
    };
    Ok(match expr {
        Expr::AnyOp {
            left,
            compare_op,
            right,
            ..
        } if !is_subquery(right) => quantified(ANY, left, compare_op, right),
        Expr::AllOp {
            left,
            compare_op,
            right,
        } if !is_subquery(right) => quantified(ALL, left, compare_op, right),
        Expr::SimilarTo {
            negated,
            expr,
            pattern,
            escape_char: Some(escape),
        } if is_unusual(&escape.value) => {
            let regex = call(
                SIMILAR_TO_ESCAPE.name(),
                [*pattern.clone(), Expr::Value(escape.clone())],
            );
            let op = if *negated {
                BinaryOperator::PGRegexNotMatch
            } else {
                BinaryOperator::PGRegexMatch
            };
            Some(binary(*expr.clone(), op, regex))
        }
        Expr::Substring {
            expr,
            substring_from: Some(from),
            substring_for,
            shorthand: false,
            ..
        } if !matches!(literal(from), Some(Value::Number(..))) => {
            let arguments = [expr, from].into_iter().chain(substring_for);
            Some(call(SUBSTRING, arguments.map(|argument| *argument.clone())))
        }
        // Text is always in the order of its bytes.
        Expr::Collate { expr, collation } => match &*collation.to_string() {
            "\"C\"" | "\"POSIX\"" | "ucs_basic" => Some(*expr.clone()),
            other => return plan_err!("text has only the collation \"C\", not {other}"),
        },
        Expr::Cast {
            kind,
            expr,
            data_type,
            array: false,
            format: None,
        } => limited(data_type, || Expr::Cast {
            kind: kind.clone(),
            expr: expr.clone(),
            data_type: DataType::Text,
            array: false,
            format: None,
        })?,
        Expr::TypedString(typed)
            if !matches!(
                typed.data_type,
                DataType::Char(None) | DataType::Character(None)
            ) =>
        {
            limited(&typed.data_type, || Expr::Value(typed.value.clone()))?
        }
        _ => rows::expand(expr)?,
    })
}

/// `text` as a value of `ty`, if that is a type of text with a length, which DataFusion ignores.
fn limited(ty: &DataType, text: impl Fn() -> Expr) -> Result<Option<Expr>> {
    let (length, is_padded) = match ty {
        DataType::Varchar(length @ Some(_))
        | DataType::CharacterVarying(length)
        | DataType::CharVarying(length) => (length, false),
        DataType::Char(length) | DataType::Character(length) => (length, true),
        _ => return Ok(None),
    };
    let length = match length {
        Some(CharacterLength::IntegerLength { length: 0, .. }) => {
            return plan_err!("the length of {ty} must be 1 or more");
        }
        Some(CharacterLength::IntegerLength { length, .. }) => *length,
        None if is_padded => 1,
        _ => return Ok(Some(text())),
    };
    let is_padded = Expr::value(Value::Boolean(is_padded));
    Ok(Some(call(
        LIMIT_LENGTH,
        [text(), number(length), is_padded],
    )))
}
