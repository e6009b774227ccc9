//! Rules in `conf.d`: trying them against the store, putting them in force, and counting their effect.

use std::fs;

use kspan_tests::*;
use tempfile::TempDir;

#[test]
fn the_starter_rules_suppress_what_trying_them_says_they_would() {
    const REASON: &str = "a process frees a large mapping";
    let folder = TempDir::new().unwrap();
    let config = folder.path().join("kspan.toml");
    fs::write(&config, "max_kernel_time = '10ms'\ncomm = 'ks-munmap'").unwrap();
    let mut daemon = Daemon::run(&[&format!("--config={}", config.display())]);
    perform("munmap 1024");
    let incident = daemon.await_record(&[("name", "munmap"), ("state", "closed")]);
    wait_for("the store", || {
        stored(&daemon.state_dir(), &["--name=munmap", "--state=closed"]).pop()
    });

    fs::create_dir(folder.path().join("conf.d")).unwrap();
    let starter = include_str!("../../../deploy/rules/starter.toml");
    fs::write(folder.path().join("conf.d/starter.toml"), starter).unwrap();
    let mut try_rules = kspan(&["incidents", "try-rules", "--name=munmap", "--state-dir"]);
    let table = succeed(try_rules.arg(daemon.state_dir()).arg(&config));
    let row = table.lines().find(|row| row.ends_with(REASON)).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace().take(4)), ["1", "1", "0", "0"], "{table}");
    assert!(row.contains(incident.text("id")), "{table}");

    daemon.process.signal(libc::SIGHUP);
    daemon.await_log("reloaded");
    let pid = perform("munmap 1024").number("pid");
    wait_for("the span to be counted", || {
        let metrics = daemon.metrics();
        metrics
            .series("kspan_rule_suppressed_total", &[REASON])
            .pop()
            .filter(|(_, count)| *count == 1.0)
            .map(drop)
    });
    assert_no_alarm(&daemon.stop(), |record| {
        record.is(&[("name", "munmap")]) && record.number("pid") == pid
    });
}
