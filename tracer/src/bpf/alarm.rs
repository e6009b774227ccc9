//! The alarm that the sampler raises when a span keeps its CPU from every other task.

use std::io::PipeReader;
use std::time::Duration;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use rustix::event::{PollFd, PollFlags, poll};

/// The alarm of either the even CPUs or the odd ones.
pub struct Alarm(RingBuf<MapData>);

impl Alarm {
    /// That of the even CPUs comes first.
    pub fn take_both(ebpf: &mut Ebpf) -> Result<[Self; 2]> {
        Ok([Self(super::take_map(ebpf, "ALARM_EVEN")?), Self(super::take_map(ebpf, "ALARM_ODD")?)])
    }

    /// Waits until it is raised, `stop` is closed or `timeout` has passed, and says whether `stop`
    /// is closed. An alarm that was raised before the call does not count.
    pub fn wait(&mut self, stop: &PipeReader, timeout: Option<Duration>) -> bool {
        while self.0.next().is_some() {}
        let mut sources = [PollFd::new(stop, PollFlags::IN), PollFd::new(&self.0, PollFlags::IN)];
        // With a timeout, the caller is busy with an alarm already, and wants no more of them.
        let watched = if timeout.is_some() { &mut sources[..1] } else { &mut sources[..] };
        // An interrupted wait is only a short one.
        let _ = poll(watched, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
        !sources[0].revents().is_empty()
    }
}
