// The combine kernel of split-KV. It joins the partial results of each row that was split.
#include "device/entry.h"
#include "kernels/attention/epilogue.h"
#include "params/attention/kernels.h"

namespace hipkv {

template <int COLUMNS>
HK_DEVICE packet<float, COLUMNS> as_floats(const packet<float, COLUMNS> &columns) {
    return columns;
}

HK_DEVICE piece as_floats(const packet<uint16_t, PIECE_WIDTH> &columns) {
    const auto halves = bits_as<packet<bytes8, 2>>(columns);
    return bits_as<piece>(
        packet<packet<float, 4>, 2>{{widen_columns(halves.at[0]), widen_columns(halves.at[1])}});
}

HK_DEVICE bool has_records(const hk_schedule &schedule) {
    return !schedule.is_even || schedule.line.shares.value;
}

HK_DEVICE hk_group_partials partials_of(const hk_schedule &schedule, int32_t group) {
    if (group >= schedule.combined_groups)
        return {};
    if (has_records(schedule))
        return schedule.records[group];
    const hk_fixed_cut &cut = schedule.overflow_splits ? schedule.overflow : schedule.fixed;
    const int32_t first = group * cut.splits.value;
    return {cut.first_group + group, 1, cut.splits.value, first, first + 1};
}

struct combined_row {
    hk_group_partials partials;
    int32_t token, head; // in the group

    HK_DEVICE combined_row(const hk_attention_params &params, int32_t row) {
        const hk_division place = hk_divide(row, params.by_heads);
        const hk_division group = hk_divide(place.quotient, params.group_tokens);
        partials = partials_of(params.schedule, group.quotient);
        token = group.remainder;
        head = place.remainder;
    }

    HK_DEVICE bool is_split() const { return partials.count > 1 && token < partials.tokens; }
};

// A thread has COLUMNS columns, and DEPTH loads in flight. Sums run in the order of the splits
// whatever the two are. Each of 32 lanes works out the weight of every 32nd split.
template <typename Element, int COLUMNS, int DEPTH>
HK_DEVICE void combine_columns(const hk_attention_params &params, uint32_t thread) {
    using columns = packet<Element, COLUMNS>;
    constexpr int LANES = 32, ROW_THREADS = HK_MAX_VALUE_WIDTH / COLUMNS;
    constexpr bool IS_NARROW = sizeof(Element) == 2;
    static_assert(LANES % DEPTH == 0);
    const combined_row mine(params, wave_uniform((int32_t)(thread / ROW_THREADS)));
    // Threads past narrow values repeat the work of others, since all lanes take part in the sums.
    const int own_column = (int)(thread % ROW_THREADS) * COLUMNS;
    const int column = own_column & (params.value_width - 1);
    if (!mine.is_split())
        return;

    const hk_group_partials &partials = mine.partials;
    const query_row row = {partials.token + mine.token, mine.head, -1};
    const uint32_t stride = params.group_tokens.value * params.heads;
    const auto index_of = [&, own = (uint32_t)(mine.token * params.heads + row.head)](int split) {
        return (split ? partials.second + split - 1 : partials.first) * stride + own;
    };
    const auto lane_softmax = [&](int first_split) {
        const int split = first_split + lane_index() % LANES;
        return split < partials.count ? params.partial_softmaxes[index_of(split)] : empty_softmax();
    };
    // The workspace is small enough for offsets of 32 bits.
    const auto offset_of = [&](int split) {
        return (index_of(split) * HK_MAX_VALUE_WIDTH + column) * (uint32_t)sizeof(Element);
    };
    const uint32_t step = stride * HK_MAX_VALUE_WIDTH * sizeof(Element);
    const uint32_t second_offset = offset_of(1),
                   last_offset = second_offset + (partials.count - 2) * step;
    columns held[DEPTH];
    const auto load_from = [&](int first_split) {
        // In a deep round a missing split repeats the last, with a weight of 0. That takes fewer
        // instructions than a condition, and one row alone finds them all cold.
        for_each<DEPTH>([&](int i) {
            const int split = first_split + i;
            const uint32_t offset =
                i == 0 && first_split == 0 ? offset_of(0) : second_offset + (split - 1) * step;
            const auto *all = static_cast<const char *>(params.partial_o);
            if constexpr (DEPTH == LANES)
                held[i] = load<columns>(all + (i ? lesser(offset, last_offset) : offset));
            else
                held[i] = split < partials.count ? load<columns>(all + offset) : columns{};
        });
    };
    char *const out = element_at(params.out, row.token, row.head, column);
    settle((uintptr_t)out + last_offset + offset_of(0));
    wait_for_previous_kernel();

    hk_softmax whole = empty_softmax();
    const auto weight_of = [&](const hk_softmax &part) {
        return fast_exp2(part.row_max - whole.row_max);
    };
    // A lane's later splits come first. With no branch after the loads below, the softmaxes are
    // joined while the columns are on their way.
    if (__builtin_expect(partials.count > LANES, 0)) {
        NO_UNROLL
        for (int split = 0; split < partials.count; split += LANES)
            whole.row_max = float_max(whole.row_max, lane_softmax(split).row_max);
        whole.row_max = wave_max<LANES>(whole.row_max);
        NO_UNROLL
        for (int split = LANES; split < partials.count; split += LANES)
            add_part(whole, lane_softmax(split));
    }
    const hk_softmax first = lane_softmax(0);
    const float sink = load_sink(params, row.head);
    load_from(0);
    whole.row_max = wave_max<LANES>(float_max(whole.row_max, first.row_max));
    add_part(whole, first);
    whole = join_lanes<LANES>(whole);

    packet<float, COLUMNS> acc_o = {};
    const auto accumulate = [&](int first_split, float lane_weight) {
        for_each<DEPTH>([&](int i) {
            if (IS_NARROW && i >= 2 && first_split + i >= partials.count)
                return;
            const float weight = wave_shuffle(lane_weight, (first_split + i) % LANES);
            const auto values = as_floats(held[i]);
            for_each<COLUMNS>([&](int c) {
                acc_o.at[c] = fused_multiply_add(weight, values.at[c], acc_o.at[c]);
            });
        });
    };
    // Inside the loop, the first round would wait for the addresses of the second.
    float lane_weight = weight_of(first);
    accumulate(0, lane_weight);
    NO_UNROLL
    for (int split = DEPTH; split < partials.count; split += DEPTH) {
        load_from(split);
        if (split % LANES == 0)
            lane_weight = weight_of(lane_softmax(split));
        accumulate(split, lane_weight);
    }
    if (own_column == 0)
        store_lse(params, row, whole);
    if (own_column == column)
        store_elements<uint16_t>(
            out, params.out.strides[2], params.out.is_packed,
            scale_and_pack(params.out.dtype, acc_o, output_factor(whole, sink)));
}

// Most groups of a line have nothing to combine, which one round of blocks finds out sooner than
// many.
template <typename Element, int COLUMNS, int DEPTH, int THREADS>
__global__ void HK_LAUNCH_BOUNDS(THREADS, DEPTH < 32 ? HK_COMBINE_BLOCKS_PER_UNIT : 1)
    sparse_mla_combine(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    const auto block =
        (uint32_t)begin_block_early<offsetof(hk_attention_params, rows)>(&params, first_block);
    if (has_records(params.schedule))
        wait_for_previous_kernel();
    const uint32_t turns = DEPTH < 32 ? params.schedule.combine_turns : 1;
    const auto thread_at = [&](uint32_t turn) {
        return (block * turns + turn) * THREADS + thread_index();
    };
    NO_UNROLL
    for (uint32_t first = 0; first < turns; first += 32) {
        // Each lane looks at one turn.
        const uint32_t own = first + lane_index();
        const auto row = (int32_t)(thread_at(own) / (HK_MAX_VALUE_WIDTH / COLUMNS));
        auto wanted =
            turns == 1 ? 1U
                       : (uint32_t)wave_ballot(own < turns && combined_row(params, row).is_split());
        NO_UNROLL
        for (; wanted; wanted &= wanted - 1)
            combine_columns<Element, COLUMNS, DEPTH>(params, thread_at(first + lowest_bit(wanted)));
    }
}

// With many splits, a block is one of the vendor's widest waves, so that a row has many blocks.
constexpr int MANY_SPLITS_THREADS = hk_traits_of(0).wave_size;
constexpr int FEW_SPLITS_THREADS = 256;

} // namespace hipkv

#define HK_COMBINE_KERNEL(Element, columns, depth, threads)                                        \
    HK_KERNEL("sparse_mla_combine", threads, 0,                                                    \
              hipkv::sparse_mla_combine<Element, columns, depth, threads>)

hk_kernel hk_attention_combine_few_kernel =
    HK_COMBINE_KERNEL(float, HK_FEW_SPLITS_COLUMNS, HK_FEW_SPLITS / 2, hipkv::FEW_SPLITS_THREADS);
hk_kernel hk_attention_combine_many_kernel =
    HK_COMBINE_KERNEL(float, HK_MANY_SPLITS_COLUMNS, 32, hipkv::MANY_SPLITS_THREADS);
hk_kernel hk_attention_combine_narrow_kernel = HK_COMBINE_KERNEL(
    uint16_t, HK_FEW_SPLITS_COLUMNS, HK_FEW_SPLITS / 2, hipkv::FEW_SPLITS_THREADS);
