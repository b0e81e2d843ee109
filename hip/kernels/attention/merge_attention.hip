#include "params/attention/merge_attention.h"

#include "device/convert.h"
#include "device/copy.h"
#include "device/entry.h"
#include "device/indices.h"
#include "device/rotate.h"
#include "kernels/attention/softmax.h"

namespace hipkv {

HK_DEVICE piece_place place_of(const hk_view &view, int32_t row, int head, int column, int dim) {
    return place_in_row(view, 2, row * view.strides[0] + head * view.strides[1], column,
                        dim - column);
}

// One piece of a head. Sums are relative to exp(top), which starts finite so that empty parts get
// weights of 0 and not NaN.
struct merged_piece {
    float top = -hk_largest_value(HIPKV_FP32), total = 0;
    piece sums = {};

    HK_DEVICE float weight_of(float logit) const { return fast_exp2((logit - top) * LOG2_E); }
};

// Adds up to DEPTH parts, whose loads are all in flight at once.
template <bool IS_FAST_PATH, int DEPTH>
HK_DEVICE void add_parts(merged_piece &merged, const hk_merge_params &p, int first, int32_t row,
                         int head, int column) {
    float lses[DEPTH];
    raw_piece raws[DEPTH];
    UNROLL
    for (int i = 0; i < DEPTH; i++) {
        const hk_merge_part &part = p.parts[first + i];
        const bool exists = first + i < p.num_parts;
        lses[i] = exists ? 0 : -FLOAT_INFINITY;
        if (exists)
            lses[i] = load<float>(element_at(part.lse, row, head));
        raws[i] = load_raw<IS_FAST_PATH>(place_of(part.out, row, head, column, exists ? p.dim : 0));
    }
    const float old_top = merged.top;
    UNROLL
    for (float &lse : lses) {
        // Some kernels mark a row with no keys by +inf.
        lse = lse == FLOAT_INFINITY ? -FLOAT_INFINITY : lse;
        merged.top = float_max(merged.top, lse);
    }
    const float factor = merged.weight_of(old_top);
    merged.total *= factor;
    UNROLL
    for (float &sum : merged.sums.at)
        sum *= factor;
    UNROLL
    for (int i = 0; i < DEPTH; i++) {
        if (lses[i] == -FLOAT_INFINITY)
            continue;
        const float weight = merged.weight_of(lses[i]);
        const piece values = decode_unscaled<IS_FAST_PATH>(p.parts[0].out.dtype, raws[i]);
        merged.total += weight;
        UNROLL
        for (int c = 0; c < PIECE_WIDTH; c++)
            merged.sums.at[c] = fused_multiply_add(weight, values.at[c], merged.sums.at[c]);
    }
}

// Writes this lane's columns of a head, and returns the head's LSE.
template <bool IS_FAST_PATH, int DEPTH>
HK_DEVICE float merge_head(const hk_merge_params &p, const lane_group &group, int32_t row,
                           int head) {
    static_assert(HIPKV_MAX_MERGE_PARTS % DEPTH == 0);
    const int parts = row < live_rows(p.rows) ? p.num_parts : 0;
    const float sink = p.sinks.data ? load<float>(element_at(p.sinks, head)) : -FLOAT_INFINITY;
    merged_piece merged;
    NO_UNROLL
    for (int column = group.lane * PIECE_WIDTH; column < p.dim;
         column += group.lanes * PIECE_WIDTH) {
        merged = {};
        NO_UNROLL
        for (int first = 0; first < parts; first += DEPTH)
            add_parts<IS_FAST_PATH, DEPTH>(merged, p, first, row, head, column);
        const float factor = merged.total == 0 ? 0 : 1 / (merged.total + merged.weight_of(sink));
        UNROLL
        for (float &sum : merged.sums.at)
            sum *= factor;
        if (!IS_FAST_PATH && is_turned(p.angles, column))
            undo_rotation(p.angles, p.rows, row, column, merged.sums);
        store_raw<IS_FAST_PATH>(place_of(p.out, row, head, column, p.dim),
                                encode_unscaled<IS_FAST_PATH>(p.out.dtype, merged.sums));
    }
    return merged.top + fast_log2(merged.total) * LN_2;
}

template <bool IS_FAST_PATH, int DEPTH>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    merge_attention(HK_KERNEL_ARGUMENT hk_merge_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(p, first_block), p.log2_lanes);
    const auto [row, head] = hk_divide((int32_t)group.row, p.heads);
    const bool has_head = row < p.rows.count;
    const float lse = has_head ? merge_head<IS_FAST_PATH, DEPTH>(p, group, row, head) : 0;
    block_barrier(); // the LSE may replace a part's, which all of the head's lanes read
    if (has_head && group.lane == 0 && p.lse.data)
        store(element_at(p.lse, row, head), lse);
}

} // namespace hipkv

hk_kernel hk_merge_pair_kernel =
    HK_KERNEL("merge_attention_pair", HK_COPY_THREADS, 0, hipkv::merge_attention<true, 2>);
hk_kernel hk_merge_many_kernel =
    HK_KERNEL("merge_attention_many", HK_COPY_THREADS, 0, hipkv::merge_attention<true, 4>);
hk_kernel hk_merge_general_kernel =
    HK_KERNEL("merge_attention_general", HK_COPY_THREADS, 0, hipkv::merge_attention<false, 2>);
