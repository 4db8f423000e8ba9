/* SPDX-License-Identifier: MIT */
/*
 * The interface of /dev/gpusafe. Every structure has one layout on all
 * architectures. `cargo xtask bindings` makes the Rust side from this file.
 */
#ifndef GPUSAFE_UAPI_H
#define GPUSAFE_UAPI_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define GPUSAFE_ABI_VERSION 1

/* The ring holds this many of the latest Xids. */
#define GPUSAFE_RING_EVENTS 1024
/* With its terminating zero. A longer message is cut. */
#define GPUSAFE_MESSAGE_BYTES 358
/* Connections that may wait for the daemon, in all and from one user. */
#define GPUSAFE_BACKLOG 1024
#define GPUSAFE_BACKLOG_PER_USER 128

/* How the module hears Xids, or why it does not. */
#define GPUSAFE_SOURCE_NO_DRIVER 0
#define GPUSAFE_SOURCE_CALLBACK_TAKEN 1
#define GPUSAFE_SOURCE_CALLBACK 2
#define GPUSAFE_SOURCE_TRACEPOINT 3

struct gpusafe_status {
	__u32 version;
	__u32 source;
	/* Random at each load. Sequence numbers hold for one instance. */
	__u64 instance;
	__u64 heard;
	/* Xids that were overwritten before any daemon had read them. */
	__u64 lost;
	__u32 serving;
	__u32 waiting;
};

/*
 * read() gives whole events and never blocks (EAGAIN). The file position is
 * the sequence number of the next one, so reading removes nothing, and a gap
 * in the numbers is a loss.
 */
struct gpusafe_event {
	__u64 sequence;
	/* CLOCK_BOOTTIME */
	__u64 boot_ns;
	__u32 xid;
	__u32 pci_domain;
	__u8 pci_bus;
	__u8 pci_device;
	__u8 message[GPUSAFE_MESSAGE_BYTES];
};

struct gpusafe_connect {
	/* GPUSAFE_ABI_VERSION, else EPROTO */
	__u32 version;
	/* An open /dev/nvidia-uvm, else EBADF or ENODEV */
	__s32 uvm_fd;
	/* Zero, else EINVAL */
	__u64 flags;
};

#define GPUSAFE_IOCTL_MAGIC 0xB9

/* For anyone. */
#define GPUSAFE_IOCTL_STATUS _IOR(GPUSAFE_IOCTL_MAGIC, 0xE0, struct gpusafe_status)

/*
 * For anyone: returns a Unix stream socket that leads to the daemon.
 * ECONNREFUSED with no daemon, EAGAIN with a full backlog.
 */
#define GPUSAFE_IOCTL_CONNECT _IOW(GPUSAFE_IOCTL_MAGIC, 0xE1, struct gpusafe_connect)

/*
 * Makes this file the daemon's until it is closed: the only one that can read
 * and accept. EPERM without CAP_SYS_ADMIN in the initial user namespace, EBUSY
 * if there is one already. It polls POLLIN for events, POLLPRI for callers.
 */
#define GPUSAFE_IOCTL_SERVE _IO(GPUSAFE_IOCTL_MAGIC, 0xE2)

/*
 * Returns the daemon's end of the oldest waiting connection, or EAGAIN. Its
 * SO_PEERCRED is the process that called GPUSAFE_IOCTL_CONNECT.
 */
#define GPUSAFE_IOCTL_ACCEPT _IO(GPUSAFE_IOCTL_MAGIC, 0xE3)

#endif
