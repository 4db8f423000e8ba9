/* SPDX-License-Identifier: MIT */
/* The driver's nv-report-err.c includes this header, and needs nothing from it. */
