// The CDNA loop for 64 rows. Each of four waves has 16 of them, and all read one tile of keys in
// shared memory. Operands are read several products ahead, so a wave seldom waits for them.
//
// With room for two tiles, the gather's work is spread over the steps, and stores go where shared
// memory would be idle. fp8 rows take few registers, so gemm_qk(t) decodes tile t + 1 and loads
// tile t + 2.
//
//               gemm_qk(t)   softmax(t)    gemm_pv(t)
//   [K ready]                store t + 1   load t + 2
//
// With room for one, four value waves take over gemm_pv. They run a tile behind, so a SIMD has
// products to compute while its score wave does the softmax and stores the next tile.
//
//   score wave   [K ready]  gemm_qk(t), load t + 1        [K free]  softmax(t), store t + 1
//   value wave   [K ready]  end gemm_pv(t - 2), read V(t) [K free]  gemm_pv(t - 1)
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_MANY_ROWS_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_MANY_ROWS_H

#include "kernels/attention/loops/cdna_epilogue.h"
#include "kernels/attention/loops/cdna_microscaled_gather.h"
#include "kernels/attention/loops/cdna_query.h"
#include "kernels/attention/loops/cdna_steps.h"
#include "kernels/attention/loops/cdna_value_wave.h"

namespace hipkv {

template <typename Codec, int STAGES>
struct cdna_many_rows {
    using codec = Codec;
    static constexpr bool HAS_VALUE_WAVES = STAGES == 1;
    static constexpr int WAVES = 4, ROWS = 16 * WAVES, KEY_TILES = 2, KEYS = 16 * KEY_TILES;
    // They come first, since a SIMD prefers its older wave, and their products should never wait.
    static constexpr int VALUE_WAVES = HAS_VALUE_WAVES ? WAVES : 0,
                         THREADS = 64 * (VALUE_WAVES + WAVES);
    using steps_type = cdna_steps<codec, KEY_TILES, !HAS_VALUE_WAVES>;
    using gather = typename cdna_gather_for<8, KEYS, codec, VALUE_WAVES>::type;
    using key_facts = typename gather::key_facts;
    using query = packed_query<codec::WIDTH, 2>;
    using k_tile = tile<KEYS, codec::WIDTH>;
    static constexpr int SLABS = k_tile::SLABS;
    // The turns of the three steps.
    static constexpr int OPERANDS = steps_type::STEPS * KEY_TILES, PAIRS = 2 * KEY_TILES,
                         PRODUCTS = steps_type::PRODUCTS;
    static constexpr int RUN_READS = steps_type::RUN_READS, READS_AHEAD = RUN_READS < 8 ? 3 : 7;
    // Decoding gives each read more time, and a shorter first burst lets the products start sooner.
    static constexpr int KEYS_AHEAD = HAS_VALUE_WAVES ? 5 : codec::HAS_GROUP_SCALES ? 6 : 8;

    // The turns of gemm_qk that load, and of the softmax that store. With one tile, loads wait only
    // for their addresses, and codes are stored behind a single branch on their encoding.
    static constexpr int FIRST_LOAD = HAS_VALUE_WAVES ? 2 : 0,
                         LOAD_TURNS = HAS_VALUE_WAVES ? SLABS * (1 + codec::IS_COPY) : OPERANDS,
                         STORE_TURNS = HAS_VALUE_WAVES && !codec::IS_COPY ? 1 : PAIRS;

    struct shared_storage {
        union {
            k_tile k[STAGES];
            wave_results result;
        };
        alignas(4) run_mask masks[2][KEYS];
        typename codec::template scales<KEYS> k_scales[2];
        share_memory<THREADS> share;
        wave_handover<steps_type, HAS_VALUE_WAVES> handover;
    };

    const hk_attention_params &params;
    const kv_split &split;
    shared_storage &smem = shared_memory<shared_storage>();
    const int wave = wave_index() - VALUE_WAVES, row = 16 * wave + matrix::operand_row();
    steps_type steps;

    HK_DEVICE cdna_many_rows(const hk_attention_params &all, const kv_split &mine)
        : params(all), split(mine) {}

    static HK_DEVICE matrix::left operand_of(k_tile &rows, int first_row, int step) {
        return matrix::load_left([&](int own, int chunk) {
            return rows.at(step / 2, first_row, own, step % 2 * 4 + chunk);
        });
    }

    HK_DEVICE k_tile &tile_in(int stage) const { return smem.k[STAGES == 2 ? stage : 0]; }

    HK_DEVICE bool has_keys(int tile) const {
        return wave_any(smem.masks[tile % 2U][lane_index() % KEYS]);
    }

    HK_DEVICE void read_q() {
        if (__builtin_expect(query::is_given(params, codec::OUT_DTYPE), 1)) {
            const query own(params, split, row);
            return for_each<steps_type::STEPS>([&](int step) {
                steps.q[step] = own.load(step / 2, step % 2 * 4 + matrix::operand_part());
            });
        }
        // Q passes through the first stage, KEYS rows at a time.
        NO_UNROLL
        for (int first = 0; first < ROWS; first += KEYS) {
            load_q<64 * WAVES, KEYS, codec::WIDTH>(params, codec::OUT_DTYPE, split, first,
                                                   smem.k[0]);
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
        k_tile &k = tile_in(stage);
        block_barrier();
        // The value waves are reading now, so gemm_qk could hardly begin.
        if constexpr (HAS_VALUE_WAVES)
            source.find_next();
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
        if constexpr (HAS_VALUE_WAVES) {
            block_barrier();
            smem.handover.set_factor(steps.softmax(tile, row / RUN_ROWS, scale, in_softmax));
            steps.pass_weights(tile,
                               [&](int run, const auto &p) { smem.handover.set_weights(run, p); });
        } else {
            source.find_next();
            auto values = start_reading<steps_type::RUNS * RUN_READS, READS_AHEAD>([&](int i) {
                return steps_type::read_values(k, i / RUN_READS * 2, i % RUN_READS);
            });
            keep_instruction_order();
            steps.softmax(tile, row / RUN_ROWS, scale, in_softmax);
            steps.gemm_pv(tile, values, in_pv);
        }
        return tile.masks.is_padding;
    }

    HK_DEVICE void attend_tiles(hipkv_dtype code_dtype, gather &keys, key_facts fetched,
                                float scale) {
        constexpr bool DECODES = !codec::IS_COPY && !HAS_VALUE_WAVES;
        bytes16 pieces[SLABS];
        key_facts facts; // of the tile that is stored next
        const auto fetch = [&](int slab) {
            if (slab == 0)
                fetched = keys.fetch_facts();
            keys.fetch(slab);
        };
        const auto in_qk = [&](int slab) {
            if (DECODES) {
                facts = slab == 0 ? keys.prepare(fetched) : facts;
                keep_in_place(pieces[slab] = keys.decode(code_dtype, facts, slab, 0));
            }
            if (DECODES || STAGES == 1)
                fetch(slab);
        };
        // A copy of the loop for each encoding would not fit the registers of two waves.
        const auto with_dtype = [&](auto body) {
            if constexpr (HAS_VALUE_WAVES)
                keys.with_code_dtype(body);
            else
                body(code_dtype);
        };
        const auto store_in = [&](int stage, hipkv_dtype dtype) {
            return [&, stage, dtype](int slab) {
                if (slab == 0 && !DECODES)
                    fetched = keys.prepare(fetched);
                if (slab == 0)
                    keys.publish(DECODES ? facts : fetched, 8 * wave, smem.masks[stage],
                                 smem.k_scales[stage]);
                store(tile_in(stage).at(slab, 8 * wave, gather::key(), gather::part()),
                      DECODES ? pieces[slab] : keys.decode(dtype, fetched, slab, 0));
            };
        };
        const auto store_and_fetch = [&](int stage) {
            with_dtype([&](hipkv_dtype dtype) { for_each<SLABS>(store_in(stage, dtype)); });
            if (!DECODES && STAGES == 2)
                for_each<SLABS>(fetch);
        };
        const auto attend = [&](int tile) {
            return attend_tile(
                keys, tile % 2U, scale,
                [&](int i) { spread<SLABS>(i - FIRST_LOAD, LOAD_TURNS, in_qk); },
                [&](int i) {
                    with_dtype([&](hipkv_dtype dtype) {
                        spread<SLABS>(i, STORE_TURNS, store_in(~tile & 1, dtype));
                    });
                    keep_instruction_order();
                },
                [&](int i) {
                    if (!DECODES)
                        spread<SLABS>(i, PRODUCTS, fetch);
                });
        };
        // Padding comes in runs, so a tile is tested only after one that was all padding.
        const auto skip = [&](int tile) {
            block_barrier();
            if (has_keys(tile))
                return false;
            if (HAS_VALUE_WAVES)
                keys.find_next();
            for_each<SLABS>(in_qk);
            if (!HAS_VALUE_WAVES)
                keys.find_next();
            block_barrier();
            store_and_fetch((tile + 1U) % 2);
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
        if (!HAS_VALUE_WAVES)
            keys.find_next();
        read_q();
        if constexpr (HAS_VALUE_WAVES)
            smem.handover.clear();
        if constexpr (HAS_VALUE_WAVES)
            attend_tiles(HIPKV_DTYPE_NONE, keys, facts, scale);
        else
            keys.with_code_dtype(
                [&](auto code_dtype) { attend_tiles(code_dtype, keys, facts, scale); });
        keys.report_faults();
    }

    // All that a value wave does. It meets each barrier of the others. Tiles are skipped only after
    // one of padding, whose weights are zeros and can wait.
    HK_DEVICE void attend_values() {
        cdna_value_wave<steps_type> own(smem.handover);
        const int tiles = split.end_tile - split.first_tile;
        if (tiles > 0 && !query::is_given(params, codec::OUT_DTYPE))
            for_each<2 * ROWS / KEYS>([](int) { block_barrier(); });
        for_each_tile(
            tiles,
            [&](int tile) {
                block_barrier();
                const run_mask mask = smem.masks[tile % 2U][lane_index() % KEYS];
                own.gemm_pv([&](int k) { own.read_values(smem.k[0], k); }, [] { block_barrier(); });
                return !wave_any(mask);
            },
            [&](int tile) {
                block_barrier();
                if (has_keys(tile))
                    return false;
                block_barrier();
                return true;
            });
        block_barrier();
        own.finish();
        own.store_rows(params, split, smem.result);
    }

    HK_DEVICE void epilogue(float code_scale) {
        if constexpr (HAS_VALUE_WAVES) {
            if (split.first_tile >= split.end_tile)
                smem.handover.clear();
            block_barrier(); // the last weights are ready
            smem.handover.finish_rows(params, split, steps, code_scale);
        } else {
            store_wave_rows(params, split, steps, code_scale, smem.result);
        }
    }
};

} // namespace hipkv

#endif
