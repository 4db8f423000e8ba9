//! Turns a new worker into a process that can do no more than its client.

use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};

use super::parent::Setup;

/// Takes the client's ids for good, and gives up every capability.
pub fn drop_to(client: &Setup) -> nix::Result<()> {
    let (uid, gid) = (Uid::from_raw(client.uid), Gid::from_raw(client.gid));
    let groups: Vec<_> = client.groups.iter().copied().map(Gid::from_raw).collect();
    let is_own_user = uid == Uid::effective();
    let switched = setgroups(&groups)
        .and_then(|()| setresgid(gid, gid, gid))
        .and_then(|()| setresuid(uid, uid, uid));
    // A daemon that may not change its ids can serve its own user, and no other.
    if !is_own_user {
        switched?;
    }
    drop_capabilities()?;
    prctl::set_no_new_privs()?;
    // The client could otherwise trace the worker, and speak to the main process in its name.
    prctl::set_dumpable(false)
}

/// Root keeps them across `setresuid`, and a container's root may have had fewer.
fn drop_capabilities() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, sets) = ([VERSION_3, 0], [0_u32; 6]);
    // SAFETY: the header names this process, and the version's two triples of masks follow.
    let status = unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) };
    Errno::result(status).map(drop)
}
