#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tool/bench/bench.h"

bool bench_sample(const bench_case *bench, int64_t sample, int64_t samples, int64_t rows,
                  int64_t *row) {
    if (bench->options->no_check || sample >= samples || sample >= rows)
        return false;
    *row = sample == 0 ? 0 : sample == 1 ? rows - 1 : random_below(rows);
    return true;
}

void bench_compare_value(bench_case *bench, double found, double expected) {
    bench_result *result = &bench->result;
    result->compared++;
    if (isfinite(expected))
        result->squared_norm += expected * expected;
    if (found != expected && !(isnan(found) && isnan(expected)))
        result->squared_error += (found - expected) * (found - expected);
}

static void compare_element(bench_case *bench, hipkv_dtype dtype, const void *found,
                            const void *expected) {
    if (dtype != HIPKV_INT32 && dtype != HIPKV_INT64 && dtype != HIPKV_UINT8)
        bench_compare_value(bench, read_number(dtype, found), read_number(dtype, expected));
    else
        bench_compare_value(bench, memcmp(found, expected, hipkv_dtype_size(dtype)) ? NAN : 0, 0);
}

void bench_compare(bench_case *bench, hipkv_tensor tensor) {
    const int64_t middle = tensor.rank > 1 ? tensor.shape[1] : 1;
    const int64_t last = tensor.rank > 2 ? tensor.shape[2] : 1;
    const int64_t count = tensor.shape[0] * middle * last;
    uint64_t *expected = must_calloc((size_t)count, sizeof *expected);
    for (int64_t i = 0; i < count; i++)
        memcpy(&expected[i], host_element(&tensor, i / last / middle, i / last % middle, i % last),
               hipkv_dtype_size(tensor.dtype));
    bench_download(tensor);
    for (int64_t i = 0; i < count; i++)
        compare_element(bench, tensor.dtype,
                        host_element(&tensor, i / last / middle, i / last % middle, i % last),
                        &expected[i]);
    free(expected);
}

void bench_compare_cache_row(bench_case *bench, const hipkv_cache *cache, int64_t slot) {
    const int width = cache->nope_dim + cache->rope_dim;
    float *expected = must_calloc((size_t)width, sizeof *expected);
    for (int column = 0; column < width; column++)
        expected[column] = cache_value(cache, slot, column);
    bench_download_cache_row(cache, slot);
    for (int column = 0; column < width; column++)
        bench_compare_value(bench, cache_value(cache, slot, column), expected[column]);
    free(expected);
}
