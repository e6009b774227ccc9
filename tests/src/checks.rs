//! Checks that hold on this machine's kernel and in guests alike.

use crate::{Daemon, Record, Running, assert_within, perform, wait_for};

/// Checks that there is no record of interest, whatever its trigger.
///
/// A test machine's host can pause it at any moment, and `no_ticks` is the right report of that.
/// So if such a record could be of interest, first take those out with a [`crate::PauseDetector`].
#[track_caller]
pub fn assert_no_alarm(records: &[Record], of_interest: impl Fn(&Record) -> bool) {
    let alarms: Vec<_> = records.iter().filter(|record| of_interest(record)).collect();
    assert!(alarms.is_empty(), "{alarms:#?}");
}

/// Compares the waits and the faults of `ks-naps` with its schedstat and its `getrusage`. Returns
/// the metrics, and what it measured of itself.
pub fn assert_waits_agree() -> (crate::Metrics, Record) {
    let kspan = Daemon::run(&[]);
    let _rivals = [(); 2].map(|()| Running::workload("spin 100000 --cpu 0"));
    let truth = perform("naps 5000 --cpu 0");
    let switches = truth.number("sleeps") + truth.number("involuntary");
    let own = [r#"comm="ks-naps""#];

    // The tables are read in rounds, so a process that starts now shows only in a round after all of this.
    let _later = Running::workload("naps 100000 --name ks-later");
    let has_later = |metrics: &crate::Metrics| metrics.0.contains(r#"comm="ks-later""#);
    let metrics = wait_for("the next round", || Some(kspan.metrics()).filter(has_later));
    let wait_ns = metrics.sum("kspan_comm_runqueue_wait_seconds_total", &own) * 1e9;
    assert_within(5.0, wait_ns, truth.number("wait_ns"), "run-queue wait");
    assert_within(1.0, metrics.sum("kspan_comm_runqueue_waits_total", &own), switches, "switches");
    assert_within(
        1.0,
        metrics.sum("kspan_comm_page_faults_total", &own),
        truth.number("faults"),
        "faults",
    );
    (metrics, truth)
}

/// The same, and its preemptions and the machine's totals too.
pub fn assert_scheduler_metrics_agree() {
    let (metrics, truth) = assert_waits_agree();
    let own = [r#"comm="ks-naps""#];
    let switches = truth.number("sleeps") + truth.number("involuntary");
    let wait_seconds = metrics.sum("kspan_comm_runqueue_wait_seconds_total", &own);
    let preemptions = metrics.sum("kspan_comm_preemptions_total", &own);
    assert!(
        (preemptions - truth.number("involuntary")).abs() <= switches / 100.0,
        "{preemptions} against {truth:?}"
    );

    let at_least = |name, labels: &[&str], least: f64| {
        assert!(metrics.sum(name, labels) >= least, "{name} {labels:?}")
    };
    at_least("kspan_runqueue_latency_seconds_sum", &[r#"class="user""#], wait_seconds);
    at_least("kspan_context_switches_total", &[r#"reason="sleep""#], truth.number("sleeps"));
    at_least("kspan_context_switches_total", &[r#"reason="preempted""#], preemptions);
    at_least("kspan_preemptions_total", &[r#"context="user""#], 1.0);
    assert_eq!(metrics.sum("kspan_comm_preemptions_total", &[own[0], r#"context="unknown""#]), 0.0);
}

/// Runs a workload that floods the label `by`, and checks the caps on series and on memory. The
/// busiest process starts in the flood; `place` can put it where it gets the label `busiest`.
pub fn assert_flood_is_capped(
    by: &str,
    flood: &str,
    busiest: &str,
    place: impl Fn(Running) -> Running,
) {
    let kspan = Daemon::run(if by == "cgroup" { &["--cgroup-metrics"] } else { &[] });
    let resident_kib = || crate::stress::memory_bytes(&kspan.process, "RssAnon") / 1024;
    let waits = format!("kspan_{by}_runqueue_waits_total");
    wait_for("the first round", || (kspan.metrics().series(&waits, &[]).len() > 1).then_some(()));
    // The first report makes the daemon touch memory that it then keeps.
    perform("urandom 400");
    kspan.await_record(&[("comm", "ks-urandom"), ("state", "closed")]);
    let before_kib = resident_kib();
    let count: f64 = flood.rsplit_once(' ').unwrap().1.parse().unwrap();
    let mut flood = Running::workload(flood);
    let _busiest = place(Running::workload("naps 1000000 --name ks-busiest"));

    let mut last = std::collections::HashMap::new();
    let mut scrape = || {
        let metrics = kspan.metrics();
        let now: std::collections::HashMap<_, _> = metrics
            .series(&waits, &[])
            .into_iter()
            .map(|(series, value)| (series.to_owned(), value))
            .collect();
        assert!(
            now.len() <= 33 && metrics.series_count() < 2000,
            "{} series",
            metrics.series_count()
        );
        for (series, value) in &now {
            assert!(
                last.get(series).is_none_or(|before| value >= before),
                "{series} ran backwards"
            );
        }
        last = now;
        metrics
    };
    while flood.0.try_wait().unwrap().is_none() {
        scrape();
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    flood.result();
    let is_counted = |metrics: &crate::Metrics| {
        metrics.sum(&waits, &[r#"="other""#]) >= 0.9 * count
            && !metrics.series(&waits, &[&format!(r#"="{busiest}""#)]).is_empty()
    };
    wait_for("the flood under `other`, and the busiest by name", || {
        Some(scrape()).filter(is_counted)
    });
    let grown_kib = resident_kib().saturating_sub(before_kib);
    assert!(grown_kib < 4096, "the daemon grew by {grown_kib} KiB");
}
