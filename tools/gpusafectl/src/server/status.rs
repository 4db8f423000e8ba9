//! `gpusafectl status`: the state of the machine at a glance. It needs neither GPU nor daemon.

use anyhow::Result;
use gpusafe_control::{Process, Status};
use gpusafe_report::{counted, escape, json_line, size};

use super::facts::Facts;
use super::table::table;
use super::{Arguments, events, time};

pub fn main(arguments: &Arguments) -> Result<()> {
    let facts = Facts::gather(&arguments.client());
    crate::print(&if arguments.json {
        json_line(&facts)
    } else {
        describe(&facts)
    })
}

fn describe(facts: &Facts) -> String {
    let line = |(label, words): (&str, String)| format!("{label:9}{}\n", escape(&words));
    let mut text: String = overview(facts).into_iter().map(line).collect();
    if let Some(daemon) = &facts.daemon {
        let whose = if daemon.sees_all { "" } else { " of yours" };
        let recent: String = daemon
            .recent
            .iter()
            .map(|it| format!("  {}", events::line(it)))
            .collect();
        for (title, body) in [
            ("Protected processes", processes(&daemon.processes)),
            ("Recent events", recent),
        ] {
            text += &match body.as_str() {
                "" => format!("\n{title}{whose}: none\n"),
                body => format!("\n{title}{whose}:\n{body}"),
            };
        }
    }
    text
}

fn overview(facts: &Facts) -> Vec<(&'static str, String)> {
    let machine = &facts.machine;
    let mut lines = vec![(
        "Driver",
        machine.driver.clone().unwrap_or("not loaded".into()),
    )];
    lines.extend(machine.gpus.iter().map(|gpu| {
        let mig = gpu.mig.then_some("split by MIG");
        let parts = [
            gpu.model.as_deref(),
            gpu.uuid.as_deref(),
            Some(&gpu.pci),
            mig,
        ];
        (
            "GPU",
            parts.into_iter().flatten().collect::<Vec<_>>().join(", "),
        )
    }));
    if machine.gpus.is_empty() {
        lines.push(("GPU", "none".into()));
    }
    lines.extend(
        machine
            .fallback()
            .map(|cause| ("Note", format!("under {cause}, guards are 2 MiB coarse"))),
    );
    let shim = facts.shim.as_ref();
    lines.push((
        "Shim",
        shim.map_or("not loaded".into(), |shim| shim.state.clone()),
    ));
    match (&facts.daemon, &facts.daemon_problem) {
        (Some(daemon), _) => lines.extend(daemon_lines(daemon)),
        (None, Some(problem)) => lines.push(("Daemon", problem.clone())),
        (None, None) => lines.push((
            "Daemon",
            format!(
                "not running on {}; programs are protected in-process, and not listed here",
                facts.socket
            ),
        )),
    }
    lines
}

fn daemon_lines(daemon: &Status) -> Vec<(&'static str, String)> {
    let Status {
        version, pid, xids, ..
    } = daemon;
    let (since, open) = (
        time::show(daemon.started_ms),
        counted(daemon.connections as u64, "connection"),
    );
    let sources = match (xids.shim, xids.kernel_log) {
        (true, true) => "the shim and the kernel log",
        (true, false) => "the shim",
        (false, true) => "the kernel log",
        (false, false) => "nowhere",
    };
    let mut heard = format!("{} since then, read from {sources}", xids.logged);
    for (source, lost) in [
        ("shim", xids.lost_by_shim),
        ("kernel log", xids.lost_by_kernel_log),
    ] {
        if lost > 0 {
            heard += &format!("; the {source} lost {} unread", counted(lost, "record"));
        }
    }
    let mut lines = vec![
        (
            "Daemon",
            format!("gpusafed {version}, pid {pid}, running since {since}, {open}"),
        ),
        ("Xids", heard),
    ];
    let problems = xids.problems.iter().chain(&daemon.policy_problems);
    lines.extend(
        problems
            .chain(&daemon.store_problem)
            .map(|it| ("Problem", it.clone())),
    );
    let rebuilt = |file| format!("the store was rebuilt, and may lack events of {file}");
    lines.extend(
        daemon
            .store_set_aside
            .iter()
            .map(|file| ("Problem", rebuilt(file))),
    );
    lines
}

fn processes(processes: &[Process]) -> String {
    if processes.is_empty() {
        return String::new();
    }
    let row = |Process { actor, protection }: &Process| {
        // Rounded down, so that 100% means all.
        let share =
            (u128::from(protection.launches_checked) * 100).checked_div(protection.launches.into());
        [
            actor.pid.map(|pid| pid.to_string()),
            actor.user_label(),
            Some(protection.mode.to_string()),
            Some(size(protection.bytes)),
            Some(protection.allocations.to_string()),
            share
                .map(|percent| format!("{percent}% of {}", counted(protection.launches, "launch"))),
            actor
                .command
                .as_ref()
                .map(|command| format!("{command:.80}")),
        ]
        .map(|cell| cell.unwrap_or("-".into()))
    };
    let head = [
        "PID",
        "USER",
        "MODE",
        "MEMORY",
        "ALLOCATIONS",
        "CHECKED",
        "COMMAND",
    ];
    let mut text = table(head, processes.iter().map(row));
    for Process { actor, protection } in processes {
        for note in &protection.notes {
            text += &format!("  note on {}: {}\n", actor.pid.unwrap_or(0), escape(note));
        }
    }
    text
}
