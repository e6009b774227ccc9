//! One table of counts for everything that a recording holds. All CPUs share it, because a copy
//! for each would take gigabytes on a large machine.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use tracer_common::recording::{Key, Tally, nobody};
use tracer_common::{Loss, Stats};

use crate::maps::find_or_add;

/// Both are sized by the loader. What finds no room in the first goes to the second without its
/// names and its stack, so the totals stay exact in a flood of names.
#[map]
static TALLIES: HashMap<Key, Tally> = HashMap::with_max_entries(1, 0);
#[map]
static SPILLED: HashMap<Key, Tally> = HashMap::with_max_entries(1, 0);

static UNUSED: Tally = Tally { count: 0, sum: 0, max: 0 };

/// Counts one event. `key` may come back changed.
#[inline(never)]
pub fn add(stats: &mut Stats, key: &mut Key, value: u64) {
    let found = find_or_add(&TALLIES, key, &UNUSED).or_else(|| {
        stats.lose(Loss::TableFull);
        key.name = nobody::SPILLED;
        key.other = nobody::SPILLED;
        key.stack = 0;
        find_or_add(&SPILLED, key, &UNUSED)
    });
    let Some(tally) = found else { return };
    // SAFETY: no row is ever removed. Two maxima at one instant can leave the smaller.
    unsafe {
        atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(&raw mut (*tally).count, 1);
        atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(&raw mut (*tally).sum, value);
        if value > (*tally).max {
            (*tally).max = value;
        }
    }
}
