//! Hard interrupts, and the share of a CPU that short interrupts take.

use crate::codegen::clear_words;
use crate::{Cpu, Event, Kind, Machine, Origin};

/// The numbers of the vectors whose events pass none. Those of x86 are all higher.
pub const VECTOR_TIMER: u64 = 1;
pub const VECTOR_DOORBELL: u64 = 2;

/// Whether the `preempt_count` of an interrupt handler is that of an NMI.
///
/// The fields above the softirq count have moved between kernels. In every layout an interrupt
/// sets one bit there, and an NMI sets a bit of its own as well.
#[inline(always)]
pub fn is_nmi(preempt_count: u32) -> bool {
    let nesting = preempt_count >> 16;
    nesting & nesting.wrapping_sub(1) != 0
}

/// The hard interrupt that a CPU is handling.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Hardirq {
    /// 0 outside an interrupt.
    pub entered_ns: u64,
    pub(crate) name: u64,
    callback: u64,
    callback_entered_ns: u64,
    longest_callback: u64,
    longest_callback_ns: u64,
}

impl Hardirq {
    #[inline(always)]
    fn end_callback(&mut self, now_ns: u64) {
        let ran_ns = now_ns.saturating_sub(self.callback_entered_ns);
        if self.callback != 0 && ran_ns >= self.longest_callback_ns {
            self.longest_callback = self.callback;
            self.longest_callback_ns = ran_ns;
        }
    }
}

/// Time in short interrupts of one kind, and the handler that leads a majority vote weighted by
/// time. The vote needs no table, and a handler with over half the time always wins it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    pub busy_ns: u64,
    pub name: u64,
    pub callback: u64,
    lead_ns: u64,
}

impl Share {
    /// Caps the lead, so that the vote forgets the distant past.
    const LONGEST_LEAD_NS: u64 = 100_000_000;

    #[inline(always)]
    pub(crate) fn add(&mut self, name: u64, callback: u64, ran_ns: u64) {
        self.busy_ns += ran_ns;
        if self.name == name && self.callback == callback {
            self.lead_ns = (self.lead_ns + ran_ns).min(Self::LONGEST_LEAD_NS);
        } else if self.lead_ns >= ran_ns {
            self.lead_ns -= ran_ns;
        } else {
            self.name = name;
            self.callback = callback;
            self.lead_ns = ran_ns - self.lead_ns;
        }
    }
}

/// Interrupts too short to be incidents of their own, outside ksoftirqd.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct InterruptLoad {
    pub hardirq: Share,
    pub softirq: Share,
}

impl Cpu {
    /// `name` is a vector or a handler's address. A handler that calls another is timed as
    /// the inner one, so that no lost exit can leave an interrupt open.
    #[inline(always)]
    pub fn enter_hardirq(&mut self, machine: &impl Machine, name: u64) {
        // SAFETY: it is all `u64`s.
        unsafe { clear_words(&mut self.hardirq) };
        self.hardirq.entered_ns = machine.now_ns();
        self.hardirq.name = name;
    }

    /// Notes a timer callback, which says more than the name of the timer interrupt does.
    #[inline(always)]
    pub fn enter_timer_callback(&mut self, machine: &impl Machine, function: u64) {
        if self.hardirq.entered_ns != 0 {
            let now_ns = machine.now_ns();
            self.hardirq.end_callback(now_ns);
            self.hardirq.callback = function;
            self.hardirq.callback_entered_ns = now_ns;
        }
    }

    #[inline(always)]
    pub fn exit_hardirq(&mut self, machine: &impl Machine) {
        let entered_ns = core::mem::take(&mut self.hardirq.entered_ns);
        if entered_ns == 0 {
            return;
        }
        let now_ns = machine.now_ns();
        self.hardirq.end_callback(now_ns);
        self.task.base.interrupt(entered_ns, now_ns, &self.sampler);
        self.task.softirq.interrupt(entered_ns, now_ns, &self.sampler);

        let Hardirq { name, longest_callback, .. } = self.hardirq;
        let mut kernel_ns = now_ns.saturating_sub(entered_ns);
        if kernel_ns < machine.limit_ns() {
            self.load.hardirq.add(name, longest_callback, kernel_ns);
        }
        if kernel_ns >= machine.threshold_ns() {
            let span = &mut self.scratch_span;
            let origin = Origin { detail: longest_callback, ..Origin::new(Kind::Hardirq, name) };
            span.open(origin, machine.cpu(), entered_ns);
            span.run_unsampled_until(now_ns);
            span.deduct_steal(self.sampler.take_steal(machine.steal_ns()), 0);
            kernel_ns = span.times.current.kernel_ns;
            machine.emit(Event::End, span, &mut self.stats);
        }
        self.split().1.observe(Kind::Hardirq, kernel_ns);
    }
}
