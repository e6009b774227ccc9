//! Context switches without a hook on wake-ups.
//!
//! The kernel already times run-queue waits, in each task's `sched_info`. So most switches need
//! only a [`Note`] for each task. The table of tasks is used just for one that leaves inside a span.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use tracer_common::{After, Context, Cpu, Departure, Note, Waited};

use crate::hook::Kernel;
use crate::memory::layout;
use crate::saved::{self, with_state};
use crate::task::Task;
use crate::usage;

/// Sized by the loader.
#[map]
static NOTES: Array<Note> = Array::with_max_entries(1, 0);

#[inline(always)]
fn run_delay_ns(task: Task) -> u64 {
    task.object().field(layout!(task_run_delay))
}

/// How long a task has been on this CPU's run queue. Once it runs, the kernel moves that time
/// into its `run_delay`.
#[inline(always)]
fn queued_ns(task: Task) -> u64 {
    match task.object().field::<u64>(layout!(task_last_queued)) {
        0 => 0,
        since_ns => {
            Task::current().run_queue().field::<u64>(layout!(rq_clock)).saturating_sub(since_ns)
        }
    }
}

#[inline(always)]
pub fn switch_out(
    cpu: &mut Cpu,
    kernel: &Kernel,
    task: Task,
    departure: Departure,
    preempted: Option<Context>,
    now_ns: u64,
) {
    usage::count_turn(&mut cpu.stats, task, &mut cpu.turn, preempted);
    let is_runnable = departure == Departure::Runnable;
    let has_spans = cpu.keeps_spans(departure);
    let state = if has_spans { saved::for_switch(task, is_runnable, &mut cpu.stats) } else { None };
    with_state(state, |state| cpu.switch_out(kernel, departure, state, now_ns));
    if let Some(place) = NOTES.get_ptr_mut(Note::place(task.tid())) {
        let note = match departure {
            Departure::Dead => Note::NONE,
            _ => Note::new(task.tid(), is_runnable, has_spans, run_delay_ns(task)),
        };
        // SAFETY: a note is one word, which is read and written whole.
        unsafe { place.write_volatile(note) };
    }
}

/// `task` is not the idle one. It is about to run, or has been found running after a missed switch.
#[inline(always)]
pub fn switch_in(cpu: &mut Cpu, kernel: &Kernel, task: Task, now_ns: u64) {
    let place = NOTES.get_ptr_mut(Note::place(task.tid()));
    // SAFETY: as where it was written.
    let note = place.map_or(Note::NONE, |place| unsafe { place.read_volatile() });
    let mut waited = Waited { after: After::Wakeup, wait_ns: queued_ns(task) };
    let mut may_have_spans = true;
    if note.is_of(task.tid()) {
        waited.wait_ns += note.delay_since(run_delay_ns(task));
        may_have_spans = note.has_spans();
        if note.was_runnable() {
            waited.after = After::Preemption;
        }
    }
    if may_have_spans {
        with_state(saved::find(task), |state| {
            if let Some(state) = state {
                state.woke_at(now_ns.saturating_sub(waited.wait_ns));
                cpu.restore(state, now_ns.max(state.runnable_ns()));
            }
        });
    }
    cpu.begin_turn(kernel, task.class(), waited.after == After::Wakeup, now_ns);
    cpu.count_wait(waited);
    cpu.turn.set_wait(waited.wait_ns, true);
    cpu.turn.set_faults(task.faults());
}
