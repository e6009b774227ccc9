//! Finding one's way among hundreds of incidents, in headless Chromium at a desk and on a phone.

use std::process::Command;

use kspan_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::pages::assert_sound;

const INCIDENTS: u64 = 280;
const CULPRITS: u64 = 8;
const PHONE_WIDTH: u32 = 360;
const PHONE_HEIGHT: u32 = 640;

/// A higher number is newer. The culprits take turns, and the oldest three incidents are special.
fn record(number: u64) -> Value {
    let mut record = example_record(json!({
        "id": format!("id-{number:03}"),
        "started_at": format!("2026-12-25T{:02}:{:02}:00.000Z", number / 60, number % 60),
        "culprit": format!("culprit_{}", number % CULPRITS),
    }));
    match number {
        0 => {
            record["severity"] = "lockup".into();
            record["kernel_ns"] = 21_500_000_000u64.into();
            record["total_kernel_ns"] = 30_000_000_000u64.into();
        }
        // No daemon is writing this record's file any more, so it reads as abandoned.
        1 => record["state"] = "open".into(),
        2 => {
            record["repeats"] = 36.into();
            record["kernel_ns"] = 1_750_000_000.into();
            record["process"] = "nginx".into();
            record["pid"] = 4242.into();
            record["namespace"] = "shop".into();
            record["pod"] = "web-0".into();
        }
        _ => {}
    }
    record
}

struct Site {
    browser: Browser,
    origin: String,
    _daemon: Daemon,
    _folder: TempDir,
}

impl Site {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        write_store(folder.path(), (0..INCIDENTS).map(record));
        let daemon = Daemon::run_in(folder.path(), &["--web.enable-incidents", "--comm=ks-nobody"]);
        let origin = format!("http://{}", daemon.address());
        Self { browser: Browser::start(), origin, _daemon: daemon, _folder: folder }
    }

    fn open(&self, route: &str) -> &Browser {
        self.browser.open(&format!("{}{route}", self.origin));
        &self.browser
    }

    #[track_caller]
    fn text(&self, selector: &str) -> String {
        self.browser.texts(selector).concat()
    }

    /// The ids of the rows that are drawn.
    fn ids(&self) -> Vec<String> {
        let ids = self.browser.each("#stored td.started a", "e.href.split('/').pop()");
        serde_json::from_value(ids.into()).unwrap()
    }
}

#[test]
fn paging_shows_every_incident_once_and_the_culprits_count_all_pages() {
    let site = Site::new();
    let browser = site.open("/incidents");
    assert_sound(browser, &site.origin);
    let mut ids = Vec::new();
    for position in ["1 to 100", "101 to 200", "201 to 280"] {
        if !ids.is_empty() {
            browser.follow("[rel=next]");
        }
        assert_eq!(site.text("#position"), format!("Showing {position} of 280"));
        ids.extend(site.ids());
        let figures = browser.texts("#culprits .figures");
        assert_eq!(figures.len() as u64, CULPRITS);
        assert_eq!(figures[..2], ["35 times, the longest 21.5 s", "71 times, the longest 1.75 s"]);
        assert_eq!(site.text("#culprits li:first-child .lockup"), "1 lockup");
    }
    assert_eq!(ids, Vec::from_iter((0..INCIDENTS).rev().map(|number| format!("id-{number:03}"))));
    assert_eq!(browser.texts("[rel=next]"), [""; 0]);

    browser.follow("#sort");
    assert_eq!(site.ids()[..2], ["id-000", "id-002"]);
    browser.type_into("[name=culprit]", "culprit_2");
    browser.follow("button");
    assert_eq!((site.ids().len(), &*site.ids()[0]), (35, "id-002"));
    browser.follow("#culprits .figures a");
    assert!(site.text("#summary").contains("1.75 s"));
}

#[test]
fn an_incident_that_is_still_running_is_announced_above_the_rest() {
    let daemon = Daemon::run(&["--web.enable-incidents", "--comm=ks-endless"]);
    let _stuck = Running::workload("urandom 60000 --name ks-endless");
    let browser = Browser::start();
    wait_for("the open incident", || {
        browser.open(&format!("http://{}/incidents?sort=longest", daemon.address()));
        (browser.texts("#open td bdi") == ["ks-endless"]).then_some(())
    });
    assert_eq!(browser.texts("#culprits .open"), ["1 open"]);
}

#[test]
fn after_back_the_form_shows_the_filters_that_are_in_force() {
    let site = Site::new();
    let browser = site.open("/incidents?culprit=culprit_2");
    browser.type_into("[name=comm]", "nginx");
    browser.click("#filters summary");
    browser.click("[name=severity] option:nth-child(2)");
    browser.follow("button");
    assert_eq!(site.ids(), ["id-002"]);
    browser.go_back();
    wait_for("the earlier page", || (site.ids().len() == 35).then_some(()));
    let values = browser.each("[name=comm], [name=culprit], [name=severity]", "e.value");
    assert_eq!(values, ["", "culprit_2", ""]);
}

#[test]
fn filters_forgive_how_they_are_typed_and_a_bad_one_spoils_no_other() {
    let site = Site::new();
    for route in [
        "/incidents?comm=nginx+",
        "/incidents?comm=NGINX",
        "/incidents?comm=4242",
        "/incidents?comm=nginx&since=2026-12-25&until=2026-12-25",
        "/incidents?comm=nginx&utm_source=chat",
        "/incidents/?comm=nginx",
    ] {
        assert_sound(site.open(route), &site.origin);
        assert_eq!(
            (site.ids(), site.text(".fault")),
            (vec!["id-002".into()], "".into()),
            "{route}"
        );
    }
    assert_sound(site.open("/incidents/id-002/"), &site.origin);
    assert!(site.text("#summary").starts_with("nginx"));

    let browser = site.open("/incidents?comm=nginx&until=soon&colour=red");
    assert_eq!(site.ids(), ["id-002"]);
    let faults = browser.texts(".fault");
    assert!(faults[0].contains("not a time") && faults[1].contains("colour"), "{faults:?}");
    let marked = browser.each("[aria-invalid]", "e.checkVisibility() && e.value");
    assert_eq!(marked, ["soon"]);
    browser.follow("#in-force a");
    assert_eq!(site.text("#position"), "Showing 1 to 100 of 280");

    site.open("/incidents?since=2026-12-26&until=2026-12-24");
    assert!(site.text(".fault").contains("swap them"));
}

#[test]
fn an_owner_in_the_list_leads_to_its_incidents_and_their_pages_name_it() {
    let site = Site::new();
    let browser = site.open("/incidents?culprit=culprit_2&sort=longest");
    assert_eq!(browser.texts(".owner")[..2], ["pod:shop/web-0", "postgresql.service"]);
    browser.follow(".owner");
    assert_eq!(site.ids(), ["id-002"]);
    browser.follow("td a");
    assert!(browser.texts(".facts dl").contains(&"podweb-0".into()));
}

#[test]
fn a_search_marks_frames_and_outlasts_a_zoom() {
    let site = Site::new();
    let browser = site.open("/incidents/id-005");
    browser.type_into("[name=search]", " SWAP_cache");
    browser.follow("#search button");
    assert_sound(browser, &site.origin);
    assert_eq!(browser.texts(".flame .found text"), ["free_pages_and_swap_cache"]);
    assert_eq!(site.text("#found"), "Found in 5 of 16 samples (31%).");
    for link in [".flame a:nth-of-type(4) rect", "#unzoom"] {
        browser.follow(link);
        assert_eq!(browser.texts(".flame .found text"), ["free_pages_and_swap_cache"], "{link}");
    }
    site.open("/incidents/id-005?search=%3Cimg%3E");
    assert_sound(browser, &site.origin);
    assert!(site.text("#found").starts_with("No function"));
}

#[test]
fn the_downloads_are_a_few_tabs_away() {
    let site = Site::new();
    for route in ["/incidents", "/incidents/id-005"] {
        let browser = site.open(route);
        let is_reached = (0..10).any(|_| {
            browser.press_tab();
            browser.evaluate("document.activeElement.matches('#downloads a')") == true
        });
        assert!(is_reached, "{route}");
    }
}

#[test]
fn every_page_names_the_host_and_fits_a_phone() {
    let site = Site::new();
    let host = succeed(Command::new("uname").arg("-n"));
    site.browser.become_phone(PHONE_WIDTH, PHONE_HEIGHT);
    for route in ["/", "/incidents/id-000", "/incidents/none", "/incidents"] {
        let browser = site.open(route);
        assert_eq!(site.text("#host"), host.trim(), "{route}");
        // A phone lays a page out wider than its screen, and shrinks it, unless the page fits.
        assert_eq!(
            browser.evaluate("document.documentElement.scrollWidth"),
            PHONE_WIDTH,
            "{route}"
        );
    }
    let edge = |selector, side: &str| {
        let edges = site.browser.each(selector, &format!("e.getBoundingClientRect().{side}"));
        edges.iter().map(|edge| edge.as_f64().unwrap()).fold(0.0, f64::max)
    };
    for cell in ["td.time", "td.span", "td.process"] {
        assert!((1.0..=PHONE_WIDTH.into()).contains(&edge(cell, "right")), "{cell}");
    }
    assert!(edge("#filters", "bottom") < f64::from(PHONE_HEIGHT) / 2.0);
}

#[test]
fn an_abandoned_incident_and_two_times_that_differ_are_explained() {
    let site = Site::new();
    site.open("/incidents?state=abandoned");
    assert_eq!(site.text("td.time"), "at least 412 ms");
    assert!(site.text("#abandoned").contains("when kspan stopped"));
    site.browser.follow("td a");
    assert!(site.text("#summary").contains("at least 412 ms"));
    assert!(site.text("#abandoned").contains("when kspan stopped"));
    assert_eq!(site.text("#stretches"), "");

    site.open("/incidents/id-000");
    let note = site.text("#stretches");
    assert!(note.contains("kernel time, 21.5 s") && note.contains("on CPU, 30.0 s"), "{note}");
}
