/* Rows come in batches. A batch's blocks read its lengths, and take equal shares of its work. */
#ifndef HK_PARAMS_SELECT_INDEXER_SCORES_H
#define HK_PARAMS_SELECT_INDEXER_SCORES_H

#include "params/select/indexer.h"

enum {
    HK_SCORES_BATCH = 512, /* rows, and threads in a block */
    HK_SCORES_STEP = 256,  /* keys that a block scores at once */
    HK_SCORES_UNIT = 32,   /* a row's heads are padded to one or two units of so many */
    HK_FILL_COLUMNS = 8192 /* in a block of the kernel that fills the rest */
};

typedef struct hk_scores_params {
    hk_rows rows;
    int32_t first_row, end_row; /* row 0 of `scores` is first_row */
    hk_visible_keys visible;
    hk_view query, weights, scores;
    int32_t heads;
    int32_t width;       /* of `scores` */
    hk_divisor blocks;   /* for each batch; in filling, for each row */
    hk_divisor run_rows; /* the most that share a pass over their keys */
    int32_t unscored;    /* a row of no more keys is left out */
    hk_extent *extents;  /* optional out: one for each of `rows` */
} hk_scores_params;

typedef struct hk_scores_variant {
    hk_kernel kernels[2];       /* the first takes only keys of 128 elements, and fp32 scores */
    int32_t units;              /* that fit in shared memory */
    uint32_t two_block_targets; /* whose compute unit has the registers for two blocks */
} hk_scores_variant;

/* Those that multiply in fp8 wave by wave, if they can. On NVIDIA that instruction is converted to
 * fp16 from Hopper on, or has not been measured. */
enum { HK_SCORES_FP8_TARGETS = HK_CDNA | HK_RDNA };

/* Those whose compute unit has the registers for two blocks of that kernel, but the shared memory
 * only if they hold fewer rows. */
enum { HK_SCORES_SHORT_TARGETS = HK_GFX942 };

/* The first takes every call. The others need aligned keys in the chip's own encoding, and slot 0.
 */
HK_EXTERN hk_scores_variant hk_scores_fp16, hk_scores_fp8, hk_scores_fp8_short, hk_scores_hopper;
HK_EXTERN hk_kernel hk_scores_fill_kernel;

#endif
