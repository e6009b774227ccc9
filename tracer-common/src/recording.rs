//! What the BPF programs collect for `kspan record`, and for nothing else.

use crate::{Comm, element};

/// A kernel stack, leaf first, with zeroes after its root.
pub type Stack = [u64; 40];

/// The length of the arrays that keep one value for each task, program or pending work item.
pub const TABLE_ENTRIES: u32 = 1 << 15;

/// Set in the last byte of a kernel thread's name, which in a real name is always NUL.
pub const KERNEL_THREAD: u64 = u64::from_ne_bytes([0, 0, 0, 0, 0, 0, 0, 1]);

/// Stand-ins for the name of a task. No real name has a byte after its first NUL.
pub mod nobody {
    use crate::Comm;

    /// The CPU was idle, and had yet to wake.
    pub const IDLE: Comm = [0, 1];
    /// The wait began before the oldest stint that the CPU remembers.
    pub const FORGOTTEN: Comm = [0, 2];
    /// The task was waiting for another CPU at the time.
    pub const ELSEWHERE: Comm = [0, 3];
    /// The table had no room for the name.
    pub const SPILLED: Comm = [0, 4];
}

/// What a tally counts, and so what the fields of its key mean.
#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// Run-queue waits. `subject` is an `After`, and `detail` the bucket.
    Wait,
    /// The parts of waits during which `other` had the CPU.
    Behind,
    /// Turns on a CPU, with their page faults as the sum. `detail` is a `SwitchReason`, `subject`
    /// the `Context` of a preemption, and `stack` where the turn ended.
    Turn,
    /// Delays of reschedule requests. `subject` is a `Request`, and `detail` the bucket.
    Resched,
    /// Waits of work items. `subject` is the function, and `detail` the bucket.
    Work,
    /// The same waits, by the `stack` that queued the item and the `other` task that ran it.
    Queuer,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub topic: Topic,
    pub class: u16,
    pub detail: u32,
    pub subject: u64,
    pub stack: u64,
    pub name: Comm,
    pub other: Comm,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub sum: u64,
    pub max: u64,
}

/// One of four buckets for each power of two, so that none is wider than a quarter of its values.
#[inline(always)]
pub fn bucket(ns: u64) -> u32 {
    let ns = ns.max(128);
    let octave = u64::BITS - 1 - ns.leading_zeros();
    octave << 2 | (ns >> (octave - 2)) as u32 & 3
}

/// Where in its own code a user task was preempted.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub pid: u32,
    /// A `Context`.
    pub context: u32,
    pub image: u64,
    pub address: u64,
    pub name: Comm,
}

/// Tells one run of a program from another: `exec` changes it, and `fork` keeps it.
#[inline(always)]
pub fn image(start_code: u64, start_stack: u64) -> u64 {
    start_code.rotate_left(32) ^ start_stack
}

const REMEMBERED: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
struct Stint {
    ended_ns: u64,
    name: Comm,
}

/// Who last had a CPU. Turns in a row under one name are one stint.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Stints {
    last: usize,
    stints: [Stint; REMEMBERED],
}

impl Stints {
    #[inline(always)]
    fn back(&mut self, steps: usize) -> Option<&mut Stint> {
        element(&mut self.stints, self.last.wrapping_sub(steps) % REMEMBERED)
    }

    #[inline(always)]
    pub fn end(&mut self, name: Comm, now_ns: u64) {
        // Word by word, since the BPF back end would compare arrays in a loop over bytes.
        let differs = |last: &mut Stint| (last.name[0] ^ name[0]) | (last.name[1] ^ name[1]) != 0;
        if self.back(0).is_some_and(differs) {
            self.last = self.last.wrapping_add(1);
        }
        if let Some(stint) = self.back(0) {
            *stint = Stint { ended_ns: now_ns, name };
        }
    }

    /// Shares out the time from `since_ns` to the end of the last stint.
    #[inline(always)]
    pub fn share_out(&mut self, since_ns: u64, mut share: impl FnMut(Comm, u64)) {
        for steps in 0..REMEMBERED {
            let Some(&mut Stint { ended_ns, name }) = self.back(steps) else { return };
            if ended_ns <= since_ns {
                return;
            }
            match self.back(steps + 1).filter(|_| steps + 1 < REMEMBERED) {
                Some(before) => share(name, ended_ns.saturating_sub(before.ended_ns.max(since_ns))),
                None => share(nobody::FORGOTTEN, ended_ns - since_ns),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    fn shares(stints: &mut Stints, since_ns: u64) -> Vec<(Comm, u64)> {
        let mut shares = Vec::new();
        stints.share_out(since_ns, |name, ns| shares.push((name, ns)));
        shares
    }

    #[test]
    fn a_wait_is_shared_among_those_who_ran_in_it() {
        let mut stints = Stints::default();
        for (name, ended_ns) in [(1, 100), (2, 130), (2, 150), (3, 200)] {
            stints.end([name, 0], ended_ns);
        }
        assert_eq!(shares(&mut stints, 90), [([3, 0], 50), ([2, 0], 50), ([1, 0], 10)]);
        assert_eq!(shares(&mut stints, 150), [([3, 0], 50)]);
    }

    #[test]
    fn what_is_older_than_the_history_is_blamed_on_nobody() {
        let mut stints = Stints::default();
        (1..=100).for_each(|turn| stints.end([turn, 0], turn * 10));
        let shares = shares(&mut stints, 5);
        assert_eq!(shares.iter().map(|(_, ns)| ns).sum::<u64>(), 995);
        assert_eq!(shares.last(), Some(&(nobody::FORGOTTEN, 845)));
    }

    #[test]
    fn a_bucket_spans_at_most_a_quarter_of_its_values() {
        for ns in [128, 1000, 4095, 4096, 1_000_000_007, u64::MAX / 2] {
            assert!(bucket(ns + ns / 4 + 1) > bucket(ns), "{ns}");
        }
    }
}
