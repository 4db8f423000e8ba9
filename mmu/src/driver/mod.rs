//! Page-table programming, the host's mappings and fault events, through the ioctls of NVIDIA's kernel driver.

mod bar;
mod device;
mod faults;
mod fence;
mod rm;

pub use bar::Bar;
pub use device::AddressSpace;
pub use faults::{Access, Fault, FaultKind, FaultListener};

use crate::{DriverError, Gpu, Mapping, MemoryId, PageTables};
use device::{Device, expect_device};
use gpusafe_uapi::nvidia::{
    CONTROL_DEVICE, DriverAbi, NvProcessorUuid, ShortMapParameters,
    UVM_MAP_EXTERNAL_ALLOCATION_PARAMS, UVM_UNMAP_EXTERNAL_PARAMS, UvmGpuMappingTypeReadOnly,
    UvmGpuMappingTypeReadWriteAtomic,
};
use std::ops::Range;
use std::os::fd::BorrowedFd;

/// The real [`PageTables`].
pub struct Driver {
    uvm: AddressSpace,
    client: rm::Client,
    abi: DriverAbi,
}

impl Driver {
    /// Edits the address space that CUDA has made for this process.
    pub fn for_this_process() -> Result<Self, DriverError> {
        Self::attach(AddressSpace::of_this_process()?)
    }

    /// Edits `uvm`, which may be another process's.
    pub fn attach(uvm: AddressSpace) -> Result<Self, DriverError> {
        let (control, abi) = Device::open_control()?;
        Ok(Self {
            uvm,
            client: rm::Client::open(control)?,
            abi,
        })
    }
}

impl PageTables for Driver {
    fn import(&mut self, gpu: Gpu, exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError> {
        expect_device(exported, CONTROL_DEVICE)?;
        self.client.import(gpu.uuid, exported).map(MemoryId)
    }

    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError> {
        self.client.free(memory.0)
    }

    fn map(&mut self, gpu: Gpu, mapping: Mapping) -> Result<(), DriverError> {
        let Mapping {
            pages,
            memory,
            offset,
            writable,
        } = mapping;
        let mut parameters = UVM_MAP_EXTERNAL_ALLOCATION_PARAMS {
            base: pages.start,
            length: pages.end - pages.start,
            offset,
            gpuAttributesCount: 1,
            rmCtrlFd: self.client.control_fd(),
            hClient: self.client.handle(),
            hMemory: memory.0,
            ..Default::default()
        };
        let attributes = &mut parameters.perGpuAttributes[0];
        attributes.gpuUuid.uuid = gpu.uuid;
        attributes.gpuMappingType = if writable {
            UvmGpuMappingTypeReadWriteAtomic
        } else {
            UvmGpuMappingTypeReadOnly
        };
        // SAFETY: the parameters hold no pointer into this process.
        unsafe {
            match self.abi.has_short_map {
                true => self.uvm.0.call(&mut ShortMapParameters::from(&parameters)),
                false => self.uvm.0.call(&mut parameters),
            }
        }
    }

    fn unmap(&mut self, gpu: Gpu, pages: Range<u64>) -> Result<(), DriverError> {
        self.uvm.unmap(gpu, pages)
    }
}

impl AddressSpace {
    /// As [`PageTables::unmap`], from any thread.
    pub fn unmap(&self, gpu: Gpu, pages: Range<u64>) -> Result<(), DriverError> {
        let mut parameters = UVM_UNMAP_EXTERNAL_PARAMS {
            base: pages.start,
            length: pages.end - pages.start,
            gpuUuid: NvProcessorUuid { uuid: gpu.uuid },
            rmStatus: 0,
        };
        // SAFETY: the parameters hold no pointer into this process.
        unsafe { self.0.call(&mut parameters) }
    }
}
