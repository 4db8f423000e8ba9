// SPDX-License-Identifier: MIT
/* A stand-in for nvidia-uvm.ko: its name and its two devices, which do nothing. */

#include <linux/fs.h>
#include <linux/module.h>

/* Fixed, so that the tests can make the nodes. */
#define UVM_MAJOR 240

static const struct file_operations operations = { .owner = THIS_MODULE };

static int __init uvm_init(void)
{
	return __register_chrdev(UVM_MAJOR, 0, 2, "nvidia-uvm", &operations);
}

static void __exit uvm_exit(void)
{
	__unregister_chrdev(UVM_MAJOR, 0, 2, "nvidia-uvm");
}

module_init(uvm_init);
module_exit(uvm_exit);

MODULE_DESCRIPTION("Stand-in for nvidia-uvm.ko in gpusafe's tests");
MODULE_LICENSE("Dual MIT/GPL");
