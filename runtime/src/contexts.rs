//! What the runtime keeps for each CUDA context, and what happens when one ends.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use gpusafe_mmu::Gpu;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::cuda::driver::*;
use crate::cuda::{
    self, ContextHandle, Entered, GreenContext, Relaxed, Result, Status, Stream, StreamInfo, get,
};
use crate::interpose::{Out, hooks};
use crate::metadata::SharedBlock;
use crate::mirror::Mirror;
use crate::process::Runtime;
use crate::{findings, memory, modules};

/// One context, from its first use to its end.
pub struct Context {
    pub handle: ContextHandle,
    /// Never used again, unlike the handle.
    pub id: u64,
    pub gpu: Gpu,
    /// All the memory of that GPU.
    pub total_bytes: u64,
    /// A kernel has failed in it, for good.
    pub failed: AtomicBool,
    stream: Mutex<Option<Stream>>,
    mirror: Mutex<Option<Mirror>>,
    pub heap: Mutex<Option<modules::DeviceHeap>>,
    /// The address of `heap`, or zero.
    pub heap_address: AtomicU64,
    /// How machine code reaches `heap`, once some has asked.
    pub heap_functions: OnceLock<Option<gpusafe_sass::HeapFunctions>>,
    /// The stack limit as the program knows it, if gpusafe has raised the real one, and for what.
    pub stack_limit: Mutex<Option<(u64, modules::Frames)>>,
}

impl Context {
    /// Runs `work` on a stream of gpusafe's own, and waits for it. Neither the program's streams
    /// nor its captures notice.
    pub fn aside<T>(&self, work: impl FnOnce(Stream) -> Result<T>) -> Result<T> {
        const NON_BLOCKING: u32 = 1;
        let (_entered, _relaxed) = (Entered::new(self.handle)?, Relaxed::new());
        let stream = {
            let mut stream = self.stream.lock();
            match *stream {
                Some(stream) => stream,
                // CUDA clamps the priority. The highest has hardware queues of its own, so this
                // stream does not wait behind the program's.
                None => *stream.insert(get(|stream| {
                    cuStreamCreateWithPriority(stream, NON_BLOCKING, -100)
                })?),
            }
        };
        let result = work(stream);
        cuStreamSynchronize(stream).and(result)
    }

    /// The address of the tables' copy in GPU memory, which the first call makes.
    pub fn mirror(&self, runtime: &Runtime) -> Result<u64> {
        let mut mirror = self.mirror.lock();
        if let Some(mirror) = &*mirror {
            return Ok(mirror.address());
        }
        let made = self.aside(|stream| {
            Mirror::new(runtime.shared, &runtime.objects, self.gpu.ordinal, stream)
        })?;
        Ok(mirror.insert(made).address())
    }

    pub fn grow_mirror(&self, bytes: u64) -> Result<()> {
        (self.mirror.lock().as_mut()).map_or(Ok(()), |mirror| {
            self.aside(|stream| mirror.grow(bytes, stream))
        })
    }

    /// Brings the copy up to date for the launch at `position`, which is queued in `stream` next.
    pub fn refresh_mirror(&self, runtime: &Runtime, stream: StreamInfo, position: u64) {
        let positions = [position, runtime.timeline.positions().settled()];
        if let Some(mirror) = &mut *self.mirror.lock()
            && let Err(status) = mirror.refresh(
                runtime.shared,
                &runtime.objects,
                (stream.id, stream.handle),
                positions,
            )
        {
            tracing::debug!("cannot refresh the device tables: {status}");
        }
    }
}

/// Waits for all work of `context`, and reports what that found. Refused during a capture.
pub fn synchronize(runtime: &Runtime, context: &Context) -> Result<()> {
    let _entered = Entered::new(context.handle)?;
    let mut outcome = Ok(());
    runtime.timeline.wait_for_context(context.handle, || {
        outcome = runtime.captures.exclude(cuCtxSynchronize);
        outcome.map(|()| findings::after_wait(runtime)).is_ok()
    });
    outcome
}

/// The contexts in use.
pub struct Contexts {
    shared: &'static SharedBlock,
    live: RwLock<Vec<Arc<Context>>>,
    last_id: AtomicU64,
    /// By device: its primary context, and how often the program has retained it.
    primary: Mutex<FxHashMap<i32, (ContextHandle, u32)>>,
    green: RwLock<FxHashMap<GreenContext, Green>>,
    /// A context for each `cuCtxAttach` that has not been undone.
    attached: Mutex<Vec<ContextHandle>>,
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
    pub fn new(shared: &'static SharedBlock) -> Self {
        Self {
            shared,
            live: RwLock::default(),
            last_id: AtomicU64::new(0),
            primary: Mutex::default(),
            green: RwLock::default(),
            attached: Mutex::default(),
        }
    }

    pub fn all(&self) -> SmallVec<[Arc<Context>; 2]> {
        self.live.read().iter().cloned().collect()
    }

    pub fn find(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        self.live
            .read()
            .iter()
            .find(|context| context.handle == handle)
            .cloned()
    }

    /// The context that `handle` counts as.
    pub fn whole(&self, handle: ContextHandle) -> ContextHandle {
        let green = self.green.read();
        let share = green.values().find(|green| green.handle == handle);
        share.map_or(handle, |green| green.primary)
    }

    fn remove(&self, context: &Context) {
        self.live.write().retain(|live| live.id != context.id);
    }

    fn retained(&self, device: i32, handle: ContextHandle) {
        let mut primary = self.primary.lock();
        let known = primary.entry(device).or_default();
        *known = (handle, known.1 + 1);
    }

    fn green_made(&self, green: GreenContext, device: i32) -> Result<()> {
        let handle = get(|handle| cuCtxFromGreenCtx(handle, green))?;
        // The green context has retained it already, so this only asks for the handle.
        let primary = get(|primary| cuDevicePrimaryCtxRetain(primary, device))?;
        cuDevicePrimaryCtxRelease_v2(device)?;
        self.retained(device, primary);
        self.green.write().insert(
            green,
            Green {
                handle,
                primary,
                device,
            },
        );
        Ok(())
    }

    /// The context that destroying `handle` ends. The driver refuses to destroy a primary one.
    fn destructible(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        let primary = self.primary.lock().values().any(|&(own, _)| own == handle);
        self.find(handle).filter(|_| !primary)
    }

    /// The context that `cuCtxDetach` ends: the current one, if nothing else is attached to it.
    fn detach(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        cuda::current_context().filter(|&current| current == handle)?;
        let mut attached = self.attached.lock();
        if let Some(index) = attached.iter().position(|&own| own == handle) {
            attached.swap_remove(index);
            return None;
        }
        self.destructible(handle)
    }
}

impl Runtime {
    /// This thread's current context.
    pub fn context(&self) -> Result<Arc<Context>> {
        self.context_for(cuda::current_context().ok_or(Status::INVALID_CONTEXT)?)
    }

    #[inline]
    pub fn context_for(&self, handle: ContextHandle) -> Result<Arc<Context>> {
        self.contexts.get(handle)
    }
}

impl Contexts {
    /// The context in which work given to `handle` runs, and that stream.
    #[inline]
    pub fn stream(&self, handle: Stream) -> Result<(Arc<Context>, StreamInfo)> {
        let own = get(|context| cuStreamGetCtx(handle, context))?;
        let context = self.get(own)?;
        let stream = StreamInfo {
            id: cuda::stream_id(handle)?,
            handle,
            context: own,
            parent: context.handle,
        };
        Ok((context, stream))
    }

    #[inline]
    pub fn get(&self, handle: ContextHandle) -> Result<Arc<Context>> {
        self.find(handle).map_or_else(|| self.adopt(handle), Ok)
    }

    #[cold]
    fn adopt(&self, handle: ContextHandle) -> Result<Arc<Context>> {
        let handle = self.whole(handle);
        if let Some(context) = self.find(handle) {
            return Ok(context);
        }
        let (_entered, _relaxed) = (Entered::new(handle)?, Relaxed::new());
        let gpu = cuda::gpu(get(cuCtxGetDevice)?)?;
        let total_bytes = get(|bytes| cuDeviceTotalMem_v2(bytes, gpu.ordinal)).unwrap_or(u64::MAX);
        self.shared.register(handle)?;
        let mut live = self.live.write();
        if let Some(context) = live.iter().find(|context| context.handle == handle) {
            return Ok(context.clone());
        }
        let context = Arc::new(Context {
            handle,
            id: self.last_id.fetch_add(1, Ordering::Relaxed) + 1,
            gpu,
            total_bytes,
            failed: AtomicBool::new(false),
            stream: Mutex::default(),
            mirror: Mutex::default(),
            heap: Mutex::default(),
            heap_address: AtomicU64::new(0),
            heap_functions: OnceLock::new(),
            stack_limit: Mutex::default(),
        });
        live.push(context.clone());
        Ok(context)
    }
}

/// Learns all that a context can still tell. Harmless if it lives on.
pub fn settle(runtime: &Runtime, context: &Context) {
    if let Err(status) = synchronize(runtime, context)
        && status != Status::CAPTURE_UNSUPPORTED
    {
        runtime.explain(status);
        return;
    }
    runtime.with_heap(|heap| heap.verify_canaries(context.gpu.ordinal));
    runtime.findings.await_reports();
    findings::count_repeats(runtime, context, |_| true);
}

/// Lets go of everything that dies with a context.
fn dissolve(runtime: &Runtime, context: &Context) {
    runtime.contexts.remove(context);
    runtime.timeline.context_ended(context.handle);
    context.mirror.lock().take();
    modules::context_ended(runtime, context);
    memory::context_ended(runtime, context);
    runtime.captures.context_ended(runtime, context.handle);
}

/// Hands the shared block to another context if `ended` had registered it.
fn pass_on_registration(runtime: &Runtime, ended: ContextHandle) {
    if runtime.shared.context_ended(ended)
        && let Some(heir) = runtime.contexts.all().first()
    {
        let _relaxed = Relaxed::new();
        if let Err(status) =
            Entered::new(heir.handle).and_then(|_entered| runtime.shared.register(heir.handle))
        {
            runtime.note(format!(
                "the tables could not be mapped again after a context ended: {status}"
            ));
        }
    }
}

/// Ends a context that `destroy` is sure to destroy.
fn end(
    runtime: &Runtime,
    context: Option<Arc<Context>>,
    destroy: impl FnOnce() -> Status,
) -> Status {
    let Some(context) = context else {
        return destroy();
    };
    settle(runtime, &context);
    dissolve(runtime, &context);
    let status = destroy();
    pass_on_registration(runtime, context.handle);
    status
}

fn primary(runtime: &Runtime, device: i32) -> Option<Arc<Context>> {
    let handle = runtime.contexts.primary.lock().get(&device)?.0;
    runtime.contexts.find(handle)
}

/// Libraries can retain a primary context unseen, so only the driver knows whether this release
/// was the last, and only afterwards.
fn release(runtime: &Runtime, device: i32, release: impl FnOnce() -> Status) -> Status {
    let last = runtime
        .contexts
        .primary
        .lock()
        .get_mut(&device)
        .is_some_and(|(_, retained)| {
            *retained = retained.saturating_sub(1);
            *retained == 0
        });
    let Some(context) = primary(runtime, device).filter(|_| !runtime.is_exiting()) else {
        return release();
    };
    if last {
        settle(runtime, &context);
    }
    let paused = runtime.findings.pause_background();
    let status = release();
    let ended = get(|active| cuDevicePrimaryCtxGetState(device, &mut 0, active)) == Ok(0);
    if ended {
        runtime.contexts.remove(&context);
        runtime.timeline.context_ended(context.handle);
    }
    drop(paused);
    if ended {
        dissolve(runtime, &context);
        pass_on_registration(runtime, context.handle);
    }
    status
}

hooks! {
    fn cuDevicePrimaryCtxRetain(context: Out<ContextHandle>, device: i32) =
        |runtime, call| call.then(|| runtime.contexts.retained(device, context.get().unwrap_or_default()));
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(device: i32) =
        |runtime, call| release(runtime, device, || call.forward());
    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(device: i32) =
        |runtime, call| end(runtime, primary(runtime, device), || call.forward());
    fn cuCtxDestroy | cuCtxDestroy_v2(context: ContextHandle) = |runtime, call| {
        runtime.contexts.attached.lock().retain(|&own| own != context);
        end(runtime, runtime.contexts.destructible(context), || call.forward())
    };
    fn cuCtxAttach(context: Out<ContextHandle>, flags: u32) =
        |runtime, call| call.then(|| runtime.contexts.attached.lock().extend(context.get()));
    fn cuCtxDetach(context: ContextHandle) = |runtime, call| end(runtime, runtime.contexts.detach(context), || call.forward());
    fn cuGreenCtxCreate(green: Out<GreenContext>, resources: usize, device: i32, flags: u32) = |runtime, call| call.then(|| {
        if let Err(status) = runtime.contexts.green_made(green.get().unwrap_or_default(), device) {
            tracing::debug!("cannot tell whose share a green context is: {status}");
        }
    });
    fn cuGreenCtxDestroy(green: GreenContext) = |runtime, call| {
        let known = runtime.contexts.green.write().remove(&green);
        known.map_or_else(|| call.forward(), |green| release(runtime, green.device, || call.forward()))
    };
}
