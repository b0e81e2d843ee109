/* Measured costs for attention's planner, in a file that `hipkv tune` writes.
 *
 * A table only ranks the kernels and schedules that support a call. It can change the time and the
 * last bits of attention, but not its accuracy or its workspace size. Batch-invariant calls ignore
 * it, so their bits are the same with any table.
 *
 * If the environment variable HIPKV_COST_TABLE names a file, each device reads it once, when it
 * first needs its costs. If that table is refused, attention on the device fails with
 * HIPKV_ERROR_ARGUMENT and the cause, until hipkv_load_cost_table succeeds. */
#ifndef HIPKV_COST_TABLE_H
#define HIPKV_COST_TABLE_H

#include "status.h"

/* Gives the current device the table in this file, or with a null path, the built-in costs. A table
 * that is unreadable, malformed, or made for another device or set of kernels is refused with
 * HIPKV_ERROR_ARGUMENT, and changes nothing. Other threads may call attention meanwhile, so each
 * table keeps about 10 KB of host memory until the process ends. Graphs that were captured earlier
 * keep their kernels. */
HIPKV_API hipkv_status hipkv_load_cost_table(const char *path);

/* Sets *path to the file that the current device's costs came from, or to null if they are the
 * built-in ones. The text is static. It fails as attention does if HIPKV_COST_TABLE was refused. */
HIPKV_API hipkv_status hipkv_get_cost_table_path(const char **path);

#endif
