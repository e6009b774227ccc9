//! The ring buffer of the profile's samples.

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use tracer_common::ProfileSample;

use super::Shared;

/// How many samples the daemon wants between two drains, at most. The ring holds half as many again.
const WANTED_SAMPLES: u64 = 250;

pub struct ProfileRing(RingBuf<MapData>);

impl ProfileRing {
    pub fn take(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self(super::take_map(ebpf, "PROFILE")?))
    }

    /// Takes the samples that have come, and has the next ones thinned if there were too many.
    pub fn drain(&mut self, shared: &Shared) -> Vec<ProfileSample> {
        // The CPUs may fill the ring as fast as it is emptied.
        let samples: Vec<_> =
            std::iter::from_fn(|| self.next()).take(2 * WANTED_SAMPLES as usize).collect();
        let total_ns: u64 = samples.iter().map(|sample| sample.weight_ns).sum();
        shared.set_profile_weight(total_ns / WANTED_SAMPLES);
        samples
    }

    fn next(&mut self) -> Option<ProfileSample> {
        let bytes = self.0.next().filter(|bytes| bytes.len() == size_of::<ProfileSample>())?;
        // SAFETY: only kspan's sampler writes to the ring, and it writes whole samples.
        Some(unsafe { bytes.as_ptr().cast::<ProfileSample>().read_unaligned() })
    }
}
