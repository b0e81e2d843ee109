/* Attention past 2^31 elements and 4 GiB. Pools are mapped, but only their named rows are filled.
 */
#include "attention_check.h"

TestSuite(sparse_mla_addresses, .fini = mirror_free_all);

enum { KEYS = 3 };
static const int64_t GIB = INT64_C(1) << 30;

/* Makes these slots the sample's keys, and gives them the same contents on every call. */
static void use_slots(attention_sample *sample, const int64_t slots[KEYS]) {
    for (int i = 0; i < KEYS; i++)
        watch_cache_row(&sample->cache, slots[i]);
    random_seed(1);
    for (int i = 0; i < KEYS; i++) {
        fill_cache_row(&sample->cache, slots[i]);
        set_index(&sample->keys.slots, 0, i, slots[i]);
    }
}

/* Adds every variant's bits up. */
static uint64_t attend(attention_sample *sample) {
    uint64_t digest = 0;
    FOR_EACH_VARIANT (variant) {
        sample->args.variant = variant;
        ASSERT_ATTENDS(sample);
        digest += row_digest(&sample->args, 0);
    }
    return digest;
}

Test(sparse_mla_addresses, far_rows_give_the_bits_of_near_ones) {
    const struct {
        attention_shape shape;
        int page_size;
        int64_t page_stride, slots[KEYS];
    } pools[] = {
        /* Page 6,554 of GLM's 640-token pages starts past element 2^31. */
        {{0}, 640, 0, {0, 6554 * 640 - 1, 6554 * 640}},
        {{.cache_dtype = HIPKV_FP8_E4M3, .rope_dim = 64}, 1, 0, {0, 3728270, 3728271}},
        {{.rope_dim = 64}, 64, 1002240 / 2, {2142 * 64, 2143 * 64, 4286 * 64 + 63}},
        {{.format = HIPKV_FORMAT_DEEPSEEK_V32}, 64, 1 << 20, {0, 2048 * 64, 4096 * 64}},
        {{.format = HIPKV_FORMAT_DEEPSEEK_V4}, 64, 0, {1, 57358 * 64 + 63, 114717 * 64 + 5}}};
    for (int i = 0; i < COUNT_OF(pools); i++) {
        attention_shape shape = pools[i].shape;
        shape.rows = 1;
        shape.heads = 3;
        shape.keys = KEYS;
        attention_sample sample;
        make_attention_sample(&sample, shape);
        hipkv_cache *cache = &sample.cache;
        use_slots(&sample, (int64_t[]){0, 1, 2});
        const uint64_t near = attend(&sample);

        cache->page_size = pools[i].page_size;
        cache->page_stride = pools[i].page_stride;
        cache->num_pages = pools[i].slots[KEYS - 1] / cache->page_size + 1;
        cache->data = mirror_alloc_unwatched(cache_bytes(cache));
        use_slots(&sample, pools[i].slots);
        cr_assert_eq(attend(&sample), near, "pool %d", i);
        mirror_free_all();
    }
}

Test(sparse_mla_addresses, a_pool_s_size_and_place_change_no_bit) {
    MAKE_SAMPLE(sample, .rows = 1, .heads = 3, .keys = KEYS, .rope_dim = 64);
    hipkv_cache *cache = &sample.cache;
    char *memory = mirror_alloc_unwatched((size_t)(8 * GIB + (1 << 20)));
    char *boundary = memory + 4 * GIB + -(uintptr_t)memory % (uintptr_t)(4 * GIB);
    cache->page_size = 64;
    const int64_t page_bytes = 64 * (int64_t)cache_row_bytes(cache);
    const struct {
        char *data;
        int64_t bytes;
    } pools[] = {{memory, GIB}, {memory, 8 * GIB + page_bytes}, {boundary - (1 << 19), 1 << 20}};
    uint64_t digests[COUNT_OF(pools)];
    for (int i = 0; i < COUNT_OF(pools); i++) {
        cache->data = pools[i].data;
        cache->num_pages = pools[i].bytes / page_bytes;
        use_slots(&sample, (int64_t[]){0, 455, 511}); /* the boundary runs through row 455 */
        digests[i] = attend(&sample);
        cr_assert_eq(digests[i], digests[0], "pool %d", i);
    }
}

Test(sparse_mla_addresses, queries_slots_and_results_with_huge_strides) {
    for (int round = 0; round < 2; round++) {
        MAKE_SAMPLE(sample, .rows = 2, .heads = 3, .keys = 70);
        hipkv_sparse_mla_args *args = &sample.args;
        FOR_EACH (hipkv_tensor *, tensor, round ? &args->q : &args->out,
                  round ? &sample.keys.slots : &args->lse)
            *tensor = spread(*tensor);
        FOR_EACH (int, splits, 1, 2) {
            args->splits = splits;
            ASSERT_EVERY_VARIANT_ATTENDS(&sample);
        }
        mirror_free_all();
    }
}

/* At small sizes, only the test above reaches these offsets. */
Test(sparse_mla_addresses, the_last_query_of_a_huge_batch) {
    const int last = has_small_sizes() ? 2 : 32768;
    GENERATE_SAMPLE(sample, .rows = last + 1, .heads = 128, .keys = 2);
    FOR_EACH_VARIANT (variant) {
        sample.args.variant = variant;
        run_attention(&sample.args, &sample.launch);
        FOR_EACH (int64_t, row, 0, last / 2, last)
            assert_row_attended(&sample.args, row);
    }
}
