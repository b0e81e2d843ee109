/* The steps of `hipkv tune`. A deadline is a value of tune_clock. */
#ifndef HK_TOOL_TUNE_H
#define HK_TOOL_TUNE_H

#include "tool/bench/attention.h"
#include "tool/tune/fit.h"

/* watch.c */

/* In seconds. */
double tune_clock(void);

/* Runs `work` in a process of its own, whose output also goes to the report. So the report survives
 * a crash, and a GPU that hangs cannot keep the command past its deadline. Returns the exit status.
 * Nothing may have used the device before. */
int tune_watch(int (*work)(const void *), const void *argument, FILE *report, double deadline);

/* cases.c */

typedef struct tune_case {
    char name[64];  /* as bench knows it */
    bool is_unseen; /* by the sweep */
} tune_case;

enum { TUNE_MAX_CASES = 512 };

typedef struct tune_cases {
    tune_case at[TUNE_MAX_CASES];
    int count;
} tune_cases;

/* In an order that serves all formats and heads alike, wherever a deadline cuts it. */
tune_cases tune_sweep_cases(void);
tune_cases tune_comparison_cases(void);

typedef struct tune_run {
    double deadline;
    const tune_case *current;
    void *step;       /* the state of the sweep or the comparison */
    int failed_cases; /* that could not run */
    bool has_wrong_result;
} tune_run;

/* Gives each case to `take`, until the deadline; at small sizes, only the first. `run` is its
 * bench->options->context. */
void tune_run_cases(const tune_cases *cases, void (*take)(bench_case *, const attention_job *),
                    tune_run *run);

/* Only plans the job. */
hk_attention_trace tune_trace(bench_case *bench, const attention_job *job,
                              attention_setting setting);

/* Times and checks the job. Returns the microseconds of a call. */
double tune_measure(bench_case *bench, const attention_job *job, attention_setting setting);

/* sweep.c */

/* Times variants and splits. The caller frees the samples. */
tune_sample *tune_sweep(tune_run *run, int *count);

/* compare.c */

/* Times cases with the built-in costs and with these, and sets costs->is_used_for. */
void tune_compare(tune_run *run, hk_costs *costs);

#endif
