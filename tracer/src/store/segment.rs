//! The segment files, `slow-N.log` and `lockup-N.log`. Numbers rise across both lanes.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use crate::incident::Severity;

const FORMAT: u64 = 1;
/// A segment's first line is this and its format.
const MAGIC: &str = "kspan-store ";

pub fn header() -> String {
    format!("{MAGIC}{FORMAT}\n")
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub path: PathBuf,
    pub lane: Severity,
    pub number: u64,
    pub bytes: u64,
    /// When it was last written, by the wall clock of that time.
    pub modified: SystemTime,
    /// When it was last written, copied or touched.
    pub changed: SystemTime,
}

pub fn path(dir: &Path, lane: Severity, number: u64) -> PathBuf {
    dir.join(format!("{}-{number:08}.log", lane.label()))
}

fn parse_name(name: &str) -> Option<(Severity, u64)> {
    let (lane, number) = name.strip_suffix(".log")?.split_once('-')?;
    let lane = [Severity::Slow, Severity::Lockup].into_iter().find(|each| each.label() == lane)?;
    // The number is also an offset in the lock file.
    Some((lane, number.parse().ok().filter(|number| (1..1 << 62).contains(number))?))
}

/// Oldest first. Other files in the folder are not the store's.
pub fn list(dir: &Path) -> io::Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let Some((lane, number)) = entry.file_name().to_str().and_then(parse_name) else {
            continue;
        };
        if let Some(metadata) = unless_gone(entry.metadata())?.filter(fs::Metadata::is_file) {
            let changed =
                SystemTime::UNIX_EPOCH + Duration::from_secs(metadata.ctime().max(0) as u64);
            segments.push(Segment {
                path: entry.path(),
                lane,
                number,
                bytes: metadata.len(),
                modified: metadata.modified()?,
                changed,
            });
        }
    }
    segments.sort_by_key(|segment| segment.number);
    Ok(segments)
}

/// The daemon may remove a segment at any moment.
pub fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// What the start of a segment says of its format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    Known,
    /// It differs from the known header in one bit. That can turn the version into 3, 5 or 9, so
    /// no later format may take one of those numbers.
    Flipped,
    Newer(u64),
    /// It is torn or garbled. The lines after it stand or fall by their own checksums.
    Missing,
}

impl Header {
    pub fn parse(start: &[u8]) -> Self {
        let known = header();
        let flipped_bits = start.get(..known.len()).map(|start| {
            start.iter().zip(known.bytes()).map(|(found, known)| (found ^ known).count_ones()).sum()
        });
        let text = String::from_utf8_lossy(start);
        let declared = text.strip_prefix(MAGIC).and_then(|rest| rest.split_whitespace().next());
        match (flipped_bits, declared.and_then(|number| number.parse().ok())) {
            (Some(0u32), _) => Self::Known,
            (Some(1), _) => Self::Flipped,
            (_, Some(format)) if format > FORMAT => Self::Newer(format),
            _ => Self::Missing,
        }
    }
}

/// The header of each segment that is still there.
pub fn headers(dir: &Path) -> io::Result<Vec<(PathBuf, Header)>> {
    let mut headers = Vec::new();
    for segment in list(dir)? {
        if let Some(file) = unless_gone(open_to_read(&segment.path))? {
            let mut start = Vec::new();
            file.take(32).read_to_end(&mut start)?;
            headers.push((segment.path, Header::parse(&start)));
        }
    }
    Ok(headers)
}

pub fn ensure_known(headers: &[(PathBuf, Header)]) -> Result<()> {
    for (path, header) in headers {
        if let Header::Newer(format) = header {
            bail!(
                "{} has format {format}, and this kspan knows only format {FORMAT}; upgrade kspan, move that file away, or choose another folder with --state-dir",
                path.display()
            );
        }
    }
    Ok(())
}

/// Sets a copy of a segment with a flipped header aside, and mends the header, so that the store
/// keeps the segment's incidents. Returns the copy's path.
pub fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let aside = path.with_extension("log.damaged");
    let mut copy = open_private(File::options().write(true).create(true).truncate(true), &aside)?;
    io::copy(&mut open_to_read(path)?, &mut copy)?;
    open_private(File::options().write(true), path)?.write_all(header().as_bytes())?;
    Ok(aside)
}

/// Root may read a folder that another user writes, so no link is followed and no FIFO waited for.
const ONLY_A_FILE: i32 = libc::O_NOFOLLOW | libc::O_NONBLOCK;

pub fn open_to_read(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(ONLY_A_FILE).open(path)
}

/// A file for the service and its group, whatever the umask.
pub fn open_private(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    let file = options.mode(0o640).custom_flags(ONLY_A_FILE).open(path)?;
    // Some file systems have no modes.
    let _ = file.set_permissions(Permissions::from_mode(0o640));
    Ok(file)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn a_name_reads_back_and_a_copy_of_it_is_no_segment(
            lane in prop_oneof![Just(Severity::Slow), Just(Severity::Lockup)],
            number in 1..1u64 << 62,
            affix in "[~#._a-f]{1,4}",
        ) {
            let name = path(Path::new(""), lane, number).display().to_string();
            prop_assert_eq!(parse_name(&name), Some((lane, number)));
            for copy in [format!("{affix}{name}"), format!("{name}{affix}")] {
                prop_assert_eq!(parse_name(&copy), None);
            }
        }
    }
}
