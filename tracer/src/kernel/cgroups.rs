//! Which hierarchy of cgroups says where a task belongs.

/// The controllers of version 1 that stand in for version 2, best first. systemd gives every unit
/// a cgroup under `pids`, and container runtimes use all three.
const STAND_INS: [&str; 3] = ["pids", "memory", "cpu"];

/// The controller to go by, if this machine mounts version 1 alone. Every task is then in the root
/// of version 2, which says nothing.
pub fn v1_controller() -> Option<&'static str> {
    v1_controller_in(&std::fs::read_to_string("/proc/self/mounts").ok()?)
}

fn v1_controller_in(mounts: &str) -> Option<&'static str> {
    let mut v1_options = Vec::new();
    for mount in mounts.lines() {
        match mount.split(' ').collect::<Vec<_>>()[..] {
            [_, _, "cgroup2", ..] => return None,
            [_, _, "cgroup", options, ..] => v1_options.extend(options.split(',')),
            _ => {}
        }
    }
    STAND_INS.into_iter().find(|controller| v1_options.contains(controller))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_used_only_where_version_2_is_not_mounted() {
        let v1 = "cgroup /c/cpuset cgroup rw,cpuset 0 0\ncgroup /c/cpu cgroup rw,cpu,cpuacct 0 0\n";
        assert_eq!(v1_controller_in(v1), Some("cpu"));
        assert_eq!(v1_controller_in(&format!("{v1}cgroup2 /c/unified cgroup2 rw 0 0\n")), None);
        assert_eq!(v1_controller_in("proc /proc proc rw 0 0\n"), None);
    }
}
