//! Which incidents to read. The flags and the query parameters have the same names and spellings.

use std::fmt::Display;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::Context;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::{Error, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use tracer_common::Kind;

use super::line::Head;
use super::moment::Moment;
use super::order::{Cursor, Order};
use crate::incident::{Incident, Severity, State, Task, Trigger, bare_function};
use crate::policy::{OwnerFilter, Patterns};

const DEFAULT_LIMIT: usize = 100;
const LARGEST_LIMIT: usize = 1000;

/// An incident must meet every condition that is set. An empty parameter, as a form sends, is not set.
/// People type and paste these values, so neither letter case nor spaces around a value count.
#[derive(Args, Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Only this kind of span
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(Kind::ALL.map(Kind::label)).try_map(from_word::<Kind>))]
    #[serde(deserialize_with = "word")]
    pub kind: Option<Kind>,
    /// Only this severity
    #[arg(long, ignore_case = true)]
    #[serde(deserialize_with = "word")]
    pub severity: Option<Severity>,
    /// Only incidents that are now in this state
    #[arg(long, ignore_case = true)]
    #[serde(deserialize_with = "word")]
    pub state: Option<State>,
    /// Only this trigger
    #[arg(long, ignore_case = true)]
    #[serde(deserialize_with = "word")]
    pub trigger: Option<Trigger>,
    /// Only this syscall, handler or work function, or a glob
    #[arg(long)]
    #[serde(deserialize_with = "parsed")]
    pub name: Option<String>,
    /// Only processes or threads with this name, glob or id
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "parsed")]
    pub comm: Option<String>,
    /// Only this culprit, or a glob
    #[arg(long, value_name = "FUNCTION")]
    #[serde(deserialize_with = "parsed")]
    pub culprit: Option<String>,
    /// Only this cgroup or glob and the cgroups below it, or this owner as lists show it
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "parsed")]
    pub cgroup: Option<String>,
    /// Only this systemd unit, or a glob
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "parsed")]
    pub unit: Option<String>,
    /// Only this Kubernetes namespace, or a glob
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "parsed")]
    pub namespace: Option<String>,
    /// Only this Kubernetes pod, or a glob
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "parsed")]
    pub pod: Option<String>,
    /// Only containers with this name, id or glob
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "parsed")]
    pub container: Option<String>,
    /// Only the program at this path, or a glob
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "parsed")]
    pub exe: Option<String>,
    /// Only this host, or a glob
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "parsed")]
    pub host: Option<String>,
    /// Only those started since: 2h (ago), today, 2026-01-31 or 2026-01-31T05:00:00Z
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    #[serde(deserialize_with = "parsed")]
    pub since: Option<Moment>,
    /// Only those started before this time; the day of --since means the end of that day
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    #[serde(deserialize_with = "parsed")]
    pub until: Option<Moment>,
    /// Which incidents come first [default: newest]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    #[serde(deserialize_with = "word")]
    pub sort: Option<Order>,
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

    /// A cursor is a place in one order, so the next page keeps the order of the last.
    pub fn order(&self) -> Order {
        self.after.as_ref().map(|cursor| cursor.order).or(self.sort).unwrap_or_default()
    }

    fn end(&self) -> Option<SystemTime> {
        self.until.map(|until| until.as_end(self.since))
    }

    /// Why no incident can match, if that is so.
    pub fn contradiction(&self) -> Option<&'static str> {
        let is_empty = self.since?.time >= self.end()?;
        is_empty.then_some("`since` is not before `until`, so nothing can match; swap them")
    }

    /// Drops the incidents that a search of the store would not find, had it stored them.
    pub fn retain(&self, incidents: &mut Vec<Incident>) {
        let matches = self.matcher();
        incidents.retain(|incident| matches(&incident.into()));
    }

    /// Every condition but the paging.
    pub(super) fn matcher(&self) -> impl Fn(&Head) -> bool {
        let name = typed(&self.name, Patterns::new);
        let culprit = typed(&self.culprit, Patterns::new);
        let comm = typed(&self.comm, Patterns::comms);
        let task_id = self.comm.as_deref().and_then(|text| text.trim().parse::<u32>().ok());
        let owner = OwnerFilter {
            cgroup: typed(&self.cgroup, |paths| Patterns::cgroups(&paths)),
            unit: typed(&self.unit, Patterns::new),
            namespace: typed(&self.namespace, Patterns::new),
            pod: typed(&self.pod, Patterns::new),
            container: typed(&self.container, Patterns::new),
        };
        let exe = typed(&self.exe, Patterns::new);
        let host = typed(&self.host, Patterns::new);
        let end = self.end();
        move |head| {
            let blamed = std::iter::once(head.culprit_label())
                .chain(head.other_culprits.iter().map(String::as_str))
                .flat_map(|function| [function, bare_function(function)]);
            let task =
                || Task { cgroup: head.cgroup.clone(), owner: head.owner(), ..Task::default() };
            let has_task_id = task_id.is_some_and(|id| id == head.pid || id == head.tid);
            let task_names = [&head.comm, &head.process].map(|name| [name.as_str(), name.trim()]);
            self.kind.is_none_or(|kind| kind == head.kind)
                && self.severity.is_none_or(|severity| severity == head.severity)
                && self.state.is_none_or(|state| state == head.state)
                && self.trigger.is_none_or(|trigger| trigger == head.trigger)
                && self.since.is_none_or(|since| head.started_at >= since.time)
                && end.is_none_or(|end| head.started_at < end)
                && name.allows([head.name.as_str()])
                && culprit.allows(blamed)
                && (has_task_id || comm.allows(task_names.into_iter().flatten()))
                && exe.allows(head.exe.as_deref())
                && host.allows(head.host.as_deref())
                && (!owner.is_set() || owner.allows(&task()))
        }
    }
}

/// The patterns that `compile` makes of a value that a person typed, if there is one.
fn typed(value: &Option<String>, compile: fn(Vec<String>) -> Patterns) -> Patterns {
    compile(value.iter().map(|text| text.trim().to_owned()).collect()).in_any_case()
}

fn parse_limit(text: &str) -> anyhow::Result<usize> {
    let limit = text.trim().parse().ok().filter(|limit| (1..=LARGEST_LIMIT).contains(limit));
    limit
        .with_context(|| format!("a page holds 1 to {LARGEST_LIMIT} incidents; give such a number"))
}

fn from_word<T: for<'de> Deserialize<'de>>(word: String) -> Result<T, serde::de::value::Error> {
    T::deserialize(word.to_lowercase().into_deserializer())
}

fn unless_empty<'de, D: Deserializer<'de>, T, E: Display>(
    deserializer: D,
    parse: impl FnOnce(String) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let text = Some(text.trim().to_owned()).filter(|text| !text.is_empty());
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
