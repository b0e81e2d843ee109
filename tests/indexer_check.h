/* What the tests of the indexer and kpool share. */
#ifndef HK_TESTS_INDEXER_CHECK_H
#define HK_TESTS_INDEXER_CHECK_H

#include <math.h>

#include "harness/draws.h"
#include "harness/indexer_samples.h"
#include "index_check.h"

enum { DIM = HIPKV_INDEXER_DIM };

#define FOR_EACH_E4M3(name) FOR_EACH (hipkv_dtype, name, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ)

/* With a fault record and a workspace. Gives the launch. */
#define RUN(operation, args)                                                                       \
    __extension__({                                                                                \
        const hipkv_launch made = NEW_LAUNCH(operation, args);                                     \
        ASSERT_AGREES(operation, args, &made);                                                     \
        made;                                                                                      \
    })

/* NaN has many patterns, so the mirrors take the device's. */
static inline hipkv_launch run_scores(const hipkv_indexer_scores_args *args) {
    const hipkv_launch launch = new_launch(0);
    mirror_upload();
    ASSERT_SUCCESS(hipkv_indexer_scores(args, &launch));
    reference_indexer_scores(args, &launch);
    for (int64_t row = 0; row < args->scores.shape[0]; row++)
        for (int64_t key = 0; key < args->scores.shape[1]; key++)
            if (isnan(get_value(&args->scores, row, key, 0)))
                cr_assert(isnan(read_number(
                    args->scores.dtype, mirror_download(device_element(&args->scores, row, key, 0),
                                                        hipkv_dtype_size(args->scores.dtype)))));
    ASSERT_NONE(mirror_difference());
    return launch;
}

static inline hipkv_dtype any_e4m3(void) {
    return one_in(2) ? HIPKV_FP8_E4M3 : HIPKV_FP8_E4M3_FNUZ;
}

static inline hipkv_dtype any_real_type(void) {
    return (hipkv_dtype)ONE_OF(HIPKV_BF16, HIPKV_FP16, HIPKV_FP32);
}

static inline tensor_layout any_layout(void) {
    return (tensor_layout)random_below(LAYOUT_COUNT);
}

static inline int32_t any_width(void) {
    return (int32_t)ONE_OF(DIM, DIM, DIM, 64, 32);
}

/* Of any format, some with padded or misaligned pages, and with room for `slots` or more. */
static inline hipkv_cache any_indexer_cache(hipkv_dtype dtype, int32_t width, int64_t slots) {
    const int32_t page_size = (int32_t)ONE_OF(1, 3, 16, 16, 48, 64, 100);
    const hipkv_format format = width == 32                        ? HIPKV_FORMAT_INDEXER_32
                                : width == 64                      ? HIPKV_FORMAT_INDEXER_64
                                : page_size % 16 == 0 && one_in(2) ? HIPKV_FORMAT_INDEXER_SHUFFLED
                                                                   : HIPKV_FORMAT_INDEXER;
    hipkv_cache cache = HIPKV_MAKE(
        hipkv_cache, .format = format, .dtype = dtype, .page_size = page_size,
        .num_pages = slots / page_size + 1, .nope_dim = width,
        .page_stride = one_in(2) ? 0 : (width + INT64_C(4)) * page_size + ONE_OF(48, 48, 5));
    allocate_cache(&cache, one_in(6));
    return cache;
}

static inline hipkv_scaling any_scaling(void) {
    return (hipkv_scaling){.divisor = (float)ONE_OF(0, 0, 240),
                           .least_amax = one_in(4) ? 0.5F : 0,
                           .is_power_of_two = one_in(2)};
}

/* Draws indices below `bound`, and if `is_faulty` now and then garbage. */
static inline hipkv_tensor fill_drawn(hipkv_tensor indices, int64_t bound, bool is_faulty) {
    for (int64_t i = 0; i < indices.shape[0]; i++)
        for (int64_t j = 0; j < (indices.rank > 1 ? indices.shape[1] : 1); j++)
            set_index(&indices, i, j,
                      is_faulty && one_in(6) ? garbage(bound) : random_below(bound));
    return indices;
}

/* Any queries and keys, of which a row sees up to `most`. Returns how many requests there are. */
static inline int64_t make_any_sample(indexer_sample *sample, int64_t most, bool is_faulty) {
    const int64_t together = ONE_OF(1, 1, 2, 3, 7), entries = 1 + random_below(9 / together + 1);
    const int64_t rows = entries * together, requests = one_in(2) ? entries : 2;
    const int32_t width = any_width();
    make_queries_of_width(sample, any_e4m3(), any_layout(), rows,
                          1 + random_below(one_in(2) ? 64 : 8), width);
    hipkv_indexer_keys *keys = &sample->keys;
    if (one_in(3)) {
        make_ragged_keys(sample, any_layout(), most);
        keys->starts = optional(fill_drawn(any_vector(entries), most / 2 + 1, is_faulty));
    } else {
        sample->cache = any_indexer_cache(sample->query.dtype, width, 200);
        for (int64_t slot = 0; slot < cache_slots(&sample->cache); slot++)
            fill_indexer_key(&sample->cache, slot);
        sample->table =
            HIPKV_MAKE(hipkv_block_table,
                       .pages = fill_drawn(any_matrix(requests, most / sample->cache.page_size + 1),
                                           sample->cache.num_pages, is_faulty));
        *keys = HIPKV_MAKE(hipkv_indexer_keys, .cache = &sample->cache, .table = &sample->table,
                           .pool_size = (int32_t)ONE_OF(0, 1, 4, 8));
    }
    keys->rows_per_request = (int32_t)together;
    *(one_in(2) ? &keys->ends : &keys->positions) =
        fill_drawn(any_vector(one_in(4) ? rows : entries),
                   most * (keys->pool_size ? keys->pool_size : 1), is_faulty);
    if (requests != entries)
        keys->requests = fill_drawn(any_vector(entries), requests, is_faulty);
    return requests;
}

#endif
