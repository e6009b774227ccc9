//! What is known of one long span, and its incident if it has one.

use std::time::SystemTime;

use tracer_common::{Event, Kind, Stretch};

use super::{Host, Ids, Report};
use crate::detect::judge::{Evidence, Verdict, judge};
use crate::detect::profile::Profile;
use crate::detect::{Observation, SUSPECT_NS, Storm};
use crate::incident::{Incident, SCHEMA, Severity, State, Trigger};
use crate::policy::{Policy, Rule, Subject};

/// What of a span has already been reported, or pardoned by a rule.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    longest_ns: u64,
    total_time: bool,
}

struct Raised {
    id: String,
    started_at: SystemTime,
    verdict: Verdict,
    rule: Option<String>,
}

/// How much of a span has passed with no syscall exit, while any would have been seen.
#[derive(Clone, Copy)]
struct Witness {
    hooked_ns: u64,
    /// The span's kernel time when it was first sampled after that.
    before_ns: u64,
}

pub struct Track {
    /// The last observation whose times hold.
    latest: Observation,
    memory: Memory,
    /// The longest stretch that has ended and that no earlier incident reported.
    ended: Stretch,
    confirmed_ns: u64,
    /// The longest stretch in any record, even one whose times do not hold.
    known_ns: u64,
    witness: Option<Witness>,
    asleep: bool,
    over: bool,
    pub heard_ns: u64,
    lost_at_start: u64,
    /// Every sample.
    whole: Profile,
    /// The samples of the stretch that passed the limit and of what followed; until then, of the current one.
    stretch: Profile,
    raised: Option<Raised>,
}

impl Track {
    pub fn new(first: Observation, memory: Memory, host: &Host) -> Self {
        Self {
            latest: first,
            memory,
            ended: Stretch::default(),
            confirmed_ns: 0,
            known_ns: memory.longest_ns,
            witness: None,
            asleep: false,
            over: false,
            heard_ns: host.now_ns,
            lost_at_start: host.lost_events,
            whole: Profile::default(),
            stretch: Profile::default(),
            raised: None,
        }
    }

    pub fn of_call(call: Observation, limit_ns: u64, ids: &mut Ids, host: &Host) -> Self {
        let mut track = Self::new(call, Memory::default(), host);
        track.stretch.add(&track.latest.stack);
        let verdict = Verdict { severity: Severity::Slow, trigger: Trigger::Function, limit_ns };
        track.raise(verdict, None, ids, host);
        track
    }

    pub fn update(&mut self, mut news: Observation, policy: &Policy, host: &Host) {
        self.heard_ns = host.now_ns;
        self.known_ns = self.known_ns.max(news.times.longest().kernel_ns);
        self.asleep = news.event == Event::Sleep;
        self.over = matches!(news.event, Event::End | Event::Gone);
        if news.event == Event::Gone || (self.asleep && news.rests_on_samples) {
            self.latest.estimated |= self.over;
            return;
        }
        self.witness = host.exits_hooked_ns.and_then(|hooked_ns| {
            let (started_ns, times) = (news.key.started_ns, &news.times);
            let before_ns = if started_ns >= hooked_ns { 0 } else { times.total.kernel_ns };
            let first = (started_ns + times.wall_ns() >= hooked_ns)
                .then_some(Witness { hooked_ns, before_ns });
            self.witness.filter(|witness| witness.hooked_ns == hooked_ns).or(first)
        });
        let reports_stretch =
            self.raised.as_ref().is_some_and(|raised| raised.verdict.trigger != Trigger::TotalTime);
        if news.times.sleep_ns != self.latest.times.sleep_ns && !reports_stretch {
            self.leave_stretch(news.times.earlier, policy);
        }
        self.whole.add(&news.stack);
        self.stretch.add(&news.stack);

        let unreported =
            Some(news.times.earlier).filter(|earlier| earlier.kernel_ns > self.memory.longest_ns);
        for stretch in unreported.into_iter().chain(self.asleep.then_some(news.times.current)) {
            self.confirmed_ns = self.confirmed_ns.max(stretch.confirmed_ns());
            self.ended = std::cmp::max_by_key(self.ended, stretch, |stretch| stretch.kernel_ns);
        }
        // At its end a task has lost its memory, and maybe its cgroup; `execve` changes its syscall table.
        if !self.latest.user_addresses.is_empty() {
            news.user_addresses = std::mem::take(&mut self.latest.user_addresses);
        }
        if self.over && self.latest.task.cgroup.is_some() {
            news.task.cgroup = self.latest.task.cgroup.take();
        }
        news.name = std::mem::take(&mut self.latest.name);
        news.all_cpus_stalled |= self.latest.all_cpus_stalled;
        self.latest = news;
    }

    /// Drops the samples of a stretch that has ended. A rule that matched them will match no more,
    /// so its pardon must outlast them.
    fn leave_stretch(&mut self, longest: Stretch, policy: &Policy) {
        let samples = std::mem::take(&mut self.stretch);
        let confirmed_ns = longest.confirmed_ns();
        let evidence = Evidence { longest, confirmed_ns, finished: true, ..Evidence::default() };
        if longest.kernel_ns > self.memory.longest_ns
            && judge(evidence, policy.limits, None).is_some()
            && judge(evidence, policy.limits, self.rule(policy, &samples)).is_none()
        {
            self.memory.longest_ns = longest.kernel_ns;
            (self.confirmed_ns, self.ended) = (0, Stretch::default());
        }
    }

    fn evidence(&self) -> Evidence {
        let Observation { times, key, vcpu, .. } = &self.latest;
        let has_total =
            matches!(key.kind, Kind::Syscall | Kind::Work) && !vcpu && !self.memory.total_time;
        Evidence {
            longest: std::cmp::max_by_key(times.current, self.ended, |stretch| stretch.kernel_ns),
            confirmed_ns: self.confirmed_ns.max(times.current.confirmed_ns()),
            total_ns: if has_total { times.total.confirmed_ns() } else { 0 },
            starving_ns: times.starving_ns,
            finished: self.over || self.asleep || self.ended.kernel_ns >= times.current.kernel_ns,
        }
    }

    /// The evidence that is surely of one span.
    fn proof(&self) -> Evidence {
        let mut evidence = self.evidence();
        if self.latest.needs_exit_hook {
            let total_ns = self.latest.times.total.kernel_ns;
            let seen_ns =
                self.witness.map_or(0, |witness| total_ns.saturating_sub(witness.before_ns));
            let Evidence { longest, confirmed_ns, total_ns, starving_ns, .. } = &mut evidence;
            // User code cannot keep the sampler away, so unsampled time needs no witness.
            longest.kernel_ns = longest.kernel_ns.min(seen_ns.max(longest.unsampled_ns));
            for ns in [confirmed_ns, total_ns, starving_ns] {
                *ns = seen_ns.min(*ns);
            }
        }
        evidence
    }

    pub fn is_suspect(&self, policy: &Policy) -> bool {
        let Observation { times, needs_exit_hook, .. } = &self.latest;
        if !needs_exit_hook || (self.asleep && self.witness.is_none()) {
            return false;
        }
        let rule = self.rule(policy, &self.stretch);
        let limits = rule.map_or(policy.limits, |rule| rule.limits(policy.limits));
        let enough_ns = SUSPECT_NS.min(limits.max_kernel_ns);
        match rule.filter(|rule| rule.ignore) {
            Some(rule) => rule.unless_starving && times.starving_ns >= enough_ns,
            None => {
                self.raised.is_some()
                    || times.current.kernel_ns >= enough_ns
                    || times.total.kernel_ns >= limits.max_total_ns / 4
            }
        }
    }

    fn rule<'a>(&self, policy: &'a Policy, profile: &Profile) -> Option<&'a Rule> {
        let subject = Subject {
            kind: self.latest.key.kind,
            name: &self.latest.name,
            task: &self.latest.task,
            culprit: self.latest.handler.as_deref().or_else(|| profile.culprit()),
            stack: &profile.functions_in(50),
        };
        policy.rules.iter().find(|rule| rule.matches(&subject))
    }

    /// Raises the incident or its severity if the evidence now calls for that, and says whether it did.
    pub fn judge(&mut self, policy: &Policy, ids: &mut Ids, host: &Host) -> bool {
        let evidence = self.proof();
        // Matching rules means reading the whole profile, which most records can be spared.
        let could_rise = |rule| {
            judge(evidence, policy.limits, rule).is_some_and(|verdict| self.is_raised_by(verdict))
        };
        if !policy.rules.iter().map(Some).chain([None]).any(could_rise) {
            return false;
        }
        let by_total = judge(evidence, policy.limits, None)
            .is_some_and(|verdict| verdict.trigger == Trigger::TotalTime);
        let rule = self.rule(policy, if by_total { &self.whole } else { &self.stretch });
        judge(evidence, policy.limits, rule)
            .is_some_and(|verdict| self.raise(verdict, rule, ids, host))
    }

    fn is_raised_by(&self, verdict: Verdict) -> bool {
        self.raised.as_ref().is_none_or(|Raised { verdict: earlier, .. }| {
            // A pause says nothing of a stall that samples confirm later in the same span.
            verdict.severity > earlier.severity
                || (earlier.trigger, verdict.trigger) == (Trigger::NoTicks, Trigger::KernelTime)
        })
    }

    /// Takes a verdict that says more than the present one, and tells whether the severity rose.
    fn raise(&mut self, verdict: Verdict, rule: Option<&Rule>, ids: &mut Ids, host: &Host) -> bool {
        if !self.is_raised_by(verdict) {
            return false;
        }
        let severity = self.raised.as_ref().map(|raised| raised.verdict.severity);
        let (id, started_at) = match self.raised.take() {
            Some(raised) => (raised.id, raised.started_at),
            None => (ids.next(host.now), host.time_of(self.latest.key.started_ns)),
        };
        let rule = rule
            .and_then(|rule| rule.reason.as_deref())
            .map(|reason| crate::text::untrusted::text(reason.as_bytes()));
        self.raised = Some(Raised { id, started_at, verdict, rule });
        Some(verdict.severity) > severity
    }

    /// A storm keeps the kind and the name that it was raised with.
    pub fn update_storm(
        &mut self,
        storm: &Storm,
        news: Observation,
        policy: &Policy,
        ids: &mut Ids,
        host: &Host,
    ) -> bool {
        if self.raised.is_some() {
            self.latest.times = news.times;
            return false;
        }
        self.latest = news;
        let rule = self.rule(policy, &self.whole);
        let limit_ns = rule.map_or(policy.limits, |rule| rule.limits(policy.limits)).lockup_ns;
        storm.wall_ns >= limit_ns
            && !rule.is_some_and(|rule| rule.ignore)
            && self.raise(
                Verdict { severity: Severity::Slow, trigger: Trigger::IrqStorm, limit_ns },
                rule,
                ids,
                host,
            )
    }

    pub fn may_have_stopped(&self, host: &Host) -> bool {
        self.asleep || host.lost_ns >= self.latest.key.started_ns + self.latest.times.wall_ns()
    }

    pub fn importance(&self) -> impl Ord + use<> {
        (
            self.raised.as_ref().map(|raised| raised.verdict.severity),
            self.evidence().longest.kernel_ns,
        )
    }

    /// What to remember once this track is dropped while its span may go on.
    pub fn memory(&self, policy: &Policy) -> Option<Memory> {
        let trigger = self.raised.as_ref().map(|raised| raised.verdict.trigger);
        let is_ignored = || self.rule(policy, &self.whole).is_some_and(|rule| rule.ignore);
        // A total past its limit has been reported with this incident, whatever the trigger was.
        let total_time = self.memory.total_time
            || trigger == Some(Trigger::TotalTime)
            || (self.latest.times.total.kernel_ns >= policy.limits.max_total_ns
                && (trigger.is_some() || is_ignored()));
        let slow_ns = policy.limits.max_kernel_ns.min(policy.limits.lockup_ns);
        let matters = trigger.is_some() || self.memory.longest_ns > 0 || self.known_ns >= slow_ns;
        (matters || total_time).then_some(Memory { longest_ns: self.known_ns, total_time })
    }

    pub fn report(&self, state: State, reached: bool, host: &Host) -> Option<Report> {
        let raised = self.raised.as_ref()?;
        let Verdict { severity, trigger, limit_ns } = raised.verdict;
        let Observation {
            key, name, handler, task, cpu, times, estimated, all_cpus_stalled, ..
        } = &self.latest;
        let profile = if trigger == Trigger::TotalTime { &self.whole } else { &self.stretch };
        let longest = self.evidence().longest;
        let culprit = match trigger {
            // A late sample shows where interrupts came back on, or whoever was paused: not a cause.
            Trigger::NoTicks => handler.as_deref().filter(|_| !all_cpus_stalled),
            _ => handler.as_deref().or_else(|| profile.culprit()),
        };
        let incident = Incident {
            schema: SCHEMA,
            id: raised.id.clone(),
            state,
            severity,
            trigger,
            started_at: raised.started_at,
            kind: key.kind,
            name: name.clone(),
            task: task.clone(),
            cpu: *cpu,
            kernel_ns: longest.kernel_ns,
            total_kernel_ns: times.total.kernel_ns,
            longest_unpreempted_ns: times.longest_unpreempted_ns(),
            runqueue_ns: times.runqueue_ns,
            sleep_ns: times.sleep_ns,
            interrupted_ns: times.interrupted_ns,
            stolen_ns: times.stolen_ns,
            wall_ns: times.wall_ns(),
            unsampled_ns: longest.unsampled_ns,
            estimated: *estimated,
            preemptions: times.preemptions,
            limit_ns,
            rule: raised.rule.clone(),
            all_cpus_stalled: *all_cpus_stalled,
            repeats: 0,
            lost_events: host.lost_events.saturating_sub(self.lost_at_start),
            culprit: culprit.map(str::to_owned),
            stacks: profile.stacks(),
            user_stack: Vec::new(),
            kernel_release: host.kernel_release.to_string(),
            preempt_model: host.preempt_model.to_string(),
        };
        Some(Report { incident, reached, user_addresses: self.latest.user_addresses.clone() })
    }
}
