//! Turns a call of `read_csv` or its like into a request for files.

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, FunctionArg, FunctionArgExpr};
use datafusion::sql::sqlparser::parser::Parser;
use encoding_rs::Encoding;
use manylane_common::join;
use manylane_io::{DecimalMark, FileKind, ReadOptions, ReadRequest};
use manylane_sql::{ManylaneDialect, OptionValue, chrono_format, named_type};

const COMMON_OPTIONS: [&str; 1] = ["filename"];

const PARQUET_OPTIONS: [&str; 2] = ["binary_as_string", "int96_unit"];

const TEXT_OPTIONS: [&str; 7] = [
    "types",
    "all_varchar",
    "day_first",
    "dateformat",
    "sample_size",
    "encoding",
    "compression",
];

const CSV_OPTIONS: [&str; 13] = [
    "delimiter",
    "quote",
    "escape",
    "comment",
    "header",
    "skip",
    "names",
    "nullstr",
    "decimal_separator",
    "keep_spaces",
    "keep_empty_rows",
    "null_padding",
    "skip_bad_rows",
];

/// The kind of file that a table function reads, if it is one of those that do.
pub(super) fn kind_read_by(function: &str) -> Option<FileKind> {
    Some(match &*function.to_lowercase() {
        "read_csv" | "read_csv_auto" => FileKind::Csv,
        "read_json" | "read_json_auto" | "read_ndjson" => FileKind::Json,
        "read_parquet" | "parquet_scan" => FileKind::Parquet,
        "read_arrow" => FileKind::Arrow,
        _ => return None,
    })
}

pub(super) fn read_request(
    kind: FileKind,
    arguments: &[FunctionArg],
    state: &SessionState,
) -> Result<ReadRequest> {
    use FunctionArgExpr::Expr as Given;
    let function = kind.name();
    let paths = match arguments.first() {
        Some(FunctionArg::Unnamed(Given(paths))) => {
            OptionValue("the file's name".to_owned(), paths).texts()?
        }
        _ => Vec::new(),
    };
    if paths.is_empty() {
        return plan_err!("read_{function} needs a file's name first, or a list of them");
    }
    let mut request = ReadRequest {
        paths,
        kind: Some(kind),
        ..ReadRequest::default()
    };
    for argument in &arguments[1..] {
        let (name, value) = match argument {
            FunctionArg::Named {
                name,
                arg: Given(value),
                ..
            }
            | FunctionArg::ExprNamed {
                name: Expr::Identifier(name),
                arg: Given(value),
                ..
            } => (name, value),
            FunctionArg::Unnamed(Given(Expr::BinaryOp {
                left,
                op: BinaryOperator::Eq | BinaryOperator::Assignment,
                right,
            })) if let Expr::Identifier(name) = &**left => (name, &**right),
            _ => {
                return plan_err!(
                    "read_{function} takes options as name => value, not as {argument}"
                );
            }
        };
        set(
            &mut request,
            kind,
            &OptionValue(name.value.to_lowercase(), value),
            state,
        )?;
    }
    let ReadOptions {
        delimiter,
        quote,
        escape,
        ..
    } = request.options;
    if delimiter.is_some() && [quote.unwrap_or(Some(b'"')), escape].contains(&delimiter) {
        return plan_err!("the delimiter must differ from the quote and the escape");
    }
    Ok(request)
}

fn set(
    request: &mut ReadRequest,
    kind: FileKind,
    value: &OptionValue<'_>,
    state: &SessionState,
) -> Result<()> {
    let name = match &*value.0 {
        "delim" | "sep" => "delimiter",
        "timestampformat" => "dateformat",
        // DuckDB must be asked for these.
        "union_by_name" | "hive_partitioning" | "auto_detect" if value.boolean()? => {
            return Ok(());
        }
        name => name,
    };
    let known = (CSV_OPTIONS.iter().filter(|_| kind == FileKind::Csv))
        .chain(TEXT_OPTIONS.iter().filter(|_| kind.is_text()))
        .chain(PARQUET_OPTIONS.iter().filter(|_| kind == FileKind::Parquet))
        .chain(&COMMON_OPTIONS);
    let options = &mut request.options;
    match known
        .clone()
        .find(|known| **known == name)
        .copied()
        .unwrap_or_default()
    {
        "filename" => request.has_filename = value.boolean()?,
        "binary_as_string" => request.binary_as_string = Some(value.boolean()?),
        "int96_unit" => request.int96_unit = Some(value.text()?),
        "types" => {
            for (column, ty) in value.pairs()? {
                let ty = Parser::new(&ManylaneDialect)
                    .try_with_sql(&ty)?
                    .parse_data_type()?;
                options.types.push((column, named_type(ty, state)?));
            }
        }
        "all_varchar" => options.all_text = value.boolean()?,
        "dateformat" => options
            .date_formats
            .push(chrono_format(&value.text()?, true)?),
        "sample_size" if value.1.to_string() == "-1" => options.sample_rows = None,
        "sample_size" => options.sample_rows = Some(value.count()? as u64),
        "encoding" => {
            let label = value.text()?.replace("latin-1", "latin1");
            let encoding = Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
                plan_datafusion_err!("{label} is no encoding; some are windows-1252, latin1, utf-16 and shift_jis")
            })?;
            options.encoding = Some(encoding).filter(|&encoding| encoding != encoding_rs::UTF_8);
        }
        "compression" => options.compression = Some(value.text()?.replace("none", "").parse()?),
        "delimiter" => options.delimiter = Some(value.delimiter()?),
        "quote" => options.quote = Some(value.character()?),
        "escape" => options.escape = value.character()?.filter(|&escape| escape != b'"'),
        "comment" => options.comment = Some(value.character()?),
        "header" => options.header = Some(value.boolean()?),
        "skip" => options.skip = Some(value.count()?),
        "names" => options.names = value.texts()?,
        "nullstr" => options.nulls = value.texts()?,
        "decimal_separator" => {
            options.mark = Some(match &*value.text()? {
                "." => DecimalMark::Point,
                "," => DecimalMark::Comma,
                _ => return plan_err!("decimal_separator must be '.' or ','"),
            });
        }
        "day_first" => options.day_first = Some(value.boolean()?),
        "keep_spaces" => options.keeps_spaces = value.boolean()?,
        "keep_empty_rows" => options.keeps_empty_rows = Some(value.boolean()?),
        "null_padding" => options.pads_rows = value.boolean()?,
        "skip_bad_rows" => options.skips_bad_rows = value.boolean()?,
        _ => {
            return plan_err!(
                "read_{} has no option {name}; it has {}",
                kind.name(),
                join(known, ", ")
            );
        }
    }
    Ok(())
}
