//! A workload's times against its sizes, as SVG with logarithmic axes.

use std::ops::RangeInclusive;

use super::layout::EngineColumn;
use super::report::{AUTO, CPU, DATAFUSION, RunMode, RunOutcome, Size, WorkloadReport};
use super::words;

const LEFT: f64 = 70.0;
const RIGHT: f64 = 640.0;
const TOP: f64 = 15.0;
const BOTTOM: f64 = 300.0;
const LEGEND_LINE: f64 = 22.0;

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const GPU_COLOURS: [&str; 4] = ["#d55e00", "#009e73", "#cc79a7", "#e69f00"];

/// A number of rows, and milliseconds.
type PlotPoint = (f64, f64);

/// Whole powers of ten, spread between two positions.
struct Axis {
    powers: RangeInclusive<i32>,
    from: f64,
    to: f64,
}

impl Axis {
    fn around(values: impl Iterator<Item = f64> + Clone, from: f64, to: f64) -> Option<Self> {
        let low = values.clone().reduce(f64::min)?.log10().floor() as i32;
        let high = values.reduce(f64::max)?.log10().ceil() as i32;
        let powers = low..=high.max(low + 1);
        Some(Self { powers, from, to })
    }

    fn place(&self, value: f64) -> f64 {
        let (low, high) = (
            f64::from(*self.powers.start()),
            f64::from(*self.powers.end()),
        );
        self.from + (value.log10() - low) / (high - low) * (self.to - self.from)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, f64)> {
        let values = self.powers.clone().map(|power| 10f64.powi(power));
        values.map(|value| (value, self.place(value)))
    }
}

/// Nothing, if no time has a size.
pub fn render(workload: &WorkloadReport, columns: &[EngineColumn<'_>]) -> String {
    let points = |outcome: &dyn Fn(&Size) -> Option<&RunOutcome>| -> Vec<PlotPoint> {
        let point = |size: &Size| Some((size.rows? as f64, outcome(size)?.timing().ok()?.ms));
        workload
            .sizes
            .iter()
            .filter_map(point)
            .filter(|&(_, ms)| ms > 0.0)
            .collect()
    };
    let series = columns.iter().map(|column| {
        let warm = points(&|size| size.outcome(column.engine, column.mode));
        (column, warm, points(&|size| column.cold(size)))
    });
    let series: Vec<_> = series.collect();
    let all = series
        .iter()
        .flat_map(|(_, warm, cold)| warm.iter().chain(cold));
    let x = Axis::around(all.clone().map(|point| point.0), LEFT, RIGHT);
    let Some((x, y)) = x.zip(Axis::around(all.map(|point| point.1), BOTTOM, TOP)) else {
        return String::new();
    };
    let mut svg = axes(&x, &y);
    let (mut legend, mut gpus) = (TOP + 10.0, 0);
    for (column, warm, cold) in &series {
        gpus += usize::from(column.mode == RunMode::Copied);
        if warm.is_empty() {
            continue;
        }
        let (colour, dashes) = match (column.engine, column.mode) {
            (DATAFUSION, _) => ("#8a919c", "none"),
            (CPU, _) => ("#0072b2", "none"),
            (AUTO, _) => ("#1c2430", "2 4"),
            (_, RunMode::Resident) => (GPU_COLOURS[(gpus - 1) % GPU_COLOURS.len()], "8 4"),
            _ => (GPU_COLOURS[(gpus - 1) % GPU_COLOURS.len()], "none"),
        };
        let line = |points: &str| {
            format!(
                r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#
            )
        };
        let path = warm
            .iter()
            .map(|&(rows, ms)| format!("{:.1},{:.1} ", x.place(rows), y.place(ms)));
        svg += &line(path.collect::<String>().trim_end());
        for (points, fill, state) in [(warm, colour, ""), (cold, "#fff", ", cold")] {
            for &(rows, ms) in points {
                let title = escape(&format!(
                    "{}{state}: {} ms",
                    column.label,
                    words::number(ms)
                ));
                let (x, y) = (x.place(rows), y.place(ms));
                svg += &format!(
                    r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{fill}" stroke="{colour}" stroke-width="1.5"><title>{title}</title></circle>"#
                );
            }
        }
        svg += &line(&format!(
            "{},{legend} {},{legend}",
            RIGHT + 25.0,
            RIGHT + 55.0
        ));
        svg += &text(RIGHT + 62.0, legend + 4.0, "start", &column.label);
        legend += LEGEND_LINE;
    }
    svg += &text(
        RIGHT + 25.0,
        legend + 4.0,
        "start",
        "A hollow point is a cold run.",
    );
    let (height, name) = (legend.max(BOTTOM + 30.0) + 15.0, escape(&workload.name));
    format!(
        "<svg viewBox=\"0 0 920 {height}\" role=\"img\" aria-label=\"The time of {name} against its rows\">{svg}</svg>\n"
    )
}

fn axes(x: &Axis, y: &Axis) -> String {
    let rule = |path: String| format!(r##"<path d="{path}" stroke="#dde2e8"/>"##);
    let mut svg = text((LEFT + RIGHT) / 2.0, BOTTOM + 38.0, "middle", "rows");
    for (rows, x) in x.ticks() {
        svg += &rule(format!("M{x:.1} {TOP}V{BOTTOM}"));
        svg += &text(x, BOTTOM + 20.0, "middle", &words::rows(rows as u64));
    }
    for (ms, y) in y.ticks() {
        svg += &rule(format!("M{LEFT} {y:.1}H{RIGHT}"));
        let label = if ms < 1e3 {
            format!("{ms} ms")
        } else {
            format!("{} s", ms / 1e3)
        };
        svg += &text(LEFT - 10.0, y + 4.0, "end", &label);
    }
    svg
}

fn text(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#,
        escape(text)
    )
}

/// Makes `text` safe between tags and in a quoted attribute.
pub fn escape(text: &str) -> String {
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
        ('\'', "&#39;"),
    ];
    (entities.iter()).fold(text.to_owned(), |text, (sign, entity)| {
        text.replace(*sign, entity)
    })
}
