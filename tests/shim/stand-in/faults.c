// SPDX-License-Identifier: MIT
/* A stand-in for nvidia.ko that raises Xids when its parameters are written. */

#include <linux/delay.h>
#include <linux/kthread.h>
#include <linux/timer.h>
#include <linux/tracepoint.h>

#include "nv-linux.h"
#include "nv-report-err.h"

#ifdef WITH_TRACEPOINT
DECLARE_TRACE(nvidia_dev_xid, TP_PROTO(const struct pci_dev *gpu, u32 xid, const char *message),
	      TP_ARGS(gpu, xid, message));
DEFINE_TRACE(nvidia_dev_xid, TP_PROTO(const struct pci_dev *gpu, u32 xid, const char *message),
	     TP_ARGS(gpu, xid, message));
#else
#define trace_nvidia_dev_xid(gpu, xid, message)
#endif

/* QEMU's ISA bridge, at 0000:00:01, plays the GPU. */
static struct pci_dev *gpu;

/* If not 0, Xids also go to the kernel log, as this process's. */
static uint log_pid;
module_param(log_pid, uint, 0600);

static void report(u32 xid, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	nv_report_error(gpu, xid, format, arguments);
	va_end(arguments);
}

static void raise(u32 xid, const char *message)
{
	if (log_pid)
		pr_warn("NVRM: Xid (PCI:0000:00:01): %u, pid=%u, name=job, %s\n", xid, log_pid, message);
	trace_nvidia_dev_xid(gpu, xid, message);
	report(xid, "%s", message);
}

#define COMMAND(name)                                                       \
	static const struct kernel_param_ops name##_ops = { .set = set_##name }; \
	module_param_cb(name, &name##_ops, NULL, 0200)

/* "COUNT XID MESSAGE" */
static int set_emit(const char *text, const struct kernel_param *parameter)
{
	u32 count, xid;
	int message;

	if (sscanf(text, "%u %u %n", &count, &xid, &message) != 2)
		return -EINVAL;
	while (count--)
		raise(xid, text + message);
	return 0;
}
COMMAND(emit);

/* Another module's use of the callback. */
static uint rival_calls;
module_param(rival_calls, uint, 0400);

static void rival(struct pci_dev *device, u32 xid, char *message, size_t length)
{
	rival_calls++;
}

static int set_rival(const char *text, const struct kernel_param *parameter)
{
	return text[0] == '1' ? nvidia_register_error_cb(rival) : nvidia_unregister_error_cb();
}
COMMAND(rival);

/* A storm comes from a task and from an interrupt at once. */
static struct task_struct *storm_task;

static void storm_tick(struct timer_list *timer)
{
	raise(13, "from an interrupt");
	if (READ_ONCE(storm_task))
		mod_timer(timer, jiffies + 1);
}

static DEFINE_TIMER(storm_timer, storm_tick);

static int storm(void *unused)
{
	int i;

	while (!kthread_should_stop()) {
		for (i = 0; i < 20; i++)
			raise(31, "from a task");
		usleep_range(200, 400);
	}
	return 0;
}

static void end_storm(void)
{
	if (storm_task)
		kthread_stop(storm_task);
	WRITE_ONCE(storm_task, NULL);
	del_timer_sync(&storm_timer);
}

static int set_storm(const char *text, const struct kernel_param *parameter)
{
	struct task_struct *task;

	end_storm();
	if (text[0] != '1')
		return 0;
	task = kthread_run(storm, NULL, "xid-storm");
	if (IS_ERR(task))
		return PTR_ERR(task);
	WRITE_ONCE(storm_task, task);
	mod_timer(&storm_timer, jiffies + 1);
	return 0;
}
COMMAND(storm);

static int __init faults_init(void)
{
	gpu = pci_get_domain_bus_and_slot(0, 0, PCI_DEVFN(1, 0));
	return gpu ? 0 : -ENODEV;
}

static void __exit faults_exit(void)
{
	end_storm();
	pci_dev_put(gpu);
}

module_init(faults_init);
module_exit(faults_exit);

MODULE_DESCRIPTION("Stand-in for nvidia.ko in gpusafe's tests");
#ifdef PROPRIETARY
MODULE_LICENSE("Proprietary");
#else
MODULE_LICENSE("Dual MIT/GPL");
#endif
