//! Adds manylane's rows to `EXPLAIN`: the plans that readers share, why operators were not fused, estimated beside
//! actual rows and, if verbose, the kernels.

pub(crate) mod reasons;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::catalog::Session;
use datafusion::common::format::ExplainFormat;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use manylane_common::{ExprRef, Plan, join};
use manylane_gpu::Api;
use manylane_placement::Placement;

use crate::pipeline::FusedExec;
use crate::planner::estimated_rows;
use crate::settings::Settings;
use crate::shared::{all_operators, definitions};
use reasons::unfused_reasons;

/// Wraps the context's own planner.
#[derive(Debug)]
pub(crate) struct ExplainPlanner(pub Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for ExplainPlanner {
    async fn create_physical_plan(
        &self,
        logical: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let input = self.0.create_physical_plan(logical, session).await?;
        // The other formats are one document for a program to read.
        let is_text = |format| matches!(format, &ExplainFormat::Indent | &ExplainFormat::Tree);
        let (subject, verbose) = match logical {
            LogicalPlan::Analyze(analyze) if is_text(&analyze.format) => {
                (input.clone(), analyze.verbose)
            }
            LogicalPlan::Explain(explain) if is_text(&explain.explain_format) => {
                // DataFusion's own rows report a statement that has no physical plan.
                match self.0.create_physical_plan(&explain.plan, session).await {
                    Ok(subject) => (subject, explain.verbose),
                    Err(_) => return Ok(input),
                }
            }
            _ => return Ok(input),
        };
        Ok(Arc::new(ExplainNotesExec {
            input,
            subject,
            verbose,
            placement: Settings::active(session.config_options())
                .map(|it| it.placement(session.config_options())),
        }))
    }
}

/// The rows of `input`, which explains `subject`, and then the notes.
#[derive(Clone, Debug)]
struct ExplainNotesExec {
    input: Plan,
    subject: Plan,
    verbose: bool,
    /// Absent under `--device off`.
    placement: Option<Placement>,
}

impl ExplainNotesExec {
    fn notes(&self) -> Result<RecordBatch> {
        let (mut rows, has_run) = (Vec::new(), self.subject.is::<AnalyzeExec>());
        let query = if has_run {
            self.subject.children()[0]
        } else {
            &self.subject
        };
        let definitions = definitions(query);
        for (name, plan) in &definitions {
            let shown = match has_run {
                true => DisplayableExecutionPlan::with_metrics(plan.as_ref()),
                false => DisplayableExecutionPlan::new(plan.as_ref()),
            };
            rows.push(((*name).to_owned(), shown.indent(self.verbose).to_string()));
        }
        let mut reasons = Vec::new();
        if let Some(placement) = &self.placement {
            reasons.extend(all_operators(query).flat_map(|node| unfused_reasons(node, placement)));
        }
        rows.extend((!reasons.is_empty()).then(|| ("fusion".to_owned(), reasons.join("\n"))));
        if has_run {
            let named = definitions
                .iter()
                .map(|(name, plan)| format!("{name}:\n{}", estimates(plan)));
            rows.push((
                "estimates".to_owned(),
                join([estimates(query)].into_iter().chain(named), "\n"),
            ));
        }
        for fused in all_operators(query)
            .filter_map(|node| node.downcast_ref())
            .filter(|_| self.verbose)
        {
            rows.extend(kernel_rows(fused)?);
        }
        let (titles, texts): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let columns = [titles, texts].map(|column| Arc::new(StringArray::from(column)) as ArrayRef);
        Ok(RecordBatch::try_new(self.schema(), columns.to_vec())?)
    }
}

/// A line for each operator of `plan` that has counted its rows.
fn estimates(plan: &Plan) -> String {
    let lines = estimated_rows(plan)
        .into_iter()
        .filter_map(|(depth, node, estimated)| {
            let (actual, indent) = (node.metrics()?.output_rows()?, "  ".repeat(depth));
            Some(format!(
                "{indent}{}: estimated_rows={estimated:.0}, actual_rows={actual}",
                node.name()
            ))
        });
    join(lines, "\n")
}

/// Each kernel's IR, and its source for the GPUs named, or for CUDA if none is.
fn kernel_rows(fused: &FusedExec) -> Result<Vec<(String, String)>> {
    let named = |api: &Api| {
        fused
            .placement()
            .devices
            .iter()
            .any(|d| d.0.is_some_and(|d| d.0 == *api))
    };
    let mut apis: Vec<Api> = Api::ALL.into_iter().filter(named).collect();
    if apis.is_empty() {
        apis.push(Api::ALL[0]);
    }
    let mut rows = Vec::new();
    for kernel in fused.kernels()? {
        rows.push((
            "kernel_ir".to_owned(),
            format!("; {}\n{kernel}", fused.describe_steps()),
        ));
        for &api in &apis {
            rows.push((
                format!("kernel_{}", api.name()),
                manylane_gpu::source(&kernel, api),
            ));
        }
    }
    Ok(rows)
}

impl DisplayAs for ExplainNotesExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for ExplainNotesExec {
    fn name(&self) -> &str {
        "ExplainNotesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children
            .pop()
            .ok_or_else(|| internal_datafusion_err!("EXPLAIN has input"))?;
        // The operators that count rows are those that run.
        let subject = if input.is::<AnalyzeExec>() {
            &input
        } else {
            &self.subject
        }
        .clone();
        Ok(Arc::new(Self {
            input,
            subject,
            ..Self::clone(&self)
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        // The notes wait for the input, so that EXPLAIN ANALYZE shows the kernels that ran.
        let this = self.clone();
        let notes = stream::once(async move { this.notes() });
        let notes = notes.try_filter(|notes| std::future::ready(notes.num_rows() > 0));
        let rows = self.input.execute(partition, context)?.chain(notes);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
