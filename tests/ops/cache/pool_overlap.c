/* Moves within one pool whose pairs overlap, and rows of formats that keep their scales apart. */
#include "check.h"
#include "harness/draws.h"
#include "harness/graph.h"
#include "reference/pool.h"

TestSuite(pool_overlap, .fini = mirror_free_all);

static int64_t row_bytes_of(hipkv_format format) {
    const hipkv_cache cache = describe_cache(format, HIPKV_BF16, 1, 1);
    return (int64_t)(cache_row_bytes(&cache) + cache_bytes_apart(&cache));
}

static hipkv_pool new_pool(hipkv_format format, int32_t layers, int64_t pages, pool_layout layout) {
    hipkv_pool pool =
        HIPKV_MAKE(hipkv_pool, .format = format, .num_layers = layers, .num_pages = pages,
                   .page_size = 16, .row_bytes = row_bytes_of(format));
    allocate_pool(&pool, layout, 0, false);
    return pool;
}

static hipkv_copy_rows_args within(const hipkv_pool *pool, hipkv_tensor from, hipkv_tensor to) {
    return HIPKV_MAKE(hipkv_copy_rows_args, .flags = HIPKV_COPY_OVERLAPPING, .source = pool,
                      .destination = pool, .source_slots = from, .destination_slots = to);
}

Test(pool_overlap, accepted_drafts_close_up_in_a_graph) {
    enum { REQUESTS = 32, ACCEPTED = 5, PAIRS = REQUESTS * ACCEPTED, FIRST = 3 };
    static const int drafts[ACCEPTED] = {0, 2, 3, 5, 6};
    const hipkv_pool pool = new_pool(HIPKV_FORMAT_PLAIN, 2, REQUESTS, POOL_LISTED);
    const hipkv_copy_rows_args args = within(&pool, NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, PAIRS),
                                             NEW_TENSOR(HIPKV_INT64, LAYOUT_DENSE, PAIRS));
    hipkv_launch launch = NEW_LAUNCH(copy_rows, &args);
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    launch.stream = stream;
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_copy_rows(&args, &launch));
    hipGraphExec_t replay = end_capture(stream);

    /* In one of the two orders, a row is written before it is read. */
    FOR_EACH (int, is_reversed, 0, 1) {
        for (int i = 0; i < PAIRS; i++) {
            const int pair = is_reversed ? PAIRS - 1 - i : i, first = i / ACCEPTED * 16 + FIRST;
            set_index(&args.source_slots, pair, 0, first + drafts[i % ACCEPTED]);
            set_index(&args.destination_slots, pair, 0, first + i % ACCEPTED);
        }
        for (int draft = 0; draft < 7; draft++)
            *(char *)mirror_host(pool_row(&pool, 1, FIRST + draft)) = (char)draft;
        mirror_upload();
        HIP_MUST(hipGraphLaunch(replay, stream));
        reference_copy_rows(&args, &launch);
        ASSERT_NONE(mirror_difference());
        for (int i = 0; i < ACCEPTED; i++)
            cr_assert_eq(*(char *)mirror_host(pool_row(&pool, 1, FIRST + i)), drafts[i]);
    }
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

/* Layers that share a cache are listed twice, here in different launches. */
Test(pool_overlap, every_launch_reads_before_any_writes) {
    hipkv_pool pool = new_pool(HIPKV_FORMAT_INDEXER, 200, 1, POOL_LISTED);
    ((void **)pool.layers)[199] = pool.layers[0];
    const hipkv_copy_rows_args args =
        within(&pool, NEW_INDICES(HIPKV_INT32, 0, 1), NEW_INDICES(HIPKV_INT32, 1, 0));
    const hipkv_launch launch = NEW_LAUNCH(copy_rows, &args);
    cr_assert_eq(launch.workspace_bytes, (size_t)2 * 200 * 144);
    ASSERT_AGREES(copy_rows, &args, &launch);
}

Test(pool_overlap, a_moved_key_keeps_its_value_in_either_indexer_format) {
    hipkv_cache caches[2];
    hipkv_pool pools[2];
    for (int i = 0; i < 2; i++) {
        pools[i] = new_pool(HIPKV_FORMAT_INDEXER + i, 1, 3, POOL_LAYER_FIRST);
        caches[i] =
            HIPKV_MAKE(hipkv_cache, .format = pools[i].format, .data = pools[i].data,
                       .dtype = HIPKV_FP8_E4M3, .page_size = 16, .num_pages = 3, .nope_dim = 128);
    }
    for (int from = 0; from < 2; from++)
        for (int to = 0; to < 2; to++) {
            const int64_t source = 5 + to, slot = 43 + from;
            const hipkv_copy_rows_args args =
                HIPKV_MAKE(hipkv_copy_rows_args, .source = &pools[from], .destination = &pools[to],
                           .source_slots = NEW_INDICES(HIPKV_INT32, source),
                           .destination_slots = NEW_INDICES(HIPKV_INT32, slot));
            ASSERT_AGREES(copy_rows, &args, NULL);
            for (int column = 0; column < 128; column++)
                cr_assert_arr_eq(mirror_host(cache_element(&caches[to], slot, column)),
                                 mirror_host(cache_element(&caches[from], source, column)), 1);
            cr_assert_arr_eq(mirror_host(cache_row_scales(&caches[to], slot)),
                             mirror_host(cache_row_scales(&caches[from], source)), 4);
        }
}

Test(pool_overlap, rows_of_one_size_do_not_move_between_formats) {
    const hipkv_pool from = new_pool(HIPKV_FORMAT_DEEPSEEK_V41, 1, 1, POOL_LAYER_FIRST);
    FOR_EACH (hipkv_format, format, HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE,
              HIPKV_FORMAT_DEEPSEEK_V41_SPLIT) {
        const hipkv_pool to = new_pool(format, 1, 1, POOL_LAYER_FIRST);
        const hipkv_copy_rows_args args =
            HIPKV_MAKE(hipkv_copy_rows_args, .source = &from, .destination = &to,
                       .source_slots = NEW_INDICES(HIPKV_INT32, 0),
                       .destination_slots = NEW_INDICES(HIPKV_INT32, 1));
        ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "source.format is 13",
                       hipkv_copy_rows(&args, NULL));
    }
}

static hipkv_pool any_pool(bool has_gaps) {
    const hipkv_format format = (hipkv_format)ONE_OF(
        0, 0, 1, 2, 3, 4, HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE, HIPKV_FORMAT_DEEPSEEK_V41_SPLIT,
        HIPKV_FORMAT_DEEPSEEK_V41_FP4, HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT);
    hipkv_pool pool =
        HIPKV_MAKE(hipkv_pool, .format = format, .num_layers = (int32_t)ONE_OF(1, 3),
                   .num_pages = 1 + random_below(6),
                   .row_bytes = format ? row_bytes_of(format) : ONE_OF(1, 20, 1152, 6160));
    pool.page_size =
        (int32_t)(format == HIPKV_FORMAT_INDEXER_SHUFFLED ? ONE_OF(16, 48) : ONE_OF(1, 2, 11));
    if (has_gaps && (format == HIPKV_FORMAT_PLAIN || layout_of(format).scales_at))
        pool.row_stride = (int32_t)(pool.row_bytes + ONE_OF(0, 1, 16));
    allocate_pool(&pool, (pool_layout)random_below(POOL_LAYOUT_COUNT), ONE_OF(0, 0, 1, 8),
                  one_in(4));
    return pool;
}

/* Sources may repeat. Destinations differ, and some of each are padding or past the pool. */
static hipkv_copy_rows_args any_moves(const hipkv_pool *pool, int64_t bound) {
    const int64_t pairs = 1 + random_below(bound);
    hipkv_copy_rows_args args =
        within(pool, any_vector(pairs), fill_distinct(any_vector(pairs), bound));
    for (int64_t i = 0; i < pairs; i++) {
        set_index(&args.source_slots, i, 0, one_in(8) ? garbage(bound) : random_below(bound));
        if (one_in(8))
            set_index(&args.destination_slots, i, 0, ONE_OF(-1, bound));
    }
    args.live_count = any_live_count(pairs);
    return args;
}

Test(pool_overlap, seeded_formats_layouts_and_garbage) {
    for (int seed = 0; seed < 180; seed++) {
        random_seed(seed);
        const hipkv_pool pool = any_pool(true), whole = any_pool(false);
        const hipkv_copy_rows_args rows = any_moves(&pool, pool.num_pages * pool.page_size);
        const hipkv_copy_rows_args drawn = any_moves(&whole, whole.num_pages);
        const hipkv_copy_pages_args pages = HIPKV_MAKE(
            hipkv_copy_pages_args, .flags = drawn.flags, .source = &whole, .destination = &whole,
            .source_pages = drawn.source_slots, .destination_pages = drawn.destination_slots,
            .live_count = drawn.live_count);
        const hipkv_launch launches[] = {NEW_LAUNCH(copy_rows, &rows),
                                         NEW_LAUNCH(copy_pages, &pages)};
        const char *problem = MIRROR_RUN(copy_rows, &rows, &launches[0]);
        problem = problem ? problem : MIRROR_RUN(copy_pages, &pages, &launches[1]);
        cr_assert_null(problem, "seed %d: %s", seed, problem);
        mirror_free_all();
    }
}

Test(pool_overlap, bad_arguments_are_named) {
    const hipkv_pool keys = new_pool(HIPKV_FORMAT_INDEXER, 2, 2, POOL_LAYER_FIRST);
    hipkv_pool pool = keys;
    hipkv_copy_rows_args good =
        within(&keys, NEW_INDICES(HIPKV_INT32, 0), NEW_INDICES(HIPKV_INT32, 1));
    good.source = &pool;
#define REFUSED(change, ...)                                                                       \
    ASSERT_CHANGE_REFUSED(copy_rows, good, (pool = keys, change), __VA_ARGS__)
    REFUSED((void)0, WORKSPACE, "expected 288");
    REFUSED(pool.format = HIPKV_FORMAT_PLAIN, UNSUPPORTED, "source.format is 0; expected 3");
    REFUSED(pool.format = 99, UNSUPPORTED, "source.format is 99");
    REFUSED(pool.row_bytes = 68, UNSUPPORTED, "source.row_bytes is 68; expected 132");
    REFUSED(pool.row_stride = 144, UNSUPPORTED, "source.row_stride is 144; expected 132");
    REFUSED(pool.row_stride = 128, ARGUMENT, "source.row_stride is 128");
    REFUSED((pool.format = HIPKV_FORMAT_INDEXER_SHUFFLED, pool.page_size = 8), ARGUMENT,
            "expected a multiple of 16");

    const hipkv_copy_pages_args pages =
        HIPKV_MAKE(hipkv_copy_pages_args, .source = &pool, .destination = &keys,
                   .source_pages = good.source_slots, .destination_pages = good.destination_slots);
    pool.page_size = 16;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "source.format is 4; expected 3",
                   hipkv_copy_pages(&pages, NULL));
    pool.format = HIPKV_FORMAT_PLAIN;
    ASSERT_AGREES(copy_pages, &pages, NULL);
    pool.row_stride = 144;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "expected no gaps", hipkv_copy_pages(&pages, NULL));
}
