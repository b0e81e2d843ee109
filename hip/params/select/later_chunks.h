/* Only the device knows how many chunks the rows need. So one kernel both scores and chooses for
 * all chunks after the first, and ends at once if there are none. */
#ifndef HK_PARAMS_SELECT_LATER_CHUNKS_H
#define HK_PARAMS_SELECT_LATER_CHUNKS_H

#include "params/select/indexer_scores.h"
#include "params/select/topk.h"

typedef struct hk_later_chunks_params {
    hk_scores_params scoring; /* as for the first chunk */
    hk_topk_params topk;      /* with one block a row */
} hk_later_chunks_params;

HK_EXTERN hk_kernel hk_later_chunks_fp16, hk_later_chunks_fp8, hk_later_chunks_hopper,
    hk_later_chunks_hopper_mxfp4;

#endif
