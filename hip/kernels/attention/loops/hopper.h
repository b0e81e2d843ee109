// The main loop for many heads on Hopper. A block has 64 heads, and warpgroups with three roles:
//
//   leader    scores a tile, makes its weights, and sums the left half of the values
//   follower  takes the leader's weights, and sums the right half
//   loader    gathers each half of a tile as soon as its last reader lets it go
//
// Shared memory holds the query and just two tiles, so handing over halves keeps loads in flight.
#ifndef HK_KERNELS_ATTENTION_LOOPS_HOPPER_H
#define HK_KERNELS_ATTENTION_LOOPS_HOPPER_H

#include "device/entry.h"
#include "kernels/attention/epilogue.h"
#include "kernels/attention/gather.h"
#include "kernels/attention/prologue.h"
#include "target/nvidia/hopper.h"

namespace hipkv {

template <hipkv_dtype DTYPE, int WIDTH, hk_codec CODEC>
struct hopper_loop {
    static constexpr bool IS_SCALED = CODEC == HK_SCALED_FP8;
    static constexpr int HEADS = 64, KEYS = 64, STAGES = 2;
    static constexpr int GROUP = hopper::GROUP_THREADS;
    // One warp to a scheduler decodes to bf16 too slowly. Beside scales, two have too few
    // registers.
    static constexpr int LOADERS = CODEC == HK_POWER_FP8 ? 2 : 1, THREADS = (2 + LOADERS) * GROUP;
    static constexpr int HALF_WIDTH = HK_VALUE_WIDTH / 2, HALF_SLABS = HALF_WIDTH / SLAB_WIDTH;
    static constexpr int DEPTH = 16, KEY_STEPS = KEYS / DEPTH;
    static constexpr int REGISTERS = 65536 / THREADS / 8 * 8;

    using gather = key_gather<LOADERS * GROUP, KEYS, WIDTH, CODEC>;
    using key_tile = typename gather::key_tile;
    using key_scales = typename gather::scales;
    static constexpr bool HAS_MANTISSAS = key_scales::HAS_MANTISSAS;
    static constexpr hipkv_dtype OPERAND = operand_dtype(DTYPE, CODEC);
    static constexpr int LEADER_REGISTERS = IS_SCALED      ? 208
                                            : LOADERS == 2 ? 200
                                                           : 224,
                         FOLLOWER_REGISTERS = HAS_MANTISSAS ? 160 : 168;
    static constexpr int LOADER_REGISTERS =
        (REGISTERS * (2 + LOADERS) - LEADER_REGISTERS - FOLLOWER_REGISTERS) / LOADERS;
    static constexpr int SLAB_BYTES = sizeof(key_tile) / key_tile::SLABS;

    // A thread has two heads, and the follower's thread the same two as the leader's.
    using head_pair = packet<float, 2>;
    static constexpr float NO_KEYS = -1; // in place of a factor

    struct memory_layout {
        union {
            struct {
                key_tile query, tiles[STAGES];
            } loop;
            float sums[HEADS][HK_VALUE_WIDTH + 8];
        };
        bytes16 weights[HAS_MANTISSAS ? 1 : KEY_STEPS * GROUP]; // see weights_in
        // A tile's scales come with its left half, while the follower may be two tiles behind.
        key_scales scales[STAGES + 1];
        float query_factors[HEADS];
        head_pair factors[GROUP];
        float output_factors[HEADS];
        uint8_t is_key[STAGES][KEYS];
        hopper::signal filled[STAGES][2], freed[STAGES][2], weighed;
    };

    memory_layout &memory = shared_memory<memory_layout>();
    const hk_attention_params &p;
    const block_work &work;
    const int thread = (unsigned)thread_index() % GROUP;
    const unsigned tiles = work.span.end_tile - work.span.first_tile;

    HK_DEVICE hopper_loop(const hk_attention_params &params, const block_work &mine)
        : p(params), work(mine) {}

    static HK_DEVICE step_range steps_of(int half) {
        return {half * HALF_SLABS, half ? key_tile::SLABS : HALF_SLABS};
    }

    HK_DEVICE key_scales &scales_of(unsigned tile) { return memory.scales[tile % (STAGES + 1)]; }

    // Beside mantissas there is no room, so weights take the place of RoPE, which only scores need.
    HK_DEVICE bytes16 &weights_in(unsigned tile, int step) {
        void *all = HAS_MANTISSAS
                        ? (void *)memory.loop.tiles[tile % STAGES].slabs[key_tile::SLABS - 1]
                        : (void *)memory.weights;
        return static_cast<bytes16 *>(all)[step * GROUP + thread];
    }

    // The values of this thread's two keys among sums 2 * pair and 2 * pair + 1.
    static HK_DEVICE packet<float, 2> of_keys(const float *values, int pair) {
        return load<packet<float, 2>>(&values[hopper::column_of(2 * pair)]);
    }

    // In one loop with the slow path, the usual one would spill the rows that are in flight.
    template <bool IS_DIRECT>
    HK_DEVICE void load_tiles() {
        gather keys(p, work);
        typename gather::in_flight held;
        const auto start = [&](unsigned tile, int half) {
            keys.start(tile, held, memory.loop.tiles[tile % STAGES], memory.is_key[tile % STAGES],
                       steps_of(half));
        };
        if constexpr (!gather::IS_ASYNC)
            for_each<2>([&](int half) { start(0, half); });
        NO_UNROLL
        for (unsigned tile = 0; tile < tiles; tile++) {
            const int stage = tile % STAGES;
            UNROLL
            for (int half = 0; half < 2; half++) {
                memory.freed[stage][half].wait(tile / STAGES - 1);
                if constexpr (gather::IS_ASYNC) {
                    start(tile, half);
                    memory.filled[stage][half].arrive_after_copies();
                } else {
                    keys.finish(IS_DIRECT, tile, held, memory.loop.tiles[stage],
                                memory.is_key[stage], scales_of(tile), steps_of(half));
                }
                memory.filled[stage][half].arrive();
                if constexpr (!gather::IS_ASYNC)
                    start(tile + 1, half);
            }
        }
        keys.locator.report_faults();
        wait_for_async_copies<0>();
    }

    // Ends the products so far, and gives them their group's mantissa.
    HK_DEVICE void end_group(const float *ratios, hopper::sums &scores) {
        hopper::commit_products();
        packet<float, 2> own[hopper::SUMS / 4];
        for_each<hopper::SUMS / 4>([&](int i) { own[i] = of_keys(ratios, 2 * i); });
        hopper::wait_for_products();
        hopper::pin(scores);
        for_each<hopper::SUMS>([&](int i) { scores.at[i] *= own[i / 4].at[i % 2]; });
        hopper::pin(scores);
    }

    HK_DEVICE void score(unsigned tile, hopper::sums &scores) {
        const hopper::operand query(&memory.loop.query), keys(&memory.loop.tiles[tile % STAGES]);
        UNROLL
        for (int slab = 0; slab < key_tile::SLABS; slab++) {
            const bool starts_half = slab == 0 || slab == HALF_SLABS;
            const bool starts_group = HAS_MANTISSAS && slab > 0 && slab % GROUP_SLABS == 0;
            if constexpr (HAS_MANTISSAS)
                if (starts_group)
                    end_group(scales_of(tile).ratios(slab / GROUP_SLABS - 1), scores);
            if (slab == HALF_SLABS)
                memory.filled[tile % STAGES][1].wait(tile / STAGES);
            // Plain cp.async writes through the generic proxy, as stores do.
            if (starts_half)
                hopper::share_with_products();
            if (starts_half || starts_group)
                hopper::begin_products();
            for_each<SLAB_WIDTH / DEPTH>([&](int step) {
                const int bytes = slab * SLAB_BYTES + step * 2 * DEPTH;
                if (bytes == 0)
                    hopper::multiply<OPERAND, false>(scores, query.at(0), keys.at(0));
                else
                    hopper::multiply<OPERAND>(scores, query.at(bytes), keys.at(bytes));
            });
        }
        hopper::commit_products();
        wait_for_follower(tile);
        hopper::wait_for_products();
        hopper::pin(scores);
        if (HAS_MANTISSAS) // every warp has read the RoPE slab
            hopper::leading_barrier<GROUP>();
    }

    HK_DEVICE void mask(const uint8_t *is_key, hopper::sums &scores) {
        UNROLL
        for (int i = 0; i < hopper::SUMS; i++)
            scores.at[i] = is_key[hopper::column_of(i)] ? scores.at[i] : -FLOAT_INFINITY;
    }

    // Returns the factors for the earlier sums.
    HK_DEVICE head_pair raise_references(unsigned tile, hopper::sums &scores,
                                         hk_softmax (&softmax)[2]) {
        head_pair tops = {{-FLOAT_INFINITY, -FLOAT_INFINITY}};
        for_each<hopper::SUMS / 2>([&](int pair) {
            float *two = &scores.at[2 * pair], &top = softmax[pair % 2].top;
            top = float_max(top, float_max(two[0], two[1]));
            if constexpr (IS_SCALED)
                for_each<2>(
                    [&](int i) { two[i] += of_keys(scales_of(tile).log2_factors(), pair).at[i]; });
            tops.at[pair % 2] =
                IS_SCALED ? float_max(tops.at[pair % 2], float_max(two[0], two[1])) : top;
        });
        head_pair factors = {{1, 1}};
        if (wave_any(outgrows(softmax[0], OPERAND, tops.at[0]) ||
                     outgrows(softmax[1], OPERAND, tops.at[1])))
            for_each<2>([&](int h) {
                factors.at[h] = move_reference(softmax[h], OPERAND, wave_max<4>(tops.at[h]));
            });
        return factors;
    }

    HK_DEVICE bytes16 with_mantissas(unsigned tile, int group, int step, bytes16 weights) {
        if constexpr (HAS_MANTISSAS)
            for_each<4>([&](int i) {
                const uint16_t *two =
                    &scales_of(tile).mantissas[group][hopper::column_of(8 * step + 2 * i)];
                weights.at[i] = multiply_fp16_pairs(weights.at[i], load<uint32_t>(two));
            });
        return weights;
    }

    // Each step's product runs while weights_of(step) makes the next one's weights.
    template <typename Weights>
    HK_DEVICE void accumulate(unsigned tile, int half, head_pair factors,
                              hopper::sums (&sums)[HALF_SLABS], Weights weights_of) {
        constexpr int PARTS = HAS_MANTISSAS ? HALF_SLABS / GROUP_SLABS : 1;
        if (wave_any(factors.at[0] != 1 || factors.at[1] != 1))
            for_each<HALF_SLABS, hopper::SUMS>(
                [&](int slab, int i) { sums[slab].at[i] *= factors.at[i / 2 % 2]; });
        const hopper::operand values(memory.loop.tiles[tile % STAGES].slabs[half * HALF_SLABS]);
        for_each<HALF_SLABS>([&](int slab) { hopper::pin(sums[slab]); });
        bytes16 weights;
        for_each<KEY_STEPS, PARTS>([&](int step, int part) {
            // The follower has registers for three steps' weights, or for one with its mantissas.
            if (half == 1 && (HAS_MANTISSAS ? step + part > 0 : step == 3))
                hopper::wait_for_products<HAS_MANTISSAS ? 0 : 2>();
            if (part == 0)
                weights = weights_of(step);
            const bytes16 own = with_mantissas(tile, half * PARTS + part, step, weights);
            hopper::begin_products();
            for_each<HALF_SLABS / PARTS>([&](int i) {
                const int slab = part * (HALF_SLABS / PARTS) + i;
                hopper::multiply_transposed<OPERAND>(
                    sums[slab], own, values.at(slab * SLAB_BYTES + step * DEPTH * SLAB_ROW_BYTES));
            });
            hopper::commit_products();
        });
        hopper::wait_for_products();
        for_each<HALF_SLABS>([&](int slab) { hopper::pin(sums[slab]); });
    }

    // There is room for one tile's weights, so the follower must be done with the last.
    HK_DEVICE void wait_for_follower(unsigned tile) {
        if (tile > 0)
            memory.freed[(tile - 1) % STAGES][1].wait((tile - 1) / STAGES);
    }

    HK_DEVICE void attend(unsigned tile, bool has_padding, head_pair scale,
                          hk_softmax (&softmax)[2], hopper::sums (&sums)[HALF_SLABS]) {
        hopper::sums scores;
        score(tile, scores);
        for_each<hopper::SUMS>([&](int i) {
            if constexpr (IS_SCALED)
                scores.at[i] *=
                    of_keys(scales_of(tile).factors(), i / 2).at[i % 2] * scale.at[i / 2 % 2];
            else
                scores.at[i] *= scale.at[0];
        });
        if (has_padding)
            mask(memory.is_key[tile % STAGES], scores);
        const head_pair factors = raise_references(tile, scores, softmax);
        memory.factors[thread] = factors;
        accumulate(tile, 0, factors, sums, [&](int step) {
            bytes16 weights;
            for_each<4>([&](int i) {
                const float *pair = &scores.at[8 * step + 2 * i];
                if constexpr (IS_SCALED)
                    weights.at[i] =
                        add_scaled_weights(softmax[i % 2], pair[0], pair[1],
                                           of_keys(scales_of(tile).reciprocals(), 4 * step + i));
                else
                    weights.at[i] = add_weights(softmax[i % 2], DTYPE, pair[0], pair[1]);
            });
            weights_in(tile, step) = weights;
            if (step == KEY_STEPS - 1)
                memory.weighed.arrive();
            return weights;
        });
    }

    HK_DEVICE void lead(hopper::sums (&sums)[HALF_SLABS]) {
        head_pair scale = {{score_scale(p), score_scale(p)}};
        if (OPERAND != DTYPE && tiles > 0)
            for_each<2>([&](int h) { scale.at[h] *= memory.query_factors[hopper::row_of(2 * h)]; });
        const int own_head = hopper::row_of(lane_index() % 2 * 2);
        const float sink = load_sink(p, work.first_head + own_head);
        hk_softmax softmax[2] = {empty_softmax(), empty_softmax()};
        // Missing heads get weights of 0. Their products then draw less power, which is what limits
        // the clock in a long call.
        for_each<2>([&](int h) {
            if (work.first_head + hopper::row_of(2 * h) >= p.heads)
                softmax[h].reference = -softmax[h].reference;
        });
        NO_UNROLL
        for (unsigned tile = 0; tile < tiles; tile++) {
            const int stage = tile % STAGES;
            memory.filled[stage][0].wait(tile / STAGES);
            const uint16_t flags = load<uint16_t>(memory.is_key[stage] + 2 * lane_index());
            if (wave_any(flags != 0)) {
                attend(tile, wave_any(flags != 0x0101), scale, softmax, sums);
            } else {
                memory.filled[stage][1].wait(tile / STAGES);
                wait_for_follower(tile);
                memory.factors[thread] = {{NO_KEYS}};
                memory.weighed.arrive();
            }
            memory.freed[stage][0].arrive();
        }
        hk_softmax whole = join_lanes<4>(softmax[0]);
        const hk_softmax other = join_lanes<4>(softmax[1]);
        if (lane_index() % 2)
            whole = other;
        if (lane_index() % 4 < 2)
            memory.output_factors[own_head] =
                finish_head(p, work.span, work.first_head + own_head, whole, sink);
    }

    HK_DEVICE void follow(hopper::sums (&sums)[HALF_SLABS]) {
        NO_UNROLL
        for (unsigned tile = 0; tile < tiles; tile++) {
            memory.weighed.wait(tile);
            const head_pair factors = memory.factors[thread];
            if (!wave_any(factors.at[0] == NO_KEYS))
                accumulate(tile, 1, factors, sums,
                           [&](int step) { return weights_in(tile, step); });
            memory.freed[tile % STAGES][1].arrive();
        }
    }

    // Each warp turns its own sums in shared memory, so that rows leave whole.
    HK_DEVICE void write_results(int half, const hopper::sums (&sums)[HALF_SLABS]) {
        hopper::leading_barrier<2 * GROUP>();
        for_each<HALF_SLABS, hopper::SUMS / 2>([&](int slab, int pair) {
            store(&memory.sums[hopper::row_of(2 * pair)]
                              [half * HALF_WIDTH + slab * SLAB_WIDTH + hopper::column_of(2 * pair)],
                  head_pair{{sums[slab].at[2 * pair], sums[slab].at[2 * pair + 1]}});
        });
        wave_barrier();
        NO_UNROLL
        for (int part = 0; part < 4; part++) {
            const int head = thread / WAVE_SIZE * 16 + part / 2 * 8;
            const int column = half * HALF_WIDTH + (part % 2 * WAVE_SIZE + lane_index()) * 4;
            store_staged<8>(p, DTYPE, work.span, work.first_head + head, column, &memory.sums[head],
                            &memory.output_factors[head]);
        }
    }

    HK_DEVICE void load_query() {
        if (tiles > 0)
            stage_query<2 * GROUP, HEADS, WIDTH>(p, DTYPE, work.span.row, work.first_head,
                                                 memory.loop.query);
        commit_async_copies();
        wait_for_async_copies<0>();
        if (OPERAND != DTYPE && tiles > 0) {
            hopper::leading_barrier<2 * GROUP>();
            narrow_query<2 * GROUP, HEADS, WIDTH>(memory.loop.query, memory.query_factors);
        }
        hopper::share_with_products();
        hopper::leading_barrier<2 * GROUP>();
    }

    static HK_DEVICE void run(const hk_attention_params &p, int64_t first_block) {
        gather::warm();
        const block_work work = work_of(p, begin_block<BEFORE_WAIT>(p, first_block), HEADS);
        if (work.span.row < 0)
            return;
        hopper_loop self(p, work);
        if (thread_index() == 0) {
            // A loader's thread arrives for its own stores, and again for its copies.
            constexpr int FILLS = (gather::IS_ASYNC ? 2 : 1) * LOADERS * GROUP;
            for_each<STAGES, 2>([&](int stage, int half) {
                self.memory.filled[stage][half].expect(FILLS);
                self.memory.freed[stage][half].expect(GROUP);
            });
            self.memory.weighed.expect(GROUP);
        }
        block_barrier();
        const int group = hopper::group_index();
        if (group == 0) {
            hopper::trade_registers<REGISTERS, LEADER_REGISTERS>();
            self.load_query();
            hopper::sums sums[HALF_SLABS] = {};
            self.lead(sums);
            self.write_results(0, sums);
        } else if (group == 1) {
            hopper::trade_registers<REGISTERS, FOLLOWER_REGISTERS>();
            self.load_query();
            hopper::sums sums[HALF_SLABS] = {};
            self.follow(sums);
            self.write_results(1, sums);
        } else {
            hopper::trade_registers<REGISTERS, LOADER_REGISTERS>();
            if (gather::IS_ASYNC || p.lists[0].cache.is_aligned)
                self.template load_tiles<true>();
            else
                self.template load_tiles<false>();
        }
    }
};

} // namespace hipkv

#endif
