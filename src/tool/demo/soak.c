/* Replays the decode graph for a long time. The job starts over after each `steps` replays, and
 * every step must give the bits that plain launches gave, with no graph and no PDL. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/graph.h"
#include "tool/demo/demo.h"

enum { CHECKED_STEPS = 16 };

typedef struct memory_use {
    int64_t device, host;
} memory_use;

static memory_use memory_in_use(void) {
    size_t available = 0, total = 0;
    HIP_MUST(hipMemGetInfo(&available, &total));
    char text[128] = "", *resident_pages = text;
    FILE *file = fopen("/proc/self/statm", "r");
    if (file && fgets(text, sizeof text, file))
        strtoll(text, &resident_pages, 10);
    if (file)
        fclose(file);
    return (memory_use){(int64_t)(total - available),
                        strtoll(resident_pages, NULL, 10) * sysconf(_SC_PAGESIZE)};
}

/* The caches become NaN again, so that no earlier round can stand in for a write. */
static void start_over(const demo_layer *layer, const demo_pass *prompts, hipkv_tensor indptr,
                       const demo_pass *step) {
    hipStream_t stream = layer->launch.stream;
    const hipkv_cache *caches[] = {&layer->tokens.cache, &layer->indexer.cache,
                                   &layer->chosen_from->cache};
    for (int i = 0; i < COUNT_OF(caches); i++)
        HIP_MUST(hipMemsetAsync(caches[i]->data, 0xFF, cache_bytes(caches[i]), stream));
    HIP_MUST(hipMemcpyAsync(layer->seq_lens.data, layer->job->prompt_lengths,
                            (size_t)layer->job->sequences * sizeof(int32_t), hipMemcpyDefault,
                            stream));
    run_prefill(layer, prompts, indptr);
    run_advance(layer, step);
}

bool soak(const demo_layer *layer, const demo_pass *prompts, hipkv_tensor indptr,
          const demo_pass *step, attention_error *error) {
    const demo_job *job = layer->job;
    const hipkv_tensor *out = &step->attention.out;
    const size_t bytes = (size_t)(out->shape[0] * out->strides[0]) * hipkv_dtype_size(out->dtype);
    char *expected = must_calloc((size_t)job->steps, bytes), *found = NULL;
    HIP_MUST(hipHostAlloc((void **)&found, (size_t)job->steps * bytes, 0));

    demo_layer plain = *layer;
    plain.launch.flags = 0;
    start_over(&plain, prompts, indptr, step);
    for (int i = 0, checked = 0; i < job->steps; i++) {
        run_decode_step(&plain, step);
        memcpy(expected + (size_t)i * bytes, mirror_download(out->data, bytes), bytes);
        if (i % (1 + job->steps / CHECKED_STEPS) == 0) {
            const int sequence = checked++ % job->sequences;
            check_row(layer, step, sequence, sequence, job->prompt_lengths[sequence] + i, error);
        }
    }

    hipStream_t stream = layer->launch.stream;
    begin_capture(stream);
    run_decode_step(layer, step);
    hipGraphExec_t replay = end_capture(stream);
    memory_use first = {0};
    int wrong = 0;
    for (int done = 0; done < job->replays; done += job->steps) {
        const int count = job->replays - done < job->steps ? job->replays - done : job->steps;
        start_over(layer, prompts, indptr, step);
        for (size_t at = 0; at < (size_t)count * bytes; at += bytes) {
            HIP_MUST(hipGraphLaunch(replay, stream));
            HIP_MUST(hipMemcpyAsync(found + at, out->data, bytes, hipMemcpyDefault, stream));
        }
        HIP_MUST(hipStreamSynchronize(stream));
        for (size_t at = 0; at < (size_t)count * bytes; at += bytes)
            wrong += memcmp(found + at, expected + at, bytes) != 0;
        first = done ? first : memory_in_use();
    }
    const memory_use last = memory_in_use();
    printf("soak     %d of %d replays differ from plain launches: %s\n", wrong, job->replays,
           wrong ? "FAILED" : "ok");
    printf("memory   since the first round, %+lld KiB on the device and %+lld KiB on the host\n",
           (long long)(last.device - first.device) / 1024,
           (long long)(last.host - first.host) / 1024);
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipHostFree(found));
    free(expected);
    return !wrong;
}
