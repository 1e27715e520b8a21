//! Splits a script, and tells the engine's statements from those that the server carries out itself.

use std::sync::Arc;

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, Tokenizer};
use manylane::Statement;

use super::failure::{NOT_SUPPORTED, PgFailure, Result, SYNTAX};
use super::settings::{READ_ONLY, ZONE, is_engines};
use super::transaction::TransactionStep;
use crate::catalog::{AdaptedQuery, PgCatalog};

/// The protocol counts parameters in 16 bits.
const MAX_PARAMETERS: usize = u16::MAX as usize;

/// The catalog's parser has no guard against deep nesting, and no client's query of it is longer.
const MAX_CATALOG_TOKENS: usize = 10_000;

/// The words that may follow `BEGIN`.
const MODES: &str = "work transaction isolation level serializable repeatable read committed uncommitted only write not deferrable ,";

#[derive(Clone, Debug)]
pub(super) enum PgCommand {
    Sql(Arc<Sql>),
    /// With whether it asks for more isolation than there is.
    Transaction(TransactionStep, bool),
    /// A setting of PostgreSQL's, with its value unless it is reset.
    Set(String, Option<String>),
    Show(String),
    ResetAll,
    Discard,
    /// What could make no difference, with its tag and any notice.
    Ignored(&'static str, Option<&'static str>),
    /// One prepared statement, or all. With a name comes the engine's statement, for one that `PREPARE` made.
    Deallocate(Option<(String, Arc<Sql>)>),
    /// A cursor's name, whether it outlasts its transaction, and its query.
    Declare(String, bool, Arc<Sql>),
    /// A cursor's name, and how many rows.
    Fetch(String, u64),
    /// One cursor, or all.
    Close(Option<String>),
}

/// A statement for the engine.
#[derive(Debug)]
pub(super) struct Sql {
    pub statement: Statement,
    /// What stands in for a query of the catalog that cannot be planned.
    pub fallback: Option<Statement>,
    pub text: String,
    /// Such as `CREATE TABLE`.
    pub tag: String,
    /// The highest number of a parameter.
    pub parameters: usize,
}

/// A token with the place in the script of its first byte.
type LocatedToken = (Token, usize);

/// The commands of `script`. Like PostgreSQL, it gives none if one has a mistake in its syntax.
pub(super) fn parse(script: &str, catalog: &PgCatalog) -> Result<Vec<PgCommand>> {
    let tokens = Tokenizer::new(&PostgreSqlDialect {}, script).tokenize_with_location();
    let tokens =
        tokens.map_err(|error| PgFailure::new(SYNTAX, format!("syntax error: {error}")))?;
    let (mut rest, mut at) = (script.chars(), Location::new(1, 1));
    let tokens = tokens
        .into_iter()
        .filter(|token| !matches!(token.token, Token::Whitespace(_)))
        .map(|token| {
            while at < token.span.start
                && let Some(next) = rest.next()
            {
                at = if next == '\n' {
                    Location::new(at.line + 1, 1)
                } else {
                    Location::new(at.line, at.column + 1)
                };
            }
            (token.token, script.len() - rest.as_str().len())
        });
    let tokens: Vec<LocatedToken> = tokens.chain([(Token::SemiColon, script.len())]).collect();
    let statements = tokens
        .split_inclusive(|(token, _)| *token == Token::SemiColon)
        .filter(|tokens| tokens.len() > 1);
    statements
        .map(|tokens| command(script, tokens, catalog))
        .collect()
}

/// A name in lower case unless it has quotes, or a literal's text.
fn word(token: &Token) -> String {
    match token {
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        Token::Word(word) => word.value.clone(),
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => text.clone(),
        other => other.to_string(),
    }
}

fn step(make: fn(Option<bool>) -> TransactionStep, modes: &[&str]) -> PgCommand {
    let has = |word| modes.contains(&word);
    PgCommand::Transaction(
        make((has("only") || has("write")).then(|| has("only"))),
        has("serializable") || has("repeatable"),
    )
}

/// `tokens` end with a semicolon.
fn command(script: &str, tokens: &[LocatedToken], catalog: &PgCatalog) -> Result<PgCommand> {
    // No command of the server's has more.
    let words: Vec<String> = tokens[..tokens.len() - 1]
        .iter()
        .take(64)
        .map(|(token, _)| word(token))
        .collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let (own, plain) = (
        |name: &str| name.to_owned(),
        |step| PgCommand::Transaction(step, false),
    );
    let value = |words: &[&str]| {
        (!matches!(words, ["default"] | ["local"])).then(|| words.concat().replace(',', ", "))
    };
    let of_engine = |words: &[&str]| is_engines(&words.concat());
    let refuse = |why: &str| Err(PgFailure::new(NOT_SUPPORTED, why));
    Ok(match words[..] {
        ["begin", ref modes @ ..] | ["start", "transaction", ref modes @ ..]
            if modes
                .iter()
                .all(|word| MODES.split(' ').any(|own| own == *word)) =>
        {
            step(TransactionStep::Begin, modes)
        }
        ["begin" | "start", ..] => {
            return Err(PgFailure::new(
                SYNTAX,
                "syntax error: write BEGIN, and perhaps READ ONLY",
            ));
        }
        ["commit" | "end"] | ["commit" | "end", "work" | "transaction"] => {
            plain(TransactionStep::Commit)
        }
        ["rollback" | "abort"] | ["rollback" | "abort", "work" | "transaction"] => {
            plain(TransactionStep::Rollback)
        }
        ["rollback", ref to @ .., name] if to.contains(&"to") => {
            plain(TransactionStep::RollbackTo(own(name)))
        }
        ["savepoint", name] => plain(TransactionStep::Savepoint(own(name))),
        ["release", name] | ["release", "savepoint", name] => {
            plain(TransactionStep::Release(own(name)))
        }
        ["commit" | "end" | "rollback" | "abort", ..] => {
            return refuse("there are no chained or prepared transactions");
        }
        ["set", "transaction", ref modes @ ..] => step(TransactionStep::Set, modes),
        ["set", "session", "characteristics", ref modes @ ..] => {
            match step(TransactionStep::Set, modes) {
                PgCommand::Transaction(TransactionStep::Set(Some(only)), _) => {
                    PgCommand::Set(own(READ_ONLY), Some(only.to_string()))
                }
                command => command,
            }
        }
        ["set", "local", ..] => {
            return refuse("there is no SET LOCAL, since there are no transactions; use SET");
        }
        ["set", "session", ref rest @ ..] | ["set", ref rest @ ..] if !of_engine(rest) => {
            match rest {
                ["time", "zone", zone @ ..] => PgCommand::Set(own(ZONE), value(zone)),
                ["names", name] => PgCommand::Set(own("client_encoding"), Some(own(name))),
                [name, "=" | "to", one] if *one != "default" => {
                    PgCommand::Set(own(name), Some(own(one)))
                }
                [name, "=" | "to", rest @ ..] => PgCommand::Set(own(name), value(rest)),
                [_, ".", ..] => {
                    return Err(PgFailure::new(
                        "42704",
                        "a setting with a dot must be manylane's or DataFusion's",
                    ));
                }
                _ => {
                    return Err(PgFailure::new(
                        SYNTAX,
                        "syntax error: write SET name = value",
                    ));
                }
            }
        }
        ["reset", "all"] => PgCommand::ResetAll,
        ["reset", "time", "zone"] => PgCommand::Set(own(ZONE), None),
        ["reset", name] => PgCommand::Set(own(name), None),
        ["show", "time", "zone"] => PgCommand::Show(own(ZONE)),
        ["show", "transaction", "isolation", "level"] => {
            PgCommand::Show(own("transaction_isolation"))
        }
        ["show", name] if !["tables", "functions", "all"].contains(&name) => {
            PgCommand::Show(own(name))
        }
        ["discard", "all"] => PgCommand::Discard,
        ["unlisten", _] => PgCommand::Ignored("UNLISTEN", None),
        ["create", "index", ..] => PgCommand::Ignored(
            "CREATE INDEX",
            Some("manylane scans its tables, so no index is made"),
        ),
        ["create", "temp" | "temporary", ..]
        | ["create", "or", "replace", "temp" | "temporary", ..] => {
            return refuse(
                "there is nothing temporary, since all connections share their tables; leave out TEMP",
            );
        }
        ["deallocate", .., "all"] => PgCommand::Deallocate(None),
        ["deallocate", .., name] => {
            PgCommand::Deallocate(Some((own(name), sql(script, tokens, catalog)?)))
        }
        ["declare", name, ref rest @ ..]
            if let Some(place) = rest.iter().position(|&word| word == "for") =>
        {
            let options = &rest[..place];
            if options.contains(&"binary")
                || options.contains(&"scroll") && !options.contains(&"no")
            {
                return refuse("a cursor only goes forwards, and is not declared BINARY");
            }
            PgCommand::Declare(
                own(name),
                options.contains(&"with"),
                sql(script, &tokens[place + 3..], catalog)?,
            )
        }
        ["fetch", ref how @ .., name] => {
            let how: Vec<_> = how
                .iter()
                .filter(|word| !["forward", "next", "from", "in"].contains(word))
                .collect();
            PgCommand::Fetch(
                own(name),
                match how[..] {
                    [] => 1,
                    [&"all"] => u64::MAX,
                    [count] if let Ok(count @ 1..) = count.parse() => count,
                    _ => return refuse("a cursor only goes forwards"),
                },
            )
        }
        ["close", name] => PgCommand::Close((name != "all").then(|| own(name))),
        ["copy", ..]
            if tokens
                .windows(2)
                .any(|pair| is_to_client([&pair[0].0, &pair[1].0])) =>
        {
            return refuse(
                "there is no COPY through the connection; use SELECT and INSERT, or a file under --allow-dir",
            );
        }
        _ => PgCommand::Sql(sql(script, tokens, catalog)?),
    })
}

fn is_to_client(pair: [&Token; 2]) -> bool {
    matches!(pair[1], Token::Word(_))
        && matches!(
            pair.map(word).each_ref().map(String::as_str),
            ["from", "stdin"] | ["to", "stdout"]
        )
}

fn sql(script: &str, tokens: &[LocatedToken], catalog: &PgCatalog) -> Result<Arc<Sql>> {
    let (mut start, end) = (tokens[0].1, tokens[tokens.len() - 1].1);
    let words: Vec<String> = tokens
        .iter()
        .take(6)
        .map(|(token, _)| word(token).to_uppercase())
        .collect();
    let object = words
        .iter()
        .find(|word| ["TABLE", "VIEW", "FUNCTION", "SCHEMA", "DATABASE"].contains(&word.as_str()));
    let tag = match (&*words[0], object) {
        ("CREATE" | "DROP", Some(object)) => format!("{} {object}", words[0]),
        ("WITH" | "FROM" | "VALUES" | "TABLE" | "(", _) => "SELECT".to_owned(),
        (verb, _) => verb.to_owned(),
    };
    let (text, mut plain) = (&script[start..end], String::new());
    // DataFusion's functions and types are in no schema.
    for three in tokens.windows(3) {
        if let [
            (Token::Word(schema), from),
            (Token::Period, _),
            (Token::Word(name), to),
        ] = three
            && schema.value.eq_ignore_ascii_case("pg_catalog")
            && !catalog.has_table(&name.value)
        {
            plain += &script[start..*from];
            start = *to;
        } else if let [
            (Token::SingleQuotedString(bytes), from),
            (Token::DoubleColon, to),
            (Token::Word(ty), _),
        ] = three
            && ty.value.eq_ignore_ascii_case("bytea")
            && let Some(hex) = bytes.strip_prefix("\\x")
            && hex.bytes().all(|digit| digit.is_ascii_hexdigit())
        {
            // DataFusion would take the characters for the bytes.
            plain += &format!("{}X'{hex}'", &script[start..*from]);
            start = *to;
        }
    }
    plain += &script[start..end];
    let one = |text: &str| {
        manylane::statements(text)
            .next()
            .ok_or_else(|| PgFailure::new(SYNTAX, "syntax error: a statement is missing"))
    };
    let adapts = tag == "SELECT" && tokens.len() < MAX_CATALOG_TOKENS;
    let (statement, fallback) = match adapts
        .then(|| catalog.adapt(text, tokens.iter().map(|(token, _)| token)))
        .flatten()
    {
        Some(AdaptedQuery { sql, fallback }) => {
            (one(&sql)?, fallback.and_then(|text| one(&text).ok()?.ok()))
        }
        None => (one(&plain)?, None),
    };
    let numbers = tokens.iter().filter_map(|(token, _)| match token {
        Token::Placeholder(name) if !["PREPARE", "CREATE FUNCTION"].contains(&&*tag) => {
            name.strip_prefix('$')?.parse().ok()
        }
        _ => None,
    });
    let parameters = numbers.max().unwrap_or(0);
    if parameters > MAX_PARAMETERS {
        return Err(PgFailure::new(
            "54000",
            format!("a statement can have at most {MAX_PARAMETERS} parameters"),
        ));
    }
    Ok(Arc::new(Sql {
        statement: statement?,
        fallback,
        text: text.to_owned(),
        tag,
        parameters,
    }))
}
