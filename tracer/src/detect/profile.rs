//! The samples of a span, and the function that they point to.

use std::collections::HashMap;

use crate::incident::UNRESOLVED;
use crate::incident::{Frame, Stack, bare_function};

/// Beyond this many distinct stacks, a new one loses leaves until it is one of the known.
const MAX_STACKS: usize = 64;
const OTHER: &str = "[other stacks]";
/// The share of samples that a culprit must be in; less than all, so that it is stable.
const CULPRIT_PERCENT: u64 = 80;

/// Leaves that every kind of work ends in, which would blame nothing in particular.
const GENERIC_PREFIXES: [&str; 39] = [
    "memset",
    "memcpy",
    "memmove",
    "memcmp",
    "pi_mem",
    "pi_clear_page",
    "pi_copy_page",
    "rep_movs",
    "rep_stos",
    "copy_user",
    "copy_to_user",
    "copy_from_user",
    "copy_to_iter",
    "copy_from_iter",
    "arch_copy_",
    "arch_clear_user",
    "copy_page",
    "clear_page",
    "clear_user",
    "raw_spin_",
    "raw_read_",
    "raw_write_",
    "rt_spin_",
    "osq_",
    "mutex_",
    "rwsem_",
    "delay",
    "udelay",
    "const_udelay",
    "read_tsc",
    "ktime_get",
    "sched_clock",
    "preempt_",
    "cond_resched",
    "finish_task_switch",
    "srso_",
    "x86_return_thunk",
    "x86_indirect_",
    "its_return_thunk",
];

fn is_generic(frame: &str) -> bool {
    let name = bare_function(frame).trim_start_matches('_');
    frame == UNRESOLVED
        || name == "schedule"
        || name.ends_with("lock_slowpath")
        || GENERIC_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

#[derive(Clone, Debug, Default)]
pub struct Profile {
    stacks: Vec<Stack>,
    /// Samples that fitted no stack at all.
    others: u64,
}

impl Profile {
    pub fn add(&mut self, mut frames: &[Frame]) {
        while !frames.is_empty() {
            let functions = || frames.iter().map(|frame| &frame.function);
            if let Some(stack) =
                self.stacks.iter_mut().find(|stack| stack.frames.iter().eq(functions()))
            {
                stack.samples += 1;
                return;
            }
            // Past the limit there is still room for the common root of a new stack and a known one.
            let is_root = || {
                self.stacks
                    .iter()
                    .any(|stack| stack.frames.iter().rev().take(frames.len()).eq(functions().rev()))
            };
            if self.stacks.len() < MAX_STACKS || (self.stacks.len() < 2 * MAX_STACKS && is_root()) {
                let offsets = frames.iter().map(|frame| frame.offset).collect();
                self.stacks.push(Stack {
                    samples: 1,
                    frames: functions().cloned().collect(),
                    offsets,
                });
                return;
            }
            frames = &frames[1..];
            self.others += u64::from(frames.is_empty());
        }
    }

    /// Most samples first.
    pub fn stacks(&self) -> Vec<Stack> {
        let mut stacks = self.stacks.clone();
        if self.others > 0 {
            stacks.push(Stack {
                samples: self.others,
                frames: vec![OTHER.into()],
                offsets: vec![0],
            });
        }
        stacks.sort_by_key(|stack| std::cmp::Reverse(stack.samples));
        stacks
    }

    /// The functions in at least `percent` of the samples, deepest first.
    pub fn functions_in(&self, percent: u64) -> Vec<&str> {
        let mut seen: HashMap<&str, (u64, u64)> = HashMap::new();
        for stack in &self.stacks {
            for (from_leaf, frame) in stack.frames.iter().enumerate() {
                if !stack.frames[..from_leaf].contains(frame) {
                    let (samples, depths) = seen.entry(frame).or_default();
                    *samples += stack.samples;
                    *depths += stack.samples * (stack.frames.len() - from_leaf) as u64;
                }
            }
        }
        let total = self.others + self.stacks.iter().map(|stack| stack.samples).sum::<u64>();
        let mut common: Vec<_> =
            seen.into_iter().filter(|(_, (samples, _))| samples * 100 >= total * percent).collect();
        common.sort_by_key(|&(name, (samples, depths))| {
            (std::cmp::Reverse(depths * 1024 / samples), name)
        });
        common.into_iter().map(|(name, _)| name).collect()
    }

    /// The deepest function in nearly all samples that is not a generic leaf.
    pub fn culprit(&self) -> Option<&str> {
        self.functions_in(CULPRIT_PERCENT).into_iter().find(|frame| !is_generic(frame))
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
            profile(&[(9, "native_queued_spin_lock_slowpath _raw_spin_lock evict sys")]).culprit(),
            Some("evict")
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
        assert!(stacks.len() <= 2 * MAX_STACKS);
        assert_eq!(stacks.iter().map(|stack| stack.samples).sum::<u64>(), 5000);
        assert_eq!(profile.culprit(), Some("loop"));
    }
}
