//! Handles, status codes and structures of the driver API.

use std::ffi::c_void;
use std::fmt;

pub use gpusafe_memory::driver::{ContextHandle, Event, Pool, Stream, StreamId, StreamInfo};

/// A `CUresult`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Status(pub u32);

/// The result of a driver call.
pub type Result<T> = std::result::Result<T, Status>;

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const INVALID_DEVICE: Self = Self(101);
    pub const INVALID_CONTEXT: Self = Self(201);
    pub const MAP_FAILED: Self = Self(205);
    pub const PEER_ACCESS_UNSUPPORTED: Self = Self(217);
    pub const NOT_FOUND: Self = Self(500);
    pub const NOT_READY: Self = Self(600);
    pub const ILLEGAL_ADDRESS: Self = Self(700);
    pub const ASSERT: Self = Self(710);
    pub const MISALIGNED_ADDRESS: Self = Self(716);
    pub const INVALID_ADDRESS_SPACE: Self = Self(717);
    pub const CAPTURE_UNSUPPORTED: Self = Self(900);

    pub fn is_ok(self) -> bool {
        self == Self::SUCCESS
    }

    /// Whether work has failed for good, so that every later call in its context gives this status.
    pub fn is_sticky(self) -> bool {
        matches!(self.0, 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }

    pub fn result(self) -> Result<()> {
        if self.is_ok() { Ok(()) } else { Err(self) }
    }
}

impl std::error::Error for Status {}

impl From<Result<()>> for Status {
    fn from(result: Result<()>) -> Self {
        result.err().unwrap_or(Self::SUCCESS)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA error {}", self.0)
    }
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub usize);
    )*};
}

handles! {
    /// A `CUgreenCtx`.
    GreenContext,
    /// A `CUmodule` or a `CUlibrary`.
    Image,
    /// A `CUfunction` or a `CUkernel`. Launches take either.
    Function,
    /// A `CUgraph`.
    Graph,
    /// A `CUgraphNode`.
    Node,
    /// A `CUgraphExec`.
    GraphExec,
    /// A `CUuserObject`.
    UserObject,
    /// A `CUlinkState`.
    LinkState,
}

/// `CUdevice_attribute` values.
pub mod device_attribute {
    pub const TEXTURE_ALIGNMENT: u32 = 14;
    pub const CAPABILITY_MAJOR: u32 = 75;
    pub const CAPABILITY_MINOR: u32 = 76;
    pub const CONCURRENT_MANAGED_ACCESS: u32 = 89;
    pub const HOST_POINTERS_FOR_REGISTERED: u32 = 91;
    pub const RDMA_WITH_VMM: u32 = 110;
    pub const MPS_ENABLED: u32 = 133;
    pub const DECOMPRESS_ALGORITHMS: u32 = 136;
}

/// `CUlimit` values.
pub mod limit {
    pub const STACK_SIZE: u32 = 0;
    pub const MALLOC_HEAP_SIZE: u32 = 2;
}

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    pub const DEVICE: u32 = 1;

    pub fn device(id: i32) -> Self {
        Self {
            kind: Self::DEVICE,
            id,
        }
    }
}

/// `CU_MEM_ALLOCATION_TYPE_PINNED`.
pub const ALLOCATION_PINNED: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub const HANDLE_POSIX_FD: u32 = 1;

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Debug, Default)]
pub struct AllocationProp {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32: usize,
    pub compression: u8,
    pub rdma: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

/// `CUmemAccess_flags`.
#[repr(u32)]
#[derive(Clone, Copy, Debug)]
pub enum Protection {
    None = 0,
    Read = 1,
    ReadWrite = 3,
}

/// `CUmemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AccessDesc {
    pub location: Location,
    pub flags: u32,
}

/// `CUmemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PoolProps {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32: usize,
    pub max_size: u64,
    pub usage: u16,
    pub reserved: [u8; 54],
}

/// `CUlaunchConfig`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub stream: Stream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUDA_LAUNCH_PARAMS`.
#[repr(C)]
pub struct LaunchParams {
    function: Function,
    shape: [u32; 7],
    pub stream: Stream,
    params: Pointers,
}

/// `CUlaunchAttribute`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LaunchAttribute {
    pub id: u32,
    pub value: [u64; 8],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION`.
    pub const CLUSTER: u32 = 4;

    /// The event that it has its launch record, if it is `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT` or
    /// `CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT`.
    pub fn event(&self) -> Option<Event> {
        let handle = matches!(self.id, 7 | 12).then(|| self.value[0])?;
        handle.try_into().ok().map(Event)
    }

    /// The blocks in a cluster, from the value of that attribute.
    pub fn cluster_blocks(value: [u64; 8]) -> u32 {
        let sides = [value[0], value[0] >> 32, value[1]].map(|side| side & u64::from(u32::MAX));
        sides
            .into_iter()
            .fold(1, u64::saturating_mul)
            .try_into()
            .unwrap_or(0)
    }
}

/// `CUfunction_attribute`.
pub mod function_attribute {
    pub const SHARED_BYTES: u32 = 1;
    pub const LOCAL_BYTES: u32 = 3;
    pub const REGISTERS: u32 = 4;
    pub const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
    pub const SHARED_CARVEOUT: u32 = 9;
    /// The width, height and depth that its clusters must have.
    pub const CLUSTER: [u32; 3] = [11, 12, 13];
    pub const NON_PORTABLE_CLUSTER_SIZE: u32 = 14;
    pub const CLUSTER_SCHEDULING: u32 = 15;
}

/// The `kernelParams` or `extra` array of a launch.
pub type Pointers = *mut *mut c_void;

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct KernelNodeParams {
    pub function: Function,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub params: Pointers,
    pub extra: Pointers,
    pub kernel: Function,
    pub context: ContextHandle,
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct OldKernelNodeParams {
    function: Function,
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    params: Pointers,
    extra: Pointers,
}

impl From<OldKernelNodeParams> for KernelNodeParams {
    fn from(old: OldKernelNodeParams) -> Self {
        Self {
            function: old.function,
            grid: old.grid,
            block: old.block,
            shared: old.shared,
            params: old.params,
            extra: old.extra,
            kernel: Function::default(),
            context: ContextHandle::default(),
        }
    }
}

/// `CUgraphNodeParams`, as the node type `T`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NodeParams<T> {
    pub kind: u32,
    reserved: [u32; 3],
    pub of_kind: T,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AllocNodeParams {
    pub pool: PoolProps,
    pub access: *const AccessDesc,
    pub access_count: usize,
    pub size: u64,
    pub address: u64,
}

/// `CUgraphNodeType` values.
pub mod node_type {
    pub const KERNEL: u32 = 0;
    pub const MEMCPY: u32 = 1;
    pub const MEMSET: u32 = 2;
    pub const HOST: u32 = 3;
    pub const GRAPH: u32 = 4;
    pub const EVENT_RECORD: u32 = 7;
    pub const SEMAPHORE_WAIT: u32 = 9;
    pub const ALLOC: u32 = 10;
    pub const FREE: u32 = 11;
    pub const BATCH_OF_WORDS: u32 = 12;
    pub const CONDITIONAL: u32 = 13;
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemsetNodeParams {
    pub address: u64,
    pub pitch: u64,
    pub value: u32,
    pub element: u32,
    pub width: u64,
    pub height: u64,
}

/// `CUmemorytype` values.
pub mod memory_type {
    pub const HOST: u32 = 1;
    pub const DEVICE: u32 = 2;
    pub const UNIFIED: u32 = 4;
}

/// The source or destination half of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Side2d {
    pub x: u64,
    pub y: u64,
    pub memory: u32,
    pub host: u64,
    pub device: u64,
    pub array: usize,
    pub pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy2d {
    pub source: Side2d,
    pub destination: Side2d,
    pub width: u64,
    pub height: u64,
}

/// The source or destination half of `CUDA_MEMCPY3D` and `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Side3d {
    pub x: u64,
    pub y: u64,
    pub z: u64,
    pub level: u64,
    pub memory: u32,
    pub host: u64,
    pub device: u64,
    pub array: usize,
    pub context: usize,
    pub pitch: u64,
    pub height: u64,
}

/// `CUDA_MEMCPY3D` and `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Copy3d {
    pub source: Side3d,
    pub destination: Side3d,
    pub width: u64,
    pub height: u64,
    pub depth: u64,
}

/// `CUDA_MEMCPY_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CopyNodeParams {
    flags: [u32; 2],
    pub context: ContextHandle,
    pub copy: Copy3d,
}

/// `CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL`.
pub const SOURCE_READ_DURING_CALL: u32 = 2;

/// `CUmemcpyAttributes`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CopyAttributes {
    pub order: u32,
    hints: [Location; 2],
    flags: u32,
}

/// `CUmemcpy3DOperand`, as a pointer. Lengths count elements, and zero means tightly packed.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct BatchSide {
    pub kind: u32,
    pub address: u64,
    pub row_length: u64,
    pub layer_height: u64,
    pub hint: Location,
}

impl BatchSide {
    pub const POINTER: u32 = 1;
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchCopy3d {
    pub source: BatchSide,
    pub destination: BatchSide,
    pub extent: [u64; 3],
    pub order: u32,
    pub flags: u32,
}

/// `CUstreamBatchMemOpParams`. Only waits and writes have an address.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchWord {
    pub kind: u32,
    pub address: u64,
    pub rest: [u64; 4],
}

impl BatchWord {
    pub const WAIT_32: u32 = 1;
    pub const WRITE_32: u32 = 2;
    pub const WAIT_64: u32 = 4;
    pub const WRITE_64: u32 = 5;
}

/// `CUipcMemHandle`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

const _: () = {
    assert!(size_of::<AllocationProp>() == 32);
    assert!(size_of::<PoolProps>() == 88);
    assert!(size_of::<LaunchConfig>() == 56);
    assert!(size_of::<KernelNodeParams>() == 72);
    assert!(size_of::<AllocNodeParams>() == 120);
    assert!(size_of::<Copy2d>() == 128);
    assert!(size_of::<Copy3d>() == 200);
    assert!(size_of::<CopyAttributes>() == 24);
    assert!(size_of::<BatchCopy3d>() == 112);
    assert!(size_of::<BatchWord>() == 48);
};
