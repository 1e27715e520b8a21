//! What the line editor asks of the shell: completions, colours, and whether a line is complete.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use datafusion::arrow::array::AsArray;
use datafusion::sql::sqlparser::ast::{Ident, Value};
use futures::TryStreamExt;
use manylane::Session;
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Helper};
use tokio::runtime::Handle;

use super::commands::COMMANDS;
use super::lexer::{Token, TokenKind, is_complete, tokens};

/// The longest that a key waits for a file's columns.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(2);

const KEYWORDS: &str = "ALL ANALYZE AND AS ASC BETWEEN BY CASE CAST COPY CREATE CROSS CURRENT DELETE DESC DESCRIBE \
    DISTINCT DROP ELSE END EXCEPT EXCLUDE EXISTS EXPLAIN FALSE FILTER FOLLOWING FROM FULL FUNCTION GROUP HAVING ILIKE \
    IN INNER INSERT INTERSECT INTERVAL INTO IS JOIN LEFT LIKE LIMIT NOT NULL NULLS OFFSET ON OR ORDER OVER PARTITION \
    PRECEDING QUALIFY RANGE REPLACE RETURN RETURNS RIGHT ROWS SELECT SET SHOW SUMMARIZE TABLE TABLES THEN TO TRUE \
    UNBOUNDED UNION UPDATE USING VALUES VIEW WHEN WHERE WINDOW WITH";

const READERS: [&str; 4] = ["read_csv", "read_json", "read_parquet", "read_arrow"];

pub struct EditorHelper {
    pub session: Session,
    pub runtime: Handle,
}

fn is_keyword(word: &str) -> bool {
    KEYWORDS
        .split_whitespace()
        .any(|keyword| keyword.eq_ignore_ascii_case(word))
}

/// `name` as a statement must have it. A column's letters may be in any case, and a table's only in lower case.
fn spelled(name: &str, is_column: bool) -> String {
    let is_word = matches!(
        tokens(name).collect::<Vec<_>>()[..],
        [Token {
            kind: TokenKind::Word,
            ..
        }]
    );
    match is_word && !is_keyword(name) && (is_column || name == name.to_lowercase()) {
        true => name.to_owned(),
        false => Ident::with_quote('"', name).to_string(),
    }
}

impl EditorHelper {
    /// The first column of the answer to `sql`, or nothing if that fails or is slow.
    fn ask(&self, sql: &str) -> Vec<String> {
        let ask = async { self.session.sql(sql).await?.try_collect::<Vec<_>>().await };
        let batches = self
            .runtime
            .block_on(async { tokio::time::timeout(COMPLETION_TIMEOUT, ask).await });
        let batches = batches.into_iter().flatten().flatten().collect::<Vec<_>>();
        let columns = batches
            .iter()
            .filter_map(|batch| batch.column(0).as_string_opt::<i32>());
        columns.flatten().flatten().map(str::to_owned).collect()
    }

    /// The columns of the `tables` and files that `line` names, or else of all tables.
    fn columns(&self, line: &str, tables: &[String]) -> Vec<String> {
        let is_named = |table: &&String| {
            tokens(line).any(|token| token.text.trim_matches('"').eq_ignore_ascii_case(table))
        };
        let files = tokens(line).filter(|token| token.kind == TokenKind::Text && token.is_whole);
        let files = files.map(|token| token.text.trim_matches('\''));
        let files = files.filter(|path| {
            !path.contains("://") && (path.contains("*.") || std::path::Path::new(path).is_file())
        });
        let named = tables
            .iter()
            .filter(is_named)
            .map(|table| spelled(table, false));
        let mut sources: Vec<String> = named
            .chain(files.map(|path| Value::SingleQuotedString(path.to_owned()).to_string()))
            .collect();
        if sources.is_empty() {
            sources.extend(tables.iter().map(|table| spelled(table, false)));
        }
        sources
            .iter()
            .flat_map(|source| self.ask(&format!("DESCRIBE {source}")))
            .collect()
    }

    /// The names that `stem` starts, if it follows the word `before`.
    fn names(&self, line: &str, stem: &str, before: &str) -> BTreeSet<String> {
        let stem = stem.trim_start_matches('"');
        let starts = |name: &&String| name.to_lowercase().starts_with(&stem.to_lowercase());
        let tables = self.ask(super::commands::TABLES);
        let mut found: BTreeSet<String> = tables
            .iter()
            .filter(starts)
            .map(|table| spelled(table, false))
            .collect();
        if [
            "FROM",
            "JOIN",
            "INTO",
            "TABLE",
            "UPDATE",
            "DESCRIBE",
            "SUMMARIZE",
            "COPY",
        ]
        .contains(&&*before.to_uppercase())
        {
            found.extend(READERS.map(str::to_owned).iter().filter(starts).cloned());
        } else {
            let columns = self.columns(line, &tables);
            let columns: BTreeSet<_> = columns
                .iter()
                .filter(starts)
                .map(|name| spelled(name, true))
                .collect();
            found = if columns.is_empty() { found } else { columns };
        }
        if found.is_empty() && !stem.is_empty() {
            let (state, is_lower) = (
                self.session.context().state(),
                stem.starts_with(char::is_lowercase),
            );
            let cased = |keyword: &str| {
                if is_lower {
                    keyword.to_lowercase()
                } else {
                    keyword.to_owned()
                }
            };
            found.extend(
                KEYWORDS
                    .split_whitespace()
                    .map(cased)
                    .filter(|keyword| starts(&keyword)),
            );
            let functions = (state.scalar_functions().keys())
                .chain(state.aggregate_functions().keys())
                .chain(state.window_functions().keys());
            found.extend(functions.filter(|name| is_lower && starts(name)).cloned());
        }
        found
    }
}

impl Completer for EditorHelper {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        at: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let mut typed: Vec<Token<'_>> = tokens(&line[..at]).collect();
        let (start, names): (usize, BTreeSet<String>) = match typed.last().copied() {
            _ if line.starts_with('.') && !line[..at].contains(' ') => {
                let names = COMMANDS
                    .iter()
                    .filter_map(|(usage, _)| usage.split(' ').next());
                (
                    0,
                    names
                        .filter(|name| name.starts_with(&line[..at]))
                        .map(str::to_owned)
                        .collect(),
                )
            }
            Some(Token {
                kind: TokenKind::Text,
                is_whole: false,
                start,
                text,
            }) => {
                let (_, files) = FilenameCompleter::new().complete_path(text, text.len())?;
                return Ok((start + 1, files));
            }
            _ if line.starts_with(".read ") => {
                return FilenameCompleter::new().complete_path(line, at);
            }
            _ => {
                let stem = typed.pop_if(|last| {
                    last.kind == TokenKind::Word || last.kind == TokenKind::Name && !last.is_whole
                });
                let before = typed
                    .iter()
                    .rfind(|token| !token.text.trim().is_empty())
                    .map_or("", |token| token.text);
                (
                    stem.map_or(at, |stem| stem.start),
                    self.names(line, stem.map_or("", |stem| stem.text), before),
                )
            }
        };
        let pair = |name: String| Pair {
            display: crate::terminal_table::printable(&name),
            replacement: name,
        };
        Ok((start, names.into_iter().map(pair).collect()))
    }
}

impl Highlighter for EditorHelper {
    fn highlight<'a>(&self, line: &'a str, _: usize) -> Cow<'a, str> {
        let paint = |token: Token<'_>| {
            let colour = match token.kind {
                TokenKind::Word if is_keyword(token.text) => "1;34",
                TokenKind::Text => "32",
                TokenKind::Number => "35",
                TokenKind::Comment => "2",
                _ => return token.text.to_owned(),
            };
            format!("\x1b[{colour}m{}\x1b[0m", token.text)
        };
        tokens(line).map(paint).collect()
    }

    fn highlight_char(&self, _: &str, _: usize, kind: CmdKind) -> bool {
        kind != CmdKind::MoveCursor
    }
}

impl Validator for EditorHelper {
    fn validate(&self, context: &mut ValidationContext<'_>) -> rustyline::Result<ValidationResult> {
        Ok(
            match super::commands::is_command(context.input()) || is_complete(context.input()) {
                true => ValidationResult::Valid(None),
                false => ValidationResult::Incomplete,
            },
        )
    }
}

impl Hinter for EditorHelper {
    type Hint = String;
}

impl Helper for EditorHelper {}
