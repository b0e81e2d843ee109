// The demo's stand-in for a model. Its outputs depend on a token's request and position alone, and
// those are read on the device: so a graph can hold it, and a check can ask for any token again.
#include "probes/model.h"

#include <hipkv/indexer.h>

#include "device/entry.h"
#include "device/formats/16bit.h"
#include "probes/random.h"

namespace hipkv {

static_assert(HK_MODEL_RUN == PIECE_WIDTH);

// Weights are positive. Every query leans towards element 0, in which the planted token's key and
// gate stand out.
HK_DEVICE float indexer_value(float normal, int column, int position) {
    const int part = column / HIPKV_INDEXER_DIM;
    const float first = part >= HK_INDEXER_FIRST_HEAD     ? 1
                        : position == HK_PLANTED_POSITION ? 64
                                                          : normal;
    return either(part == HK_INDEXER_WEIGHTS, __builtin_fabsf(normal),
                  either(column % HIPKV_INDEXER_DIM == 0, first, normal));
}

HK_DEVICE float projection_value(float normal, int column, int position) {
    const bool is_planted = position == HK_PLANTED_POSITION && column >= HK_FIRST_KEY_PROJECTION &&
                            column % HIPKV_INDEXER_DIM == 0;
    return is_planted ? 64 : normal;
}

__global__ void HK_LAUNCH_BOUNDS(HK_MODEL_THREADS, 1)
    model(HK_KERNEL_ARGUMENT hk_model_params p, int64_t first_block) {
    const int64_t block = begin_block(p, first_block), row = block / p.row_blocks;
    const int column =
        ((int)(block % p.row_blocks) * HK_MODEL_THREADS + thread_index()) * PIECE_WIDTH;
    const int position = p.positions[row];
    const uint64_t seed = random_at(random_at(p.output, p.requests[row]), position);
    if (column == 0 && p.completed)
        p.completed[row] = (position + 1) % p.compression ? -1 : position / p.compression;
    if (column >= p.columns)
        return;
    piece values;
    UNROLL
    for (int i = 0; i < PIECE_WIDTH; i++) {
        const float normal = normal_of((uint32_t)(random_at(seed, (column + i) / 2) >> i % 2 * 32));
        values.at[i] =
            either(p.output == HK_FOR_INDEXER, indexer_value(normal, column + i, position),
                   either(p.output == HK_FOR_COMPRESSORS,
                          projection_value(normal, column + i, position), normal));
    }
    const int64_t index = row * p.columns + column;
    if (p.dtype == HIPKV_FP32)
        store(static_cast<float *>(p.out) + index, values);
    else
        store(static_cast<uint16_t *>(p.out) + index, encode_16bit(p.dtype, values));
}

} // namespace hipkv

hk_kernel hk_model_kernel = HK_KERNEL("model", HK_MODEL_THREADS, 0, hipkv::model);
