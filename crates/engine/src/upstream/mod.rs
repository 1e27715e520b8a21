//! Corrections of DataFusion's faults in physical plans.
//!
//! Each module has a test that shows its fault on stock DataFusion. When that test fails, the module can go.
//!
//! | Module | Fault |
//! |---|---|
//! | `eager_connectives` | `AND` and `OR` evaluate their right side on rows that the left has decided |
//! | `float_order` | NaN is ordered by its sign, and `IN` tells the zeros apart |
//! | `window_aggregates` | A sliding sum of floats drifts, and a running maximum is taken to be in order |
//! | `nan_pruning` | Pruning skips a Parquet row group whose NaN would pass the filter |
//! | `parquet_float_bounds` | A Parquet file's least and greatest floats are taken as exact |
//! | `padded_constants` | A column stays a constant after an outer join has padded it with NULLs, or a union has mixed several |
//! | `sort_below_offset` | A sort that is pushed below a limit forgets the `OFFSET` |
//! | `filter_projections` | A projection that is pushed through a filter reads other columns |
//! | `bounded_windows` | A window misses the peers of a NULL, and multiplies the buffers of its strings |
//!
//! `unfused` applies the first four to a plan.

pub(crate) mod bounded_windows;
pub(crate) mod eager_connectives;
pub(crate) mod filter_projections;
pub(crate) mod float_order;
mod nan_pruning;
pub(crate) mod padded_constants;
pub(crate) mod parquet_float_bounds;
pub(crate) mod sort_below_offset;
pub(crate) mod unfused;
mod window_aggregates;

/// Runs SQL on DataFusion without any of the corrections.
#[cfg(test)]
mod stock {
    use std::sync::Arc;

    use datafusion::arrow::util::display::array_value_to_string;
    use datafusion::execution::object_store::ObjectStoreUrl;
    use datafusion::object_store::memory::InMemory;
    use datafusion::prelude::{SessionConfig, SessionContext};

    pub(super) const MENDED: &str = "DataFusion has mended this fault: remove this module";

    pub(super) fn context() -> SessionContext {
        SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1))
    }

    /// A context whose table `t` is a Parquet file, with 1, NaN and 2 in its column `x`.
    pub(super) async fn parquet_with_nan() -> SessionContext {
        let (context, store) = (context(), ObjectStoreUrl::parse("memory://").unwrap());
        context.register_object_store(store.as_ref(), Arc::new(InMemory::new()));
        let rows = "SELECT CAST(column1 AS DOUBLE) AS x FROM (VALUES ('1'), ('NaN'), ('2'))";
        let path = "memory:///t.parquet";
        first_column(&context, &format!("COPY ({rows}) TO '{path}'")).await;
        let registered = context.register_parquet("t", path, Default::default());
        registered.await.unwrap();
        assert_eq!(
            first_column(&context, "SELECT x FROM t").await,
            ["1.0", "NaN", "2.0"]
        );
        context
    }

    pub(super) async fn first_column(context: &SessionContext, sql: &str) -> Vec<String> {
        let batches = context.sql(sql).await.unwrap().collect().await.unwrap();
        let values = batches.iter().flat_map(|batch| {
            (0..batch.num_rows()).map(|row| array_value_to_string(batch.column(0), row).unwrap())
        });
        values.collect()
    }
}
