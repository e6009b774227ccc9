//! What one BPF record says, with names in place of its numbers and addresses.

use tracer_common::{Event, Kind, Times};

use crate::incident::{Frame, Task};

/// A span's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpanKey {
    pub started_ns: u64,
    pub first_cpu: u32,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub struct Observation {
    pub key: SpanKey,
    pub event: Event,
    pub name: String,
    /// A hard interrupt's handler or its timer callback, or the watched function.
    pub handler: Option<String>,
    pub task: Task,
    pub cpu: u32,
    pub times: Times,
    pub estimated: bool,
    /// Between two samples the task may have left the span, so only a sample's times hold.
    pub rests_on_samples: bool,
    /// Without the syscall exit hook, it may be a run of identical short spans.
    pub needs_exit_hook: bool,
    pub vcpu: bool,
    pub all_cpus_stalled: bool,
    /// Leaf first.
    pub stack: Vec<Frame>,
    pub user_addresses: Vec<u64>,
}
