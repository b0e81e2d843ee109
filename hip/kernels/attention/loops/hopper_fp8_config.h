// The warpgroups of Hopper's fp8 loop, their registers, and what they keep in shared memory.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_CONFIG_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_CONFIG_H

#include "kernels/attention/codecs/fp8_codes.h"
#include "kernels/attention/gather.h"
#include "target/nvidia/hopper.h"

namespace hipkv {

// What the value warpgroups do with a tile.
enum tile_action { SKIP_TILE, ADD_TILE, RESCALE_AND_ADD_TILE };

template <int QUERY_ROWS, int NANOSECONDS, typename Codec>
struct hopper_fp8_config {
    using codec = Codec;
    static constexpr uint32_t TARGETS = HK_SM90A;
    static constexpr int ROWS = QUERY_ROWS, KEYS = 64, BLOCKS_PER_UNIT = 1, KEY_NS = NANOSECONDS;
    static constexpr int GROUP = hopper::WARPGROUP_THREADS, GROUP_WARPS = GROUP / 32;
    // Each warp that adds values has 64 columns.
    static constexpr int VALUE_THREADS = codec::VALUE_WIDTH / SLAB_WIDTH * 32;
    static constexpr int THREADS = VALUE_THREADS + 2 * GROUP;

    // Each thread of four warpgroups starts with an equal share of the registers, and setmaxnreg
    // moves them. Three warpgroups have enough.
    static constexpr int REGISTERS = 128;
    static constexpr bool IS_FULL = THREADS == 4 * GROUP;
    static constexpr int VALUE_REGISTERS = ROWS == 64 ? 168 : REGISTERS;
    static constexpr int SCORE_REGISTERS = ROWS == 64 ? 136 : IS_FULL ? 160 : REGISTERS;
    static constexpr int PRODUCER_REGISTERS = 4 * REGISTERS - 2 * VALUE_REGISTERS - SCORE_REGISTERS;

    using score_barrier = hopper::named_barrier<1, GROUP>;
    using q_barrier = hopper::named_barrier<2, VALUE_THREADS + GROUP>;
    using end_barrier = hopper::named_barrier<3, VALUE_THREADS + GROUP>;

    using gather = key_gather<GROUP, KEYS, codec>;
    using k_tile = typename gather::k_tile;
    // A bf16 tail is multiplied by two slabs, whose sum is an fp16 query's tail.
    using q_tile = tile<ROWS, HAS_FP8_PRODUCTS<codec> ? codec::TILE_WIDTH
                              : codec::HAS_OWN_SCALES ? codec::WIDTH + SLAB_WIDTH
                                                      : codec::WIDTH>;
    static constexpr int ROOM = 227 * 1024 - sizeof(q_tile) - 22 * 1024;
    static constexpr int STAGES = lesser<int>(ROOM / sizeof(k_tile), 4);
    static constexpr int VALUE_GROUPS =
        codec::HAS_OWN_SCALES ? codec::VALUE_WIDTH / codec::GROUP_WIDTH : 1;

    struct alignas(16) head_pair {
        float scales[2], row_maxima[2];
    };

    struct shared_storage {
        k_tile k[STAGES];
        q_tile q;
        union {
            tile<ROWS, KEYS> p[2];
            float o[RUN_ROWS][codec::VALUE_WIDTH + 4];
        };
        typename gather::k_scales k_scales[STAGES];
        // What a key's values are multiplied by: fp16 for codes, and bf16 for a tail.
        alignas(16) uint16_t multipliers[2][VALUE_GROUPS][KEYS];
        head_pair heads[ROWS / 2];
        float rescale[2][ROWS];
        float of_warps[2][GROUP_WARPS][ROWS]; // sums or maxima, and then the greatest scores
        float output_factors[ROWS];
        run_mask masks[STAGES][KEYS];
        tile_action actions[2];
        hopper::mbarrier k_ready[STAGES], k_free[STAGES], p_ready[2];
        share_memory<THREADS> share;
    };
    static_assert(sizeof(shared_storage) <= 227 * 1024);

    // Calls body(dtype), with a constant.
    template <typename Body>
    static HK_DEVICE void with_code_dtype(hipkv_dtype dtype, Body body) {
        if constexpr (codec::CONDITIONS & HK_IF_NATIVE_CODES)
            body(constant<HIPKV_FP8_E4M3>{});
        else
            with_fp8_dtype(dtype, body);
    }

    static HK_DEVICE const hk_cache_view &cache_of(const hk_attention_params &params,
                                                   const kv_split &split, int tile) {
        return params.lists[tile >= split.keys.first_tiles].cache;
    }
};

} // namespace hipkv

#endif
