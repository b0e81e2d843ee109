#include "ops/select/topk.h"

#include <hipkv/topk.h>

#include "core/convert.h"
#include "core/ranges.h"

/* A part must be worth what joining it costs: a second level, or a cluster's barriers. */
enum { LOG2_LEAST_PART = 15, LOG2_LEAST_CLUSTERED_PART = 14 };
/* So few blocks have a unit each, and gain from parts of half that. */
enum { FEW_BLOCKS = 128 };
/* More blocks than this only share rows that a device would be busy with anyway. */
enum { MOST_SHARING_BLOCKS = 512 };
/* A longer row is worth more blocks than a cluster has. */
enum { MOST_CLUSTERED_COLUMNS = 1 << 22 };

static int64_t most_parts(int64_t columns) {
    return hk_ceil_div(columns, 1 << LOG2_LEAST_PART);
}

int64_t hk_topk_workspace_bytes(int64_t rows, int64_t columns, int64_t k) {
    const int64_t parts = hk_min(rows * most_parts(columns), MOST_SHARING_BLOCKS);
    return most_parts(columns) > 1 ? hk_workspace_row_bytes(2 * parts * k) : 0;
}

static int64_t segment_of(const hk_topk_kernels *kernels) {
    return (int64_t)kernels->usual.threads * HK_TOPK_THREAD_SCORES;
}

/* A unit holds two blocks. */
static bool clusters_fit(const hk_device *device, int64_t rows, int log2, int rounds) {
    return rows << log2 <= INT64_C(2) * device->clustered_units[log2] * rounds;
}

/* A block's second segment costs as much as a block of its own, so a cluster that holds the whole
 * row is best, unless many large ones would queue. */
static int log2_cluster_for(const hk_device *device, int64_t rows, int64_t columns) {
    int whole = 0;
    while (segment_of(hk_topk_small) << whole < columns)
        whole++;
    if (whole == 0 || device->clustered_units[1] == 0 || 2 * rows > device->compute_units)
        return 0;
    if (whole < HK_LOG2_WIDE_CLUSTER &&
        rows << (whole + 1) <= hk_min(FEW_BLOCKS, device->clustered_units[whole + 1]))
        return whole + 1;
    if (whole <= HK_LOG2_WIDE_CLUSTER && clusters_fit(device, rows, whole, 2))
        return whole;
    int log2 = (int)hk_min(whole, HK_LOG2_WIDE_CLUSTER);
    while (log2 > 0 && !clusters_fit(device, rows, log2, 1))
        log2--;
    return log2;
}

/* The second level's one block should have no more to read than each of the first's. */
static int log2_parts_for(const hk_device *device, int64_t rows, int64_t columns, int64_t k) {
    const int64_t idle = hk_min(device->compute_units, MOST_SHARING_BLOCKS) / rows;
    const int64_t most = hk_min(most_parts(columns), idle);
    int log2 = 0;
    while (2 << log2 <= most && k << (log2 + 1) <= columns >> (log2 + 1))
        log2++;
    return log2;
}

static bool has_own_units(const hk_device *device, int64_t rows, int log2_cluster) {
    const int units = log2_cluster ? device->clustered_units[log2_cluster] : device->compute_units;
    return rows << log2_cluster <= units && device->shared_bytes >= HK_TOPK_LONE_BYTES;
}

/* Large blocks win where they hold a row that small ones do not, or have a unit each anyway. */
static hk_topk_kernels *kernels_for(const hk_device *device, int64_t rows, int64_t columns) {
    if (!(device->target & HK_TOPK_SMALL_TARGETS))
        return &hk_topk_large;
    if (columns <= segment_of(&hk_topk_tiny) && rows > 2 * (int64_t)device->compute_units)
        return &hk_topk_tiny;
    const bool suits_small = columns <= segment_of(hk_topk_small) ||
                             (columns > segment_of(&hk_topk_large) && rows > device->compute_units);
    return suits_small ? &hk_topk_small[has_own_units(device, rows, 0)] : &hk_topk_large;
}

static bool is_usual(const hk_topk_params *params) {
    const hk_view *scores = &params->given.scores;
    return scores->dtype == HIPKV_FP32 && scores->strides[1] == sizeof(float) &&
           !params->first_keys && !params->latest_keys && !params->has_caller_ids &&
           !params->is_sorted;
}

static void launch_two_levels(hk_call *call, hk_kernel *kernel, hk_topk_params params, int64_t rows,
                              char *workspace) {
    const int64_t row_bytes = INT64_C(4) * params.k << params.log2_most_parts;
    params.parts.scores = (hk_view){workspace, {row_bytes, 4}, HIPKV_FP32, false};
    params.parts.ids =
        (hk_view){hk_workspace_at(workspace, rows * row_bytes), {row_bytes, 4}, HIPKV_INT32, false};
    hk_launch(call, kernel, rows << params.log2_most_parts, &params);
    params.level = 1;
    params.given = params.parts;
    params.first_keys = params.latest_keys = 0;
    hk_launch(call, kernel, rows, &params);
}

void hk_launch_topk(hk_call *call, hk_topk_params params, char *workspace) {
    const int64_t rows = params.chunk.end_row - params.chunk.first_row;
    const int64_t columns = params.ranges.columns;
    const hk_device *device = rows ? hk_current_device(call) : NULL;
    if (!device)
        return;
    params.has_caller_ids = params.given.ids.dtype != 0;
    params.has_whole_rows = !params.rows.live_count && !params.ranges.starts.dtype &&
                            !params.ranges.ends.dtype && params.ranges.rows_per_request.value == 1;
    params.wants_only_positions =
        hk_is_dense_int32(&params.chosen.ids) && !params.chosen.scores.dtype && !params.is_sorted;
    const bool may_cluster =
        !params.has_caller_ids && !params.is_sorted && columns <= MOST_CLUSTERED_COLUMNS;
    const int log2_cluster = may_cluster ? log2_cluster_for(device, rows, columns) : 0;
    params.log2_most_parts =
        log2_cluster ? log2_cluster : log2_parts_for(device, rows, columns, params.k);
    const bool has_few = rows << log2_cluster <= FEW_BLOCKS;
    params.log2_least_part = log2_cluster ? LOG2_LEAST_CLUSTERED_PART - has_few : LOG2_LEAST_PART;
    hk_topk_kernels *kernels = log2_cluster
                                   ? &hk_topk_clustered[has_own_units(device, rows, log2_cluster)]
                                   : kernels_for(device, rows, columns);
    hk_kernel *kernel = is_usual(&params) ? &kernels->usual : &kernels->general;
    if (params.log2_most_parts > log2_cluster)
        launch_two_levels(call, kernel, params, rows, workspace);
    else
        hk_launch_clusters(call, kernel, rows, log2_cluster, &params);
}

void hk_check_topk_options(hk_call *call, uint32_t flags, int32_t first_keys, int32_t latest_keys,
                           hk_topk_params *params) {
    hk_check_range(call, "first_keys", first_keys, 0, params->k);
    hk_check_range(call, "latest_keys", latest_keys, 0, (int64_t)params->k - first_keys);
    params->first_keys = first_keys;
    params->latest_keys = latest_keys;
    const bool has_any_order = flags & HIPKV_TOPK_ANY_ORDER;
    params->is_by_score = (flags & HIPKV_TOPK_BY_SCORE) != 0;
    params->is_sorted = params->is_by_score || (params->given.ids.dtype && !has_any_order);
    HK_REQUIRE(call, !params->is_by_score || !has_any_order,
               "args.flags asks for the order by score and for any order; expected one of them");
}

hipkv_status hipkv_topk(const hipkv_topk_args *given, const hipkv_launch *launch) {
    hipkv_topk_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_TOPK_BY_SCORE | HIPKV_TOPK_ANY_ORDER, launch);
    const uint32_t fp32 = HK_TYPE(HIPKV_FP32);
    const hk_tensor scores =
        hk_check_tensor(&call, "scores", &args.scores, HK_UNSCALED_TYPES, HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t rows = scores.shape[0], columns = scores.shape[1];
    const hk_tensor ids = hk_check_tensor(
        &call, "ids", &args.ids, HK_TYPE(HIPKV_INT32) | HK_OPTIONAL, HK_SHAPE(rows, columns));
    const hk_tensor indices = hk_check_tensor(&call, "indices", &args.indices,
                                              HK_INDEX_TYPES | HK_OUTPUT, HK_SHAPE(rows, HK_ANY));
    const int64_t k = indices.shape[1];
    hk_check_size(&call, "k, the width of indices,", k, 1, HIPKV_MAX_TOPK);
    const hk_tensor top_scores = hk_check_tensor(&call, "top_scores", &args.top_scores,
                                                 fp32 | HK_OUTPUT | HK_OPTIONAL, HK_SHAPE(rows, k));
    hk_topk_params params = {.rows = hk_check_rows(&call, rows, args.live_count),
                             .ranges = hk_check_ranges(&call, rows, args.rows_per_request,
                                                       "the width of scores", columns),
                             .chunk = {0, (int32_t)rows, scores.view.strides[0]},
                             .given = {scores.view, ids.view},
                             .chosen = {top_scores.view, indices.view},
                             .k = (int32_t)k};
    hk_check_limit(&call, "the number of rows", rows, INT32_MAX);
    hk_check_topk_options(&call, args.flags, args.first_keys, args.latest_keys, &params);
    HK_SUPPORT(&call, !ids.view.dtype || !(args.first_keys || args.latest_keys),
               "ids is set; expected no first_keys or latest_keys with it");
    hk_check_bounds(&call, &params.ranges, rows, &args.starts, &args.ends);
    if (call.status)
        return hk_end(&call);

    const size_t bytes = (size_t)hk_topk_workspace_bytes(rows, columns, k);
    hk_launch_topk(&call, params, hk_claim_workspace(&call, bytes));
    return hk_end(&call);
}
