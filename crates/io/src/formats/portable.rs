//! A scan of CSV, JSON or Arrow files in a form that another process can take up, without inferring their schemas
//! again.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::SessionState;
use manylane_common::Plan;
use manylane_common::options::Warnings;
use manylane_common::scan::{file_scan, parquet_source, unguarded};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore};
use serde::{Deserialize, Serialize};

use super::csv::inference::FormatHints;
use super::input::InputFile;
use super::options::ReadOptions;
use super::parquet::ParquetFiles;
use super::source::ReaderSource;
use super::{FileKind, InferredSchema};

/// What a scan by manylane's own readers knows, beyond DataFusion's list of its files and columns.
#[derive(Debug, Deserialize, Serialize)]
pub struct PortableScan {
    kind: FileKind,
    /// Those of the whole table, of which these files may be a few.
    hints: FormatHints,
    options: ReadOptions,
    files: Vec<PortableFile>,
}

#[derive(Debug, Deserialize, Serialize)]
struct PortableFile {
    location: String,
    size: u64,
    /// In nanoseconds since 1970.
    modified: i64,
    name: String,
    compression: String,
    #[serde(with = "shared")]
    inferred: Arc<InferredSchema>,
}

impl PortableScan {
    /// Absent if `scan` has one of DataFusion's readers.
    pub fn of(scan: &FileScanConfig) -> Option<Self> {
        let source: &ReaderSource = scan.file_source().downcast_ref()?;
        let files = scan.file_groups.iter().flat_map(|group| group.iter());
        let files = files.filter_map(|file| source.files.get(file.path()));
        let file = |(input, inferred): &(InputFile, Arc<InferredSchema>)| PortableFile {
            location: input.meta.location.to_string(),
            size: input.meta.size,
            modified: (input.meta.last_modified.timestamp_nanos_opt()).unwrap_or_default(),
            name: input.name.clone(),
            compression: input.compression.get_variant().to_string(),
            inferred: inferred.clone(),
        };
        let options = source
            .files
            .values()
            .next()
            .map(|(input, _)| &*input.options);
        Some(Self {
            kind: source.kind,
            hints: source.hints,
            options: options.cloned().unwrap_or_default(),
            files: files.map(file).collect(),
        })
    }

    /// The reader of these files in `store`.
    pub fn source(
        self,
        schema: TableSchema,
        store: &Arc<dyn ObjectStore>,
    ) -> Result<Arc<dyn FileSource>> {
        let options = Arc::new(self.options);
        let file = |file: PortableFile| {
            let input = InputFile {
                store: store.clone(),
                meta: ObjectMeta {
                    location: Path::parse(file.location).map_err(object_store::Error::from)?,
                    last_modified: chrono::DateTime::from_timestamp_nanos(file.modified),
                    size: file.size,
                    e_tag: None,
                    version: None,
                },
                name: file.name,
                compression: file.compression.parse::<CompressionTypeVariant>()?.into(),
                options: options.clone(),
                threads: 1,
                warnings: Default::default(),
                progress: Arc::default(),
            };
            Ok((input, file.inferred))
        };
        let files = self.files.into_iter().map(file).collect::<Result<_>>()?;
        let mut source = ReaderSource::new(self.kind, schema, files);
        source.hints = self.hints;
        Ok(Arc::new(source))
    }

    /// `node` as DataFusion can serialise it, if it is a scan of Parquet.
    #[doc(hidden)]
    pub fn release(node: &Plan) -> Option<Plan> {
        let mut scan = file_scan(node)
            .filter(|it| parquet_source(it).is_some())?
            .clone();
        scan.file_source = unguarded(&scan).clone();
        Some(DataSourceExec::from_data_source(scan))
    }

    /// `node`, if it is a scan of files, with the readers, the threads and the handler of warnings that `state` has.
    #[doc(hidden)]
    pub fn adopt(node: &Plan, state: &SessionState) -> Result<Option<Plan>> {
        let Some(mut scan) = file_scan(node).cloned() else {
            return Ok(None);
        };
        let (config, runtime) = (state.config_options(), state.runtime_env());
        if let Some(source) = parquet_source(&scan) {
            let store = runtime.object_store(&scan.object_store_url)?;
            let files = ParquetFiles::new(store, source.table_parquet_options().clone(), runtime)?;
            scan.file_source = files.source(source.clone());
        } else if let Some(mut source) = scan.file_source.downcast_ref::<ReaderSource>().cloned() {
            let threads =
                (config.execution.target_partitions).div_ceil(scan.file_groups.len().max(1));
            let warnings = Warnings::of(config);
            for (input, _) in Arc::make_mut(&mut source.files).values_mut() {
                (input.threads, input.warnings) = (threads, warnings.clone());
            }
            scan.file_source = Arc::new(source);
        }
        Ok(Some(DataSourceExec::from_data_source(scan)))
    }
}

pub(super) fn no_columns() -> SchemaRef {
    Arc::new(Schema::empty())
}

/// An `Arc` as what it holds.
pub(super) mod shared {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn serialize<T: Serialize, S: Serializer>(
        value: &Arc<T>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        T::serialize(value, to)
    }

    pub(crate) fn deserialize<'a, T: Deserialize<'a>, D: Deserializer<'a>>(
        from: D,
    ) -> Result<Arc<T>, D::Error> {
        T::deserialize(from).map(Arc::new)
    }
}

/// An encoding as its name.
pub(super) mod encoding {
    use encoding_rs::Encoding;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    type Chosen = Option<&'static Encoding>;

    pub(crate) fn serialize<S: Serializer>(encoding: &Chosen, to: S) -> Result<S::Ok, S::Error> {
        encoding.map(Encoding::name).serialize(to)
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Chosen, D::Error> {
        let name = Option::<String>::deserialize(from)?;
        Ok(name.and_then(|name| Encoding::for_label(name.as_bytes())))
    }
}
