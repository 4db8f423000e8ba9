//! The ioctls, with these tests in the daemon's place.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;

use gpusafe_uapi::shim::generated::*;
use gpusafe_uapi::shim::{self, DEVICE, Service};
use nix::errno::Errno;
use nix::poll::{PollFlags, PollTimeout};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{Uid, seteuid};

use crate::container::{Container, GROUP, Role, USER};
use crate::machine::*;

/// An address in the first page, and one of the kernel's.
const BAD_ADDRESSES: [usize; 3] = [0, 8, 0xffff_ffff_8100_0000];

fn ioctl(file: impl AsFd, request: u32, argument: usize) -> nix::Result<i32> {
    // SAFETY: the requests that write are given no address of this process.
    Errno::result(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request.into(), argument) })
}

fn raw_connect(version: u32, uvm_fd: i32, flags: u64) -> nix::Result<i32> {
    let request = gpusafe_connect {
        version,
        uvm_fd,
        flags,
    };
    let address = (&raw const request).expose_provenance();
    ioctl(File::open(DEVICE).unwrap(), GPUSAFE_IOCTL_CONNECT, address)
}

fn as_user<T>(user: u32, work: impl FnOnce() -> T) -> T {
    seteuid(Uid::from_raw(user)).unwrap();
    let result = work();
    seteuid(Uid::from_raw(0)).unwrap();
    result
}

fn open_fds() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn identity_is_the_callers_as_the_daemon_sees_it() {
    load_shim();
    let service = serve();
    let container = Container::start(Role::Greeter);
    assert_eq!(
        readiness(&service, PollTimeout::from(60_000u16)),
        PollFlags::POLLPRI
    );
    let mut stream = UnixStream::from(service.accept().unwrap().unwrap());
    let peer = getsockopt(&stream, PeerCredentials).unwrap();
    assert_eq!(
        (peer.pid(), peer.uid(), peer.gid()),
        (container.pid, USER, GROUP)
    );
    let mut greeting = String::new();
    stream.read_to_string(&mut greeting).unwrap();
    assert_eq!(greeting, "I am pid 1, uid 0");
    container.finish();
    assert!(service.accept().unwrap().is_none());
}

pub fn a_wrong_fd_is_refused() {
    load_shim();
    let _service = serve();
    fs::write("/tmp/nvidia-uvm", "").unwrap();
    for path in [UVM_TOOLS, DEVICE, "/dev/null", "/tmp/nvidia-uvm", "/tmp"] {
        let file = File::open(path).unwrap();
        assert_eq!(
            errno(shim::connect(DEVICE, file.as_fd())),
            Errno::ENODEV,
            "{path}"
        );
    }
    let (socket, _) = UnixStream::pair().unwrap();
    assert_eq!(errno(shim::connect(DEVICE, socket.as_fd())), Errno::ENODEV);
    let unopened = File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(UVM)
        .unwrap();
    for fd in [unopened.as_raw_fd(), -1, 999, i32::MAX] {
        assert_eq!(
            raw_connect(GPUSAFE_ABI_VERSION, fd, 0),
            Err(Errno::EBADF),
            "{fd}"
        );
    }
    assert_eq!(status().waiting, 0);
}

pub fn bad_arguments_are_refused() {
    load_both("tracepoint");
    let (service, uvm) = (serve(), File::open(UVM).unwrap());
    let (version, fd, fds) = (GPUSAFE_ABI_VERSION, uvm.as_raw_fd(), open_fds());
    assert_eq!(raw_connect(version + 1, fd, 0), Err(Errno::EPROTO));
    assert_eq!(raw_connect(version, fd, 1 << 63), Err(Errno::EINVAL));
    for request in [GPUSAFE_IOCTL_STATUS, GPUSAFE_IOCTL_CONNECT] {
        for address in BAD_ADDRESSES {
            assert_eq!(ioctl(&service, request, address), Err(Errno::EFAULT));
        }
        let other_size = request + (1 << 16);
        assert_eq!(ioctl(&service, other_size, 0), Err(Errno::ENOTTY));
    }
    for request in [GPUSAFE_IOCTL_SERVE, GPUSAFE_IOCTL_ACCEPT] {
        assert_eq!(ioctl(&service, request, 1), Err(Errno::EINVAL));
    }

    emit(1, 31, "kept");
    assert_eq!(
        nix::unistd::read(&service, &mut [0; 100]),
        Err(Errno::EINVAL)
    );
    for address in BAD_ADDRESSES {
        // SAFETY: no memory of this process is at the address.
        let result = unsafe { libc::read(service.as_fd().as_raw_fd(), address as _, 1024) };
        assert_eq!(Errno::result(result), Err(Errno::EFAULT));
    }
    assert_eq!(read(&service).0[0].message, "kept");
    assert_eq!(errno(fs::write(DEVICE, "Xid")), Errno::EINVAL);
    assert!(service.accept().unwrap().is_none());
    assert_eq!((open_fds(), status().waiting), (fds, 0));
}

pub fn only_one_privileged_file_serves() {
    load_both("tracepoint");
    assert_eq!(errno(connect()), Errno::ECONNREFUSED);
    assert_eq!(errno(as_user(USER, || Service::open(DEVICE))), Errno::EPERM);
    let opened_by_user = as_user(USER, || File::open(DEVICE)).unwrap();
    assert_eq!(
        ioctl(opened_by_user, GPUSAFE_IOCTL_SERVE, 0),
        Err(Errno::EPERM)
    );

    let service = serve();
    assert_eq!(errno(Service::open(DEVICE)), Errno::EBUSY);
    assert!(as_user(USER, || shim::status(DEVICE)).unwrap().serving);
    emit(1, 31, "private");
    let mut waiting = UnixStream::from(connect().unwrap());
    let mut other = File::open(DEVICE).unwrap();
    assert_eq!(errno(other.read(&mut [0; 1024])), Errno::EPERM);
    assert_eq!(ioctl(other, GPUSAFE_IOCTL_ACCEPT, 0), Err(Errno::EPERM));

    drop(service);
    assert_eq!(errno(waiting.write(b"anyone?")), Errno::EPIPE);
    assert_eq!((status().serving, status().waiting), (false, 0));
}

pub fn the_backlog_is_bounded_for_each_user() {
    load_shim();
    let (service, fds) = (serve(), open_fds());
    let users = GPUSAFE_BACKLOG / GPUSAFE_BACKLOG_PER_USER;
    for user in USER..USER + users {
        let admitted = as_user(user, || {
            (0..GPUSAFE_BACKLOG)
                .take_while(|_| connect().is_ok())
                .count()
        });
        assert_eq!(admitted, GPUSAFE_BACKLOG_PER_USER as usize);
    }
    assert_eq!(errno(connect()), Errno::EAGAIN);
    service.accept().unwrap().unwrap();
    connect().unwrap();
    assert_eq!((open_fds(), status().waiting), (fds, GPUSAFE_BACKLOG));
}
