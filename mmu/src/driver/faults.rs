//! Hears the GPU's fatal page faults, through an event queue of UVM's tools interface.

use super::device::{AddressSpace, Device, check_status, failed};
use crate::DriverError;
use gpusafe_uapi::nvidia::{self as nv, Ioctl};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::ffi::c_void;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

/// A power of two. The first fault ends its context, so little is lost when the queue fills.
const ENTRIES: u32 = 256;
/// The control block comes first. The driver wants both parts page-aligned, also with 64 KiB pages.
const ENTRIES_OFFSET: usize = 64 << 10;
const QUEUE_BYTES: NonZeroUsize = NonZeroUsize::new(2 * ENTRIES_OFFSET).unwrap();
const _: () = assert!((ENTRIES * nv::EVENT_ENTRY_BYTES) as usize <= ENTRIES_OFFSET);

/// What the faulting instruction tried to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// A load.
    Read,
    /// A store.
    Write,
    /// An atomic operation.
    Atomic,
    /// A prefetch, or not known.
    Other,
}

/// Why the MMU refused an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// No page is there.
    Unmapped,
    /// The page does not allow this access.
    Permission,
    /// Any other cause.
    Other,
}

/// An access that ended its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The start of the 4 KiB page.
    pub address: u64,
    /// What was tried.
    pub access: Access,
    /// Why it failed.
    pub kind: FaultKind,
}

impl From<nv::UvmEventFatalFaultInfo_V1> for Fault {
    fn from(event: nv::UvmEventFatalFaultInfo_V1) -> Self {
        let access = match event.accessType.into() {
            nv::UvmEventMemoryAccessTypeRead => Access::Read,
            nv::UvmEventMemoryAccessTypeWrite => Access::Write,
            nv::UvmEventMemoryAccessTypeAtomic => Access::Atomic,
            _ => Access::Other,
        };
        let kind = match event.faultType.into() {
            nv::UvmFaultTypeInvalidPde | nv::UvmFaultTypeInvalidPte => FaultKind::Unmapped,
            nv::UvmFaultTypeWrite | nv::UvmFaultTypeAtomic => FaultKind::Permission,
            _ => FaultKind::Other,
        };
        Self {
            address: event.address,
            access,
            kind,
        }
    }
}

/// The ring that the driver writes events to.
struct Queue(NonNull<c_void>);

// SAFETY: the mapping belongs to this value alone, and to no thread.
unsafe impl Send for Queue {}

impl Queue {
    fn new() -> Result<Self, DriverError> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // Shared, or a fork could part this process from the pages that the driver has pinned.
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(None, QUEUE_BYTES, access, MapFlags::MAP_SHARED) };
        start
            .map(Self)
            .map_err(|errno| failed("mmap")(errno.into()))
    }

    fn address(&self, offset: usize) -> u64 {
        (self.0.addr().get() + offset) as u64
    }

    fn index(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the offset is that of an index in the control block, which the driver also
        // accesses atomically.
        unsafe { self.0.byte_add(offset).cast().as_ref() }
    }

    fn pop(&mut self) -> Option<Fault> {
        let get_ahead = self.index(offset_of!(nv::UvmToolsEventControlData_V1, get_ahead));
        let get_behind = self.index(offset_of!(nv::UvmToolsEventControlData_V1, get_behind));
        let put_behind = self.index(offset_of!(nv::UvmToolsEventControlData_V1, put_behind));
        let next = get_behind.load(Ordering::Relaxed) % ENTRIES;
        if next == put_behind.load(Ordering::Acquire) {
            return None;
        }
        let offset = ENTRIES_OFFSET + (next * nv::EVENT_ENTRY_BYTES) as usize;
        // SAFETY: the entry lies in the mapping, and the driver leaves it alone until `get_behind`
        // has passed it. Only fatal faults are enabled.
        let event: nv::UvmEventFatalFaultInfo_V1 = unsafe { self.0.byte_add(offset).cast().read() };
        for index in [get_ahead, get_behind] {
            index.store((next + 1) % ENTRIES, Ordering::Release);
        }
        Some(event.into())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping any more. The driver has a reference of its own.
        let _ = unsafe { munmap(self.0, QUEUE_BYTES.get()) };
    }
}

/// Hears the faults of one address space. Its descriptor is readable while some are waiting.
pub struct FaultListener {
    tools: Device,
    queue: Mutex<Queue>,
    process: u32,
}

impl FaultListener {
    /// Listens to this process. CUDA must be initialised.
    pub fn open() -> Result<Self, DriverError> {
        Self::attach(&AddressSpace::of_this_process()?)
    }

    /// Listens to `uvm`, which may be another process's.
    pub fn attach(uvm: &AddressSpace) -> Result<Self, DriverError> {
        let (_, abi) = Device::open_control()?;
        let tools = Device::open("/dev/nvidia-uvm-tools")?;
        let queue = Queue::new()?;
        let mut tracker = nv::UVM_TOOLS_INIT_EVENT_TRACKER_PARAMS {
            queueBuffer: queue.address(ENTRIES_OFFSET),
            queueBufferSize: ENTRIES.into(),
            controlBuffer: queue.address(0),
            allProcessors: 1,
            uvmFd: uvm.as_fd().as_raw_fd().cast_unsigned(),
            ..Default::default()
        };
        abi.tracker.request_first_format(&mut tracker);
        // SAFETY: both buffers lie in the queue's mapping, whose pages the driver pins.
        unsafe { tools.call(&mut tracker) }?;
        check_status(
            nv::UVM_TOOLS_INIT_EVENT_TRACKER_PARAMS::NAME,
            abi.tracker.status(&tracker),
        )?;
        let mut threshold = nv::UVM_TOOLS_SET_NOTIFICATION_THRESHOLD_PARAMS {
            notificationThreshold: 1,
            rmStatus: 0,
        };
        let mut events = nv::UVM_TOOLS_EVENT_QUEUE_ENABLE_EVENTS_PARAMS {
            eventTypeFlags: 1 << nv::UvmEventTypeFatalFault,
            rmStatus: 0,
        };
        // SAFETY: neither call's parameters hold a pointer.
        unsafe {
            tools
                .call(&mut threshold)
                .and_then(|()| tools.call(&mut events))
        }?;
        Ok(Self {
            tools,
            queue: Mutex::new(queue),
            process: std::process::id(),
        })
    }

    /// Takes the waiting faults, oldest first, without waiting for more. A forked child gets none.
    pub fn drain(&self) -> Vec<Fault> {
        if self.process != std::process::id() {
            return Vec::new();
        }
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        std::iter::from_fn(|| queue.pop()).collect()
    }
}

impl AsFd for FaultListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tools.as_fd()
    }
}
