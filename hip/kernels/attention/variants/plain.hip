// Attention with no matrix instruction and no tile in shared memory: a fallback for hardware on
// which the others have never run. Each 32 lanes have one head, and take its keys one at a time.
#include "kernels/attention/epilogue.h"
#include "kernels/attention/prologue.h"
#include "kernels/attention/sources/reader.h"
#include "params/attention/kernels.h"

namespace hipkv {

constexpr int PLAIN_LANES = 32, PLAIN_HEADS = 4, PLAIN_THREADS = PLAIN_LANES * PLAIN_HEADS;
constexpr int PLAIN_TILE_KEYS = 32;
// A lane's pieces of a row. The last is past the values, and past the row for most lanes.
constexpr int PLAIN_PIECES = HK_MAX_VALUE_WIDTH / PIECE_WIDTH / PLAIN_LANES + 1;

struct plain_head {
    piece query[PLAIN_PIECES];
    piece acc_o[PLAIN_PIECES - 1];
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
    head.softmax.max_score = float_max(head.softmax.max_score, score);
    // No operand is narrowed here, so the weight needs no rounding and no raise.
    const float factor = update_row_max(head.softmax, HIPKV_FP32, score);
    const float weight = fast_exp2(score - head.softmax.row_max);
    head.softmax.row_sum = head.softmax.exact_sum += weight;
    for_each<PLAIN_PIECES - 1, PIECE_WIDTH>([&](int i, int e) {
        head.acc_o[i].at[e] =
            fused_multiply_add(weight, key[i].at[e], head.acc_o[i].at[e] * factor);
    });
}

HK_DEVICE void attend_plainly(const hk_attention_params &params, const kv_split &split) {
    const hipkv_dtype dtype = params.out.dtype;
    const query_row row = query_row_of(params, split, thread_index() / PLAIN_LANES);
    plain_head state = {{}, {}, empty_softmax()};
    UNROLL
    for (int i = 0; i < PLAIN_PIECES; i++)
        if (row.head < params.heads && plain_column(i) < params.lists[0].cache.width &&
            split.keys.tiles > 0)
            state.query[i] = decode_16bit(dtype, load_q_piece(params, dtype, row, plain_column(i)));

    const float scale = score_scale(params);
    key_reader<PLAIN_TILE_KEYS> source(params, split);
    for (int tile = 0; tile < source.tiles(); tile++)
        for (int key = 0; key < PLAIN_TILE_KEYS; key++)
            if (const key_slot found = source.find(tile, key); sees(found.mask, 0))
                attend_to_key(state, source.cache(tile), found.slot, scale);
    source.report_faults();

    if (thread_index() % PLAIN_LANES == 0)
        store_softmax(params, row, state.softmax);
    const row_target target = target_of(params, row, state.softmax, load_sink(params, row.head));
    for_each<PLAIN_PIECES - 1>([&](int i) {
        if (is_turned(params.angles, plain_column(i)))
            undo_rotation(params.angles, params.rows, row.token, plain_column(i), state.acc_o[i]);
        if (target.to && plain_column(i) < params.value_width)
            store_o<4>(params, dtype, row.partial < 0, target, plain_column(i),
                       bits_as<packet<quad, 2>>(state.acc_o[i]).at);
    });
}

__global__ void HK_LAUNCH_BOUNDS(PLAIN_THREADS, 1)
    sparse_mla_plain(HK_KERNEL_ARGUMENT hk_attention_params params, int64_t first_block) {
    const scheduler<PLAIN_THREADS> schedule(params, first_block,
                                            shared_memory<share_memory<PLAIN_THREADS>>());
    wait_for_previous_kernel();
    schedule.for_each_split(PLAIN_HEADS, [](const hk_attention_params &all, const kv_split &split) {
        attend_plainly(all, split);
    });
}

} // namespace hipkv

// It decodes whatever load_cache_piece does.
hk_attention_kernel hk_sparse_mla_plain[] = {
    {HK_KERNEL("sparse_mla_plain", hipkv::PLAIN_THREADS,
               sizeof(hipkv::share_memory<hipkv::PLAIN_THREADS>), hipkv::sparse_mla_plain),
     {HK_EVERY_TARGET, HK_STORED_ANYHOW, 0, HIPKV_DTYPE_NONE, 0},
     {.tile_rows = hipkv::PLAIN_HEADS,
      .tile_keys = hipkv::PLAIN_TILE_KEYS,
      .blocks_per_unit = 4,
      .key_ns = 500,
      .start_ns = 0,
      .can_cluster = false}},
    {}};
