//! What the checks change in a kernel's sections and attributes.

use gpusafe_plan::Param;

use super::attributes::{self, Attribute};
use super::elf::Section;
use super::kernel::Kernel;
use super::relocations::Relocation;
use crate::Refusal;
use crate::isa::{WORD_BYTES, Word};

/// Beyond so many bytes, parameters are described in another form.
const SMALL_PARAMETERS_BYTES: u32 = 4096;

/// How the checked kernel differs from the original.
#[derive(Debug, Default)]
pub struct Changes {
    pub code: Vec<Word>,
    /// For each original instruction: the offset to enter it at, and its own.
    pub moved: Vec<(u32, u32)>,
    /// The offset of a list of branches, one for each original instruction.
    pub pads: u32,
    pub registers: u8,
    /// Bytes that it needs below the original's deepest frame.
    pub extra_stack: u32,
    /// The appended parameter.
    pub extra: Param,
    /// The known entries of [`super::ADDRESS_BANK`], by offset.
    pub addresses: Vec<(u32, u64)>,
    /// What the driver must still fill in, in that bank and in the code.
    pub bank_relocations: Vec<Relocation>,
    pub code_relocations: Vec<Relocation>,
}

impl Changes {
    pub(super) fn relocations(&self) -> impl Iterator<Item = &Relocation> {
        self.bank_relocations.iter().chain(&self.code_relocations)
    }

    /// Makes `text` the checked kernel's, which has this `symbol`.
    pub(super) fn set_code(&self, text: &mut Section<'_>, symbol: u32) {
        let words = self.code.iter();
        text.data = words.flat_map(|word| word.0.to_le_bytes()).collect();
        // Older toolkits keep the register count here too.
        let registers = if text.info >> 24 == 0 {
            0
        } else {
            self.registers
        };
        text.info = symbol | u32::from(registers) << 24;
    }

    pub(super) fn widen_parameters(&self, kernel: &Kernel<'_>, bank: &mut Section<'_>) {
        let end = kernel.arch.parameter_base() + self.extra.offset + self.extra.size;
        bank.data.to_mut().resize(end as usize, 0);
    }

    /// Raises the registers or the stack that the module states for the kernel.
    pub(super) fn raise(&self, need: &mut Attribute) {
        need.words[1] = match (need.name, need.words[1]) {
            (attributes::REGISTERS, _) => self.registers.into(),
            (_, attributes::UNBOUNDED) | (attributes::MAX_STACK_SIZE, 0) => need.words[1],
            (_, bytes) => bytes.saturating_add(self.extra_stack),
        };
    }

    /// Those of the checked kernel, given the symbols of its externs and of its parameters' section.
    pub(super) fn attributes(
        &self,
        kernel: &Kernel<'_>,
        externs: Vec<u32>,
        bank: u32,
    ) -> Result<Vec<Attribute>, Refusal> {
        let total = self.extra.offset + self.extra.size;
        let is_large = total > SMALL_PARAMETERS_BYTES
            || kernel
                .attributes
                .iter()
                .any(|attribute| attribute.name == attributes::LARGE_PARAMETER);
        let describe = |(number, param): (usize, &Param)| {
            let place = param.offset << 16 | u32::try_from(number).unwrap_or_default();
            match is_large {
                true => Attribute::sized(attributes::LARGE_PARAMETER, vec![0, place, param.size]),
                false => Attribute::sized(
                    attributes::PARAMETER,
                    vec![0, place, param.size << 18 | 0x1f << 12],
                ),
            }
        };
        let params: Vec<_> = kernel.params.iter().chain([&self.extra]).collect();
        let mut kept: Vec<_> = params.into_iter().enumerate().rev().map(describe).collect();
        for mut attribute in kernel.attributes.iter().cloned() {
            for at in attribute.offsets()? {
                attribute.words[at] = self.moved[(attribute.words[at] / WORD_BYTES) as usize].1;
            }
            match attribute.name {
                attributes::PARAMETER
                | attributes::LARGE_PARAMETER
                | attributes::PARAMETER_BANK
                | attributes::PARAMETER_BYTES
                | attributes::EXTERNS => continue,
                attributes::MAX_REGISTERS => {
                    attribute.half = attribute.half.max(self.registers.into())
                }
                attributes::JUMP_TARGETS => {
                    for at in attribute.tables()?.into_iter().flat_map(|table| table.1) {
                        attribute.words[at] += self.pads;
                    }
                }
                _ => {}
            }
            kept.push(attribute);
        }
        if !externs.is_empty() {
            kept.push(Attribute::sized(attributes::EXTERNS, externs));
        }
        let place = total << 16 | kernel.arch.parameter_base();
        kept.push(Attribute::half(
            attributes::PARAMETER_BYTES,
            total.try_into().unwrap_or(u16::MAX),
        ));
        kept.push(Attribute::sized(
            attributes::PARAMETER_BANK,
            vec![bank, place],
        ));
        Ok(kept)
    }
}
