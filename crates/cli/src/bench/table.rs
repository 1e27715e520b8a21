//! The report as text for a terminal.

use super::layout::{self, Grid};
use super::report::BenchReport;

pub fn render(report: &BenchReport) -> String {
    let columns = layout::columns(report);
    let mut lines = layout::preamble(report);
    lines.extend(report.notes.iter().cloned());
    for workload in &report.workloads {
        lines.push(format!("\n{}: {}", workload.name, workload.about));
        lines.extend(align(&layout::times(workload, &columns)));
        let remarks = layout::remarks(report, workload, &columns);
        lines.extend(remarks.iter().map(|remark| format!("  - {remark}")));
    }
    lines.push(format!("\n{}", layout::method(report)));
    lines.extend(report.faults.iter().map(|fault| format!("Fault: {fault}")));
    lines.push(format!("Verdict: {}\n", report.verdict));
    lines.join("\n")
}

/// The first column is set to the left, and the numbers to the right.
fn align(grid: &Grid) -> impl Iterator<Item = String> {
    let width = |index: usize| grid.iter().map(|row| row[index].len()).max().unwrap_or(0);
    grid.iter().map(move |row| {
        let cells = row.iter().enumerate().map(|(index, cell)| match index {
            0 => format!("  {cell:<0$}", width(index)),
            _ => format!("  {cell:>0$}", width(index)),
        });
        cells.collect::<String>().trim_end().to_owned()
    })
}
