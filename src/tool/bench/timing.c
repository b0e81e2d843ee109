#include <math.h>
#include <time.h>

#include "harness/graph.h"
#include "probes/floors.h"
#include "tool/bench/bench.h"

enum { REPLAYS = 9, REPLAY_BYTES = 400 * 1000 * 1000, LEAST_CALLS = 8 };

int bench_choose_calls(bench_case *bench, int64_t bytes_a_call) {
    const int64_t calls = REPLAY_BYTES / (bytes_a_call > 0 ? bytes_a_call : 1);
    const int64_t bounded = calls < LEAST_CALLS       ? LEAST_CALLS
                            : calls > BENCH_MAX_CALLS ? BENCH_MAX_CALLS
                                                      : calls;
    return bench->calls = has_small_sizes() ? 2 : (int)bounded;
}

/* Full load lowers a chip's clocks within some 50 ms, which would slow the next cases. */
static void cool_down(double busy_us) {
    if (!runs_on_cpu())
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e3 * fmin(4 * busy_us, 999e3))}, NULL);
}

/* Ends the capture, and returns the time of one call. */
static double time_capture(const bench_case *bench) {
    hipGraphExec_t replay = end_capture(bench->launch.stream);
    if (!runs_on_cpu()) /* the first replay also uploads the graph */
        HIP_MUST(hipGraphLaunch(replay, bench->launch.stream));
    const double us = time_replays(replay, bench->launch.stream, runs_on_cpu() ? 1 : REPLAYS);
    HIP_MUST(hipGraphExecDestroy(replay));
    cool_down(us * (REPLAYS + 1));
    return us / bench->calls;
}

void bench_begin_timing(bench_case *bench) {
    if (bench->calls == 0)
        bench_fail(bench, "its family did not call bench_choose_calls");
    bench->plan = HIPKV_INIT(hipkv_plan);
    bench->launch.plan = &bench->plan;
    bench->call = 0;
}

bool bench_continue_timing(bench_case *bench, hipkv_status status) {
    hipkv_launch *launch = &bench->launch;
    if (status != HIPKV_SUCCESS) {
        if (!launch->plan)
            HIP_MUST(hipGraphExecDestroy(end_capture(launch->stream)));
        bench_fail(bench, "%s", hipkv_last_error());
    }
    if (launch->plan) {
        launch->plan = NULL;
        if (bench->plan.workspace_bytes > launch->workspace_bytes) {
            launch->workspace_bytes = bench->plan.workspace_bytes;
            launch->workspace = bench_alloc(bench, launch->workspace_bytes);
        }
        begin_capture(launch->stream);
        return true;
    }
    if (++bench->call < bench->calls)
        return true;
    bench->result.us = time_capture(bench);
    bench->result.kernel = bench->plan.kernel;
    return false;
}

/* Floors run without PDL. */
static void launch_floor(const bench_case *bench, hk_kernel *kernel, int64_t items,
                         int64_t items_a_block, const void *params) {
    HIP_MUST(probe_launch(kernel, (items + items_a_block - 1) / items_a_block, params,
                          &HIPKV_MAKE(hipkv_launch, .stream = bench->launch.stream)));
}

void bench_copy_floor(bench_case *bench, int64_t bytes) {
    if (bench->options->no_floor)
        return;
    const int64_t pieces = (bytes + 15) / 16;
    const hipkv_tensor from =
        generate_normal(BENCH_TENSOR(bench, HIPKV_BF16, bench->calls, 8 * pieces), 0, 1);
    const hipkv_tensor to = BENCH_TENSOR(bench, HIPKV_BF16, bench->calls, 8 * pieces);
    begin_capture(bench->launch.stream);
    for (int call = 0; call < bench->calls; call++) {
        const hk_copy_floor_params params = {device_element(&to, call, 0, 0),
                                             device_element(&from, call, 0, 0), pieces};
        launch_floor(bench, &hk_copy_floor_kernel, pieces, HK_COPY_FLOOR_PIECES, &params);
    }
    bench->result.floor_us = time_capture(bench);
}

static struct hk_gathered gathered(const hipkv_keys *keys) {
    const hipkv_cache *cache = keys->cache;
    const int64_t page_stride = (int64_t)cache_bytes(cache) / cache->num_pages;
    const int64_t row_stride = cache_row(cache, 1) - cache_row(cache, 0);
    return (struct hk_gathered){cache->data,
                                hipkv_addressing_of(cache->page_size, page_stride, row_stride),
                                keys->slots.data, keys->slots.shape[0] * keys->slots.shape[1]};
}

void bench_gather_floor(bench_case *bench, const hipkv_keys *keys, const hipkv_keys *extra_keys,
                        int step) {
    if (bench->options->no_floor)
        return;
    hk_gather_floor_params params = {.row_pieces =
                                         hk_divisor_of((int64_t)cache_row_bytes(keys->cache) / 16),
                                     .sink = bench_alloc(bench, sizeof(uint32_t))};
    /* A block reads its rows in rounds, and takes more rounds only once there are blocks to spare.
     */
    const int64_t rows = gathered(keys).count + (extra_keys ? gathered(extra_keys).count : 0);
    const int round_rows = HK_GATHER_FLOOR_PIECES / params.row_pieces.value;
    params.block_rows = round_rows;
    while (params.block_rows + round_rows <= HK_GATHER_FLOOR_MOST_ROWS &&
           rows / params.block_rows > INT64_C(64) * current_device().compute_units)
        params.block_rows += round_rows;
    begin_capture(bench->launch.stream);
    for (int64_t call = 0; call < bench->calls; call++) {
        params.parts[0] = gathered(&keys[call * step]);
        if (extra_keys)
            params.parts[1] = gathered(&extra_keys[call * step]);
        launch_floor(bench, &hk_gather_floor_kernel, rows, params.block_rows, &params);
    }
    bench->result.floor_us = time_capture(bench);
}
