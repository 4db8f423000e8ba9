//! The plans and kernels that records and the summary name. They live as long as the process, since
//! reports outlive modules.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpusafe_plan::Site;
use gpusafe_ptx::{KernelPlan, ModulePlan};
use gpusafe_report::KernelCoverage;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Kernel, Plan};

/// One instrumented PTX module.
pub struct Unit {
    pub plan: ModulePlan,
    /// The index in `plan.kernels`, by name.
    kernels: FxHashMap<String, usize>,
}

impl Unit {
    pub(super) fn kernel(&'static self, name: &str) -> Option<&'static KernelPlan> {
        self.plan.kernels.get(*self.kernels.get(name)?)
    }
}

/// Tells kernels of one name apart: by the tag of its checks, or by why it has none.
type KernelKey = (String, Result<u64, Arc<str>>);
type Rewritten = (&'static Kernel, &'static gpusafe_sass::Plan);

#[derive(Default)]
pub struct Catalog(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// By tag.
    units: FxHashMap<u64, &'static Unit>,
    /// Likewise, the kernels that are checked in their machine code.
    rewritten: FxHashMap<u64, Rewritten>,
    kernels: FxHashMap<KernelKey, &'static Kernel>,
}

impl Catalog {
    /// The site that a record names, and the kernels that can reach it.
    pub fn site(&self, tag: u64, number: u32) -> Option<(Site, Vec<&'static str>)> {
        let tables = self.0.lock();
        if let Some(&(kernel, plan)) = tables.rewritten.get(&tag) {
            return Some((plan.site(number)?, vec![&kernel.name]));
        }
        let plan = &tables.units.get(&tag).copied()?.plan;
        let site = plan.sites.get(number as usize)?;
        let reaching = (site.kernels.iter()).filter_map(|&index| plan.kernels.get(index as usize));
        let names = reaching.map(|kernel| kernel.name.as_str());
        Some((site.clone(), names.collect()))
    }

    /// The kernels whose checks were made with `tag`.
    pub fn kernels_of(&self, tag: u64) -> Vec<&'static str> {
        let tables = self.0.lock();
        if let Some(&(kernel, _)) = tables.rewritten.get(&tag) {
            return vec![&kernel.name];
        }
        let unit = tables.units.get(&tag).copied();
        let kernels = unit.into_iter().flat_map(|unit| &unit.plan.kernels);
        kernels.map(|kernel| kernel.name.as_str()).collect()
    }

    /// Whether `tag` is that of a kernel that is checked in its machine code.
    pub fn is_machine_code(&self, tag: u64) -> bool {
        self.0.lock().rewritten.contains_key(&tag)
    }

    pub(super) fn add_machine_kernel(
        &self,
        name: &str,
        tag: u64,
        plan: gpusafe_sass::Plan,
    ) -> Rewritten {
        let Tables {
            rewritten, kernels, ..
        } = &mut *self.0.lock();
        *rewritten.entry(tag).or_insert_with(|| {
            let plan = &*Box::leak(Box::new(plan));
            let checked_by = Ok((tag, Plan::MachineCode(plan)));
            (intern(kernels, name, checked_by), plan)
        })
    }

    pub(super) fn add_unit(&self, plan: ModulePlan) -> &'static Unit {
        self.0.lock().units.entry(plan.tag).or_insert_with(|| {
            let names = plan.kernels.iter().map(|kernel| kernel.name.clone());
            let kernels = names.zip(0..).collect();
            Box::leak(Box::new(Unit { plan, kernels }))
        })
    }

    pub(super) fn add_kernel(
        &self,
        name: &str,
        checked_by: Result<(u64, Plan), Arc<str>>,
    ) -> &'static Kernel {
        intern(&mut self.0.lock().kernels, name, checked_by)
    }

    /// How the kernels that were launched were checked.
    pub fn coverage(&self) -> BTreeMap<String, KernelCoverage> {
        let mut all = BTreeMap::<String, KernelCoverage>::new();
        for kernel in self.0.lock().kernels.values() {
            if kernel.was_launched() {
                let merged = all.entry(kernel.name.clone()).or_default();
                merged.merge(&kernel.coverage());
            }
        }
        all
    }
}

fn intern(
    kernels: &mut FxHashMap<KernelKey, &'static Kernel>,
    name: &str,
    checked_by: Result<(u64, Plan), Arc<str>>,
) -> &'static Kernel {
    let key = (name.to_owned(), checked_by.clone().map(|(tag, _)| tag));
    let new = || {
        &*Box::leak(Box::new(Kernel::new(
            name,
            checked_by.map(|(_, plan)| plan),
        )))
    };
    kernels.entry(key).or_insert_with(new)
}
