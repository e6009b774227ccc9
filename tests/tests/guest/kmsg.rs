//! `--kmsg`, which writes to the kernel's log and so runs only in a guest.

use kspan_tests::*;

#[test]
fn a_lockup_gets_one_line_in_the_kernels_words_that_its_name_cannot_change() {
    let mut kspan = Daemon::run(&["--kmsg", "--lockup-time=2s", "--comm=ks*"]);
    let mut log = KernelLog::from_now();
    let mut stall = workload("urandom 6000 --cpu 1 --name");
    let pid = Record::parse(&succeed(stall.arg("ks]\n<0>BUG: x"))).number("pid");
    let record = kspan.await_record(&[("severity", "lockup"), ("state", "closed")]);
    kspan.stop();
    let text = log.text();
    let lines: Vec<_> = text.lines().filter(|line| line.contains("BUG")).collect();
    let [line] = lines[..] else { panic!("{text}") };
    assert!(line.starts_with("<2> kspan: watchdog: BUG: soft lockup - CPU#1 stuck for "), "{line}");
    assert!(line.ends_with(&format!("s! [ks__x0a_0_BUG__x:{pid}]")), "{line}");
    assert!(text.contains(&format!("kspan incidents show {}", record.text("id"))), "{text}");
}
