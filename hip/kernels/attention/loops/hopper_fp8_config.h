// The warpgroups of Hopper's fp8 loop, their registers, and what they keep in shared memory.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_CONFIG_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_CONFIG_H

#include "kernels/attention/codecs/fp8_codes.h"
#include "kernels/attention/loops/hopper_block.h"

namespace hipkv {

template <int QUERY_ROWS, int NANOSECONDS, typename Codec>
struct hopper_fp8_config {
    using codec = Codec;
    static constexpr uint32_t TARGETS = HK_SM90A;
    static constexpr int ROWS = QUERY_ROWS, KEYS = 64, BLOCKS_PER_UNIT = 1, KEY_NS = NANOSECONDS,
                         START_NS = 2000;
    static constexpr int GROUP = hopper::WARPGROUP_THREADS;
    // Each warp that adds values has 64 columns.
    static constexpr int VALUE_THREADS = codec::VALUE_WIDTH / SLAB_WIDTH * 32;
    static constexpr int THREADS = VALUE_THREADS + 2 * GROUP;

    static constexpr int REGISTERS = 128;
    static constexpr bool IS_SHORT = ROWS > 16 && THREADS == 4 * GROUP; // of registers
    // With fp8 products the scores decode nothing, and can lend some more.
    static constexpr int LENT = ROWS == 64 && HAS_FP8_PRODUCTS<codec> ? 8 : 0;
    static constexpr int VALUE_REGISTERS = !IS_SHORT ? REGISTERS : ROWS == 64 ? 168 + LENT : 152;
    static constexpr int SCORE_REGISTERS = !IS_SHORT    ? REGISTERS
                                           : ROWS == 64 ? 120 - 2 * LENT
                                                        : 136;
    static constexpr int PRODUCER_REGISTERS = 4 * REGISTERS - 2 * VALUE_REGISTERS - SCORE_REGISTERS;

    using value_barrier = hopper::named_barrier<1, VALUE_THREADS>;
    using q_barrier = hopper::named_barrier<2, VALUE_THREADS + GROUP>;

    using gather = key_gather<GROUP, KEYS, codec>;
    using k_tile = typename gather::k_tile;
    using q_tile = tile<ROWS, HAS_FP8_PRODUCTS<codec> ? codec::TILE_WIDTH : codec::WIDTH>;
    using p_tile = tile<ROWS, KEYS>;
    using s_tile = float[ROWS][KEYS + 4];

    // In the softmax so many lanes share a row, and take turns at its quads of keys.
    static constexpr int ROW_LANES = VALUE_THREADS / ROWS, QUADS = KEYS / 4 / ROW_LANES;
    static HK_DEVICE unsigned in_lane_order(unsigned key) {
        return (key / 4 % ROW_LANES * QUADS + key / 4 / ROW_LANES) * 4 + key % 4;
    }

    // A key's weight includes its factor, as in codecs/fp8_scaled.h.
    struct alignas(16) key_factors {
        uint16_t log2s[KEYS], reciprocals[KEYS];       // bf16, in_lane_order
        uint16_t multipliers[codec::GROUPS][KEYS + 8]; // fp16, for the values of each group
        float mantissa; // of a tensor's scale, which the weights take too
    };

    static constexpr int ROOM = 226 * 1024 - sizeof(q_tile) - sizeof(p_tile) - sizeof(s_tile);
    static constexpr int STAGES = lesser<int>(
        ROOM / (sizeof(k_tile) + sizeof(key_factors) + sizeof(typename gather::k_scales) + KEYS),
        4);

    struct shared_storage {
        union {
            struct {
                k_tile k[STAGES];
                q_tile q;
            } loop;
            result_tile<ROWS, codec::VALUE_WIDTH, 4, true> result;
        };
        p_tile p;
        s_tile s;
        typename gather::k_scales k_scales[STAGES];
        key_factors factors[STAGES];
        float rescale[ROWS];
        run_mask masks[STAGES][KEYS];
        hopper::mbarrier k_ready[STAGES], k_free[STAGES], s_ready, s_free;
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

    // Of two keys a lane.
    static HK_DEVICE uint16_t masks_of(const shared_storage &smem, int stage) {
        return load<uint16_t>(smem.masks[stage] + 2 * lane_index());
    }
};

} // namespace hipkv

#endif
