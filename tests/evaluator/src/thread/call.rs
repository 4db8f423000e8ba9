//! Calls and returns, and the functions that CUDA provides.

use super::{Frame, State, Thread, Value};
use crate::block::Block;
use crate::memory::{GARBAGE, STACK};
use crate::program::{Place, function_address};
use crate::{Error, Program, Result, fail};
use gpusafe_ptx::ir::{Instruction, Operand, StateSpace, Variable};

/// The stack pointer after taking `size` bytes.
pub fn push(stack: u64, size: u64, align: u64) -> Result<u64> {
    let lower = stack.checked_sub(size).map(|lower| lower - lower % align);
    lower
        .filter(|&lower| lower >= STACK.start)
        .ok_or(Error("stack overflow".into()))
}

fn garbage(bytes: u64) -> Vec<u8> {
    (0..bytes).map(|_| GARBAGE).collect()
}

fn word(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .take(8)
        .rev()
        .fold(0, |word, &byte| word << 8 | u64::from(byte))
}

impl<'r, 'a> Frame<'r, 'a> {
    pub fn new(program: &'r Program<'a>, index: usize, stack: u64) -> Result<Self> {
        let (function, loaded) = (&program.module.functions[index], &program.functions[index]);
        let Some(body) = &function.body else {
            return fail(format!("{} has no body", function.name));
        };
        let registers = vec![Value::from(u64::from_le_bytes([GARBAGE; 8])); body.registers.len()];
        let base = push(stack, loaded.frame_bytes, 16)?;
        Ok(Self {
            function,
            body,
            loaded,
            pc: 0,
            registers,
            base,
            caller_stack: stack,
        })
    }
}

impl<'r, 'a> Thread<'r, 'a> {
    pub(super) fn enter(
        &mut self,
        block: &mut Block<'r, 'a>,
        inst: &Instruction<'_>,
    ) -> Result<()> {
        let call = inst.call().ok_or(Error("malformed call".into()))?;
        let (functions, target) = (
            &block.program.module.functions,
            self.get(block, call.target)?.bits,
        );
        let by_address = || {
            functions
                .iter()
                .position(|function| function_address(function.name) == target)
        };
        let index = call
            .callee()
            .map(|id| id.index())
            .or_else(by_address)
            .ok_or(Error("call of no function".into()))?;
        let function = &functions[index];
        let arguments = call
            .arguments
            .iter()
            .map(|argument| self.argument(block, argument))
            .collect::<Result<Vec<_>>>()?;
        if arguments.len() != function.params.len() {
            return fail("wrong number of arguments");
        }
        block.trace.calls += 1;
        if function.body.is_none() {
            let result = match function.name {
                "malloc" => block.gpu.alloc_untracked(word(&arguments[0])),
                "free" | "vprintf" => 0,
                name => {
                    let words = Vec::from_iter(arguments.iter().map(|bytes| word(bytes)));
                    return fail(format!("{name}{words:?} was called"));
                }
            };
            return self.finish_call(block, &[result.to_le_bytes().to_vec()]);
        }
        let frame = Frame::new(block.program, index, self.stack)?;
        self.stack = frame.base;
        self.local
            .write(frame.base, &garbage(frame.loaded.frame_bytes));
        self.callers.push(std::mem::replace(&mut self.frame, frame));
        for ((param, place), bytes) in function
            .params
            .iter()
            .zip(&self.frame.loaded.params)
            .zip(arguments)
        {
            match (param.register, place) {
                (Some(register), _) => {
                    self.set(&Operand::Register(register), word(&bytes).into())?
                }
                (_, &Place::Frame(offset)) => {
                    self.write_local(self.frame.base + offset, param.size, &bytes)
                }
                _ => return fail("call of a kernel"),
            }
        }
        Ok(())
    }

    /// Returns from the running function, and tells whether the thread goes on.
    pub(super) fn leave(&mut self, block: &Block<'r, 'a>) -> Result<bool> {
        let Some(caller) = self.callers.pop() else {
            self.state = State::Done;
            return Ok(false);
        };
        let frame = std::mem::replace(&mut self.frame, caller);
        let result = |(variable, place): (&Variable<'_>, &Place)| match (variable.register, place) {
            (Some(register), _) => frame.registers[register.index()]
                .bits
                .to_le_bytes()
                .to_vec(),
            (_, Place::Frame(offset)) => {
                self.read_local(frame.base + offset, variable.size.unwrap_or(0))
            }
            _ => Vec::new(),
        };
        let results: Vec<_> = frame
            .function
            .returns
            .iter()
            .zip(&frame.loaded.returns)
            .map(result)
            .collect();
        self.stack = frame.caller_stack;
        self.finish_call(block, &results)?;
        Ok(true)
    }

    fn finish_call(&mut self, block: &Block<'_, '_>, results: &[Vec<u8>]) -> Result<()> {
        let call = self.frame.body.instructions[self.frame.pc].call();
        for (operand, bytes) in call.iter().flat_map(|call| call.results).zip(results) {
            match operand {
                Operand::Symbol(symbol, _) => {
                    let (address, _, size) = self.frame.locate(block, symbol)?;
                    self.write_local(address, Some(size), bytes);
                }
                _ => self.set(operand, word(bytes).into())?,
            }
        }
        self.frame.pc += 1;
        Ok(())
    }

    fn argument(&self, block: &Block<'_, '_>, operand: &Operand<'_>) -> Result<Vec<u8>> {
        if let Operand::Symbol(symbol, _) = operand
            && let (address, StateSpace::Local, size) = self.frame.locate(block, symbol)?
        {
            return Ok(self.read_local(address, size));
        }
        Ok(self.get(block, operand)?.bits.to_le_bytes().to_vec())
    }

    fn read_local(&self, address: u64, size: u64) -> Vec<u8> {
        let mut bytes = garbage(size);
        self.local.read(address, &mut bytes);
        bytes
    }

    fn write_local(&mut self, address: u64, size: Option<u64>, bytes: &[u8]) {
        let size = size
            .and_then(|size| usize::try_from(size).ok())
            .unwrap_or(0);
        self.local.write(address, &bytes[..size.min(bytes.len())]);
    }
}
