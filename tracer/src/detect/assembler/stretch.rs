//! One stretch of a span, which is judged by its own length and its own samples.

use std::sync::Arc;

use tracer_common::Stretch;

use super::spin::Cause;
use crate::detect::Observation;
use crate::detect::judge::{Evidence, Judge, MatchedRule, Verdict, judge_stretch};
use crate::detect::profile::Profile;
use crate::incident::Trigger;
use crate::policy::Effect;

#[derive(Default)]
pub struct SampledStretch {
    /// The span's kernel time before this stretch began, which tells it from every other.
    pub starts_at_ns: u64,
    pub length: Stretch,
    pub is_over: bool,
    pub samples: Profile,
    /// How many of the samples show work that can take long; see `Observation::needs_stack_proof`.
    working_samples: u64,
    pub rule: MatchedRule,
    /// The worst so far. A verdict is never taken back.
    pub verdict: Option<Verdict>,
    /// Whether the general limits would make an incident of it.
    passes_general_limit: bool,
}

impl SampledStretch {
    /// Takes in a record of this stretch.
    pub fn update(&mut self, record: &Observation) {
        self.length = record.times.current;
        self.samples.add(&record.stack);
        if record.needs_stack_proof() && record.shows_long_work() {
            self.working_samples += 1;
        }
    }

    /// The last word on a stretch is by the rule that all its samples match.
    pub fn end(&mut self) {
        self.is_over = true;
        self.rule.expire();
    }

    /// Only `proven_ns` of the span's time is certainly not a run of short spans.
    pub fn judge(
        &mut self,
        span: &Observation,
        proven_ns: u64,
        cause: Option<&Cause>,
        judge: &Judge,
    ) {
        if self.length.kernel_ns < judge.least_stretch_ns {
            return;
        }
        let mostly_works = self.working_samples * 2 >= self.samples.samples().max(1);
        let proven_ns = if span.needs_stack_proof() && !mostly_works { 0 } else { proven_ns };
        let evidence = Evidence {
            // User code cannot keep the sampler away, so unsampled time needs no proof.
            kernel_ns: self.length.kernel_ns.min(proven_ns.max(self.length.unsampled_ns)),
            confirmed_ns: self.length.confirmed_ns().min(proven_ns),
            starving_ns: span.times.starving_ns.min(proven_ns),
            is_over: self.is_over,
            lockup_grace_ns: cause.map_or(0, |cause| cause.lockup_grace_ns(self.is_over)),
        };
        let is_mostly_sampled = self.length.unsampled_ns <= self.length.kernel_ns / 2;
        let trigger = if is_mostly_sampled { Trigger::KernelTime } else { Trigger::NoTicks };
        let rank = self.verdict.as_ref().map(Verdict::rank);
        let worse = self.rule.verdict(
            self.samples.samples(),
            || judge.effect(span, trigger, &self.samples),
            |effect| judge_stretch(evidence, effect).filter(|verdict| Some(verdict.rank()) > rank),
        );
        self.verdict = worse.or(self.verdict.take());
        self.passes_general_limit =
            judge_stretch(evidence, &Effect::of(judge.policy.limits)).is_some();
    }

    /// The label of the rule that alone keeps it from being an incident.
    pub fn suppressed_by(&self) -> Option<Arc<str>> {
        let is_suppressed = self.passes_general_limit && self.verdict.is_none();
        self.rule.effect.as_ref().filter(|_| is_suppressed)?.rule.clone()
    }

    /// Whether it was long enough to be judged, and a rule says to ignore it.
    pub fn is_pardoned(&self) -> bool {
        self.verdict.is_none() && self.rule.effect.as_ref().is_some_and(|effect| effect.ignore)
    }

    /// Orders stretches from the harmless to the worst.
    pub fn badness(&self) -> impl Ord + use<> {
        (self.verdict.as_ref().map(Verdict::rank), self.length.kernel_ns)
    }
}
