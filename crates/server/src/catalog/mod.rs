//! `pg_catalog`, and the functions by which clients ask who and where they are.
//!
//! The tables and most functions are those of `datafusion-pg-catalog`.

mod functions;
mod queries;

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::sql::sqlparser::ast;
use datafusion_postgres::datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
use datafusion_postgres::datafusion_pg_catalog::pg_catalog::setup_pg_catalog;
use datafusion_postgres::datafusion_pg_catalog::sql::PostgresCompatibilityParser;
use manylane::Session;

use crate::upstream::pg_attribute_types::CorrectedCatalog;
use crate::upstream::uncancellable_joins::CancellableJoins;
pub(crate) use functions::{VERSION, constant, text_function};
pub(crate) use queries::AdaptedQuery;

/// The one database, under DataFusion's name for it.
pub(crate) const DATABASE: &str = "datafusion";

const SCHEMA: &str = "pg_catalog";

/// Gives `session` what PostgreSQL's clients expect of it. It comes before any table is made, since it sets the time zone.
pub fn prepare(session: &Session) -> Result<()> {
    let context = session.context();
    let own = context.state().table_functions().clone();
    let own_types = type_planner(context.state());
    setup_pg_catalog(context, DATABASE, EmptyContextProvider).map_err(|error| *error)?;
    let catalog = context
        .catalog(DATABASE)
        .ok_or_else(|| internal_datafusion_err!("there is no catalog"))?;
    if let Some(tables) = catalog.schema(SCHEMA) {
        catalog.register_schema(
            SCHEMA,
            Arc::new(CorrectedCatalog::new(tables, catalog.clone())),
        )?;
    }
    // Its wrappers would hide a series from kernels.
    own.iter()
        .for_each(|(name, function)| context.register_udtf(name, function.function().clone()));
    functions::all()
        .into_iter()
        .for_each(|function| context.register_udf(function));
    let planners = own_types.into_iter().chain(type_planner(context.state()));
    let mut state = SessionStateBuilder::new_from_existing(context.state())
        .with_type_planner(Arc::new(TypePlanners(planners.collect())))
        .with_session_id(context.session_id())
        .with_physical_optimizer_rule(Arc::new(CancellableJoins))
        .build();
    // Without a zone, `to_timestamp_seconds` and its like give no instants.
    set_zone(&mut state, "UTC");
    *context.state_ref().write() = state;
    Ok(())
}

fn type_planner(state: SessionState) -> Option<Arc<dyn TypePlanner>> {
    SessionStateBuilder::new_from_existing(state)
        .type_planner()
        .take()
}

/// Asks each in turn. A session has only one, and the catalog's would displace that of timestamps.
#[derive(Debug)]
struct TypePlanners(Vec<Arc<dyn TypePlanner>>);

impl TypePlanner for TypePlanners {
    fn plan_type_field(&self, name: &ast::DataType) -> Result<Option<FieldRef>> {
        let mut planners = self.0.iter();
        planners
            .find_map(|planner| planner.plan_type_field(name).transpose())
            .transpose()
    }
}

pub(crate) fn set_zone(state: &mut SessionState, zone: &str) {
    state.config_mut().options_mut().execution.time_zone = Some(zone.to_owned());
    // Functions such as `now` keep a copy of the zone.
    let functions = state.scalar_functions().values();
    let updated = functions
        .filter_map(|function| function.inner().with_updated_config(state.config_options()));
    for function in updated.collect::<Vec<_>>() {
        let _ = state.register_udf(function.into());
    }
}

pub(crate) struct PgCatalog {
    tables: HashSet<String>,
    parser: PostgresCompatibilityParser,
}

impl PgCatalog {
    pub(crate) fn new(session: &Session) -> Self {
        let schema = session
            .context()
            .catalog(DATABASE)
            .and_then(|catalog| catalog.schema(SCHEMA));
        Self {
            tables: schema
                .iter()
                .flat_map(|schema| schema.table_names())
                .collect(),
            parser: PostgresCompatibilityParser::new(),
        }
    }

    pub(crate) fn has_table(&self, name: &str) -> bool {
        name.get(..3)
            .is_some_and(|start| start.eq_ignore_ascii_case("pg_"))
            && self.tables.contains(&name.to_lowercase())
    }
}
