//! Files, folders and globs as a table. The statement that opens one reads the files that it has found then, and each
//! later scan, as of a view, lists them afresh.
//!
//! DataFusion's `ListingTable` leaves out subfolders and files of another extension without a word,
//! mixes up the columns of CSV files whose headers differ, and gives a `LIMIT` any of the files.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::{DFSchema, Result, ScalarValue, Statistics, plan_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::listing::helpers::{expr_applicable_for_cols, filter_partitioned_file};
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::project_schema;
use futures::{StreamExt, TryStreamExt};
use manylane_common::Plan;
use manylane_common::options::Warnings;
use manylane_common::scan::{FileName, cannot_read};
use manylane_common::types::sql_type;
use object_store::ObjectStore;

use super::listing::{ListedFile, Location, list};
use super::request::ReadRequest;
use super::schema_cache::SchemaCache;
use super::{FileCatalog, STATEMENT, partition_keys};
use crate::formats::input::InputFile;
use crate::formats::options::ReadOptions;
use crate::formats::parquet::ParquetFiles;
use crate::formats::source::ReaderSource;
use crate::formats::{FileKind, InferredSchema, PathFormat, unite};

const FILENAME: &str = "filename";

#[derive(Debug)]
pub(super) struct FileTable {
    reader: FileReader,
    locations: Vec<Location>,
    given_kind: Option<FileKind>,
    /// The files' columns, then one for each of `keys`, and then perhaps the file's name.
    schema: TableSchema,
    keys: Vec<Field>,
    /// The files that `schema` was taken from, and the statement that has listed them.
    opened: Vec<ListedFile>,
    statement: Option<u64>,
    /// Whether any is this process's own copy, as of standard input.
    is_spooled: bool,
}

/// The size of the files of `table`, if it has any, and other processes could read them.
pub fn shared_bytes(table: &dyn TableProvider) -> Option<u64> {
    let table = table.downcast_ref::<FileTable>();
    let files = table.filter(|table| !table.is_spooled)?.opened.iter();
    Some(files.map(|file| file.meta.size).sum())
}

#[derive(Debug)]
struct FileReader {
    kind: FileKind,
    store: Arc<dyn ObjectStore>,
    options: Arc<ReadOptions>,
    schemas: Arc<SchemaCache>,
    /// Present for Parquet.
    parquet: Option<ParquetFiles>,
}

impl FileReader {
    /// The schema of each of `files`.
    async fn infer_schemas(
        &self,
        files: &[ListedFile],
        state: &dyn Session,
    ) -> Result<Vec<(InputFile, Arc<InferredSchema>)>> {
        let (config, threads) = (state.config_options(), state.config().target_partitions());
        let warnings = Warnings::of(config);
        let mut inferences = Vec::new();
        for file in files {
            let compression = self
                .options
                .compression
                .or(PathFormat::of(file.meta.location.as_ref()).compression);
            let input = InputFile {
                store: self.store.clone(),
                meta: file.meta.clone(),
                name: file.name.clone(),
                compression: compression
                    .unwrap_or(CompressionTypeVariant::UNCOMPRESSED)
                    .into(),
                options: self.options.clone(),
                threads: threads.div_ceil(files.len()),
                warnings: warnings.clone(),
                progress: self.schemas.progress.clone(),
            };
            self.schemas.add_to_progress(self.kind, &input);
            inferences.push(async move {
                let inferred = match &self.parquet {
                    Some(parquet) => (parquet.schema(&input.meta).await)
                        .map(|schema| Arc::new(InferredSchema::Typed(schema))),
                    None => self.schemas.get_or_infer(self.kind, &input).await,
                };
                let inferred = inferred.map_err(|error| cannot_read(error, &input.name))?;
                Ok((input, inferred))
            });
        }
        let at_once = if self.kind.is_text() {
            threads
        } else {
            config.execution.meta_fetch_concurrency.get()
        };
        futures::stream::iter(inferences)
            .buffered(at_once)
            .try_collect()
            .await
    }

    async fn statistics(
        &self,
        (input, inferred): &(InputFile, Arc<InferredSchema>),
        columns: &SchemaRef,
        read: &Schema,
        state: &dyn Session,
    ) -> Result<Statistics> {
        let unknown = Statistics::new_unknown(columns);
        match (&self.parquet, &**inferred) {
            (Some(parquet), InferredSchema::Typed(own)) if state.config().collect_statistics() => {
                let known = parquet.statistics(&input.meta, own).await?;
                if own == columns {
                    return Ok(known);
                }
                for (field, bounds) in own.fields().iter().zip(&known.column_statistics) {
                    unite::check_digits(field, read, bounds)?;
                }
                Ok(unknown.with_num_rows(known.num_rows))
            }
            _ => Ok(unknown.with_num_rows(inferred.rows())),
        }
    }
}

impl FileTable {
    pub(super) async fn open(
        request: ReadRequest,
        files: &FileCatalog,
        state: &SessionState,
    ) -> Result<Self> {
        let (mut locations, mut is_local, mut is_spooled) = (Vec::new(), false, false);
        for path in &request.paths {
            let location = async {
                if let Some(confined) = &files.confined {
                    let local = confined.access.check(path)?;
                    if local
                        .as_ref()
                        .is_some_and(|local| local.exists() && !local.is_file() && !local.is_dir())
                    {
                        return plan_err!("a client can read only plain files");
                    }
                    is_local |= local.is_some();
                }
                let local_copy = files.spool.local_copy(path).await?;
                is_spooled |= local_copy.is_some();
                Location::new(path, local_copy)
            };
            let location = location.await;
            locations.push(location.map_err(|error| cannot_read(error, path))?);
        }
        let first = &locations[0];
        if locations
            .iter()
            .any(|location| location.url.object_store() != first.url.object_store())
        {
            return plan_err!(
                "the files of one list must be on one disk, bucket or server; use UNION ALL BY NAME"
            );
        }
        let store = state
            .runtime_env()
            .object_store(&first.url)
            .map_err(|error| first.with_path(error))?;
        let confined = files.confined.clone().filter(|_| is_local);
        let store = confined.map_or(store, |confined| confined as _);
        let warnings = Warnings::of(state.config_options());
        let (kind, found) = list(&locations, &store, request.kind, &warnings).await?;
        let parquet = || {
            let mut options = state.default_table_options().parquet;
            let own = &mut options.global;
            own.binary_as_string = request.binary_as_string.unwrap_or(own.binary_as_string);
            own.coerce_int96 = request.int96_unit.or(own.coerce_int96.take());
            ParquetFiles::new(store.clone(), options, state.runtime_env())
        };
        let parquet = (kind == FileKind::Parquet).then(parquet).transpose()?;
        let reader = FileReader {
            kind,
            store,
            options: Arc::new(request.options),
            schemas: files.schemas.clone(),
            parquet,
        };
        let schemas = reader.infer_schemas(&found, state).await?;
        let columns = InferredSchema::unite(&schemas, &reader.options)
            .map_err(|error| first.with_path(error))?;
        // A column that is also a key comes from the folders, unless every file has it.
        let key_names = partition_keys::names(&found[0]);
        let is_from_files = |field: &&Arc<Field>| {
            let has = |own: SchemaRef| own.column_with_name(field.name()).is_some();
            let mut each = schemas
                .chunks(1)
                .map(|one| InferredSchema::unite(one, &reader.options));
            !key_names.contains(field.name()) || each.all(|own| own.map_or(true, has))
        };
        let own: Vec<_> = columns
            .fields()
            .iter()
            .filter(is_from_files)
            .cloned()
            .collect();
        let columns = Arc::new(Schema::new_with_metadata(own, columns.metadata.clone()));
        if request.has_filename && columns.column_with_name(FILENAME).is_some() {
            return plan_err!("it has a column {FILENAME} of its own")
                .map_err(|error| first.with_path(error));
        }
        let keys = partition_keys::fields(&found, &columns);
        let filename = request
            .has_filename
            .then(|| Field::new(FILENAME, DataType::Utf8View, true));
        let added: Vec<_> = keys.iter().cloned().chain(filename).map(Arc::new).collect();
        Ok(Self {
            reader,
            locations,
            given_kind: request.kind,
            schema: TableSchema::builder(columns)
                .with_table_partition_cols(added)
                .build(),
            keys,
            opened: found,
            statement: STATEMENT.try_get().ok(),
            is_spooled,
        })
    }

    async fn list_again(&self, state: &dyn Session) -> Result<Vec<ListedFile>> {
        let (store, warnings) = (&self.reader.store, Warnings::of(state.config_options()));
        let (kind, found) = list(&self.locations, store, self.given_kind, &warnings).await?;
        let checked = match kind == self.reader.kind {
            true => self.check_changes(&found, state).await,
            false => plan_err!("the files have changed format; create the view again"),
        };
        (checked.map(|()| found)).map_err(|error| self.locations[0].with_path(error))
    }

    /// Refuses files that have changed under a view, if its columns no longer hold their values.
    async fn check_changes(&self, found: &[ListedFile], state: &dyn Session) -> Result<()> {
        let opened = self.opened.iter().map(|file| &file.meta);
        if opened.eq(found.iter().map(|file| &file.meta)) {
            return Ok(());
        }
        let now = InferredSchema::unite(
            &self.reader.infer_schemas(found, state).await?,
            &self.reader.options,
        )?;
        for field in self.schema.file_schema().fields() {
            let (name, old) = (field.name(), field.data_type());
            let is_named = |own: &&Arc<Field>| own.name().to_lowercase() == name.to_lowercase();
            let new = match self.reader.kind {
                FileKind::Csv => now.fields().iter().find(is_named),
                _ => now.fields().find(name).map(|(_, own)| own),
            };
            let Some(new) = new.map(|own| own.data_type()) else {
                return plan_err!(
                    "the files no longer have the column {name}; create the view again"
                );
            };
            let holds = |wide: DataType| sql_type(&wide) == sql_type(old);
            // The readers of text refuse each value that does not fit.
            if !self.reader.kind.is_text() && !unite::widen(old, new).is_some_and(holds) {
                return plan_err!(
                    "{name} has changed from {} to {}; create the view again",
                    sql_type(old),
                    sql_type(new)
                );
            }
        }
        Ok(())
    }

    /// Whether the files' paths alone decide `filter`.
    fn prunes(&self, filter: &Expr) -> bool {
        let keys = self.schema.table_partition_cols().iter();
        let keys: Vec<&str> = keys.map(|key| key.name().as_str()).collect();
        !keys.is_empty() && expr_applicable_for_cols(&keys, filter)
    }

    /// The files that `filters` leave, in order.
    async fn files(
        &self,
        filters: &[Expr],
        state: &dyn Session,
    ) -> Result<(Vec<ListedFile>, Vec<PartitionedFile>)> {
        let with_path = |error| self.locations[0].with_path(error);
        let found = match self.statement.is_some() && self.statement == STATEMENT.try_get().ok() {
            true => self.opened.clone(),
            false => self.list_again(state).await?,
        };
        let filters: Vec<Expr> = filters.iter().filter(|f| self.prunes(f)).cloned().collect();
        let added = DFSchema::try_from(Schema::new(self.schema.table_partition_cols().clone()))?;
        let mut kept = Vec::new();
        for file in found {
            let mut values = partition_keys::values(&file, self.schema.file_schema(), &self.keys)
                .map_err(with_path)?;
            if added.fields().len() > values.len() {
                values.push(ScalarValue::Utf8View(Some(file.name.clone())));
            }
            let part = PartitionedFile::from(file.meta.clone())
                .with_partition_values(values)
                .with_extension(FileName(file.name.clone()));
            kept.extend(filter_partitioned_file(part, &filters, &added)?.map(|part| (file, part)));
        }
        Ok(kept.into_iter().unzip())
    }

    fn statistics_of<'a>(
        &self,
        files: impl Iterator<Item = &'a PartitionedFile>,
    ) -> Result<Statistics> {
        let each = files.filter_map(|file| file.statistics.as_deref());
        Statistics::try_merge_iter(each, self.schema.table_schema())
    }
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        self.schema.table_schema().clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match self.prunes(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Inexact,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let (found, parts) = self.files(filters, state).await?;
        let read = project_schema(&self.schema(), projection)?;
        if found.is_empty() {
            return Ok(Arc::new(EmptyExec::new(read)));
        }
        let (schemas, mut files) = (self.reader.infer_schemas(&found, state).await?, Vec::new());
        for (part, inferred) in parts.into_iter().zip(&schemas) {
            let statistics = async {
                if let Some(parquet) = &self.reader.parquet {
                    parquet.refuse_months(&inferred.0.meta, &read).await?;
                }
                self.reader
                    .statistics(inferred, self.schema.file_schema(), &read, state)
                    .await
            };
            let statistics = statistics
                .await
                .map_err(|error| cannot_read(error, &inferred.0.name))?;
            files.push(part.with_statistics(Arc::new(statistics)));
        }
        let statistics = self.statistics_of(files.iter())?;
        let groups = FileGroup::new(files).split_files(state.config().target_partitions());
        let groups = groups.into_iter().map(|group| {
            let statistics = self.statistics_of(group.iter())?;
            Ok(group.with_statistics(Arc::new(statistics)))
        });
        let source = match &self.reader.parquet {
            Some(parquet) => parquet.source(ParquetSource::new(self.schema.clone())),
            None => Arc::new(ReaderSource::new(
                self.reader.kind,
                self.schema.clone(),
                schemas,
            )),
        };
        let scan = FileScanConfigBuilder::new(self.locations[0].url.object_store(), source)
            .with_file_groups(groups.collect::<Result<_>>()?)
            .with_statistics(statistics)
            .with_projection_indices(projection.cloned())?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(scan.build()))
    }
}
