/* The costs that the planner ranks by: the built-in ones, or a device's table. */
#ifndef HK_OPS_ATTENTION_COSTS_H
#define HK_OPS_ATTENTION_COSTS_H

#include <limits.h>

#include "core/call.h"
#include "params/attention/kernels.h"

/* A table is used or not for each class of calls: one of the first storages, with few, many or
 * very many heads. The later storages keep the built-in costs. */
enum {
    HK_COSTED_STORAGES = 4,
    HK_FEW_HEADS = 16,
    HK_MANY_HEADS = 64,
    HK_HEAD_CLASSES = 3,
    HK_CALL_CLASSES = HK_COSTED_STORAGES * HK_HEAD_CLASSES,
    HK_NO_CALL_CLASS = -1 /* always has the built-in costs */
};
_Static_assert(1 << HK_COSTED_STORAGES == HK_STORED_MICROSCALED, "each storage needs its classes");

enum { HK_MAX_COSTED_KERNELS = 256 };

typedef struct hk_kernel_costs {
    hk_attention_kernel *variant, *kernel;
    float key_ns, start_ns; /* as in hk_attention_cost */
} hk_kernel_costs;

typedef struct hk_costs {
    const hk_device *device;
    float block_ns, block_head_ns, combine_ns, unit_bytes_per_ns; /* as in hk_traits */
    bool is_used_for[HK_CALL_CLASSES];
    /* Those that the device can run, in the order of hk_attention_variants. */
    int num_kernels;
    hk_kernel_costs kernels[HK_MAX_COSTED_KERNELS];
    char path[PATH_MAX]; /* empty if they are built in */
} hk_costs;

int hk_call_class(uint32_t storage, int64_t heads);

/* They last as long as the process. Null after a failure. */
const hk_costs *hk_costs_for(hk_call *call, const hk_device *device, int call_class);

#endif
