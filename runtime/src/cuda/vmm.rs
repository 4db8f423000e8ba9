//! CUDA's virtual memory calls: for the allocator, and for mappings of the runtime's own.

use std::os::fd::{FromRawFd, OwnedFd};

use gpusafe_mmu::{CudaError, Handle, Vmm};

use super::driver::*;
use super::*;

impl From<Status> for CudaError {
    fn from(status: Status) -> Self {
        Self(status.0)
    }
}

/// Physical memory on a device that can be exported. Like that of `cuMemAlloc`, it serves RDMA and the
/// decompression engine where the device allows.
pub fn create(device: i32, bytes: u64) -> Result<u64> {
    const FOR_DECOMPRESSION: u16 = 2;
    let has = |what| attribute(device, what).is_ok_and(|value| value != 0);
    let create = |usage| {
        let prop = AllocationProp {
            kind: ALLOCATION_PINNED,
            handle_types: HANDLE_POSIX_FD,
            location: Location::device(device),
            rdma: has(device_attribute::RDMA_WITH_VMM).into(),
            usage,
            ..AllocationProp::default()
        };
        get(|handle| cuMemCreate(handle, bytes, &prop, 0))
    };
    if has(device_attribute::DECOMPRESS_ALGORITHMS) {
        create(FOR_DECOMPRESSION).or_else(|_| create(0))
    } else {
        create(0)
    }
}

pub fn protect(address: u64, bytes: u64, device: i32, protection: Protection) -> Result<()> {
    let access = AccessDesc {
        location: Location::device(device),
        flags: protection as u32,
    };
    // SAFETY: `access` is one valid descriptor.
    unsafe { cuMemSetAccess(address, bytes, &access, 1) }
}

/// Physical memory mapped at addresses of its own, until dropped.
pub struct Mapping {
    address: u64,
    bytes: u64,
}

impl Mapping {
    /// Maps all of `handle` for `device`, at `hint` if that is free.
    pub fn new(
        handle: u64,
        bytes: u64,
        hint: u64,
        device: i32,
        protection: Protection,
    ) -> Result<Self> {
        let address = get(|address| cuMemAddressReserve(address, bytes, 0, hint, 0))?;
        let mapping = Self { address, bytes };
        cuMemMap(address, bytes, 0, handle, 0)?;
        mapping.protect(device, protection)?;
        Ok(mapping)
    }

    pub fn protect(&self, device: i32, protection: Protection) -> Result<()> {
        protect(self.address, self.bytes, device, protection)
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _ = cuMemUnmap(self.address, self.bytes);
        let _ = cuMemAddressFree(self.address, self.bytes);
    }
}

/// GPU memory that grows, and is mapped twice: read-only where kernels look, and writable elsewhere.
pub struct ReadOnlyMemory {
    device: i32,
    capacity: u64,
    /// The first address of each mapping.
    starts: Vec<u64>,
    /// The ends of its pieces.
    ends: Vec<u64>,
}

impl ReadOnlyMemory {
    /// Reserves addresses for `capacity` bytes, the writable ones at `hint`.
    pub fn new(device: i32, capacity: u64, hint: u64) -> Result<Self> {
        let mut memory = Self {
            device,
            capacity,
            starts: Vec::new(),
            ends: Vec::new(),
        };
        for hint in [0, hint] {
            memory.starts.push(get(|address| {
                cuMemAddressReserve(address, capacity, 0, hint, 0)
            })?);
        }
        Ok(memory)
    }

    pub fn readable(&self) -> u64 {
        self.starts[0]
    }

    pub fn writable(&self) -> u64 {
        self.starts[1]
    }

    pub fn bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Grows to `bytes`, a multiple of 2 MiB within its capacity.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        let (old, more) = (self.bytes(), bytes - self.bytes());
        let handle = create(self.device, more)?;
        let mapped = (self
            .starts
            .iter()
            .zip([Protection::Read, Protection::ReadWrite]))
        .try_for_each(|(start, access)| {
            cuMemMap(start + old, more, 0, handle, 0)?;
            protect(start + old, more, self.device, access)
        });
        match mapped {
            Ok(()) => self.ends.push(bytes),
            Err(_) => self.unmap(old, more),
        }
        cuMemRelease(handle).and(mapped)
    }

    fn unmap(&self, offset: u64, bytes: u64) {
        for start in &self.starts {
            let _ = cuMemUnmap(start + offset, bytes);
        }
    }
}

impl Drop for ReadOnlyMemory {
    fn drop(&mut self) {
        while let Some(end) = self.ends.pop() {
            self.unmap(self.bytes(), end - self.bytes());
        }
        for &start in &self.starts {
            let _ = cuMemAddressFree(start, self.capacity);
        }
    }
}

/// The real driver, for [`gpusafe_mmu::Allocator`]. Its calls disturb no capture.
pub struct DriverVmm;

type VmmResult<T> = std::result::Result<T, CudaError>;

impl Vmm for DriverVmm {
    fn reserve(&self, address: u64, bytes: u64) -> VmmResult<bool> {
        let given = get(|given| cuMemAddressReserve(given, bytes, 0, address, 0))?;
        if given != address {
            cuMemAddressFree(given, bytes)?;
        }
        Ok(given == address)
    }

    fn create(&self, ordinal: i32, bytes: u64) -> VmmResult<Handle> {
        let _relaxed = Relaxed::new();
        Ok(Handle(create(ordinal, bytes)?))
    }

    fn release(&self, handle: Handle) -> VmmResult<()> {
        let _relaxed = Relaxed::new();
        Ok(cuMemRelease(handle.0)?)
    }

    fn map(&self, address: u64, bytes: u64, handle: Handle) -> VmmResult<()> {
        let _relaxed = Relaxed::new();
        Ok(cuMemMap(address, bytes, 0, handle.0, 0)?)
    }

    fn set_access(&self, address: u64, bytes: u64, ordinal: i32, allow: bool) -> VmmResult<()> {
        let _relaxed = Relaxed::new();
        let protection = if allow {
            Protection::ReadWrite
        } else {
            Protection::None
        };
        Ok(protect(address, bytes, ordinal, protection)?)
    }

    fn unmap(&self, address: u64, bytes: u64) -> VmmResult<()> {
        let _relaxed = Relaxed::new();
        Ok(cuMemUnmap(address, bytes)?)
    }

    fn export(&self, handle: Handle) -> VmmResult<OwnedFd> {
        let _relaxed = Relaxed::new();
        let fd = get(|fd| cuMemExportToShareableHandle(fd, handle.0, HANDLE_POSIX_FD, 0))?;
        // SAFETY: the driver just opened this descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}
