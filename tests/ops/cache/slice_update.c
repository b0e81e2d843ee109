#include "check.h"
#include "harness/draws.h"
#include "harness/graph.h"

TestSuite(slice_update, .fini = mirror_free_all);

static hipkv_cache cache_of(int32_t page_size, int64_t num_pages, int32_t width) {
    return HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = page_size,
                      .num_pages = num_pages, .nope_dim = width);
}

/* All slots, then all rows, then all lengths. */
#define NEW_SLICES(dtype, ...) as_slices(NEW_INDICES(dtype, __VA_ARGS__))
static hipkv_tensor as_slices(hipkv_tensor list) {
    return hipkv_tensor_2d(list.data, list.dtype, 3, list.shape[0] / 3);
}

static hipkv_slice_update_args new_update(const hipkv_cache *cache, int64_t rows,
                                          hipkv_tensor slices) {
    const hipkv_tensor source = NEW_TENSOR(cache->dtype, LAYOUT_DENSE, rows, cache->nope_dim);
    random_bytes(mirror_host(source.data), (size_t)rows * cache_row_bytes(cache));
    return HIPKV_MAKE(hipkv_slice_update_args, .cache = cache, .source = source, .slices = slices);
}

static bool holds_row(const hipkv_slice_update_args *args, int64_t slot, int64_t row) {
    return !memcmp(mirror_host(cache_row(args->cache, slot)),
                   host_element(&args->source, row, 0, 0), cache_row_bytes(args->cache));
}

Test(slice_update, vllms_slices_at_every_page_size_and_width) {
    enum { PAGES = 1000, TOKENS = 128 };
    const int watched_pages = has_small_sizes() ? 20 : PAGES;
    FOR_EACH (int64_t, page, 32, 33)
        FOR_EACH (int32_t, width, 2 * 128, 2 * 256, 16 * 128, 16 * 256) {
            hipkv_cache cache = cache_of((int32_t)page, PAGES, width);
            cache.data = mirror_alloc_unwatched(cache_bytes(&cache));
            mirror_watch(cache.data, cache_bytes(&cache) / PAGES * watched_pages);
            const int64_t end = 7 + 2 * page;
            const hipkv_tensor slices = NEW_SLICES(
                HIPKV_INT32, 2 * page - 7, 2 * page, 3 * page, 4 * page + 6, 5 * page + 7,
                6 * page + 8, 15 * page + 3, /* rows: */ 0, 7, 7 + page, end, end + 1, end + 2,
                end + 3, /* lengths: */ 7, page, page, 1, 1, 1, 9);
            hipkv_slice_update_args args = new_update(&cache, TOKENS, slices);
            args.live_count = new_count(7);
            ASSERT_AGREES(slice_update, &args, NULL);
            cr_assert(holds_row(&args, 2 * page - 7, 0) && holds_row(&args, 4 * page - 1, end - 1));
            cr_assert(holds_row(&args, 15 * page + 11, end + 11));
            mirror_free_all();
        }
}

Test(slice_update, a_slice_past_either_end_is_skipped_and_named) {
    hipkv_cache cache = cache_of(4, 2, 8);
    allocate_cache(&cache, 0);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    hipkv_slice_update_args args = new_update(
        &cache, 4, NEW_SLICES(HIPKV_INT64, 99, 0, 6, 7, 99, 3, 0, 3, 0, 2, INT64_MAX, 1));
    ASSERT_AGREES(slice_update, &args, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_LENGTH, 1, 0);
    cr_assert(holds_row(&args, 7, 3) && !holds_row(&args, 0, 3) && !holds_row(&args, 6, 0));
    args.slices = NEW_SLICES(HIPKV_INT32, 7, 0, 2);
    ASSERT_AGREES(slice_update, &args, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_SLOT, 0, 0);
}

Test(slice_update, a_graph_reads_its_count_and_slices_at_each_replay) {
    hipkv_cache cache = cache_of(33, 2, 64);
    allocate_cache(&cache, 0);
    hipkv_slice_update_args args = new_update(&cache, 40, NEW_SLICES(HIPKV_INT32, 5, 0, 40));
    int32_t *count = new_count(0);
    args.live_count = count;
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_slice_update(&args, &HIPKV_MAKE(hipkv_launch, .stream = stream)));
    hipGraphExec_t replay = end_capture(stream);
    for (int step = 0; step < 3; step++) {
        *(int32_t *)mirror_host(count) = step > 0;
        set_index(&args.slices, 2, 0, step == 1 ? 0 : 40);
        mirror_upload();
        HIP_MUST(hipGraphLaunch(replay, stream));
        if (step == 2)
            reference_slice_update(&args, NULL);
        ASSERT_NONE(mirror_difference());
    }
    cr_assert(holds_row(&args, 44, 39));
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(slice_update, rows_past_4_gib_are_reached_on_both_sides) {
    enum { WIDTH = 512, SLOT = 1 << 23, ROW = (1 << 22) + 1 };
    hipkv_cache cache = cache_of(33, SLOT / 33 + 2, WIDTH);
    cache.data = mirror_alloc_unwatched(cache_bytes(&cache));
    hipkv_tensor source =
        hipkv_tensor_2d(mirror_alloc_unwatched((size_t)3 * ROW * WIDTH), HIPKV_BF16, 3, WIDTH);
    source.strides[0] = (int64_t)ROW * WIDTH / 2;
    for (int64_t i = 0; i < 3; i++) {
        watch_cache_row(&cache, i);
        watch_cache_row(&cache, SLOT - 1 + i);
        mirror_watch(device_element(&source, i, 0, 0), cache_row_bytes(&cache));
    }
    const hipkv_slice_update_args args =
        HIPKV_MAKE(hipkv_slice_update_args, .cache = &cache, .source = fill_bits(source),
                   .slices = NEW_SLICES(HIPKV_INT32, SLOT - 1, 0, 3));
    ASSERT_AGREES(slice_update, &args, NULL);
    cr_assert(holds_row(&args, SLOT + 1, 2));
}

/* Each slice has a stretch of the cache to itself, and garbage only ever disables one. */
static void draw_slice(const hipkv_slice_update_args *args, int64_t slice, int64_t stretch) {
    const int64_t rows = args->source.shape[0], slots = cache_slots(args->cache);
    const int64_t length = random_below((stretch < rows ? stretch : rows) + 1);
    const int64_t fields[] = {slice * stretch + random_below(stretch - length + 1),
                              random_below(rows - length + 1), length};
    for (int i = 0; i < 3; i++) {
        set_index(&args->slices, i, slice, garbage(slots + rows + 1));
        if (!one_in(10) || (uint64_t)get_index(&args->slices, i, slice) <= (uint64_t)(slots + rows))
            set_index(&args->slices, i, slice, fields[i]);
    }
}

Test(slice_update, seeded_shapes_strides_and_garbage) {
    for (int seed = 0; seed < 150; seed++) {
        random_seed(seed);
        const int64_t slices = any_size(40), stretch = 1 + any_size(70);
        const int32_t page_size = (int32_t)ONE_OF(1, 2, 16, 33);
        hipkv_cache cache = cache_of(page_size, (slices * stretch + page_size - 1) / page_size,
                                     (int32_t)ONE_OF(1, 6, 13, 64, seed % 8 ? 24 : 3200));
        cache.dtype = (hipkv_dtype)ONE_OF(HIPKV_BF16, HIPKV_FP8_E5M2, HIPKV_FP32, HIPKV_INT64);
        cache.rope_dim = (int32_t)ONE_OF(0, 8);
        const int64_t width = cache.nope_dim + cache.rope_dim, rows = any_size(80);
        cache.row_stride = width + ONE_OF(0, 0, 3, 16);
        cache.page_stride = page_size * cache.row_stride + ONE_OF(0, 0, 1, 48);
        allocate_cache(&cache, one_in(4));
        const hipkv_slice_update_args args =
            HIPKV_MAKE(hipkv_slice_update_args, .cache = &cache, .slices = any_matrix(3, slices),
                       .source = fill_bits(any_tensor(cache.dtype, 2, (int64_t[]){rows, width})),
                       .live_count = any_live_count(slices));
        for (int64_t slice = 0; slice < slices; slice++)
            draw_slice(&args, slice, stretch);
        const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault(),
                                               .flags = seed % 2 ? HIPKV_LAUNCH_PDL : 0);
        const char *problem = MIRROR_RUN(slice_update, &args, &launch);
        cr_assert_null(problem, "seed %d: %s", seed, problem);
        mirror_free_all();
    }
}

Test(slice_update, no_slices_succeed_and_bad_arguments_are_named) {
    hipkv_cache cache = cache_of(4, 2, 8);
    ASSERT_SUCCESS(
        hipkv_slice_update(&HIPKV_MAKE(hipkv_slice_update_args, .cache = &cache,
                                       .source = hipkv_tensor_2d(NULL, HIPKV_BF16, 0, 8),
                                       .slices = hipkv_tensor_2d(NULL, HIPKV_INT32, 3, 0)),
                           NULL));
    allocate_cache(&cache, 0);
    const hipkv_slice_update_args good = new_update(&cache, 4, NEW_SLICES(HIPKV_INT32, 0, 0, 4));
    const hipkv_cache scaled =
        HIPKV_MAKE(hipkv_cache, .format = HIPKV_FORMAT_DEEPSEEK_V32, .dtype = HIPKV_FP8_E4M3,
                   .page_size = 1, .nope_dim = 512, .rope_dim = 64);
#define REFUSED(...) ASSERT_CHANGE_REFUSED(slice_update, good, __VA_ARGS__)
    REFUSED(bad.slices.shape[0] = 2, ARGUMENT, "slices has shape [2, 1]; expected [3, any]");
    REFUSED(bad.slices.dtype = HIPKV_FP32, DTYPE, "slices has type fp32");
    REFUSED(bad.source.shape[1] = 7, ARGUMENT, "source has shape [4, 7]; expected [any, 8]");
    REFUSED(bad.source.dtype = HIPKV_FP16, DTYPE, "source has type fp16; expected bf16");
    REFUSED(bad.cache = &scaled, UNSUPPORTED, "expected HIPKV_FORMAT_PLAIN");
    REFUSED(bad.flags = 1, ARGUMENT, "args.flags");
}
