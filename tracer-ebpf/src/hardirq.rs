//! `hardirq` spans. Device handlers come from `irq_handler_entry` and `irq_handler_exit`, and timer
//! callbacks from `hrtimer_expire_entry`. The timer and the IPIs of x86 and POWER have events of their
//! own, and s390's timer has none. `tracer/src/arch` says which program goes on which.
//!
//! arm64's pseudo-NMIs fire the same events, in the middle of other handlers and of hooks that
//! count on interrupts being off. They are passed over, as x86's NMIs are, which have no events.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, raw_tracepoint};
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};
use tracer_common::{VECTOR_DOORBELL, VECTOR_TIMER};

use crate::hook::on_this_cpu;
use crate::memory::{Object, argument, layout};
use crate::task::Task;
use crate::{sampler, sched};

#[inline(always)]
fn is_nmi() -> bool {
    // The first test is a constant, which spares x86 the look-up of the task.
    layout!(task_preempt_count) != 0 && Task::current().is_under_nmi()
}

#[inline(always)]
fn enter(context: &impl EbpfContext, name: u64) {
    if is_nmi() {
        return;
    }
    on_this_cpu(context, |cpu, kernel| {
        sched::catch_up(cpu, kernel);
        cpu.enter_hardirq(kernel, name);
    });
}

#[btf_tracepoint]
fn kspan_irq_entry(context: BtfTracePointContext) -> u32 {
    let handler = argument::<Object>(&context, 1).field(layout!(irqaction_handler));
    enter(&context, handler);
    0
}

/// A raw program, so that one copy serves every vector's tracepoint.
#[raw_tracepoint]
fn kspan_vector_entry(context: RawTracePointContext) -> u32 {
    let vector = argument::<u64>(&context, 0) & 0xff;
    enter(&context, vector);
    0
}

#[raw_tracepoint]
fn kspan_timer_entry(context: RawTracePointContext) -> u32 {
    enter(&context, VECTOR_TIMER);
    0
}

#[raw_tracepoint]
fn kspan_doorbell_entry(context: RawTracePointContext) -> u32 {
    enter(&context, VECTOR_DOORBELL);
    0
}

/// The exit of handlers and vectors alike.
#[raw_tracepoint]
fn kspan_irq_exit(context: RawTracePointContext) -> u32 {
    if !is_nmi() {
        on_this_cpu(&context, |cpu, kernel| {
            if cpu.needs_stand_in() {
                sampler::stand_in(&context, cpu, kernel);
            }
            cpu.exit_hardirq(kernel);
        });
    }
    0
}

#[btf_tracepoint]
fn kspan_hrtimer(context: BtfTracePointContext) -> u32 {
    let function = argument::<Object>(&context, 0).field(layout!(hrtimer_function));
    on_this_cpu(&context, |cpu, kernel| cpu.enter_timer_callback(kernel, function));
    0
}

/// Where the timer interrupt has no events, each callback in it counts as an interrupt of its own.
#[btf_tracepoint]
fn kspan_callback_entry(context: BtfTracePointContext) -> u32 {
    let timer: Object = argument(&context, 0);
    // A soft timer's callback runs in a softirq, and is part of that.
    if timer.field::<u8>(layout!(hrtimer_is_soft)) == 0 {
        enter(&context, VECTOR_TIMER);
        let function = timer.field(layout!(hrtimer_function));
        on_this_cpu(&context, |cpu, kernel| cpu.enter_timer_callback(kernel, function));
    }
    0
}

/// A sampler that is merely due is one of the next callbacks, so this stands in only for one that is
/// overdue. That one would come too late: the end of this callback hides how long the task kept
/// interrupts off, if an earlier sample has left a span open. After a soft timer, no interrupt is open.
#[raw_tracepoint]
fn kspan_callback_exit(context: RawTracePointContext) -> u32 {
    on_this_cpu(&context, |cpu, kernel| {
        if cpu.needs_stand_in() && cpu.sampler.overdue_ns(cpu.hardirq.entered_ns) != 0 {
            sampler::stand_in(&context, cpu, kernel);
        }
        cpu.exit_hardirq(kernel);
    });
    0
}
