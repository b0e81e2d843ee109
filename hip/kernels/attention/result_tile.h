// A split's result leaves through shared memory, so that each row is stored whole. There the blocks
// of a cluster also join theirs, each for every so-manyth row.
#ifndef HK_KERNELS_ATTENTION_RESULT_TILE_H
#define HK_KERNELS_ATTENTION_RESULT_TILE_H

#include "kernels/attention/epilogue.h"

namespace hipkv {

// It holds ROWS rows of the query tile, from first_row on. The loop fills `o`, one thread of each
// row calls finish_row, and then all of the block's threads call store_rows.
template <int ROWS, int WIDTH, int PADDING>
struct result_tile {
    float o[ROWS][WIDTH + PADDING];

    HK_DEVICE void finish_row(const hk_attention_params &params, const kv_split &split,
                              int tile_row, const hk_softmax &softmax, float sink) {
        const int row = tile_row % ROWS;
        if (log2_cluster_of(params.schedule)) {
            softmaxes[row] = softmax;
            sinks[row] = sink;
        } else {
            aim_row(params, split, tile_row, softmax, sink);
        }
    }

    template <int THREADS>
    HK_DEVICE void store_rows(const hk_attention_params &params, hipkv_dtype dtype,
                              const kv_split &split, int first_row) {
        if (log2_cluster_of(params.schedule)) {
            cluster_barrier();
            join_softmaxes<THREADS>(params, split, first_row);
            block_barrier();
            join_rows<THREADS>(params, dtype, split.partial < 0);
            relaxed_cluster_barrier();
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

    row_target targets[ROWS];
    hk_softmax softmaxes[ROWS];
    float weights[ROWS][HK_MAX_CLUSTER];
    float sinks[ROWS];

    HK_DEVICE void aim_row(const hk_attention_params &params, const kv_split &split, int tile_row,
                           const hk_softmax &softmax, float sink) {
        const query_row row = query_row_of(params, split, tile_row);
        targets[tile_row % ROWS] = target_of(params, row, softmax, sink);
        store_softmax(params, row, softmax);
    }

    // Each block counts the cluster's from itself on.
    static HK_DEVICE int rank_of(const hk_attention_params &params, int index) {
        return (int)(block_index_in_launch() + index) & ((1 << params.schedule.log2_cluster) - 1);
    }

    // Eight lanes have a row, one for each block. In a smaller cluster they repeat.
    template <int THREADS>
    HK_DEVICE void join_softmaxes(const hk_attention_params &params, const kv_split &split,
                                  int first_row) {
        static_assert(ROWS / 2 * HK_MAX_CLUSTER <= THREADS);
        const int log2_blocks = params.schedule.log2_cluster,
                  lane = thread_index() % HK_MAX_CLUSTER;
        const int own_row =
            (thread_index() / HK_MAX_CLUSTER << log2_blocks) + cluster_rank(params.schedule);
        if (!wave_any(own_row < ROWS))
            return;
        const int row = lesser(own_row, ROWS - 1);
        const auto part =
            bits_as<hk_softmax>(load_from_cluster(&softmaxes[row], rank_of(params, lane)));
        const float row_max = wave_max<HK_MAX_CLUSTER>(part.row_max);
        const float weight = fast_exp2(part.row_max - row_max),
                    share = lane >> log2_blocks ? 0 : weight;
        const hk_softmax whole = join_lanes<HK_MAX_CLUSTER>(
            {row_max, share * part.row_sum, share * part.exact_sum, part.max_score});
        if (own_row < ROWS)
            weights[row][lane] = weight;
        if (own_row < ROWS && lane == 0)
            aim_row(params, split, first_row + row, whole, sinks[row]);
    }

    // A lane has eight loads in flight, so the larger the cluster, the more waves share a row.
    template <int THREADS>
    HK_DEVICE void join_rows(const hk_attention_params &params, hipkv_dtype dtype, bool is_whole) {
        const int log2_blocks = params.schedule.log2_cluster, quads = HK_MAX_CLUSTER >> log2_blocks;
        NO_UNROLL
        for (int part = wave_index(); part < ROWS / 2; part += THREADS / WAVE_SIZE) {
            const int in_order = 2 * part >> log2_blocks,
                      row = (in_order << log2_blocks) + cluster_rank(params.schedule);
            const int first_quad = (part - (in_order << log2_blocks) / 2) * quads;
            const int column = first_quad * STEP + 4 * lane_index();
            const row_target target = targets[row];
            if (!target.to || first_quad >= QUADS)
                continue;
            quad held[HK_MAX_CLUSTER];
            for_each<HK_MAX_CLUSTER>([&](int i) {
                const float *at = &o[row][(column + (i >> log2_blocks) * STEP) % WIDTH];
                held[i] = i % 2 == 0 && rank_of(params, i) == rank_of(params, 0)
                              ? load<quad>(at)
                              : bits_as<quad>(load_from_cluster(at, rank_of(params, i)));
            });
            quad sums[HK_MAX_CLUSTER / 2];
            for_each<HK_MAX_CLUSTER / 2, 4>([&](int i, int c) {
                sums[i].at[c] = fused_multiply_add(held[2 * i].at[c], weights[row][2 * i],
                                                   held[2 * i + 1].at[c] * weights[row][2 * i + 1]);
            });
            for_each<HK_LOG2_MAX_CLUSTER - 1>([&](int level) {
                if (level + 1 < log2_blocks)
                    for_each<2, 4>([&](int i, int c) {
                        sums[i].at[c] = sums[2 * i].at[c] + sums[2 * i + 1].at[c];
                    });
            });
            store_o<STEP>(params, dtype, is_whole, target, column, sums, lesser(quads, QUADS));
        }
    }
};

} // namespace hipkv

#endif
