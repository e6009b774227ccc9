//! The assembler's side of the scans: when to ask for one, and naming what it finds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Sender;

use super::decode;
use super::naming::Naming;
use crate::bpf::{RawScan, Shared};
use crate::detect::scan::{Lock, Scan};
use crate::detect::{LockWaits, Observation, ScanSchedule};
use crate::incident::{Frame, WaitReason, bare_function};
use crate::kernel;
use crate::kernel::pods::PodNames;

pub struct Scanning {
    schedule: ScanSchedule,
    requests: Sender<()>,
    /// A scan that waits for newer symbols, and when it came.
    held: Option<(Instant, RawScan)>,
}

impl Scanning {
    pub fn new(requests: Sender<()>) -> Self {
        Self { schedule: ScanSchedule::default(), requests, held: None }
    }

    /// Asks for a scan if tasks have slept for long enough to be worth one.
    pub fn follow_sleepers(&mut self, shared: &Shared, waits: LockWaits, least_block_ns: u64) {
        let now_ns = kernel::now_ns();
        if self.schedule.is_due_for_sleepers(now_ns, shared.sleepers(), waits, least_block_ns) {
            self.request();
        }
    }

    /// Asks for a scan if a long span may be hurting others.
    pub fn follow_span(&mut self, span: &Observation, shared: &Shared) {
        if self.schedule.is_due_for_span(kernel::now_ns(), span, shared.sleepers()) {
            self.request();
        }
    }

    fn request(&self) {
        // The scanner runs for as long as this sender exists.
        let _ = self.requests.send(());
    }

    pub fn take_answer(&mut self, answer: Option<RawScan>) {
        match answer {
            Some(raw) => self.held = Some((Instant::now(), raw)),
            None => self.schedule.finish(kernel::now_ns(), 0),
        }
    }

    pub fn has_scan(&self) -> bool {
        self.held.is_some()
    }

    /// Hands the scan that has come to `judge`, once its addresses can be named, with the number of
    /// waiters that it left out.
    pub fn release<T>(
        &mut self,
        naming: &mut Naming,
        pods: &PodNames,
        judge: impl FnOnce(&Scan, u64) -> T,
    ) -> Option<T> {
        let (_, raw) = self.held.take_if(|(came_at, raw)| {
            let stacks = raw.unnamed.iter().flat_map(|each| each.stack.iter().copied());
            naming.is_ready_for(stacks, *came_at, Instant::now())
        })?;
        let used_ns = kernel::thread_cpu_ns();
        let RawScan { left_out, cost_ns, .. } = raw;
        let outcome = judge(&name(raw, naming, pods), left_out);
        self.schedule.finish(kernel::now_ns(), cost_ns + kernel::thread_cpu_ns() - used_ns);
        Some(outcome)
    }
}

fn name(RawScan { mut scan, unnamed, .. }: RawScan, naming: &mut Naming, pods: &PodNames) -> Scan {
    let mut stacks: HashMap<*const [u64], Arc<[Frame]>> = HashMap::new();
    for (each, raw) in scan.tasks.iter_mut().zip(&unnamed) {
        let symbols = &mut naming.symbols;
        each.name = decode::name(&raw.origin, raw.compat, &each.task.comm, symbols).0;
        let stack = stacks.entry(Arc::as_ptr(&raw.stack));
        each.stack = stack.or_insert_with(|| symbols.stack_off_cpu(&raw.stack).into()).clone();
        each.task.owner = decode::owner(each.task.cgroup.as_deref(), pods);
        each.lock = lock_by_stack(each.lock, &each.stack);
    }
    scan
}

/// Corrects what the kernel's pointers say of a wait by what its stack says.
fn lock_by_stack(lock: Option<Lock>, stack: &[Frame]) -> Option<Lock> {
    let has = |function| stack.iter().any(|frame| bare_function(&frame.function) == function);
    match lock {
        // RCU's booster waits on a lock only to lend its priority to a preempted reader.
        Some(_) if has("rcu_boost_kthread") => None,
        // This lock, which is the one that freezes a file system, records no holder.
        None if has("percpu_rwsem_wait") => {
            Some(Lock { reason: WaitReason::Rwsem, holder: None, certain: false })
        }
        _ => lock,
    }
}
