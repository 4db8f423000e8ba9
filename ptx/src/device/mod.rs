//! The code that gpusafe adds to a module: bounds lookup, the cold verdict, records and the heap.
//!
//! It is kept as PTX templates beside this file, so building needs no CUDA toolkit.

pub mod frames;
pub mod heap_module;
mod link;
pub mod shadow;
pub(crate) mod shared;
pub(crate) mod template;
pub(crate) mod unwritten;

use std::fmt::Write;
use std::mem::offset_of;

use gpusafe_uapi::device::shadow::BIAS_BYTES;
use gpusafe_uapi::device::{Metadata, Space};

use crate::Options;
use crate::ir::{Function, Module, StateSpace};
use template::Flag;

pub use link::Linked;

/// Size and alignment of the generic windows onto local memory and a block's shared memory.
pub(crate) const SPACE_BYTES: u64 = 1 << 24;
/// From sm_80 the system's share of shared memory comes first, and `%total_smem_size` leaves it out.
pub(crate) const RESERVED_SHARED_BYTES: u64 = 1 << 10;
/// How far before its object a pointer may lie: the largest element of a 1-based array.
pub(crate) const MAX_BIAS_BYTES: u64 = 256;
const _: () = assert!(BIAS_BYTES <= MAX_BIAS_BYTES);

/// The label of the code that asks for the verdicts which a kernel has deferred.
pub(crate) const DEFERRED_LABEL: &str = "$gs_deferred";
/// Bytes of a module's constant variables above which the library leaves the rest of the bank alone.
const FULL_CONSTANT_BANK: u64 = 60 << 10;
/// How the names of the library's functions and variables start.
const PREFIX: &str = "__gpusafe_";

/// How sure it is that an access belongs to the object whose bounds it was checked against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// A variable: leaving it is a finding.
    Exact,
    /// A pointer from a parameter or from memory, plus an offset too narrow to reach another
    /// object on purpose.
    Pointer,
    /// Such a pointer plus a full 64-bit value, which may be the distance between two objects.
    Ambiguous,
}

/// An access that failed its fast check. Operands are 64-bit registers or immediates.
#[derive(Clone, Copy, Debug)]
pub struct Failed<'a> {
    /// Index into [`crate::ModulePlan::sites`].
    pub site: u32,
    /// First byte of the access.
    pub address: &'a str,
    /// Bytes accessed.
    pub length: &'a str,
    /// The power of two that the address must be a multiple of.
    pub align: u32,
    /// The space that `address` and `base` are in, or `None` if they are generic.
    pub space: Option<Space>,
    /// First byte of the root's object; zero with `size` if the root is unknown.
    pub base: &'a str,
    /// Size of the root's object; zero if it is dead.
    pub size: &'a str,
    /// How far to trust `base` and `size`.
    pub root: Root,
    /// The host passed them with the launch, so they cannot be from a shadow that is out of date.
    pub given: bool,
    /// A predicate: the address is one that the host knows the pointer not to be meant for.
    pub in_zone: Option<&'a str>,
    /// They were looked up on the device, in this function.
    pub looked_up: bool,
    /// Suppressing the access could hang the kernel, so a finding traps.
    pub fatal: bool,
}

/// How a function calls the library. Each convention has its own copy of what it calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Convention {
    /// Wherever it needs to, and the callee saves the registers that it uses.
    Standard,
    /// For verdicts only as a thread ends, and with registers that ptxas assigns.
    Deferred,
}

/// The entry points that were called under one [`Convention`].
#[derive(Clone, Copy, Debug, Default)]
struct Used {
    lookup: bool,
    verdict: bool,
    report: bool,
    judge: bool,
}

/// Writes calls into the library for one module, and remembers which parts they need.
#[derive(Clone, Debug)]
pub struct Library {
    tag: u64,
    metadata: u64,
    sm: u32,
    version: (u32, u32),
    /// Functions are compiled apart from their callers.
    relocatable: bool,
    uninitialised: bool,
    permissive: bool,
    /// The offset of the program's first byte of shared memory.
    shared_start: u64,
    /// See [`unwritten::has_unseen_writes`].
    unseen_writes: bool,
    tags: bool,
    shared_lists: bool,
    env_space: &'static str,
    env: String,
    /// That of the function being written.
    convention: Convention,
    /// That function has `wgmma`.
    multiplies: bool,
    /// That function may have no call at all.
    inlines: bool,
    /// That function has put a verdict off.
    has_deferred: bool,
    /// What is called, by convention.
    used: [Used; 2],
    mallocs: bool,
    frees: bool,
    prints: bool,
    /// The module's declaration of `__assertfail`, if that is called, and whether it is `.noreturn`.
    assertfail: Option<(String, bool)>,
    is_linked: bool,
}

impl Library {
    /// A library for a module whose `.target` is `sm`, and whose `.version` is `version`.
    pub fn new(options: &Options, sm: u32, version: (u32, u32)) -> Self {
        Self {
            tag: options.tag,
            metadata: options.metadata_address,
            sm,
            version,
            relocatable: options.relocatable,
            uninitialised: options.uninitialised,
            permissive: options.permissive,
            shared_start: match sm.max(options.device_sm) {
                80.. => RESERVED_SHARED_BYTES,
                _ => 0,
            },
            unseen_writes: false,
            tags: false,
            shared_lists: false,
            env_space: "const",
            env: symbol(options.tag, "env"),
            convention: Convention::Standard,
            multiplies: false,
            inlines: false,
            has_deferred: false,
            used: Default::default(),
            mallocs: false,
            frees: false,
            prints: false,
            assertfail: None,
            is_linked: false,
        }
    }

    /// The library of `module`.
    pub(crate) fn for_module(module: &Module<'_>, options: &Options) -> Self {
        let constants = (module.variables.iter()).filter(|own| own.space == StateSpace::Const);
        let bytes = constants.fold(0_u64, |sum, variable| {
            sum.saturating_add(variable.size.unwrap_or(0))
                .saturating_add(variable.align)
        });
        // Linked units share one bank, so none can tell how full it is.
        let is_full = bytes > FULL_CONSTANT_BANK || options.relocatable;
        Self {
            env_space: if is_full { "global" } else { "const" },
            unseen_writes: options.has_neighbours()
                || (options.uninitialised && unwritten::has_unseen_writes(module)),
            ..Self::new(options, module.sm(), module.version)
        }
    }

    /// Makes the library expect tagged pointers, and if the module `prints`, take them out of
    /// `printf`'s arguments.
    pub(crate) fn with_tags(&mut self, prints: bool) {
        (self.tags, self.prints) = (true, prints);
    }

    /// Whether [`Library::finish`] has been called.
    pub(crate) fn is_linked(&self) -> bool {
        self.is_linked
    }

    /// Starts a copy of a function, which [`Library::end_function`] ends.
    ///
    /// ptxas serialises the asynchronous tensor-core instructions of a kernel that has a standard
    /// call anywhere. Such a kernel decides at once only what is plain, and asks when it ends.
    pub fn begin_function(&mut self, function: &Function<'_>) {
        let has = |opcode| function.has(opcode);
        self.multiplies = has("wgmma");
        let defers = function.is_kernel && (self.multiplies || has("setmaxnreg")) && !has("call");
        // Matches cannot wait for the end, as their memory changes.
        self.inlines = defers && (has("setmaxnreg") || self.uninitialised);
        self.convention = if defers {
            Convention::Deferred
        } else {
            Convention::Standard
        };
    }

    /// Whether [`Library::verdict`] writes no call in this function.
    pub fn defers(&self) -> bool {
        self.convention == Convention::Deferred
    }

    /// Whether this function may have no call even as it ends.
    pub fn inlines(&self) -> bool {
        self.inlines
    }

    /// Puts the code for the verdicts that a function has deferred around its `body`.
    pub fn end_function(&mut self, body: String) -> String {
        let verdict = self.function("verdict", self.convention);
        self.convention = Convention::Standard;
        if !std::mem::take(&mut self.has_deferred) {
            return body;
        }
        let mut out = String::new();
        template::expand(&mut out, include_str!("defer_start.ptx"), &[]);
        out.push_str(&body);
        template::expand(
            &mut out,
            include_str!("defer_end.ptx"),
            &[&[("verdict", &verdict)]],
        );
        out
    }

    /// Sets the registers `base` and `size` to the generic bounds of `pointer`, which may hold
    /// any value. The code branches around a call, which stands between the two texts of `around`.
    pub fn lookup(
        &mut self,
        out: &mut String,
        pointer: &str,
        base: &str,
        size: &str,
        around: [&str; 2],
    ) {
        self.used[self.convention as usize].lookup = true;
        let values = [
            ("pointer", pointer),
            ("base", base),
            ("size", size),
            ("env", &self.env),
            ("env_space", self.env_space),
            ("resolve", &self.function("resolve", self.convention)),
            ("before", around[0]),
            ("after", around[1]),
        ];
        template::expand(out, include_str!("slot.ptx"), &[&values]);
    }

    /// Sets the predicate `ok` if the access is to happen, and reports it unless it is legal after all.
    pub fn verdict(&mut self, out: &mut String, failed: &Failed<'_>, ok: &str) {
        self.used[self.convention as usize].verdict = true;
        self.has_deferred |= self.defers();
        self.consult(out, failed, Some(ok));
    }

    /// Reports an access that is a bug for sure. Not for functions that [`Library::defers`].
    pub fn report(&mut self, out: &mut String, failed: &Failed<'_>) {
        self.used[self.convention as usize].report = true;
        self.consult(out, failed, None);
    }

    fn consult(&self, out: &mut String, failed: &Failed<'_>, ok: Option<&str>) {
        let root = match failed.root {
            Root::Exact => Flag::EXACT,
            Root::Pointer => 0,
            Root::Ambiguous => Flag::AMBIGUOUS,
        };
        let flags = failed.space.unwrap_or(Space::Global) as u32
            | root
            | if failed.given { Flag::GIVEN } else { 0 }
            | if failed.looked_up { Flag::BIASED } else { 0 }
            | if failed.fatal { Flag::FATAL } else { 0 }
            | failed.align.saturating_sub(1) << Flag::ALIGN_SHIFT;
        let mut operand = flags.to_string();
        if let Some(in_zone) = failed.in_zone {
            let both = flags | Flag::IN_ZONE;
            operand = "%gs_zoned".into();
            let _ = writeln!(
                out,
                "{{\n.reg .b32 {operand};\nselp.u32 {operand}, {both}, {flags}, {in_zone};"
            );
        }
        self.expand_call(out, failed, ok, &operand);
        out.extend(failed.in_zone.map(|_| "}\n"));
    }

    fn expand_call(&self, out: &mut String, failed: &Failed<'_>, ok: Option<&str>, flags: &str) {
        let values = [
            ("verdict", &*symbol(self.tag, "verdict")),
            ("site", &failed.site.to_string()),
            ("flags", flags),
            ("address", failed.address),
            ("length", failed.length),
            ("base", failed.base),
            ("size", failed.size),
            ("ok", ok.unwrap_or_default()),
            ("report", &symbol(self.tag, "report")),
            ("asks", template::flag(ok.is_some())),
            ("reports", template::flag(ok.is_none())),
        ];
        if !self.defers() {
            return template::expand(out, include_str!("ask.ptx"), &[&values]);
        }
        let is_global = matches!(failed.space, None | Some(Space::Global));
        let exact = failed.root == Root::Exact;
        let plain_cases = [
            ("align_mask", &*failed.align.saturating_sub(1).to_string()),
            ("host_tables", &self.host(offset_of!(Metadata, tables))),
            ("exact", template::flag(exact)),
            ("global", template::flag(is_global && !exact)),
            ("drains", template::flag(failed.fatal && self.multiplies)),
            ("fatal", template::flag(failed.fatal)),
            ("permissive", template::flag(self.permissive)),
            ("shared_start", &self.shared_start.to_string()),
        ];
        template::expand(out, include_str!("defer.ptx"), &[&values, &plain_cases]);
    }

    /// Whether [`Library::heap_call`] replaces calls to the external function `callee`.
    pub fn replaces(callee: &str) -> bool {
        matches!(callee, "malloc" | "free")
    }

    /// Writes the `call` that replaces one to `malloc` (which has a `result`) or `free`.
    /// Operands are those of the original; a guard may precede the text.
    pub fn heap_call(&mut self, out: &mut String, result: Option<&str>, argument: &str, site: u32) {
        let _ = if let Some(result) = result {
            self.mallocs = true;
            let malloc = symbol(self.tag, "malloc");
            writeln!(out, "\tcall ({result}), {malloc}, ({argument});")
        } else {
            self.frees = true;
            let free = symbol(self.tag, "free");
            writeln!(out, "\tcall {free}, ({site}, {argument});")
        };
    }

    /// Whether `callee` is CUDA's `__assertfail`.
    pub fn is_assertfail(callee: &Function<'_>) -> bool {
        let sizes = callee.params.iter().map(|param| param.size);
        callee.name == "__assertfail"
            && callee.body.is_none()
            && callee.returns.is_empty()
            && sizes.eq([8, 8, 4, 8, 8].map(Some))
    }

    /// The function to call in place of `assertfail`. It takes one more argument, which is as
    /// [`gpusafe_uapi::device::Assertion::launch`].
    pub fn assertion_recorder(&mut self, assertfail: &Function<'_>) -> String {
        let never_returns = assertfail.directive("noreturn").is_some();
        self.assertfail = Some((assertfail.to_string(), never_returns));
        symbol(self.tag, "assert")
    }

    fn function(&self, name: &str, convention: Convention) -> String {
        match convention {
            Convention::Standard => symbol(self.tag, name),
            Convention::Deferred => symbol(self.tag, &format!("deferred_{name}")),
        }
    }

    /// The address of a part of the metadata block.
    fn host(&self, offset: usize) -> String {
        format!("{:#x}", self.metadata + offset as u64)
    }
}

/// The name of something that gpusafe adds to the module with this `tag`.
pub(crate) fn symbol(tag: u64, name: &str) -> String {
    format!("{PREFIX}{name}_{tag:x}")
}

/// Whether [`symbol`] may have given `name`.
pub(crate) fn is_library_symbol(name: &str) -> bool {
    name.starts_with(PREFIX)
}
