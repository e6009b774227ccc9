//! The thread that scans the machine's tasks, whenever the assembler asks.

use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::Status;
use super::health::{Dropped, Thread};
use crate::bpf::{RawScan, TaskScanner};
use crate::kernel;

/// Answers each request with a scan, or with `None` if that failed. Runs until `requests` is closed,
/// or nobody takes the answers.
pub fn run(
    scanner: Option<&TaskScanner>,
    requests: &Receiver<()>,
    scans: &Sender<Option<RawScan>>,
    status: &Status,
) {
    let mut scanner = scanner;
    let mut is_failing = false;
    loop {
        status.heartbeats.beat(Thread::Scanner);
        match requests.recv_timeout(Duration::from_secs(2)) {
            Ok(()) => {}
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        }
        // A request that is never answered is the last. `kspan check` says why there are no scans.
        let Some(outcome) = scanner.map(|scanner| scanner.scan(&status.shared)) else { continue };
        if let Err(error) = &outcome {
            status.drops.add(Dropped::Scan, 1);
            if !is_failing {
                log::warn!("tasks that wait for locks go unseen, since a scan failed: {error}");
            }
            scanner = scanner.filter(|_| !kernel::is_refusal(error));
        }
        is_failing = outcome.is_err();
        if scans.send(outcome.ok()).is_err() {
            return;
        }
    }
}
