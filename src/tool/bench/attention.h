/* What the cases of sparse and dense attention share. */
#ifndef HK_TOOL_BENCH_ATTENTION_H
#define HK_TOOL_BENCH_ATTENTION_H

#include "reference/sparse_mla.h"
#include "tool/bench/bench.h"

enum { ATTENTION_SAMPLES = 3 };

/* A full cache of at least `rows` rows, in the format that the case names first. */
hipkv_cache bench_attention_cache(bench_case *bench, int64_t rows);

/* A call's queries and outputs, with the command's options. It has no keys or sinks yet. */
hipkv_sparse_mla_args bench_queries(bench_case *bench, const hipkv_cache *cache, int64_t rows,
                                    int64_t heads);

/* What some rows of `out` must hold. */
typedef struct attention_checks attention_checks;
attention_checks *bench_new_checks(bench_case *bench, hipkv_tensor out);
/* Row `row` of `out` must be the reference's result for listed_row of `listed`. */
void bench_add_check(attention_checks *checks, int64_t row, const hipkv_sparse_mla_args *listed,
                     int64_t listed_row);

/* As in hipkv_sparse_mla_args. */
typedef struct attention_setting {
    const char *variant;
    int splits;
} attention_setting;

typedef struct attention_job {
    /* Makes call number bench->call. */
    hipkv_status (*call)(bench_case *bench, const void *workload, attention_setting setting);
    const void *workload;
    const attention_checks *checks;
} attention_job;

/* Times and checks the job, into bench->result. */
void bench_measure_attention(bench_case *bench, const attention_job *job,
                             attention_setting setting);

/* Times, checks and reports the variant that the options name, or each one. */
void bench_time_attention(bench_case *bench, const attention_job *job);

#endif
