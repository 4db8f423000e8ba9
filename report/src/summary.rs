//! What a run found, and how much of it was checked.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The outcome of one process, or of several merged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// Processes that used CUDA.
    pub processes: u64,
    /// Those of them that ended with no last summary, so that launches may be missing.
    pub incomplete: u64,
    /// Distinct findings.
    pub findings: u64,
    /// Further occurrences of these.
    pub repeats: u64,
    /// Occurrences that a suppression matched.
    pub suppressed: u64,
    /// Findings beyond the print limit.
    pub unprinted: u64,
    /// What the processes did.
    #[serde(flatten)]
    pub activity: Activity,
}

/// What a process has done so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// The kernels that it launched, by mangled name.
    pub kernels: BTreeMap<String, KernelCoverage>,
    /// Limits of the protection that the user should know, a line each. One that the user can mend
    /// says how after a semicolon, and is then shown without `--stats`.
    pub notes: BTreeSet<String>,
    /// Its allocations.
    pub memory: MemoryStats,
}

/// The launches of one kernel, by how they were checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelCoverage {
    /// Shown to be in bounds before they started.
    pub proved: u64,
    /// With every access checked.
    pub exact: u64,
    /// By a library call whose operands were all checked on the host.
    #[serde(default)]
    pub operands: u64,
    /// With some accesses unchecked.
    pub partial: u64,
    /// Behind guard pages only.
    pub guarded: u64,
    /// Why some were not checked exactly. Kernels with the same reason are listed together. It may
    /// end in advice, as [`Activity::notes`] do.
    pub reason: Option<String>,
    /// Its memory instructions, if it was instrumented.
    pub accesses: Option<Accesses>,
}

/// The memory instructions of a kernel, by how they are checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accesses {
    /// In bounds for every launch.
    pub safe: u32,
    /// Checked where they stand.
    pub checked: u32,
    /// Covered by one test before their loop.
    pub hoisted: u32,
    /// Run as they are.
    pub unchecked: u32,
    /// Those of `checked` and `hoisted` that a proof at launch can remove.
    pub provable: u32,
}

/// Totals over the allocations of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryStats {
    /// Allocations made.
    pub allocations: u64,
    /// Allocations freed.
    pub frees: u64,
    /// Bytes asked for in all.
    pub bytes: u64,
    /// Bytes of the largest allocation.
    pub largest: u64,
    /// Most bytes live at once.
    pub peak_bytes: u64,
    /// Most GPU memory that gpusafe held beyond the live bytes.
    pub peak_overhead: u64,
}

/// Adds the named counters of `$from` to those of `$to`.
macro_rules! add {
    ($to:expr, $from:expr; $($field:ident),*) => {
        $($to.$field = $to.$field.saturating_add($from.$field);)*
    };
}

impl KernelCoverage {
    /// All launches.
    pub fn launches(&self) -> u64 {
        self.covered()
            .saturating_add(self.partial)
            .saturating_add(self.guarded)
    }

    /// The launches in which no bad access could go unnoticed.
    pub fn checked(&self) -> u64 {
        self.proved.saturating_add(self.exact)
    }

    /// Those, and the launches that were checked by their operands.
    pub fn covered(&self) -> u64 {
        self.checked().saturating_add(self.operands)
    }

    /// Adds the launches of `other`.
    pub fn merge(&mut self, other: &Self) {
        add!(self, other; proved, exact, operands, partial, guarded);
        self.accesses = self.accesses.or(other.accesses);
        if self.reason.is_none() {
            self.reason.clone_from(&other.reason);
        }
    }
}

impl Summary {
    /// Adds the outcome of other processes. Their peaks are taken to coincide.
    pub fn merge(&mut self, other: &Self) {
        add!(self, other; processes, incomplete, findings, repeats, suppressed, unprinted);
        let (ours, theirs) = (&mut self.activity, &other.activity);
        for (name, coverage) in &theirs.kernels {
            let kernel = ours.kernels.entry(name.clone()).or_default();
            kernel.merge(coverage);
        }
        ours.notes.extend(theirs.notes.iter().cloned());
        add!(ours.memory, theirs.memory; allocations, frees, bytes, peak_bytes, peak_overhead);
        ours.memory.largest = ours.memory.largest.max(theirs.memory.largest);
    }

    /// The launches of all kernels together.
    pub fn coverage(&self) -> KernelCoverage {
        let mut total = KernelCoverage::default();
        for kernel in self.activity.kernels.values() {
            total.merge(kernel);
        }
        total
    }

    /// Why the run falls short of `percent` of its launches covered, if it does.
    pub(crate) fn shortfall(&self, percent: f64) -> Option<String> {
        let coverage = self.coverage();
        let (checked, launches) = (coverage.covered(), coverage.launches());
        let cause = if self.processes == 0 {
            "the runtime never loaded, or saw no CUDA call".to_owned()
        } else if launches == 0 && percent > 0.0 {
            "no kernel was launched".to_owned()
        } else if (checked as f64) * 100.0 < percent * launches as f64 {
            format!(
                "{checked} of {launches} launches were checked exactly or by their operands. The \
                 summary says why the others were not, and `--stats` counts them by kernel. Exact \
                 checks need `--mode full`. Where gpusafe cannot check a kernel's machine code, add \
                 its PTX with `-gencode arch=compute_XX,code=compute_XX` (XX is 90 for an H100)"
            )
        } else {
            return None;
        };
        Some(format!("--require-checked {percent} is not met: {cause}"))
    }
}
