/* SPDX-License-Identifier: MIT */
/* What the parts of the module offer each other. */
#ifndef GPUSAFE_SHIM_H
#define GPUSAFE_SHIM_H

#include <linux/fs.h>
#include <linux/wait.h>

#include "gpusafe.h"

struct pci_dev;

/* Where the daemon waits for events and callers. */
extern wait_queue_head_t gpusafe_news;

/* ring.c */
void gpusafe_ring_push(const struct pci_dev *gpu, u32 xid, const char *message);
ssize_t gpusafe_ring_read(char __user *buffer, size_t bytes, loff_t *sequence);
u64 gpusafe_ring_heard(void);
u64 gpusafe_ring_lost(void);

/* listen.c */
int gpusafe_listen_start(void);
void gpusafe_listen_stop(void);
u32 gpusafe_listen_source(void);

/* broker.c */
long gpusafe_broker_serve(struct file *file);
bool gpusafe_broker_is_daemon(const struct file *file);
void gpusafe_broker_release(const struct file *file);
long gpusafe_broker_connect(const struct gpusafe_connect __user *argument);
long gpusafe_broker_accept(void);
bool gpusafe_broker_serving(void);
u32 gpusafe_broker_waiting(void);

#endif
