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
HK_DEVICE hk_row_writer assuming_usual(hk_row_writer writer) {
    writer.norm.bias = {};
    writer.norm.subtracts_mean = false;
    writer.angles.is_adjacent = true;
    writer.angles.cos_sin.dtype = HIPKV_FP32;
    writer.angles.cos_sin.is_packed = writer.norm.weight.is_packed = true;
    writer.out.is_packed = writer.elements.is_packed = true;
    writer.cache.is_aligned = writer.keys.is_aligned = true;
    return writer;
}

// All lanes of a wave come here.
template <bool IS_USUAL, int WIDTH>
HK_DEVICE void write_row(const hk_row_writer &given, row_target target, row_share<WIDTH> row) {
    using share = row_share<WIDTH>;
    hk_row_writer writer = IS_USUAL ? assuming_usual(given) : given;
    writer.norm.width = WIDTH;
    int columns[share::PIECES];
    for_each<share::PIECES>([&](int i) { columns[i] = row.column(i); });
    const auto angles =
        load_lane_angles<share::PIECES>(writer.angles, target.rope_position, columns[0]);
    if (given.norm.width)
        normalize<share::LANES>(writer.norm, row.pieces, columns);
    if (writer.flags & HIPKV_COMPRESS_ROUND_NORMED)
        row.round_to_bf16();
    if (writer.out.data && target.row >= 0)
        for_each<share::PIECES>([&](int i) {
            store_raw<false>(place_in_row(writer.out, 1, target.row * writer.out.strides[0],
                                          columns[i], PIECE_WIDTH),
                             encode_unscaled<false>(writer.out.dtype, row.pieces[i]));
        });
    if (!writer.slots.listed.data)
        return;
    if (writer.angles.pairs)
        rotate_across_lanes(writer.angles, angles, columns[0], row.pieces);
    if (writer.flags & HIPKV_COMPRESS_ROUND_ROTATED)
        row.round_to_bf16();
    store_row(writer, target.slot, row);
}

} // namespace hipkv

#endif
