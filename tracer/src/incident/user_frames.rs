//! Frames of a user stack that have no name, and what it takes to name them later.

use serde::{Deserialize, Serialize};

use super::Incident;

/// A frame in a file that has no symbol for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnresolvedFrame {
    /// Its index in the user stack.
    pub depth: usize,
    /// The path, as the process sees it.
    pub file: String,
    /// Bytes into the file. Unlike an address, it says nothing of the process's layout in memory.
    pub offset: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_id: Option<String>,
}

impl Incident {
    /// The user stack for people. A frame with no name reads `libfoo.so+0x1a2b` if its file is known.
    pub fn readable_user_stack(&self) -> Vec<String> {
        let mut frames = self.user_stack.clone();
        for UnresolvedFrame { depth, file, offset, .. } in &self.unresolved_user_frames {
            if let Some(frame) = frames.get_mut(*depth) {
                let file_name = file.rsplit('/').next().unwrap_or(file);
                *frame = format!("{file_name}+{offset:#x}");
            }
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::incident::text;

    #[test]
    fn a_report_shows_the_file_of_a_frame_that_has_no_name() {
        let frame =
            |depth| UnresolvedFrame { depth, file: "/opt/db".into(), offset: 26, build_id: None };
        let incident =
            Incident { unresolved_user_frames: vec![frame(1), frame(9)], ..Incident::example() };
        assert!(text::report(&incident).contains("user    munmap < db+0x1a\n"));
    }
}
