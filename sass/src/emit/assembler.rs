//! Builds the new code from the program's instructions and added ones, and gives the added ones
//! their stalls and scoreboards.

use super::timing::Clock;
use crate::Refusal;
use crate::cubin::offset_of;
use crate::isa::encode::{self, imm};
use crate::isa::{Arch, Instruction, Predicate, RegisterSet, Timing, WORD_BYTES, Word};

/// The scoreboards of added instructions. The program may use them too, and then waits longer.
const WRITE_SCOREBOARD: u8 = 4;
const READ_SCOREBOARD: u8 = 5;
/// A scoreboard is not seen as taken any sooner.
const SCOREBOARD_STALL: u8 = 2;
const BRANCH_STALL: u8 = 5;
/// Code fills a multiple of so many instructions.
const CODE_ALIGN: usize = 8;

/// A place in the new code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(usize);

/// How an instruction names a label.
#[derive(Clone, Copy, Debug)]
enum Reference {
    /// By its distance, with so many bytes added.
    Relative(Label, u32),
    /// By its offset, as an immediate.
    Offset(Label),
}

pub struct Assembler {
    pub arch: Arch,
    words: Vec<Word>,
    labels: Vec<Option<usize>>,
    references: Vec<(usize, Reference)>,
    clock: Clock,
    /// What added instructions are still writing and reading, until their scoreboards are waited for.
    pending_writes: RegisterSet,
    pending_reads: RegisterSet,
    /// Whether the next instruction can be reached only from the last one.
    follows_last: bool,
    guard: Predicate,
}

impl Assembler {
    pub fn new(arch: Arch) -> Self {
        Self {
            arch,
            words: Vec::new(),
            labels: Vec::new(),
            references: Vec::new(),
            clock: Clock::default(),
            pending_writes: RegisterSet::default(),
            pending_reads: RegisterSet::default(),
            follows_last: false,
            guard: Predicate::TRUE,
        }
    }

    /// The offset of the next instruction.
    pub fn offset(&self) -> u32 {
        offset_of(self.words.len())
    }

    /// The offset of the last instruction.
    pub fn last_offset(&self) -> u32 {
        self.offset() - WORD_BYTES
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// Places a label that is reached only when nothing is in flight that the next code needs.
    pub fn mark(&mut self, label: Label) {
        self.labels[label.0] = Some(self.words.len());
    }

    /// Places a label that only added code goes to, when it has nothing in flight.
    pub fn bind(&mut self, label: Label) {
        self.mark(label);
        self.follows_last = false;
    }

    /// Places a label that may be reached with results of the program in flight.
    pub fn bind_target(&mut self, label: Label) {
        self.bind(label);
        self.clock.at_target();
    }

    /// A label here, after all that added code has in flight.
    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.settle();
        self.bind(label);
        label
    }

    pub fn decode(&self, word: Word) -> Instruction {
        Instruction::decode(word, self.arch).expect("the table has every opcode that is encoded")
    }

    /// Adds an instruction, with the guard of the enclosing [`Assembler::when`] unless it has one.
    pub fn add(&mut self, word: Word) {
        let mut instruction = self.decode(if word.guard() == Predicate::TRUE {
            word.when(self.guard)
        } else {
            word
        });
        match instruction.timing() {
            Timing::Scoreboard => {
                let write = (!instruction.writes.is_empty()).then_some(WRITE_SCOREBOARD);
                let read =
                    (!instruction.reads.without_predicates().is_empty()).then_some(READ_SCOREBOARD);
                instruction.word = instruction
                    .word
                    .with_scoreboards(write, read)
                    .with_stall(SCOREBOARD_STALL);
            }
            Timing::Control => instruction.word = instruction.word.with_stall(BRANCH_STALL),
            Timing::Fixed(_) => {}
        }
        self.issue(instruction, true);
        if instruction.is_async() {
            self.pending_writes |= instruction.writes;
            self.pending_reads |= instruction.reads.without_predicates();
        }
    }

    pub fn add_all(&mut self, words: impl IntoIterator<Item = Word>) {
        words.into_iter().for_each(|word| self.add(word));
    }

    /// What `body` adds runs only in the threads in which `guard` holds.
    pub fn when(&mut self, guard: Predicate, body: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.guard, guard);
        body(self);
        self.guard = outer;
    }

    /// Takes over an instruction of the program, with its own scheduling.
    pub fn copy(&mut self, instruction: Instruction) {
        self.issue(instruction, false);
    }

    fn issue(&mut self, mut instruction: Instruction, is_added: bool) {
        let leaves = instruction.timing() == Timing::Control;
        if (instruction.reads | instruction.writes).meets(&self.pending_writes)
            || leaves && !self.pending_writes.is_empty()
        {
            instruction.word = instruction.word.waiting_for(1 << WRITE_SCOREBOARD);
            self.pending_writes = RegisterSet::default();
        }
        if instruction.writes.meets(&self.pending_reads) || leaves && !self.pending_reads.is_empty()
        {
            instruction.word = instruction.word.waiting_for(1 << READ_SCOREBOARD);
            self.pending_reads = RegisterSet::default();
        }
        if let Some(last) = self.words.last_mut().filter(|_| is_added) {
            *last = last.without_reuse();
        }
        self.wait(self.clock.delay(&instruction, is_added));
        self.clock.issue(&instruction, is_added);
        self.push(instruction.word);
    }

    fn push(&mut self, word: Word) {
        self.clock.pass(word.stall().max(1).into());
        self.words.push(word);
        self.follows_last = true;
    }

    /// Lets so many more cycles pass.
    pub fn wait(&mut self, mut cycles: u32) {
        while cycles > 0 {
            let room = |last: &&mut Word| {
                self.follows_last && (1..Word::MAX_STALL).contains(&last.stall())
            };
            let Some(last) = self.words.last_mut().filter(room) else {
                self.push(encode::nop());
                cycles -= 1;
                continue;
            };
            let more = u8::try_from(cycles)
                .unwrap_or(u8::MAX)
                .min(Word::MAX_STALL - last.stall());
            *last = last.without_reuse().with_stall(last.stall() + more);
            self.clock.pass(more.into());
            cycles -= u32::from(more);
        }
    }

    /// Waits for all that added code has in flight.
    pub fn settle(&mut self) {
        if !(self.pending_writes | self.pending_reads).is_empty() {
            self.push(encode::nop().waiting_for(1 << WRITE_SCOREBOARD | 1 << READ_SCOREBOARD));
            (self.pending_writes, self.pending_reads) = Default::default();
        }
        self.wait(self.clock.unsettled());
    }

    /// Sends an instruction that does nothing through the queue of `kind`, so that a scoreboard
    /// tells when those before it are done.
    pub fn flush(&mut self, kind: Word) {
        let word = kind
            .unscheduled()
            .when(Predicate::FALSE)
            .with_stall(SCOREBOARD_STALL);
        let write = (!self.decode(word).writes.is_empty()).then_some(WRITE_SCOREBOARD);
        self.push(word.with_scoreboards(write, Some(READ_SCOREBOARD)));
    }

    /// Makes the last instruction name the address `bytes` after `label`.
    pub fn refer(&mut self, label: Label, bytes: u32) {
        self.references
            .push((self.words.len() - 1, Reference::Relative(label, bytes)));
    }

    /// Adds a branch or a call. All threads that run it must go the same way.
    pub fn jump(&mut self, word: Word, label: Label) {
        self.settle();
        self.add(word);
        self.refer(label, 0);
    }

    /// Sends all active threads to `label` if `predicate` holds in any, which it may change. Uniform
    /// registers that were just written may still be in flight there.
    pub fn branch_if_any(&mut self, predicate: Predicate, label: Label) {
        match self.arch {
            Arch::Hopper => self.add(encode::branch_if_any().when(predicate)),
            Arch::Ampere => self.add_all([
                encode::vote(crate::isa::RZ, predicate, predicate),
                encode::branch().when(predicate),
            ]),
        }
        self.refer(label, 0);
    }

    /// Puts the offset of `label` into a register.
    pub fn load_offset(&mut self, register: u8, label: Label) {
        self.add(encode::mov(register, imm(0)));
        self.references
            .push((self.words.len() - 1, Reference::Offset(label)));
    }

    pub fn offset_of(&self, label: Label) -> Option<u32> {
        self.labels[label.0].map(offset_of)
    }

    pub fn finish(mut self) -> Result<Vec<Word>, Refusal> {
        for &(at, reference) in &self.references {
            let (Reference::Relative(label, _) | Reference::Offset(label)) = reference;
            let offset = self
                .offset_of(label)
                .ok_or_else(|| Refusal::damaged("a branch leaves the code"))?;
            self.words[at] = match reference {
                Reference::Offset(_) => self.words[at].with(32, 32, offset),
                Reference::Relative(_, bytes) => self.decode(self.words[at]).with_distance(
                    i64::from(offset) + i64::from(bytes) - i64::from(offset_of(at + 1)),
                ),
            };
        }
        // The GPU fetches ahead.
        self.words.resize(
            (self.words.len() + CODE_ALIGN).next_multiple_of(CODE_ALIGN),
            encode::nop(),
        );
        Ok(self.words)
    }
}
