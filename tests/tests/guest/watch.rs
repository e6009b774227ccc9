//! `--watch`: a limit for one function.

use kspan_tests::*;

const CALL: [(&str, &str); 1] = [("trigger", "function")];
/// So that only the watched function is reported.
const QUIET: &str = "--max-kernel-time=60s";

fn calls(kspan: &Daemon, function: &str) -> f64 {
    kspan.metrics().sum("kspan_function_seconds_count", &[&format!(r#"function="{function}""#)])
}

#[test]
fn it_fires_above_its_limit_and_not_below() {
    Stall::load_module();
    let mut kspan = Daemon::run(&[QUIET, "--watch=kspan_stall_recurse=700ms"]);
    Stall::start("recurse", 20).finish();
    let true_ns = Stall::start("recurse", 1500).finish();
    let incident = kspan.await_record(&CALL);
    let culprit = "kspan_stall_recurse [kspan_stall]";
    incident.assert_is(&[("state", "closed"), ("name", "write"), ("culprit", culprit)]);
    incident.assert_frame("vfs_write");
    let frames: Vec<_> = incident.frames().take(2).collect();
    assert!(frames[0] == culprit && frames[1].starts_with("run_recurse"), "{incident:?}");
    assert_within(5.0, incident.number("wall_ns"), true_ns, "the call");
    // Each stall was three calls deep.
    assert_eq!(calls(&kspan, "kspan_stall_recurse"), 2.0);
    assert_eq!(kspan.stop().len(), 1);
}

#[test]
fn time_asleep_or_waiting_for_a_cpu_is_not_the_functions() {
    Stall::load_module();
    let watches = ["--watch=kspan_stall_schedule=1ms", "--watch=hrtimer_nanosleep=400ms"];
    let mut kspan = Daemon::run(&[QUIET, watches[0], watches[1]]);
    perform("sleep 1200");
    let _rivals = [(); 2].map(|()| Running::workload(&format!("spin 100000 --cpu {}", Stall::CPU)));
    let true_ns = Stall::start("schedule", 2000).finish();
    let incident = kspan.await_record(&CALL);
    incident.assert_is(&[("kind", "kthread"), ("name", "kspan_stall")]);
    assert_within(5.0, incident.number("wall_ns"), true_ns, "the call");
    assert!(incident.number("kernel_ns") < true_ns / 2.0, "{incident:?}");
    assert!(incident.number("runqueue_ns") > true_ns / 2.0, "{incident:?}");
    assert!(calls(&kspan, "hrtimer_nanosleep") >= 1.0);
    assert_eq!(kspan.stop().len(), 1);
}

#[test]
fn a_call_in_an_interrupt_is_timed_and_not_charged_to_the_call_below() {
    Stall::load_module();
    let watches = ["--watch=kspan_stall_hardirq=300ms", "--watch=kspan_stall_nested_hardirq=500ms"];
    let mut kspan = Daemon::trace(&[QUIET, watches[0], watches[1]]);
    let true_ns = Stall::start("nested_hardirq", 1000).finish();
    let incident = kspan.await_record(&CALL);
    incident.assert_is(&[("kind", "hardirq"), ("culprit", "kspan_stall_hardirq [kspan_stall]")]);
    assert_within(5.0, incident.number("kernel_ns"), true_ns, "the call");
    assert_eq!(kspan.stop().len(), 1);
}

#[test]
fn a_flood_of_calls_past_a_microsecond_limit_is_counted_in_full() {
    let getppid = match std::env::consts::ARCH {
        "x86_64" => "__x64_sys_getppid",
        "aarch64" => "__arm64_sys_getppid",
        "s390x" => "__s390x_sys_getppid",
        _ => "sys_getppid",
    };
    let kspan = Daemon::run(&[QUIET, &format!("--watch={getppid}=1ns")]);
    let made = perform("syscalls 1000").number("calls");
    kspan.await_record(&CALL).assert_is(&[("name", "getppid"), ("comm", "ks-syscalls")]);
    let metrics = kspan.metrics();
    assert_within(1.0, metrics.sum("kspan_function_over_limit_total", &[]), made, "calls");
    assert_eq!(metrics.sum("kspan_lost_events_total", &[r#"reason="ring_full""#]), 0.0);
}

#[test]
fn a_function_that_cannot_be_watched_gets_the_reason_and_near_matches() {
    for (function, words) in [
        ("vfs_raed", ["unknown", "vfs_read"]),
        ("list_empty", ["inlined", "caller"]),
        ("ktime_get_mono_fast_ns", ["notrace", "ktime_get_"]),
    ] {
        assert_refused(&mut kspan(&["trace", &format!("--watch={function}=1ms")]), 1, &words);
    }
}

#[test]
fn one_from_the_file_that_cannot_be_watched_leaves_the_rest_running() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "watch = ['vfs_raed=1ms', 'vfs_read=1h']").unwrap();
    let kspan = Daemon::run(&[QUIET, "--comm=dd", "--config", file.path().to_str().unwrap()]);
    kspan.await_log("cannot watch vfs_raed");
    assert_eq!(kspan.metrics().sum("kspan_hook_attached", &[r#"hook="watch""#]), 0.0);
    std::fs::write(&file, "watch = 'vfs_read=1ms'").unwrap();
    kspan.process.signal(libc::SIGHUP);
    kspan.await_log("reloaded");
    let _reader = Running::spawn(&mut shell("exec dd if=/dev/urandom of=/dev/null bs=4M"));
    kspan.await_record(&[CALL[0], ("comm", "dd"), ("culprit", "vfs_read")]);
}
