// The values and gates of the compressor's tokens: loading them, and saving them as states.
#ifndef HK_KERNELS_SELECT_COMPRESS_TOKENS_H
#define HK_KERNELS_SELECT_COMPRESS_TOKENS_H

#include "kernels/select/compress_plan.h"

namespace hipkv {

template <int COUNT>
using floats = packet<float, COUNT>;

template <int COUNT, bool IS_PACKED>
HK_DEVICE floats<COUNT> load_columns(const char *row, hipkv_dtype dtype, int64_t stride,
                                     unsigned column, int offset, bool is_last_use = false) {
    const char *packed = row + column * sizeof(float) + offset * sizeof(float);
    if constexpr (IS_PACKED && COUNT == 4 && TARGET & HK_NVIDIA)
        return bits_as<floats<COUNT>>(load_with_hint(packed, is_last_use));
    if (IS_PACKED)
        return load<floats<COUNT>>(packed);
    floats<COUNT> loaded;
    for_each<COUNT>(
        [&](int i) { loaded.at[i] = load_unscaled(dtype, row + (column + offset + i) * stride); });
    return loaded;
}

template <bool IS_PACKED, int COUNT>
HK_DEVICE void store_state(const hk_view &states, hk_division place, int column,
                           const floats<COUNT> &values) {
    char *row = state_at(states, place);
    if (IS_PACKED)
        return store(row + column * sizeof(float), values);
    for_each<COUNT>([&](int i) { store(row + (column + i) * states.strides[2], values.at[i]); });
}

// The bias is added later, so that no load waits for another.
template <int COUNT>
struct token_columns {
    floats<COUNT> values, gates, bias;

    HK_DEVICE float gate(int i) const { return gates.at[i] + bias.at[i]; }

    HK_DEVICE floats<COUNT> biased_gates() const {
        floats<COUNT> sums;
        for_each<COUNT>([&](int i) { sums.at[i] = gate(i); });
        return sums;
    }
};

HK_DEVICE bool has_overlap(const hk_compress_params &p) {
    return p.span > p.ratio;
}

// Some runs of columns, which are STEP apart.
template <bool IS_PACKED, bool HAS_BIAS, int STEP, int COUNT, int RUNS>
HK_DEVICE void load_token(token_columns<COUNT> (&runs)[RUNS], const hk_compress_params &p,
                          const source &from, int position, int column) {
    for_each<RUNS, COUNT>([&](int run, int i) {
        runs[run].values.at[i] = 0;
        runs[run].gates.at[i] = -FLOAT_INFINITY;
        runs[run].bias.at[i] = -0.0F;
    });
    // Pages read a token again to save it. With overlap, the hint slows a long chunk.
    const bool is_streamed = !p.is_paged && !has_overlap(p);
    const auto load_either = [&](const hk_view &rows, const hk_view &states, int64_t offset,
                                 int run) {
        const bool is_saved = from.kind == IN_STATE;
        return load_columns<COUNT, IS_PACKED>(
            p.values.data + offset, either(is_saved, states.dtype, rows.dtype),
            either(is_saved, states.strides[2], rows.strides[1]), column, run * STEP, is_streamed);
    };
    if (from.kind != NOWHERE)
        for_each<RUNS>([&](int run) {
            runs[run].values = load_either(p.values, p.value_states, from.values, run);
            runs[run].gates = load_either(p.gates, p.gate_states, from.gates, run);
        });
    if (HAS_BIAS && from.kind == IN_ROWS && p.gate_bias.dtype)
        for_each<RUNS>([&](int run) {
            runs[run].bias = load_columns<COUNT, IS_PACKED>(
                element_at(p.gate_bias, (uint32_t)(position & (p.ratio - 1))), p.gate_bias.dtype,
                p.gate_bias.strides[1], column, run * STEP);
        });
}

// A wave saves WIDTH columns of a token. With overlap there are two such halves.
template <int WIDTH, bool IS_USUAL, bool HAS_BIAS>
struct saved_half {
    static constexpr int COLUMNS = WIDTH < 4 * WAVE_SIZE ? WIDTH / WAVE_SIZE : 4,
                         STEP = WAVE_SIZE * COLUMNS;
    token_columns<COLUMNS> runs[WIDTH / STEP];
    int32_t slot; // or -1
    int first;

    HK_DEVICE void fetch(const hk_compress_params &p, int32_t row, int32_t position,
                         int32_t state_slot, int half) {
        slot = state_slot;
        first = half * WIDTH + lane_index() * COLUMNS;
        if (slot >= 0)
            load_token<IS_USUAL, HAS_BIAS, STEP>(runs, p, source_in_rows(p, row), position, first);
    }

    HK_DEVICE void save(const hk_compress_params &p) const {
        if (slot < 0)
            return;
        const hk_division place = hk_divide(slot, p.page_size);
        wait_for_previous_kernel();
        for_each<WIDTH / STEP>([&](int i) {
            store_state<IS_USUAL>(p.value_states, place, first + i * STEP, runs[i].values);
            store_state<IS_USUAL>(p.gate_states, place, first + i * STEP, runs[i].biased_gates());
        });
    }
};

// The last wave begins, since the first writes the row. Each has AT_ONCE halves on their way.
template <int WIDTH, bool IS_USUAL, bool HAS_BIAS, int AT_ONCE = 1, typename Plan>
HK_DEVICE void save_states(const hk_compress_params &p, const Plan &plan, int32_t first_row,
                           int waves, int wave) {
    NO_UNROLL
    for (int first = (waves - 1 - wave) * AT_ONCE; first >> has_overlap(p) < p.block_rows;
         first += waves * AT_ONCE) {
        saved_half<WIDTH, IS_USUAL, HAS_BIAS> halves[AT_ONCE];
        for_each<AT_ONCE>([&](int i) {
            const int item = first + i, own = lesser(item >> has_overlap(p), p.block_rows - 1);
            const token &saved = plan.record(p, own).own;
            const int32_t slot = saved_slot(p, saved, plan.record(p, own + p.block_rows).own);
            halves[i].fetch(p, first_row + own, saved.position,
                            own == item >> has_overlap(p) ? slot : -1, item & has_overlap(p));
        });
        for_each<AT_ONCE>([&](int i) { halves[i].save(p); });
    }
}

} // namespace hipkv

#endif
