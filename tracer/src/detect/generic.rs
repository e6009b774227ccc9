//! The functions that all kinds of work end in, and that are therefore never the culprit.
//!
//! Naming one would blame nothing in particular. Their share of the samples also varies from run to
//! run, so one path would have several names. They still show in `hot`.

use crate::arch;
use crate::incident::{UNRESOLVED, bare_function};

/// Names without their leading underscores. One that ends in `*` is a prefix. Each
/// architecture has more of its own.
#[rustfmt::skip]
const GENERIC: &[&str] = &[
    // Copying and clearing.
    "memset*", "memcpy*", "memmove*", "memcmp*", "copy_user*", "copy_to_user*", "copy_from_user*",
    "copy_to_iter*", "copy_from_iter*", "copy_page*", "clear_page*", "clear_user*",
    // Strings, lists and trees.
    "strcmp", "strncmp", "strlen", "strnlen", "strchr", "nla_strcmp", "sscanf", "vsscanf",
    "simple_strto*", "parse_integer*", "skip_spaces", "list_add*", "list_del*", "list_lru_*",
    "xas_*", "rb_next", "rb_erase*", "rb_insert*", "find_next_*", "find_first_*",
    // Locking and waiting.
    "raw_spin_*", "raw_read_*", "raw_write_*", "rt_spin_*", "osq_*", "mutex_*", "rwsem_*",
    "rtlock_*", "rt_mutex_*", "rtmutex_*",
    "rcu_read_lock", "rcu_read_unlock", "delay*", "udelay*", "const_udelay*",
    // Clocks and the scheduler.
    "ktime_get*", "sched_clock*", "preempt_*", "cond_resched*", "schedule", "finish_task_switch*",
    // The cipher that makes random bytes.
    "chacha*",
    // Unmapping and freeing a page or an object.
    "zap_pte_range", "zap_pmd_range", "zap_present_*", "tlb_*", "free_pages_and_swap_cache",
    "free_swap_cache", "free_unref_*", "free_frozen_*", "free_pcp*", "free_one_page", "folios_put*",
    "folio_put*", "folio_remove_rmap*", "page_remove_rmap", "release_pages", "lru_*",
    "mem_cgroup_uncharge*", "uncharge_*", "kmem_cache_free*", "kfree", "call_rcu*",
    // Dropping a dentry or an inode.
    "shrink_dentry_list", "shrink_kill", "dentry_kill", "dentry_unlink_inode", "dput",
    "finish_dput", "d_walk", "iput", "evict",
];

pub fn is_generic(frame: &str) -> bool {
    let name = bare_function(frame).trim_start_matches('_');
    let mut listed = GENERIC.iter().copied().chain(arch::frames(|frames| frames.generic));
    let is_listed = listed.any(|generic| match generic.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == generic,
    });
    is_listed || frame == UNRESOLVED || name.ends_with("lock_slowpath")
}
