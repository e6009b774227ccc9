//! The assembler's side of the profile: taking the samples from their ring, and naming them.

use std::time::{Duration, Instant};

use tracer_common::ProfileSample;

use super::naming::Naming;
use super::{Status, decode};
use crate::bpf::{ProfileRing, Shared};
use crate::detect::paths::Sample;
use crate::kernel;

/// Most machines have a module on some stack at all times. To list the modules for each batch would
/// cost more than the batch does, so the profile makes do with a list that is this much older.
const EXTRA_TRUST: Duration = Duration::from_millis(750);

pub struct Sampling {
    ring: ProfileRing,
    /// Samples that may be waiting for newer symbols. No more are taken until they have gone.
    held: Option<Batch>,
}

struct Batch {
    samples: Vec<ProfileSample>,
    taken_at: Instant,
    taken_ns: u64,
}

impl Sampling {
    pub fn new(ring: ProfileRing) -> Self {
        Self { ring, held: None }
    }

    pub fn take_batch(&mut self, shared: &Shared) {
        if self.held.is_none() {
            let taken_ns = kernel::now_ns();
            self.held = Some(Batch {
                samples: self.ring.drain(shared),
                taken_at: Instant::now(),
                taken_ns,
            });
        }
    }

    /// The batch and the moment up to which it goes, once its addresses can be named.
    pub fn release(&mut self, naming: &mut Naming, status: &Status) -> Option<(Vec<Sample>, u64)> {
        let batch = self.held.as_ref()?;
        let addresses = batch.samples.iter().flat_map(decode::addresses).copied();
        let as_of = batch.taken_at.checked_sub(EXTRA_TRUST).unwrap_or(batch.taken_at);
        let is_ready = naming.is_ready_for(addresses, as_of, Instant::now());
        is_ready.then(|| self.release_regardless(naming, status))?
    }

    pub fn release_regardless(
        &mut self,
        naming: &mut Naming,
        status: &Status,
    ) -> Option<(Vec<Sample>, u64)> {
        let batch = self.held.take()?;
        let pods = status.pod_names();
        let named = batch.samples.iter().map(|raw| decode::sample(raw, &mut naming.symbols, &pods));
        Some((named.collect(), batch.taken_ns))
    }
}
