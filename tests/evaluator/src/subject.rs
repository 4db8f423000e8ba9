//! An instrumented module under test, launched as the runtime would and held against the oracle.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;

use gpusafe_uapi::address::class_of;
use gpusafe_uapi::device::{Env, Metadata, Record};

use super::{Access, Call, Error, Gpu, Program, Result, Trace, fail};
use gpusafe_ptx::split::Split;
use gpusafe_ptx::{Entries, Entry, Instrumented, KernelPlan, Launch, Options, Resolved, Variant};

/// The ways in which a launch can reach an instrumented kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The entry that `prepare` picks.
    Prepared,
    /// The entry of the original name, as when the runtime does not see the launch.
    Named,
    /// The entry that `prepare` picks when the host knows none of the pointers.
    Unresolved,
    /// The entry of the original name, while the GPU's copy of the tables lists nothing yet.
    Lagging,
}

impl Route {
    /// Each of them.
    pub const ALL: [Self; 4] = [Self::Prepared, Self::Named, Self::Unresolved, Self::Lagging];
}

/// What a launch of an instrumented kernel did.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The entry that ran.
    pub entry: String,
    /// That entry relies on a proof.
    pub proved: bool,
    /// The log, with what earlier launches left.
    pub records: Vec<Record>,
    /// Failures so far by source line; line 0 for sites without a `.loc`.
    pub hits: BTreeMap<u32, u32>,
    /// The work that it took.
    pub trace: Trace,
}

/// A module and its instrumented form.
pub struct Subject<'a> {
    pub(crate) original: &'a str,
    /// What `instrument` gave.
    pub instrumented: Instrumented,
    options: Options,
}

impl<'a> Subject<'a> {
    /// The number that the host gives each launch.
    pub const LAUNCH_NUMBER: u64 = 41;

    /// Instruments `ptx` for [`Gpu::METADATA`].
    pub fn new(ptx: &'a str) -> Result<Self> {
        Self::with_options(ptx, Options::default())
    }

    /// Like [`Self::new`], with the other options given.
    pub fn with_options(ptx: &'a str, options: Options) -> Result<Self> {
        let options = Options {
            metadata_address: Gpu::METADATA,
            tag: 0x7e57,
            ..options
        };
        let instrumented =
            gpusafe_ptx::instrument(ptx, &options).map_err(|error| Error(error.to_string()))?;
        Ok(Self {
            options,
            ..Self::from_parts(ptx, instrumented)
        })
    }

    /// Takes a module that is instrumented already.
    pub fn from_parts(original: &'a str, instrumented: Instrumented) -> Self {
        Self {
            original,
            instrumented,
            options: Options::default(),
        }
    }

    /// Loads both forms, and enters the module's variables in the tables.
    fn load(&self, gpu: &mut Gpu) -> Result<(Program<'_>, Program<'_>)> {
        let programs = (
            Program::load(gpu, self.original)?,
            Program::load(gpu, &self.instrumented.ptx)?,
        );
        let plan = &self.instrumented.plan;
        let imported = plan.imports.iter().flat_map(|imports| &imports.variables);
        for name in plan.globals.iter().chain(imported) {
            let range = gpu
                .symbols
                .get(name)
                .ok_or_else(|| Error(format!("no variable {name}")))?;
            gpu.alloc_at(range.start, range.end - range.start);
        }
        Ok(programs)
    }

    /// Launches an instrumented kernel.
    pub fn run(&self, gpu: &mut Gpu, call: &Call, route: Route) -> Result<Outcome> {
        let (original, program) = self.load(gpu)?;
        self.launch(&program, gpu, (call, &original.pack(call)?), route)
    }

    fn launch(
        &self,
        program: &Program<'_>,
        gpu: &mut Gpu,
        (call, params): (&Call, &[u8]),
        route: Route,
    ) -> Result<Outcome> {
        let plan = &self.instrumented.plan;
        let symbol = |gpu: &Gpu, name: &Option<String>| gpu.symbol(name.as_ref()?);
        let Some(kernel) = plan
            .kernels
            .iter()
            .find(|kernel| kernel.name == call.kernel)
        else {
            return fail(format!("the plan has no kernel {}", call.kernel));
        };
        if let Some(env) = symbol(gpu, &plan.env_symbol) {
            let current = Gpu::METADATA + offset_of!(Metadata, tables) as u64;
            let tables = if route == Route::Lagging {
                gpu.empty_tables()
            } else {
                current
            };
            gpu.write(env + offset_of!(Env, tables) as u64, &tables.to_le_bytes());
            gpu.write(env + offset_of!(Env, heap) as u64, &gpu.heap.to_le_bytes());
        }
        if let Some(imports) = &plan.imports {
            let address = |name: &String| gpu.symbol(name).unwrap_or(0);
            let table: Vec<_> = imports
                .variables
                .iter()
                .map(address)
                .flat_map(u64::to_le_bytes)
                .collect();
            gpu.write(address(&imports.symbol), &table);
        }
        let launch = launch_of(call, params);
        let mut extra = Vec::new();
        let variant = match route {
            Route::Prepared => {
                kernel.prepare(&launch, &mut |pointer| gpu.resolve(pointer), &mut extra)
            }
            Route::Unresolved => kernel.prepare(&launch, &mut |_| Resolved::Unknown, &mut extra),
            Route::Named | Route::Lagging => None,
        };
        if let Some(variant) = variant {
            kernel.number_launch(variant, Self::LAUNCH_NUMBER, &mut extra);
        }
        let variant = variant.map(|index| &kernel.variants[index]);
        let mut call = call.clone();
        if let Some(variant) = variant {
            call.kernel.clone_from(&variant.name);
            call.args.extend((variant.extra.size != 0).then_some(extra));
        }
        let trace = match program.run(gpu, &call) {
            // Threads that ended at a finding may leave others waiting or astray.
            Err(_) if self.options.halt && !gpu.records().is_empty() => Trace::default(),
            result => result?,
        };

        let mut hits = BTreeMap::new();
        let counts = symbol(gpu, &plan.hits_symbol).map(|at| gpu.read_words(at, plan.sites.len()));
        for (site, count) in plan
            .sites
            .iter()
            .zip(counts.unwrap_or_default())
            .filter(|&(_, count)| count != 0)
        {
            *hits
                .entry(site.lines.first().map_or(0, |at| at.line))
                .or_default() += count;
        }
        let proved = variant.is_some_and(|variant| variant.proved);
        Ok(Outcome {
            entry: call.kernel,
            proved,
            records: gpu.records(),
            hits,
            trace,
        })
    }

    /// Launches by every route on a copy of `gpu`. Each must flag the lines that the oracle
    /// flags, as often, and leave the same memory. With [`Options::halt`] only the first finding
    /// counts. Gives the outcome of [`Route::Prepared`].
    pub fn compare(&self, gpu: &Gpu, call: &Call) -> Result<Outcome> {
        self.compare_routes(gpu, call, &Route::ALL)
    }

    /// Like [`Self::compare`] for the one entry that the runtime would compile apart from the module,
    /// which it gives. None if the kernel cannot leave that.
    pub fn compare_apart(&self, gpu: &Gpu, call: &Call) -> Result<Option<Entry>> {
        let mut loaded = gpu.clone();
        let original = Program::load(&mut loaded, self.original)?;
        let Some(part) =
            Split::new(&original.module, &self.options).text(self.original, &call.kernel)
        else {
            return Ok(None);
        };
        let with = |entries| Options {
            entries,
            ..self.options.clone()
        };
        let failed = |error: gpusafe_ptx::Error| Error(error.to_string());
        let plan = gpusafe_ptx::plan(&part, &with(Entries::All))
            .map_err(failed)?
            .kernels
            .remove(0);
        let params = original.pack(call)?;
        let chosen = plan.prepare(
            &launch_of(call, &params),
            &mut |at| gpu.resolve(at),
            &mut Vec::new(),
        );
        let chosen = chosen.map(|index| &plan.variants[index]);
        let entry = chosen.map_or(Entry::Lookup, Variant::entry);
        let mut instrumented =
            gpusafe_ptx::instrument(&part, &with(Entries::Only(entry))).map_err(failed)?;
        // The runtime fills the appended parameter by the plan, and not by what it has compiled.
        let alone = chosen.map(|variant| Variant {
            name: plan.name.clone(),
            ..variant.clone()
        });
        let is_original = chosen.map_or(plan.is_original, |variant| variant.is_original);
        instrumented.plan.kernels = vec![KernelPlan {
            variants: Vec::from_iter(alone),
            ..plan
        }];
        let apart = Self {
            instrumented,
            options: self.options.clone(),
            ..*self
        };
        let outcome = apart.compare_routes(gpu, call, &[Route::Prepared])?;
        if is_original && !outcome.records.is_empty() {
            return fail(format!(
                "missed bug: the original would have run for {entry:?}"
            ));
        }
        Ok(Some(entry))
    }

    /// Like [`Self::compare`] for some routes. Gives the outcome of the first.
    pub fn compare_routes(&self, gpu: &Gpu, call: &Call, routes: &[Route]) -> Result<Outcome> {
        let mut start = gpu.clone();
        let (original, program) = self.load(&mut start)?;
        let mut expected = start.clone();
        let oracle = original
            .run_oracle(&mut expected, call)
            .map_err(|error| Error(format!("oracle: {error}")))?;
        let own: BTreeSet<_> = original
            .module
            .variables
            .iter()
            .map(|variable| variable.name)
            .collect();
        let added = start
            .symbols
            .iter()
            .filter(|(name, _)| !own.contains(name.as_str()));
        let mut ignored: Vec<_> = added.map(|(_, range)| range.clone()).collect();
        ignored.push(Gpu::METADATA..Gpu::METADATA + size_of::<Metadata>() as u64);

        let (params, mut first) = (original.pack(call)?, None);
        for &route in routes {
            let mut actual = start.clone();
            let outcome = match self.launch(&program, &mut actual, (call, &params), route) {
                Err(error) if route == Route::Lagging && is_wild_fault(&oracle, &error) => continue,
                result => result.map_err(|error| Error(format!("{route:?}: {error}")))?,
            };
            let private = |at| {
                ignored.iter().any(|range| range.contains(&at)) || !expected.allows(at, 1, false)
            };
            let halted = self.options.halt && !oracle.flagged.is_empty();
            let findings = if halted {
                self.wrong_halt(&oracle, &outcome)
            } else {
                self.disagreement(&oracle, &outcome)
            };
            let complaint = findings.or_else(|| {
                let at = expected
                    .bytes
                    .first_difference(&actual.bytes, private)
                    .filter(|_| !halted)?;
                let [wanted, found] = [&expected, &actual].map(|gpu| gpu.read_u32(at & !3));
                Some(format!(
                    "changed memory: {found:#x} for {wanted:#x} at {at:#x}, {:x?}",
                    expected.resolve(at)
                ))
            });
            if let Some(complaint) = complaint {
                return fail(format!("{route:?} ({}): {complaint}", outcome.entry));
            }
            first.get_or_insert(outcome);
        }
        first.ok_or(Error("no route".into()))
    }

    fn line_of(&self, record: &Record) -> Option<u32> {
        let site = self.instrumented.plan.sites.get(record.site as usize)?;
        Some(site.lines.first().map_or(0, |at| at.line))
    }

    /// Whether the oracle flagged the access of a record. Only global addresses can be compared,
    /// as the other spaces are laid out anew.
    fn is_flagged(&self, oracle: &Trace, record: &Record) -> bool {
        oracle.flagged.iter().any(|bad| {
            (bad.thread, bad.block, bad.length) == (record.thread, record.block, record.length)
                && self.line_of(record) == Some(bad.line)
                && (class_of(bad.address).is_none() || bad.address == record.address)
        })
    }

    fn wrong_halt(&self, oracle: &Trace, outcome: &Outcome) -> Option<String> {
        let (bad, record) = (oracle.flagged.first(), outcome.records.first());
        let fault = match record {
            None => "missed bug",
            Some(record) if !self.is_flagged(oracle, record) => "wrong first record",
            Some(_) => return None,
        };
        Some(describe(&format!("{fault} when halting"), bad, record))
    }

    fn disagreement(&self, oracle: &Trace, outcome: &Outcome) -> Option<String> {
        let mut lines: BTreeSet<_> = oracle.flagged.iter().map(|bad| bad.line).collect();
        lines.extend(outcome.hits.keys());
        lines.extend(
            outcome
                .records
                .iter()
                .filter_map(|record| self.line_of(record)),
        );
        lines.into_iter().find_map(|line| {
            let mut bad = oracle.flagged.iter().filter(|bad| bad.line == line);
            let mut records = outcome
                .records
                .iter()
                .filter(|record| self.line_of(record) == Some(line));
            let (hits, wanted) = (
                outcome.hits.get(&line).copied().unwrap_or(0),
                bad.clone().count(),
            );
            let first = records.clone().next();
            let fault = match (hits as usize).cmp(&wanted) {
                Ordering::Less => "missed bug",
                Ordering::Greater => "false alarm",
                _ if first.is_some() && records.all(|record| self.is_flagged(oracle, record)) => {
                    return None;
                }
                _ => "wrong record",
            };
            let fault = format!("{fault} at line {line}: {hits} hits for {wanted} bad accesses");
            Some(describe(&fault, bad.next(), first))
        })
    }
}

fn launch_of<'p>(call: &Call, params: &'p [u8]) -> Launch<'p> {
    Launch {
        grid: call.grid,
        block: call.block,
        dynamic_shared: call.dynamic_shared,
        params,
        meets_unknown: false,
    }
}

/// Whether the hardware stopped a bad access outside the size classes. If the root is unknown,
/// checks must let that pass: it could be memory that gpusafe does not track.
fn is_wild_fault(oracle: &Trace, error: &Error) -> bool {
    let mut wild = (oracle.flagged.iter()).filter(|bad| class_of(bad.address).is_none());
    wild.any(|bad| error.0.contains(&format!("at {:#x} (Global)", bad.address)))
}

fn describe(fault: &str, bad: Option<&Access>, record: Option<&Record>) -> String {
    format!("{fault}\n  oracle: {bad:x?}\n  record: {record:x?}")
}
