// The Hopper loop's warpgroups, their registers, and what they keep in shared memory.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_CONFIG_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_CONFIG_H

#include "kernels/attention/codecs/codecs.h"
#include "kernels/attention/scheduler.h"
#include "target/nvidia/hopper.h"

namespace hipkv {

template <typename Codec>
struct hopper_config {
    using codec = Codec;
    static constexpr uint32_t TARGETS = HK_SM90A;
    static constexpr int ROWS = 64, KEYS = 64, STAGES = 2, BLOCKS_PER_UNIT = 1;
    static constexpr int MMA_DEPTH = 16, KEY_STEPS = KEYS / MMA_DEPTH;

    // One producer warpgroup decodes to bf16 too slowly. Beside factors, two lack the registers.
    static constexpr int PRODUCERS = Codec::IS_COPY || Codec::HAS_FACTORS ? 1 : 2;
    static constexpr int THREADS = (2 + PRODUCERS) * hopper::WARPGROUP_THREADS;
    // Each thread starts with an equal share of the registers, and setmaxnreg moves them.
    static constexpr int REGISTERS = 65536 / THREADS / 8 * 8;
    static constexpr int LEFT_REGISTERS = Codec::HAS_FACTORS ? 208 : PRODUCERS == 2 ? 200 : 224;
    static constexpr int RIGHT_REGISTERS = Codec::HAS_MANTISSAS ? 160 : 168;
    static constexpr int PRODUCER_REGISTERS =
        (REGISTERS * (2 + PRODUCERS) - LEFT_REGISTERS - RIGHT_REGISTERS) / PRODUCERS;

    // A consumer's thread has two rows, and the same two in both consumers.
    using row_pair = packet<float, 2>;

    struct shared_storage {
        union {
            struct {
                tile<KEYS, Codec::WIDTH> q, k[STAGES];
            } loop;
            float o[ROWS][HK_VALUE_WIDTH + 8];
        };
        // Beside mantissas there is no room for P. It then takes the place of the tile's RoPE slab.
        bytes16 p[Codec::HAS_MANTISSAS ? 1 : KEY_STEPS * hopper::WARPGROUP_THREADS];
        // A tile's scales come with its left half, while the right consumer may be two tiles
        // behind.
        typename Codec::template scales<KEYS> k_scales[STAGES + 1];
        float q_factors[ROWS];
        row_pair rescale[hopper::WARPGROUP_THREADS];
        float output_factors[ROWS];
        run_mask masks[STAGES][KEYS];
        hopper::mbarrier k_ready[STAGES][2], k_free[STAGES][2], p_ready;
        share_memory<THREADS> share;
    };
};

} // namespace hipkv

#endif
