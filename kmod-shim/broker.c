// SPDX-License-Identifier: MIT
/*
 * Connects a process to the daemon with no socket path in common.
 *
 * A connection is a socket pair made in the caller's context, so the kernel
 * records the caller as the peer of the daemon's end, and the module never
 * sees a byte of what they say.
 */

#include <linux/cred.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/net.h>
#include <linux/poll.h>
#include <linux/security.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "shim.h"

struct caller {
	struct list_head link;
	struct file *daemon_end;
	kuid_t user;
};

/* Never held across anything that a caller can stall, such as a page fault. */
static DEFINE_MUTEX(lock);
static const struct file *daemon;
static LIST_HEAD(backlog);
static u32 waiting;

long gpusafe_broker_serve(struct file *file)
{
	long result = 0;

	/* The opener counts too: one who kept a copy of the file could read all. */
	if (!capable(CAP_SYS_ADMIN) || !file_ns_capable(file, &init_user_ns, CAP_SYS_ADMIN))
		return -EPERM;
	mutex_lock(&lock);
	if (daemon)
		result = -EBUSY;
	else
		WRITE_ONCE(daemon, file);
	mutex_unlock(&lock);
	return result;
}

bool gpusafe_broker_is_daemon(const struct file *file)
{
	return READ_ONCE(daemon) == file;
}

bool gpusafe_broker_serving(void)
{
	return READ_ONCE(daemon);
}

u32 gpusafe_broker_waiting(void)
{
	return READ_ONCE(waiting);
}

/* Takes the oldest caller off the backlog. Needs the lock. */
static struct file *dequeue(void)
{
	struct caller *caller = list_first_entry_or_null(&backlog, struct caller, link);
	struct file *end;

	if (!caller)
		return NULL;
	end = caller->daemon_end;
	list_del(&caller->link);
	kfree(caller);
	WRITE_ONCE(waiting, waiting - 1);
	return end;
}

/* Those who wait for a daemon that leaves see their connection end. */
void gpusafe_broker_release(const struct file *file)
{
	struct file *end;

	if (!gpusafe_broker_is_daemon(file))
		return;
	mutex_lock(&lock);
	WRITE_ONCE(daemon, NULL);
	/* fput() defers the closing, which then runs without the lock. */
	while ((end = dequeue()))
		fput(end);
	mutex_unlock(&lock);
}

long gpusafe_broker_accept(void)
{
	int fd = get_unused_fd_flags(O_CLOEXEC);
	struct file *end;

	if (fd < 0)
		return fd;
	mutex_lock(&lock);
	end = dequeue();
	mutex_unlock(&lock);
	if (!end) {
		put_unused_fd(fd);
		return -EAGAIN;
	}
	fd_install(fd, end);
	return fd;
}

/* Needs the lock. */
static bool has_room(kuid_t user)
{
	const struct caller *caller;
	u32 own = 0;

	list_for_each_entry(caller, &backlog, link)
		own += uid_eq(caller->user, user);
	return waiting < GPUSAFE_BACKLOG && own < GPUSAFE_BACKLOG_PER_USER;
}

/* On success the backlog owns `daemon_end`. */
static int enqueue(struct file *daemon_end)
{
	struct caller *caller = kmalloc(sizeof(*caller), GFP_KERNEL_ACCOUNT);
	int error = 0;

	if (!caller)
		return -ENOMEM;
	caller->daemon_end = daemon_end;
	caller->user = current_euid();

	mutex_lock(&lock);
	if (!daemon) {
		error = -ECONNREFUSED;
	} else if (!has_room(caller->user)) {
		error = -EAGAIN;
	} else {
		list_add_tail(&caller->link, &backlog);
		WRITE_ONCE(waiting, waiting + 1);
	}
	mutex_unlock(&lock);

	if (error)
		kfree(caller);
	else
		wake_up_interruptible_poll(&gpusafe_news, EPOLLPRI);
	return error;
}

/*
 * Asks which module's code stands behind the file, since a path or a device
 * number can be made to mean anything. Minor 1 is nvidia-uvm-tools.
 */
static int check_uvm(int fd)
{
	struct file *file = fget(fd);
	const struct module *owner;
	bool is_uvm;

	if (!file)
		return -EBADF;
	owner = file->f_op->owner;
	is_uvm = S_ISCHR(file_inode(file)->i_mode) && iminor(file_inode(file)) == 0 &&
		 owner && !strcmp(owner->name, "nvidia_uvm");
	fput(file);
	return is_uvm ? 0 : -ENODEV;
}

static struct file *new_socket(void)
{
	struct socket *socket;
	int error = sock_create(AF_UNIX, SOCK_STREAM, 0, &socket);

	/* sock_alloc_file() releases the socket if it fails. */
	return error ? ERR_PTR(error) : sock_alloc_file(socket, 0, NULL);
}

/* Joins `caller_end` to a new socket, and leaves that for the daemon. */
static int call_daemon(struct file *caller_end)
{
	struct file *daemon_end = new_socket();
	struct socket *near, *far;
	int error;

	if (IS_ERR(daemon_end))
		return PTR_ERR(daemon_end);
	near = sock_from_file(caller_end);
	far = sock_from_file(daemon_end);
	error = security_socket_socketpair(near, far);
	if (!error)
		error = near->ops->socketpair(near, far);
	if (!error)
		error = enqueue(daemon_end);
	if (error)
		fput(daemon_end);
	return error;
}

long gpusafe_broker_connect(const struct gpusafe_connect __user *argument)
{
	struct gpusafe_connect request;
	struct file *end;
	int error, fd;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (request.version != GPUSAFE_ABI_VERSION)
		return -EPROTO;
	if (request.flags)
		return -EINVAL;
	error = check_uvm(request.uvm_fd);
	if (error)
		return error;

	fd = get_unused_fd_flags(O_CLOEXEC);
	if (fd < 0)
		return fd;
	end = new_socket();
	if (IS_ERR(end)) {
		put_unused_fd(fd);
		return PTR_ERR(end);
	}
	error = call_daemon(end);
	if (error) {
		fput(end);
		put_unused_fd(fd);
		return error;
	}
	fd_install(fd, end);
	return fd;
}
