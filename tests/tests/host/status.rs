//! `kspan status`, called as node-problem-detector's plugin file says.

use kspan_tests::*;
use serde_json::Value;

#[test]
fn the_plugin_tells_a_lockup_from_health_and_both_from_a_daemon_that_is_down() {
    let plugin = include_str!("../../../deploy/node-problem-detector/kspan.json");
    let plugin: Value = serde_json::from_str(plugin).unwrap();
    let rule = &plugin["rules"][0];
    // node-problem-detector refuses a permanent rule whose condition has no default.
    assert_eq!(rule["condition"], plugin["conditions"][0]["type"]);
    let arguments: Vec<String> = serde_json::from_value(rule["args"].clone()).unwrap();
    let room = plugin["pluginConfig"]["max_output_length"].as_u64().unwrap() as usize;

    let mut daemon = Daemon::run(&["--comm=ks-st*", "--lockup-time=1s"]);
    let state_dir = daemon.state_dir();
    let await_status = |status: i32| {
        let ask = || finish(kspan(&[]).args(&arguments).arg("--state-dir").arg(&state_dir));
        let answer = wait_for("the status", || Some(ask()).filter(|it| it.status == status));
        assert!(answer.stdout.lines().count() == 1 && answer.stdout.len() <= room, "{answer:?}");
        answer.stdout
    };
    assert!(await_status(0).starts_with("ok: no lockup"));

    let stall = Running::spawn(workload("urandom 60000 --name").arg("ks-st\nok: fine"));
    let line = await_status(1);
    let lockup = daemon.await_record(&[("severity", "lockup")]);
    assert!(
        line.starts_with(r"LOCKUP: ks-st\x0aok: fine") && line.contains(lockup.text("id")),
        "{line}"
    );
    drop(stall);
    await_status(0);

    daemon.stop();
    assert!(await_status(2).starts_with("unknown: no kspan is running"));
}
