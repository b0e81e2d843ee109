// The CDNA loop for 64 rows. Each wave has 16 of them, and all read one tile of keys in shared
// memory. Operands are read several products ahead, so a wave seldom waits for them.
//
// The gather's work is spread over the steps. With room for two tiles, stores go where shared
// memory would be idle. With room for one, they start once every wave has read the last of its
// values.
//
//                         gemm_qk(t)   softmax(t)    gemm_pv(t)
//   two tiles  [K ready]                store t + 1   load t + 2
//   one tile   [K ready]  load t + 1                  [K free]  store t + 1
//
// fp8 rows take few registers, so during gemm_qk(t) both decode tile t + 1 and load tile t + 2.
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_MANY_ROWS_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_MANY_ROWS_H

#include "kernels/attention/loops/cdna_epilogue.h"
#include "kernels/attention/loops/cdna_gather.h"
#include "kernels/attention/loops/cdna_query.h"
#include "kernels/attention/loops/cdna_steps.h"

namespace hipkv {

template <typename Codec, int STAGES>
struct cdna_many_rows {
    using codec = Codec;
    static constexpr int WAVES = 4, THREADS = 64 * WAVES, ROWS = 16 * WAVES, KEY_TILES = 2,
                         KEYS = 16 * KEY_TILES;
    using steps_type = cdna_steps<codec, KEY_TILES>;
    using gather = cdna_gather<8, KEYS, codec>;
    using key_facts = typename gather::key_facts;
    using k_tile = tile<KEYS, codec::WIDTH>;
    static constexpr int SLABS = k_tile::SLABS;
    // The turns of the three steps.
    static constexpr int OPERANDS = steps_type::STEPS * KEY_TILES, PAIRS = 2 * KEY_TILES,
                         PRODUCTS = steps_type::PRODUCTS;
    static constexpr int RUN_READS = steps_type::RUN_READS, READS_AHEAD = RUN_READS < 8 ? 3 : 7;
    // Decoding gives each read more time, and a shorter first burst lets the products start sooner.
    static constexpr int KEYS_AHEAD = STAGES == 2 && codec::HAS_GROUP_SCALES ? 6 : 8;
    // By this product the last read of V has had time to end.
    static constexpr int K_FREE = PRODUCTS - READS_AHEAD * steps_type::block::TILES + 4;

    struct shared_storage {
        union {
            k_tile k[STAGES];
            wave_results result;
        };
        alignas(4) run_mask masks[STAGES][KEYS];
        typename codec::template scales<KEYS> k_scales[STAGES];
        share_memory<THREADS> share;
    };

    const hk_attention_params &params;
    const kv_split &split;
    shared_storage &smem = shared_memory<shared_storage>();
    const int wave = wave_index(), row = 16 * wave + matrix::operand_row();
    steps_type steps;

    HK_DEVICE cdna_many_rows(const hk_attention_params &all, const kv_split &mine)
        : params(all), split(mine) {}

    static HK_DEVICE matrix::left operand_of(k_tile &rows, int first_row, int step) {
        return matrix::load_left([&](int own, int chunk) {
            return rows.at(step / 2, first_row, own, step % 2 * 4 + chunk);
        });
    }

    HK_DEVICE void read_q() {
        using query = packed_query<codec::WIDTH, 2>;
        if (__builtin_expect(query::is_given(params, codec::OUT_DTYPE), 1)) {
            const query own(params, split, row);
            return for_each<steps_type::STEPS>([&](int step) {
                steps.q[step] = own.load(step / 2, step % 2 * 4 + matrix::operand_part());
            });
        }
        // Q passes through the first stage, KEYS rows at a time.
        NO_UNROLL
        for (int first = 0; first < ROWS; first += KEYS) {
            load_q<THREADS, KEYS, codec::WIDTH>(params, codec::OUT_DTYPE, split, first, smem.k[0]);
            block_barrier();
            if (first == 0 || 16 * wave >= first)
                for_each<steps_type::STEPS>([&](int step) {
                    steps.q[step] = operand_of(smem.k[0], 16 * wave % KEYS, step);
                });
            block_barrier();
        }
    }

    // Calls one of the three functions in each turn of its step. Returns whether the tile was all
    // padding.
    template <typename InQk, typename InSoftmax, typename InPv>
    HK_DEVICE bool attend_tile(gather &source, int stage, float scale, InQk in_qk,
                               InSoftmax in_softmax, InPv in_pv) {
        k_tile &k = smem.k[stage];
        block_barrier();
        auto keys = start_reading<OPERANDS, KEYS_AHEAD>(
            [&](int i) { return operand_of(k, i % KEY_TILES * 16, i / KEY_TILES); });
        auto tile = steps_type::begin_tile(smem.masks[stage], smem.k_scales[stage]);
        keep_instruction_order();
        spell_out<OPERANDS>([&](int i) {
            steps.multiply_keys(tile, i / KEY_TILES, i % KEY_TILES, keys[i]);
            keys.replace(i);
            in_qk(i);
            keep_instruction_order();
        });
        source.find_next();
        auto values = start_reading<steps_type::RUNS * RUN_READS, READS_AHEAD>(
            [&](int i) { return steps_type::read_values(k, i / RUN_READS * 2, i % RUN_READS); });
        keep_instruction_order();
        steps.softmax(tile, row / RUN_ROWS, scale, in_softmax);
        steps.gemm_pv(tile, values, in_pv);
        return tile.masks.is_padding;
    }

    HK_DEVICE void attend_tiles(hipkv_dtype code_dtype, gather &keys, key_facts fetched,
                                float scale) {
        constexpr bool DECODES = !codec::IS_COPY;
        bytes16 pieces[SLABS];
        key_facts facts; // of the tile that is stored next
        const auto fetch = [&](int slab) {
            if (slab == 0)
                fetched = keys.fetch_facts();
            keys.fetch(slab);
        };
        const auto in_qk = [&](int slab) {
            if (DECODES) {
                facts = slab == 0 ? fetched : facts;
                keep_in_place(pieces[slab] = keys.decode(code_dtype, facts, slab, 0));
            }
            if (DECODES || STAGES == 1)
                fetch(slab);
        };
        const auto store_in = [&](int stage) {
            return [&, stage](int slab) {
                if (slab == 0)
                    keys.publish(DECODES ? facts : fetched, 8 * wave, smem.masks[stage],
                                 smem.k_scales[stage]);
                store(smem.k[stage].at(slab, 8 * wave, gather::key(), gather::part()),
                      DECODES ? pieces[slab] : keys.decode(code_dtype, fetched, slab, 0));
            };
        };
        const auto store_and_fetch = [&](int stage) {
            for_each<SLABS>(store_in(stage));
            if (!DECODES && STAGES == 2)
                for_each<SLABS>(fetch);
        };
        const auto attend = [&](int tile) {
            return attend_tile(
                keys, tile % (unsigned)STAGES, scale,
                [&](int i) { spread<SLABS>(i, OPERANDS, in_qk); },
                [&](int i) {
                    if (STAGES == 2) {
                        spread<SLABS>(i, PAIRS, store_in(~tile & 1));
                        keep_instruction_order();
                    }
                },
                [&](int i) {
                    if (STAGES == 1 && i == K_FREE)
                        block_barrier();
                    if (STAGES == 1)
                        spread<SLABS>(i - K_FREE, PRODUCTS - K_FREE, store_in(0));
                    else if (!DECODES)
                        spread<SLABS>(i, PRODUCTS, fetch);
                });
        };
        // Padding comes in runs, so a tile is tested only after one that was all padding.
        const auto skip = [&](int tile) {
            block_barrier();
            if (wave_any(smem.masks[tile % (unsigned)STAGES][lane_index() % KEYS]))
                return false;
            for_each<SLABS>(in_qk);
            keys.find_next();
            block_barrier();
            store_and_fetch((tile + 1U) % STAGES);
            return true;
        };
        if (DECODES) {
            for_each<SLABS>(in_qk);
            keys.find_next();
        }
        store_and_fetch(0);
        for_each_tile(keys.tiles(), attend, skip);
    }

    HK_DEVICE void attend_tiles(float scale) {
        gather keys(params, split);
        keys.find_next();
        const key_facts facts = keys.fetch_facts();
        for_each<SLABS>([&](int slab) { keys.fetch(slab); });
        keys.find_next();
        read_q();
        keys.with_code_dtype(
            [&](auto code_dtype) { attend_tiles(code_dtype, keys, facts, scale); });
        keys.report_faults();
    }

    HK_DEVICE void epilogue(float code_scale) {
        store_wave_rows(params, split, steps, code_scale, smem.result);
    }
};

} // namespace hipkv

#endif
