//! A pipeline's line in `EXPLAIN`.

use std::fmt;

use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use manylane_common::{Plan, join};

use super::FusedExec;
use crate::metrics::explain_line::{DeviceWork, ExplainLine, describe};

impl FusedExec {
    /// The steps, in the order in which they run.
    pub(crate) fn describe_steps(&self) -> String {
        // Below `count(*)` stands a projection of no columns, which says nothing.
        let says_nothing =
            |step: &Plan| step.is::<ProjectionExec>() && step.schema().fields().is_empty();
        let steps = self.steps.iter().filter(|step| !says_nothing(step));
        join(steps.map(describe), " -> ")
    }
}

impl DisplayAs for FusedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = ExplainLine {
            placement: &self.placement,
            device_metrics: &self.device_metrics,
            steps: self.describe_steps(),
            fetch: self.fetch,
            kind: DeviceWork::Pipeline,
        };
        line.write(self.name(), format, f)
    }
}
