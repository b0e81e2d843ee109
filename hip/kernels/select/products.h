// Three ways to multiply a wave's keys by a panel of heads. Shared memory holds a tile of heads as
// operands[operand of a lane's share][lane], so that reading it has no bank conflicts.
#ifndef HK_KERNELS_SELECT_PRODUCTS_H
#define HK_KERNELS_SELECT_PRODUCTS_H

#include "device/formats/indexer.h"
#include "params/select/indexer_scores.h"
#include "target/matrix.h"
#include "target/wgmma_panel.h"

namespace hipkv {

// Rows go from memory to the matrix instruction with no exchange between lanes. Keys take the side
// on which a lane's accumulator belongs to the rows that it holds, so that it can scale them.
constexpr bool KEYS_ARE_LEFT = matrix::LEFT_ROWS == 2;
constexpr int TILE = matrix::COLUMNS;        // keys or heads
constexpr int LANE_KEYS = matrix::PARTS / 2; // a lane holds a row of so many tiles of keys

constexpr int UNIT_TILES = HK_SCORES_UNIT / TILE, TILE_SUMS = TILE / matrix::PARTS;
constexpr int SHARING_LANES = TILE * matrix::SHARES;

// What a lane takes of a row at a time: its share of one instruction's depth, or of two.
using operand = matrix::left;
// at[key].at[i] is the product of one of the lane's keys with head head_of(i) of a tile.
using tile_sums = packet<packet<float, TILE_SUMS>, LANE_KEYS>;

HK_DEVICE int head_of(int sum) {
    return KEYS_ARE_LEFT ? matrix::column_of(sum) : matrix::row_of(sum);
}

// A template of its operands, so that a target compiles only its own side.
template <hipkv_dtype DTYPE, typename Sums, typename Operand>
HK_DEVICE void add_products(Sums &total, const packet<Operand, LANE_KEYS> &keys,
                            const Operand &heads) {
    if constexpr (KEYS_ARE_LEFT) {
        const uint32_t *a = keys.at[0].at, *b = keys.at[LANE_KEYS - 1].at;
        auto sums = bits_as<matrix::accumulator>(total);
        UNROLL
        for (int i = 0; i < 4; i += 2)
            matrix::multiply_add<DTYPE>(sums, {{a[i], b[i], a[i + 1], b[i + 1]}},
                                        {{heads.at[i], heads.at[i + 1]}});
        total = bits_as<Sums>(sums);
    } else {
        UNROLL
        for (int i = 0; i < LANE_KEYS; i++)
            matrix::multiply_add<DTYPE>(total.at[i], heads, keys.at[i]);
    }
}

// A lane's share of a row's codes.
constexpr int SHARE_CHUNKS = HIPKV_INDEXER_DIM / KEY_CHUNK / matrix::SHARES;
using row_share = packet<bytes16, SHARE_CHUNKS>;

// A row of fewer chunks is repeated.
HK_DEVICE row_share load_share(const char *row, int chunks, int64_t chunk_stride,
                               int64_t element_stride, bool is_aligned, bool is_last_use = false) {
    const int first = matrix::operand_part() % matrix::SHARES;
    row += (chunks < matrix::SHARES ? first & (chunks - 1) : first) * chunk_stride;
    chunk_stride *= matrix::SHARES;
    const int last = (chunks - 1) / matrix::SHARES;
    row_share share = {};
    if (is_aligned || (!LOADS_NEED_ALIGNMENT && element_stride == 1)) {
        UNROLL
        for (int i = 0; i < SHARE_CHUNKS; i++)
            share.at[i] = load_with_hint(row + (i & last) * chunk_stride, is_last_use);
        return share;
    }
    // Words are shifted in, so that the loop stays rolled and takes few registers.
    NO_UNROLL
    for (int word = 0; word < 4; word++, row += 4 * element_stride) {
        UNROLL
        for (int i = 0; i < SHARE_CHUNKS; i++) {
            const uint32_t *old = share.at[i].at;
            const bytes8 next =
                load_elements<uint8_t>(row + (i & last) * chunk_stride, element_stride, false, 4);
            share.at[i] = {{old[1], old[2], old[3], next.at[0]}};
        }
    }
    return share;
}

// For one side of a product, so that the repeats add nothing.
HK_DEVICE void clear_repeats(row_share &share, int chunks) {
    for_each<SHARE_CHUNKS, 4>([&](int i, int word) {
        const int chunk = i * matrix::SHARES + matrix::operand_part() % matrix::SHARES;
        share.at[i].at[word] = either(chunk < chunks, share.at[i].at[word], 0U);
    });
}

// Bytes 1 and 3 as fp16. None stays subnormal, which gfx90a's matrix instruction would take for 0.
HK_DEVICE uint32_t widen_pair(hipkv_dtype dtype, uint32_t codes) {
    constexpr uint32_t BOTH_256 = 0x5C005C00, BOTH_128 = 0x58005800;
    return multiply_fp16_pairs(e4m3_pair_as_fp16(dtype, codes),
                               dtype == HIPKV_FP8_E4M3 ? BOTH_256 : BOTH_128);
}

template <typename Operand, bool IS_FP8>
struct operands_of {
    static constexpr int ELEMENT_BYTES = IS_FP8 ? 1 : 2;
    static constexpr int OPERANDS = sizeof(row_share) * ELEMENT_BYTES / sizeof(Operand);
    static constexpr int UNIT_BYTES = HK_SCORES_UNIT * HIPKV_INDEXER_DIM * ELEMENT_BYTES;
    static constexpr bool NEEDS_ALIGNED_KEYS = IS_FP8, IS_MXFP4 = false;
    static constexpr bool FOLDS_SCALES = false, MENDS = false; // see mxfp4_products.h
    static constexpr int STAGED_AT_ONCE = 1; // tiles of heads that a wave loads together
    using row = packet<Operand, OPERANDS>;
    using tile = packet<packet<Operand, SHARING_LANES>, OPERANDS>;
    using keys = packet<packet<Operand, LANE_KEYS>, OPERANDS>;

    static HK_DEVICE row prepare(hipkv_dtype dtype, const row_share &share) {
        if constexpr (IS_FP8) {
            return bits_as<row>(share);
        } else {
            packet<bytes16, 2 * SHARE_CHUNKS> pairs;
            const auto widen = [&](hipkv_dtype known) {
                for_each<2 * SHARE_CHUNKS, 4>([&](int i, int word) {
                    pairs.at[i].at[word] = widen_pair(known, share.at[i / 2].at[word] << i % 2 * 8);
                });
            };
            dtype == HIPKV_FP8_E4M3 ? widen(HIPKV_FP8_E4M3) : widen(HIPKV_FP8_E4M3_FNUZ);
            return bits_as<row>(pairs);
        }
    }
};

template <bool IS_FP8, hipkv_dtype WIDENED = HIPKV_FP16>
struct wave_products : operands_of<operand, IS_FP8> {
    using operands = operands_of<operand, IS_FP8>;
    static constexpr bool IS_AVAILABLE =
        IS_FP8 ? matrix::HAS_FP8 && (TARGET & HK_SCORES_FP8_TARGETS) : TARGET != 0;
    static constexpr int PANEL_UNITS = 1, UNITS = 48 * 1024 / operands::UNIT_BYTES;
    static constexpr uint32_t TWO_BLOCK_TARGETS = IS_FP8 ? HK_CDNA : 0; // see hk_scores_variant
    using sums = packet<tile_sums, UNIT_TILES>;

    static HK_DEVICE void publish() {}

    static HK_DEVICE void multiply(sums &total, const typename operands::keys &keys,
                                   const typename operands::tile *panel) {
        total = {};
        if constexpr (IS_FP8 && (TARGET & HK_CDNA)) {
            // One wait for the whole panel, not one before every few products.
            static_assert(operands::OPERANDS == 2);
            packet<operand, 2> heads[UNIT_TILES];
            for_each<UNIT_TILES, 2>(
                [&](int tile, int i) { heads[tile].at[i] = panel[tile].at[i].at[lane_index()]; });
            keep_instruction_order();
            for_each<UNIT_TILES, LANE_KEYS>([&](int tile, int key) {
                matrix::multiply_add_pair<NATIVE_FP8>(total.at[tile].at[key], heads[tile],
                                                      {{keys.at[0].at[key], keys.at[1].at[key]}});
            });
        } else {
            for_each<operands::OPERANDS, UNIT_TILES>([&](int i, int tile) {
                const operand heads = panel[tile].at[i].at[lane_index() % SHARING_LANES];
                add_products<IS_FP8 ? NATIVE_FP8 : WIDENED>(total.at[tile], keys.at[i], heads);
            });
        }
    }
};

// For runs of a row or two. With the batch's plan, it takes under 32 KiB.
struct short_products : wave_products<true> {
    static constexpr bool IS_AVAILABLE = (TARGET & HK_SCORES_SHORT_TARGETS) != 0;
    static constexpr int UNITS = 4;
};

template <hipkv_dtype DTYPE>
struct wgmma_products : operands_of<uint32_t, DTYPE != HIPKV_BF16> {
    using operands = operands_of<uint32_t, DTYPE != HIPKV_BF16>;
    static constexpr bool IS_AVAILABLE = HK_HAS(HK_WGMMA);
    static constexpr int PANEL_UNITS = 2, UNITS = 128 * 1024 / operands::UNIT_BYTES;
    static constexpr int STAGED_AT_ONCE = DTYPE == HIPKV_BF16 ? 1 : 4;
    static constexpr uint32_t TWO_BLOCK_TARGETS = 0;
    using sums = packet<tile_sums, PANEL_UNITS * UNIT_TILES>;

    static HK_DEVICE void publish() { wgmma_panel::publish_panels(); }

    // The words of the lane's two keys alternate, as in a left operand.
    template <typename Sums, typename Keys>
    static HK_DEVICE void multiply(Sums &total, const Keys &own,
                                   const typename operands::tile *panel) {
        packet<matrix::accumulator, wgmma_panel::TILES> products;
        wgmma_panel::multiply<DTYPE>(
            products, bits_as<packet<matrix::left, operands::OPERANDS / 2>>(own), panel);
        total = bits_as<Sums>(products);
    }
};

struct hopper_products : wgmma_products<HIPKV_FP8_E4M3> {};

} // namespace hipkv

#endif
