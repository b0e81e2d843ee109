/* The table of attention's kernel variants. */
#ifndef HK_OPS_ATTENTION_SPARSE_MLA_VARIANTS_H
#define HK_OPS_ATTENTION_SPARSE_MLA_VARIANTS_H

#include "params/attention/kernels.h"
#include "runtime/platform.h"

enum { HK_MAX_VARIANTS = 8 };

/* Lists the variants that the device can run, and returns how many. The last is the plain one. */
int hk_attention_variants(const hk_device *device, hk_attention_variant *found[HK_MAX_VARIANTS]);

static inline const char *hk_variant_name(const hk_attention_variant *variant) {
    return variant->kernels[0][0][0].kernel.name;
}

#endif
