#include "harness/indexer_samples.h"
#include "tool/selftest/selftest.h"

enum { ROWS = 2, KEYS = 700, BLOCKS = 40, BLOCK_SIZE = 8, K = 16 };

/* One layer chooses blocks from its scores, and then keys among those. Each encoding is some chip's
 * own, and so has a kernel of its own. */
static const char *selftest_candidates(void) {
    for (int i = 0; i < 2; i++) {
        indexer_sample sample;
        make_queries(&sample, i ? HIPKV_FP8_E4M3_FNUZ : HIPKV_FP8_E4M3, LAYOUT_DENSE, ROWS, 32);
        make_paged_keys(&sample, HIPKV_FORMAT_INDEXER, 16, ROWS, KEYS);
        sample.keys.ends = NEW_INDICES(HIPKV_INT32, KEYS - 3, 21);
        const hipkv_top_blocks_args top =
            HIPKV_MAKE(hipkv_top_blocks_args, .ends = sample.keys.ends, .block_size = BLOCK_SIZE,
                       .starts = NEW_INDICES(HIPKV_INT32, 0, 3),
                       .scores = fill_normal(
                           NEW_TENSOR(i ? HIPKV_BF16 : HIPKV_FP32, LAYOUT_DENSE, ROWS, KEYS), 1),
                       .blocks = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS, BLOCKS));
        hipkv_launch launch = NEW_LAUNCH(top_blocks, &top);
        RETURN_PROBLEM(MIRROR_RUN(top_blocks, &top, &launch));
        const hipkv_mask_blocks_args mask =
            HIPKV_MAKE(hipkv_mask_blocks_args, .scores = top.scores, .starts = top.starts,
                       .ends = top.ends, .blocks = top.blocks, .block_size = BLOCK_SIZE);
        RETURN_PROBLEM(MIRROR_RUN(mask_blocks, &mask, NULL));
        hipkv_select_args select = select_args_for(&sample, K, K);
        select.blocks = top.blocks;
        select.block_size = BLOCK_SIZE;
        select.top_keys = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, ROWS, K);
        select.top_scores = NEW_TENSOR(HIPKV_FP32, LAYOUT_DENSE, ROWS, K);
        launch = NEW_LAUNCH(select, &select);
        RETURN_PROBLEM(MIRROR_RUN(select, &select, &launch));
    }
    return NULL;
}

const selftest candidates_selftests[] = {SELFTEST(candidates), {0}};
