//! `gpusafectl events`: the daemon's log of findings and Xids.

use std::io;
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use gpusafe_control::{Client, Error, Event, Filter, Incident, Position};
use gpusafe_report::{escape, json_line};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::User;

use super::time;

/// Between questions to a daemon that is away.
const FOLLOW_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// Show the event with this number in full
    #[arg(conflicts_with_all = ["follow", "since", "user"])]
    id: Option<u64>,
    /// Go on printing events as they come. One comes again, with its number, when its count grows
    #[arg(short, long)]
    follow: bool,
    /// Only events since then: 2h, "3 days ago", today, 14:30, "2026-03-03 14:30"
    #[arg(long, value_name = "TIME", value_parser = time::parse, allow_hyphen_values = true)]
    since: Option<u64>,
    /// Only the events of this user, by name or number
    #[arg(short, long, value_parser = uid)]
    user: Option<u32>,
    #[command(flatten)]
    server: super::Arguments,
}

fn uid(user: &str) -> Result<u32> {
    user.parse().or_else(|_| {
        let found = User::from_name(user)?.context("there is no such user")?;
        Ok(found.uid.as_raw())
    })
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let client = arguments.server.client();
    let Some(id) = arguments.id else {
        return list(&client, arguments);
    };
    let event = client.event(id)?.with_context(|| {
        format!("there is no event {id}, or it is another user's, or it has expired")
    })?;
    crate::print(&if arguments.server.json {
        json_line(&event)
    } else {
        in_full(&event)
    })
}

fn list(client: &Client, arguments: &Arguments) -> Result<()> {
    let filter = Filter {
        since_ms: arguments.since.unwrap_or(0),
        uid: arguments.user,
    };
    let start = if arguments.follow {
        Position::Change(0)
    } else {
        Position::Id(0)
    };
    let show: fn(&Event) -> String = if arguments.server.json {
        json_line
    } else {
        line
    };
    let mut page = client.events(filter, start)?;
    if page.events.is_empty() && !arguments.follow && !arguments.server.json {
        crate::remark("No events.\n");
    }
    let mut away = false;
    while arguments.follow || !page.events.is_empty() {
        crate::print(
            &page
                .events
                .drain(..)
                .map(|it| show(&it))
                .collect::<String>(),
        )?;
        if reader_has_left() {
            break;
        }
        match client.events(filter, page.next) {
            Ok(next) => (page, away) = (next, false),
            Err(error @ (Error::NotRunning(_) | Error::Connection(..))) if arguments.follow => {
                if !std::mem::replace(&mut away, true) {
                    crate::print_error(format_args!("{error}; waiting for it"));
                }
                thread::sleep(FOLLOW_PAUSE);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// As when `head` has seen enough.
fn reader_has_left() -> bool {
    let stdout = io::stdout();
    poll(
        &mut [PollFd::new(stdout.as_fd(), PollFlags::empty())],
        PollTimeout::ZERO,
    ) == Ok(1)
}

pub fn line(event: &Event) -> String {
    let Event { id, incident, .. } = event;
    let times = match event.count {
        1 => String::new(),
        count => format!(", {count} times"),
    };
    let mut actor = event.actor.clone();
    // As short as `docker ps` has it, and the unit would only repeat it.
    if let Some(container) = actor.container.take() {
        actor.unit = actor.unit.filter(|unit| !unit.contains(&container));
        actor.container = Some(format!("{container:.12}"));
    }
    actor.command = actor.command.map(|command| format!("{command:.60}"));
    format!(
        "{id}  {}  {incident}{times}; {actor}\n",
        time::show(event.time_ms)
    )
}

fn in_full(event: &Event) -> String {
    let mut facts = vec![
        ("event", event.id.to_string()),
        ("time", time::show(event.time_ms)),
    ];
    if event.count > 1 {
        let last = time::show(event.last_time_ms);
        facts.push(("count", format!("{}, the last at {last}", event.count)));
    }
    facts.extend(event.gpu.clone().map(|uuid| ("GPU", uuid)));
    facts.extend(event.actor.facts());
    let report = match &event.incident {
        Incident::Finding { finding } => format!("\n{}", finding.to_text()),
        Incident::Xid(exception) => {
            facts.extend([
                ("bus", exception.pci.clone()),
                ("Xid", format!("{}: {}", exception.xid, exception.title)),
                ("message", exception.message.clone()),
                ("points to", exception.blame.clone()),
                ("what to do", exception.advice.clone()),
            ]);
            String::new()
        }
    };
    let line = |(label, fact): (&str, String)| format!("{label:12}{}\n", escape(&fact));
    facts.into_iter().map(line).chain([report]).collect()
}
