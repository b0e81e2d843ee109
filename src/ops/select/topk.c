#include "ops/select/topk.h"

#include <hipkv/topk.h>

#include "core/convert.h"
#include "core/ranges.h"

/* A chunk of rows has this much workspace, unless one row alone needs more. */
enum { WORKSPACE_BYTES = 64 << 20 };

/* The columns of the level after one of `columns`; 0 if that is the last. */
static int64_t next_columns(int64_t columns, int64_t k) {
    return columns > HK_TOPK_SEGMENT ? hk_ceil_div(columns, HK_TOPK_SEGMENT) * k : 0;
}

int64_t hk_topk_row_bytes(int64_t columns, int64_t k) {
    int64_t bytes = 0;
    while ((columns = next_columns(columns, k)))
        bytes += 2 * hk_workspace_row_bytes(columns);
    return bytes;
}

void hk_launch_topk(hk_call *call, hk_topk_params params, int64_t rows, char *workspace) {
    const hk_device *device = hk_current_device(call);
    const bool has_caller_ids = params.given.ids.dtype != HIPKV_DTYPE_NONE;
    for (int64_t columns = params.ranges.columns; device; params.level++) {
        const bool is_short = columns <= HK_TOPK_SHORT_SEGMENT && rows > device->compute_units;
        params.segments = hk_divisor_of(hk_ceil_div(columns, HK_TOPK_SEGMENT));
        columns = next_columns(columns, params.k);
        params.next.scores = hk_take_rows(&workspace, HIPKV_FP32, rows, columns);
        params.next.ids = hk_take_rows(&workspace, HIPKV_INT32, rows, columns);
        hk_kernel *kernels = has_caller_ids ? hk_topk_with_ids_kernels
                             : is_short     ? hk_topk_short_kernels
                                            : hk_topk_kernels;
        const bool is_usual =
            params.given.scores.dtype == HIPKV_FP32 && !params.first_keys && !params.latest_keys;
        hk_launch(call, &kernels[!is_usual], rows * params.segments.value, &params);
        if (columns == 0)
            break;
        params.given = params.next;
        params.first_keys = params.latest_keys = 0;
    }
}

void hk_check_forced_keys(hk_call *call, int32_t first_keys, int32_t latest_keys,
                          hk_topk_params *params) {
    hk_check_range(call, "first_keys", first_keys, 0, params->k);
    hk_check_range(call, "latest_keys", latest_keys, 0, (int64_t)params->k - first_keys);
    params->first_keys = first_keys;
    params->latest_keys = latest_keys;
}

static hk_candidates skip_rows(hk_candidates candidates, int64_t rows) {
    return (hk_candidates){hk_skip_rows(candidates.scores, rows),
                           hk_skip_rows(candidates.ids, rows)};
}

hipkv_status hipkv_topk(const hipkv_topk_args *given, const hipkv_launch *launch) {
    hipkv_topk_args args;
    hk_call call = HK_BEGIN(args, given, HIPKV_TOPK_BY_SCORE, launch);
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
                             .k = (int32_t)k,
                             .is_by_score = (args.flags & HIPKV_TOPK_BY_SCORE) != 0};
    hk_check_forced_keys(&call, args.first_keys, args.latest_keys, &params);
    HK_SUPPORT(&call, !ids.view.dtype || !(args.first_keys || args.latest_keys),
               "ids is set; expected no first_keys or latest_keys with it");
    const int64_t requests = hk_count_requests(&params.ranges, rows);
    params.ranges.starts =
        hk_check_index_vector(&call, "starts", &args.starts, HK_OPTIONAL, requests);
    params.ranges.ends = hk_check_index_vector(&call, "ends", &args.ends, HK_OPTIONAL, requests);
    if (call.status)
        return hk_end(&call);

    const int64_t row_bytes = hk_topk_row_bytes(columns, k);
    const int64_t bytes = hk_min(rows * row_bytes, hk_max(WORKSPACE_BYTES, row_bytes));
    char *workspace = hk_claim_workspace(&call, (size_t)bytes);
    const int64_t chunk_rows = row_bytes ? bytes / row_bytes : rows;
    hk_check_row_chunks(&call, rows, chunk_rows);
    for (int64_t first = 0; first < rows && !call.status; first += chunk_rows) {
        params.first_row = (int32_t)first;
        params.given = skip_rows((hk_candidates){scores.view, ids.view}, first);
        params.chosen = skip_rows((hk_candidates){top_scores.view, indices.view}, first);
        hk_launch_topk(&call, params, hk_min(chunk_rows, rows - first), workspace);
    }
    return hk_end(&call);
}
