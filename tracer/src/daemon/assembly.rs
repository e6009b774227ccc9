//! Feeds the assembler with records and the time, and counts what it reports.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, Sender, select};
use tracer_common::{Kind, Record};

use super::naming::{Answer, Naming};
use super::upkeep::UpkeepRequest;
use super::{Status, decode};
use crate::daemon::health::{Dropped, Thread};
use crate::daemon::metrics::Now;
use crate::daemon::queue::{Queue, Urgency};
use crate::detect::{Assembler, Host, Report, StormDetector};
use crate::incident::{Incident, Trigger};
use crate::kernel;
use crate::policy::Policy;

const TICK: Duration = Duration::from_millis(250);

/// Runs until `records` is closed and empty.
pub fn run(
    records: &Receiver<Box<Record>>,
    reports: &Queue<Report>,
    mut naming: Naming,
    answers: &Receiver<Answer>,
    upkeep: &Sender<UpkeepRequest>,
    status: &Status,
) {
    let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) as u32;
    let mut configured = status.policy.lock().clone();
    let mut assembler = Assembler::new(enforceable(&configured, status), seed);
    let mut storms: Vec<_> = (0..status.shared.slots).map(|_| StormDetector::default()).collect();
    let kernel_release: Arc<str> = kernel::release().into();
    let last_loss = Cell::new((0, 0));
    let host_now = || {
        let (lost_events, now_ns) = (status.lost_records(), kernel::now_ns());
        last_loss.update(|last| if last.0 == lost_events { last } else { (lost_events, now_ns) });
        Host {
            now_ns,
            now: SystemTime::now(),
            lost_events,
            lost_ns: last_loss.get().1,
            exits_hooked_ns: *status.exits_hooked_ns.lock(),
            kernel_release: kernel_release.clone(),
            preempt_model: status.preemption.lock().model.as_str().into(),
        }
    };
    // BPF leaves out of the longest spans those that only the assembler can vouch for.
    let note_length = |incident: &Incident| {
        if incident.estimated && incident.trigger != Trigger::IrqStorm {
            let lengths_ns =
                Kind::ALL.map(|kind| if kind == incident.kind { incident.kernel_ns } else { 0 });
            status.longest.lock().update(kernel::now_ns(), lengths_ns);
        }
    };
    let publish = |report: Report| {
        note_length(&report.incident);
        status.incidents.lock().count(&report.incident, report.reached, Now::read());
        let urgency = Urgency::of(&report);
        if !reports.offer(report, urgency) {
            status.drops.add(Dropped::Backlog, 1);
        }
    };

    let observe = |record: &Record, naming: &mut Naming, assembler: &mut Assembler| {
        let observation = decode::record(record, &mut naming.symbols, status);
        assembler.observe(observation, &host_now()).into_iter().for_each(publish);
    };

    let (mut next_tick, mut had_suspect) = (Instant::now(), false);
    loop {
        let mut ready = None;
        select! {
            recv(records) -> record => match record {
                Ok(record) => ready = naming.admit(record, Instant::now()),
                Err(_) => break,
            },
            recv(answers) -> answer => answer.into_iter().for_each(|answer| naming.take_answer(answer)),
            default(next_tick.saturating_duration_since(Instant::now())) => {}
        }
        let latest = status.policy.lock().clone();
        if !Arc::ptr_eq(&latest, &configured) {
            assembler.policy = enforceable(&latest, status);
            configured = latest;
        }
        while let Some(record) = ready.take().or_else(|| naming.release(Instant::now())) {
            observe(&record, &mut naming, &mut assembler);
        }
        if status.features.syscalls_on_demand && assembler.has_suspect() != had_suspect {
            had_suspect ^= true;
            // Upkeep outlives this thread.
            let _ = upkeep.send(UpkeepRequest::Suspect(had_suspect));
        }
        if Instant::now() < next_tick {
            continue;
        }
        next_tick = Instant::now() + TICK;
        status.heartbeats.beat(Thread::Assembler);
        let host = host_now();
        for (cpu, detector) in (0..).zip(&mut storms) {
            if let Some(storm) =
                detector.read(cpu, kernel::now_ns(), status.shared.interrupt_load(cpu))
            {
                naming.refresh_for([storm.name, storm.callback], Instant::now());
                assembler
                    .observe_storm(&storm, decode::storm(&storm, &mut naming.symbols), &host)
                    .into_iter()
                    .for_each(publish);
            }
        }
        assembler.expire(&host).into_iter().for_each(publish);
        let open = assembler.open(&host);
        status.incidents.lock().follow(&open, Now::read());
        open.iter().for_each(note_length);
        *status.open.lock() = open;
        status.drops.raise_to(Dropped::TooManySpans, assembler.crowded_out);
    }
    while let Some(record) = naming.release_regardless() {
        observe(&record, &mut naming, &mut assembler);
    }
    assembler.abandon(&host_now()).into_iter().for_each(publish);
}

/// Where cgroups cannot be read, a filter on them would silence every report.
fn enforceable(policy: &Arc<Policy>, status: &Status) -> Arc<Policy> {
    if status.knows_cgroups {
        return policy.clone();
    }
    Arc::new(Policy { filter: policy.filter.for_any_cgroup(), ..Policy::clone(policy) })
}
