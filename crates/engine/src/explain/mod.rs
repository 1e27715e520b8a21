//! Adds manylane's rows to `EXPLAIN`: why operators were not fused and, if verbose, the kernels.

pub(crate) mod reasons;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::catalog::Session;
use datafusion::common::format::ExplainFormat;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use manylane_common::{ExprRef, Plan};
use manylane_gpu::Api;
use manylane_placement::Placement;

use crate::pipeline::FusedExec;
use crate::settings::Settings;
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
        let Some(settings) = Settings::active(session.config_options()) else {
            return Ok(input);
        };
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
            placement: settings.placement(session.config_options()),
        }))
    }
}

/// The rows of `input`, which explains `subject`, and then the notes.
#[derive(Clone, Debug)]
struct ExplainNotesExec {
    input: Plan,
    subject: Plan,
    verbose: bool,
    placement: Placement,
}

impl ExplainNotesExec {
    fn notes(&self) -> Result<RecordBatch> {
        let (mut unfused, mut rows) = (Vec::new(), Vec::new());
        self.subject.apply(|node| {
            unfused.extend(unfused_reasons(node, &self.placement));
            if let Some(fused) = node.downcast_ref::<FusedExec>().filter(|_| self.verbose) {
                rows.extend(kernel_rows(fused)?);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        if !unfused.is_empty() {
            rows.insert(0, ("fusion".to_owned(), unfused.join("\n")));
        }
        let (titles, texts): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let columns = [titles, texts].map(|column| Arc::new(StringArray::from(column)) as ArrayRef);
        Ok(RecordBatch::try_new(self.schema(), columns.to_vec())?)
    }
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
        Ok(Arc::new(Self {
            input,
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
