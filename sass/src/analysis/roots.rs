//! Traces each address to its roots: the parameters and variables that are added into it.
//!
//! Machine code has no types, so any eight bytes whose low and high word both reach an address
//! count. At launch the host sees which of them point into an object.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::transfer::{self, Inputs};
use super::{Array, Blocks, Known, RootSet, Source, Value, limit_passes, swaps};
use crate::Refusal;
use crate::cubin::{ADDRESS_BANK, Kernel, Link, Variable};
use crate::isa::encode::{reg, ureg};
use crate::isa::{
    Access, Flow, Instruction, Operand, Predicate, Register, RegisterSet, STACK_POINTER, URZ, op,
};

/// The registers in which a function may give its result.
const RESULT_REGISTERS: std::ops::Range<u8> = 4..16;
/// The most values in the states of all blocks together.
const MAX_VALUES: usize = 1 << 22;

/// Something that a pointer may come from, and whose object the host knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Root {
    /// Eight bytes of the parameters, at this offset.
    Param(u32),
    /// A variable of the module.
    Variable(Variable),
}

/// The values of an access's registers.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub access: Access,
    pub low: Value,
    pub high: Value,
    pub uniform: Value,
    pub stack_pointer: Known,
}

impl Address {
    /// How far the stack pointer is from the top of the stack, if that is fixed.
    pub fn stack_depth(&self) -> Option<i32> {
        match self.stack_pointer {
            Known::Stack(depth) => Some(depth),
            _ => None,
        }
    }
}

/// What the analysis finds.
#[derive(Debug, Default)]
pub struct Addresses {
    pub roots: Vec<Root>,
    /// By instruction, for those that can run.
    pub accesses: BTreeMap<usize, SmallVec<[Address; 2]>>,
    /// Where variables start in shared memory.
    pub shared_arrays: BTreeSet<u32>,
    /// The calls to addresses that can run.
    pub absolute_calls: Vec<usize>,
    /// How many instructions go to memory in a way that cannot be checked.
    pub uncheckable: u32,
    /// By instruction, the entry of [`ADDRESS_BANK`] that it reads. None if that could be any.
    pub bank_reads: BTreeMap<usize, Option<u32>>,
}

#[derive(Clone, Debug, PartialEq)]
struct State {
    /// The uniform registers, then the general ones. None until written.
    registers: Vec<Option<Value>>,
    /// What a guarded instruction wrote, for as long as its guard stays as it is.
    guarded: Vec<(Register, Predicate, Value)>,
    /// Words on the stack, and whether each is a spilled register, which no pointer reaches.
    stack: BTreeMap<i32, (Value, bool)>,
}

fn slot(register: Register) -> Option<usize> {
    match register {
        Register::Uniform(number) => register.index().map(|_| number.into()),
        Register::General(number) => register
            .index()
            .map(|_| usize::from(URZ) + usize::from(number)),
        _ => None,
    }
}

impl State {
    fn read(&self, register: Register, guard: Predicate) -> Value {
        let Some(slot) = slot(register) else {
            return Value::constant(0);
        };
        let guarded = self
            .guarded
            .iter()
            .find(|entry| (entry.0, entry.1) == (register, guard));
        guarded
            .map(|entry| entry.2)
            .or(self.registers.get(slot).copied().flatten())
            .unwrap_or(Value::UNKNOWN)
    }

    /// `guard` is None for a condition that is not tracked.
    fn write(&mut self, register: Register, guard: Option<Predicate>, value: Value) {
        let Some(own) = slot(register).and_then(|slot| self.registers.get_mut(slot)) else {
            return;
        };
        let otherwise = self
            .guarded
            .iter()
            .find(|entry| entry.0 == register && Some(!entry.1) == guard)
            .copied();
        let old = otherwise
            .map(|entry| entry.2)
            .or(*own)
            .filter(|_| guard != Some(Predicate::TRUE));
        *own = Some(old.map_or(value, |old| old.or(value)));
        self.guarded.retain(|entry| entry.0 != register);
        if let Some(guard) = guard.filter(|&guard| guard != Predicate::TRUE) {
            self.guarded
                .extend(otherwise.into_iter().chain([(register, guard, value)]));
        }
    }

    fn swap(&mut self, a: Register, b: Register) {
        for (register, value) in [
            (a, self.read(b, Predicate::TRUE)),
            (b, self.read(a, Predicate::TRUE)),
        ] {
            self.write(register, Some(Predicate::TRUE), value);
        }
    }

    /// Takes in the state of another path, and tells whether that changed it.
    fn merge(&mut self, other: &Self) -> bool {
        let mut changed = false;
        let mut widen = |own: &mut Value, other: Value| {
            let merged = own.or(other);
            changed |= std::mem::replace(own, merged) != merged;
        };
        let counts = (self.guarded.len(), self.stack.len());
        self.guarded.retain_mut(|(register, guard, value)| {
            let is_shared = other
                .guarded
                .iter()
                .any(|entry| (entry.0, entry.1) == (*register, *guard));
            widen(
                value,
                if is_shared {
                    other.read(*register, *guard)
                } else {
                    *value
                },
            );
            is_shared
        });
        self.stack.retain(|offset, (value, is_spill)| {
            let same = other.stack.get(offset).filter(|same| same.1 == *is_spill);
            same.map(|same| widen(value, same.0)).is_some()
        });
        let mut defined = false;
        for (own, &other) in self.registers.iter_mut().zip(&other.registers) {
            match (own, other) {
                (Some(own), Some(other)) => widen(own, other),
                (own @ None, Some(_)) => (*own, defined) = (other, true),
                (_, None) => {}
            }
        }
        changed || defined || counts != (self.guarded.len(), self.stack.len())
    }
}

/// A state, as an instruction with this guard sees it.
struct View<'a> {
    tracer: &'a Tracer<'a>,
    state: &'a State,
    guard: Predicate,
}

impl View<'_> {
    /// See [`Value::is_loaded`].
    fn gives_loaded(&self, instruction: &Instruction) -> bool {
        let reads_memory = match instruction.constant() {
            Some((bank, ..)) => bank != 0 && bank != ADDRESS_BANK,
            None => {
                (op::TEX..=op::SULD).contains(&instruction.opcode())
                    || instruction.accesses().is_none_or(|all| !all.is_empty())
            }
        };
        let is_loaded = |register| self.state.read(register, self.guard).is_loaded;
        reads_memory || instruction.reads.iter().any(is_loaded)
    }
}

impl Inputs for View<'_> {
    fn operand(&self, operand: Operand) -> Value {
        match operand {
            Operand::Register(register) => self.state.read(register, self.guard),
            Operand::Immediate(value) => Value::constant(value),
            Operand::Constant { bank, offset } => {
                match self.tracer.in_banks.get(&(bank, offset & !4)) {
                    Some(&root) => Value::root(root),
                    None => transfer::constant_word(bank, offset),
                }
            }
        }
    }

    fn stack_slot(&self, offset: i32) -> Option<Value> {
        self.state.stack.get(&offset).map(|slot| slot.0)
    }
}

struct Tracer<'a> {
    kernel: &'a Kernel<'a>,
    /// The root in each eight bytes of a bank, and in the immediate of each relocated instruction.
    in_banks: FxHashMap<(u8, u32), usize>,
    in_code: FxHashMap<usize, usize>,
    spills: FxHashSet<usize>,
    swaps: FxHashMap<usize, Option<(Register, Register)>>,
    /// By its first block, what each called function may write, and whether it goes to memory.
    clobbers: FxHashMap<usize, (RegisterSet, bool)>,
}

impl Addresses {
    pub fn trace(kernel: &Kernel<'_>, blocks: &Blocks) -> Result<Self, Refusal> {
        let mut found = Self::default();
        let tracer = Tracer::new(kernel, blocks, &mut found.roots);
        for (block, state) in blocks.0.iter().zip(tracer.solve(blocks)?) {
            let Some(mut state) = state else { continue };
            for index in block.instructions.clone() {
                found.observe(&tracer, &state, index);
                tracer.step(&mut state, index);
                let instruction = &kernel.code[index];
                if let Some((result, _)) = instruction.result()
                    && let Array::At(start) = state.read(result, instruction.word.guard()).array
                {
                    found.shared_arrays.insert(start);
                }
            }
        }
        Ok(found)
    }

    fn observe(&mut self, tracer: &Tracer<'_>, state: &State, index: usize) {
        let instruction = &tracer.kernel.code[index];
        let view = tracer.view(state, instruction);
        self.absolute_calls
            .extend((instruction.opcode() == op::CALL_ABS).then_some(index));
        if let Some((ADDRESS_BANK, offset, register)) = instruction.constant() {
            let added = register.map_or(Some(0), |register| {
                view.operand(Operand::Register(register)).as_constant()
            });
            self.bank_reads.insert(
                index,
                added.map(|added| added.wrapping_add_signed(offset) & !7),
            );
        }
        let Some(accesses) = instruction.accesses() else {
            return self.uncheckable += 1;
        };
        for access in accesses {
            let view = View {
                guard: if instruction.is_guarded() {
                    view.guard
                } else {
                    access.condition
                },
                ..view
            };
            let base = if access.is_uniform || access.tile.is_some() {
                ureg(access.uniform)
            } else {
                reg(access.base)
            };
            self.accesses.entry(index).or_default().push(Address {
                access,
                low: view.operand(base),
                high: view.operand(base.high_half()),
                uniform: view.operand(ureg(access.uniform)),
                stack_pointer: view.operand(reg(STACK_POINTER)).known,
            });
        }
    }
}

impl<'a> Tracer<'a> {
    fn new(kernel: &'a Kernel<'a>, blocks: &Blocks, roots: &mut Vec<Root>) -> Self {
        let mut number = |root: Root| {
            if !roots.contains(&root) && roots.len() < RootSet::CAPACITY {
                roots.push(root.clone());
            }
            roots.iter().position(|other| *other == root)
        };
        let variable = |link: &Link| match link {
            Link::Variable(variable) => Some(Root::Variable(variable.clone())),
            _ => None,
        };
        let base = kernel.arch.parameter_base();
        let in_one_param = |at: u32| {
            kernel
                .params
                .iter()
                .any(|param| param.offset <= at && at + 8 <= param.offset + param.size)
        };
        let mut in_banks = FxHashMap::default();
        for (bank, offset, _) in kernel.code.iter().filter_map(Instruction::constant) {
            let offset = offset.cast_unsigned() & !7;
            let root = match bank {
                _ if in_banks.contains_key(&(bank, offset)) => None,
                0 => offset
                    .checked_sub(base)
                    .filter(|&at| at < 1 << 16 && in_one_param(at))
                    .map(Root::Param),
                _ => None,
            };
            in_banks.extend(
                root.and_then(&mut number)
                    .map(|root| ((bank, offset), root)),
            );
        }
        let in_code = kernel
            .relocations
            .iter()
            .filter_map(|(&index, one)| Some((index, number(variable(&one.link)?)?)));
        let in_code = in_code.collect();
        // Strings, which may be hundreds, come last.
        let mut entries: Vec<_> = kernel
            .addresses
            .iter()
            .filter_map(|entry| Some((entry.offset, variable(&entry.link)?)))
            .collect();
        entries.sort_by_key(|(_, root)| matches!(root, Root::Variable(one) if one.name.starts_with(['$', '_']) && !one.name.starts_with("_Z")));
        for (offset, root) in entries.into_iter().take(RootSet::CAPACITY) {
            in_banks.extend(number(root).map(|root| ((ADDRESS_BANK, offset), root)));
        }

        let mut clobbers = FxHashMap::default();
        for callee in blocks.0.iter().filter_map(|block| block.callee) {
            clobbers.entry(callee).or_insert_with(|| {
                let code = blocks
                    .reachable(callee)
                    .flat_map(|block| &kernel.code[block.instructions.clone()]);
                let goes_to_memory = |one: &Instruction| {
                    one.accesses().is_none_or(|accesses| !accesses.is_empty())
                        || one.opcode() == op::CALL_ABS
                };
                code.fold(Default::default(), |(writes, loads), one| {
                    (writes | one.writes, loads || goes_to_memory(one))
                })
            });
        }
        Self {
            kernel,
            in_banks,
            in_code,
            spills: kernel.spills().collect(),
            swaps: swaps::find(&kernel.code, blocks),
            clobbers,
        }
    }

    fn view<'v>(&'v self, state: &'v State, instruction: &Instruction) -> View<'v> {
        let guard = if instruction.is_uniform() {
            Predicate::TRUE
        } else {
            instruction.word.guard()
        };
        View {
            tracer: self,
            state,
            guard,
        }
    }

    /// The state at the start of each block that can run.
    fn solve(&self, blocks: &Blocks) -> Result<Vec<Option<State>>, Refusal> {
        let code = &self.kernel.code;
        let size = usize::from(URZ) + usize::from(self.kernel.registers);
        if size * blocks.0.len() > MAX_VALUES {
            return Err(Refusal::Limit("branches"));
        }
        let fresh = |value| State {
            registers: vec![value; size],
            guarded: Vec::new(),
            stack: BTreeMap::new(),
        };
        let mut states = vec![None; blocks.0.len()];
        states[0] = Some(fresh(None));
        let mut pending = BTreeSet::from([0]);
        // A call through a pointer may enter any function, with any values.
        if code
            .iter()
            .enumerate()
            .any(|(index, one)| one.flow(index) == Flow::IndirectCall && one.adds_offset())
        {
            for function in &self.kernel.functions[1..] {
                states[blocks.holding(function.start)] = Some(fresh(Some(Value::UNKNOWN)));
                pending.insert(blocks.holding(function.start));
            }
        }
        let (mut at, mut passes) = (0, 0);
        while let Some(&next) = pending.range(at..).next().or(pending.first()) {
            passes += usize::from(next < at);
            limit_passes(passes)?;
            pending.remove(&next);
            at = next + 1;
            let (block, Some(mut state)) = (&blocks.0[next], states[next].clone()) else {
                continue;
            };
            block
                .instructions
                .clone()
                .for_each(|index| self.step(&mut state, index));
            let mut enter = |target: usize, state: &State| {
                let changed = match &mut states[target] {
                    Some(old) => old.merge(state),
                    none => none.replace(state.clone()).is_none(),
                };
                pending.extend(changed.then_some(target));
            };
            let last = block.instructions.end - 1;
            if let Some(callee) = block.callee {
                enter(callee, &state);
                self.return_from(&mut state, last, self.clobbers[&callee]);
            } else if code[last].flow(last) == Flow::IndirectCall {
                self.return_from(
                    &mut state,
                    last,
                    (RESULT_REGISTERS.map(Register::General).collect(), true),
                );
            }
            block
                .successors
                .iter()
                .for_each(|&target| enter(target, &state));
        }
        Ok(states)
    }

    fn return_from(&self, state: &mut State, call: usize, (clobbers, loads): (RegisterSet, bool)) {
        let guard = (!self.kernel.code[call].is_conditional()).then_some(Predicate::TRUE);
        let source = if loads {
            Source::Loaded(call.try_into().unwrap_or(u32::MAX))
        } else {
            Source::None
        };
        let result = Value {
            is_async: true,
            is_loaded: true,
            ..Value::from(source)
        };
        for register in clobbers
            .iter()
            .filter(|&register| register != Register::General(STACK_POINTER))
        {
            state.write(register, guard, result);
        }
        state.guarded.clear();
        state.stack.retain(|_, slot| slot.1);
    }

    fn step(&self, state: &mut State, index: usize) {
        let instruction = &self.kernel.code[index];
        if instruction.opcode() == op::LOP3
            && let Some(&swap) = self.swaps.get(&index)
        {
            return swap.into_iter().for_each(|(a, b)| state.swap(a, b));
        }
        let view = self.view(state, instruction);
        let values = match (
            self.in_code.get(&index),
            self.kernel.relocations.contains_key(&index),
        ) {
            (Some(&root), _) if matches!(instruction.opcode(), op::MOV | op::UMOV) => {
                [Value::root(root)][..].into()
            }
            (_, true) => SmallVec::new(),
            _ if instruction.writes.is_empty() => SmallVec::new(),
            _ => transfer::evaluate(instruction, index.try_into().unwrap_or(u32::MAX), &view),
        };
        let is_loaded = !instruction.writes.is_empty() && view.gives_loaded(instruction);
        match instruction.opcode() {
            op::STL => self.store(state, index),
            op::ST | op::ATOM | op::ATOM_CAS => state.stack.retain(|_, slot| slot.1),
            _ => {}
        }
        let guard = Some(instruction.word.guard())
            .filter(|_| !instruction.is_uniform() || !instruction.is_guarded());
        let first = instruction.result().map(|result| result.0);
        for register in instruction.writes.iter() {
            let step =
                (0..4).find(|&step| first.is_some_and(|first| first.after(step) == register));
            let value = step
                .and_then(|step| values.get(usize::from(step)).copied())
                .unwrap_or(Value::UNKNOWN);
            state.write(
                register,
                guard,
                Value {
                    is_async: instruction.is_async(),
                    is_loaded,
                    ..value
                },
            );
        }
        if instruction.writes.predicates() != 0 {
            state
                .guarded
                .retain(|entry| !instruction.writes.contains(entry.1.register()));
        }
    }

    fn store(&self, state: &mut State, index: usize) {
        let instruction = &self.kernel.code[index];
        let view = self.view(state, instruction);
        let bytes = instruction
            .accesses()
            .into_iter()
            .flatten()
            .next()
            .map_or(0, |access| access.bytes);
        let Some(start) = transfer::stack_offset(instruction, &view) else {
            return state.stack.retain(|_, slot| slot.1);
        };
        let source = instruction.word.small(32, 8);
        let values: SmallVec<[_; 4]> = (0..bytes / 4)
            .map(|step| view.operand(reg(source.saturating_add(step))))
            .collect();
        if values.is_empty() {
            state.stack.remove(&(start & !3));
        }
        for (step, value) in (0..).zip(values) {
            let offset = start.wrapping_add(4 * step);
            let old = state
                .stack
                .get(&offset)
                .filter(|_| instruction.is_guarded());
            let value = old.map_or(value, |old| old.0.or(value));
            state
                .stack
                .insert(offset, (value, self.spills.contains(&index)));
        }
    }
}
