// SPDX-License-Identifier: MIT
/* The latest Xids, numbered. The newest overwrites the oldest. */

#include <linux/pci.h>
#include <linux/poll.h>
#include <linux/spinlock.h>
#include <linux/timekeeping.h>
#include <linux/uaccess.h>

#include "shim.h"

static DEFINE_SPINLOCK(lock);
static struct gpusafe_event events[GPUSAFE_RING_EVENTS];
static u64 heard;
static u64 first_unread;
static u64 lost;

/* Runs in any context, so it neither sleeps nor allocates. */
void gpusafe_ring_push(const struct pci_dev *gpu, u32 xid, const char *message)
{
	struct gpusafe_event event = { .xid = xid };
	unsigned long flags;

	/* A GPU that is part of a system on a chip has no PCI device. */
	if (gpu) {
		event.pci_domain = pci_domain_nr(gpu->bus);
		event.pci_bus = gpu->bus->number;
		event.pci_device = PCI_SLOT(gpu->devfn);
	}
	if (message)
		strscpy_pad(event.message, message, sizeof(event.message));

	spin_lock_irqsave(&lock, flags);
	if (heard - first_unread == GPUSAFE_RING_EVENTS) {
		first_unread++;
		lost++;
	}
	event.boot_ns = ktime_get_boottime_ns();
	event.sequence = heard++;
	events[event.sequence % GPUSAFE_RING_EVENTS] = event;
	spin_unlock_irqrestore(&lock, flags);

	wake_up_interruptible_poll(&gpusafe_news, EPOLLIN);
}

/* Copies the first event from `sequence` on that the ring still has. */
static bool fetch(u64 sequence, struct gpusafe_event *event)
{
	bool found;

	spin_lock_irq(&lock);
	found = sequence < heard;
	if (found) {
		if (heard - sequence > GPUSAFE_RING_EVENTS)
			sequence = heard - GPUSAFE_RING_EVENTS;
		*event = events[sequence % GPUSAFE_RING_EVENTS];
		first_unread = max(first_unread, sequence + 1);
	}
	spin_unlock_irq(&lock);
	return found;
}

ssize_t gpusafe_ring_read(char __user *buffer, size_t bytes, loff_t *sequence)
{
	struct gpusafe_event event;
	ssize_t done = 0;

	if (bytes < sizeof(event))
		return -EINVAL;
	while (bytes - done >= sizeof(event) && fetch(*sequence, &event)) {
		if (copy_to_user(buffer + done, &event, sizeof(event)))
			return done ?: -EFAULT;
		*sequence = event.sequence + 1;
		done += sizeof(event);
	}
	return done ?: -EAGAIN;
}

u64 gpusafe_ring_heard(void)
{
	return READ_ONCE(heard);
}

u64 gpusafe_ring_lost(void)
{
	return READ_ONCE(lost);
}
