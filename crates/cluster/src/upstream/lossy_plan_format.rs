//! Mends or refuses what DataFusion 55 silently drops or changes when it serialises a physical plan.
//!
//! | Fault | Correction |
//! |---|---|
//! | A window function loses `IGNORE NULLS`. | The flag is written into the message. |
//! | A window's aggregate loses its `FILTER`. | It becomes a `CASE`, or is refused if the aggregate keeps NULLs. |
//! | A 16-bit float literal arrives with 32 bits. | It is sent as a cast. |
//! | `LIMIT` and `OFFSET` are cut to 32 bits. | Refused |
//! | `GROUPING SETS` without any key does not arrive as it was sent. | Refused |
//! | An external table that is not of Parquet loses its compression and other options. | Refused |
//!
//! - **Tests:** `test_other_queries` and `test_errors_name_their_cause` in `python/tests/cluster/test_answers.py`, and
//!   `test_arrow_files_and_external_tables` in `test_files.py`.
//! - **Each of the first four can go** when its unit test here fails, and each of the others when its query gives one
//!   machine's answer without the refusal.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue, internal_err, plan_err};

use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, SkipType, cast, lit, when};
use datafusion::physical_expr::window::StandardWindowExpr;
use datafusion_proto::protobuf::PhysicalPlanNode;
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use manylane::cluster as engine;

use crate::common::{Plan, window_functions};

/// The starts of the names of aggregates to which a row is as good as absent if its first argument is NULL.
const SKIPPING_NULLS: [&str; 15] = [
    "approx_",
    "avg",
    "bit_",
    "bool_",
    "corr",
    "count",
    "covar",
    "max",
    "median",
    "min",
    "percentile_",
    "regr_",
    "stddev",
    "sum",
    "var",
];

/// Puts `IGNORE NULLS` into `node`, which was made of `plan`. The message has a field for it, which is read.
pub fn restore_ignore_nulls(plan: &Plan, node: &mut PhysicalPlanNode) -> Result<()> {
    let Some(PhysicalPlanType::Window(window)) = &mut node.physical_plan_type else {
        return Ok(());
    };
    for (function, sent) in window_functions(plan)
        .into_iter()
        .flatten()
        .zip(&mut window.window_expr)
    {
        if let Some(standard) = function.as_any().downcast_ref::<StandardWindowExpr>() {
            // Only this shows it.
            let shown = format!("{:?}", standard.get_standard_func_expr());
            sent.ignore_nulls = match shown.rsplit_once(" ignore_nulls: ") {
                Some((_, "true }")) => true,
                Some((_, "false }")) => false,
                _ => return internal_err!("a window does not say whether it ignores NULLs"),
            };
        }
    }
    Ok(())
}

/// An optimised `query` in a form whose physical plan arrives as it was sent.
pub fn sendable(query: LogicalPlan) -> Result<LogicalPlan> {
    let mend = |node: LogicalPlan| {
        check(&node)?;
        engine::keeping_names(node, |expr| expr.transform_up(mend))
    };
    Ok(query.transform_up(mend)?.data)
}

fn check(node: &LogicalPlan) -> Result<()> {
    match node {
        // They are cut to 32 bits.
        LogicalPlan::Limit(limit)
            if let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
                (limit.get_skip_type()?, limit.get_fetch_type()?)
                && u32::try_from(skip.saturating_add(fetch.unwrap_or(0))).is_err() =>
        {
            plan_err!(
                "on a cluster, LIMIT and OFFSET can be at most {} together",
                u32::MAX
            )
        }
        LogicalPlan::Aggregate(aggregate)
            if let [Expr::GroupingSet(sets)] = &aggregate.group_expr[..]
                && sets.distinct_expr().is_empty() =>
        {
            plan_err!(
                "on a cluster, GROUPING SETS needs a key in one of its sets; for a total, leave out GROUP BY"
            )
        }
        // Its compression and some other options are lost.
        LogicalPlan::TableScan(scan)
            if let Some(table) = engine::listing_table(&*source_as_provider(&scan.source)?)
                && table.options().format.get_ext() != "parquet" =>
        {
            plan_err!(
                "on a cluster, an external table must be of Parquet, and {} is not; make it a view of read_csv, read_json or read_arrow",
                scan.table_name
            )
        }
        _ => Ok(()),
    }
}

fn mend(expr: Expr) -> Result<Transformed<Expr>> {
    Ok(Transformed::yes(match expr {
        // It would arrive with 32 bits.
        Expr::Literal(value @ ScalarValue::Float16(_), _) => {
            cast(lit(value.cast_to(&DataType::Float32)?), DataType::Float16)
        }
        Expr::WindowFunction(call) if call.params.filter.is_some() => {
            Expr::WindowFunction(without_filter(call)?)
        }
        _ => return Ok(Transformed::no(expr)),
    }))
}

/// `call` with its `FILTER` as a `CASE` around its argument.
fn without_filter(mut call: Box<WindowFunction>) -> Result<Box<WindowFunction>> {
    let name = call.fun.name().to_owned();
    match (call.params.filter.take(), call.params.args.first_mut()) {
        (Some(filter), Some(argument))
            if SKIPPING_NULLS.iter().any(|start| name.starts_with(start)) =>
        {
            *argument = when(*filter, argument.clone()).end()?;
            Ok(call)
        }
        _ => plan_err!(
            "on a cluster, {name} cannot have a FILTER in a window; put a CASE in its argument"
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::datatypes::Schema;
    use datafusion::arrow::util::pretty::pretty_format_batches;
    use datafusion::physical_plan::collect;
    use datafusion::physical_plan::empty::EmptyExec;
    use datafusion::physical_plan::limit::GlobalLimitExec;
    use datafusion::prelude::{SessionConfig, SessionContext};
    use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
    use datafusion_proto::protobuf;

    use super::*;

    const MENDED: &str =
        "the fault is mended: remove its correction, and with the last one remove this module";

    fn round_trip(plan: Plan, context: &SessionContext) -> Result<Plan> {
        physical_plan_from_bytes(&physical_plan_to_bytes(plan)?, &context.task_ctx())
    }

    async fn assert_answer_changes(window: &str) -> Result<()> {
        let context =
            SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
        let sql =
            format!("SELECT {window} AS w FROM (VALUES (1, 10), (2, NULL), (3, 30)) AS t(id, x)");
        let plan = context.sql(&sql).await?.create_physical_plan().await?;
        let mut answers = Vec::new();
        for plan in [round_trip(plan.clone(), &context)?, plan] {
            let batches = collect(plan, context.task_ctx()).await?;
            answers.push(pretty_format_batches(&batches)?.to_string());
        }
        assert_ne!(answers[0], answers[1], "{MENDED}");
        Ok(())
    }

    #[tokio::test]
    async fn ignore_nulls_is_still_lost() -> Result<()> {
        assert_answer_changes("lag(x) IGNORE NULLS OVER (ORDER BY id)").await
    }

    #[tokio::test]
    async fn a_windows_filter_is_still_lost() -> Result<()> {
        assert_answer_changes("sum(x) FILTER (WHERE id > 1) OVER (ORDER BY id)").await
    }

    #[test]
    fn a_16_bit_float_is_still_widened() -> Result<()> {
        let value = ScalarValue::from(1.5_f32).cast_to(&DataType::Float16)?;
        let sent = protobuf::ScalarValue::try_from(&value)?;
        assert_ne!(
            ScalarValue::try_from(&sent)?.data_type(),
            DataType::Float16,
            "{MENDED}"
        );
        Ok(())
    }

    #[test]
    fn an_offset_is_still_cut_to_32_bits() -> Result<()> {
        let input = Arc::new(EmptyExec::new(Arc::new(Schema::empty())));
        let limit = Arc::new(GlobalLimitExec::new(input, 1 << 32, None));
        let received = round_trip(limit, &SessionContext::new())?;
        assert_eq!(
            received.downcast_ref().map(GlobalLimitExec::skip),
            Some(0),
            "{MENDED}"
        );
        Ok(())
    }
}
