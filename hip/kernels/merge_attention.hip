#include "kernels/merge_attention.h"

#include "device/attention/softmax.h"
#include "device/convert.h"
#include "device/copy.h"
#include "device/entry.h"
#include "device/indices.h"

namespace hipkv {

HK_DEVICE piece_place place_of(const hk_view &view, int32_t row, int head, int column, int dim) {
    return place_in_row(view, 2, row * view.strides[0] + head * view.strides[1], column,
                        dim - column);
}

// Some kernels mark a row with no keys by +inf.
HK_DEVICE float load_lse(const hk_merge_part &part, int32_t row, int head) {
    const float lse = load<float>(element_at(part.lse, row, head));
    return lse == FLOAT_INFINITY ? -FLOAT_INFINITY : lse;
}

// Writes this lane's columns of a head, and returns the head's LSE.
template <bool IS_USUAL>
HK_DEVICE float merge_head(const hk_merge_params &p, const lane_group &group, int32_t row,
                           int head) {
    const int parts = row < live_rows(p.rows) ? p.num_parts : 0;
    const float sink = p.sinks.data ? load<float>(element_at(p.sinks, head)) : -FLOAT_INFINITY;
    // It starts finite, so that empty parts get weights of 0 and not NaN.
    float top = -hk_largest_value(HIPKV_FP32), total = 0;
    UNROLL_BY(2)
    for (int i = 0; i < parts; i++)
        top = float_max(top, load_lse(p.parts[i], row, head));
    const auto weight_of = [&](float logit) { return fast_exp2((logit - top) * LOG2_E); };

    NO_UNROLL
    for (int column = group.lane * PIECE_WIDTH; column < p.dim;
         column += group.lanes * PIECE_WIDTH) {
        piece sums = {};
        total = 0;
        UNROLL_BY(2)
        for (int i = 0; i < parts; i++) {
            const piece_place from = place_of(p.parts[i].out, row, head, column, p.dim);
            const piece values = decode_real<IS_USUAL>(from.dtype, load_raw<IS_USUAL>(from));
            const float lse = load_lse(p.parts[i], row, head), weight = weight_of(lse);
            total += weight;
            UNROLL
            for (int c = 0; c < PIECE_WIDTH; c++)
                if (lse != -FLOAT_INFINITY)
                    sums.at[c] = fused_multiply_add(weight, values.at[c], sums.at[c]);
        }
        const float factor = total == 0 ? 0 : 1 / (total + weight_of(sink));
        UNROLL
        for (float &sum : sums.at)
            sum *= factor;
        store_raw<IS_USUAL>(place_of(p.out, row, head, column, p.dim),
                            encode_real<IS_USUAL>(p.out.dtype, sums));
    }
    return top + fast_log2(total) * LN_2;
}

template <bool IS_USUAL>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 1)
    merge_attention(HK_KERNEL_ARGUMENT hk_merge_params p, int64_t first_block) {
    const lane_group group = lane_group_of(begin_block(first_block), p.log2_lanes);
    const auto [row, head] = hk_divide((int32_t)group.row, p.heads);
    const bool has_head = row < p.rows.count;
    const float lse = has_head ? merge_head<IS_USUAL>(p, group, row, head) : 0;
    wave_barrier(); // the LSE may replace a part's, which all of the head's lanes read
    if (has_head && group.lane == 0 && p.lse.data)
        store(element_at(p.lse, row, head), lse);
}

} // namespace hipkv

hk_kernel hk_merge_attention_kernel =
    HK_KERNEL("merge_attention", HK_COPY_THREADS, 0, hipkv::merge_attention<true>);
hk_kernel hk_merge_attention_general_kernel =
    HK_KERNEL("merge_attention_general", HK_COPY_THREADS, 0, hipkv::merge_attention<false>);
