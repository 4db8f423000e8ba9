//! The guest: its file systems, its modules, and the controls of the stand-in driver.

use std::ffi::CString;
use std::fmt::Debug;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpusafe_uapi::shim::{self, DEVICE, Service, Status, XidEvent};
use nix::errno::Errno;
use nix::kmod::{DeleteModuleFlags, ModuleInitFlags, delete_module, finit_module};
use nix::mount::{MsFlags, mount};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};

pub const UVM: &str = "/dev/nvidia-uvm";
pub const UVM_TOOLS: &str = "/dev/nvidia-uvm-tools";
/// As in `stand-in/nvidia-uvm.c`.
const UVM_MAJOR: u64 = 240;

/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn set_up() {
    umask(Mode::empty());
    for (kind, folder) in [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev")] {
        fs::create_dir_all(folder).unwrap();
        mount(
            Some(kind),
            folder,
            Some(kind),
            MsFlags::empty(),
            None::<&str>,
        )
        .unwrap();
    }
    fs::create_dir("/tmp").unwrap();
    load("nvidia-uvm").unwrap();
    make_node(UVM, makedev(UVM_MAJOR, 0));
    make_node(UVM_TOOLS, makedev(UVM_MAJOR, 1));
    print!("{}", fs::read_to_string("/proc/version").unwrap());
}

/// Undoes what a test has done.
pub fn reset() {
    let _ = fs::write("/sys/module/nvidia/parameters/storm", "0");
    for module in ["gpusafe", "nvidia"] {
        eventually("a module to unload", || {
            matches!(unload(module), Ok(()) | Err(Errno::ENOENT))
        });
    }
    fs::remove_dir_all("/tmp").unwrap();
    fs::create_dir("/tmp").unwrap();
}

pub fn flush_console() {
    // SAFETY: the call takes no pointer.
    unsafe { libc::tcdrain(libc::STDOUT_FILENO) };
}

pub fn make_node(path: &str, device: u64) {
    mknod(
        path,
        SFlag::S_IFCHR,
        Mode::from_bits_truncate(0o666),
        device,
    )
    .unwrap();
}

pub fn load(file: &str) -> nix::Result<()> {
    let file = File::open(format!("/modules/{file}.ko")).unwrap();
    finit_module(file, c"", ModuleInitFlags::empty())
}

pub fn unload(module: &str) -> nix::Result<()> {
    delete_module(
        &CString::new(module).unwrap(),
        DeleteModuleFlags::O_NONBLOCK,
    )
}

pub fn load_driver(variant: &str) {
    load(&format!("nvidia-{variant}")).unwrap();
}

pub fn load_shim() {
    load("gpusafe").unwrap();
}

pub fn load_both(variant: &str) {
    load_driver(variant);
    load_shim();
}

/// Writes a parameter of the stand-in driver.
pub fn control(parameter: &str, value: impl ToString) {
    fs::write(
        format!("/sys/module/nvidia/parameters/{parameter}"),
        value.to_string(),
    )
    .unwrap();
}

pub fn emit(count: u32, xid: u32, message: &str) {
    control("emit", format!("{count} {xid} {message}"));
}

pub fn status() -> Status {
    shim::status(DEVICE).unwrap()
}

pub fn serve() -> Service {
    Service::open(DEVICE).unwrap()
}

pub fn connect() -> io::Result<OwnedFd> {
    shim::connect(DEVICE, File::open(UVM)?.as_fd())
}

/// The next events, and how many were lost.
pub fn read(service: &Service) -> (Vec<XidEvent>, u64) {
    let mut events = Vec::new();
    let lost = service.read_events(&mut events).unwrap();
    (events, lost)
}

/// What `service` is ready for, now or within `timeout`.
pub fn readiness(service: &Service, timeout: PollTimeout) -> PollFlags {
    let mut fds = [PollFd::new(
        service.as_fd(),
        PollFlags::POLLIN | PollFlags::POLLPRI,
    )];
    poll(&mut fds, timeout).unwrap();
    fds[0].revents().unwrap()
}

/// Why a call failed, which it must have.
#[track_caller]
pub fn errno<T: Debug>(result: io::Result<T>) -> Errno {
    Errno::from_raw(result.unwrap_err().raw_os_error().unwrap())
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        sleep(Duration::from_millis(50));
    }
}
