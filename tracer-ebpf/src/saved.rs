//! What is kept for each task while it is off its CPU.
//!
//! The scheduler's hooks run under a run-queue lock, where allocating can deadlock: an allocation
//! may wake kswapd, which takes such a lock, and on PREEMPT_RT the allocator's own locks sleep.
//! Task storage allocates, so these tables are hash maps whose memory is all set aside at load.
//! Adding an entry takes only raw spinlocks, and finding one takes no lock.

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use tracer_common::{Loss, Saved, Stats};

use crate::maps::find_or_add;
use crate::task::Task;

/// The key is the task's address, since `execve` can change a thread's id. Sized by the loader.
#[map]
static TASKS: HashMap<u64, Saved> = HashMap::with_max_entries(1, 0);

/// Room for tasks that are preempted inside a span while `TASKS` is full. Without it, any user
/// could hide every preempted stall by starting enough idle threads.
#[map]
static PREEMPTED: HashMap<u64, Saved> = HashMap::with_max_entries(1024, 0);

// SAFETY: all zeroes is a task that has not been seen yet.
static UNSEEN: Saved = unsafe { core::mem::zeroed() };

/// Runs `body` on a task's saved state, if it has any.
#[inline(always)]
pub fn with_state<T>(state: Option<*mut Saved>, body: impl FnOnce(Option<&mut Saved>) -> T) -> T {
    // SAFETY: the task is on this CPU, or its run queue is locked, and interrupts are off. So no
    // other program writes its state meanwhile.
    body(state.map(|state| unsafe { &mut *state }))
}

#[inline(always)]
pub fn find(task: Task) -> Option<*mut Saved> {
    let key = task.address();
    TASKS.get_ptr_mut(&key).or_else(|| PREEMPTED.get_ptr_mut(&key))
}

/// The state of a task that is being woken, unless there is no room for it.
#[inline(always)]
pub fn for_wakeup(task: Task) -> Option<*mut Saved> {
    // A task that is queued is woken too, and a new entry would hide the one that it has.
    find(task).or_else(|| find_or_add(&TASKS, &task.address(), &UNSEEN))
}

/// The state of a task that leaves its CPU. If there is no room for it, that is counted.
#[inline(always)]
pub fn for_switch(task: Task, is_preempted_in_span: bool, stats: &mut Stats) -> Option<*mut Saved> {
    let key = task.address();
    TASKS.get_ptr_mut(&key).or_else(|| {
        // The task has just run, so it has taken back whatever it had left there.
        let _ = PREEMPTED.remove(&key);
        find_or_add(&TASKS, &key, &UNSEEN).or_else(|| {
            stats.lose(Loss::TaskState);
            if is_preempted_in_span { find_or_add(&PREEMPTED, &key, &UNSEEN) } else { None }
        })
    })
}

/// Frees the entry at this task's address. Removal fails only if there is none.
#[inline(always)]
pub fn forget(task: Task) {
    let key = task.address();
    let _ = TASKS.remove(&key);
    let _ = PREEMPTED.remove(&key);
}
