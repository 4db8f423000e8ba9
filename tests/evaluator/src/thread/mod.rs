//! One thread: its frames, and one instruction after another.

mod access;
mod call;
mod operand;

use super::alu::mask;
use super::block::Block;
use super::decode::{Action, Carries, Decoded};
use super::memory::{Bytes, GARBAGE, STACK, from_generic, space_of, to_generic};
use super::program::{Loaded, array_start};
use super::{Error, Result, fail};
use gpusafe_ptx::ir::{Body, Function, InstId, Instruction, LabelKind, Operand, StateSpace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Ready,
    /// At an instruction that needs other threads.
    Waiting,
    Done,
}

/// The contents of a register.
#[derive(Clone, Copy, Debug, Default)]
struct Value {
    bits: u64,
    /// The generic start and end of the variable that it points into, for the oracle.
    object: Option<(u64, u64)>,
}

impl From<u64> for Value {
    fn from(bits: u64) -> Self {
        Self { bits, object: None }
    }
}

struct Frame<'r, 'a> {
    function: &'r Function<'a>,
    body: &'r Body<'a>,
    loaded: &'r Loaded,
    /// The instruction that is running.
    pc: usize,
    registers: Vec<Value>,
    /// The local address of its variables.
    base: u64,
    /// The stack pointer before the call.
    caller_stack: u64,
}

pub struct Thread<'r, 'a> {
    pub state: State,
    /// Barriers passed.
    pub phase: u32,
    /// Its place in the block, counted along `x` first.
    rank: u32,
    index: [u32; 3],
    frame: Frame<'r, 'a>,
    callers: Vec<Frame<'r, 'a>>,
    local: Bytes,
    stack: u64,
    carry: bool,
    /// Pointers that it has passed to calls, so that the oracle can follow them.
    passed: Vec<Value>,
}

impl<'r, 'a> Thread<'r, 'a> {
    pub fn new(block: &Block<'r, 'a>, rank: u32, index: [u32; 3]) -> Result<Self> {
        let frame = Frame::new(block.program, block.kernel, STACK.end)?;
        let (stack, local) = (frame.base, Bytes::filled(GARBAGE));
        Ok(Self {
            state: State::Ready,
            phase: 0,
            rank,
            index,
            frame,
            callers: Vec::new(),
            local,
            stack,
            carry: false,
            passed: Vec::new(),
        })
    }

    /// Runs until the thread waits, ends or has had its turn.
    pub fn run(&mut self, block: &mut Block<'r, 'a>) -> Result<()> {
        for _ in 0..block.call.quantum {
            if !self
                .step(block)
                .map_err(|error| self.locate(block, error))?
            {
                break;
            }
        }
        Ok(())
    }

    /// Adds the thread, its instruction and its callers to an error.
    pub fn locate(&self, block: &Block<'_, '_>, error: Error) -> Error {
        let mut text = format!(
            "{error}, in thread {:?} of block {:?}",
            self.index, block.index
        );
        for frame in std::iter::once(&self.frame).chain(self.callers.iter().rev()) {
            if let Some(inst) = frame.body.instructions.get(frame.pc) {
                let ptx = block.program.module.text;
                let (before, from) =
                    ptx.split_at(inst.mnemonic.as_ptr().addr() - ptx.as_ptr().addr());
                let (line, code) = (
                    before.matches('\n').count() + 1,
                    from.split(';').next().unwrap_or(from),
                );
                let code = code.split_whitespace().collect::<Vec<_>>().join(" ");
                text += &format!(
                    "\n  at `{code}`, PTX line {line}, in {}",
                    frame.function.name
                );
            }
        }
        Error(text)
    }

    /// The instruction at which it waits for other threads.
    pub fn waits_at(&self) -> Option<&'r Instruction<'a>> {
        (self.state == State::Waiting).then(|| &self.frame.body.instructions[self.frame.pc])
    }

    /// The sources of the instruction at which it waits.
    pub fn sources(&self, block: &Block<'_, '_>) -> Result<Vec<u64>> {
        let inst = &self.frame.body.instructions[self.frame.pc];
        let sources = inst.operands.iter().skip(inst.destination().iter().len());
        sources
            .map(|operand| Ok(self.get(block, operand)?.bits))
            .collect()
    }

    /// Finishes the instruction at which it waits.
    pub fn resume(&mut self, results: [u64; 2]) -> Result<()> {
        let destination = self.frame.body.instructions[self.frame.pc].destination();
        for (operand, result) in destination
            .iter()
            .flat_map(|all| all.elements())
            .zip(results)
        {
            self.set(operand, result.into())?;
        }
        self.frame.pc += 1;
        self.state = State::Ready;
        Ok(())
    }

    /// Runs one instruction, and tells whether the thread's turn goes on.
    fn step(&mut self, block: &mut Block<'r, 'a>) -> Result<bool> {
        block.trace.instructions += 1;
        if block.trace.instructions > block.call.fuel {
            return fail(super::OUT_OF_FUEL);
        }
        let Frame {
            body, loaded, pc, ..
        } = self.frame;
        let Some(inst) = body.instructions.get(pc) else {
            return self.leave(block);
        };
        if let Some(guard) = inst.guard
            && (self.frame.registers[guard.register.index()].bits & 1 != 0) == guard.negated
        {
            self.frame.pc += 1;
            return Ok(true);
        }
        let decoded = &loaded.code[pc];
        match decoded.action {
            Action::Branch => self.frame.pc = self.branch_target(block, inst)?.index(),
            Action::Call => self.enter(block, inst)?,
            Action::Return => return self.leave(block),
            Action::Exit => self.state = State::Done,
            Action::Collective => self.state = State::Waiting,
            _ => {
                self.execute(block, inst, decoded)?;
                self.frame.pc += 1;
            }
        }
        Ok(self.state == State::Ready && !matches!(decoded.action, Action::Sleep))
    }

    fn branch_target(&self, block: &Block<'_, '_>, inst: &Instruction<'_>) -> Result<InstId> {
        let Some(&Operand::Label(mut label)) = inst.operands.last() else {
            return fail("no label");
        };
        if let LabelKind::BranchTargets(targets) = &self.frame.body[label].kind {
            let choice = usize::try_from(self.get(block, &inst.operands[0])?.bits).ok();
            label = *choice
                .and_then(|choice| targets.get(choice))
                .ok_or(Error("no such branch target".into()))?;
        }
        match self.frame.body[label].kind {
            LabelKind::Code(target) => Ok(target),
            _ => fail("not a code label"),
        }
    }

    /// Runs an instruction that goes on to the next.
    fn execute(
        &mut self,
        block: &mut Block<'r, 'a>,
        inst: &Instruction<'a>,
        decoded: &Decoded,
    ) -> Result<()> {
        let (operands, space) = (&inst.operands[..], decoded.space);
        let source = |index: usize| self.get(block, &operands[index]);
        let map = |function: fn(StateSpace, u64) -> u64| {
            source(1).map(|value| Value {
                bits: function(space, value.bits),
                ..value
            })
        };
        let result = match &decoded.action {
            Action::Compute(function, carries) => {
                let (mut bits, mut objects) = ([0; 4], [None; 4]);
                for index in 1..operands.len().min(5) {
                    Value {
                        bits: bits[index - 1],
                        object: objects[index - 1],
                    } = source(index)?;
                }
                if let Operand::Pair(pair) = &operands[0] {
                    self.set(&pair[1], function([bits[0], bits[1], bits[2], 1]).into())?;
                    return self.set(&pair[0], function(bits).into());
                }
                let object = match carries {
                    _ if !block.oracle => None,
                    Carries::None => None,
                    Carries::First => objects[0],
                    Carries::Minuend => objects[0].filter(|_| objects[1].is_none()),
                    Carries::Either => self
                        .local_array(inst, objects[0])
                        .or(objects[0].xor(objects[1])),
                    Carries::Third => objects[2],
                };
                Value {
                    bits: function(bits),
                    object,
                }
            }
            &Action::Carry {
                subtract,
                reads,
                sets,
            } => {
                let all = mask(decoded.ty.bits);
                let [a, b] = [source(1)?, source(2)?].map(|value| i128::from(value.bits & all));
                let b = b + i128::from(reads && self.carry);
                let exact = if subtract { a - b } else { a + b };
                let bits = u64::try_from(exact & i128::from(all)).unwrap_or_default();
                self.carry = if sets {
                    exact != bits.into()
                } else {
                    self.carry
                };
                bits.into()
            }
            Action::Move => return self.move_parts(block, operands, decoded.ty.bits),
            Action::Select => source(if source(3)?.bits & 1 != 0 { 1 } else { 2 })?,
            Action::ToGeneric => map(to_generic)?,
            Action::FromGeneric => map(from_generic)?,
            Action::IsSpace => {
                let space = if space == StateSpace::SharedCluster {
                    StateSpace::Shared
                } else {
                    space
                };
                let found = space_of(source(1)?.bits);
                // Kernel parameters lie inside the global window.
                u64::from(
                    found == space || (found, space) == (StateSpace::Param, StateSpace::Global),
                )
                .into()
            }
            Action::Load => return self.load(block, inst, decoded),
            Action::Store => return self.store(block, inst, decoded),
            Action::Atomic(function) => return self.atomic(block, inst, decoded, function),
            Action::Copy => return self.copy(block, inst),
            Action::Alloca => {
                let size = source(1)?.bits;
                let align = operands
                    .get(2)
                    .and_then(Operand::int)
                    .map_or(8, i64::cast_unsigned);
                self.stack = call::push(self.stack, size, align)?;
                let start = to_generic(StateSpace::Local, self.stack);
                Value {
                    bits: self.stack,
                    object: Some((start, start + size)),
                }
            }
            Action::SaveStack => self.stack.into(),
            Action::RestoreStack => {
                self.stack = source(0)?.bits;
                return Ok(());
            }
            Action::Stop(why) => return fail(why),
            _ => return Ok(()),
        };
        self.set(&operands[0], result)
    }

    /// The part of the frame's variable that `inst` takes the address of, if it does.
    fn local_array(&self, inst: &Instruction<'_>, depot: Option<(u64, u64)>) -> Option<(u64, u64)> {
        let ((start, end), offset) = (depot?, array_start(self.frame.body, inst)?);
        let next = self
            .frame
            .loaded
            .array_starts
            .iter()
            .find(|&&next| next > offset);
        Some((start + offset, next.map_or(end, |next| start + next)))
    }

    /// `mov`, which may pack or unpack a vector.
    fn move_parts(
        &mut self,
        block: &Block<'_, '_>,
        operands: &[Operand<'_>],
        bits: u32,
    ) -> Result<()> {
        let (to, from) = (operands[0].elements(), operands[1].elements());
        if let ([to], [from]) = (to, from) {
            return self.set(to, self.get(block, from)?);
        }
        let width = bits / u32::try_from(to.len().max(from.len())).unwrap_or(1);
        let mut whole = 0;
        for (part, index) in from.iter().zip(0..) {
            let keep = mask(if from.len() == 1 { bits } else { width });
            whole |= (self.get(block, part)?.bits & keep) << (index * width);
        }
        to.iter()
            .zip(0..)
            .try_for_each(|(part, index)| self.set(part, (whole >> (index * width)).into()))
    }
}
