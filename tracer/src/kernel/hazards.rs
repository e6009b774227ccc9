//! Hooks that would hang or panic some kernels, and how to recognise those kernels.
//!
//! Stable trees carry the fixes under many version numbers, so each test looks for the trace that
//! its fix leaves in the kernel's BTF.

use wildmatch::WildMatch;

use super::btf::Structs;

/// Why a hook is off where [`Hazards::irq_work_loops`] is set, and the fix.
pub const IRQ_WORK_LOOP: &str = "the hook could hang a CPU of this kernel (CVE-2025-39744); use Linux 6.1.191, 6.12.43, 6.17 or later";

/// The traps that the running kernel has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hazards {
    /// The BPF ring buffer has a lock that sleeps, and every record is sent from a context that
    /// must not. This is PREEMPT_RT before 6.1.115 and 6.11.6.
    pub ring_buffer_sleeps: bool,
    /// The RCU unlock after a program can queue an irq_work. After a program at the exit of that
    /// very irq_work, it queues it again, for ever (CVE-2025-39744).
    pub irq_work_loops: bool,
    /// The RCU unlock after a program can ask for a reschedule. After a program on the event of
    /// such a request, that fires the event again, until the kernel's stack overflows.
    pub resched_event_recurses: bool,
}

impl Hazards {
    pub fn read(structs: &Structs) -> Self {
        // The parameter does not exist on PREEMPT_RT, where RCU never uses its softirq.
        let setting = std::fs::read_to_string("/sys/module/rcutree/parameters/use_softirq");
        let turned_off = setting.is_ok_and(|setting| setting.trim() == "N");
        Self::of(|path| structs.type_name(path), turned_off)
    }

    /// `type_of` gives the type of a field, if the kernel has that field.
    fn of<'a>(type_of: impl Fn(&str) -> Option<&'a str>, rcu_softirq_turned_off: bool) -> Self {
        let is_realtime = type_of("task_struct.softirq_disable_cnt").is_some();
        let is_rcu_preemptible = type_of("task_struct.rcu_read_lock_nesting").is_some();
        Self {
            ring_buffer_sleeps: is_realtime
                && type_of("bpf_ringbuf.spinlock") == Some("spinlock_t"),
            irq_work_loops: is_rcu_preemptible
                && (is_realtime || rcu_softirq_turned_off)
                && type_of("rcu_data.defer_qs_iw_pending") == Some("bool"),
            resched_event_recurses: is_rcu_preemptible,
        }
    }
}

/// The functions that a hook on a function runs through, in groups, with what a watch on one does.
const HOOK_DEPENDENCIES: [(&str, &[&str]); 3] = [
    // The trampoline calls these outside the kernel's guard against recursion. The second half is
    // what the end of an RCU read section calls when it has work to defer.
    (
        "the hook would call itself until the kernel's stack overflows",
        &[
            "__bpf_prog_e*",
            "__bpf_tramp_*",
            "bpf_prog_inc_misses_counter",
            "*migrate_disable*",
            "*migrate_enable*",
            "preempt_count_*",
            "preempt_schedule*",
            "check_preemption_disabled",
            "debug_smp_processor_id",
            "debug_lockdep_rcu_enabled",
            "sched_clock*",
            "__rcu_read_*",
            "rcu_read_*lock*",
            "rcu_is_watching",
            "rcu_lockdep_*",
            "rcu_unlock_*",
            "rcu_preempt_*deferred_qs*",
            "rcu_qs",
            "rcu_report_exp_*",
            "*raise_softirq_irqoff",
            "*set_need_resched*",
            "*irq_work_queue*",
            "irq_work_claim",
            "arch_irq_work_raise",
        ],
    ),
    // kspan's programs take the locks of the ring buffer and of hash maps.
    (
        "the hook could wait for a lock that its own CPU holds",
        &[
            "_raw_spin_*",
            "do_raw_spin_*",
            "*queued_spin_*",
            "pv_hash",
            "pv_kick_node",
            "pv_wait_*",
            "kvm_kick_cpu",
            "kvm_wait",
            "lock_acquire*",
            "lock_contended",
            "lock_is_held*",
            "lock_release",
            "lockdep_hardirqs_*",
            "trace_hardirqs_*",
            "*bpf_ringbuf_*",
            "*htab_*",
            "*pcpu_freelist_*",
        ],
    ),
    (
        "it would time kspan's own work, and lose the calls that it was meant to time",
        &[
            "bpf_get_current_*",
            "bpf_get_smp_processor_id",
            "*bpf_get_stack*",
            "bpf_ktime_get_ns",
            "bpf_probe_read_kernel*",
            "bpf_task_pt_regs",
            "lookup_nulls_elem_raw",
            "*_callchain_entry",
            "get_perf_callchain",
            "perf_callchain_*",
        ],
    ),
];

/// What a watch on `function` would do, if the hook itself depends on that function.
pub fn of_watching(function: &str) -> Option<&'static str> {
    let has_function =
        |globs: &[&str]| globs.iter().any(|glob| WildMatch::new(glob).matches(function));
    HOOK_DEPENDENCIES.iter().find(|(_, globs)| has_function(globs)).map(|(result, _)| *result)
}

#[cfg(test)]
mod tests {
    use super::*;

    const REALTIME: (&str, &str) = ("task_struct.softirq_disable_cnt", "int");
    const PREEMPTIBLE_RCU: (&str, &str) = ("task_struct.rcu_read_lock_nesting", "int");

    fn hazards(fields: &[(&str, &'static str)], rcu_softirq_turned_off: bool) -> Hazards {
        let type_of = |path: &str| fields.iter().find(|field| field.0 == path).map(|field| field.1);
        Hazards::of(type_of, rcu_softirq_turned_off)
    }

    #[test]
    fn the_ring_buffers_lock_sleeps_only_on_an_unfixed_realtime_kernel() {
        let lock = |name| ("bpf_ringbuf.spinlock", name);
        assert!(hazards(&[REALTIME, lock("spinlock_t")], false).ring_buffer_sleeps);
        assert!(!hazards(&[REALTIME, lock("raw_spinlock_t")], false).ring_buffer_sleeps);
        assert!(!hazards(&[lock("spinlock_t")], false).ring_buffer_sleeps);
    }

    #[test]
    fn irq_work_loops_only_where_an_unfixed_rcu_does_without_its_softirq() {
        let pending = |name| ("rcu_data.defer_qs_iw_pending", name);
        assert!(hazards(&[PREEMPTIBLE_RCU, pending("bool")], true).irq_work_loops);
        assert!(hazards(&[PREEMPTIBLE_RCU, REALTIME, pending("bool")], false).irq_work_loops);
        assert!(!hazards(&[PREEMPTIBLE_RCU, pending("bool")], false).irq_work_loops);
        assert!(!hazards(&[PREEMPTIBLE_RCU, pending("int")], true).irq_work_loops);
        assert!(!hazards(&[pending("bool")], true).irq_work_loops);
    }

    #[test]
    fn the_work_of_rcu_and_of_sleeping_locks_can_still_be_watched() {
        for function in ["rcu_core", "rcu_do_batch", "mutex_lock", "bpf_check", "vfs_read"] {
            assert_eq!(of_watching(function), None, "{function}");
        }
        for function in ["__rcu_read_unlock", "rcu_read_unlock_special", "_raw_spin_unlock"] {
            assert!(of_watching(function).is_some(), "{function}");
        }
    }
}
