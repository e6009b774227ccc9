//! The filters of the list page: their fields, what is in force, and links that change one of them.

use askama::Template;
use clap::ValueEnum;
use tracer_common::Kind;

use super::query_string;
use crate::incident::{Severity, State, Trigger};
use crate::store::Query;
use crate::web::parameters::Parameters;

/// The parameters that choose no incidents, but say which of them a page shows.
const PAGING_KEYS: [&str; 3] = ["sort", "limit", "after"];

#[derive(Template)]
#[template(path = "form.html")]
pub struct Form {
    parameters: Parameters,
}

struct Field {
    key: &'static str,
    label: &'static str,
    /// For a field of free text.
    example: &'static str,
    /// For a field that takes one of a few words.
    words: Vec<&'static str>,
}

impl Field {
    fn text(key: &'static str, label: &'static str, example: &'static str) -> Self {
        Self { key, label, example, words: Vec::new() }
    }

    fn choice<T: Copy>(
        key: &'static str,
        label: &'static str,
        values: &[T],
        word: fn(T) -> &'static str,
    ) -> Self {
        Self { key, label, example: "", words: values.iter().copied().map(word).collect() }
    }
}

/// The fields that always show. They are few, so that a phone has room for incidents too.
fn main_fields() -> Vec<Field> {
    vec![
        Field::text("comm", "Process or pid", "postgres"),
        Field::text("culprit", "Culprit", "unmap_*"),
        Field::text("since", "Since", "2h"),
    ]
}

fn further_fields() -> Vec<Field> {
    vec![
        Field::text("until", "Until", "2026-01-31"),
        Field::choice("state", "State", State::value_variants(), State::label),
        Field::choice("severity", "Severity", Severity::value_variants(), Severity::label),
        Field::choice("kind", "Kind", &Kind::ALL, Kind::label),
        Field::choice("trigger", "Trigger", Trigger::value_variants(), Trigger::label),
        Field::text("name", "Name", "munmap"),
        Field::text("cgroup", "Cgroup or owner", "/system.slice"),
        Field::text("unit", "Unit", "postgresql.service"),
        Field::text("namespace", "Namespace", "kube-system"),
        Field::text("pod", "Pod", "web-*"),
        Field::text("container", "Container", "nginx"),
        Field::text("exe", "Program", "/usr/bin/*"),
    ]
}

impl Form {
    pub fn new(parameters: Parameters) -> Self {
        Self { parameters }
    }

    pub fn query(&self) -> &Query {
        &self.parameters.query
    }

    pub fn has_bad_value(&self) -> bool {
        !self.parameters.refused.is_empty()
    }

    fn is_refused(&self, key: &str) -> bool {
        self.parameters.refused.iter().any(|refused| refused.key == key)
    }

    fn has_bad_further_field(&self) -> bool {
        further_fields().iter().any(|field| self.is_refused(field.key))
    }

    /// What a field shows. A bad value stays there, so that it can be corrected.
    fn value(&self, key: &str) -> &str {
        let refused = self.parameters.refused.iter().find(|refused| refused.key == key);
        let value = self.parameters.accepted.get(key).or(refused.map(|refused| &refused.value));
        value.map_or("", String::as_str)
    }

    fn accepted(&self) -> impl Iterator<Item = (&str, &str)> {
        self.parameters.accepted.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn filters_in_force(&self) -> Vec<(&str, &str)> {
        self.accepted().filter(|(key, _)| !PAGING_KEYS.contains(key)).collect()
    }

    /// What has no field outlasts a change of the filters too, except for the place in the list.
    fn hidden_fields(&self) -> Vec<(&str, &str)> {
        self.accepted().filter(|(key, _)| ["sort", "limit", "host"].contains(key)).collect()
    }

    /// The query string of the present page.
    pub fn link(&self) -> String {
        query_string(&Vec::from_iter(self.accepted()))
    }

    /// The query string of the first page with one parameter changed. An empty value removes it.
    pub fn link_with(&self, key: &str, value: &str) -> String {
        let kept = self.accepted().filter(|(other, _)| ![key, "after"].contains(other));
        query_string(&Vec::from_iter(kept.chain([(key, value)])))
    }
}
