//! Whether a span's times make it an incident, and of what severity.

use tracer_common::Stretch;

use crate::incident::{Severity, Trigger};
use crate::policy::{Limits, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub severity: Severity,
    pub trigger: Trigger,
    pub limit_ns: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Evidence {
    /// The longest stretch.
    pub longest: Stretch,
    /// The most time that samples confirm in any one stretch.
    pub confirmed_ns: u64,
    /// Confirmed time over all sleeps, if `total_time` applies.
    pub total_ns: u64,
    pub starving_ns: u64,
    /// The longest stretch is over, so samples can confirm no more of it.
    pub finished: bool,
}

pub fn judge(evidence: Evidence, general: Limits, rule: Option<&Rule>) -> Option<Verdict> {
    let limits = rule.map_or(general, |rule| rule.limits(general));
    let verdict = |severity, trigger, limit_ns| Some(Verdict { severity, trigger, limit_ns });
    if rule.is_some_and(|rule| rule.unless_starving) && evidence.starving_ns >= limits.lockup_ns {
        return verdict(Severity::Lockup, Trigger::KernelTime, limits.lockup_ns);
    }
    let slow_ns = limits.max_kernel_ns.min(limits.lockup_ns);
    let capped = rule.is_some_and(|rule| rule.max_severity == Some(Severity::Slow));
    if rule.is_some_and(|rule| rule.ignore) {
        None
    } else if evidence.confirmed_ns >= limits.lockup_ns && !capped {
        verdict(Severity::Lockup, Trigger::KernelTime, limits.lockup_ns)
    } else if evidence.confirmed_ns >= slow_ns {
        verdict(Severity::Slow, Trigger::KernelTime, slow_ns)
    } else if evidence.longest.kernel_ns >= slow_ns && evidence.finished {
        verdict(Severity::Slow, Trigger::NoTicks, slow_ns)
    } else if evidence.total_ns >= limits.max_total_ns {
        verdict(Severity::Slow, Trigger::TotalTime, limits.max_total_ns)
    } else {
        None
    }
}
