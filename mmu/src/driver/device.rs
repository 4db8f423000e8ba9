//! The driver's device files: opening them, finding CUDA's, and calling into them.

use crate::DriverError;
use gpusafe_uapi::nvidia::{
    DriverAbi, Ioctl, NV_RM_API_VERSION_CMD_QUERY, UVM_PAGEABLE_MEM_ACCESS_PARAMS,
    nv_ioctl_rm_api_version_t,
};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

const UVM_PATH: &str = "/dev/nvidia-uvm";
const DESCRIPTORS_PATH: &str = "/proc/self/fd";

/// An open device file of the driver. It is closed on exec.
pub(super) struct Device(File);

impl Device {
    pub fn open(path: &str) -> Result<Self, DriverError> {
        let file = File::options().read(true).write(true).open(path);
        file.map(Self).map_err(failed(path))
    }

    /// Opens the control device, if the driver behind it is a supported one.
    pub fn open_control() -> Result<(Self, DriverAbi), DriverError> {
        let control = Self::open("/dev/nvidiactl")?;
        let mut query = nv_ioctl_rm_api_version_t {
            cmd: NV_RM_API_VERSION_CMD_QUERY.into(),
            ..Default::default()
        };
        // SAFETY: the parameters hold no pointer, and this call is the same in every driver.
        unsafe { control.call(&mut query) }?;
        let bytes = query.versionString.iter().map(|byte| byte.to_ne_bytes()[0]);
        let version: String = bytes
            .take_while(|&byte| byte != 0)
            .map(char::from)
            .collect();
        let abi = DriverAbi::of(&version).ok_or(DriverError::UnknownVersion(version))?;
        Ok((control, abi))
    }

    /// A copy of the descriptor that stands for this process's GPU address space.
    ///
    /// CUDA holds two of that device, and only the right one answers questions.
    pub fn own_address_space() -> Result<Self, DriverError> {
        let uvm = fs::metadata(UVM_PATH).map_err(failed(UVM_PATH))?.rdev();
        let is_uvm = |file: Metadata| file.file_type().is_char_device() && file.rdev() == uvm;
        fs::read_dir(DESCRIPTORS_PATH)
            .map_err(failed(DESCRIPTORS_PATH))?
            .flatten()
            // Closing a copy of any other file would drop the program's locks on it.
            .filter(|entry| fs::read_link(entry.path()).is_ok_and(|to| to == Path::new(UVM_PATH)))
            .filter_map(|entry| duplicate(entry.file_name().to_str()?.parse().ok()?))
            .filter(|device| device.0.metadata().is_ok_and(is_uvm))
            .find(|device| {
                // SAFETY: the parameters hold no pointer.
                unsafe { device.call(&mut UVM_PAGEABLE_MEM_ACCESS_PARAMS::default()) }.is_ok()
            })
            .ok_or(DriverError::NoAddressSpace)
    }

    /// Issues the ioctl that `parameters` belong to, and checks its status.
    ///
    /// # Safety
    /// Every pointer in `parameters` must be valid for what the driver does with it.
    pub unsafe fn call<T: Ioctl>(&self, parameters: &mut T) -> Result<(), DriverError> {
        // SAFETY: `Ioctl` vouches for the size of `T`, and the caller for the pointers in it.
        while unsafe { libc::ioctl(self.0.as_raw_fd(), T::REQUEST.into(), &raw mut *parameters) }
            < 0
        {
            let cause = io::Error::last_os_error();
            if cause.kind() != io::ErrorKind::Interrupted {
                return Err(failed(T::NAME)(cause));
            }
        }
        check_status(T::NAME, parameters.status())
    }
}

impl From<OwnedFd> for Device {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn duplicate(descriptor: RawFd) -> Option<Device> {
    // SAFETY: this call touches no memory, and fails if another thread has closed the descriptor.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) };
    // SAFETY: the copy is new, so nothing else owns it.
    (copy >= 0).then(|| Device(unsafe { File::from_raw_fd(copy) }))
}

pub(super) fn failed(call: &str) -> impl FnOnce(io::Error) -> DriverError {
    move |cause| DriverError::Os {
        call: call.to_owned(),
        cause,
    }
}

pub(super) fn check_status(call: &'static str, status: u32) -> Result<(), DriverError> {
    match status {
        0 => Ok(()),
        status => Err(DriverError::Status { call, status }),
    }
}
