/* SPDX-License-Identifier: MIT */
/* The little that the driver's nv-report-err.c needs of this header. */
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/slab.h>

typedef u32 NvU32;

#define NV_MAY_SLEEP() in_task()
#define NV_GFP_NO_OOM (GFP_KERNEL | __GFP_NORETRY)
#define NV_GFP_ATOMIC GFP_ATOMIC

void nv_report_error(struct pci_dev *gpu, NvU32 xid, const char *format, va_list arguments);
