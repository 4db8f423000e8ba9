//! The unit, container, pod and Slurm job that the cgroups of a process stand for.

use gpusafe_control::Actor;

const CONTAINER_ID_LENGTH: usize = 64;
const POD_UID_LENGTHS: [usize; 2] = [32, 36];

/// Reads `/proc/PID/cgroup`, of version 1, 2 or both.
pub fn parse(text: &str) -> Actor {
    let mut actor = Actor::default();
    for (controllers, path) in text.lines().filter_map(hierarchy) {
        let parts: Vec<_> = path.trim_end_matches(" (deleted)").split('/').collect();
        if ["", "name=systemd"].contains(&controllers) {
            actor.unit = actor.unit.or_else(|| unit(&parts));
        }
        actor.container = actor.container.or_else(|| container(&parts));
        // Below their own manager, users name cgroups as they like.
        let managed = parts.split(|part| is_user_manager(part)).next();
        let managed = managed.unwrap_or_default();
        actor.pod = actor.pod.or_else(|| pod(managed));
        actor.slurm_job = actor.slurm_job.or_else(|| slurm_job(managed));
    }
    actor
}

fn hierarchy(line: &str) -> Option<(&str, &str)> {
    line.split_once(':')?.1.split_once(':')
}

fn is_user_manager(part: &str) -> bool {
    part.starts_with("user@")
}

/// The system's unit, and after a user's manager, that user's own unit.
fn unit(parts: &[&str]) -> Option<String> {
    let is_unit = |part: &&&str| part.ends_with(".service") || part.ends_with(".scope");
    let mut units = parts.iter().filter(is_unit);
    Some(match (units.next()?, units.next()) {
        (manager, Some(own)) if is_user_manager(manager) => format!("{manager}/{own}"),
        (unit, _) => (*unit).to_owned(),
    })
}

/// The outermost: what lies inside a container is named by that container.
fn container(parts: &[&str]) -> Option<String> {
    let found = parts.iter().enumerate().find_map(|(index, part)| {
        let id = part.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
        if id.len() == CONTAINER_ID_LENGTH && id.bytes().all(|it| it.is_ascii_hexdigit()) {
            return Some(id);
        }
        match *part {
            "lxc" | "lxc.payload" => parts.get(index + 1).copied(),
            _ => part.strip_prefix("lxc.payload."),
        }
    });
    found.map(str::to_owned)
}

fn pod(parts: &[&str]) -> Option<String> {
    let mut inside = parts.iter().skip_while(|part| !part.contains("kubepods"));
    inside.find_map(|part| {
        let (_, uid) = part.split(".slice").next()?.rsplit_once("pod")?;
        let uid = uid.replace('_', "-");
        let plain = uid.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
        (plain && POD_UID_LENGTHS.contains(&uid.len())).then_some(uid)
    })
}

fn slurm_job(parts: &[&str]) -> Option<u64> {
    let mut inside = parts.iter().skip_while(|part| !part.contains("slurm"));
    inside.find_map(|part| part.strip_prefix("job_")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_of_common_managers_are_known() {
        let (id, uid) = ("ab".repeat(32), "01234567-89ab-cdef-0123-456789abcdef");
        let expand = |text: &str| {
            let text = text.replace("ID", &id).replace("U-U", uid);
            text.replace("U_U", &uid.replace('-', "_"))
        };
        for (cgroups, expected) in [
            ("0::/", "no known process"),
            (
                "0::/system.slice/triton.service/model",
                "unit triton.service",
            ),
            (
                "4:memory:/other.service\n1:name=systemd:/user.slice/session-3.scope\n0::/",
                "unit session-3.scope",
            ),
            ("5:devices:/docker/ID", "container ID"),
            (
                "0::/system.slice/docker-ID.scope (deleted)",
                "container ID, unit docker-ID.scope",
            ),
            ("0::/lxc.payload.web/a", "container web"),
            (
                "3:cpu,cpuacct:/kubepods/burstable/podU-U/ID",
                "pod U-U, container ID",
            ),
            (
                "0::/kubepods.slice/kubepods-besteffort-podU_U.slice/cri-containerd-ID.scope",
                "pod U-U, container ID, unit cri-containerd-ID.scope",
            ),
            (
                "2:pids:/system.slice/kubepods-podU_U.slice:cri-containerd:ID",
                "pod U-U, container ID",
            ),
            (
                "7:freezer:/slurm/uid_1000/job_42/step_0\n1:name=systemd:/slurmd.service",
                "Slurm job 42, unit slurmd.service",
            ),
            (
                "0::/system.slice/slurmstepd.scope/job_42/step_batch/user/task_0",
                "Slurm job 42, unit slurmstepd.scope",
            ),
            (
                "0::/user.slice/user@1000.service/slurmstepd.scope/job_42",
                "unit user@1000.service/slurmstepd.scope",
            ),
        ] {
            assert_eq!(parse(&expand(cgroups)).to_string(), expand(expected));
        }
    }
}
