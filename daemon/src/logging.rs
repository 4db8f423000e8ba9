//! The daemon's own log: the journal under systemd, else standard error.

use std::{env, io};

use gpusafe_control::{Event, Incident};
use gpusafe_report::escape;
use nix::sys::stat::fstat;
use tracing::warn;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

/// Sends `tracing`'s events to one of the two.
pub fn start() {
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
    let subscriber = tracing_subscriber::registry().with(LevelFilter::INFO);
    subscriber.with(journal).with(terminal).init();
}

/// systemd names the stream that it connected, which a child may have replaced since.
fn stderr_is_journal() -> bool {
    let ours = fstat(io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    env::var("JOURNAL_STREAM").is_ok_and(|named| Ok(named) == ours)
}

/// Logs `event`, or if `again`, how often it has happened by now.
pub fn event(event: &Event, again: bool) {
    let Event {
        actor, incident, ..
    } = event;
    let exception = match incident {
        Incident::Xid(exception) => Some(exception),
        Incident::Finding { .. } => None,
    };
    let times = match event.count {
        1 => String::new(),
        count => format!(", {count} times so far"),
    };
    let advice = exception.filter(|_| !again);
    let advice = advice.map_or(String::new(), |it| format!(". {}", it.advice));
    let text = |fact: &Option<String>| fact.as_deref().map(escape);
    warn!(
        event = (event.id != 0).then_some(event.id),
        count = event.count,
        xid = exception.map(|it| it.xid),
        blame = exception.map(|it| it.blame.as_str()),
        gpu = text(&event.gpu),
        pid = actor.pid,
        uid = actor.uid,
        user = text(&actor.user),
        unit = text(&actor.unit),
        container = text(&actor.container),
        pod = text(&actor.pod),
        slurm_job = actor.slurm_job,
        "{incident}{times}; {actor}{advice}"
    );
}
