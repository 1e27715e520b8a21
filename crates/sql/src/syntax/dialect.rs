//! manylane's SQL dialect: PostgreSQL's, so that `x^2` is a power, with `* EXCLUDE`, `* EXCEPT`,
//! `* REPLACE`, `{'key': value}` and `FROM` first.

use std::any::TypeId;
use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::{
    Ident, JoinOperator, Select, SelectFlavor, SelectItem, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use manylane_common::join;

use super::parse::keyword;
use super::{expansions, parentheses, precedence};
use crate::settings::{PARTITIONS_SETTING, THREADS_SETTING};

/// PostgreSQL's dialect for `sqlparser`, with `* EXCLUDE`, `* EXCEPT`, `* REPLACE`, `{'key': value}` and `FROM` first.
#[derive(Debug)]
pub struct ManylaneDialect;

const POSTGRES: PostgreSqlDialect = PostgreSqlDialect {};

/// Answers each question as PostgreSQL's dialect does.
macro_rules! as_postgres {
    ($($name:ident($($argument:ident: $ty:ty)?) -> $result:ty;)* [$($flag:ident)*]) => {
        $(fn $name(&self, $($argument: $ty)?) -> $result { POSTGRES.$name($($argument)?) })*
        $(fn $flag(&self) -> bool { POSTGRES.$flag() })*
    };
}

/// Walks `visitor` over all the SQL within `statement`, including that under DataFusion's `EXPLAIN` and `COPY`.
pub fn visit_statement<V: VisitorMut>(
    statement: &mut Statement,
    visitor: &mut V,
) -> ControlFlow<V::Break> {
    match statement {
        Statement::Statement(statement) => statement.visit(visitor),
        Statement::Explain(explain) => visit_statement(&mut explain.statement, visitor),
        Statement::CopyTo(CopyToStatement {
            source: CopyToSource::Query(query),
            ..
        }) => query.visit(visitor),
        _ => ControlFlow::Continue(()),
    }
}

/// Spells out what the parser would refuse: `FROM t WHERE ...` without `SELECT *`, a column named `user`, and
/// `trim(LEADING FROM text)`.
pub(super) fn expand_shorthands(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    #[derive(Clone, Copy, Default)]
    enum QueryPhase {
        #[default]
        Unstarted,
        /// By the `FROM` at this place.
        FromFirst(usize),
        Started,
        Inserting,
    }
    let (mut query, mut outer, mut places) = (QueryPhase::default(), Vec::new(), HashSet::new());
    for (place, token) in tokens.iter().enumerate() {
        use Keyword as K;
        query = match (query, &token.token, keyword(token)) {
            (_, Token::LParen, _) => {
                outer.push(query);
                QueryPhase::Unstarted
            }
            (_, Token::RParen, _) => outer.pop().unwrap_or_default(),
            (_, _, K::SELECT | K::DELETE | K::UPDATE | K::SHOW) => QueryPhase::Started,
            (_, _, K::UNION | K::INTERSECT) => QueryPhase::Unstarted,
            (_, _, K::EXCEPT) if tokens.get(place + 1).map(keyword) == Some(K::FROM) => {
                QueryPhase::Unstarted
            }
            (QueryPhase::Unstarted, _, K::INSERT) => QueryPhase::Inserting,
            (QueryPhase::Inserting, _, K::FROM) => {
                places.insert(place);
                QueryPhase::Started
            }
            (QueryPhase::Unstarted, _, K::FROM) => QueryPhase::FromFirst(place),
            (QueryPhase::FromFirst(from), _, K::WHERE | K::GROUP | K::QUALIFY) => {
                places.insert(from);
                QueryPhase::Started
            }
            _ => query,
        };
    }
    let mut spelled = Vec::with_capacity(tokens.len());
    for (place, mut token) in tokens.into_iter().enumerate() {
        if places.contains(&place) {
            spelled.extend([Token::make_keyword("SELECT"), Token::Mul].map(TokenWithSpan::wrap));
        }
        if let Token::Word(word) = &mut token.token
            && word.keyword == Keyword::USER
        {
            word.keyword = Keyword::NoKeyword;
        }
        if keyword(&token) == Keyword::FROM
            && let [.., name, open, side] = &spelled[..]
            && (keyword(name), &open.token) == (Keyword::TRIM, &Token::LParen)
            && matches!(
                keyword(side),
                Keyword::BOTH | Keyword::LEADING | Keyword::TRAILING
            )
        {
            spelled.push(TokenWithSpan::wrap(Token::SingleQuotedString(
                " ".to_owned(),
            )));
        }
        spelled.push(token);
    }
    spelled
}

/// Spells out what DataFusion would misread.
impl VisitorMut for ManylaneDialect {
    type Break = std::convert::Infallible;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Self::Break> {
        if let ast::Statement::ShowVariable { variable } = statement
            && join(&*variable, ".").eq_ignore_ascii_case(THREADS_SETTING)
        {
            *variable = PARTITIONS_SETTING.split('.').map(Ident::new).collect();
        }
        match statement {
            // All tables and views are temporary, and DataFusion refuses the word.
            ast::Statement::CreateTable(table) => table.temporary = false,
            ast::Statement::CreateView(view) => view.temporary = false,
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Self::Break> {
        expansions::expand_fetch(query);
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Self::Break> {
        expansions::expand_empty_frame(expr);
        ControlFlow::Continue(())
    }

    /// DataFusion takes `FROM t` alone to select no columns.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![SelectItem::Wildcard(Default::default())];
        }
        expansions::expand_grouping(select);
        for join in select.from.iter_mut().flat_map(|tables| &mut tables.joins) {
            match &join.join_operator {
                JoinOperator::Semi(on) => join.join_operator = JoinOperator::LeftSemi(on.clone()),
                JoinOperator::Anti(on) => join.join_operator = JoinOperator::LeftAnti(on.clone()),
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }
}

impl Dialect for ManylaneDialect {
    /// The parser asks for PostgreSQL by its type in many places.
    fn dialect(&self) -> TypeId {
        POSTGRES.dialect()
    }

    fn supports_select_wildcard_exclude(&self) -> bool {
        true
    }

    fn supports_select_wildcard_except(&self) -> bool {
        true
    }

    fn supports_select_wildcard_replace(&self) -> bool {
        true
    }

    fn supports_projection_trailing_commas(&self) -> bool {
        true
    }

    fn supports_dictionary_syntax(&self) -> bool {
        true
    }

    fn supports_from_first_select(&self) -> bool {
        true
    }

    /// Otherwise `x>-1` would have the operator `>-`.
    fn is_custom_operator_part(&self, ch: char) -> bool {
        !matches!(ch, '-' | '+') && POSTGRES.is_custom_operator_part(ch)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        (precedence::next_precedence(parser).map(Ok))
            .or_else(|| POSTGRES.get_next_precedence(parser))
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<ast::Expr, ParserError>> {
        precedence::parse_prefix(parser).or_else(|| parentheses::parse_query(parser))
    }

    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &ast::Expr,
        _: u8,
    ) -> Option<Result<ast::Expr, ParserError>> {
        precedence::parse_infix(parser, left).or_else(|| parentheses::parse_list(parser, left))
    }

    as_postgres! {
        identifier_quote_style(identifier: &str) -> Option<char>;
        is_delimited_identifier_start(ch: char) -> bool;
        is_identifier_start(ch: char) -> bool;
        is_identifier_part(ch: char) -> bool;
        is_reserved_for_identifier(keyword: Keyword) -> bool;
        prec_value(precedence: Precedence) -> u8;
        [allow_extract_custom allow_extract_single_quotes supports_unicode_string_literal
        supports_filter_during_aggregation supports_group_by_expr supports_create_index_with_clause
        supports_explain_with_utility_options supports_listen_notify supports_factorial_operator
        supports_bitwise_shift_operators supports_comment_on supports_load_extension
        supports_named_fn_args_with_colon_operator supports_named_fn_args_with_expr_name
        supports_empty_projections supports_nested_comments supports_string_escape_constant
        supports_numeric_literal_underscores supports_array_typedef_with_brackets
        supports_geometric_types supports_set_names supports_alter_column_type_using
        supports_notnull_operator supports_interval_options supports_insert_table_alias
        supports_create_table_like_parenthesized supports_select_wildcard_with_alias
        supports_comma_separated_trim supports_xml_expressions supports_comment_optimizer_hint]
    }
}
