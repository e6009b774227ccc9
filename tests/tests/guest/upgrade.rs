//! One set of workloads on an older kernel and then on a newer one, which has one more stall.

use std::path::Path;

use kspan_tests::*;

const COMMON: [(&str, &str); 3] =
    [("urandom 900", "readv"), ("munmap 768", "munmap"), ("hash 64", "sendmsg")];

/// This runs twice, in two guests that share a folder. The first leaves the baseline there.
#[test]
fn the_summary_calls_exactly_the_extra_stall_new() {
    let share = variable("KSPAN_GUEST_SHARE");
    let baseline = Path::new(&share).join("baseline.jsonl");
    let is_upgraded = baseline.exists();
    assert_eq!(is_upgraded, variable("KSPAN_GUEST_KERNEL") == "7.x");
    let mut daemon = Daemon::trace(&["--comm=ks-fleet"]);
    let extra = is_upgraded.then_some("stall hold_mutex 900");
    Stall::load_module();
    for words in COMMON.map(|(words, _)| words).into_iter().chain(extra) {
        for _ in 0..3 {
            perform(&format!("{words} --name ks-fleet"));
        }
    }
    let lines: String = daemon.stop().iter().map(|record| format!("{}\n", record.0)).collect();
    let output =
        if is_upgraded { Path::new(&share).join("upgraded.jsonl") } else { baseline.clone() };
    std::fs::write(&output, lines).unwrap();

    let mut summary = kspan(&["incidents", "summary", "--baseline"]);
    let table = succeed(summary.arg(baseline).arg(output));
    let paths: Vec<_> = succeed(summary.arg("--format=json")).lines().map(Record::parse).collect();
    let new =
        paths.iter().filter(|path| path.text("change") == "new").map(|path| path.text("culprit"));
    let expected = is_upgraded.then_some("kspan_stall_spin [kspan_stall]");
    assert_eq!(Vec::from_iter(new), Vec::from_iter(expected), "{table}");
    for (_, name) in COMMON {
        let of_call: Vec<_> = paths.iter().filter(|path| path.text("name") == name).collect();
        assert!(matches!(of_call[..], [path] if path.text("change") != "gone"), "{name}: {table}");
    }
}
