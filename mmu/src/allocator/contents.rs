//! The host's reads and writes of placed memory, which wait for no stream.

use super::Allocator;
use crate::mapper::Block;
use crate::{APERTURE_BYTES, Aperture, Error, Piece, Vmm};
use std::ops::Range;

impl<V: Vmm> Allocator<V> {
    /// Lets [`Self::read`] and [`Self::write`] work, as long as guards are not coarse.
    pub fn use_aperture(&mut self, aperture: Box<dyn Aperture>) {
        self.mapper.use_aperture(aperture);
    }

    /// Fills `bytes` from `address`, in a window or a view. Its pages need not be mapped for kernels.
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        for (block, offset, part) in self.parts(address, bytes.len())? {
            let (aperture, memory) = self.mapper.expose(block)?;
            aperture.read((block.gpu, memory), offset, &mut bytes[part])?;
        }
        Ok(())
    }

    /// Likewise puts `bytes` there. Any kernel that is launched afterwards finds them.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        for (block, offset, part) in self.parts(address, bytes.len())? {
            let (aperture, memory) = self.mapper.expose(block)?;
            aperture.write((block.gpu, memory), offset, &bytes[part])?;
        }
        Ok(())
    }

    /// Repeats `pattern`, whose length divides [`APERTURE_BYTES`], all over a piece of the program's that no view shows.
    pub fn fill(&mut self, piece: Piece, pattern: &[u8]) -> Result<(), Error> {
        self.check_process()?;
        let (aperture, memory) = self.mapper.expose(piece.into())?;
        let filled = ((0..piece.bytes).step_by(pattern.len()))
            .try_for_each(|offset| aperture.write((piece.gpu, memory), offset, pattern));
        self.mapper.forget(piece.into());
        Ok(filled?)
    }

    /// Cuts `length` bytes at `address` into what one call can reach: the memory, the offset in it, and which bytes.
    fn parts(&self, address: u64, length: usize) -> Result<Vec<(Block, u64, Range<usize>)>, Error> {
        self.check_process()?;
        let (mut parts, mut done) = (Vec::new(), 0);
        while done < length {
            let at = address + done as u64;
            let (block, offset) = self.locate(at).ok_or(Error::UnknownObject)?;
            let room = usize::try_from(APERTURE_BYTES - offset % APERTURE_BYTES);
            let end = room.map_or(length, |room| length.min(done + room));
            parts.push((block, offset, done..end));
            done = end;
        }
        Ok(parts)
    }

    fn locate(&self, address: u64) -> Option<(Block, u64)> {
        let window = self.windows.range(..=address).next_back();
        let view = self.views.range(..=address).next_back();
        let in_view = view.and_then(|(_, view)| view.range(..=address).next_back());
        (window
            .map(|(start, window)| (start, &window.block))
            .into_iter())
        .chain(in_view)
        .map(|(start, &block)| (block, address - start))
        .find(|&(block, offset)| offset < block.bytes)
    }
}
