// The CDNA loop for 64 rows with fp8 products. Each wave has 16 rows, and all read one tile of the
// cache's own codes. With room for three tiles, the scores are one tile ahead, and hide the
// softmax.
//
//   two tiles    [K ready]  gemm_qk(t)   softmax(t), moving t + 1   gemm_pv(t)
//   three tiles  [K ready]  gemm_qk(t + 1), softmax(t)              gemm_pv(t), moving t + 2
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_FP8_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_FP8_H

#include "kernels/attention/loops/cdna_code_gather.h"
#include "kernels/attention/loops/cdna_epilogue.h"
#include "kernels/attention/loops/cdna_fp8_steps.h"
#include "kernels/attention/loops/cdna_query.h"

namespace hipkv {

template <typename Codec, int TILE_KEYS, int STAGES>
struct cdna_fp8 {
    using codec = Codec;
    static constexpr int WAVES = 4, THREADS = 64 * WAVES, ROWS = 16 * WAVES, KEYS = TILE_KEYS;
    static constexpr int KEY_TILES = KEYS / 16, LEAD = STAGES - 2;
    using steps_type = cdna_fp8_steps<codec>;
    using gather = cdna_code_gather<KEYS, codec::WIDTH>;
    using k_tile = typename gather::tile_type;
    using masks_type = typename steps_type::masks_type;

    struct shared_storage {
        union {
            tile<ROWS, codec::TILE_WIDTH> q;
            k_tile k[STAGES];
            wave_results result;
        };
        share_memory<THREADS> share;
    };

    const hk_attention_params &params;
    const kv_split &split;
    shared_storage &smem = shared_memory<shared_storage>();
    const int wave = wave_index(), row = 16 * wave + matrix::operand_row();
    steps_type steps;

    HK_DEVICE cdna_fp8(const hk_attention_params &all, const kv_split &mine)
        : params(all), split(mine) {}

    HK_DEVICE void read_q() {
        using query = packed_query<codec::WIDTH, 1>;
        if (__builtin_expect(query::is_given(params, NATIVE_FP8), 1)) {
            const query own(params, split, row);
            return for_each<steps_type::SLABS>([&](int slab) {
                steps.q[slab / 2].at[slab % 2] = own.load(slab, matrix::operand_part());
            });
        }
        load_q_codes<THREADS, ROWS, codec::WIDTH>(params, split, 0, smem.q);
        block_barrier();
        for_each<steps_type::STEPS>([&](int step) {
            steps.q[step] = steps_type::read_step(step, [&](int slab, int own, int chunk) {
                return smem.q.at(slab / 2, 16 * wave, own, slab % 2 * 4 + chunk);
            });
        });
        block_barrier();
    }

    // Direct loads go where no LDS is read. This is inlined last, so that __restrict__ covers all.
    __device__ void attend_in_order(gather &source, k_tile &__restrict__ k,
                                    k_tile &__restrict__ next, float scale) {
        const auto move = [&](int index) { source.move(index, next); };
        steps.gemm_qk(k, steps_type::read_keys(k), [](int) {});
        source.find_next();
        steps.begin_softmax(row / RUN_ROWS, scale);
        spell_out<KEY_TILES>([&](int i) {
            if (HAS_DIRECT_LOADS)
                spread<gather::MOVES>(i, KEY_TILES - 1, move);
            if (i == KEY_TILES - 1)
                for_each<steps_type::FIRST_READS>([&](int read) { steps.read_values(k, read); });
            for_each<steps_type::WEIGH_TURNS>([&](int turn) { steps.weigh(i, turn); });
            keep_instruction_order();
        });
        for_each<steps_type::FIRST_TRANSPOSES>([&](int i) { steps.transpose_values(i); });
        steps.gemm_pv(k, [&](int i) {
            if (!HAS_DIRECT_LOADS)
                spread<gather::MOVES>(i, steps_type::PRODUCTS, move);
        });
        source.end_tile(next);
    }

    // Shared memory limits gemm_qk, so the first values are read during the tile before.
    HK_DEVICE void attend_ahead(gather &source, k_tile *const (&k)[3], float scale) {
        // Where each kind of work begins, in the turns of the products that hide it.
        constexpr int TRANSPOSES_FROM = 15, MOVES_FROM = 8, READS_FROM = 18;
        constexpr int TRANSPOSES = steps_type::FIRST_TRANSPOSES, READS = steps_type::FIRST_READS;
        auto keys = steps_type::read_keys(*k[1]);
        source.find_next();
        steps.begin_softmax(row / RUN_ROWS, scale);
        steps.gemm_qk(*k[1], keys, [&](int turn) {
            spread<KEY_TILES * steps_type::WEIGH_TURNS>(turn, steps_type::QK_TURNS, [&](int i) {
                steps.weigh(i % KEY_TILES, i / KEY_TILES);
            });
            spread<TRANSPOSES>(turn - TRANSPOSES_FROM, 2 * TRANSPOSES,
                               [&](int i) { steps.transpose_values(i); });
        });
        steps.gemm_pv(*k[0], [&](int turn) {
            spread<gather::MOVES>(turn - MOVES_FROM, READS_FROM - MOVES_FROM,
                                  [&](int i) { source.move(i, *k[2]); });
            spread<READS>(turn - READS_FROM, READS, [&](int i) { steps.read_values(*k[1], i); });
        });
    }

    HK_DEVICE void attend_tiles(float scale) {
        static_assert(KEYS == steps_type::KEYS && !(LEAD && HAS_DIRECT_LOADS));
        gather source(params, split);
        k_tile *k[STAGES]; // from tile t on
        for_each<STAGES>([&](int i) { k[i] = &smem.k[i]; });
        const auto rotate = [&] {
            k_tile *const oldest = k[0];
            for_each<STAGES>([&](int i) { k[i] = i + 1 < STAGES ? k[i + 1] : oldest; });
        };
        const auto fill = [&](k_tile &to) {
            source.find_next();
            for_each<gather::MOVES>([&](int index) { source.move(index, to); });
            source.end_tile(to);
        };
        const auto wait_for_tile = [] {
            wait_for_direct_loads();
            block_barrier();
        };
        const auto attend = [&](int) {
            wait_for_tile();
            if constexpr (LEAD)
                attend_ahead(source, k, scale);
            else
                attend_in_order(source, *k[0], *k[1], scale);
            rotate();
            return steps.was_padding;
        };
        // With a lead, the scores and values of one tile of padding stand for those of the next.
        const auto skip = [&](int) {
            wait_for_tile();
            if (!masks_type(masks_type::read(k[LEAD]->masks)).is_padding ||
                (LEAD && !masks_type(steps.masks).is_padding))
                return false;
            fill(*k[LEAD + 1]);
            rotate();
            return true;
        };
        read_q();
        fill(*k[0]);
        if constexpr (LEAD) {
            wait_for_tile();
            steps.gemm_qk(*k[0], steps_type::read_keys(*k[0]), [](int) {});
            for_each<steps_type::FIRST_READS>([&](int read) { steps.read_values(*k[0], read); });
            fill(*k[1]);
        }
        for_each_tile(source.tiles(), attend, skip);
        wait_for_direct_loads();
        source.report_faults();
    }

    HK_DEVICE void epilogue(float code_scale) {
        store_wave_rows(params, split, steps, code_scale, smem.result);
    }
};

} // namespace hipkv

#endif
