//! What the benchmark consists of: its columns, its parts and the experiments in each part.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A way of running a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Column {
    /// With no checker
    Native,
    /// Under `gpusafectl run --mode guard`
    Guard,
    /// Under `gpusafectl run`
    Full,
    /// The same, built without PTX
    MachineCode,
    /// Under compute-sanitizer's memcheck
    Memcheck,
    /// The same, built with `nvcc --sanitize memcheck`
    Compiled,
}

impl Column {
    pub fn is_gpusafe(self) -> bool {
        matches!(self, Self::Guard | Self::Full | Self::MachineCode)
    }

    pub fn is_sanitizer(self) -> bool {
        matches!(self, Self::Memcheck | Self::Compiled)
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Guard => "guard mode",
            Self::Full => "full mode",
            Self::MachineCode => "machine code",
            Self::Memcheck => "memcheck",
            Self::Compiled => "compiled memcheck",
        })
    }
}

/// A group of experiments that can be run on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// Kernel time of each program
    Kernels,
    /// Whether full mode catches each program's planted bug
    Bugs,
    /// Host time of a launch
    Launch,
    /// Host time of cudaMalloc and cudaFree
    Allocate,
    /// Time to a program's first results, with a cold and a warm cache
    Startup,
    /// GPU memory in use
    Memory,
    /// Random reads from hundreds of small buffers
    SmallBuffers,
    /// Kernels that index by data, in stream-ordered buffers that have tags
    Tagged,
    /// In-kernel malloc and free
    Heap,
}

/// The programs whose kernels are timed, and whether their addresses depend on data.
pub const PROGRAMS: [(&str, bool); 25] = [
    ("saxpy", false),
    ("gemm_naive", false),
    ("gemm_tiled", false),
    ("gemm_wmma", false),
    ("atax", false),
    ("stencil", false),
    ("conv3d", false),
    ("needleman", false),
    ("lu", false),
    ("nbody", false),
    ("softmax", false),
    ("attention", false),
    ("cub_scan", false),
    ("knn", true),
    ("spmv", true),
    ("bfs", true),
    ("histogram", true),
    ("kmeans", true),
    ("embedding", true),
    ("resample", true),
    ("batched_rows", true),
    ("paged_attention", true),
    ("cub_sort", true),
    ("hash_join", true),
    ("tree_search", true),
];

/// The programs whose start-up is timed.
const STARTUP_PROGRAMS: [&str; 4] = ["saxpy", "start_one_of_many", "start_thrust", "cub_sort"];
/// Those of the kernels that are also timed on tagged buffers.
const TAGGED_PROGRAMS: [&str; 4] = ["spmv", "embedding", "paged_attention", "cub_sort"];
const LIVE_ALLOCATIONS: u64 = 100_000;

/// Whether `kernel`, a mangled name, is one that makes inputs or hashes outputs.
pub fn is_harness_kernel(kernel: &str) -> bool {
    kernel.starts_with("_ZN5bench")
}

/// A program and its `--count`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Experiment {
    pub program: String,
    pub count: u64,
    /// It is given `--tagged`.
    #[serde(skip)]
    pub is_tagged: bool,
}

impl Part {
    /// The experiments of this part, given the chosen programs and number of allocate-free pairs.
    pub fn experiments(self, programs: &[String], pairs: u64) -> Vec<Experiment> {
        let experiment = |program: &str, count| Experiment {
            program: program.to_owned(),
            count,
            is_tagged: self == Self::Tagged,
        };
        match self {
            Self::Kernels | Self::Bugs => programs.iter().map(|p| experiment(p, 0)).collect(),
            Self::Launch => [0, LIVE_ALLOCATIONS]
                .map(|live| experiment("cost_launch", live))
                .into(),
            Self::Allocate => vec![
                experiment("cost_allocate", 0),
                experiment("cost_ordered", 0),
                experiment("cost_blocks", LIVE_ALLOCATIONS),
                experiment("cost_blocks", 10 * LIVE_ALLOCATIONS),
            ],
            Self::Startup => STARTUP_PROGRAMS.map(|p| experiment(p, 0)).into(),
            Self::Memory => vec![experiment("cost_memory", pairs)],
            Self::SmallBuffers => vec![experiment("cost_small_buffers", 0)],
            Self::Tagged => TAGGED_PROGRAMS.map(|p| experiment(p, 0)).into(),
            Self::Heap => vec![experiment("cost_heap", 0)],
        }
    }

    /// Those of the `chosen` columns that this part runs. Ratios need the native one, chosen or not.
    pub fn columns(self, chosen: &[Column]) -> Vec<Column> {
        let runs = |column: &Column| match (self, column) {
            (Self::Bugs, _) => {
                matches!(column, Column::Full | Column::MachineCode) && chosen.contains(column)
            }
            (_, Column::Native) => true,
            (Self::Kernels, _) => chosen.contains(column),
            _ => column.is_gpusafe() && chosen.contains(column),
        };
        Column::value_variants()
            .iter()
            .copied()
            .filter(runs)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::path::Path;

    use super::*;

    fn folder() -> &'static Path {
        Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/programs"))
    }

    #[test]
    fn the_parts_use_every_source_and_no_other() {
        let programs = PROGRAMS.map(|(name, _)| name.to_owned());
        let used: BTreeSet<String> = Part::value_variants()
            .iter()
            .flat_map(|part| part.experiments(&programs, 1))
            .map(|experiment| experiment.program + ".cu")
            .collect();
        let present: BTreeSet<String> = fs::read_dir(folder())
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter(|name| name.ends_with(".cu"))
            .collect();
        assert_eq!(used, present);
    }

    #[test]
    fn every_program_has_a_bug_and_a_third_index_by_data() {
        for (name, _) in PROGRAMS {
            let source = fs::read_to_string(folder().join(format!("{name}.cu"))).unwrap();
            assert!(
                source.contains("// Planted bug: ") && source.contains("run.bug"),
                "{name}"
            );
        }
        let by_data = PROGRAMS.iter().filter(|(_, by_data)| *by_data).count();
        assert!(3 * by_data >= PROGRAMS.len());
    }

    #[test]
    fn bugs_run_only_in_full_mode_and_sanitizers_only_on_kernels() {
        use Column::{Full, Guard, Memcheck, Native};
        let chosen = [Memcheck, Full, Guard];
        assert_eq!(
            Part::Kernels.columns(&chosen),
            [Native, Guard, Full, Memcheck]
        );
        assert_eq!(Part::Heap.columns(&chosen), [Native, Guard, Full]);
        assert_eq!(Part::Bugs.columns(&chosen), [Full]);
        assert_eq!(Part::Bugs.columns(&[Native, Guard]), []);
    }
}
