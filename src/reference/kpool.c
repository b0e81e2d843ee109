#include <math.h>
#include <string.h>

#include "reference/convert.h"
#include "reference/selection.h"

enum { DIM = HIPKV_INDEXER_DIM };

int64_t token_end(const hipkv_tensor *ends, const hipkv_tensor *positions, int64_t rows,
                  int64_t rows_per_request, int64_t row) {
    const hipkv_tensor *given = positions->data ? positions : ends;
    const int64_t sharing = given->shape[0] == rows ? 1 : rows_per_request;
    const int64_t value = get_index(given, row / sharing, 0);
    return causal_end(value + (given == positions && value < INT32_MAX), sharing, row);
}

int64_t expanded_count(int64_t k, int64_t pool_size, int64_t length) {
    return length / pool_size < k ? length : k * pool_size + length % pool_size;
}

int64_t expanded_token(int64_t pool, int64_t k, int64_t pool_size, int64_t length, int64_t column) {
    const int64_t from_end = expanded_count(k, pool_size, length) - column;
    if (from_end <= length % pool_size)
        return from_end > 0 ? length - from_end : -1;
    return pool >= 0 && pool < length / pool_size ? pool * pool_size + column % pool_size : -1;
}

REFERENCE(kpool_expand) {
    const int64_t rows = args->pools.shape[0], k = args->pools.shape[1], size = args->pool_size;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t length =
            row < count_live(args->live_count, rows)
                ? token_end(&args->ends, &args->positions, rows, args->rows_per_request, row)
                : 0;
        for (int64_t column = 0; column < args->tokens.shape[1]; column++) {
            const int64_t rank = column / size;
            const int64_t pool =
                rank < k && rank < length / size ? get_index(&args->pools, row, rank) : -1;
            if (pool >= length / size)
                note_fault(launch, HIPKV_FAULT_POSITION, row, column);
            set_index(&args->tokens, row, column, expanded_token(pool, k, size, length, column));
        }
        if (args->lengths.data)
            set_index(&args->lengths, row, 0, expanded_count(k, size, length));
    }
}

double softmax_mean(const double *gates, const double *values, int64_t count) {
    double greatest = -INFINITY, total = 0, sum = 0;
    for (int64_t i = 0; i < count; i++)
        greatest = fmax(greatest, gates[i]);
    for (int64_t i = 0; i < count; i++) {
        total += exp(gates[i] - greatest);
        sum += exp(gates[i] - greatest) * values[i];
    }
    return sum / total;
}

/* The ring holds the whole pool that ends at this position. */
static void pool_from_ring(const hipkv_kpool_set_args *args, int64_t state, int64_t position,
                           float *pooled) {
    const int64_t size = args->gate_bias.shape[0];
    for (int d = 0; d < DIM; d++) {
        double gates[HIPKV_MAX_KPOOL_SIZE], keys[HIPKV_MAX_KPOOL_SIZE];
        for (int64_t i = 0; i < size; i++) {
            const int64_t entry = (position + 1 - size + i) % args->key_rings.shape[1];
            keys[i] = get_value(&args->key_rings, state, entry, d);
            gates[i] = get_value(&args->gate_rings, state, entry, d) +
                       get_value(&args->gate_bias, i, d, 0);
        }
        pooled[d] = (float)round_number(args->keys.dtype, softmax_mean(gates, keys, size));
    }
}

/* The row's ring, or -1 for padding. */
static int64_t state_of(const hipkv_kpool_set_args *args, const hipkv_launch *launch, int64_t row,
                        int64_t request, int64_t position) {
    if (!is_in_range(request, args->table->pages.shape[0], launch, HIPKV_FAULT_REQUEST, row, 0) ||
        (args->states.data &&
         !is_in_range(request, args->states.shape[0], launch, HIPKV_FAULT_REQUEST, row, 0)) ||
        !is_in_range(position, INT32_MAX, launch, HIPKV_FAULT_POSITION, row, 0))
        return -1;
    const int64_t state = args->states.data ? get_index(&args->states, request, 0) : request;
    return is_in_range(state, args->key_rings.shape[0], launch, HIPKV_FAULT_REQUEST, row, 0) ? state
                                                                                             : -1;
}

/* One token at a time, each through the ring. */
REFERENCE(kpool_set) {
    const hipkv_cache *cache = args->cache;
    const hipkv_block_table table = table_of_cache(args->table, cache->page_size, cache->num_pages);
    const int64_t size = args->gate_bias.shape[0];
    const size_t bytes = hipkv_dtype_size(args->keys.dtype);
    hipkv_scaling scaling = args->scaling;
    scaling.is_power_of_two = 1;
    if (scaling.divisor == 0)
        scaling.divisor = (float)largest_number(cache->dtype);
    for (int64_t row = 0; row < count_live(args->live_count, args->positions.shape[0]); row++) {
        const int64_t request = args->requests.data ? get_index(&args->requests, row, 0) : row;
        const int64_t position = get_index(&args->positions, row, 0);
        const int64_t state = state_of(args, launch, row, request, position);
        if (state < 0)
            continue;
        const int64_t entry = position % args->key_rings.shape[1];
        for (int d = 0; d < DIM; d++) {
            memcpy(host_element(&args->key_rings, state, entry, d),
                   host_element(&args->keys, row, d, 0), bytes);
            memcpy(host_element(&args->gate_rings, state, entry, d),
                   host_element(&args->gates, row, d, 0), bytes);
        }
        if ((position + 1) % size)
            continue;
        const int64_t slot = table_slot(&table, request, position / size, launch, row, 0);
        float pooled[DIM];
        pool_from_ring(args, state, position, pooled);
        if (args->norm)
            normalize_values(args->norm, pooled, DIM);
        round_values(args->keys.dtype, pooled, DIM);
        if (args->rotation && !rotate_group(args->rotation, launch, row, size, pooled, DIM))
            continue;
        round_values(args->keys.dtype, pooled, DIM);
        rotate_by_hadamard(pooled, DIM, args->keys.dtype);
        if (slot >= 0)
            write_indexer_key(cache, NULL, slot, pooled, scaling);
    }
}
