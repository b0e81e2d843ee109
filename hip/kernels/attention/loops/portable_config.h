// How the portable loop deals a tile to its waves, and what it keeps in shared memory.
#ifndef HK_KERNELS_ATTENTION_LOOPS_PORTABLE_CONFIG_H
#define HK_KERNELS_ATTENTION_LOOPS_PORTABLE_CONFIG_H

#include "kernels/attention/codecs/codecs.h"
#include "kernels/attention/result_tile.h"
#include "kernels/attention/scheduler.h"

namespace hipkv {

// A block has `teams` of team_waves waves, and the waves of a team share their heads. In
// gemm_qk they split the key width depth_parts ways, and the keys among the rest. In gemm_pv they
// split the columns. No field has a default value, because nvcc ignores those beside designators.
struct portable_shape {
    uint32_t targets, storages; // that this shape is for
    int teams, team_waves, depth_parts;
    int tile_keys;
    int stages; // tiles in shared memory
    // For hk_attention_cost.
    int blocks_per_unit;
    struct {
        int copied, decoded;
    } key_ns;
};

// The first of the variant's SHAPES that fits. If none does, the result has no targets.
template <typename Variant>
constexpr portable_shape shape_for(uint32_t target, uint32_t storages) {
    for (const portable_shape &shape : Variant::SHAPES)
        if ((shape.targets & target) && (shape.storages & storages))
            return shape;
    portable_shape none = Variant::SHAPES[0];
    none.targets = 0;
    return none;
}

// Beside CDNA's own loops this one is left with narrow latents, and with rare uses of fp8, for
// which fewer tiles do.
template <int ROWS, typename Codec>
constexpr bool IS_NEEDED_BESIDE_MFMA =
    Codec::VALUE_WIDTH < HK_MAX_VALUE_WIDTH ||
    ((Codec::HAS_FACTORS || Codec::IS_MICROSCALED) && ROWS != 32);

// Variant has the ROWS of its query tile, and SHAPES.
template <typename Variant, uint32_t FOR_TARGET, typename Codec>
struct portable_config {
    using codec = Codec;

    static constexpr portable_shape SHAPE = shape_for<Variant>(FOR_TARGET, Codec::STORAGES);
    static constexpr uint32_t TARGETS =
        HAS_FP8_PRODUCTS<Codec> && !hk_traits_of(FOR_TARGET).native_fp8
            ? 0
            : SHAPE.targets & FOR_TARGET &
                  ~(IS_NEEDED_BESIDE_MFMA<Variant::ROWS, Codec> ? 0 : HK_MFMA_TARGETS);
    static constexpr int ROWS = Variant::ROWS, KEYS = SHAPE.tile_keys, STAGES = SHAPE.stages;
    static constexpr int TEAMS = SHAPE.teams, TEAM_WAVES = SHAPE.team_waves;
    static constexpr int DEPTH_PARTS = SHAPE.depth_parts, BLOCKS_PER_UNIT = SHAPE.blocks_per_unit;
    static constexpr int KEY_NS = Codec::IS_COPY ? SHAPE.key_ns.copied : SHAPE.key_ns.decoded;
    static constexpr int START_NS = Codec::HAS_FACTORS ? 2300 : Codec::IS_COPY ? 0 : 1000;
    static constexpr int THREADS = TEAMS * TEAM_WAVES * hk_traits_of(FOR_TARGET).wave_size;
    // Whether a wave needs CDNA's accumulator registers too.
    static constexpr bool IS_LARGE = (FOR_TARGET & HK_CDNA) && ROWS / TEAMS > 16 && THREADS == 256;
    // On RDNA 3 each half of a wave holds the whole operand, so Q alone takes up to 72 registers.
    static constexpr bool HAS_WIDE_OPERANDS = hk_traits_of(FOR_TARGET).matrix == HK_WMMA_GFX11;
    // Whether a wave's 256 registers are too few to hold the prologue's addresses through the loop,
    // and whether they are too few even for the gather's.
    static constexpr bool IS_TIGHT =
        Codec::VALUE_WIDTH == HK_MAX_VALUE_WIDTH &&
        (HAS_WIDE_OPERANDS || (FOR_TARGET == HK_GFX950 && !IS_LARGE && Codec::HAS_FACTORS));
    static constexpr bool GATHERS_ANEW = IS_TIGHT && (ROWS == 64 || Codec::HAS_MANTISSAS);
    static constexpr bool CAN_CLUSTER = can_cluster(FOR_TARGET, BLOCKS_PER_UNIT);
    // The epilogue passes so many rows at a time through shared memory.
    static constexpr int STAGED_ROWS = ROWS < 16 ? ROWS : 16;

    // Rows are padded against bank conflicts: AMD's 16-byte reads want an odd number of 32 bytes.
    static constexpr int P_PADDING = FOR_TARGET & HK_NVIDIA ? 8 : KEYS % 32 ? 0 : 16;

    // The row whose softmax a group of lanes computes. On CDNA neighbours would meet in the same
    // banks, so the low bits are rotated, by what the emulator's count of conflicts favours.
    static HK_DEVICE unsigned row_of_lanes(unsigned group) {
        constexpr int SHIFT = hk_traits_of(FOR_TARGET).lds_banks == 64 ? 3 : ROWS == 32 ? 2 : 1;
        constexpr int BITS = SHIFT == 3 && ROWS == 16 ? 4 : SHIFT + 2, MASK = (1 << BITS) - 1;
        const unsigned low = group & MASK;
        return FOR_TARGET & HK_CDNA ? group - low + ((low << SHIFT | low >> (BITS - SHIFT)) & MASK)
                                    : group;
    }

    struct loop_memory {
        float s[DEPTH_PARTS][ROWS][KEYS + 4];
        uint16_t p[ROWS][KEYS + P_PADDING];
        float rescale[ROWS];
        run_mask masks[STAGES][KEYS];
        typename Codec::template scales<KEYS> k_scales[STAGES];
        float q_factors[ROWS];
    };
    struct shared_storage {
        union {
            tile<KEYS, Codec::TILE_WIDTH> k[STAGES];
            result_tile<STAGED_ROWS, Codec::VALUE_WIDTH, 4, CAN_CLUSTER> result;
        };
        loop_memory loop;
        share_memory<THREADS> share;
    };
};

} // namespace hipkv

#endif
