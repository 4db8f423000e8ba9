//! Which streams are being captured. While any is, gpusafe must not synchronise a context.

use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::thread::ThreadId;
use std::time::Duration;

use gpusafe_memory::timeline::{Queuing, Timeline};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashSet;

use crate::contexts::Contexts;
use crate::cuda::{self, ANY_CAPTURE, ContextHandle, Graph, Node, Result, Status, Stream};
use crate::interpose::{Out, hooks};
use crate::process::Part;

pub static CAPTURES: Part<Captures> = Part::new();

/// A wait that has lasted this long is inside the driver, and may be for the capturing thread.
const PATIENCE: Duration = Duration::from_millis(100);

/// The streams on which a capture was begun. Each thread has a stream of the same handle.
pub struct Captures {
    pub contexts: &'static Contexts,
    pub timeline: &'static Timeline,
    unfinished: Mutex<Unfinished>,
    /// Held for reading by each wait for a context.
    waits: RwLock<()>,
}

/// The graphs that are being made.
#[derive(Default)]
struct Unfinished {
    /// Those that the program builds node by node, until it first uses or destroys them.
    by_hand: FxHashSet<Graph>,
    origins: Vec<Capture>,
}

type Origin = (Stream, Option<ThreadId>);

struct Capture {
    origin: Origin,
    /// The context that its stream dies with.
    context: Option<ContextHandle>,
}

fn origin(stream: Stream) -> Origin {
    (
        stream,
        (stream == Stream::PER_THREAD).then(|| std::thread::current().id()),
    )
}

impl Captures {
    pub fn new(contexts: &'static Contexts, timeline: &'static Timeline) -> Self {
        Self {
            contexts,
            timeline,
            unfinished: Mutex::default(),
            waits: RwLock::default(),
        }
    }

    /// Enters work that `stream` is given next in the timeline, unless it goes into a graph.
    pub fn queue(&self, stream: Stream) -> Option<Queuing<'static>> {
        Some(self.timeline.queue(self.contexts.stream(stream).ok()?.1))
    }

    #[inline]
    pub fn any(&self) -> bool {
        ANY_CAPTURE.load(Ordering::Acquire)
    }

    /// Notes that a graph may have been given pointers to the pooled objects so far.
    pub fn show_objects(&self) {
        self.change(|_| {});
    }

    /// Likewise, after a `change` to the graphs that are being made.
    fn change(&self, change: impl FnOnce(&mut Unfinished)) {
        let mut unfinished = self.unfinished.lock();
        change(&mut unfinished);
        ANY_CAPTURE.store(!unfinished.origins.is_empty(), Ordering::Release);
        let mut objects = self.contexts.objects.write();
        objects.show_to_graphs(self.any() || !unfinished.by_hand.is_empty());
    }

    /// As [`Captures::show_objects`], when the program is done with building `graph`.
    pub fn finished(&self, graph: Graph) {
        self.change(|unfinished| _ = unfinished.by_hand.remove(&graph));
    }

    /// Runs `wait`, which synchronises a context, unless that would invalidate a capture.
    pub fn exclude(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let _waiting = self.waits.read_recursive();
        if self.any() {
            return Err(Status::CAPTURE_UNSUPPORTED);
        }
        wait()
    }

    /// Notes the capture before `begin` makes it, and lets the waits pass that came too early to
    /// see that.
    fn begin(&self, stream: Stream, begin: impl FnOnce() -> Status) -> Status {
        self.begun(stream);
        drop(self.waits.try_write_for(PATIENCE));
        let status = self.timeline.may_capture(stream, begin);
        if !status.is_ok() {
            self.ended(stream);
        }
        status
    }

    fn begun(&self, stream: Stream) {
        let context = (self.contexts.of_stream(stream).ok()).map(|context| context.handle);
        let origin = origin(stream);
        self.change(|unfinished| unfinished.origins.push(Capture { origin, context }));
    }

    fn ended(&self, stream: Stream) {
        self.remove(|origins| {
            // Only once: a refused second begin must not end the first.
            if let Some(index) = origins
                .iter()
                .position(|begun| begun.origin == origin(stream))
            {
                origins.swap_remove(index);
            }
        });
    }

    /// Forgets the captures whose streams die with `context`.
    pub fn context_ended(&self, context: ContextHandle) {
        self.remove(|origins| origins.retain(|begun| begun.context != Some(context)));
    }

    fn remove(&self, remove: impl FnOnce(&mut Vec<Capture>)) {
        if self.any() {
            self.change(|unfinished| remove(&mut unfinished.origins));
        }
    }
}

hooks! {
    for CAPTURES;
    fn cuGraphCreate(graph: Out<Graph>, flags: u32) =
        |captures, call| call.then(|| captures.change(|unfinished| unfinished.by_hand.extend(graph.get())));
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: Stream) =
        |captures, call| captures.begin(call.stream(stream), || call.forward());
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Stream, mode: u32) =
        |captures, call| captures.begin(call.stream(stream), || call.forward());
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        stream: Stream, graph: Graph, after: *const Node, edges: *const c_void, count: usize, mode: u32
    ) = |captures, call| captures.begin(call.stream(stream), || call.forward());
    fn cuStreamBeginRecaptureToGraph | cuStreamBeginRecaptureToGraph_ptsz(
        stream: Stream, mode: u32, graph: Graph, callback: usize, data: *mut c_void
    ) = |captures, call| captures.begin(call.stream(stream), || call.forward());
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Stream, graph: Out<Graph>) = |captures, call| {
        let status = call.forward();
        // A failed call may or may not have ended it.
        if status.is_ok() || !cuda::is_capturing(call.stream(stream)) {
            captures.ended(call.stream(stream));
        }
        status
    };
    fn cuStreamDestroy | cuStreamDestroy_v2(stream: Stream) = |captures, call| {
        captures.ended(stream);
        captures.timeline.stream_ends(stream);
        call.forward()
    };
    fn cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream: Stream, status: Out<u32>) = |_captures, call| {
        // After a stop it seems to succeed, even if the context is gone.
        status.set(0);
        call.forward()
    };
}
