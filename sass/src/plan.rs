//! What the host keeps of a checked kernel.

use gpusafe_container::Cubin;
use gpusafe_plan::{Counts, Launch, Operation, Param, Resolved, Site, SourceLine};
use smallvec::SmallVec;

use crate::analysis::{Address, Addresses};
use crate::cubin::{Kernel, VARIABLE_BANK, offset_of};
use crate::isa::{Access, Space};
use crate::links::Links;
use crate::parameter::{Environment, Parameter};
use crate::sites::Sites;

/// The `__constant__` variables. A checked kernel has a copy of its own, to be kept up to date.
#[derive(Clone, Debug)]
pub struct Constants {
    /// One of them, by which to find them all.
    pub variable: String,
    /// Where that one lies among them.
    pub offset: u64,
    /// The size of them all.
    pub bytes: u64,
}

/// A site, without a copy of its function's name.
#[derive(Clone, Debug)]
struct Place {
    function: usize,
    offset: u32,
    operation: Operation,
    lines: Vec<SourceLine>,
}

/// What the launches and reports of a checked kernel need.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The original's parameters.
    pub params: Vec<Param>,
    /// How its accesses are checked.
    pub counts: Counts,
    /// Whether it looks up pointers that the host does not see.
    pub looks_up: bool,
    /// Whether it may see what is written after its launch.
    pub reads_afresh: bool,
    /// Whether it may see what the host writes then.
    pub sees_host: bool,
    /// Whether it looks like a kernel that waits for the program: it polls, and has no shared memory, as
    /// the scans and sorts do whose blocks only wait for each other.
    pub is_gate: bool,
    /// Whether what it reads may be the distance from an argument to another object.
    pub loads_offsets: bool,
    /// Whether it calls [`crate::HeapFunctions`].
    pub uses_heap: bool,
    /// Whether its stack is as deep as the context allows. Then checks need room beyond that.
    pub unbounded_stack: bool,
    /// If it reads any.
    pub constants: Option<Constants>,
    asserts: bool,
    parameter: Parameter,
    functions: Vec<String>,
    places: Vec<Place>,
}

impl Plan {
    pub(crate) fn new(
        cubin: &[u8],
        kernel: &Kernel<'_>,
        links: &Links,
        (addresses, sites): (&Addresses, &Sites),
        parameter: Parameter,
    ) -> Self {
        let lines = Cubin::parse(cubin)
            .ok()
            .and_then(|cubin| cubin.source_lines());
        let place = |(index, operation): (usize, Operation)| {
            let function = kernel
                .functions
                .partition_point(|function| function.start <= index)
                - 1;
            let (section, start) = kernel.functions[function].section;
            let offset = offset_of(index - start);
            let lines = lines
                .iter()
                .flat_map(|lines| lines.lines(section, offset.into()));
            Place {
                function,
                offset,
                operation,
                lines: lines
                    .map(|(file, line)| SourceLine {
                        file: file.into(),
                        line,
                    })
                    .collect(),
            }
        };
        let accesses = sites
            .list
            .iter()
            .map(|site| (site.index, site.access.operation));
        let calls = links
            .heap_calls()
            .map(|(index, _)| (index, Operation::Free));
        let reads_constants = links.constants.is_some()
            || (kernel.code.iter()).any(|one| matches!(one.constant(), Some((VARIABLE_BANK, ..))));
        let all = || addresses.accesses.values().flatten();
        let global = || all().filter(|one| one.access.is_wide());
        let polls =
            |one: &Address| one.access.synchronises && one.access.operation == Operation::Read;
        let is_fresh = |(&index, own): (&usize, &SmallVec<[Address; 2]>)| {
            let has_result = kernel.code[index].result().is_some();
            let mut global = own.iter().map(|one| one.access).filter(Access::is_wide);
            global.any(|one| one.synchronises || one.operation == Operation::Atomic && has_result)
        };
        Self {
            params: kernel.params.clone(),
            counts: sites.counts,
            looks_up: sites.look_up(),
            reads_afresh: addresses.accesses.iter().any(is_fresh),
            sees_host: global().any(|one| one.access.sees_host),
            is_gate: all().any(polls) && all().all(|one| one.access.space != Space::Shared),
            loads_offsets: global().any(|one| one.high.is_loaded && !one.high.narrow),
            uses_heap: links.heap_calls().next().is_some(),
            unbounded_stack: kernel.has_unbounded_stack,
            constants: kernel.constants().filter(|_| reads_constants).map(
                |(variable, offset, bytes)| Constants {
                    variable,
                    offset,
                    bytes,
                },
            ),
            asserts: links.assertions().next().is_some(),
            parameter,
            functions: kernel
                .functions
                .iter()
                .map(|function| function.name.clone())
                .collect(),
            places: accesses.chain(calls).map(place).collect(),
        }
    }

    /// Whether the checked kernel does anything that the original does not.
    pub fn has_checks(&self) -> bool {
        self.counts.checked > 0 || self.uses_heap || self.asserts
    }

    /// Puts the value of the appended parameter for `launch` into `out`.
    pub fn prepare(
        &self,
        launch: &Launch<'_>,
        environment: &Environment<'_>,
        resolve: &mut dyn FnMut(u64) -> Resolved,
        out: &mut Vec<u8>,
    ) {
        self.parameter.fill(launch, environment, resolve, out);
    }

    /// The site that a record names.
    pub fn site(&self, number: u32) -> Option<Site> {
        let place = self.places.get(number as usize)?;
        // A function that ptxas placed within its caller is named `$caller$function`.
        let name = &self.functions[place.function];
        Some(Site {
            function: name.rsplit('$').next().unwrap_or(name).into(),
            kernels: vec![0],
            operation: place.operation,
            lines: place.lines.clone(),
            object: None,
            offset: Some(place.offset),
        })
    }
}
