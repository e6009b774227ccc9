//! The page of many incidents, grouped by culprit.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use askama::Template;
use clap::ValueEnum;
use tracer_common::Kind;

use super::{extensions, query_string};
use crate::incident::{Incident, Severity, State, Trigger};
use crate::store::Page;
use crate::text::units::{readable, utc};

/// The closed incidents that each of several groups shows.
const CLOSED_ROWS: usize = 5;

#[derive(Template)]
#[template(path = "list.html")]
pub struct ListPage<'a> {
    root: &'static str,
    page: &'a Page,
    groups: Vec<Group<'a>>,
    /// Those of the request that are not empty.
    parameters: BTreeMap<String, String>,
}

struct Group<'a> {
    culprit: &'a str,
    /// Open ones first, then lockups, then the newest.
    incidents: Vec<&'a Incident>,
}

fn urgency(incident: &Incident) -> impl Ord + use<> {
    Reverse((incident.state == State::Open, incident.severity, incident.started_at))
}

impl Group<'_> {
    fn summary(&self) -> String {
        let count: u64 = self.incidents.iter().map(|incident| 1 + incident.repeats).sum();
        let longest = self.incidents.iter().map(|incident| incident.judged_ns()).max();
        match (count, readable(longest.unwrap_or(0))) {
            (1, _) => "once".into(),
            (count, longest) => format!("{count} times, the longest {longest}"),
        }
    }
}

impl<'a> ListPage<'a> {
    pub fn new(page: &'a Page, mut parameters: BTreeMap<String, String>) -> Self {
        parameters.retain(|_, value| !value.is_empty());
        let mut incidents: Vec<_> = page.incidents.iter().collect();
        incidents.sort_by_key(|incident| urgency(incident));
        let mut groups: Vec<Group> = Vec::new();
        for incident in incidents {
            let culprit = incident.culprit_label();
            match groups.iter_mut().find(|group| group.culprit == culprit) {
                Some(group) => group.incidents.push(incident),
                None => groups.push(Group { culprit, incidents: vec![incident] }),
            }
        }
        Self { root: "", page, groups, parameters }
    }

    fn value(&self, key: &str) -> &str {
        self.parameters.get(key).map_or("", String::as_str)
    }

    fn choices(&self) -> [(&'static str, &'static str, Vec<&'static str>); 4] {
        [
            ("state", "State", State::value_variants().iter().map(|each| each.label()).collect()),
            (
                "severity",
                "Severity",
                Severity::value_variants().iter().map(|each| each.label()).collect(),
            ),
            ("kind", "Kind", Kind::ALL.map(Kind::label).into()),
            (
                "trigger",
                "Trigger",
                Trigger::value_variants().iter().map(|each| each.label()).collect(),
            ),
        ]
    }

    /// Each text filter's key, label and example.
    fn fields(&self) -> [(&'static str, &'static str, &'static str); 6] {
        [
            ("culprit", "Culprit", "unmap_*"),
            ("name", "Name", "munmap"),
            ("comm", "Process", "postgres"),
            ("cgroup", "Cgroup", "/system.slice"),
            ("since", "Since", "2h"),
            ("until", "Until", "2026-01-31"),
        ]
    }

    fn rows<'b>(&self, group: &'b Group<'a>) -> &'b [&'a Incident] {
        let open = group.incidents.partition_point(|incident| incident.state == State::Open);
        let is_chosen = self.groups.len() == 1 || self.value("culprit") == group.culprit;
        let most = if is_chosen { usize::MAX } else { open + CLOSED_ROWS };
        &group.incidents[..group.incidents.len().min(most)]
    }

    /// The present query.
    fn query(&self) -> String {
        query_string(&Vec::from_iter(self.parameters.iter().map(|(key, value)| (&**key, &**value))))
    }

    /// The present filters with one parameter changed, from their first page.
    fn query_with(&self, key: &str, value: &str) -> String {
        let kept = self.parameters.iter().map(|(key, value)| (&**key, &**value));
        let kept = kept.filter(|(other, _)| ![key, "after"].contains(other));
        query_string(&Vec::from_iter(kept.chain([(key, value)])))
    }

    fn formats(&self) -> impl Iterator<Item = &'static str> {
        extensions(&self.page.incidents)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn groups_with_an_open_incident_come_first_then_lockups_then_the_newest() {
        let incident = |culprit: &str, state, severity, later_s| Incident {
            culprit: Some(culprit.into()),
            state,
            severity,
            started_at: Incident::example().started_at + Duration::from_secs(later_s),
            ..Incident::example()
        };
        let incidents = vec![
            incident("newest", State::Closed, Severity::Slow, 4),
            incident("open", State::Closed, Severity::Slow, 3),
            incident("older", State::Closed, Severity::Slow, 2),
            incident("lockup", State::Closed, Severity::Lockup, 1),
            incident("open", State::Open, Severity::Slow, 0),
        ];
        let page = Page { incidents, ..Page::default() };
        let groups = ListPage::new(&page, BTreeMap::new()).groups;
        let order: Vec<_> =
            groups.iter().map(|group| (group.culprit, group.incidents.len())).collect();
        assert_eq!(order, [("open", 2), ("lockup", 1), ("newest", 1), ("older", 1)]);
        assert_eq!(groups[0].incidents[0].state, State::Open);
    }
}
