//! `--syscalls on-demand` on a kernel that preempts, and whose BTF hooks drop events.

use kspan_tests::*;

const MODE: &str = "--syscalls=on-demand";

#[test]
fn a_stall_among_storms_of_identical_calls_is_the_only_incident() {
    Stall::load_module();
    let pauses = PauseDetector::start();
    let mut kspan = Daemon::run(&[MODE, "--max-kernel-time=400ms", "--lockup-time=1s"]);
    let _storms = [(); 3].map(|()| Running::workload("alike 600000 64"));
    let probes = || kspan.metrics().sum("kspan_syscall_probes_total", &[]);
    wait_for("the storms to be suspected", || (probes() >= 8.0).then_some(()));
    let stall = Stall::start("syscall", 0);
    let lockup = kspan.await_record(&[("severity", "lockup")]);
    lockup.assert_is(&[("name", "write"), ("culprit", "kspan_stall_spin [kspan_stall]")]);
    drop(stall);
    kspan.await_record(&[("id", lockup.text("id")), ("state", "closed")]);
    assert_no_alarm(&pauses.unexplained(kspan.stop()), |record| {
        record.text("id") != lockup.text("id")
    });
}

#[test]
fn a_stall_with_interrupts_off_is_reported_afterwards() {
    Stall::load_module();
    let kspan = Daemon::trace(&[MODE, "--max-kernel-time=700ms", "--comm=ks-stall"]);
    let true_ns = Stall::start("irqs_off", 1500).finish();
    let incident = kspan.await_record(&[("trigger", "no_ticks"), ("name", "write")]);
    incident.assert_frame("kspan_stall_irqs_off");
    assert_within(10.0, incident.number("kernel_ns"), true_ns, "irqs_off");
}
