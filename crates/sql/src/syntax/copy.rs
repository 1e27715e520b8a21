//! `COPY t TO 'out' (FORMAT parquet, PARTITION_BY (k))`, in the terms of DataFusion's `COPY`.

use datafusion::common::{Result, plan_err};
use datafusion::sql::parser::{CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::{Expr, Value};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::dialect::ManylaneDialect;
use super::option_value::OptionValue;
use super::parse::keyword;
use crate::time_format::chrono_format;

/// The options in brackets after the target.
#[derive(Default)]
pub(crate) struct CopyOptions(Vec<(String, Expr)>);

impl CopyOptions {
    /// Takes them out of the `tokens` of a `COPY`, and makes its source a query.
    pub(crate) fn take(tokens: &mut Vec<TokenWithSpan>) -> Result<Self> {
        let is_prefix = |token: &TokenWithSpan| {
            matches!(
                keyword(token),
                Keyword::EXPLAIN | Keyword::ANALYZE | Keyword::VERBOSE
            )
        };
        let start = tokens.iter().take_while(|token| is_prefix(token)).count();
        if tokens.get(start).map(keyword) != Some(Keyword::COPY) {
            return Ok(Self::default());
        }
        let mut depth = 0;
        let Some(mut to) = tokens.iter().position(|token| {
            depth +=
                i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
            depth == 0 && keyword(token) == Keyword::TO
        }) else {
            return plan_err!(
                "COPY needs TO and a file's name; to load a file, use INSERT INTO t FROM 'file'"
            );
        };
        if tokens[start + 1].token != Token::LParen {
            tokens.insert(to, TokenWithSpan::wrap(Token::RParen));
            let opening = [Token::LParen, Token::make_keyword("FROM")].map(TokenWithSpan::wrap);
            tokens.splice(start + 1..start + 1, opening);
            to += 3;
        }
        let has_with = tokens.get(to + 2).map(keyword) == Some(Keyword::WITH);
        let open = to + 2 + usize::from(has_with);
        if tokens
            .get(open)
            .is_none_or(|token| token.token != Token::LParen)
        {
            return Ok(Self::default());
        }
        let mut parser =
            Parser::new(&ManylaneDialect).with_tokens_with_locations(tokens.split_off(open + 1));
        tokens.truncate(to + 2);
        let options = parser.parse_comma_separated(|parser| {
            let name = parser.parse_identifier()?.value.to_lowercase();
            let _ = parser.consume_token(&Token::Eq);
            Ok(match parser.peek_token_ref().token {
                Token::Comma | Token::RParen => (name, Expr::value(Value::Boolean(true))),
                Token::Word(_) => (name, Expr::Identifier(parser.parse_identifier()?)),
                _ => (name, parser.parse_prefix()?),
            })
        })?;
        parser.expect_token(&Token::RParen)?;
        parser.expect_token(&Token::EOF)?;
        Ok(Self(options))
    }

    pub(crate) fn add_to(self, copy: &mut CopyToStatement) -> Result<()> {
        for (name, value) in self.0 {
            let value = OptionValue(name, &value);
            let character = |byte: u8| char::from(byte).to_string();
            let (key, text) = match &*value.0 {
                "format" => {
                    copy.stored_as = Some(value.text()?);
                    continue;
                }
                "partition_by" => {
                    copy.partitioned_by = value.texts()?;
                    continue;
                }
                "overwrite" | "overwrite_partitions" | "append" | "escape_formulas" => {
                    (&*value.0, value.boolean()?.to_string())
                }
                "header" => ("has_header", value.boolean()?.to_string()),
                "delimiter" | "delim" | "sep" => ("delimiter", character(value.delimiter()?)),
                "quote" => ("quote", character(value.delimiter()?)),
                "null" | "nullstr" => ("null_value", value.text()?),
                "dateformat" => ("date_format", chrono_format(&value.text()?, false)?),
                "timestampformat" => ("timestamp_format", chrono_format(&value.text()?, false)?),
                "compression" => ("compression", value.text()?),
                "row_group_size" => ("max_row_group_size", value.count()?.max(1).to_string()),
                name => {
                    return plan_err!(
                        "COPY has no option {name}; it has FORMAT, PARTITION_BY, APPEND, OVERWRITE, \
                         OVERWRITE_PARTITIONS, COMPRESSION, ROW_GROUP_SIZE, HEADER, DELIMITER, QUOTE, NULLSTR, DATEFORMAT, TIMESTAMPFORMAT and \
                         ESCAPE_FORMULAS"
                    );
                }
            };
            copy.options
                .push((key.to_owned(), Value::SingleQuotedString(text)));
        }
        Ok(())
    }
}

/// The `COPY` that `statement` is or explains.
pub fn copy_within(statement: &mut Statement) -> Option<&mut CopyToStatement> {
    match statement {
        Statement::CopyTo(copy) => Some(copy),
        Statement::Explain(explain) => copy_within(&mut explain.statement),
        _ => None,
    }
}
