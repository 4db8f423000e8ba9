//! Gives each integer of a function as a polynomial, on demand.
//!
//! A register is *congruent* to its polynomial: they agree modulo its width. Where the code reads
//! more into the bits (it extends, compares or divides them), the value needs the polynomial to be
//! in the range of the type. So wrap-around is never ignored: it makes the test fail.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::atoms::{Atoms, Definition as Origin, Input, Samples};
use super::facts::{Fact, Needs, Value};
use super::guards::{Comparison, Context};
use super::induction::Reserve;
use super::interval::Interval;
use super::operations::Reciprocal;
use super::poly::{Atom, Poly};
use super::program::{Function, LaunchValue};
use super::ring::{is_signed, wrap};
use super::solver::Solver;
use crate::Param;
use crate::analysis::Analysis;
use crate::flow::{BlockId, Definition, LoopId, ValueId};
use crate::ir::{InstId, Operand, StateSpace, SymbolKind, Type};

/// How many definitions deep one question may lead.
const MAX_DEPTH: u32 = 64;
const MAX_THREADS: u64 = 1024;
const MAX_GRID: [i64; 3] = [i32::MAX as i64, 65535, 65535];
/// An argument, a block's size and a grid's size on each made-up launch. The grid fits an
/// argument exactly on one, and on others is so large that only the kernel's guards hold it back.
const ARGUMENT: Samples = [7, 4099, 5001, 4096, 100, 1500];
const BLOCK: Samples = [4, 32, 256, 32, 256, 16];
const GRID: Samples = [3, 256, 1 << 18, 128, 64, 1 << 18];

/// Where the test runs, and so what it knows.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'s> {
    /// On the host. It knows the launch, whose parameters lie as given.
    Launch(&'s [Param]),
    /// In a thread that enters this loop. It knows its registers.
    Loop(LoopId),
}

/// A varying atom of which there is only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unique {
    Thread(u8),
    Block(u8),
    Lane,
    /// The address of a variable in its own space.
    Symbol(SymbolKind),
    /// The generic address at which a space starts.
    Window(StateSpace),
}

/// The symbolic view of one function.
pub struct Symbolic<'s> {
    pub analysis: &'s Analysis<'s, 's>,
    pub scope: Scope<'s>,
    pub solver: Solver,
    values: FxHashMap<ValueId, Value>,
    depth: u32,
    uniques: FxHashMap<Unique, Poly>,
    symbols: FxHashSet<Atom>,
    /// What makes a polynomial fit a signed type of so many bits, anywhere.
    fitting: FxHashMap<(Poly, u32), Option<Needs>>,
    /// Atoms for polynomials that may wrap, by width and signedness.
    wrapped: FxHashMap<(Poly, u32, bool), Poly>,
    pub(super) contexts: FxHashMap<BlockId, Rc<Context>>,
    pub(super) counters: FxHashMap<LoopId, Value>,
    pub(super) loop_tests: FxHashMap<LoopId, Vec<Comparison>>,
    /// That of the loop that is tested.
    pub(super) reserve: Option<Reserve>,
    pub(super) shared_alignment: Option<u64>,
    /// What the phis of loop headers start as.
    pub(super) starts: FxHashMap<ValueId, Option<Value>>,
    /// Loops whose induction variables are being worked out, and cannot be used yet.
    pub(super) pending: Vec<LoopId>,
    /// The bits that may be set, where an operation says more than the polynomial.
    pub(super) masks: FxHashMap<ValueId, (u64, Needs)>,
    /// By polynomial and width.
    pub(super) reciprocals: FxHashMap<(Poly, u32), Reciprocal>,
}

impl<'s> Symbolic<'s> {
    pub fn new(analysis: &'s Analysis<'s, 's>, scope: Scope<'s>, fuel: usize) -> Self {
        Self {
            analysis,
            scope,
            solver: Solver::new(fuel),
            values: FxHashMap::default(),
            depth: 0,
            uniques: FxHashMap::default(),
            symbols: FxHashSet::default(),
            fitting: FxHashMap::default(),
            wrapped: FxHashMap::default(),
            contexts: FxHashMap::default(),
            counters: FxHashMap::default(),
            loop_tests: FxHashMap::default(),
            starts: FxHashMap::default(),
            pending: Vec::new(),
            reserve: None,
            shared_alignment: None,
            masks: FxHashMap::default(),
            reciprocals: FxHashMap::default(),
        }
    }

    pub fn atoms(&mut self) -> &mut Atoms {
        &mut self.solver.atoms
    }

    /// Whether a block runs before the test does.
    pub fn is_outside(&self, block: BlockId) -> bool {
        matches!(self.scope, Scope::Loop(id) if !self.analysis.flow.loops[id].contains(block))
    }

    /// The width of the register that holds a value.
    pub fn bits(&self, id: ValueId) -> u32 {
        self.analysis.body[self.analysis.flow.ssa[id].register]
            .ty
            .bits
            .min(64)
    }

    pub fn value(&mut self, id: ValueId) -> Value {
        if let Some(value) = self.values.get(&id) {
            return value.clone();
        }
        let value = self.deeper(|this| this.evaluate(id));
        let value = value.filter(|value| self.solver.atoms.is_linear(&value.poly));
        let value = value.unwrap_or_else(|| self.unknown(self.bits(id)));
        self.values.insert(id, value.clone());
        value
    }

    /// Breaks a cycle: until `id` is worked out, what is made from it gets a value that says nothing.
    pub fn suppose_unknown(&mut self, id: ValueId) {
        let value = self.unknown(self.bits(id));
        self.values.insert(id, value);
    }

    /// Whether `atom` is the address of a variable, or of a space.
    pub fn is_symbol(&self, atom: Atom) -> bool {
        self.symbols.contains(&atom)
    }

    /// Whether `atom` is a thread's or a block's index.
    pub fn is_index(&self, atom: Atom) -> bool {
        let mut all = self.uniques.iter();
        !self.is_symbol(atom) && all.any(|(_, own)| own.as_atom() == Some(atom))
    }

    /// Does `work`, unless the question under way has already led too deep.
    pub fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let result = if self.depth <= MAX_DEPTH {
            work(self)
        } else {
            None
        };
        self.depth -= 1;
        result
    }

    fn evaluate(&mut self, id: ValueId) -> Option<Value> {
        let Analysis { flow, body, .. } = self.analysis;
        let register = &body[flow.ssa[id].register];
        if !register.ty.is_integer() || register.lanes > 1 || register.ty.bits > 64 {
            return None;
        } else if self.is_outside(flow.block_of_value(id)) {
            return Some(self.at_entry(id));
        }
        match flow.ssa[id].definition {
            Definition::Entry => None,
            Definition::Phi { .. } => self.phi(id),
            Definition::Instruction {
                inst,
                index,
                previous: None,
            } => self.result(id, inst, index),
            Definition::Instruction { .. } => self.select(id),
        }
    }

    /// A value from before the loop, which is still in its register when the loop is entered.
    pub fn at_entry(&mut self, id: ValueId) -> Value {
        let Analysis { flow, body, .. } = self.analysis;
        let bits = self.bits(id);
        let mut range = Interval::signed(bits);
        let mut origin = flow.ssa.defining(id);
        for _ in 0..MAX_DEPTH {
            let Some(inst) = origin.filter(|&inst| body[inst].operands[0].register().is_some())
            else {
                break;
            };
            match (body[inst].opcode, &body[inst].operands[1..]) {
                ("mov", &[Operand::Int(constant)]) => return wrap(constant, bits).into(),
                ("mov", [source]) => {
                    origin = flow
                        .ssa
                        .operand(inst, source)
                        .and_then(|source| flow.ssa.defining(source));
                    continue;
                }
                ("and", &[_, Operand::Int(mask)]) if wrap(mask, bits) >= 0 => {
                    range = Interval::new(0, wrap(mask, bits))
                }
                _ => {}
            }
            break;
        }
        self.atoms()
            .input(
                Origin::Input(Input::Register(flow.ssa[id].register)),
                range,
                ARGUMENT,
            )
            .into()
    }

    /// The same for a register that several values reach the loop in.
    pub fn register_at_entry(&mut self, id: ValueId) -> Value {
        let (register, bits) = (self.analysis.flow.ssa[id].register, self.bits(id));
        let range = if bits == 1 {
            Interval::new(0, 1)
        } else {
            Interval::signed(bits)
        };
        self.atoms()
            .input(Origin::Input(Input::Register(register)), range, ARGUMENT)
            .into()
    }

    pub fn unknown(&mut self, bits: u32) -> Value {
        self.atoms().data(Interval::signed(bits)).into()
    }

    /// Operand `index` of an instruction, congruent modulo `2^bits`.
    pub fn operand(&mut self, inst: InstId, index: usize, bits: u32) -> Option<Value> {
        let operand = self.analysis.body[inst].operands.get(index)?;
        self.term(inst, operand, bits)
    }

    /// The same for any part of an instruction.
    pub fn term(&mut self, inst: InstId, operand: &Operand<'_>, bits: u32) -> Option<Value> {
        match *operand {
            Operand::Register(register) => {
                let id = self.analysis.flow.ssa.read(inst, register)?;
                (self.bits(id) >= bits).then(|| self.value(id))
            }
            Operand::Int(constant) => Some(wrap(constant, bits).into()),
            _ if matches!(self.scope, Scope::Loop(_)) => None,
            Operand::Special(name) => self.special(name).map(Value::from),
            Operand::Symbol(symbol, offset) => {
                Some((self.unique(Unique::Symbol(symbol.kind)) + offset).into())
            }
            _ => None,
        }
    }

    /// Operand `index` of an instruction, equal to the number that it is as a `ty`.
    pub fn exact_operand(&mut self, inst: InstId, index: usize, ty: Type) -> Option<Value> {
        let value = self.operand(inst, index, ty.bits)?;
        Some(self.read(
            &value,
            ty.bits,
            is_signed(ty),
            self.analysis.flow.cfg.block_of(inst),
        ))
    }

    /// The number that the low `bits` of `value` make, for use in `block`.
    pub fn read(&mut self, value: &Value, bits: u32, signed: bool, block: BlockId) -> Value {
        let range = if signed {
            Interval::signed(bits)
        } else {
            Interval::unsigned(bits)
        };
        if self.atoms().range(&value.poly).within(range) {
            return value.clone();
        } else if let Some(constant) = value.poly.as_constant().filter(|_| bits < 64) {
            let constant = if signed {
                wrap(constant, bits)
            } else {
                constant & ((1 << bits) - 1)
            };
            return value.with(constant.into());
        }
        let value = &self.narrowed(value.clone(), bits);
        let exact = if signed {
            let fitting = self.fits_anywhere(&value.poly, bits).or_else(|| {
                let context = self.context(block);
                (!context.facts.is_empty()).then(|| self.fits(&value.poly, bits, &context.facts))?
            });
            fitting.map(|needs| value.clone().needing(&needs))
        } else {
            let value = self.read(value, bits, true, block);
            self.prove(&value.poly, block)
                .map(|needs| value.needing(&needs))
        };
        exact.unwrap_or_else(|| {
            let key = (value.poly.clone(), bits, signed);
            let atoms = &mut self.solver.atoms;
            if value.poly.is_lost() {
                return atoms.data(range).into();
            } else if bits < 64 && atoms.is_known(&value.poly) {
                let bias = if signed { 1 << (bits - 1) } else { 0 };
                return value.with(
                    atoms.apply(
                        Function::And,
                        [&value.poly + bias, ((1 << bits) - 1).into(), Poly::ZERO],
                    ) - bias,
                );
            }
            value.with(
                self.wrapped
                    .entry(key)
                    .or_insert_with(|| atoms.data(range))
                    .clone(),
            )
        })
    }

    /// What makes `poly` not negative in `block`.
    pub fn prove(&mut self, poly: &Poly, block: BlockId) -> Option<Needs> {
        if self.atoms().is_natural(poly) {
            return Some(Needs::default());
        }
        let context = self.context(block);
        self.solver.prove(poly, &context.facts)
    }

    pub fn fits_anywhere(&mut self, poly: &Poly, bits: u32) -> Option<Needs> {
        let key = (poly.clone(), bits);
        if let Some(needs) = self.fitting.get(&key) {
            return needs.clone();
        }
        let needs = self.fits(poly, bits, &[]);
        self.fitting.insert(key, needs.clone());
        needs
    }

    /// What makes `poly` fit a signed type.
    pub fn fits(&mut self, poly: &Poly, bits: u32, context: &[Fact]) -> Option<Needs> {
        if self.atoms().range(poly).within(Interval::signed(bits)) {
            return Some(Needs::default());
        }
        let limit = 1 << (bits - 1).min(62);
        let below = self.solver.prove(&(-poly + (limit - 1)), context)?;
        Some(below.and(&self.solver.prove(&(poly + limit), context)?))
    }

    pub fn launch_value(&mut self, value: LaunchValue) -> Poly {
        let function = self.analysis.function;
        let (range, samples) = match value {
            LaunchValue::Block(axis) => {
                let declared = |name| function.directive(name).filter(|sizes| !sizes.is_empty());
                if let Some(sizes) = declared("reqntid") {
                    let size = sizes.get(usize::from(axis)).copied().unwrap_or(1);
                    return size.try_into().map_or(Poly::LOST, |size: i64| size.into());
                }
                let most = declared("maxntid")
                    .map(|sizes| sizes.iter().copied().fold(1, u64::saturating_mul));
                (
                    Interval::new(1, most.unwrap_or(MAX_THREADS).clamp(1, MAX_THREADS)),
                    BLOCK,
                )
            }
            LaunchValue::Grid(axis) => (Interval::new(1, MAX_GRID[usize::from(axis)]), GRID),
            LaunchValue::DynamicShared => (Interval::unsigned(31), ARGUMENT),
            LaunchValue::Param {
                bytes,
                signed: false,
                ..
            } => (Interval::unsigned(u32::from(bytes) * 8), ARGUMENT),
            LaunchValue::Param { bytes, .. } => (Interval::signed(u32::from(bytes) * 8), ARGUMENT),
            LaunchValue::Start(_) | LaunchValue::End(_) => (Interval::signed(64), ARGUMENT),
        };
        self.atoms().input(Origin::Launch(value), range, samples)
    }

    /// The result of an instruction that reads only the launch or the thread's place in it.
    pub fn repeated(&mut self, inst: InstId, id: ValueId) -> Option<Value> {
        let (input, bits) = (
            Input::Repeat(inst, self.analysis.flow.ssa[id].register),
            self.bits(id),
        );
        (bits >= 32).then(|| {
            self.atoms()
                .input(Origin::Input(input), Interval::signed(bits), ARGUMENT)
                .into()
        })
    }

    fn special(&mut self, name: &str) -> Option<Poly> {
        Some(match Special::parse(name)? {
            Special::Launch(value) => self.launch_value(value),
            Special::Unique(unique) => self.unique(unique),
        })
    }

    pub fn is_shared(&self, symbol: SymbolKind) -> bool {
        let variable = self
            .analysis
            .module
            .variable(self.analysis.function, symbol);
        variable.is_some_and(|variable| variable.space == StateSpace::Shared)
    }

    pub fn unique(&mut self, unique: Unique) -> Poly {
        if let Some(atom) = self.uniques.get(&unique) {
            return atom.clone();
        }
        let count = match unique {
            Unique::Thread(axis) => Some(self.launch_value(LaunchValue::Block(axis))),
            Unique::Block(axis) => Some(self.launch_value(LaunchValue::Grid(axis))),
            Unique::Lane => Some(32.into()),
            // The upper bits of a shared address hold the block's rank in its cluster.
            Unique::Symbol(symbol) if self.is_shared(symbol) => Some((1 << 30).into()),
            Unique::Symbol(_) | Unique::Window(_) => None,
        };
        let atom = match count {
            Some(count) => self.atoms().up_to(&(count - 1)),
            None => self.atoms().free(Interval::signed(64)),
        };
        self.symbols.extend(
            atom.as_atom()
                .filter(|_| matches!(unique, Unique::Symbol(_) | Unique::Window(_))),
        );
        self.uniques.insert(unique, atom.clone());
        atom
    }
}

/// A special register that never changes in a thread.
pub enum Special {
    Launch(LaunchValue),
    Unique(Unique),
}

impl Special {
    pub fn parse(name: &str) -> Option<Self> {
        let (name, axis) = name.split_once('.').unwrap_or((name, ""));
        let axis = (0..)
            .zip(["x", "y", "z"])
            .find(|known| known.1 == axis)
            .map(|known| known.0);
        Some(match name {
            "%tid" => Self::Unique(Unique::Thread(axis?)),
            "%ctaid" => Self::Unique(Unique::Block(axis?)),
            "%laneid" => Self::Unique(Unique::Lane),
            "%ntid" => Self::Launch(LaunchValue::Block(axis?)),
            "%nctaid" => Self::Launch(LaunchValue::Grid(axis?)),
            "%dynamic_smem_size" => Self::Launch(LaunchValue::DynamicShared),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_not_confused_once_the_atoms_run_out() {
        let ptx =
            ".version 8.0 .target sm_90 .entry k() { .reg .b32 %r<2>, %t, %x; .reg .b64 %data;
            mov.u32 %t, %tid.x; ld.global.u32 %x, [%data];
            mul.hi.s32 %r0, %t, 1717986919; shr.u32 %r1, %x, 31; }";
        let module = crate::ir::parse(ptx).unwrap();
        let analysis = Analysis::new(&module, module.function("k").unwrap()).unwrap();
        let ssa = &analysis.flow.ssa;
        let [product, sign] = ["mul", "shr"].map(|opcode| {
            let instructions = analysis.body.iter();
            let found = instructions.filter(|(_, instruction)| instruction.opcode == opcode);
            found.last().unwrap().0
        });
        let mut symbolic = Symbolic::new(&analysis, Scope::Launch(&[]), 100_000);
        symbolic.value(ssa.reads(product)[0]);
        while !symbolic.unknown(32).poly.is_lost() {}
        let [_, sign] =
            [product, sign].map(|inst| symbolic.value(ssa.results(inst).next().unwrap()));
        assert_eq!(sign.poly.as_constant(), None);
    }
}
