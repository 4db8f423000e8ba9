//! The language of random kernels.
//!
//! Every kernel takes `(out, a, b, table, struct { c; n3 }, n0, n1, n2)`. It hashes all that it
//! loads, and each thread that reaches the end stores its hash in `out`. Numbers have 32 bits.

use gpusafe_ptx::ir::StateSpace;

/// Numbers that statements can change.
pub const VARIABLES: u32 = 3;
/// The space of each pointer variable, and the array that it starts at.
pub const POINTERS: [(StateSpace, Array); 4] = [
    (StateSpace::Global, Array::Argument(0)),
    (StateSpace::Global, Array::Argument(1)),
    (StateSpace::Shared, Array::Shared(0)),
    (StateSpace::Generic, Array::Argument(2)),
];
/// Words in the static arrays.
pub const SHARED_WORDS: [u32; 2] = [64, 33];
pub const LOCAL_WORDS: [u32; 2] = [8, 12];
pub const MODULE_WORDS: u32 = 16;
/// The deepest nest of loops.
pub const MAX_LOOPS: u32 = 3;

/// A random kernel.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub(super) body: Vec<Statement>,
}

#[derive(Clone, Debug)]
pub enum Statement {
    Let(u32, Number),
    Point(u32, Pointer),
    /// Loads a pointer variable from the table of pointers.
    Fetch(u32, Number),
    /// Loads into a variable, if the condition holds.
    Load(u32, Access, Option<Condition>),
    Store(Access, Number, Option<Condition>),
    /// Loads, adds and stores.
    Update(Access, Number),
    AtomicAdd(Pointer, Number),
    /// Loads an element inside a function that is not inlined.
    Call(Pointer, Number),
    If(Condition, Vec<Statement>, Vec<Statement>),
    For(Box<Loop>),
    Break(Condition),
    Continue(Condition),
    Return(Condition),
    Barrier,
    /// Multiplies a variable by a number that is new each time, both read as floats.
    Multiply(u32),
    /// Takes that product from a sum that is hashed at the end. ptxas may fuse the two.
    Accumulate,
    /// Hashes a ballot of the warp.
    Vote(Condition),
}

/// `for (i = start; i test limit; i = advance(i, step)) body`
#[derive(Clone, Debug)]
pub struct Loop {
    pub start: Number,
    pub test: Comparison,
    pub limit: Number,
    pub step: Number,
    /// How the step is applied. A wide counter only adds.
    pub advance: Operator,
    /// The counter has 64 bits.
    pub wide: bool,
    /// The test is before the loop and at its end, as optimisers leave it.
    pub rotated: bool,
    pub body: Vec<Statement>,
}

#[derive(Clone, Debug)]
pub struct Access {
    pub pointer: Pointer,
    /// 1, 2, 4, 8 or 16.
    pub bytes: u32,
}

#[derive(Clone, Debug)]
pub enum Number {
    Constant(i32),
    Argument(u32),
    /// A special register, and CUDA's name for it.
    Special(&'static str, &'static str),
    Variable(u32),
    /// The counter of the loop at this depth.
    Counter(u32),
    Binary(Operator, Box<[Number; 2]>),
    Select(Box<(Condition, Number, Number)>),
}

/// A PTX mnemonic, and the same in CUDA with `A` and `B` for the operands.
pub type Operator = (&'static str, &'static str);
pub const ADD: Operator = ("add.s32", "(A + B)");
pub const SUB: Operator = ("sub.s32", "(A - B)");
pub const MUL: Operator = ("mul.lo.s32", "(A * B)");
pub const AND: Operator = ("and.b32", "(A & B)");

#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// As in `setp`, and as in CUDA.
    pub name: (&'static str, &'static str),
    pub signed: bool,
}

#[derive(Clone, Debug)]
pub enum Condition {
    Compare(Comparison, Number, Number),
    /// Both, or else either.
    Join(bool, Box<[Condition; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    /// `a`, `b` or `c`.
    Argument(u32),
    Shared(usize),
    DynamicShared,
    Local(usize),
    Global,
    Constant,
}

impl Array {
    pub fn space(self) -> StateSpace {
        match self {
            Self::Argument(_) | Self::Global => StateSpace::Global,
            Self::Shared(_) | Self::DynamicShared => StateSpace::Shared,
            Self::Local(_) => StateSpace::Local,
            Self::Constant => StateSpace::Const,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Pointer {
    Array(Array),
    Variable(u32),
    /// Adds an index times an element size.
    Element(Box<Pointer>, Index, u32),
    Bytes(Box<Pointer>, i32),
    Select(Box<(Condition, Pointer, Pointer)>),
}

/// How a 64-bit offset is made.
#[derive(Clone, Debug)]
pub enum Index {
    Signed(Number),
    Unsigned(Number),
    /// Multiplied in 64 bits.
    Product(Number, Number),
    /// The whole counter of a loop.
    Counter(u32),
}
