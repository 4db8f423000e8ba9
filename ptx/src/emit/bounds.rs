//! Fetches the bounds of roots, and carries them through joins and calls.

use super::CALL_LABELS;
use super::Writer;
use super::code::emit;
use super::parameters::{EXTRA, hidden_names};
use crate::device::{MAX_BIAS_BYTES, RESERVED_SHARED_BYTES};
use crate::flow::{Definition, ValueId};
use crate::ir::{InstId, Operand, StateSpace, SymbolKind};
use crate::roots::Root;

/// The first byte and the size of an object, as operands.
#[derive(Clone, Debug)]
pub(super) struct Bounds {
    pub base: String,
    pub size: String,
}

/// The width in which addresses of a space are compared.
pub(super) fn address_bits(space: StateSpace) -> u32 {
    if space == StateSpace::Generic { 64 } else { 32 }
}

impl Bounds {
    fn named(stem: &str, number: usize) -> Self {
        Self {
            base: format!("%gs_{stem}base{number}"),
            size: format!("%gs_{stem}size{number}"),
        }
    }

    /// Bounds that every check fails.
    pub fn unknown() -> Self {
        Self {
            base: "0".to_owned(),
            size: "0".to_owned(),
        }
    }
}

impl Writer<'_, '_, '_> {
    /// Whether a root's bounds are kept in registers, and not computed at each use.
    fn is_fetched(&self, root: Root) -> bool {
        match root {
            Root::Variable { .. } | Root::SharedWindow => false,
            Root::Param { offset, .. } => self.layout.bounds(offset).is_none(),
            Root::Argument { .. } | Root::Value(_) | Root::Merge { .. } => true,
        }
    }

    fn registers(&self, stem: &str, root: Root) -> Bounds {
        Bounds::named(stem, self.fetches.number(root).unwrap_or_default())
    }

    pub(super) fn bounds_declarations(&self) -> Vec<String> {
        let mut declarations = Vec::new();
        for &root in self
            .fetches
            .roots
            .iter()
            .filter(|&&root| self.is_fetched(root))
        {
            let stems = if matches!(root, Root::Merge { .. }) {
                &["", "next_"][..]
            } else {
                &[""]
            };
            for Bounds { base, size } in stems.iter().map(|stem| self.registers(stem, root)) {
                declarations.push(format!(
                    ".reg .b{} {base}, {size};",
                    address_bits(root.space())
                ));
            }
        }
        let remembered = self.fetches.remembered.iter();
        declarations.extend(remembered.map(|&root| format!(".reg .pred {};", self.at_start(root))));
        declarations
    }

    /// The base and size that lie `at` this place of the appended parameter.
    pub(super) fn given_bounds(&mut self, at: u32) -> Bounds {
        let [base, size] = [at, at + 8].map(|at| {
            self.code
                .compute(64, "ld.param.u64", format_args!("[{EXTRA}+{at}]"))
        });
        Bounds { base, size }
    }

    /// The bounds of a root that has been fetched, in its own space or the generic one.
    pub(super) fn bounds(&mut self, root: Root, space: StateSpace) -> Bounds {
        let bits = address_bits(root.space());
        let own = match root {
            Root::Variable {
                symbol,
                space: home,
                offset,
                size,
            } => return self.variable_bounds(symbol, home, offset, size, space),
            Root::SharedWindow => {
                let total = self
                    .code
                    .compute(32, "mov.u32", format_args!("%total_smem_size"));
                let size = self.code.compute(
                    32,
                    "add.u32",
                    format_args!("{total}, {RESERVED_SHARED_BYTES}"),
                );
                Bounds {
                    size,
                    ..Bounds::unknown()
                }
            }
            Root::Param { offset, .. } if !self.is_fetched(root) => {
                self.given_bounds(self.layout.bounds(offset).unwrap_or_default())
            }
            _ => self.registers("", root),
        };
        if bits == address_bits(space) {
            return own;
        }
        let Bounds { base, size } = self.widened(own);
        Bounds {
            base: self
                .code
                .compute(64, "cvta.shared.u64", format_args!("{base}")),
            size,
        }
    }

    /// 32-bit bounds as 64-bit operands.
    pub(super) fn widened(&mut self, bounds: Bounds) -> Bounds {
        let mut widen = |operand: String| {
            if operand.starts_with('%') {
                self.code
                    .compute(64, "cvt.u64.u32", format_args!("{operand}"))
            } else {
                operand
            }
        };
        Bounds {
            base: widen(bounds.base),
            size: widen(bounds.size),
        }
    }

    fn variable_bounds(
        &mut self,
        symbol: SymbolKind,
        home: StateSpace,
        offset: u64,
        size: Option<u64>,
        space: StateSpace,
    ) -> Bounds {
        let name = self
            .analysis
            .module
            .variable(self.analysis.function, symbol)
            .map_or("0", |variable| variable.name);
        let mut base = self.code.compute(64, "mov.u64", format_args!("{name}"));
        if offset != 0 {
            base = self
                .code
                .compute(64, "add.s64", format_args!("{base}, {offset}"));
        }
        let generic = space == StateSpace::Generic;
        let conversion = if generic {
            format!("cvta{}.u64", home.modifier())
        } else {
            "cvt.u32.u64".to_owned()
        };
        let base = self
            .code
            .compute(address_bits(space), &conversion, format_args!("{base}"));
        let Some(size) = size else {
            let size = self
                .code
                .compute(32, "mov.u32", format_args!("%dynamic_smem_size"));
            let size = if generic {
                self.code.compute(64, "cvt.u64.u32", format_args!("{size}"))
            } else {
                size
            };
            return Bounds { base, size };
        };
        Bounds {
            base,
            size: size.to_string(),
        }
    }

    /// Fetches the bounds of a root, if that is for this block to do and it has not yet.
    pub(super) fn fetch(&mut self, root: Root) {
        if !self.is_fetched(root)
            || self.fetches.block_of(root) != Some(self.block)
            || !self.fetched.insert(root)
        {
            return;
        }
        let to = self.registers("", root);
        match root {
            Root::Param { offset, index } => {
                let function = self.analysis.function;
                let within = offset - function.param_layout()[index].offset;
                let pointer = self.code.compute(
                    64,
                    "ld.param.u64",
                    format_args!("[{}+{within}]", function.params[index].name),
                );
                self.look_up(&pointer, &to);
            }
            Root::Argument {
                value,
                index,
                offset,
            } => {
                let pointer = self.code.value(value);
                let Some(position) = self
                    .arguments
                    .of(self.subject.id)
                    .iter()
                    .position(|&place| place == (index, offset))
                else {
                    return self.look_up(&pointer, &to);
                };
                let [base, size] = hidden_names(position);
                self.assign(&to, &Bounds { base, size }, 64);
                let passed = self.code.predicate();
                emit!(self.code, "setp.ne.u64 {passed}, {}, 0;", to.base);
                self.look_up_unless(&passed, &pointer, &to);
            }
            Root::Value(value) => {
                let pointer = self.code.value(value);
                match self.alloca_size(value) {
                    Some(size) => {
                        let base =
                            self.code
                                .compute(64, "cvta.local.u64", format_args!("{pointer}"));
                        self.assign(&to, &Bounds { base, size }, 64);
                    }
                    None if self.fetches.remembered.contains(&root) => {
                        self.look_up_again(root, &pointer, &to)
                    }
                    None => self.look_up(&pointer, &to),
                }
            }
            Root::Variable { .. } | Root::SharedWindow | Root::Merge { .. } => {}
        }
    }

    /// The bytes that were asked for, if `value` comes from an `alloca`.
    fn alloca_size(&mut self, value: ValueId) -> Option<String> {
        let ssa = &self.analysis.flow.ssa;
        let inst = ssa.defining(value)?;
        let instruction = &self.analysis.body[inst];
        let size = instruction
            .operands
            .get(1)
            .filter(|_| instruction.opcode == "alloca")?;
        match ssa.operand(inst, size) {
            Some(size) => Some(self.code.value(size)),
            None => size.int().map(|bytes| bytes.to_string()),
        }
    }

    /// The predicate that tells that a remembered root's bounds were looked up at their first byte.
    fn at_start(&self, root: Root) -> String {
        format!(
            "%gs_at_start{}",
            self.fetches.number(root).unwrap_or_default()
        )
    }

    /// Keeps the bounds of the loop's last turn where a lookup would give no wider ones. At an
    /// object's start and near its end it may, as the pointer can be meant for a neighbour.
    fn look_up_again(&mut self, root: Root, pointer: &str, to: &Bounds) {
        let (Bounds { base, size }, at_start) = (to, self.at_start(root));
        let code = &mut self.code;
        let distance = code.compute(64, "sub.s64", format_args!("{pointer}, {base}"));
        let reach = code.compute(64, "add.s64", format_args!("{distance}, {MAX_BIAS_BYTES}"));
        let (same, first, known) = (code.predicate(), code.predicate(), code.label("known"));
        emit!(code, "setp.gt.s64 {same}, {distance}, 0;");
        emit!(code, "setp.lt.and.u64 {same}, {reach}, {size}, {same};");
        emit!(code, "setp.eq.and.u64 {first}, {distance}, 0, {at_start};");
        emit!(code, "setp.ne.and.u64 {first}, {size}, 0, {first};");
        emit!(code, "or.pred {same}, {same}, {first};");
        if self.library.has_shared_lists() {
            // The last ones may be those of all shared memory.
            emit!(code, "isspacep.shared {first}, {pointer};");
            emit!(code, "@{first} mov.pred {same}, 0;");
        }
        emit!(code, "@{same} bra {known};");
        self.look_up(pointer, to);
        emit!(self.code, "setp.eq.u64 {at_start}, {pointer}, {base};");
        self.code.place(&known);
    }

    fn look_up_unless(&mut self, known: &str, pointer: &str, to: &Bounds) {
        let label = self.code.label("known");
        emit!(self.code, "@{known} bra {label};");
        self.look_up(pointer, to);
        self.code.place(&label);
    }

    /// Starts the function with no bounds remembered.
    pub(super) fn forget_bounds(&mut self) {
        for &root in &self.fetches.remembered {
            self.assign(&self.registers("", root), &Bounds::unknown(), 64);
            let at_start = self.at_start(root);
            emit!(self.code, "mov.pred {at_start}, 0;");
        }
    }

    fn look_up(&mut self, pointer: &str, to: &Bounds) {
        self.uses_table = true;
        let [before, after] = CALL_LABELS.map(|stem| self.code.label(stem) + ":");
        self.library.lookup(
            &mut self.code.text,
            pointer,
            &to.base,
            &to.size,
            [&before, &after],
        );
    }

    /// Empties the bounds of a root whose heap object has been freed since they were fetched.
    pub(super) fn refresh(&mut self, root: Root) {
        if !self.subject.after_free[self.block.index()]
            || !self.is_fetched(root)
            || root.space() != StateSpace::Generic
        {
            return;
        }
        let old = self.registers("", root);
        let new = Bounds {
            base: self.code.register(64),
            size: self.code.register(64),
        };
        self.look_up(&old.base, &new);
        let live = self.code.predicate();
        emit!(self.code, "setp.ne.u64 {live}, {}, 0;", new.size);
        emit!(self.code, "@!{live} mov.b64 {}, {};", old.base, new.base);
        emit!(self.code, "@!{live} mov.b64 {}, 0;", old.size);
    }

    fn assign(&mut self, to: &Bounds, from: &Bounds, bits: u32) {
        emit!(self.code, "mov.b{bits} {}, {};", to.base, from.base);
        emit!(self.code, "mov.b{bits} {}, {};", to.size, from.size);
    }

    /// The root that `value` is, if it is a merge whose bounds are needed.
    fn merge(&self, value: ValueId) -> Option<Root> {
        let candidates =
            [StateSpace::Generic, StateSpace::Shared].map(|space| Root::Merge { value, space });
        candidates
            .into_iter()
            .find(|&root| self.fetches.number(root).is_some())
    }

    /// The needed merge that an instruction defines.
    pub(super) fn merge_at(&self, inst: InstId) -> Option<Root> {
        self.merge(self.analysis.flow.ssa.results(inst).next()?)
    }

    fn input_bounds(&mut self, merge: Root, position: usize) -> Bounds {
        let input = merge
            .value()
            .and_then(|value| self.analysis.roots.merge_inputs(value)[position]);
        match input
            .filter(|input| merge.space() == StateSpace::Generic || input.space() == merge.space())
        {
            Some(input) => {
                self.fetch(input);
                self.bounds(input, merge.space())
            }
            None => Bounds::unknown(),
        }
    }

    /// Lets bounds follow a pointer through a `selp` or a guarded definition.
    pub(super) fn follow_choice(&mut self, inst: InstId) {
        let instruction = &self.analysis.body[inst];
        for merge in self
            .analysis
            .flow
            .ssa
            .results(inst)
            .filter_map(|value| self.merge(value))
            .collect::<Vec<_>>()
        {
            let (condition, negated) = match (instruction.guard, instruction.operands.last()) {
                (Some(guard), _) => (guard.register, guard.negated),
                (None, Some(&Operand::Register(condition))) => (condition, false),
                _ => continue,
            };
            let [yes, no] =
                [negated, !negated].map(|second| self.input_bounds(merge, usize::from(second)));
            let (to, bits, condition) = (
                self.registers("", merge),
                address_bits(merge.space()),
                self.names.register(condition),
            );
            emit!(
                self.code,
                "selp.b{bits} {}, {}, {}, {condition};",
                to.base,
                yes.base,
                no.base
            );
            emit!(
                self.code,
                "selp.b{bits} {}, {}, {}, {condition};",
                to.size,
                yes.size,
                no.size
            );
        }
    }

    /// Takes over the bounds that the edge into this block brought.
    pub(super) fn enter_block(&mut self) {
        let phis = self.analysis.flow.ssa.phis(self.block);
        self.code.defined(phis.iter().copied());
        for &phi in phis {
            if let Some(merge) = self.merge(phi) {
                self.assign(
                    &self.registers("", merge),
                    &self.registers("next_", merge),
                    address_bits(merge.space()),
                );
            }
        }
    }

    /// Fetches what later blocks need, and readies the bounds of their phis.
    pub(super) fn leave_block(&mut self) {
        let flow = &self.analysis.flow;
        for &root in self.fetches.in_block(self.block) {
            self.fetch(root);
        }
        for &phi in flow.cfg[self.block]
            .successors
            .iter()
            .flat_map(|&next| flow.ssa.phis(next))
        {
            if let (Some(merge), Definition::Phi { inputs, .. }) =
                (self.merge(phi), &flow.ssa[phi].definition)
                && let Some(position) = inputs.iter().position(|&(from, _)| from == self.block)
            {
                let from = self.input_bounds(merge, position);
                self.assign(
                    &self.registers("next_", merge),
                    &from,
                    address_bits(merge.space()),
                );
            }
        }
    }

    /// The operands that a call gains.
    pub(super) fn hidden_arguments(&mut self, call: InstId) -> Vec<String> {
        let mut operands = Vec::new();
        for passed in self.arguments.passed(self.analysis, call) {
            let Bounds { base, size } = match passed.filter(|_| self.passes_bounds) {
                Some(root) => {
                    self.fetch(root);
                    self.refresh(root);
                    self.bounds(root, StateSpace::Generic)
                }
                None => Bounds::unknown(),
            };
            operands.extend([base, size]);
        }
        operands
    }
}
