//! What counts as an incident: limits, rules, filters and watches.

mod filter;
mod pattern;
mod rules;
pub mod value;
pub mod watch;

pub use self::filter::Filter;
use self::pattern::Patterns;
pub use self::rules::{DEFAULT_RULES, Rule, Subject};
use self::value::Interval;
pub use self::watch::Watch;

/// How finely the programs look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resolution {
    pub threshold_ns: u64,
    pub limit_ns: u64,
    pub period_ns: u64,
    pub sample_nohz_full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_kernel_ns: u64,
    pub lockup_ns: u64,
    pub max_total_ns: u64,
}

/// What decides whether a span is an incident. A reload replaces all of it.
#[derive(Clone, Debug)]
pub struct Policy {
    pub limits: Limits,
    /// In order; the first that matches applies.
    pub rules: Vec<Rule>,
    pub filter: Filter,
    pub watches: Vec<Watch>,
    pub sample_nohz_full: bool,
}

impl Policy {
    /// Fine enough for the smallest limit, a rule's included.
    pub fn resolution(&self) -> Resolution {
        let all = || self.rules.iter().map(|rule| rule.limits(self.limits)).chain([self.limits]);
        let kernel_ns =
            all().map(|limits| limits.max_kernel_ns.min(limits.lockup_ns)).min().unwrap_or(0);
        let total_ns = all().map(|limits| limits.max_total_ns).min().unwrap_or(0);
        // Just short of a round number: a period in step with the tick would keep missing the same task.
        let period_ns = ((kernel_ns / 4).min(25_000_000) / 1000 * 987).max(1_000_000);
        Resolution {
            threshold_ns: kernel_ns.min(total_ns) / 4,
            limit_ns: self.limits.max_kernel_ns,
            period_ns,
            sample_nohz_full: self.sample_nohz_full,
        }
    }
}

#[cfg(test)]
impl Policy {
    /// The default limits with a lockup time of 20 s, and the rules in `toml` before the default ones.
    pub fn with_rules(toml: &str) -> Self {
        let parse = |text| {
            let mut file: std::collections::HashMap<String, Vec<Rule>> =
                toml::from_str(text).unwrap();
            file.remove("rule").unwrap_or_default()
        };
        Self {
            limits: Limits {
                max_kernel_ns: 100_000_000,
                lockup_ns: 20_000_000_000,
                max_total_ns: 10_000_000_000,
            },
            rules: [parse(toml), parse(DEFAULT_RULES)].concat(),
            filter: Filter::default(),
            watches: Vec::new(),
            sample_nohz_full: false,
        }
    }
}
