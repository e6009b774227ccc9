//! Room for the file descriptors that tracing takes: one for each CPU, and some for each program.

use std::sync::OnceLock;

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For programs, maps, links, clients and the store.
const BESIDES_CPUS: u64 = 1024;

static LIMIT_AT_START: OnceLock<Rlimit> = OnceLock::new();

/// Raises the soft limit as far as this machine's CPUs need. Call it before any thread starts.
///
/// A failure is left to the call that then finds no descriptor, which names the limit.
pub fn make_room() {
    let cpus = super::cpus::list("possible").map_or(0, |cpus| cpus.len() as u64);
    let limit = *LIMIT_AT_START.get_or_init(|| getrlimit(Resource::Nofile));
    let wanted = (cpus + BESIDES_CPUS).min(limit.maximum.unwrap_or(u64::MAX));
    if limit.current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
    // Once a process has threads, growing its table of descriptors waits for RCU, and so for the
    // very stall that kspan should report. A table never shrinks, so it is grown now.
    let _ = fcntl_dupfd_cloexec(std::io::stderr(), wanted as i32 - 1);
}

/// What gives a command the limit that it would have had without kspan. It makes only one syscall,
/// so it may run between fork and exec.
pub fn restore_limit() -> std::io::Result<()> {
    match LIMIT_AT_START.get() {
        Some(&limit) => Ok(setrlimit(Resource::Nofile, limit)?),
        None => Ok(()),
    }
}
