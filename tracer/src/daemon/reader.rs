//! Empties the ring buffer, and does nothing else.

use std::io::PipeReader;
use std::time::Duration;

use tracer_common::Record;

use super::Status;
use crate::bpf::Ring;
use crate::daemon::health::{Dropped, Thread};
use crate::daemon::queue::{Queue, Urgency};

/// More than the ring holds, so that the last round takes everything and a flood cannot keep a round going.
const RECORDS_EACH_ROUND: usize = 4096;

/// Runs until the other end of `stop` is closed.
pub fn run(mut ring: Ring, stop: &PipeReader, records: &Queue<Box<Record>>, status: &Status) {
    loop {
        let stopping = ring.wait(stop, Duration::from_secs(1));
        for record in std::iter::from_fn(|| ring.next()).take(RECORDS_EACH_ROUND) {
            let urgency = if record.span.is_very_long() { Urgency::High } else { Urgency::Low };
            if !records.offer(record, urgency) {
                status.drops.add(Dropped::Backlog, 1);
            }
        }
        status.heartbeats.beat(Thread::Reader);
        if stopping {
            return;
        }
    }
}
