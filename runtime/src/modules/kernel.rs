//! What is kept of each kernel: how it is checked, and how its launches were.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use gpusafe_memory::timeline::Waits;
use gpusafe_plan::{Counts, Param};
use gpusafe_ptx::KernelPlan;
use gpusafe_report::{Accesses, KernelCoverage, holds_closed_reason};

/// Where a kernel's checks went.
#[derive(Clone, Copy)]
pub enum Plan {
    Ptx(&'static KernelPlan),
    MachineCode(&'static gpusafe_sass::Plan),
}

impl Plan {
    pub fn params(self) -> &'static [Param] {
        match self {
            Self::Ptx(plan) => &plan.params,
            Self::MachineCode(plan) => &plan.params,
        }
    }

    pub fn counts(self) -> Counts {
        match self {
            Self::Ptx(plan) => plan.counts,
            Self::MachineCode(plan) => plan.counts,
        }
    }
}

/// How one launch was checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Checking {
    Proved,
    Exact,
    Partial,
    Operands,
    Guarded,
}

/// A kernel, however often its module is loaded. Lives as long as the process, since reports and
/// the summary outlive modules.
pub struct Kernel {
    pub name: String,
    /// Its plan, or why it has no checks.
    pub plan: Result<Plan, Arc<str>>,
    /// Whether it waits for the program, whatever its launch.
    pub waits: Waits,
    /// It may see what is written after its launch.
    pub reads_afresh: bool,
    /// What it reads may be the distance from an argument to another object.
    pub loads_offsets: bool,
    /// Launches, by [`Checking`].
    launches: [AtomicU64; 5],
    /// It was last captured within a library call whose operands were checked.
    pub captured_in_checked_call: AtomicBool,
}

impl Kernel {
    pub fn new(name: &str, plan: Result<Plan, Arc<str>>) -> Self {
        let waits = match &plan {
            Ok(Plan::Ptx(plan)) if plan.polls => Waits::Likely,
            Ok(Plan::Ptx(_)) => Waits::Never,
            Ok(Plan::MachineCode(plan)) if plan.is_gate => Waits::Likely,
            Ok(Plan::MachineCode(plan)) if plan.sees_host => Waits::Perhaps,
            Ok(Plan::MachineCode(plan)) if !plan.reads_afresh => Waits::Never,
            Err(why) if !holds_closed_reason(why) => Waits::Perhaps,
            _ => Waits::Unknown,
        };
        let (reads_afresh, loads_offsets) = match plan {
            Ok(Plan::Ptx(plan)) => (plan.reads_afresh, plan.loads_offsets),
            Ok(Plan::MachineCode(plan)) => (plan.reads_afresh, plan.loads_offsets),
            Err(_) => (false, false),
        };
        Self {
            name: name.to_owned(),
            waits,
            reads_afresh,
            loads_offsets,
            plan,
            launches: Default::default(),
            captured_in_checked_call: AtomicBool::new(false),
        }
    }

    /// Whether it can write where no exact check looks.
    pub fn is_unchecked(&self) -> bool {
        !self
            .plan
            .as_ref()
            .is_ok_and(|plan| plan.counts().unchecked == 0)
    }

    pub fn count_launch(&self, proved: bool, in_checked_call: bool) {
        let checking = match self.plan {
            Err(_) if in_checked_call => Checking::Operands,
            Err(_) => Checking::Guarded,
            Ok(_) if self.is_unchecked() => Checking::Partial,
            Ok(Plan::MachineCode(plan)) if !plan.has_checks() => Checking::Proved,
            Ok(_) if proved => Checking::Proved,
            Ok(_) => Checking::Exact,
        };
        self.launches[checking as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn was_launched(&self) -> bool {
        self.launches
            .iter()
            .any(|count| count.load(Ordering::Relaxed) > 0)
    }

    pub(super) fn coverage(&self) -> KernelCoverage {
        let [proved, exact, partial, operands, guarded] = self
            .launches
            .each_ref()
            .map(|count| count.load(Ordering::Relaxed));
        let reason = match &self.plan {
            Err(reason) => Some(reason.to_string()),
            Ok(_) => (partial > 0).then(|| {
                "some memory instructions are of a kind that gpusafe does not check".to_owned()
            }),
        };
        let accesses = self.plan.as_ref().ok().map(|plan| {
            let Counts {
                safe,
                checked,
                hoisted,
                unchecked,
                provable,
            } = plan.counts();
            Accesses {
                safe,
                checked,
                hoisted,
                unchecked,
                provable,
            }
        });
        KernelCoverage {
            proved,
            exact,
            partial,
            operands,
            guarded,
            reason,
            accesses,
        }
    }
}
