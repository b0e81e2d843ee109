// Up to 64 heads a block and keys that are exact in 16 bits, on Hopper's asynchronous MMAs.
#define HK_REREAD_THREAD_INDEX
#include "kernels/attention/codecs/codecs.h"
#include "kernels/attention/loops/hopper.h"
#include "kernels/attention/variants/declare.h"

namespace hipkv {

template <typename Codec>
struct wgmma : hopper_loop<Codec> {
    static constexpr int KEY_NS = Codec::IS_COPY ? 26 : 34, START_NS = 0;
};

template <typename Codec>
__global__ void HK_LAUNCH_BOUNDS(wgmma<Codec>::THREADS, 1)
    sparse_mla_wgmma(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    run_hopper_block<hopper_loop<Codec>>(params, first_block);
}

} // namespace hipkv

#define HK_WGMMA_KERNEL(name, ...)                                                                 \
    HK_ATTENTION_KERNEL(name, (hipkv::sparse_mla_wgmma<__VA_ARGS__>), hipkv::wgmma<__VA_ARGS__>)

// clang-format off
hk_attention_kernel hk_sparse_mla_wgmma[] = {
    HK_WGMMA_KERNEL("sparse_mla_wgmma", hipkv::codec_fp8_pow2<512>)
    HK_WGMMA_KERNEL("sparse_mla_wgmma", HK_MICROSCALED_CODEC)
    HK_16BIT_CODECS(512, HK_WGMMA_KERNEL, "sparse_mla_wgmma")
    HK_16BIT_CODECS(256, HK_WGMMA_KERNEL, "sparse_mla_wgmma")
    {}};
// clang-format on
