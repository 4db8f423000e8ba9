//! Loads, stores and atomics, each judged by the hardware's rules or by the oracle.

use super::{Thread, Value};
use crate::alu::{Compute, number};
use crate::block::Block;
use crate::decode::Decoded;
use crate::memory::{STACK, from_generic, holds, space_of, to_generic};
use crate::{Access, Result, fail};
use gpusafe_ptx::Operation;
use gpusafe_ptx::ir::{Instruction, Operand, StateSpace};

/// The widest access.
const MAX_BYTES: usize = 32;

impl<'r, 'a> Thread<'r, 'a> {
    pub(super) fn load(
        &mut self,
        block: &mut Block<'r, 'a>,
        inst: &Instruction<'_>,
        decoded: &Decoded,
    ) -> Result<()> {
        let (parts, width) = (inst.operands[0].elements(), decoded.ty.bytes() as usize);
        let bytes = &mut [0; MAX_BYTES][..parts.len() * width];
        if let Some(address) = self.admit(
            block,
            &inst.operands[1],
            decoded.space,
            bytes.len(),
            Operation::Read,
        )? {
            self.read(block, address, bytes);
        }
        for (part, bytes) in parts.iter().zip(bytes.chunks(width)) {
            let value = extend(bytes, decoded);
            let mut passed = self
                .passed
                .iter()
                .rev()
                .filter(|_| decoded.space == StateSpace::Param);
            self.set(
                part,
                passed
                    .find(|pointer| pointer.bits == value.bits)
                    .copied()
                    .unwrap_or(value),
            )?;
        }
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        block: &mut Block<'r, 'a>,
        inst: &Instruction<'_>,
        decoded: &Decoded,
    ) -> Result<()> {
        let (parts, width) = (inst.operands[1].elements(), decoded.ty.bytes() as usize);
        let bytes = &mut [0; MAX_BYTES][..parts.len() * width];
        for (part, bytes) in parts.iter().zip(bytes.chunks_mut(width)) {
            let value = self.get(block, part)?;
            bytes.copy_from_slice(&value.bits.to_le_bytes()[..width]);
            if block.oracle && decoded.space == StateSpace::Param && width == 8 {
                self.passed.push(value);
            }
        }
        if let Some(address) = self.admit(
            block,
            &inst.operands[0],
            decoded.space,
            bytes.len(),
            Operation::Write,
        )? {
            self.write(block, address, bytes);
        }
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        block: &mut Block<'r, 'a>,
        inst: &Instruction<'_>,
        decoded: &Decoded,
        function: &Compute,
    ) -> Result<()> {
        let (result, operands) = inst.operands.split_at(usize::from(inst.opcode == "atom"));
        let bytes = &mut [0; 8][..decoded.ty.bytes() as usize];
        if let Some(address) = self.admit(
            block,
            &operands[0],
            decoded.space,
            bytes.len(),
            Operation::Atomic,
        )? {
            self.read(block, address, bytes);
            let mut sources = [extend(bytes, decoded).bits, 0, 0, 0];
            for (source, operand) in sources[1..].iter_mut().zip(&operands[1..]) {
                *source = self.get(block, operand)?.bits;
            }
            self.write(
                block,
                address,
                &function(sources).to_le_bytes()[..bytes.len()],
            );
        }
        result
            .iter()
            .try_for_each(|result| self.set(result, extend(bytes, decoded)))
    }

    /// `cp.async`, whose fourth operand may shorten the read or skip it.
    pub(super) fn copy(&mut self, block: &mut Block<'r, 'a>, inst: &Instruction<'_>) -> Result<()> {
        let count = |operand| {
            self.get(block, operand)
                .map(|value| usize::from(value.bits.to_le_bytes()[0]))
        };
        let size = count(&inst.operands[2])?;
        let has_fourth = inst.operands.len() > 3 + usize::from(inst.has("L2::cache_hint"));
        let wanted = match inst.operands.get(3).filter(|_| has_fourth) {
            Some(skip @ Operand::Register(register)) if self.frame.body[*register].ty.bits == 1 => {
                size * (1 - count(skip)?)
            }
            Some(length) => count(length)?.min(size),
            None => size,
        };
        let bytes = &mut [0; MAX_BYTES][..size];
        if wanted > 0
            && let Some(from) = self.admit(
                block,
                &inst.operands[1],
                StateSpace::Global,
                wanted,
                Operation::Read,
            )?
        {
            self.read(block, from, &mut bytes[..wanted]);
        }
        if let Some(to) = self.admit(
            block,
            &inst.operands[0],
            StateSpace::Shared,
            size,
            Operation::Write,
        )? {
            self.write(block, to, bytes);
        }
        Ok(())
    }

    /// The generic address of an access, unless the oracle suppresses it.
    fn admit(
        &self,
        block: &mut Block<'r, 'a>,
        operand: &Operand<'_>,
        mut space: StateSpace,
        length: usize,
        operation: Operation,
    ) -> Result<Option<u64>> {
        let Operand::Address(base, offset) = operand else {
            return fail("not an address");
        };
        let write = operation != Operation::Read;
        let pointer = self.get(block, base)?;
        let is_param = space == StateSpace::Param;
        if let Operand::Symbol(symbol, _) = &**base {
            space = self.frame.locate(block, symbol)?.1;
        } else if is_param && STACK.contains(&pointer.bits) {
            space = StateSpace::Local;
        }
        let (address, length) = (
            to_generic(space, pointer.bits.wrapping_add_signed(*offset)),
            length as u64,
        );
        let found = space_of(address);
        let inner = from_generic(found, address);
        let aligned = address % length.next_power_of_two() == 0;
        let named = match space {
            StateSpace::Generic => true,
            StateSpace::SharedCluster => found == StateSpace::Shared,
            StateSpace::Global => matches!(
                found,
                StateSpace::Global | StateSpace::Const | StateSpace::Param
            ),
            _ => space == found,
        };
        let reachable = named
            && match found {
                StateSpace::Shared if block.oracle => holds(&block.all_shared(), inner, length),
                // The hardware hands out whole words and more, and checks may touch those.
                StateSpace::Shared => {
                    let all = block.all_shared();
                    holds(&(all.start..all.end.next_multiple_of(8)), inner, length)
                }
                StateSpace::Local => holds(&STACK, inner, length),
                StateSpace::Param => {
                    !write && holds(&(0..block.params.len() as u64), inner, length)
                }
                _ => {
                    block.gpu.allows(address, length, write)
                        && !(write && found == StateSpace::Const)
                }
            };
        if block.oracle && !is_param {
            let legal = match (pointer.object, found) {
                (Some((start, end)), _) => holds(&(start..end), address, length),
                (None, StateSpace::Global) => block.gpu.is_legal(address, length),
                (None, StateSpace::Local) => inner >= self.stack,
                (None, _) => true,
            };
            let place = self
                .frame
                .body
                .place_of(gpusafe_ptx::ir::InstId::new(self.frame.pc));
            let line = place.map_or(0, |place| place.line);
            let access = Access {
                operation,
                phase: self.phase,
                line,
                address,
                length,
                thread: self.index,
                block: block.index,
            };
            if !(legal && aligned && reachable) {
                block.trace.flagged.push(access);
                return Ok(None);
            }
            block.trace.accesses.push(access);
        }
        let verb = if write { "write" } else { "read" };
        match (reachable, aligned) {
            (true, true) => Ok(Some(address)),
            (true, false) => fail(format!(
                "fault: misaligned {verb} of {length} bytes at {address:#x}"
            )),
            (false, _) => fail(format!(
                "fault: illegal {verb} of {length} bytes at {address:#x} ({found:?})"
            )),
        }
    }

    fn read(&self, block: &Block<'_, '_>, address: u64, into: &mut [u8]) {
        match space_of(address) {
            StateSpace::Shared => block.shared.read(address, into),
            StateSpace::Local => self
                .local
                .read(from_generic(StateSpace::Local, address), into),
            StateSpace::Param => {
                let offset =
                    usize::try_from(from_generic(StateSpace::Param, address)).unwrap_or_default();
                into.copy_from_slice(&block.params[offset..][..into.len()]);
            }
            _ => block.gpu.bytes.read(address, into),
        }
    }

    fn write(&mut self, block: &mut Block<'_, '_>, address: u64, from: &[u8]) {
        match space_of(address) {
            StateSpace::Shared => block.shared.write(address, from),
            StateSpace::Local => self
                .local
                .write(from_generic(StateSpace::Local, address), from),
            _ => block.gpu.bytes.write(address, from),
        }
    }
}

/// Loaded bytes, extended as their type says.
fn extend(bytes: &[u8], decoded: &Decoded) -> Value {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    let value = number(u64::from_le_bytes(word), decoded.ty);
    word.copy_from_slice(&value.to_le_bytes()[..8]);
    u64::from_le_bytes(word).into()
}
