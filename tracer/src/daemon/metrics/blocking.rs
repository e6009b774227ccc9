//! The metrics of tasks that sleep on kernel locks.

use super::{Families, Longest};
use crate::detect::LockWaits;
use crate::text::units::seconds;

#[derive(Default)]
pub struct Blocking {
    tasks: usize,
    longest: Longest<1>,
}

impl Blocking {
    /// Takes in what a scan found.
    pub fn update(&mut self, now_ns: u64, waits: LockWaits) {
        self.tasks = waits.count;
        self.longest.update(now_ns, [waits.longest_ns]);
    }

    pub fn export(&mut self, families: &mut Families, now_ns: u64) {
        // Scans are rare at rest, so old values must also leave without one.
        self.longest.update(now_ns, [0]);
        let [longest_ns] = self.longest.with([0]);
        families
            .gauge("kspan_blocked_tasks", "Tasks that slept on a kernel lock at the last scan.")
            .value(&[], self.tasks as f64);
        families
            .gauge(
                "kspan_longest_block_seconds",
                "Longest wait for a kernel lock that a scan found in the last 60 seconds.",
            )
            .value(&[], seconds(longest_ns));
    }
}
