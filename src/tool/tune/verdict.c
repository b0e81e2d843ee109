#include "tool/tune/verdict.h"

#include <math.h>
#include <stddef.h>

enum { LEAST_UNSEEN_CASES = 6 };

/* One time is good to about 3%, and a mean of several to about 1%. */
static const double WORST_RATIO = 1.03, MEAN_RATIO = 0.99;

static void add(tune_ratios *ratios, double ratio) {
    ratios->count++;
    ratios->log_sum += log(ratio);
    ratios->worst = fmax(ratios->worst, ratio);
}

void tune_count(tune_tally *tally, double ratio, bool is_unseen) {
    add(&tally->all, ratio);
    if (is_unseen)
        add(&tally->unseen, ratio);
}

double tune_mean(tune_ratios ratios) {
    return ratios.count ? exp(ratios.log_sum / ratios.count) : 1;
}

const char *tune_objection(const tune_tally *tally) {
    if (tally->unseen.count < LEAST_UNSEEN_CASES)
        return "too few cases ran";
    if (tally->all.worst > WORST_RATIO)
        return "a case is slower";
    const bool gains = tune_mean(tally->all) < MEAN_RATIO && tune_mean(tally->unseen) < MEAN_RATIO;
    return gains ? NULL : "no gain";
}
