#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "reference/sparse_mla.h"
#include "tool/bench/pattern.h"

enum { MAX_CASES = 4096, MAX_NAME = 128 };

static const bench_family *const families[] = {
#define BENCH_FAMILY(name) &bench_##name,
#include "tool/bench/list.h"
};

typedef struct case_list {
    struct {
        const char *group;
        char name[MAX_NAME];
        bool is_named; /* in full */
    } cases[MAX_CASES];
    int count;
} case_list;

static const bench_family *family_of(bench_case *bench) {
    for (int i = 0; i < COUNT_OF(families); i++)
        if (bench_parse_name(bench, families[i]->pattern))
            return families[i];
    return NULL;
}

/* Returns its index. */
static int add_case(case_list *list, bench_listing listing) {
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->cases[i].name, listing.name) == 0)
            return i;
    if (list->count == MAX_CASES)
        usage_error("bench", "more than %d cases were asked for", MAX_CASES);
    list->cases[list->count].group = listing.group;
    snprintf(list->cases[list->count].name, MAX_NAME, "%s", listing.name);
    return list->count++;
}

static int add_listed(case_list *list, const char *filter, bool is_group) {
    int found = 0;
    for (int i = 0; i < COUNT_OF(families); i++)
        for (const bench_listing *listing = families[i]->listed; listing->name; listing++)
            if (is_group ? strcmp(listing->group, filter) == 0
                         : strstr(listing->name, filter) != NULL) {
                add_case(list, *listing);
                found++;
            }
    return found;
}

static bool add_named(case_list *list, const char *name) {
    const bool is_case = family_of(&(bench_case){.name = name});
    if (is_case)
        list->cases[add_case(list, (bench_listing){"-", name})].is_named = true;
    return is_case;
}

/* A name with FIRST..LAST in place of one number. */
static bool add_range(case_list *list, const char *filter) {
    const char *start = strstr(filter, "..");
    if (!start)
        return false;
    char *end = NULL;
    const long last = strtol(start + 2, &end, 10);
    while (start > filter && isdigit((unsigned char)start[-1]))
        start--;
    const long first = strtol(start, NULL, 10);
    for (long number = first; number <= last; number++) {
        char name[MAX_NAME];
        snprintf(name, sizeof name, "%.*s%ld%s", (int)(start - filter), filter, number, end);
        if (!add_named(list, name))
            return false;
    }
    return first <= last;
}

static void add_filter(case_list *list, const char *filter) {
    if (!add_named(list, filter) && !add_range(list, filter) && !add_listed(list, filter, true) &&
        !add_listed(list, filter, false))
        usage_error("bench",
                    "'%s' is no case, no group and no part of a listed name; --list shows all",
                    filter);
}

static void print_list(const case_list *list, bool with_patterns) {
    for (int i = 0; i < list->count; i++)
        printf("%-10s %s\n", list->cases[i].group, list->cases[i].name);
    if (!with_patterns)
        return;
    printf("\nAny name of these forms is a case too, with a number for each #:\n");
    for (int i = 0; i < COUNT_OF(families); i++)
        printf("  %s\n", families[i]->pattern);
}

static void clear_progress(void) {
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

void bench_fail(bench_case *bench, const char *format, ...) {
    clear_progress();
    fprintf(stderr, "hipkv bench: %s: ", bench->name);
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    longjmp(bench->on_failure, 1);
}

static void print_json(const bench_case *bench, double error) {
    const bench_result *result = &bench->result;
    printf("{\"case\": \"%s\", \"us\": %.3f", bench->name, result->us);
    if (result->floor_us > 0)
        printf(", \"floor_us\": %.3f", result->floor_us);
    if (result->compared)
        printf(", \"rel_error\": %.3g", error);
    printf(", \"kernel\": \"%s\", \"calls\": %d, \"pdl\": %s, \"device\": \"%s\"}\n",
           result->kernel, bench->calls, bench->options->no_pdl ? "false" : "true",
           current_device().name);
}

/* JSON has no NaN or infinity, and fmin drops both. */
static double error_of(const bench_result *result) {
    return result->squared_error == 0
               ? 0
               : fmin(sqrt(result->squared_error / result->squared_norm), 1e9);
}

/* Attention is the least exact operation. */
bool bench_is_wrong(const bench_case *bench) {
    return error_of(&bench->result) >
           (bench->has_fp8_products ? FP8_PRODUCTS_TOLERANCE : ATTENTION_TOLERANCE);
}

static void print_row(const bench_case *bench, double error) {
    const bench_result *result = &bench->result;
    char floor[32] = "-", error_text[32] = "-";
    if (result->floor_us > 0)
        snprintf(floor, sizeof floor, "%.2f", result->floor_us);
    if (result->compared)
        snprintf(error_text, sizeof error_text, "%.2g", error);
    printf("%-40s %10.2f %10s %10s  %s%s\n", bench->name, result->us, floor, error_text,
           result->kernel, bench_is_wrong(bench) ? "  WRONG" : "");
}

void bench_report(bench_case *bench) {
    const double error = error_of(&bench->result);
    clear_progress();
    if (bench->options->json)
        print_json(bench, error);
    else
        print_row(bench, error);
    bench->is_reported = true;
    bench->is_wrong |= bench_is_wrong(bench);
}

bool bench_run_case(bench_case *bench) {
    const bench_family *family = family_of(bench);
    bench_release_all();
    random_seed(0);
    if (setjmp(bench->on_failure))
        return false;
    if (!family)
        bench_fail(bench, "the name fits no family's pattern");
    family->run(bench);
    if (!bench->is_reported)
        bench_report(bench);
    return !bench->is_wrong;
}

static int run_cases(const case_list *list, const bench_options *options) {
    const hipkv_device_info device = current_device();
    if (runs_on_cpu())
        fputs("This is no GPU, so its times mean nothing.\n", stderr);
    if (has_small_sizes())
        fputs("Caches are small, and so is each case that is not named in full.\n", stderr);
    if (!options->json)
        printf("%s, PDL %s\n%-40s %10s %10s %10s  %s\n", device.name,
               options->no_pdl ? "off" : "on", "case", "us", "floor us", "rel error", "kernel");
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    const hipkv_launch launch =
        HIPKV_MAKE(hipkv_launch, .stream = stream, .flags = options->no_pdl ? 0 : HIPKV_LAUNCH_PDL);
    int failures = 0;
    for (int i = 0; i < list->count; i++) {
        bench_case bench = {.name = list->cases[i].name,
                            .is_shrunken = has_small_sizes() && !list->cases[i].is_named,
                            .options = options,
                            .launch = launch};
        fprintf(stderr, "[%d/%d] %s%s", i + 1, list->count, bench.name,
                isatty(STDERR_FILENO) ? "" : "\n");
        failures += !bench_run_case(&bench);
    }
    HIP_MUST(hipStreamDestroy(stream));
    if (failures)
        fprintf(stderr, "hipkv bench: %d of %d cases failed\n", failures, list->count);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

int bench_main(int argc, char **argv) {
    bench_options options = {0};
    bool only_list = false;
    const int filters = read_options(
        argc, argv, "[FILTER...]",
        "Times operations on the current device, in microseconds a call. A filter is a case's\n"
        "whole name, with any numbers, of which one may be a range such as 1..300; or a group; or\n"
        "part of a listed name.",
        (command_option[]){
            {"--list", .help = "print the groups, cases and forms of names", .flag = &only_list},
            {"--json", .help = "print one JSON object a line", .flag = &options.json},
            {"--no-pdl", .help = "launch without HIPKV_LAUNCH_PDL", .flag = &options.no_pdl},
            {"--no-check", .help = "skip the reference", .flag = &options.no_check},
            {"--no-floor", .help = "skip the bare copy or gather", .flag = &options.no_floor},
            {"--variant", "NAME", "attention: force a variant that 'hipkv info' lists",
             .text = &options.variant},
            {"--sweep", .help = "attention: time each matrix variant", .flag = &options.sweep},
            {"--splits", "N", "attention: blocks that share a row's keys",
             .number = &options.splits, .least = 1, .most = 512},
            {"--batch-invariant", .help = "attention: the same bits in any batch",
             .flag = &options.batch_invariant},
            {"--shared-keys", .help = "attention: ask for shared keys in every case",
             .flag = &options.shared_keys},
            {"--no-shared-keys", .help = "attention: ask for them in none",
             .flag = &options.no_shared_keys},
            {0}});
    if (options.shared_keys && options.no_shared_keys)
        usage_error("bench", "--shared-keys and --no-shared-keys exclude each other");
    if (options.sweep && options.variant)
        usage_error("bench", "--sweep and --variant exclude each other");
    static case_list list;
    for (int i = 1; i <= filters; i++)
        add_filter(&list, argv[i]);
    if (filters == 0)
        add_listed(&list, "", false);
    if (!only_list)
        return run_cases(&list, &options);
    print_list(&list, filters == 0);
    return EXIT_SUCCESS;
}
