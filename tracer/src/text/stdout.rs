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
            io::ErrorKind::BrokenPipe => {
                anyhow!("stdout was closed by its reader; keep the pipe open, or write to a file")
            }
            _ => anyhow!("cannot write to stdout: {error}"),
        }
    })
}
