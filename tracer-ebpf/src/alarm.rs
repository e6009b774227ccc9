//! The alarm that the sampler raises when a span keeps its CPU from every other task.
//!
//! It wakes a thread of the daemon that cannot be on that CPU; `daemon/evacuation.rs` says why.

use aya_ebpf::macros::map;
use aya_ebpf::maps::RingBuf;
use tracer_common::SamplerClock;

/// For stalls on CPUs with even numbers. Only the wake-up matters, not what is written.
#[map]
static ALARM_EVEN: RingBuf = RingBuf::with_byte_size(4096, 0);

/// The same for odd numbers.
#[map]
static ALARM_ODD: RingBuf = RingBuf::with_byte_size(4096, 0);

#[inline(always)]
pub fn raise_if_held(cpu: u32, clock: &SamplerClock) {
    if !clock.is_held() {
        return;
    }
    // A ring that is full is raising the alarm already.
    if cpu.is_multiple_of(2) {
        let _ = ALARM_EVEN.output::<u32>(&cpu, 0);
    } else {
        let _ = ALARM_ODD.output::<u32>(&cpu, 0);
    }
}
