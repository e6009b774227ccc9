//! Which incidents to read. The flags and the query parameters have the same names and spellings.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::Context;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::{Error, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use tracer_common::Kind;
use wildmatch::WildMatch;

use super::line::Head;
use super::moment::Moment;
use super::order::Cursor;
use crate::incident::{Incident, Severity, State, Task, Trigger, bare_function};
use crate::policy::Filter;

const DEFAULT_LIMIT: usize = 100;
const LARGEST_LIMIT: usize = 1000;

/// An incident must meet every condition that is set. An empty parameter, as a form sends, is not set.
#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Only this kind of span
    #[arg(long, value_parser = PossibleValuesParser::new(Kind::ALL.map(Kind::label)).try_map(from_word::<Kind>))]
    #[serde(deserialize_with = "word")]
    pub kind: Option<Kind>,
    /// Only this severity
    #[arg(long)]
    #[serde(deserialize_with = "word")]
    pub severity: Option<Severity>,
    /// Only incidents that are now in this state
    #[arg(long)]
    #[serde(deserialize_with = "word")]
    pub state: Option<State>,
    /// Only this trigger
    #[arg(long)]
    #[serde(deserialize_with = "word")]
    pub trigger: Option<Trigger>,
    /// Only this syscall, handler or work function, or a glob
    #[arg(long)]
    #[serde(deserialize_with = "parsed")]
    pub name: Option<String>,
    /// Only processes or threads with this name or glob
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "parsed")]
    pub comm: Option<String>,
    /// Only this culprit, or a glob
    #[arg(long, value_name = "FUNCTION")]
    #[serde(deserialize_with = "parsed")]
    pub culprit: Option<String>,
    /// Only this cgroup or glob, and the cgroups below it
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "parsed")]
    pub cgroup: Option<String>,
    /// Only those started since: 2h (ago), 2026-01-31 or 2026-01-31T05:00:00Z
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    #[serde(deserialize_with = "parsed")]
    pub since: Option<Moment>,
    /// Only those started before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    #[serde(deserialize_with = "parsed")]
    pub until: Option<Moment>,
    /// The most incidents on a page, up to 1000 [default: 100]
    #[arg(long, value_name = "COUNT", value_parser = parse_limit, allow_hyphen_values = true)]
    #[serde(deserialize_with = "limit")]
    pub limit: Option<usize>,
    /// Go on from where an earlier page ended
    #[arg(long, value_name = "CURSOR")]
    #[serde(deserialize_with = "parsed")]
    pub after: Option<Cursor>,
}

impl Query {
    pub(super) fn page_size(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).clamp(1, LARGEST_LIMIT)
    }

    /// Drops the incidents that a search of the store would not find, had it stored them.
    pub fn retain(&self, incidents: &mut Vec<Incident>) {
        let matches = self.matcher();
        incidents.retain(|incident| matches(&incident.into()));
    }

    /// Every condition but the paging.
    pub(super) fn matcher(&self) -> impl Fn(&Head) -> bool {
        let glob = |text: &Option<String>| text.as_deref().map(WildMatch::new);
        let name = glob(&self.name);
        let culprit = glob(&self.culprit);
        let tasks =
            Filter::new(Vec::new(), Vec::from_iter(self.comm.clone()), self.cgroup.as_slice());
        move |head| {
            let mut blamed = std::iter::once(head.culprit.as_deref().unwrap_or("unknown"))
                .chain(head.other_culprits.iter().map(String::as_str))
                .flat_map(|function| [function, bare_function(function)]);
            self.kind.is_none_or(|kind| kind == head.kind)
                && self.severity.is_none_or(|severity| severity == head.severity)
                && self.state.is_none_or(|state| state == head.state)
                && self.trigger.is_none_or(|trigger| trigger == head.trigger)
                && self.since.is_none_or(|since| head.started_at >= since.0)
                && self.until.is_none_or(|until| head.started_at < until.0)
                && name.as_ref().is_none_or(|glob| glob.matches(&head.name))
                && culprit.as_ref().is_none_or(|glob| blamed.any(|function| glob.matches(function)))
                && tasks.allows(&Task {
                    comm: head.comm.clone(),
                    process: head.process.clone(),
                    cgroup: head.cgroup.clone(),
                    ..Task::default()
                })
        }
    }
}

fn parse_limit(text: &str) -> anyhow::Result<usize> {
    let limit = text.trim().parse().ok().filter(|limit| (1..=LARGEST_LIMIT).contains(limit));
    limit
        .with_context(|| format!("a page holds 1 to {LARGEST_LIMIT} incidents; give such a number"))
}

fn from_word<T: for<'de> Deserialize<'de>>(word: String) -> Result<T, serde::de::value::Error> {
    T::deserialize(word.into_deserializer())
}

fn unless_empty<'de, D: Deserializer<'de>, T, E: Display>(
    deserializer: D,
    parse: impl FnOnce(String) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = Some(String::deserialize(deserializer)?).filter(|text| !text.is_empty());
    text.map(parse).transpose().map_err(D::Error::custom)
}

fn word<'de, D: Deserializer<'de>, T: for<'a> Deserialize<'a>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    unless_empty(deserializer, from_word)
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    unless_empty(deserializer, |text| text.parse())
}

fn limit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    unless_empty(deserializer, |text| parse_limit(&text))
}
