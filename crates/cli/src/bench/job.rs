//! What is timed: a built-in workload or the user's script, at each of its sizes.

use std::path::Path;

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};
use manylane::workloads::Workload;
use manylane_shell::Failure;

const DEFAULT_ROWS: [u64; 3] = [100_000, 1_000_000, 10_000_000];
const PLACEHOLDER: &str = "$rows";

pub struct BenchJob {
    pub name: String,
    pub about: String,
    /// From the smallest to the largest.
    pub cases: Vec<BenchCase>,
}

/// A job at one size.
pub struct BenchCase {
    /// Unknown for a script that does not take a size.
    pub rows: Option<u64>,
    pub setup: String,
    pub query: String,
    /// The file that holds the answer, if the query is a `COPY`.
    pub output: Option<String>,
    /// Whether the order of the answer's rows is checked.
    pub is_ordered: bool,
}

/// The sizes in rising order, or the default ones if there are none.
pub fn sizes(asked: &[u64]) -> Vec<u64> {
    let mut sizes = if asked.is_empty() {
        &DEFAULT_ROWS
    } else {
        asked
    }
    .to_vec();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

impl BenchJob {
    pub fn built_in(workload: &Workload, asked: &[u64], folder: &Path) -> Result<Self, Failure> {
        let case = |rows| {
            let script = workload.setup(rows, folder) + &workload.query(rows, folder);
            Ok(BenchCase {
                is_ordered: workload.is_ordered,
                ..BenchCase::new(&script, Some(rows))?
            })
        };
        Ok(Self {
            name: workload.name.to_owned(),
            about: workload.about.to_owned(),
            cases: sizes(asked)
                .into_iter()
                .map(case)
                .collect::<Result<_, Failure>>()?,
        })
    }

    pub fn from_file(file: &Path, asked: &[u64]) -> Result<Self, Failure> {
        let name = file.display().to_string();
        let script = std::fs::read_to_string(file)
            .map_err(|error| Failure::Usage(format!("cannot read SQL from '{name}': {error}")))?;
        let script = script.strip_prefix('\u{feff}').unwrap_or(&script);
        let case =
            |rows: u64| BenchCase::new(&script.replace(PLACEHOLDER, &rows.to_string()), Some(rows));
        let cases = match (script.contains(PLACEHOLDER), asked.is_empty()) {
            (true, _) => sizes(asked)
                .into_iter()
                .map(case)
                .collect::<Result<_, _>>()?,
            (false, true) => vec![BenchCase::new(script, None)?],
            (false, false) => {
                return Err(Failure::Usage(format!(
                    "--rows needs {PLACEHOLDER} in '{name}', to stand for each size"
                )));
            }
        };
        Ok(Self {
            name,
            about: "The script's last statement.".to_owned(),
            cases,
        })
    }
}

impl BenchCase {
    fn new(script: &str, rows: Option<u64>) -> Result<Self, Failure> {
        // A mistake in the last statement should not wait for the setup to run.
        manylane::statements(script).try_for_each(|statement| statement.map(drop))?;
        let mut tokens = Tokenizer::new(&PostgreSqlDialect {}, script)
            .tokenize_with_location()
            .map_err(|error| Failure::Failed(format!("syntax error: {error}")))?;
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        let last = tokens
            .rsplit(|token| token.token == Token::SemiColon)
            .find(|statement| !statement.is_empty())
            .ok_or_else(|| Failure::Usage("the script has no statement to time".to_owned()))?;
        let output = match (keyword(&last[0]), &last[0].token) {
            (Keyword::SELECT | Keyword::WITH | Keyword::FROM | Keyword::VALUES, _)
            | (_, Token::LParen) => None,
            (Keyword::COPY, _) => Some(copy_target(last)?),
            (_, first) => {
                return Err(Failure::Usage(format!(
                    "the last statement is run many times and its answer checked, so it must be a \
                     query or a COPY, and not {first}"
                )));
            }
        };
        let (setup, query) = script.split_at(offset(script, last[0].span.start));
        Ok(Self {
            rows,
            setup: setup.to_owned(),
            query: query.trim_end().to_owned(),
            output,
            is_ordered: false,
        })
    }
}

fn keyword(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// A folder will not do, since each run would add its files to those of the runs before.
fn copy_target(statement: &[TokenWithSpan]) -> Result<String, Failure> {
    let mut depth = 0;
    let outermost = statement.iter().filter(|token| {
        depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
        depth == 0
    });
    let rest: Vec<_> = outermost
        .skip_while(|token| keyword(token) != Keyword::TO)
        .collect();
    let is_partitioned = rest
        .iter()
        .any(|token| keyword(token) == Keyword::PARTITIONED);
    let is_file = |path: &Path| path.extension().is_some() && !path.is_dir();
    match rest.get(1).map(|token| &token.token) {
        Some(Token::SingleQuotedString(target))
            if is_file(target.as_ref()) && !target.ends_with('/') && !is_partitioned =>
        {
            Ok(target.clone())
        }
        _ => Err(Failure::Usage(
            "a COPY is checked by reading it back, so it must write one file, such as 'out.parquet'"
                .to_owned(),
        )),
    }
}

/// The position in bytes of a line and a column, which count characters from 1.
fn offset(text: &str, location: Location) -> usize {
    let lines = text.split_inclusive('\n').take(location.line as usize - 1);
    let line_start: usize = lines.map(str::len).sum();
    let before = text[line_start..]
        .chars()
        .take(location.column as usize - 1);
    line_start + before.map(char::len_utf8).sum::<usize>()
}
