//! The policy in force, and who sees what.

use gpusafe_control::{Filter, Position};
use gpusafe_uapi::protocol::{Error, Failure, Mode};

use crate::harness::{Daemon, NO_PID, eventually, xid_31};
use crate::{Program, as_user};

#[test]
fn a_reload_takes_effect_and_a_bad_file_changes_nothing() {
    let daemon = Daemon::running("[default]\nattach = false");
    let attach = || Program::attach(daemon.connect());
    assert!(matches!(attach(), Err(Error::Refused(reason)) if reason.contains("policy")));

    daemon.reload("[default]\ndefault_mode = 'guard'", "reloaded");
    assert_eq!(attach().unwrap().1.mode, Mode::Guard);

    daemon.reload(
        "[default]\nattach = false\nminimum_mode = 3",
        "policy.toml, line 3",
    );
    assert_eq!(attach().unwrap().1.mode, Mode::Guard);
    assert!(daemon.status().policy_problems[0].contains("the old policy stays in force"));

    daemon.reload("", "reloaded");
    assert_eq!(attach().unwrap().1.mode, Mode::Full);
    assert!(daemon.status().policy_problems.is_empty());
}

#[test]
fn a_size_without_its_unit_deletes_nothing() {
    let daemon = Daemon::running("");
    let lines = (0..100).map(|index| xid_31(NO_PID + index));
    daemon.append_to_kernel_log(&lines.collect::<String>());
    daemon.events_counting(100);
    daemon.reload("[retention]\nsize = 512", "is the unit missing");
    assert_eq!(daemon.events().len(), 100);
}

#[test]
fn a_bad_file_stops_the_start() {
    let daemon = Daemon::new("\n[default]\nmemory_quota = 'lots'");
    assert!(!daemon.command(&[]).status().unwrap().success());
    assert!(daemon.log().contains("policy.toml, line 3") && !daemon.path("socket").exists());
}

#[test]
fn a_quota_covers_all_processes_of_a_user_and_comes_back_when_one_ends() {
    let daemon = Daemon::running("[default]\nmemory_quota = '10 MiB'");
    let [mut first, mut second] = [(); 2].map(|()| Program::attach(daemon.connect()).unwrap());
    first.allocate(1 << 41, 6 << 20).unwrap();
    assert_eq!(second.allocate(1 << 41, 6 << 20), Err(Failure::OverQuota));
    drop(first);
    eventually(|| (daemon.status().processes.len() == 1).then_some(()));
    second.allocate(1 << 41, 6 << 20).unwrap();
    eventually(|| (daemon.status().processes[0].protection.bytes == 6 << 20).then_some(()));
}

#[test]
#[ignore = "needs root"]
fn users_see_their_own_and_the_admin_group_sees_all() {
    const ADMINS: u32 = 60_900;
    let users = [60_001, 60_002];
    let daemon = Daemon::running(&format!("admin_group = {ADMINS}"));
    let _programs = users.map(|uid| {
        let mut program = Program::attach(as_user(uid, &[], || daemon.connect())).unwrap();
        program.report(0).unwrap().unwrap();
        program
    });
    daemon.append_to_kernel_log(&xid_31(NO_PID));
    // The finding claimed to be of pid 1.
    assert_eq!(
        daemon.events_counting(3)[0].actor.pid,
        Some(std::process::id())
    );

    let seen = || {
        let status = daemon.status();
        assert_eq!(status.recent, daemon.events());
        let processes = status.processes.iter().map(|it| it.actor.uid.unwrap());
        let by_id = (1..=3).filter(|id| daemon.client().event(*id).unwrap().is_some());
        let listed = status.recent.iter().map(|it| it.id);
        (
            Vec::from_iter(processes),
            Vec::from_iter(listed),
            by_id.count(),
        )
    };
    assert_eq!(as_user(users[0], &[], seen), (vec![users[0]], vec![1], 1));
    assert_eq!(as_user(users[1], &[], seen), (vec![users[1]], vec![2], 1));
    assert_eq!(
        as_user(60_003, &[ADMINS], seen),
        (users.into(), vec![1, 2, 3], 3)
    );

    let of_other = Filter {
        uid: Some(users[1]),
        ..Filter::default()
    };
    let asked = as_user(users[0], &[], || {
        daemon.client().events(of_other, Position::Id(0))
    });
    assert!(
        asked
            .unwrap_err()
            .to_string()
            .contains("only root and the admin group")
    );
}
