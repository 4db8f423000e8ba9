//! Provenance: the object that each address was computed from.
//!
//! PTX has no pointer type, so roots are found by following arithmetic. Where that is in doubt the
//! value becomes a root of its own and is looked up, which is less exact but never a false alarm.

mod offsets;
mod rules;
mod trace;

use crate::access::{Access, AccessId, Accesses};
use crate::flow::{Flow, ValueId};
use crate::ir::{Body, Function, InstId, Module, Operand, StateSpace, SymbolKind};
use offsets::Offset;
use trace::{Origin, Tracer};

/// Where the bounds of an access come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Root {
    /// Eight bytes of a kernel's parameters.
    Param {
        /// Where they lie in the packed parameter buffer.
        offset: u32,
        /// The parameter that holds them.
        index: usize,
    },
    /// Eight bytes of a device function's parameters.
    Argument {
        /// The value that was read from them.
        value: ValueId,
        /// The parameter.
        index: usize,
        /// Where they lie in it.
        offset: i64,
    },
    /// A variable, or one array of a stack frame.
    Variable {
        /// The variable.
        symbol: SymbolKind,
        /// Its space.
        space: StateSpace,
        /// Where the object starts in it.
        offset: u64,
        /// The object's size; `None` for dynamic shared memory.
        size: Option<u64>,
    },
    /// A 64-bit value that is looked up on the device.
    Value(ValueId),
    /// A choice between pointers of different roots, whose bounds follow it.
    Merge {
        /// A phi, a `selp` or a guarded definition.
        value: ValueId,
        /// The space of the bounds: shared or generic.
        space: StateSpace,
    },
    /// All of a block's shared memory.
    SharedWindow,
}

impl Root {
    /// The space that its bounds are in. Global addresses are generic ones.
    pub fn space(self) -> StateSpace {
        match self {
            Self::Variable { space, .. } | Self::Merge { space, .. }
                if space != StateSpace::Global =>
            {
                space
            }
            Self::SharedWindow => StateSpace::Shared,
            _ => StateSpace::Generic,
        }
    }

    /// The value at whose definition it comes to be, unless it exists throughout the function.
    pub fn value(self) -> Option<ValueId> {
        match self {
            Self::Value(value) | Self::Argument { value, .. } | Self::Merge { value, .. } => {
                Some(value)
            }
            _ => None,
        }
    }
}

/// How a pointer relates to its root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Provenance {
    /// The root.
    pub root: Root,
    /// Its distance from the root's pointer or first byte, if that is constant.
    pub offset: Option<i64>,
    /// It is at least this aligned, if the root's pointer is.
    pub align: u64,
    /// Its distance from the root may be the distance between two objects.
    pub ambiguous: bool,
}

/// The roots of one function.
#[derive(Debug)]
pub struct Roots {
    origins: Vec<Origin>,
    offsets: Vec<Offset>,
    /// For each value, whether it is 64 bits wide and so can be looked up.
    wide: Vec<bool>,
    of_access: Vec<Option<Provenance>>,
    merge_inputs: rustc_hash::FxHashMap<ValueId, Vec<Option<Root>>>,
}

impl Roots {
    /// Traces every integer of a function.
    pub fn new<'a>(
        module: &Module<'a>,
        function: &Function<'a>,
        body: &Body<'a>,
        flow: &Flow,
        accesses: &Accesses<'a>,
    ) -> Self {
        let tracer = Tracer::run(module, function, body, flow);
        let mut roots = Self {
            offsets: offsets::measure(&tracer),
            wide: (0..flow.ssa.values.len())
                .map(|index| tracer.bits(ValueId::new(index)) == 64)
                .collect(),
            origins: tracer.origins.clone(),
            of_access: Vec::new(),
            merge_inputs: tracer.merge_inputs(),
        };
        roots.of_access = accesses
            .list
            .iter()
            .map(|access| roots.trace(&tracer, access))
            .collect();
        roots
    }

    /// The provenance of an access's base operand; `None` if it has none and cannot be checked.
    pub fn of(&self, access: AccessId) -> Option<Provenance> {
        self.of_access[access.index()]
    }

    /// The provenance of a value that is taken as a generic address.
    pub fn of_generic(&self, value: ValueId) -> Option<Provenance> {
        let own = Provenance {
            root: Root::Value(value),
            offset: Some(0),
            align: 1 << 63,
            ambiguous: false,
        };
        let traced = self.of_value(value, StateSpace::Generic);
        traced.or(self.wide[value.index()].then_some(own))
    }

    /// The provenance of a value that is taken as an address in `space`, if it can be traced.
    pub fn of_value(&self, value: ValueId, space: StateSpace) -> Option<Provenance> {
        provenance(
            self.origins[value.index()],
            self.offsets[value.index()],
            space,
        )
    }

    /// The roots among which a [`Root::Merge`] chooses: one for each input of a phi, or else the
    /// one for a true condition and the one for a false one. `None` stands for a null pointer.
    pub fn merge_inputs(&self, merge: ValueId) -> &[Option<Root>] {
        self.merge_inputs.get(&merge).map_or(&[], Vec::as_slice)
    }

    /// `roots`, with each merge replaced by those that it chooses between.
    pub fn sources(&self, roots: impl IntoIterator<Item = Root>) -> Vec<Root> {
        let (mut pending, mut sources) = (Vec::from_iter(roots), Vec::new());
        let mut seen = rustc_hash::FxHashSet::default();
        while let Some(root) = pending.pop() {
            match root {
                _ if !seen.insert(root) => {}
                Root::Merge { value, .. } => {
                    pending.extend(self.merge_inputs(value).iter().flatten())
                }
                _ => sources.push(root),
            }
        }
        sources
    }

    fn trace(&self, tracer: &Tracer<'_, '_>, access: &Access<'_>) -> Option<Provenance> {
        let value = tracer.flow.ssa.operand(access.inst, &access.base);
        let traced = match (value, access.space) {
            (Some(value), StateSpace::Generic | StateSpace::Global) => self.of_generic(value),
            (Some(value), space) => self.of_value(value, space),
            (None, space) => direct(tracer, access.inst, &access.base, space),
        };
        let window = Provenance {
            root: Root::SharedWindow,
            offset: None,
            align: 1,
            ambiguous: false,
        };
        if let Some(descriptor) = &access.descriptor {
            let root = descriptor
                .bytes
                .and_then(|bytes| self.of_value(bytes, access.space));
            let array = root
                .map(|traced| traced.root)
                .filter(|root| matches!(root, Root::Variable { .. }));
            return Some(Provenance {
                root: array.unwrap_or(window.root),
                align: access.align.into(),
                ..window
            });
        }
        match access.space {
            StateSpace::Shared => traced.or(Some(window)),
            // Every block of a cluster has as much shared memory as this one.
            StateSpace::SharedCluster => traced
                .filter(|traced| traced.root.space() == StateSpace::Shared)
                .or(Some(window)),
            _ => traced,
        }
    }
}

/// The provenance of a variable that is named in an address.
fn direct(
    tracer: &Tracer<'_, '_>,
    inst: InstId,
    base: &Operand<'_>,
    space: StateSpace,
) -> Option<Provenance> {
    let Origin::Pointer(pointer) = tracer.operand(inst, base) else {
        return None;
    };
    let space = if space == StateSpace::Generic {
        pointer.space
    } else {
        space
    };
    provenance(Origin::Pointer(pointer), Offset::NONE, space)
}

fn provenance(origin: Origin, offset: Offset, space: StateSpace) -> Option<Provenance> {
    let Origin::Pointer(pointer) = origin else {
        return None;
    };
    let exact =
        matches!(pointer.root, Root::Variable { .. }) || pointer.root.space() == StateSpace::Shared;
    let may_leave = offset.addresses & offsets::mark(pointer.root) != 0;
    // These may turn out to be arrays, from which the cold path forgives no straying.
    let may_be_exact = exact || matches!(pointer.root, Root::Argument { .. } | Root::Merge { .. });
    if pointer.space != trace::address_form(space) || (may_be_exact && may_leave) {
        return None;
    }
    Some(Provenance {
        root: pointer.root,
        offset: pointer.offset,
        align: if matches!(pointer.root, Root::Merge { .. }) {
            1
        } else {
            1 << offset.zeros
        },
        ambiguous: !exact && (offset.wide || may_leave),
    })
}
