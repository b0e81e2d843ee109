// The value warpgroups of Hopper's fp8 loop: the softmax, and O^T += V^T P^T. In the first, a few
// lanes have a row. In the second a warp has 64 columns, 16 in each of four accumulators, and so
// needs the multipliers of only one group.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_VALUES_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_FP8_VALUES_H

#include "kernels/attention/loops/hopper_fp8_config.h"

namespace hipkv {

template <typename Config>
struct hopper_fp8_values {
    using codec = typename Config::codec;
    static constexpr int ROWS = Config::ROWS, RUNS = ROWS / RUN_ROWS, STAGES = Config::STAGES;
    static constexpr int PARTS = 4, KEY_STEPS = Config::KEYS / 16;
    // Of operands. Beside 64 rows there are registers for only two, or four with those lent.
    static constexpr int BATCH = ROWS < 64 ? PARTS : Config::LENT ? 2 : 1;

    static constexpr int ROW_LANES = Config::ROW_LANES, QUADS = Config::QUADS;
    static constexpr bool HAS_FACTORS = !HAS_FP8_PRODUCTS<codec>;
    using own_keys = packet<bytes8, QUADS>; // 16 bits for each

    typename Config::shared_storage &smem;
    const float scale; // of this thread's row of S
    const unsigned first_tile;
    hk_softmax state = empty_softmax();
    const unsigned lane = lane_index();
    const int first_column = wave_shuffle((unsigned)thread_index() / WAVE_SIZE, 0) * SLAB_WIDTH;
    hopper::accumulator<ROWS> acc_o[PARTS] = {};

    // Where eight lanes have two rows, those lie four apart, and so in different banks.
    static HK_DEVICE int own_row() {
        const unsigned team = (unsigned)thread_index() / ROW_LANES;
        return ROW_LANES > 4 ? team : team / 8 * 8 + team % 2 * 4 + team / 2 % 4;
    }

    HK_DEVICE int own_key(int i) const { return 4 * (lane % ROW_LANES + i * ROW_LANES); }

    // Without factors, the scale of the one cache waits for S and O.
    static HK_DEVICE float code_scale(const hk_attention_params &params) {
        return HAS_FACTORS ? 1 : load_tensor_scale(params.lists[0].cache);
    }

    HK_DEVICE own_keys load_factors(const uint16_t *factors) const {
        return HAS_FACTORS ? load<own_keys>(factors + lane % ROW_LANES * 4 * QUADS) : own_keys{};
    }

    static HK_DEVICE float factor_of(const own_keys &factors, int i, int key) {
        return unpack_16bit(HIPKV_BF16, factors.at[i].at[key / 2], key % 2);
    }

    HK_DEVICE own_keys softmax(int stage, quad (&s)[QUADS], const own_keys &log2s, bool is_masked,
                               float &rescale) {
        const auto &factors = smem.factors[stage];
        for_each<QUADS, 4>([&](int i, int key) { s[i].at[key] *= scale; });
        if (__builtin_expect(is_masked, 0))
            for_each<QUADS>([&](int i) {
                const uint32_t masks =
                    load<uint32_t>(&smem.masks[stage][own_key(i)]) >> own_row() / RUN_ROWS;
                for_each<4>([&](int key) {
                    s[i].at[key] = masks >> 8 * key & 1 ? s[i].at[key] : -FLOAT_INFINITY;
                });
            });
        for_each<QUADS, 4>(
            [&](int i, int key) { state.max_score = float_max(state.max_score, s[i].at[key]); });
        float tile_max = HAS_FACTORS ? -FLOAT_INFINITY : state.max_score;
        if constexpr (HAS_FACTORS)
            for_each<QUADS, 4>([&](int i, int key) {
                tile_max = float_max(tile_max, s[i].at[key] += factor_of(log2s, i, key));
            });
        const own_keys reciprocals = load_factors(factors.reciprocals);
        if (__builtin_expect(wave_any(outgrows(state, HIPKV_FP16, tile_max)), 0))
            rescale = update_row_max(state, HIPKV_FP16, wave_max<ROW_LANES>(tile_max));
        own_keys p;
        for_each<QUADS, 2>([&](int i, int half) {
            const float *two = &s[i].at[2 * half];
            p.at[i].at[half] =
                HAS_FACTORS ? add_scaled_weights(state, two[0], two[1],
                                                 {{factor_of(reciprocals, i, 2 * half),
                                                   factor_of(reciprocals, i, 2 * half + 1)}},
                                                 codec::HAS_OWN_SCALES ? 1 : factors.mantissa)
                            : add_weights(state, HIPKV_FP16, two[0], two[1]);
        });
        return p;
    }

    // Two chunks of 16 keys. Words 0 and 2 have the first eight keys.
    HK_DEVICE bytes16 load_chunks(int stage, int step, int first) const {
        return hopper::ldmatrix_trans(
            smem.loop.k[stage].at(0, 16 * step, lane % 16, first_column / 16 + first + lane / 16));
    }

    // A chunk of codes is one operand, whose rows r and r + 8 are neighbouring columns.
    static HK_DEVICE bytes16 decode(hipkv_dtype code_dtype, bytes8 codes, bytes8 multipliers) {
        bytes16 operand;
        Config::with_code_dtype(code_dtype, [&](auto dtype) {
            for_each<2, 2>([&](int word, int column) {
                const uint32_t pair = transposed_fp8_as_fp16(dtype, codes.at[word]).at[column];
                operand.at[2 * word + column] =
                    codec::HAS_OWN_SCALES ? multiply_fp16_pairs(pair, multipliers.at[word]) : pair;
            });
        });
        return operand;
    }

    // A batch of operands is decoded while the one before it is multiplied.
    HK_DEVICE void gemm_pv(hipkv_dtype code_dtype, int stage) {
        const hopper::descriptor p(&smem.p);
        const uint16_t *own_multipliers =
            smem.factors[stage]
                .multipliers[codec::HAS_OWN_SCALES ? first_column / codec::GROUP_WIDTH : 0] +
            lane % 4 * 2;
        for_each<PARTS>([&](int part) { hopper::fence_operand(acc_o[part]); });
        bytes16 codes = load_chunks(stage, 0, 0);
        bytes8 multipliers = {};
        bytes16 operands[PARTS];
        for_each<KEY_STEPS, PARTS>([&](int step, int part) {
            if (codec::HAS_OWN_SCALES && part == 0)
                for_each<2>([&](int i) {
                    multipliers.at[i] = load<uint32_t>(own_multipliers + 16 * step + 8 * i);
                });
            const bytes8 own = {{codes.at[part % 2 * 2], codes.at[part % 2 * 2 + 1]}};
            if (part % 2 && step + part / 2 < KEY_STEPS)
                codes = load_chunks(stage, step + part / 2, (part + 1) % PARTS);
            if (part % BATCH == 0)
                hopper::wgmma_wait<1>();
            operands[part] = decode(code_dtype, own, multipliers);
            if ((part + 1) % BATCH)
                return;
            hopper::wgmma_fence();
            for_each<BATCH>([&](int i) {
                hopper::wgmma_rs<HIPKV_FP16>(acc_o[part - i], operands[part - i], p.at(32 * step));
            });
            hopper::wgmma_commit();
        });
        hopper::wgmma_wait();
        for_each<PARTS>([&](int part) { hopper::fence_operand(acc_o[part]); });
    }

    HK_DEVICE void rescale_o() {
        for_each<RUNS>([&](int run) {
            const auto factors = load<packet<float, 2>>(&smem.rescale[hopper::column_of(4 * run)]);
            for_each<PARTS, 4>(
                [&](int part, int i) { acc_o[part].at[4 * run + i] *= factors.at[i % 2]; });
        });
    }

    HK_DEVICE void attend(const hk_cache_view &cache, unsigned tile) {
        const int stage = tile % STAGES;
        const auto wait_until_p_is_free = [&] {
            if (tile > 0)
                smem.k_free[(tile - 1) % STAGES].wait((tile - 1) / STAGES);
        };
        smem.s_ready.wait(tile);
        // While MMAs read shared memory a load from it takes long, so these go together.
        const uint16_t masks = Config::masks_of(smem, stage);
        quad s[QUADS];
        for_each<QUADS>([&](int i) { s[i] = load<quad>(&smem.s[own_row()][own_key(i)]); });
        const own_keys log2s = load_factors(smem.factors[stage].log2s);
        smem.s_free.arrive();
        if (__builtin_expect(wave_any(masks != 0), 1)) {
            float rescale = 1;
            const own_keys p =
                softmax(stage, s, log2s, wave_any(masks != ALL_RUNS * 0x0101), rescale);
            wait_until_p_is_free();
            for_each<QUADS>([&](int i) {
                store(smem.p.at(0, 0, own_row(), own_key(i) / PIECE_WIDTH) + lane % 2 * 8, p.at[i]);
            });
            if (lane % ROW_LANES == 0)
                smem.rescale[own_row()] = rescale;
            hopper::fence_proxy_async();
            if (Config::value_barrier::any(rescale != 1) && tile != first_tile)
                rescale_o();
            gemm_pv(cache.code_dtype, stage);
        } else {
            wait_until_p_is_free();
        }
        smem.k_free[stage].arrive();
    }

    HK_DEVICE void stage_result(const hk_attention_params &params, const kv_split &split,
                                float sink) {
        const float factor = code_scale(params);
        const hk_softmax whole = join_lanes<ROW_LANES>(state);
        Config::value_barrier::sync();
        for_each<RUNS * PARTS, 2>([&](int each, int head) {
            const int first = each / PARTS * 4 + head, part = each % PARTS;
            store(&smem.result.o[hopper::column_of(first)][first_column + 16 * part + lane / 4 * 2],
                  packet<float, 2>{
                      {acc_o[part].at[first] * factor, acc_o[part].at[first + 2] * factor}});
        });
        if (lane % ROW_LANES == 0)
            smem.result.finish_row(params, split, own_row(), whole, sink);
    }
};

} // namespace hipkv

#endif
