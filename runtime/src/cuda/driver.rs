//! The driver's own entry points, which bypass gpusafe's hooks.
//!
//! Each is looked up at its first call. One that this driver lacks gives `NOT_FOUND`.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::types::*;
use crate::loader::address_of;

/// A function of libcuda, found on demand.
pub struct Symbol {
    name: &'static CStr,
    address: AtomicUsize,
}

impl Symbol {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str) -> Self {
        match CStr::from_bytes_with_nul(name.as_bytes()) {
            Ok(name) => Self {
                name,
                address: AtomicUsize::new(0),
            },
            Err(_) => panic!("a symbol's name needs one NUL, at its end"),
        }
    }

    pub fn name(&self) -> &'static CStr {
        self.name
    }

    /// The function's address, if the program has loaded a libcuda that has it.
    #[inline]
    pub fn address(&self) -> Option<usize> {
        match self.address.load(Ordering::Relaxed) {
            0 => self.look_up(),
            address => Some(address),
        }
    }

    #[cold]
    fn look_up(&self) -> Option<usize> {
        // SAFETY: the handle is libcuda's, and stays open.
        let address = unsafe { address_of(library()?, self.name) }?;
        self.address.store(address, Ordering::Relaxed);
        Some(address)
    }
}

/// libcuda, if the program has loaded it. The reference is kept, so addresses stay valid.
fn library() -> Option<*mut c_void> {
    static HANDLE: AtomicUsize = AtomicUsize::new(0);
    let mut handle = HANDLE.load(Ordering::Relaxed);
    if handle == 0 {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: with RTLD_NOLOAD no code is loaded or run.
        handle = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), flags) } as usize;
        HANDLE.fetch_max(handle, Ordering::Relaxed);
    }
    (handle != 0).then_some(handle as *mut c_void)
}

/// Declares driver functions. `safe` marks those that take only handles, numbers and references,
/// and touch no host memory but through those references.
macro_rules! functions {
    ($($safety:ident fn $name:ident($($arg:ident: $ty:ty),*);)*) => {
        $(functions!(@$safety $name($($arg: $ty),*));)*
    };
    (@safe $name:ident($($arg:ident: $ty:ty),*)) => {
        pub fn $name($($arg: $ty),*) -> Result<()> { functions!(@call $name($($arg: $ty),*)) }
    };
    (@unsafe $name:ident($($arg:ident: $ty:ty),*)) => {
        /// # Safety
        /// Pointers must be valid as the driver API documents.
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $name($($arg: $ty),*) -> Result<()> { functions!(@call $name($($arg: $ty),*)) }
    };
    (@call $name:ident($($arg:ident: $ty:ty),*)) => {{
        static SYMBOL: Symbol = Symbol::new(concat!(stringify!($name), "\0"));
        let address = SYMBOL.address().ok_or(Status::NOT_FOUND)?;
        // SAFETY: the table below gives each function the signature that cuda.h gives it.
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn($($ty),*) -> Status>(address)($($arg),*)
        }
        .result()
    }};
}

functions! {
    safe fn cuDriverGetVersion(version: &mut i32);
    safe fn cuDeviceGetCount(count: &mut i32);
    safe fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32);
    safe fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32);
    safe fn cuDeviceTotalMem_v2(bytes: &mut u64, device: i32);
    safe fn cuDeviceCanAccessPeer(can: &mut i32, peer: i32, owner: i32);
    safe fn cuDeviceGetMemPool(pool: &mut Pool, device: i32);
    safe fn cuDeviceGetDefaultMemPool(pool: &mut Pool, device: i32);
    safe fn cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32);
    safe fn cuDevicePrimaryCtxRetain(context: &mut ContextHandle, device: i32);
    safe fn cuDevicePrimaryCtxRelease_v2(device: i32);

    safe fn cuCtxGetCurrent(context: &mut ContextHandle);
    safe fn cuCtxGetDevice(device: &mut i32);
    safe fn cuCtxFromGreenCtx(context: &mut ContextHandle, green: GreenContext);
    safe fn cuCtxGetLimit(value: &mut u64, limit: u32);
    safe fn cuCtxSetLimit(limit: u32, value: u64);
    safe fn cuCtxPushCurrent_v2(context: ContextHandle);
    safe fn cuCtxPopCurrent_v2(context: &mut ContextHandle);
    safe fn cuCtxSynchronize();
    safe fn cuCtxRecordEvent(context: ContextHandle, event: Event);
    safe fn cuCtxGetFlags(flags: &mut u32);
    safe fn cuCtxSetFlags(flags: u32);

    safe fn cuStreamCreateWithPriority(stream: &mut Stream, flags: u32, priority: i32);
    safe fn cuStreamGetCtx(stream: Stream, context: &mut ContextHandle);
    safe fn cuStreamIsCapturing(stream: Stream, status: &mut u32);
    safe fn cuStreamGetCaptureInfo_v2(
        stream: Stream, status: &mut u32, id: &mut u64, graph: &mut Graph, after: &mut *const Node, count: &mut usize
    );
    unsafe fn cuStreamUpdateCaptureDependencies(stream: Stream, after: *const Node, count: usize, flags: u32);
    safe fn cuStreamGetId(stream: Stream, id: &mut u64);
    safe fn cuEventCreate(event: &mut Event, flags: u32);
    safe fn cuEventRecord(event: Event, stream: Stream);
    safe fn cuEventQuery(event: Event);
    unsafe fn cuLaunchKernel(
        function: Function, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Stream, params: Pointers, extra: Pointers
    );
    safe fn cuStreamQuery(stream: Stream);
    safe fn cuStreamWaitEvent(stream: Stream, event: Event, flags: u32);
    safe fn cuStreamSynchronize(stream: Stream);
    safe fn cuThreadExchangeStreamCaptureMode(mode: &mut u32);
    unsafe fn cuLaunchHostFunc(stream: Stream, function: unsafe extern "C" fn(*mut c_void), argument: *mut c_void);
    unsafe fn cuStreamWriteValue64_v2(stream: Stream, address: u64, value: u64, flags: u32);

    safe fn cuMemAddressReserve(address: &mut u64, size: u64, alignment: u64, hint: u64, flags: u64);
    safe fn cuMemAddressFree(address: u64, size: u64);
    safe fn cuMemCreate(handle: &mut u64, size: u64, prop: &AllocationProp, flags: u64);
    safe fn cuMemGetAllocationPropertiesFromHandle(prop: &mut AllocationProp, handle: u64);
    safe fn cuMemRelease(handle: u64);
    safe fn cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64);
    safe fn cuMemUnmap(address: u64, size: u64);
    unsafe fn cuMemSetAccess(address: u64, size: u64, access: *const AccessDesc, count: usize);
    safe fn cuMemExportToShareableHandle(fd: &mut i32, handle: u64, kind: u32, flags: u64);
    safe fn cuMemImportFromShareableHandle(handle: &mut u64, fd: usize, kind: u32);
    safe fn cuMemAlloc_v2(address: &mut u64, size: u64);
    safe fn cuMemHostGetDevicePointer_v2(device: &mut u64, host: u64, flags: u32);
    unsafe fn cuMemFree_v2(address: u64);
    unsafe fn cuMemFreeHost(address: u64);
    unsafe fn cuMemHostRegister_v2(address: u64, size: u64, flags: u32);
    unsafe fn cuMemHostUnregister(address: u64);
    unsafe fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, size: usize, stream: Stream);
    unsafe fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, bytes: u64, stream: Stream);
    unsafe fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: Stream);
    unsafe fn cuMemsetD32Async(to: u64, value: u32, count: u64, stream: Stream);
    unsafe fn cuMemcpyPeer(to: u64, to_context: usize, from: u64, from_context: usize, size: u64);
    unsafe fn cuMemcpyPeer_ptds(to: u64, to_context: usize, from: u64, from_context: usize, size: u64);
    unsafe fn cuMemcpyPeerAsync(to: u64, to_context: usize, from: u64, from_context: usize, size: u64, stream: Stream);
    unsafe fn cuMemcpy3DPeer(copy: &Copy3d);
    unsafe fn cuMemcpy3DPeer_ptds(copy: &Copy3d);
    unsafe fn cuMemcpy3DPeerAsync(copy: &Copy3d, stream: Stream);
    unsafe fn cuPointerGetAttribute(value: *mut u32, attribute: u32, address: u64);
    unsafe fn cuMemsetD8Async(to: u64, value: u8, size: u64, stream: Stream);

    unsafe fn cuModuleLoadData(module: *mut Image, image: *const c_void);
    unsafe fn cuModuleGetFunction(function: &mut Function, module: Image, name: *const c_char);
    unsafe fn cuModuleGetGlobal_v2(address: &mut u64, size: &mut u64, module: Image, name: *const c_char);
    unsafe fn cuLibraryGetKernel(kernel: &mut Function, library: Image, name: *const c_char);
    unsafe fn cuLibraryGetGlobal(address: &mut u64, size: &mut u64, library: Image, name: *const c_char);
    unsafe fn cuLibraryLoadData(
        library: *mut Image, code: *const c_void, jit: *mut u32, jit_values: Pointers, jit_count: u32,
        options: *mut u32, values: Pointers, count: u32
    );
    safe fn cuFuncGetParamInfo(function: Function, index: usize, offset: &mut usize, size: &mut usize);
    safe fn cuKernelGetParamInfo(kernel: Function, index: usize, offset: &mut usize, size: &mut usize);
    safe fn cuModuleGetLoadingMode(mode: &mut u32);
    safe fn cuModuleUnload(module: Image);
    safe fn cuFuncGetAttribute(value: &mut i32, attribute: u32, function: Function);
    safe fn cuFuncSetAttribute(function: Function, attribute: u32, value: i32);
    safe fn cuFuncSetCacheConfig(function: Function, config: u32);
    safe fn cuFuncGetModule(module: &mut Image, function: Function);
    safe fn cuKernelGetFunction(function: &mut Function, kernel: Function);
    safe fn cuModuleGetFunctionCount(count: &mut u32, module: Image);
    safe fn cuLibraryGetKernelCount(count: &mut u32, library: Image);
    unsafe fn cuModuleEnumerateFunctions(functions: *mut Function, count: u32, module: Image);
    unsafe fn cuLibraryEnumerateKernels(kernels: *mut Function, count: u32, library: Image);
    safe fn cuKernelGetName(name: &mut *const c_char, kernel: Function);
    safe fn cuFuncGetName(name: &mut *const c_char, function: Function);

    unsafe fn cuLinkCreate_v2(count: u32, options: *mut u32, values: Pointers, state: &mut LinkState);
    unsafe fn cuLinkAddData_v2(
        state: LinkState, kind: u32, data: *const u8, size: usize, name: *const c_char,
        count: u32, options: *mut u32, values: Pointers
    );
    safe fn cuLinkComplete(state: LinkState, cubin: &mut *const u8, size: &mut usize);
    safe fn cuLinkDestroy(state: LinkState);

    unsafe fn cuUserObjectCreate(
        object: &mut UserObject, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), references: u32, flags: u32
    );
    safe fn cuUserObjectRelease(object: UserObject, references: u32);
    safe fn cuGraphRetainUserObject(graph: Graph, object: UserObject, references: u32, flags: u32);
    safe fn cuGraphCreate(graph: &mut Graph, flags: u32);
    unsafe fn cuGraphAddMemcpyNode(node: &mut Node, graph: Graph, after: *const Node, count: usize, copy: &Copy3d, context: ContextHandle);
    unsafe fn cuGraphAddChildGraphNode(node: &mut Node, graph: Graph, after: *const Node, count: usize, child: Graph);
    safe fn cuGraphDestroy(graph: Graph);
    safe fn cuGraphKernelNodeGetAttribute(node: Node, attribute: u32, value: &mut [u64; 8]);
    unsafe fn cuGraphGetNodes(graph: Graph, nodes: *mut Node, count: &mut usize);
    unsafe fn cuGraphGetEdges_v2(graph: Graph, from: *mut Node, to: *mut Node, data: *mut u64, count: &mut usize);
    safe fn cuGraphNodeGetType(node: Node, kind: &mut u32);
    safe fn cuGraphChildGraphNodeGetGraph(node: Node, graph: &mut Graph);
    safe fn cuGraphMemFreeNodeGetParams(node: Node, address: &mut u64);
    safe fn cuGraphMemcpyNodeGetParams(node: Node, params: &mut Copy3d);
    safe fn cuGraphMemsetNodeGetParams(node: Node, params: &mut MemsetNodeParams);
    unsafe fn cuGraphMemAllocNodeGetParams(node: Node, params: *mut AllocNodeParams);
    unsafe fn cuGraphKernelNodeGetParams_v2(node: Node, params: *mut KernelNodeParams);
    unsafe fn cuGraphKernelNodeSetParams_v2(node: Node, params: *const KernelNodeParams);
    unsafe fn cuGraphExecKernelNodeSetParams_v2(exec: GraphExec, node: Node, params: *const KernelNodeParams);
}
