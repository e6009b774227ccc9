//! Losses that user space counts, beside the BPF programs' own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use strum::{EnumCount, IntoEnumIterator};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount, strum::EnumIter, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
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
    /// A scan found more tasks waiting for locks than the daemon follows.
    TooManyWaiters,
    /// A scan of the tasks failed.
    Scan,
    Output,
    Journal,
    Kmsg,
    Store,
}

impl Dropped {
    pub fn label(self) -> &'static str {
        self.into()
    }
}

#[derive(Default)]
pub struct Drops([AtomicU64; Dropped::COUNT]);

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
        Dropped::iter().map(|reason| (reason.label(), self.get(reason)))
    }
}
