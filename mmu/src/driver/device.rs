//! The driver's device files: opening them, finding CUDA's, and calling into them.

use super::fence::fenced;
use crate::DriverError;
use gpusafe_uapi::nvidia::{
    CONTROL_DEVICE, DriverAbi, Ioctl, NV_RM_API_VERSION_CMD_QUERY, UNANSWERED, UVM_DEVICE,
    UVM_PAGEABLE_MEM_ACCESS_PARAMS, nv_ioctl_rm_api_version_t,
};
use nix::sys::stat::{fstat, stat};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const DESCRIPTORS_PATH: &str = "/proc/self/fd";
/// A confidential virtual machine has one of these. Unlike its node, a container sees it too.
const ATTESTERS: [&str; 2] = ["/sys/class/misc/tdx_guest", "/sys/class/misc/sev-guest"];

/// For each of UVM's requests, whether the driver has kept within its parameters. RM's requests have
/// larger numbers, which hold their size.
static FITS: [AtomicBool; 128] = [const { AtomicBool::new(false) }; 128];

/// An open device file of the driver. It is closed on exec.
pub(super) struct Device(File);

impl Device {
    pub fn open(path: &str) -> Result<Self, DriverError> {
        let file = File::options().read(true).write(true).open(path);
        file.map(Self).map_err(failed(path))
    }

    /// Opens the control device, if the driver behind it is a supported one.
    pub fn open_control() -> Result<(Self, DriverAbi), DriverError> {
        if ATTESTERS.iter().any(|path| Path::new(path).exists()) {
            return Err(DriverError::Confidential);
        }
        let control = Self::open(CONTROL_DEVICE)?;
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

    /// Issues the ioctl that `parameters` belong to, and checks its status.
    ///
    /// # Safety
    /// Every pointer in `parameters` must be valid for what the driver does with it.
    pub unsafe fn call<T: Ioctl>(&self, parameters: &mut T) -> Result<(), DriverError> {
        let ioctl = |parameters: *mut T| {
            // SAFETY: the request holds the size of `T`, or the driver has kept within that, or
            // nothing accessible follows. The caller vouches for the pointers in it.
            while unsafe { libc::ioctl(self.0.as_raw_fd(), T::REQUEST.into(), parameters) } < 0 {
                let cause = io::Error::last_os_error();
                if cause.kind() != io::ErrorKind::Interrupted {
                    return Err(cause);
                }
            }
            Ok(())
        };
        if let Some(status) = parameters.status() {
            *status = UNANSWERED;
        }
        let outcome = match FITS
            .get(T::REQUEST as usize)
            .filter(|fits| !fits.load(Relaxed))
        {
            Some(fits) => {
                fenced(parameters, |copy| ioctl(copy)).map(|()| fits.store(true, Relaxed))
            }
            None => ioctl(parameters),
        };
        outcome.map_err(failed(T::NAME))?;
        check_status(T::NAME, parameters.status().map_or(0, |status| *status))
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The descriptor of `/dev/nvidia-uvm` that stands for a process's GPU address space.
pub struct AddressSpace(pub(super) Device);

impl AddressSpace {
    /// A copy of the one that CUDA has opened.
    pub fn of_this_process() -> Result<Self, DriverError> {
        fs::metadata(UVM_DEVICE).map_err(failed(UVM_DEVICE))?;
        fs::read_dir(DESCRIPTORS_PATH)
            .map_err(failed(DESCRIPTORS_PATH))?
            .flatten()
            // Closing a copy of any other file would drop the program's locks on it.
            .filter(|entry| fs::read_link(entry.path()).is_ok_and(|to| to == Path::new(UVM_DEVICE)))
            .filter_map(|entry| duplicate(entry.file_name().to_str()?.parse().ok()?))
            .find_map(|descriptor| Self::verify(descriptor).ok())
            .ok_or(DriverError::NoAddressSpace)
    }

    /// Takes a descriptor from anywhere. Another device would misread the ioctls, so it gets none.
    ///
    /// CUDA holds two of this device, and only the right one answers questions.
    pub fn verify(descriptor: OwnedFd) -> Result<Self, DriverError> {
        expect_device(descriptor.as_fd(), UVM_DEVICE)?;
        let device = Device(descriptor.into());
        // SAFETY: the parameters hold no pointer.
        unsafe { device.call(&mut UVM_PAGEABLE_MEM_ACCESS_PARAMS::default()) }
            .map_err(|_| DriverError::NoAddressSpace)?;
        Ok(Self(device))
    }
}

impl AsFd for AddressSpace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Fails unless `descriptor` is of the same character device as `path`.
pub(super) fn expect_device(
    descriptor: BorrowedFd<'_>,
    path: &'static str,
) -> Result<(), DriverError> {
    match (fstat(descriptor), stat(path)) {
        (Ok(given), Ok(real))
            if given.st_mode & libc::S_IFMT == libc::S_IFCHR && given.st_rdev == real.st_rdev =>
        {
            Ok(())
        }
        _ => Err(DriverError::WrongDevice(path)),
    }
}

fn duplicate(descriptor: RawFd) -> Option<OwnedFd> {
    // SAFETY: this call touches no memory, and fails if another thread has closed the descriptor.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) };
    // SAFETY: the copy is new, so nothing else owns it.
    (copy >= 0).then(|| unsafe { OwnedFd::from_raw_fd(copy) })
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
        UNANSWERED => Err(failed(call)(io::Error::other(
            "this driver lays out its parameters in an unknown way",
        ))),
        status => Err(DriverError::Status { call, status }),
    }
}
