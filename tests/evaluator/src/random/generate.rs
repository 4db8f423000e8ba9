//! Draws kernels. Shapes that programs really have are likelier than arbitrary ones.

use super::Tape;
use super::kernel::*;
use gpusafe_ptx::ir::StateSpace;

const THREAD: Number = Number::Special("%tid.x", "threadIdx.x");
const BLOCK: Number = Number::Special("%ctaid.x", "blockIdx.x");
const BLOCK_SIZE: Number = Number::Special("%ntid.x", "blockDim.x");
const GRID_SIZE: Number = Number::Special("%nctaid.x", "gridDim.x");

const LT: (&str, &str) = ("lt", "<");
const LE: (&str, &str) = ("le", "<=");
const GT: (&str, &str) = ("gt", ">");
const GE: (&str, &str) = ("ge", ">=");
const NE: (&str, &str) = ("ne", "!=");
const EQ: (&str, &str) = ("eq", "==");

const ANY_OPERANDS: [Operator; 7] = [
    ("min.s32", "min(A, B)"),
    ("max.s32", "max(A, B)"),
    ("min.u32", "int(min(unsigned(A), unsigned(B)))"),
    ("max.u32", "int(max(unsigned(A), unsigned(B)))"),
    ("xor.b32", "(A ^ B)"),
    ("or.b32", "(A | B)"),
    AND,
];
const SHIFTS: [Operator; 3] = [
    ("shl.b32", "int(unsigned(A) << B)"),
    ("shr.s32", "(A >> B)"),
    ("shr.u32", "int(unsigned(A) >> B)"),
];
const DIVISIONS: [Operator; 4] = [
    ("rem.u32", "int(unsigned(A) % unsigned(B))"),
    ("div.u32", "int(unsigned(A) / unsigned(B))"),
    ("rem.s32", "(A % B)"),
    ("div.s32", "(A / B)"),
];

fn binary(operator: Operator, a: Number, b: Number) -> Number {
    Number::Binary(operator, Box::new([a, b]))
}

fn global_index() -> Number {
    binary(ADD, binary(MUL, BLOCK, BLOCK_SIZE), THREAD)
}

/// What a statement may use where it stands.
#[derive(Clone, Copy)]
struct Context {
    loops: u32,
    nesting: u32,
    /// All threads of a block that have not returned get here together.
    converged: bool,
    /// The innermost loop may hold barriers, so no thread may leave it alone.
    lockstep: bool,
    /// The number being made must be the same in all threads of a block.
    uniform: bool,
}

struct Generator<'t> {
    tape: &'t mut Tape,
    /// Indexes that accesses or guards have used, and the loops around them. Using one again is
    /// what makes a guard protect an access, and a check dominate another.
    recent: Vec<(u32, Number)>,
    /// Keep to affine addresses of arguments, which a launch can prove.
    plain: bool,
    floats: bool,
}

impl Kernel {
    /// Draws a kernel.
    pub fn generate(tape: &mut Tape) -> Self {
        Self::draw(tape, false)
    }

    /// Draws a kernel with products and sums of floats among its accesses.
    pub fn generate_with_floats(tape: &mut Tape) -> Self {
        Self::draw(tape, true)
    }

    fn draw(tape: &mut Tape, floats: bool) -> Self {
        let plain = !tape.one_in(2);
        let mut generator = Generator {
            tape,
            recent: Vec::new(),
            plain,
            floats,
        };
        let context = Context {
            loops: 0,
            nesting: 0,
            converged: true,
            lockstep: false,
            uniform: false,
        };
        Self {
            body: generator.statements(context),
        }
    }
}

impl Generator<'_> {
    fn spanned<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.tape.position();
        let made = make(self);
        self.tape.end_span(start);
        made
    }

    /// True once in `times`, but never in a plain kernel.
    fn odd(&mut self, times: u32) -> bool {
        self.tape.one_in(times) && !self.plain
    }

    fn statements(&mut self, context: Context) -> Vec<Statement> {
        let mut statements = Vec::new();
        while statements.len() < 8 {
            let odds = if statements.is_empty() {
                50
            } else {
                5 - context.nesting.min(3)
            };
            let next =
                self.spanned(|this| (this.tape.below(odds) != 0).then(|| this.statement(context)));
            let Some(next) = next else { break };
            // ptxas may inline a call or flatten a branch between the two, which PTX does not show.
            let is_plain = |statement: &Statement| {
                !matches!(
                    statement,
                    Statement::Call(..) | Statement::If(..) | Statement::For(_)
                )
            };
            if self.floats && next.iter().all(is_plain) {
                statements.push(Statement::Multiply(self.tape.below(VARIABLES)));
                statements.extend(next);
                statements.push(Statement::Accumulate);
            } else {
                statements.extend(next);
            }
        }
        statements
    }

    fn statement(&mut self, context: Context) -> Vec<Statement> {
        let inner = Context {
            nesting: context.nesting + 1,
            ..context
        };
        let variable = self.tape.below(VARIABLES);
        let leaves = context.loops > 0 && !context.lockstep;
        vec![match self.tape.below(26) {
            4..=6 => {
                let guard = self.guard(context);
                Statement::Store(self.access(context, true), self.number(context, 1), guard)
            }
            7 => Statement::Update(self.access(context, true), self.number(context, 1)),
            8 => {
                let space =
                    self.tape
                        .pick(&[StateSpace::Global, StateSpace::Global, StateSpace::Shared]);
                Statement::AtomicAdd(
                    self.element(context, Some(space), true, 4),
                    self.number(context, 0),
                )
            }
            9..=11 if context.nesting < 4 => {
                let inner = Context {
                    converged: false,
                    ..inner
                };
                let (condition, then) = (self.condition(context), self.statements(inner));
                Statement::If(
                    condition,
                    then,
                    if self.tape.one_in(4) {
                        self.statements(inner)
                    } else {
                        Vec::new()
                    },
                )
            }
            12..=16 if context.loops < MAX_LOOPS && context.nesting < 4 => self.repetition(inner),
            17 => Statement::Let(variable, self.number(context, 2)),
            18 => return self.walk(context, variable),
            19 if self.odd(1) => {
                let target = self.tape.below(4);
                let space =
                    Some(POINTERS[target as usize].0).filter(|&space| space != StateSpace::Generic);
                Statement::Point(target, self.element(context, space, true, 4))
            }
            20 if self.odd(1) => Statement::Fetch(
                self.tape.below(2),
                binary(AND, self.number(context, 1), Number::Constant(3)),
            ),
            21 if self.odd(1) => {
                Statement::Call(self.base(context, None, false), self.index_number(context))
            }
            22 if leaves && self.tape.one_in(2) => Statement::Continue(self.condition(context)),
            22 if leaves => Statement::Break(self.condition(context)),
            23 => Statement::Return(self.condition(context)),
            24 if context.converged => Statement::Barrier,
            25 if context.converged => Statement::Vote(self.condition(context)),
            _ => {
                let guard = self.guard(context);
                Statement::Load(variable, self.access(context, false), guard)
            }
        }]
    }

    /// Loads through a pointer or an index, and moves that on.
    fn walk(&mut self, context: Context, variable: u32) -> Vec<Statement> {
        let (target, step) = (self.tape.below(4), self.step(context));
        let element =
            |index| Pointer::Element(Box::new(Pointer::Variable(target)), Index::Signed(index), 4);
        let (pointer, advance) = match self.tape.one_in(2) {
            true => (
                element(Number::Variable(variable)),
                Statement::Let(variable, binary(ADD, Number::Variable(variable), step)),
            ),
            false => (
                Pointer::Variable(target),
                Statement::Point(target, element(step)),
            ),
        };
        vec![
            Statement::Load(
                (variable + 1) % VARIABLES,
                Access { pointer, bytes: 4 },
                None,
            ),
            advance,
        ]
    }

    fn step(&mut self, context: Context) -> Number {
        match self.tape.below(4) {
            0..=2 => Number::Constant(self.tape.pick(&[1, 2, 4, -1, 3, -2])),
            _ => self.number(context, 0),
        }
    }

    fn repetition(&mut self, context: Context) -> Statement {
        let lockstep = context.converged && self.tape.one_in(3);
        let header = Context {
            uniform: lockstep,
            ..context
        };
        let (zero, one) = (Number::Constant(0), Number::Constant(1));
        let size = match self.tape.one_in(4) {
            true => Number::Constant(self.tape.pick(&[4, 8, 9, 12, 33])),
            false => Number::Argument(self.tape.below(4)),
        };
        let mut advance = ADD;
        let (start, name, limit, step) = match self.tape.below(11) {
            9 => {
                advance = self.tape.pick(&SHIFTS[1..]);
                (size, GT, zero, one)
            }
            10 => {
                advance = SHIFTS[0];
                (one.clone(), self.tape.pick(&[LT, LE]), size, one)
            }
            2 if !lockstep => (global_index(), LT, size, binary(MUL, BLOCK_SIZE, GRID_SIZE)),
            3 if !lockstep => (THREAD, LT, size, BLOCK_SIZE),
            4 => (
                binary(SUB, size, one),
                self.tape.pick(&[GE, GT]),
                zero,
                Number::Constant(self.tape.pick(&[-1, -2, -4])),
            ),
            5 => (size, NE, zero, Number::Constant(-1)),
            6 => {
                let start = self.number(header, 1);
                let end = binary(ADD, start.clone(), size);
                (
                    start,
                    self.tape.pick(&[LT, LE, NE]),
                    end,
                    Number::Constant(self.tape.pick(&[1, 1, 2, 3])),
                )
            }
            7 => (
                self.number(header, 1),
                self.tape.pick(&[LT, LE, GT, GE]),
                self.number(header, 1),
                self.step(header),
            ),
            _ => (
                zero,
                self.tape.pick(&[LT, LT, LE]),
                size,
                Number::Constant(self.tape.pick(&[1, 1, 2, 4])),
            ),
        };
        let test = Comparison {
            name,
            signed: !self.tape.one_in(4),
        };
        let (wide, rotated) = (self.tape.one_in(5) && advance == ADD, !self.tape.one_in(4));
        let loops = context.loops + 1;
        self.recent.push((loops, Number::Counter(context.loops)));
        let body = self.statements(Context {
            loops,
            converged: lockstep,
            lockstep,
            ..context
        });
        self.recent.retain(|&(needed, _)| needed < loops);
        Statement::For(Box::new(Loop {
            start,
            test,
            limit,
            step,
            advance,
            wide,
            rotated,
            body,
        }))
    }

    fn guard(&mut self, context: Context) -> Option<Condition> {
        self.spanned(|this| this.tape.one_in(5).then(|| this.condition(context)))
    }

    fn condition(&mut self, context: Context) -> Condition {
        if self.tape.one_in(6) {
            return Condition::Join(
                !self.tape.one_in(3),
                Box::new([self.condition(context), self.condition(context)]),
            );
        }
        let name = self.tape.pick(&[LT, LT, LT, GE, GE, LE, GT, NE, EQ]);
        let (comparison, left) = (
            Comparison {
                name,
                signed: !self.tape.one_in(3),
            },
            self.index_number(context),
        );
        let right = if self.tape.one_in(2) {
            self.number(context, 1)
        } else {
            Number::Argument(self.tape.below(4))
        };
        Condition::Compare(comparison, left, right)
    }

    fn access(&mut self, context: Context, writes: bool) -> Access {
        let bytes = self.tape.pick(&[4, 4, 4, 4, 4, 1, 2, 8, 16]);
        Access {
            pointer: self.element(context, None, writes, bytes),
            bytes,
        }
    }

    fn element(
        &mut self,
        context: Context,
        space: Option<StateSpace>,
        writes: bool,
        bytes: u32,
    ) -> Pointer {
        let mut pointer = self.base(context, space, writes);
        for _ in 0..self.tape.pick(&[1, 1, 1, 1, 2, 0]) {
            let index = self.spanned(|this| match this.tape.below(8) {
                4 | 5 => Index::Unsigned(this.index_number(context)),
                6 => Index::Product(this.index_number(context), this.number(context, 0)),
                7 if context.loops > 0 => Index::Counter(this.tape.below(context.loops)),
                _ => Index::Signed(this.index_number(context)),
            });
            let stride = if self.tape.one_in(30) {
                6
            } else {
                bytes * self.tape.pick(&[1, 1, 1, 1, 1, 3])
            };
            pointer = Pointer::Element(Box::new(pointer), index, stride);
        }
        match self.tape.pick(&[0, 0, 0, 0, 1, -1, 2, 7]) {
            0 => pointer,
            elements => Pointer::Bytes(Box::new(pointer), elements * bytes.cast_signed()),
        }
    }

    fn base(&mut self, context: Context, space: Option<StateSpace>, writes: bool) -> Pointer {
        if self.odd(8) {
            let (condition, first) = (self.condition(context), self.base(context, space, writes));
            return Pointer::Select(Box::new((
                condition,
                first,
                self.base(context, space, writes),
            )));
        }
        let array = match self.tape.below(if self.plain { 9 } else { 18 }) {
            choice @ 0..=6 => Array::Argument(choice % 3),
            7 => Array::DynamicShared,
            8 | 9 => Array::Shared(self.tape.pick(&[0, 1])),
            10 | 11 => Array::Local(self.tape.pick(&[0, 1])),
            12 if !writes => Array::Constant,
            12 | 13 => Array::Global,
            choice if space.is_none_or(|space| space == POINTERS[choice as usize - 14].0) => {
                return Pointer::Variable(choice - 14);
            }
            _ => Array::Argument(0),
        };
        Pointer::Array(match space {
            Some(StateSpace::Global) if array.space() != StateSpace::Global => Array::Argument(1),
            Some(StateSpace::Shared) if array.space() != StateSpace::Shared => Array::Shared(1),
            _ => array,
        })
    }

    fn index_number(&mut self, context: Context) -> Number {
        if !context.uniform && !self.recent.is_empty() && self.tape.one_in(2) {
            let back = self.tape.below(3) as usize % self.recent.len();
            let known = self.recent[self.recent.len() - 1 - back].1.clone();
            return match self.tape.below(6) {
                3 => binary(ADD, known, self.number(context, 0)),
                4 => binary(
                    ADD,
                    binary(MUL, known, self.number(context, 0)),
                    self.number(context, 0),
                ),
                _ => known,
            };
        }
        let depth = self.tape.pick(&[0, 1, 1, 2]);
        let number = self.number(context, depth);
        self.recent.push((context.loops, number.clone()));
        number
    }

    fn number(&mut self, context: Context, depth: u32) -> Number {
        self.spanned(|this| {
            let choice = if depth == 0 { 0 } else { this.tape.below(13) };
            let operand = |this: &mut Self| this.number(context, depth.saturating_sub(1));
            let constant =
                |this: &mut Self, values: &[i32]| Number::Constant(this.tape.pick(values));
            match choice {
                2..=4 => binary(
                    this.tape.pick(&[ADD, ADD, SUB]),
                    operand(this),
                    operand(this),
                ),
                5 => binary(MUL, operand(this), operand(this)),
                6 => binary(
                    ADD,
                    binary(MUL, operand(this), Number::Argument(this.tape.below(4))),
                    operand(this),
                ),
                7 => binary(
                    AND,
                    operand(this),
                    constant(this, &[7, 15, 31, 32, 63, 127, -4]),
                ),
                8 => binary(
                    this.tape.pick(&SHIFTS),
                    operand(this),
                    constant(this, &[1, 2, 5, 30, 31]),
                ),
                9 => binary(
                    this.tape.pick(&DIVISIONS),
                    operand(this),
                    constant(this, &[3, 8, 13, 33]),
                ),
                10 => {
                    let divisor = binary(
                        ANY_OPERANDS[1],
                        Number::Argument(this.tape.below(4)),
                        Number::Constant(1),
                    );
                    binary(this.tape.pick(&DIVISIONS), operand(this), divisor)
                }
                11 => binary(this.tape.pick(&ANY_OPERANDS), operand(this), operand(this)),
                12 if this.tape.one_in(2) => Number::Select(Box::new((
                    this.condition(context),
                    operand(this),
                    operand(this),
                ))),
                _ => this.leaf(context),
            }
        })
    }

    fn leaf(&mut self, context: Context) -> Number {
        match self.tape.below(16) {
            0 | 1 => Number::Constant(self.tape.pick(&[0, 1, 2, 3, 8, -1, 31, 64])),
            2 if self.tape.one_in(4) => {
                Number::Constant(self.tape.pick(&[i32::MAX, i32::MIN, 1 << 30, 1 << 16]))
            }
            3..=6 if context.loops > 0 => Number::Counter(self.tape.below(context.loops)),
            3 | 7 | 8 if !context.uniform => THREAD,
            4 | 9 | 10 if !context.uniform => global_index(),
            11 if !context.uniform && self.tape.one_in(3) => {
                Number::Special("%tid.y", "threadIdx.y")
            }
            11 => self
                .tape
                .pick(&[
                    &BLOCK,
                    &BLOCK_SIZE,
                    &GRID_SIZE,
                    &Number::Special("%ctaid.y", "blockIdx.y"),
                ])
                .clone(),
            12 | 13 if !context.uniform && self.odd(1) => {
                Number::Variable(self.tape.below(VARIABLES))
            }
            _ => Number::Argument(self.tape.below(4)),
        }
    }
}
