//! `--syscalls on-demand`: samples find the long calls, whichever proof this kernel offers.

use std::time::Instant;

use kspan_tests::*;

const MODE: &str = "--syscalls=on-demand";

/// How many BPF links and perf events a process holds.
fn attachments(kspan: &Daemon) -> usize {
    let fds = std::fs::read_dir(format!("/proc/{}/fd", kspan.process.0.id())).unwrap();
    let targets = fds.filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok());
    targets
        .filter(|target| {
            ["link", "perf_event"].iter().any(|kind| target.to_string_lossy().contains(kind))
        })
        .count()
}

#[test]
fn a_long_call_is_reported_live_as_an_estimate_and_leaves_no_hook_attached() {
    let always = attachments(&Daemon::run(&[]));
    let kspan = Daemon::run(&[MODE, "--comm=ks-urandom"]);
    assert_eq!(attachments(&kspan), always - 2);
    let truth = perform("urandom 1000");
    let open = kspan.await_record(&[("state", "open"), ("name", "readv")]);
    open.assert_frame("get_random_bytes_user");
    let closed = kspan.await_record(&[("id", open.text("id")), ("state", "closed")]);
    assert_eq!(closed.0["estimated"], true);
    let measured_ns = closed.number("kernel_ns") + closed.number("interrupted_ns");
    assert_within(10.0, measured_ns, truth.number("cpu_ns"), "estimate");
    wait_for("the hook to come off", || (attachments(&kspan) == always - 2).then_some(()));
    assert_eq!(kspan.metrics().sum("kspan_span_seconds_count", &[r#"kind="syscall""#]), 0.0);
}

#[test]
fn a_storm_of_identical_calls_is_never_reported_and_seldom_hooked() {
    let started = Instant::now();
    let pauses = PauseDetector::start();
    let mut kspan = Daemon::run(&[MODE, "--comm=ks-alike"]);
    perform("alike 3000 1024");
    let probes = kspan.metrics().sum("kspan_syscall_probes_total", &[]);
    assert!(probes <= 1.0 + started.elapsed().as_secs_f64() * 2.5);
    assert_no_alarm(&pauses.unexplained(kspan.stop()), |_| true);
}
