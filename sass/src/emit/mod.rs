//! Writes the checked kernel: the hot code first, then the slow path and the routine that it calls.

mod assembler;
mod compare;
mod hot;
mod refill;
mod routine;
mod slow;
mod timing;

use self::assembler::Assembler;
use self::hot::Labels;
use self::slow::Slow;
use crate::checks::Checks;
use crate::cubin::{Changes, Kernel, Link, offset_of};
use crate::isa::{Flow, RegisterSet, WORD_BYTES, encode, op};
use crate::links::Links;
use crate::parameter::Parameter;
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

pub fn kernel(job: &Job<'_>) -> Result<Changes, Refusal> {
    let mut asm = Assembler::new(job.kernel.arch);
    let labels = Labels {
        entries: job.kernel.code.iter().map(|_| asm.label()).collect(),
        slow: job.checks.0.iter().map(|_| asm.label()).collect(),
        pads: asm.label(),
    };
    let (start, routine) = (asm.here(), asm.label());
    let slow = Slow::new(job, routine);
    let mut hot = hot::emit(job, &labels, &slow, &mut asm);
    pads(job.kernel, &labels, &mut asm);
    if job.sites.counts.checked > 0 {
        slow.emit(&labels, &hot.starts, &mut asm);
        asm.bind(routine);
        routine::emit(job, start, &mut asm);
    }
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
            if call.is_none_or(|call| place(call) - moved[index].1 != offset_of(call - index)) {
                return Err(Refusal::Unknown("a computed return address".into()));
            }
        }
    }
    Ok(())
}
