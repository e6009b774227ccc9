//! Incidents in the journal.

use kspan_tests::{KernelLog, Record, Running, shell, wait_for};

use crate::unit::{Unit, run};

/// Ends a stall once its user stack has been looked up, and returns its last entry.
#[track_caller]
fn finish_with_symbols(unit: &Unit, stall: Running, name: &str) -> Record {
    let id = format!("KSPAN_ID={}", unit.await_stall(name).text("KSPAN_ID"));
    let threads = format!("ps -L -o comm= -p {}", unit.pid());
    wait_for("the look-up", || (!run(&threads).contains("kspan-user-syms")).then_some(()));
    drop(stall);
    let closed = unit.await_entry(&[&id, "KSPAN_STATE=closed"]);
    let message = closed.text("MESSAGE");
    assert!(message.contains("get_random_bytes_user"), "no kernel symbols in {message}");
    assert!(message.contains("workload::endless::read_random"), "no user symbols in {message}");
    closed
}

#[test]
fn a_stall_is_one_entry_for_each_record_with_symbols_and_fields() {
    let unit = Unit::running();
    let stall = Running::workload("endless --name ks-fields");
    let pid = stall.0.id().to_string();
    let closed = finish_with_symbols(&unit, stall, "ks-fields");
    let entries = unit.entries(&[&format!("KSPAN_ID={}", closed.text("KSPAN_ID"))]);
    let mut steps: Vec<_> = entries
        .iter()
        .map(|entry| [entry.text("KSPAN_STATE"), entry.text("KSPAN_SEVERITY")])
        .collect();
    // On a very slow machine the stall lasts long enough to be announced again, as a lockup.
    steps.retain(|step| *step != ["open", "lockup"]);
    assert_eq!(steps, [["open", "slow"], ["closed", closed.text("KSPAN_SEVERITY")]]);
    entries[0].assert_is(&[
        ("PRIORITY", "4"),
        ("SYSLOG_IDENTIFIER", "kspan"),
        ("KSPAN_KIND", "syscall"),
        ("KSPAN_TRIGGER", "kernel_time"),
        ("KSPAN_PID", &pid),
        ("KSPAN_ESTIMATED", "true"),
        ("KSPAN_PREEMPT_MODEL", "lazy"),
        ("KSPAN_CGROUP", "/system.slice/guest-session.service"),
    ]);
    assert!(closed.text("KSPAN_KERNEL_NS").parse::<u64>().unwrap() >= 100_000_000);
    assert!(closed.text("MESSAGE").contains(closed.text("KSPAN_CULPRIT")));
}

#[test]
fn another_users_program_in_a_private_home_has_symbols() {
    let unit = Unit::running();
    run(r#"install --directory --owner=4242 --mode=700 /home/other
        install --owner=4242 --mode=700 "$KSPAN_WORKLOAD" /home/other/program"#);
    let stall = Running::spawn(&mut shell(
        "exec setpriv --reuid=4242 --regid=4242 --clear-groups \
         /home/other/program endless --name ks-other",
    ));
    finish_with_symbols(&unit, stall, "ks-other");
}

#[test]
fn a_lockup_is_critical_while_it_runs_and_an_error_once_it_has_ended() {
    let unit = Unit::running();
    assert!(unit.reload_with("lockup_time = '300ms'\ncomm = 'ks-lockup'"));
    unit.await_message("reloaded");
    let lockup =
        |state| unit.await_entry(&["KSPAN_COMM=ks-lockup", "KSPAN_SEVERITY=lockup", state]);
    let stall = Running::workload("endless --name ks-lockup");
    lockup("KSPAN_STATE=open").assert_is(&[("PRIORITY", "2")]);
    drop(stall);
    lockup("KSPAN_STATE=closed").assert_is(&[("PRIORITY", "3")]);
}

#[test]
fn with_its_drop_in_the_service_writes_a_lockup_to_the_kernels_log() {
    const DROP_IN: &str = "/etc/systemd/system/kspan.service.d/kmsg.conf";
    let unit = Unit::running();
    let mut log = KernelLog::from_now();
    assert!(unit.reload_with("kmsg = true\nlockup_time = '2s'\ncomm = 'ks-endless'"));
    let restart = "systemctl daemon-reload; systemctl restart kspan";
    run(&format!("install -D -m 644 /usr/share/kspan/systemd/kmsg.conf {DROP_IN}; {restart}"));
    let stall = Running::workload("endless");
    wait_for("the line", || log.text().find("kspan: watchdog: BUG: soft lockup"));
    drop(stall);
    drop(unit);
    run(&format!("rm {DROP_IN}; {restart}"));
}
