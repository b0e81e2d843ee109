/* Threads with a stream each share nothing but the library. */
#include <pthread.h>

#include "attention_check.h"

enum { THREADS = 8, ROWS = 3, KEYS = 130, SLOTS = 128 };

typedef struct worker {
    pthread_barrier_t *start;
    int seed;
    bool has_failed;
    uint64_t digest;
} worker;

/* A write, a selection, and attention with its merge, each fed by the one before. */
static void *run_steps(void *argument) {
    worker *self = argument;
    random_seed((uint64_t)self->seed);
    MAKE_SAMPLE(sample, .rows = ROWS, .heads = 2 + self->seed, .keys = KEYS);
    const hipkv_mla_set_args write =
        HIPKV_MAKE(hipkv_mla_set_args, .cache = &sample.cache,
                   .slots = fill_distinct(NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, SLOTS), SLOTS),
                   .nope = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, SLOTS, 512), 1));
    sample.keys.slots = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS, 100);
    const hipkv_topk_args select =
        HIPKV_MAKE(hipkv_topk_args, .indices = sample.keys.slots,
                   .scores = fill_normal(NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, ROWS, SLOTS), 1));
    sample.args.splits = 2;
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    sample.launch.stream = stream;
    sample.launch.flags = HIPKV_LAUNCH_PDL;
    self->has_failed = add_sparse_mla_workspace(&sample.args, &sample.launch) != NULL;
    const size_t bytes = bytes_of(&sample.args.out), rounds = has_small_sizes() ? 2 : 200;
    uint8_t *results = mirror_alloc_unwatched(rounds * bytes);
    mirror_upload();

    if (self->start)
        pthread_barrier_wait(self->start);
    for (size_t round = 0; round < rounds; round++) {
        self->has_failed |= hipkv_mla_set(&write, &sample.launch) ||
                            hipkv_topk(&select, &sample.launch) ||
                            hipkv_sparse_mla(&sample.args, &sample.launch);
        HIP_MUST(hipMemcpyAsync(results + round * bytes, sample.args.out.data, bytes,
                                hipMemcpyDefault, stream));
    }
    self->digest = add_to_digest(0, results, rounds * bytes);
    mirror_download(sample.cache.data, cache_bytes(&sample.cache));
    mirror_download(select.indices.data, bytes_of(&select.indices));
    self->has_failed |= sparse_mla_difference(&sample.args, &sample.launch) != NULL;
    HIP_MUST(hipStreamDestroy(stream));
    mirror_free_all();
    return NULL;
}

Test(streams, eight_threads_on_eight_streams_give_the_bits_of_one) {
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, THREADS);
    pthread_t threads[THREADS];
    worker together[THREADS];
    for (int i = 0; i < THREADS; i++) {
        together[i] = (worker){.start = &start, .seed = i};
        cr_assert_eq(pthread_create(&threads[i], NULL, run_steps, &together[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++) {
        worker alone = {.seed = i};
        run_steps(&alone);
        cr_assert(!alone.has_failed && !together[i].has_failed, "thread %d", i);
        cr_assert_eq(together[i].digest, alone.digest, "thread %d", i);
    }
}
