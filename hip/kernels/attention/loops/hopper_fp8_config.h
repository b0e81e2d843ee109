// The warpgroups of Hopper's fp8 loop, their registers, and what they keep in shared memory.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_CONFIG_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_CONFIG_H

#include "kernels/attention/codecs/fp8_codes.h"
#include "kernels/attention/loops/hopper_block.h"

namespace hipkv {

// What the values do with a tile.
enum tile_task : int { SKIP_TILE, ADD_VALUES, RESCALE_AND_ADD_VALUES };

template <int QUERY_ROWS, int NANOSECONDS, typename Codec>
struct hopper_fp8_config {
    using codec = Codec;
    static constexpr uint32_t TARGETS = HK_SM90A;
    static constexpr int ROWS = QUERY_ROWS, KEYS = 64, BLOCKS_PER_UNIT = 1, KEY_NS = NANOSECONDS,
                         START_NS = 2000, RESTART_NS = 800 + 45 * ROWS;
    static constexpr int GROUP = hopper::WARPGROUP_THREADS;
    // Each warp that adds values has 64 columns.
    static constexpr int VALUE_THREADS = codec::VALUE_WIDTH / SLAB_WIDTH * 32;
    static constexpr int RESULT_THREADS = VALUE_THREADS, CONSUMER_THREADS = VALUE_THREADS + GROUP;
    static constexpr int THREADS = CONSUMER_THREADS + GROUP;

    static constexpr int REGISTERS = 128;
    static constexpr bool IS_SHORT = ROWS > 16 && THREADS == 4 * GROUP; // of registers
    static constexpr int VALUE_REGISTERS = !IS_SHORT ? REGISTERS : ROWS == 64 ? 168 : 136;
    static constexpr int SCORE_REGISTERS = !IS_SHORT ? REGISTERS : ROWS == 64 ? 128 : 152;
    static constexpr int PRODUCER_REGISTERS = 4 * REGISTERS - 2 * VALUE_REGISTERS - SCORE_REGISTERS;

    using score_barrier = hopper::named_barrier<3, GROUP>;

    using gather = key_gather<GROUP, KEYS, codec>;
    using k_tile = typename gather::k_tile;
    using q_tile = tile<ROWS, HAS_FP8_PRODUCTS<codec> ? codec::TILE_WIDTH : codec::WIDTH>;
    using p_tile = tile<ROWS, KEYS>;
    using value_multipliers = uint16_t[codec::GROUPS][KEYS + 8]; // fp16

    struct alignas(16) row_pair_state {
        packet<float, 2> scale, row_max;
    };

    static constexpr int STAGE_BYTES = sizeof(k_tile) + sizeof(p_tile) + sizeof(value_multipliers) +
                                       sizeof(typename gather::k_scales) + 4 * ROWS + KEYS;
    static constexpr int STAGES = lesser<int>((225 * 1024 - sizeof(q_tile)) / STAGE_BYTES, 4);

    struct shared_storage {
        union {
            struct {
                k_tile k[STAGES];
                q_tile q;
            } loop;
            result_tile<ROWS, codec::VALUE_WIDTH, 4> result;
        };
        p_tile p[STAGES];
        typename gather::k_scales k_scales[STAGES];
        alignas(16) value_multipliers multipliers[STAGES];
        row_pair_state row_pairs[ROWS / 2];
        float rescale[STAGES][ROWS];
        run_mask masks[STAGES][KEYS];
        tile_task tasks[STAGES];
        hopper::mbarrier k_ready[STAGES], p_ready[STAGES], k_free[STAGES];
        split_queue<ROWS> queue;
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
};

} // namespace hipkv

#endif
