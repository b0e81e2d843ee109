// Converting MLA rows to and from a microscaled cache. Its RoPE part is quantised like the rest, so
// a writer's lane has 16 columns of either part, and the key is rotated across those lanes.
#ifndef HK_KERNELS_CACHE_MLA_MICROSCALED_ROWS_H
#define HK_KERNELS_CACHE_MLA_MICROSCALED_ROWS_H

#include "kernels/cache/mla_rows.h"

namespace hipkv {

// The last two say on which sides the cache may be.
template <bool IS_FAST_PATH, bool MAY_BE_SOURCE, bool MAY_BE_DESTINATION>
struct microscaled_rows {
    static constexpr int NOPE_WIDTH = HK_MICROSCALED_WIDTH - HK_MICROSCALED_ROPE_WIDTH;
    static constexpr int LOG2_LANES = HK_MLA_QUANTIZE_LOG2_LANES;
    static_assert(HK_MLA_LANE_COLUMNS << LOG2_LANES == HK_MICROSCALED_WIDTH);
    // Between a lane's two pieces. Only a scale needs them side by side, and apart they are stored
    // in whole sectors.
    static constexpr int STEP = MAY_BE_DESTINATION ? PIECE_WIDTH : PIECE_WIDTH << LOG2_LANES;

    // One of the lane's pieces, on a side that is not microscaled. The parts are chosen field by
    // field, since an index would put the parameters in memory.
    static HK_DEVICE piece_place place_of(const hk_mla_side &side, int32_t slot, int column) {
        const bool is_nope = column < NOPE_WIDTH;
        const hk_view nope = side.parts[HK_NOPE], rope = side.parts[HK_ROPE];
        const hk_view part = {either(is_nope, nope.data, rope.data),
                              {either(is_nope, nope.strides[0], rope.strides[0]),
                               either(is_nope, nope.strides[1], rope.strides[1])},
                              either(is_nope, nope.dtype, rope.dtype),
                              nope.is_packed && rope.is_packed};
        const int32_t row = greater(slot, 0);
        return place_in_row(part, 1, row * part.strides[0] + hipkv_row_offset(side.cache.rows, row),
                            column - (is_nope ? 0 : NOPE_WIDTH), slot < 0 ? 0 : PIECE_WIDTH);
    }

    static HK_DEVICE hk_conversion conversion_at(const mla_params &p, int column) {
        const bool is_nope = column < NOPE_WIDTH;
        const hk_conversion nope = p.conversions[HK_NOPE], rope = p.conversions[HK_ROPE];
        return {false, either(is_nope, nope.is_from_scaled, rope.is_from_scaled),
                either(is_nope, nope.is_to_scaled, rope.is_to_scaled),
                either(is_nope, nope.sanitized_infinity, rope.sanitized_infinity)};
    }

    // Padding gives zeros.
    static HK_DEVICE void read_codes(const hk_cache_view &cache, int32_t slot, int column,
                                     piece (&values)[2]) {
        const char *row = slot < 0 ? zero_bytes() : row_at(cache, slot);
        const char *scales = slot < 0 ? zero_bytes() : scale_word_at(cache, slot, 0);
        uint32_t scale_bytes[2];
        for_each<2>([&](int i) {
            scale_bytes[i] = load<uint8_t>(scales + scale_group_of(cache, column + i * STEP));
        });
        bytes8 codes[2];
        if (has_e2m1(cache)) {
            for_each<2>([&](int i) {
                codes[i].at[0] =
                    load_anywhere<uint32_t>(row + (column + i * STEP) / 2, cache.is_aligned);
            });
            return for_each<2>([&](int i) {
                values[i] = decode_e2m1_piece(codes[i].at[0], decode_e4m3_scale(scale_bytes[i]));
            });
        }
        for_each<2>([&](int i) { codes[i] = load_fp8(row + column + i * STEP, cache.is_aligned); });
        with_fp8_dtype(cache.code_dtype, [&](auto dtype) {
            for_each<2>([&](int i) {
                values[i] = decode_fp8(dtype, codes[i], decode_e8m0(scale_bytes[i], 0));
            });
        });
    }

    // The norm and the rotation each round to their part's type. Every lane of the wave comes here.
    template <typename Prologue>
    static HK_DEVICE void transform(const mla_params &p, const Prologue &prologue, int64_t row,
                                    int32_t position, hipkv_dtype dtype, loaded_piece (&own)[2]) {
        const int column = own[0].column;
        const bool is_nope = column < NOPE_WIDTH;
        const hk_angles &angles = p.rotation.angles;
        const lane_angles<2> loaded = load_lane_angles<2>(angles, position, column);
        loaded_piece nope[2] = {own[0], own[1]};
        for_each<2, PIECE_WIDTH>(
            [&](int i, int word) { nope[i].raw.at[word] &= is_nope ? UINT32_MAX : 0; });
        prologue.prepare_nope(p.from.parts[HK_NOPE].dtype, nope);
        if (angles.pairs) {
            piece values[2] = {decode_unscaled<IS_FAST_PATH>(dtype, own[0].raw),
                               decode_unscaled<IS_FAST_PATH>(dtype, own[1].raw)};
            rotate_across_lanes(angles, loaded, column, values);
            const hk_view &out = p.rotation.rope_out;
            for_each<2>([&](int i) {
                own[i].raw =
                    position < 0 ? raw_piece{} : encode_unscaled<IS_FAST_PATH>(dtype, values[i]);
                if (out.data && !is_nope && row < p.rows.count)
                    store_raw<IS_FAST_PATH>(place_in_row(out, 1, row * out.strides[0],
                                                         own[i].column - NOPE_WIDTH, PIECE_WIDTH),
                                            own[i].raw);
            });
        }
        for_each<2, PIECE_WIDTH>([&](int i, int word) {
            own[i].raw.at[word] = either(is_nope, nope[i].raw.at[word], own[i].raw.at[word]);
        });
    }

    static HK_DEVICE void write(const mla_params &p, int32_t slot, int column,
                                const piece (&values)[2]) {
        const hk_cache_view &cache = p.to.cache;
        if (p.makes_scales)
            store_any_codes(cache, p.scaling, slot, column, values);
        if (!MAY_BE_SOURCE || slot < 0 || (p.makes_scales && column < cache.code_width))
            return;
        for_each<2>([&](int i) {
            const piece_place to = place_of(p.to, slot, column + i * STEP);
            store_raw<IS_FAST_PATH>(
                to, is_fp8(to.dtype)
                        ? resized<raw_piece>(quantize(to.dtype, values[i],
                                                      divisor_of_scale(load_tensor_scale(cache))))
                        : encode_unscaled<IS_FAST_PATH>(to.dtype, values[i]));
        });
    }

    template <typename Prologue>
    static HK_DEVICE void convert(const mla_params &p, int64_t block, const Prologue &prologue) {
        const hk_angles &angles = p.rotation.angles;
        const lane_group group = lane_group_of(block, LOG2_LANES);
        const int column = group.lane * (MAY_BE_DESTINATION ? HK_MLA_LANE_COLUMNS : PIECE_WIDTH);
        const hk_conversion conversion = conversion_at(p, column);
        const hk_cache_view &source = p.from.cache;
        const bool is_live = group.row < live_rows(p.rows);
        const int32_t from = slot_to_read(p.from.slots, p.sequences, p.rows, group.row, is_live);
        int32_t to = -1;
        piece values[2];
        if (MAY_BE_SOURCE && (!MAY_BE_DESTINATION || hk_is_microscaled(&source))) {
            read_codes(source, from, column, values);
            to = slot_to_write(p.to.slots, p.rows, group.row, is_live);
            for_each<2>([&](int i) { sanitize(conversion_at(p, column + i * STEP), values[i]); });
        } else {
            const hipkv_dtype dtype = place_of(p.from, from, column).dtype;
            loaded_piece own[2];
            for_each<2>([&](int i) {
                const int first = column + i * PIECE_WIDTH;
                own[i] = {load_raw<IS_FAST_PATH>(place_of(p.from, from, first)), 0, first};
            });
            float scale = 1;
            if (conversion.is_from_scaled && from >= 0) {
                const int index = scale_group_of(source, column);
                scale = decode_scale(source, load_scale_word(source, from, index), index);
            }
            // These loads come second, so that they overlap with those of the row.
            to = slot_to_write(p.to.slots, p.rows, group.row, is_live);
            const int32_t position =
                angles.pairs ? position_of(angles, p.rows, group.row, is_live) : 0;
            to = position < 0 ? -1 : to;
            transform(p, prologue, group.row, position, dtype, own);
            for_each<2>([&](int i) {
                values[i] = decode_piece<IS_FAST_PATH>(conversion, dtype, own[i].raw, scale);
            });
        }
        write(p, to, column, values);
    }
};

} // namespace hipkv

#endif
