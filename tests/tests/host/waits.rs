//! A task that waits is a victim, and the report names its cause.

use kspan_tests::*;

#[test]
fn a_preempted_holder_of_a_file_is_named_with_its_victims() {
    assert_preempted_holder_is_named(256);
}

#[test]
fn a_monitor_that_holds_a_memory_map_lists_the_process_that_it_hurt() {
    assert_monitor_has_its_victim(256, "20ms");
}

#[test]
fn a_bystander_that_spins_on_a_folder_is_not_blamed() {
    // The checkout is on a disk, which /tmp need not be.
    let folder = tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    assert_bystander_is_not_blamed(folder.path().to_str().unwrap(), 4_000_000, "10ms");
}

#[test]
fn waits_for_a_child_a_signal_or_a_disk_block_nobody() {
    let limits = ["--max-block-time=200ms", "--lockup-time=1s"];
    let mut kspan = Daemon::trace(&[limits[0], limits[1], "--comm=ks-*", "--comm=kworker*"]);
    let stopped = Running::workload("sleep 100000");
    stopped.signal(libc::SIGSTOP);
    perform("vfork 2500");
    let records = kspan.stop();
    assert_no_alarm(&records, |record| record.is(&[("trigger", "blocked")]));

    let mut kspan = Daemon::trace(&["--comm=dd", "--comm=sync"]);
    let folder = tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    succeed(shell("dd if=/dev/zero of=large bs=1M count=512; sync -f large").current_dir(&folder));
    assert_no_alarm(&kspan.stop(), |record| record.is(&[("trigger", "blocked")]));
}

#[test]
fn a_recording_finds_the_preempted_holder() {
    let workload = variable("KSPAN_WORKLOAD");
    let arguments = ["record", "--", &workload, "preempted-holder", "256", "2500"];
    let profile =
        finish(&mut kspan(&arguments)).stderr.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(profile.contains("ks-holder is kept off its CPU while it holds a lock"), "{profile}");
    assert!(profile.contains("ks-victim") && profile.contains("ks-busy"), "{profile}");
}

#[test]
fn a_wait_that_ends_with_the_traced_command_is_closed_and_not_abandoned() {
    let workload = variable("KSPAN_WORKLOAD");
    let arguments =
        ["trace", "--comm=ks-victim", "--", &workload, "preempted-holder", "256", "2500"];
    let report = finish(&mut kspan(&arguments)).stderr;
    let last = report.lines().rfind(|line| line.contains("blocked 4 tasks")).unwrap();
    assert!(last.contains("; ended; "), "{report}");
}
