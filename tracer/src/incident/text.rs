//! An incident as a tired operator wants to read it: one line, then the time, the stack and the next step.

use std::fmt::{self, Display, Formatter};

use tracer_common::Kind;

use super::{Incident, Severity, State, Trigger};
use crate::incident::UNRESOLVED;
use crate::text::units::readable;

const MAX_FRAMES: usize = 24;

/// Who, in what, and how long.
pub fn sentence(incident: &Incident) -> String {
    let Incident { task, kind, name, cpu, .. } = incident;
    let who = match kind {
        Kind::Hardirq | Kind::Softirq => format!("CPU {cpu}"),
        _ if task.comm == task.process => format!("{} (pid {})", task.comm, task.pid),
        _ => format!("{} (pid {}, thread {})", task.process, task.pid, task.comm),
    };
    let what = match kind {
        Kind::Syscall => format!("in syscall {name}"),
        Kind::Hardirq => format!("in interrupt {name}"),
        Kind::Softirq => format!("in softirq {name}"),
        Kind::Work => format!("in work item {name}"),
        Kind::Kthread => "without sleeping".to_owned(),
        Kind::Fault => "in a page fault".to_owned(),
        Kind::Return if name == "signal" => "dying of a signal".to_owned(),
        Kind::Return => format!("on its way back from {name}"),
    };
    let about = if incident.estimated { "about " } else { "" };
    let time = match incident.trigger {
        Trigger::TotalTime => format!("{about}{} in all", readable(incident.total_kernel_ns)),
        Trigger::IrqStorm => format!(
            "{} of {} in short interrupts, mostly",
            readable(incident.kernel_ns),
            readable(incident.wall_ns)
        ),
        Trigger::NoTicks => format!("{about}{} with no timer tick", readable(incident.kernel_ns)),
        Trigger::Function => format!("{} in one watched call,", readable(incident.kernel_ns)),
        Trigger::KernelTime => format!("{about}{}", readable(incident.kernel_ns)),
    };
    let verb = match incident.state {
        State::Open => "has spent",
        State::Closed => "spent",
        State::Abandoned => "had spent",
    };
    format!("{who} {verb} {time} {what}")
}

/// The sentence, with the severity, whether it is still running, and the culprit.
pub fn headline(incident: &Incident) -> String {
    let state = match incident.state {
        State::Open => "still running",
        State::Closed => "ended",
        State::Abandoned => "still running when kspan stopped",
    };
    let severity = if incident.severity == Severity::Lockup { "LOCKUP" } else { "slow" };
    let repeats = match incident.repeats {
        0 => String::new(),
        more => format!(" (and {more} more folded into this one)"),
    };
    format!(
        "{severity}: {}; {state}; culprit {}{repeats}",
        sentence(incident),
        incident.culprit_label()
    )
}

/// The parts of the wall time that are not zero, each with its name.
pub fn wall_parts(incident: &Incident) -> Vec<(&'static str, u64)> {
    let storm = incident.trigger == Trigger::IrqStorm;
    let parts = [
        (if storm { "in interrupts" } else { "on CPU" }, incident.total_kernel_ns),
        ("waiting for a CPU", incident.runqueue_ns),
        ("asleep", incident.sleep_ns),
        (if storm { "left for tasks" } else { "interrupted" }, incident.interrupted_ns),
        ("stolen by the hypervisor", incident.stolen_ns),
    ];
    parts.into_iter().filter(|(_, ns)| *ns > 0).collect()
}

/// What the incident means and what to do about it, a sentence at a time.
pub fn advice(incident: &Incident) -> Vec<String> {
    let mut advice = Vec::new();
    let limit = readable(incident.limit_ns);
    match incident.trigger {
        Trigger::NoTicks => {
            advice.push("Either the kernel ran with interrupts off, or the host paused this virtual CPU.".to_owned());
            advice.push(match (incident.all_cpus_stalled, incident.kind) {
                (true, _) => "Every CPU stalled together, which points to the host: look for a migration or a snapshot.",
                (false, Kind::Hardirq) => "If it recurs with this handler, suspect its driver; if not, the host.",
                (false, _) => "If it recurs with this stack, suspect the code just before it; if not, the host.",
            }.to_owned());
        }
        Trigger::IrqStorm => advice.push(format!(
            "Tasks on CPU {} get almost no time. Find the source in /proc/interrupts and /proc/softirqs, then spread or slow it.",
            incident.cpu
        )),
        Trigger::TotalTime => advice.push(format!("It sleeps often enough, but has used over {limit} of CPU. Check whether it is making progress.")),
        Trigger::Function => advice.push(format!(
            "The call's limit is {limit}. `kspan graph {}` shows which of its callees takes the time.",
            incident.id
        )),
        Trigger::KernelTime if incident.severity == Severity::Lockup => {
            advice.push(if incident.longest_unpreempted_ns >= incident.limit_ns {
                "Nothing else has run on its CPU for that long; see whether dmesg has a soft lockup too."
            } else {
                "It is being preempted, so the kernel's own soft lockup detector stays silent."
            }.to_owned());
            advice.push("If the work is not simply huge, this is a kernel bug: send the stack to your kernel's vendor.".to_owned());
        }
        Trigger::KernelTime => {
            advice.push(match incident.kind {
                Kind::Syscall | Kind::Return => format!("To stay under {limit}, have the process ask for less at a time."),
                Kind::Fault => "A fault this long usually clears a huge page or reclaims memory; check memory pressure.".to_owned(),
                Kind::Hardirq | Kind::Softirq => "No task can run on that CPU meanwhile; look at what feeds the culprit.".to_owned(),
                Kind::Work | Kind::Kthread => "The stack shows which subsystem is busy; look for the workload that drives it.".to_owned(),
            });
            advice.push(format!(
                "If this is normal here, add a [[rule]] with kind = \"{}\", name = {:?} and a higher max_kernel_time.",
                incident.kind.label(),
                incident.name
            ));
        }
    }
    if incident
        .stacks
        .first()
        .is_some_and(|stack| stack.frames.iter().all(|frame| &**frame == UNRESOLVED))
    {
        advice.push("The kernel's symbols are hidden; `kspan check` says why.".to_owned());
    }
    advice
}

/// Everything below the headline.
struct Details<'a>(pub &'a Incident);

impl Display for Details<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let incident = self.0;
        let mut row = |label: &str, text: &dyn Display| writeln!(out, "  {label:<8}{text}");
        let parts: Vec<_> = wall_parts(incident)
            .iter()
            .map(|(name, ns)| format!("{} {name}", readable(*ns)))
            .collect();
        row("wall", &format!("{} = {}", readable(incident.wall_ns), parts.join(" + ")))?;
        if !matches!(incident.trigger, Trigger::IrqStorm | Trigger::Function)
            && incident.kind != Kind::Hardirq
        {
            let unpreempted = readable(incident.longest_unpreempted_ns);
            row(
                "",
                &format!(
                    "preemptions: {}; longest run without one: {unpreempted}",
                    incident.preemptions
                ),
            )?;
        }
        if let Some(stack) = incident.stacks.first() {
            row(
                "stack",
                &match incident.trigger {
                    Trigger::NoTicks => {
                        "where the ticks came back, which need not be the cause:".to_owned()
                    }
                    Trigger::Function => "as the call returned:".to_owned(),
                    _ => format!("{} of {} samples:", stack.samples, incident.samples()),
                },
            )?;
            let culprit =
                stack.frames.iter().position(|frame| Some(&**frame) == incident.culprit.as_deref());
            let shown = MAX_FRAMES.max(culprit.map_or(0, |depth| depth + 1));
            for (depth, frame) in stack.frames.iter().enumerate().take(shown) {
                row(
                    "",
                    &format!(
                        "  {frame}{}",
                        if culprit == Some(depth) { "  <- culprit" } else { "" }
                    ),
                )?;
            }
            if stack.frames.len() > shown {
                row("", &format!("  ... and {} more", stack.frames.len() - shown))?;
            }
        }
        if !incident.user_stack.is_empty() {
            row("user", &incident.user_stack.join(" < "))?;
        }
        if let Some(rule) = &incident.rule {
            row("rule", rule)?;
        }
        for (index, sentence) in advice(incident).iter().enumerate() {
            row(if index == 0 { "next" } else { "" }, sentence)?;
        }
        let cgroup = incident
            .task
            .cgroup
            .as_ref()
            .map(|path| format!(", cgroup {path}"))
            .unwrap_or_default();
        let started =
            humantime::format_rfc3339_millis(incident.started_at.max(std::time::UNIX_EPOCH));
        row("id", &format!("{}, started {started}, CPU {}{cgroup}", incident.id, incident.cpu))
    }
}

pub fn report(incident: &Incident) -> String {
    format!("{}\n{}", headline(incident), Details(incident))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_leads_with_one_line_and_marks_the_culprit() {
        let expected = "\
slow: postgres (pid 812) spent 412 ms in syscall munmap; ended; culprit unmap_vmas
  wall    1.21 s = 412 ms on CPU + 790 ms waiting for a CPU + 3.00 ms interrupted
          preemptions: 97; longest run without one: 8.00 ms
  stack   11 of 16 samples:
            zap_pte_range
            unmap_vmas  <- culprit
            __x64_sys_munmap
            do_syscall_64
  user    munmap < dsm_detach
  next    To stay under 100 ms, have the process ask for less at a time.
";
        let report = report(&Incident::example());
        assert!(report.starts_with(expected), "{report}");
    }

    #[test]
    fn no_ticks_names_both_causes() {
        let report =
            report(&Incident { trigger: Trigger::NoTicks, culprit: None, ..Incident::example() });
        assert!(report.contains("interrupts off") && report.contains("host paused"), "{report}");
    }
}
