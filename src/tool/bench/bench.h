/* To add an operation, define `const bench_family bench_NAME` in a file here and add a line to
 * list.h. mla_cache.c is an example. A family's function makes inputs on the device, times its
 * calls, checks a sample of their rows, and times a floor. */
#ifndef HK_TOOL_BENCH_H
#define HK_TOOL_BENCH_H

#include <setjmp.h>

#include "harness/generate.h"
#include "reference/reference.h"
#include "tool/tool.h"

enum { BENCH_MAX_PARAMETERS = 8, BENCH_MAX_WORD = 32, BENCH_MAX_CALLS = 128 };

struct bench_case;
struct attention_job;

typedef struct bench_options {
    bool json, no_pdl, no_check, no_floor, sweep, batch_invariant, shared_keys, no_shared_keys;
    const char *variant;
    int splits;
    /* If set, it gets each case of attention once the inputs are made, and times and reports it. */
    void (*take_attention)(struct bench_case *bench, const struct attention_job *job);
    void *context; /* for take_attention */
} bench_options;

typedef struct bench_result {
    double us, floor_us;
    const char *kernel;
    double squared_error, squared_norm;
    int64_t compared;
} bench_result;

/* One run of one case. */
typedef struct bench_case {
    const char *name;
    /* One for each # or (a|b) in the family's pattern: the number or the index of the choice, and
     * its text. */
    int64_t values[BENCH_MAX_PARAMETERS];
    char words[BENCH_MAX_PARAMETERS][BENCH_MAX_WORD];
    bool is_shrunken; /* sizes are small, and the case was not named in full */
    const bench_options *options;
    hipkv_launch launch; /* for the timed calls */
    int calls;           /* in the graph: see bench_choose_calls */
    int call;            /* the one that BENCH_TIME is at */
    bench_result result;
    hipkv_plan plan;
    bool has_fp8_products; /* which may err more */
    bool is_reported, is_wrong;
    jmp_buf on_failure;
} bench_case;

typedef struct bench_listing {
    const char *group, *name;
} bench_listing;

typedef struct bench_family {
    /* Any name that fits is a case. # is a positive number, and (a|b) a choice. */
    const char *pattern;
    void (*run)(bench_case *bench);
    const bench_listing *listed; /* the cases that run by default; ends with an empty one */
} bench_family;

#define BENCH_LISTED(...) ((const bench_listing[]){__VA_ARGS__, {0}})

#define BENCH_FAMILY(name) extern const bench_family bench_##name;
#include "tool/bench/list.h"
#undef BENCH_FAMILY

/* Gives up on this case; the others still run. */
__attribute__((format(printf, 2, 3))) _Noreturn void bench_fail(bench_case *bench,
                                                                const char *format, ...);

/* Runs the case that bench->name names. False if it fails or is wrong. */
bool bench_run_case(bench_case *bench);

/* Whether bench->result errs by more than is allowed. */
bool bench_is_wrong(const bench_case *bench);

/* Prints bench->result. Only a family that has several results for a case calls it. */
void bench_report(bench_case *bench);

/* Inputs: memory.c. reference/generate.h fills them. */

/* Rows in the usual cache. */
static inline int64_t bench_pool_rows(void) {
    return has_small_sizes() ? 1 << 11 : 1 << 22;
}

/* One of a case's sizes, or at most `most` if the case is shrunken. */
static inline int64_t bench_shrink(const bench_case *bench, int64_t size, int64_t most) {
    return bench->is_shrunken && size > most ? most : size;
}

/* Unwatched mirror memory that holds garbage, and lasts until the case ends. */
void *bench_alloc(bench_case *bench, size_t bytes);
void bench_release_all(void);

/* A dense tensor of one to three dimensions. */
#define BENCH_TENSOR(bench, dtype, ...)                                                            \
    bench_tensor(bench, dtype, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
hipkv_tensor bench_tensor(bench_case *bench, hipkv_dtype dtype, int rank, const int64_t *shape);

/* A choice of MLA formats for a pattern, and a cache of at least `rows` rows in one of them. */
#define BENCH_FORMATS                                                                              \
    "(bf16-512|bf16-576|fp16-512|fp16-576|fp8-512|fp8-576|fp8-656|dsv4-584|bf16-256|bf16-320|fp8-" \
    "256|fp8-320|fnuz-656|glm-528|glm-656|dsv41-528|dsv41-288|split-528|split-288)"
hipkv_cache bench_describe_cache(int64_t format, int64_t rows);
/* Gives it memory, random rows and, if it is plain fp8, a scale. */
void bench_fill_cache(bench_case *bench, hipkv_cache *cache);

/* `count` entries of the tensor's first dimension, from `first`. */
hipkv_tensor bench_rows(hipkv_tensor tensor, int64_t first, int64_t count);

/* Copy from the mirror to the device, and back. Each returns the tensor. */
hipkv_tensor bench_upload(hipkv_tensor tensor);
hipkv_tensor bench_download(hipkv_tensor tensor);
/* With its scales. */
void bench_download_cache_row(const hipkv_cache *cache, int64_t slot);

/* Timing: timing.c. */

/* Sets and returns bench->calls: as many as move about 400 MB, reads and writes together. */
int bench_choose_calls(bench_case *bench, int64_t bytes_a_call);

/* `expression` is call number bench->call, made with &bench->launch, and gives its status. It is
 * first evaluated for its plan, which sizes the workspace. */
#define BENCH_TIME(bench, expression)                                                              \
    do {                                                                                           \
        bench_begin_timing(bench);                                                                 \
        while (bench_continue_timing(bench, expression)) {                                         \
        }                                                                                          \
    } while (0)
void bench_begin_timing(bench_case *bench);
bool bench_continue_timing(bench_case *bench, hipkv_status status);

/* The floor is a plain copy of this many bytes a call. */
void bench_copy_floor(bench_case *bench, int64_t bytes);
/* The floor is a read of each call's keys, whose slots are dense, int32 and all in range. Call c
 * has keys[c * step], and extra_keys[c * step] unless that is null. */
void bench_gather_floor(bench_case *bench, const hipkv_keys *keys, const hipkv_keys *extra_keys,
                        int step);

/* Checking: check.c. For each sampled row, download its inputs, run the reference on that row
 * alone, and compare its outputs. */

/* `row` visits `samples` rows of [0, rows): the first, the last, and seeded ones. */
#define BENCH_FOR_SAMPLES(bench, row, rows, samples)                                               \
    for (int64_t row##_sample = 0, row = 0;                                                        \
         bench_sample(bench, row##_sample, samples, rows, &(row)); row##_sample++)
bool bench_sample(const bench_case *bench, int64_t sample, int64_t samples, int64_t rows,
                  int64_t *row);

/* Each adds to the case's error. The mirrors hold what is expected, and get what the device has.
 * Integers, and bytes, must be equal. */
void bench_compare(bench_case *bench, hipkv_tensor tensor);
void bench_compare_cache_row(bench_case *bench, const hipkv_cache *cache, int64_t slot);
void bench_compare_value(bench_case *bench, double found, double expected);

#endif
