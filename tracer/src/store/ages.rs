//! How old each segment is at least, by a clock that nobody can set.
//!
//! A segment's modification time gives its age only if the wall clock was right then and is right
//! now. A clock that is wrong for a moment must not empty the store, so the age is also counted in
//! the machine's uptime, and carried from one daemon to the next in the file `ages`. Time in which
//! the machine was off does not count. If the file is lost, segments only seem younger.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::segment::{self, Segment};

const NAME: &str = "ages";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// A power cut makes the segments seem younger by this much at most.
const SAVE_INTERVAL: Duration = Duration::from_hours(1);

/// A moment by the machine's own count.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Uptime {
    pub boot_id: String,
    pub since_boot: Duration,
}

impl Uptime {
    pub fn now() -> Self {
        let boot_id = crate::kernel::sysctl("random/boot_id").unwrap_or_default();
        Self { boot_id, since_boot: crate::kernel::uptime() }
    }

    /// The time that has surely passed since `earlier`.
    fn since(&self, earlier: &Self) -> Duration {
        if self.boot_id == earlier.boot_id {
            self.since_boot.saturating_sub(earlier.since_boot)
        } else {
            self.since_boot
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Age {
    /// A segment that has another size has been written since.
    bytes: u64,
    age: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Ages {
    /// The moment that the ages are of.
    at: Uptime,
    by_number: BTreeMap<u64, Age>,
    /// `None` if the file lacks a segment.
    #[serde(skip)]
    saved_at: Option<Duration>,
}

impl Ages {
    /// The ages that an earlier daemon left, and a first estimate for the segments that have none.
    pub fn load(dir: &Path, segments: &[Segment], now: Uptime) -> Self {
        let file = segment::open_to_read(&dir.join(NAME)).ok();
        let saved = file.and_then(|file| {
            serde_json::from_reader(BufReader::new(file.take(MAX_FILE_BYTES))).ok()
        });
        let mut ages: Self = saved.unwrap_or_default();
        ages.advance(now);
        for segment in segments {
            // Nothing is known of such a segment, unless it was copied here or touched when it was
            // already old. That owes nothing to what the wall clock says now.
            let age = segment.changed.duration_since(segment.modified).ok();
            let estimate = Age { bytes: segment.bytes, age: age.unwrap_or_default() };
            ages.by_number.entry(segment.number).or_insert(estimate);
        }
        ages
    }

    fn advance(&mut self, now: Uptime) {
        let passed = now.since(&self.at);
        for known in self.by_number.values_mut() {
            known.age = known.age.saturating_add(passed);
        }
        self.at = now;
    }

    /// Brings the ages up to date with the segments that there are now.
    pub fn update(&mut self, segments: &[Segment], now: Uptime) {
        self.advance(now);
        let before = std::mem::take(&mut self.by_number);
        for segment in segments {
            let known = before.get(&segment.number);
            if known.is_none() {
                self.saved_at = None;
            }
            let unchanged = known.filter(|known| known.bytes == segment.bytes);
            let age = unchanged.map_or(Duration::ZERO, |known| known.age);
            self.by_number.insert(segment.number, Age { bytes: segment.bytes, age });
        }
    }

    pub fn of(&self, segment: &Segment) -> Duration {
        self.by_number.get(&segment.number).map_or(Duration::ZERO, |known| known.age)
    }

    pub fn is_due_for_saving(&self) -> bool {
        let is_due = self.saved_at.is_none_or(|at| self.at.since_boot >= at + SAVE_INTERVAL);
        is_due && !self.by_number.is_empty()
    }

    pub fn save(&mut self, dir: &Path) -> io::Result<()> {
        self.saved_at = Some(self.at.since_boot);
        let draft = dir.join(format!("{NAME}.new"));
        let mut file =
            segment::open_private(File::options().write(true).create(true).truncate(true), &draft)?;
        io::Write::write_all(&mut file, &serde_json::to_vec(self)?)?;
        fs::rename(draft, dir.join(NAME))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::incident::Severity;

    fn at(boot_id: &str, hours: u64) -> Uptime {
        Uptime { boot_id: boot_id.into(), since_boot: Duration::from_hours(hours) }
    }

    #[test]
    fn an_age_grows_across_restarts_and_boots_until_its_segment_is_written() {
        let dir = tempfile::tempdir().unwrap();
        let written = SystemTime::UNIX_EPOCH;
        let mut segments = [Segment {
            path: dir.path().into(),
            lane: Severity::Slow,
            number: 1,
            bytes: 100,
            modified: written,
            changed: written,
        }];
        let mut age_at = |now: Uptime, bytes| {
            segments[0].bytes = bytes;
            let mut ages = Ages::load(dir.path(), &segments, now.clone());
            ages.update(&segments, now);
            ages.save(dir.path()).unwrap();
            ages.of(&segments[0]).as_secs() / 3600
        };
        assert_eq!(age_at(at("first", 10), 100), 0);
        assert_eq!(age_at(at("first", 15), 100), 5);
        assert_eq!(age_at(at("second", 2), 100), 7);
        assert_eq!(age_at(at("second", 3), 200), 0);
    }
}
