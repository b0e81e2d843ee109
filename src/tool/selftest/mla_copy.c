#include "tool/selftest/selftest.h"

enum { NOPE_DIM = 512, ROPE_DIM = 64, ROWS = 6, PAGES = 3, PAGE_SIZE = 33 };

static hipkv_cache new_cache(void) {
    hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = PAGE_SIZE,
                                   .num_pages = PAGES, .nope_dim = NOPE_DIM, .rope_dim = ROPE_DIM);
    allocate_cache(&cache, 0);
    random_bytes(mirror_host(cache.data), cache_bytes(&cache));
    return cache;
}

/* The last slot, padding, the first, one past the last, and both sides of a page boundary. */
static hipkv_tensor new_slots(void) {
    return NEW_INDICES(HIPKV_INT64, 98, -1, 0, 99, 32, 33);
}

static const char *selftest_mla_set(void) {
    const hipkv_cache cache = new_cache();
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
        const hipkv_mla_set_args args =
            HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = new_slots(),
                       .nope = fill_bits(NEW_TENSOR(cache.dtype, layout, ROWS, NOPE_DIM)),
                       .rope = fill_bits(NEW_TENSOR(cache.dtype, layout, ROWS, ROPE_DIM)));
        RETURN_PROBLEM(MIRROR_RUN(mla_set, &args, &launch));
    }
    return NULL;
}

static const char *selftest_mla_get(void) {
    const hipkv_cache cache = new_cache();
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
        const hipkv_mla_get_args args =
            HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache, .slots = new_slots(),
                       .nope = NEW_TENSOR(cache.dtype, layout, ROWS, NOPE_DIM),
                       .rope = NEW_TENSOR(cache.dtype, layout, ROWS, ROPE_DIM));
        RETURN_PROBLEM(MIRROR_RUN(mla_get, &args, &launch));
    }
    return NULL;
}

const selftest mla_copy_selftests[] = {SELFTEST(mla_set), SELFTEST(mla_get), {0}};
