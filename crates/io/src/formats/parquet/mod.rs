//! Parquet as its writers leave it. The engine's scan and DataFusion's get each footer and all bytes from here.
//!
//! | Module | Job |
//! |---|---|
//! | `footer` | Reads a footer, and refuses or mends it |
//! | `statistics`, `page_index` | The bounds and counts that can be trusted |
//! | `types` | The unit of INT96, and strings that lack their annotation |
//! | `intervals` | Refuses the intervals that would be cut |
//! | `pages` | Checks the pages that the parquet crate is to decode |

mod footer;
mod intervals;
mod page_index;
mod pages;
mod statistics;
pub(crate) mod types;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result, Statistics};
use datafusion::config::TableParquetOptions;
use datafusion::datasource::file_format::parquet::transform_schema_to_view;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileSource, ParquetFileMetrics, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::execution::cache::cache_manager::{CachedFileMetadataEntry, FileMetadataCache};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use manylane_common::lock;
use manylane_common::scan::{DiskFiles, GuardedSource, ReadAt, contain, contain_future};
use object_store::{ObjectMeta, ObjectStore};

use crate::stores::pinned::{DiskFile, PinnedFile};
use footer::Footer;
use types::TypeOptions;

/// The Parquet files of one store.
#[derive(Clone, Debug)]
pub(crate) struct ParquetFiles {
    store: Arc<dyn ObjectStore>,
    footers: Arc<FileMetadataCache>,
    options: Arc<TableParquetOptions>,
    types: TypeOptions,
}

impl ParquetFiles {
    pub(crate) fn new(
        store: Arc<dyn ObjectStore>,
        options: TableParquetOptions,
        runtime: &RuntimeEnv,
    ) -> Result<Self> {
        Ok(Self {
            store,
            footers: runtime.cache_manager.get_file_metadata_cache(),
            types: TypeOptions::of(&options.global)?,
            options: Arc::new(options),
        })
    }

    async fn footer(&self, meta: &ObjectMeta) -> Result<Arc<Footer>> {
        let cached = (self.footers.get(&meta.location)).filter(|entry| entry.meta == *meta);
        let cached = cached.and_then(|entry| {
            Arc::<dyn std::any::Any + Send + Sync>::downcast::<Footer>(entry.file_metadata).ok()
        });
        if let Some(footer) = cached.filter(|footer| footer.options == self.types) {
            return Ok(footer);
        }
        let file = PinnedFile::new(self.store.clone(), meta.clone());
        let footer = Arc::new(contain_future(Footer::read(&file, self.types)).await?);
        let entry = CachedFileMetadataEntry::new(meta.clone(), footer.clone());
        self.footers.put(&meta.location, entry);
        Ok(footer)
    }

    pub(crate) async fn schema(&self, meta: &ObjectMeta) -> Result<SchemaRef> {
        let footer = self.footer(meta).await?;
        let stored = match footer.schema.get() {
            Some(known) => known.clone(),
            None => Arc::new(types::arrow_schema(footer.metadata.file_metadata())?),
        };
        let mut schema = Schema::clone(footer.schema.get_or_init(|| stored));
        if self.options.global.skip_metadata {
            let bare = |field: &Arc<Field>| Field::clone(field).with_metadata(Default::default());
            schema = Schema::new(schema.fields().iter().map(bare).collect::<Fields>());
        }
        if self.options.global.schema_force_view_types {
            schema = transform_schema_to_view(&schema);
        }
        Ok(Arc::new(schema))
    }

    pub(crate) async fn statistics(
        &self,
        meta: &ObjectMeta,
        schema: &SchemaRef,
    ) -> Result<Statistics> {
        let footer = self.footer(meta).await?;
        let last = &mut *lock(&footer.statistics);
        let known = match last.take().filter(|(known, _)| known == schema) {
            Some(known) => known,
            None => (
                schema.clone(),
                contain(|| statistics::of_file(&footer.metadata, schema))?,
            ),
        };
        Ok(last.insert(known).1.clone())
    }

    /// `source`, reading from here.
    pub(crate) fn source(&self, source: ParquetSource) -> Arc<dyn FileSource> {
        let source = source
            .with_table_parquet_options(TableParquetOptions::clone(&self.options))
            .with_parquet_file_reader_factory(Arc::new(self.clone()));
        GuardedSource::around(Arc::new(source), Some(Arc::new(self.clone())))
    }
}

impl DiskFiles for ParquetFiles {
    fn open(&self, file: &ObjectMeta) -> BoxFuture<'static, Result<Option<ReadAt>>> {
        let file = PinnedFile::new(self.store.clone(), file.clone());
        Box::pin(async move {
            let read_at = |file: DiskFile| {
                Arc::new(move |at, len, to: &mut _| file.append(at, len, to)) as ReadAt
            };
            Ok(file.on_disk().await?.map(read_at))
        })
    }
}

impl ParquetFileReaderFactory for ParquetFiles {
    fn create_reader(
        &self,
        partition: usize,
        file: PartitionedFile,
        _: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let metrics = ParquetFileMetrics::new(partition, file.path().as_ref(), metrics);
        (metrics.scan_efficiency_ratio).set_total(file.object_meta.size as usize);
        Ok(Box::new(ParquetReader {
            files: self.clone(),
            file: PinnedFile::new(self.store.clone(), file.object_meta),
            footer: None,
            metrics,
        }))
    }
}

struct ParquetReader {
    files: ParquetFiles,
    file: PinnedFile,
    footer: Option<Arc<Footer>>,
    metrics: ParquetFileMetrics,
}

impl ParquetReader {
    async fn footer(&mut self) -> Result<Arc<Footer>> {
        if let Some(footer) = &self.footer {
            return Ok(footer.clone());
        }
        let footer = self.files.footer(&self.file.meta).await?;
        Ok(self.footer.insert(footer).clone())
    }

    async fn read(&mut self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let parts = self.file.ranges(ranges).await?;
        let len_bytes = parts.iter().map(Bytes::len).sum();
        self.metrics.bytes_scanned.add(len_bytes);
        self.metrics.scan_efficiency_ratio.add_part(len_bytes);
        Ok(parts)
    }

    async fn pages(&mut self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let (footer, parts) = (self.footer().await?, self.read(ranges.clone()).await?);
        for (range, bytes) in ranges.iter().zip(&parts) {
            if let Some((chunk, column)) = footer.chunk_at(range.start) {
                pages::check(bytes, chunk)?;
                (footer.int96_checks[column].iter()).try_for_each(|it| it.check(bytes, chunk))?;
            }
        }
        Ok(parts)
    }
}

/// The scan's guard unwraps it.
fn wrap(error: DataFusionError) -> ParquetError {
    ParquetError::External(Box::new(error))
}

impl AsyncFileReader for ParquetReader {
    /// A Bloom filter is read by this.
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        let parts = self.read(vec![range]).map_err(wrap);
        parts.map_ok(|mut parts| parts.remove(0)).boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        self.pages(ranges).map_err(wrap).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        let footer = self.footer().map_err(wrap);
        footer.map_ok(|footer| footer.metadata.clone()).boxed()
    }
}
