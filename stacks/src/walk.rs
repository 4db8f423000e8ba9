//! The walk up an x86-64 stack. It reads only memory that it knows is there.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use crate::rules::Rule;

const WORD: u64 = 8;
const PAGE: u64 = 4096;
/// With no limit on the stack, the main thread's reaches down to the heap, which grows into it.
const LARGEST_TRUSTED_STACK: u64 = 64 << 20;

/// The registers that unwinding needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registers {
    instruction: u64,
    stack: u64,
    frame: u64,
}

impl Registers {
    /// Those of the caller, whose frame must stay live while they are used.
    #[inline(always)]
    pub fn here() -> Self {
        let (instruction, stack, frame);
        // SAFETY: it only copies registers. Naming the outputs keeps them from being `rbp`.
        unsafe {
            std::arch::asm!(
                "lea rax, [rip]",
                "mov rcx, rsp",
                "mov rdx, rbp",
                out("rax") instruction,
                out("rcx") stack,
                out("rdx") frame,
                options(nomem, nostack, preserves_flags),
            );
        }
        Self {
            instruction,
            stack,
            frame,
        }
    }

    #[inline]
    fn of_caller(self, epoch: u64, memory: &mut Memory) -> Option<Self> {
        let rule = Rule::at(self.instruction, epoch)?;
        let base = if rule.from_frame_pointer {
            self.frame
        } else {
            self.stack
        };
        let end = base
            .checked_add(rule.size.into())
            .filter(|end| *end > self.stack)?;
        let frame = match rule.saved_frame_pointer {
            0 => self.frame,
            offset => memory.read(end.wrapping_sub(offset.into()))?,
        };
        Some(Self {
            // The byte before the return address belongs to the call, even one that never returns.
            instruction: memory.read(end.wrapping_sub(WORD))?.checked_sub(1)?,
            stack: end,
            frame,
        })
    }
}

/// The addresses of the calls that led to `start`, after its own, as many as fit `buffer`.
#[inline]
pub(crate) fn walk(start: Registers, epoch: u64, buffer: &mut [u64]) -> &[u64] {
    let mut memory = Memory::around(start.stack);
    let mut registers = Some(start);
    let mut depth = 0;
    while let (Some(current), Some(call)) = (registers, buffer.get_mut(depth)) {
        *call = current.instruction;
        depth += 1;
        registers = current.of_caller(epoch, &mut memory);
    }
    &buffer[..depth]
}

/// Reads of the stack that cannot fault, whatever the unwind rules say.
struct Memory {
    /// The addresses at which a word is known to be readable.
    readable: Range<u64>,
}

impl Memory {
    #[inline]
    fn around(stack_pointer: u64) -> Self {
        thread_local! {
            static STACK: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
        }
        let (low, high) = STACK.get().unwrap_or_else(|| {
            let bounds = thread_stack().unwrap_or_default();
            STACK.set(Some(bounds));
            bounds
        });
        // Elsewhere the thread runs a coroutine or a signal handler, on a stack of unknown size.
        let end = if (low..high).contains(&stack_pointer) {
            high
        } else {
            0
        };
        Self {
            readable: stack_pointer..end,
        }
    }

    #[inline]
    fn read(&mut self, address: u64) -> Option<u64> {
        if !address.is_multiple_of(WORD) {
            return None;
        }
        if !self.readable.contains(&address) {
            self.readable = readable_page(address)?;
        }
        // SAFETY: the word is aligned, and in this thread's stack or a page that was just read.
        Some(unsafe { ptr::read_volatile(address as *const u64) })
    }
}

/// The page that holds `address`, if the kernel can read it for us.
#[cold]
fn readable_page(address: u64) -> Option<Range<u64>> {
    let mut byte = 0u8;
    let span = |iov_base| libc::iovec {
        iov_base,
        iov_len: 1,
    };
    let (to, from) = (
        span((&raw mut byte).cast()),
        span(address as *mut libc::c_void),
    );
    // SAFETY: the kernel writes only `byte`, and answers a bad source with an error.
    let copied = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    let page = address & !(PAGE - 1);
    (copied == 1).then(|| page..page + PAGE)
}

#[cold]
fn thread_stack() -> Option<(u64, u64)> {
    let mut attributes = MaybeUninit::uninit();
    let (mut low, mut size) = (ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only after the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    let high = low as u64 + size as u64;
    Some((high - LARGEST_TRUSTED_STACK.min(size as u64), high))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wild_registers_end_the_walk() {
        let here = Registers::here();
        for stack in [0, 8, 0x1001, 1 << 46, u64::MAX - 7, here.stack + 3] {
            let wild = Registers {
                stack,
                frame: stack,
                ..here
            };
            assert_eq!(walk(wild, 0, &mut [0; 8]), [here.instruction]);
        }
    }
}
