// SPDX-License-Identifier: MIT
/* /dev/gpusafe, and the loading and unloading of the module. */

#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/random.h>
#include <linux/uaccess.h>

#include "shim.h"

DECLARE_WAIT_QUEUE_HEAD(gpusafe_news);

static u64 instance;

static long report_status(struct gpusafe_status __user *argument)
{
	struct gpusafe_status status = {
		.version = GPUSAFE_ABI_VERSION,
		.source = gpusafe_listen_source(),
		.instance = instance,
		.heard = gpusafe_ring_heard(),
		.lost = gpusafe_ring_lost(),
		.serving = gpusafe_broker_serving(),
		.waiting = gpusafe_broker_waiting(),
	};

	return copy_to_user(argument, &status, sizeof(status)) ? -EFAULT : 0;
}

static long device_ioctl(struct file *file, unsigned int request, unsigned long argument)
{
	switch (request) {
	case GPUSAFE_IOCTL_STATUS:
		return report_status((void __user *)argument);
	case GPUSAFE_IOCTL_CONNECT:
		return gpusafe_broker_connect((void __user *)argument);
	case GPUSAFE_IOCTL_SERVE:
		return argument ? -EINVAL : gpusafe_broker_serve(file);
	case GPUSAFE_IOCTL_ACCEPT:
		if (!gpusafe_broker_is_daemon(file))
			return -EPERM;
		return argument ? -EINVAL : gpusafe_broker_accept();
	default:
		return -ENOTTY;
	}
}

static ssize_t device_read(struct file *file, char __user *buffer, size_t bytes, loff_t *sequence)
{
	if (!gpusafe_broker_is_daemon(file))
		return -EPERM;
	return gpusafe_ring_read(buffer, bytes, sequence);
}

/* A position past the newest event is refused: it would hide the next ones. */
static loff_t device_seek(struct file *file, loff_t offset, int whence)
{
	loff_t end = gpusafe_ring_heard();

	return generic_file_llseek_size(file, offset, whence, end, end);
}

static __poll_t device_poll(struct file *file, poll_table *table)
{
	if (!gpusafe_broker_is_daemon(file))
		return EPOLLERR;
	poll_wait(file, &gpusafe_news, table);
	return (file->f_pos < gpusafe_ring_heard() ? EPOLLIN : 0) |
	       (gpusafe_broker_waiting() ? EPOLLPRI : 0);
}

static int device_release(struct inode *inode, struct file *file)
{
	gpusafe_broker_release(file);
	return 0;
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = device_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.read = device_read,
	.llseek = device_seek,
	.poll = device_poll,
	.release = device_release,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "gpusafe",
	.fops = &operations,
	.mode = 0666,
};

static int __init gpusafe_init(void)
{
	int error;

	instance = get_random_u64();
	error = gpusafe_listen_start();
	if (error)
		return error;
	error = misc_register(&device);
	if (error)
		gpusafe_listen_stop();
	return error;
}

/* An open file holds the module, so there is no daemon and no backlog now. */
static void __exit gpusafe_exit(void)
{
	misc_deregister(&device);
	gpusafe_listen_stop();
}

module_init(gpusafe_init);
module_exit(gpusafe_exit);

MODULE_DESCRIPTION("Passes NVIDIA Xids and callers in containers to gpusafed");
MODULE_LICENSE("Dual MIT/GPL");
MODULE_SOFTDEP("pre: nvidia");
