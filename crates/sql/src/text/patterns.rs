//! `LIKE` with any escape, `ILIKE`, `SIMILAR TO` and the `~` operators.
//!
//! A pattern is translated by a function, under PostgreSQL's name for it, so that it may come from a column. That of a
//! constant is computed once, by the optimizer. DataFusion takes the pattern of `SIMILAR TO` for a regular expression
//! (<https://github.com/apache/datafusion/issues/22263>).

use datafusion::arrow::array::StringViewArray;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue, exec_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, Like, Operator, ScalarFunctionArgs, lit,
};
use manylane_functions::text::HostFunction;

use super::regex::REGEXP_LIKE;
use super::strings::LOWER;
use crate::corrections::Corrections;
use crate::functions::calls::{Shared, columns, map_rows, parameters};

pub(super) fn install(corrections: &mut Corrections) {
    (corrections.functions).extend([LIKE_ESCAPE.clone(), SIMILAR_TO_ESCAPE.clone()]);
    corrections.expr_rules.push(correct_match);
}

/// A pattern of `LIKE` with the given escape, as one with a backslash.
pub(super) static LIKE_ESCAPE: Shared = Shared::new(|| {
    let typing = |types: &[DataType]| Some((parameters(types, &["tt"])?, DataType::Utf8View));
    let invoke = |call| translate(&call, with_backslashes);
    HostFunction::new("like_escape", "a pattern, an escape", typing, invoke).build()
});

/// A pattern of `SIMILAR TO` as a regular expression.
pub(super) static SIMILAR_TO_ESCAPE: Shared = Shared::new(|| {
    let typing = |types: &[DataType]| Some((parameters(types, &["t", "tt"])?, DataType::Utf8View));
    let invoke = |call| translate(&call, similar_as_regex);
    HostFunction::new(
        "similar_to_escape",
        "a pattern, perhaps an escape",
        typing,
        invoke,
    )
    .build()
});

fn translate(
    call: &ScalarFunctionArgs,
    translate: fn(&str, &str) -> Result<String>,
) -> Result<ColumnarValue> {
    map_rows::<StringViewArray, _>(&columns(&call.args)?, |row| {
        let escape = if call.args.len() > 1 {
            row.text(1)
        } else {
            "\\"
        };
        translate(row.text(0), escape).map(Some)
    })
}

fn escape_character(escape: &str) -> Result<Option<char>> {
    match escape.chars().nth(1) {
        Some(_) => exec_err!("an escape is one character or none, unlike '{escape}'"),
        None => Ok(escape.chars().next()),
    }
}

fn with_backslashes(pattern: &str, escape: &str) -> Result<String> {
    let (escape, mut chars) = (escape_character(escape)?, pattern.chars());
    let mut translated = String::with_capacity(pattern.len());
    while let Some(c) = chars.next() {
        match c {
            _ if Some(c) == escape => match chars.next() {
                Some(next) => translated.extend(['\\', next]),
                None => return exec_err!("the LIKE pattern '{pattern}' ends in its escape"),
            },
            '\\' => translated.push_str("\\\\"),
            _ => translated.push(c),
        }
    }
    Ok(translated)
}

/// Two escaped quotes may mark the part that `substring` gives, which becomes the only group.
pub(super) fn similar_as_regex(pattern: &str, escape: &str) -> Result<String> {
    let (escape, mut chars) = (escape_character(escape)?, pattern.chars());
    let (mut regex, mut markers) = ("^(?:".to_owned(), ["){1,1}?(", "){1,1}(?:"].into_iter());
    // The brackets that are open, and whether a `]` would still be the first member of its class.
    let (mut depth, mut is_first, mut before) = (0, false, ' ');
    while let Some(c) = chars.next() {
        match c {
            _ if Some(c) == escape => match chars.next() {
                Some('"') if depth == 0 => match markers.next() {
                    Some(marker) => regex.push_str(marker),
                    None => return exec_err!("'{pattern}' has more than two escaped quotes"),
                },
                Some(next) => regex.extend(['\\', next]),
                None => {}
            },
            '\\' => regex.push_str("\\\\"),
            _ if depth > 0 || c == '[' => {
                depth += i32::from(c == '[') - i32::from(c == ']' && !is_first);
                regex.push(c);
            }
            '%' => regex.push_str(".*"),
            '_' => regex.push('.'),
            '(' => regex.push_str("(?:"),
            '.' | '^' | '$' => regex.extend(['\\', c]),
            _ => regex.push(c),
        }
        is_first = depth == 1 && (c == '[' || c == '^' && before == '[' && is_first);
        before = c;
    }
    Ok(regex + ")$")
}

fn correct_match(expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
    use Operator as O;
    let text = |expr: Expr| expr.cast_to(&DataType::Utf8View, schema);
    let literal = |text: &str| lit(ScalarValue::new_utf8view(text));
    let matches = |arguments, is_negated: bool| match REGEXP_LIKE.call(arguments) {
        call if is_negated => !call,
        call => call,
    };
    Ok(Transformed::yes(match expr {
        Expr::Like(like) if like.case_insensitive || like.escape_char.is_some() => {
            let (mut value, mut pattern) = (text(*like.expr)?, text(*like.pattern)?);
            if let Some(escape) = like.escape_char {
                pattern = LIKE_ESCAPE.call(vec![pattern, literal(&escape.to_string())]);
            }
            // Arrow folds case, by which `ς` is `σ`.
            if like.case_insensitive {
                (value, pattern) = (LOWER.call(vec![value]), LOWER.call(vec![pattern]));
            }
            Expr::Like(Like::new(
                like.negated,
                value.into(),
                pattern.into(),
                None,
                false,
            ))
        }
        Expr::SimilarTo(like) => {
            let escape = literal(&like.escape_char.unwrap_or('\\').to_string());
            let regex = SIMILAR_TO_ESCAPE.call(vec![text(*like.pattern)?, escape]);
            let flags = literal(if like.case_insensitive { "i" } else { "" });
            matches(vec![text(*like.expr)?, regex, flags], like.negated)
        }
        Expr::BinaryExpr(both)
            if matches!(
                both.op,
                O::RegexMatch | O::RegexIMatch | O::RegexNotMatch | O::RegexNotIMatch
            ) =>
        {
            let mut arguments = vec![text(*both.left)?, text(*both.right)?];
            if matches!(both.op, O::RegexIMatch | O::RegexNotIMatch) {
                arguments.push(literal("i"));
            }
            matches(
                arguments,
                matches!(both.op, O::RegexNotMatch | O::RegexNotIMatch),
            )
        }
        _ => return Ok(Transformed::no(expr)),
    }))
}
