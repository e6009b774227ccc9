//! `kspan incidents summary`, on real stalls and on a large fleet.

use std::io::{BufWriter, Write};
use std::process::Stdio;

use kspan_tests::*;
use serde_json::json;
use tempfile::TempDir;

/// Runs each workload three times under a daemon, and returns the daemon once it has stopped.
fn watch(workloads: &[&str], output: &std::path::Path) -> Daemon {
    let mut daemon = Daemon::run(&["--comm=ks-fleet*", "--max-kernel-time=60ms"]);
    for words in workloads {
        for _ in 0..3 {
            let pid = perform(&format!("{words} --name ks-fleet")).number("pid");
            daemon.await_record_that(words, |record| {
                record.number("pid") == pid && record.is(&[("state", "closed")])
            });
        }
    }
    let lines: String = daemon.stop().iter().map(|record| format!("{}\n", record.0)).collect();
    std::fs::write(output, lines).unwrap();
    daemon
}

#[test]
fn one_extra_stall_is_the_only_new_path_in_a_store_and_in_the_output() {
    let folder = TempDir::new().unwrap();
    let [old_output, new_output] = ["old", "new"].map(|name| folder.path().join(name));
    let old = watch(&["urandom 400"], &old_output);
    let new = watch(&["urandom 400", "getrandom 128"], &new_output);
    for sources in
        [vec![new.state_dir()], vec![new_output.clone()], vec![new.state_dir(), new_output]]
    {
        // The filter leaves out whatever else was slow, such as the exit of a process.
        let mut summary = kspan(&["incidents", "summary", "--name=*r*d*", "--baseline"]);
        summary.arg(old.state_dir()).args(sources);
        let text = succeed(&mut summary);
        assert!(text.contains("\nnew: syscall getrandom in "), "{text}");
        let paths: Vec<_> =
            succeed(summary.arg("--format=json")).lines().map(Record::parse).collect();
        let found = paths.iter().map(|path| (path.text("name"), path.number("count")));
        assert_eq!(Vec::from_iter(found), [("getrandom", 3.0), ("readv", 3.0)], "{text}");
        assert_eq!([paths[0].text("change"), paths[1].text("change")], ["new", "same"], "{text}");
    }
}

#[test]
fn a_million_records_fit_in_200_megabytes() {
    const RECORDS: u32 = 1_000_000;
    const HOSTS: u32 = 5000;
    let template = example_record(json!({ "id": "@id", "host": "@host" }));
    let template = template.to_string();
    let script = r#"ulimit -d 195000; exec "$KSPAN_BIN" incidents summary --format=json -"#;
    let mut summary = Running::spawn(shell(script).stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut input = BufWriter::new(summary.0.stdin.take().unwrap());
    for number in 0..RECORDS {
        let line = template
            .replace("@id", &format!("6a2e0c50-{number:08x}"))
            .replace("@host", &format!("node{}", number % HOSTS));
        writeln!(input, "{line}").unwrap();
    }
    drop(input);
    let path = summary.result();
    assert_eq!([path.number("count"), path.number("hosts")], [RECORDS, HOSTS].map(f64::from));
}

#[test]
fn a_source_that_is_no_source_is_refused_with_the_cause() {
    let folder = TempDir::new().unwrap();
    write_store(&folder.path().join("fleet/db1"), [example_record(json!({}))]);
    std::fs::write(folder.path().join("report"), "slow: one\n  wall: two\n").unwrap();
    for (words, status, cause) in [
        ("fleet", 1, "write fleet/*"),
        ("report", 1, "no incident record"),
        ("--baseline missing fleet/db1", 1, "cannot read missing"),
        ("/dev/zero", 1, "32 MiB"),
        ("/dev/urandom", 1, "cannot read /dev/urandom"),
        ("--baseline - -", 2, "only once"),
        ("--limit 5 fleet/db1", 2, "no pages"),
    ] {
        let mut summary = kspan(&["incidents", "summary"]);
        assert_refused(summary.args(words.split(' ')).current_dir(&folder), status, &[cause]);
    }
}
