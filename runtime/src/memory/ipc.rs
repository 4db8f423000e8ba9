//! `cudaIpcGetMemHandle` for placed memory, which CUDA refuses.
//!
//! The handle names a socket of the exporting process, which hands the memory's file descriptor
//! to processes of the same user. So the importing process must run under gpusafe too.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use gpusafe_mmu::Vmm;
use gpusafe_uapi::address::WINDOW_BYTES;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};
use rand::RngExt;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{MEMORY, Memory};
use crate::contexts::Context;
use crate::cuda::driver::{cuMemImportFromShareableHandle, cuMemRelease};
use crate::cuda::vmm::{DriverVmm, Mapping};
use crate::cuda::{
    self, ContextHandle, HANDLE_POSIX_FD, IpcHandle, Protection, Relaxed, Result, Status, get,
};
use crate::interpose::{Out, hooks};
use crate::metadata::random;
use crate::process;
use gpusafe_memory::objects::{Object, Registry, Source, State};

const MAGIC: [u8; 8] = *b"gpusafe1";
/// How long either side waits for the other.
const PATIENCE: Duration = Duration::from_secs(30);

/// A reader without gpusafe gets only `cudaErrorInvalidValue`, and the exporter never hears of it. So
/// the summary says this unless some handle was opened.
const UNOPENED: &str = "no process opened this one's IPC handles; one that does must run under gpusafe \
    too, as the same user or root, in the same network namespace";

/// What a handle says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Ticket {
    magic: [u8; 8],
    server: [u8; 16],
    base: u64,
    size: u64,
    /// Where the object lies in its physical memory, and how long that is, in 2 MiB steps.
    offset: u64,
    windows: u64,
}

impl Ticket {
    fn read(handle: &IpcHandle) -> Option<Self> {
        postcard::from_bytes::<Self>(&handle.0)
            .ok()
            .filter(|ticket| ticket.magic == MAGIC)
    }

    fn write(&self) -> Option<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        postcard::to_slice(self, &mut handle.0).ok()?;
        Some(handle)
    }
}

struct Import {
    mapping: Mapping,
    opened: u32,
}

#[derive(Default)]
pub struct Ipc {
    server: Option<[u8; 16]>,
    /// The id of each object that has a handle, by its base.
    exported: FxHashMap<u64, u64>,
    /// Each context that opens a handle has a mapping of its own, which dies with it.
    imports: FxHashMap<(Ticket, ContextHandle), Import>,
}

fn socket(server: [u8; 16]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpusafe-ipc-{:032x}", u128::from_le_bytes(server)))
}

fn start_server(memory: &'static Memory) -> io::Result<[u8; 16]> {
    let server = random().random();
    let listener = UnixListener::bind_addr(&socket(server)?)?;
    process::spawn("gpusafe-ipc", move || {
        for client in listener.incoming() {
            if let Err(error) = client.and_then(|client| answer(memory, client)) {
                tracing::debug!("cannot share memory: {error}");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    })?;
    Ok(server)
}

fn is_live(objects: &Registry, base: u64, id: Option<u64>) -> bool {
    (objects.at(base)).is_some_and(|object| object.is_live() && Some(object.id) == id)
}

fn answer(memory: &Memory, mut client: UnixStream) -> io::Result<()> {
    let uid = getsockopt(&client, sockopt::PeerCredentials)?.uid();
    if uid != 0 && uid != nix::unistd::geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    client.set_read_timeout(Some(PATIENCE))?;
    let mut base = [0; 8];
    client.read_exact(&mut base)?;
    let base = u64::from_le_bytes(base);
    let id = memory.outside.lock().ipc.exported.get(&base).copied();
    let fd = memory.with_heap(|heap| {
        let is_exported = is_live(&memory.objects.read(), base, id);
        let (piece, _) = heap
            .backing(base)
            .filter(|_| is_exported)
            .ok_or(io::ErrorKind::NotFound)?;
        (DriverVmm.export(piece.handle))
            .map_err(|error| io::Error::other(Status(error.0).to_string()))
    })?;
    memory.process.retract(UNOPENED);
    let rights = [ControlMessage::ScmRights(&[fd.as_raw_fd()])];
    sendmsg::<()>(
        client.as_raw_fd(),
        &[IoSlice::new(&[0])],
        &rights,
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}

fn fetch(ticket: &Ticket) -> io::Result<OwnedFd> {
    let mut server = UnixStream::connect_addr(&socket(ticket.server)?)?;
    server.set_read_timeout(Some(PATIENCE))?;
    gpusafe_report::without_sigpipe(|| server.write_all(&ticket.base.to_le_bytes()))?;
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(
        server.as_raw_fd(),
        &mut data,
        Some(&mut space),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(fds)) if fds.len() == 1 => {
            // SAFETY: the kernel just opened this descriptor for us.
            Ok(unsafe { OwnedFd::from_raw_fd(fds[0]) })
        }
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

fn export(memory: &'static Memory, address: u64) -> Result<IpcHandle> {
    let object = memory.objects.read().owner(address).cloned();
    let shareable = |object: &Object| {
        object.is_live()
            && object.holds(address, 1)
            && !matches!(object.source, Source::StreamOrdered(_))
    };
    let object = object.filter(shareable).ok_or(Status::INVALID_VALUE)?;
    let backing = memory.with_heap(|heap| heap.backing(object.base));
    let (piece, offset) = backing.ok_or(Status::INVALID_VALUE)?;
    let ipc = &mut memory.outside.lock().ipc;
    let server = match ipc.server {
        Some(server) => server,
        None => {
            let server = start_server(memory).map_err(|_| Status::MAP_FAILED)?;
            memory.process.note(UNOPENED.into());
            *ipc.server.insert(server)
        }
    };
    if ipc.exported.len().is_power_of_two() {
        let objects = memory.objects.read();
        (ipc.exported).retain(|&base, &mut id| is_live(&objects, base, Some(id)));
    }
    ipc.exported.insert(object.base, object.id);
    let ticket = Ticket {
        magic: MAGIC,
        server,
        base: object.base,
        size: object.size,
        offset,
        windows: piece.bytes / WINDOW_BYTES,
    };
    ticket.write().ok_or(Status::MAP_FAILED)
}

fn open(memory: &Memory, ticket: Ticket) -> Result<u64> {
    let (context, _relaxed) = (memory.contexts.current()?, Relaxed::new());
    let device = context.gpu.ordinal;
    if memory.outside.lock().ipc.server == Some(ticket.server) {
        return Err(Status::INVALID_CONTEXT);
    }
    // Fetched without the lock, since the other process may be asking this one at the same time.
    let fd = fetch(&ticket).map_err(|_| Status::INVALID_VALUE)?;
    let ipc = &mut memory.outside.lock().ipc;
    if let Some(import) = ipc.imports.get_mut(&(ticket, context.handle)) {
        import.opened += 1;
        return Ok(import.mapping.address() + ticket.offset);
    }
    let handle = get(|handle| {
        cuMemImportFromShareableHandle(
            handle,
            fd.as_raw_fd().unsigned_abs() as usize,
            HANDLE_POSIX_FD,
        )
    })?;
    let mapping = Mapping::new(
        handle,
        ticket.windows * WINDOW_BYTES,
        0,
        device,
        Protection::ReadWrite,
    );
    cuMemRelease(handle)?;
    let mapping = mapping.map_err(|status| match status {
        Status::INVALID_DEVICE => Status::PEER_ACCESS_UNSUPPORTED,
        status => status,
    })?;
    // Like CUDA, which enables peer access lazily here, let every GPU in that can reach it.
    for peer in cuda::devices().filter(|&peer| peer != device && memory.contexts.on(peer).is_some())
    {
        let _ = mapping.protect(peer, Protection::ReadWrite);
    }
    let base = mapping.address() + ticket.offset;
    ipc.imports
        .insert((ticket, context.handle), Import { mapping, opened: 1 });
    let object = Object::new(
        base,
        ticket.size,
        Source::Imported,
        gpusafe_stacks::capture(),
    );
    memory.objects.write().insert(Object {
        context: Some(context.handle),
        device,
        ..object
    });
    Ok(base)
}

/// None if `base` is not one of gpusafe's imports.
fn close(memory: &Memory, base: u64) -> Option<Result<()>> {
    let mut outside = memory.outside.lock();
    let ipc = &mut outside.ipc;
    let (&(ticket, context), import) = ipc
        .imports
        .iter_mut()
        .find(|((ticket, _), import)| import.mapping.address() + ticket.offset == base)?;
    import.opened -= 1;
    if import.opened > 0 {
        return Some(Ok(()));
    }
    let _unmapped_last = ipc.imports.remove(&(ticket, context))?;
    drop(outside);
    let waited = memory
        .contexts
        .find(context)
        .map_or(Ok(()), |context| memory.findings.synchronize(&context));
    let state = State::Freed(gpusafe_stacks::capture());
    let mut objects = memory.objects.write();
    objects.end(base, state);
    objects.forget(base);
    // During a capture nothing can be waited for, which is no fault of this call.
    Some(waited.or_else(|status| {
        (status == Status::CAPTURE_UNSUPPORTED)
            .then_some(())
            .ok_or(status)
    }))
}

/// Lets GPU `peer` into those of the opened buffers that it can reach.
pub fn admit(memory: &Memory, peer: i32) {
    let _relaxed = Relaxed::new();
    for import in memory.outside.lock().ipc.imports.values() {
        let _ = import.mapping.protect(peer, Protection::ReadWrite);
    }
}

pub fn context_ended(memory: &Memory, context: &Context) {
    (memory.outside.lock().ipc.imports).retain(|&(_, owner), _| owner != context.handle);
}

hooks! {
    for MEMORY;
    fn cuIpcGetMemHandle(out: Out<IpcHandle>, address: u64) = |memory, call| {
        let placed = memory.objects.read().owns(address);
        if placed && !out.is_null() { export(memory, address).map(|handle| out.set(handle)).into() } else { call.forward() }
    };
    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(out: Out<u64>, handle: IpcHandle, flags: u32) = |memory, call| match Ticket::read(&handle) {
        Some(ticket) => open(memory, ticket).map(|base| out.set(base)).into(),
        None => call.forward(),
    };
    fn cuIpcCloseMemHandle(base: u64) = |memory, call| close(memory, base).map_or_else(|| call.forward(), Status::from);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_ticket_fits_a_handle_and_cudas_own_is_not_one() {
        let most = 1 << 47;
        let ticket = Ticket {
            magic: MAGIC,
            server: [0xff; 16],
            base: most,
            size: most,
            offset: most,
            windows: most,
        };
        assert_eq!(Ticket::read(&ticket.write().unwrap()), Some(ticket));
        assert_eq!(Ticket::read(&IpcHandle([1; 64])), None);
    }
}
