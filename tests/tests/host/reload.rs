//! The configuration file, and SIGHUP.

use kspan_tests::*;

const LIMIT: [&str; 1] = [r#"limit="max_kernel_time""#];

#[test]
fn a_reload_changes_limits_and_rules_and_a_bad_file_changes_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let save = |text: &str| {
        std::fs::write(file.path(), format!("\u{feff}comm = 'ks-*'\r\n{text}")).unwrap()
    };
    save("max_kernel_time = '1h'");
    let pauses = PauseDetector::start();
    let mut kspan = Daemon::run(&["--config", file.path().to_str().unwrap()]);
    perform("urandom 300 --name ks-too-short");

    save("max_kernel_time = '50ms'\r\n[[rule]]\r\nprocess = '*-ignored'\r\nignore = true");
    kspan.process.signal(libc::SIGHUP);
    kspan.await_log("reloaded; watching for kernel paths over 50.0 ms");
    perform("urandom 300 --name ks-ignored");

    save("max_kernal_time = '1h'");
    kspan.process.signal(libc::SIGHUP);
    kspan.await_log(
        "line 2: unknown key `max_kernal_time`; the nearest valid key here is `max_kernel_time`",
    );
    let metrics = kspan.metrics();
    assert_eq!(metrics.sum("kspan_limit_seconds", &LIMIT), 0.05);
    assert_eq!(metrics.sum("kspan_config_last_reload_successful", &[]), 0.0);

    perform("urandom 300 --name ks-reported");
    kspan.await_record(&[("comm", "ks-reported"), ("state", "closed")]);
    assert_no_alarm(&pauses.unexplained(kspan.stop()), |record| {
        !record.is(&[("comm", "ks-reported")])
    });
}

#[test]
fn an_incident_stays_open_across_a_reload() {
    let kspan = Daemon::run(&["--comm=ks-urandom"]);
    let stuck = Running::workload("urandom 60000");
    let open = kspan.await_record(&[("state", "open")]);
    kspan.process.signal(libc::SIGHUP);
    kspan.await_log("reloaded");
    drop(stuck);
    assert_eq!(
        kspan.await_record(&[("state", "closed"), ("name", "readv")]).text("id"),
        open.text("id")
    );
}

#[test]
fn the_output_follows_its_path_through_log_rotation() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("incidents");
    let kspan = Daemon::run(&["--comm=ks-rotated*", "--output", path.to_str().unwrap()]);
    let await_output = |name: &str| {
        perform(&format!("urandom 300 --name {name}"));
        let has_name = |text: &String| text.contains(name) && text.contains(r#""closed""#);
        wait_for(name, || std::fs::read_to_string(&path).ok().filter(has_name))
    };
    await_output("ks-rotated-1");

    std::fs::rename(&path, folder.path().join("incidents.1")).unwrap();
    kspan.process.signal(libc::SIGHUP);
    wait_for("a new file", || path.exists().then_some(()));
    assert!(!await_output("ks-rotated-2").contains("ks-rotated-1"));

    // Nobody has to send a signal.
    std::fs::remove_file(&path).unwrap();
    await_output("ks-rotated-3");
}
