//! Spells registers, labels and instructions, for quoted code and for printing.

use std::fmt::Write;

use super::{Body, Guard, Instruction, LabelId, LabelKind, Operand, RegId};

/// The names under which one copy of a body is printed.
#[derive(Clone, Copy, Debug)]
pub struct Names<'n, 'a> {
    /// The body.
    pub body: &'n Body<'a>,
    /// Appended to every label, to tell copies of the same code apart.
    label_suffix: &'n str,
    /// Registers and labels of inner scopes get names that are unique in the function.
    is_flat: bool,
}

impl<'n, 'a> Names<'n, 'a> {
    /// Names that mean the same anywhere in the function, so that an instruction can be copied out
    /// of its scope. The outermost labels stay as they are, as debug sections need.
    pub fn new(body: &'n Body<'a>) -> Self {
        Self::with_suffix(body, "")
    }

    /// The same for a further copy of the body, whose labels all end in `label_suffix`.
    pub fn with_suffix(body: &'n Body<'a>, label_suffix: &'n str) -> Self {
        Self {
            body,
            label_suffix,
            is_flat: true,
        }
    }

    /// The names that the body declares, which hold in their own scopes.
    pub fn declared(body: &'n Body<'a>) -> Self {
        Self {
            is_flat: false,
            ..Self::new(body)
        }
    }

    /// The name of a register.
    pub fn register(&self, id: RegId) -> String {
        let register = &self.body[id];
        if register.nested && self.is_flat {
            format!("%gs_inner{}", id.0)
        } else {
            register.name.to_owned()
        }
    }

    /// The name of a label.
    pub fn label(&self, id: LabelId) -> String {
        let label = &self.body[id];
        if label.nested && self.is_flat {
            format!("$gs_inner{}{}", id.0, self.label_suffix)
        } else {
            format!("{}{}", label.name, self.label_suffix)
        }
    }

    /// The statement that declares a label.
    pub fn label_statement(&self, id: LabelId) -> String {
        let name = self.label(id);
        match &self.body[id].kind {
            LabelKind::Code(_) => format!("{name}:"),
            LabelKind::Call(text) => format!("{name}: {text}"),
            LabelKind::BranchTargets(targets) => {
                let targets: Vec<_> = targets.iter().map(|&target| self.label(target)).collect();
                format!("{name}: .branchtargets {};", targets.join(", "))
            }
        }
    }

    /// Declarations for the renamed registers, which belong at the top of the function.
    pub fn inner_declarations(&self) -> impl Iterator<Item = String> {
        let registers = self
            .body
            .registers
            .iter()
            .enumerate()
            .filter(|(_, register)| register.nested);
        registers.map(|(index, register)| {
            format!(
                ".reg {} {};",
                register.type_text,
                self.register(RegId::new(index))
            )
        })
    }

    /// A guard as a predicate operand: `%p1` or `!%p1`.
    pub fn guard(&self, guard: Guard) -> String {
        format!(
            "{}{}",
            if guard.negated { "!" } else { "" },
            self.register(guard.register)
        )
    }

    /// What an instruction starts with, up to its mnemonic: `@!%p1 `, or nothing.
    pub fn prefix(&self, instruction: &Instruction<'_>) -> String {
        let guard = instruction
            .guard
            .map(|guard| format!("@{} ", self.guard(guard)));
        guard.unwrap_or_default()
    }

    /// A whole instruction.
    pub fn instruction(&self, instruction: &Instruction<'_>) -> String {
        self.prefix(instruction) + &self.unguarded(instruction)
    }

    /// An instruction without its guard.
    pub fn unguarded(&self, instruction: &Instruction<'_>) -> String {
        let mut text = instruction.mnemonic.to_owned();
        let opener = if instruction.operands.is_empty() {
            ""
        } else {
            " "
        };
        self.write_list(&mut text, [opener, ", ", ";"], &instruction.operands);
        text
    }

    /// An operand.
    pub fn operand(&self, operand: &Operand<'_>) -> String {
        let mut text = String::new();
        self.write_operand(&mut text, operand);
        text
    }

    fn write_list(
        &self,
        text: &mut String,
        [opener, separator, closer]: [&str; 3],
        items: &[Operand<'_>],
    ) {
        text.push_str(opener);
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                text.push_str(separator);
            }
            self.write_operand(text, item);
        }
        text.push_str(closer);
    }

    fn write_operand(&self, text: &mut String, operand: &Operand<'_>) {
        let add_offset = |text: &mut String, offset: i64| {
            if offset != 0 {
                let _ = write!(text, "+{offset}");
            }
        };
        match operand {
            Operand::Register(id) => text.push_str(&self.register(*id)),
            Operand::Part(id, selector) => text.extend([&self.register(*id), *selector]),
            Operand::Not(id) => text.extend(["!", &self.register(*id)]),
            Operand::Special(raw) | Operand::Float(raw) | Operand::Punctuation(raw) => {
                text.push_str(raw)
            }
            Operand::Int(value) => text.push_str(&value.to_string()),
            Operand::Symbol(symbol, offset) => {
                text.push_str(symbol.name);
                add_offset(text, *offset);
            }
            Operand::Label(id) => text.push_str(&self.label(*id)),
            Operand::Address(base, offset) => {
                text.push('[');
                self.write_operand(text, base);
                add_offset(text, *offset);
                text.push(']');
            }
            Operand::Indexed(items) => self.write_list(text, ["[", ", ", "]"], items),
            Operand::Vector(items) => self.write_list(text, ["{", ", ", "}"], items),
            Operand::List(items) => self.write_list(text, ["(", ", ", ")"], items),
            Operand::Pair(items) => self.write_list(text, ["", "|", ""], &items[..]),
            Operand::Expression(items) => self.write_list(text, ["", "", ""], items),
            Operand::Sink => text.push('_'),
        }
    }
}
