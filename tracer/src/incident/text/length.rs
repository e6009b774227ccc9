//! An incident's length, and the words that keep a reader from taking it for something else.

use crate::incident::{Incident, State};
use crate::text::units::readable;

pub const ABANDONED_NOTE: &str = "An abandoned incident was still running when kspan stopped. \
    Its end was never seen, so it took at least the time that is shown.";

/// The length of an incident that is in `state`.
pub fn length(ns: u64, state: State) -> String {
    match state {
        State::Abandoned => format!("at least {}", readable(ns)),
        State::Open | State::Closed => readable(ns),
    }
}

/// Why the kernel time is not the time on CPU, if a reader could see that they differ.
pub fn stretch_note(incident: &Incident) -> Option<String> {
    let stretch = readable(incident.kernel_ns);
    let total = readable(incident.total_kernel_ns);
    if stretch == total || !incident.trigger.judges_one_span() {
        return None;
    }
    let mut note = format!(
        "Its kernel time, {stretch}, is one run without a sleep. Its time on CPU, {total}, adds up \
         the runs between all its sleeps."
    );
    if let Some(ignored_ns) = incident.ignored_ns {
        note += &format!(" Rules ignore {} of that.", readable(ignored_ns));
    }
    Some(note)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::incident::text::report;

    #[test]
    fn two_figures_that_differ_are_explained() {
        assert_eq!(stretch_note(&Incident::example()), None);
        let report = report(&Incident { total_kernel_ns: 900_000_000, ..Incident::example() });
        assert!(report.contains("kernel time, 412 ms, is one run"), "{report}");
        assert!(report.contains("time on CPU, 900 ms, adds up"), "{report}");
    }

    #[test]
    fn the_time_of_an_abandoned_incident_is_a_lower_bound() {
        let incident = Incident { state: State::Abandoned, estimated: true, ..Incident::example() };
        assert!(report(&incident).contains("had spent at least 412 ms in"));
    }
}
