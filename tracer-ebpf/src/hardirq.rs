//! `hardirq` spans. Device handlers come from `irq_handler_entry` and `irq_handler_exit`, x86's timer
//! and IPIs from the `irq_vectors` events, and timer callbacks from `hrtimer_expire_entry`.
//!
//! arm64's pseudo-NMIs fire the same events, in the middle of other handlers and of hooks that
//! count on interrupts being off. They are passed over, as x86's NMIs are, which have no events.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, raw_tracepoint};
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};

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
