//! How to get from a frame to its caller's: read once from `.eh_frame`, then remembered.

use std::ops::ControlFlow;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, RegisterRule, UnwindContext,
    UnwindSection, X86_64,
};

use crate::memo::{Memo, mix};
use crate::modules::{self, Loaded};

static RULES: Memo<{ 1 << 15 }> = Memo::new();

/// The layout of a frame at one instruction. The return address is the frame's last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    /// `size` counts from the frame pointer instead of the stack pointer.
    pub from_frame_pointer: bool,
    /// Bytes up to the frame's end, which is the caller's stack pointer.
    pub size: u32,
    /// Bytes from the caller's saved frame pointer to the frame's end; zero if it is not saved.
    pub saved_frame_pointer: u16,
}

impl Rule {
    /// Remembered for the outermost frame, and for code whose frames cannot be followed.
    const NONE: u64 = u64::MAX;

    /// The rule for the instruction that holds `address`.
    #[inline]
    pub fn at(address: u64, epoch: u64) -> Option<Self> {
        let key = mix(epoch << 48, address);
        let word = RULES.get(key).unwrap_or_else(|| learn(key, address));
        (word != Self::NONE).then(|| Self::unpack(word))
    }

    fn pack(self) -> u64 {
        u64::from(self.size) << 32
            | u64::from(self.saved_frame_pointer) << 16
            | u64::from(self.from_frame_pointer)
    }

    fn unpack(word: u64) -> Self {
        Self {
            from_frame_pointer: word & 1 != 0,
            size: (word >> 32) as u32,
            saved_frame_pointer: (word >> 16 & 0xffff) as u16,
        }
    }
}

#[cold]
fn learn(key: u64, address: u64) -> u64 {
    let mut rule = None;
    modules::for_each(|module| {
        if !module.contains(address) {
            return ControlFlow::Continue(());
        }
        rule = read(&module, address);
        ControlFlow::Break(())
    });
    let word = rule.map_or(Rule::NONE, Rule::pack);
    RULES.insert(key, word);
    word
}

fn read(module: &Loaded<'_>, address: u64) -> Option<Rule> {
    let index_address = module.unwind_index()?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index_address);
    let index = EhFrameHdr::new(module.bytes_from(index_address)?, NativeEndian);
    let index = index.parse(&bases, 8).ok()?;
    let frames_address = index.eh_frame_ptr().direct().ok()?;
    let frames = EhFrame::new(module.bytes_from(frames_address)?, NativeEndian);
    let bases = bases.set_eh_frame(frames_address);
    let mut context = Box::new(UnwindContext::new());
    let row = index
        .table()?
        .unwind_info_for_address(
            &frames,
            &bases,
            &mut context,
            address,
            EhFrame::cie_from_offset,
        )
        .ok()?;

    let (from_frame_pointer, size) = match *row.cfa() {
        CfaRule::RegisterAndOffset {
            register: X86_64::RSP,
            offset,
        } => (false, offset),
        CfaRule::RegisterAndOffset {
            register: X86_64::RBP,
            offset,
        } => (true, offset),
        _ => return None,
    };
    let saved_frame_pointer = match row.register(X86_64::RBP) {
        Some(RegisterRule::Offset(offset)) => u16::try_from(offset.checked_neg()?).ok()?,
        _ => 0,
    };
    (row.register(X86_64::RA) == Some(RegisterRule::Offset(-8))).then_some(Rule {
        from_frame_pointer,
        size: u32::try_from(size).ok().filter(|size| *size > 0)?,
        saved_frame_pointer,
    })
}
