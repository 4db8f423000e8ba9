//! Keyed bytes in the slack at both ends of a placed object, where guard pages cannot reach.
//!
//! Exact checks protect the slack already, so canaries are written only when a kernel without
//! them is about to run. They are read while kernels run, at free, and when a context ends.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard, RwLock};
use rand::RngExt;

use crate::contexts::Context;
use crate::cuda::driver::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use crate::cuda::{Result, Stream};
use crate::findings::host;
use crate::metadata::random;
use crate::objects::{Object, Source};
use crate::process::Runtime;

/// The most bytes on each side.
const SIDE_BYTES: u64 = 512;
/// Objects that one round of the background scan reads.
const SCAN_STEP: usize = 32;

#[derive(Clone)]
struct Canary {
    base: u64,
    size: u64,
    sides: [Range<u64>; 2],
    device: i32,
    /// The position in the history at which it was written.
    written_at: u64,
    /// Launches before this position seemed done when it was last seen whole. One that another
    /// thread was still queueing may not have been, so its last reading goes by `written_at`.
    since: u64,
    /// The background scan reads it. Tensors are too many for that.
    scanned: bool,
}

impl Canary {
    fn of(object: &Object) -> Self {
        let head = object
            .base
            .saturating_sub(SIDE_BYTES)
            .max(object.extent.start)..object.base;
        let tail = object.end()..(object.end() + SIDE_BYTES).min(object.extent.end);
        Self {
            base: object.base,
            size: object.size,
            sides: [head, tail],
            device: object.device,
            written_at: 0,
            since: 0,
            scanned: object.source != Source::Tensor,
        }
    }

    /// Each side's first address and bytes. None is 0x00 or 0xff, the likeliest stray values.
    fn contents(&self, key: &[u8; 32]) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let mut hasher = blake3::Hasher::new_keyed(key);
        let mut stream = hasher
            .update(&self.base.to_le_bytes())
            .update(&self.size.to_le_bytes())
            .finalize_xof();
        self.sides
            .iter()
            .filter(|side| !side.is_empty())
            .map(move |side| {
                let mut bytes = vec![0; side.clone().count()];
                stream.fill(&mut bytes);
                bytes
                    .iter_mut()
                    .for_each(|byte| *byte = (*byte | 0x80) & 0xfe);
                (side.start, bytes)
            })
    }

    fn write(&self, key: &[u8; 32], stream: Stream) -> Result<()> {
        // SAFETY: the side is the object's own slack. CUDA takes pageable bytes before it returns.
        self.contents(key).try_for_each(|(address, bytes)| unsafe {
            cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), stream)
        })
    }

    /// The changed byte nearest to the object.
    fn damage(&self, key: &[u8; 32], stream: Stream) -> Result<Option<u64>> {
        for (address, expected) in self.contents(key) {
            let mut found = vec![0; expected.len()];
            // SAFETY: `found` has this length, and a copy to pageable memory ends before it returns.
            unsafe { cuMemcpyDtoHAsync_v2(found.as_mut_ptr(), address, found.len(), stream) }?;
            let changed = (address..)
                .zip(found.iter().zip(&expected))
                .filter(|(_, (found, expected))| found != expected);
            if let Some(nearest) = changed
                .map(|(address, _)| address)
                .min_by_key(|address| address.abs_diff(self.base))
            {
                return Ok(Some(nearest));
            }
        }
        Ok(None)
    }
}

#[derive(Default)]
pub struct State {
    unwritten: BTreeMap<u64, Canary>,
    written: BTreeMap<u64, Canary>,
    /// Where the background scan goes on.
    cursor: u64,
    stopped: bool,
}

/// All canaries. The lock is held while they are copied, so their memory stays mapped.
pub struct Canaries {
    enabled: bool,
    key: [u8; 32],
    any_unwritten: AtomicBool,
    state: Mutex<State>,
    /// Shared by the threads that have taken a changed canary out of `state` to report it.
    reporting: RwLock<()>,
}

impl Canaries {
    pub fn new(enabled: bool) -> Self {
        Self {
            enabled,
            key: random().random(),
            any_unwritten: AtomicBool::new(false),
            state: Mutex::default(),
            reporting: RwLock::default(),
        }
    }

    pub fn add(&self, object: &Object) {
        let canary = Canary::of(object);
        if self.enabled && canary.sides.iter().any(|side| !side.is_empty()) {
            self.state.lock().unwritten.insert(object.base, canary);
            self.any_unwritten.store(true, Ordering::Release);
        }
    }

    /// Writes the canaries that are missing on the device of `context`.
    #[inline]
    pub fn write_missing(&self, runtime: &Runtime, context: &Context) {
        if !self.any_unwritten.load(Ordering::Acquire) {
            return;
        }
        let position = runtime.history.lock().position();
        let mut state = self.state.lock();
        let (here, elsewhere): (BTreeMap<_, _>, _) = std::mem::take(&mut state.unwritten)
            .into_iter()
            .partition(|(_, canary)| canary.device == context.gpu.ordinal);
        state.unwritten = elsewhere;
        if !here.is_empty()
            && context
                .aside(|stream| {
                    here.values()
                        .try_for_each(|canary| canary.write(&self.key, stream))
                })
                .is_ok()
        {
            for (base, mut canary) in here {
                (canary.written_at, canary.since) = (position, position);
                state.written.insert(base, canary);
            }
        }
        self.any_unwritten
            .store(!state.unwritten.is_empty(), Ordering::Release);
    }

    /// Reads the written canaries at `bases`, and reports the changed ones, once each.
    fn verify(
        &self,
        runtime: &Runtime,
        mut state: MutexGuard<'_, State>,
        bases: impl IntoIterator<Item = u64>,
    ) {
        let settled = runtime.history.lock().settled();
        let contexts = runtime.contexts.all();
        let mut damaged = Vec::new();
        for base in bases {
            let Some(canary) = state.written.get_mut(&base) else {
                continue;
            };
            let context = contexts
                .iter()
                .find(|context| context.gpu.ordinal == canary.device);
            match context.map(|context| context.aside(|stream| canary.damage(&self.key, stream))) {
                Some(Ok(Some(address))) => {
                    damaged.extend(state.written.remove(&base).map(|canary| (address, canary)))
                }
                Some(Ok(None)) => canary.since = canary.since.max(settled),
                Some(Err(_)) | None => {}
            }
        }
        // This does not queue behind a waiting writer, as it must not while `state` is held.
        let _reporting = self.reporting.read_recursive();
        drop(state);
        for (address, canary) in damaged {
            host::bad_canary(runtime, canary.base, address, canary.since);
        }
    }

    /// Waits until other threads have reported what they found, so that the program cannot end first.
    pub fn await_reports(&self) {
        drop(self.reporting.write());
    }

    /// Whether there has been a launch without exact checks at or after a position.
    fn suspects(runtime: &Runtime) -> impl Fn(u64) -> bool + use<> {
        let last = runtime.history.lock().last_unchecked();
        move |position| last.is_some_and(|last| last >= position)
    }

    /// Verifies and forgets the canary of an object that is about to be unmapped.
    pub fn remove(&self, runtime: &Runtime, base: u64) {
        let suspect = Self::suspects(runtime);
        let mut state = self.state.lock();
        if state.unwritten.remove(&base).is_none() {
            let canary = state.written.get(&base);
            if canary.is_some_and(|canary| suspect(canary.written_at)) {
                self.verify(runtime, state, [base]);
                state = self.state.lock();
            }
            state.written.remove(&base);
            drop(state);
            self.await_reports();
        }
    }

    pub fn verify_context(&self, runtime: &Runtime, context: &Context) {
        let suspect = Self::suspects(runtime);
        let state = self.state.lock();
        let here = state
            .written
            .values()
            .filter(|canary| canary.device == context.gpu.ordinal && suspect(canary.written_at));
        let bases: BTreeSet<u64> = here.map(|canary| canary.base).collect();
        self.verify(runtime, state, bases);
        self.await_reports();
    }

    /// Verifies the next few canaries, in the background.
    pub fn scan(&self, runtime: &Runtime) {
        let suspect = Self::suspects(runtime);
        let mut state = self.state.lock();
        let next: Vec<&Canary> = state
            .written
            .range(state.cursor..)
            .map(|(_, canary)| canary)
            .filter(|canary| canary.scanned)
            .take(SCAN_STEP)
            .collect();
        let bases: Vec<u64> = next
            .iter()
            .filter(|canary| suspect(canary.since))
            .map(|canary| canary.base)
            .collect();
        state.cursor = next.get(SCAN_STEP - 1).map_or(0, |last| last.base + 1);
        if !state.stopped && !bases.is_empty() {
            self.verify(runtime, state, bases);
        }
    }

    /// Holds the background scan off while a context may be ending.
    pub fn pause(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Ends the background scan, before CUDA shuts down.
    pub fn stop_scanning(&self) {
        if let Some(mut state) = self.state.try_lock_for(std::time::Duration::from_secs(1)) {
            state.stopped = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn canary(base: u64, size: u64) -> Canary {
        Canary::of(&Object {
            extent: 4096..8192,
            ..Object::new(base, size, Source::Device, Default::default())
        })
    }

    #[test]
    fn sides_stay_within_the_slack() {
        assert_eq!(canary(4096, 4000).sides, [4096..4096, 8096..8192]);
        assert_eq!(canary(7680, 512).sides, [7168..7680, 8192..8192]);
    }

    #[test]
    fn contents_depend_on_key_address_and_size() {
        let tail = |key, base, size| {
            canary(base, size).contents(&[key; 32]).last().unwrap().1[..16].to_vec()
        };
        let plain = tail(1, 4096, 100);
        assert!(plain.iter().all(|&byte| byte != 0 && byte != 0xff));
        for other in [tail(2, 4096, 100), tail(1, 4608, 100), tail(1, 4096, 101)] {
            assert_ne!(plain, other);
        }
    }
}
