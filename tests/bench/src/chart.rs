//! The kernel times as an SVG chart: a row for each program, a dot for each checker.

use crate::catalog::{Column, PROGRAMS};
use crate::results::{Overall, Trial, checker_columns};
use crate::table::times;

const WIDTH: f64 = 820.0;
/// The edges of the plot.
const LEFT: f64 = 150.0;
const RIGHT: f64 = 720.0;
const TOP: f64 = 70.0;
const ROW_HEIGHT: f64 = 20.0;
const LEGEND_STEP: f64 = 130.0;

/// A logarithmic axis that holds 1 and all the ratios, with a margin.
struct Axis {
    low: f64,
    high: f64,
}

impl Axis {
    fn around(ratios: impl Iterator<Item = f64>) -> Self {
        let (low, high) = ratios.fold((1.0, 2.0), |(low, high), r| (r.min(low), r.max(high)));
        let margin = f64::powf(high / low, 0.03);
        Self {
            low: low / margin,
            high: high * margin,
        }
    }

    fn x(&self, ratio: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * (ratio / self.low).ln() / (self.high / self.low).ln()
    }

    /// 1, 2, 5, 10 and so on.
    fn ticks(&self) -> impl Iterator<Item = f64> {
        let all =
            (0..6).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * f64::powi(10.0, power)));
        all.take_while(|&tick| tick <= self.high)
    }
}

/// The chart, unless no program has a slowdown to show.
pub fn svg(trials: &[Trial]) -> Option<String> {
    let columns = checker_columns(trials);
    let dots = |ratio: &dyn Fn(Column) -> Option<f64>| -> Vec<(Column, f64)> {
        columns
            .iter()
            .filter_map(|&column| Some((column, ratio(column)?)))
            .collect()
    };
    let mut rows = Vec::new();
    for (name, _) in PROGRAMS {
        let trial = trials.iter().find(|trial| trial.experiment.program == name);
        rows.extend(trial.map(|trial| (name, dots(&|column| trial.slowdown(column)))));
    }
    if rows.iter().all(|(_, dots)| dots.is_empty()) {
        return None;
    }
    // A mean that leaves out failed runs would flatter its column.
    let means = dots(&|column| {
        let overall = Overall::of(trials, column)?;
        (overall.programs == trials.len()).then_some(overall.geometric_mean)
    });
    rows.push(("geometric mean", means));

    let axis = Axis::around(rows.iter().flat_map(|row| &row.1).map(|dot| dot.1));
    let bottom = TOP + ROW_HEIGHT * rows.len() as f64;
    let height = bottom + 30.0;
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(
            LEFT,
            18.0,
            "start",
            "Kernel time over native (logarithmic; lower is better)",
        ),
    ];
    for (index, &column) in columns.iter().enumerate() {
        let x = LEFT + 6.0 + LEGEND_STEP * index as f64;
        parts.extend([
            dot(x, 44.0, column),
            text(x + 11.0, 44.0, "start", &column.to_string()),
        ]);
    }
    for tick in axis.ticks() {
        let x = axis.x(tick);
        parts.push(line(
            [x, TOP, x, bottom],
            if tick == 1.0 { "#666" } else { "#ddd" },
        ));
        parts.push(text(x, bottom + 12.0, "middle", &format!("{tick}x")));
    }
    parts.push(line(
        [10.0, bottom - ROW_HEIGHT, WIDTH - 10.0, bottom - ROW_HEIGHT],
        "#666",
    ));
    if columns.contains(&Column::Full) {
        parts.push(text(
            WIDTH - 20.0,
            TOP - 10.0,
            "end",
            &Column::Full.to_string(),
        ));
    }
    for (index, (name, dots)) in rows.iter().enumerate() {
        let y = TOP + ROW_HEIGHT * (index as f64 + 0.5);
        parts.extend([
            line([LEFT, y, RIGHT, y], "#eee"),
            text(LEFT - 10.0, y, "end", name),
        ]);
        for &(column, ratio) in dots {
            parts.push(dot(axis.x(ratio), y, column));
            // The scale cannot show a few percent, so these are spelled out.
            if column == Column::Full {
                parts.push(text(WIDTH - 20.0, y, "end", &times(ratio)));
            }
        }
    }
    Some(parts.join("\n") + "\n</svg>\n")
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" dy="4" text-anchor="{anchor}">{words}</text>"#)
}

fn line([x1, y1, x2, y2]: [f64; 4], colour: &str) -> String {
    format!(r#"<line x1="{x1:.1}" y1="{y1:.1}" x2="{x2:.1}" y2="{y2:.1}" stroke="{colour}"/>"#)
}

/// Rings and discs, so that dots which coincide both show, and colour is not the only clue.
fn dot(x: f64, y: f64, column: Column) -> String {
    let style = match column {
        Column::Native | Column::Full => r##"r="4" fill="#0072b2""##,
        Column::MachineCode => r##"r="3" fill="#cc79a7""##,
        Column::Guard => r##"r="6" fill="none" stroke-width="2" stroke="#009e73""##,
        Column::Memcheck => r##"r="5" fill="#d55e00""##,
        Column::Compiled => r##"r="4" fill="none" stroke-width="2" stroke="#e69f00""##,
    };
    format!(r#"<circle cx="{x:.1}" cy="{y:.1}" {style}/>"#)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Column::{Full, Memcheck, Native};
    use crate::results::KERNEL_MS;
    use crate::results::tests::trial;

    #[test]
    fn the_axis_is_logarithmic_and_holds_every_ratio() {
        let axis = Axis::around([0.9, 130.0].into_iter());
        assert!(LEFT < axis.x(0.9) && axis.x(130.0) < RIGHT);
        assert!((2.0 * axis.x(10.0) - axis.x(1.0) - axis.x(100.0)).abs() < 1e-9);
        assert!(axis.ticks().eq([1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0]));
    }

    #[test]
    fn each_ratio_and_each_complete_mean_has_a_dot() {
        let trials = [
            trial(
                "saxpy",
                KERNEL_MS,
                &[(Native, 1.0), (Full, 1.02), (Memcheck, 40.0)],
            ),
            trial("spmv", KERNEL_MS, &[(Native, 1.0), (Full, 1.1)]),
        ];
        let chart = svg(&trials).unwrap();
        let (legend, programs, means) = (2, 3, 1);
        assert_eq!(chart.matches("<circle").count(), legend + programs + means);
        assert!(chart.contains(">1.020x<") && chart.contains(">1.059x<"));
        assert_eq!(svg(&[trial("saxpy", KERNEL_MS, &[(Native, 1.0)])]), None);
    }
}
