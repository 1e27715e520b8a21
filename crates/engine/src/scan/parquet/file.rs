//! Fits a scan's expressions to one file, whose columns may differ from the table's.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::apply_file_schema_type_coercions;
use datafusion::datasource::physical_plan::{FileSource, ParquetFileMetrics};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::arrow::parquet_to_arrow_schema;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::simplifier::PhysicalExprSimplifier;
use datafusion::physical_expr::utils::{collect_columns, reassign_expr_columns};
use datafusion::physical_expr_adapter::rewrite::rewrite_input_file_name_in_projection;
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, PhysicalExprAdapterFactory, replace_columns_with_literals,
};
use manylane_common::ExprRef;
use manylane_common::scan::ReadAt;
use manylane_parquet::read::is_readable;
use tokio::sync::OnceCell;

use super::ParquetScan;

/// A column of the file that the scan reads.
pub(super) struct ReadColumn {
    /// Its number among the file's fields.
    pub root: usize,
    /// Its number among their leaves, if our decoders read it.
    pub leaf: Option<usize>,
}

/// What gives a column of the scan's output.
pub(super) enum Output {
    /// The read column with this number.
    Read(usize),
    /// An expression on the read columns.
    Computed(ExprRef),
}

pub(crate) struct OpenFile {
    pub(super) scan: Arc<ParquetScan>,
    pub(super) listed: PartitionedFile,
    pub(super) partition: usize,
    pub footer: Arc<ParquetMetaData>,
    /// All its fields, in the types that they are read in.
    pub(super) schema: SchemaRef,
    /// On `schema`.
    pub(super) predicate: Option<ExprRef>,
    pub(super) columns: Vec<ReadColumn>,
    /// The fields of `columns`.
    pub(super) read_schema: SchemaRef,
    pub(super) outputs: Vec<Output>,
    pub(super) metrics: ParquetFileMetrics,
    on_disk: OnceCell<Option<ReadAt>>,
}

impl OpenFile {
    pub(in crate::scan) async fn open(
        scan: &Arc<ParquetScan>,
        listed: PartitionedFile,
        partition: usize,
    ) -> Result<Self> {
        let (source, path) = (&scan.source, listed.object_meta.location.to_string());
        let metrics = ParquetFileMetrics::new(partition, &path, &scan.metrics);
        let reader =
            (scan.factory).create_reader(partition, listed.clone(), None, &Default::default());
        let footer = reader?.get_metadata(None).await?;
        let (about, table) = (footer.file_metadata(), source.table_schema());
        let stored = parquet_to_arrow_schema(about.schema_descr(), about.key_value_metadata())?;
        let schema = Arc::new(
            apply_file_schema_type_coercions(table.file_schema(), &stored).unwrap_or(stored),
        );

        let keys = table
            .table_partition_cols()
            .iter()
            .map(|key| key.name().clone());
        let keys: HashMap<_, _> = keys.zip(listed.partition_values.clone()).collect();
        let adapter = DefaultPhysicalExprAdapterFactory
            .create(table.file_schema().clone(), schema.clone())?;
        let simplifier = PhysicalExprSimplifier::new(&schema);
        let fit = |expr: ExprRef| {
            simplifier.simplify(adapter.rewrite(replace_columns_with_literals(expr, &keys)?)?)
        };
        let projection = (source.projection().cloned())
            .ok_or_else(|| internal_datafusion_err!("a scan has columns"))?;
        let items = rewrite_input_file_name_in_projection(projection, &path)?;
        let items = items
            .iter()
            .map(|item| fit(item.expr.clone()))
            .collect::<Result<Vec<_>>>()?;
        let without_cast =
            |part: ExprRef| match as_column(&part, &schema).filter(|_| part.is::<CastExpr>()) {
                Some(_) => Ok(Transformed::yes(part.children()[0].clone())),
                None => Ok(Transformed::no(part)),
            };
        let predicate = (source
            .filter()
            .map(|it| fit(it)?.transform_up(without_cast).data()))
        .transpose()?;

        let roots: BTreeSet<usize> = items
            .iter()
            .flat_map(collect_columns)
            .map(|it| it.index())
            .collect();
        let (roots, leaves) = (Vec::from_iter(roots), about.schema_descr());
        let first_leaves: HashMap<usize, usize> = (0..leaves.num_columns())
            .rev()
            .map(|leaf| (leaves.get_column_root_idx(leaf), leaf))
            .collect();
        let columns = roots.iter().map(|&root| {
            let is_ours =
                |leaf: &usize| is_readable(&leaves.column(*leaf), schema.field(root).data_type());
            let leaf = first_leaves.get(&root).copied().filter(is_ours);
            ReadColumn { root, leaf }
        });
        let read_schema = Arc::new(schema.project(&roots)?);
        let output = |expr: ExprRef| match as_column(&expr, &schema) {
            Some(root) => Ok(Output::Read(roots.partition_point(|&other| other < root))),
            None => reassign_expr_columns(expr, &read_schema).map(Output::Computed),
        };
        Ok(Self {
            scan: scan.clone(),
            outputs: items.into_iter().map(output).collect::<Result<_>>()?,
            columns: columns.collect(),
            listed,
            partition,
            footer,
            schema,
            predicate,
            read_schema,
            metrics,
            on_disk: OnceCell::new(),
        })
    }

    /// A reader for the parquet crate, which checks the pages that it fetches.
    pub(super) fn reader(&self) -> Result<Box<dyn AsyncFileReader>> {
        let (scan, file) = (&self.scan, self.listed.clone());
        Ok((scan.factory).create_reader(self.partition, file, None, &scan.metrics)?)
    }

    pub(super) async fn on_disk(&self) -> Result<Option<&ReadAt>> {
        let open = || self.scan.disk.open(&self.listed.object_meta);
        // As the errors of the other reads come, so that it gets the file's name.
        let opened = self.on_disk.get_or_try_init(open).await;
        Ok(opened
            .map_err(|error| ParquetError::External(Box::new(error)))?
            .as_ref())
    }

    /// Whether the later rows of a row group can be read without fetching or decoding the earlier ones.
    pub(in crate::scan) async fn can_split_groups(&self) -> Result<bool> {
        Ok(self.columns.iter().all(|it| it.leaf.is_some()) && self.on_disk().await?.is_some())
    }
}

/// The column that `expr` is, even under a cast that changes only whether it may be NULL.
fn as_column(expr: &ExprRef, schema: &SchemaRef) -> Option<usize> {
    let cast = expr.downcast_ref::<CastExpr>();
    let index = cast
        .map_or(expr, CastExpr::expr)
        .downcast_ref::<Column>()?
        .index();
    cast.is_none_or(|cast| cast.cast_type() == schema.field(index).data_type())
        .then_some(index)
}
