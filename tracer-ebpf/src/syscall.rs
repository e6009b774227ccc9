//! `syscall` spans, from the tracepoints `sys_enter` and `sys_exit`. This is the hot path.
//!
//! Each hook comes in two forms. The BTF form is cheaper. But where the kernel lets it be
//! preempted, every other task's run of it on that CPU is dropped meanwhile, and the loader picks
//! the classic form, which runs with preemption off.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

use crate::hook::{classic_program, on_this_cpu, on_this_task};
use crate::memory::{argument, layout};
use crate::task::Task;

/// The number is the second word of both kinds of context.
#[inline(always)]
fn enter(context: &impl EbpfContext) {
    let number = u64::from(argument::<u64>(context, 1) as u32);
    let vcpu = number == u64::from(layout!(ioctl_number))
        && Task::current().user_registers().asks_for_kvm_run();
    on_this_task(context, |cpu, kernel| cpu.enter_syscall(kernel, number, vcpu));
}

#[btf_tracepoint]
fn kspan_sys_enter(context: BtfTracePointContext) -> u32 {
    enter(&context);
    0
}

#[btf_tracepoint]
fn kspan_sys_exit(context: BtfTracePointContext) -> u32 {
    on_this_cpu(&context, |cpu, kernel| cpu.exit_syscall(kernel));
    0
}

classic_program!(kspan_sys_enter_classic, |context| {
    enter(&context);
});

classic_program!(kspan_sys_exit_classic, |context| {
    on_this_cpu(&context, |cpu, kernel| cpu.exit_syscall(kernel));
});
