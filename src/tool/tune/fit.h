/* Fitting the planner's model to measured times. It needs no device. */
#ifndef HK_TOOL_TUNE_FIT_H
#define HK_TOOL_TUNE_FIT_H

#include "ops/attention/tuning.h"

typedef struct tune_sample {
    hk_attention_trace trace;
    double ns;
    double weight; /* 1 at most */
} tune_sample;

/* The costs that explain the samples best. Where these say nothing, they stay near `built_in`. */
hk_costs tune_fit(const hk_costs *built_in, const tune_sample *samples, int count);

/* How far off the estimates are: 0.1 for a mean factor of 1.1. It needs at least one sample. */
double tune_model_error(const hk_costs *costs, const tune_sample *samples, int count);

#endif
