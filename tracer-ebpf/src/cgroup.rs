//! The path of a task's cgroup, read in the kernel because the cgroup may be gone by the
//! time that the daemon looks.

use aya_ebpf::helpers::generated::{bpf_get_current_cgroup_id, bpf_probe_read_kernel_str};
use tracer_common::CgroupPath;

use crate::memory::{layout, read_word};
use crate::task::Task;

const DEEPEST: usize = 12;

/// The address of the folder in cgroupfs of a task's cgroup.
#[inline(always)]
fn node_of(task: Task) -> u64 {
    let set = read_word(task.address() + u64::from(layout!(task_cgroups)));
    // Version 1 points to a controller's state, and version 2 to the cgroup. A cgroup starts with
    // a state of its own that points back to it, so the same step serves both.
    let state = read_word(set + u64::from(layout!(css_set_state)));
    let cgroup = read_word(state + u64::from(layout!(state_cgroup)));
    read_word(cgroup + u64::from(layout!(cgroup_node)))
}

#[inline(always)]
pub fn current_id() -> u64 {
    if layout!(cgroup_v1) != 0 && layout!(can_read_memory) != 0 {
        read_word(node_of(Task::current()) + u64::from(layout!(node_id)))
    } else {
        // SAFETY: the helper has no preconditions.
        unsafe { bpf_get_current_cgroup_id() }
    }
}

#[inline(always)]
pub fn read_path(task: Task, path: &mut CgroupPath) {
    let can_read = layout!(can_read_memory) != 0 && layout!(task_cgroups) != 0;
    let node = if can_read { node_of(task) } else { 0 };
    // SAFETY: it is a reference.
    unsafe { kspan_cgroup_path(node, path) };
}

/// Global for the verifier's sake, as `kspan_emit` is.
///
/// # Safety
/// The pointer must be valid or null.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn kspan_cgroup_path(node: u64, path: *mut CgroupPath) -> i32 {
    // SAFETY: the caller's promise.
    if let Some(path) = unsafe { path.as_mut() } {
        walk_to_root(node, path);
    }
    0
}

#[inline(always)]
fn walk_to_root(mut node: u64, path: &mut CgroupPath) {
    path.length = 0;
    path.whole = 0;
    if layout!(can_read_memory) == 0 || layout!(task_cgroups) == 0 {
        return;
    }
    for _ in 0..DEEPEST {
        let parent = read_word(node + u64::from(layout!(node_parent)));
        if parent == 0 {
            path.whole = 1;
            return;
        }
        let name = read_word(node + u64::from(layout!(node_name)));
        // Read back from memory, so that the verifier sees one state per turn and not one per length.
        // SAFETY: the reference is valid.
        let start = unsafe { (&raw const path.length).read_volatile() } as usize;
        if start > CgroupPath::LAST_START {
            return;
        }
        // SAFETY: `names` has room for the longest name after the last start.
        let copied = unsafe {
            let to = path.names.as_mut_ptr().add(start);
            bpf_probe_read_kernel_str(to.cast(), CgroupPath::LONGEST_NAME as u32, name as *const _)
        };
        if copied <= 0 {
            return;
        }
        path.length += copied as u32;
        node = parent;
    }
}
