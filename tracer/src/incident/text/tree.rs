//! An incident's samples as a call tree that fits in a report.

use std::cmp::Reverse;

use crate::incident::{CallTree, Incident};

const MAX_LINES: usize = 24;
/// The outermost frames are much the same in every stack, so only this many callers are shown.
const MAX_CALLERS: usize = 12;
/// A branch with a smaller share is left out, unless it leads to the culprit.
const MIN_PERCENT: u64 = 10;

/// The lines of the tree, callers first.
pub fn lines(incident: &Incident) -> Vec<String> {
    let tree = CallTree::of(&incident.stacks);
    let to_culprit = incident.culprit.as_deref().and_then(|name| heaviest_path_to(&tree, name));
    let trunk = to_culprit.clone().unwrap_or_else(|| heaviest_path(&tree));
    let hidden_callers = trunk.len().saturating_sub(MAX_CALLERS + 1);
    let drawing = Drawing {
        all_samples: tree.samples,
        trunk: &trunk,
        culprit: to_culprit.and_then(|path| path.last().copied()),
    };
    let top = match hidden_callers {
        0 => drawing.callees(&tree),
        _ => vec![trunk[hidden_callers]],
    };

    // Deeper levels are given up until the tree fits, but the trunk is always whole.
    let trunk_levels = trunk.len() - hidden_callers;
    let mut lines = Vec::new();
    for levels in (trunk_levels..=MAX_LINES).rev() {
        lines.clear();
        top.iter().for_each(|node| drawing.draw(node, 0, levels, &mut lines));
        if lines.len() <= MAX_LINES {
            break;
        }
    }
    if hidden_callers > 0 {
        lines.insert(0, format!("      ({hidden_callers} more above)"));
    }
    lines
}

fn heaviest_path_to<'a>(tree: &'a CallTree, function: &str) -> Option<Vec<&'a CallTree>> {
    let mut heaviest: Option<(u64, Vec<&CallTree>)> = None;
    tree.walk(&mut |path| {
        let node = path[path.len() - 1];
        let is_heavier = heaviest.as_ref().is_none_or(|(samples, _)| node.samples > *samples);
        if *node.function == *function && is_heavier {
            heaviest = Some((node.samples, path.to_vec()));
        }
    });
    heaviest.map(|(_, path)| path)
}

fn heaviest_path(tree: &CallTree) -> Vec<&CallTree> {
    fn heaviest_callee(node: &CallTree) -> Option<&CallTree> {
        node.callees.iter().min_by_key(|callee| Reverse(callee.samples))
    }
    std::iter::successors(heaviest_callee(tree), |node| heaviest_callee(node)).collect()
}

fn is_among(node: &CallTree, nodes: &[&CallTree]) -> bool {
    nodes.iter().any(|other| std::ptr::eq(*other, node))
}

struct Drawing<'a> {
    all_samples: u64,
    /// The path to the culprit, or else the heaviest one.
    trunk: &'a [&'a CallTree],
    culprit: Option<&'a CallTree>,
}

impl Drawing<'_> {
    /// The callees that are worth a line, heaviest first.
    fn callees<'n>(&self, node: &'n CallTree) -> Vec<&'n CallTree> {
        let mut callees: Vec<_> = node.callees.iter().collect();
        callees
            .retain(|callee| self.percent(callee) >= MIN_PERCENT || is_among(callee, self.trunk));
        callees.sort_by_key(|callee| Reverse(callee.samples));
        callees
    }

    fn percent(&self, node: &CallTree) -> u64 {
        (node.samples as f64 * 100.0 / self.all_samples as f64).round() as u64
    }

    fn draw(&self, node: &CallTree, level: usize, levels: usize, lines: &mut Vec<String>) {
        if level == levels {
            return;
        }
        let percent = self.percent(node);
        let mark = if is_among(node, self.culprit.as_slice()) { "  <- culprit" } else { "" };
        lines.push(format!("{percent:>3}%  {:level$}{}{mark}", "", node.function));
        for callee in self.callees(node) {
            self.draw(callee, level + 1, levels, lines);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::incident::Stack;

    #[test]
    fn a_deep_and_varied_profile_gives_a_small_tree_with_the_culprit_and_each_branch() {
        let chain = |name: &str, length| (0..length).map(|at| format!("{name}{at}")).collect();
        let stack = |branch: &str| {
            let parts: [Vec<String>; 3] = [chain(branch, 20), chain("loop", 1), chain("entry", 30)];
            let frames = parts.concat().into_iter().map(Into::into).collect();
            Stack { samples: 5, frames, offsets: Vec::new() }
        };
        let stacks = ["a", "b", "c"].map(stack).into();
        let incident = Incident { stacks, culprit: Some("loop0".into()), ..Incident::example() };
        let lines = lines(&incident);
        assert!(lines.len() <= MAX_LINES + 1, "{lines:#?}");
        for end in ["loop0  <- culprit", "a19", "b19", "c19"] {
            assert!(lines.iter().any(|line| line.ends_with(end)), "{end} in {lines:#?}");
        }
    }
}
