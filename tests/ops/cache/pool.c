/* Copying and zeroing pages and rows, on the device and to and from the host. */
#include "reference/pool.h"

#include "check.h"
#include "harness/draws.h"
#include "harness/graph.h"

TestSuite(pool, .fini = mirror_free_all);

static hipkv_pool new_pool(int32_t layers, int64_t pages, int32_t page_size, int64_t row_bytes,
                           pool_layout layout, bool is_pinned) {
    hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .num_layers = layers, .num_pages = pages,
                                 .page_size = page_size, .row_bytes = row_bytes);
    allocate_pool(&pool, layout, 0, is_pinned);
    return pool;
}

static hipkv_copy_pages_args pages_of(const hipkv_pool *source, hipkv_tensor source_pages,
                                      const hipkv_pool *destination, hipkv_tensor pages) {
    return HIPKV_MAKE(hipkv_copy_pages_args, .source = source, .source_pages = source_pages,
                      .destination = destination, .destination_pages = pages);
}

static hipkv_copy_rows_args as_rows(hipkv_copy_pages_args pages) {
    return HIPKV_MAKE(hipkv_copy_rows_args, .source = pages.source,
                      .source_slots = pages.source_pages, .destination = pages.destination,
                      .destination_slots = pages.destination_pages, .live_count = pages.live_count);
}

static const char *bytes_at(const hipkv_pool *pool, int64_t offset) {
    return mirror_host((char *)pool->data + offset);
}

Test(pool, host_layouts_hold_the_documented_bytes) {
    const hipkv_pool device = new_pool(3, 5, 4, 656, POOL_LAYER_FIRST, false);
    const hipkv_pool host = new_pool(3, 2, 4, 656, POOL_PAGE_FIRST, true);
    const hipkv_copy_pages_args out =
        pages_of(&device, NEW_INDICES(HIPKV_INT64, 4), &host, NEW_INDICES(HIPKV_INT32, 1));
    ASSERT_AGREES(copy_pages, &out, NULL);
    for (int layer = 0; layer < 3; layer++)
        cr_assert_arr_eq(bytes_at(&host, (1 * 3 + layer) * 2624),
                         bytes_at(&device, (layer * 5 + 4) * 2624), 2624);

    /* Slot 6 is row 2 of page 1. */
    const hipkv_copy_rows_args in =
        as_rows(pages_of(&host, NEW_INDICES(HIPKV_INT32, 6), &device, NEW_INDICES(HIPKV_INT32, 1)));
    ASSERT_AGREES(copy_rows, &in, NULL);
    for (int layer = 0; layer < 3; layer++)
        cr_assert_arr_eq(bytes_at(&device, layer * 5 * 2624 + 656),
                         bytes_at(&host, (1 * 3 + layer) * 2624 + 2 * 656), 656);
}

Test(pool, zeroing_a_padded_page_changes_only_its_payload) {
    const hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .data = mirror_alloc((size_t)5 * 38016),
                                       .num_pages = 5, .row_bytes = 2048, .page_stride = 38016);
    const hipkv_zero_pages_args args =
        HIPKV_MAKE(hipkv_zero_pages_args, .pool = &pool, .pages = NEW_INDICES(HIPKV_INT32, 3, -1));
    ASSERT_AGREES(zero_pages, &args, NULL);
    for (int64_t i = 0; i < INT64_C(5) * 38016; i++)
        if (*bytes_at(&pool, i) != (i >= 114048 && i <= 116095 ? 0 : MIRROR_SENTINEL))
            cr_assert_fail("byte %d", (int)i);
}

Test(pool, all_layers_take_one_launch_up_to_192_listed) {
    FOR_EACH (int32_t, layers, 61, 192, 193, 400)
        FOR_EACH (pool_layout, layout, POOL_LISTED, POOL_PAGE_FIRST) {
            const hipkv_pool from = new_pool(layers, 3, 2, 16, POOL_LAYER_FIRST, false);
            const hipkv_pool to = new_pool(layers, 3, 2, 16, layout, false);
            const hipkv_copy_pages_args args = pages_of(&from, NEW_INDICES(HIPKV_INT32, 2, 2), &to,
                                                        NEW_INDICES(HIPKV_INT32, 0, 1));
            hipkv_plan plan = HIPKV_INIT(hipkv_plan);
            ASSERT_SUCCESS(hipkv_copy_pages(&args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
            cr_assert_eq(plan.num_kernels, layout == POOL_LISTED ? (layers + 191) / 192 : 1);
            ASSERT_AGREES(copy_pages, &args, NULL);
            mirror_free_all();
        }
}

Test(pool, the_fault_names_the_pair_and_its_side) {
    const hipkv_pool pool = new_pool(2, 4, 2, 16, POOL_LISTED, false);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    const hipkv_copy_pages_args pages =
        pages_of(&pool, NEW_INDICES(HIPKV_INT64, 0, 8, (INT64_C(1) << 32) + 1), &pool,
                 NEW_INDICES(HIPKV_INT32, 4, 1, 2));
    const hipkv_copy_rows_args rows = as_rows(pages);
    ASSERT_AGREES(copy_rows, &rows, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_SLOT, 1, 0);
    ASSERT_AGREES(copy_pages, &pages, &launch);
    ASSERT_FAULT(&launch, HIPKV_FAULT_PAGE, 0, 1);
}

Test(pool, a_graph_keeps_its_own_list_of_layers) {
    const hipkv_pool pool = new_pool(3, 4, 2, 16, POOL_LISTED, false);
    const hipkv_pool host = new_pool(3, 4, 2, 16, POOL_PAGE_FIRST, true);
    void *layers[3] = {pool.layers[0], pool.layers[1], pool.layers[2]};
    hipkv_pool passing = pool;
    passing.layers = layers;
    hipkv_copy_pages_args args =
        pages_of(&passing, NEW_INDICES(HIPKV_INT32, 0), &host, NEW_INDICES(HIPKV_INT32, 1));
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_copy_pages(&args, &HIPKV_MAKE(hipkv_launch, .stream = stream)));
    hipGraphExec_t replay = end_capture(stream);
    memset((void *)layers, 0, sizeof layers);
    set_index(&args.source_pages, 0, 0, 3);
    mirror_upload();
    HIP_MUST(hipGraphLaunch(replay, stream));
    args.source = &pool;
    reference_copy_pages(&args, NULL);
    ASSERT_NONE(mirror_difference());
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(pool, pages_and_layers_past_4_gib_are_reached) {
    enum { PAGES = 4097, BYTES = 1152 };
    hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .num_layers = 2, .num_pages = PAGES,
                                 .row_bytes = BYTES, .page_stride = 1 << 20);
    pool.data = mirror_alloc_unwatched((size_t)2 * PAGES << 20);
    for (int32_t layer = 0; layer < 2; layer++)
        FOR_EACH (int64_t, page, 0, 1, 2047, 2048, 4096) {
            mirror_watch(pool_row(&pool, layer, page), (size_t)2 * BYTES);
            random_bytes(mirror_host(pool_row(&pool, layer, page)), BYTES);
        }
    const hipkv_tensor far = NEW_INDICES(HIPKV_INT32, 4096, 2048);
    const hipkv_tensor near = NEW_INDICES(HIPKV_INT32, 1, 2047);
    const hipkv_copy_pages_args pages = pages_of(&pool, far, &pool, near);
    ASSERT_AGREES(copy_pages, &pages, NULL);
    const hipkv_zero_pages_args zero =
        HIPKV_MAKE(hipkv_zero_pages_args, .pool = &pool, .pages = far);
    ASSERT_AGREES(zero_pages, &zero, NULL);
    const hipkv_copy_rows_args rows = as_rows(pages_of(&pool, near, &pool, far));
    ASSERT_AGREES(copy_rows, &rows, NULL);
}

static hipkv_pool any_pool(int32_t layers, int64_t units, int32_t page_size, int64_t row_bytes) {
    hipkv_pool pool = HIPKV_MAKE(hipkv_pool, .num_layers = layers, .num_pages = units,
                                 .page_size = page_size, .row_bytes = row_bytes);
    allocate_pool(&pool, (pool_layout)random_below(POOL_LAYOUT_COUNT), ONE_OF(0, 0, 1, 8, 32),
                  one_in(2));
    return pool;
}

/* No entry in range appears twice. */
static hipkv_tensor any_indices(int64_t count, int64_t bound) {
    const hipkv_tensor indices = fill_distinct(any_vector(count), bound);
    for (int64_t i = 0; i < count; i++) {
        const int64_t distinct = get_index(&indices, i, 0);
        set_index(&indices, i, 0, garbage(bound));
        if (!one_in(8) || (uint64_t)get_index(&indices, i, 0) < (uint64_t)bound)
            set_index(&indices, i, 0, distinct);
    }
    return indices;
}

static const char *run_any_moves(void) {
    const int32_t layers = (int32_t)ONE_OF(1, 2, 5), page_size = (int32_t)ONE_OF(1, 2, 11, 33);
    const int64_t row_bytes = ONE_OF(1, 7, 16, 132, 584, page_size > 2 ? 656 : 6160);
    const int64_t pairs = any_size(row_bytes > 16 ? 12 : 200), pages = pairs + random_below(3);
    const hipkv_pool from = any_pool(layers, pages + 1, page_size, row_bytes);
    const hipkv_pool to = any_pool(layers, pages, page_size, row_bytes);
    const hipkv_pool other = any_pool(layers, pages, 3, row_bytes);
    const hipkv_launch launches[] = {
        HIPKV_MAKE(hipkv_launch, .fault = new_fault()),
        HIPKV_MAKE(hipkv_launch, .fault = new_fault(), .flags = HIPKV_LAUNCH_PDL),
        HIPKV_MAKE(hipkv_launch, .fault = one_in(4) ? NULL : new_fault())};
    hipkv_copy_pages_args copy =
        pages_of(&from, any_indices(pairs, pages + 1), &to, any_indices(pairs, pages));
    hipkv_copy_rows_args rows = as_rows(pages_of(&to, any_indices(pairs, pages * page_size), &other,
                                                 any_indices(pairs, pages * 3)));
    hipkv_zero_pages_args zero =
        HIPKV_MAKE(hipkv_zero_pages_args, .pool = &from, .pages = copy.source_pages);
    copy.live_count = rows.live_count = zero.live_count = any_live_count(pairs);
    const char *problem = MIRROR_RUN(copy_pages, &copy, &launches[0]);
    problem = problem ? problem : MIRROR_RUN(copy_rows, &rows, &launches[1]);
    return problem ? problem : MIRROR_RUN(zero_pages, &zero, &launches[2]);
}

Test(pool, seeded_shapes_layouts_and_garbage) {
    for (int seed = 0; seed < 150; seed++) {
        random_seed(seed);
        const char *problem = run_any_moves();
        cr_assert_null(problem, "seed %d: %s", seed, problem);
        mirror_free_all();
    }
}

Test(pool, no_pairs_and_queries_need_no_memory) {
    const hipkv_pool pool =
        HIPKV_MAKE(hipkv_pool, .num_layers = 61, .num_pages = 1000, .row_bytes = 73728);
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    const hipkv_launch query = HIPKV_MAKE(hipkv_launch, .plan = &plan);
    hipkv_zero_pages_args args = HIPKV_MAKE(hipkv_zero_pages_args, .pool = &pool,
                                            .pages = hipkv_tensor_1d(NULL, HIPKV_INT32, 0));
    const hipkv_copy_pages_args copy = pages_of(&pool, args.pages, &pool, args.pages);
    ASSERT_SUCCESS(hipkv_zero_pages(&args, NULL));
    ASSERT_SUCCESS(hipkv_copy_pages(&copy, NULL));
    args.pages.shape[0] = 1000;
    ASSERT_SUCCESS(hipkv_zero_pages(&args, &query));
    cr_assert_str_eq(plan.kernel, "pool_copy");
    args.pages.shape[0] = INT32_MAX / (61 * 12) + 1;
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "times num_layers", hipkv_zero_pages(&args, &query));
}

Test(pool, bad_arguments_are_named) {
    const hipkv_pool good_pool = new_pool(2, 4, 2, 16, POOL_LAYER_FIRST, false);
    hipkv_pool pool = good_pool;
    const hipkv_copy_pages_args good =
        pages_of(&pool, NEW_INDICES(HIPKV_INT32, 0), &good_pool, NEW_INDICES(HIPKV_INT32, 1));
    char pageable[2 * 4 * 2 * 16];
    void *layers[] = {good_pool.data, NULL};
#define REFUSED(change, ...)                                                                       \
    ASSERT_CHANGE_REFUSED(copy_pages, good, (pool = good_pool, change), __VA_ARGS__)
    REFUSED(bad.destination = NULL, ARGUMENT, "destination is null");
    REFUSED(bad.source_pages.shape[0] = 2, ARGUMENT, "source_pages has shape [2]; expected [1]");
    REFUSED(pool.data = NULL, ARGUMENT, "source is null");
    REFUSED(pool.data = pageable, WRONG_DEVICE, "source starts in pageable memory");
    REFUSED(pool.layers = layers, ARGUMENT, "both data and layers");
    REFUSED((pool.data = NULL, pool.layers = layers), ARGUMENT, "source.layers[1] is null");
    REFUSED((pool.data = NULL, pool.layers = layers, layers[1] = pageable), WRONG_DEVICE,
            "layer 1 of source starts in pageable memory");
    void *three[] = {good_pool.data, pageable, pool_row(&good_pool, 1, 0)};
    const hipkv_pool mixed =
        HIPKV_MAKE(hipkv_pool, .layers = three, .num_layers = 3, .num_pages = 4, .row_bytes = 32);
    REFUSED(bad.source = bad.destination = &mixed, WRONG_DEVICE, "layer 1 of destination starts");
    REFUSED(pool.num_layers = 1, ARGUMENT, "source.num_layers is 1; expected 2");
    REFUSED(pool.num_layers = -1, ARGUMENT, "source.num_layers is -1");
    REFUSED(pool.page_size = 1, ARGUMENT, "source.page_size * row_bytes is 16; expected 32");
    REFUSED(pool.row_bytes = 0, ARGUMENT, "source.row_bytes is 0");
    REFUSED(pool.num_pages = INT64_C(1) << 30, UNSUPPORTED, "source.num_pages is 1073741824");
    REFUSED(pool.page_stride = 31, ARGUMENT, "source.page_stride is 31");
    REFUSED(pool.layer_stride = 127, ARGUMENT, "expected its layers not to overlap");
    REFUSED(pool.flags = 1, ARGUMENT, "source.flags is 1");
    pool = good_pool;
    pool.row_bytes = 8;
    ASSERT_CHANGE_REFUSED(copy_rows, as_rows(good), (void)0, ARGUMENT,
                          "source.row_bytes is 8; expected 16");
}
