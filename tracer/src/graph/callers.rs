//! The callers of an incident's culprit, among which is the loop if the culprit runs once a page.

use crate::arch;
use crate::incident::{Incident, Stack, bare_function};

/// Functions that serve every span of a kind, or that never return. A trace of one would record
/// the whole machine, or would never end, so neither it nor any caller of it is a candidate.
const DISPATCHERS: [&str; 14] = [
    // The way back to user mode.
    "exit_to_user_mode_loop",
    "do_notify_resume",
    "do_exit",
    // Kernel threads.
    "process_one_work",
    "process_scheduled_works",
    "worker_thread",
    "smpboot_thread_fn",
    "do_idle",
    // Interrupts.
    "handle_softirqs",
    "__do_softirq",
    "__handle_irq_event_percpu",
    "__hrtimer_run_queues",
    "__flush_smp_call_function_queue",
    "irq_work_single",
];

/// These call the main function of a kernel thread, which never returns either.
const THREAD_STARTS: [&str; 2] = ["kthread", "ret_from_fork"];

fn samples_in(incident: &Incident, function: &str) -> u64 {
    let stacks = incident.stacks.iter().filter(|stack| depth_of(stack, function).is_some());
    stacks.map(|stack| stack.samples).sum()
}

fn depth_of(stack: &Stack, function: &str) -> Option<usize> {
    stack.frames.iter().position(|frame| bare_function(frame) == bare_function(function))
}

/// The callers of `function` that belong to the incident's own path, the nearest first.
pub fn callers<'a>(incident: &'a Incident, function: &str) -> Vec<&'a str> {
    let above = |stack: &'a Stack| Some(&stack.frames[depth_of(stack, function)?..]);
    // The stack with the most samples comes first.
    let frames = incident.stacks.iter().find_map(above).unwrap_or_default();
    let mut path: Vec<&str> = Vec::new();
    for frame in frames {
        let name = bare_function(frame);
        let picks_syscall =
            arch::frames(|frames| frames.syscall_dispatchers).any(|each| each == name);
        if picks_syscall || DISPATCHERS.contains(&name) {
            break;
        }
        if THREAD_STARTS.contains(&name) {
            path.pop();
            break;
        }
        // A recursive function counts once.
        if !path.iter().any(|known| bare_function(known) == name) {
            path.push(frame);
        }
    }
    // A loop is in all of the function's samples, but for a few whose stacks were cut short. A
    // caller that is in fewer is only one of several ways from the loop to the function.
    let least_samples = samples_in(incident, function) * 3 / 4;
    let callers = path.into_iter().skip(1);
    callers.filter(|caller| samples_in(incident, caller) >= least_samples).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The callers of `page`, in stacks of ten samples each.
    fn callers_in(stacks: &[&str]) -> String {
        let stack = |names: &&str| Stack {
            samples: 10,
            frames: names.split(' ').map(Into::into).collect(),
            offsets: Vec::new(),
        };
        let incident =
            Incident { stacks: stacks.iter().map(stack).collect(), ..Incident::example() };
        callers(&incident, "page").join(" ")
    }

    #[test]
    fn the_callers_end_where_the_span_began() {
        for (stack, expected) in [
            ("leaf page walk walk.part.0 sys x64_sys_call do_syscall_64", "walk sys"),
            ("page exit_mmap do_exit do_group_exit", "exit_mmap"),
            ("page work process_one_work worker_thread kthread", "work"),
            ("page balance_pgdat kswapd kthread ret_from_fork", "balance_pgdat"),
            ("page net_rx_action handle_softirqs bystander", "net_rx_action"),
            ("page kthread", ""),
            ("other sys", ""),
        ] {
            assert_eq!(callers_in(&[stack]), expected, "{stack}");
        }
    }

    #[test]
    fn one_of_several_ways_to_the_function_is_passed_over() {
        assert_eq!(callers_in(&["page anon walk sys", "page file walk sys"]), "walk sys");
    }
}
