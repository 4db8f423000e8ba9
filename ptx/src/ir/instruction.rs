//! Instructions and operands, and what any instruction reads and writes.

use smallvec::SmallVec;

use super::{FuncId, LabelId, LocId, RegId, StateSpace, Type};

/// One instruction.
#[derive(Clone, Debug)]
pub struct Instruction<'a> {
    /// Its `@p` or `@!p`.
    pub guard: Option<Guard>,
    /// Its name with all modifiers: `ld.global.nc.f32`.
    pub mnemonic: &'a str,
    /// The first part of the mnemonic: `ld`.
    pub opcode: &'a str,
    /// Its operands, destination first.
    pub operands: Vec<Operand<'a>>,
    /// The `.loc` in force.
    pub location: Option<LocId>,
    /// A bit for each byte of a load that the program uses. nvcc widens loads past their data.
    pub used_bytes: u32,
}

/// The predicate that an instruction runs under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    /// The predicate register.
    pub register: RegId,
    /// The instruction runs if the register is false.
    pub negated: bool,
}

/// A name that is neither a register nor a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symbol<'a> {
    /// The name.
    pub name: &'a str,
    /// What it stands for; see [`super::Module::variable`].
    pub kind: SymbolKind,
}

/// What a [`Symbol`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SymbolKind {
    /// An index into [`super::Module::variables`].
    Module(usize),
    /// An index into [`super::Body::variables`].
    Body(usize),
    /// An index into [`super::Function::params`].
    Param(usize),
    /// An index into [`super::Function::returns`].
    Return(usize),
    /// A function.
    Function(FuncId),
    /// Not declared so far.
    Unknown,
}

/// An operand.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand<'a> {
    /// A register.
    Register(RegId),
    /// Part of a register, with its selector: `%v.x`, `%r1.b0`.
    Part(RegId, &'a str),
    /// A special register: `%tid.x`.
    Special(&'a str),
    /// An integer, wrapped to 64 bits.
    Int(i64),
    /// A floating-point literal, as written.
    Float(&'a str),
    /// A variable or function, plus a byte offset.
    Symbol(Symbol<'a>, i64),
    /// A label.
    Label(LabelId),
    /// `[base+offset]`, where the base is a register, a symbol or an integer.
    Address(Box<Operand<'a>>, i64),
    /// Brackets around anything else, as for textures and tensor maps: `[map, {x, y}]`.
    Indexed(Vec<Operand<'a>>),
    /// `{a, b}`.
    Vector(Vec<Operand<'a>>),
    /// `(a, b)`, as in a call.
    List(Vec<Operand<'a>>),
    /// `a|b`: two destinations.
    Pair(Box<[Operand<'a>; 2]>),
    /// `!p`.
    Not(RegId),
    /// `_`.
    Sink,
    /// Any other sequence of operands and [`Operand::Punctuation`].
    Expression(Vec<Operand<'a>>),
    /// An operator inside an [`Operand::Expression`].
    Punctuation(&'a str),
}

/// A short list of registers.
pub type Registers = SmallVec<[RegId; 4]>;

impl<'a> Operand<'a> {
    /// The register, if that is all the operand is.
    pub fn register(&self) -> Option<RegId> {
        match self {
            Self::Register(register) => Some(*register),
            _ => None,
        }
    }

    /// The integer, if that is all the operand is.
    pub fn int(&self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(*value),
            _ => None,
        }
    }

    /// The elements of a vector, list or pair; or else the operand itself.
    pub fn elements(&self) -> &[Operand<'a>] {
        match self {
            Self::Vector(items) | Self::List(items) => items,
            Self::Pair(items) => &items[..],
            _ => std::slice::from_ref(self),
        }
    }

    /// Calls `visit` on every operand inside this one that has no parts itself.
    pub fn for_each_leaf(&self, visit: &mut impl FnMut(&Operand<'a>)) {
        let items = match self {
            Self::Address(base, _) => std::slice::from_ref(&**base),
            Self::Indexed(items) | Self::Expression(items) => items,
            Self::Vector(_) | Self::List(_) | Self::Pair(_) => self.elements(),
            _ => return visit(self),
        };
        for item in items {
            item.for_each_leaf(visit);
        }
    }

    /// Appends the registers inside it.
    pub fn collect_registers(&self, into: &mut Registers) {
        self.for_each_leaf(&mut |leaf| {
            if let Self::Register(register) | Self::Part(register, _) | Self::Not(register) = leaf {
                into.push(*register);
            }
        });
    }
}

/// The parts of a `call`.
#[derive(Clone, Copy, Debug)]
pub struct Call<'i, 'a> {
    /// Where the results go.
    pub results: &'i [Operand<'a>],
    /// A function's symbol, or a register for an indirect call.
    pub target: &'i Operand<'a>,
    /// The arguments.
    pub arguments: &'i [Operand<'a>],
}

impl Call<'_, '_> {
    /// The function, if the call is direct.
    pub fn callee(&self) -> Option<FuncId> {
        match self.target {
            Operand::Symbol(
                Symbol {
                    kind: SymbolKind::Function(id),
                    ..
                },
                _,
            ) => Some(*id),
            _ => None,
        }
    }
}

impl<'a> Instruction<'a> {
    /// The modifiers after the opcode, without their dots.
    pub fn modifiers(&self) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
        let mut parts = self.mnemonic.split('.');
        parts.next();
        parts.map(str::trim_ascii_end)
    }

    /// Whether it has this modifier.
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers().any(|own| own == modifier)
    }

    /// Its type modifiers, in order: destination, then source.
    pub fn types(&self) -> impl DoubleEndedIterator<Item = Type> + use<'a> {
        self.modifiers().filter_map(Type::parse)
    }

    /// Its last type modifier.
    pub fn ty(&self) -> Option<Type> {
        self.types().next_back()
    }

    /// Its state-space modifiers, in order: destination, then source.
    pub fn spaces(&self) -> impl Iterator<Item = StateSpace> + use<'a> {
        self.modifiers().filter_map(StateSpace::parse)
    }

    /// Its first state space, or the generic one.
    pub fn space(&self) -> StateSpace {
        self.spaces().next().unwrap_or(StateSpace::Generic)
    }

    /// The `n` of its `.vn` modifier, or 1.
    pub fn lanes(&self) -> u32 {
        self.modifiers().find_map(vector_lanes).unwrap_or(1)
    }

    /// Its parts, if it is a call.
    pub fn call(&self) -> Option<Call<'_, 'a>> {
        if self.opcode != "call" {
            return None;
        }
        let (results, rest) = match self.operands.split_first()? {
            (Operand::List(results), rest) => (&results[..], rest),
            _ => (&[][..], &self.operands[..]),
        };
        let arguments = match rest.get(1) {
            Some(Operand::List(arguments)) => &arguments[..],
            _ => &[],
        };
        Some(Call {
            results,
            target: rest.first()?,
            arguments,
        })
    }

    /// Whether it leaves its function, or ends its thread.
    pub fn is_exit(&self) -> bool {
        matches!(self.opcode, "ret" | "exit")
    }

    /// Whether control may go anywhere but to the next instruction.
    pub fn is_terminator(&self) -> bool {
        matches!(self.opcode, "bra" | "brx" | "ret" | "exit" | "trap")
    }

    /// The operand that it writes. For an unknown instruction that is the first, as is PTX's custom.
    pub fn destination(&self) -> Option<&Operand<'a>> {
        let first = self.operands.first()?;
        let writes = match self.opcode {
            "bra" | "brx" | "nanosleep" | "stackrestore" | "pmevent" | "setmaxnreg" => false,
            "bar" | "barrier" => self.has("red"),
            "call" => matches!(first, Operand::List(_)),
            "tcgen05" => self.has("ld"),
            _ => !matches!(first, Operand::Address(..) | Operand::Indexed(_)),
        };
        writes.then_some(first)
    }

    /// The registers that it writes, in order.
    pub fn writes(&self) -> Registers {
        let mut registers = Registers::new();
        if let Some(destination) = self.destination() {
            destination.collect_registers(&mut registers);
        }
        // With a reduction or a compression it has further results, all before the address.
        if self.opcode == "tcgen05" && self.has("ld") {
            let results = self.operands.iter().skip(1);
            for result in results.take_while(|own| !matches!(own, Operand::Address(..))) {
                result.collect_registers(&mut registers);
            }
        }
        registers
    }

    /// The registers that it reads, with its guard, perhaps more than once.
    pub fn reads(&self) -> Registers {
        let mut registers: Registers = self.guard.iter().map(|guard| guard.register).collect();
        let only_written = match self.destination() {
            None | Some(Operand::Part(..)) => 0,
            Some(_) => usize::from(self.opcode != "wgmma"),
        };
        for operand in &self.operands[only_written..] {
            operand.collect_registers(&mut registers);
        }
        registers
    }
}

/// The `n` of the modifier `vn`.
pub(super) fn vector_lanes(modifier: &str) -> Option<u32> {
    match modifier {
        "v2" => Some(2),
        "v4" => Some(4),
        "v8" => Some(8),
        _ => None,
    }
}
