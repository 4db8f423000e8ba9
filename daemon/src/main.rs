//! The system service of gpusafe: allocations for its clients, and a log of findings and Xids.

mod accounts;
mod amount;
mod clock;
mod deadline;
mod discard;
mod listener;
mod logging;
mod metrics;
mod peer;
mod policy;
mod process;
mod queries;
mod server;
mod session;
mod store;
mod worker;
mod xids;

use std::env;
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::{io, panic, thread};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use gpusafe_report::escape;
use gpusafe_uapi::{protocol, shim};
use nix::sys::signal::{SigSet, Signal};
use tracing::{error, info, warn};

use listener::Listener;
use metrics::Exporter;
use policy::Policy;
use server::Server;
use store::Store;

/// The system service of gpusafe. It runs in the foreground, and reloads its policy on SIGHUP
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The policy [default: /etc/gpusafe/gpusafed.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where clients connect
    #[arg(long, value_name = "PATH", default_value = protocol::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Where events are stored
    #[arg(long, value_name = "DIR", default_value = "/var/lib/gpusafe")]
    state_dir: PathBuf,
    /// Where Xids are read: the kernel's device, or a file or pipe that gets its lines
    #[arg(long, value_name = "FILE", default_value = "/dev/kmsg")]
    kernel_log: PathBuf,
    /// The device of the kernel module, used whenever it exists
    #[arg(long, value_name = "FILE", default_value = shim::DEVICE)]
    shim: PathBuf,
    /// Read the policy, print what it means, and exit
    #[arg(long)]
    check_config: bool,
    #[command(subcommand)]
    role: Option<Role>,
}

/// The processes that the daemon starts.
#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Worker,
    #[command(hide = true)]
    Discard,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match arguments.role {
        Some(Role::Worker) => return worker::main(),
        Some(Role::Discard) => return discard::main(),
        None if arguments.check_config => check_config(&arguments),
        None => run(&arguments),
    };
    let status = outcome.map_or_else(
        |error| {
            logging::enqueue(move || {
                let _ = writeln!(io::stderr(), "gpusafed: {}", one_line(&error));
            });
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    );
    logging::flush();
    status
}

fn check_config(arguments: &Arguments) -> Result<()> {
    let policy = Policy::load(arguments.config.as_deref())?;
    for warning in policy.warnings() {
        eprintln!("gpusafed: {}", escape(warning));
    }
    print!("{policy}");
    Ok(())
}

fn run(arguments: &Arguments) -> Result<()> {
    // Threads inherit the mask, so only `wait` below takes these. SIGXFSZ is a kind of full disk.
    let signals = [
        Signal::SIGHUP,
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGXFSZ,
    ];
    let signals = SigSet::from_iter(signals);
    signals.thread_block()?;
    limit_heaps();
    logging::start()?;

    let policy = Policy::load(arguments.config.as_deref())?;
    let store = Store::open(&arguments.state_dir, policy.retention)?;
    let listener = Listener::bind(&arguments.socket)?;
    let metrics_address = policy.metrics;
    let server = Server::start(policy, store)?;
    let mut exporter = Exporter::default();
    exporter.listen(metrics_address, &server)?;
    let xids = xids::start(&arguments.kernel_log, &arguments.shim, &server)?;
    listener.serve(&server)?;
    info!("listening on {}", arguments.socket.display());
    if let Err(cause) = notify_systemd() {
        warn!("cannot tell systemd that the service is ready: {cause}");
    }

    loop {
        match signals.wait()? {
            Signal::SIGHUP => reload(arguments, &server, &mut exporter),
            Signal::SIGXFSZ => {}
            signal => {
                info!("stopping on {signal}");
                drop(listener);
                xids.stop();
                return server.store.close();
            }
        }
    }
}

fn reload(arguments: &Arguments, server: &Arc<Server>, exporter: &mut Exporter) {
    let loaded = Policy::load(arguments.config.as_deref()).and_then(|policy| {
        exporter.listen(policy.metrics, server)?;
        Ok(policy)
    });
    match loaded {
        Ok(policy) => {
            server.set_policy(policy);
            info!("reloaded the policy");
        }
        Err(cause) => {
            let problem = format!("{}; the old policy stays in force", one_line(&cause));
            server.set_reload_problem(&problem);
            error!("{problem}");
        }
    }
}

/// glibc would keep up to eight heaps for each core, which is much memory on a large server.
fn limit_heaps() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4);
    }
}

/// The message that a unit of `Type=notify` waits for.
fn notify_systemd() -> io::Result<()> {
    let Ok(name) = env::var("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address = match name.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)?;
    Ok(())
}

/// Starts a thread that the daemon cannot do without: a restart is better than a silent gap.
fn spawn_vital(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let guarded = || {
        if panic::catch_unwind(panic::AssertUnwindSafe(work)).is_err() {
            std::process::abort();
        }
    };
    let thread = thread::Builder::new().name(name.to_owned()).spawn(guarded);
    thread.map(drop).context("cannot start a thread")
}

/// An error with its causes, safe for a log.
fn one_line(error: &anyhow::Error) -> String {
    escape(&format!("{error:#}"))
}
