// How the portable main loop deals a tile to its waves, and what it keeps in shared memory.
#ifndef HK_KERNELS_ATTENTION_LOOPS_PORTABLE_SHAPE_H
#define HK_KERNELS_ATTENTION_LOOPS_PORTABLE_SHAPE_H

#include "kernels/attention/codecs/fp8_scaled.h"

namespace hipkv {

// A block's waves are head_groups teams of team_waves. A team shares its heads. For the scores its
// waves split the key width depth_parts ways, and the keys among the rest; for the output they
// split the columns.
struct shape_choice {
    int head_groups, team_waves, depth_parts;
    int keys;   // in a tile
    int stages; // tiles in shared memory
    int blocks; // that a compute unit holds
    int key_ns; // see hk_attention_kernel
};

// Variant has HEADS, TARGETS, and on(target, is_fp8), which gives a shape_choice.
template <typename Variant, uint32_t FOR_TARGET, int KEY_WIDTH, hk_codec CODEC>
struct shape {
    static constexpr shape_choice CHOICE = Variant::on(FOR_TARGET, CODEC != HK_WIDE_ROWS);
    static constexpr int HEADS = Variant::HEADS, WIDTH = KEY_WIDTH;
    static constexpr int HEAD_GROUPS = CHOICE.head_groups, TEAM_WAVES = CHOICE.team_waves;
    static constexpr int DEPTH_PARTS = CHOICE.depth_parts, KEYS = CHOICE.keys;
    static constexpr int STAGES = CHOICE.stages, BLOCKS = CHOICE.blocks;
    static constexpr int THREADS = HEAD_GROUPS * TEAM_WAVES * (FOR_TARGET & HK_CDNA ? 64 : 32);
    static constexpr bool IS_LARGE =
        (FOR_TARGET & HK_CDNA) && HEADS / HEAD_GROUPS > 16 && THREADS == 256;
    // Results leave through shared memory, so many heads at a time.
    static constexpr int STAGED_HEADS = HEADS < 16 ? HEADS : 16;

    // Rows are padded against bank conflicts: AMD's 16-byte reads want an odd number of 32 bytes.
    static constexpr int WEIGHT_PADDING = FOR_TARGET & HK_NVIDIA ? 8 : KEYS % 32 ? 0 : 16;

    // The head that a group of lanes weighs. On CDNA neighbours would meet in the same banks, so
    // the low bits are rotated, by what the emulator's count of conflicts favours.
    static HK_DEVICE unsigned head_of_lanes(unsigned group) {
        constexpr int TURN = FOR_TARGET == HK_GFX950 ? 3 : HEADS == 32 ? 2 : 1;
        constexpr int BITS = TURN == 3 && HEADS == 16 ? 4 : TURN + 2, MASK = (1 << BITS) - 1;
        const unsigned low = group & MASK;
        return FOR_TARGET & HK_CDNA ? group - low + ((low << TURN | low >> (BITS - TURN)) & MASK)
                                    : group;
    }

    struct loop_memory {
        tile<KEYS, WIDTH> tiles[STAGES];
        float scores[DEPTH_PARTS][HEADS][KEYS + 4];
        uint16_t weights[HEADS][KEYS + WEIGHT_PADDING];
        float rescale[HEADS];
        uint8_t is_key[STAGES][KEYS];
        tile_scales<KEYS, WIDTH, CODEC == HK_SCALED_FP8> scales[STAGES];
        float query_factors[HEADS];
    };
    struct result_memory {
        float sums[STAGED_HEADS][HK_VALUE_WIDTH + 4];
        float factors[HEADS];
    };
    union memory {
        loop_memory loop;
        result_memory results;
    };
};

} // namespace hipkv

#endif
