//! Several GPUs. A correct program must print what it prints without gpusafe.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::{Run, compile, preloaded};

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"));
    let folder = folder.unwrap().keep();
    for (source, flags) in [
        (
            "driver.c",
            "-shared -fPIC -Wl,-Bsymbolic -o librest.so -ldl",
        ),
        (
            "gpus/driver.c",
            "-std=gnu11 -shared -fPIC -Wl,--no-as-needed,-soname,libcuda.so.1 -o libcuda.so.1 -L. -lrest -pthread",
        ),
        (
            "gpus/program.c",
            "-std=gnu11 -o program libcuda.so.1 -L. -lrest -pthread",
        ),
    ] {
        compile(&folder, source, flags);
    }
    folder
});

/// The variables that describe a machine to the stand-in.
type Machine = &'static [(&'static str, &'static str)];

const PEERS: Machine = &[("GPUS", "90,90"), ("PEERS", "1")];
const APART: Machine = &[("GPUS", "90,90")];
const MIXED: Machine = &[("GPUS", "90,86"), ("PEERS", "1")];

fn run(machine: Machine, switch: &str, steps: &str) -> Run {
    let mut command = Command::new(FOLDER.join("program"));
    command.args(steps.split(' ')).env_clear();
    command.envs(machine.iter().copied());
    preloaded(command.env("LD_LIBRARY_PATH", &*FOLDER), switch, "")
}

#[track_caller]
fn as_native(machine: Machine, steps: &str) -> Run {
    let (native, checked) = (run(machine, "0", steps), run(machine, "1", steps));
    assert_eq!(native.status, 3, "{steps}: {}", native.out);
    assert_eq!(checked.out, native.out, "{steps} on {machine:?}");
    checked.ends(3, &[]);
    checked
}

const COPIES: [&str; 13] = [
    "linear",
    "async",
    "peer",
    "host",
    "within",
    "2d",
    "3d",
    "batch",
    "attributes",
    "captured",
    "recaptured",
    "forked",
    "node",
];

/// Each in a process of its own, since access that one copy is given would serve the next.
fn copies_work(machine: Machine, copies: &[&str]) {
    for copy in copies {
        for buffers in ["plain", "pooled", "crowded"] {
            as_native(machine, &format!("{buffers} copy {copy}"));
        }
    }
}

#[test]
fn gpus_that_could_be_peers_copy_without_enabling_that() {
    copies_work(PEERS, &COPIES);
    copies_work(
        PEERS,
        &[
            "any-node",
            "newest-node",
            "updated-node",
            "memset",
            "memset-node",
        ],
    );
}

#[test]
fn gpus_that_cannot_be_peers_copy() {
    copies_work(APART, &COPIES);
}

#[test]
fn gpus_of_different_kinds_copy_and_say_why_kernels_are_unchecked() {
    copies_work(MIXED, &["async", "captured"]);
    let run = as_native(MIXED, "launch");
    assert!(run.err.contains("CUDA_VISIBLE_DEVICES"), "{}", run.err);
}

#[test]
fn a_call_that_cannot_reach_the_other_gpu_says_what_to_do() {
    for call in ["memset", "memset-node", "any-node", "updated-node"] {
        let run = run(APART, "1", &format!("copy {call}"));
        assert!(run.out.ends_with("gave 1\n"), "{}", run.out);
        assert!(run.err.contains("cannot be peers"), "{call}: {}", run.err);
    }
}

#[test]
fn staging_memory_lasts_as_long_as_its_graph() {
    let run = run(APART, "1", "copy node copy kept-node count-user-objects");
    assert!(run.ends(3, &[]).out.ends_with("\n2\n"), "{}", run.out);
}

#[test]
fn kernels_reach_a_peer_while_that_is_enabled() {
    for steps in ["access", "crowded access"] {
        assert_eq!(as_native(PEERS, steps).out, "-700 3 5 704 -700 -700 5\n");
    }
}

#[test]
fn a_copy_in_a_stream_gives_kernels_no_access() {
    let run = as_native(PEERS, "copy peer copy async copy batch access");
    assert!(run.out.contains("\n-700 "), "{}", run.out);
}

#[test]
fn a_graph_still_copies_once_access_is_disabled() {
    as_native(PEERS, "graph-access");
}

#[test]
fn access_to_a_pool_is_apart_from_that_to_its_context() {
    assert_eq!(as_native(PEERS, "pool-access").out, "3 3\n");
}

#[test]
fn a_free_does_not_wait_for_another_gpu() {
    as_native(APART, "free");
}

#[test]
fn what_a_peer_may_be_using_stays_mapped_until_that_is_done() {
    assert_eq!(run(PEERS, "1", "free-shared").ends(3, &[]).out, "3 -700\n");
}

#[test]
fn an_allocation_without_room_does_not_wait_for_a_peer_for_ever() {
    assert_eq!(run(PEERS, "1", "run-out").ends(3, &[]).out, "2 3 -700\n");
}

#[test]
fn two_threads_copy_to_each_others_gpu() {
    for machine in [PEERS, APART] {
        as_native(machine, "threads");
    }
}

#[test]
fn ranks_open_each_others_buffers() {
    for steps in ["ranks", "ranks-on-both", "tagged-ranks"] {
        let run = as_native(PEERS, steps);
        assert!(run.out.starts_with("0 rank"), "{}", run.out);
        assert!(!run.err.contains("IPC"), "{}", run.err);
    }
    assert!(as_native(APART, "ranks").out.starts_with("217 rank"));
}

#[test]
fn an_exporter_says_what_a_reader_without_gpusafe_needs() {
    let run = run(PEERS, "1", "export");
    assert_eq!(run.ends(3, &[]).out, "1\n");
    assert!(run.err.contains("under gpusafe too"), "{}", run.err);
}

#[test]
fn a_gpu_without_the_hosts_addresses_is_given_none() {
    let steps = "launch freed-in-stream";
    let run = as_native(&[("GPUS", "90"), ("UNMAPPED", "1")], steps);
    assert_eq!(run.out, "0\n");
    assert!(run.err.contains("as under WSL"), "{}", run.err);
    assert!(!as_native(PEERS, steps).err.contains("WSL"));
}

#[test]
fn a_kernel_that_was_loaded_unseen_says_which_cuda_to_use() {
    let run = as_native(PEERS, "launch-unseen");
    assert!(run.err.contains("CUDA 12 or later"), "{}", run.err);
}

#[test]
fn placed_memory_serves_the_decompression_engine() {
    as_native(&[("GPUS", "99")], "decompress");
}
