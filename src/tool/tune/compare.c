/* Times the planner's choices under both sets of costs, on the same inputs. */
#include <math.h>
#include <stdlib.h>

#include "tool/tune/tune.h"
#include "tool/tune/verdict.h"

typedef struct comparison {
    char table_path[32];
    tune_tally tallies[HK_CALL_CLASSES];
} comparison;

static void compare_case(bench_case *bench, const attention_job *job) {
    const tune_run *run = bench->options->context;
    comparison *c = run->step;
    /* A drift of the clocks then favours neither. */
    enum { BUILT_IN, FITTED };
    static const int turns[] = {BUILT_IN, FITTED, FITTED, BUILT_IN};
    double us[2] = {INFINITY, INFINITY};
    const char *kernels[2] = {"", ""};
    for (int i = 0; i < COUNT_OF(turns); i++) {
        if (hipkv_load_cost_table(turns[i] == FITTED ? c->table_path : NULL) != HIPKV_SUCCESS)
            bench_fail(bench, "%s", hipkv_last_error());
        us[turns[i]] = fmin(us[turns[i]], tune_measure(bench, job, (attention_setting){0}));
        kernels[turns[i]] = bench->result.kernel;
    }
    const double ratio = us[FITTED] / us[BUILT_IN];
    const int call_class = tune_trace(bench, job, (attention_setting){0}).call_class;
    tune_count(&c->tallies[call_class], ratio, run->current->is_unseen);
    printf("%-40s %-6s %9.2f %9.2f %6.3f  %s, %s\n", bench->name,
           run->current->is_unseen ? "unseen" : "swept", us[BUILT_IN], us[FITTED], ratio,
           kernels[BUILT_IN], kernels[FITTED]);
}

static void decide(const comparison *c, hk_costs *costs) {
    printf("\nRatios of fitted to built-in time\n%-42s %5s %6s %6s %6s  %s\n", "calls", "cases",
           "mean", "unseen", "worst", "costs in the table");
    tune_ratios written = {.worst = 1};
    for (int i = 0; i < HK_CALL_CLASSES; i++) {
        const tune_tally *tally = &c->tallies[i];
        const char *objection = tune_objection(tally);
        costs->is_used_for[i] = !objection;
        written.count += tally->all.count;
        if (!objection) {
            written.log_sum += tally->all.log_sum;
            written.worst = fmax(written.worst, tally->all.worst);
        }
        if (tally->all.count)
            printf("%-42s %5d %6.3f %6.3f %6.3f  %s%s\n", hipkv_private_class_name(i),
                   tally->all.count, tune_mean(tally->all), tune_mean(tally->unseen),
                   tally->all.worst, objection ? "built in: " : "fitted",
                   objection ? objection : "");
    }
    printf("With the table, %d cases take %.3f of their built-in time, and the worst %.3f.\n",
           written.count, tune_mean(written), written.worst);
}

void tune_compare(tune_run *run, hk_costs *costs) {
    /* A file without a name, so that no untried table is ever left behind. */
    FILE *table = tmpfile();
    if (!table) {
        perror("hipkv tune: a temporary file");
        exit(EXIT_FAILURE);
    }
    for (int i = 0; i < HK_CALL_CLASSES; i++)
        costs->is_used_for[i] = true;
    hipkv_private_write_costs(table, costs);
    fflush(table);
    comparison c = {0};
    snprintf(c.table_path, sizeof c.table_path, "/proc/self/fd/%d", fileno(table));

    printf("\nComparison, in microseconds. The fit did not use the unseen cases.\n"
           "%-47s %9s %9s %6s  %s\n",
           "case", "built in", "fitted", "ratio", "kernels");
    const tune_cases cases = tune_comparison_cases();
    run->step = &c;
    tune_run_cases(&cases, compare_case, run);
    run->step = NULL;
    fclose(table);
    decide(&c, costs);
}
