#include <math.h>

#include "reference/convert.h"
#include "reference/selection.h"

enum { MOST_WIDTH = 512, MOST_TOKENS = 2 * HIPKV_MAX_KPOOL_SIZE };

typedef struct token {
    int64_t position; /* -1 for padding */
    int64_t request, state_slot;
} token;

static token token_of(const hipkv_compress_args *args, const hipkv_launch *launch, int64_t row) {
    const int64_t *states = args->value_states.shape;
    token own = {get_index(&args->positions, row, 0),
                 args->requests.data ? get_index(&args->requests, row, 0) : row,
                 args->state_slots.data ? get_index(&args->state_slots, row, 0) : 0};
    if (!is_in_range(own.state_slot, args->gates.data ? states[0] * states[1] : INT32_MAX, launch,
                     HIPKV_FAULT_SLOT, row, 0) ||
        !is_in_range(own.position, INT32_MAX, launch, HIPKV_FAULT_POSITION, row, 0) ||
        (args->state_table && !is_in_range(own.request, args->state_table->pages.shape[0], launch,
                                           HIPKV_FAULT_REQUEST, row, 0)))
        own.position = -1;
    return own;
}

/* Of the token of the same request at this position, or -1. */
static int64_t state_slot_at(const hipkv_compress_args *args, const hipkv_launch *launch,
                             int64_t row, token own, int64_t position) {
    const int64_t size = args->value_states.shape[1];
    if (position < 0)
        return -1;
    if (!args->state_table)
        return own.state_slot / size * size + position % size;
    if (position == own.position)
        return own.state_slot;
    const hipkv_block_table table =
        table_of_cache(args->state_table, (int32_t)size, args->value_states.shape[0]);
    return table_slot(&table, own.request, position, launch, row, 0);
}

static void save_state(const hipkv_compress_args *args, int64_t row, token own) {
    const int64_t size = args->value_states.shape[1];
    const int64_t slot = state_slot_at(args, NULL, row, own, own.position);
    for (int64_t d = 0; d < args->values.shape[1]; d++) {
        double gate = get_value(&args->gates, row, d, 0);
        if (args->gate_bias.data)
            gate += get_value(&args->gate_bias, own.position % args->ratio, d, 0);
        set_value(&args->gate_states, slot / size, slot % size, d, gate);
        set_value(&args->value_states, slot / size, slot % size, d,
                  get_value(&args->values, row, d, 0));
    }
}

static void pool_from_state(const hipkv_compress_args *args, const hipkv_launch *launch,
                            int64_t row, token last, int width, float *pooled) {
    const int64_t span = args->ratio * args->values.shape[1] / width;
    const int64_t size = args->value_states.shape[1];
    int64_t slots[MOST_TOKENS];
    for (int64_t i = 0; i < span; i++)
        slots[i] = state_slot_at(args, launch, row, last, last.position + 1 - span + i);
    for (int d = 0; d < width; d++) {
        double gates[MOST_TOKENS], values[MOST_TOKENS];
        int64_t count = 0;
        for (int64_t i = 0; i < span; i++) {
            if (slots[i] < 0)
                continue;
            const int64_t page = slots[i] / size, column = i / args->ratio * width + d;
            gates[count] = get_value(&args->gate_states, page, slots[i] % size, column);
            values[count++] = get_value(&args->value_states, page, slots[i] % size, column);
        }
        pooled[d] = (float)softmax_mean(gates, values, count);
    }
}

static void cache_row_of_group(const hipkv_compress_args *args, const hipkv_launch *launch,
                               int64_t row, int width, float *values) {
    const hipkv_dtype dtype = args->flags & HIPKV_COMPRESS_ROUND_ROTATED ? HIPKV_BF16 : HIPKV_FP32;
    const int64_t slot = written_slot(&args->slots, args->flags, args->reserved_slot,
                                      cache_slots(args->cache), launch, row);
    if (args->rotation && !rotate_group(args->rotation, launch, row, args->ratio, values, width))
        return;
    if (slot < 0)
        return;
    round_values(dtype, values, width);
    if (args->flags & HIPKV_INDEXER_HADAMARD)
        rotate_by_hadamard(values, width, dtype);
    if (width == HIPKV_INDEXER_DIM)
        write_indexer_key(args->cache, args->scale_cache, slot, values, args->scaling);
    else
        write_mla_row(args->cache, slot, values, args->scaling);
}

static void compress_group(const hipkv_compress_args *args, const hipkv_launch *launch, int64_t row,
                           token last) {
    const int width = (int)args->values.shape[1] / (args->flags & HIPKV_COMPRESS_OVERLAP ? 2 : 1);
    float values[MOST_WIDTH] = {0};
    if (args->gates.data)
        pool_from_state(args, launch, row, last, width, values);
    else
        read_values(&args->values, row, 0, values);
    if (args->norm)
        normalize_values(args->norm, values, width);
    if (args->flags & HIPKV_COMPRESS_ROUND_NORMED)
        round_values(HIPKV_BF16, values, width);
    for (int d = 0; d < width && args->out.data; d++)
        set_value(&args->out, row, d, 0, values[d]);
    if (args->cache)
        cache_row_of_group(args, launch, row, width, values);
}

/* Every token goes through the state: pages take them all first, and a ring one at a time. */
REFERENCE(compress) {
    const int64_t rows = count_live(args->live_count, args->positions.shape[0]);
    for (int64_t row = 0; row < rows && args->state_table; row++) {
        const token own = token_of(args, launch, row);
        if (own.position >= 0)
            save_state(args, row, own);
    }
    for (int64_t row = 0; row < rows; row++) {
        const token own = token_of(args, launch, row);
        if (own.position >= 0 && args->gates.data && !args->state_table)
            save_state(args, row, own);
        if (own.position >= 0 && (own.position + 1) % args->ratio == 0)
            compress_group(args, launch, row, own);
    }
}
