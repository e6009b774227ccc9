//! The samples of a span, and the function that they point to.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::generic::is_generic;
use crate::incident::{CallTree, Frame, Hot, OTHER_STACKS, Stack};

/// Beyond this many distinct stacks, the lightest lose their leaves until half as many are left.
const MAX_STACKS: usize = 128;
const MAX_HOT: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct Profile(CallTree);

/// A function, and the samples that it is in.
struct Seen<'a> {
    function: &'a str,
    samples: u64,
    /// The sum of its depth in each of them.
    depths: u64,
}

impl Profile {
    /// All of these stacks, however many there are.
    pub fn of(stacks: &[Stack]) -> Self {
        Self(CallTree::of(stacks))
    }

    pub fn add(&mut self, frames: &[Frame]) {
        if !frames.is_empty() {
            self.0.add(frames, 1);
            self.bound();
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.stacks().iter().for_each(|stack| self.0.add_stack(stack));
        self.bound();
    }

    fn bound(&mut self) {
        if self.0.stack_count() > MAX_STACKS {
            while self.0.stack_count() > MAX_STACKS / 2 {
                self.0.prune_lightest();
            }
        }
    }

    pub fn samples(&self) -> u64 {
        self.0.samples
    }

    /// Most samples first.
    pub fn stacks(&self) -> Vec<Stack> {
        let mut stacks = self.0.stacks();
        for stack in stacks.iter_mut().filter(|stack| stack.frames.is_empty()) {
            stack.frames = vec![OTHER_STACKS.into()];
            stack.offsets = vec![0];
        }
        stacks
    }

    /// The functions in at least `least_samples`, deepest first.
    fn functions_in(&self, least_samples: u64) -> Vec<Seen<'_>> {
        let mut all: HashMap<&str, Seen> = HashMap::new();
        self.0.walk(&mut |path| {
            let depth = path.len();
            let node = path[depth - 1];
            let function = &*node.function;
            // A recursive function counts once in each sample.
            if path[..depth - 1].iter().all(|caller| caller.function != node.function) {
                let seen = all.entry(function).or_insert(Seen { function, samples: 0, depths: 0 });
                seen.samples += node.samples;
                seen.depths += node.samples * depth as u64;
            }
        });
        let mut common: Vec<_> =
            all.into_values().filter(|seen| seen.samples >= least_samples).collect();
        common.sort_by_key(|seen| (Reverse(seen.depths * 1024 / seen.samples), seen.function));
        common
    }

    /// The functions that are in at least half of the samples.
    pub fn common_functions(&self) -> Vec<&str> {
        self.functions_in(self.samples().div_ceil(2)).iter().map(|seen| seen.function).collect()
    }

    /// The deepest function that is in four samples of five, and is not generic.
    pub fn culprit(&self) -> Option<&str> {
        let samples = self.samples();
        // A span reaches its limit with about four samples, and one of those may be a stray.
        let strays = if samples == 4 { 1 } else { samples / 5 };
        let mut functions =
            self.functions_in(samples - strays).into_iter().map(|seen| seen.function);
        functions.find(|function| !is_generic(function))
    }

    /// The functions that another run of the same path could have as its culprit. A rule's `culprit`
    /// is matched against all of them, so that it holds from a span's first few samples on.
    pub fn possible_culprits(&self) -> Vec<&str> {
        /// The standard deviation of a share near `CULPRIT_SHARE`, when it comes from one sample.
        const DEVIATION: f64 = 0.4;
        const CULPRIT_SHARE: f64 = 0.8;
        let samples = self.samples() as f64;
        let error = DEVIATION / samples.sqrt();
        // This margin is the wider one, because the first few samples often fall outside the loop.
        let least_share = CULPRIT_SHARE - 4.0 * error;
        let certain_share = CULPRIT_SHARE + 2.5 * error;
        let mut possible = Vec::new();
        for seen in self.functions_in((least_share * samples) as u64) {
            possible.push(seen.function);
            if seen.samples as f64 >= certain_share * samples && !is_generic(seen.function) {
                // Its callers can no longer be the culprit.
                break;
            }
        }
        possible
    }

    /// Where the time goes below `culprit`. A sample counts for its deepest function that is not
    /// generic or, if all are, for the one that the culprit called.
    pub fn hot(&self, culprit: &str) -> Vec<Hot> {
        let mut samples: HashMap<Arc<str>, u64> = HashMap::new();
        for stack in self.0.stacks() {
            let depth = stack.frames.iter().rposition(|frame| **frame == *culprit);
            let below = &stack.frames[..depth.unwrap_or(0)];
            if let Some(function) = below.iter().find(|frame| !is_generic(frame)).or(below.last()) {
                *samples.entry(function.clone()).or_default() += stack.samples;
            }
        }
        let mut heaviest = Vec::from_iter(samples);
        heaviest.sort_by_key(|(function, samples)| (Reverse(*samples), function.clone()));
        let share =
            |samples: u64| (samples as f64 / self.samples() as f64 * 1000.0).round() / 1000.0;
        let hot = heaviest.into_iter().take(MAX_HOT);
        hot.map(|(function, samples)| Hot { function, share: share(samples) }).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Frames from names separated by spaces, leaf first.
    pub fn frames(names: &str) -> Vec<Frame> {
        names.split_whitespace().map(|name| Frame { function: name.into(), offset: 0 }).collect()
    }

    fn profile(stacks: &[(u64, &str)]) -> Profile {
        let mut profile = Profile::default();
        for &(samples, names) in stacks {
            (0..samples).for_each(|_| profile.add(&frames(names)));
        }
        profile
    }

    #[test]
    fn the_culprit_is_the_deepest_function_in_four_samples_of_five() {
        assert_eq!(profile(&[(8, "a loop sys"), (2, "b loop sys")]).culprit(), Some("a"));
        assert_eq!(profile(&[(7, "a loop sys"), (3, "b loop sys")]).culprit(), Some("loop"));
    }

    #[test]
    fn a_generic_leaf_is_passed_over() {
        assert_eq!(
            profile(&[(9, "native_queued_spin_lock_slowpath _raw_spin_lock evict_inodes sys")])
                .culprit(),
            Some("evict_inodes")
        );
        assert_eq!(profile(&[(9, "__memset zero_it sys")]).culprit(), Some("zero_it"));
        assert_eq!(profile(&[(9, "[unresolved] [unresolved]")]).culprit(), None);
    }

    #[test]
    fn recursion_counts_once_for_each_sample() {
        assert_eq!(profile(&[(5, "walk walk walk sys"), (5, "other sys")]).culprit(), Some("sys"));
    }

    #[test]
    fn endless_variety_is_bounded_and_keeps_every_sample_and_the_culprit() {
        let mut profile = Profile::default();
        (0..5000).for_each(|leaf| profile.add(&frames(&format!("leaf{leaf} loop sys"))));
        let stacks = profile.stacks();
        assert!(stacks.len() <= MAX_STACKS);
        assert_eq!(stacks.iter().map(|stack| stack.samples).sum::<u64>(), 5000);
        assert_eq!(profile.culprit(), Some("loop"));
    }

    #[test]
    fn a_stall_that_follows_varied_work_is_named_for_the_stall() {
        // The stall is varied too, and each of its stacks is rarer than any of those before it.
        let mut profile = Profile::default();
        for sample in 0..2000 {
            profile.add(&frames(&format!("work{} sys", sample % 100)));
        }
        for sample in 0..10_000 {
            profile.add(&frames(&format!("leaf{} stall sys", sample % 1000)));
        }
        assert_eq!(profile.culprit(), Some("stall"));
    }

    #[test]
    fn split_work_has_its_heaviest_callees_in_hot() {
        let profile = profile(&[
            (5, "strcmp bind_set new_rule dispatch sys"),
            (3, "vsscanf sscanf alloc_name new_set dispatch sys"),
            (1, "memcpy dispatch sys"),
            (1, "dispatch sys"),
        ]);
        assert_eq!(profile.culprit(), Some("dispatch"));
        let hot = profile.hot("dispatch");
        let hot: Vec<_> = hot.iter().map(|hot| (&*hot.function, hot.share)).collect();
        assert_eq!(hot, [("bind_set", 0.5), ("alloc_name", 0.3), ("memcpy", 0.1)]);
    }

    #[test]
    fn a_caller_is_a_possible_culprit_until_samples_rule_it_out() {
        assert!(profile(&[(4, "callee loop sys")]).possible_culprits().contains(&"loop"));
        assert_eq!(profile(&[(40, "callee loop sys")]).possible_culprits(), ["callee"]);
        let stray = profile(&[(2, "rare loop sys"), (38, "loop sys")]);
        assert_eq!(stray.possible_culprits(), ["loop"]);
    }
}
