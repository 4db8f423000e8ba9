//! The host's mappings of GPU memory, through the card's first base address register (BAR1).

use super::device::{Device, failed};
use super::rm::{Client, HostAddress};
use crate::{APERTURE_BYTES, Aperture, DriverError, Gpu, MemoryId};
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

/// Some cards have only 256 MiB of BAR1, which the display needs too.
const MAX_MAPPINGS: usize = 8;

struct HostMapping {
    gpu: Gpu,
    memory: MemoryId,
    offset: u64,
    pages: MmapRaw,
    address: HostAddress,
}

/// The real [`Aperture`]. It calls the driver only once it is used.
#[derive(Default)]
pub struct Bar {
    client: Option<Client>,
    /// The one that was used last comes last.
    mappings: VecDeque<HostMapping>,
}

impl Bar {
    fn client(&mut self) -> Result<&mut Client, DriverError> {
        let open = || Client::open(Device::open_control()?.0);
        let client = self.client.take().map_or_else(open, Ok)?;
        Ok(self.client.insert(client))
    }

    fn map(&mut self, gpu: Gpu, memory: MemoryId, offset: u64) -> Result<HostMapping, DriverError> {
        let client = self.client()?;
        let (file, address) = client.map(gpu.uuid, memory.0, offset..offset + APERTURE_BYTES)?;
        let mut options = MmapOptions::new();
        let pages = (options.len(index(APERTURE_BYTES)).map_raw(&file.as_fd()))
            .and_then(|pages| pages.advise(Advice::DontFork).map(|()| pages))
            .map_err(failed("mmap"))
            .inspect_err(|_| _ = client.unmap(gpu.uuid, memory.0, address))?;
        Ok(HostMapping {
            gpu,
            memory,
            offset,
            pages,
            address,
        })
    }

    fn unmap(&mut self, mapping: HostMapping) -> Result<(), DriverError> {
        drop(mapping.pages);
        (self.client()?).unmap(mapping.gpu.uuid, mapping.memory.0, mapping.address)
    }

    /// Where the host has `length` bytes of `memory` from `offset` on, until the next call.
    fn reach(
        &mut self,
        (gpu, memory): (Gpu, MemoryId),
        offset: u64,
        length: usize,
    ) -> Result<*mut u8, DriverError> {
        let within = offset % APERTURE_BYTES;
        assert!(within + length as u64 <= APERTURE_BYTES);
        let is_wanted = |own: &HostMapping| (own.memory, own.offset) == (memory, offset - within);
        let known = self.mappings.iter().position(is_wanted);
        let mapping = (known.and_then(|at| self.mappings.remove(at)))
            .map_or_else(|| self.map(gpu, memory, offset - within), Ok)?;
        let start = mapping.pages.as_mut_ptr().wrapping_add(index(within));
        self.mappings.push_back(mapping);
        if self.mappings.len() > MAX_MAPPINGS
            && let Some(oldest) = self.mappings.pop_front()
        {
            self.unmap(oldest)?;
        }
        Ok(start)
    }
}

fn index(bytes: u64) -> usize {
    usize::try_from(bytes).expect("it is at most 2 MiB")
}

impl Aperture for Bar {
    fn import(&mut self, gpu: Gpu, exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError> {
        self.client()?.import(gpu.uuid, exported).map(MemoryId)
    }

    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError> {
        // The driver ends its side of these with the import.
        self.mappings.retain(|own| own.memory != memory);
        self.client()?.free(memory.0)
    }

    fn read(
        &mut self,
        memory: (Gpu, MemoryId),
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<(), DriverError> {
        let from = self.reach(memory, offset, bytes.len())?;
        // SAFETY: that many bytes are mapped there. A kernel may write some meanwhile, of which either value will do.
        unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn write(
        &mut self,
        memory: (Gpu, MemoryId),
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DriverError> {
        let to = self.reach(memory, offset, bytes.len().max(1))?;
        // SAFETY: that many bytes are mapped there, and at least one.
        unsafe {
            to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            // The processor combines such writes, and the bus posts them. No read overtakes them there.
            std::arch::x86_64::_mm_mfence();
            to.read_volatile();
        }
        Ok(())
    }
}
