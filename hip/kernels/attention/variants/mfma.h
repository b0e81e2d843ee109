// Turns a CDNA loop into kernels, one for each codec.
#ifndef HK_KERNELS_ATTENTION_VARIANTS_MFMA_H
#define HK_KERNELS_ATTENTION_VARIANTS_MFMA_H

#include "kernels/attention/codecs/codecs.h"
#include "kernels/attention/prologue.h"
#include "kernels/attention/scheduler.h"
#include "kernels/attention/variants/declare.h"

namespace hipkv {

// For hk_attention_cost, by what a loop does with a row.
struct mfma_key_ns {
    int copied, decoded = 0, with_scales = 0;
};

// Variant<target, codec> has a `loop`, and its times on gfx942 and gfx950.
template <template <uint32_t, typename> typename Variant, uint32_t FOR_TARGET, typename Codec>
struct mfma_config : Variant<FOR_TARGET, Codec>::loop {
    static constexpr uint32_t TARGETS = FOR_TARGET & HK_MFMA_TARGETS;
    struct codec : Codec {
        static constexpr uint32_t CONDITIONS =
            Codec::CONDITIONS | (Codec::IS_COPY || Codec::IS_MICROSCALED ? 0 : HK_IF_ALIKE_E4M3);
    };
    static constexpr mfma_key_ns TIMES =
        Variant<FOR_TARGET, Codec>::KEY_NS[FOR_TARGET == HK_GFX950];
    static constexpr int KEY_NS = Codec::IS_COPY            ? TIMES.copied
                                  : Codec::HAS_GROUP_SCALES ? TIMES.with_scales
                                                            : TIMES.decoded;
    static constexpr int BLOCKS_PER_UNIT = 1, START_NS = 0;
};

template <typename Loop>
HK_DEVICE void attend(Loop &&loop) {
    const float code_scale = Loop::steps_type::code_scale(loop.params);
    if (loop.split.first_tile < loop.split.end_tile)
        loop.attend_tiles(score_scale(loop.params) * code_scale);
    loop.epilogue(code_scale);
}

// It is empty on other targets.
template <template <uint32_t, typename> typename Variant, typename Codec>
__global__ void HK_LARGE_LAUNCH_BOUNDS((Variant<TARGET, Codec>::loop::THREADS), 1, true)
    sparse_mla_mfma(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    if constexpr ((TARGET & HK_MFMA_TARGETS) != 0) {
        using loop = typename Variant<TARGET, Codec>::loop;
        const scheduler<loop::THREADS> schedule(
            params, first_block, shared_memory<typename loop::shared_storage>().share);
        // With a loop of their own, value waves keep none of the others' registers.
        if constexpr (loop::THREADS > 64 * loop::WAVES)
            if (wave_index() < loop::VALUE_WAVES)
                return schedule.for_each_split(
                    loop::ROWS, [](const hk_attention_params &anew, const kv_split &mine) {
                        if (!mine.is_first)
                            block_barrier();
                        loop(anew, mine).attend_values();
                    });
        schedule.for_each_split(loop::ROWS,
                                [](const hk_attention_params &anew, const kv_split &mine) {
                                    if (!mine.is_first)
                                        block_barrier();
                                    attend(loop(anew, mine));
                                });
    }
}

} // namespace hipkv

#define HK_MFMA_KERNEL(variant, target, ...)                                                       \
    HK_ATTENTION_KERNEL("sparse_mla_" #variant,                                                    \
                        (hipkv::sparse_mla_mfma<hipkv::variant, __VA_ARGS__>),                     \
                        hipkv::mfma_config<hipkv::variant, target, __VA_ARGS__>)
#define HK_MFMA_KERNELS(target, variant, CODECS) CODECS(HK_MFMA_KERNEL, variant, target)

#define HK_MFMA_VARIANT(variant, CODECS)                                                           \
    hk_attention_kernel hk_sparse_mla_##variant[] = {                                              \
        HK_FOR_EACH_VENDOR_TARGET(HK_MFMA_KERNELS, variant, CODECS){}}

#endif
