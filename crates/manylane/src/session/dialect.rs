//! manylane's SQL dialect: PostgreSQL's, so that `x^2` is a power, with `* EXCLUDE`, `* EXCEPT`,
//! `* REPLACE` and `FROM` first.

use std::any::TypeId;
use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::{
    self, Ident, ObjectNamePart, Select, SelectFlavor, SelectItem, TableAlias, TableFactor, Value,
    VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};

use super::files::{Format, is_path};
use super::variables::{PARTITIONS, THREADS};

#[derive(Debug)]
pub(super) struct Manylane;

const POSTGRES: PostgreSqlDialect = PostgreSqlDialect {};

/// Answers each question as PostgreSQL's dialect does.
macro_rules! as_postgres {
    ($($name:ident($($argument:ident: $ty:ty)?) -> $result:ty;)* [$($flag:ident)*]) => {
        $(fn $name(&self, $($argument: $ty)?) -> $result { POSTGRES.$name($($argument)?) })*
        $(fn $flag(&self) -> bool { POSTGRES.$flag() })*
    };
}

/// Spells out what DataFusion would misread.
pub(super) fn spell_out(statement: &mut Statement) {
    let ControlFlow::Continue(()) = match statement {
        Statement::Statement(statement) => statement.visit(&mut Manylane),
        Statement::Explain(explain) => return spell_out(&mut explain.statement),
        Statement::CopyTo(copy) => {
            spell_out_compression(copy);
            match &mut copy.source {
                CopyToSource::Query(query) => query.visit(&mut Manylane),
                CopyToSource::Relation(_) => return,
            }
        }
        Statement::CreateExternalTable(_) | Statement::Reset(_) => return,
    };
}

/// DataFusion takes the last extension of `out.csv.gz` for the format.
fn spell_out_compression(copy: &mut CopyToStatement) {
    if let Some(Format {
        kind,
        compression: Some(compression),
    }) = Format::of(&copy.target)
        && !copy
            .options
            .iter()
            .any(|(key, _)| key.to_lowercase().ends_with("compression"))
    {
        copy.stored_as.get_or_insert_with(|| kind.to_owned());
        let compression = Value::SingleQuotedString(compression.to_string());
        copy.options
            .push(("format.compression".to_owned(), compression));
    }
}

impl VisitorMut for Manylane {
    type Break = std::convert::Infallible;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Self::Break> {
        if let ast::Statement::ShowVariable { variable } = statement
            && crate::join(&*variable, ".").eq_ignore_ascii_case(THREADS)
        {
            *variable = PARTITIONS.split('.').map(Ident::new).collect();
        }
        ControlFlow::Continue(())
    }

    /// The catalog is not told of quotes, so `FROM 'trips'` must look like a path to be the folder.
    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        if let TableFactor::Table { name, alias, .. } = factor
            && let [ObjectNamePart::Identifier(name)] = &mut name.0[..]
            && name.quote_style == Some('\'')
            && !is_path(&name.value)
        {
            alias.get_or_insert_with(|| TableAlias {
                explicit: true,
                name: name.clone(),
                columns: Vec::new(),
                at: None,
            });
            name.value.insert_str(0, "./");
        }
        ControlFlow::Continue(())
    }

    /// DataFusion takes `FROM t` alone to select no columns.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![SelectItem::Wildcard(Default::default())];
        }
        ControlFlow::Continue(())
    }
}

impl Dialect for Manylane {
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

    fn supports_from_first_select(&self) -> bool {
        true
    }

    /// Otherwise `x>-1` would have the operator `>-`.
    fn is_custom_operator_part(&self, ch: char) -> bool {
        !matches!(ch, '-' | '+') && POSTGRES.is_custom_operator_part(ch)
    }

    as_postgres! {
        identifier_quote_style(identifier: &str) -> Option<char>;
        is_delimited_identifier_start(ch: char) -> bool;
        is_identifier_start(ch: char) -> bool;
        is_identifier_part(ch: char) -> bool;
        is_reserved_for_identifier(keyword: Keyword) -> bool;
        get_next_precedence(parser: &Parser) -> Option<Result<u8, ParserError>>;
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
