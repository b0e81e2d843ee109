/* The emulator must refuse what a GPU refuses, and expose what a GPU would let pass by luck. Its
 * kernels here are plain C functions. */
#ifdef HK_EMULATOR
#include <stdlib.h>

#include "check.h"
#include "harness/graph.h"
#include "machine.h"

enum { WAVE = EMULATED_WAVE_SIZE };

typedef void kernel_body(const void *parameters, int64_t first_block);

static hipError_t launch_on(hipStream_t stream, const emulated_kernel *kernel, uint32_t blocks,
                            uint32_t threads, size_t shared_bytes, int parameter) {
    void *arguments[] = {&parameter, &(int64_t){0}};
    return hipLaunchKernel(kernel, (dim3){blocks, 1, 1}, (dim3){threads, 1, 1}, arguments,
                           shared_bytes, stream);
}

static hipError_t launch(kernel_body *body, uint32_t blocks, uint32_t threads,
                         size_t shared_bytes) {
    return launch_on(NULL, &(emulated_kernel){body, sizeof(int)}, blocks, threads, shared_bytes, 1);
}

#define KERNEL(name)                                                                               \
    static void name(__attribute__((unused)) const void *parameters,                               \
                     __attribute__((unused)) int64_t first_block)
#define THREAD (hipkv_emulator_thread()->index)

#define ASSERT_FAILS(call, error, fragment)                                                        \
    do {                                                                                           \
        cr_assert_eq(call, error);                                                                 \
        cr_assert_not_null(strstr(hipGetErrorString(error), fragment), "%s",                       \
                           hipGetErrorString(error));                                              \
        cr_assert_eq(hipGetLastError(), error);                                                    \
        cr_assert_eq(hipGetLastError(), hipSuccess);                                               \
    } while (0)

static int total;

KERNEL(add_parameter) {
    total += *(const int *)parameters;
}

Test(emulator, a_launch_past_the_target_s_limits_is_refused) {
    const hipError_t refused = hipErrorInvalidConfiguration;
    ASSERT_FAILS(launch(add_parameter, 0, WAVE, 0), refused, "the grid");
    ASSERT_FAILS(launch(add_parameter, 1 << 22, 1024, 0), refused, "the grid");
    ASSERT_FAILS(launch(add_parameter, 1, 1024 + WAVE, 0), refused, "the block");
    ASSERT_FAILS(launch(add_parameter, 1, WAVE / 2, 0), refused, "the block");
    ASSERT_FAILS(launch(add_parameter, 1, WAVE, EMULATED_SHARED_BYTES + 1), refused, "more LDS");
    setenv("HIPKV_EMULATOR_MAX_BLOCKS", "2", true);
    ASSERT_FAILS(launch(add_parameter, 3, WAVE, 0), refused, "the grid");
    cr_assert_eq(total, 0);
    cr_assert_eq(launch(add_parameter, 2, 1024, EMULATED_SHARED_BYTES), hipSuccess);
    cr_assert_eq(total, 2048);
}

static void one_operation(void *const *lanes) {
    total += lanes != NULL;
}

static void another_operation(void *const *lanes) {
    total -= lanes != NULL;
}

KERNEL(one_lane_leaves_early) {
    if (THREAD != 3)
        hipkv_emulator_wave_operation(one_operation, NULL);
}

KERNEL(lanes_disagree) {
    hipkv_emulator_wave_operation(THREAD % 2 ? one_operation : another_operation, NULL);
}

KERNEL(one_lane_skips_a_barrier) {
    if (THREAD != 3)
        hipkv_emulator_block_barrier();
}

KERNEL(one_wave_leaves_early) {
    if (THREAD < WAVE)
        return;
    hipkv_emulator_block_barrier();
    hipkv_emulator_wave_operation(one_operation, NULL);
}

Test(emulator, divergence_within_a_wave_fails_the_launch_and_no_later_one) {
    const hipError_t failed = hipErrorLaunchFailure;
    ASSERT_FAILS(launch(one_lane_leaves_early, 1, WAVE, 0), failed, "divergent wave operation");
    ASSERT_FAILS(launch(lanes_disagree, 1, WAVE, 0), failed, "divergent wave operation");
    ASSERT_FAILS(launch(one_lane_skips_a_barrier, 1, WAVE, 0), failed, "divergent barrier");
    cr_assert_eq(launch(one_wave_leaves_early, 1, 3 * WAVE, 0), hipSuccess);
    cr_assert_eq(total, 2);
}

/* Counts the threads that miss what the other wave wrote. */
KERNEL(swap_between_waves) {
    char *shared = hipkv_emulator_thread()->shared;
    shared[THREAD] = 0;
    if (*(const int *)parameters)
        hipkv_emulator_block_barrier();
    total += shared[THREAD ^ WAVE] != 0;
}

Test(emulator, a_missing_barrier_shows_in_every_block) {
    const emulated_kernel kernel = {swap_between_waves, sizeof(int)};
    cr_assert_eq(launch_on(NULL, &kernel, 3, 2 * WAVE, 256, true), hipSuccess);
    cr_assert_eq(total, 0);
    cr_assert_eq(launch_on(NULL, &kernel, 3, 2 * WAVE, 256, false), hipSuccess);
    cr_assert_eq(total, 3 * WAVE);
}

static uint32_t first_to_run;

KERNEL(note_the_first) {
    if (total++ == 0)
        first_to_run = hipkv_emulator_thread()->block << 16 | THREAD;
}

static uint32_t first_under_seed(const char *seed) {
    setenv("HIPKV_EMULATOR_SEED", seed, true);
    total = 0;
    cr_assert_eq(launch(note_the_first, 16, 8 * WAVE, 0), hipSuccess);
    cr_assert_eq(total, 16 * 8 * WAVE);
    return first_to_run;
}

Test(emulator, a_seed_reorders_blocks_waves_and_lanes_repeatably) {
    cr_assert_eq(first_under_seed("0"), 0);
    uint32_t seen = 0;
    FOR_EACH (const char *, seed, "1", "2", "3", "4") {
        const uint32_t first = first_under_seed(seed);
        cr_assert_eq(first_under_seed(seed), first);
        seen |= first;
    }
    cr_assert(seen >> 16 && (seen & 0xFFFF) / WAVE && seen % WAVE);
}

Test(emulator, a_graph_runs_only_when_replayed_and_keeps_its_arguments) {
    const emulated_kernel kernel = {add_parameter, sizeof(int)};
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    begin_capture(stream);
    HIP_MUST(launch_on(stream, &kernel, 1, WAVE, 0, 1));
    HIP_MUST(launch_on(stream, &kernel, 1, WAVE, 0, 10));
    hipGraphExec_t replay = end_capture(stream);
    for (int replays = 0; replays < 3; replays++) {
        cr_assert_eq(total, 11 * WAVE * replays);
        HIP_MUST(hipGraphLaunch(replay, stream));
    }
    HIP_MUST(hipGraphExecDestroy(replay));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(emulator, allocating_or_waiting_spoils_a_capture) {
    hipStream_t stream = NULL;
    hipGraph_t graph = NULL;
    void *memory = NULL, *unused = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    HIP_MUST(hipMalloc(&memory, 4));
#define SPOILS(call)                                                                               \
    do {                                                                                           \
        begin_capture(stream);                                                                     \
        ASSERT_FAILS(call, hipErrorStreamCaptureUnsupported, "during capture");                    \
        ASSERT_FAILS(hipStreamEndCapture(stream, &graph), hipErrorStreamCaptureInvalidated,        \
                     "spoiled");                                                                   \
    } while (0)
    SPOILS(hipMalloc(&unused, 4));
    SPOILS(hipHostAlloc(&unused, 4, 0));
    SPOILS(hipFree(memory));
    SPOILS(hipMemcpy(&total, memory, 4, hipMemcpyDefault));
    SPOILS(hipDeviceSynchronize());
    SPOILS(hipStreamSynchronize(stream));
    SPOILS(launch(add_parameter, 1, WAVE, 0));
    cr_assert_eq(total, 0);
    HIP_MUST(hipFree(memory));
    HIP_MUST(hipStreamDestroy(stream));
}

Test(emulator, memory_starts_as_garbage_and_is_freed_as_what_it_is) {
    void *device = NULL, *pinned = NULL;
    HIP_MUST(hipMalloc(&device, 64));
    HIP_MUST(hipHostAlloc(&pinned, 64, 0));
    cr_assert_eq(*(int *)device, -1);
    ASSERT_FAILS(hipFree(pinned), hipErrorInvalidValue, "such an allocation");
    ASSERT_FAILS(hipHostFree(device), hipErrorInvalidValue, "such an allocation");
    ASSERT_FAILS(hipFree((char *)device + 1), hipErrorInvalidValue, "such an allocation");
    ASSERT_FAILS(hipSetDevice(EMULATED_DEVICES), hipErrorInvalidDevice, "no such device");
    HIP_MUST(hipFree(device));
    HIP_MUST(hipHostFree(pinned));
}
#else
typedef int only_the_emulator_has_these_tests;
#endif
