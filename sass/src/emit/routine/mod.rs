//! The routines that the slow path calls. [`judge`] records an access of a warp if it is a bug.
//!
//! It takes [`ADDRESS`], [`FLAGS`], [`LENGTH`], and in [`ROOT`] the range of the parameter bank that
//! holds the starts of the objects that the pointer may belong to. It gives in [`FLAGS`] whether the
//! access is to be left out, and in [`ROOT`] bounds that some thread's access lay in.
//!
//! Their branches take all active threads along. What only some of them do is guarded.

mod assertion;
mod harmless;
mod lookup;
mod pairs;
mod parts;
mod record;
mod unwritten;
mod verdict;

use gpusafe_uapi::device::Cause;

pub use self::unwritten::mark;

use super::Job;
use super::assembler::{Assembler, Label};
use crate::isa::encode::{self, imm};
use crate::isa::{Predicate, STACK_POINTER};

/// A pair.
pub const ADDRESS: u8 = 4;
/// The number of the site, and [`flag`]s.
pub const FLAGS: u8 = 6;
/// Zero in threads that skip the access.
pub const LENGTH: u8 = 7;
/// Two pairs: the start and the end of the pointer's own object.
pub const ROOT: u8 = 8;
const ROOT_END: u8 = 10;
/// Likewise of the object at the address.
const TARGET: u8 = 12;
const TARGET_END: u8 = 14;
/// A pair with the offset to return to.
pub const RETURN: u8 = 20;
/// For the moment: a single register, and four pairs. `X` and `Y` can be loaded as one.
const V: u8 = 0;
const W: u8 = 2;
const X: u8 = 16;
const Y: u8 = 18;
const Z: u8 = RETURN;

/// The access has not been found legal.
const BAD: Predicate = Predicate::new(0);
/// And it may yet be.
const OPEN: Predicate = Predicate::new(1);
/// The target is freed, or is a gap between the objects that gpusafe knows.
const DEAD: Predicate = Predicate::new(2);
const UNTRACKED: Predicate = Predicate::new(3);
/// For the moment. Arithmetic on pairs changes `CARRY`.
const P: Predicate = Predicate::new(4);
const Q: Predicate = Predicate::new(5);
const CARRY: Predicate = Predicate::new(6);

pub mod flag {
    use gpusafe_uapi::device::Space;

    pub(super) const SITE: u32 = NOT_IN_WINDOW - 1;
    pub(super) const SPACE_SHIFT: u32 = 20;
    pub(super) const SPACE: u32 = 7 << SPACE_SHIFT;
    /// Only 32-bit offsets lie between the root and the address.
    pub const NARROW: u32 = 1 << 23;
    /// The root is a variable.
    pub const EXACT: u32 = 1 << 24;
    /// The pointer may not come from the root.
    pub const DOUBTFUL: u32 = 1 << 25;
    /// The kernel is stopped if it fails here again and again.
    pub const FATAL: u32 = 1 << 26;
    pub const MISALIGNED: u32 = 1 << 27;
    /// It is a bug if the address is in untracked memory, in another object, or elsewhere in the
    /// allocation that the root is a part of.
    pub(super) const NOT_UNTRACKED: u32 = 1 << 28;
    pub(super) const NOT_OTHER: u32 = 1 << 29;
    pub(super) const NOT_AROUND: u32 = 1 << 30;
    /// The address is in a freed block of the device heap.
    pub(super) const FREED: u32 = 1 << 31;
    /// The access is legal unless the host knows that the address is an object's padding.
    pub(super) const BESIDE: u32 = 1 << 19;
    /// It is a bug if the address is elsewhere in the root's window, whatever the window's list says.
    pub(super) const NOT_IN_WINDOW: u32 = 1 << 18;
    /// Only in the routine for unwritten memory: the word beside it is written.
    pub(super) const LONE_WORD: u32 = MISALIGNED;

    pub const fn space(space: Space) -> u32 {
        (space as u32) << SPACE_SHIFT
    }
}

/// What the slow path keeps below the stack pointer.
pub mod frame {
    pub const ARGUMENTS: i32 = -40;
    pub const BORROWED: i32 = -44;
    pub const SCRATCH: i32 = -48;
    pub(super) const PAIRS: i32 = -96;
    pub(super) const SINGLE: i32 = -100;
    pub(super) const PREDICATES: i32 = -104;
    pub(super) const VERSION: i32 = -108;
    pub const KEEPER: i32 = -112;
    /// Where the shadow of the target starts, or zero.
    pub(super) const SHADOW: i32 = -116;
    pub const VERDICT: i32 = -120;
    pub(super) const FLAGS: i32 = -124;
    /// Not zero if tables that are not exact in time may acquit the access.
    pub(super) const EXCUSABLE: i32 = -128;
    pub const BYTES: u32 = 128;
}

/// Where each routine begins.
#[derive(Clone, Copy)]
pub struct Routines {
    pub judge: Label,
    pub unwritten: Label,
    pub assertion: Label,
}

/// Emits those that are called. `start` is the first instruction of the kernel, which return
/// offsets count from.
pub fn emit(job: &Job<'_>, routines: Routines, start: Label, asm: &mut Assembler) {
    let is_checked = job.sites.counts.checked > 0;
    if is_checked {
        routine(routines.judge, start, asm, |asm| judge(job, asm));
    }
    if is_checked && job.options.uninitialised {
        routine(routines.unwritten, start, asm, |asm| {
            unwritten::emit(job, asm)
        });
    }
    if job.links.assertions().next().is_some() {
        routine(routines.assertion, start, asm, |asm| {
            assertion::emit(job, asm)
        });
    }
}

fn judge(job: &Job<'_>, asm: &mut Assembler) {
    let causes = [
        (flag::MISALIGNED, Cause::Misaligned),
        (flag::FREED, Cause::UseAfterFree),
        (flag::BESIDE, Cause::Beside),
    ];
    if job.options.permissive {
        harmless::keep_flags(asm);
    }
    verdict::emit(job, asm);
    if job.options.permissive {
        harmless::emit(job, asm);
    }
    record::emit(job, Cause::Bounds, &causes, asm);
    asm.has_flag(P, flag::BESIDE);
    asm.clear_if(BAD, P);
    verdict::share_bounds(asm);
    // Only now, since the warp must not remember the target of a bad access.
    if job.options.permissive {
        asm.clear_if(BAD, harmless::HARMLESS);
    }
    asm.add_all([
        encode::mov(FLAGS, imm(0)),
        encode::mov(FLAGS, imm(1)).when(BAD),
    ]);
}

/// Keeps the predicates, and the registers other than the arguments, around `body`.
fn routine(entry: Label, start: Label, asm: &mut Assembler, body: impl FnOnce(&mut Assembler)) {
    asm.bind(entry);
    let slots = || {
        [W, TARGET, TARGET_END, X, Y, RETURN]
            .into_iter()
            .zip((frame::PAIRS..).step_by(8))
    };
    asm.add_all(slots().map(|(pair, slot)| encode::store_local(STACK_POINTER, slot, pair, 8)));
    asm.add(encode::store_local(STACK_POINTER, frame::SINGLE, V, 4));
    asm.add_all([
        encode::save_predicates(V, Predicate::ALL),
        encode::store_local(STACK_POINTER, frame::PREDICATES, V, 4),
    ]);
    body(asm);
    asm.add_all([
        encode::load_local(V, 4, STACK_POINTER, frame::PREDICATES),
        encode::restore_predicates(V, Predicate::ALL),
    ]);
    asm.add(encode::load_local(V, 4, STACK_POINTER, frame::SINGLE));
    asm.add_all(slots().map(|(pair, slot)| encode::load_local(pair, 8, STACK_POINTER, slot)));
    asm.jump(encode::ret(RETURN), start);
}
