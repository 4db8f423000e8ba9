//! The shim with the real gpusafed and gpusafectl.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use gpusafe_uapi::address::class_of;
use gpusafe_uapi::protocol::SOCKET_VARIABLE;
use gpusafe_uapi::shim::generated::GPUSAFE_RING_EVENTS as RING;
use serde_json::{Value, json};

use crate::container::{BYTES, Container, QUOTA, Role, USER};
use crate::machine::*;

const SOCKET: &str = "/tmp/socket";
const FAULT: &str = "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS GPC0 GPCCLIENT_T1_0 \
    faulted @ 0x12_00003000. Fault is of type FAULT_PTE ACCESS_TYPE_VIRT_WRITE";

/// A running gpusafed. Dropping it is a SIGKILL.
struct Daemon(Child);

impl Daemon {
    /// One that hears Xids from the shim alone.
    fn start() -> Self {
        Self::reading("/dev/null")
    }

    fn reading(kernel_log: &str) -> Self {
        fs::write(
            "/tmp/policy",
            format!("[default]\nmemory_quota = \"{QUOTA}\"\n"),
        )
        .unwrap();
        let mut command = Command::new("/bin/gpusafed");
        command.args([
            "--socket",
            SOCKET,
            "--state-dir",
            "/tmp/state",
            "--config",
            "/tmp/policy",
        ]);
        let daemon = Self(command.args(["--kernel-log", kernel_log]).spawn().unwrap());
        eventually("the daemon", || {
            status().serving && !daemon_status(0).is_null()
        });
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The objects that `gpusafectl SUBCOMMAND --json` prints for `user`.
fn gpusafectl(user: u32, subcommand: &str) -> Vec<Value> {
    let mut command = Command::new("/bin/gpusafectl");
    command
        .args([subcommand, "--json"])
        .env(SOCKET_VARIABLE, SOCKET)
        .uid(user)
        .gid(user);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let objects = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    objects.map(Result::unwrap).collect()
}

fn daemon_status(user: u32) -> Value {
    gpusafectl(user, "status")[0]["daemon"].take()
}

/// The stored events with the number `xid`, once their counts add up to `count`.
#[track_caller]
fn logged(xid: u32, count: u32) -> Vec<Value> {
    let (mut events, mut sum) = (Vec::new(), 0);
    eventually("the events", || {
        events = gpusafectl(0, "events");
        events.retain(|event| event["xid"] == xid);
        sum = events
            .iter()
            .map(|event| event["count"].as_u64().unwrap())
            .sum();
        sum >= u64::from(count)
    });
    assert_eq!(sum, u64::from(count), "{events:#?}");
    events
}

fn fields(object: &Value, keys: &[&str]) -> Value {
    keys.iter().map(|&key| object[key].clone()).collect()
}

pub fn xids_are_logged_once_across_a_restart() {
    load_both("callback");
    let daemon = Daemon::start();
    emit(1, 31, FAULT);
    assert_eq!(
        fields(&logged(31, 1)[0], &["source", "pci", "address", "blame"]),
        json!(["shim", "0000:00:01", "0x1200003000", "application"])
    );
    drop(daemon);
    emit(3, 79, "GPU has fallen off the bus.");
    let _daemon = Daemon::start();
    assert_eq!(logged(79, 3)[0]["blame"], "hardware");
    logged(31, 1);
}

pub fn overflow_is_counted() {
    load_both("tracepoint");
    emit(RING + 77, 13, "Graphics SM Warp Exception");
    let _daemon = Daemon::start();
    logged(13, RING);
    assert_eq!(
        fields(&daemon_status(0)["xids"], &["shim", "lost_by_shim"]),
        json!([true, 77])
    );
}

/// The shim and the kernel log both give the Xid, and only the log its process.
pub fn the_kernel_log_adds_the_user() {
    load_both("tracepoint");
    let _daemon = Daemon::reading("/dev/kmsg");
    let mut container = Container::start(Role::Allocator);
    // Its greeting has a deadline, which it can miss beside the queries below.
    container.line();
    control("log_pid", container.pid);
    emit(1, 43, "Ch 00000008");
    // Once this one, which only the shim has, is stored, so is any double of the first.
    control("log_pid", 0);
    emit(1, 45, "Ch 00000009");
    logged(45, 1);
    assert_eq!(
        fields(&logged(43, 1)[0], &["pid", "namespace_pid", "uid"]),
        json!([container.pid, 1, USER])
    );
    container.finish();
    let offline = Command::new("/bin/gpusafectl")
        .args(["xid", "/dev/kmsg"])
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&offline.stdout).contains("Xid 43 on GPU 0000:00:01"),
        "{offline:?}"
    );
}

pub fn xids_are_logged_with_the_callback_taken() {
    load_driver("callback");
    control("rival", 1);
    load_shim();
    let _daemon = Daemon::reading("/dev/kmsg");
    control("log_pid", 1);
    emit(1, 48, "An uncorrectable double bit error");
    assert_eq!(logged(48, 1)[0]["source"], "kernel-log");
    assert!(
        daemon_status(0)["xids"]["problems"]
            .to_string()
            .contains("another module")
    );
}

pub fn status_follows_a_driver_that_comes_and_goes() {
    load_shim();
    let _daemon = Daemon::start();
    let expect = |hears: bool| {
        eventually("the shim's state in status", || {
            daemon_status(0)["xids"]["shim"] == hears
        });
    };
    expect(false);
    load_driver("tracepoint");
    expect(true);
    unload("nvidia").unwrap();
    expect(false);
}

pub fn a_container_allocates_through_the_device_alone() {
    load_both("tracepoint");
    let _daemon = Daemon::start();
    let mut container = Container::start(Role::Allocator);
    let address: u64 = container.line().parse().unwrap();
    assert_ne!(class_of(address), None, "{address:#x} has no size class");
    let expected = json!([container.pid, 1, USER, BYTES, 1]);
    eventually("the allocation in status", || {
        let process = &daemon_status(USER)["processes"][0];
        fields(
            process,
            &["pid", "namespace_pid", "uid", "bytes", "allocations"],
        ) == expected
    });
    assert_eq!(daemon_status(USER + 1)["processes"], json!([]));
    container.finish();
    eventually("the process to leave status", || {
        daemon_status(0)["processes"] == json!([])
    });
}
