//! kspan's own messages, on stderr.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::Sender;
use log::{Level, LevelFilter, Log, Metadata, Record};

/// How long a message waits to be written before stderr counts as stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const MAX_QUEUED: usize = 256;

/// Lines for the writing thread. It drops the sender beside each once that is written.
static QUEUE: OnceLock<Sender<(String, Sender<()>)>> = OnceLock::new();
static STUCK: AtomicBool = AtomicBool::new(false);

struct Stderr {
    /// The journal takes a line's priority from a prefix.
    to_journal: bool,
}

pub fn init(verbose: bool) {
    if log::set_boxed_logger(Box::new(Stderr { to_journal: is_journal(std::io::stderr()) })).is_ok()
    {
        log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
    }
}

/// From here on, a reader of stderr that stops reading holds up neither a scrape nor shutdown.
/// The thread that this starts has the caller's capabilities.
pub fn write_in_background() {
    let (queue, lines) = crossbeam_channel::bounded::<(String, Sender<()>)>(MAX_QUEUED);
    let drain = move || {
        for (line, _written) in lines {
            write(&line);
            STUCK.store(false, Relaxed);
        }
    };
    if std::thread::Builder::new().name("kspan-log".into()).spawn(drain).is_ok() {
        let _ = QUEUE.set(queue);
    }
}

/// Waits for the line while stderr is being read, so that the last words before an exit get out.
fn send(line: String) {
    let Some(queue) = QUEUE.get() else { return write(&line) };
    let (written, done) = crossbeam_channel::bounded(0);
    if queue.try_send((line, written)).is_ok()
        && !STUCK.load(Relaxed)
        && done.recv_timeout(LONGEST_WAIT).is_err_and(|error| error.is_timeout())
    {
        STUCK.store(true, Relaxed);
    }
}

fn write(line: &str) {
    // There is nowhere left to say that stderr is gone.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Whether systemd connected this stream to the journal.
pub fn is_journal(stream: impl std::os::fd::AsFd) -> bool {
    let identity = rustix::fs::fstat(stream).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    std::env::var("JOURNAL_STREAM").is_ok_and(|journal| identity == Ok(journal))
}

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // Libraries warn of things that kspan handles, and explains better.
        let own = ["kspan", "tracer_ebpf"].iter().any(|name| metadata.target().starts_with(name));
        own || (log::max_level() >= Level::Debug && metadata.level() <= Level::Warn)
    }

    fn log(&self, record: &Record) {
        let prefix = match (record.level(), self.to_journal) {
            (Level::Error, true) => "<3>",
            (Level::Warn, true) => "<4>",
            (Level::Info, true) => "<6>",
            (_, true) => "<7>",
            (Level::Warn, false) => "kspan: warning: ",
            (_, false) => "kspan: ",
        };
        if self.enabled(record.metadata()) {
            send(format!("{prefix}{}\n", record.args()));
        }
    }

    fn flush(&self) {}
}
