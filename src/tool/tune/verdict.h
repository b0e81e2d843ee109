/* Whether a class of calls gets the fitted costs. */
#ifndef HK_TOOL_TUNE_VERDICT_H
#define HK_TOOL_TUNE_VERDICT_H

#include <stdbool.h>

/* A ratio is a case's time with the fitted costs, over that with the built-in ones. */
typedef struct tune_ratios {
    int count;
    double log_sum, worst;
} tune_ratios;

typedef struct tune_tally {
    tune_ratios all, unseen; /* the fit used none of the latter */
} tune_tally;

void tune_count(tune_tally *tally, double ratio, bool is_unseen);

/* Geometric. */
double tune_mean(tune_ratios ratios);

/* Null if the fitted costs are to be used, else why not. */
const char *tune_objection(const tune_tally *tally);

#endif
