//! Names the file in an error that comes from reading one.

use std::collections::BTreeSet;
use std::io;
use std::io::ErrorKind;

use datafusion::arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use manylane_common::{Plan, join};

use crate::formats::source::ReaderSource;

/// The most files that an error message lists.
const MAX_NAMED_FILES: usize = 3;

/// `error`, naming the files that `plan` reads if it comes from decoding one.
pub fn name_files(error: DataFusionError, plan: &Plan) -> DataFusionError {
    use ArrowError as A;
    let in_decoding = match error.find_root() {
        DataFusionError::ParquetError(_) => true,
        DataFusionError::IoError(cause) => is_corruption(cause),
        DataFusionError::ArrowError(cause, _) => match &**cause {
            A::IoError(_, cause) => is_corruption(cause),
            A::CsvError(_) | A::JsonError(_) | A::ParseError(_) => true,
            A::ParquetError(_) | A::IpcError(_) => true,
            _ => false,
        },
        _ => false,
    };
    if !in_decoding {
        return error;
    }
    let mut paths = BTreeSet::new();
    let visited = plan.apply(|node| {
        let source = node
            .downcast_ref::<DataSourceExec>()
            .map(DataSourceExec::data_source);
        let scan = source.and_then(|source| source.downcast_ref::<FileScanConfig>());
        // manylane's own readers name the file themselves.
        if let Some(scan) = scan.filter(|scan| !scan.file_source().is::<ReaderSource>()) {
            let files = scan.file_groups.iter().flat_map(|group| group.iter());
            paths.extend(files.filter_map(|file| Some(format!("'{}'", file.path().filename()?))));
        }
        Ok(TreeNodeRecursion::Continue)
    });
    if visited.is_err() || paths.is_empty() {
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

/// Whether `error` is how a decompressor or a decoder fails.
pub fn is_corruption(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::InvalidData
    )
}
