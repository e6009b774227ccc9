//! A task's turn on a CPU, and the one word that is kept of it if wake-ups have no hook.

/// What is counted under a task's name when its turn ends.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// The wait before the turn.
    pub wait_ns: u64,
    /// The task's page faults before the turn.
    faults: u64,
    /// Whether `wait_ns` is still to be counted.
    has_wait: bool,
    /// Whether `faults` has been read.
    pub knows_faults: bool,
}

impl Turn {
    #[inline(always)]
    pub fn set_wait(&mut self, wait_ns: u64, counts: bool) {
        self.wait_ns = wait_ns;
        self.has_wait = counts;
    }

    #[inline(always)]
    pub fn take_wait(&mut self) -> Option<u64> {
        core::mem::take(&mut self.has_wait).then_some(self.wait_ns)
    }

    /// How many faults the turn has had, given the task's total.
    #[inline(always)]
    pub fn new_faults(&self, total: u64) -> u64 {
        if self.knows_faults { total.saturating_sub(self.faults) } else { 0 }
    }

    #[inline(always)]
    pub fn set_faults(&mut self, total: u64) {
        self.faults = total;
        self.knows_faults = true;
    }
}

/// How a task last left its CPU.
///
/// Notes are kept in an array by the low bits of the thread id, which costs far less than a hash
/// table. A note is one word, so two tasks that share a place can replace each other's note but
/// never mix them. A task whose note is gone costs a look-up, and loses only a little precision.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note(u64);

impl Note {
    pub const PLACES: u32 = 1 << 17;
    pub const NONE: Self = Self(0);

    const WAS_RUNNABLE: u64 = 1;
    const HAS_SPANS: u64 = 2;
    /// These bits hold the rest of the thread id, which has at most 22 bits, and are never all zero.
    const OWNER: u64 = 0xfc;
    const DELAY_SHIFT: u32 = 8;

    /// The threads of one process have neighbouring ids and run on different CPUs, so their notes
    /// are put in different cache lines.
    #[inline(always)]
    pub fn place(tid: u32) -> u32 {
        const IN_A_LINE: u32 = 8;
        const LINES: u32 = Note::PLACES / IN_A_LINE;
        tid % LINES * IN_A_LINE + tid / LINES % IN_A_LINE
    }

    #[inline(always)]
    fn owner(tid: u32) -> u64 {
        (u64::from(tid / Self::PLACES + 1) << 2) & Self::OWNER
    }

    /// `run_delay_ns` is the kernel's own total of the task's run-queue waits.
    #[inline(always)]
    pub fn new(tid: u32, was_runnable: bool, has_spans: bool, run_delay_ns: u64) -> Self {
        let flags = (u64::from(was_runnable) * Self::WAS_RUNNABLE)
            | (u64::from(has_spans) * Self::HAS_SPANS);
        Self(run_delay_ns << Self::DELAY_SHIFT | Self::owner(tid) | flags)
    }

    #[inline(always)]
    pub fn is_of(self, tid: u32) -> bool {
        self.0 & Self::OWNER == Self::owner(tid)
    }

    #[inline(always)]
    pub fn was_runnable(self) -> bool {
        self.0 & Self::WAS_RUNNABLE != 0
    }

    /// Whether the task left open spans in the table of tasks.
    #[inline(always)]
    pub fn has_spans(self) -> bool {
        self.0 & Self::HAS_SPANS != 0
    }

    /// How much the kernel has added to the task's `run_delay` since. It does so when it moves a
    /// waiting task to another CPU.
    #[inline(always)]
    pub fn delay_since(self, run_delay_ns: u64) -> u64 {
        // A smaller total is that of a new task, which has been given the id of a dead one.
        (run_delay_ns << Self::DELAY_SHIFT >> Self::DELAY_SHIFT)
            .saturating_sub(self.0 >> Self::DELAY_SHIFT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_is_only_its_own_tasks() {
        const LAST_TID: u32 = (1 << 22) - 1;
        for tid in [1, Note::PLACES, LAST_TID] {
            let note = Note::new(tid, true, false, 5000);
            let sharers = (1..=LAST_TID).filter(|&other| Note::place(other) == Note::place(tid));
            assert!(sharers.filter(|&other| note.is_of(other)).eq([tid]));
            assert!(!Note::NONE.is_of(tid));
            assert!(note.was_runnable() && !note.has_spans());
            assert_eq!((note.delay_since(5300), note.delay_since(10)), (300, 0));
        }
    }
}
