//! Entries into a KVM guest, from the tracepoint `kvm_entry`, or whatever the architecture calls it.
//! It is attached once a vCPU is seen.
//!
//! Running guest code is progress for a `KVM_RUN` call, as a sleep is for any other. Samples alone
//! would miss the entries of a vCPU that exits all the time.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::hook::on_this_task;

/// A raw program, because the tracepoint is usually in a module.
#[raw_tracepoint]
fn kspan_kvm_entry(context: RawTracePointContext) -> u32 {
    on_this_task(&context, |cpu, _| cpu.enter_guest());
    0
}
