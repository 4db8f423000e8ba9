//! Bounds for pointers to shared arrays that come from memory, a call's result or an indirect call.
//!
//! Each kernel has its own layout, and to name an array in a function adds it to every kernel that
//! calls the function. So a kernel lists its arrays in its own frame, and leaves a hint to that place
//! in global memory. A lookup that finds no list gives all of the block's shared memory.
//!
//! A pointer may lie outside its array, and so in another. Where [`Escapes`] allows for that, the
//! bounds stay open on that side.

mod escape;

use rustc_hash::{FxHashMap, FxHashSet};

pub use escape::Escapes;

use super::frames::MIN_VERSION;
use super::{Library, symbol, template};
use crate::flow::CallGraph;
use crate::ir::{FuncId, Linkage, Module, Operand, StateSpace, SymbolKind, Variable};

/// The most arrays in a list. Every thread writes it, and every lookup reads it.
const MAX_ARRAYS: usize = 32;

/// A list starts with the launch's key, the number of arrays, and [`Escapes::has_ends`]. For each
/// array follow its start, and its end.
pub(super) struct List;

impl List {
    pub const HEADER_BYTES: u32 = 16;
    pub const ENTRY_BYTES: u32 = 8;
    /// Set in an array's end if a pointer to it may lie anywhere.
    pub const LOOSE: u32 = 1 << 31;
    /// Launches that run together seldom share a hint, and lose only exactness if they do.
    pub const HINTS: u32 = 64;
}

/// The arrays that a kernel lists.
#[derive(Debug)]
pub struct Listing<'m, 'a> {
    /// Each with whether it is loose.
    arrays: Vec<(&'m Variable<'a>, bool)>,
    has_ends: bool,
}

impl<'m, 'a> Listing<'m, 'a> {
    /// `None` if an address would not tell which array a pointer is meant for.
    pub fn new(
        module: &'m Module<'a>,
        calls: &CallGraph,
        kernel: FuncId,
        escapes: &Escapes,
    ) -> Option<Self> {
        if escapes.has_strays || module.version < MIN_VERSION {
            return None;
        }
        let visible = visible(module, calls, kernel);
        let mut listing = Self {
            arrays: Vec::new(),
            has_ends: escapes.has_ends,
        };
        for (name, &is_loose) in &escapes.arrays {
            match visible.get(name.as_str()) {
                Some(array) if listing.arrays.len() < MAX_ARRAYS => {
                    listing.arrays.push((array, is_loose))
                }
                _ if is_loose => return None,
                _ => {}
            }
        }
        (!listing.arrays.is_empty()).then_some(listing)
    }
}

/// The size of a shared array, as an operand of `mov`.
pub(super) fn size_operand(array: &Variable<'_>) -> String {
    (array.size.filter(|&size| size != 0))
        .map_or_else(|| "%dynamic_smem_size".to_owned(), |size| size.to_string())
}

/// The arrays that make up the shared memory of a kernel, as far as it can name them.
pub fn arrays<'m, 'a>(
    module: &'m Module<'a>,
    calls: &CallGraph,
    kernel: FuncId,
) -> Vec<&'m Variable<'a>> {
    let mut arrays: Vec<_> = visible(module, calls, kernel).into_values().collect();
    let is_dynamic = |array: &Variable<'_>| array.size.unwrap_or(0) == 0;
    arrays.sort_unstable_by_key(|array| (is_dynamic(array), array.name));
    // All dynamic arrays are the same memory.
    arrays.dedup_by(|a, b| is_dynamic(a) && is_dynamic(b));
    arrays
}

/// The shared arrays that a kernel can name, and has room for already, by name.
fn visible<'m, 'a>(
    module: &'m Module<'a>,
    calls: &CallGraph,
    kernel: FuncId,
) -> FxHashMap<&'a str, &'m Variable<'a>> {
    let (mut arrays, mut reached, mut next) = (Vec::new(), vec![kernel], 0);
    let mut seen = FxHashSet::from_iter([kernel]);
    while let Some(&id) = reached.get(next) {
        next += 1;
        let function = &module.functions[id.index()];
        for operand in function.instructions().flat_map(|inst| &inst.operands) {
            operand.for_each_leaf(&mut |leaf| {
                if let Operand::Symbol(symbol, _) = leaf
                    && (id == kernel || matches!(symbol.kind, SymbolKind::Module(_)))
                {
                    arrays.extend(module.variable(function, symbol.kind));
                }
            });
        }
        let callees = calls.callees[id.index()].iter();
        reached.extend(callees.filter(|&&callee| seen.insert(callee)));
    }
    arrays.retain(|array| {
        let has_size = array.size.is_some() || array.linkage == Linkage::Extern;
        array.space == StateSpace::Shared && !array.nested && has_size
    });
    // The kernel's own come first, and hide those of the module.
    let named = arrays.into_iter().rev().map(|array| (array.name, array));
    named.collect()
}

impl Library {
    /// Makes lookups heed the lists of kernels, also of those in other units.
    pub fn with_shared_lists(&mut self, module: &Module<'_>) {
        self.shared_lists = module.version >= MIN_VERSION;
    }

    /// Whether a lookup can give one shared array.
    pub fn has_shared_lists(&self) -> bool {
        self.shared_lists
    }

    /// The units of a link share the hints.
    pub(super) fn hints(&self) -> String {
        symbol(if self.relocatable { 0 } else { self.tag }, "hints")
    }

    /// What a kernel starts with, to list its arrays.
    pub fn list_shared(&self, listing: &Listing<'_, '_>) -> String {
        let mut entries = String::new();
        let offsets = (List::HEADER_BYTES..).step_by(List::ENTRY_BYTES as usize);
        for (&(array, is_loose), offset) in listing.arrays.iter().zip(offsets) {
            let size = size_operand(array);
            let values = [
                ("array", array.name),
                ("size", &size),
                ("offset", &offset.to_string()),
                ("loose", template::flag(is_loose)),
            ];
            template::expand(&mut entries, include_str!("entry.ptx"), &[&values]);
        }
        let count = listing.arrays.len();
        let bytes = List::HEADER_BYTES as usize + count * List::ENTRY_BYTES as usize;
        let values = [
            ("bytes", &*bytes.to_string()),
            ("count", &count.to_string()),
            ("has_ends", if listing.has_ends { "1" } else { "0" }),
            ("entries", &entries),
            ("hints", &self.hints()),
        ];
        let mut text = String::new();
        template::expand(&mut text, include_str!("list.ptx"), &[&values]);
        text
    }
}
