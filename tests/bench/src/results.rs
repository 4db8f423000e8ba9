//! The raw results, as they are stored in JSON, and the arithmetic on them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use gpusafe_report::{KernelCoverage, escape};
use serde::{Deserialize, Serialize};

use crate::catalog::{Column, Experiment, Part};

/// The figure that the timed programs print.
pub const KERNEL_MS: &str = "kernel_ms";

/// Everything that was measured on one machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// The GPU and its driver.
    pub machine: String,
    pub parts: BTreeMap<Part, Vec<Trial>>,
}

/// One experiment in each column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    #[serde(flatten)]
    pub experiment: Experiment,
    pub runs: BTreeMap<Column, Run>,
}

/// What a program showed in one column.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub figures: BTreeMap<String, f64>,
    /// Of the program's output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash: Option<String>,
    /// How gpusafe checked the program's own kernels, by mangled name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub kernels: BTreeMap<String, KernelCoverage>,
    /// What gpusafe called the planted bug.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caught: Option<String>,
    /// Why this run does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Results {
    pub fn trials(&self, part: Part) -> &[Trial] {
        self.parts.get(&part).map_or(&[], Vec::as_slice)
    }

    /// Takes over the parts of `later`. Parts stay whole, so that no ratio spans two runs.
    pub fn merge(&mut self, later: Self) -> Result<()> {
        ensure!(
            self.parts.is_empty() || self.machine == later.machine,
            "results from {:?} and from {:?} cannot share a table",
            self.machine,
            later.machine
        );
        self.machine = later.machine;
        self.parts.extend(later.parts);
        Ok(())
    }

    /// A line for each failed run, changed output and missed bug.
    pub fn problems(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for trial in self.parts.values().flatten() {
            for &column in trial.runs.keys() {
                if let Some(problem) = trial.problem(column) {
                    let program = &trial.experiment.program;
                    lines.push(escape(&format!("{program}, {column}: {problem}")));
                }
            }
        }
        lines
    }
}

impl Trial {
    /// Why the run in `column` does not count, if there is one and it does not.
    pub fn problem(&self, column: Column) -> Option<&str> {
        let run = self.runs.get(&column)?;
        let native = self
            .runs
            .get(&Column::Native)
            .filter(|run| run.error.is_none());
        let differs = native.is_some_and(|native| native.hash != run.hash);
        let changed = differs.then_some("the output differs from the native one");
        run.error.as_deref().or(changed)
    }

    /// A figure of a run that counts.
    pub fn figure(&self, column: Column, name: &str) -> Option<f64> {
        let figure = self.runs.get(&column)?.figures.get(name).copied();
        figure.filter(|_| self.problem(column).is_none())
    }

    /// Kernel time over native.
    pub fn slowdown(&self, column: Column) -> Option<f64> {
        let ratio = self.figure(column, KERNEL_MS)? / self.figure(Column::Native, KERNEL_MS)?;
        (ratio.is_finite() && ratio > 0.0).then_some(ratio)
    }
}

/// The slowdowns of one column, taken together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overall {
    pub geometric_mean: f64,
    pub worst: f64,
    /// The programs that have a slowdown.
    pub programs: usize,
}

impl Overall {
    pub fn of(trials: &[Trial], column: Column) -> Option<Self> {
        let ratios: Vec<f64> = trials.iter().filter_map(|t| t.slowdown(column)).collect();
        let logarithms: f64 = ratios.iter().map(|ratio| ratio.ln()).sum();
        Some(Self {
            geometric_mean: (logarithms / ratios.len() as f64).exp(),
            worst: ratios.iter().copied().reduce(f64::max)?,
            programs: ratios.len(),
        })
    }
}

/// The columns beside the native one that any of `trials` has.
pub fn checker_columns<'a>(trials: impl IntoIterator<Item = &'a Trial>) -> Vec<Column> {
    let columns = trials
        .into_iter()
        .flat_map(|trial| trial.runs.keys().copied());
    let mut columns: Vec<_> = columns.filter(|&column| column != Column::Native).collect();
    columns.sort();
    columns.dedup();
    columns
}

impl Run {
    /// The percentages of proved, checked and unchecked memory instructions, each instruction
    /// counting once for each launch of its kernel. None if some kernel's are not known.
    pub fn shares(&self) -> Option<[f64; 3]> {
        let (mut proved, mut unchecked, mut all) = (0.0, 0.0, 0.0);
        for kernel in self.kernels.values() {
            let counts = kernel.accesses?;
            let times = |launches: u64, accesses: u32| launches as f64 * f64::from(accesses);
            let rewritten = kernel.launches() - kernel.guarded;
            for accesses in [
                counts.safe,
                counts.checked,
                counts.hoisted,
                counts.unchecked,
            ] {
                all += times(kernel.launches(), accesses);
                unchecked += times(kernel.guarded, accesses);
            }
            proved += times(rewritten, counts.safe) + times(kernel.proved, counts.provable);
            unchecked += times(rewritten, counts.unchecked);
        }
        let parts = [proved, all - proved - unchecked, unchecked];
        (all > 0.0).then(|| parts.map(|part| 100.0 * part / all))
    }
}

#[cfg(test)]
pub mod tests {
    use gpusafe_report::Accesses;

    use super::*;
    use crate::catalog::Column::{Full, Guard, Native};

    /// A trial with one figure in each column, and the same output in all.
    pub fn trial(program: &str, figure: &str, values: &[(Column, f64)]) -> Trial {
        let run = |value| Run {
            figures: [(figure.to_owned(), value)].into(),
            hash: Some("00ff".to_owned()),
            ..Run::default()
        };
        Trial {
            experiment: Experiment {
                program: program.to_owned(),
                count: 0,
                is_tagged: false,
            },
            runs: values
                .iter()
                .map(|&(column, value)| (column, run(value)))
                .collect(),
        }
    }

    pub fn results(part: Part, trials: Vec<Trial>) -> Results {
        Results {
            machine: "a GPU".to_owned(),
            parts: [(part, trials)].into(),
        }
    }

    #[test]
    fn the_mean_is_geometric_and_over_measured_programs() {
        let trials = [
            trial("a", KERNEL_MS, &[(Native, 2.0), (Full, 4.0)]),
            trial("b", KERNEL_MS, &[(Native, 0.5), (Full, 4.0)]),
            trial("c", KERNEL_MS, &[(Native, 0.0), (Full, 4.0)]),
            trial("d", KERNEL_MS, &[(Native, 1.0)]),
        ];
        let overall = Overall::of(&trials, Full).unwrap();
        assert!((overall.geometric_mean - 4.0).abs() < 1e-12);
        assert_eq!((overall.worst, overall.programs), (8.0, 2));
        assert_eq!(Overall::of(&trials, Guard), None);
    }

    #[test]
    fn a_changed_output_is_a_problem_and_has_no_time() {
        let mut trial = trial("a", KERNEL_MS, &[(Native, 1.0), (Guard, 1.0), (Full, 1.0)]);
        trial.runs.get_mut(&Full).unwrap().hash = Some("00fe".to_owned());
        assert_eq!(
            (trial.slowdown(Guard), trial.slowdown(Full)),
            (Some(1.0), None)
        );
        assert_eq!(
            results(Part::Kernels, vec![trial]).problems(),
            ["a, full mode: the output differs from the native one"]
        );
    }

    #[test]
    fn shares_weigh_instructions_by_launches() {
        let kernel = KernelCoverage {
            proved: 2,
            partial: 1,
            guarded: 1,
            accesses: Some(Accesses {
                safe: 2,
                checked: 4,
                hoisted: 3,
                unchecked: 1,
                provable: 5,
            }),
            ..KernelCoverage::default()
        };
        let mut run = Run::default();
        assert_eq!(run.shares(), None);
        run.kernels.insert("k".to_owned(), kernel);
        assert_eq!(run.shares(), Some([40.0, 27.5, 32.5]));
        run.kernels
            .insert("opaque".to_owned(), KernelCoverage::default());
        assert_eq!(run.shares(), None);
    }

    #[test]
    fn results_survive_json_and_merge_by_whole_parts_of_one_machine() {
        let one = |part, ms| results(part, vec![trial("a", KERNEL_MS, &[(Native, ms)])]);
        let mut merged = Results::default();
        for next in [
            one(Part::Kernels, 1.0),
            one(Part::Heap, 2.0),
            one(Part::Kernels, 3.0),
        ] {
            let json = serde_json::to_string(&next).unwrap();
            merged.merge(serde_json::from_str(&json).unwrap()).unwrap();
        }
        assert_eq!(
            merged.trials(Part::Kernels),
            one(Part::Kernels, 3.0).trials(Part::Kernels)
        );
        assert_eq!(merged.trials(Part::Heap).len(), 1);
        assert!(merged.merge(Results::default()).is_err());
    }
}
