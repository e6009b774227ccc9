//! Who has had a CPU, so that a run-queue wait can be shared out among those who ran in it.
//!
//! Two processes that talk over a pipe change places thousands of times while a third waits for one
//! time slice. No list of every stint is long enough for that, and the scheduler's hook could not
//! afford to walk one. So the history is kept at several resolutions, in rings of one size:
//!
//! - The first ring holds every stint, and is exact.
//! - Each later ring holds samples: who had the CPU at each multiple of the ring's period. The
//!   period grows fourfold from ring to ring, and so does the time that the ring is sure to cover.
//!
//! A wait is shared out by the finest ring that covers all of it. Every sample that counts was taken
//! during the wait, so nobody is blamed who did not run in it, and the errors of many waits cancel.

use super::nobody;
use crate::codegen::barrier;
use crate::{Comm, element};

/// This also bounds the updates of the tallies that one wait costs.
const STINTS_PER_RING: usize = 32;
/// The last ring has a period of 268 ms, and so covers at least 8 s.
const RINGS: usize = 9;

/// The time between the samples of a ring: 1 ns for the exact one, then 16 us, 66 us and so on.
#[inline(always)]
fn period_ns(ring: usize) -> u64 {
    if ring == 0 { 1 } else { 1 << (12 + 2 * ring) }
}

/// Turns in a row under one name. A stint begins where the one before it ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
struct Stint {
    ended_ns: u64,
    name: Comm,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
struct Ring {
    newest: usize,
    stints: [Stint; STINTS_PER_RING],
}

impl Ring {
    #[inline(always)]
    fn back(&mut self, steps: usize) -> Option<&mut Stint> {
        element(&mut self.stints, self.newest.wrapping_sub(steps) % STINTS_PER_RING)
    }

    #[inline(always)]
    fn ended_ns(&mut self, steps_back: usize) -> u64 {
        self.back(steps_back).map_or(0, |stint| stint.ended_ns)
    }

    /// The oldest stint does not count, since its beginning has been overwritten.
    #[inline(always)]
    fn covers(&mut self, since_ns: u64) -> bool {
        self.ended_ns(STINTS_PER_RING - 1) <= since_ns
    }

    #[inline(always)]
    fn push(&mut self, name: Comm, ended_ns: u64) {
        // Word by word, since the BPF back end would compare arrays in a loop over bytes.
        let differs = |last: &mut Stint| (last.name[0] ^ name[0]) | (last.name[1] ^ name[1]) != 0;
        if self.back(0).is_some_and(differs) {
            self.newest = self.newest.wrapping_add(1);
        }
        if let Some(stint) = self.back(0) {
            *stint = Stint { ended_ns, name };
        }
    }

    #[inline(always)]
    fn share_out(&mut self, since_ns: u64, now_ns: u64, mut share: impl FnMut(Comm, u64)) {
        // The time after the newest sample goes to that sample.
        let mut until_ns = now_ns;
        for steps in 0..STINTS_PER_RING - 1 {
            let Some(&mut Stint { ended_ns, name }) = self.back(steps) else { break };
            if ended_ns <= since_ns {
                break;
            }
            let began_ns = self.ended_ns(steps + 1).max(since_ns);
            share(name, until_ns.saturating_sub(began_ns));
            until_ns = began_ns;
        }
        if until_ns > since_ns {
            share(nobody::FORGOTTEN, until_ns - since_ns);
        }
    }
}

/// All zeroes is a CPU that has not switched yet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuHistory {
    /// Scratch space for `share_out`.
    chosen_ring: usize,
    /// The finest comes first.
    rings: [Ring; RINGS],
}

impl CpuHistory {
    /// Notes that `name` has had the CPU from the last switch until now.
    #[inline(always)]
    pub fn end_turn(&mut self, name: Comm, now_ns: u64) {
        for (index, ring) in self.rings.iter_mut().enumerate() {
            let sampled_ns = now_ns & !(period_ns(index) - 1);
            // If no sample of this ring falls in the turn, none of a coarser ring does.
            if sampled_ns <= ring.ended_ns(0) {
                return;
            }
            ring.push(name, sampled_ns);
        }
    }

    /// Shares out all the time from `since_ns` to `now_ns`, which is when the last turn ended.
    #[inline(always)]
    pub fn share_out(&mut self, since_ns: u64, now_ns: u64, share: impl FnMut(Comm, u64)) {
        let covering = self.rings.iter_mut().position(|ring| ring.covers(since_ns));
        // The verifier forgets a value that has been through a map. It then checks the walk of a
        // ring once, and not once for each ring.
        self.chosen_ring = covering.unwrap_or(RINGS - 1);
        barrier(self);
        if let Some(ring) = element(&mut self.rings, self.chosen_ring) {
            ring.share_out(since_ns, now_ns, share);
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::collections::BTreeMap;

    use super::*;

    const US: u64 = 1000;
    const MS: u64 = 1000 * US;

    /// A CPU on which tasks with numbers for names take turns.
    #[derive(Default)]
    struct Simulation {
        history: CpuHistory,
        now_ns: u64,
    }

    impl Simulation {
        /// Each turn is a name and a length.
        fn run(&mut self, rounds: u64, turns: &[(u64, u64)]) {
            for _ in 0..rounds {
                for &(name, ns) in turns {
                    self.now_ns += ns;
                    self.history.end_turn([name, 0], self.now_ns);
                }
            }
        }

        fn shares(&mut self, since_ns: u64) -> BTreeMap<Comm, u64> {
            let mut shares = BTreeMap::new();
            let add = |name, ns| *shares.entry(name).or_default() += ns;
            self.history.share_out(since_ns, self.now_ns, add);
            assert_eq!(shares.values().sum::<u64>(), self.now_ns - since_ns);
            shares
        }
    }

    #[test]
    fn a_wait_of_few_stints_is_shared_out_exactly() {
        let mut cpu = Simulation::default();
        cpu.run(1, &[(1, 100), (2, 30), (2, 20), (3, 50)]);
        assert_eq!(cpu.shares(90), [([3, 0], 50), ([2, 0], 50), ([1, 0], 10)].into());
        assert_eq!(cpu.shares(150), [([3, 0], 50)].into());
        assert_eq!(cpu.shares(200), [].into());
    }

    #[test]
    fn waits_of_thousands_of_stints_go_to_those_who_ran_in_proportion() {
        for rounds in [20, 300, 5000] {
            let mut cpu = Simulation::default();
            let mut totals = BTreeMap::<Comm, u64>::new();
            for _ in 0..200 {
                cpu.run(1, &[(9, 3 * MS)]);
                let since_ns = cpu.now_ns;
                cpu.run(rounds, &[(1, 2 * US), (2, 6 * US)]);
                for (name, ns) in cpu.shares(since_ns) {
                    *totals.entry(name).or_default() += ns;
                }
            }
            assert!(totals.keys().eq(&[[1, 0], [2, 0]]), "{totals:?}");
            let share = totals[&[2, 0]] as f64 / (200 * rounds * 8 * US) as f64;
            assert!((share - 0.75).abs() < 0.03, "{share} in waits of {rounds} rounds");
        }
    }

    #[test]
    fn a_long_turn_early_in_a_wait_is_not_pushed_out_by_many_short_ones() {
        let mut cpu = Simulation::default();
        cpu.run(1, &[(9, MS), (3, 80 * MS)]);
        cpu.run(2000, &[(1, 5 * US), (2, 5 * US)]);
        let shares = cpu.shares(MS);
        assert!(shares[&[3, 0]].abs_diff(80 * MS) < 2 * MS, "{shares:?}");
    }

    #[test]
    fn what_is_older_than_the_coarsest_ring_is_blamed_on_nobody() {
        let mut cpu = Simulation::default();
        for name in 1..=100 {
            cpu.run(1, &[(name, 1000 * MS)]);
        }
        let forgotten_ns = cpu.shares(0)[&nobody::FORGOTTEN];
        assert!(forgotten_ns.abs_diff(69_000 * MS) < period_ns(RINGS - 1), "{forgotten_ns}");
    }
}
