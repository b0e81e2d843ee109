#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "tool/tune/tune.h"

/* Of the time allowed, after which a step starts nothing new. The rest is for the case in hand. */
static const double SWEEP_SHARE = 0.55, COMPARISON_SHARE = 0.93;

typedef struct tune_options {
    const char *report, *table, *selftest_filter;
    int seconds;
    double start;
} tune_options;

static int cannot_write(const char *path) {
    fprintf(stderr, "hipkv tune: %s cannot be written: %s\n", path, strerror(errno));
    return EXIT_FAILURE;
}

static bool close_written(FILE *file) {
    const bool has_failed = ferror(file);
    return fclose(file) == 0 && !has_failed;
}

static int give_up(const char *reason) {
    fprintf(stderr, "\nhipkv tune: no table was written, because %s\n", reason);
    return EXIT_FAILURE;
}

static int write_table(const char *path, const hk_costs *costs) {
    puts("\nThe table");
    hipkv_private_write_costs(stdout, costs);
    FILE *file = fopen(path, "w");
    if (!file)
        return cannot_write(path);
    hipkv_private_write_costs(file, costs);
    if (!close_written(file))
        return cannot_write(path);
    char *whole_path = realpath(path, NULL);
    printf("\nTo use the table, set HIPKV_COST_TABLE=%s\n", whole_path ? whole_path : path);
    free(whole_path);
    return EXIT_SUCCESS;
}

static int tune(const void *argument) {
    const tune_options *options = argument;
    unsetenv("HIPKV_COST_TABLE"); /* an old table must not stand in the way of a new one */
    char *selftest[] = {"selftest", (char *)options->selftest_filter, NULL};
    if (selftest_main(options->selftest_filter ? 2 : 1, selftest) != EXIT_SUCCESS)
        return give_up("selftest failed");
    if (runs_on_cpu())
        puts("\nThis is no GPU, so its times mean nothing.");

    tune_run run = {.deadline = options->start + SWEEP_SHARE * options->seconds};
    int count = 0;
    tune_sample *samples = tune_sweep(&run, &count);
    const hk_costs *built_in = hipkv_private_built_in_costs();
    hk_costs costs = tune_fit(built_in, samples, count);
    if (count)
        printf(
            "\nOver %d times, the model errs by %.1f%% with the built-in costs, and by %.1f%% with "
            "the fitted ones.\n",
            count, 100 * tune_model_error(built_in, samples, count),
            100 * tune_model_error(&costs, samples, count));
    free(samples);
    if (!count)
        return give_up("nothing was timed");

    run.deadline = options->start + COMPARISON_SHARE * options->seconds;
    tune_compare(&run, &costs);
    if (run.has_wrong_result)
        return give_up("a result was wrong");
    const int status = write_table(options->table, &costs);
    printf("Tuning took %.0f seconds.\n", tune_clock() - options->start);
    if (run.failed_cases)
        fprintf(stderr, "hipkv tune: %d cases could not run\n", run.failed_cases);
    return run.failed_cases ? EXIT_FAILURE : status;
}

static int list_cases(void) {
    const tune_cases lists[] = {tune_sweep_cases(), tune_comparison_cases()};
    for (int list = 0; list < COUNT_OF(lists); list++)
        for (int i = 0; i < lists[list].count; i++)
            if (list == 0 || lists[list].at[i].is_unseen)
                puts(lists[list].at[i].name);
    return EXIT_SUCCESS;
}

int tune_main(int argc, char **argv) {
    tune_options options = {"hipkv-report.txt", "hipkv-costs.txt", .seconds = 570,
                            .start = tune_clock()};
    bool only_list = false;
    read_options(
        argc, argv, NULL,
        "Runs selftest, times attention's variants and splits, and fits the planner's costs to "
        "the\n"
        "current device. It writes a report to send us, and a table for HIPKV_COST_TABLE. The "
        "table\n"
        "keeps the built-in costs wherever the fitted ones did no better.",
        (command_option[]){
            {"--report", "FILE", "where the report goes; hipkv-report.txt",
             .text = &options.report},
            {"--table", "FILE", "where the table goes; hipkv-costs.txt", .text = &options.table},
            {"--seconds", "N", "the most time to take; 570", .number = &options.seconds, .least = 1,
             .most = 86400},
            {"--selftest", "FILTER", "run only the checks with this in their name",
             .text = &options.selftest_filter},
            {"--list", .help = "print the cases of bench that it times", .flag = &only_list},
            {0}});
    if (only_list)
        return list_cases();
    if (strcmp(options.report, options.table) == 0)
        usage_error("tune", "--report and --table name the same file");
    FILE *report = fopen(options.report, "w");
    if (!report)
        return cannot_write(options.report);
    const int status = tune_watch(tune, &options, report, options.start + options.seconds);
    if (!close_written(report))
        return cannot_write(options.report);
    if (status != EXIT_USAGE)
        printf("Please send us %s.\n", options.report);
    return status;
}
