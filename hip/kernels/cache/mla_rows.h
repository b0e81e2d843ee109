// Converting and rotating MLA rows, for the kernels of mla_convert.hip and mla_prologue.hip.
#ifndef HK_KERNELS_CACHE_MLA_ROWS_H
#define HK_KERNELS_CACHE_MLA_ROWS_H

#include "device/convert.h"
#include "device/copy.h"
#include "device/formats/row.h"
#include "device/rotate.h"
#include "device/slots.h"
#include "params/cache/mla_convert.h"

namespace hipkv {

using mla_params = hk_mla_convert_params;

HK_DEVICE void assume_16bit_tensors(hk_mla_side &side) {
    side.slots.kind = HK_SLOT_IS_ROW;
    side.cache = {};
    assume_16bit(side.parts[HK_NOPE], 1);
    assume_16bit(side.parts[HK_ROPE], 1);
}

HK_DEVICE void assume_aligned_cache(hk_mla_side &side) {
    side.parts[HK_NOPE].strides[0] = side.parts[HK_ROPE].strides[0] = 0;
    side.cache.is_aligned = true;
}

HK_DEVICE void assume_write_of_16bit_tensors(mla_params &p) {
    assume_16bit_tensors(p.from);
    assume_aligned_cache(p.to);
    p.to.slots.kind = HK_SLOT_LISTED;
    p.conversions[HK_NOPE].is_from_scaled = p.conversions[HK_ROPE].is_from_scaled = false;
}

HK_DEVICE piece_place place_in_part(const hk_mla_side &side, int part, int32_t slot, int column,
                                    int count) {
    const int32_t row = greater(slot, 0);
    const int64_t offset =
        row * side.parts[part].strides[0] + hipkv_row_offset(side.cache.rows, row);
    return place_in_row(side.parts[part], 1, offset, column, slot < 0 ? 0 : count);
}

struct loaded_piece {
    raw_piece raw;
    uint32_t scale_word;
    int column;
};

template <bool IS_FAST_PATH>
HK_DEVICE loaded_piece load_piece(const mla_params &p, int part, int32_t slot, int column) {
    const piece_place place = place_in_part(p.from, part, slot, column, p.widths[part] - column);
    loaded_piece loaded = {load_raw<IS_FAST_PATH>(place), 0, column};
    if (p.conversions[part].is_from_scaled && place.count > 0)
        loaded.scale_word =
            load_scale_word(p.from.cache, slot, scale_group_of(p.from.cache, column));
    return loaded;
}

HK_DEVICE float scale_of(const mla_params &p, int part, const loaded_piece &loaded) {
    return p.conversions[part].is_from_scaled
               ? decode_scale(p.from.cache, loaded.scale_word,
                              scale_group_of(p.from.cache, loaded.column))
               : 1;
}

template <bool IS_FAST_PATH>
HK_DEVICE void store_piece(const mla_params &p, int part, int32_t slot, const loaded_piece &loaded,
                           int width, float given_scale) {
    const piece_place place = place_in_part(p.to, part, slot, loaded.column, width - loaded.column);
    if (place.count > 0)
        store_raw<IS_FAST_PATH>(
            place, convert_piece<IS_FAST_PATH>(p.conversions[part], p.from.parts[part].dtype,
                                               place.dtype, loaded.raw, scale_of(p, part, loaded),
                                               p.conversions[part].is_to_scaled ? given_scale : 1));
}

// A 656-byte row shares a 32-byte sector with one neighbour. Memory writes whole sectors, and is
// slower if it has to fetch the other half only when it evicts this one.
HK_DEVICE void prefetch_shared_sector(const hk_cache_view &cache, int32_t slot) {
    const char *row = row_at(cache, slot);
    prefetch_line((uintptr_t)row % 32 ? row : row + column_offset(cache, cache.width - 1));
}

// The lane's two pieces are neighbours. Every lane of the wave comes here.
template <bool IS_FAST_PATH>
HK_DEVICE void store_with_new_scale(const mla_params &p, int32_t slot,
                                    const loaded_piece (&loaded)[2]) {
    const hk_cache_view &cache = p.to.cache;
    if (cache.offset_16bit % 32 != 0 && slot >= 0 && loaded[0].column == 0)
        prefetch_shared_sector(cache, slot);
    piece values[2];
    UNROLL
    for (int i = 0; i < 2; i++)
        values[i] = decode_piece<IS_FAST_PATH>(p.conversions[HK_NOPE], p.from.parts[HK_NOPE].dtype,
                                               loaded[i].raw, scale_of(p, HK_NOPE, loaded[0]));
    store_quantized(cache, p.scaling, slot, loaded[0].column, values);
}

// Where mla_prologue.hip has steps of its own.
struct no_prologue {
    HK_DEVICE void prepare_nope(hipkv_dtype, loaded_piece (&)[2]) const {}
    HK_DEVICE raw_piece finish_query(const raw_piece &raw) const { return raw; }
};

template <bool IS_FAST_PATH, typename Prologue>
HK_DEVICE void convert_row(const mla_params &p, const lane_group &group, const Prologue &prologue) {
    const bool makes_scales = p.makes_scales;
    const bool is_live = group.row < live_rows(p.rows);
    const int32_t from = slot_to_read(p.from.slots, p.sequences, p.rows, group.row, is_live);
    NO_UNROLL
    for (int first = 0; first < greater(p.widths[HK_NOPE], 2 * p.widths[HK_ROPE]);
         first += group.lanes * HK_MLA_LANE_COLUMNS) {
        const int column = first + group.lane * (makes_scales ? HK_MLA_LANE_COLUMNS : PIECE_WIDTH);
        const int step = makes_scales ? PIECE_WIDTH : group.lanes * PIECE_WIDTH;
        loaded_piece nope[2] = {load_piece<IS_FAST_PATH>(p, HK_NOPE, from, column),
                                load_piece<IS_FAST_PATH>(p, HK_NOPE, from, column + step)};
        const loaded_piece rope =
            load_piece<IS_FAST_PATH>(p, HK_ROPE, from, first / 2 + group.lane * PIECE_WIDTH);

        // These loads come second, so that they overlap with those of the row.
        const float given_scale = makes_scales ? 1 : load_tensor_scale(p.to.cache);
        int32_t to = slot_to_write(p.to.slots, p.rows, group.row, is_live);
        if (p.rotation.angles.pairs &&
            position_of(p.rotation.angles, p.rows, group.row, is_live) < 0)
            to = -1;

        prologue.prepare_nope(p.from.parts[HK_NOPE].dtype, nope);
        if (makes_scales) {
            store_with_new_scale<IS_FAST_PATH>(p, to, nope);
        } else {
            store_piece<IS_FAST_PATH>(p, HK_NOPE, to, nope[0], p.widths[HK_NOPE], given_scale);
            store_piece<IS_FAST_PATH>(p, HK_NOPE, to, nope[1], p.widths[HK_NOPE], given_scale);
        }
        store_piece<IS_FAST_PATH>(p, HK_ROPE, to, rope, p.widths[HK_ROPE], given_scale);
        if (IS_FAST_PATH)
            break;
    }
}

HK_DEVICE piece_place place_in_query(const hk_view &query, int64_t row, int head, column_run run) {
    return place_in_row(query, 2, row * query.strides[0] + head * query.strides[1], run.column,
                        run.count);
}

// Head 0 is the key.
HK_DEVICE piece_place place_in_head(const hk_view &key, const hk_view &query, int64_t row, int head,
                                    column_run run) {
    if (head == 0)
        return place_in_row(key, 1, row * key.strides[0], run.column, key.data ? run.count : 0);
    return place_in_query(query, row, head - 1, run);
}

template <bool IS_FAST_PATH, bool TAKES_KEYS = true, typename Prologue>
HK_DEVICE void rotate_pairs(const mla_params &p, int64_t block, const Prologue &prologue) {
    const hk_mla_rotation &r = p.rotation;
    const int64_t thread = (block - r.first_block) * HK_COPY_THREADS + thread_index();
    const hk_division rows =
        hk_divide((int32_t)lesser<int64_t>(thread, INT32_MAX), r.threads_a_row);
    const int32_t row = rows.quotient;
    if (row >= p.rows.count)
        return;
    const hk_division heads = hk_divide(rows.remainder, r.threads_a_head);
    const int head = heads.quotient, first_pair = heads.remainder * PIECE_WIDTH;
    if (!TAKES_KEYS && head == 0)
        return;
    const bool is_live = row < live_rows(p.rows);
    const hipkv_dtype dtype = head ? r.query.dtype : p.from.parts[HK_ROPE].dtype;

    column_run runs[2];
    raw_piece raws[2], angles[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
        runs[i] = paired_piece(r.angles.is_adjacent, r.angles.pairs, first_pair, i);
        raws[i] =
            load_raw<IS_FAST_PATH>(place_in_head(p.from.parts[HK_ROPE], r.query, row, head,
                                                 {runs[i].column, is_live ? runs[i].count : 0}));
    }
    const int32_t position = position_of(p.rotation.angles, p.rows, row, is_live);
    UNROLL
    for (int i = 0; i < 2; i++)
        angles[i] = load_angles(r.angles, position, first_pair, i);
    const int32_t slot = head ? -1 : slot_to_write(p.to.slots, p.rows, row, is_live);
    const float given_scale = load_tensor_scale(p.to.cache);

    piece values[2] = {decode_unscaled<IS_FAST_PATH>(dtype, raws[0]),
                       decode_unscaled<IS_FAST_PATH>(dtype, raws[1])};
    rotate_pieces(r.angles.is_adjacent, values,
                  decode_unscaled<false>(r.angles.cos_sin.dtype, angles[0]),
                  decode_unscaled<false>(r.angles.cos_sin.dtype, angles[1]));
    UNROLL
    for (int i = 0; i < 2; i++) {
        const raw_piece raw =
            position < 0 ? raw_piece{} : encode_unscaled<IS_FAST_PATH>(dtype, values[i]);
        store_raw<IS_FAST_PATH>(place_in_head(r.rope_out, r.query_out, row, head, runs[i]),
                                head && position >= 0 ? prologue.finish_query(raw) : raw);
        if (slot >= 0 && position >= 0)
            store_piece<IS_FAST_PATH>(p, HK_ROPE, slot, {raw, 0, runs[i].column},
                                      runs[i].column + runs[i].count, given_scale);
    }
}

template <bool IS_FAST_PATH, typename Prologue>
HK_DEVICE void convert_or_rotate(const mla_params &p, int64_t block, const Prologue &prologue) {
    if (p.rotation.angles.pairs && block >= p.rotation.first_block)
        rotate_pairs<IS_FAST_PATH>(p, block, prologue);
    else
        convert_row<IS_FAST_PATH>(p, lane_group_of(block, p.log2_lanes), prologue);
}

} // namespace hipkv

#endif
