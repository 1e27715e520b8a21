//! Splits a script into statements, parses each when its turn comes, and refuses deep nesting.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser;
use datafusion::sql::parser::{CopyToSource, DFParserBuilder};
use datafusion::sql::sqlparser::ast::{Expr, Query, SetExpr, Visit, Visitor};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::copy::{CopyOptions, copy_within};
use super::dialect::{ManylaneDialect, expand_shorthands, visit_statement};
use super::parentheses::enclose_grouping_members;

/// The deepest that a statement may nest. Each operator in a chain such as `a + b + c` is a level.
pub const MAX_NESTING: usize = 1000;

/// A thread's stack that is large enough to plan and run any statement within [`MAX_NESTING`].
/// Only the part that is used takes memory.
pub const STACK_BYTES: usize = 256 << 20;

/// The most tokens without a comma. Even the syntax tree of so many can be dropped within
/// [`STACK_BYTES`].
const MAX_CHAIN_TOKENS: usize = 200_000;

/// DataFusion's `SHOW TABLES` also lists its own views.
const OWN_TABLES: &str = "SELECT table_name AS name, table_type AS type FROM information_schema.tables \
                          WHERE table_schema <> 'information_schema' ORDER BY name";

/// One parsed statement.
#[derive(Debug)]
pub struct Statement {
    /// DataFusion's syntax tree.
    #[doc(hidden)]
    pub tree: parser::Statement,
    /// If present, `tree` is a query, and the result is about its columns.
    #[doc(hidden)]
    pub report: Option<ReportKind>,
    /// For a `COPY` or an `EXPLAIN`, a plan to take instead of its query.
    #[doc(hidden)]
    pub input: Option<Arc<LogicalPlan>>,
}

/// A derived one is inlined, which would compile the cloning of every kind of syntax node in each caller's crate.
impl Clone for Statement {
    #[inline(never)]
    fn clone(&self) -> Self {
        Self {
            tree: self.tree.clone(),
            report: self.report,
            input: self.input.clone(),
        }
    }
}

impl Statement {
    /// Whether it has a result, as a query, `SHOW` or `EXPLAIN` does. `EXECUTE` may have one.
    pub fn may_give_rows(&self) -> bool {
        use datafusion::sql::sqlparser::ast::Statement as S;
        match &self.tree {
            parser::Statement::Statement(tree) => match &**tree {
                S::Query(query) => {
                    !matches!(&*query.body, SetExpr::Select(select) if select.into.is_some())
                }
                S::Explain { .. } | S::ExplainTable { .. } | S::Execute { .. } => true,
                S::ShowVariable { .. } | S::ShowTables { .. } | S::ShowColumns { .. } => true,
                S::ShowCreate { .. } | S::ShowFunctions { .. } => true,
                _ => false,
            },
            tree => matches!(tree, parser::Statement::Explain(_)),
        }
    }
}

/// A statement that gives a row for each column of a query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReportKind {
    /// `DESCRIBE`: names and types.
    Describe,
    /// `SUMMARIZE`: statistics of the values.
    Summarize,
}

/// The statements of `script`. A mistake in one does not keep those before it from running.
pub fn statements(script: &str) -> impl Iterator<Item = Result<Statement>> + use<> {
    let script = script.strip_prefix('\u{feff}').unwrap_or(script);
    let mut tokens = Vec::new();
    let mut error = Tokenizer::new(&ManylaneDialect, script)
        .tokenize_with_location_into_buf(&mut tokens)
        .err();
    let mut tokens = tokens
        .into_iter()
        .filter(|token| !matches!(token.token, Token::Whitespace(_)));
    std::iter::from_fn(move || {
        let mut statement = Vec::new();
        for token in tokens.by_ref() {
            match token.token {
                Token::SemiColon if statement.is_empty() => {}
                Token::SemiColon => return Some(parse(statement)),
                _ => statement.push(token),
            }
        }
        match error.take() {
            Some(error) => Some(Err(ParserError::from(error).into())),
            None => (!statement.is_empty()).then(|| parse(statement)),
        }
    })
}

fn parse(tokens: Vec<TokenWithSpan>) -> Result<Statement> {
    match longest_chain(&tokens) {
        length if length <= MAX_NESTING => parse_here(tokens),
        // The tree may be too deep for the caller's stack even to drop.
        ..=MAX_CHAIN_TOKENS => std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn(|| parse_here(tokens))?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        _ => Err(plan_datafusion_err!(
            "an expression is longer than {MAX_CHAIN_TOKENS} tokens; put long lists of values in \
             IN (...) or in a table"
        )),
    }
}

/// Of a word without quotes.
pub(super) fn keyword(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// Leaves in `tokens` the query that they ask for a report on, if they do.
fn take_report(tokens: &mut Vec<TokenWithSpan>) -> Option<ReportKind> {
    let report = match &*tokens[0].to_string().to_uppercase() {
        "DESCRIBE" | "DESC" => ReportKind::Describe,
        "SUMMARIZE" => ReportKind::Summarize,
        _ => return None,
    };
    let next = tokens
        .get(1)
        .map(|token| (keyword(token), token.token == Token::LParen));
    let (len, start) = match next {
        Some(
            (Keyword::SELECT | Keyword::WITH | Keyword::FROM | Keyword::VALUES, _) | (_, true),
        ) => (1, None),
        Some((Keyword::TABLE, _)) => (2, Some("FROM")),
        _ => (1, Some("FROM")),
    };
    tokens.splice(
        ..len,
        start.map(Token::make_keyword).map(TokenWithSpan::wrap),
    );
    Some(report)
}

fn parse_here(mut tokens: Vec<TokenWithSpan>) -> Result<Statement> {
    let is_word = |token: &TokenWithSpan, word: &str| matches!(&token.token, Token::Word(own) if own.quote_style.is_none() && own.value.eq_ignore_ascii_case(word));
    let is_pair = |pair: &[TokenWithSpan], [a, b]: [&str; 2]| matches!(pair, [first, second] if is_word(first, a) && is_word(second, b));
    if is_pair(&tokens, ["SHOW", "TABLES"]) {
        tokens = Tokenizer::new(&ManylaneDialect, OWN_TABLES)
            .tokenize_with_location()
            .map_err(ParserError::from)?;
    }
    // The parser would take the word for an alias, and join every row with every other.
    if tokens
        .windows(2)
        .any(|pair| is_pair(pair, ["POSITIONAL", "JOIN"]))
    {
        return plan_err!("there is no POSITIONAL JOIN; join on row_number() OVER ()");
    }
    let (report, brackets) = (take_report(&mut tokens), CopyOptions::take(&mut tokens)?);
    let parser = DFParserBuilder::new(enclose_grouping_members(expand_shorthands(tokens)))
        .with_dialect(&ManylaneDialect);
    let parsed = parser
        .with_recursion_limit(MAX_NESTING)
        .build()?
        .parse_statements();
    let statement = match parsed {
        Ok(mut statements) => statements.pop_front(),
        Err(error) => match error.find_root() {
            DataFusionError::SQL(cause, _) if **cause == ParserError::RecursionLimitExceeded => {
                None
            }
            _ => return Err(error),
        },
    };
    let Some(mut statement) = statement.filter(|statement| !is_too_deep(statement)) else {
        return plan_err!(
            "the statement nests more than {MAX_NESTING} levels deep; use IN (...) for a long chain \
             of OR, or compute part of it in a table first"
        );
    };
    let ControlFlow::Continue(()) = visit_statement(&mut statement, &mut ManylaneDialect);
    copy_within(&mut statement)
        .map(|copy| brackets.add_to(copy))
        .transpose()?;
    Ok(Statement {
        tree: statement,
        report,
        input: None,
    })
}

/// A bound on the depth of the tree that `tokens` make: a comma ends a chain of operators, but not
/// one of `UNION`s or of the brackets around it.
fn longest_chain(tokens: &[TokenWithSpan]) -> usize {
    #[derive(Clone, Copy, Default)]
    struct Bracket {
        /// The length that a comma goes back to.
        base: usize,
        /// The greatest length inside. Operators after the bracket add to it.
        longest: usize,
    }
    let (mut length, mut current, mut outer) = (0, Bracket::default(), Vec::new());
    for token in tokens {
        length += 1;
        current.longest = current.longest.max(length);
        match &token.token {
            Token::LParen | Token::LBracket | Token::LBrace => {
                outer.push(std::mem::replace(
                    &mut current,
                    Bracket {
                        base: length,
                        longest: length,
                    },
                ));
            }
            Token::RParen | Token::RBracket | Token::RBrace => {
                length = current.longest;
                current = outer.pop().unwrap_or(current);
                current.longest = current.longest.max(length);
            }
            Token::Comma => length = current.base,
            Token::Word(word) if is_set_operator(word.keyword) => {
                current.base += 1;
                length = current.base;
            }
            _ => {}
        }
    }
    outer.iter().fold(current.longest, |longest, bracket| {
        longest.max(bracket.longest)
    })
}

fn is_set_operator(keyword: Keyword) -> bool {
    matches!(
        keyword,
        Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT | Keyword::MINUS
    )
}

fn is_too_deep(mut statement: &parser::Statement) -> bool {
    let mut depth = NestingDepth::default();
    let visited = loop {
        match statement {
            parser::Statement::Explain(explain) if depth.enter(1).is_continue() => {
                statement = &explain.statement;
            }
            parser::Statement::Explain(_) => return true,
            parser::Statement::Statement(statement) => break statement.visit(&mut depth),
            parser::Statement::CopyTo(copy) => match &copy.source {
                CopyToSource::Query(query) => break query.visit(&mut depth),
                CopyToSource::Relation(_) => return false,
            },
            parser::Statement::CreateExternalTable(table) => {
                return table.columns.visit(&mut depth).is_break()
                    || table.order_exprs.visit(&mut depth).is_break();
            }
            parser::Statement::Reset(_) => return false,
        }
    };
    visited.is_break()
}

/// The current depth. A visit stops as soon as it passes the limit.
#[derive(Default)]
struct NestingDepth(usize);

impl NestingDepth {
    fn enter(&mut self, levels: usize) -> ControlFlow<()> {
        self.0 += levels;
        if self.0 > MAX_NESTING {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn leave(&mut self, levels: usize) -> ControlFlow<()> {
        self.0 -= levels;
        ControlFlow::Continue(())
    }
}

/// A query is one level, and one more for each `UNION` in a chain.
fn levels<'a>(query: &'a Query) -> usize {
    let left = |body: &&'a SetExpr| match body {
        SetExpr::SetOperation { left, .. } => Some(&**left),
        _ => None,
    };
    std::iter::successors(Some(&*query.body), left).count()
}

impl Visitor for NestingDepth {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.enter(levels(query))
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.leave(levels(query))
    }

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.enter(1)
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.leave(1)
    }
}
