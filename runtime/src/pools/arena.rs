//! The GPU memory that holds the pools' shadows, and the kernel that writes it.

use std::ffi::{CString, c_void};
use std::ptr::{from_mut, null_mut};

use gpusafe_ptx::device::shadow::{PAINT, painter};
use gpusafe_uapi::address::WINDOW_BYTES;
use gpusafe_uapi::device::shadow::{MAX_BYTES, STROKES, Stroke};

use crate::cuda::driver::*;
use crate::cuda::vmm::ReadOnlyMemory;
use crate::cuda::{Function, Result, Status, Stream, get};
use crate::metadata::secret_address;

const BLOCK_THREADS: u32 = 256;
/// Enough blocks for one long stroke to fill a GPU.
const MAX_BLOCKS: u32 = 512;

pub struct Arena {
    memory: ReadOnlyMemory,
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
            memory: ReadOnlyMemory::new(device, MAX_BYTES, secret_address())?,
            paint,
        })
    }

    pub fn address(&self) -> u64 {
        self.memory.readable()
    }

    pub fn bytes(&self) -> u64 {
        self.memory.bytes()
    }

    /// Grows towards `bytes`, as far as the limit and the GPU's free memory allow.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        let wanted = bytes.min(MAX_BYTES).next_multiple_of(WINDOW_BYTES);
        match (wanted > self.bytes()).then(|| self.memory.grow(wanted)) {
            None | Some(Err(Status::OUT_OF_MEMORY)) => Ok(()),
            Some(grown) => grown,
        }
    }

    /// Queues the painting of `strokes`, which reflect so many `arrivals`.
    pub fn paint(&self, strokes: &[Stroke], mut arrivals: u32, stream: Stream) -> Result<()> {
        for batch in strokes.chunks(STROKES) {
            let (mut shadow, mut all) = (self.memory.writable(), [Stroke::default(); STROKES]);
            all[..batch.len()].copy_from_slice(batch);
            let rows = u32::try_from(batch.len()).map_err(|_| Status::INVALID_VALUE)?;
            let longest = batch.iter().map(|stroke| stroke.last - stroke.start).max();
            let blocks = (longest.unwrap_or(0) / (16 * BLOCK_THREADS) + 1).min(MAX_BLOCKS);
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
