//! Where user tasks are preempted. These go out one by one and not as tallies, because an address
//! means something only while its process lives.

use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use tracer_common::recording::{Site, TABLE_ENTRIES, image};
use tracer_common::{Context, Loss, Stats};

use crate::memory::{Object, layout};
use crate::task::Task;

/// Both are sized by the loader.
#[map]
static SITES: RingBuf = RingBuf::with_byte_size(4096, 0);
/// The images that the reader has been woken for, by their low bits.
#[map]
static ANNOUNCED: Array<u64> = Array::with_max_entries(1, 0);

#[inline(never)]
pub fn send(stats: &mut Stats, at: Context) {
    let task = Task::current();
    let memory: Object = task.object().field(layout!(task_mm));
    let image = if memory.as_ptr().is_null() {
        0
    } else {
        image(memory.field(layout!(mm_start_code)), memory.field(layout!(mm_start_stack)))
    };
    let site = Site {
        pid: (bpf_get_current_pid_tgid() >> 32) as u32,
        context: at as u32,
        image,
        address: task.user_registers().instruction(),
        name: task.leader().comm(),
    };
    // The reader polls, so as not to disturb what it measures. But a new program may not live long.
    let replace = |known: &mut u64| core::mem::replace(known, image);
    // SAFETY: every word is a valid `u64`.
    let known =
        unsafe { super::with_entry(&ANNOUNCED, (image >> 4) as u32 % TABLE_ENTRIES, replace) };
    let is_new = known.is_some_and(|known| known != image);
    let wake = if is_new { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    if SITES.output::<Site>(&site, wake.into()).is_err() {
        stats.lose(Loss::RingFull);
    }
}
