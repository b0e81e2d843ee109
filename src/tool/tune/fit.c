/* The model has minima and maxima in it, so the fit is a search along one cost at a time, which
 * needs no derivatives. Only ratios matter, so errors and steps are logarithms. */
#include "tool/tune/fit.h"

#include <math.h>

#include "ops/attention/cost_file.h"

enum { ROUNDS = 150, TARGET_COSTS = 4, EVERY_KERNEL = -1 };

/* An error past this counts in proportion and not squared, so that a stray time does little harm.
 */
static const double SMALL_ERROR = 0.05;
/* Of the pull to the built-in costs. It decides only what the samples leave open. */
static const double PRIOR_WEIGHT = 0.01;

typedef struct unknown {
    float *value;
    float built_in;
    hk_cost_range range;
    float offset;     /* added before a step scales it, so that it can leave zero */
    int kernel_index; /* whose samples it bears on */
    double step;
} unknown;

typedef struct problem {
    hk_costs costs;
    const tune_sample *samples;
    int count;
} problem;

static double error_of(const hk_costs *costs, const tune_sample *sample) {
    return log(hipkv_private_estimate_ns(&sample->trace, costs) / sample->ns);
}

double tune_model_error(const hk_costs *costs, const tune_sample *samples, int count) {
    double errors = 0, weights = 0;
    for (int i = 0; i < count; i++) {
        errors += samples[i].weight * fabs(error_of(costs, &samples[i]));
        weights += samples[i].weight;
    }
    return expm1(errors / weights);
}

/* The part of the loss that depends on `u`. */
static double loss_of(const problem *p, const unknown *u) {
    const double drift = log((double)(*u->value + u->offset) / (u->built_in + u->offset));
    double loss = PRIOR_WEIGHT * drift * drift;
    for (const tune_sample *sample = p->samples; sample < p->samples + p->count; sample++)
        if (u->kernel_index == EVERY_KERNEL || u->kernel_index == sample->trace.choice.kernel_index)
            loss += sample->weight * hypot(error_of(&p->costs, sample), SMALL_ERROR);
    return loss;
}

static float within(hk_cost_range range, double value) {
    return (float)fmin(fmax(value, range.least), range.most);
}

/* A step that helps grows. One that does not is undone, and turns round and shrinks. */
static void try_step(problem *p, unknown *u) {
    const float before = *u->value;
    const double loss = loss_of(p, u);
    *u->value = within(u->range, (before + u->offset) * exp(u->step) - u->offset);
    const bool helps = loss_of(p, u) < loss;
    if (!helps)
        *u->value = before;
    u->step = copysign(fmin(fmax(fabs(u->step) * (helps ? 2 : 0.6), 1e-3), 0.5),
                       helps ? u->step : -u->step);
}

static unknown unknown_at(float *value, hk_cost_range range, float offset, int kernel_index) {
    return (unknown){value, *value, range, offset, kernel_index, .step = 0.2};
}

/* A kernel that was not timed slows down as much as the worst that was, in its variant or else in
 * any. So it cannot overtake one on no evidence. */
static void guess_untimed(const hk_costs *built_in, const bool *is_timed, int index,
                          hk_costs *costs) {
    hk_kernel_costs *guess = &costs->kernels[index];
    bool has_timed_sibling = false;
    for (int i = 0; i < costs->num_kernels; i++)
        has_timed_sibling |= is_timed[i] && costs->kernels[i].variant == guess->variant;
    double slowdown = 0;
    for (int i = 0; i < costs->num_kernels; i++)
        if (is_timed[i] && (!has_timed_sibling || costs->kernels[i].variant == guess->variant)) {
            slowdown = fmax(slowdown, costs->kernels[i].key_ns / built_in->kernels[i].key_ns);
            guess->start_ns = fmaxf(guess->start_ns, costs->kernels[i].start_ns);
        }
    if (slowdown > 0)
        guess->key_ns = within(HK_KEY_NS_RANGE, guess->key_ns * slowdown);
}

hk_costs tune_fit(const hk_costs *built_in, const tune_sample *samples, int count) {
    problem p = {*built_in, samples, count};
    hk_costs *costs = &p.costs;
    bool is_timed[HK_MAX_COSTED_KERNELS] = {0};
    for (int i = 0; i < count; i++)
        is_timed[samples[i].trace.choice.kernel_index] = true;

    /* They end with an empty one. */
    unknown unknowns[TARGET_COSTS + 2 * HK_MAX_COSTED_KERNELS + 1] = {
        unknown_at(&costs->block_ns, HK_OVERHEAD_NS_RANGE, 100, EVERY_KERNEL),
        unknown_at(&costs->block_head_ns, HK_OVERHEAD_NS_RANGE, 10, EVERY_KERNEL),
        unknown_at(&costs->combine_ns, HK_OVERHEAD_NS_RANGE, 100, EVERY_KERNEL),
        unknown_at(&costs->unit_bytes_per_ns, HK_BYTES_PER_NS_RANGE, 0, EVERY_KERNEL)};
    int num_unknowns = TARGET_COSTS;
    for (int i = 0; i < costs->num_kernels; i++)
        if (is_timed[i]) {
            hk_kernel_costs *kernel = &costs->kernels[i];
            unknowns[num_unknowns++] = unknown_at(&kernel->key_ns, HK_KEY_NS_RANGE, 0, i);
            unknowns[num_unknowns++] = unknown_at(&kernel->start_ns, HK_OVERHEAD_NS_RANGE, 1000, i);
        }
    for (int round = 0; round < ROUNDS; round++)
        for (unknown *u = unknowns; u->value; u++)
            try_step(&p, u);

    for (int i = 0; i < costs->num_kernels; i++)
        if (!is_timed[i])
            guess_untimed(built_in, is_timed, i, costs);
    return *costs;
}
