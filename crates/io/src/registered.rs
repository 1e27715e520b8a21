//! The formats that `COPY` and `CREATE EXTERNAL TABLE` find by name: DataFusion's, with the checks of manylane's own readers.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::{DataFusionError, GetExt, Result, Statistics};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory};
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfig, FileSinkConfig, FileSource, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::SessionState;
use datafusion::physical_expr::LexRequirement;
use futures::{StreamExt, TryStreamExt};
use manylane_common::Plan;
use manylane_common::scan::{GuardedSource, cannot_read, file_scan};
use object_store::{ObjectMeta, ObjectStore};

use crate::copy::insert::StagedInsert;
use crate::copy::parquet::ParquetSink;
use crate::formats::converting_sink::{ConvertingSink, for_parquet};
use crate::formats::parquet::ParquetFiles;
use crate::formats::{FileKind, ipc, unite};
use crate::stores::pinned::PinnedFile;

/// Puts these formats, and the external tables that go with them, in place of DataFusion's.
pub fn register_formats(state: &mut SessionState) -> Result<()> {
    use FileKind::{Arrow, Csv, Json, Parquet};
    crate::external::register(state);
    for kind in [Csv, Json, Parquet, Arrow] {
        if let Some(inner) = state.get_file_format_factory(kind.name()) {
            state.register_file_format(Arc::new(Checked { inner, kind }), true)?;
        }
    }
    Ok(())
}

#[derive(Debug)]
struct Checked<T> {
    inner: T,
    kind: FileKind,
}

impl Checked<Arc<dyn FileFormatFactory>> {
    fn format(&self, inner: Arc<dyn FileFormat>) -> Arc<dyn FileFormat> {
        let kind = self.kind;
        Arc::new(Checked { inner, kind })
    }
}

impl GetExt for Checked<Arc<dyn FileFormatFactory>> {
    fn get_ext(&self) -> String {
        self.inner.get_ext()
    }
}

impl FileFormatFactory for Checked<Arc<dyn FileFormatFactory>> {
    fn create(
        &self,
        state: &dyn Session,
        options: &HashMap<String, String>,
    ) -> Result<Arc<dyn FileFormat>> {
        Ok(self.format(self.inner.create(state, options)?))
    }

    fn default(&self) -> Arc<dyn FileFormat> {
        self.format(self.inner.default())
    }
}

fn with_name(file: &ObjectMeta) -> impl Fn(DataFusionError) -> DataFusionError {
    |error| cannot_read(error, &file.location)
}

impl Checked<Arc<dyn FileFormat>> {
    /// Absent for another format.
    fn parquet(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
    ) -> Result<Option<ParquetFiles>> {
        let options = self.inner.downcast_ref().map(ParquetFormat::options);
        let files = |options| ParquetFiles::new(store.clone(), options, state.runtime_env());
        options.cloned().map(files).transpose()
    }
}

#[async_trait]
impl FileFormat for Checked<Arc<dyn FileFormat>> {
    fn get_ext(&self) -> String {
        self.inner.get_ext()
    }

    fn get_ext_with_compression(&self, compression: &FileCompressionType) -> Result<String> {
        self.inner.get_ext_with_compression(compression)
    }

    fn compression_type(&self) -> Option<FileCompressionType> {
        self.inner.compression_type()
    }

    async fn infer_schema(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        files: &[ObjectMeta],
    ) -> Result<SchemaRef> {
        if self.kind.is_text() {
            return self.inner.infer_schema(state, store, files).await;
        }
        let (parquet, mut files) = (&self.parquet(state, store)?, files.to_vec());
        files.sort_by(|a, b| a.location.cmp(&b.location));
        let names = Vec::from_iter(files.iter().map(|file| file.location.to_string()));
        let infer = |file: ObjectMeta| async move {
            let schema = match parquet {
                Some(parquet) => parquet.schema(&file).await,
                None => ipc::schema(&PinnedFile::new(store.clone(), file.clone())).await,
            };
            schema.map(Arc::unwrap_or_clone).map_err(with_name(&file))
        };
        let at_once = state.config_options().execution.meta_fetch_concurrency;
        let schemas = futures::stream::iter(files).map(infer);
        let schemas: Vec<_> = schemas.buffered(at_once.get()).try_collect().await?;
        // One file's INT96 may have another unit than the next one's.
        let named = Vec::from_iter(
            (names.iter().zip(&schemas))
                .map(|(name, own): (&String, &Schema)| (&**name, Arc::new(own.clone()))),
        );
        Schema::try_merge(schemas).map_or_else(|_| unite::schemas(&named), |all| Ok(Arc::new(all)))
    }

    async fn infer_stats(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        schema: SchemaRef,
        file: &ObjectMeta,
    ) -> Result<Statistics> {
        match self.parquet(state, store)? {
            Some(parquet) => (parquet.statistics(file, &schema).await).map_err(with_name(file)),
            None => self.inner.infer_stats(state, store, schema, file).await,
        }
    }

    async fn create_physical_plan(
        &self,
        state: &dyn Session,
        mut scan: FileScanConfig,
    ) -> Result<Plan> {
        let store = state.runtime_env().object_store(&scan.object_store_url)?;
        let source = scan.file_source.downcast_ref::<ParquetSource>();
        if let Some((parquet, source)) = self.parquet(state, &store)?.zip(source) {
            scan.file_source = parquet.source(source.clone());
            return Ok(DataSourceExec::from_data_source(scan));
        }
        // DataFusion's reader would reserve what a damaged file asks for, so manylane's goes through it first.
        for file in (scan.file_groups.iter())
            .filter(|_| self.kind == FileKind::Arrow)
            .flat_map(FileGroup::iter)
            .collect::<Vec<_>>()
        {
            let file = &file.object_meta;
            let pinned = PinnedFile::new(store.clone(), file.clone());
            let check = async {
                let batches = ipc::read(&pinned, Arc::new(Schema::empty())).await?;
                batches.try_for_each(async |_| Ok(())).await
            };
            check.await.map_err(with_name(file))?;
        }
        let plan = self.inner.create_physical_plan(state, scan).await?;
        let Some(mut scan) = file_scan(&plan).cloned() else {
            return Ok(plan);
        };
        scan.file_source = GuardedSource::around(scan.file_source, None);
        Ok(DataSourceExec::from_data_source(scan))
    }

    async fn create_writer_physical_plan(
        &self,
        input: Plan,
        state: &dyn Session,
        mut config: FileSinkConfig,
        order: Option<LexRequirement>,
    ) -> Result<Plan> {
        let insert = StagedInsert::redirect(&mut config, self.kind, state.runtime_env()).await?;
        let given = config.output_schema.clone();
        if self.kind == FileKind::Parquet {
            config.output_schema = for_parquet(&given);
        }
        let (is_cast, is_arrow) = (config.output_schema != given, self.kind == FileKind::Arrow);
        let writer = (self.inner).create_writer_physical_plan(input, state, config, order);
        let writer = ParquetSink::replace(writer.await?)?;
        let writer = match is_cast || is_arrow {
            true => ConvertingSink::around(writer, is_arrow),
            false => writer,
        };
        match insert {
            Some(insert) => insert.around(&writer),
            None => Ok(writer),
        }
    }

    fn file_source(&self, schema: TableSchema) -> Arc<dyn FileSource> {
        self.inner.file_source(schema)
    }
}
