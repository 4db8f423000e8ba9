//! Small safe wrappers around the driver's entry points.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use super::driver::*;
use super::types::*;

/// Runs a call that gives its result through one out-parameter.
pub fn get<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

pub fn attribute(device: i32, attribute: u32) -> Result<u32> {
    get(|value| cuDeviceGetAttribute(value, attribute, device)).map(i32::unsigned_abs)
}

/// The device's compute capability, as in `sm_90`.
pub fn sm(device: i32) -> Result<u32> {
    Ok(attribute(device, device_attribute::CAPABILITY_MAJOR)? * 10
        + attribute(device, device_attribute::CAPABILITY_MINOR)?)
}

pub fn current_context() -> Option<ContextHandle> {
    get(cuCtxGetCurrent).ok().filter(|context| context.0 != 0)
}

/// Some stream is being captured, or is about to be.
pub static ANY_CAPTURE: AtomicBool = AtomicBool::new(false);

/// As [`is_capturing`], but without a call unless there is any capture.
#[inline]
pub fn is_captured(stream: Stream) -> bool {
    ANY_CAPTURE.load(Ordering::Acquire) && is_capturing(stream)
}

/// Fails for a stream that is being captured, since asking the driver would invalidate that capture.
#[inline]
pub fn stream_id(stream: Stream) -> Result<StreamId> {
    if is_captured(stream) {
        return Err(Status::CAPTURE_UNSUPPORTED);
    }
    get(|id| cuStreamGetId(stream, id)).map(StreamId)
}

/// A device, as CUDA and the kernel driver each name it.
pub fn gpu(ordinal: i32) -> Result<gpusafe_mmu::Gpu> {
    let uuid = get(|uuid| cuDeviceGetUuid_v2(uuid, ordinal))?;
    Ok(gpusafe_mmu::Gpu { ordinal, uuid })
}

/// Whether work given to `stream` goes into a graph instead of running.
pub fn is_capturing(stream: Stream) -> bool {
    get(|status| cuStreamIsCapturing(stream, status)) != Ok(0)
}

/// Copies a string that the program or the driver owns.
///
/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    Some(text.to_string_lossy().into_owned())
}

/// The parameters of a node, if it is of `kind`.
///
/// # Safety
/// `params` is null or a `CUgraphNodeParams`, and `T` is the member for `kind`.
pub unsafe fn node_params<T: Copy>(params: *const c_void, kind: u32) -> Option<T> {
    (!params.is_null())
        // SAFETY: the caller's promise; the union is larger than any member.
        .then(|| unsafe { params.cast::<NodeParams<T>>().read_unaligned() })
        .filter(|params| params.kind == kind)
        .map(|params| params.of_kind)
}

/// While it lives, a context is current on this thread.
pub struct Entered(());

impl Entered {
    pub fn new(context: ContextHandle) -> Result<Self> {
        cuCtxPushCurrent_v2(context).map(|()| Self(()))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let _ = get(cuCtxPopCurrent_v2);
    }
}

/// While it lives, gpusafe's own calls on this thread do not invalidate a stream capture.
pub struct Relaxed(u32);

impl Relaxed {
    pub fn new() -> Self {
        const RELAXED: u32 = 2;
        let mut mode = RELAXED;
        let _ = cuThreadExchangeStreamCaptureMode(&mut mode);
        Self(mode)
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        let _ = cuThreadExchangeStreamCaptureMode(&mut self.0);
    }
}

/// An event of the current context that records no time.
pub fn new_event() -> Result<Event> {
    const WITHOUT_TIMING: u32 = 2;
    get(|event| cuEventCreate(event, WITHOUT_TIMING))
}

pub fn is_pending(event: Event) -> bool {
    cuEventQuery(event) == Err(Status::NOT_READY)
}

/// The ordinals of the visible devices.
pub fn devices() -> std::ops::Range<i32> {
    0..get(cuDeviceGetCount).unwrap_or(0)
}

/// Makes synchronous copies and memsets of the current context complete before they return.
pub fn sync_memops() -> Result<()> {
    const SYNC_MEMOPS: u32 = 0x80;
    cuCtxSetFlags(get(cuCtxGetFlags)? | SYNC_MEMOPS)
}

/// The mangled name of a `CUfunction` or a `CUkernel`.
pub fn kernel_name(function: Function) -> Option<String> {
    let mut name = std::ptr::null();
    cuFuncGetName(&mut name, function)
        .or_else(|_| cuKernelGetName(&mut name, function))
        .ok()?;
    // SAFETY: the driver gives a C string.
    unsafe { string(name) }
}
