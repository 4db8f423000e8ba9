//! Reads and writes operands: registers, literals, special registers and addresses of variables.

use super::{Frame, Thread, Value};
use crate::alu::mask;
use crate::block::Block;
use crate::memory::{SHARED_START, to_generic};
use crate::program::{Place, float_literal, function_address};
use crate::{Error, Result, fail};
use gpusafe_ptx::ir::{Operand, StateSpace, Symbol, SymbolKind};

impl Frame<'_, '_> {
    /// The address of a variable in its space, that space, and its size. Parameters of calls
    /// are in local memory.
    pub fn locate(
        &self,
        block: &Block<'_, '_>,
        symbol: &Symbol<'_>,
    ) -> Result<(u64, StateSpace, u64)> {
        let unknown = || Error(format!("{} is not declared", symbol.name));
        let place = match symbol.kind {
            SymbolKind::Module(index) => block.program.variables[index],
            SymbolKind::Body(index) => self.loaded.variables[index],
            SymbolKind::Param(index) => self.loaded.params[index],
            SymbolKind::Return(index) => self.loaded.returns[index],
            SymbolKind::Function(_) => {
                return Ok((function_address(symbol.name), StateSpace::Generic, 0));
            }
            SymbolKind::Unknown => return Err(unknown()),
        };
        let variable = block
            .program
            .module
            .variable(self.function, symbol.kind)
            .ok_or_else(unknown)?;
        let size = variable.size.unwrap_or(0);
        Ok(match place {
            Place::Fixed(address) => (address, variable.space, size),
            Place::Frame(offset) => (self.base + offset, StateSpace::Local, size),
            Place::DynamicShared => (
                block.dynamic_shared().start,
                StateSpace::Shared,
                block.call.dynamic_shared.into(),
            ),
        })
    }
}

impl Thread<'_, '_> {
    pub(super) fn get(&self, block: &Block<'_, '_>, operand: &Operand<'_>) -> Result<Value> {
        let bits = match operand {
            Operand::Register(register) => return Ok(self.frame.registers[register.index()]),
            Operand::Int(value) => Some(value.cast_unsigned()),
            Operand::Not(register) => Some(!self.frame.registers[register.index()].bits & 1),
            Operand::Float(text) => {
                float_literal(text, self.frame.loaded.code[self.frame.pc].ty.bits)
            }
            Operand::Special(name) => self.special(block, name),
            Operand::Symbol(symbol, offset) => {
                let (address, space, size) = self.frame.locate(block, symbol)?;
                let start = to_generic(space, address);
                return Ok(Value {
                    bits: address.wrapping_add_signed(*offset),
                    object: Some((start, start + size)),
                });
            }
            _ => None,
        };
        bits.map(Value::from)
            .ok_or_else(|| Error(format!("unknown operand {operand:?}")))
    }

    pub(super) fn set(&mut self, operand: &Operand<'_>, value: Value) -> Result<()> {
        match *operand {
            Operand::Register(register) => {
                let bits = value.bits & mask(self.frame.body[register].ty.bits);
                self.frame.registers[register.index()] = Value { bits, ..value };
                Ok(())
            }
            Operand::Sink => Ok(()),
            _ => fail(format!("cannot write to {operand:?}")),
        }
    }

    fn special(&self, block: &Block<'_, '_>, name: &str) -> Option<u64> {
        if let Some((vector, axis)) = name.split_once('.') {
            let vector = match vector {
                "%tid" => self.index,
                "%ntid" => block.call.block,
                "%ctaid" | "%clusterid" => block.index,
                "%nctaid" | "%nclusterid" => block.call.grid,
                "%cluster_ctaid" => [0; 3],
                "%cluster_nctaid" => [1; 3],
                _ => return None,
            };
            return vector.get("xyz".find(axis)?).map(|&value| value.into());
        }
        let lane = u64::from(self.rank % 32);
        Some(match name {
            "%laneid" => lane,
            "%warpid" => (self.rank / 32).into(),
            "%nwarpid" => 64,
            "%smid" => (block.index[0] % 4).into(),
            "%nsmid" => 4,
            "%gridid" | "%cluster_nctarank" => 1,
            "%cluster_ctarank" | "%is_explicit_cluster" => 0,
            "%lanemask_eq" => 1 << lane,
            "%lanemask_lt" => (1 << lane) - 1,
            "%lanemask_le" => (2 << lane) - 1,
            "%lanemask_ge" => !0 << lane,
            "%lanemask_gt" => !1 << lane,
            "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" => block.trace.instructions,
            "%dynamic_smem_size" => block.call.dynamic_shared.into(),
            "%total_smem_size" => (block.all_shared().end - SHARED_START).next_multiple_of(128),
            "%aggr_smem_size" => block.all_shared().end.next_multiple_of(128),
            "%reserved_smem_offset_begin" => 0,
            "%reserved_smem_offset_end" | "%reserved_smem_offset_cap" => SHARED_START,
            _ => return None,
        })
    }
}
