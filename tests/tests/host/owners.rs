//! Where an incident happened. A guest tests the names that need a cgroup to be made.

use std::fs;
use std::process::Command;

use kspan_tests::*;

#[test]
fn a_record_names_its_host_its_boot_and_its_program_even_a_deleted_one() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().canonicalize().unwrap().join("odd\nname");
    fs::copy(variable("KSPAN_WORKLOAD"), &program).unwrap();
    let kspan = Daemon::trace(&["--comm=ks-deleted", "--lockup-time=1s"]);
    // The shell deletes the file, and then runs the program through a descriptor that it has kept.
    let script = r#"exec 3<"$0"; rm "$0"; exec /proc/self/fd/3 urandom 60000 --name ks-deleted"#;
    let _stall = Running::spawn(shell(script).arg(&program));
    // A look-up that is late for the first record serves this one.
    let record = kspan.await_record(&[("name", "readv"), ("severity", "lockup")]);
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    record.assert_is(&[
        ("host", succeed(Command::new("uname").arg("-n")).trim()),
        ("boot_id", &boot_id.trim().replace('-', "")),
        ("exe", &program.to_str().unwrap().replace('\n', r"\x0a")),
    ]);
}

#[test]
fn check_says_when_a_filter_on_pods_has_no_names_and_sees_them_come() {
    let state = tempfile::tempdir().unwrap();
    let state = state.path().to_str().unwrap();
    let run = format!("run --web.listen-address=127.0.0.1:0 --state-dir={state} --pod='web-*'");
    let daemon = Daemon::start(&mut kspan_after("mount -t tmpfs none /var/log", &run));
    let is_degraded = || succeed(&mut kspan(&["top", "--state-dir", state])).contains("pod names");
    wait_for("the warning", || is_degraded().then_some(()));
    let pod = "pods/shop_web-0_3f2a9c1e-0a1b-4c5d-8e9f-001122334455";
    fs::create_dir_all(format!("/proc/{}/root/var/log/{pod}", daemon.process.0.id())).unwrap();
    wait_for("the pod's name", || (!is_degraded()).then_some(()));

    let mounts = format!("mount -t tmpfs none /var/log; mkdir -p /var/log/{pod}");
    let report = succeed(&mut kspan_after(&mounts, "check"));
    assert!(report.contains("1 from /var/log/pods"), "{report}");
}
