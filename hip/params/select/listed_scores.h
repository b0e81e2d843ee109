/* Scores of the keys in each row's candidate blocks. Column i is a key of its block i / block_size.
 */
#ifndef HK_PARAMS_SELECT_LISTED_SCORES_H
#define HK_PARAMS_SELECT_LISTED_SCORES_H

#include "params/select/candidates.h"
#include "params/select/indexer_scores.h"

typedef struct hk_listed_scores_params {
    hk_scores_params scoring; /* its `blocks` are those for each row */
    hk_block_lists lists;
    int32_t part_columns; /* of one block of threads: whole steps */
    int32_t fills_rest;   /* a column with no key gets -inf */
    int32_t *ids;         /* optional out, laid out as the scores are: each column's key, or -1 */
} hk_listed_scores_params;

HK_EXTERN hk_kernel hk_listed_scores_fp16, hk_listed_scores_fp8, hk_listed_scores_hopper,
    hk_listed_scores_decoded_mxfp4, hk_listed_scores_hopper_mxfp4, hk_listed_scores_native_mxfp4;

#endif
