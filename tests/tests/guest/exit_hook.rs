//! The light mode on a kernel that has no number to tell one syscall from the next. There, a hook on
//! syscall exits must confirm each suspect.

use kspan_tests::*;

const MODE: &str = "--mode=light";

fn probes(kspan: &Daemon) -> f64 {
    kspan.metrics().sum("kspan_syscall_probes_total", &[])
}

#[test]
fn a_stall_among_storms_of_identical_calls_is_the_only_incident() {
    Stall::load_module();
    let pauses = PauseDetector::start();
    let mut kspan = Daemon::run(&[MODE, "--max-kernel-time=400ms", "--lockup-time=1s"]);
    kspan.await_log("randomize_kstack_offset=on");
    let _storms = [(); 3].map(|()| Running::workload("alike 600000 64"));
    wait_for("the storms to be suspected", || (probes(&kspan) >= 8.0).then_some(()));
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
fn the_time_for_which_rcu_keeps_the_hook_off_is_counted() {
    Stall::load_module();
    let kspan = Daemon::run(&[MODE, "--comm=ks-alike"]);
    let blind_seconds = || kspan.metrics().sum("kspan_blind_seconds_total", &[]);
    assert_eq!(blind_seconds(), 0.0);
    let stall = Stall::start("rcu", 0);
    // The storm has the hook attached and taken off in turn, until that must wait for the stall.
    let _storm = Running::workload("alike 600000 1024 --cpu 0");
    wait_for("the blindness to be counted", || (blind_seconds() > 1.0).then_some(()));
    let before = probes(&kspan);
    drop(stall);
    wait_for("the hook to work again", || (probes(&kspan) > before + 2.0).then_some(()));
}
