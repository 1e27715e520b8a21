//! Parses the expressions that start with a parenthesis of their own, where `sqlparser` guesses wrongly what follows:
//! `ANY ((SELECT 1) UNION (SELECT 2))`, `IN ((SELECT 1), 2)` and `ROLLUP ((a + b) / 2)`.

use std::collections::HashSet;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::parse::keyword;

/// Makes a list of each member of `ROLLUP`, `CUBE` or `GROUPING SETS` that only starts like one. `tokens` has no whitespace.
pub(super) fn enclose_grouping_members(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let is_member_end = |place: usize| {
        (tokens.get(place)).is_none_or(|next| matches!(next.token, Token::Comma | Token::RParen))
    };
    let (mut starts, mut ends) = (HashSet::new(), HashSet::new());
    // The places of the open parentheses, and of those among them whose current member is to be enclosed.
    let (mut open, mut enclosed_in) = (Vec::new(), Vec::new());
    for (place, token) in tokens.iter().enumerate() {
        if is_member_end(place)
            && enclosed_in
                .last()
                .is_some_and(|list| open.last() == Some(list))
        {
            enclosed_in.pop();
            ends.insert(place);
        }
        match token.token {
            Token::LParen | Token::LBracket => open.push(place),
            Token::RParen | Token::RBracket => {
                if let (Some(start), Some(&list @ 1..)) = (open.pop(), open.last())
                    && matches!(
                        keyword(&tokens[list - 1]),
                        Keyword::ROLLUP | Keyword::CUBE | Keyword::SETS
                    )
                    && (start == list + 1 || tokens[start - 1].token == Token::Comma)
                    && (!is_member_end(place + 1)
                        || matches!(keyword(&tokens[start + 1]), Keyword::SELECT | Keyword::WITH))
                {
                    starts.insert(start);
                    enclosed_in.push(list);
                }
            }
            _ => {}
        }
    }
    let mut spelled = Vec::with_capacity(tokens.len());
    for (place, token) in tokens.into_iter().enumerate() {
        spelled.extend(
            ends.contains(&place)
                .then(|| TokenWithSpan::wrap(Token::RParen)),
        );
        spelled.extend(
            starts
                .contains(&place)
                .then(|| TokenWithSpan::wrap(Token::LParen)),
        );
        spelled.push(token);
    }
    spelled
}

/// If a query in parentheses starts after `skipped` tokens, the token that follows it.
fn after_query<'a>(parser: &'a Parser, skipped: usize) -> Option<&'a TokenWithSpan> {
    let tokens = (parser.index()..).map(|place| parser.token_at(place));
    let tokens = tokens.filter(|token| !matches!(token.token, Token::Whitespace(_)));
    let mut tokens = tokens
        .take_while(|token| token.token != Token::EOF)
        .skip(skipped)
        .peekable();
    let mut depth = 0;
    while tokens
        .next_if(|token| token.token == Token::LParen)
        .is_some()
    {
        depth += 1;
    }
    if depth == 0 || !matches!(keyword(tokens.next()?), Keyword::SELECT | Keyword::WITH) {
        return None;
    }
    while depth > 0 {
        match tokens.next()?.token {
            Token::LParen => depth += 1,
            Token::RParen => depth -= 1,
            _ => {}
        }
    }
    tokens.next()
}

fn continues_query(token: &TokenWithSpan) -> bool {
    use Keyword::{EXCEPT, INTERSECT, LIMIT, OFFSET, ORDER, UNION};
    matches!(
        keyword(token),
        UNION | EXCEPT | INTERSECT | ORDER | LIMIT | OFFSET
    )
}

/// The whole of `(SELECT 1) UNION (SELECT 2)`, just after a parenthesis has opened.
pub(super) fn parse_query(parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
    let before = |count| {
        parser
            .index()
            .checked_sub(count)
            .map(|place| parser.token_at(place))
    };
    let next = after_query(parser, 0)
        .filter(|_| before(1).is_some_and(|token| token.token == Token::LParen))?;
    // In `array_agg((SELECT 1) ORDER BY x)`, the order is the aggregate's.
    let is_quantified = before(2)
        .is_some_and(|token| matches!(keyword(token), Keyword::ANY | Keyword::ALL | Keyword::SOME));
    let is_query = continues_query(next) && (keyword(next) != Keyword::ORDER || is_quantified);
    is_query.then(|| parser.parse_query().map(Expr::Subquery))
}

/// `[NOT] IN` with a list whose first item starts with a subquery.
pub(super) fn parse_list(parser: &mut Parser, left: &Expr) -> Option<Result<Expr, ParserError>> {
    let negated = keyword(parser.peek_token_ref()) == Keyword::NOT;
    let words = 1 + usize::from(negated);
    if keyword(parser.peek_nth_token_ref(words - 1)) != Keyword::IN
        || parser.peek_nth_token_ref(words).token != Token::LParen
    {
        return None;
    }
    after_query(parser, words + 1)
        .filter(|next| next.token != Token::RParen && !continues_query(next))?;
    (0..=words).for_each(|_| parser.advance_token());
    Some(
        parser
            .parse_comma_separated(Parser::parse_expr)
            .and_then(|list| {
                parser.expect_token(&Token::RParen)?;
                Ok(Expr::InList {
                    expr: Box::new(left.clone()),
                    list,
                    negated,
                })
            }),
    )
}
