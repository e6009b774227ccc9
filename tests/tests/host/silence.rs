//! What is no incident raises none.

use kspan_tests::*;

#[test]
fn sleeping_spinning_and_storms_of_short_kernel_entries_raise_nothing() {
    let pauses = PauseDetector::start();
    let mut kspan = Daemon::trace(&["--comm=ks-quiet", "--comm=ks-urandom"]);
    for name in ["sleep", "spin", "syscalls", "faults", "bad-faults", "yields", "seccomp"] {
        let both =
            [(); 2].map(|()| Running::workload(&format!("{name} 1200 --name ks-quiet --cpu 0")));
        let alone = Running::workload(&format!("{name} 1200 --name ks-quiet"));
        both.into_iter().chain([alone]).for_each(|workload| drop(workload.result()));
    }
    // The same watchdog does see a real one.
    perform("urandom 300");
    kspan.await_record(&[("comm", "ks-urandom")]);
    assert_no_alarm(&pauses.unexplained(kspan.stop()), |record| record.is(&[("comm", "ks-quiet")]));
}
