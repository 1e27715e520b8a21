//! Has DataFusion's Parquet scan give a kernel [compact forms](manylane_common::encoding): strings as the
//! file's own dictionaries, and decimals as the integers that it stores.
//!
//! Each file is opened as a scan of its own, which is told other types for those columns. DataFusion takes
//! that for a file whose schema differs from the table's, so it prunes and filters as it always does.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSource;
use datafusion::execution::TaskContext;
use datafusion::parquet::arrow::{parquet_column, parquet_to_arrow_schema};
use datafusion::parquet::basic::{Encoding, Type};
use datafusion::parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, PhysicalExprAdapter, PhysicalExprAdapterFactory,
};
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::Batches;
use manylane_common::encoding::decimals;
use manylane_common::scan::{file_scan, parquet_source, set_source};
use manylane_common::{ExprRef, Plan};

use super::late_materialisation::LateMaterialisation;

/// A dictionary pays if it has at most this many bytes for each row. Writers give up on one at a megabyte.
const DICTIONARY_BYTES_PER_ROW: i64 = 2;
const MAX_DICTIONARY_BYTES: i64 = 1 << 19;

/// A partition of `plan`, if that is a Parquet scan with a column that could be compact, or with a
/// `LateMaterialisation`. All partitions get the same answer, since these take no files from each other.
pub fn open_parquet(plan: &Plan, partition: usize, context: &Arc<TaskContext>) -> Option<Batches> {
    let scan = file_scan(plan)?;
    let (source, declared): (&ParquetSource, _) = (parquet_source(scan)?, plan.schema());
    let late = LateMaterialisation::of(source, &declared);
    let has_candidate = late.is_some()
        || (declared.fields().iter()).any(|field| compact_type(field.data_type()).is_some());
    if !has_candidate || scan.limit.is_some() || scan.expr_adapter_factory.is_some() {
        return None;
    }
    let files = source.reorder_files(scan.file_groups.get(partition)?.files().to_vec());
    let mut opener = ParquetOpener {
        scan: scan.clone(),
        partition,
        context: context.clone(),
        declared,
        late,
        filters: false,
    };
    opener.scan.file_groups.fill(FileGroup::default());
    let start = (opener, files.into_iter());
    let files = futures::stream::unfold(start, |(mut opener, mut files)| async move {
        Some((opener.open_best(files.next()?).await, (opener, files)))
    });
    Some(files.try_flatten().boxed())
}

/// Opens the files of one partition.
struct ParquetOpener {
    /// It has no files.
    scan: FileScanConfig,
    partition: usize,
    context: Arc<TaskContext>,
    declared: SchemaRef,
    late: Option<LateMaterialisation>,
    /// Whether few rows of some file passed the filter. From that file on, the scan filters for itself.
    filters: bool,
}

impl ParquetOpener {
    async fn open_best(&mut self, file: PartitionedFile) -> Result<Batches> {
        let mut batches = self.open(file.clone()).await?;
        let first = batches.try_next().await?;
        let is_rare =
            |late: &mut LateMaterialisation| first.iter().any(|batch| late.is_rare_in(batch));
        if self.late.take_if(is_rare).is_some()
            && let Some(source) = parquet_source(&self.scan).cloned()
        {
            drop(batches);
            self.filters = true;
            set_source(&mut self.scan, Arc::new(source.with_pushdown_filters(true)));
            return self.open(file).await;
        }
        Ok(match first {
            Some(first) => futures::stream::iter([Ok(first)]).chain(batches).boxed(),
            None => futures::stream::empty().boxed(),
        })
    }

    async fn open(&self, file: PartitionedFile) -> Result<Batches> {
        let (mut scan, declared) = (self.scan.clone(), self.declared.clone());
        // A scan that filters would only expand compact forms. If the file is damaged, the plain scan says so.
        let compact = match self.filters {
            true => None,
            false => compact(&mut scan, &file, self.partition).await,
        };
        scan.file_groups[self.partition] = FileGroup::new(vec![compact.unwrap_or(file)]);
        let batches = scan.open(self.partition, self.context.clone())?;
        Ok((batches.map(move |batch| decimals::fit(batch?, &declared))).boxed())
    }
}

fn compact_type(ty: &DataType) -> Option<DataType> {
    match *ty {
        DataType::Decimal128(digits @ ..=18, scale) => Some(DataType::Decimal64(digits, scale)),
        _ if ty.is_string() => Some(DataType::Dictionary(
            Box::new(DataType::Int32),
            Box::new(DataType::Utf8),
        )),
        _ => None,
    }
}

/// Has `scan` ask for the compact forms that `file` has, and gives the file with those types. If there is
/// no result, `scan` is as it was.
async fn compact(
    scan: &mut FileScanConfig,
    file: &PartitionedFile,
    partition: usize,
) -> Option<PartitionedFile> {
    let source = parquet_source(scan).filter(|_| file.arrow_schema.is_none())?;
    let factory = source.parquet_file_reader_factory()?;
    let reader = factory.create_reader(
        partition,
        file.clone(),
        file.metadata_size_hint,
        &Default::default(),
    );
    let metadata = reader.ok()?.get_metadata(None).await.ok()?;
    let about = metadata.file_metadata();
    let stored = parquet_to_arrow_schema(about.schema_descr(), about.key_value_metadata()).ok()?;

    let (wanted, mut fields) = (scan.projected_schema().ok()?, stored.fields().to_vec());
    let mut items = Vec::new();
    for (index, (item, field)) in source.projection()?.iter().zip(wanted.fields()).enumerate() {
        let mut expr: ExprRef = Arc::new(Column::new(field.name(), index));
        let column = item.expr.downcast_ref::<Column>();
        let column = column.filter(|column| column.index() < scan.file_schema().fields().len());
        if let Some(ty) = compact_type(field.data_type())
            && let Some((position, own)) =
                column.and_then(|column| stored.column_with_name(column.name()))
            && compact_type(own.data_type()).as_ref() == Some(&ty)
            && is_stored_compactly(&metadata, &stored, own)
        {
            fields[position] = Arc::new(own.clone().with_data_type(ty.clone()));
            expr = Arc::new(CastExpr::new(expr, ty, None));
        }
        items.push(ProjectionExpr::new(expr, field.name()));
    }
    if fields[..] == stored.fields()[..] {
        return None;
    }
    let projected = source.try_pushdown_projection(&ProjectionExprs::new(items));
    set_source(scan, projected.ok()??);
    scan.expr_adapter_factory = Some(Arc::new(NoRoundTrip(())));
    Some(
        file.clone()
            .with_arrow_schema(Arc::new(Schema::new(fields))),
    )
}

fn is_stored_compactly(metadata: &ParquetMetaData, schema: &Schema, field: &Field) -> bool {
    let leaf = parquet_column(
        metadata.file_metadata().schema_descr(),
        schema,
        field.name(),
    );
    let is_compact = |chunk: &ColumnChunkMetaData| match chunk.column_type() {
        Type::INT32 | Type::INT64 => true,
        Type::BYTE_ARRAY => field.data_type().is_string() && has_small_dictionary(chunk),
        _ => false,
    };
    leaf.is_some_and(|(leaf, _)| {
        metadata
            .row_groups()
            .iter()
            .all(|group| is_compact(group.column(leaf)))
    })
}

/// The reader is right on other pages too, but has to hash them.
fn has_small_dictionary(chunk: &ColumnChunkMetaData) -> bool {
    let len_bytes = chunk
        .dictionary_page_offset()
        .map(|start| chunk.data_page_offset().saturating_sub(start));
    let most_bytes = chunk
        .num_values()
        .saturating_mul(DICTIONARY_BYTES_PER_ROW)
        .min(MAX_DICTIONARY_BYTES);
    let mut encodings = chunk
        .page_encoding_stats_mask()
        .into_iter()
        .flat_map(|mask| mask.encodings());
    len_bytes.is_some_and(|len_bytes| len_bytes <= most_bytes)
        && encodings.all(|it| matches!(it, Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY))
}

/// DataFusion casts a file's column to the table's type. This leaves that out where it is cast straight back.
#[derive(Debug)]
struct NoRoundTrip<T>(T);

impl PhysicalExprAdapterFactory for NoRoundTrip<()> {
    fn create(&self, table: SchemaRef, file: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        let usual = DefaultPhysicalExprAdapterFactory.create(table, file.clone())?;
        Ok(Arc::new(NoRoundTrip((usual, file))))
    }
}

impl PhysicalExprAdapter for NoRoundTrip<(Arc<dyn PhysicalExprAdapter>, SchemaRef)> {
    fn rewrite(&self, expr: ExprRef) -> Result<ExprRef> {
        let (usual, file) = &self.0;
        let shorten = |expr: ExprRef| {
            if let Some(outer) = expr.downcast_ref::<CastExpr>()
                && let Some(inner) = outer.expr().downcast_ref::<CastExpr>()
                && compact_type(inner.cast_type()).as_ref() == Some(outer.cast_type())
                && inner.expr().data_type(file)? == *outer.cast_type()
            {
                return Ok(Transformed::yes(inner.expr().clone()));
            }
            Ok(Transformed::no(expr))
        };
        usual.rewrite(expr)?.transform_down(shorten).data()
    }
}
