//! Rules give the spans that they match other limits, cap their severity or ignore them.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tracer_common::Kind;

use super::{Interval, Limits, Patterns, pattern, value};
use crate::incident::{Severity, Task};

/// They follow the user's own, which can therefore override them.
pub const DEFAULT_RULES: &str = include_str!("default_rules.toml");

/// What a rule is matched against.
pub struct Subject<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub task: &'a Task,
    pub culprit: Option<&'a str>,
    /// The functions that are in at least half of the samples.
    pub stack: &'a [&'a str],
}

#[derive(Clone, Copy, Debug)]
enum KernelLimit {
    Fixed(Interval),
    /// The word `lockup_time`.
    AtLockup,
}

impl<'de> Deserialize<'de> for KernelLimit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match value::text(deserializer)?.as_str() {
            "lockup_time" => Ok(Self::AtLockup),
            text => text.parse().map(Self::Fixed).map_err(D::Error::custom),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// Why the rule exists; incidents that it applies to carry this.
    pub reason: Option<String>,

    #[serde(deserialize_with = "kinds")]
    kind: Patterns,
    name: Patterns,
    #[serde(alias = "comm", deserialize_with = "pattern::deserialize_comms")]
    process: Patterns,
    #[serde(deserialize_with = "pattern::deserialize_cgroups")]
    cgroup: Patterns,
    culprit: Patterns,
    stack: Patterns,

    max_kernel_time: Option<KernelLimit>,
    lockup_time: Option<Interval>,
    max_total_time: Option<Interval>,
    pub max_severity: Option<Severity>,
    pub ignore: bool,
    /// `ignore` and `max_severity` give way once the span has kept others off its CPU for `lockup_time`.
    pub unless_starving: bool,
}

fn kinds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Patterns, D::Error> {
    let patterns = Patterns::deserialize(deserializer)?;
    let kinds = Kind::ALL.map(Kind::label);
    if let Some(glob) = patterns.each().find(|glob| !kinds.iter().any(|kind| glob.matches(kind))) {
        return Err(D::Error::custom(format!(
            "`{glob}` is no kind of span; the kinds are {}",
            kinds.join(", ")
        )));
    }
    Ok(patterns)
}

/// A frame as it is shown, and without its module and the compiler's suffix.
fn spellings(frame: &str) -> [&str; 2] {
    [frame, crate::incident::bare_function(frame)]
}

impl Rule {
    pub fn matches(&self, subject: &Subject) -> bool {
        self.kind.allows([subject.kind.label()])
            && self.name.allows(spellings(subject.name))
            && self.process.allows([subject.task.comm.as_str(), &subject.task.process])
            && self.cgroup.allows(subject.task.cgroup.as_deref())
            && self.culprit.allows(subject.culprit.into_iter().flat_map(spellings))
            && self.stack.allows(subject.stack.iter().flat_map(|frame| spellings(frame)))
    }

    pub fn limits(&self, general: Limits) -> Limits {
        let lockup_ns = self.lockup_time.map_or(general.lockup_ns, Interval::ns);
        let max_kernel_ns = match self.max_kernel_time {
            None => general.max_kernel_ns,
            Some(KernelLimit::Fixed(limit)) => limit.ns(),
            Some(KernelLimit::AtLockup) => lockup_ns,
        };
        // A span that a rule allows this much at a stretch may use as much in all.
        let allowed_ns = if self.max_kernel_time.is_some() { max_kernel_ns } else { 0 };
        let max_total_ns =
            self.max_total_time.map_or(general.max_total_ns.max(allowed_ns), Interval::ns);
        Limits { max_kernel_ns, lockup_ns, max_total_ns }
    }
}
