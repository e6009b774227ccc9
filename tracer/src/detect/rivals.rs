//! The tasks that keep a preempted one from its CPU, and how much of that CPU each has taken.

use std::cmp::Reverse;

use super::scan::ScannedTask;
use crate::incident::Thread;

/// So many are taken from each scan, and as many again are remembered from earlier ones.
const MAX_RIVALS: usize = 16;

struct Rival {
    thread: Thread,
    /// Its CPU time at the last scan, if that scan found it.
    cpu_ns: Option<u64>,
    /// What it ran between any two scans in a row that both found it. At other times, it may have
    /// run on another CPU.
    ran_ns: u64,
}

/// One scan may catch a task that only passes by, so rivals are ranked by their CPU time.
#[derive(Default)]
pub struct RivalTally {
    /// Those of the last scan come first, in its order.
    rivals: Vec<Rival>,
}

impl RivalTally {
    /// Takes in the rivals that one scan found, the likeliest first.
    pub fn add(&mut self, found: &[&ScannedTask]) {
        let mut earlier = std::mem::take(&mut self.rivals);
        for rival in found.iter().take(MAX_RIVALS) {
            let known = earlier.extract_if(.., |known| known.thread.tid == rival.task.tid).next();
            let ran_ns = known.map_or(0, |known| {
                let before_ns = known.cpu_ns.unwrap_or(rival.cpu_ns);
                known.ran_ns + rival.cpu_ns.saturating_sub(before_ns)
            });
            let thread = Thread::from(&rival.task);
            self.rivals.push(Rival { thread, cpu_ns: Some(rival.cpu_ns), ran_ns });
        }
        earlier.sort_by_key(|rival| Reverse(rival.ran_ns));
        let absent = earlier.into_iter().take(MAX_RIVALS);
        self.rivals.extend(absent.map(|rival| Rival { cpu_ns: None, ..rival }));
    }

    /// The one that ran most. Until any time is known, it is the likeliest of the last scan.
    pub fn heaviest(&self) -> Option<&Thread> {
        let heaviest = self.rivals.iter().min_by_key(|rival| Reverse(rival.ran_ns));
        heaviest.map(|rival| &rival.thread)
    }
}
