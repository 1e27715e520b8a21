//! Corrections of DataFusion's faults that need a context's catalog, its tables, or its physical plans.
//!
//! Each module has a test that shows its fault on plain DataFusion, and so fails once the module can go.
//!
//! | Module | Fault |
//! |---|---|
//! | `relations` | Two calls of a table function are taken for one. It also applies the next module to each view. |
//! | `stale_views` | A view reads a table or a view that has been replaced |
//! | `table_changes`, `matched_rows` | `UPDATE` and `DELETE` run under `EXPLAIN`, and cannot have a subquery |
//! | `filtered_totals` | A total with a `FILTER` takes the value of another total below it |
//! | `filters_by_name` | A filter is pushed to another column of the same name |
//! | `grouping_set_keys` | A key stays constant or sorted after `ROLLUP` has made it NULL |
//! | `result_order` | An expression above the last sort loses its order |
//! | `unread_partitions` | A join's dynamic filter waits for ever |
//! | `unrecognised_orders` | A plan is refused as unsorted although it has the sort |
//!
//! `fence` puts those that correct a physical rule in its place.

mod fence;
mod filtered_totals;
mod filters_by_name;
mod grouping_set_keys;
mod matched_rows;
mod relations;
mod result_order;
pub(crate) mod stale_views;
mod table_changes;
mod unread_partitions;
mod unrecognised_orders;

use std::sync::Arc;

use datafusion::execution::{SessionState, SessionStateBuilder};

/// Gives `state` these corrections, unless it has them. It comes after those of `manylane_sql`.
pub(crate) fn install(state: &mut SessionState) {
    let mut analyzer = state.analyzer().clone();
    if (analyzer.rules.iter()).any(|rule| rule.name() == table_changes::NAME) {
        return;
    }
    analyzer
        .rules
        .insert(0, Arc::new(table_changes::TableChanges));
    let mut planners = state.relation_planners().to_vec();
    planners.push(Arc::new(relations::Relations(state.catalog_list().clone())));
    let physical = state.physical_optimizers().iter().cloned();
    let mut physical: Vec<_> = physical.map(fence::fenced).collect();
    physical.insert(0, Arc::new(grouping_set_keys::GroupingSetKeys));
    // The last rule of that name removes the requirement.
    if let Some(last) = (physical.iter()).rposition(|rule| rule.name() == "OutputRequirements") {
        physical.insert(last, Arc::new(result_order::ResultOrder));
    }
    let mut builder = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_relation_planners(planners)
        .with_physical_optimizer_rules(physical);
    *builder.analyzer() = Some(analyzer);
    *state = builder.build();
    // Its logical and physical plans reason differently about which `CASE` can be NULL, and it would refuse the query.
    let execution = &mut state.config_mut().options_mut().execution;
    execution.skip_physical_aggregate_schema_check = true;
}

/// Runs SQL on DataFusion without any of the corrections.
#[cfg(test)]
mod stock {
    use datafusion::arrow::util::display::array_value_to_string;
    use datafusion::common::Result;
    use datafusion::prelude::{SessionConfig, SessionContext};

    use crate::{Options, accelerate};

    /// The first column of the last statement of `script`.
    async fn answer(context: SessionContext, script: &str) -> Result<String> {
        let mut values = Vec::new();
        for sql in script.split(';') {
            values.clear();
            for batch in context.sql(sql).await?.collect().await? {
                let value = |row| array_value_to_string(batch.column(0), row).unwrap();
                values.extend((0..batch.num_rows()).map(value));
            }
        }
        Ok(values.join(","))
    }

    /// Asserts that `script` gives the `right` answer after [`accelerate`], and only then.
    pub(super) async fn assert_corrected(script: &str, right: &str) {
        let plain =
            || SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
        let corrected = accelerate(plain(), Options::default()).unwrap();
        assert_eq!(answer(corrected, script).await.unwrap(), right, "{script}");
        assert_ne!(
            answer(plain(), script).await.ok().as_deref(),
            Some(right),
            "DataFusion has mended this: {script}"
        );
    }
}
