//! What kspan cannot see: hooks that are missing, and events that were lost.

mod drops;
mod heartbeats;

use std::collections::BTreeMap;

use caps::Capability;
use serde::{Deserialize, Serialize};
use tracer_common::Loss;

pub use self::drops::{Dropped, Drops};
pub use self::heartbeats::{Heartbeats, Thread};
use crate::bpf::{Hook, Probes};
use crate::kernel::preemption::{Preemption, UNKNOWN};
use crate::kernel::{self, cpus, machine, privileges, waiting};
use crate::policy::Policy;
use crate::symbols::user;

/// One line of `kspan check`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub subject: String,
    pub degraded: bool,
    /// For a degraded subject: what is missing, why, and the fix.
    pub detail: String,
}

impl Finding {
    pub fn of_stuck(thread: Thread) -> Self {
        let cause = match waiting::overdue() {
            Some(wait) if thread == Thread::Upkeep => format!("it is {wait}"),
            _ => "restart kspan if that lasts".to_owned(),
        };
        let detail = format!("it is stuck, so {}; {cause}", thread.consequence());
        Self { subject: format!("thread {}", thread.label()), degraded: true, detail }
    }

    /// From counts by reason over `seconds`, none of which is zero.
    pub fn of_losses(subject: &str, losses: &[(impl AsRef<str>, u64)], seconds: u64) -> Self {
        let counts = losses.iter().map(|(reason, count)| format!("{count} {}", reason.as_ref()));
        let counts = counts.collect::<Vec<_>>().join(", ");
        let degraded =
            !losses.iter().all(|(reason, count)| is_trickle(reason.as_ref(), *count, seconds));
        let detail = if losses.is_empty() {
            "none".to_owned()
        } else if degraded {
            format!("{counts}; metrics.md in kspan's manual gives the fix for each reason")
        } else {
            format!("{counts}, which is a normal trickle")
        };
        Self { subject: subject.into(), degraded, detail }
    }
}

/// A kernel skips a hook now and then. The alert KspanLosingEvents draws the same line.
fn is_trickle(reason: &str, count: u64, seconds: u64) -> bool {
    const MAX_PER_SECOND: u64 = 10;
    let skipped =
        [Loss::MissedExit.label(), Dropped::MissedRun.label(), Dropped::MissedCall.label()];
    skipped.contains(&reason) && count <= MAX_PER_SECOND * seconds.max(1)
}

/// What kspan was able to read when it started, before its threads gave up their capabilities.
pub struct Access {
    kernel_symbols: Result<String, String>,
    user_symbols: Result<String, String>,
    nohz_full_cpus: usize,
    has_hyper_v_interrupts: bool,
}

impl Access {
    /// `hidden_symbols` is the cause and the fix, if the kernel hides its symbols.
    pub fn probe(hidden_symbols: Option<String>, knows_fault_entry: bool) -> Self {
        let kernel_symbols = match hidden_symbols {
            Some(reason) => Err(format!("stacks have no names, and rules cannot match functions: {reason}")),
            None if knows_fault_entry => Ok("symbols are readable".into()),
            None => Err("the page-fault entry is not among the symbols, so preemptions in faults count as unknown; report this kernel".into()),
        };
        let missing = user::CAPABILITIES.iter().filter(|&&capability| !privileges::has(capability));
        let missing: Vec<_> = missing.map(Capability::to_string).collect();
        let user_symbols = if !kernel::in_host_pid_namespace() {
            Err("they have no names, and pids are the host's, since kspan is in a pid namespace; run it in the host's".into())
        } else if missing.is_empty() {
            Ok("symbols are readable".into())
        } else {
            Err(format!(
                "those of other users' processes may have no names; give kspan {}",
                missing.join(" and ")
            ))
        };
        Self {
            kernel_symbols,
            has_hyper_v_interrupts: machine::has_hyper_v_interrupts(),
            user_symbols,
            nohz_full_cpus: cpus::list("nohz_full").unwrap_or_default().len(),
        }
    }
}

/// The state of everything that kspan depends on.
pub fn findings(
    probes: &Probes,
    access: &Access,
    preemption: &Preemption,
    policy: &Policy,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |subject: &str, outcome: Result<String, String>| {
        findings.push(Finding {
            subject: subject.into(),
            degraded: outcome.is_err(),
            detail: outcome.unwrap_or_else(|why| why),
        });
    };
    let layout = &probes.kernel_features.layout;
    add("kernel", Ok(format!("{} on {}, with BTF", kernel::release(), std::env::consts::ARCH)));
    add(
        "preemption",
        match preemption {
            Preemption { model, .. } if model == UNKNOWN => {
                Err("the model cannot be read; mount debugfs, or give kspan CAP_SYSLOG".into())
            }
            Preemption { model, source, hz, hrtick } => {
                Ok(format!("{model} (from {source}), HZ {hz}, HRTICK {hrtick}"))
            }
        },
    );
    add("hooks", Ok(attached(probes.hooks())));
    for (hook, reason) in
        probes.hooks().iter().filter_map(|(hook, outcome)| Some((hook, outcome.as_ref().err()?)))
    {
        let (label, consequence) = (hook.label(), hook.consequence());
        let detail = format!("{consequence}: {reason}");
        // Nothing is wrong with a kernel that predates an event.
        add(
            &format!("hook {label}"),
            if *hook == Hook::Resched && !probes.kernel_features.resched_events {
                Ok(detail)
            } else {
                Err(detail)
            },
        );
    }
    add(
        "syscalls",
        match probes.classic_hooks() {
            Ok(true) => {
                Ok("classic tracepoints, since this kernel can drop the events of BTF ones".into())
            }
            Ok(false) => Ok("BTF tracepoints".into()),
            Err(reason) => Err(format!(
                "events are lost under overload without classic tracepoints: {reason}; mount tracefs at /sys/kernel/tracing"
            )),
        },
    );
    if probes.features.syscalls_on_demand {
        add(
            "on demand",
            Ok("syscalls are found by samples, and hooked only to confirm one".into()),
        );
    }
    let unsampled = access.nohz_full_cpus;
    add(
        "sampler",
        match unsampled {
            1.. if !policy.sample_nohz_full => Err(format!(
                "{unsampled} nohz_full CPUs have no stacks, live reports or lockups; set sample_nohz_full to interrupt them too"
            )),
            _ => {
                Ok(format!("every {}", crate::text::units::readable(policy.resolution().period_ns)))
            }
        },
    );
    add("kernel stacks", access.kernel_symbols.clone());
    add("user stacks", access.user_symbols.clone());
    if layout.can_read_memory == 0 {
        add("lockdown", Err("kernel memory cannot be read, so incidents have no cgroup; boot with lockdown=integrity instead of confidentiality".into()));
    }
    if access.has_hyper_v_interrupts {
        add("interrupts", Err("Hyper-V's timer and VMBus interrupts have no tracepoints, so their time is charged to the spans they interrupt, and a long one is reported as no_ticks; no setting changes that".into()));
    }
    if let Some(controller) = probes.kernel_features.cgroup_controller {
        add(
            "cgroups",
            Ok(format!("version 1 alone, so paths are those of the {controller} controller")),
        );
    }
    if policy.filter.names_cgroups() && !probes.kernel_features.knows_cgroups() {
        add("cgroup filter", Err("cgroups cannot be read, so the filter is ignored and every cgroup is reported; filter by comm or pid instead".into()));
    }
    if layout.task_cfs_rq == 0 {
        add("run queues", Err("steal time and starving tasks cannot be seen; use a kernel with CONFIG_FAIR_GROUP_SCHED".into()));
    }
    findings
}

fn attached(hooks: &BTreeMap<Hook, Result<(), String>>) -> String {
    let labels: Vec<_> =
        hooks.iter().filter(|(_, outcome)| outcome.is_ok()).map(|(hook, _)| hook.label()).collect();
    labels.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_of_skipped_hooks_is_normal_and_one_lost_record_is_not() {
        let is_degraded = |reason, count| Finding::of_losses("", &[(reason, count)], 60).degraded;
        assert!(!is_degraded("missed_exit", 600));
        assert!(is_degraded("missed_exit", 601));
        assert!(is_degraded("ring_full", 1));
    }
}
