/* Times each variant with the planner's schedule, and with fixed splits. */
#include <math.h>
#include <string.h>

#include "tool/tune/tune.h"

enum {
    MAX_SAMPLES = 1 << 14,
    MOST_SPLITS = 64,
    /* Schedules past these lose by far, and would take most of the time. */
    MOST_QUERY_TILES = 4,
    MOST_ROUNDS = 3
};

typedef struct sweep {
    tune_sample *samples;
    int count;
} sweep;

/* The model knows one launch and its combine. Splits that were cut short repeat an earlier time. */
static bool is_worth_timing(const bench_case *bench, const hk_attention_choice *c, int splits) {
    return splits == 0 || (bench->plan.num_kernels <= 2 && 2 * c->splits > splits &&
                           c->groups * c->splits <= MOST_ROUNDS * c->resident_splits);
}

static void sweep_variant(bench_case *bench, const attention_job *job, const char *variant) {
    const tune_run *run = bench->options->context;
    sweep *s = run->step;
    const hk_attention_trace planned = tune_trace(bench, job, (attention_setting){variant, 0});
    if (strcmp(bench->plan.kernel, variant) != 0 || planned.choice.query_tiles > MOST_QUERY_TILES)
        return;
    printf("%-34s %-25s", bench->name, variant);
    for (int splits = 0;
         splits <= MOST_SPLITS && s->count < MAX_SAMPLES && tune_clock() < run->deadline;
         splits = splits ? 2 * splits : 1) {
        const attention_setting setting = {variant, splits};
        const hk_attention_trace trace = tune_trace(bench, job, setting);
        if (!is_worth_timing(bench, &trace.choice, splits))
            continue;
        const double us = tune_measure(bench, job, setting);
        printf(" %d:%.2f", splits, us);
        s->samples[s->count++] = (tune_sample){trace, 1e3 * us, .weight = 1};
    }
    putchar('\n');
}

static void sweep_case(bench_case *bench, const attention_job *job) {
    const tune_run *run = bench->options->context;
    const sweep *s = run->step;
    const int first = s->count;
    for (int i = 0; hipkv_sparse_mla_variant(i) && tune_clock() < run->deadline; i++)
        if (strcmp(hipkv_sparse_mla_variant(i), "sparse_mla_plain") != 0)
            sweep_variant(bench, job, hipkv_sparse_mla_variant(i));
    /* The model must be right where the choice is close. */
    double best_ns = INFINITY;
    for (int i = first; i < s->count; i++)
        best_ns = fmin(best_ns, s->samples[i].ns);
    for (int i = first; i < s->count; i++)
        s->samples[i].weight = best_ns / s->samples[i].ns;
}

tune_sample *tune_sweep(tune_run *run, int *count) {
    puts("\nSweep, as splits:microseconds. With 0 splits, the planner chooses them.");
    sweep s = {must_calloc(MAX_SAMPLES, sizeof(tune_sample)), 0};
    const tune_cases cases = tune_sweep_cases();
    run->step = &s;
    tune_run_cases(&cases, sweep_case, run);
    run->step = NULL;
    *count = s.count;
    return s.samples;
}
