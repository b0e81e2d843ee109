/* Rows come in batches. A batch's blocks read its lengths, and take equal shares of its work. */
#ifndef HK_PARAMS_SELECT_INDEXER_SCORES_H
#define HK_PARAMS_SELECT_INDEXER_SCORES_H

#include "params/select/chunk.h"
#include "params/select/indexer.h"

enum {
    HK_SCORES_BATCH = 512, /* rows, and threads in a block */
    HK_SCORES_STEP = 256,  /* keys that a block scores at once */
    HK_SCORES_UNIT = 32,   /* a row's heads are padded to one or two units of so many */
    HK_FILL_COLUMNS = 8192 /* in a block of the kernel that fills the rest */
};

typedef struct hk_scores_params {
    hk_rows rows;
    hk_chunk chunk;           /* row 0 of `scores` is its first */
    hk_progress *progress;    /* optional out: the kernel then scores only the rows that fit... */
    uint32_t workspace_bytes; /* ...in so much of `scores` */
    hk_visible_keys visible;
    hk_view query, weights, scores;
    int32_t heads;
    int32_t width;                       /* of `scores` */
    hk_divisor blocks;                   /* for each batch; in filling, for each row */
    int32_t resident_blocks, all_blocks; /* the most for one batch, and for a chunk */
    hk_divisor run_rows;                 /* the most that share a pass over their keys */
    int32_t reads_keys_once;             /* as a rule, a request's rows are one run */
    int32_t unscored;                    /* a row of no more keys is left out */
    hk_extent *extents;                  /* optional out: one for each of `rows` */
    hk_view query_scales;                /* in MXFP4 */
    int64_t key_scale_stride;            /* likewise: within a row, unless the keys are shuffled */
    int32_t has_scale_words;             /* likewise: a key's scales are one aligned word */
    int32_t skips_folding;               /* Hopper then multiplies all of MXFP4 in bf16 */
} hk_scores_params;

HIPKV_INLINE int32_t hk_blocks_a_batch(const hk_scores_params *p, int32_t rows) {
    const int32_t blocks = p->all_blocks / ((rows - 1) / HK_SCORES_BATCH + 1);
    return blocks < p->resident_blocks ? blocks : p->resident_blocks;
}

/* Whole batches if one fits, or else whole runs. */
HIPKV_INLINE int32_t hk_rows_in_chunk(int32_t fitting, int32_t rows) {
    enum { LONGEST_COMMON_RUN = 16 };
    const int32_t unit = fitting >= HK_SCORES_BATCH      ? (int)HK_SCORES_BATCH
                         : fitting >= LONGEST_COMMON_RUN ? (int)LONGEST_COMMON_RUN
                                                         : 1;
    return fitting >= rows ? rows : fitting & -unit;
}

typedef struct hk_scores_variant {
    hk_kernel kernels[2];       /* the first takes only the usual call: see indexer_scores.c */
    hk_kernel *later_chunks;    /* of `select`, with the same products: see later_chunks.h */
    hk_kernel *listed;          /* likewise: see listed_scores.h */
    int32_t units;              /* that fit in shared memory */
    uint32_t two_block_targets; /* whose compute unit has the registers for two blocks */
} hk_scores_variant;

/* Those that multiply in fp8 wave by wave, if they can. On NVIDIA that instruction is converted to
 * fp16 from Hopper on, or has not been measured. */
enum { HK_SCORES_FP8_TARGETS = HK_CDNA | HK_RDNA };

/* Those whose compute unit has the registers for two blocks of that kernel, but the shared memory
 * only if they hold fewer rows. */
enum { HK_SCORES_SHORT_TARGETS = HK_GFX942 };

/* Those on which MXFP4's usual keys are not shuffled, and have dense scales. */
enum { HK_FLAT_MXFP4_TARGETS = HK_NVIDIA };

/* The first takes every call. The others need aligned keys in the chip's own encoding, and slot 0.
 */
HK_EXTERN hk_scores_variant hk_scores_fp16, hk_scores_fp8, hk_scores_fp8_short, hk_scores_hopper;
/* A target has one of these. Their first kernels also need aligned keys, and slot 0. */
HK_EXTERN hk_scores_variant hk_scores_decoded_mxfp4, hk_scores_hopper_mxfp4, hk_scores_native_mxfp4;
HK_EXTERN hk_kernel hk_scores_fill_kernel;

#endif
