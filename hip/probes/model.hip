// The demo's stand-in for a model. Its outputs depend on a token's request and position alone, and
// those are read on the device: so a graph can hold it, and a check can ask for any token again.
#include "probes/model.h"

#include "device/entry.h"
#include "device/numbers.h"
#include "probes/random.h"

namespace hipkv {

static_assert(HK_MODEL_RUN == PIECE_WIDTH);

struct model_thread {
    int64_t row;
    int index; // within the row
    int position;
    uint64_t seed;
};

HK_DEVICE model_thread begin_token(const hk_model_params &p, int64_t first_block) {
    const int64_t block = begin_block(first_block), row = block / p.row_blocks;
    return {row, (int)(block % p.row_blocks) * HK_MODEL_THREADS + thread_index(), p.positions[row],
            random_at(random_at(0, p.requests[row]), p.positions[row])};
}

__global__ void HK_LAUNCH_BOUNDS(HK_MODEL_THREADS, 1)
    model_activations(HK_KERNEL_ARGUMENT hk_model_params p, int64_t first_block) {
    const model_thread mine = begin_token(p, first_block);
    if (mine.index == 0 && p.completed)
        p.completed[mine.row] =
            (mine.position + 1) % p.compression ? -1 : mine.position / p.compression;
    const int column = mine.index * PIECE_WIDTH;
    if (column >= p.columns)
        return;
    piece values;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++)
        values.at[i] = normal_of((uint32_t)(random_at(mine.seed, (column + i) / 2) >> i % 2 * 32));
    store(static_cast<uint16_t *>(p.out) + mine.row * p.columns + column,
          encode_wide(p.dtype, values));
}

__global__ void HK_LAUNCH_BOUNDS(HK_MODEL_THREADS, 1)
    model_choices(HK_KERNEL_ARGUMENT hk_model_params p, int64_t first_block) {
    const model_thread mine = begin_token(p, first_block);
    const int keys = (mine.position + 1) / p.compression;
    if (mine.index < p.columns)
        static_cast<int32_t *>(p.out)[mine.row * p.columns + mine.index] =
            mine.index < keys ? (int32_t)permuted(mine.seed, mine.index, keys) : -1;
}

} // namespace hipkv

hk_kernel hk_model_activations_kernel =
    HK_KERNEL("model_activations", HK_MODEL_THREADS, 0, hipkv::model_activations);
hk_kernel hk_model_choices_kernel =
    HK_KERNEL("model_choices", HK_MODEL_THREADS, 0, hipkv::model_choices);
