// Joins the partial results of rows whose keys were split across blocks.
#include "device/entry.h"
#include "kernels/attention/epilogue.h"
#include "kernels/attention/split_kv.h"
#include "params/attention/kernels.h"

namespace hipkv {

template <int COLUMNS>
HK_DEVICE packet<float, COLUMNS> as_floats(const packet<float, COLUMNS> &sums) {
    return sums;
}

HK_DEVICE piece as_floats(const packet<uint16_t, PIECE_WIDTH> &sums) {
    const auto halves = bits_as<packet<bytes8, 2>>(sums);
    return bits_as<piece>(
        packet<packet<float, 4>, 2>{{widen_columns(halves.at[0]), widen_columns(halves.at[1])}});
}

// A thread has COLUMNS columns, and DEPTH loads in flight. Sums run in the order of the splits
// whatever the two are.
template <typename Element, int COLUMNS, int DEPTH, int PARTS>
__global__ void HK_LAUNCH_BOUNDS(HK_VALUE_WIDTH / COLUMNS / PARTS, 1)
    sparse_mla_merge(HK_KERNEL_ARGUMENT hk_attention_params p, int64_t first_block) {
    using columns = packet<Element, COLUMNS>;
    constexpr int LANES = 32, LANE_SPLITS = HK_MAX_SPLITS / LANES;
    const auto block = (uint32_t)begin_block<BEFORE_WAIT>(p, first_block);
    const hk_division place = hk_divide((int32_t)(block / PARTS), p.by_heads);
    const int head = place.remainder;
    const int column = (int)(block % PARTS) * (HK_VALUE_WIDTH / PARTS) + thread_index() * COLUMNS;
    const hk_row_partials partials = partials_of(p, place.quotient);
    if (partials.count < 2)
        return;

    const int64_t first = partial_index(p, partials.first, head);
    columns held[DEPTH];
    const auto load_from = [&](int first_split) {
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            const int64_t index = first + (int64_t)(first_split + i) * p.heads;
            held[i] = first_split + i < partials.count
                          ? load<columns>(partial_sums_at<Element>(p, index, column))
                          : columns{};
        }
    };
    hk_softmax mine[LANE_SPLITS];
    UNROLL
    for (int i = 0; i < LANE_SPLITS; i++) {
        const int split = i * LANES + lane_index() % LANES;
        mine[i] = split < partials.count ? p.partial_softmaxes[first + (int64_t)split * p.heads]
                                         : empty_softmax();
    }
    const float sink = load_sink(p, head);
    load_from(0);

    hk_softmax whole = empty_softmax();
    whole.reference = wave_max<LANES>(float_max(mine[0].reference, mine[1].reference));
    float weights[LANE_SPLITS];
    UNROLL
    for (int i = 0; i < LANE_SPLITS; i++) {
        weights[i] = fast_exp2(mine[i].reference - whole.reference);
        whole.sum += weights[i] * mine[i].sum;
        whole.exact_sum += weights[i] * mine[i].exact_sum;
        whole.top = float_max(whole.top, mine[i].top);
    }
    whole = join_lanes<LANES>(whole);

    packet<float, COLUMNS> sums = {};
    NO_UNROLL
    for (int split = 0; split < partials.count; split += DEPTH) {
        if (split > 0)
            load_from(split);
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            const float weight =
                wave_shuffle(split < LANES ? weights[0] : weights[1], (split + i) % LANES);
            const auto values = as_floats(held[i]);
            UNROLL
            for (int c = 0; c < COLUMNS; c++)
                sums.at[c] = fused_multiply_add(weight, values.at[c], sums.at[c]);
        }
    }
    if (column == 0)
        store_statistics(p, partials.row, head, whole);
    store_output(p, p.out.dtype, partials.row, head, column, sums, output_factor(whole, sink));
}

} // namespace hipkv

hk_kernel hk_attention_merge_few_kernel =
    HK_KERNEL("sparse_mla_merge", HK_VALUE_WIDTH / 8, 0,
              hipkv::sparse_mla_merge<float, 8, HK_FEW_SPLITS / 2, 1>);
hk_kernel hk_attention_merge_many_kernel =
    HK_KERNEL("sparse_mla_merge", HK_VALUE_WIDTH / 2 / HK_MANY_SPLITS_PARTS, 0,
              hipkv::sparse_mla_merge<float, 2, 32, HK_MANY_SPLITS_PARTS>);
hk_kernel hk_attention_merge_narrow_kernel =
    HK_KERNEL("sparse_mla_merge", HK_VALUE_WIDTH / 8, 0,
              hipkv::sparse_mla_merge<uint16_t, 8, HK_FEW_SPLITS, 1>);
