//! The GPU memory that holds the pools' shadows, and the kernel that writes it.

use std::ffi::{CString, c_void};
use std::ptr::{from_mut, null_mut};

use gpusafe_ptx::device::shadow::{PAINT, painter};
use gpusafe_uapi::address::WINDOW_BYTES;
use gpusafe_uapi::device::shadow::{MOST_BYTES, STROKES, Stroke};

use crate::cuda::driver::*;
use crate::cuda::{Function, Protection, Result, Status, Stream, get, vmm};
use crate::metadata::secret_address;

const BLOCK_THREADS: u32 = 256;
/// Enough blocks for one long stroke to fill a GPU.
const MOST_BLOCKS: u32 = 512;

/// Reserved addresses, at whose start the arena's memory is mapped.
struct View {
    address: u64,
    /// The ends of the mapped pieces.
    ends: Vec<u64>,
    protection: Protection,
}

impl View {
    fn new(hint: u64, protection: Protection) -> Result<Self> {
        Ok(Self {
            address: get(|address| cuMemAddressReserve(address, MOST_BYTES, 0, hint, 0))?,
            ends: Vec::new(),
            protection,
        })
    }

    fn bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    fn append(&mut self, handle: u64, bytes: u64, device: i32) -> Result<()> {
        let start = self.address + self.bytes();
        cuMemMap(start, bytes, 0, handle, 0)?;
        self.ends.push(self.bytes() + bytes);
        vmm::protect(start, bytes, device, self.protection)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        while let Some(end) = self.ends.pop() {
            let _ = cuMemUnmap(self.address + self.bytes(), end - self.bytes());
        }
        let _ = cuMemAddressFree(self.address, MOST_BYTES);
    }
}

/// The same memory mapped twice: read-only where kernels look, writable at a secret address.
pub struct Arena {
    readable: View,
    writable: View,
    device: i32,
    /// Its module dies with the context.
    paint: Function,
}

impl Arena {
    /// An empty arena for the current context, which is on `device`.
    pub fn new(device: i32) -> Result<Self> {
        let text = CString::new(painter()).map_err(|_| Status::INVALID_VALUE)?;
        // SAFETY: the text is PTX, and both it and the name are C strings.
        let paint = unsafe {
            let module = get(|module| cuModuleLoadData(module, text.as_ptr().cast()))?;
            get(|function| cuModuleGetFunction(function, module, PAINT.as_ptr()))?
        };
        Ok(Self {
            readable: View::new(0, Protection::Read)?,
            writable: View::new(secret_address(), Protection::ReadWrite)?,
            device,
            paint,
        })
    }

    pub fn address(&self) -> u64 {
        self.readable.address
    }

    pub fn bytes(&self) -> u64 {
        self.writable.bytes()
    }

    /// Grows towards `bytes`, as far as the limit and the GPU's free memory allow.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        let wanted = bytes.min(MOST_BYTES).next_multiple_of(WINDOW_BYTES);
        let more = wanted.saturating_sub(self.bytes());
        let Some(Ok(handle)) = (more > 0).then(|| vmm::create(self.device, more)) else {
            return Ok(());
        };
        let mapped = (self.readable.append(handle, more, self.device))
            .and_then(|()| self.writable.append(handle, more, self.device));
        cuMemRelease(handle).and(mapped)
    }

    /// Queues the painting of `strokes`, which reflect so many `arrivals`.
    pub fn paint(&self, strokes: &[Stroke], mut arrivals: u32, stream: Stream) -> Result<()> {
        for batch in strokes.chunks(STROKES) {
            let (mut shadow, mut all) = (self.writable.address, [Stroke::default(); STROKES]);
            all[..batch.len()].copy_from_slice(batch);
            let rows = u32::try_from(batch.len()).map_err(|_| Status::INVALID_VALUE)?;
            let longest = batch.iter().map(|stroke| stroke.last - stroke.start).max();
            let blocks = (longest.unwrap_or(0) / (16 * BLOCK_THREADS) + 1).min(MOST_BLOCKS);
            let mut params: [*mut c_void; 3] = [
                from_mut(&mut shadow).cast(),
                from_mut(&mut arrivals).cast(),
                from_mut(&mut all).cast(),
            ];
            let (params, extra) = (params.as_mut_ptr(), null_mut());
            // SAFETY: these are the kernel's parameters, and each stroke lies in the arena.
            unsafe {
                cuLaunchKernel(
                    self.paint,
                    blocks,
                    rows,
                    1,
                    BLOCK_THREADS,
                    1,
                    1,
                    0,
                    stream,
                    params,
                    extra,
                )
            }?;
        }
        Ok(())
    }
}
