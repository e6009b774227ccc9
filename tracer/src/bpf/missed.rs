//! Runs of a program that the kernel dropped, because another run was under way on that CPU.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};

use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_prog_info};

use super::Hook;

/// A softirq's work item can cut into another's hook on any kernel, but only now and then. It takes
/// a hook that was preempted to drop this many between two readings.
const MAX_WORK_MISSES: u64 = 100;

#[derive(Clone, Copy, Debug, Default)]
pub struct MissedRuns {
    /// Of hooks that open and close spans.
    pub spans: u64,
    /// Of hooks that only add detail, and that an interrupt can cut into.
    pub details: u64,
    /// Of the hooks on watched functions.
    pub calls: u64,
}

/// The last count of each program, which outlives the program.
#[derive(Default)]
pub struct MissCounts(BTreeMap<&'static str, (Hook, u64)>);

impl MissCounts {
    /// Takes a program's count, and says whether its growth shows that the program gets preempted.
    pub fn update(&mut self, program: &'static str, hook: Hook, count: u64) -> bool {
        let before = self.0.insert(program, (hook, count)).map_or(0, |(_, before)| before);
        let growth = count.saturating_sub(before);
        match hook {
            // No interrupt makes a syscall, so a single miss proves it.
            Hook::Syscall => growth > 0,
            Hook::Workqueue => growth > MAX_WORK_MISSES,
            _ => false,
        }
    }

    pub fn totals(&self) -> MissedRuns {
        let mut runs = MissedRuns::default();
        for &(hook, count) in self.0.values() {
            match hook {
                Hook::Hrtimer | Hook::WorkQueued => runs.details += count,
                _ => runs.spans += count,
            }
        }
        runs
    }
}

/// Aya has no accessor for this, and reading it from fdinfo costs five syscalls.
pub fn recursion_misses(program: BorrowedFd) -> Option<u64> {
    // SAFETY: both are plain data, and the kernel writes no more of `info` than the length given.
    unsafe {
        let (mut info, mut request): (bpf_prog_info, bpf_attr) = std::mem::zeroed();
        request.info.bpf_fd = program.as_raw_fd().cast_unsigned();
        request.info.info_len = size_of_val(&info) as u32;
        request.info.info = (&raw mut info).expose_provenance() as u64;
        let command = bpf_cmd::BPF_OBJ_GET_INFO_BY_FD as libc::c_int;
        let result =
            libc::syscall(libc::SYS_bpf, command, &raw mut request, size_of_val(&request.info));
        (result == 0).then_some(info.recursion_misses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_of_missed_work_items_never_adds_up_to_preemption_but_a_burst_does() {
        let mut counts = MissCounts::default();
        assert!((1..=1000).all(|count| !counts.update("work", Hook::Workqueue, count)));
        assert!(counts.update("work", Hook::Workqueue, 1500));
        assert_eq!(counts.totals().spans, 1500);
    }
}
