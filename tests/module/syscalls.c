// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* Stalls in the writer's own system call. */

#include <linux/delay.h>
#include <linux/jhash.h>
#include <linux/mm.h>

#include "stall.h"

#define SPIN_BETWEEN_SLEEPS_NS	(5 * NSEC_PER_MSEC)
#define SLEEP_US		1000
#define RECURSION_DEPTH		3
#define LEAST_BRANCH_UNIT_NS	(2 * NSEC_PER_MSEC)
#define BRANCH_UNIT_SPREAD_NS	(4 * NSEC_PER_MSEC)

static noinline int kspan_stall_syscall(struct stall *stall)
{
	stall->measured_ns = kspan_stall_spin(stall, stall->wanted_ns);
	return 0;
}

static noinline int kspan_stall_preempt_off(struct stall *stall)
{
	preempt_disable();
	stall->measured_ns = kspan_stall_spin(stall, stall->wanted_ns);
	preempt_enable();
	return 0;
}

static noinline int kspan_stall_irqs_off(struct stall *stall)
{
	local_irq_disable();
	stall->measured_ns = kspan_stall_spin(stall, stall->wanted_ns);
	local_irq_enable();
	return 0;
}

/* Where RCU is preemptible, other tasks still run, but no grace period ends. */
static noinline int kspan_stall_rcu(struct stall *stall)
{
	rcu_read_lock();
	stall->measured_ns = kspan_stall_spin(stall, stall->wanted_ns);
	rcu_read_unlock();
	return 0;
}

/* Whoever looks into the writer's mappings meanwhile has to wait. */
static noinline int kspan_stall_mmap_lock(struct stall *stall)
{
	mmap_write_lock(current->mm);
	stall->measured_ns = kspan_stall_spin(stall, stall->wanted_ns);
	mmap_write_unlock(current->mm);
	return 0;
}

/* Measures the spinning alone, without the sleeps. */
static noinline int kspan_stall_sleep_spin(struct stall *stall)
{
	while (stall->measured_ns < stall->wanted_ns && !stopped(stall)) {
		stall->measured_ns += kspan_stall_spin(stall, SPIN_BETWEEN_SLEEPS_NS);
		usleep_range(SLEEP_US, SLEEP_US + 100);
	}
	return 0;
}

static noinline void kspan_stall_cheap(struct stall *stall, u64 unit_ns)
{
	burn(stall, unit_ns);
}

static noinline void kspan_stall_dear(struct stall *stall, u64 unit_ns)
{
	burn(stall, 3 * unit_ns);
}

/*
 * A fifth of the time is its own, a fifth one callee's and the rest the other's.
 *
 * The turns differ in length. If each took one sample period, every sample
 * would fall in the same branch.
 */
static noinline int kspan_stall_branches(struct stall *stall)
{
	u64 unit_ns;
	u32 turn;

	for (turn = 0; wants_another_turn(stall); turn++) {
		unit_ns = LEAST_BRANCH_UNIT_NS + jhash_1word(turn, 0) % BRANCH_UNIT_SPREAD_NS;
		burn(stall, unit_ns);
		kspan_stall_cheap(stall, unit_ns);
		kspan_stall_dear(stall, unit_ns);
	}
	stall->measured_ns = elapsed_ns(stall);
	return 0;
}

static noinline void kspan_stall_recurse(struct stall *stall, int frames)
{
	if (frames > 1)
		kspan_stall_recurse(stall, frames - 1);
	else
		stall->measured_ns = kspan_stall_spin(stall, stall->wanted_ns);
}

static int run_recurse(struct stall *stall)
{
	kspan_stall_recurse(stall, RECURSION_DEPTH);
	return 0;
}

const struct context syscall_contexts[] = {
	{ "syscall",		kspan_stall_syscall },
	{ "preempt_off",	kspan_stall_preempt_off },
	{ "irqs_off",		kspan_stall_irqs_off },
	{ "rcu",		kspan_stall_rcu },
	{ "mmap_lock",		kspan_stall_mmap_lock },
	{ "sleep_spin",		kspan_stall_sleep_spin },
	{ "branches",		kspan_stall_branches },
	{ "recurse",		run_recurse },
	{}
};
