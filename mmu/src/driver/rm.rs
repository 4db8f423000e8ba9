//! A client of the driver's resource manager, which names exported memory for UVM, and maps it for the host.

use super::device::Device;
use crate::DriverError;
use gpusafe_uapi::nvidia as nv;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

/// The client names its own objects. These numbers lie clear of those that the driver makes up.
const FIRST_HANDLE: u32 = 0x5afe_0000;

struct OpenGpu {
    handle: nv::NvHandle,
    /// The driver lets a process use a GPU only while it holds that GPU's device file.
    _file: Device,
    /// Of that file.
    path: String,
}

/// What the driver calls one of the host's mappings.
#[derive(Clone, Copy)]
pub(super) struct HostAddress(usize);

/// Closing the control device frees the client and all of its objects.
pub(super) struct Client {
    control: Device,
    root: nv::NvHandle,
    gpus: FxHashMap<[u8; 16], OpenGpu>,
    last_handle: nv::NvHandle,
    freed_handles: Vec<nv::NvHandle>,
}

impl Client {
    pub fn open(control: Device) -> Result<Self, DriverError> {
        let mut parameters = nv::NVOS21_PARAMETERS {
            hClass: nv::NV01_ROOT_CLIENT,
            ..Default::default()
        };
        // SAFETY: the only pointer is null.
        unsafe { control.call(&mut parameters) }?;
        Ok(Self {
            control,
            root: parameters.hObjectNew,
            gpus: FxHashMap::default(),
            last_handle: FIRST_HANDLE,
            freed_handles: Vec::new(),
        })
    }

    pub fn handle(&self) -> nv::NvHandle {
        self.root
    }

    pub fn control_fd(&self) -> RawFd {
        self.control.as_fd().as_raw_fd()
    }

    pub fn import(
        &mut self,
        uuid: [u8; 16],
        exported: BorrowedFd<'_>,
    ) -> Result<nv::NvHandle, DriverError> {
        let mut parameters = nv::NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS {
            fd: exported.as_raw_fd(),
            hParent: self.gpu(uuid)?.handle,
            numObjects: 1,
            ..Default::default()
        };
        parameters.objects[0] = self.new_handle();
        // SAFETY: these are the command's parameters, and they hold no pointer.
        unsafe {
            self.command(
                nv::NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD,
                &mut parameters,
            )
        }?;
        Ok(parameters.objects[0])
    }

    pub fn free(&mut self, object: nv::NvHandle) -> Result<(), DriverError> {
        let mut parameters = nv::NVOS00_PARAMETERS {
            hRoot: self.root,
            hObjectOld: object,
            ..Default::default()
        };
        // SAFETY: the parameters hold no pointer.
        unsafe { self.control.call(&mut parameters) }?;
        self.freed_handles.push(object);
        Ok(())
    }

    /// Opens the GPU's device file anew, such that an `mmap` of it shows `memory` at `offsets`.
    pub fn map(
        &mut self,
        uuid: [u8; 16],
        memory: nv::NvHandle,
        offsets: Range<u64>,
    ) -> Result<(Device, HostAddress), DriverError> {
        let (root, gpu) = (self.root, self.gpu(uuid)?);
        let file = Device::open(&gpu.path)?;
        let mut call = nv::nv_ioctl_nvos33_parameters_with_fd {
            params: nv::NVOS33_PARAMETERS {
                hClient: root,
                hDevice: gpu.handle,
                hMemory: memory,
                offset: offsets.start,
                length: offsets.end - offsets.start,
                ..Default::default()
            },
            fd: file.as_fd().as_raw_fd(),
        };
        // SAFETY: the only pointer is null.
        unsafe { self.control.call(&mut call) }?;
        Ok((file, HostAddress(call.params.pLinearAddress.addr())))
    }

    /// Undoes [`Self::map`]. The file must be mapped no more.
    pub fn unmap(
        &mut self,
        uuid: [u8; 16],
        memory: nv::NvHandle,
        address: HostAddress,
    ) -> Result<(), DriverError> {
        let mut parameters = nv::NVOS34_PARAMETERS {
            hClient: self.root,
            hDevice: self.gpu(uuid)?.handle,
            hMemory: memory,
            pLinearAddress: std::ptr::without_provenance_mut(address.0),
            ..Default::default()
        };
        // SAFETY: the driver only compares the pointer with those that it gave.
        unsafe { self.control.call(&mut parameters) }
    }

    fn new_handle(&mut self) -> nv::NvHandle {
        self.freed_handles.pop().unwrap_or_else(|| {
            self.last_handle += 1;
            self.last_handle
        })
    }

    /// The device object of a GPU, made on first use.
    fn gpu(&mut self, uuid: [u8; 16]) -> Result<&OpenGpu, DriverError> {
        if self.gpus.contains_key(&uuid) {
            return Ok(&self.gpus[&uuid]);
        }
        let identity = self.identify(uuid)?;
        let (file, path) = self.open_device_file(identity.gpuId)?;
        let mut device = nv::NV0080_ALLOC_PARAMETERS {
            deviceId: identity.deviceInstance,
            hClientShare: self.root,
            ..Default::default()
        };
        let mut subdevice = nv::NV2080_ALLOC_PARAMETERS {
            subDeviceId: identity.subdeviceInstance,
        };
        // SAFETY: these are the class's parameters, and they hold no pointer.
        let handle = unsafe { self.allocate(self.root, nv::NV01_DEVICE_0, &mut device) }?;
        // SAFETY: likewise.
        unsafe { self.allocate(handle, nv::NV20_SUBDEVICE_0, &mut subdevice) }?;
        Ok(self.gpus.entry(uuid).or_insert(OpenGpu {
            handle,
            _file: file,
            path,
        }))
    }

    fn identify(
        &self,
        uuid: [u8; 16],
    ) -> Result<nv::NV0000_CTRL_GPU_GET_UUID_INFO_PARAMS, DriverError> {
        let mut identity = nv::NV0000_CTRL_GPU_GET_UUID_INFO_PARAMS {
            flags: nv::NV0000_CTRL_CMD_GPU_GET_UUID_INFO_FLAGS_FORMAT_BINARY,
            ..Default::default()
        };
        identity.gpuUuid[..uuid.len()].copy_from_slice(&uuid);
        // SAFETY: these are the command's parameters, and they hold no pointer.
        match unsafe { self.command(nv::NV0000_CTRL_CMD_GPU_GET_UUID_INFO, &mut identity) } {
            Err(DriverError::Status {
                status: nv::STATUS_NOT_FOUND,
                ..
            }) => Err(DriverError::UnknownGpu),
            result => result.map(|()| identity),
        }
    }

    fn open_device_file(&self, gpu_id: u32) -> Result<(Device, String), DriverError> {
        let mut cards = nv::CardList::default();
        // SAFETY: the parameters hold no pointer.
        unsafe { self.control.call(&mut cards) }?;
        let card = cards
            .iter()
            .find(|card| card.valid != 0 && card.gpu_id == gpu_id);
        let minor = card.ok_or(DriverError::UnknownGpu)?.minor_number;
        let path = format!("/dev/nvidia{minor}");
        let file = Device::open(&path)?;
        // SAFETY: the parameters hold no pointer.
        unsafe {
            file.call(&mut nv::nv_ioctl_register_fd_t {
                ctl_fd: self.control_fd(),
            })
        }?;
        Ok((file, path))
    }

    /// # Safety
    /// `parameters` must be those of `class`, with valid pointers.
    unsafe fn allocate<T>(
        &mut self,
        parent: nv::NvHandle,
        class: u32,
        parameters: &mut T,
    ) -> Result<nv::NvHandle, DriverError> {
        let mut call = nv::NVOS21_PARAMETERS {
            hRoot: self.root,
            hObjectParent: parent,
            hObjectNew: self.new_handle(),
            hClass: class,
            pAllocParms: (&raw mut *parameters).cast(),
            paramsSize: size_field::<T>(),
            status: 0,
        };
        // SAFETY: the pointer outlives the call, and the caller vouches for its type.
        unsafe { self.control.call(&mut call) }?;
        Ok(call.hObjectNew)
    }

    /// # Safety
    /// `parameters` must be those of `command`, with valid pointers.
    unsafe fn command<T>(&self, command: u32, parameters: &mut T) -> Result<(), DriverError> {
        let mut call = nv::NVOS54_PARAMETERS {
            hClient: self.root,
            hObject: self.root,
            cmd: command,
            params: (&raw mut *parameters).cast(),
            paramsSize: size_field::<T>(),
            ..Default::default()
        };
        // SAFETY: the pointer outlives the call, and the caller vouches for its type.
        unsafe { self.control.call(&mut call) }
    }
}

#[allow(
    clippy::cast_possible_truncation,
    reason = "parameters take a few hundred bytes"
)]
const fn size_field<T>() -> u32 {
    size_of::<T>() as u32
}
