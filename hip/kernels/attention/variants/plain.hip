// Attention with no matrix instruction and no shared memory: a fallback for hardware on which the
// others have never run. Each 32 lanes have one head, and take its keys one at a time.
#include "device/entry.h"
#include "kernels/attention/epilogue.h"
#include "kernels/attention/prologue.h"
#include "kernels/attention/split_kv.h"
#include "params/attention/kernels.h"

namespace hipkv {

constexpr int PLAIN_LANES = 32, PLAIN_HEADS = 4, PLAIN_THREADS = PLAIN_LANES * PLAIN_HEADS;
constexpr int PLAIN_TILE_KEYS = 32;
// A lane's pieces of a row. The last is past the values, and past the row for most lanes.
constexpr int PLAIN_PIECES = HK_VALUE_WIDTH / PIECE_WIDTH / PLAIN_LANES + 1;

struct plain_head {
    piece query[PLAIN_PIECES];
    piece sums[PLAIN_PIECES - 1];
    hk_softmax softmax;
};

HK_DEVICE int plain_column(int i) {
    return (i * PLAIN_LANES + thread_index() % PLAIN_LANES) * PIECE_WIDTH;
}

HK_DEVICE void attend_to_key(plain_head &head, const hk_cache_view &cache, int32_t slot,
                             float scale) {
    piece key[PLAIN_PIECES] = {};
    UNROLL
    for (int i = 0; i < PLAIN_PIECES; i++)
        if (plain_column(i) < cache.width)
            key[i] = load_cache_piece(cache, slot, plain_column(i));
    float product = 0;
    for_each<PLAIN_PIECES, PIECE_WIDTH>([&](int i, int e) {
        product = fused_multiply_add(head.query[i].at[e], key[i].at[e], product);
    });
    const float score = wave_sum<PLAIN_LANES>(product) * scale;
    head.softmax.top = float_max(head.softmax.top, score);
    // No operand is narrowed here, so the weight needs no rounding and no raise.
    const float factor = move_reference(head.softmax, HIPKV_FP32, score);
    const float weight = fast_exp2(score - head.softmax.reference);
    head.softmax.sum = head.softmax.exact_sum += weight;
    for_each<PLAIN_PIECES - 1, PIECE_WIDTH>([&](int i, int e) {
        head.sums[i].at[e] = fused_multiply_add(weight, key[i].at[e], head.sums[i].at[e] * factor);
    });
}

__global__ void HK_LAUNCH_BOUNDS(PLAIN_THREADS, 1)
    sparse_mla_plain(HK_KERNEL_ARGUMENT hk_attention_params p, int64_t first_block) {
    const block_work work = work_of(p, begin_block(p, first_block), PLAIN_HEADS);
    const hk_span &span = work.span;
    if (span.row < 0)
        return;
    const hipkv_dtype dtype = p.out.dtype;
    const int head = work.first_head + thread_index() / PLAIN_LANES;
    plain_head state = {{}, {}, empty_softmax()};
    UNROLL
    for (int i = 0; i < PLAIN_PIECES; i++)
        if (head < p.heads && plain_column(i) < p.lists[0].cache.width && work.keys.tiles > 0)
            state.query[i] =
                decode_16bit(dtype, load_query_piece(p, dtype, span.row, head, plain_column(i)));

    const float scale = score_scale(p);
    for (int index = span.first_tile; index < span.end_tile; index++) {
        const tile_source source = source_of(p, work.keys, index, PLAIN_TILE_KEYS);
        const uint32_t end =
            lesser<uint32_t>(source.first_position + PLAIN_TILE_KEYS, source.range.length);
        for (uint32_t position = source.first_position; position < end; position++) {
            const int32_t slot = checked_index(
                load_index(source.list.slots, span.row, source.range.start + position),
                source.list.cache.num_slots, p.rows, HIPKV_FAULT_SLOT, span.row, position);
            if (slot >= 0)
                attend_to_key(state, source.list.cache, slot, scale);
        }
    }

    const float sink = load_sink(p, head);
    if (thread_index() % PLAIN_LANES == 0)
        finish_head(p, span, head, state.softmax, sink);
    UNROLL
    for (int i = 0; i < PLAIN_PIECES - 1; i++)
        store_sums(p, dtype, span, head, plain_column(i), state.sums[i],
                   output_factor(state.softmax, sink));
}

} // namespace hipkv

#define PLAIN_KERNEL(...)                                                                          \
    {HK_KERNEL("sparse_mla_plain", hipkv::PLAIN_THREADS, 0, hipkv::sparse_mla_plain),              \
     hipkv::PLAIN_TILE_KEYS, 4, 500}

hk_attention_variant hk_sparse_mla_plain[] = {
    {HK_EVERY_TARGET, hipkv::PLAIN_HEADS, HK_ATTENTION_KERNELS(PLAIN_KERNEL, any)}, {}};
