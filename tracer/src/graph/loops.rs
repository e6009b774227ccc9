//! Notices that the traced function is a step of a loop, and so will never have a long run.
//!
//! Stacks cannot show which frame holds a loop. Short runs alone do not show it either: a busy
//! machine calls `unmap_vmas` briefly all the time, and the long call is still worth waiting for.
//! What marks a loop is that one thread starts each run right after the last.

use std::collections::BTreeMap;

use super::line::Thread;

const MAX_THREADS: usize = 256;
/// A run follows right after the last if the gap is at most this many times its own length. A
/// culprit fills most of its loop, but the tracer's own cost widens the gaps.
const MAX_GAP_IN_RUNS: u64 = 3;
/// The kernel prints its timestamps in whole microseconds.
const ROUNDING_NS: u64 = 2000;
/// Preemption and lost events leave gaps in a loop too. Only a gap this long ends it.
const MAX_PAUSE_NS: u64 = 100_000_000;
/// Tiny runs overflow the buffers, so that most of their time goes unseen. This many are enough.
const ENOUGH_RUNS: u64 = 2000;

/// The runs of one thread that came right after another.
#[derive(Default)]
struct Streak {
    last_ended_ns: u64,
    runs: u64,
    ns: u64,
}

pub struct LoopDetector {
    enough_ns: u64,
    streaks: BTreeMap<Thread, Streak>,
}

impl LoopDetector {
    /// It takes a quarter of `wanted_ns` to decide, so one pass of a loop can get past several
    /// functions that each run once a step.
    pub fn new(wanted_ns: u64) -> Self {
        Self { enough_ns: wanted_ns / 4, streaks: BTreeMap::new() }
    }

    /// Takes note of a short run, and says whether its thread is now known to be in a loop.
    pub fn observe(&mut self, thread: Thread, run_ns: u64, ended_ns: u64) -> bool {
        if self.streaks.len() >= MAX_THREADS && !self.streaks.contains_key(&thread) {
            self.streaks.retain(|_, streak| streak.runs > 0 && !streak.is_over(ended_ns));
            if self.streaks.len() >= MAX_THREADS {
                return false;
            }
        }
        let streak = self.streaks.entry(thread).or_default();
        let started_ns = ended_ns.saturating_sub(run_ns);
        let gap_ns = started_ns.saturating_sub(streak.last_ended_ns);
        if streak.is_over(started_ns) {
            *streak = Streak::default();
        } else if gap_ns.saturating_sub(ROUNDING_NS) / MAX_GAP_IN_RUNS <= run_ns {
            streak.runs += 1;
            streak.ns = streak.ns.saturating_add(run_ns);
        }
        streak.last_ended_ns = ended_ns;
        streak.ns > self.enough_ns || streak.runs >= ENOUGH_RUNS
    }
}

impl Streak {
    fn is_over(&self, now_ns: u64) -> bool {
        now_ns.saturating_sub(self.last_ended_ns) > MAX_PAUSE_NS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: u64 = 1000;
    const MS: u64 = 1000 * US;

    /// After how many runs a loop is seen, when `threads` take turns to start one every `period_ns`.
    fn runs_until_seen(threads: u64, run_ns: u64, period_ns: u64) -> Option<u64> {
        let mut detector = LoopDetector::new(100 * MS);
        (1..100_000).find(|run| {
            let thread = Thread::Task { tid: (run % threads) as u32 };
            detector.observe(thread, run_ns, 1000 * MS + run * period_ns)
        })
    }

    #[test]
    fn runs_in_a_row_are_a_loop_once_they_are_long_or_many() {
        assert_eq!(runs_until_seen(1, 10 * MS, 11 * MS), Some(4));
        assert_eq!(runs_until_seen(1, 100, US), Some(ENOUGH_RUNS + 1));
    }

    #[test]
    fn the_short_runs_of_a_busy_machine_are_no_loop() {
        assert_eq!(runs_until_seen(1, 50 * US, MS), None);
        assert_eq!(runs_until_seen(1000, 50 * US, 50 * US), None);
        assert_eq!(runs_until_seen(1, 80 * MS, 300 * MS), None);
    }
}
