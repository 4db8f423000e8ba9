//! The daemon's own log: the journal under systemd, else standard error.
//!
//! Either blocks when no one reads it. So a thread of its own writes, and the others only queue.
//! A line that finds the queue full is dropped and counted.

use std::fmt::Debug;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};
use std::{env, io, panic};

use anyhow::Result;
use gpusafe_control::{Event, Incident};
use gpusafe_report::{counted, escape};
use nix::sys::stat::fstat;
use tracing::field::Field;
use tracing::{Level, Subscriber, error, info, warn};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::{Layer, prelude::*};

use crate::spawn_vital;

/// Holds the largest batch of Xids.
const QUEUE_LINES: usize = 8192;
/// How long the end of the process waits for the log's reader.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Writes one line, on the log's thread.
type Line = Box<dyn FnOnce() + Send>;

static QUEUE: OnceLock<SyncSender<Line>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Takes over `tracing`'s events and the messages of panics.
pub fn start() -> Result<()> {
    let (sender, receiver) = mpsc::sync_channel(QUEUE_LINES);
    spawn_vital("log", move || write_lines(&receiver))?;
    QUEUE.get_or_init(|| sender);
    let subscriber = tracing_subscriber::registry().with(LevelFilter::INFO);
    subscriber.with(Enqueue).init();
    panic::set_hook(Box::new(|panic| {
        error!("{}", escape(&panic.to_string()));
        flush();
    }));
    Ok(())
}

/// Lines that were dropped since the start.
pub fn dropped() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// Waits a short while for what is queued to be written.
pub fn flush() {
    let (sender, written) = mpsc::channel::<()>();
    let last: Line = Box::new(move || drop(sender));
    let deadline = Instant::now() + FLUSH_TIME;
    let mut pending = QUEUE.get().map(|queue| (queue, last));
    while let Some((queue, line)) = pending.take()
        && let Err(mpsc::TrySendError::Full(line)) = queue.try_send(line)
        && Instant::now() < deadline
    {
        std::thread::sleep(FLUSH_TIME / 100);
        pending = Some((queue, line));
    }
    let _ = written.recv_timeout(deadline.saturating_duration_since(Instant::now()));
}

/// Has the log's thread run `line`. Without that thread, this one does.
pub fn enqueue(line: impl FnOnce() + Send + 'static) {
    let Some(queue) = QUEUE.get() else {
        return line();
    };
    if queue.try_send(Box::new(line)).is_err() {
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

/// Passes the message and the pid of each event to the log's thread.
struct Enqueue;

impl<S: Subscriber> Layer<S> for Enqueue {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let (level, mut message, mut pid) = (*event.metadata().level(), String::new(), None);
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => message = format!("{value:?}"),
            "pid" => pid = Some(format!("{value:?}")),
            _ => {}
        });
        enqueue(move || match level {
            Level::ERROR => error!(pid, "{message}"),
            Level::WARN => warn!(pid, "{message}"),
            _ => info!(pid, "{message}"),
        });
    }
}

fn write_lines(lines: &Receiver<Line>) {
    let _this_thread = tracing::subscriber::set_default(output());
    let mut told = 0;
    for line in lines {
        let untold = dropped() - told;
        if untold > 0 {
            warn!(
                "this log was read too slowly, and lacks {}",
                counted(untold, "line")
            );
            told += untold;
        }
        line();
    }
}

fn output() -> impl Subscriber + Send + Sync {
    let journal = stderr_is_journal().then(tracing_journald::layer);
    let journal = journal.and_then(Result::ok);
    let journal = journal.map(|layer| layer.with_field_prefix(Some("GPUSAFE".to_owned())));
    let terminal = journal.is_none().then(|| {
        // The other fields repeat the message, for `journalctl` to match on.
        let message_only =
            tracing_subscriber::fmt::format::debug_fn(|out, field, value| match field.name() {
                "message" => write!(out, "{value:?}"),
                _ => Ok(()),
            });
        tracing_subscriber::fmt::layer()
            .with_writer(io::stderr)
            .with_target(false)
            // It would complain to the very stream that is full or closed, and panic.
            .log_internal_errors(false)
            .fmt_fields(message_only)
    });
    tracing_subscriber::registry().with(journal).with(terminal)
}

/// systemd names the stream that it connected, which a child may have replaced since.
fn stderr_is_journal() -> bool {
    let ours = fstat(io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    env::var("JOURNAL_STREAM").is_ok_and(|named| Ok(named) == ours)
}

/// Logs `event`, or if `again`, how often it has happened by now.
pub fn event(event: &Event, again: bool) {
    let Event { id, count, .. } = *event;
    let (incident, actor, gpu) = (&event.incident, event.actor.clone(), event.gpu.clone());
    let exception = match incident {
        Incident::Xid(exception) => Some(exception),
        Incident::Finding { .. } => None,
    };
    let times = match count {
        1 => String::new(),
        count => format!(", {count} times so far"),
    };
    let advice = exception.filter(|_| !again);
    let advice = advice.map_or(String::new(), |it| format!(". {}", it.advice));
    let message = format!("{incident}{times}; {actor}{advice}");
    let (xid, blame) = exception.map(|it| (it.xid, it.blame.clone())).unzip();
    enqueue(move || {
        let text = |fact: &Option<String>| fact.as_deref().map(escape);
        warn!(
            event = (id != 0).then_some(id),
            count,
            xid,
            blame,
            gpu = text(&gpu),
            pid = actor.pid,
            uid = actor.uid,
            user = text(&actor.user),
            unit = text(&actor.unit),
            container = text(&actor.container),
            pod = text(&actor.pod),
            slurm_job = actor.slurm_job,
            "{message}"
        );
    });
}
