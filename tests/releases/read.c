/* Today's library reads the bytes that release 0.1 wrote. The expected values come from the numbers
 * that 0.1 was given, and not from the reference, which could change along with a layout. */
#include <math.h>

#include "check.h"
#include "releases/caches.h"

/* The build makes these from 0.1.bin. */
extern const unsigned char bytes_of_0_1[];
extern const unsigned long size_of_0_1;

enum { QUERY_HEADS = 4, OUT_DIM = 512 };

#define FOR_EACH_STORED(s)                                                                         \
    for (const stored_cache *s = STORED_CACHES; s < STORED_CACHES + COUNT_OF(STORED_CACHES);       \
         mirror_free_all(), s++)

static void *copy_of(const void *host, size_t bytes) {
    void *device = mirror_alloc(bytes);
    memcpy(mirror_host(device), host, bytes);
    return device;
}

static void *bytes_of(const stored_cache *s) {
    size_t offset = 0, total = 0;
    for (int i = 0; i < COUNT_OF(STORED_CACHES); i++) {
        offset = &STORED_CACHES[i] == s ? total : offset;
        total += (size_t)STORED_CACHES[i].bytes;
    }
    cr_assert_eq(total, size_of_0_1);
    return copy_of(bytes_of_0_1 + offset, (size_t)s->bytes);
}

static hipkv_cache row_cache_of(const stored_cache *s) {
    return stored_row_cache(s, bytes_of(s), copy_of(STORED_SCALES, sizeof STORED_SCALES));
}

static int slots_of(const stored_cache *s) {
    return s->pages * s->page_size;
}

static hipkv_tensor counting(int count) {
    const hipkv_tensor numbers = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, count);
    for (int i = 0; i < count; i++)
        ((int32_t *)mirror_host(numbers.data))[i] = i;
    return numbers;
}

static void download(const hipkv_tensor *dense) {
    mirror_download(dense->data,
                    (size_t)(dense->shape[0] * dense->strides[0]) * hipkv_dtype_size(dense->dtype));
}

#define ASSERT_NEAR(s, found, expected, allowed)                                                   \
    do {                                                                                           \
        if (!(fabs((found) - (expected)) <= (allowed)))                                            \
            cr_assert_fail("cache %td: %s is %g, not %g", (s) - STORED_CACHES, #found, found,      \
                           expected);                                                              \
    } while (0)

static void assert_rows(const stored_cache *s, const hipkv_tensor *rows, int first_column) {
    download(rows);
    for (int slot = 0; slot < slots_of(s); slot++)
        for (int d = 0; d < rows->shape[1]; d++)
            ASSERT_NEAR(s, get_value(rows, slot, d, 0), stored_value(s, slot, 0, first_column + d),
                        0);
}

static void assert_heads(const stored_cache *s, const hipkv_tensor *heads, int first_head) {
    download(heads);
    for (int slot = 0; slot < slots_of(s); slot++)
        for (int head = 0; head < STORED_HEADS; head++)
            for (int d = 0; d < heads->shape[2]; d++)
                ASSERT_NEAR(s, get_value(heads, slot, head, d),
                            stored_value(s, slot, first_head + head, d), 0);
}

/* Small integers, of one sign in each head. */
static double query_value(int head, int column) {
    return (head % 2 ? -1 : 1) * (1 + (column / (head + 1) + head) % 3);
}

static hipkv_tensor new_query(hipkv_dtype dtype, int rows, int width) {
    const hipkv_tensor query = NEW_TENSOR(dtype, LAYOUT_DENSE, rows, QUERY_HEADS, width);
    for (int row = 0; row < rows; row++)
        for (int head = 0; head < QUERY_HEADS; head++)
            for (int d = 0; d < width; d++)
                set_value(&query, row, head, d, query_value(head, d));
    return query;
}

static double dot(const stored_cache *s, int head, int slot) {
    double sum = 0;
    for (int d = 0; d < s->dim + s->other_dim; d++)
        sum += query_value(head, d) * stored_value(s, slot, 0, d);
    return sum;
}

/* The two types take the fast gather and the general one. */
Test(release_0_1, mla_rows_are_gathered) {
    FOR_EACH_STORED (s) {
        if (s->layout || is_stored_indexer(s))
            continue;
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP32) {
            const hipkv_cache cache = row_cache_of(s);
            hipkv_mla_get_args get =
                HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache, .slots = counting(slots_of(s)),
                           .nope = NEW_TENSOR(dtype, LAYOUT_DENSE, slots_of(s), s->dim));
            if (s->other_dim)
                get.rope = NEW_TENSOR(dtype, LAYOUT_DENSE, slots_of(s), s->other_dim);
            mirror_upload();
            ASSERT_SUCCESS(hipkv_mla_get(&get, NULL));
            assert_rows(s, &get.nope, 0);
            if (s->other_dim)
                assert_rows(s, &get.rope, s->dim);
        }
    }
}

/* Row r attends to the first r + 1 slots. A weight and the output are each rounded to bf16, which
 * errs by up to 2^-8. */
static void assert_attention(const stored_cache *s, const hipkv_sparse_mla_args *args, int row,
                             int head) {
    double weights[4], total = 0;
    cr_assert_lt(row, COUNT_OF(weights));
    for (int slot = 0; slot <= row; slot++)
        total += weights[slot] = exp(args->softmax_scale * dot(s, head, slot));
    ASSERT_NEAR(s, get_value(&args->lse, row, head, 0), log(total), 1e-3);
    for (int d = 0; d < OUT_DIM; d++) {
        double sum = 0, magnitude = 0;
        for (int slot = 0; slot <= row; slot++) {
            const double term = weights[slot] / total * stored_value(s, slot, 0, d);
            sum += term;
            magnitude += fabs(term);
        }
        ASSERT_NEAR(s, get_value(&args->out, row, head, d), sum, magnitude / 128);
    }
}

Test(release_0_1, mla_rows_are_attended_to) {
    FOR_EACH_STORED (s) {
        if (s->layout || is_stored_indexer(s) || s->dtype == HIPKV_FP32)
            continue;
        const int rows = slots_of(s);
        const hipkv_dtype dtype = s->dtype == HIPKV_FP16 ? HIPKV_FP16 : HIPKV_BF16;
        const hipkv_cache cache = row_cache_of(s);
        const hipkv_keys keys = HIPKV_MAKE(
            hipkv_keys, .cache = &cache, .indptr = NEW_INDICES(HIPKV_INT32, 0, 1, 3, 6, 10),
            .slots = NEW_INDICES(HIPKV_INT32, 0, 0, 1, 0, 1, 2, 0, 1, 2, 3));
        const hipkv_sparse_mla_args args =
            HIPKV_MAKE(hipkv_sparse_mla_args, .q = new_query(dtype, rows, s->dim + s->other_dim),
                       .keys = &keys, .softmax_scale = 1.0F / 256,
                       .out = NEW_TENSOR(dtype, LAYOUT_DENSE, rows, QUERY_HEADS, OUT_DIM),
                       .lse = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, rows, QUERY_HEADS));
        const hipkv_launch launch = NEW_LAUNCH(sparse_mla, &args);
        mirror_upload();
        ASSERT_SUCCESS(hipkv_sparse_mla(&args, &launch));
        download(&args.out);
        download(&args.lse);
        for (int row = 0; row < rows; row++)
            for (int head = 0; head < QUERY_HEADS; head++)
                assert_attention(s, &args, row, head);
    }
}

Test(release_0_1, indexer_keys_are_gathered) {
    FOR_EACH_STORED (s) {
        if (!is_stored_indexer(s))
            continue;
        const hipkv_cache cache = row_cache_of(s);
        const hipkv_indexer_get_args get =
            HIPKV_MAKE(hipkv_indexer_get_args, .cache = &cache, .slots = counting(slots_of(s)),
                       .keys = NEW_TENSOR(s->dtype, LAYOUT_DENSE, slots_of(s), s->dim),
                       .scales = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, slots_of(s)));
        mirror_upload();
        ASSERT_SUCCESS(hipkv_indexer_get(&get, NULL));
        download(&get.keys);
        download(&get.scales);
        for (int slot = 0; slot < slots_of(s); slot++)
            for (int d = 0; d < s->dim; d++)
                ASSERT_NEAR(s,
                            get_value(&get.keys, slot, d, 0) * get_value(&get.scales, slot, 0, 0),
                            stored_value(s, slot, 0, d), 0);
    }
}

Test(release_0_1, indexer_keys_are_scored) {
    FOR_EACH_STORED (s) {
        if (!is_stored_indexer(s))
            continue;
        const hipkv_cache cache = row_cache_of(s);
        const hipkv_block_table table =
            HIPKV_MAKE(hipkv_block_table, .page_size = s->page_size,
                       .pages = hipkv_tensor_2d(counting(s->pages).data, HIPKV_INT32, 1, s->pages));
        const hipkv_indexer_keys keys =
            HIPKV_MAKE(hipkv_indexer_keys, .cache = &cache, .table = &table,
                       .ends = NEW_INDICES(HIPKV_INT32, slots_of(s)));
        const hipkv_indexer_scores_args args = HIPKV_MAKE(
            hipkv_indexer_scores_args, .query = new_query(s->dtype, 1, s->dim), .keys = &keys,
            .weights = fill_value(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, QUERY_HEADS), 1),
            .scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, 1, slots_of(s)));
        const hipkv_launch launch = NEW_LAUNCH(indexer_scores, &args);
        mirror_upload();
        ASSERT_SUCCESS(hipkv_indexer_scores(&args, &launch));
        download(&args.scores);
        for (int slot = 0; slot < slots_of(s); slot++) {
            double score = 0;
            for (int head = 0; head < QUERY_HEADS; head++)
                score += fmax(0, dot(s, head, slot));
            ASSERT_NEAR(s, get_value(&args.scores, 0, slot, 0), score, 0);
        }
    }
}

Test(release_0_1, keys_and_values_are_gathered) {
    FOR_EACH_STORED (s) {
        if (!s->layout)
            continue;
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP32) {
            const hipkv_kv_cache cache =
                stored_kv_cache(s, bytes_of(s), copy_of(STORED_SCALES, sizeof STORED_SCALES));
            const hipkv_kv_get_args get = HIPKV_MAKE(
                hipkv_kv_get_args, .cache = &cache, .slots = counting(slots_of(s)),
                .keys = NEW_TENSOR(dtype, LAYOUT_DENSE, slots_of(s), STORED_HEADS, s->dim),
                .values = NEW_TENSOR(dtype, LAYOUT_DENSE, slots_of(s), STORED_HEADS, s->other_dim));
            mirror_upload();
            ASSERT_SUCCESS(hipkv_kv_get(&get, NULL));
            assert_heads(s, &get.keys, 0);
            assert_heads(s, &get.values, STORED_HEADS);
        }
    }
}
