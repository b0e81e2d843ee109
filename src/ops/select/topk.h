/* Top-k as a step of other operations. */
#ifndef HK_OPS_SELECT_TOPK_H
#define HK_OPS_SELECT_TOPK_H

#include "core/call.h"
#include "params/select/topk.h"

/* The workspace that one row needs between levels: a multiple of 16 bytes. */
int64_t hk_topk_row_bytes(int64_t columns, int64_t k);

/* Into params, whose k must be set. */
void hk_check_forced_keys(hk_call *call, int32_t first_keys, int32_t latest_keys,
                          hk_topk_params *params);

/* Queues every level for `rows` rows from params.first_row on. Sets next, level and segments. */
void hk_launch_topk(hk_call *call, hk_topk_params params, int64_t rows, char *workspace);

/* Of a row of four-byte elements. Rows start on cache lines if the workspace does. */
static inline int64_t hk_workspace_row_bytes(int64_t columns) {
    return hk_ceil_div(columns, 32) * 128;
}

/* A matrix of four-byte elements from the front of the workspace, which is null while planning. */
static inline hk_view hk_take_rows(char **workspace, hipkv_dtype dtype, int64_t rows,
                                   int64_t columns) {
    const hk_view view = {*workspace, {hk_workspace_row_bytes(columns), 4}, dtype, true};
    if (*workspace)
        *workspace += rows * view.strides[0];
    return view;
}

/* The view without its first rows. */
static inline hk_view hk_skip_rows(hk_view view, int64_t rows) {
    if (view.data)
        view.data += rows * view.strides[0];
    return view;
}

#endif
