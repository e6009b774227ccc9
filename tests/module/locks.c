// SPDX-License-Identifier: GPL-2.0-only OR MIT
/*
 * Stalls that hold something, and tasks that wait for it.
 *
 * A waiter sleeps until some stall holds its lock, so it must be started first.
 * It measures its wait for the lock.
 */

#include <linux/delay.h>
#include <linux/mutex.h>
#include <linux/rwsem.h>
#include <linux/smp.h>
#include <linux/spinlock.h>

#include "stall.h"

#define POLL_MS		5

static DEFINE_MUTEX(first);
static DEFINE_MUTEX(second);
static DECLARE_RWSEM(rwsem);
static DEFINE_SPINLOCK(spinlock);
/* The CPU of the stall that holds something, or -1. */
static int holding_cpu = -1;

/* It lets other tasks run, as a well-behaved loop does under any model. */
static __always_inline void hold(struct stall *stall)
{
	WRITE_ONCE(holding_cpu, stall->cpu);
	while (wants_another_turn(stall)) {
		kspan_stall_spin(stall, TURN_NS);
		cond_resched();
	}
	WRITE_ONCE(holding_cpu, -1);
	stall->measured_ns = elapsed_ns(stall);
}

static __always_inline void hold_atomically(struct stall *stall)
{
	WRITE_ONCE(holding_cpu, stall->cpu);
	stall->measured_ns = kspan_stall_spin(stall, stall->wanted_ns);
	WRITE_ONCE(holding_cpu, -1);
}

static noinline int kspan_stall_hold_mutex(struct stall *stall)
{
	mutex_lock(&first);
	hold(stall);
	mutex_unlock(&first);
	return 0;
}

static noinline int kspan_stall_hold_asleep(struct stall *stall)
{
	mutex_lock(&first);
	WRITE_ONCE(holding_cpu, stall->cpu);
	while (wants_another_turn(stall))
		msleep_interruptible(100);
	WRITE_ONCE(holding_cpu, -1);
	mutex_unlock(&first);
	return 0;
}

static noinline int kspan_stall_hold_write(struct stall *stall)
{
	down_write(&rwsem);
	hold(stall);
	up_write(&rwsem);
	return 0;
}

static noinline int kspan_stall_hold_read(struct stall *stall)
{
	down_read(&rwsem);
	hold(stall);
	up_read(&rwsem);
	return 0;
}

static noinline int kspan_stall_hold_spinlock(struct stall *stall)
{
	spin_lock(&spinlock);
	hold_atomically(stall);
	spin_unlock(&spinlock);
	return 0;
}

static noinline int kspan_stall_hold_irqs(struct stall *stall)
{
	local_irq_disable();
	hold_atomically(stall);
	local_irq_enable();
	return 0;
}

/* Returns once a stall holds something, and starts the clock. */
static noinline void kspan_stall_await_holder(struct stall *stall)
{
	while (READ_ONCE(holding_cpu) < 0 && !stopped(stall))
		msleep(POLL_MS);
	stall->started_ns = ktime_get_ns();
}

static noinline int kspan_stall_wait_mutex(struct stall *stall)
{
	kspan_stall_await_holder(stall);
	mutex_lock(&first);
	stall->measured_ns = elapsed_ns(stall);
	mutex_unlock(&first);
	return 0;
}

static noinline int kspan_stall_wait_read(struct stall *stall)
{
	kspan_stall_await_holder(stall);
	down_read(&rwsem);
	stall->measured_ns = elapsed_ns(stall);
	up_read(&rwsem);
	return 0;
}

static noinline int kspan_stall_wait_write(struct stall *stall)
{
	kspan_stall_await_holder(stall);
	down_write(&rwsem);
	stall->measured_ns = elapsed_ns(stall);
	up_write(&rwsem);
	return 0;
}

static noinline int kspan_stall_wait_spinlock(struct stall *stall)
{
	kspan_stall_await_holder(stall);
	spin_lock(&spinlock);
	stall->measured_ns = elapsed_ns(stall);
	spin_unlock(&spinlock);
	return 0;
}

static void answer(void *unused)
{
}

static noinline int kspan_stall_wait_ipi(struct stall *stall)
{
	int error;

	kspan_stall_await_holder(stall);
	error = smp_call_function_single(READ_ONCE(holding_cpu), answer, NULL, true);
	stall->measured_ns = elapsed_ns(stall);
	return error;
}

/* The middle of a chain, or one half of a deadlock. Killing the writer ends that. */
static noinline int kspan_stall_second_then_first(struct stall *stall)
{
	int error;

	mutex_lock(&second);
	kspan_stall_await_holder(stall);
	error = mutex_lock_killable(&first);
	stall->measured_ns = elapsed_ns(stall);
	if (!error)
		mutex_unlock(&first);
	mutex_unlock(&second);
	return error;
}

/* The other half. */
static noinline int kspan_stall_first_then_second(struct stall *stall)
{
	int error;

	mutex_lock(&first);
	WRITE_ONCE(holding_cpu, stall->cpu);
	error = mutex_lock_killable(&second);
	WRITE_ONCE(holding_cpu, -1);
	if (!error)
		mutex_unlock(&second);
	mutex_unlock(&first);
	return error;
}

/* The end of a chain. */
static noinline int kspan_stall_wait_second(struct stall *stall)
{
	kspan_stall_await_holder(stall);
	mutex_lock(&second);
	stall->measured_ns = elapsed_ns(stall);
	mutex_unlock(&second);
	return 0;
}

const struct context lock_contexts[] = {
	{ "hold_mutex",		kspan_stall_hold_mutex },
	{ "hold_asleep",	kspan_stall_hold_asleep },
	{ "hold_write",		kspan_stall_hold_write },
	{ "hold_read",		kspan_stall_hold_read },
	{ "hold_spinlock",	kspan_stall_hold_spinlock },
	{ "hold_irqs",		kspan_stall_hold_irqs },
	{ "wait_mutex",		kspan_stall_wait_mutex },
	{ "wait_read",		kspan_stall_wait_read },
	{ "wait_write",		kspan_stall_wait_write },
	{ "wait_spinlock",	kspan_stall_wait_spinlock },
	{ "wait_ipi",		kspan_stall_wait_ipi },
	{ "wait_second",	kspan_stall_wait_second },
	{ "second_then_first",	kspan_stall_second_then_first },
	{ "first_then_second",	kspan_stall_first_then_second },
	{}
};
