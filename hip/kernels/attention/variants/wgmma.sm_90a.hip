// Up to 64 heads a block, on Hopper's asynchronous products.
#include "kernels/attention/loops/hopper.h"
#include "params/attention/kernels.h"

namespace hipkv {

template <hipkv_dtype DTYPE, int WIDTH, hk_codec CODEC>
__global__ void HK_LAUNCH_BOUNDS((hopper_loop<DTYPE, WIDTH, CODEC>::THREADS), 1)
    sparse_mla_wgmma(HK_KERNEL_ARGUMENT hk_attention_params p, int64_t first_block) {
    hopper_loop<DTYPE, WIDTH, CODEC>::run(p, first_block);
}

} // namespace hipkv

#define HK_WGMMA_KERNEL(name, dtype, width, codec)                                                 \
    {HK_KERNEL(name, (hipkv::hopper_loop<dtype, width, codec>::THREADS),                           \
               sizeof(hipkv::hopper_loop<dtype, width, codec>::memory_layout),                     \
               hipkv::sparse_mla_wgmma<dtype, width, codec>),                                      \
     hipkv::hopper_loop<dtype, width, codec>::KEYS, 1, (codec) == HK_WIDE_ROWS ? 27 : 40}

hk_attention_variant hk_sparse_mla_wgmma[] = {
    {HK_SM90A, 64, HK_ATTENTION_KERNELS(HK_WGMMA_KERNEL, "sparse_mla_wgmma")}, {}};
