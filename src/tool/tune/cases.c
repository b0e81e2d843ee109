/* The cases of bench that tuning times, and running them. */
#include <string.h>

#include "tool/tune/tune.h"

enum { MAX_FORMATS = 7 };

typedef struct format {
    const char *name;
    bool has_fp8_products;
} format;

/* A row for each storage, with its usual format first. */
static const format formats[HK_COSTED_STORAGES][MAX_FORMATS] = {
    {{"bf16-576", false},
     {"bf16-512", false},
     {"fp16-576", false},
     {"bf16-320", false},
     {"fp16-512", false},
     {"bf16-256", false}},
    {{"fp8-576", false},
     {"fp8-576", true},
     {"fp8-512", false},
     {"fp8-320", false},
     {"fp8-512", true},
     {"fp8-256", false}},
    {{"fp8-656", false}, {"fnuz-656", false}},
    {{"dsv4-584", false}}};

/* The batch is so many requests for each compute unit, and some more. A prefill has none. */
typedef struct shape {
    const char *kind;
    double unit_requests;
    int more_requests;
    const char *ending;
    bool takes_fp8_products;
} shape;

/* They show the cost of a key, of a block and a combine, of memory, and of keys that L2 holds. */
static const shape swept_shapes[] = {{"decode", 0.25, 0, "", true},
                                     {"decode", 0, 1, "", true},
                                     {"decode", 1, 0, "", true},
                                     {"prefill", 0, 0, "/k256", true}};

static const shape unseen_shapes[] = {{"decode", 0, 5, "", true},
                                      {"decode", 0.375, 1, "", true},
                                      {"decode", 1.0625, 1, "", true},
                                      {"decode", 0.33, 0, "/k1024/mixed", false},
                                      {"dense", 0.125, 0, "/n4096/q1", false},
                                      {"prefill", 0, 0, "/k512/overlap", false},
                                      {"decode", 0.25, 0, "/q2", false},
                                      {"decode", 0.125, 1, "", true},
                                      {"decode", 1.5, 0, "/k1024", false}};

/* A row for each class of heads. The sweep has the first. */
static const int heads[HK_HEAD_CLASSES][2] = {{HK_FEW_HEADS, 8}, {HK_MANY_HEADS, 32}, {128, 128}};

_Static_assert((COUNT_OF(swept_shapes) * MAX_FORMATS + COUNT_OF(unseen_shapes)) * HK_CALL_CLASSES <=
                   TUNE_MAX_CASES,
               "the cases must fit");

static int count_formats(int storage) {
    int count = 1;
    while (formats[storage][count].name)
        count++;
    return count;
}

static void add_case(tune_cases *cases, const shape *s, format f, int num_heads) {
    char batch[16] = "";
    const int requests =
        (int)(s->unit_requests * current_device().compute_units) + s->more_requests;
    if (strcmp(s->kind, "prefill") != 0)
        snprintf(batch, sizeof batch, "/b%d", requests > 1 ? requests : 1);
    tune_case *added = &cases->at[cases->count++];
    snprintf(added->name, sizeof added->name, "%s/%s/h%d%s%s%s", s->kind, f.name, num_heads, batch,
             s->ending, f.has_fp8_products && s->takes_fp8_products ? "/qfp8" : "");
}

/* The most heads take longest and need no other kernels, so only the usual formats have them. */
tune_cases tune_sweep_cases(void) {
    tune_cases cases = {0};
    for (int i = 0; i < COUNT_OF(swept_shapes); i++)
        for (int storage = 0; storage < HK_COSTED_STORAGES; storage++)
            for (int f = 0; f < count_formats(storage); f++)
                for (int h = 0; h < HK_HEAD_CLASSES - (f > 0); h++)
                    add_case(&cases, &swept_shapes[i], formats[storage][f], heads[h][0]);
    return cases;
}

/* Each class of calls gets every unseen shape, with its formats and heads in turn, and then the
 * sweep's decodes in its usual format. */
tune_cases tune_comparison_cases(void) {
    tune_cases cases = {0};
    const int unseen = COUNT_OF(unseen_shapes);
    for (int i = 0; i < unseen + COUNT_OF(swept_shapes) - 1; i++)
        for (int storage = 0; storage < HK_COSTED_STORAGES; storage++)
            for (int h = 0; h < HK_HEAD_CLASSES; h++)
                if (i < unseen)
                    add_case(&cases, &unseen_shapes[i],
                             formats[storage][i % count_formats(storage)], heads[h][i % 4 == 3]);
                else
                    add_case(&cases, &swept_shapes[i - unseen], formats[storage][0], heads[h][0]);
    /* On a small device, two shapes can come to the same batch. */
    const tune_cases swept = tune_sweep_cases();
    for (tune_case *c = cases.at; c < cases.at + cases.count; c++) {
        c->is_unseen = true;
        for (int i = 0; i < swept.count; i++)
            c->is_unseen &= strcmp(c->name, swept.at[i].name) != 0;
    }
    return cases;
}

void tune_run_cases(const tune_cases *cases, void (*take)(bench_case *, const attention_job *),
                    tune_run *run) {
    const bench_options options = {.no_floor = true, .take_attention = take, .context = run};
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    const int count = has_small_sizes() ? 1 : cases->count;
    int done = 0;
    for (; done < count && tune_clock() < run->deadline; done++) {
        run->current = &cases->at[done];
        bench_case bench = {
            .name = run->current->name,
            .is_shrunken = has_small_sizes(),
            .options = &options,
            .launch = HIPKV_MAKE(hipkv_launch, .stream = stream, .flags = HIPKV_LAUNCH_PDL)};
        run->failed_cases += !bench_run_case(&bench);
    }
    if (done < count)
        printf("There was time for %d of %d cases.\n", done, count);
    HIP_MUST(hipStreamDestroy(stream));
}

hk_attention_trace tune_trace(bench_case *bench, const attention_job *job,
                              attention_setting setting) {
    hk_attention_trace trace = {0};
    hipkv_private_trace_attention(&trace);
    bench_begin_timing(bench);
    const hipkv_status status = job->call(bench, job->workload, setting);
    hipkv_private_trace_attention(NULL);
    if (status != HIPKV_SUCCESS)
        bench_fail(bench, "%s", hipkv_last_error());
    return trace;
}

double tune_measure(bench_case *bench, const attention_job *job, attention_setting setting) {
    bench_measure_attention(bench, job, setting);
    if (bench_is_wrong(bench)) {
        ((tune_run *)bench->options->context)->has_wrong_result = true;
        bench_fail(bench, "%s is WRONG with splits = %d", bench->result.kernel, setting.splits);
    }
    return bench->result.us;
}
