// Up to 16 heads a block and fp8 keys, on Hopper's asynchronous MMAs.
#include "kernels/attention/variants/wgmma_fp8.h"

// clang-format off
hk_attention_kernel hk_sparse_mla_wgmma_fp8_h16[] = {
    HK_WGMMA_FP8_KERNELS(16, 20, 26, HK_IF_NATIVE_CODES)
    HK_WGMMA_FP8_PRODUCT_KERNELS(16, 17)
    {}};
// clang-format on
