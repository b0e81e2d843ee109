/* The table of attention's kernels. It serves the planner, the tests and the benchmark. */
#ifndef HK_OPS_ATTENTION_KERNEL_TABLE_H
#define HK_OPS_ATTENTION_KERNEL_TABLE_H

#include "params/attention/kernels.h"
#include "runtime/platform.h"

/* Each variant's kernels. The list ends with null. */
extern hk_attention_kernel *const hk_attention_variants[];

hk_attention_features hk_attention_needs(const hk_device *device,
                                         const hk_attention_params *params);

bool hk_attention_runs_on(const hk_attention_kernel *kernel, const hk_device *device);

bool hk_attention_supports(const hk_attention_kernel *kernel, const hk_device *device,
                           const hk_attention_features *needs);

/* Whether any codec takes the call's two caches together. */
bool hk_attention_reads_both(const hk_attention_params *params);

/* Whether the device can run any of the variant's kernels. */
bool hk_attention_is_available(const hk_attention_kernel *variant, const hk_device *device);

int32_t hk_attention_most_tile_rows(const hk_device *device);

#endif
