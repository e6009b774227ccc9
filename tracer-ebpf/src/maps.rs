//! The maps that more than one family of hooks uses.
//!
//! The slots and the settings are plain arrays that the daemon maps into its memory: a map syscall
//! would hold off the sampler on its CPU for as long as it ran.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_NOEXIST};
use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use tracer_common::{Cpu, Settings};

/// Sized by the loader, for every possible CPU.
#[map]
static CPUS: Array<Cpu> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
pub fn cpu_number() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_smp_processor_id() }
}

/// Programs nest, and so can hold these two at once. That is why they are pointers.
#[inline(always)]
pub fn cpu(number: u32) -> Option<*mut Cpu> {
    CPUS.get_ptr_mut(number)
}

#[inline(always)]
pub fn settings() -> Option<*mut Settings> {
    SETTINGS.get_ptr_mut(0)
}

/// The value under `key`, which starts as `initial`; `None` if the table is full.
#[inline(always)]
pub fn find_or_add<K, V>(table: &HashMap<K, V>, key: &K, initial: &V) -> Option<*mut V> {
    table.get_ptr_mut(key).or_else(|| {
        // This also fails if another CPU has just added the key, so the look-up has the last word.
        let _ = table.insert(key, initial, BPF_NOEXIST.into());
        table.get_ptr_mut(key)
    })
}
