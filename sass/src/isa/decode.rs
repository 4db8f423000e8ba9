//! From a word to the registers that it reads and writes, and to where it goes next.

use super::table::{self, Row, Width};
use super::{Arch, Predicate, Register, RegisterSet, Timing, WORD_BYTES, Word, access, op};

/// A decoded instruction.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    /// Its encoding.
    pub word: Word,
    /// Every register that it may read, its guard included.
    pub reads: RegisterSet,
    /// Every register that it may write.
    pub writes: RegisterSet,
    pub(super) arch: Arch,
    row: &'static Row,
}

/// A source of an arithmetic instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// A general or uniform register.
    Register(Register),
    /// A number in the word itself.
    Immediate(u32),
    /// A word of a constant bank.
    Constant {
        /// The bank.
        bank: u8,
        /// Bytes from its start.
        offset: u32,
    },
}

impl Operand {
    /// The second register or constant of a 64-bit operand.
    pub(crate) fn high_half(self) -> Self {
        match self {
            Self::Register(register) => Self::Register(register.after(1)),
            Self::Immediate(value) => Self::Immediate((value.cast_signed() >> 31).cast_unsigned()),
            Self::Constant { bank, offset } => Self::Constant {
                bank,
                offset: offset.wrapping_add(4),
            },
        }
    }
}

/// What an instruction does to the order of execution. Targets are indices of instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The next instruction follows.
    Next,
    /// `BRA`.
    Jump(usize),
    /// A call within the same code, which compilers also use as a long jump.
    Call(usize),
    /// A call through a register, or to other code.
    IndirectCall,
    /// A jump through a table.
    IndirectJump,
    /// `RET`.
    Return,
    /// The thread ends.
    Exit,
}

impl Instruction {
    /// None if the opcode, or its way to name a constant, is unknown.
    pub fn decode(word: Word, arch: Arch) -> Option<Self> {
        let mut instruction = Self {
            word,
            reads: RegisterSet::default(),
            writes: RegisterSet::default(),
            arch,
            row: table::row(word)?,
        };
        let names_bank = instruction.has(table::B) && matches!(word.form(), 3 | 5)
            || matches!(word.opcode(), op::LDC | op::ULDC);
        if names_bank && word.bit(91) {
            return None;
        }
        instruction.find_registers();
        instruction.find_predicates();
        Some(instruction)
    }

    /// Its name, without modifiers.
    pub fn name(&self) -> &'static str {
        self.row.name
    }

    pub(crate) fn opcode(&self) -> u16 {
        self.word.opcode()
    }

    pub(crate) fn timing(&self) -> Timing {
        self.row.timing
    }

    fn has(&self, field: u32) -> bool {
        self.row.fields & field != 0
    }

    /// Whether it runs once for the warp, on uniform registers.
    pub(crate) fn is_uniform(&self) -> bool {
        self.has(table::U)
    }

    /// Whether its results may arrive at any later time.
    pub(crate) fn is_async(&self) -> bool {
        self.timing() == Timing::Scoreboard || self.word.write_scoreboard().is_some()
    }

    /// Whether some threads may skip it.
    pub(crate) fn is_guarded(&self) -> bool {
        self.word.guard() != Predicate::TRUE
    }

    /// The register of its guard.
    pub(crate) fn guard_register(&self) -> Register {
        self.predicate_at(12, self.is_uniform())
    }

    fn register_at(&self, at: u32, uniform: bool) -> Register {
        if uniform {
            Register::Uniform(self.word.small(at, 6))
        } else {
            Register::General(self.word.small(at, 8))
        }
    }

    fn predicate_at(&self, at: u32, uniform: bool) -> Register {
        if uniform {
            Register::UniformPredicate(self.word.small(at, 3))
        } else {
            Register::Predicate(self.word.small(at, 3))
        }
    }

    /// The first register of its result and how many there are, if it has one.
    pub fn result(&self) -> Option<(Register, u8)> {
        let (word, uniform) = (self.word, self.has(table::U | table::UD));
        let first = self.register_at(16, uniform);
        let count = match self.row.result {
            Width::Registers(most) => aligned(word.small(16, 8), most),
            Width::Load => access::load_bytes(word).div_ceil(4),
            Width::Atomic => access::atomic_bytes(word, self.arch).div_ceil(4),
            Width::Matrices => 1 << word.small(72, 2),
            Width::TwoIf(bit) => 1 + u8::from(word.bit(bit)),
            Width::Converted => 1 + u8::from(word.small(75, 2) == 3),
            // An upper bound: halves fill only half as many.
            Width::Accumulator => (self.columns() / 2).to_le_bytes()[0],
        };
        self.has(table::D).then_some((first, count))
    }

    /// What it writes for certain, if it runs. [`Instruction::writes`] may have more.
    pub(crate) fn sure_writes(&self) -> RegisterSet {
        let is_bound = matches!(self.row.result, Width::Accumulator)
            || self.row.span > 2 && matches!(self.row.result, Width::Registers(_));
        let is_masked = matches!(self.opcode(), op::R2P | op::UR2UP) && self.word.form() != 4;
        if is_bound || is_masked {
            RegisterSet::default()
        } else {
            self.writes
        }
    }

    /// The three sources of an arithmetic instruction. Those that it lacks are meaningless.
    pub(crate) fn sources(&self) -> [Operand; 3] {
        let register = |at| Operand::Register(self.register_at(at, self.is_uniform()));
        let variable = match self.word.form() {
            2 | 4 => Operand::Immediate(self.word.immediate()),
            3 | 5 => self.constant_field(),
            6 | 7 => Operand::Register(self.register_at(32, true)),
            _ => register(32),
        };
        match self.word.form() {
            2 | 3 | 7 => [register(24), register(64), variable],
            _ => [register(24), variable, register(64)],
        }
    }

    /// Whether it is the load with which a thread gets its first stack pointer.
    pub(crate) fn loads_stack_top(&self) -> bool {
        self.opcode() == op::LDC
            && self.result() == Some((Register::General(super::STACK_POINTER), 1))
            && self.constant() == Some((0, super::STACK_TOP.cast_signed(), None))
    }

    /// The register that it copies, if it does only that.
    pub(crate) fn moved(&self) -> Option<Register> {
        let zero = Operand::Register(Register::General(super::RZ));
        match (self.opcode(), self.sources()) {
            (op::MOV | op::UMOV, [_, Operand::Register(source), _]) => Some(source),
            (op::IMAD, [factor, _, Operand::Register(source)]) if factor == zero => Some(source),
            _ => None,
        }
    }

    fn constant_field(&self) -> Operand {
        Operand::Constant {
            bank: self.word.small(54, 5),
            offset: self.word.immediate() >> 6 & 0xffff,
        }
    }

    /// The bank and offset of the constant that it reads, and the register that is added to that.
    pub fn constant(&self) -> Option<(u8, i32, Option<Register>)> {
        let index = match self.opcode() {
            op::LDC | op::ULDC_INDEXED => Some(self.register_at(24, self.is_uniform())),
            op::ULDC => None,
            _ if self.has(table::B) && matches!(self.word.form(), 3 | 5) => None,
            _ => return None,
        };
        let index = index.filter(|index| index.index().is_some());
        let offset = match index {
            Some(_) => self.word.signed(38, 16),
            None => self.word.get(38, 16).cast_signed(),
        };
        Some((self.word.small(54, 5), offset.try_into().ok()?, index))
    }

    fn find_registers(&mut self) {
        let (word, uniform, span) = (self.word, self.is_uniform(), self.row.span);
        let (mut reads, mut writes) = (RegisterSet::default(), RegisterSet::default());
        let mut read = |at: u32, uniform: bool, most: u8| {
            let count = if most > 4 {
                most
            } else {
                aligned(word.small(at, 8), most)
            };
            reads.insert_run(self.register_at(at, uniform), count);
        };
        for (field, at) in [
            (table::R16, 16),
            (table::A, 24),
            (table::R32, 32),
            (table::C, 64),
        ] {
            if self.has(field) {
                read(at, uniform, span);
            }
        }
        if self.has(table::B) && matches!(word.form(), 1 | 6 | 7) {
            read(32, uniform || word.form() != 1, span);
        }
        // Which elements of a sparse matrix are there.
        let is_product = self.is_product();
        if matches!(word.opcode(), op::HMMA | op::IMMA | op::QMMA) && word.small(72, 2) != 0
            || is_product && self.is_sparse()
        {
            read(40, false, 1);
        }
        for (field, at) in [
            (table::U24, 24),
            (table::U32, 32),
            (table::U40, 40),
            (table::U64, 64),
        ] {
            if self.has(field) && word.bit(91) {
                // A descriptor may start at any register, after an offset.
                reads.insert_run(self.register_at(at, true), if is_product { 4 } else { 3 });
            }
        }
        if let Some((first, count)) = self.result() {
            writes.insert_run(first, count);
            if is_product {
                reads.insert_run(self.register_at(64, false), count);
            }
        }
        if self.has(table::D64) {
            writes.insert_run(self.register_at(64, false), aligned(word.small(64, 8), 2));
        }
        (self.reads, self.writes) = (reads, writes);
    }

    fn find_predicates(&mut self) {
        let (word, uniform) = (self.word, self.is_uniform());
        self.reads.insert(self.guard_register());
        for (field, at) in [(table::O81, 81), (table::O84, 84)] {
            if self.has(field) {
                let uniform = uniform || self.opcode() == op::VOTEU;
                self.writes.insert(self.predicate_at(at, uniform));
            }
        }
        for (field, at) in [(table::I87, 87), (table::I77, 77), (table::I68, 68)] {
            if self.has(field) {
                let uniform = uniform || at == 68 && self.name() == "PLOP3" && word.bit(67);
                self.reads.insert(self.predicate_at(at, uniform));
            }
        }
        if self.has(table::I64) {
            self.reads.insert(self.load_condition().register());
        }
        let file = if uniform {
            Register::UniformPredicate
        } else {
            Register::Predicate
        };
        let mask = if word.form() == 4 {
            word.small(32, 7)
        } else {
            u8::MAX
        };
        let masked: RegisterSet = (0..Predicate::COUNT)
            .filter(|number| mask >> number & 1 == 1)
            .map(file)
            .collect();
        match self.opcode() {
            op::P2R | op::UP2UR => self.reads |= masked,
            op::R2P | op::UR2UP if word.form() == 4 => self.writes |= masked,
            op::R2P | op::UR2UP => (self.reads, self.writes) = (self.reads | masked, masked),
            // A barrier that reduces.
            op::BAR if word.small(77, 2) == 2 => self.reads.insert(self.predicate_at(87, false)),
            op::BRA if word.form() == 2 => self.reads.insert(self.predicate_at(24, true)),
            op::HGMMA..=op::QGMMA => self
                .reads
                .insert(Register::UniformPredicate(word.small(87, 3) ^ 7)),
            _ => {}
        }
    }

    /// The predicate without which a load reads nothing and gives zero.
    pub(super) fn load_condition(&self) -> Predicate {
        Predicate::from_bits(self.word.small(64, 4) ^ 7)
    }

    /// The bytes from the next instruction to the address that it holds, if it holds one.
    pub fn distance(&self) -> Option<i64> {
        let word = self.word;
        Some(match (self.distance_field()?, self.arch) {
            (Field::Short, _) => word.signed(34, 30) * 4,
            (Field::Bytes, _) => word.signed(24, 58),
            (Field::Long, Arch::Ampere) => word.signed(34, 48) * 4,
            (Field::Long, Arch::Hopper) => {
                (word.signed(34, 48) << 8 | word.get(16, 8).cast_signed()) * 4
            }
        })
    }

    /// Its word with another [`Instruction::distance`].
    pub(crate) fn with_distance(&self, bytes: i64) -> Word {
        let word = self.word;
        match (self.distance_field(), self.arch) {
            (None, _) => word,
            (Some(Field::Short), _) => word.with(34, 30, bytes >> 2),
            (Some(Field::Bytes), _) => word.with(24, 58, bytes),
            (Some(Field::Long), Arch::Ampere) => word.with(34, 48, bytes >> 2),
            (Some(Field::Long), Arch::Hopper) => {
                word.with(16, 8, bytes >> 2).with(34, 48, bytes >> 10)
            }
        }
    }

    fn distance_field(&self) -> Option<Field> {
        match self.opcode() {
            op::BRA | op::CALL_REL | op::BRX | op::BRXU => Some(Field::Long),
            op::RET if !self.word.bit(85) => Some(Field::Long),
            op::WARPSYNC if self.arch == Arch::Hopper && self.word.bit(86) => Some(Field::Long),
            op::BSSY => Some(Field::Short),
            op::LEPC if self.word.form() == 4 => Some(Field::Bytes),
            _ => None,
        }
    }

    /// Whether a register, which holds an offset in the original code, is added to its address.
    pub(crate) fn adds_offset(&self) -> bool {
        match self.opcode() {
            op::BRX | op::BRXU => true,
            op::RET => !self.word.bit(85),
            op::CALL_REL => self.word.form() == 1,
            _ => false,
        }
    }

    /// The index of the instruction whose address it holds, if its own is `index`.
    pub(crate) fn target(&self, index: usize) -> Option<usize> {
        let (bytes, word) = (self.distance()?, i64::from(WORD_BYTES));
        let steps = isize::try_from(bytes / word)
            .ok()
            .filter(|_| bytes % word == 0);
        Some(
            steps
                .and_then(|steps| (index + 1).checked_add_signed(steps))
                .unwrap_or(usize::MAX),
        )
    }

    pub(crate) fn flow(&self, index: usize) -> Flow {
        match (self.opcode(), self.target(index)) {
            (op::BRA, Some(target)) => Flow::Jump(target),
            (op::CALL_REL, Some(target)) if !self.adds_offset() => Flow::Call(target),
            (op::CALL_REL | op::CALL_ABS, _) => Flow::IndirectCall,
            (op::BRX | op::BRXU, _) => Flow::IndirectJump,
            (op::RET, _) => Flow::Return,
            (op::EXIT, _) => Flow::Exit,
            _ => Flow::Next,
        }
    }

    /// Whether a thread may go on to the next instruction instead of following [`Flow`].
    pub(crate) fn is_conditional(&self) -> bool {
        let has_mode =
            self.opcode() == op::BRA && (self.word.small(32, 2) > 1 || self.word.form() != 4);
        self.is_guarded() || self.word.predicate(87) != Predicate::TRUE || has_mode
    }
}

/// The ways to encode a distance.
#[derive(Clone, Copy)]
enum Field {
    Long,
    Short,
    Bytes,
}

/// How many of `most` registers an operand can have that starts at `first`. Runs of two start at
/// an even register, and longer ones at a multiple of four.
fn aligned(first: u8, most: u8) -> u8 {
    match first.trailing_zeros() {
        0 => 1,
        1 => most.min(2),
        _ => most,
    }
}
