//! PostgreSQL's precedence, for the operators to which `sqlparser` gives another.
//!
//! | Written | Means | `sqlparser` 0.62 reads |
//! |---|---|---|
//! | `a IS DISTINCT FROM b AND c` | `(a IS DISTINCT FROM b) AND c` | `a IS DISTINCT FROM (b AND c)` |
//! | `-3 ^ 2` | `(-3) ^ 2` | `-(3 ^ 2)` |
//! | `~a + b`, and so `@`, `\|/` and `\|\|/` | `~(a + b)` | `(~a) + b` |
//! | `a = s ~ p`, and the other matches | `a = (s ~ p)` | `(a = s) ~ p` |
//! | `a ISNULL` | `a IS NULL` | `a AS isnull` |
//!
//! `-x ^ 2` is refused. To PostgreSQL it is `(-x) ^ 2`, which nobody who writes `exp(-x^2)` means.

use datafusion::sql::sqlparser::ast::{Expr, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

type Parsed = Option<Result<Expr, ParserError>>;

fn level(precedence: Precedence) -> u8 {
    PostgreSqlDialect {}.prec_value(precedence)
}

fn is_isnull(token: &Token) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("isnull"))
}

/// That of the next token as an operator after its first operand, if `sqlparser` has it wrong.
pub(super) fn next_precedence(parser: &Parser) -> Option<u8> {
    match &parser.peek_token_ref().token {
        Token::Tilde
        | Token::TildeAsterisk
        | Token::ExclamationMarkTilde
        | Token::ExclamationMarkTildeAsterisk
        | Token::DoubleTilde
        | Token::DoubleTildeAsterisk
        | Token::ExclamationMarkDoubleTilde
        | Token::ExclamationMarkDoubleTildeAsterisk => Some(level(Precedence::PgOther)),
        token if is_isnull(token) => Some(level(Precedence::Is)),
        _ => None,
    }
}

pub(super) fn parse_prefix(parser: &mut Parser) -> Parsed {
    let (op, precedence) = match parser.peek_token_ref().token {
        Token::Minus => (UnaryOperator::Minus, Precedence::AtTz),
        Token::Plus => (UnaryOperator::Plus, Precedence::AtTz),
        Token::Tilde => (UnaryOperator::BitwiseNot, Precedence::PgOther),
        Token::AtSign => (UnaryOperator::PGAbs, Precedence::PgOther),
        Token::PGSquareRoot => (UnaryOperator::PGSquareRoot, Precedence::PgOther),
        Token::PGCubeRoot => (UnaryOperator::PGCubeRoot, Precedence::PgOther),
        _ => return None,
    };
    parser.advance_token();
    let operand = parser.parse_subexpr(level(precedence)).and_then(|operand| {
        let is_raised = parser.peek_token_ref().token == Token::Caret;
        match op == UnaryOperator::Minus && is_raised && !matches!(operand, Expr::Value(_)) {
            true => Err(ParserError::ParserError(format!(
                "-{operand}^n is ambiguous; write -({operand}^n) or (-{operand})^n"
            ))),
            false => Ok(Box::new(operand)),
        }
    });
    Some(operand.map(|expr| Expr::UnaryOp { op, expr }))
}

pub(super) fn parse_infix(parser: &mut Parser, left: &Expr) -> Parsed {
    use Keyword::{DISTINCT, FROM, IS, NOT};
    let build = if parser.parse_keywords(&[IS, DISTINCT, FROM]) {
        Expr::IsDistinctFrom
    } else if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
        Expr::IsNotDistinctFrom
    } else if is_isnull(&parser.peek_token_ref().token) {
        parser.advance_token();
        return Some(Ok(Expr::IsNull(Box::new(left.clone()))));
    } else {
        return None;
    };
    let right = parser.parse_subexpr(level(Precedence::Is));
    Some(right.map(|right| build(Box::new(left.clone()), Box::new(right))))
}
