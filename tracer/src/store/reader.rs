//! Finds the latest record of each incident, in memory that does not grow with the store.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, anyhow, bail};
use serde::Serialize;

use super::line::{self, Head, Line};
use super::lock;
use super::order::Cursor;
use super::query::Query;
use super::segment::{self, Header};
use crate::incident::{Incident, Severity, Stack, State};

/// Far more than a daemon has open at once. Beyond it, an open record is taken to be the last.
const MAX_OPEN: usize = 8192;
/// A page ends early once its records are this long.
const LARGEST_PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Default, Serialize)]
pub struct Page {
    /// In the order of the query.
    pub incidents: Vec<Incident>,
    /// How many incidents match, on all pages.
    pub total: u64,
    /// How many of those are on earlier pages.
    #[serde(skip)]
    pub earlier: u64,
    /// The `after` of the next page, if there is one.
    pub next: Option<Cursor>,
    /// Lines that were passed over: damaged, or with a word that this kspan does not know.
    pub unreadable: u64,
}

/// Where a record is, and the state that it reads as.
#[derive(Clone)]
struct RecordLocation {
    path: Rc<Path>,
    offset: u64,
    length: usize,
    state: State,
}

struct Found {
    /// The one that is listed first is the last here.
    foremost: BTreeMap<Cursor, RecordLocation>,
    total: u64,
    earlier: u64,
    unreadable: u64,
}

/// Chosen incidents, each of which is read only when its turn comes.
pub struct Selection<'a> {
    reader: &'a Reader,
    locations: std::vec::IntoIter<RecordLocation>,
    /// The records so far that were passed over.
    pub unreadable: u64,
}

impl Iterator for Selection<'_> {
    type Item = Result<Incident>;

    fn next(&mut self) -> Option<Self::Item> {
        self.locations.find_map(|location| {
            let incident = self.reader.load(&location).transpose();
            self.unreadable += u64::from(incident.is_none());
            incident
        })
    }
}

/// The search for an id, or for the start or the end of one.
struct IdSearch<'a> {
    wanted: &'a str,
    exact: Option<RecordLocation>,
    /// Two are enough to show that the part is ambiguous.
    partial: Vec<(String, RecordLocation)>,
}

impl<'a> IdSearch<'a> {
    fn new(wanted: &'a str) -> Self {
        Self { wanted: wanted.trim(), exact: None, partial: Vec::new() }
    }

    fn consider(&mut self, id: &str, location: &RecordLocation) {
        if id == self.wanted {
            self.exact = Some(location.clone());
        } else if self.partial.len() < 2
            && (id.starts_with(self.wanted) || id.ends_with(self.wanted))
        {
            self.partial.push((id.to_owned(), location.clone()));
        }
    }

    fn finish(self) -> Result<Option<RecordLocation>> {
        let wanted = self.wanted;
        match (&self.exact, self.partial.as_slice()) {
            _ if wanted.is_empty() => Ok(None),
            (Some(location), _) | (None, [(_, location)]) => Ok(Some(location.clone())),
            (None, []) => Ok(None),
            (None, [(one, _), (other, _), ..]) => {
                bail!(Ambiguous(format!(
                    "`{wanted}` fits both {one} and {other}; give more of the id"
                )))
            }
        }
    }
}

/// It takes no lock, and sees the store as it is at each call.
#[derive(Clone, Debug)]
pub struct Reader {
    dir: PathBuf,
}

impl Reader {
    pub fn open(dir: &Path) -> Result<Self> {
        let reader = Self { dir: dir.into() };
        segment::ensure_known(&segment::headers(dir).map_err(|error| reader.explain(&error))?)?;
        Ok(reader)
    }

    /// The incident with this id, or the only one whose id starts or ends with it.
    pub fn get(&self, id: &str) -> Result<Option<Incident>> {
        let location = self.find(&[id])?.pop().flatten();
        location.map_or(Ok(None), |location| self.load(&location))
    }

    /// As [`Self::get`], for an id that a user expects to be there.
    pub fn require(&self, id: &str) -> Result<Incident> {
        self.get(id)?.ok_or_else(|| self.no_such_incident(id))
    }

    fn no_such_incident(&self, id: &str) -> anyhow::Error {
        anyhow!(
            "there is no incident `{id}` in {}; `kspan incidents` lists them",
            self.dir.display()
        )
    }

    /// Where to find each of `ids`, from one pass over the store.
    fn find(&self, ids: &[&str]) -> Result<Vec<Option<RecordLocation>>> {
        let mut searches: Vec<_> = ids.iter().map(|id| IdSearch::new(id)).collect();
        self.scan(|head, location| {
            searches.iter_mut().for_each(|search| search.consider(&head.id, &location))
        })
        .map_err(|error| self.explain(&error))?;
        searches.into_iter().map(IdSearch::finish).collect()
    }

    /// The incidents with these ids, in that order. One that is named twice counts once.
    pub fn select_named(&self, ids: &[&str]) -> Result<Selection<'_>> {
        let mut locations = Vec::new();
        let mut seen = HashSet::new();
        for (id, location) in ids.iter().zip(self.find(ids)?) {
            let location = location.ok_or_else(|| self.no_such_incident(id))?;
            if seen.insert((location.path.clone(), location.offset)) {
                locations.push(location);
            }
        }
        Ok(Selection { reader: self, locations: locations.into_iter(), unreadable: 0 })
    }

    /// Every incident that matches, in order, and not only a page of them.
    pub fn select(&self, query: &Query) -> Result<Selection<'_>> {
        let found = self.search(query, query.limit.unwrap_or(usize::MAX), |_| {})?;
        let locations: Vec<_> = found.foremost.into_values().rev().collect();
        Ok(Selection {
            reader: self,
            locations: locations.into_iter(),
            unreadable: found.unreadable,
        })
    }

    /// The locations of the first `count` incidents that match, from one pass over the store.
    fn search(&self, query: &Query, count: usize, mut visit: impl FnMut(&Head)) -> Result<Found> {
        let matches = query.matcher();
        let mut foremost = BTreeMap::new();
        let mut total = 0;
        let mut earlier = 0;
        let unreadable = self.scan(|head, location| {
            if !matches(&head) {
                return;
            }
            visit(&head);
            total += 1;
            let cursor = Cursor::of(&head, query.order());
            if query.after.as_ref().is_none_or(|after| cursor < *after) {
                foremost.insert(cursor, location);
            } else {
                earlier += 1;
            }
            if foremost.len() > count {
                foremost.pop_first();
            }
        });
        let unreadable = unreadable.map_err(|error| self.explain(&error))?;
        Ok(Found { foremost, total, earlier, unreadable })
    }

    pub fn list(&self, query: &Query) -> Result<Page> {
        self.list_and_visit(query, |_| {})
    }

    /// `visit` sees every incident that matches, on whichever page it is.
    pub(super) fn list_and_visit(&self, query: &Query, visit: impl FnMut(&Head)) -> Result<Page> {
        let size = query.page_size();
        // One more than fits shows that there is a next page.
        let Found { foremost, total, earlier, unreadable } = self.search(query, size + 1, visit)?;
        let mut page = Page { total, earlier, unreadable, ..Page::default() };
        let mut bytes = 0;
        let mut last = None;
        for (index, (cursor, location)) in foremost.into_iter().rev().enumerate() {
            if index == size || bytes > LARGEST_PAGE_BYTES {
                page.next = last;
                break;
            }
            bytes += location.length;
            last = Some(cursor);
            match self.load(&location)? {
                Some(incident) => page.incidents.push(incident),
                None => page.unreadable += 1,
            }
        }
        Ok(page)
    }

    /// Visits every incident, with a way to read its stacks. Returns how many lines could not be read.
    pub(super) fn visit_all(
        &self,
        mut visit: impl FnMut(Head, &dyn Fn() -> Vec<Stack>),
    ) -> Result<u64> {
        let unreadable = self.scan(|head, location| {
            let incident = || self.load(&location).ok().flatten();
            visit(head, &|| incident().map(|incident| incident.stacks).unwrap_or_default());
        });
        unreadable.map_err(|error| self.explain(&error))
    }

    /// Visits each incident's latest record, and returns how many lines could not be read.
    fn scan(&self, mut visit: impl FnMut(Head, RecordLocation)) -> io::Result<u64> {
        let mut open: HashMap<String, (Head, RecordLocation)> = HashMap::new();
        let mut unreadable = 0;
        let mut buffer = Vec::new();
        // An incident only moves from the first lane to the second, which is listed after it has.
        for lane in [Severity::Slow, Severity::Lockup] {
            for segment in segment::list(&self.dir)?.iter().filter(|each| each.lane == lane) {
                let Some(file) = segment::unless_gone(segment::open_to_read(&segment.path))? else {
                    continue;
                };
                let is_live = lock::is_live(&self.dir, segment.number);
                let path: Rc<Path> = segment.path.as_path().into();
                let mut source = BufReader::with_capacity(64 << 10, file);
                let mut offset = 0;
                let start = source.fill_buf()?;
                // The daemon has only just made it. A second read could take the header for a record.
                if start.is_empty() {
                    continue;
                }
                // The flipped bit may be in the header's newline, so the header is skipped by its length.
                if matches!(Header::parse(start), Header::Known | Header::Flipped) {
                    source.consume(segment::header().len());
                    offset = segment::header().len() as u64;
                }
                while let Some(length) = line::read(&mut source, &mut buffer)? {
                    match line::skim(&buffer) {
                        Some(Line::Record(head)) => {
                            let mut head = *head;
                            open.remove(&head.id);
                            let has_more = head.state == State::Open;
                            if has_more && !is_live {
                                head.state = State::Abandoned;
                            }
                            let path = path.clone();
                            let length = buffer.len();
                            let state = head.state;
                            let location = RecordLocation { path, offset, length, state };
                            if has_more && open.len() < MAX_OPEN {
                                open.insert(head.id.clone(), (head, location));
                            } else {
                                visit(head, location);
                            }
                        }
                        Some(Line::Moved(id)) => drop(open.remove(&id)),
                        None => unreadable += 1,
                    }
                    offset += length;
                }
            }
        }
        open.into_values().for_each(|(head, location)| visit(head, location));
        Ok(unreadable)
    }

    fn load(&self, location: &RecordLocation) -> Result<Option<Incident>> {
        let mut line = vec![0; location.length];
        let read = segment::open_to_read(&location.path)
            .and_then(|file| file.read_exact_at(&mut line, location.offset));
        let found = segment::unless_gone(read).map_err(|error| self.explain(&error))?;
        let incident = found.and_then(|()| line::decode(&line));
        Ok(incident.map(|incident| Incident { state: location.state, ..incident }))
    }

    fn explain(&self, error: &io::Error) -> anyhow::Error {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "use sudo, or join the group that owns the folder",
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                "start `kspan run` first, or name its folder with --state-dir"
            }
            _ => "check the disk",
        };
        anyhow!("cannot read the incidents in {} ({error}); {fix}", self.dir.display())
    }
}

/// The error for a part of an id that fits more than one incident.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Ambiguous(String);
