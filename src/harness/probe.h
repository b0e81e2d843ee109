/* Launching the kernels of hip/probes, which only the command and the tests use. */
#ifndef HK_HARNESS_PROBE_H
#define HK_HARNESS_PROBE_H

#include "harness/mirror.h"
#include "runtime/kernel.h"

/* The current device. Exits if there is none. */
hipkv_device_info current_device(void);

/* Those of the target whose code the current device runs. */
hk_traits current_traits(void);

/* Whether the current device is the emulator or the simulator. */
bool runs_on_cpu(void);

/* Whether the matrix instruction sums small integers exactly. RDNA 3 does so only while every
 * product has the sign of the sum; otherwise it is off in the last places. */
bool sums_mixed_signs_exactly(void);

/* Queues a kernel on the launch's stream, with its PDL flag. A null launch means the defaults. */
hipError_t probe_launch(hk_kernel *kernel, int64_t blocks, const void *params,
                        const hipkv_launch *launch);

#endif
