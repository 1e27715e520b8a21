//! Keeps DataFusion from answering with a Parquet file's least and greatest floats.
//!
//! Those leave out NaN and blur the sign of zero. Taken as exact, they give a wrong `max`, and turn a column
//! of one number and some NaNs into a constant.
//!
//! DataFusion 55 takes them as exact. The same statistics cause
//! <https://github.com/apache/datafusion/issues/15812>. This module can go when the test
//! `datafusion_answers_max_from_bounds_without_nan` fails.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, Statistics};
use datafusion::config::ConfigOptions;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use manylane_common::Plan;
use manylane_common::scan::parquet_source;

/// It comes before every rule that reads statistics.
#[derive(Debug)]
pub(crate) struct InexactFloatBounds;

impl PhysicalOptimizerRule for InexactFloatBounds {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let loosen =
            |node: Plan| Ok(loosened(&node).map_or(Transformed::no(node), Transformed::yes));
        plan.transform_up(loosen).data()
    }

    fn name(&self) -> &str {
        "manylane_inexact_float_bounds"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn loosened(plan: &Plan) -> Option<Plan> {
    let exec: &DataSourceExec = plan.downcast_ref()?;
    let scan: &FileScanConfig = exec.data_source().downcast_ref()?;
    let fields = scan.file_schema().fields();
    let has_floats = fields.iter().any(|field| field.data_type().is_floating());
    if !has_floats || parquet_source(scan).is_none() {
        return None;
    }
    let loosen = |statistics: &Statistics| {
        let mut statistics = statistics.clone();
        let columns = statistics.column_statistics.iter_mut().zip(fields);
        for (column, _) in columns.filter(|(_, field)| field.data_type().is_floating()) {
            column.min_value = column.min_value.clone().to_inexact();
            column.max_value = column.max_value.clone().to_inexact();
        }
        statistics
    };
    let groups = scan.file_groups.iter().map(|group| {
        let mut files = group.files().to_vec();
        for statistics in files.iter_mut().flat_map(|file| &mut file.statistics) {
            *statistics = Arc::new(loosen(statistics));
        }
        match group.file_statistics(None) {
            Some(statistics) => FileGroup::new(files).with_statistics(Arc::new(loosen(statistics))),
            None => FileGroup::new(files),
        }
    });
    let scan = FileScanConfigBuilder::from(scan.clone())
        .with_file_groups(groups.collect())
        .with_statistics(loosen(&scan.statistics()))
        .build();
    Some(Arc::new(exec.clone().with_data_source(Arc::new(scan))))
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::{MENDED, first_column, parquet_with_nan};

    #[tokio::test]
    async fn datafusion_answers_max_from_bounds_without_nan() {
        let context = parquet_with_nan().await;
        let max = first_column(&context, "SELECT max(x) FROM t").await;
        assert_eq!(max, ["2.0"], "{MENDED}");
    }
}
