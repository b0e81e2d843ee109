#ifndef HK_PARAMS_STEP_ADVANCE_STEP_H
#define HK_PARAMS_STEP_ADVANCE_STEP_H

#include "params/block_table.h"

/* A thread a request. Few in a block, since each reads a cache line of the table. */
enum { HK_ADVANCE_THREADS = 64 };

typedef struct hk_advance_step_params {
    hk_rows queries;
    hk_table_view table;
    hk_view sampled, accepted, seq_lens, tokens, positions, slots;
    int32_t num_written; /* requests, with those that are only reset */
    int32_t most_accepted;
    int32_t resets_padding;
} hk_advance_step_params;

HK_EXTERN hk_kernel hk_advance_step_kernel;

#endif
