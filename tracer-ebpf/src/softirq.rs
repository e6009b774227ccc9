//! Softirqs, from the tracepoints `softirq_entry` and `softirq_exit`, which every kernel has.
//!
//! Each gives a `softirq` span, and stops the clock of the span that it runs on top of.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

use crate::hook::on_this_task;
use crate::memory::argument;

#[btf_tracepoint]
fn kspan_softirq_entry(context: BtfTracePointContext) -> u32 {
    let vector = argument(&context, 0);
    on_this_task(&context, |cpu, kernel| cpu.enter_softirq(kernel, vector));
    0
}

#[btf_tracepoint]
fn kspan_softirq_exit(context: BtfTracePointContext) -> u32 {
    on_this_task(&context, |cpu, kernel| cpu.exit_softirq(kernel));
    0
}
