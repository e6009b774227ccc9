//! Kernel frames, as `symbol` or `symbol [module]`.

use std::collections::HashMap;
use std::sync::Arc;

use super::kallsyms::SymbolTable;
use super::{UNRESOLVED, call_site, own_frames};
use crate::incident::Frame;
use crate::text::untrusted;

const MAX_CACHED_ADDRESSES: usize = 8192;

pub struct KernelSymbols {
    table: Arc<SymbolTable>,
    /// With this, the stacks of all incidents share one copy of each name.
    cache: HashMap<u64, Frame>,
}

impl KernelSymbols {
    pub fn new(table: Arc<SymbolTable>) -> Self {
        Self { table, cache: HashMap::new() }
    }

    pub fn table(&self) -> &Arc<SymbolTable> {
        &self.table
    }

    /// A sampled stack, leaf first, without the frames of kspan's own hooks.
    pub fn stack(&mut self, addresses: &[u64]) -> Vec<Frame> {
        let frames = addresses.iter().enumerate().map(|(depth, &address)| {
            let frame = self.frame(call_site(depth, address));
            Frame { offset: frame.offset + u32::from(depth > 0), ..frame }
        });
        own_frames::without_hooks(&frames.collect::<Vec<_>>())
    }

    /// The stack of a task that has left its CPU, without the interrupt that preempted it.
    pub fn stack_off_cpu(&mut self, addresses: &[u64]) -> Vec<Frame> {
        let mut frames = self.stack(addresses);
        own_frames::drop_preemption(&mut frames);
        frames
    }

    pub fn frame(&mut self, address: u64) -> Frame {
        if self.cache.len() >= MAX_CACHED_ADDRESSES {
            self.cache.clear();
        }
        let look_up = || {
            let (name, offset) = self.table.function_at(address).unwrap_or((UNRESOLVED, 0));
            Frame { function: untrusted::text(name.as_bytes()).into(), offset }
        };
        self.cache.entry(address).or_insert_with(look_up).clone()
    }
}
