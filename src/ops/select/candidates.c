#include "ops/select/candidates.h"

#include <hipkv/candidates.h>
#include <inttypes.h>

#include "core/convert.h"
#include "core/ranges.h"
#include "ops/select/topk.h"

hk_block_lists hk_check_block_lists(hk_call *call, const hipkv_tensor *blocks, int64_t block_size,
                                    uint32_t usage, int64_t rows) {
    const hk_tensor lists =
        hk_check_tensor(call, "blocks", blocks, HK_INDEX_TYPES | usage, HK_SHAPE(rows, HK_ANY));
    if (hk_is_given(blocks))
        hk_check_size(call, "block_size", block_size, 1, HIPKV_MAX_BLOCK_SIZE);
    else
        HK_REQUIRE(call, !block_size, "block_size is %" PRId64 "; expected blocks with it",
                   block_size);
    if (!call->status)
        hk_check_limit(call, "the number of keys in a row's blocks", lists.shape[1] * block_size,
                       HIPKV_MAX_SCORES);
    if (call->status)
        return (hk_block_lists){.block_size = hk_divisor_of(1)};
    return (hk_block_lists){lists.view, hk_divisor_of(block_size), (int32_t)lists.shape[1]};
}

/* One operation writes the scores, and the other the blocks. */
static hk_candidates_params check_candidates(hk_call *call, const hipkv_mask_blocks_args *args,
                                             uint32_t scores_usage) {
    const hk_tensor scores = hk_check_tensor(
        call, "scores", &args->scores, HK_UNSCALED_TYPES | scores_usage, HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t rows = scores.shape[0];
    hk_candidates_params params = {.rows = hk_check_rows(call, rows, args->live_count),
                                   .scores = scores.view};
    params.ranges =
        hk_check_ranges(call, rows, args->rows_per_request, "the width of scores", scores.shape[1]);
    hk_check_bounds(call, &params.ranges, rows, &args->starts, &args->ends);
    params.lists =
        hk_check_block_lists(call, &args->blocks, args->block_size, scores_usage ^ HK_OUTPUT, rows);
    return params;
}

/* A row's parts loop over its real blocks, so a wide row needs no more than fill the device. */
static void launch_maxima(hk_call *call, hk_candidates_params *params, int64_t most_blocks) {
    enum { PARTS_A_UNIT = 16 };
    const int64_t rows = params->rows.count;
    const hk_device *device = rows ? hk_current_device(call) : NULL;
    if (!device)
        return;
    const int64_t parts = hk_min(hk_ceil_div(most_blocks, HK_CANDIDATES_THREADS),
                                 (int64_t)device->compute_units * PARTS_A_UNIT / rows);
    params->parts = hk_divisor_of(hk_max(parts, 1));
    hk_launch(call, &hk_block_maxima_kernel, rows * params->parts.value, params);
}

hipkv_status hipkv_top_blocks(const hipkv_top_blocks_args *given, const hipkv_launch *launch) {
    hipkv_top_blocks_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    const hipkv_mask_blocks_args same = {.scores = args.scores,
                                         .starts = args.starts,
                                         .ends = args.ends,
                                         .blocks = args.blocks,
                                         .block_size = args.block_size,
                                         .rows_per_request = args.rows_per_request,
                                         .live_count = args.live_count};
    hk_candidates_params params = check_candidates(&call, &same, 0);
    const int64_t rows = params.rows.count, k = params.lists.count;
    hk_check_limit(&call, "the number of rows", rows, INT32_MAX);
    hk_check_size(&call, "k, the width of blocks,", k, 1, HIPKV_MAX_TOPK);
    if (call.status)
        return hk_end(&call);

    /* The workspace holds top-k's parts, the maxima and their counts. */
    const int64_t most_blocks = hk_ceil_div(params.ranges.columns, args.block_size);
    const int64_t row_bytes = hk_workspace_row_bytes(most_blocks);
    const int64_t topk_bytes = hk_topk_workspace_bytes(rows, most_blocks, k);
    char *workspace = hk_claim_workspace(&call, (size_t)(topk_bytes + rows * (row_bytes + 4)));
    char *maxima = hk_workspace_at(workspace, topk_bytes);
    params.maxima = (hk_view){maxima, {row_bytes, 4}, HIPKV_FP32, true};
    params.counts = (hk_view){hk_workspace_at(maxima, rows * row_bytes), {4}, HIPKV_INT32, false};
    launch_maxima(&call, &params, most_blocks);
    const hk_topk_params topk = {.rows = params.rows,
                                 .ranges = {.ends = params.counts,
                                            .rows_per_request = hk_divisor_of(1),
                                            .columns = (int32_t)most_blocks},
                                 .chunk = {0, (int32_t)rows, row_bytes},
                                 .given.scores = params.maxima,
                                 .chosen.ids = params.lists.blocks,
                                 .k = (int32_t)k};
    hk_launch_topk(&call, topk, workspace);
    return hk_end(&call);
}

hipkv_status hipkv_mask_blocks(const hipkv_mask_blocks_args *given, const hipkv_launch *launch) {
    hipkv_mask_blocks_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    hk_candidates_params params = check_candidates(&call, &args, HK_OUTPUT);
    /* Even a row of no columns has a part, which finds its faults. */
    params.parts = hk_divisor_of(hk_max(hk_ceil_div(params.ranges.columns, HK_MASK_COLUMNS), 1));
    hk_check_limit(&call, "the number of rows of this width", params.rows.count,
                   INT32_MAX / params.parts.value);
    hk_launch(&call, &hk_mask_blocks_kernel, params.rows.count * params.parts.value, &params);
    return hk_end(&call);
}
