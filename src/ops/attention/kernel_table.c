#include "ops/attention/kernel_table.h"

#include <hipkv/attention.h>

#include "core/call.h"

/* The one table of variants. It serves dispatch, the tests and the benchmark. */
static hk_attention_variant *const variants[] = {
    hk_sparse_mla_h8,    hk_sparse_mla_h16, hk_sparse_mla_h16_wide,
    hk_sparse_mla_h32,   hk_sparse_mla_h64,
#ifdef HK_HOPPER_KERNELS
    hk_sparse_mla_wgmma,
#endif
    hk_sparse_mla_plain,
};
enum { NUM_VARIANTS = sizeof variants / sizeof *variants };
_Static_assert(NUM_VARIANTS <= (int)HK_MAX_VARIANTS, "raise HK_MAX_VARIANTS");

static bool runs_on(const hk_attention_variant *variant, const hk_device *device) {
    const hk_attention_kernel *widest = variant->kernels[0][1];
    return (variant->targets & device->target) &&
           hk_max(widest[0].kernel.shared_bytes, widest[1].kernel.shared_bytes) <=
               device->shared_bytes;
}

int hk_attention_variants(const hk_device *device, hk_attention_variant *found[HK_MAX_VARIANTS]) {
    int count = 0;
    for (int i = 0; i < NUM_VARIANTS; i++)
        for (hk_attention_variant *row = variants[i]; row->heads; row++)
            if (runs_on(row, device))
                found[count++] = row;
    return count;
}

const char *hipkv_sparse_mla_variant(int32_t index) {
    hk_call call = {.operation = __func__};
    const hk_device *device = hk_current_device(&call);
    hk_attention_variant *found[HK_MAX_VARIANTS];
    const int count = device ? hk_attention_variants(device, found) : 0;
    return index >= 0 && index < count ? hk_variant_name(found[index]) : NULL;
}
