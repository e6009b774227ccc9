//! Turns observations of spans into incidents. It has no clock and does no I/O.

#[cfg(test)]
mod tests;
mod track;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tracer_common::Event;

use self::track::{Memory, Track};
use super::{Observation, SpanKey, Storm};
use crate::incident::{Incident, State, bare_function};
use crate::policy::Policy;

/// An incident closes after this long asleep.
const QUIET_NS: u64 = 5_000_000_000;
/// A span that is runnable but gets no CPU says nothing either. It is given this long.
const STARVED_NS: u64 = 600_000_000_000;
const MAX_TRACKS: usize = 1024;
const MAX_MEMORIES: usize = 4096;

/// The machine, as of now.
#[derive(Clone, Debug)]
pub struct Host {
    /// The clock that observations use.
    pub now_ns: u64,
    pub now: SystemTime,
    /// Events lost so far that could have been a span's last.
    pub lost_events: u64,
    /// When that count was last seen to grow. Records that are older may still have been queued.
    pub lost_ns: u64,
    /// Since when every syscall exit has been seen, if they are seen now.
    pub exits_hooked_ns: Option<u64>,
    pub kernel_release: Arc<str>,
    pub preempt_model: Arc<str>,
}

impl Host {
    fn time_of(&self, ns: u64) -> SystemTime {
        self.now
            .checked_sub(Duration::from_nanos(self.now_ns.saturating_sub(ns)))
            .unwrap_or(self.now)
    }
}

/// A record to publish.
#[derive(Clone, Debug)]
pub struct Report {
    pub incident: Incident,
    /// This record is the incident's first at its severity.
    pub reached: bool,
    /// The user stack, still to be resolved.
    pub user_addresses: Vec<u64>,
}

/// Ids sort by time, and differ between hosts and between runs.
struct Ids(u32);

impl Ids {
    fn next(&mut self, at: SystemTime) -> String {
        // An odd step visits every value before it repeats one.
        self.0 = self.0.wrapping_add(0x9e37_79b9);
        let seconds = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        format!("{seconds:08x}-{:08x}", self.0)
    }
}

pub struct Assembler {
    pub policy: Arc<Policy>,
    ids: Ids,
    tracks: HashMap<SpanKey, Track>,
    /// Spans that outlived an incident, so that it is not reported again; oldest first.
    memories: VecDeque<(SpanKey, Memory)>,
    /// By CPU.
    storms: HashMap<u32, Track>,
    /// Spans that were given up to make room for others.
    pub crowded_out: u64,
}

impl Assembler {
    /// `seed` should be random.
    pub fn new(policy: Arc<Policy>, seed: u32) -> Self {
        Self {
            policy,
            ids: Ids(seed),
            tracks: HashMap::new(),
            memories: VecDeque::new(),
            storms: HashMap::new(),
            crowded_out: 0,
        }
    }

    pub fn observe(&mut self, observation: Observation, host: &Host) -> Vec<Report> {
        let (key, event) = (observation.key, observation.event);
        let mut reports = Vec::new();
        if event == Event::Function {
            return self.observe_call(observation, host).into_iter().collect();
        }
        let mut track = match self.tracks.remove(&key) {
            Some(track) => track,
            None if !self.policy.filter.allows(&observation.task) => return reports,
            None if event == Event::Gone
                || (event == Event::Sleep && observation.rests_on_samples) =>
            {
                return reports;
            }
            None => Track::new(observation.clone(), self.recall(key), host),
        };
        track.update(observation, &self.policy, host);
        let over = matches!(event, Event::End | Event::Gone);
        let reached = track.judge(&self.policy, &mut self.ids, host);
        if over {
            reports.extend(track.report(State::Closed, reached, host));
            return reports;
        }
        if reached {
            reports.extend(track.report(State::Open, true, host));
        }
        if self.tracks.len() >= MAX_TRACKS {
            reports.extend(self.make_room(host));
        }
        self.tracks.insert(key, track);
        reports
    }

    /// A call stands apart from the span that it was made in, and rules do not apply to it.
    fn observe_call(&mut self, call: Observation, host: &Host) -> Option<Report> {
        let function = bare_function(call.handler.as_deref()?);
        let limit_ns =
            self.policy.watches.iter().find(|watch| watch.function == function)?.limit_ns;
        if !self.policy.filter.allows(&call.task) {
            return None;
        }
        Track::of_call(call, limit_ns, &mut self.ids, host).report(State::Closed, true, host)
    }

    /// Whether a span that only the syscall exit hook can confirm is getting long.
    pub fn has_suspect(&self) -> bool {
        self.tracks.values().any(|track| track.is_suspect(&self.policy))
    }

    /// Opens, updates or closes a CPU's interrupt storm.
    pub fn observe_storm(
        &mut self,
        storm: &Storm,
        handler: Observation,
        host: &Host,
    ) -> Option<Report> {
        if !self.storms.contains_key(&storm.cpu) && !self.policy.filter.allows(&handler.task) {
            return None;
        }
        let mut track = self
            .storms
            .remove(&storm.cpu)
            .unwrap_or_else(|| Track::new(handler.clone(), Memory::default(), host));
        let reached = track.update_storm(storm, handler, &self.policy, &mut self.ids, host);
        if storm.over {
            return track.report(State::Closed, reached, host);
        }
        let report = track.report(State::Open, true, host).filter(|_| reached);
        self.storms.insert(storm.cpu, track);
        report
    }

    /// Closes the incidents of spans that have gone quiet.
    ///
    /// BPF announces a recorded span's sleep and its end. So a quiet span that is not asleep is
    /// waiting for a CPU, unless that announcement may have been lost.
    pub fn expire(&mut self, host: &Host) -> Vec<Report> {
        let quiet = self.tracks.iter().filter(|(_, track)| {
            let limit_ns = if track.may_have_stopped(host) { QUIET_NS } else { STARVED_NS };
            host.now_ns.saturating_sub(track.heard_ns) >= limit_ns
        });
        let keys: Vec<_> = quiet.map(|(key, _)| *key).collect();
        keys.into_iter().filter_map(|key| self.retire(key, host)).collect()
    }

    /// The incidents that are open, as they stand now.
    pub fn open(&self, host: &Host) -> Vec<Incident> {
        let reports = self
            .tracks
            .values()
            .chain(self.storms.values())
            .filter_map(|track| track.report(State::Open, false, host));
        reports.map(|report| report.incident).collect()
    }

    /// The last records, at shutdown.
    pub fn abandon(self, host: &Host) -> Vec<Report> {
        self.tracks
            .values()
            .chain(self.storms.values())
            .filter_map(|track| track.report(State::Abandoned, false, host))
            .collect()
    }

    fn recall(&mut self, key: SpanKey) -> Memory {
        let at = self.memories.iter().position(|(known, _)| *known == key);
        at.and_then(|at| self.memories.remove(at)).map(|(_, memory)| memory).unwrap_or_default()
    }

    fn retire(&mut self, key: SpanKey, host: &Host) -> Option<Report> {
        let track = self.tracks.remove(&key)?;
        if let Some(memory) = track.memory(&self.policy) {
            if self.memories.len() >= MAX_MEMORIES {
                self.memories.pop_front();
            }
            self.memories.push_back((key, memory));
        }
        track.report(State::Closed, false, host)
    }

    /// Gives up the span that matters least. Its next record, if any, brings it back.
    fn make_room(&mut self, host: &Host) -> Option<Report> {
        let (&key, _) = self.tracks.iter().min_by_key(|(_, track)| track.importance())?;
        self.crowded_out += 1;
        self.retire(key, host)
    }
}
