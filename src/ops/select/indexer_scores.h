/* The indexer's scores as a step of other operations. */
#ifndef HK_OPS_SELECT_INDEXER_SCORES_H
#define HK_OPS_SELECT_INDEXER_SCORES_H

#include "core/indexer.h"
#include "params/select/listed_scores.h"

/* Everything but the scores, for all rows. */
hk_scores_params hk_check_scoring(hk_call *call, const hipkv_tensor *query,
                                  const hipkv_tensor *query_scales, const hipkv_tensor *weights,
                                  const hipkv_indexer_keys *keys, const int32_t *live_count,
                                  int64_t most_keys);

/* Chooses the variant, by HIPKV_INDEXER_* flags, and sets the counts of blocks and run_rows.
 * Returns null if it launches nothing. */
const hk_scores_variant *hk_launch_scores(hk_call *call, hk_scores_params *params, uint32_t flags);

/* The optional arguments `blocks` and `block_size`. */
hk_block_lists hk_check_scored_blocks(hk_call *call, const hk_scores_params *params,
                                      const hipkv_tensor *blocks, int64_t block_size);

/* For the rows of its chunk. */
void hk_launch_listed_scores(hk_call *call, hk_listed_scores_params params, uint32_t flags);

#endif
