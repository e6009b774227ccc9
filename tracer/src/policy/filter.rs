//! `--pid`, `--comm` and `--cgroup`: whose incidents to report.

use super::Patterns;
use crate::incident::Task;

/// A task must meet every condition that is set, and any one value of each.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pids: Vec<u32>,
    comms: Patterns,
    cgroups: Patterns,
}

impl Filter {
    pub fn new(pids: Vec<u32>, comms: Vec<String>, cgroups: &[String]) -> Self {
        Self { pids, comms: Patterns::comms(comms), cgroups: Patterns::cgroups(cgroups) }
    }

    pub fn names_cgroups(&self) -> bool {
        self.cgroups.is_set()
    }

    /// The same filter, for a machine on which no task's cgroup is known.
    pub fn for_any_cgroup(&self) -> Self {
        Self { cgroups: Patterns::default(), ..self.clone() }
    }

    pub fn allows(&self, task: &Task) -> bool {
        (self.pids.is_empty() || self.pids.contains(&task.pid) || self.pids.contains(&task.tid))
            && self.comms.allows([task.comm.as_str(), &task.process])
            && self.cgroups.allows(task.cgroup.as_deref())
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
        }
    }

    #[test]
    fn a_cgroup_covers_those_below_it_however_it_is_written() {
        let allows = |path: &str| Filter::new(vec![], vec![], &[path.into()]).allows(&task());
        for path in
            ["/", "/system.slice", "/sys/fs/cgroup/system.slice/", "db.service", "*.service"]
        {
            assert!(allows(path), "{path}");
        }
        assert!(!allows("/system") && !allows("/db.service"));
    }

    #[test]
    fn every_condition_must_hold() {
        assert!(Filter::new(vec![9, 11], vec!["postgres-exporter".into()], &[]).allows(&task()));
        assert!(!Filter::new(vec![10], vec!["nginx".into()], &[]).allows(&task()));
        assert!(!Filter::new(vec![12], vec!["io*".into()], &[]).allows(&task()));
    }
}
