// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* Stalls in interrupts. */

#include <linux/sched.h>
#include <linux/version.h>

#include "stall.h"

/* Long enough for a writer to fall asleep before its interrupt fires. */
#define TIMER_DELAY_NS		(2 * NSEC_PER_MSEC)
#define NESTING_SYSCALL_NS	(20 * NSEC_PER_MSEC)
#define STORM_HANDLER_NS	(20 * NSEC_PER_MSEC)
#define STORM_GAP_NS		NSEC_PER_MSEC
#define STORM_FILLER_NS		(8 * NSEC_PER_MSEC)
#define FLURRY_GAP_NS		(20 * NSEC_PER_USEC)

typedef enum hrtimer_restart (*timer_handler)(struct hrtimer *);

static noinline enum hrtimer_restart kspan_stall_hardirq(struct hrtimer *timer)
{
	struct stall *stall = container_of(timer, struct stall, timer);

	finish(stall, kspan_stall_spin(stall, stall->wanted_ns));
	return HRTIMER_NORESTART;
}

static noinline void kspan_stall_softirq(struct tasklet_struct *tasklet)
{
	struct stall *stall = container_of(tasklet, struct stall, tasklet);

	finish(stall, kspan_stall_spin(stall, stall->wanted_ns));
}

/* Raised from an interrupt, a softirq runs on top of whatever was running. */
static enum hrtimer_restart raise_tasklet(struct hrtimer *timer)
{
	tasklet_schedule(&container_of(timer, struct stall, timer)->tasklet);
	return HRTIMER_NORESTART;
}

/*
 * An emulated timer fires too late to keep a CPU busy by itself. This shorter
 * interrupt follows each of the storm's at once, and lasts until the next is due.
 */
static noinline void kspan_stall_storm_filler(struct irq_work *filler)
{
	kspan_stall_spin(container_of(filler, struct stall, filler), STORM_FILLER_NS);
}

static noinline enum hrtimer_restart kspan_stall_storm(struct hrtimer *timer)
{
	struct stall *stall = container_of(timer, struct stall, timer);

	kspan_stall_spin(stall, STORM_HANDLER_NS);
	if (!wants_another_turn(stall)) {
		finish(stall, elapsed_ns(stall));
		return HRTIMER_NORESTART;
	}
	irq_work_queue(&stall->filler);
	hrtimer_set_expires(timer, ktime_add_ns(ktime_get(), STORM_GAP_NS));
	return HRTIMER_RESTART;
}

/* Has @handler called on this CPU, in a hard interrupt even on PREEMPT_RT. */
static void start_interrupt(struct stall *stall, timer_handler handler)
{
	const enum hrtimer_mode mode = HRTIMER_MODE_REL_PINNED_HARD;

	tasklet_setup(&stall->tasklet, kspan_stall_softirq);
#if KERNEL_VERSION(6, 13, 0) <= LINUX_VERSION_CODE
	hrtimer_setup(&stall->timer, handler, CLOCK_MONOTONIC, mode);
#else
	hrtimer_init(&stall->timer, CLOCK_MONOTONIC, mode);
	stall->timer.function = handler;
#endif
	hrtimer_start(&stall->timer, ns_to_ktime(TIMER_DELAY_NS), mode);
}

static int wait_for_interrupt(struct stall *stall)
{
	wait_until_done(stall);
	hrtimer_cancel(&stall->timer);
	tasklet_kill(&stall->tasklet);
	return 0;
}

static int run_hardirq(struct stall *stall)
{
	start_interrupt(stall, kspan_stall_hardirq);
	return wait_for_interrupt(stall);
}

static int run_softirq(struct stall *stall)
{
	start_interrupt(stall, raise_tasklet);
	return wait_for_interrupt(stall);
}

static int run_irq_storm(struct stall *stall)
{
	stall->filler = IRQ_WORK_INIT_HARD(kspan_stall_storm_filler);
	start_interrupt(stall, kspan_stall_storm);
	wait_for_interrupt(stall);
	irq_work_sync(&stall->filler);
	return 0;
}

static void do_nothing(struct irq_work *work)
{
}

/* Very many interrupts, which together take little of the CPU. */
static int run_irq_flurry(struct stall *stall)
{
	stall->filler = IRQ_WORK_INIT_HARD(do_nothing);
	while (wants_another_turn(stall)) {
		irq_work_queue(&stall->filler);
		kspan_stall_spin(stall, FLURRY_GAP_NS);
		cond_resched();
	}
	irq_work_sync(&stall->filler);
	stall->measured_ns = elapsed_ns(stall);
	return 0;
}

/*
 * Spins in the system call before and after the interrupt, which lands at the
 * end of the middle spin. Only the interrupt is measured.
 */
static __always_inline int spin_under_interrupt(struct stall *stall, timer_handler handler)
{
	const u64 side_ns = (NESTING_SYSCALL_NS - TIMER_DELAY_NS) / 2;

	migrate_disable();
	kspan_stall_spin(stall, side_ns);
	start_interrupt(stall, handler);
	kspan_stall_spin(stall, TIMER_DELAY_NS + TURN_NS);
	kspan_stall_spin(stall, side_ns);
	migrate_enable();
	return wait_for_interrupt(stall);
}

static noinline int kspan_stall_nested_hardirq(struct stall *stall)
{
	return spin_under_interrupt(stall, kspan_stall_hardirq);
}

static noinline int kspan_stall_nested_softirq(struct stall *stall)
{
	return spin_under_interrupt(stall, raise_tasklet);
}

const struct context interrupt_contexts[] = {
	{ "hardirq",		run_hardirq },
	{ "softirq",		run_softirq },
	{ "irq_storm",		run_irq_storm },
	{ "irq_flurry",		run_irq_flurry },
	{ "nested_hardirq",	kspan_stall_nested_hardirq },
	{ "nested_softirq",	kspan_stall_nested_softirq },
	{}
};
