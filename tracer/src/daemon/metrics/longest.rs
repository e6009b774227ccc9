//! The longest of some times, such as the spans of each kind, in a sliding minute.

use std::collections::VecDeque;

use tracer_common::Kind;

const WINDOW_SECONDS: u64 = 60;

/// One entry for each second, oldest first.
#[derive(Default)]
pub struct Longest<const N: usize = { Kind::COUNT }>(VecDeque<(u64, [u64; N])>);

fn longer<const N: usize>(a: [u64; N], b: [u64; N]) -> [u64; N] {
    std::array::from_fn(|index| a[index].max(b[index]))
}

impl<const N: usize> Longest<N> {
    /// Adds what has been seen since the last call.
    pub fn update(&mut self, now_ns: u64, seen_ns: [u64; N]) {
        let second = now_ns / 1_000_000_000;
        match self.0.back_mut() {
            Some((last, longest)) if *last >= second => *longest = longer(*longest, seen_ns),
            _ => self.0.push_back((second, seen_ns)),
        }
        self.0.retain(|(at, _)| at + WINDOW_SECONDS > second);
    }

    /// The longest in the window, and in `pending_ns`, which has yet to be added.
    pub fn with(&self, pending_ns: [u64; N]) -> [u64; N] {
        self.0.iter().map(|(_, longest)| *longest).fold(pending_ns, longer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_outlasts_scrapes_and_leaves_after_a_minute() {
        let mut longest = Longest::default();
        let mut at = |second: u64, ns| {
            longest.update(second * 1_000_000_000, [ns; Kind::COUNT]);
            longest.with([0; Kind::COUNT])[0]
        };
        assert_eq!(
            [at(1, 900), at(1, 0), at(30, 5), at(60, 0), at(61, 0), at(90, 0)],
            [900, 900, 900, 900, 5, 0]
        );
    }
}
