//! The data of an access, as the 32-bit words in which it lies in memory.

use super::Writer;
use super::code::emit;
use crate::ir::{Operand, Type};

/// The selectors of a vector register's elements.
const LANES: [&str; 4] = [".x", ".y", ".z", ".w"];

/// A new register for each word, or `None` where that is not known or not wanted. Data of less
/// than a word lies in the low bits of one.
pub(super) type Words = Vec<Option<String>>;

impl Writer<'_, '_, '_> {
    /// Copies `data`, whose elements have the type `ty`. A word counts if any of its elements `is_wanted`.
    pub(super) fn words(
        &mut self,
        data: &Operand<'_>,
        ty: Type,
        is_wanted: impl Fn(&Operand<'_>) -> bool,
    ) -> Words {
        let elements = match *data {
            Operand::Register(id) if self.analysis.body[id].lanes > 1 => {
                let lanes = LANES.iter().take(self.analysis.body[id].lanes as usize);
                lanes.map(|lane| Operand::Part(id, lane)).collect()
            }
            _ => data.elements().to_vec(),
        };
        let (per_word, per_element) = (32_u32.div_ceil(ty.bits), ty.bits.div_ceil(32));
        let mut words = Words::new();
        for group in elements.chunks(per_word as usize) {
            let is_wanted = group.iter().any(&is_wanted);
            let pieces = group
                .iter()
                .map(|own| is_wanted.then(|| self.pieces(own, ty))?);
            let mut pieces = pieces
                .collect::<Option<Vec<_>>>()
                .unwrap_or_default()
                .into_iter();
            let first = pieces.next().unwrap_or_default();
            for (piece, at) in pieces.zip((1..).map(|index| index * ty.bits)) {
                let (word, bits) = (&first[0], ty.bits);
                emit!(
                    self.code,
                    "bfi.b32 {word}, {}, {word}, {at}, {bits};",
                    piece[0]
                );
            }
            words.extend((0..per_element as usize).map(|index| first.get(index).cloned()));
        }
        words
    }

    /// One element in 32-bit registers, from its low end.
    fn pieces(&mut self, element: &Operand<'_>, ty: Type) -> Option<Vec<String>> {
        let name = self.names.operand(element);
        let (name, bits) = match *element {
            Operand::Register(id) | Operand::Part(id, _) => match self.analysis.body[id].ty {
                own @ Type { bits: ..32, .. } if own.is_integer() => {
                    let mnemonic = format!("cvt.u32.u{}", own.bits);
                    (self.code.compute(32, &mnemonic, format_args!("{name}")), 32)
                }
                Type { bits: 16, .. } => (format!("{{{name}, {name}}}"), 32),
                own => (name, own.bits),
            },
            // A register of gpusafe's own, as wide as the element.
            Operand::Special(_) if ty.bits == 16 => (format!("{{{name}, {name}}}"), 32),
            Operand::Special(_) | Operand::Int(_) | Operand::Float(_) if ty.bits <= 64 => {
                (self.copy(element, ty.bits.max(32)), ty.bits.max(32))
            }
            _ => return None,
        };
        Some(self.split(&name, bits))
    }

    /// Copies a register or a literal of 32 or 64 bits.
    pub(super) fn copy(&mut self, operand: &Operand<'_>, bits: u32) -> String {
        let kind = if matches!(operand, Operand::Float(_)) {
            'f'
        } else {
            'b'
        };
        let source = self.names.operand(operand);
        (self.code).compute(bits, &format!("mov.{kind}{bits}"), format_args!("{source}"))
    }

    /// Copies a value of at least 32 bits into words.
    pub(super) fn split(&mut self, value: &str, bits: u32) -> Vec<String> {
        if bits == 32 {
            return vec![self.code.compute(32, "mov.b32", format_args!("{value}"))];
        }
        let [low, high] = [(); 2].map(|()| self.code.register(bits / 2));
        emit!(self.code, "mov.b{bits} {{{low}, {high}}}, {value};");
        match bits {
            64 => vec![low, high],
            _ => [self.split(&low, 64), self.split(&high, 64)].concat(),
        }
    }
}
