//! The report as one page, which has no script and refers to nothing outside itself.
//!
//! All text passes through [`escape`], since a script's name and SQL, and a driver's words, are in it.

use super::layout::{self, EngineColumn, Grid};
use super::plot::{self, escape};
use super::report::{BenchReport, RunOutcome, WorkloadReport};
use super::words;

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>manylane bench</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2.5rem 0 0; overflow-wrap: anywhere; }
.verdict, .note, .fault { padding: .6rem 1rem; border-left: 4px solid #0072b2; background: #eef5fa; }
.note { border-color: #e69f00; background: #fdf6e6; }
.fault { border-color: #c0281c; background: #fcedeb; }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #dde2e8; }
th:first-child, td:first-child { text-align: left; white-space: pre; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f6f8; padding: .7rem; }
svg { width: 100%; height: auto; font-size: 13px; }
</style>
</head>
<body>
<h1>Is this machine's GPU worth it?</h1>
"#;

pub fn render(report: &BenchReport) -> String {
    let columns = layout::columns(report);
    let mut page = HEAD.to_owned();
    let classed =
        |class: &str, text: &String| format!("<p class=\"{class}\">{}</p>\n", escape(text));
    page += &classed("verdict", &report.verdict);
    page.extend(report.notes.iter().map(|note| classed("note", note)));
    page.extend(report.faults.iter().map(|fault| classed("fault", fault)));
    page += &list(&layout::preamble(report));
    for workload in &report.workloads {
        page += &element("h2", &workload.name);
        page += &element("p", &workload.about);
        page += &plot::render(workload, &columns);
        page += &table(&layout::times(workload, &columns));
        page += &list(&layout::remarks(report, workload, &columns));
        page += "<details><summary>The statement, and where its time went</summary>\n";
        page += &element("pre", &workload.sql);
        page += &table(&breakdown(workload, &columns));
        page += "</details>\n";
    }
    page += &element("p", &layout::method(report));
    page += &element(
        "p",
        &format!(
            "Copy and kernel times are summed over threads. Measured by manylane {}.",
            report.version
        ),
    );
    page + "</body>\n</html>\n"
}

fn breakdown(workload: &WorkloadReport, columns: &[EngineColumn<'_>]) -> Grid {
    let header = [
        "run",
        "rows",
        "kernels on",
        "ms",
        "compile ms",
        "copy ms",
        "kernel ms",
        "uploaded",
        "downloaded",
        "resident",
        "share of upload speed",
        "share of memory speed",
    ];
    let mut grid = vec![header.map(str::to_owned).to_vec()];
    let percent = |share: Option<f64>| {
        share.map_or(String::new(), |share| words::number(share * 100.0) + "%")
    };
    for size in &workload.sizes {
        for column in columns {
            let runs = [
                (", cold", column.cold(size)),
                ("", size.outcome(column.engine, column.mode)),
            ];
            for (suffix, outcome) in runs {
                let Some(RunOutcome::Ok(run)) = outcome else {
                    continue;
                };
                let mut row = vec![
                    column.label.clone() + suffix,
                    layout::size_label(size),
                    layout::devices(run).unwrap_or_default(),
                ];
                row.extend([run.ms, run.compile_ms, run.copy_ms, run.kernel_ms].map(words::number));
                row.extend(
                    [run.bytes_uploaded, run.bytes_downloaded, run.bytes_resident]
                        .map(words::bytes),
                );
                row.extend([run.share_of_upload, run.share_of_memory].map(percent));
                grid.push(row);
            }
        }
    }
    grid
}

fn element(tag: &str, text: &str) -> String {
    format!("<{tag}>{}</{tag}>\n", escape(text))
}

fn list(items: &[String]) -> String {
    let items: String = items.iter().map(|item| element("li", item)).collect();
    format!("<ul>\n{items}</ul>\n")
}

fn table(grid: &Grid) -> String {
    let rows = grid.iter().enumerate().map(|(index, row)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells: String = row.iter().map(|cell| element(tag, cell)).collect();
        format!("<tr>{cells}</tr>\n")
    });
    format!("<table>\n{}</table>\n", rows.collect::<String>())
}
