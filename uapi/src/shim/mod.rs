//! `/dev/gpusafe`, the kernel shim. `include/gpusafe.h` is the contract; this wraps it safely.

/// The header, as bindgen translates it.
#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
pub mod generated;

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::{fmt, ptr};

use generated::*;

/// Where the device usually is.
pub const DEVICE: &str = "/dev/gpusafe";

const _: () = {
    assert!(size_of::<gpusafe_status>() == 40);
    assert!(size_of::<gpusafe_event>() == 384);
    assert!(size_of::<gpusafe_connect>() == 16);
};

/// How the shim hears Xids, or why it does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Through the driver's tracepoint.
    Tracepoint,
    /// Through the driver's one error callback.
    Callback,
    /// Another module held that callback when the shim was loaded.
    CallbackTaken,
    /// No open NVIDIA driver was loaded before the shim, or the shim was built without it.
    NoDriver,
}

impl Source {
    /// Whether Xids reach the ring.
    pub fn hears(self) -> bool {
        matches!(self, Self::Tracepoint | Self::Callback)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Tracepoint => "hears Xids through the driver's tracepoint",
            Self::Callback => "hears Xids through the driver's callback",
            Self::CallbackTaken => "hears no Xids: another module holds the driver's callback",
            Self::NoDriver => "hears no Xids: it was built or loaded without NVIDIA's open driver",
        })
    }
}

/// The state of the shim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// Differs at each load. Sequence numbers hold for one instance.
    pub instance: u64,
    /// How Xids are heard.
    pub source: Source,
    /// Xids since the load.
    pub heard: u64,
    /// Those overwritten before any daemon had read them.
    pub lost: u64,
    /// Whether a daemon holds a [`Service`].
    pub serving: bool,
    /// Connections that it has yet to accept.
    pub waiting: u32,
}

/// An Xid as the driver passed it on, which is without the process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct XidEvent {
    /// Counts from 0 at each load of the shim.
    pub sequence: u64,
    /// When, by `CLOCK_BOOTTIME`.
    pub boot_ns: u64,
    /// The GPU's PCI domain.
    pub pci_domain: u32,
    /// Its bus.
    pub pci_bus: u8,
    /// Its device number.
    pub pci_device: u8,
    /// The number of the Xid.
    pub xid: u32,
    /// The driver's words.
    pub message: String,
}

impl From<&gpusafe_event> for XidEvent {
    fn from(event: &gpusafe_event) -> Self {
        let message = event.message.split(|&byte| byte == 0).next();
        Self {
            sequence: event.sequence,
            boot_ns: event.boot_ns,
            pci_domain: event.pci_domain,
            pci_bus: event.pci_bus,
            pci_device: event.pci_device,
            xid: event.xid,
            message: String::from_utf8_lossy(message.unwrap_or_default()).into_owned(),
        }
    }
}

/// The state of the shim at `path`. Any user may ask.
pub fn status(path: impl AsRef<Path>) -> io::Result<Status> {
    status_of(&File::open(path)?)
}

/// A Unix stream socket to the daemon, for a process that shows its open `/dev/nvidia-uvm`.
///
/// Fails with `NotFound` with no shim, `ConnectionRefused` with no daemon, and `WouldBlock` if too
/// many callers wait. The peer credentials of this end are the caller's own, not the daemon's.
pub fn connect(path: impl AsRef<Path>, uvm: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let device = File::open(path)?;
    status_of(&device)?;
    let mut request = gpusafe_connect {
        version: GPUSAFE_ABI_VERSION,
        uvm_fd: uvm.as_raw_fd(),
        flags: 0,
    };
    // SAFETY: the device is the shim, which reads a `gpusafe_connect` and returns a new fd.
    unsafe {
        let fd = ioctl(&device, GPUSAFE_IOCTL_CONNECT, &raw mut request)?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// The daemon's hold on the shim. It never blocks: poll `POLLIN` for events, `POLLPRI` for callers.
#[derive(Debug)]
pub struct Service(File);

impl Service {
    /// Needs `CAP_SYS_ADMIN`, and fails with `ResourceBusy` while another daemon holds the shim.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let device = File::open(path)?;
        status_of(&device)?;
        // SAFETY: the request takes no argument.
        unsafe { ioctl(&device, GPUSAFE_IOCTL_SERVE, ptr::null_mut::<()>()) }?;
        Ok(Self(device))
    }

    /// The state of the shim.
    pub fn status(&self) -> io::Result<Status> {
        status_of(&self.0)
    }

    /// Makes `sequence` the next event to read, instead of 0. It must not lie in the future.
    pub fn seek(&self, sequence: u64) -> io::Result<()> {
        (&self.0).seek(SeekFrom::Start(sequence)).map(drop)
    }

    /// Appends the next events, at most a ringful, and returns how many were lost before or among
    /// them.
    pub fn read_events(&self, events: &mut Vec<XidEvent>) -> io::Result<u64> {
        let first = (&self.0).stream_position()?;
        let mut raw = Vec::<gpusafe_event>::with_capacity(GPUSAFE_RING_EVENTS as usize);
        let room = size_of_val(raw.spare_capacity_mut());
        // SAFETY: `raw` has `room` writable bytes.
        let read = unsafe { libc::read(self.0.as_raw_fd(), raw.as_mut_ptr().cast(), room) };
        let bytes = unless_empty(usize::try_from(read).map_err(|_| io::Error::last_os_error()))?;
        // SAFETY: the kernel wrote that many bytes, and any bytes are a valid event.
        unsafe { raw.set_len(bytes.unwrap_or(0) / size_of::<gpusafe_event>()) };
        events.extend(raw.iter().map(XidEvent::from));
        let end = raw.last().map_or(first, |event| event.sequence + 1);
        Ok(end.saturating_sub(first + raw.len() as u64))
    }

    /// The next caller, if one waits: a Unix stream socket whose peer credentials are the caller's.
    pub fn accept(&self) -> io::Result<Option<OwnedFd>> {
        // SAFETY: the request takes no argument, and returns a new fd.
        unless_empty(unsafe {
            ioctl(&self.0, GPUSAFE_IOCTL_ACCEPT, ptr::null_mut::<()>())
                .map(|fd| OwnedFd::from_raw_fd(fd))
        })
    }
}

impl AsFd for Service {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Also proves that `device` is a shim of this version.
fn status_of(device: &File) -> io::Result<Status> {
    let mut status = gpusafe_status::default();
    // SAFETY: the request encodes the size of a `gpusafe_status`, of which any bytes are valid.
    unsafe { ioctl(device, GPUSAFE_IOCTL_STATUS, &raw mut status) }?;
    if status.version != GPUSAFE_ABI_VERSION {
        let found = status.version;
        return Err(io::Error::other(format!(
            "the loaded shim has version {found}, not {GPUSAFE_ABI_VERSION}: reload it"
        )));
    }
    Ok(Status {
        instance: status.instance,
        source: match status.source {
            GPUSAFE_SOURCE_TRACEPOINT => Source::Tracepoint,
            GPUSAFE_SOURCE_CALLBACK => Source::Callback,
            GPUSAFE_SOURCE_CALLBACK_TAKEN => Source::CallbackTaken,
            _ => Source::NoDriver,
        },
        heard: status.heard,
        lost: status.lost,
        serving: status.serving != 0,
        waiting: status.waiting,
    })
}

/// # Safety
/// `argument` must be valid for all that `request` reads and writes through it.
unsafe fn ioctl<T>(device: &File, request: u32, argument: *mut T) -> io::Result<i32> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(device.as_raw_fd(), request as _, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn unless_empty<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
