//! The results as Markdown.

use gpusafe_report::escape;

use crate::catalog::{Column, PROGRAMS, Part};
use crate::results::{KERNEL_MS, Overall, Results, Run, Trial, checker_columns};

/// How a cost is set against the native one.
#[derive(Clone, Copy)]
enum Compare {
    Ratio,
    Difference,
}

/// The rows of the table of other costs: part, figure, unit, comparison, and a title in which
/// `{count}` and `{program}` stand for the experiment's.
#[rustfmt::skip]
const COSTS: [(Part, &str, &str, Compare, &str); 24] = {
    use Compare::{Difference, Ratio};
    [
        (Part::Launch, "same_us", "us", Difference, "Launch, same arguments, {count} more allocations live"),
        (Part::Launch, "varied_us", "us", Difference, "Launch, varying arguments, {count} more allocations live"),
        (Part::Allocate, "changing_us", "us", Ratio, "Allocate and free up to 64 KiB, of changing size"),
        (Part::Allocate, "256B_us", "us", Ratio, "Allocate and free 256 B"),
        (Part::Allocate, "4KiB_us", "us", Ratio, "Allocate and free 4 KiB"),
        (Part::Allocate, "64KiB_us", "us", Ratio, "Allocate and free 64 KiB"),
        (Part::Allocate, "1MiB_us", "us", Ratio, "Allocate and free 1 MiB"),
        (Part::Allocate, "2MiB_us", "us", Ratio, "Allocate and free 2 MiB"),
        (Part::Allocate, "5MB_us", "us", Ratio, "Allocate and free 5 MB"),
        (Part::Allocate, "64MiB_us", "us", Ratio, "Allocate and free 64 MiB"),
        (Part::Allocate, "1GiB_us", "us", Ratio, "Allocate and free 1 GiB"),
        (Part::Allocate, "threads_ms", "ms", Ratio, "`cudaMallocAsync` work in 16 threads"),
        (Part::Allocate, "make_us", "us", Ratio, "Allocate each of {count} blocks of 256 B"),
        (Part::Allocate, "blocks_mib", "MiB", Ratio, "GPU memory for {count} blocks of 256 B"),
        (Part::Allocate, "touch_us", "us", Ratio, "A kernel that touches each of {count} blocks"),
        (Part::Startup, "warm_ms", "ms", Difference, "Start-up of `{program}`, cache warm"),
        (Part::Startup, "cold_ms", "ms", Difference, "Start-up of `{program}`, cache cold"),
        (Part::Memory, "start_mib", "MiB", Difference, "GPU memory after the first kernel"),
        (Part::Memory, "large_mib", "MiB", Difference, "GPU memory for 40 buffers of about 100 MB"),
        (Part::Memory, "small_bytes", "B", Difference, "GPU memory for each buffer of 1000 B"),
        (Part::Memory, "growth_mib", "MiB", Difference, "GPU memory gained over {count} allocate-free pairs"),
        (Part::SmallBuffers, KERNEL_MS, "ms", Ratio, "Random reads from 600 buffers under 2 MiB"),
        (Part::Tagged, KERNEL_MS, "ms", Ratio, "`{program}` on tagged buffers"),
        (Part::Heap, KERNEL_MS, "ms", Ratio, "In-kernel `malloc` and `free` by 100,000 threads"),
    ]
};

type Row = Vec<String>;

/// A page with a table for the programs, one for the other costs, and a list of what went wrong.
pub fn page(results: &Results) -> String {
    let mut text = format!(
        "# Benchmark results\n\nMeasured on {}.\n",
        escape(&results.machine)
    );
    let sections = [
        ("Kernel time over native", programs(results)),
        ("Other costs", costs(results)),
    ];
    for (heading, rows) in sections.iter().filter(|(_, rows)| rows.len() > 1) {
        text += &format!("\n## {heading}\n\n{}", markdown(rows));
    }
    let problems = results.problems();
    if !problems.is_empty() {
        text += &format!("\n## Problems\n\n    {}\n", problems.join("\n    "));
    } else if !checker_columns(results.trials(Part::Kernels)).is_empty() {
        text += "\nEvery output has the same hash as the native one.\n";
    }
    text
}

/// A slowdown, with no more digits than a measurement bears.
pub fn times(ratio: f64) -> String {
    let decimals = if ratio < 2.0 { 3 } else { decimals(ratio) };
    format!("{ratio:.decimals$}x")
}

/// Enough for three significant digits.
fn decimals(value: f64) -> usize {
    [100.0, 10.0, 1.0]
        .iter()
        .filter(|&&step| value.abs() < step)
        .count()
}

fn programs(results: &Results) -> Vec<Row> {
    let (timed, bugs) = (results.trials(Part::Kernels), results.trials(Part::Bugs));
    let columns = checker_columns(timed);
    let mut header = ["Program", "Indexed by data", "native, ms"]
        .map(String::from)
        .to_vec();
    header.extend(columns.iter().map(Column::to_string));
    header.extend(["Proved", "Checked", "Unchecked", "Planted bug"].map(String::from));

    let mut rows = vec![header];
    for (name, by_data) in PROGRAMS {
        let [trial, bug] =
            [timed, bugs].map(|trials| trials.iter().find(|t| t.experiment.program == name));
        if trial.is_none() && bug.is_none() {
            continue;
        }
        let mut row = vec![
            format!("`{name}`"),
            if by_data { "yes" } else { "" }.to_owned(),
        ];
        let native = trial.and_then(|trial| trial.figure(Column::Native, KERNEL_MS));
        row.push(cell(
            trial,
            Column::Native,
            native.map(|ms| format!("{ms:.3}")),
        ));
        for &column in &columns {
            row.push(cell(
                trial,
                column,
                trial.and_then(|t| t.slowdown(column)).map(times),
            ));
        }
        let shares = trial.and_then(|trial| trial.runs.get(&Column::Full)?.shares());
        row.extend(shares.map(|shares| shares.map(percent)).unwrap_or_default());
        let [bug, bugs_as_machine_code] =
            [Column::Full, Column::MachineCode].map(|column| bug?.runs.get(&column));
        let is_missed = |run: &Run| run.caught.is_none();
        row.push(match (bug, bugs_as_machine_code) {
            (Some(run), Some(other)) if !is_missed(run) && is_missed(other) => {
                "**missed** as machine code".into()
            }
            (run, other) => run
                .or(other)
                .map_or("", |run| run.caught.as_deref().unwrap_or("**missed**"))
                .to_owned(),
        });
        rows.push(row);
    }
    if !columns.is_empty() {
        rows.push(total("Geometric mean", timed, &columns, |all| {
            all.geometric_mean
        }));
        rows.push(total("Worst", timed, &columns, |all| all.worst));
    }
    rows
}

/// Rounding never turns "some" into "none" or "most" into "all".
fn percent(share: f64) -> String {
    let some = share > 0.0 && share < 100.0;
    format!("{:.0}%", if some { share.clamp(1.0, 99.0) } else { share })
}

fn total(title: &str, trials: &[Trial], columns: &[Column], pick: fn(Overall) -> f64) -> Row {
    let cells = columns
        .iter()
        .map(|&column| match Overall::of(trials, column) {
            Some(all) if all.programs == trials.len() => format!("**{}**", times(pick(all))),
            Some(all) => format!(
                "{} ({} of {})",
                times(pick(all)),
                all.programs,
                trials.len()
            ),
            None => String::new(),
        });
    let lead = [format!("**{title}**"), String::new(), String::new()];
    lead.into_iter().chain(cells).collect()
}

fn costs(results: &Results) -> Vec<Row> {
    let columns = checker_columns(COSTS.iter().flat_map(|row| results.trials(row.0)));
    let columns = [&[Column::Native], columns.as_slice()].concat();
    let header = ["Cost".to_owned()]
        .into_iter()
        .chain(columns.iter().map(Column::to_string));
    let mut rows = vec![header.collect()];
    for (part, figure, unit, compare, title) in COSTS {
        let trials = results.trials(part).iter();
        for trial in trials.filter(|trial| {
            trial.problem(Column::Native).is_some()
                || trial.figure(Column::Native, figure).is_some()
        }) {
            let title = title
                .replace("{count}", &trial.experiment.count.to_string())
                .replace("{program}", &trial.experiment.program);
            let cells = columns.iter().map(|&column| {
                let native = trial
                    .figure(Column::Native, figure)
                    .filter(|_| column != Column::Native);
                let value = trial.figure(column, figure);
                cell(
                    Some(trial),
                    column,
                    value.map(|value| cost(value, unit, native, compare)),
                )
            });
            rows.push([title].into_iter().chain(cells).collect());
        }
    }
    rows
}

fn cost(value: f64, unit: &str, native: Option<f64>, compare: Compare) -> String {
    let decimals = decimals(value);
    let comparison = match (native, compare) {
        (Some(native), Compare::Difference) => format!(" ({:+.decimals$})", value - native),
        (Some(native), Compare::Ratio) if native > 0.0 => format!(" ({})", times(value / native)),
        _ => String::new(),
    };
    format!("{value:.decimals$} {unit}{comparison}")
}

/// A missing value is blank, unless its run went wrong.
fn cell(trial: Option<&Trial>, column: Column, value: Option<String>) -> String {
    let failed = trial.and_then(|trial| trial.problem(column));
    value
        .or(failed.map(|_| "**failed**".to_owned()))
        .unwrap_or_default()
}

/// The first row is the header. Columns with nothing below it are left out.
fn markdown(rows: &[Row]) -> String {
    let filled = |row: &Row, index: usize| row.get(index).is_some_and(|cell| !cell.is_empty());
    let shown: Vec<usize> = (0..rows[0].len())
        .filter(|&index| rows[1..].iter().any(|row| filled(row, index)))
        .collect();
    let mut lines: Vec<String> = rows
        .iter()
        .map(|row| {
            let cells = shown
                .iter()
                .map(|&index| row.get(index).map_or("", String::as_str));
            let cells: Vec<_> = cells.map(|cell| escape(cell).replace('|', "\\|")).collect();
            format!("| {} |\n", cells.join(" | "))
        })
        .collect();
    lines.insert(1, format!("|{}\n", "---|".repeat(shown.len())));
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Column::{Full, Memcheck, Native};
    use crate::results::tests::{results, trial};

    #[test]
    fn a_failed_run_and_a_missed_bug_show_in_the_table_and_the_totals() {
        let saxpy = trial(
            "saxpy",
            KERNEL_MS,
            &[(Native, 0.5), (Full, 0.5), (Memcheck, 25.0)],
        );
        let mut spmv = trial(
            "spmv",
            KERNEL_MS,
            &[(Native, 1.0), (Full, 1.21), (Memcheck, 9.0)],
        );
        spmv.runs.get_mut(&Memcheck).unwrap().error = Some("crashed".to_owned());
        let mut bugs = ["saxpy", "spmv"].map(|name| trial(name, "", &[(Full, 0.0)]));
        bugs[0].runs.get_mut(&Full).unwrap().caught = Some("out-of-bounds".to_owned());
        bugs[1].runs.get_mut(&Full).unwrap().error = Some("no finding".to_owned());
        let mut all = results(Part::Kernels, vec![saxpy, spmv]);
        all.merge(results(Part::Bugs, bugs.into())).unwrap();
        let expected = "\
# Benchmark results

Measured on a GPU.

## Kernel time over native

| Program | Indexed by data | native, ms | full mode | memcheck | Planted bug |
|---|---|---|---|---|---|
| `saxpy` |  | 0.500 | 1.000x | 50.0x | out-of-bounds |
| `spmv` | yes | 1.000 | 1.210x | **failed** | **missed** |
| **Geometric mean** |  |  | **1.100x** | 50.0x (1 of 2) |  |
| **Worst** |  |  | **1.210x** | 50.0x (1 of 2) |  |

## Problems

    spmv, memcheck: crashed
    spmv, full mode: no finding
";
        assert_eq!(page(&all), expected);
    }

    #[test]
    fn costs_are_set_against_the_native_ones() {
        let one = |part, figure| {
            results(
                part,
                vec![trial("x", figure, &[(Native, 2.0), (Full, 2.5)])],
            )
        };
        let launch = page(&one(Part::Launch, "same_us"));
        assert!(
            launch.contains("0 more allocations live | 2.00 us | 2.50 us (+0.50) |"),
            "{launch}"
        );
        assert!(!launch.contains("Kernel time") && !launch.contains("hash"));
        assert!(page(&one(Part::Heap, KERNEL_MS)).contains("| 2.00 ms | 2.50 ms (1.250x) |"));
    }

    #[test]
    fn a_small_share_is_not_rounded_away() {
        let shown = [0.0, 0.1, 49.6, 99.9, 100.0].map(percent);
        assert_eq!(shown, ["0%", "1%", "50%", "99%", "100%"]);
    }
}
