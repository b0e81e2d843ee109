// A split's result leaves through shared memory, so that each row is stored whole. There the blocks
// of a cluster also join theirs, each for its part of the rows.
#ifndef HK_KERNELS_ATTENTION_RESULT_TILE_H
#define HK_KERNELS_ATTENTION_RESULT_TILE_H

#include "kernels/attention/epilogue.h"

namespace hipkv {

// Where blocks share a unit, a cluster's may all land on a few while others stay idle.
constexpr bool can_cluster(uint32_t targets, int blocks_per_unit) {
    return targets && (hk_traits_of(targets).features & HK_CLUSTERS) && blocks_per_unit == 1;
}

// It holds ROWS rows of the query tile, from first_row on. The loop fills `o`, one thread of each
// row calls finish_row, and then all of the block's threads call store_rows.
template <int ROWS, int WIDTH, int PADDING, bool CAN_CLUSTER = false>
struct result_tile {
    float o[ROWS][WIDTH + PADDING];

    HK_DEVICE void finish_row(const hk_attention_params &params, const kv_split &split,
                              int tile_row, const hk_softmax &softmax, float sink) {
        const int row = tile_row % ROWS;
        if (CAN_CLUSTER && split.log2_cluster) {
            softmaxes[row] = softmax;
            sinks[row] = sink;
        } else {
            aim_row(params, split, tile_row, softmax, sink);
        }
    }

    template <int THREADS>
    HK_DEVICE void store_rows(const hk_attention_params &params, hipkv_dtype dtype,
                              const kv_split &split, int first_row) {
        if (__builtin_expect(params.has_angles, 0)) {
            block_barrier();
            NO_UNROLL
            for (int row = wave_index() * RUN_ROWS; row < ROWS;
                 row += THREADS / WAVE_SIZE * RUN_ROWS)
                undo_rotation_of_run<WIDTH>(
                    params.angles, position_of_row(params, split, first_row + row), o + row);
        }
        if constexpr (CAN_CLUSTER)
            if (split.log2_cluster) {
                cluster_barrier_for_own_stores();
                join_softmaxes<THREADS>(params, split, first_row);
                send_rows<THREADS>(split.log2_cluster);
                cluster_barrier();
                join_rows<THREADS>(params, dtype, split);
                // Without this, ptxas takes the waves of the next split for divergent.
                block_barrier();
                return;
            }
        block_barrier();
        NO_UNROLL
        for (int row = wave_index(); row < ROWS; row += THREADS / WAVE_SIZE) {
            quad held[QUADS];
            for_each<QUADS>(
                [&](int i) { held[i] = load<quad>(&o[row][4 * lane_index() + i * STEP]); });
            if (const row_target target = targets[row]; target.to)
                store_o<STEP>(params, dtype, split.partial < 0, target, 4 * lane_index(), held);
        }
    }

  private:
    static constexpr int STEP = 4 * WAVE_SIZE, QUADS = WIDTH / STEP;
    static constexpr int JOINED_ROWS = CAN_CLUSTER ? ROWS : 1;

    row_target targets[ROWS];
    hk_softmax softmaxes[JOINED_ROWS];
    float weights[JOINED_ROWS][HK_MAX_CLUSTER];
    float sinks[JOINED_ROWS];
    // This block's rows as each of the others has them. Blocks pass each other fewer bytes a cycle
    // than they store to memory, so these are narrow.
    bytes8 received[JOINED_ROWS - JOINED_ROWS / HK_MAX_CLUSTER][CAN_CLUSTER ? WIDTH / 4 : 1];

    HK_DEVICE void aim_row(const hk_attention_params &params, const kv_split &split, int tile_row,
                           const hk_softmax &softmax, float sink) {
        const query_row row = query_row_of(params, split, tile_row);
        targets[tile_row % ROWS] = target_of(params, row, softmax, sink);
        store_softmax(params, row, softmax);
    }

    // Each block counts the cluster's from itself on.
    static HK_DEVICE int rank_of(int log2_blocks, int index) {
        return (int)(block_index_in_launch() + index) & ((1 << log2_blocks) - 1);
    }

    // Eight lanes have a row, one for each block. In a smaller cluster they repeat.
    template <int THREADS>
    HK_DEVICE void join_softmaxes(const hk_attention_params &params, const kv_split &split,
                                  int first_row) {
        static_assert(ROWS / 2 * HK_MAX_CLUSTER <= THREADS);
        const int log2_blocks = split.log2_cluster, rows = ROWS >> log2_blocks;
        const int lane = thread_index() % HK_MAX_CLUSTER, own = thread_index() / HK_MAX_CLUSTER;
        if (!wave_any(own < rows))
            return;
        const int row = cluster_rank(log2_blocks) * rows + lesser(own, rows - 1);
        const auto part =
            bits_as<hk_softmax>(load_from_cluster(&softmaxes[row], rank_of(log2_blocks, lane)));
        const float row_max = wave_max<HK_MAX_CLUSTER>(part.row_max);
        const float weight = fast_exp2(part.row_max - row_max),
                    share = lane >> log2_blocks ? 0 : weight;
        const hk_softmax whole = join_lanes<HK_MAX_CLUSTER>(
            {row_max, share * part.row_sum, share * part.exact_sum, part.max_score});
        if (own < rows)
            weights[row][lane] = weight;
        if (own < rows && lane == 0)
            aim_row(params, split, first_row + row, whole, sinks[row]);
    }

    // The last waves begin, since the first have the softmaxes.
    template <int THREADS>
    HK_DEVICE void send_rows(int log2_blocks) {
        constexpr int WAVES = THREADS / WAVE_SIZE;
        const int rows = ROWS >> log2_blocks, first = cluster_rank(log2_blocks) * rows;
        NO_UNROLL
        for (int later = rows + WAVES - 1 - wave_index(); later < ROWS; later += WAVES) {
            const int distance = (unsigned)(later << log2_blocks) / ROWS;
            const bytes8 *to = received[ROWS + later - (2 * distance + 1) * rows] + lane_index();
            const float *from = o[(unsigned)(first + later) % ROWS] + 4 * lane_index();
            quad held[QUADS];
            for_each<QUADS>([&](int i) { held[i] = load<quad>(from + i * STEP); });
            for_each<QUADS>([&](int i) {
                store_to_cluster(to + i * WAVE_SIZE, rank_of(log2_blocks, distance),
                                 narrow_columns(held[i]));
            });
        }
    }

    template <int THREADS>
    HK_DEVICE void join_rows(const hk_attention_params &params, hipkv_dtype dtype,
                             const kv_split &split) {
        constexpr int AT_ONCE = ROWS < 64 ? 1 : QUADS, PARTS = QUADS / AT_ONCE;
        const int rows = ROWS >> split.log2_cluster,
                  first = cluster_rank(split.log2_cluster) * rows;
        NO_UNROLL
        for (int part = wave_index(); part < rows * PARTS; part += THREADS / WAVE_SIZE) {
            const int own = (unsigned)part / PARTS, row = first + own;
            const int first_quad = (unsigned)part % PARTS * AT_ONCE * WAVE_SIZE + lane_index();
            const row_target target = targets[row];
            quad sums[AT_ONCE];
            for_each<AT_ONCE>([&](int i) {
                sums[i] = load<quad>(&o[row][4 * first_quad + i * STEP]);
                for (float &sum : sums[i].at)
                    sum *= weights[row][0];
            });
            NO_UNROLL
            for (int other = 1; other * rows < ROWS; other++)
                for_each<AT_ONCE>([&](int i) {
                    const quad theirs = widen_columns(
                        received[(other - 1) * rows + own][first_quad + i * WAVE_SIZE]);
                    for_each<4>([&](int c) {
                        sums[i].at[c] =
                            fused_multiply_add(theirs.at[c], weights[row][other], sums[i].at[c]);
                    });
                });
            if (target.to)
                store_o<STEP>(params, dtype, split.partial < 0, target, 4 * first_quad, sums);
        }
    }
};

} // namespace hipkv

#endif
