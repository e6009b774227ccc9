//! Losses that user space counts, beside the BPF programs' own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    /// The kernel skipped a hook that opens or closes spans.
    MissedRun,
    /// The kernel skipped a hook that only adds detail.
    MissedDetail,
    /// The kernel skipped a hook on a watched function.
    MissedCall,
    /// The daemon fell behind its own records.
    Backlog,
    /// There were more long spans at once than the daemon follows.
    TooManySpans,
    Output,
    Journal,
    Store,
}

impl Dropped {
    const LABELS: [&str; 8] = [
        "missed_run",
        "missed_detail",
        "missed_call",
        "backlog",
        "too_many_spans",
        "output",
        "journal",
        "store",
    ];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}

#[derive(Default)]
pub struct Drops([AtomicU64; Dropped::LABELS.len()]);

impl Drops {
    pub fn add(&self, reason: Dropped, count: u64) {
        self.0[reason as usize].fetch_add(count, Relaxed);
    }

    /// For a count that is kept elsewhere.
    pub fn raise_to(&self, reason: Dropped, total: u64) {
        self.0[reason as usize].fetch_max(total, Relaxed);
    }

    pub fn get(&self, reason: Dropped) -> u64 {
        self.0[reason as usize].load(Relaxed)
    }

    pub fn by_label(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Dropped::LABELS.into_iter().zip(self.0.iter().map(|count| count.load(Relaxed)))
    }
}
