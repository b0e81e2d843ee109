/* Top-k as a step of other operations. */
#ifndef HK_OPS_SELECT_TOPK_H
#define HK_OPS_SELECT_TOPK_H

#include "core/call.h"
#include "params/select/topk.h"

/* A multiple of 128 bytes. It serves fewer rows and columns too. */
int64_t hk_topk_workspace_bytes(int64_t rows, int64_t columns, int64_t k);

/* Into params, whose k and given ids must be set. */
void hk_check_topk_options(hk_call *call, uint32_t flags, int32_t first_keys, int32_t latest_keys,
                           hk_topk_params *params);

/* For params.chunk. Decides how blocks share its rows. */
void hk_launch_topk(hk_call *call, hk_topk_params params, char *workspace);

/* While planning there is no workspace. */
static inline char *hk_workspace_at(char *workspace, int64_t offset) {
    return workspace ? workspace + offset : NULL;
}

#endif
