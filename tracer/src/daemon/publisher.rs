//! Adds user stacks, the paths of programs and reasons, and hands each record to every sink.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, select};

use super::Status;
use crate::daemon::health::{Dropped, Thread};
use crate::daemon::queue::{Queue, Urgency};
use crate::daemon::reasons::Reasons;
use crate::daemon::sinks::{IDLE, Sink};
use crate::detect::Report;
use crate::incident::{Incident, State, UNRESOLVED};
use crate::symbols::user;

/// How long a record waits for its user stack. A later record of the incident gets it if it is late.
const USER_STACK_WAIT: Duration = Duration::from_millis(300);
/// A bound for when closing records are lost.
const MAX_USER_STACKS: usize = 2048;

/// The user stacks of open incidents, looked up while their processes are still there.
#[derive(Default)]
struct UserStacks {
    resolver: user::Resolver,
    by_id: HashMap<String, user::Lookup>,
}

impl UserStacks {
    fn complete(
        &mut self,
        Report { mut incident, user_addresses, .. }: Report,
        wait: Duration,
    ) -> Incident {
        if user_addresses.is_empty() {
            return incident;
        }
        let earlier = self.by_id.remove(&incident.id);
        let lookup = earlier.or_else(|| self.resolver.start(incident.task.pid, user_addresses));
        let found = lookup.as_ref().map(|lookup| lookup.wait(wait)).unwrap_or_default();
        incident.user_stack = found.frames.unwrap_or_else(|| vec![UNRESOLVED.into()]);
        incident.unresolved_user_frames = found.unresolved;
        incident.task.exe = found.exe;
        if let Some(lookup) = lookup.filter(|_| incident.state == State::Open) {
            if self.by_id.len() >= MAX_USER_STACKS {
                self.by_id.clear();
            }
            self.by_id.insert(incident.id.clone(), lookup);
        }
        incident
    }
}

/// Runs until `reports` is closed and empty.
pub fn run(
    reports: &Receiver<Report>,
    outlets: &[(Dropped, Queue<Arc<Incident>>)],
    mut reasons: Reasons,
    status: &Status,
) {
    let mut user_stacks = UserStacks::default();
    loop {
        status.heartbeats.beat(Thread::Publisher);
        let mut report = match reports.recv_timeout(Duration::from_secs(1)) {
            Ok(report) => report,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        // The further behind, the less each record may wait.
        let wait = USER_STACK_WAIT / (1 + reports.len() as u32).saturating_pow(2);
        let urgency = Urgency::of(&report);
        // This comes first, since it is quick, and a file may soon be closed.
        reasons.explain(&mut report.incident, report.clues, wait);
        let incident = Arc::new(user_stacks.complete(report, wait));
        for (loss, outlet) in outlets {
            if !outlet.offer(incident.clone(), urgency) {
                status.drops.add(*loss, 1);
            }
        }
    }
}

/// Feeds one sink until `incidents` is closed and empty. A run of failures is logged once.
///
/// Each message on `hangups` calls the sink with no record, as a quiet minute does.
pub fn drain(
    mut sink: Sink,
    incidents: &Receiver<Arc<Incident>>,
    hangups: &Receiver<()>,
    status: &Status,
) {
    let mut failing = false;
    let never = crossbeam_channel::never();
    let mut hangups = hangups;
    loop {
        let incident = select! {
            recv(incidents) -> received => match received {
                Ok(incident) => Some(incident),
                Err(_) => return,
            },
            recv(hangups) -> hangup => {
                if hangup.is_err() {
                    hangups = &never;
                }
                None
            }
            default(IDLE) => None,
        };
        match (sink.write)(incident.as_ref()) {
            Ok(()) => failing &= incident.is_none(),
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    log::error!("{error:#}");
                }
                status.drops.add(sink.loss, incident.is_some().into());
                status.sink_failed.notify_one();
            }
        }
    }
}
