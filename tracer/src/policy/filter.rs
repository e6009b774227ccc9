//! `--pid`, `--comm`, `--cgroup` and the names of an owner: whose incidents to report.

use super::Patterns;
use crate::incident::Task;

/// A task must meet every condition that is set, and any one value of each.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pids: Vec<u32>,
    comms: Patterns,
    owner: OwnerFilter,
}

/// The conditions that rest on a task's cgroup.
#[derive(Clone, Debug, Default)]
pub struct OwnerFilter {
    pub cgroup: Patterns,
    pub unit: Patterns,
    pub namespace: Patterns,
    pub pod: Patterns,
    pub container: Patterns,
}

impl OwnerFilter {
    pub fn is_set(&self) -> bool {
        let conditions = [&self.cgroup, &self.unit, &self.namespace, &self.pod, &self.container];
        conditions.into_iter().any(Patterns::is_set)
    }

    pub fn allows(&self, task: &Task) -> bool {
        self.cgroup.allows_cgroup(task)
            && self.unit.allows_unit(task)
            && self.namespace.allows(task.owner.namespace.as_deref())
            && self.pod.allows(task.owner.pod.as_deref())
            && self.container.allows_container(task)
    }
}

impl Filter {
    pub fn new(pids: Vec<u32>, comms: Vec<String>, owner: OwnerFilter) -> Self {
        Self { pids, comms: Patterns::comms(comms), owner }
    }

    pub fn names_cgroups(&self) -> bool {
        self.owner.is_set()
    }

    pub fn names_pods(&self) -> bool {
        self.owner.namespace.is_set() || self.owner.pod.is_set()
    }

    /// The same filter, for a machine on which no task's cgroup is known.
    pub fn for_any_cgroup(&self) -> Self {
        Self { owner: OwnerFilter::default(), ..self.clone() }
    }

    pub fn allows(&self, task: &Task) -> bool {
        (self.pids.is_empty() || self.pids.contains(&task.pid) || self.pids.contains(&task.tid))
            && self.comms.allows([task.comm.as_str(), &task.process])
            && self.owner.allows(task)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task() -> Task {
        let cgroup = Some("/system.slice/db.service/main".into());
        Task {
            pid: 10,
            tid: 11,
            comm: "io thread".into(),
            process: "postgres-export".into(),
            cgroup,
            ..Task::default()
        }
    }

    #[test]
    fn a_cgroup_covers_those_below_it_however_it_is_written() {
        let allows = |path: &str| Patterns::cgroups(&[path.into()]).allows_cgroup(&task());
        for path in
            ["/", "/system.slice", "/sys/fs/cgroup/system.slice/", "db.service", "*.service"]
        {
            assert!(allows(path), "{path}");
        }
        assert!(!allows("/system") && !allows("/db.service"));
    }

    #[test]
    fn every_condition_must_hold() {
        let allows = |pids: &[u32], comm: &str| {
            Filter::new(pids.into(), vec![comm.into()], OwnerFilter::default()).allows(&task())
        };
        assert!(allows(&[9, 11], "postgres-exporter"));
        assert!(!allows(&[10], "nginx"));
        assert!(!allows(&[12], "io*"));
    }
}
