// Up to 64 heads a block and fp8 keys, on Hopper's asynchronous MMAs.
#define HK_REREAD_THREAD_INDEX
#include "kernels/attention/variants/wgmma_fp8.h"

// clang-format off
hk_attention_kernel hk_sparse_mla_wgmma_fp8_h64[] = {
    HK_WGMMA_FP8_KERNELS(64, 32, 38, HK_IF_NATIVE_CODES)
    HK_WGMMA_FP8_PRODUCT_KERNELS(64, 26)
    // Other encodings take several instructions for each pair of codes.
    HK_WGMMA_FP8_KERNELS(64, 55, 55, 0)
    {}};
// clang-format on
