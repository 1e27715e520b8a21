//! The line of a pipeline, a sort or a window in `EXPLAIN` and `EXPLAIN ANALYZE`.

use std::fmt;

use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_plan::DisplayFormatType;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_common::{Plan, join, lock};
use manylane_lower::TopKFilterExec;
use manylane_placement::Placement;

use super::DeviceMetrics;
use super::decision_log::NO_GPU;
use crate::options::DeviceName;

const ONLY_NAMED: &str = "sorts and windows use a GPU only if it is named";

pub(crate) fn describe(step: &Plan) -> String {
    if let Some(filter) = step.downcast_ref::<FilterExec>() {
        format!("filter({})", filter.predicate())
    } else if let Some(projection) = step.downcast_ref::<ProjectionExec>() {
        let item = |ProjectionExpr { expr, alias }: &ProjectionExpr| match expr.downcast_ref() {
            Some(column) if Column::name(column) == alias => expr.to_string(),
            _ => format!("{expr} as {alias}"),
        };
        format!(
            "project({})",
            join(projection.expr().iter().map(item), ", ")
        )
    } else if let Some(aggregate) = step.downcast_ref::<AggregateExec>() {
        let calls = aggregate.aggr_expr().iter().zip(aggregate.filter_expr());
        let calls = calls.map(|(call, filter)| {
            let filter = filter.iter().map(|filter| format!(" where {filter}"));
            format!(
                "{}({}{}){}",
                call.fun().name(),
                if call.is_distinct() { "DISTINCT " } else { "" },
                join(call.expressions(), ", "),
                join(filter, "")
            )
        });
        let keys = aggregate.group_expr().expr().iter().map(|(key, _)| key);
        match (join(keys, ", "), join(calls, ", ")) {
            (keys, calls) if keys.is_empty() => format!("aggregate({calls})"),
            (keys, calls) if calls.is_empty() => format!("group({keys})"),
            (keys, calls) => format!("group({keys}: {calls})"),
        }
    } else if let Some(probe) = step.downcast_ref::<HashJoinExec>() {
        let keys = probe
            .on()
            .iter()
            .map(|(built, probed)| format!("{probed} = {built}"));
        let residual = probe.filter().map(|filter| filter.expression().to_string());
        let kind = if probe.null_aware {
            "NotIn".to_owned()
        } else {
            probe.join_type().to_string()
        };
        format!("probe({kind}: {})", join(keys.chain(residual), " AND "))
    } else if let Some(top) = step.downcast_ref::<TopKFilterExec>() {
        format!("top({} by {})", top.rows, top.key)
    } else {
        step.name().to_owned()
    }
}

/// An operator that runs on devices.
pub(crate) struct ExplainLine<'a> {
    pub(crate) placement: &'a Placement,
    pub(crate) device_metrics: &'a DeviceMetrics,
    pub(crate) steps: String,
    pub(crate) fetch: Option<usize>,
    pub(crate) kind: DeviceWork,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DeviceWork {
    Pipeline,
    Primitives,
    Vectors,
}

impl<'a> ExplainLine<'a> {
    /// A sort or a window.
    pub(crate) fn of_primitives(
        placement: &'a Placement,
        device_metrics: &'a DeviceMetrics,
        steps: String,
    ) -> Self {
        Self {
            placement,
            device_metrics,
            steps,
            fetch: None,
            kind: DeviceWork::Primitives,
        }
    }

    pub(crate) fn of_vectors(
        placement: &'a Placement,
        device_metrics: &'a DeviceMetrics,
        steps: String,
    ) -> Self {
        Self {
            kind: DeviceWork::Vectors,
            ..Self::of_primitives(placement, device_metrics, steps)
        }
    }

    pub(crate) fn write(
        &self,
        name: &str,
        format: DisplayFormatType,
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        let devices = match self.kind != DeviceWork::Primitives && self.placement.is_adaptive() {
            true => "auto".to_owned(),
            false => join(&self.placement.devices, ","),
        };
        let steps = &self.steps;
        if format == DisplayFormatType::TreeRender {
            return writeln!(f, "device={devices}\nsteps={steps}");
        }
        write!(f, "{name}: device={devices}, steps=[{steps}]")?;
        if let Some(fetch) = self.fetch {
            write!(f, ", fetch={fetch}")?;
        }
        if !self.device_metrics.has_started() {
            return Ok(());
        }
        let usage = self.device_metrics.total();
        let named = &self.placement.devices;
        let joined = usage.rows.keys().map(|name| name.0);
        let joined = joined.filter(|device| !named.contains(device));
        for device in named.iter().copied().chain(joined) {
            let rows = usage.rows.get(&DeviceName(device)).unwrap_or(&0);
            write!(f, ", rows_{}={rows}", device.to_string().replace(':', ""))?;
        }
        write!(f, ", bytes_uploaded={}", usage.bytes_uploaded)?;
        write!(f, ", bytes_downloaded={}", usage.bytes_downloaded)?;
        if self.kind != DeviceWork::Primitives {
            write!(f, ", bytes_resident={}", usage.bytes_resident)?;
        }
        if self.kind == DeviceWork::Pipeline {
            write!(f, ", machine_code_rows={}", usage.machine_code_rows)?;
        }
        let times = [
            ("compile", usage.compile_time),
            ("copy", usage.copy_time),
            ("kernel", usage.kernel_time),
        ];
        for (name, time) in times {
            write!(f, ", {name}_time={:.3}ms", time.as_secs_f64() * 1e3)?;
        }
        f.write_str(", placement=[")?;
        match (self.placement.is_auto, self.placement.is_adaptive()) {
            (false, _) => f.write_str("named by the device setting"),
            (true, false) => f.write_str(NO_GPU),
            (true, true) if self.kind == DeviceWork::Primitives => f.write_str(ONLY_NAMED),
            (true, true) => write!(f, "{}", lock(&self.device_metrics.decision_log)),
        }?;
        for failure in usage.failures.values() {
            write!(f, "; {failure}")?;
        }
        f.write_str("]")
    }
}
