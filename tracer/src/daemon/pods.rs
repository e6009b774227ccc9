//! Keeps the names of Kubernetes pods in memory, so that a rule can match one while no verdict waits
//! for a file. A listing can block behind a stalled file system, so it has a thread of its own.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::Status;
use crate::daemon::health::{Finding, Thread};
use crate::kernel::pods::{self, LOG_DIR, PodNames};

/// The folders are listed this often even if inotify says nothing, since they may not exist yet.
const ROUND: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
/// A burst of new pods costs one listing in this time.
const LEAST_GAP: Duration = Duration::from_millis(50);
const SUBJECT: &str = "pod names";

/// Runs for as long as anything else holds the status.
pub fn run(status: &Weak<Status>) {
    let log_dir = Path::new(LOG_DIR);
    // Without inotify, a new pod only gets its name a round later.
    let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
    let mut names = PodNames::default();
    loop {
        // The watches come before the listing, so that no name falls between them.
        if let Some(changes) = &changes {
            watch(changes, log_dir);
        }
        let outcome = names.refresh(log_dir, Instant::now());
        match status.upgrade() {
            Some(status) => publish(&names, outcome, &status),
            None => return,
        }
        std::thread::sleep(LEAST_GAP);
        await_change(changes.as_ref());
    }
}

fn publish(names: &PodNames, outcome: Result<(), String>, status: &Status) {
    let is_filtered = status.policy.lock().filter.names_pods();
    let finding = match (outcome, names.pod_count()) {
        (Err(fault), _) => Some(Finding::degraded(
            SUBJECT,
            format!("pods may go by their ids, so filters and rules miss them: {fault}"),
        )),
        (Ok(()), 0) if is_filtered => Some(Finding::degraded(
            SUBJECT,
            format!(
                "no pod is listed in {LOG_DIR}/pods, so the filter matches nothing; if kspan runs \
                 in a container, mount that folder and {LOG_DIR}/containers"
            ),
        )),
        (Ok(()), 0) => None,
        (Ok(()), count) => Some(Finding::ok(SUBJECT, format!("{count} from {LOG_DIR}/pods"))),
    };
    let names = Arc::new(names.clone());
    *status.pod_names.lock() = names;
    *status.pod_finding.lock() = finding;
    status.heartbeats.beat(Thread::Pods);
}

fn watch(changes: &OwnedFd, log_dir: &Path) {
    for folder in pods::folders(log_dir) {
        // Adding a watch again changes nothing, and a folder that is missing is tried next round.
        let _ = inotify::add_watch(changes, folder, WatchFlags::CREATE | WatchFlags::MOVED_TO);
    }
}

fn await_change(changes: Option<&OwnedFd>) {
    let mut waited = Vec::from_iter(changes.map(|changes| PollFd::new(changes, PollFlags::IN)));
    // A wait that is cut short only brings the next listing forward.
    let _ = poll(&mut waited, Some(&ROUND));
    if let Some(changes) = changes {
        // The listing shows what the events say, so they are only cleared away.
        let _ = rustix::io::read(changes, &mut [0; 16 << 10]);
    }
}
