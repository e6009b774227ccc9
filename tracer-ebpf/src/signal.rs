//! Signal delivery, from the tracepoint `signal_deliver`, which every kernel has.
//!
//! It ends a `fault` or `return` span. Those have no hook at their end, and a fault that fails
//! moves no counter, so a run of failed faults would otherwise look like one long fault.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::hook::on_this_task;

#[raw_tracepoint]
fn kspan_signal(context: RawTracePointContext) -> u32 {
    on_this_task(&context, |cpu, kernel| cpu.deliver_signal(kernel));
    0
}
