//! Follows pointers through a function, and decides what becomes of them at joins.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Root;
use crate::Param;
use crate::device::frames::Frame;
use crate::flow::{Definition, Flow, ValueId};
use crate::ir::{Body, Function, Module, Operand, StateSpace};

/// Rounds of guessing that loops keep their roots, before every loop is taken to change them.
const OPTIMISTIC_ROUNDS: usize = 8;

/// What an integer is known to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// Undefined or zero, which agrees with any root.
    Null,
    /// Not computed from a root.
    Number,
    /// A root plus an offset.
    Pointer(Pointer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pointer {
    pub root: Root,
    /// The space that the value is an address in.
    pub space: StateSpace,
    pub offset: Option<i64>,
    /// It is surely a pointer, and not just 64 bits from somewhere.
    pub sure: bool,
}

impl Origin {
    pub fn root(self) -> Option<Root> {
        self.pointer().map(|pointer| pointer.root)
    }

    pub fn pointer(self) -> Option<Pointer> {
        match self {
            Self::Pointer(pointer) => Some(pointer),
            _ => None,
        }
    }

    pub fn start(root: Root, sure: bool) -> Self {
        Self::Pointer(Pointer {
            root,
            space: root.space(),
            offset: Some(0),
            sure,
        })
    }
}

impl Pointer {
    pub fn moved(self, by: Option<i64>) -> Origin {
        let offset = self
            .offset
            .zip(by)
            .and_then(|(offset, by)| offset.checked_add(by));
        Origin::Pointer(Self { offset, ..self })
    }
}

/// Spaces whose addresses are interchangeable share one form.
pub(super) fn address_form(space: StateSpace) -> StateSpace {
    match space {
        StateSpace::Global => StateSpace::Generic,
        StateSpace::SharedCluster => StateSpace::Shared,
        other => other,
    }
}

pub(super) struct Tracer<'t, 'a> {
    pub module: &'t Module<'a>,
    pub function: &'t Function<'a>,
    pub body: &'t Body<'a>,
    pub flow: &'t Flow,
    pub layout: Vec<Param>,
    pub frame: Frame,
    pub origins: Vec<Origin>,
    /// Phis whose root differs on an edge that closes a cycle, and what arrived there.
    changing: FxHashMap<ValueId, SmallVec<[Origin; 2]>>,
}

impl<'t, 'a> Tracer<'t, 'a> {
    pub fn run(
        module: &'t Module<'a>,
        function: &'t Function<'a>,
        body: &'t Body<'a>,
        flow: &'t Flow,
    ) -> Self {
        let layout = function.param_layout();
        let mut tracer = Self {
            module,
            function,
            body,
            flow,
            layout,
            frame: Frame::new(body),
            origins: Vec::new(),
            changing: FxHashMap::default(),
        };
        for round in 1.. {
            let guesses = tracer.pass();
            let mut settled = true;
            for &phi in &guesses {
                let guess = tracer.origins[phi.index()];
                let inputs = flow.ssa[phi]
                    .merges()
                    .map(|input| tracer.origins[input.index()]);
                let surprises: SmallVec<[Origin; 2]> = inputs
                    .filter(|&input| !tracer.covers(phi, guess, input))
                    .collect();
                if !surprises.is_empty() {
                    settled = false;
                    tracer.changing.entry(phi).or_default().extend(surprises);
                }
            }
            if settled || round > OPTIMISTIC_ROUNDS {
                break;
            }
            if round == OPTIMISTIC_ROUNDS {
                for phi in guesses {
                    let unknown = [Origin::Number, Origin::start(Root::Value(phi), false)];
                    tracer.changing.insert(phi, unknown.into());
                }
            }
        }
        tracer
    }

    /// Traces every value once. Gives the phis that had inputs not yet traced.
    fn pass(&mut self) -> Vec<ValueId> {
        let Flow { cfg, ssa, .. } = self.flow;
        self.origins = vec![Origin::Null; ssa.values.len()];
        for register in self
            .function
            .params
            .iter()
            .filter_map(|param| param.register)
        {
            let value = ValueId(register.0);
            self.origins[value.index()] = self.opaque(value);
        }
        let mut guesses = Vec::new();
        let mut done = FxHashSet::default();
        for &block in &cfg.order {
            let closes_cycle = cfg[block]
                .predecessors
                .iter()
                .any(|from| !done.contains(from));
            for &phi in ssa
                .phis(block)
                .iter()
                .filter(|&&phi| self.bits(phi) >= 32)
                .collect::<Vec<_>>()
            {
                let mut inputs: SmallVec<[Origin; 4]> = ssa[phi]
                    .merges()
                    .map(|input| self.origins[input.index()])
                    .collect();
                inputs.extend(self.changing.get(&phi).into_iter().flatten().copied());
                self.origins[phi.index()] = match self.merge(phi, &inputs) {
                    Origin::Pointer(pointer)
                        if closes_cycle && pointer.root != Root::Value(phi) =>
                    {
                        pointer.moved(None)
                    }
                    origin => origin,
                };
                guesses.extend(closes_cycle.then_some(phi));
            }
            for value in cfg[block].instructions().flat_map(|inst| ssa.results(inst)) {
                self.origins[value.index()] = match self.choices(value) {
                    _ if self.bits(value) < 32 => Origin::Number,
                    Some(choices) => self.merge(value, &choices),
                    None => self.result(value),
                };
            }
            done.insert(block);
        }
        guesses
    }

    /// Whether what was assumed of a phi allows for one of its inputs.
    fn covers(&self, phi: ValueId, guess: Origin, input: Origin) -> bool {
        match (guess, input) {
            (_, Origin::Null) | (Origin::Number, Origin::Number) => true,
            (Origin::Pointer(guess), _) if guess.root == Root::Value(phi) => true,
            (Origin::Pointer(guess), Origin::Pointer(input)) => {
                guess.space == input.space
                    && (guess.root == input.root || guess.root.value() == Some(phi))
            }
            (Origin::Number, Origin::Pointer(_)) => {
                self.bits(phi) != 64 || self.changing.get(&phi).is_some_and(|seen| seen.len() > 1)
            }
            _ => false,
        }
    }

    /// The width of a value, or zero if it cannot be an address.
    pub fn bits(&self, value: ValueId) -> u32 {
        let register = &self.body[self.flow.ssa[value].register];
        if register.ty.is_integer() && register.lanes == 1 && register.ty.bits <= 64 {
            register.ty.bits
        } else {
            0
        }
    }

    /// A value about which nothing is known: perhaps a pointer, if it is wide enough.
    pub fn opaque(&self, value: ValueId) -> Origin {
        if self.bits(value) == 64 {
            Origin::start(Root::Value(value), false)
        } else {
            Origin::Number
        }
    }

    /// What a `selp` or a guarded definition chooses between.
    fn choices(&self, value: ValueId) -> Option<[Origin; 2]> {
        let Definition::Instruction { inst, previous, .. } = self.flow.ssa[value].definition else {
            return None;
        };
        match (
            previous,
            self.body[inst].opcode,
            &self.body[inst].operands[..],
        ) {
            (Some(previous), ..) => Some([self.result(value), self.origins[previous.index()]]),
            (None, "selp", [_, yes, no, Operand::Register(_)]) => {
                Some([yes, no].map(|choice| self.operand(inst, choice)))
            }
            _ => None,
        }
    }

    /// The roots that each [`Root::Merge`] chooses between.
    pub fn merge_inputs(&self) -> FxHashMap<ValueId, Vec<Option<Root>>> {
        let values = (0..self.origins.len()).map(ValueId::new);
        let merges = values.filter(|&own| {
            let root = self.origins[own.index()].root();
            matches!(root, Some(Root::Merge { value, .. }) if value == own)
        });
        let inputs = |merge| match self.choices(merge) {
            Some(choices) => choices.map(Origin::root).to_vec(),
            None => self.flow.ssa[merge]
                .merges()
                .map(|input| self.origins[input.index()].root())
                .collect(),
        };
        merges.map(|merge| (merge, inputs(merge))).collect()
    }

    fn merge(&self, value: ValueId, inputs: &[Origin]) -> Origin {
        let pointers: SmallVec<[Pointer; 4]> =
            inputs.iter().filter_map(|input| input.pointer()).collect();
        let has_number = inputs.contains(&Origin::Number);
        let Some(&first) = pointers.first() else {
            return if has_number {
                Origin::Number
            } else {
                Origin::Null
            };
        };
        let same_space = pointers.iter().all(|pointer| pointer.space == first.space);
        let own = if same_space && first.space == StateSpace::Generic {
            self.opaque(value)
        } else {
            Origin::Number
        };
        if has_number
            || !same_space
            || pointers
                .iter()
                .any(|pointer| pointer.root == Root::Value(value))
        {
            return own;
        }
        let sure = pointers.iter().all(|pointer| pointer.sure);
        if pointers.iter().all(|pointer| pointer.root == first.root)
            && self.is_available(first.root, value)
        {
            let fixed = pointers.len() == inputs.len()
                && pointers
                    .iter()
                    .all(|pointer| pointer.offset == first.offset);
            return Origin::Pointer(Pointer {
                offset: first.offset.filter(|_| fixed),
                sure,
                ..first
            });
        }
        // Looking the choice up is as exact as looking up its inputs, and spares those not taken.
        let unmoved = pointers.iter().all(|pointer| {
            pointer.offset == Some(0)
                && !matches!(pointer.root, Root::Variable { .. } | Root::Merge { .. })
        });
        if unmoved
            && pointers
                .iter()
                .any(|pointer| matches!(pointer.root, Root::Value(_)))
        {
            return own
                .pointer()
                .map_or(own, |own| Origin::Pointer(Pointer { sure, ..own }));
        }
        let space = if first.space == StateSpace::Shared {
            first.space
        } else {
            StateSpace::Generic
        };
        Origin::Pointer(Pointer {
            root: Root::Merge { value, space },
            space: first.space,
            offset: None,
            sure,
        })
    }

    /// Whether the bounds of `root` exist, and are the right ones, wherever `value` is defined.
    fn is_available(&self, root: Root, value: ValueId) -> bool {
        let Some(origin) = root.value() else {
            return true;
        };
        let (above, below) = (
            self.flow.block_of_value(origin),
            self.flow.block_of_value(value),
        );
        let is_phi = matches!(self.flow.ssa[value].definition, Definition::Phi { .. });
        self.flow.dominators.dominates(above, below) && !(is_phi && above == below)
    }
}
