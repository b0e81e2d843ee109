// The values and gates of the compressor's tokens: loading them, and saving them as states.
#ifndef HK_KERNELS_SELECT_COMPRESS_TOKENS_H
#define HK_KERNELS_SELECT_COMPRESS_TOKENS_H

#include "kernels/select/compress_plan.h"

namespace hipkv {

template <int COUNT>
using floats = packet<float, COUNT>;

template <int COUNT, bool IS_PACKED>
HK_DEVICE floats<COUNT> load_columns(const char *row, hipkv_dtype dtype, int64_t stride,
                                     unsigned column, int offset) {
    if (IS_PACKED)
        return load<floats<COUNT>>(row + column * sizeof(float) + offset * sizeof(float));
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

// Some runs of columns, which are STEP apart.
template <bool IS_PACKED, bool HAS_BIAS, int STEP, int COUNT, int RUNS>
HK_DEVICE void load_token(token_columns<COUNT> (&runs)[RUNS], const hk_compress_params &p,
                          const source &from, int position, int column) {
    for_each<RUNS, COUNT>([&](int run, int i) {
        runs[run].values.at[i] = 0;
        runs[run].gates.at[i] = -FLOAT_INFINITY;
        runs[run].bias.at[i] = -0.0F;
    });
    const auto load_either = [&](const hk_view &rows, const hk_view &states, int64_t offset,
                                 int run) {
        const bool is_saved = from.kind == IN_STATE;
        return load_columns<COUNT, IS_PACKED>(
            p.values.data + offset, either(is_saved, states.dtype, rows.dtype),
            either(is_saved, states.strides[2], rows.strides[1]), column, run * STEP);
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

HK_DEVICE bool has_overlap(const hk_compress_params &p) {
    return p.span > p.ratio;
}

// A wave has WIDTH columns of one token at a time. The last wave begins, since the first writes the
// row.
template <int WIDTH, int THREADS, bool IS_USUAL, bool HAS_BIAS, typename Plan>
HK_DEVICE void save_states(const hk_compress_params &p, const Plan &plan, int32_t first_row) {
    constexpr int WAVES = THREADS / WAVE_SIZE, COLUMNS = lesser(WIDTH / WAVE_SIZE, 4),
                  STEP = WAVE_SIZE * COLUMNS;
    NO_UNROLL
    for (int item = WAVES - 1 - wave_index(); item >> has_overlap(p) < p.block_rows;
         item += WAVES) {
        const int own = item >> has_overlap(p);
        const int32_t slot = plan.saved_slot(p, own);
        if (slot < 0)
            continue;
        const int first = (item & has_overlap(p)) * WIDTH + lane_index() * COLUMNS;
        const hk_division place = hk_divide(slot, p.page_size);
        token_columns<COLUMNS> runs[WIDTH / STEP];
        load_token<IS_USUAL, HAS_BIAS, STEP>(runs, p, source_in_rows(p, first_row + own),
                                             plan.record(p, own).own.position, first);
        for_each<WIDTH / STEP>([&](int i) {
            store_state<IS_USUAL>(p.value_states, place, first + i * STEP, runs[i].values);
            store_state<IS_USUAL>(p.gate_states, place, first + i * STEP, runs[i].biased_gates());
        });
    }
}

} // namespace hipkv

#endif
