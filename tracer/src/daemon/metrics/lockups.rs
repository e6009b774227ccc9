//! The latest lockups, each as a series from which an alert can say who, how long and where.

use std::time::Duration;

use tracer_common::Kind;

use super::Families;
use crate::incident::{Incident, Severity, State};
use crate::text::units::seconds;

const MAX_SERIES: usize = 10;
/// As long as the alert fires.
const KEPT_AFTER_END: Duration = Duration::from_mins(15);

struct Lockup {
    id: String,
    /// Those of its first record as a lockup, which are the ones that the alert has too.
    labels: [(&'static str, String); 5],
    state: State,
    kernel_ns: u64,
    /// The uptime at its last record.
    updated_at: Duration,
}

#[derive(Default)]
pub struct Lockups(Vec<Lockup>);

impl Lockups {
    /// Takes in a record, or an open incident as it stands.
    pub fn update(&mut self, incident: &Incident, uptime: Duration) {
        if incident.severity != Severity::Lockup {
            return;
        }
        let Incident { id, state, kernel_ns, .. } = incident;
        let known = self.0.iter().position(|lockup| lockup.id == *id);
        let labels = known.map_or_else(|| labels_of(incident), |at| self.0.remove(at).labels);
        self.0.push(Lockup {
            id: id.clone(),
            labels,
            state: *state,
            kernel_ns: *kernel_ns,
            updated_at: uptime,
        });
        if self.0.len() > MAX_SERIES {
            // Those that have ended go first, the oldest of them first. Then it is the shortest.
            let importance = |lockup: &Lockup| match lockup.state {
                State::Open => (true, Duration::from_nanos(lockup.kernel_ns)),
                State::Closed | State::Abandoned => (false, lockup.updated_at),
            };
            self.0.sort_by_key(importance);
            self.0.remove(0);
        }
    }

    pub fn export(&mut self, families: &mut Families, uptime: Duration) {
        self.0.retain(|lockup| {
            lockup.state == State::Open || uptime < lockup.updated_at + KEPT_AFTER_END
        });
        let mut family = families.gauge(
            "kspan_lockup_info",
            "Kernel time in seconds of the lockups that are open, or ended in the last 15 minutes.",
        );
        for lockup in &self.0 {
            let mut labels = vec![("id", lockup.id.as_str()), ("state", lockup.state.label())];
            labels.extend(lockup.labels.iter().map(|(name, value)| (*name, value.as_str())));
            family.value(&labels, seconds(lockup.kernel_ns));
        }
    }
}

fn labels_of(incident: &Incident) -> [(&'static str, String); 5] {
    // An interrupt has nothing to do with the process that it lands on.
    let is_interrupt = matches!(incident.kind, Kind::Hardirq | Kind::Softirq);
    [
        ("kind", incident.kind.label().into()),
        ("name", incident.name.clone()),
        ("culprit", incident.culprit_label().into()),
        ("process", if is_interrupt { String::new() } else { incident.task.process.clone() }),
        ("owner", incident.owner_label().unwrap_or_default()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::metrics::family::text;

    #[test]
    fn a_running_lockup_outlasts_a_flood_of_others_and_they_go_after_15_minutes() {
        let lockup = |id: String, state| Incident {
            id,
            state,
            severity: Severity::Lockup,
            ..Incident::example()
        };
        let mut lockups = Lockups::default();
        lockups.update(&lockup("running".into(), State::Open), Duration::ZERO);
        for number in 0..100 {
            lockups.update(&lockup(number.to_string(), State::Closed), Duration::from_secs(number));
        }
        for (minutes, series) in [(2, MAX_SERIES), (17, 1)] {
            let text = text(|families| lockups.export(families, Duration::from_mins(minutes)));
            assert_eq!(text.matches("kspan_lockup_info{").count(), series);
            assert!(
                text.contains(r#"{id="running",state="open",kind="syscall",name="munmap""#),
                "{text}"
            );
        }
    }
}
