//! The records of one source: a store, or JSON lines in a file or on stdin.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;

use crate::incident::Stack;
use crate::store::line::Head;
use crate::store::{Reader, segment};

const STDIN: &str = "-";
const BUFFER_BYTES: usize = 256 << 10;
/// Far longer than any record. It stops the reading of a device or a disk image.
const LONGEST_LINE_BYTES: usize = 32 << 20;
/// A file that starts with this many lines and no record is some other kind of file.
const MAX_LEADING_DAMAGED: u64 = 100_000;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const NO_RECORDS: &str = "it holds no incident record; give a state folder, or what \
    `--format json` or `kspan incidents export` wrote";

/// Takes a record, and a way to get its stacks. Those are most of its bytes, and are seldom needed.
pub type Visit<'a> = dyn FnMut(Head, &dyn Fn() -> Vec<Stack>) -> Result<()> + 'a;

/// Returns the number of damaged lines.
pub fn read(source: &Path, visit: &mut Visit) -> Result<u64> {
    if source == Path::new(STDIN) {
        read_lines(io::stdin().lock(), visit).context("cannot read stdin")
    } else if source.is_dir() {
        read_store(source, visit)
    } else {
        let file = File::open(source).map_err(anyhow::Error::new);
        file.and_then(|file| read_lines(file, visit))
            .with_context(|| format!("cannot read {}", source.display()))
    }
}

fn read_store(dir: &Path, visit: &mut Visit) -> Result<u64> {
    let store = Reader::open(dir)?;
    // A folder of many hosts' stores must not pass for one host that has had no incident.
    let is_store = !segment::list(dir)?.is_empty()
        || dir.join("lock").exists()
        || fs::read_dir(dir)?.next().is_none();
    ensure!(
        is_store,
        "{0} is no store; to read the stores or files in it, write {0}/*",
        dir.display()
    );
    let mut outcome = Ok(());
    let damaged = store.visit_all(|head, stacks| {
        if outcome.is_ok() {
            outcome = visit(head, stacks);
        }
    })?;
    outcome.map(|()| damaged)
}

/// The text of a file that may have been compressed, or saved as UTF-16.
fn decoded<'a>(input: impl Read + 'a) -> io::Result<impl BufRead + 'a> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    let bytes: Box<dyn Read> = match input.fill_buf()?.starts_with(&GZIP_MAGIC) {
        true => Box::new(MultiGzDecoder::new(input)),
        false => Box::new(input),
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(bytes);
    Ok(BufReader::with_capacity(BUFFER_BYTES, text))
}

/// Without what editors put around a line, and the zeroes that a power failure leaves before one.
fn trimmed(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\0' | '\x1a'))
}

/// Adds a line to `text`, and says whether there was one.
fn append_line(input: &mut impl BufRead, text: &mut Vec<u8>) -> Result<bool> {
    let room = (LONGEST_LINE_BYTES - text.len()) as u64;
    let length = input.take(room).read_until(b'\n', text)?;
    ensure!(text.len() < LONGEST_LINE_BYTES, "a line is over the limit of 32 MiB");
    Ok(length > 0)
}

/// Reads one line, or all the lines of an object that `jq` or the like has spread out.
fn read_record(input: &mut impl BufRead, text: &mut Vec<u8>) -> Result<bool> {
    text.clear();
    if !append_line(input, text)? {
        return Ok(false);
    }
    let is_spread_out =
        text.len() < 16 && str::from_utf8(text).is_ok_and(|line| trimmed(line) == "{");
    // Only the next record starts with an opening brace, and only this one's end with a closing one.
    while is_spread_out
        && let Some(&first) = input.fill_buf()?.first().filter(|&&byte| byte != b'{')
    {
        append_line(input, text)?;
        if first == b'}' {
            break;
        }
    }
    Ok(true)
}

fn stacks_of(json: &str) -> Vec<Stack> {
    #[derive(Deserialize)]
    struct Record {
        stacks: Vec<Stack>,
    }
    serde_json::from_str(json).map(|Record { stacks }| stacks).unwrap_or_default()
}

/// Whether a compressed file is cut short or damaged here. What follows cannot be read.
fn is_broken_gzip(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput))
}

fn read_lines(input: impl Read, visit: &mut Visit) -> Result<u64> {
    let mut input = decoded(input)?;
    let mut text = Vec::new();
    let mut has_record = false;
    let mut damaged = 0;
    loop {
        match read_record(&mut input, &mut text) {
            Ok(true) => {}
            Ok(false) => break,
            Err(error) if is_broken_gzip(&error) => {
                damaged += 1;
                break;
            }
            Err(error) => return Err(error),
        }
        let json = str::from_utf8(&text).map(trimmed);
        if json == Ok("") {
            continue;
        }
        match json.ok().and_then(|json| Some((serde_json::from_str(json).ok()?, json))) {
            Some((head, json)) => {
                has_record = true;
                visit(head, &|| stacks_of(json))?;
            }
            None => damaged += 1,
        }
        ensure!(has_record || damaged < MAX_LEADING_DAMAGED, NO_RECORDS);
    }
    // One damaged line alone is what a host leaves if it dies while it writes its first record.
    ensure!(has_record || damaged <= 1, NO_RECORDS);
    Ok(damaged)
}
