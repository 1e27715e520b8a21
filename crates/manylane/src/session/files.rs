//! `FROM 'trips.parquet'`: a file, a folder or a glob as a table.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::error::ArrowError;
use datafusion::catalog::{DynamicFileCatalog, TableProvider, UrlTableFactory};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::{
    ListingTable, ListingTableConfig, ListingTableConfigExt, ListingTableUrl,
};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::SessionState;
use datafusion::object_store;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;

use crate::{Plan, join};

/// The most files that an error message lists.
const MAX_NAMED_FILES: usize = 3;

/// Makes `context` look for a file where it has no table of that name.
pub(super) fn enable(context: &SessionContext) {
    // The catalog belongs to the state, so a strong reference would keep both alive for ever.
    let state = context.state_weak_ref();
    let files = Files(Box::new(move || Some(state.upgrade()?.read().clone())));
    let tables = context.state().catalog_list().clone();
    context.register_catalog_list(Arc::new(DynamicFileCatalog::new(tables, Arc::new(files))));
}

struct Files(Box<dyn Fn() -> Option<SessionState> + Send + Sync>);

impl std::fmt::Debug for Files {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Files")
    }
}

#[async_trait]
impl UrlTableFactory for Files {
    async fn try_new(&self, path: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let Some(state) = (self.0)() else {
            return Ok(None);
        };
        match open(path, &state).await {
            Ok(table) => Ok(Some(Arc::new(table))),
            // A plain name that is no table either gets DataFusion's message, or is being created.
            Err(_) if !path.contains(['.', '/', '\\', '*']) => Ok(None),
            Err(error) => Err(error.context(format!("cannot read '{path}'"))),
        }
    }
}

async fn open(path: &str, state: &SessionState) -> Result<ListingTable> {
    let url = ListingTableUrl::parse(path)?;
    let store = state.runtime_env().object_store(&url)?;
    let first = async {
        url.list_all_files(state, store.as_ref(), "")
            .await?
            .try_next()
            .await
    };
    let first = match first.await {
        Err(DataFusionError::ObjectStore(e))
            if matches!(*e, object_store::Error::NotFound { .. }) =>
        {
            None
        }
        listed => listed?,
    };
    let Some(first) = first else {
        let here = std::env::current_dir()?;
        return plan_err!(
            "no file matches it; a relative path starts from {}",
            here.display()
        );
    };
    let config = ListingTableConfig::new(url)
        .infer_options(state)
        .await
        .map_err(|_| {
            plan_datafusion_err!(
                "the name '{}' does not tell its format; it must end in .parquet, .csv, .json or \
             .arrow, or else be read with CREATE EXTERNAL TABLE ... STORED AS",
                first.location.filename().unwrap_or_default()
            )
        })?;
    let config = config
        .infer_partitions_from_path(state)
        .await?
        .infer_schema(state)
        .await?;
    let table = ListingTable::try_new(config)?;
    match table.schema().fields().is_empty() {
        true => plan_err!("it is empty, so it has no columns"),
        false => Ok(table),
    }
}

/// `error`, naming the files that `plan` reads if it comes from decoding one.
pub(super) fn blame(error: DataFusionError, plan: &Plan) -> DataFusionError {
    use ArrowError as A;
    let in_decoding = match error.find_root() {
        DataFusionError::ParquetError(_) => true,
        DataFusionError::ArrowError(cause, _) => matches!(
            **cause,
            A::CsvError(_)
                | A::JsonError(_)
                | A::ParseError(_)
                | A::ParquetError(_)
                | A::IpcError(_)
        ),
        _ => false,
    };
    let mut paths = BTreeSet::new();
    let visited = plan.apply(|node| {
        let source = node
            .downcast_ref::<DataSourceExec>()
            .map(DataSourceExec::data_source);
        if let Some(scan) = source.and_then(|source| source.downcast_ref::<FileScanConfig>()) {
            let files = scan.file_groups.iter().flat_map(|group| group.iter());
            paths.extend(files.filter_map(|file| Some(format!("'{}'", file.path().filename()?))));
        }
        Ok(TreeNodeRecursion::Continue)
    });
    if !in_decoding || visited.is_err() || paths.is_empty() {
        return error;
    }
    let others = match paths.len().saturating_sub(MAX_NAMED_FILES) {
        0 => String::new(),
        count => format!(" or one of {count} more files"),
    };
    error.context(format!(
        "while reading {}{others}",
        join(paths.iter().take(MAX_NAMED_FILES), " or ")
    ))
}
