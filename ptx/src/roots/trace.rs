//! Follows pointers through arithmetic, conversions and joins.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Root;
use crate::Param;
use crate::device::frames::Frame;
use crate::flow::{Definition, Flow, ValueId};
use crate::syntax::{
    Body, Function, InstId, Linkage, Module, Operand, StateSpace, Symbol, SymbolKind,
};

/// Rounds of guessing that loops keep their roots, before every loop is taken to change them.
const OPTIMISTIC_ROUNDS: usize = 8;
/// The coarsest alignment that masking a pointer is taken for. Wider masks pick bits apart.
const MAX_ALIGNMENT: i64 = 1 << 16;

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

    fn start(root: Root, sure: bool) -> Self {
        Self::Pointer(Pointer {
            root,
            space: root.space(),
            offset: Some(0),
            sure,
        })
    }
}

impl Pointer {
    fn moved(self, by: Option<i64>) -> Origin {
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
    module: &'t Module<'a>,
    function: &'t Function<'a>,
    pub body: &'t Body<'a>,
    pub flow: &'t Flow,
    layout: Vec<Param>,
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
    fn opaque(&self, value: ValueId) -> Origin {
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
        let merges = values.filter(|&own| matches!(self.origins[own.index()].root(), Some(Root::Merge { value, .. }) if value == own));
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

    pub fn operand(&self, inst: InstId, operand: &Operand<'_>) -> Origin {
        match *operand {
            Operand::Register(register) => self
                .flow
                .ssa
                .read(inst, register)
                .map_or(Origin::Null, |value| self.origins[value.index()]),
            Operand::Symbol(symbol, offset) => self
                .symbol(symbol)
                .map_or(Origin::Number, |pointer| pointer.moved(Some(offset))),
            Operand::Int(0) => Origin::Null,
            _ => Origin::Number,
        }
    }

    fn symbol(&self, symbol: Symbol<'_>) -> Option<Pointer> {
        let variable = self.module.variable(self.function, symbol.kind)?;
        let dynamic = variable.space == StateSpace::Shared && variable.linkage == Linkage::Extern;
        let size = variable.size.filter(|&size| size != 0 || !dynamic);
        let sized = size.is_some_and(|size| {
            size < 1 << 62 && (size < 1 << 31 || variable.space == StateSpace::Global)
        });
        // A device function's parameter moves to its stack when its address is taken.
        let stays = variable.space != StateSpace::Param
            || (self.function.is_kernel && matches!(symbol.kind, SymbolKind::Param(_)));
        let known = (sized && variable.linkage != Linkage::Common) || (dynamic && size.is_none());
        let root = Root::Variable {
            symbol: symbol.kind,
            space: variable.space,
            offset: 0,
            size,
        };
        Origin::start(root, true)
            .pointer()
            .filter(|_| known && stays && !variable.nested)
    }

    /// The origin of what an instruction computes, were it not guarded.
    fn result(&self, value: ValueId) -> Origin {
        let Definition::Instruction { inst, index, .. } = self.flow.ssa[value].definition else {
            return self.opaque(value);
        };
        let instruction = &self.body[inst];
        let origin = |operand| self.operand(inst, operand);
        let integer = instruction.types().all(|ty| ty.is_integer());
        if let Some(array) = self.local_array(value, inst) {
            return Origin::Pointer(array);
        }
        match (instruction.opcode, &instruction.operands[..]) {
            ("ld" | "ldu", _) if instruction.ty().is_some_and(|ty| ty.bits < 64) => Origin::Number,
            ("ld", [to, Operand::Address(base, offset), ..])
                if instruction.space() == StateSpace::Param =>
            {
                let whole = self.bits(value) == 64;
                let offset = offset.wrapping_add(8 * index as i64);
                let plain = whole
                    && to
                        .elements()
                        .iter()
                        .all(|element| element.register().is_some());
                plain
                    .then(|| self.parameter(value, inst, base, offset))
                    .flatten()
                    .unwrap_or(self.opaque(value))
            }
            (_, [Operand::Vector(_), ..]) | ("mov", [_, Operand::Vector(_)]) => self.opaque(value),
            ("mov", [_, Operand::Symbol(..) | Operand::Special(_)])
                if origin(&instruction.operands[1]) == Origin::Number =>
            {
                self.opaque(value)
            }
            ("mov", [_, from]) => origin(from),
            ("cvta", [_, from]) => self.converted(value, inst, from),
            ("cvt", [_, from]) => match origin(from) {
                Origin::Pointer(pointer)
                    if integer
                        && instruction.types().all(|ty| ty.bits >= 32)
                        && pointer.space != StateSpace::Generic =>
                {
                    origin(from)
                }
                _ => Origin::Number,
            },
            ("add", [_, a, b]) if integer => {
                self.sum(value, [(origin(a), b.int()), (origin(b), a.int())])
            }
            ("mad", [_, _, _, addend]) if integer && !instruction.has("hi") => {
                self.sum(value, [(origin(addend), None), (Origin::Number, None)])
            }
            ("sub", [_, a, b]) if integer => match (origin(a), origin(b)) {
                (_, Origin::Pointer(subtracted)) if subtracted.sure => Origin::Number,
                (Origin::Pointer(pointer), Origin::Pointer(_))
                    if !pointer.sure || pointer.space == StateSpace::Generic =>
                {
                    self.opaque(value)
                }
                (Origin::Pointer(pointer), _) => pointer.moved(b.int().and_then(i64::checked_neg)),
                _ => Origin::Number,
            },
            ("and" | "or" | "xor", [_, a, b]) => {
                self.masked(value, instruction.opcode, [(origin(a), b), (origin(b), a)])
            }
            ("mul" | "shl" | "shr" | "div" | "rem" | "neg" | "not" | "abs" | "bfe", _) => {
                Origin::Number
            }
            ("min" | "max", [_, a, b]) if origin(a).root().or(origin(b).root()).is_none() => {
                Origin::Number
            }

            _ => self.opaque(value),
        }
    }

    /// The start of an array of the frame, or of an `alloca`.
    fn local_array(&self, value: ValueId, inst: InstId) -> Option<Pointer> {
        let instruction = &self.body[inst];
        if instruction.opcode == "alloca" && instruction.guard.is_none() {
            let own = self.opaque(value).pointer()?;
            return Some(Pointer {
                space: StateSpace::Local,
                sure: true,
                ..own
            });
        }
        let array = self.frame.array_at(inst)?;
        let depot = self.operand(inst, &instruction.operands[1]).pointer()?;
        let Root::Variable { symbol, space, .. } = depot.root else {
            return None;
        };
        let root = Root::Variable {
            symbol,
            space,
            offset: array.offset,
            size: Some(array.size),
        };
        Some(Pointer { root, ..depot })
    }

    /// Eight bytes read from the function's own parameters at a fixed place.
    fn parameter(
        &self,
        value: ValueId,
        inst: InstId,
        base: &Operand<'_>,
        offset: i64,
    ) -> Option<Origin> {
        let (symbol, offset) = match (base, self.operand(inst, base).pointer()) {
            (Operand::Symbol(symbol, _), _) => (symbol.kind, offset),
            (
                _,
                Some(Pointer {
                    root: Root::Variable { symbol, .. },
                    offset: Some(start),
                    ..
                }),
            ) => (symbol, start.checked_add(offset)?),
            _ => return None,
        };
        let SymbolKind::Param(index) = symbol else {
            return None;
        };
        if !self.function.is_kernel {
            return self.flow.ssa.defining(value).map(|_| {
                Origin::start(
                    Root::Argument {
                        value,
                        index,
                        offset,
                    },
                    false,
                )
            });
        }
        let param = self.layout[index];
        let within = u32::try_from(offset)
            .ok()
            .filter(|within| within % 8 == 0 && within.saturating_add(8) <= param.size)?;
        let root = Root::Param {
            offset: param.offset.checked_add(within)?,
            index,
        };
        Some(Origin::start(root, self.function.params[index].is_pointer))
    }

    fn converted(&self, value: ValueId, inst: InstId, from: &Operand<'_>) -> Origin {
        let instruction = &self.body[inst];
        let named = address_form(instruction.space());
        let (source, target) = if instruction.has("to") {
            (StateSpace::Generic, named)
        } else {
            (named, StateSpace::Generic)
        };
        match (self.operand(inst, from), self.opaque(value)) {
            (Origin::Pointer(pointer), _)
                if pointer.space == source && [source, target].contains(&pointer.root.space()) =>
            {
                Origin::Pointer(Pointer {
                    space: target,
                    sure: true,
                    ..pointer
                })
            }
            (_, Origin::Pointer(own)) if target == StateSpace::Generic => {
                Origin::Pointer(Pointer { sure: true, ..own })
            }
            _ => Origin::Number,
        }
    }

    /// The sum of two terms, each given with the other's value if that is constant.
    fn sum(&self, value: ValueId, terms: [(Origin, Option<i64>); 2]) -> Origin {
        match terms.map(|(origin, other)| (origin.pointer(), other)) {
            [(None, _), (None, _)] => Origin::Number,
            [(Some(pointer), by), (None, _)] | [(None, _), (Some(pointer), by)] => {
                pointer.moved(by)
            }
            [(Some(a), _), (Some(b), _)] if a.sure != b.sure => {
                (if a.sure { a } else { b }).moved(None)
            }
            [(Some(a), _), (Some(b), _)]
                if a.space == StateSpace::Generic && b.space == a.space =>
            {
                self.opaque(value)
            }
            _ => Origin::Number,
        }
    }

    /// A bitwise operation. Aligning keeps a root, and so does swizzling in shared memory. Anything
    /// else may pack or unpack a pointer.
    fn masked(&self, value: ValueId, opcode: &str, terms: [(Origin, &Operand<'_>); 2]) -> Origin {
        let (pointer, other) = match terms.map(|(origin, other)| (origin.pointer(), other)) {
            [(Some(pointer), other), (None, _)] | [(None, _), (Some(pointer), other)] => {
                (pointer, other.int())
            }
            [(None, _), (None, _)] => return Origin::Number,
            _ => return self.opaque(value),
        };
        let signed = |mask: i64| {
            if self.bits(value) == 32 {
                (mask << 32) >> 32
            } else {
                mask
            }
        };
        match (opcode, other.map(signed)) {
            ("and", Some(mask)) if (-MAX_ALIGNMENT..0).contains(&mask) => pointer.moved(None),
            ("and", Some(mask)) if (0..=i64::from(u32::MAX)).contains(&mask) => Origin::Number,
            ("or" | "xor", Some(bits)) if (0..MAX_ALIGNMENT).contains(&bits) => pointer.moved(None),
            ("or" | "xor", None) if pointer.space == StateSpace::Shared => pointer.moved(None),
            _ if pointer.space == StateSpace::Generic => self.opaque(value),
            _ => Origin::Number,
        }
    }
}
