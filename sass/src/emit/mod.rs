//! Writes the checked kernel: the hot code first, then the slow path and the routines that it calls.

mod assembler;
mod compare;
mod hot;
mod probes;
mod refill;
mod routine;
mod slow;
mod timing;

use self::assembler::Assembler;
use self::hot::Labels;
use self::routine::Routines;
use self::slow::Slow;
use crate::checks::Checks;
use crate::cubin::{Changes, Kernel, Link, offset_of};
use crate::isa::{Flow, Instruction, RegisterSet, WORD_BYTES, encode, op};
use crate::links::{Callee, Links};
use crate::parameter::{Parameter, header};
use crate::resources::Resources;
use crate::sites::Sites;
use crate::{Options, Refusal};

/// What the earlier passes have found.
pub struct Job<'a> {
    pub kernel: &'a Kernel<'a>,
    /// The live registers before each instruction.
    pub live: &'a [RegisterSet],
    pub links: &'a Links,
    pub sites: &'a Sites,
    pub resources: &'a Resources,
    pub checks: &'a Checks,
    pub parameter: &'a Parameter,
    pub options: &'a Options,
}

impl Job<'_> {
    /// The program's instruction at `index`, as the copy has it.
    fn instruction(&self, index: usize) -> Instruction {
        let mut instruction = self.kernel.code[index];
        if let Some(&value) = self.links.immediates.get(&index) {
            instruction.word = instruction.word.with(32, 32, value);
        }
        let within = self.kernel.reads_constants_address(&instruction);
        if let Some(within) = within.filter(|_| self.links.constants.is_some()) {
            let field = self.parameter.field(header::CONSTANTS + within);
            instruction.word = instruction.word.with(38, 16, field);
        }
        instruction
    }
}

pub fn kernel(job: &Job<'_>) -> Result<Changes, Refusal> {
    let mut asm = Assembler::new(job.kernel.arch);
    let labels = Labels {
        entries: job.kernel.code.iter().map(|_| asm.label()).collect(),
        slow: job.checks.0.iter().map(|_| asm.label()).collect(),
        pads: asm.label(),
        assertions: job
            .links
            .assertions()
            .map(|call| (call, asm.label()))
            .collect(),
    };
    let start = asm.here();
    let routines = Routines {
        judge: asm.label(),
        unwritten: asm.label(),
        assertion: asm.label(),
    };
    let slow = Slow::new(job, routines);
    let mut hot = hot::emit(job, &labels, &slow, &mut asm);
    pads(job.kernel, &labels, &mut asm);
    slow.emit(&labels, &hot.starts, &mut asm);
    for (&call, &label) in &labels.assertions {
        asm.bind_target(label);
        slow.record_assertion(&mut asm);
        hot::copy(job, call, &labels, &mut hot.relocations, &mut asm);
        hot.offsets[call] = asm.last_offset();
        let after = labels.entries.get(call + 1).unwrap_or(&label);
        asm.jump(encode::branch(), *after);
    }
    routine::emit(job, routines, start, &mut asm);
    let entry = |index: usize| {
        labels
            .entries
            .get(index)
            .and_then(|&label| asm.offset_of(label))
            .unwrap_or_default()
    };
    let moved: Vec<_> = hot
        .offsets
        .iter()
        .enumerate()
        .map(|(index, &own)| (entry(index), own))
        .collect();
    refuse_moved_returns(job, &moved)?;
    for relocation in hot
        .relocations
        .iter_mut()
        .filter(|one| matches!(one.link, Link::Code(_)))
    {
        relocation.addend =
            entry(usize::try_from(relocation.addend / i64::from(WORD_BYTES)).unwrap_or_default())
                .into();
    }
    Ok(Changes {
        moved,
        pads: asm.offset_of(labels.pads).unwrap_or_default(),
        code: asm.finish()?,
        registers: job.resources.registers,
        extra_stack: routine::frame::BYTES.max(job.links.heap.map_or(0, |heap| heap.stack)),
        extra: job.parameter.place,
        addresses: job.links.addresses.clone(),
        bank_relocations: job.links.kept.clone(),
        code_relocations: hot.relocations,
    })
}

/// Returns and jump tables add an offset in the original code to a base. That base becomes a list of
/// branches, laid out as the original code was.
fn pads(kernel: &Kernel<'_>, labels: &Labels, asm: &mut Assembler) {
    asm.settle();
    asm.bind(labels.pads);
    if kernel
        .code
        .iter()
        .any(|instruction| instruction.adds_offset())
    {
        let count = kernel
            .targets()
            .iter()
            .rposition(|&is_target| is_target)
            .map_or(0, |last| last + 1);
        for &entry in &labels.entries[..count] {
            asm.add(encode::branch());
            asm.refer(entry, 0);
        }
    }
}

/// On Ampere, a return address is that of an earlier instruction plus a constant.
fn refuse_moved_returns(job: &Job<'_>, moved: &[(u32, u32)]) -> Result<(), Refusal> {
    let kernel = job.kernel;
    // A call to the heap corrects its own.
    let place = |call: usize| {
        if job.links.heap_calls().any(|own| own.0 == call) {
            moved[call].0
        } else {
            moved[call].1
        }
    };
    for (index, instruction) in kernel.code.iter().enumerate() {
        if instruction.opcode() == op::LEPC && instruction.distance().is_none() {
            let call = (index..kernel.code.len())
                .find(|&at| kernel.code[at].flow(at) == Flow::IndirectCall);
            let has_moved = |call: usize| {
                let returns = job.links.calls.get(&call) != Some(&Callee::Assert);
                returns && place(call) - moved[index].1 != offset_of(call - index)
            };
            if call.is_none_or(has_moved) {
                return Err(Refusal::Unknown("a computed return address".into()));
            }
        }
    }
    Ok(())
}
