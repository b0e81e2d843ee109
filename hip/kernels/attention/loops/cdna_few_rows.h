// The CDNA loop for 16 rows. Each wave attends to a quarter of a tile's keys by itself, so the loop
// has no barrier, and the waves join their results at the end.
//
// Keys go from memory straight into the operands of gemm_qk. Only the values pass through shared
// memory, to be transposed. A register is loaded anew as soon as it has been read.
//
//   wave   wait for tile t   gemm_qk(t), transposing V and loading t + 1   softmax(t)   gemm_pv(t)
#ifndef HK_KERNELS_ATTENTION_LOOPS_CDNA_FEW_ROWS_H
#define HK_KERNELS_ATTENTION_LOOPS_CDNA_FEW_ROWS_H

#include "kernels/attention/loops/cdna_microscaled_gather.h"
#include "kernels/attention/loops/cdna_query.h"
#include "kernels/attention/loops/cdna_steps.h"
#include "kernels/attention/result_tile.h"

namespace hipkv {

template <typename Codec>
struct cdna_few_rows {
    using codec = Codec;
    static constexpr int WAVES = 4, THREADS = 64 * WAVES, ROWS = 16, KEYS = 16 * WAVES;
    using steps_type = cdna_steps<codec, 1>;
    using gather = typename cdna_gather_for<4, KEYS, codec>::type;
    using key_facts = typename gather::key_facts;
    static constexpr int RUNS = steps_type::RUNS, RUN_STEPS = steps_type::RUN_STEPS,
                         RUN_READS = steps_type::RUN_READS;

    struct wave_memory {
        typename codec::template scales<16> scales;
        alignas(4) run_mask masks[16];
    };

    struct shared_storage {
        union {
            tile<ROWS, codec::WIDTH> q;
            tile<16, steps_type::RUN_COLUMNS> values[WAVES];
            result_tile<ROWS, codec::VALUE_WIDTH, 4> result;
        };
        wave_memory waves[WAVES];
        hk_softmax softmaxes[WAVES][ROWS];
        share_memory<THREADS> share;
    };

    const hk_attention_params &params;
    const kv_split &split;
    shared_storage &smem = shared_memory<shared_storage>();
    const int wave = wave_index(), row = matrix::operand_row();
    steps_type steps;

    HK_DEVICE cdna_few_rows(const hk_attention_params &all, const kv_split &mine)
        : params(all), split(mine) {}

    HK_DEVICE void read_q() {
        using query = packed_query<codec::WIDTH, 2>;
        if (__builtin_expect(query::is_given(params, codec::OUT_DTYPE), 1)) {
            const query own(params, split, row);
            return for_each<gather::SLABS, 2>([&](int slab, int i) {
                steps.q[2 * slab + i] = own.load(slab, gather::place_of(slab, i));
            });
        }
        load_q<THREADS, ROWS, codec::WIDTH>(params, codec::OUT_DTYPE, split, 0, smem.q);
        block_barrier();
        for_each<gather::SLABS, 2>([&](int slab, int i) {
            steps.q[2 * slab + i] =
                load<bytes16>(smem.q.at(slab, 0, row, gather::place_of(slab, i)));
        });
        block_barrier();
    }

    HK_DEVICE void attend_tile(hipkv_dtype code_dtype, gather &keys, const key_facts &facts,
                               float scale) {
        wave_memory &own = smem.waves[wave];
        wave_barrier();
        keys.publish(facts, 0, own.masks, own.scales);
        wave_barrier();
        auto tile = steps_type::begin_tile(own.masks, own.scales);
        auto operands = start_reading<steps_type::STEPS, 2>(
            [&](int step) { return keys.decode(code_dtype, facts, step / 2, step % 2); });
        typename steps_type::value_blocks values[RUNS * RUN_READS];
        spell_out<steps_type::STEPS>([&](int step) {
            const int run = step / RUN_STEPS;
            steps.multiply_keys(tile, step, 0, operands[step]);
            if (run < RUNS)
                store(smem.values[wave].at(step % RUN_STEPS / 2, 0, row,
                                           gather::place_of(step / 2, step % 2)),
                      operands[step]);
            operands.replace(step);
            if (run < RUNS && (step + 1) % RUN_STEPS == 0) {
                wave_barrier();
                for_each<RUN_READS>([&](int i) {
                    values[run * RUN_READS + i] = steps_type::read_values(smem.values[wave], 0, i);
                });
                wave_barrier();
            }
            if (step % 2)
                keys.fetch(step / 2);
            keep_instruction_order();
        });
        keys.find_next();
        auto blocks = start_reading<RUNS * RUN_READS, 1>([&](int i) { return values[i]; });
        const auto nothing = [](int) {};
        steps.softmax(tile, row / RUN_ROWS, scale, nothing);
        steps.gemm_pv(tile, blocks, nothing);
    }

    HK_DEVICE void attend_tiles(float scale) {
        gather keys(params, split);
        const auto fetch_and_find = [&] {
            for_each<gather::SLABS>([&](int slab) { keys.fetch(slab); });
            keys.find_next();
        };
        keys.find_next();
        key_facts next = keys.fetch_facts();
        fetch_and_find();
        read_q();
        keys.with_code_dtype([&](auto code_dtype) {
            for_each_tile(
                keys.tiles(),
                [&](int) {
                    const key_facts facts = keys.prepare(next);
                    next = keys.fetch_facts();
                    attend_tile(code_dtype, keys, facts, scale);
                    return !wave_any(next.mask);
                },
                [&](int) {
                    if (wave_any(next.mask))
                        return false;
                    next = keys.fetch_facts();
                    fetch_and_find();
                    return true;
                });
        });
        keys.report_faults();
    }

    // The waves take turns at each run of columns, so its sum has a fixed order.
    HK_DEVICE void epilogue(float code_scale) {
        const float sink = load_sink(params, query_row_of(params, split, row).head);
        float factors[RUNS];
        smem.softmaxes[wave][row] = steps.finish(code_scale, factors);
        block_barrier();
        hk_softmax whole = empty_softmax();
        for_each<WAVES>([&](int i) {
            whole.row_max = float_max(whole.row_max, smem.softmaxes[i][row].row_max);
        });
        for_each<WAVES>([&](int i) { add_part(whole, smem.softmaxes[i][row]); });
        for (float &factor : factors)
            factor *= fast_exp2(steps.state.row_max - whole.row_max);
        NO_UNROLL
        for (int turn = 0; turn < WAVES; turn++) {
            for_each<RUNS>([&](int run) {
                if (run != (wave + turn) % WAVES)
                    return;
                steps.for_each_quad(run, [&](int column, quad four) {
                    const quad before = load<quad>(&smem.result.o[row][column]);
                    for_each<4>([&](int i) {
                        four.at[i] = fused_multiply_add(four.at[i], factors[run],
                                                        either(turn > 0, before.at[i], 0.0F));
                    });
                    store(&smem.result.o[row][column], four);
                });
            });
            block_barrier();
        }
        if (thread_index() < ROWS)
            smem.result.finish_row(params, split, row, whole, sink);
        smem.result.template store_rows<THREADS>(params, codec::OUT_DTYPE, split, 0);
    }
};

} // namespace hipkv

#endif
