//! Standard output, which may be closed or go away.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, anyhow, ensure};

static CLOSED_AT_START: AtomicBool = AtomicBool::new(false);

/// Rust's runtime puts `/dev/null` in the place of a closed stdout, which would swallow every
/// incident in silence. This runs before it.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_IF_CLOSED: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: the call only asks about a descriptor.
        CLOSED_AT_START
            .store(unsafe { libc::fcntl(libc::STDOUT_FILENO, libc::F_GETFD) } < 0, Relaxed);
    }
    note
};

/// The error for a pipe whose reader has ended, as `head` does once it has enough.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed by its reader; keep the pipe open, or write to a file")]
pub struct ReaderGone;

impl ReaderGone {
    pub fn is_cause_of(error: &anyhow::Error) -> bool {
        // An `io::Error` leaves the error that it wraps out of the chain of causes.
        let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        error.is::<Self>() || wrapped.is_some_and(|inner| inner.is::<Self>())
    }
}

pub fn ensure_open() -> Result<()> {
    ensure!(
        !CLOSED_AT_START.load(Relaxed),
        "stdout is closed; redirect it to a file, or to /dev/null"
    );
    Ok(())
}

/// Writes a command's result.
pub fn write(bytes: impl AsRef<[u8]>) -> Result<()> {
    ensure_open()?;
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()).map_err(|error| {
        match error.kind() {
            io::ErrorKind::BrokenPipe => ReaderGone.into(),
            _ => anyhow!("cannot write to stdout: {error}"),
        }
    })
}
