//! Finds the files that a statement reads, opens them, and makes it name them as tables.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::{
    Ident, ObjectName, ObjectNamePart, TableAlias, TableFactor, TableObject, VisitorMut,
};
use manylane_common::join;
use manylane_common::names::is_path;
use manylane_io::{FileCatalog, PathFormat, ReadRequest};
use manylane_sql::visit_statement;

use super::read_call::{kind_read_by, read_request};

/// Opens the files that `statement` reads, and makes it name them as tables. Returns the columns of
/// those and of its other tables.
pub(super) async fn open_all(
    files: &FileCatalog,
    statement: &mut parser::Statement,
    state: &SessionState,
) -> Result<HashMap<ObjectName, SchemaRef>> {
    let mut finder = FileFinder {
        state,
        is_renaming: false,
        taken: HashSet::new(),
        tables: Vec::new(),
    };
    for is_renaming in [false, true] {
        finder.is_renaming = is_renaming;
        if let ControlFlow::Break(error) = visit_statement(statement, &mut finder) {
            return Err(error);
        }
    }
    let (tables, mut columns) = (finder.tables, HashMap::new());
    for (name, request) in tables {
        if columns.contains_key(&name) {
            continue;
        }
        let is_folded = state.config_options().sql_parser.enable_ident_normalization;
        let reference = object_name_to_table_reference(name.clone(), is_folded)?;
        let table = match (request, state.schema_for_ref(reference.clone())) {
            (Some(request), _) => Some(files.open_as(reference.table(), request, state).await?),
            (None, Ok(schema)) => schema.table(reference.table()).await?,
            (None, Err(_)) => None,
        };
        columns.extend(table.map(|table| (name, table.schema())));
    }
    Ok(columns)
}

/// Goes through a statement twice: for the names that it gives to tables, and then to name its files.
struct FileFinder<'a> {
    state: &'a SessionState,
    is_renaming: bool,
    taken: HashSet<String>,
    tables: Vec<(ObjectName, Option<ReadRequest>)>,
}

impl VisitorMut for FileFinder<'_> {
    type Break = DataFusionError;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Self::Break> {
        if let ast::Statement::Insert(insert) = statement
            && let TableObject::TableName(name) = &insert.table
        {
            self.tables.push((name.clone(), None));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        let (name, alias, args) = match factor {
            // DataFusion would give every row.
            TableFactor::Table {
                sample: Some(_), ..
            }
            | TableFactor::Derived {
                sample: Some(_), ..
            } => {
                return ControlFlow::Break(plan_datafusion_err!(
                    "there is no TABLESAMPLE; for a tenth of the rows, write WHERE hash(key) % 10 = 0"
                ));
            }
            TableFactor::Table {
                name, alias, args, ..
            } => (name, alias, args),
            TableFactor::Derived {
                alias: Some(alias), ..
            } => {
                self.taken.insert(alias.name.value.to_lowercase());
                return ControlFlow::Continue(());
            }
            _ => return ControlFlow::Continue(()),
        };
        let Some(ObjectNamePart::Identifier(last)) = name.0.last() else {
            return ControlFlow::Continue(());
        };
        let is_file = last.quote_style == Some('\'') && args.is_none();
        if !self.is_renaming {
            let own = alias
                .as_ref()
                .map(|alias| &alias.name)
                .or((!is_file).then_some(last));
            self.taken.extend(own.map(|name| name.value.to_lowercase()));
            return ControlFlow::Continue(());
        }
        let (request, text) = match (&*args, kind_read_by(&last.value)) {
            (Some(call), Some(kind)) => match read_request(kind, &call.args, self.state) {
                Ok(request) => (request, format!("{last}({})", join(&call.args, ", "))),
                Err(error) => return ControlFlow::Break(error),
            },
            (Some(_), None) => return ControlFlow::Continue(()),
            // The catalog is not told of quotes, so the folder `'trips'` must look like a path.
            _ if is_file && (!is_path(&last.value) || last.value.starts_with('~')) => (
                ReadRequest::of_path(&last.value),
                format!("./{}", last.value),
            ),
            _ if is_file => (ReadRequest::of_path(&last.value), last.value.clone()),
            _ => {
                self.tables.push((name.clone(), None));
                return ControlFlow::Continue(());
            }
        };
        alias.get_or_insert_with(|| {
            let path = request.paths[0].split('?').next().unwrap_or_default();
            let mut parts = path.rsplit('/').map(|part| PathFormat::of(part).stem);
            let stem =
                parts.find(|stem| stem.starts_with(char::is_alphanumeric) && !stem.contains('*'));
            let stem = stem.unwrap_or("files").to_lowercase();
            let mut names =
                std::iter::once(stem.clone()).chain((1..).map(|n| format!("{stem}_{n}")));
            let name = names
                .find(|name| self.taken.insert(name.clone()))
                .unwrap_or_default();
            TableAlias {
                explicit: true,
                name: Ident::with_quote('"', name),
                columns: Vec::new(),
                at: None,
            }
        });
        (*name, *args) = (Ident::with_quote('\'', text).into(), None);
        self.tables.push((name.clone(), Some(request)));
        ControlFlow::Continue(())
    }
}
