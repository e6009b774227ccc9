//! Which incidents to read. The flags and the query parameters have the same names and spellings.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::{Error, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use tracer_common::Kind;
use wildmatch::WildMatch;

use super::line::Head;
use crate::incident::{Incident, Severity, State, Task, Trigger, bare_function};
use crate::policy::Filter;
use crate::text::units;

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

/// A point in time. One without a zone is in UTC, as every time that kspan prints is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment(pub SystemTime);

impl FromStr for Moment {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let ago = text.trim_start_matches('-').trim_end_matches("ago");
        let relative = || SystemTime::now().checked_sub(units::parse_duration(ago).ok()?);
        absolute(&text.to_uppercase()).or_else(relative).map(Self).context(
            "this is not a time; write one such as 2h (ago), 2026-01-31 or 2026-01-31T05:00:00Z",
        )
    }
}

fn absolute(text: &str) -> Option<SystemTime> {
    let (date, rest) = text.split_at_checked(10).filter(|_| text.is_ascii())?;
    let rest = rest.trim_end_matches("UTC").trim_end_matches('Z');
    let rest = rest.strip_prefix('T').unwrap_or(rest).trim();
    // In a URL, a `+` that was not escaped arrives as a space.
    let (clock, zone) = rest.split_at(rest.find(['+', '-', ' ']).unwrap_or(rest.len()));
    let padding = "00:00:00".get(clock.len()..).unwrap_or_default();
    let local = humantime::parse_rfc3339(&format!("{date}T{clock}{padding}Z")).ok()?;
    if zone.is_empty() {
        return Some(local);
    }
    let digits = zone.trim_start_matches(['+', '-', ' ']).replace(':', "");
    let number: u64 = digits.parse().ok().filter(|_| digits.len() == 4)?;
    let offset = Duration::from_mins(number / 100 * 60 + number % 100);
    if zone.contains('-') { local.checked_add(offset) } else { local.checked_sub(offset) }
}

/// A place in the order of incidents. It stays good when incidents come and go.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    started_ms: u128,
    id: String,
}

impl Cursor {
    pub(super) fn of(head: &Head) -> Self {
        let started_ms = head.started_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self { started_ms, id: crate::text::untrusted::text(head.id.as_bytes()) }
    }
}

impl Display for Cursor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}_{}", self.started_ms, self.id)
    }
}

impl serde::Serialize for Cursor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FromStr for Cursor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parts = text.split_once('_');
        let cursor =
            parts.and_then(|(ms, id)| Some(Self { started_ms: ms.parse().ok()?, id: id.into() }));
        cursor.context("this is not a cursor; give the one that the last page ended with")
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_time_may_be_written_in_the_usual_ways() {
        // From `date -ud 2026-01-31T05:00:00Z +%s`.
        let expected = Some(Moment(UNIX_EPOCH + Duration::from_secs(1_769_835_600)));
        for text in [
            "2026-01-31T05:00:00Z",
            "2026-01-31t05:00:00.000z",
            "2026-01-31 05:00",
            "2026-01-31 05:00:00 UTC",
            "2026-01-31T07:30:00+02:30",
            "2026-01-31T07:30:00 02:30",
            "2026-01-31 00:00:00 -0500",
        ] {
            assert_eq!(text.parse().ok(), expected, "{text}");
        }
        assert_eq!(
            "2026-01-31".parse::<Moment>().unwrap(),
            "2026-01-31T00:00:00Z".parse().unwrap()
        );
        for text in ["2h", "-2h", "2 hours ago"] {
            let age = text.parse::<Moment>().unwrap().0.elapsed().unwrap();
            assert_eq!(age.as_secs() / 3600, 2, "{text}");
        }
        for text in ["", "5", "01/02/2026", "2026-13-01", "2026-01-31 05:00 CET"] {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn any_text_is_a_time_or_gets_advice(text in "(2026-01-31)?[0-9TZ:+. \u{e9}-]{0,20}") {
            prop_assert!(text.parse::<Moment>().err().is_none_or(|error| error.to_string().contains("such as")));
        }

        #[test]
        fn a_cursor_reads_back(started_ms: u128, id in ".*") {
            let cursor = Cursor { started_ms, id };
            prop_assert_eq!(cursor.to_string().parse().ok(), Some(cursor));
        }
    }
}
