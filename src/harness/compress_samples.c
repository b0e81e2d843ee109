#include "harness/compress_samples.h"

#include "harness/indexer_samples.h"
#include "reference/block_table.h"

enum { MLA_WIDTH = 512, ROPE_DIM = 64, CACHE_PAGE_SIZE = 16 };

static int64_t groups_of(const compress_shape *shape) {
    return shape->most_tokens / shape->ratio + 1;
}

static hipkv_cache new_cache(const compress_shape *shape) {
    const int64_t pages = COMPRESS_REQUESTS * groups_of(shape) / CACHE_PAGE_SIZE + 1;
    if (shape->format == HIPKV_FORMAT_INDEXER || shape->format == HIPKV_FORMAT_INDEXER_SHUFFLED)
        return new_indexer_cache(shape->format, shape->cache_dtype, CACHE_PAGE_SIZE, pages);
    const bool has_scale =
        shape->format == HIPKV_FORMAT_PLAIN && hipkv_dtype_size(shape->cache_dtype) == 1;
    hipkv_cache cache = describe_cache(shape->format, shape->cache_dtype, CACHE_PAGE_SIZE, pages);
    cache.nope_dim = MLA_WIDTH - cache.rope_dim;
    cache.scale = has_scale ? new_scale(0.3F) : NULL;
    allocate_cache(&cache, shape->layout == LAYOUT_MISALIGNED);
    return cache;
}

static int64_t columns_of(const compress_sample *sample) {
    return sample->norm.weight.shape[0] * (sample->shape.flags & HIPKV_COMPRESS_OVERLAP ? 2 : 1);
}

static void make_state(compress_sample *sample) {
    const compress_shape *shape = &sample->shape;
    hipkv_compress_args *args = &sample->args;
    const int64_t columns = columns_of(sample);
    int64_t pages = COMPRESS_REQUESTS;
    if (shape->state == STATE_IN_PAGES) {
        const int64_t each = shape->most_tokens / shape->page_size + 1;
        sample->state_table = new_shuffled_table(shape->page_size, COMPRESS_REQUESTS, each);
        args->state_table = &sample->state_table;
        pages *= each;
    }
    args->value_states = NEW_TENSOR(HIPKV_FP32, shape->layout, pages, shape->page_size, columns);
    args->gate_states = NEW_TENSOR(HIPKV_FP32, shape->layout, pages, shape->page_size, columns);
    /* The bias outweighs any difference of gates. */
    args->gate_bias = NEW_TENSOR(HIPKV_FP32, shape->layout, shape->ratio, columns);
    for (int64_t i = 0; i < shape->ratio * columns; i++)
        set_value(&args->gate_bias, i / columns, i % columns, 0, random_below(3) ? 0 : -0x1p17);
}

void make_compress_sample(compress_sample *sample, compress_shape shape) {
    *sample = (compress_sample){.shape = shape, .cache = new_cache(&shape)};
    const int64_t width = sample->cache.nope_dim + sample->cache.rope_dim;
    sample->norm =
        HIPKV_MAKE(hipkv_norm, .kind = HIPKV_NORM_RMS, .epsilon = 0.01,
                   .weight = fill_normal(NEW_TENSOR(HIPKV_BF16, shape.layout, width), 1));
    sample->rotation =
        HIPKV_MAKE(hipkv_rotation, .pairing = HIPKV_PAIRING_ADJACENT, .turns_last = 1,
                   .cos_sin = fill_normal(
                       NEW_TENSOR(HIPKV_FP32, shape.layout, shape.most_tokens, ROPE_DIM), 1));
    sample->args =
        HIPKV_MAKE(hipkv_compress_args, .flags = shape.flags, .ratio = shape.ratio,
                   .cache = &sample->cache, .norm = &sample->norm, .rotation = &sample->rotation);
    if (shape.state != NO_STATE)
        make_state(sample);
}

/* Each pair of tokens has a rank of its own among any 128 pairs in a row. */
static double gate_of(int64_t position, int64_t column) {
    const int64_t shared = column % HIPKV_INDEXER_DIM; /* by both halves of an overlap */
    const int64_t rank = (position / 2 * (2 * shared + 1) + shared) % 128;
    return 768 * (double)(rank - 64);
}

static void set_token(compress_sample *sample, int64_t row, int64_t request, int64_t position) {
    const compress_shape *shape = &sample->shape;
    const hipkv_compress_args *args = &sample->args;
    set_index(&args->positions, row, 0, position);
    set_index(&args->slots, row, 0, request * groups_of(shape) + position / shape->ratio);
    if (shape->state == STATE_IN_PAGES) {
        set_index(&args->requests, row, 0, request);
        set_index(&args->state_slots, row, 0,
                  table_slot(&sample->state_table, request, position, NULL, 0, 0));
    } else {
        set_index(&args->state_slots, row, 0,
                  request * shape->page_size + position % shape->page_size);
    }
    for (int64_t column = 0; column < args->gates.shape[1]; column++)
        set_value(&args->gates, row, column, 0, gate_of(position, column));
}

const hipkv_compress_args *next_compress_step(compress_sample *sample,
                                              const int64_t counts[COMPRESS_REQUESTS]) {
    const compress_shape *shape = &sample->shape;
    const tensor_layout layout = shape->layout;
    hipkv_compress_args *args = &sample->args;
    int64_t rows = 1, row = 0;
    for (int request = 0; request < COMPRESS_REQUESTS; request++)
        rows += counts[request];
    args->values = fill_whole(NEW_TENSOR(shape->dtype, layout, rows, columns_of(sample)), 3);
    if (shape->state != NO_STATE)
        args->gates = NEW_TENSOR(shape->dtype, layout, rows, columns_of(sample));
    if (shape->state == STATE_IN_PAGES)
        args->requests = NEW_TENSOR(HIPKV_INT32, layout, rows);
    args->positions = sample->rotation.positions = NEW_TENSOR(HIPKV_INT64, layout, rows);
    args->slots = NEW_TENSOR(HIPKV_INT64, layout, rows);
    args->state_slots = NEW_TENSOR(layout % 2 ? HIPKV_INT32 : HIPKV_INT64, layout, rows);
    args->out = NEW_TENSOR(shape->dtype, layout, rows, sample->norm.weight.shape[0]);
    for (int request = 0; request < COMPRESS_REQUESTS; request++)
        for (int64_t i = 0; i < counts[request]; i++)
            set_token(sample, row++, request, sample->lengths[request]++);
    set_index(&args->state_slots, row, 0, -1);
    return args;
}
