//! The functions that take PostgreSQL's regular expressions: `regexp_like`, `regexp_match`, `regexp_replace`,
//! `regexp_count`, `regexp_instr` and `substring`.
//!
//! | Module | Job |
//! |---|---|
//! | `parse` | The syntax and the flags |
//! | `matcher` | Which match is found, and its groups |
//! | `anchored` | The same, quickly, for a plain pattern that starts with `^` |
//! | `class` | A set of characters |

mod anchored;
mod class;
mod matcher;
mod parse;

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Int64Array, ListBuilder, StringViewArray, StringViewBuilder,
};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err};
use datafusion::functions::regex as stock;
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, lit};
use manylane_common::types::refuse;
use manylane_functions::text::{HostFunction, Nulls, call_stock};

use super::byte_strings::SUBSTR;
use super::patterns::similar_as_regex;
use crate::corrections::Corrections;
use crate::functions::calls::{Row, Shared, columns, map_rows, parameters, rows, text_type};
use crate::functions::literal_text;
use matcher::{Captures, Pattern};

/// The name of the function that `substring` becomes if it might have a pattern.
pub(super) const SUBSTRING: &str = "substring_from";

/// The compiled patterns that a thread keeps.
const CACHED_PATTERNS: usize = 64;

pub(super) fn install(corrections: &mut Corrections) {
    let functions = [
        HostFunction::replacing(stock::regexp_match(), first_match)
            .typed(|types| {
                let parameters = parameters(types, &["tt", "ttt"])?;
                Some((parameters, DataType::new_list(text_type(&types[0]), true)))
            })
            .with_nulls(Nulls::Anywhere),
        HostFunction::replacing(stock::regexp_replace(), replace).typed(|types| {
            let shapes = ["ttt", "tttt", "ttti", "tttii", "tttiit"];
            Some((parameters(types, &shapes)?, text_type(&types[0])))
        }),
        HostFunction::replacing(stock::regexp_count(), count)
            .typed(|types| Some((parameters(types, &["tt", "tti", "ttit"])?, DataType::Int64))),
        HostFunction::replacing(stock::regexp_instr(), position).typed(|types| {
            // The last two are DataFusion's, without the choice of the match's end.
            let shapes = [
                "tt", "tti", "ttii", "ttiii", "ttiiit", "ttiiiti", "ttiit", "ttiiti",
            ];
            Some((parameters(types, &shapes)?, DataType::Int64))
        }),
        HostFunction::replacing(SUBSTR.clone(), substring)
            .renamed(SUBSTRING)
            .typed(|types| {
                let parameters =
                    parameters(types, &["tt", "ttt"]).filter(|_| !types[1].is_null())?;
                Some((parameters, text_type(&types[0])))
            })
            .with_nulls(Nulls::Anywhere),
    ];
    (corrections.functions).extend(functions.map(HostFunction::build));
    corrections.functions.push(REGEXP_LIKE.clone());
}

pub(super) static REGEXP_LIKE: Shared = Shared::new(|| {
    let invoke = |call| {
        let (columns, mut search) = Search::new(&call, "regexp_like", 2)?;
        map_rows::<BooleanArray, _>(&columns, |row| {
            Ok(Some(search.pattern(row)?.is_match(row.text(0))))
        })
    };
    HostFunction::replacing(stock::regexp_like(), invoke)
        .typed(|types| Some((parameters(types, &["tt", "ttt"])?, DataType::Boolean)))
        .simplified_by(as_prefix)
        .build()
});

/// `LIKE` with a prefix prunes Parquet files.
fn as_prefix(arguments: &[Expr]) -> Option<Expr> {
    let [text, pattern] = arguments else {
        return None;
    };
    let prefix = literal_text(pattern)?.strip_prefix('^')?;
    let is_plain = prefix
        .chars()
        .all(|c| c.is_alphanumeric() || " -/:".contains(c));
    is_plain.then(|| {
        text.clone()
            .like(lit(ScalarValue::new_utf8view(format!("{prefix}%"))))
    })
}

fn compiled(pattern: &str, flags: &str) -> Result<Rc<Pattern>> {
    thread_local! {
        static CACHE: RefCell<HashMap<(String, String), Rc<Pattern>>> = RefCell::default();
    }
    CACHE.with_borrow_mut(|cache| {
        let key = (pattern.to_owned(), flags.to_owned());
        if let Some(known) = cache.get(&key) {
            return Ok(known.clone());
        }
        let new = Pattern::new(pattern, flags).map_err(|why| {
            exec_datafusion_err!("'{pattern:.100}' is no valid regular expression: {why}")
        })?;
        if cache.len() >= CACHED_PATTERNS {
            cache.clear();
        }
        Ok(cache.entry(key).or_insert(Rc::new(new)).clone())
    })
}

/// Reads the pattern of each row of a call, and the optional arguments: integers in their order, and flags.
struct Search {
    name: &'static str,
    integers: Vec<usize>,
    flags: Option<usize>,
    /// The pattern and the flags of the row before, which mostly are the same.
    last: Option<(String, String, Rc<Pattern>)>,
    /// Whether all rows have the same.
    is_constant: bool,
}

impl Search {
    fn new(
        call: &ScalarFunctionArgs,
        name: &'static str,
        required: usize,
    ) -> Result<(Vec<ArrayRef>, Self)> {
        let columns = columns(&call.args)?;
        let types: Vec<_> = columns
            .iter()
            .map(|column| column.data_type().clone())
            .collect();
        if types
            .iter()
            .any(|ty| !ty.is_string() && *ty != DataType::Int64)
        {
            return refuse(name, "text and integers", &types);
        }
        let (integers, flags): (Vec<_>, Vec<_>) =
            (required..types.len()).partition(|&place| types[place].is_integer());
        let flags = flags.first().copied();
        let is_scalar = |place: usize| matches!(call.args[place], ColumnarValue::Scalar(_));
        Ok((
            columns,
            Self {
                name,
                integers,
                flags,
                last: None,
                is_constant: [1].into_iter().chain(flags).all(is_scalar),
            },
        ))
    }

    fn flags<'a>(&self, row: Row<'a>) -> &'a str {
        self.flags.map_or("", |place| row.text(place))
    }

    fn pattern(&mut self, row: Row<'_>) -> Result<&Pattern> {
        let (pattern, flags) = (row.text(1), self.flags(row));
        let entry = match self.last.take() {
            Some(entry) if self.is_constant || entry.0 == pattern && entry.1 == flags => entry,
            _ if flags.contains('g') && self.name != "regexp_replace" => {
                return exec_err!("{} does not take the flag g", self.name);
            }
            _ => (
                pattern.to_owned(),
                flags.to_owned(),
                compiled(pattern, &flags.replace('g', ""))?,
            ),
        };
        Ok(&self.last.insert(entry).2)
    }

    /// The optional integer at `order` among them, which is called `what` and must be at least `least`.
    fn integer(&self, row: Row<'_>, order: usize, what: &str, least: i64) -> Result<Option<usize>> {
        match self.integers.get(order).map(|&place| row.integer(place)) {
            Some(given) if given < least => {
                exec_err!(
                    "the {what} of {} must be {least} or more, not {given}",
                    self.name
                )
            }
            given => Ok(given.map(|given| usize::try_from(given).unwrap_or(usize::MAX))),
        }
    }

    /// The byte where the search starts, unless that is beyond the text.
    fn start(&self, row: Row<'_>) -> Result<Option<usize>> {
        let (text, start) = (row.text(0), self.integer(row, 0, "start", 1)?.unwrap_or(1));
        let mut starts = text.char_indices().map(|(at, _)| at).chain([text.len()]);
        Ok(starts.nth(start - 1))
    }
}

/// The groups of the first match, or the match itself if there are none.
fn first_groups<'a>(pattern: &Pattern, text: &'a str) -> Option<Vec<Option<&'a str>>> {
    let captures = pattern.first_captures(text)?;
    let groups = captures.into_iter().skip(usize::from(pattern.groups() > 0));
    Some(groups.map(|group| Some(&text[group?])).collect())
}

fn first_match(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (columns, mut search) = Search::new(&call, "regexp_match", 2)?;
    let mut lists = ListBuilder::new(StringViewBuilder::new());
    for row in rows(&columns) {
        match row {
            Some(row) => lists.append_option(first_groups(search.pattern(row)?, row.text(0))),
            None => lists.append_null(),
        }
    }
    Ok(ColumnarValue::Array(Arc::new(lists.finish())))
}

/// With integers it is `substr`, with a pattern its first group, and with an escape too the marked part of a `SIMILAR TO`.
fn substring(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    if !call.args[1].data_type().is_string() {
        return call_stock(&SUBSTR, call);
    }
    map_rows::<StringViewArray, _>(&columns(&call.args)?, |row| {
        let pattern = match call.args.len() {
            2 => compiled(row.text(1), "")?,
            _ => compiled(&similar_as_regex(row.text(1), row.text(2))?, "")?,
        };
        Ok(first_groups(&pattern, row.text(0)).and_then(|groups| groups[0]))
    })
}

fn count(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (columns, mut search) = Search::new(&call, "regexp_count", 2)?;
    map_rows::<Int64Array, _>(&columns, |row| {
        let (start, pattern) = (search.start(row)?, search.pattern(row)?);
        Ok(Some(start.map_or(0, |start| {
            pattern.matches(row.text(0), start).count() as i64
        })))
    })
}

fn position(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (columns, mut search) = Search::new(&call, "regexp_instr", 2)?;
    let has_end_option = search.integers.contains(&4);
    map_rows::<Int64Array, _>(&columns, |row| {
        let (text, start) = (row.text(0), search.start(row)?);
        let number = search.integer(row, 1, "match's number", 1)?.unwrap_or(1);
        let is_end = match search
            .integer(row, 2, "end option", 0)?
            .filter(|_| has_end_option)
        {
            Some(other @ 2..) => {
                return exec_err!("the end option of regexp_instr must be 0 or 1, not {other}");
            }
            option => option == Some(1),
        };
        let group = search
            .integer(row, 2 + usize::from(has_end_option), "group", 0)?
            .unwrap_or(0);
        let pattern = search.pattern(row)?;
        // Without groups, the first is the match itself.
        let group = if pattern.groups() == 0 && group == 1 {
            0
        } else {
            group
        };
        let found = start.and_then(|start| pattern.matches(text, start).nth(number - 1));
        let span = found.and_then(|found| pattern.captures(text, found).get(group)?.clone());
        let end = span.map(|span| if is_end { span.end } else { span.start });
        Ok(Some(
            end.map_or(0, |end| text[..end].chars().count() as i64 + 1),
        ))
    })
}

fn replace(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (columns, mut search) = Search::new(&call, "regexp_replace", 3)?;
    map_rows::<StringViewArray, _>(&columns, |row| {
        let (text, replacement, start) = (row.text(0), row.text(2), search.start(row)?);
        let (skipped, taken) = match search.integer(row, 1, "match's number", 0)? {
            Some(0) => (0, usize::MAX),
            None if search.flags(row).contains('g') => (0, usize::MAX),
            number => (number.unwrap_or(1) - 1, 1),
        };
        let pattern = search.pattern(row)?;
        if (start, skipped, taken) == (Some(0), 0, 1) && replacement.contains('\\') {
            return Ok(Some(replace_first(pattern, text, replacement)));
        }
        let matches = start
            .into_iter()
            .flat_map(|start| pattern.matches(text, start));
        let (mut replaced, mut copied) = (String::new(), 0);
        for found in matches.skip(skipped).take(taken) {
            replaced.push_str(&text[copied..found.start]);
            copied = found.end;
            match replacement.contains('\\') {
                true => expand(
                    replacement,
                    text,
                    &pattern.captures(text, found),
                    &mut replaced,
                ),
                false => replaced.push_str(replacement),
            }
        }
        Ok(Some(match replaced.is_empty() {
            true => Cow::Borrowed(&text[copied..]),
            false => Cow::Owned(replaced + &text[copied..]),
        }))
    })
}

fn replace_first<'a>(pattern: &Pattern, text: &'a str, replacement: &str) -> Cow<'a, str> {
    let Some(captures) = pattern.first_captures(text) else {
        return text.into();
    };
    let found = captures[0].clone().unwrap_or_default();
    let mut replaced = text[..found.start].to_owned();
    expand(replacement, text, &captures, &mut replaced);
    (replaced + &text[found.end..]).into()
}

/// Appends `replacement`, in which `\1` to `\9` are groups, `\&` is the match and `\\` a backslash.
fn expand(replacement: &str, text: &str, captures: &Captures, output: &mut String) {
    let mut chars = replacement.chars().peekable();
    while let Some(c) = chars.next() {
        match chars.next_if(|next| c == '\\' && matches!(next, '1'..='9' | '&' | '\\')) {
            None | Some('\\') => output.push(c),
            Some(group) => {
                let span = captures.get(group.to_digit(10).unwrap_or(0) as usize);
                output.push_str(span.cloned().flatten().map_or("", |span| &text[span]));
            }
        }
    }
}
