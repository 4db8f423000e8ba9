//! What the runtime keeps for each CUDA context.

mod device_heap;
mod set_up;
pub mod stack;

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use gpusafe_memory::mirror::Mirror;
use gpusafe_memory::objects::Registry;
use gpusafe_memory::timeline::Timeline;
use gpusafe_mmu::Gpu;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use device_heap::DeviceHeap;

use crate::cuda::driver::*;
use crate::cuda::{
    self, ContextHandle, Entered, Event, GreenContext, Relaxed, Result, Status, Stream, StreamInfo,
    get,
};
use crate::interpose::{Out, hooks};
use crate::metadata::SharedBlock;
use crate::mirror::MirrorMemory;
use crate::process::Part;

pub static CONTEXTS: Part<Contexts> = Part::new();

/// One context, from its first use to its end.
pub struct Context {
    all: &'static Contexts,
    pub handle: ContextHandle,
    /// Never used again, unlike the handle.
    pub id: u64,
    pub gpu: Gpu,
    /// All the memory of that GPU.
    pub total_bytes: u64,
    /// A kernel has failed in it, for good.
    pub failed: AtomicBool,
    aside: OnceLock<Stream>,
    background: OnceLock<Stream>,
    set_up: set_up::SetUp,
    mirror: Mutex<Option<Mirror<MirrorMemory>>>,
    pub heap: Mutex<Option<DeviceHeap>>,
    /// The address of `heap`, or zero.
    pub heap_address: AtomicU64,
    /// How machine code reaches `heap`, once some has asked.
    pub heap_functions: OnceLock<Option<gpusafe_sass::HeapFunctions>>,
    /// The stack limit as the program knows it, if gpusafe has raised the real one, and for what.
    stack_limit: Mutex<Option<(u64, stack::Frames)>>,
    /// Written while gpusafe loads code, and read while work is queued that may wait for the program.
    pub loads: RwLock<Drain>,
}

/// The last wait for all the work of a context.
#[derive(Default)]
pub struct Drain {
    /// It follows that work, and dies with the context.
    pub event: Option<Event>,
    /// That work has stood still for too long.
    pub has_stalled: bool,
}

impl Context {
    /// A stream of gpusafe's own, which neither the program's streams nor its captures notice.
    fn own_stream(&self, stream: &OnceLock<Stream>) -> Result<Stream> {
        const NON_BLOCKING: u32 = 1;
        if stream.get().is_none() {
            let (_entered, _relaxed) = (Entered::new(self.handle)?, Relaxed::new());
            // CUDA clamps the priority. A stream that loses a race dies with the context.
            let made = get(|stream| cuStreamCreateWithPriority(stream, NON_BLOCKING, -100))?;
            let _ = stream.set(made);
        }
        stream.get().copied().ok_or(Status::INVALID_CONTEXT)
    }

    /// One for work that nobody waits for.
    pub fn background(&self) -> Result<Stream> {
        self.own_stream(&self.background)
    }

    /// Runs `work` on another, and waits for it. Once streams share the hardware's queues, that can mean waiting for
    /// the program's work. So none of that may be waiting for the caller.
    pub fn aside<T>(&self, work: impl FnOnce(Stream) -> Result<T>) -> Result<T> {
        let stream = self.own_stream(&self.aside)?;
        let (_entered, _relaxed) = (Entered::new(self.handle)?, Relaxed::new());
        let result = work(stream);
        cuStreamSynchronize(stream).and(result)
    }

    /// The address of the tables' copy in GPU memory, which the first call makes.
    pub fn mirror(&self) -> Result<u64> {
        let mut mirror = self.mirror.lock();
        if let Some(mirror) = &*mirror {
            return Ok(mirror.target.address());
        }
        let made = self.set_up(|stream| {
            let memory = MirrorMemory::new(self.all.shared, self.gpu.ordinal, stream)?;
            Ok(Mirror::new(memory, self.all.objects, stream))
        })?;
        Ok(mirror.insert(made).target.address())
    }

    pub fn drop_mirror(&self) {
        self.mirror.lock().take();
    }

    pub fn grow_mirror(&self, bytes: u64) -> Result<()> {
        (self.mirror.lock().as_mut()).map_or(Ok(()), |mirror| {
            self.set_up(|stream| mirror.target.grow(bytes, stream))
        })
    }

    /// Brings the copy up to date for the launch at `position`, which is queued in `stream` next.
    pub fn refresh_mirror(&self, timeline: &Timeline, stream: StreamInfo, position: u64) {
        if let Some(mirror) = &mut *self.mirror.lock() {
            // Under the lock, since growth clears what this copies to.
            self.follow_set_up(stream.handle);
            mirror.refresh((self.all.objects, timeline), stream, position);
        }
    }
}

/// The contexts in use.
pub struct Contexts {
    pub shared: &'static SharedBlock,
    pub objects: &'static RwLock<Registry>,
    known: RwLock<Known>,
}

#[derive(Default)]
struct Known {
    live: Vec<Arc<Context>>,
    last_id: u64,
    /// By device: its primary context, and how often the program has retained it.
    primary: FxHashMap<i32, (ContextHandle, u32)>,
    green: FxHashMap<GreenContext, Green>,
    /// A context for each `cuCtxAttach` that has not been undone.
    attached: Vec<ContextHandle>,
}

impl Known {
    #[inline]
    fn find(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        (self.live.iter().find(|context| context.handle == handle)).cloned()
    }

    /// The driver refuses to destroy a primary context.
    fn destructible(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        let is_primary = self.primary.values().any(|&(own, _)| own == handle);
        self.find(handle).filter(|_| !is_primary)
    }
}

/// A green context. It is a share of its device's primary context, whose memory and modules it
/// uses, and so it counts as that one.
#[derive(Clone, Copy)]
struct Green {
    handle: ContextHandle,
    primary: ContextHandle,
    device: i32,
}

impl Contexts {
    pub fn new(shared: &'static SharedBlock, objects: &'static RwLock<Registry>) -> Self {
        Self {
            shared,
            objects,
            known: RwLock::default(),
        }
    }

    pub fn all(&self) -> SmallVec<[Arc<Context>; 2]> {
        self.known.read().live.iter().cloned().collect()
    }

    pub fn find(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        self.known.read().find(handle)
    }

    /// Some context of that GPU.
    pub fn on(&self, device: i32) -> Option<Arc<Context>> {
        let live = &self.known.read().live;
        (live.iter().find(|context| context.gpu.ordinal == device)).cloned()
    }

    /// The context that `handle` counts as.
    pub fn whole(&self, handle: ContextHandle) -> ContextHandle {
        let green = &self.known.read().green;
        let share = green.values().find(|green| green.handle == handle);
        share.map_or(handle, |green| green.primary)
    }

    pub fn remove(&self, context: &Context) {
        self.known.write().live.retain(|live| live.id != context.id);
    }

    fn retained(&self, device: i32, handle: ContextHandle) {
        let primary = &mut self.known.write().primary;
        let known = primary.entry(device).or_default();
        *known = (handle, known.1 + 1);
    }

    fn green_made(&self, green: GreenContext, device: i32) -> Result<()> {
        let handle = get(|handle| cuCtxFromGreenCtx(handle, green))?;
        // The green context has retained it already, so this only asks for the handle.
        let primary = get(|primary| cuDevicePrimaryCtxRetain(primary, device))?;
        cuDevicePrimaryCtxRelease_v2(device)?;
        self.retained(device, primary);
        self.known.write().green.insert(
            green,
            Green {
                handle,
                primary,
                device,
            },
        );
        Ok(())
    }

    /// The device of `green`, which is about to be destroyed.
    pub fn green_ends(&self, green: GreenContext) -> Option<i32> {
        self.known
            .write()
            .green
            .remove(&green)
            .map(|green| green.device)
    }

    pub fn primary(&self, device: i32) -> Option<Arc<Context>> {
        let known = self.known.read();
        known.find(known.primary.get(&device)?.0)
    }

    /// Counts a release of the primary context. True if the program retains it no more.
    pub fn released(&self, device: i32) -> bool {
        let primary = &mut self.known.write().primary;
        primary.get_mut(&device).is_some_and(|(_, retained)| {
            *retained = retained.saturating_sub(1);
            *retained == 0
        })
    }

    /// The context that `cuCtxDestroy` ends.
    pub fn destroy(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        let mut known = self.known.write();
        known.attached.retain(|&own| own != handle);
        known.destructible(handle)
    }

    /// The context that `cuCtxDetach` ends: the current one, if nothing else is attached to it.
    pub fn detach(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        cuda::current_context().filter(|&current| current == handle)?;
        let mut known = self.known.write();
        if let Some(index) = known.attached.iter().position(|&own| own == handle) {
            known.attached.swap_remove(index);
            return None;
        }
        known.destructible(handle)
    }

    /// This thread's current context.
    pub fn current(&'static self) -> Result<Arc<Context>> {
        self.get(cuda::current_context().ok_or(Status::INVALID_CONTEXT)?)
    }

    /// The context in which work given to `handle` runs.
    pub fn of_stream(&'static self, handle: Stream) -> Result<Arc<Context>> {
        self.get(get(|context| cuStreamGetCtx(handle, context))?)
    }

    /// Likewise, and that stream. Fails if it is being captured.
    #[inline]
    pub fn stream(&'static self, handle: Stream) -> Result<(Arc<Context>, StreamInfo)> {
        let id = cuda::stream_id(handle)?;
        let own = get(|context| cuStreamGetCtx(handle, context))?;
        let context = self.get(own)?;
        let stream = StreamInfo {
            id,
            handle,
            context: own,
            parent: context.handle,
        };
        Ok((context, stream))
    }

    #[inline]
    pub fn get(&'static self, handle: ContextHandle) -> Result<Arc<Context>> {
        self.find(handle).map_or_else(|| self.adopt(handle), Ok)
    }

    #[cold]
    fn adopt(&'static self, handle: ContextHandle) -> Result<Arc<Context>> {
        let handle = self.whole(handle);
        if let Some(context) = self.find(handle) {
            return Ok(context);
        }
        let (_entered, _relaxed) = (Entered::new(handle)?, Relaxed::new());
        let gpu = cuda::gpu(get(cuCtxGetDevice)?)?;
        let total_bytes = get(|bytes| cuDeviceTotalMem_v2(bytes, gpu.ordinal)).unwrap_or(u64::MAX);
        self.shared.register(handle)?;
        let mut known = self.known.write();
        if let Some(context) = known.find(handle) {
            return Ok(context);
        }
        known.last_id += 1;
        let context = Arc::new(Context {
            all: self,
            handle,
            id: known.last_id,
            gpu,
            total_bytes,
            failed: AtomicBool::new(false),
            aside: OnceLock::new(),
            background: OnceLock::new(),
            set_up: Default::default(),
            mirror: Mutex::default(),
            heap: Mutex::default(),
            heap_address: AtomicU64::new(0),
            heap_functions: OnceLock::new(),
            stack_limit: Mutex::default(),
            loads: RwLock::default(),
        });
        known.live.push(context.clone());
        Ok(context)
    }
}

hooks! {
    for CONTEXTS;
    fn cuDevicePrimaryCtxRetain(context: Out<ContextHandle>, device: i32) =
        |contexts, call| call.then(|| contexts.retained(device, context.get().unwrap_or_default()));
    fn cuCtxAttach(context: Out<ContextHandle>, flags: u32) =
        |contexts, call| call.then(|| contexts.known.write().attached.extend(context.get()));
    fn cuGreenCtxCreate(green: Out<GreenContext>, resources: usize, device: i32, flags: u32) = |contexts, call| call.then(|| {
        if let Err(status) = contexts.green_made(green.get().unwrap_or_default(), device) {
            tracing::debug!("cannot tell whose share a green context is: {status}");
        }
    });
}
