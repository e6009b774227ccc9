//! The delay from a reschedule request to the scheduler (Linux 6.17 and later).
//!
//! It runs from `sched_set_need_resched_tp`, or from fentry on `__resched_curr`, to `sched_entry_tp`.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, fentry};
use aya_ebpf::programs::{BtfTracePointContext, FEntryContext};
use tracer_common::{flags_before_request, is_lazy_request};

use crate::hook::on_this_cpu;
use crate::memory::{Object, argument, layout};
use crate::task::Task;
use crate::{maps, recording};

/// Runs on any CPU, under the run-queue lock of the one that is to reschedule. `flags` are the
/// thread flags that `task` had before this request for `bit`.
#[inline(always)]
fn request(context: &impl EbpfContext, task: Task, flags: u64, target: u32, bit: u64) {
    let Some(settings) = maps::settings() else { return };
    let flag = 1u64.wrapping_shl(bit as u32);
    // SAFETY: the setting is one word. A flag that is lost in a race comes back with its next request.
    let resched_flags = unsafe {
        if (*settings).resched_flags & flag == 0 {
            (*settings).resched_flags |= flag;
        }
        (*settings).resched_flags
    };
    if !task.is_idle()
        && let Some(cpu) = maps::cpu(target)
    {
        // SAFETY: only the slot's pending request is touched, under its CPU's run-queue lock.
        let cpu = unsafe { &mut *cpu };
        cpu.forget_cleared_resched(flags, resched_flags);
        let is_lazy = is_lazy_request(flag, resched_flags);
        on_this_cpu(context, |_, kernel| cpu.request_resched(kernel, is_lazy));
    }
}

#[btf_tracepoint]
fn kspan_need_resched(context: BtfTracePointContext) -> u32 {
    let target = argument::<u64>(&context, 1) as u32;
    let task: Task = argument(&context, 0);
    let bit = argument::<u64>(&context, 2) & 0xff;
    request(&context, task, flags_before_request(task.thread_flags(), bit), target, bit);
    0
}

/// The same on `__resched_curr`, for kernels on which the event is not safe to hook.
#[fentry]
fn kspan_resched_curr(context: FEntryContext) -> u32 {
    let queue: Object = argument(&context, 0);
    let task: Task = queue.field(layout!(rq_curr));
    let target = queue.field(layout!(rq_cpu));
    request(&context, task, task.thread_flags(), target, argument::<u64>(&context, 1) & 0xff);
    0
}

#[btf_tracepoint]
fn kspan_sched_entry(context: BtfTracePointContext) -> u32 {
    on_this_cpu(&context, |cpu, kernel| {
        cpu.forget_cleared_resched(Task::current().thread_flags(), kernel.settings.resched_flags);
        if let Some((request, delay_ns)) = cpu.enter_scheduler(kernel)
            && recording::is_on()
        {
            recording::reschedule(&mut cpu.stats, request, delay_ns);
        }
    });
    0
}
