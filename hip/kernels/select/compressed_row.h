// A pooled row's way into its cache: norm, RoPE, quantisation and the store.
#ifndef HK_KERNELS_SELECT_COMPRESSED_ROW_H
#define HK_KERNELS_SELECT_COMPRESSED_ROW_H

#include "device/formats/mxfp4.h"
#include "device/formats/row.h"
#include "device/norm.h"
#include "device/rotate.h"
#include "params/select/compress.h"

namespace hipkv {

// A group of lanes holds a row, as the writers of its family of formats expect.
template <int WIDTH>
struct row_share {
    static constexpr int PIECES = WIDTH == HIPKV_INDEXER_DIM ? 1 : 2;
    static constexpr int LANES = WIDTH / (PIECES * PIECE_WIDTH);
    piece pieces[PIECES];
    int lane;

    HK_DEVICE explicit row_share(int thread) : lane(thread & (LANES - 1)) {}

    HK_DEVICE int column(int i) const { return (lane * PIECES + i) * PIECE_WIDTH; }

    HK_DEVICE packet<int, PIECES> columns() const {
        packet<int, PIECES> all;
        for_each<PIECES>([&](int i) { all.at[i] = column(i); });
        return all;
    }

    HK_DEVICE void round_to_bf16() {
        for (piece &values : pieces)
            values = round_to(HIPKV_BF16, values);
    }
};

// Each is -1 where there is none.
struct row_target {
    int32_t row, slot, rope_position;
};

HK_DEVICE void store_row(const hk_row_writer &writer, int32_t slot,
                         const row_share<HIPKV_INDEXER_DIM> &row) {
    const hipkv_dtype dtype = writer.flags & HIPKV_COMPRESS_ROUND_ROTATED ? HIPKV_BF16 : HIPKV_FP32;
    const piece &values = row.pieces[0];
    store_any_key(writer.keys, writer.scaling, slot,
                  writer.flags & HIPKV_INDEXER_HADAMARD ? hadamard(dtype, values) : values);
}

HK_DEVICE void store_row(const hk_row_writer &writer, int32_t slot,
                         const row_share<HK_COMPRESS_MLA_WIDTH> &row) {
    if (writer.first_element > 0)
        store_any_codes(writer.cache, writer.scaling, slot, row.column(0), row.pieces);
    if (slot < 0 || row.column(0) < writer.first_element)
        return;
    const float scale = load_tensor_scale(writer.cache);
    for_each<2>([&](int i) {
        const piece_place place =
            place_in_row(writer.elements, 1, hipkv_row_offset(writer.cache.rows, slot),
                         (row.column(i) - writer.first_element) & -PIECE_WIDTH, PIECE_WIDTH);
        store_raw<false>(place, convert_piece<false>({}, HIPKV_FP32, place.dtype,
                                                     bits_as<raw_piece>(row.pieces[i]), 1, scale));
    });
}

// Restates as constants what the host has seen, so that the code for other cases folds away.
template <int WIDTH, bool IS_USUAL>
HK_DEVICE hk_row_writer as_known(hk_row_writer writer) {
    writer.norm.width = WIDTH;
    if constexpr (IS_USUAL) {
        hk_view &weight = writer.norm.weight;
        weight.dtype = weight.dtype == HIPKV_FP32 ? HIPKV_FP32 : HIPKV_BF16;
        writer.out.dtype = writer.out.dtype == HIPKV_FP32 ? HIPKV_FP32 : HIPKV_BF16;
        writer.norm.bias = {};
        writer.norm.subtracts_mean = false;
        writer.angles.is_adjacent = true;
        writer.angles.cos_sin.dtype = HIPKV_FP32;
        writer.angles.cos_sin.strides[1] = sizeof(float);
        writer.angles.cos_sin.is_packed = weight.is_packed = true;
        writer.out.is_packed = writer.elements.is_packed = true;
        writer.cache.is_aligned = writer.keys.is_aligned = true;
    }
    return writer;
}

// DeepSeek's rows and keys in the chip's own fp8 have a copy of the store to themselves, since each
// jump over another format's code finds the instructions cold.
template <int WIDTH>
HK_DEVICE bool has_native_codes(const hk_row_writer &writer) {
    if constexpr (NATIVE_FP8 == HIPKV_DTYPE_NONE)
        return false;
    if constexpr (WIDTH == HIPKV_INDEXER_DIM)
        return writer.keys.dtype == NATIVE_FP8 && writer.scaling.is_power_of_two &&
               !(writer.flags & HIPKV_INDEXER_HADAMARD);
    return writer.cache.code_dtype == NATIVE_FP8 && writer.cache.scale_type == HK_SCALE_E8M0;
}

struct row_place {
    char *codes, *scales;
};

template <int WIDTH>
HK_DEVICE row_place native_place_of(const hk_row_writer &writer, int32_t slot) {
    if constexpr (WIDTH == HIPKV_INDEXER_DIM)
        return {key_at(writer.keys, slot), key_scale_at(writer.keys, slot)};
    return {row_at(writer.cache, slot), scale_word_at(writer.cache, slot, 0)};
}

// For a cache whose slot 0 is there.
HK_DEVICE hk_row_writer with_native_codes(hk_row_writer writer, row_place place) {
    writer.flags = 0;
    writer.scaling.is_power_of_two = true;
    writer.keys.dtype = writer.cache.code_dtype = NATIVE_FP8;
    writer.keys.data = writer.cache.data = place.codes;
    writer.keys.scales = writer.cache.scales = place.scales;
    writer.keys.rows = writer.keys.scale_rows = writer.cache.rows = writer.cache.scale_rows = {};
    writer.cache.scale_type = HK_SCALE_E8M0;
    writer.cache.log2_group_width = lesser(writer.cache.log2_group_width, 6);
    writer.cache.zero_bytes = 0;
    writer.elements.data = place.codes + writer.cache.offset_16bit;
    writer.elements.strides[1] = 2;
    writer.elements.dtype = HIPKV_BF16;
    return writer;
}

// It asks for all that the row needs before the row is there.
template <int WIDTH, bool IS_USUAL>
struct pending_row {
    using share = row_share<WIDTH>;
    row_target target;
    row_place place; // with native codes
    lane_angles<share::PIECES> angles;
    lane_norm<share::PIECES> norm;

    static HK_DEVICE pending_row fetch(const hk_row_writer &given, row_target target,
                                       const share &row) {
        const hk_row_writer writer = as_known<WIDTH, IS_USUAL>(given);
        const bool is_placed = IS_USUAL && has_native_codes<WIDTH>(writer) && target.slot >= 0;
        return {target, is_placed ? native_place_of<WIDTH>(writer, target.slot) : row_place{},
                load_lane_angles<share::PIECES>(writer.angles, target.rope_position, row.column(0)),
                given.norm.width ? load_lane_norm(writer.norm, row.columns().at)
                                 : lane_norm<share::PIECES>{}};
    }

    // All lanes of a wave come here.
    HK_DEVICE void write(const hk_row_writer &given, share row) const {
        const hk_row_writer writer = as_known<WIDTH, IS_USUAL>(given);
        if (given.norm.width)
            normalize<share::LANES>(writer.norm, norm, row.pieces, row.columns().at);
        if (writer.flags & HIPKV_COMPRESS_ROUND_NORMED)
            row.round_to_bf16();
        if (writer.out.data && target.row >= 0)
            for_each<share::PIECES>([&](int i) {
                store_raw<false>(place_in_row(writer.out, 1, target.row * writer.out.strides[0],
                                              row.column(i), PIECE_WIDTH),
                                 encode_unscaled<false>(writer.out.dtype, row.pieces[i]));
            });
        if (!writer.slots.listed.data)
            return;
        if (writer.angles.pairs)
            rotate_across_lanes(writer.angles, angles, row.column(0), row.pieces);
        if (writer.flags & HIPKV_COMPRESS_ROUND_ROTATED)
            row.round_to_bf16();
        if (!IS_USUAL || !has_native_codes<WIDTH>(writer))
            return store_row(writer, target.slot, row);
        store_row(with_native_codes(writer, place), target.slot < 0 ? -1 : 0, row);
    }

    HK_DEVICE void write(const hk_row_writer &given, const float (&pooled)[WIDTH]) const {
        share row(thread_index_anew());
        for_each<share::PIECES>(
            [&](int i) { row.pieces[i] = load<piece>(&pooled[row.column(i)]); });
        write(given, row);
    }
};

} // namespace hipkv

#endif
