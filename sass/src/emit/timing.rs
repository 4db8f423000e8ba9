//! When the result of an instruction may be used. The GPU does not find that out by itself.

use crate::isa::{Instruction, Register, RegisterSet, Timing, op};

/// From arithmetic to arithmetic.
const ARITHMETIC: u32 = 6;
/// What a unit outside the arithmetic pipes needs on top of that.
const OTHER_UNIT: u32 = 3;
/// From a predicate to a guard, or from a uniform register to a thread.
const ACROSS_PIPES: u32 = 13;
/// Between uniform instructions.
const UNIFORM: u32 = 7;
/// From a read of a uniform register to its next write.
const UNIFORM_READ: u32 = 4;
/// From a constant loaded into a uniform register to a thread.
const UNIFORM_LOAD: u32 = 2;
/// A branch is at least so many cycles from the instruction before it to its target.
const BRANCH: u32 = 6;
/// The longest that an address or a predicate can take which was computed before a branch.
const UNKNOWN: Producer = Producer {
    cycles: 10,
    pipe: Pipe::Other,
};
/// Matrix products take at least so long, and read their operands late.
const MATRIX: u8 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pipe {
    Integer,
    Double,
    Uniform,
    UniformLoad,
    Other,
}

#[derive(Clone, Copy, Debug)]
struct Producer {
    cycles: u8,
    pipe: Pipe,
}

impl Producer {
    fn of(instruction: &Instruction) -> Option<Self> {
        let pipe = match instruction.opcode() {
            op::ISETP | op::LOP3 | op::IADD3 => Pipe::Integer,
            op::DSETP => Pipe::Double,
            op::ULDC | op::UMOV => Pipe::UniformLoad,
            _ if instruction.is_uniform() => Pipe::Uniform,
            _ => Pipe::Other,
        };
        match instruction.timing() {
            Timing::Fixed(cycles) => Some(Self { cycles, pipe }),
            Timing::Control => Some(Self {
                cycles: UNKNOWN.cycles,
                pipe,
            }),
            Timing::Scoreboard => None,
        }
    }

    /// The cycles until `consumer` may read `register`.
    fn latency(self, register: Register, consumer: &Instruction) -> u32 {
        let (own, pipe) = (
            u32::from(self.cycles),
            Self::of(consumer).map(|consumer| consumer.pipe),
        );
        let is_guard = consumer.guard_register() == register;
        let is_arithmetic =
            matches!(consumer.timing(), Timing::Fixed(_)) && consumer.opcode() != op::R2UR;
        match (register, self.pipe) {
            (Register::General(_), _) => own + if is_arithmetic { 0 } else { OTHER_UNIT },
            (Register::Predicate(_), Pipe::Integer | Pipe::Double)
                if pipe == Some(self.pipe) && !is_guard =>
            {
                ARITHMETIC
            }
            (Register::Predicate(_), _) => ACROSS_PIPES + u32::from(own > ARITHMETIC),
            (_, Pipe::UniformLoad) if !consumer.is_uniform() && is_arithmetic => UNIFORM_LOAD,
            (_, Pipe::Uniform | Pipe::UniformLoad)
                if pipe == Some(Pipe::Uniform) && consumer.opcode() != op::ULDC_INDEXED =>
            {
                own.max(UNIFORM)
            }
            _ => ACROSS_PIPES + 1,
        }
    }
}

/// The cycles that `second` must come after `first`.
pub fn distance(first: &Instruction, second: &Instruction) -> u32 {
    let latency = |register| Some(Producer::of(first)?.latency(register, second));
    (first.writes & second.reads)
        .iter()
        .filter_map(latency)
        .max()
        .unwrap_or(1)
}

/// Follows straight-line code, and tells how long each instruction must be held back.
#[derive(Clone, Debug)]
pub struct Clock {
    now: u32,
    /// The last write of each register by the program, and by added code.
    writes: Vec<Option<(u32, Producer)>>,
    added: RegisterSet,
    /// When added code last read a uniform register.
    uniform_reads: (u32, RegisterSet),
    /// When the last branch target was, before which any register may have been written.
    target: u32,
}

impl Default for Clock {
    fn default() -> Self {
        Self {
            now: BRANCH,
            writes: vec![None; Register::COUNT],
            added: RegisterSet::default(),
            uniform_reads: Default::default(),
            target: 0,
        }
    }
}

impl Clock {
    pub fn pass(&mut self, cycles: u32) {
        self.now += cycles;
    }

    /// The program's own branches may come here.
    pub fn at_target(&mut self) {
        self.target = self.now - BRANCH;
    }

    fn last_write(&self, register: Register) -> Option<(u32, Producer)> {
        self.writes[register.index()?]
    }

    /// The cycles to wait before `instruction`. The program has taken care of its own results.
    pub fn delay(&self, instruction: &Instruction, is_added: bool) -> u32 {
        let mut ready = self.now;
        let concerns = |registers: RegisterSet| {
            if is_added {
                registers
            } else {
                registers & self.added
            }
        };
        // Code after a branch may read any of the program's registers that added code has restored.
        let leaves = instruction.timing() == Timing::Control && instruction.opcode() != op::BRA
            || !is_added && instruction.opcode() == op::BRA;
        let reads = if leaves {
            instruction.reads | self.added.without_uniform()
        } else {
            instruction.reads
        };
        for register in concerns(reads).iter() {
            let unknown =
                (is_added && !self.added.contains(register)).then_some((self.target, UNKNOWN));
            for (at, producer) in self.last_write(register).into_iter().chain(unknown) {
                ready = ready.max(at + producer.latency(register, instruction));
            }
        }
        for (at, producer) in concerns(instruction.writes)
            .iter()
            .filter_map(|register| self.last_write(register))
        {
            ready = ready.max(at + u32::from(producer.cycles).saturating_sub(ARITHMETIC));
        }
        if instruction.writes.meets(&self.uniform_reads.1) {
            ready = ready.max(self.uniform_reads.0 + UNIFORM_READ);
        }
        ready - self.now
    }

    /// The cycles until all that added code has written can be used in any way.
    pub fn unsettled(&self) -> u32 {
        let writes = self
            .added
            .iter()
            .filter_map(|register| self.last_write(register));
        writes
            .map(|(at, _)| (at + ACROSS_PIPES + 1).saturating_sub(self.now))
            .max()
            .unwrap_or(0)
    }

    pub fn issue(&mut self, instruction: &Instruction, is_added: bool) {
        let producer = Producer::of(instruction);
        let is_matrix = producer.is_some_and(|producer| producer.cycles >= MATRIX);
        let busy = if is_matrix {
            instruction.writes | instruction.reads
        } else {
            instruction.writes
        };
        for index in busy.iter().filter_map(Register::index) {
            self.writes[index] = producer.map(|producer| (self.now, producer));
        }
        if is_added {
            self.added |= instruction.writes;
            let uniform = instruction.reads - instruction.reads.without_uniform();
            if !uniform.is_empty() && !instruction.is_uniform() {
                self.uniform_reads = (self.now, self.uniform_reads.1 | uniform);
            }
        } else {
            self.added = self.added - instruction.writes;
        }
    }
}
