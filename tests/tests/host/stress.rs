//! The scenarios of `cargo xtask stress` that need no guest.

mod blocked_output;
mod flood;
mod kills;

use std::path::Path;

use kspan_tests::*;

/// Under these, each call of `slow-calls COUNT 5` is a lockup, and so is written and never folded.
const EVERY_CALL: [&str; 2] = ["--lockup-time=2ms", "--comm=ks-stress-*"];

/// Every stored incident that `filter` lets through. None of the store may be damaged.
#[track_caller]
fn stored(state_dir: &Path, filter: &[&str]) -> Vec<Record> {
    let mut records = Vec::new();
    let mut cursor = None;
    loop {
        let mut list =
            kspan(&["incidents", "list", "--format=json", "--limit=1000", "--state-dir"]);
        let page = finish(list.arg(state_dir).args(filter).args(cursor));
        assert!(page.status == 0 && !page.stderr.contains("damaged"), "{}", page.stderr);
        records.extend(page.stdout.lines().map(Record::parse));
        match page.stderr.split_once("--after ") {
            Some((_, next)) => cursor = Some(format!("--after={}", next.trim())),
            None => return records,
        }
    }
}
