//! Keeps the kernel's symbols fresh, while no verdict waits for a file.
//!
//! Modules and BPF programs load after start-up, and may reuse each other's addresses. Reading
//! their names can block behind the very stall that is being reported, so a thread of its own does
//! it. A record that may need newer names is held back until that thread has looked, but only for
//! so long, and the records of other spans go past it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use tracer_common::{Kind, Record};

use super::Status;
use crate::daemon::health::Thread;
use crate::symbols::kallsyms::{SymbolTable, loaded_modules};
use crate::symbols::kernel::KernelSymbols;

/// For this long after a look at the list of modules, names from them are trusted.
const TRUSTED_FOR: Duration = Duration::from_millis(250);
/// Other code that is new is BPF. Its names are worth reading all symbols again only this often.
const BPF_READ_INTERVAL: Duration = Duration::from_secs(30);
/// Listing the modules takes microseconds, and reading every symbol a fraction of a second. A look
/// that takes longer than these is stuck, and records go on with the names that there are.
const MAX_HOLD_FOR_LIST: Duration = Duration::from_secs(1);
const MAX_HOLD_FOR_SYMBOLS: Duration = Duration::from_secs(10);
const MAX_HELD_RECORDS: usize = 2048;
/// A handler up to this number is a vector, and no address.
const LAST_VECTOR: u64 = 0xff;

pub enum Request {
    /// Answer with a table that is right for the modules that are loaded now.
    Look { may_have_new_code: bool },
    /// kspan has loaded programs of its own, whose frames it must be able to recognise.
    ExpectNewPrograms,
}

pub enum Answer {
    /// Code has been loaded, and a new table follows.
    Reading,
    Table(Arc<SymbolTable>),
}

pub struct Loader {
    pub table: Arc<SymbolTable>,
}

impl Loader {
    /// Also returns the cause and the fix if the kernel hides its symbols.
    pub fn read() -> (Self, Option<String>) {
        let table = SymbolTable::read();
        let hidden = table.as_ref().err().map(ToString::to_string);
        (Self { table: table.unwrap_or_default().into() }, hidden)
    }

    /// Runs until `requests` is closed, or nobody takes the answers.
    pub fn run(mut self, requests: &Receiver<Request>, answers: &Sender<Answer>, status: &Status) {
        // Only here, because even this can wait for a module that is stuck.
        let mut known_modules = loaded_modules();
        let mut next_bpf_read = Instant::now();
        loop {
            status.heartbeats.beat(Thread::Symbols);
            let may_have_new_code = match requests.recv_timeout(Duration::from_secs(2)) {
                Ok(Request::Look { may_have_new_code }) => may_have_new_code,
                Ok(Request::ExpectNewPrograms) => {
                    next_bpf_read = Instant::now();
                    continue;
                }
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let modules = loaded_modules();
            if modules != known_modules || (may_have_new_code && Instant::now() >= next_bpf_read) {
                known_modules = modules;
                let _ = answers.send(Answer::Reading);
                next_bpf_read = Instant::now() + BPF_READ_INTERVAL;
                // If the symbols have been hidden since, the old names are better than none.
                self.table = SymbolTable::read().map_or(self.table, Arc::new);
            }
            if answers.send(Answer::Table(self.table.clone())).is_err() {
                return;
            }
        }
    }
}

/// The assembler's side: the symbols, and the records that wait for newer ones.
pub struct Naming {
    pub symbols: KernelSymbols,
    requests: Sender<Request>,
    /// When the look that `symbols` come from was asked for.
    looked_at: Instant,
    /// When the look that is under way was asked for.
    asked_at: Option<Instant>,
    /// How long that look may hold records back.
    max_hold: Duration,
    /// Oldest first, each with the time at which it came.
    held: VecDeque<(Instant, Box<Record>)>,
}

impl Naming {
    pub fn new(table: Arc<SymbolTable>, requests: Sender<Request>, now: Instant) -> Self {
        let symbols = KernelSymbols::new(table);
        Self {
            symbols,
            requests,
            looked_at: now,
            asked_at: None,
            max_hold: MAX_HOLD_FOR_LIST,
            held: VecDeque::new(),
        }
    }

    /// Returns the record, unless it has to wait.
    pub fn admit(&mut self, record: Box<Record>, now: Instant) -> Option<Box<Record>> {
        // A span that is younger than the last look may be in a module that was loaded since.
        let age =
            Duration::from_nanos(record.span.settled_ns.saturating_sub(record.span.started_ns));
        let is_stale = now > self.looked_at + TRUSTED_FOR.min(age);
        let has_loaded_code = self.loaded_code(&record).next().is_some();
        let needs_look = (has_loaded_code && is_stale) || self.may_have_new_code(&record);
        // A span's records must stay in order.
        let follows_held = self.holds(Some(record.span.started_ns));
        if !needs_look && !follows_held {
            return Some(record);
        }
        self.held.push_back((now, record));
        self.ask(now);
        None
    }

    /// Whether a record waits here for the span that started at this time, or for any with `None`.
    pub fn holds(&self, started_ns: Option<u64>) -> bool {
        self.held.iter().any(|(_, held)| started_ns.is_none_or(|ns| held.span.started_ns == ns))
    }

    /// The time of the oldest record that waits here.
    pub fn held_from_ns(&self) -> Option<u64> {
        self.held.front().map(|(_, record)| record.span.settled_ns)
    }

    pub fn take_answer(&mut self, answer: Answer) {
        let Answer::Table(table) = answer else {
            self.max_hold = MAX_HOLD_FOR_SYMBOLS;
            return;
        };
        self.max_hold = MAX_HOLD_FOR_LIST;
        self.looked_at = self.asked_at.take().unwrap_or(self.looked_at);
        if !Arc::ptr_eq(&table, self.symbols.table()) {
            self.symbols = KernelSymbols::new(table);
        }
    }

    /// The oldest held record, if its wait is over.
    pub fn release(&mut self, now: Instant) -> Option<Box<Record>> {
        let (came_at, _) = self.held.front()?;
        let is_stuck = self.asked_at.is_some_and(|asked_at| now > asked_at + self.max_hold);
        if *came_at <= self.looked_at || is_stuck || self.held.len() > MAX_HELD_RECORDS {
            return self.release_regardless();
        }
        self.ask(now);
        None
    }

    /// Has the names of a storm's handlers looked at. A storm sends no records, and it is judged
    /// again and again, so nothing needs to wait.
    pub fn refresh_for(&mut self, handlers: [u64; 2], now: Instant) {
        let table = self.symbols.table();
        if handlers.iter().any(|&address| address > LAST_VECTOR && table.is_loaded_code(address)) {
            self.ask(now);
        }
    }

    /// Whether the addresses of a scan that came at `came_at` can be named, or have waited enough.
    pub fn is_ready_for(
        &mut self,
        mut addresses: impl Iterator<Item = u64>,
        came_at: Instant,
        now: Instant,
    ) -> bool {
        let is_fresh = came_at <= self.looked_at + TRUSTED_FOR;
        if is_fresh || !addresses.any(|address| self.symbols.table().is_loaded_code(address)) {
            return true;
        }
        self.ask(now);
        self.asked_at.is_some_and(|asked_at| now > asked_at + self.max_hold)
    }

    pub fn release_regardless(&mut self) -> Option<Box<Record>> {
        self.held.pop_front().map(|(_, record)| record)
    }

    fn ask(&mut self, now: Instant) {
        if self.asked_at.is_none() {
            self.asked_at = Some(now);
            let may_have_new_code = self.held.iter().any(|(_, held)| self.may_have_new_code(held));
            // The loader runs for as long as this sender exists.
            let _ = self.requests.send(Request::Look { may_have_new_code });
        }
    }

    /// The table has no sizes, so a new BPF program or trampoline seems to be part of the one before it.
    fn may_have_new_code(&self, record: &Record) -> bool {
        let mut functions = self.loaded_code(record).map(|at| self.symbols.table().function_at(at));
        functions.any(|function| function.is_none_or(|(name, _)| name.ends_with(" [bpf]")))
    }

    /// The record's addresses that lie outside the kernel's own code.
    fn loaded_code(&self, record: &Record) -> impl Iterator<Item = u64> {
        let origin = &record.span.origin;
        let handlers = match origin.kind {
            Kind::Hardirq | Kind::Work => [origin.name, origin.detail],
            _ => [0, 0],
        };
        let stack = record.kernel_stack.iter().copied().take(record.kernel_depth.into());
        let addresses = handlers.into_iter().chain(stack).filter(|&address| address > LAST_VECTOR);
        addresses.filter(|&address| self.symbols.table().is_loaded_code(address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &str = "1000 T _stext\n2000 T _etext\n";
    const IN_KERNEL: u64 = 0x1500;
    const IN_MODULE: u64 = 0x90_0010;

    fn table(listing: &str) -> Arc<SymbolTable> {
        SymbolTable::parse(listing.as_bytes()).unwrap().into()
    }

    fn record(span: u64, leaf: u64) -> Box<Record> {
        // SAFETY: all zeroes is a sample of a closed span.
        let mut record: Record = unsafe { std::mem::zeroed() };
        record.span.started_ns = span;
        record.kernel_stack[0] = leaf;
        record.kernel_depth = 1;
        record.into()
    }

    #[test]
    fn only_a_span_in_a_new_module_waits_for_its_names_and_keeps_its_order() {
        let (requests, asked) = crossbeam_channel::unbounded();
        let mut naming = Naming::new(table(KERNEL), requests, Instant::now());
        let now = Instant::now() + Duration::from_secs(1);
        assert!(naming.admit(record(1, IN_MODULE), now).is_none());
        assert!(naming.admit(record(1, IN_KERNEL), now).is_none());
        assert!(naming.admit(record(2, IN_KERNEL), now).is_some());
        assert!(naming.release(now).is_none());
        assert_eq!([Some(1), Some(2), None].map(|span| naming.holds(span)), [true, false, true]);
        assert_eq!(asked.len(), 1);

        naming.take_answer(Answer::Reading);
        assert!(naming.release(now + MAX_HOLD_FOR_LIST * 2).is_none());
        naming.take_answer(Answer::Table(table(&format!("{KERNEL}900000 t spin\t[new]\n"))));
        let leaves = std::iter::from_fn(|| naming.release(now)).map(|each| each.kernel_stack[0]);
        assert_eq!(leaves.collect::<Vec<_>>(), [IN_MODULE, IN_KERNEL]);
        assert_eq!(&*naming.symbols.frame(IN_MODULE).function, "spin [new]");
    }

    #[test]
    fn a_look_vouches_only_for_spans_that_began_before_it() {
        let listing = format!("{KERNEL}900000 t other\t[old]\n");
        let (requests, _asked) = crossbeam_channel::unbounded();
        let mut naming = Naming::new(table(&listing), requests, Instant::now());
        let now = Instant::now() + Duration::from_secs(1);
        assert!(!naming.is_ready_for([IN_MODULE].into_iter(), now, now));
        naming.take_answer(Answer::Table(table(&listing)));
        for (span, age_ms, is_trusted) in [(1, 150, true), (2, 50, false)] {
            let mut record = record(span, IN_MODULE);
            record.span.settled_ns = age_ms * 1_000_000;
            let admitted = naming.admit(record, now + Duration::from_millis(100));
            assert_eq!(admitted.is_some(), is_trusted);
        }
    }

    #[test]
    fn a_look_that_is_stuck_holds_records_back_only_once() {
        let (requests, _asked) = crossbeam_channel::unbounded();
        let mut naming = Naming::new(table(KERNEL), requests, Instant::now());
        let now = Instant::now() + Duration::from_secs(1);
        assert!(naming.admit(record(1, IN_MODULE), now).is_none());
        let later = now + MAX_HOLD_FOR_LIST * 2;
        assert!(naming.admit(record(2, IN_MODULE), later).is_none());
        assert_eq!(std::iter::from_fn(|| naming.release(later)).count(), 2);
    }
}
