/* What every call has in common, shown on MLA set and get. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "harness/graph.h"
#include "harness/probe.h"

TestSuite(call, .fini = mirror_free_all);

enum { WIDTH = 64, ROWS = 40 };

/* It points into itself. */
typedef struct gather {
    hipkv_cache cache;
    hipkv_mla_get_args args;
} gather;

static void make_gather(gather *g, int64_t rows) {
    g->cache = HIPKV_MAKE(hipkv_cache, .dtype = HIPKV_BF16, .page_size = 16,
                          .num_pages = rows / 16 + 1, .nope_dim = WIDTH);
    allocate_cache(&g->cache, 0);
    random_bytes(mirror_host(g->cache.data), cache_bytes(&g->cache));
    g->args = HIPKV_MAKE(hipkv_mla_get_args, .cache = &g->cache,
                         .slots = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, rows), rows),
                         .nope = NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, rows, WIDTH));
}

Test(call, a_struct_from_an_older_header_gets_defaults_for_the_rest) {
    gather g;
    make_gather(&g, ROWS);
    hipkv_mla_get_args older = g.args;
    older.struct_size = offsetof(hipkv_mla_get_args, live_count);
    memset((char *)&older + older.struct_size, 0xFF, sizeof older - older.struct_size);
    mirror_upload();
    ASSERT_SUCCESS(hipkv_mla_get(&older, NULL));
    reference_mla_get(&g.args, NULL);
    ASSERT_NONE(mirror_difference());
}

Test(call, a_struct_from_a_newer_header_passes_only_with_its_new_fields_zero) {
    gather g;
    make_gather(&g, ROWS);
    struct {
        hipkv_mla_get_args known;
        uint64_t added;
    } newer = {g.args, 1};
    newer.known.struct_size = sizeof newer;
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "this release knows only",
                   hipkv_mla_get(&newer.known, NULL));
    newer.added = 0;
    ASSERT_AGREES(mla_get, &newer.known, NULL);
}

Test(call, an_answer_stays_within_the_caller_s_struct) {
    gather g;
    make_gather(&g, ROWS);
    hipkv_plan plan = {.struct_size = offsetof(hipkv_plan, kernel), .kernel = "untouched"};
    mirror_upload();
    ASSERT_SUCCESS(hipkv_mla_get(&g.args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
    ASSERT_NONE(mirror_difference());
    cr_assert(plan.struct_size == offsetof(hipkv_plan, kernel) && plan.num_kernels == 1);
    cr_assert_str_eq(plan.kernel, "untouched");
}

Test(call, bad_structs_launches_and_tensors_are_named) {
    gather g;
    make_gather(&g, ROWS);
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "hipkv_mla_get: args is null", hipkv_mla_get(NULL, NULL));
    FOR_EACH (uint32_t, size, 0, 12, 1 << 20)
        ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.struct_size = size, ARGUMENT,
                              "args.struct_size is");
    ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.live_count = (int32_t *)((char *)g.cache.data + 2),
                          ARGUMENT, "live_count is at");
    ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.slots.dtype = 99, UNSUPPORTED,
                          "slots has type unknown");
    ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.slots.rank = 99, ARGUMENT,
                          "slots has 99 dimensions");
    ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.slots.shape[0] = -1, ARGUMENT,
                          "slots has shape [-1]");
    ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.slots.shape[0] = INT64_C(1) << 31, UNSUPPORTED,
                          "at most 2147483647");
    FOR_EACH (int64_t, stride, INT64_MAX, INT64_MIN, INT64_C(1) << 54)
        ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.nope.strides[0] = stride, UNSUPPORTED,
                              "nope spans too much");
    ASSERT_CHANGE_REFUSED(mla_get, g.args, bad.nope.strides[0] = -(INT64_C(1) << 46), ARGUMENT,
                          "reach below address 0");

#define LAUNCH_REFUSED(fragment, launch)                                                           \
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, fragment, hipkv_mla_get(&g.args, &(launch)))
    LAUNCH_REFUSED("launch.struct_size is 0", (hipkv_launch){0});
    LAUNCH_REFUSED("launch.flags is 0x80000000", HIPKV_MAKE(hipkv_launch, .flags = 1U << 31));
    LAUNCH_REFUSED("launch.fault is at",
                   HIPKV_MAKE(hipkv_launch, .fault = (hipkv_fault *)((char *)g.cache.data + 4)));
    LAUNCH_REFUSED("launch.plan.struct_size is 0",
                   HIPKV_MAKE(hipkv_launch, .plan = &(hipkv_plan){0}));
    cr_assert_eq(hipGetLastError(), hipSuccess);
    ASSERT_AGREES(mla_get, &g.args, NULL);
}

Test(call, zero_strides_mean_dense_and_negative_ones_run_backwards) {
    gather g;
    make_gather(&g, ROWS);
    memset(g.args.nope.strides, 0, sizeof g.args.nope.strides);
    ASSERT_AGREES(mla_get, &g.args, NULL);
    g.args.nope.data = device_element(&g.args.nope, ROWS - 1, WIDTH - 1, 0);
    g.args.nope.strides[0] = -WIDTH;
    g.args.nope.strides[1] = -1;
    ASSERT_AGREES(mla_get, &g.args, NULL);
}

/* The capture sees three slots, and the replay all of them. */
Test(call, the_first_call_of_a_process_can_be_captured) {
    enum { SLOTS = 2048 };
    gather g;
    make_gather(&g, SLOTS);
    for (int64_t i = 3; i < SLOTS; i++)
        set_index(&g.args.slots, i, 0, -1);
    mirror_upload();
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    begin_capture(stream);
    ASSERT_SUCCESS(hipkv_mla_get(&g.args, &HIPKV_MAKE(hipkv_launch, .stream = stream)));
    hipGraphExec_t replay = end_capture(stream);
    ASSERT_NONE(mirror_difference());
    fill_distinct(g.args.slots, SLOTS);
    mirror_upload();
    HIP_MUST(hipGraphLaunch(replay, stream));
    reference_mla_get(&g.args, NULL);
    ASSERT_NONE(mirror_difference());
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(call, a_launch_past_the_grid_limit_becomes_several) {
    setenv("HIPKV_EMULATOR_MAX_BLOCKS", "2", true);
    gather g;
    make_gather(&g, 1000);
    ASSERT_AGREES(mla_get, &g.args, NULL);
}

enum { THREADS = 4 };
static pthread_barrier_t start;

/* Returns null if all went well. */
static void *call_from_thread(void *number) {
    const int index = *(int *)number;
    int devices = 0;
    HIP_MUST(hipGetDeviceCount(&devices));
    HIP_MUST(hipSetDevice(index % devices));
    gather g;
    make_gather(&g, ROWS + index);
    pthread_barrier_wait(&start);
    bool is_right =
        !MIRROR_RUN(mla_get, &g.args, NULL) && current_device().index == index % devices;

    g.args.slots.rank = 10 + index;
    is_right &= hipkv_mla_get(&g.args, NULL) == HIPKV_ERROR_ARGUMENT;
    pthread_barrier_wait(&start);
    char own[64];
    snprintf(own, sizeof own, "slots has %d dimensions", 10 + index);
    is_right &= strstr(hipkv_last_error(), own) != NULL;
    mirror_free_all();
    return is_right ? NULL : number;
}

Test(call, threads_make_first_calls_together_and_keep_their_own_errors) {
    pthread_t threads[THREADS];
    int numbers[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        numbers[i] = i;
        cr_assert_eq(pthread_create(&threads[i], NULL, call_from_thread, &numbers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        void *failure = NULL;
        pthread_join(threads[i], &failure);
        cr_assert_null(failure, "thread %d", i);
    }
    cr_assert_str_empty(hipkv_last_error());
}

#ifdef HK_EMULATOR /* which always has two devices */
Test(call, another_device_s_memory_or_stream_is_refused) {
    gather there, here;
    hipStream_t stream = NULL;
    HIP_MUST(hipSetDevice(1));
    HIP_MUST(hipStreamCreate(&stream));
    make_gather(&there, ROWS);
    HIP_MUST(hipSetDevice(0));
    make_gather(&here, ROWS);
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .stream = stream);
    ASSERT_REFUSED(HIPKV_ERROR_WRONG_DEVICE, "is on device 1; the current device is 0",
                   hipkv_mla_get(&there.args, &launch));
    ASSERT_REFUSED(HIPKV_ERROR_RUNTIME, "the launch failed", hipkv_mla_get(&here.args, &launch));
    cr_assert_eq(hipGetLastError(), hipSuccess);
    cr_assert_eq(current_device().index, 0);
    HIP_MUST(hipSetDevice(1));
    ASSERT_AGREES(mla_get, &there.args, &launch);
    HIP_MUST(hipStreamDestroy(stream));
}
#endif
