//! What a kernel refers to outside its code. Its checked copy must refer to the very same.

use std::collections::BTreeMap;

use crate::analysis::Addresses;
use crate::cubin::{Kernel, Link, Relocation, Variable, is_device_runtime};
use crate::isa::Register;
use crate::{HeapFunctions, Program, Refusal};

/// A function of the driver that a kernel calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callee {
    Malloc,
    Free,
    Assert,
    Other,
}

#[derive(Debug, Default)]
pub struct Links {
    /// The variables that it uses, with their addresses.
    pub variables: Vec<(Variable, u64)>,
    /// Entries of the address bank, by offset, and immediates, by instruction.
    pub addresses: Vec<(u32, u64)>,
    pub immediates: BTreeMap<usize, u32>,
    /// Where the program's own `__constant__` variables start, if it makes a pointer to one. That may
    /// outlive the launch, and so must not lead into the copy's bank.
    pub constants: Option<u64>,
    /// The entries of the address bank that the driver fills in.
    pub kept: Vec<Relocation>,
    /// By instruction.
    pub calls: BTreeMap<usize, Callee>,
    /// If it calls `malloc` or `free`, what it will call instead.
    pub heap: Option<HeapFunctions>,
}

impl Links {
    pub fn resolve(
        kernel: &Kernel<'_>,
        addresses: &Addresses,
        program: &mut dyn Program,
    ) -> Result<Self, Refusal> {
        let mut links = Self::default();
        let is_read = |entry: &&Relocation| {
            addresses
                .bank_reads
                .values()
                .any(|read| read.is_none_or(|read| read == entry.offset))
        };
        for entry in kernel.addresses.iter().filter(is_read) {
            match &entry.link {
                Link::Variable(variable) if entry.is_address() => {
                    let address = links
                        .address(variable, program)?
                        .wrapping_add_signed(entry.addend);
                    links.addresses.push((entry.offset, address));
                }
                _ if entry.is_kept() => links.kept.push(entry.clone()),
                Link::Code(_) if kernel.in_module => {}
                Link::Code(_) => return Err(Refusal::FunctionAddress),
                _ => return Err(entry.unknown()),
            }
        }
        for (&index, relocation) in &kernel.relocations {
            match (&relocation.link, relocation.half()) {
                (Link::Variable(variable), Some(half)) => {
                    let address = links
                        .address(variable, program)?
                        .wrapping_add_signed(relocation.addend);
                    if !kernel.in_module {
                        (links.immediates).insert(index, crate::isa::halves(address)[half]);
                    }
                }
                (Link::Extern(_) | Link::Literal(_) | Link::Code(_), _) => {}
                _ => return Err(relocation.unknown()),
            }
        }
        let points = (kernel.code.iter()).any(|one| kernel.reads_constants_address(one).is_some());
        if let Some((name, offset, _)) = kernel.constants().filter(|_| points) {
            let address = program.variable(&name).ok_or(Refusal::NoVariable(name))?;
            links.constants = Some(address.wrapping_sub(offset));
        }
        for &index in &addresses.absolute_calls {
            links.calls.insert(index, callee(kernel, addresses, index)?);
        }
        let is_of_heap = |callee: &Callee| matches!(callee, Callee::Malloc | Callee::Free);
        if links.calls.values().any(is_of_heap) && !kernel.in_module {
            links.heap = program.heap_functions();
        }
        Ok(links)
    }

    fn address(&mut self, variable: &Variable, program: &mut dyn Program) -> Result<u64, Refusal> {
        if let Some(number) = self.number(variable) {
            return Ok(self.variables[number].1);
        }
        let address = program
            .variable(&variable.name)
            .ok_or_else(|| Refusal::NoVariable(variable.name.clone()))?;
        self.variables.push((variable.clone(), address));
        Ok(address)
    }

    pub fn number(&self, variable: &Variable) -> Option<usize> {
        self.variables.iter().position(|known| known.0 == *variable)
    }

    /// What is called in place of `callee`.
    pub fn heap_function(&self, callee: Callee) -> Option<u64> {
        match callee {
            Callee::Malloc => Some(self.heap?.malloc),
            Callee::Free => Some(self.heap?.free),
            Callee::Assert | Callee::Other => None,
        }
    }

    /// The calls that a failed assertion makes.
    pub fn assertions(&self) -> impl Iterator<Item = usize> {
        let calls = self.calls.iter();
        calls.filter_map(|(&index, &callee)| (callee == Callee::Assert).then_some(index))
    }

    /// The calls that go to [`Links::heap`].
    pub fn heap_calls(&self) -> impl Iterator<Item = (usize, Callee)> {
        let calls = self.calls.iter().map(|(&index, &callee)| (index, callee));
        calls.filter(|call| self.heap_function(call.1).is_some())
    }
}

/// What the absolute call at `index` calls. Code of the original module would run with the copy's
/// constant banks, so it must be a function of the driver.
fn callee(kernel: &Kernel<'_>, addresses: &Addresses, index: usize) -> Result<Callee, Refusal> {
    let relocation = kernel.relocations.get(&index).or_else(|| {
        let (mut register, mut before) = (
            Register::General(kernel.code[index].word.small(24, 8)),
            index,
        );
        loop {
            before = kernel.code[..before]
                .iter()
                .rposition(|one| one.writes.contains(register))?;
            match (
                addresses.bank_reads.get(&before),
                kernel.code[before].moved(),
            ) {
                (Some(&read), _) => {
                    return kernel
                        .addresses
                        .iter()
                        .find(|entry| Some(entry.offset) == read);
                }
                (None, Some(source)) => register = source,
                _ => return kernel.relocations.get(&before),
            }
        }
    });
    match relocation.map(|relocation| &relocation.link) {
        Some(Link::Extern(name)) => match name.as_str() {
            "malloc" => Ok(Callee::Malloc),
            "free" => Ok(Callee::Free),
            "__assertfail" => Ok(Callee::Assert),
            _ if is_device_runtime(name.as_bytes()) && !kernel.in_module => {
                Err(Refusal::DeviceRuntime)
            }
            _ => Ok(Callee::Other),
        },
        _ => Err(Refusal::FunctionAddress),
    }
}
