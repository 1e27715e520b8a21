//! DataFusion's own sqllogictest files, with each answer compared to that without fusion.

use std::path::Path;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::{SessionConfig, SessionContext};
use manylane::{Agreement, Options, accelerate, message};
use manylane_common::Plan;
use manylane_engine::usage_of;
use sqllogictest::{DefaultColumnType, Record};

use crate::block_on;

#[derive(Debug, Default)]
struct Counts {
    statements: usize,
    /// Those that fail without kernels too, as the files expect or for want of their tables.
    failing: usize,
    /// Those that have an answer only with fusion, under a file's limit on memory.
    short_of_memory: usize,
    compared: usize,
    /// Those of the compared for which a kernel ran.
    fused: usize,
    /// Those of the compared that agree only by the order of ties, or within a tolerance.
    inexact: usize,
}

async fn run(context: &SessionContext, sql: &str, counts: &mut Counts) -> Result<()> {
    let state = context.state();
    let plan = state.create_logical_plan(sql).await?;
    let (query, is_statement) = match &plan {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) => (Some(&*table.input), true),
        LogicalPlan::Dml(change) if change.op.name().starts_with("Insert") => {
            (Some(&*change.input), true)
        }
        LogicalPlan::Copy(copy) => (Some(&*copy.input), true),
        LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Statement(_) => (None, true),
        LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) => (None, true),
        query => (Some(query), false),
    };
    if let Some(query) = query {
        let verified = manylane::verify_plan(&state, query).await?;
        if verified.agreement != Agreement::NotComparable {
            let ran = |node: &Plan| Ok(usage_of(node).is_some_and(|usage| !usage.rows.is_empty()));
            counts.compared += 1;
            counts.fused += usize::from(verified.plan.exists(ran)?);
            counts.inexact += usize::from(verified.agreement != Agreement::Exact);
        }
    }
    if is_statement {
        context.execute_logical_plan(plan).await?.collect().await?;
    }
    Ok(())
}

#[test]
#[ignore = "scripts/test-upstream fetches the files and runs this"]
fn answers_are_the_same_with_fusion() {
    std::env::set_current_dir(std::env::var("MANYLANE_UPSTREAM").unwrap()).unwrap();
    let (mut counts, mut differences) = (Counts::default(), Vec::new());
    for file in std::env::var("MANYLANE_UPSTREAM_FILES").unwrap().split(' ') {
        let config = SessionConfig::new()
            .with_target_partitions(4)
            .with_information_schema(true);
        let options = Options::default().with_warning_handler(|_| {});
        let context = accelerate(SessionContext::new_with_config(config), options).unwrap();
        let records =
            sqllogictest::parse_file::<DefaultColumnType>(Path::new("test_files").join(file));
        block_on(async || {
            for record in records.unwrap() {
                let (Record::Statement { loc, sql, .. } | Record::Query { loc, sql, .. }) = record
                else {
                    continue;
                };
                counts.statements += 1;
                match run(&context, &sql, &mut counts)
                    .await
                    .map_err(|error| message(&error))
                {
                    Err(error) if error.contains("without kernels it fails: Not enough memory") => {
                        counts.short_of_memory += 1;
                    }
                    Err(error) if error.contains("verification") => {
                        differences.push(format!("{loc}\n{sql}\n{error}"));
                    }
                    result => counts.failing += usize::from(result.is_err()),
                }
            }
        });
    }
    println!("{counts:?}");
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    assert!(counts.fused > 0);
}
