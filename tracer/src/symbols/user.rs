//! User-space frames, and the path of their program.
//!
//! Reading a process's mappings takes its mmap lock, which the stuck task may hold for as long as
//! it is stuck. So each look-up runs on a thread of its own, and nobody has to wait for it.

use std::sync::Arc;
use std::time::Duration;

use blazesym::ErrorKind;
use blazesym::symbolize::source::{Process, Source};
use blazesym::symbolize::{Input, ProcessMemberInfo, Symbolized, Symbolizer};
use caps::Capability;
use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::{
    UNRESOLVED, call_site, log_unreadable, path_text, table_limit, truncation, unresolved,
};
use crate::incident::UnresolvedFrame;
use crate::kernel::{self, privileges};
use crate::text::untrusted;

/// What it takes to read the mappings and the files of other users' processes.
pub const CAPABILITIES: [Capability; 3] = [
    Capability::CAP_SYS_PTRACE,
    Capability::CAP_DAC_READ_SEARCH,
    Capability::CAP_CHECKPOINT_RESTORE,
];

const MAX_THREADS: usize = 8;
/// So that one stuck process leaves room for the others.
const MAX_PER_PROCESS: usize = 2;
const LONGEST_NAME_BYTES: usize = 256;

/// The names of a stack's frames, leaf first. The symbolizer lives for one call, so that it keeps
/// no file of a dead process open.
pub fn resolve(pid: u32, addresses: &[u64]) -> Vec<String> {
    let sites: Vec<_> =
        addresses.iter().enumerate().map(|(depth, &address)| call_site(depth, address)).collect();
    truncation::survive(|| look_up(pid, &sites))
}

fn look_up(pid: u32, addresses: &[u64]) -> Vec<String> {
    let map_files = privileges::has(Capability::CAP_CHECKPOINT_RESTORE)
        || privileges::has(Capability::CAP_SYS_ADMIN);
    let symbolizer = Symbolizer::builder()
        .enable_code_info(false)
        .set_process_dispatcher(move |member: ProcessMemberInfo| {
            Ok(table_limit::dispatch(member, map_files))
        })
        .build();
    let source = Source::Process(Process {
        debug_syms: false,
        // Any user can put anything at a perf map's path.
        perf_map: false,
        map_files,
        ..Process::new(pid.into())
    });
    // In a pid namespace, the id would name some other process.
    if !kernel::in_host_pid_namespace() {
        return vec![UNRESOLVED.to_owned(); addresses.len()];
    }
    match symbolizer.symbolize(&source, Input::AbsAddr(addresses)) {
        Ok(symbols) => symbols.iter().map(name).collect(),
        // One unreadable file fails the whole stack, so each frame gets a try of its own.
        Err(_) => {
            let name_alone =
                |&address| match symbolizer.symbolize_single(&source, Input::AbsAddr(address)) {
                    Ok(symbol) => name(&symbol),
                    // The process has ended, which is common and no fault.
                    Err(error) if error.kind() == ErrorKind::NotFound => UNRESOLVED.to_owned(),
                    Err(error) => {
                        log_unreadable(&format!("a file of process {pid}"), &format!("{error:#}"));
                        UNRESOLVED.to_owned()
                    }
                };
            addresses.iter().map(name_alone).collect()
        }
    }
}

fn name(symbol: &Symbolized) -> String {
    symbol.as_sym().map_or(UNRESOLVED.to_owned(), |symbol| {
        untrusted::text(
            symbol.name[..symbol.name.floor_char_boundary(LONGEST_NAME_BYTES)].as_bytes(),
        )
    })
}

/// The names of a stack's real frames, and the places of those that have none.
fn stack(pid: u32, addresses: &[u64]) -> (Vec<String>, Vec<UnresolvedFrame>) {
    let mut frames = resolve(pid, addresses);
    let unresolved = match kernel::in_host_pid_namespace() {
        true => unresolved::locate(pid, &frames, addresses),
        false => Vec::new(),
    };
    // Code without frame pointers leaves a tail of words that are no return addresses.
    let last_named = frames.iter().rposition(|frame| frame != UNRESOLVED);
    let last_in_code = last_named.max(unresolved.last().map(|frame| frame.depth));
    frames.truncate(last_in_code.unwrap_or(0) + 1);
    (frames, unresolved)
}

/// The path of a process's program, as that process sees it.
fn program(pid: u32) -> Option<String> {
    // In a pid namespace, the id would name some other process.
    if !kernel::in_host_pid_namespace() {
        return None;
    }
    let link = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    Some(path_text(link.as_os_str().as_encoded_bytes()))
}

/// What a look-up has found so far.
#[derive(Clone, Default)]
pub struct Found {
    pub exe: Option<String>,
    pub frames: Option<Vec<String>>,
    pub unresolved: Vec<UnresolvedFrame>,
}

/// A look-up that may still be under way.
pub struct Lookup {
    found: Arc<Mutex<Found>>,
    /// Nothing is ever sent. The channel closes when the look-up ends.
    ended: Receiver<()>,
}

impl Lookup {
    pub fn wait(&self, longest: Duration) -> Found {
        let _ = self.ended.recv_timeout(longest);
        self.found.lock().clone()
    }
}

#[derive(Default)]
pub struct Resolver {
    /// The process of each look-up.
    running: Arc<Mutex<Vec<u32>>>,
}

impl Resolver {
    /// Starts a look-up, unless too many are stuck already.
    pub fn start(&self, pid: u32, addresses: Vec<u64>) -> Option<Lookup> {
        let (running, ended) = crossbeam_channel::bounded(0);
        let found = Arc::<Mutex<Found>>::default();
        let lookup = Lookup { found: found.clone(), ended };
        let permit = LookupPermit::take(&self.running, pid)?;
        let body = move || {
            // This needs no mmap lock, so it is known even if the frames never are.
            let exe = program(pid);
            found.lock().exe.clone_from(&exe);
            let (frames, unresolved) = stack(pid, &addresses);
            *found.lock() = Found { exe, frames: Some(frames), unresolved };
            drop(permit);
            drop(running);
        };
        std::thread::Builder::new().name("kspan-user-syms".into()).spawn(body).ok().map(|_| lookup)
    }
}

/// One of the permits for a look-up, given back however its thread ends.
struct LookupPermit {
    running: Arc<Mutex<Vec<u32>>>,
    pid: u32,
}

impl LookupPermit {
    fn take(running: &Arc<Mutex<Vec<u32>>>, pid: u32) -> Option<Self> {
        let mut pids = running.lock();
        let own = pids.iter().filter(|other| **other == pid).count();
        (pids.len() < MAX_THREADS && own < MAX_PER_PROCESS).then(|| {
            pids.push(pid);
            Self { running: running.clone(), pid }
        })
    }
}

impl Drop for LookupPermit {
    fn drop(&mut self) {
        let mut pids = self.running.lock();
        if let Some(at) = pids.iter().position(|pid| *pid == self.pid) {
            pids.swap_remove(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stuck_process_leaves_permits_for_the_others() {
        let running = Arc::default();
        let stuck: Vec<_> =
            (0..MAX_THREADS).filter_map(|_| LookupPermit::take(&running, 1)).collect();
        assert!(stuck.len() == MAX_PER_PROCESS && LookupPermit::take(&running, 2).is_some());
        drop(stuck);
        assert!(LookupPermit::take(&running, 1).is_some());
    }
}
