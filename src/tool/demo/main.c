#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/graph.h"
#include "probes/model.h"
#include "tool/demo/demo.h"

enum { CHECKED_SEQUENCES = 4 };

static const demo_model models[] = {
    {"glm-5.3-flash", "bf16", 16, 512, 0, 640, 2048, 1, 0, 32, 4, false},
    {"glm-5", "bf16", 16, 512, 64, 64, 2048, 1, 0, 32, 1, false},
    {"deepseek-v3.2", "fp8-656", 32, 512, 64, 64, 2048, 1, 0, 64, 1, false},
    {"deepseek-v4", "dsv4-584", 16, 448, 64, 64, 512, 4, 128, 64, 1, false},
    {"deepseek-v4.1", "dsv41-288", 16, 448, 64, 64, 512, 2, 128, 32, 1, true}};

static const demo_format formats[] = {
    {"bf16", HIPKV_FORMAT_PLAIN, HIPKV_BF16, 0},
    {"fp16", HIPKV_FORMAT_PLAIN, HIPKV_FP16, 0},
    {"fp8", HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3, 0},
    {"fp8-fnuz", HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3_FNUZ, 0},
    {"fp8-e5m2", HIPKV_FORMAT_PLAIN, HIPKV_FP8_E5M2, 0},
    {"fp8-656", HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 0},
    {"dsv4-584", HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FP8_E4M3, 0},
    {"glm-528", HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE, HIPKV_FP8_E4M3, 0},
    {"dsv41-528", HIPKV_FORMAT_DEEPSEEK_V41, HIPKV_FP8_E4M3, 0},
    {"dsv41-288", HIPKV_FORMAT_DEEPSEEK_V41, HIPKV_FP8_E4M3, HIPKV_FORMAT_DEEPSEEK_V41_FP4}};

static demo_model model_named(const char *name) {
    for (int i = 0; i < COUNT_OF(models); i++)
        if (strcasecmp(name, models[i].name) == 0)
            return models[i];
    usage_error("demo", "there is no model '%s'", name);
}

static demo_format format_named(const char *name, const demo_model *model) {
    for (int i = 0; i < COUNT_OF(formats); i++) {
        if (strcasecmp(name, formats[i].name) != 0)
            continue;
        const hipkv_cache rows = describe_cache(formats[i].format, formats[i].dtype, 1, 1);
        if (formats[i].format != HIPKV_FORMAT_PLAIN &&
            (model->nope_dim != rows.nope_dim || model->rope_dim != rows.rope_dim))
            usage_error("demo", "%s holds rows of %d + %d, and %s has %d + %d", name, rows.nope_dim,
                        rows.rope_dim, model->name, model->nope_dim, model->rope_dim);
        return formats[i];
    }
    usage_error("demo", "there is no format '%s'", name);
}

/* Lengths rise to about `longest`. Each stops just short of a page's end, which decode crosses. */
static void choose_lengths(demo_job *job, int longest) {
    const int page_size = job->model.page_size;
    const int room = job->steps < page_size ? job->steps : page_size;
    for (int i = 0; i < job->sequences; i++) {
        const int pages = (longest * (i + 1) / job->sequences + page_size - 1) / page_size;
        job->prompt_lengths[i] = (pages ? pages : 1) * page_size - (int)random_below(room);
    }
}

static void read_job(demo_job *job, int argc, char **argv) {
    const char *model = models[0].name, *format = NULL;
    int heads = 0, longest = has_small_sizes() ? 96 : 5120;
    *job =
        (demo_job){.sequences = has_small_sizes() ? 3 : 8, .steps = has_small_sizes() ? 20 : 128};
    read_options(
        argc, argv, NULL,
        "Prefills sequences of different lengths into shuffled pages of one attention layer, then\n"
        "replays a graph of one decode step: write, select, attend, advance. Activations are "
        "seeded,\n"
        "with one early key that the indexer must find. Sampled results are checked.",
        (command_option[]){
            {"--model", "NAME",
             "glm-5.3-flash (default), glm-5, deepseek-v3.2, deepseek-v4 or deepseek-v4.1",
             .text = &model},
            {"--format", "NAME",
             "bf16, fp16, fp8, fp8-fnuz, fp8-e5m2, fp8-656, glm-528, dsv4-584, dsv41-528 or "
             "dsv41-288",
             .text = &format},
            {"--heads", "N", "query heads; by default a quarter of the model's", .number = &heads,
             .least = 1, .most = 128},
            {"--sequences", "N", "in the batch", .number = &job->sequences, .least = 1,
             .most = DEMO_MAX_SEQUENCES},
            {"--length", "N", "tokens in the longest prompt, roughly", .number = &longest,
             .least = 1, .most = 1 << 20},
            {"--steps", "N", "decode steps", .number = &job->steps, .least = 1, .most = 1 << 16},
            {"--soak", "N", "then replay the step N times, and compare each with plain launches",
             .number = &job->replays, .least = 1, .most = 1 << 30},
            {"--variant", "NAME", "force an attention variant that 'hipkv info' lists",
             .text = &job->variant},
            {0}});
    job->model = model_named(model);
    job->format = format_named(format ? format : job->model.default_format, &job->model);
    job->model.heads = heads ? heads : job->model.heads;
    if (has_small_sizes()) {
        job->model.page_size = 16;
        job->model.top_k /= 32;
        job->model.window /= 8;
    }
    choose_lengths(job, longest);
}

static void print_job(const demo_job *job) {
    const demo_model *model = &job->model;
    const int tokens_a_key = model->pool_size * model->compression;
    printf("device   %s\n", current_device().name);
    if (runs_on_cpu())
        puts("         This is no GPU, so its times mean nothing.");
    if (has_small_sizes())
        puts("         The job is shrunken; HIPKV_TEST_SIZES=full runs it whole.");
    printf("layer    %s: %d heads, rows of %d + %d in %s, pages of %d, top %d", model->name,
           model->heads, model->nope_dim, model->rope_dim, job->format.name, model->page_size,
           model->top_k);
    if (model->window)
        printf(" and a window of %d", model->window);
    printf("\nindexer  %d heads in fp8, with %d token%s to a key\n", model->indexer_heads,
           tokens_a_key, tokens_a_key > 1 ? "s" : "");
}

static bool is_checked(const demo_job *job, int sequence) {
    return sequence % (1 + (job->sequences - 1) / CHECKED_SEQUENCES) == 0 ||
           sequence == job->sequences - 1;
}

/* Replays what the stream has captured, and returns the median time in microseconds. */
static double replay_capture(hipStream_t stream, int count) {
    hipGraphExec_t replay = end_capture(stream);
    const double us = time_replays(replay, stream, count);
    HIP_MUST(hipGraphExecDestroy(replay));
    return us;
}

static void prefill(const demo_layer *layer, const demo_pass *pass, hipkv_tensor indptr,
                    attention_error *error) {
    const demo_job *job = layer->job;
    begin_capture(layer->launch.stream);
    run_prefill(layer, pass, indptr);
    const double us = replay_capture(layer->launch.stream, runs_on_cpu() ? 1 : 3);
    printf("prefill  %d sequences, %lld tokens: %.2f ms, with %s\n", job->sequences,
           (long long)pass->slots.shape[0], us / 1000, pass->kernel);
    check_row(layer, pass, 0, 0, 0, error);
    for (int i = 0; i < job->sequences; i++) {
        const int position = (int)random_below(job->prompt_lengths[i]);
        if (is_checked(job, i))
            check_row(layer, pass, get_index(&indptr, i, 0) + position, i, position, error);
    }
}

static void decode(const demo_layer *layer, const demo_pass *pass, attention_error *error) {
    const demo_job *job = layer->job;
    run_advance(layer, pass);
    begin_capture(layer->launch.stream);
    run_decode_step(layer, pass);
    const double us = replay_capture(layer->launch.stream, job->steps);
    int crossings = 0;
    for (int i = 0; i < job->sequences; i++) {
        const int last = job->prompt_lengths[i] - 1;
        crossings += (last + job->steps) / job->model.page_size - last / job->model.page_size;
        if (is_checked(job, i))
            check_row(layer, pass, i, i, last + job->steps, error);
    }
    printf("decode   %d replays of one graph, across %d page boundaries: %.1f us a step, with %s\n",
           job->steps, crossings, us, pass->kernel);
}

static bool finds_planted_token(const demo_layer *layer, const demo_pass *step) {
    const demo_job *job = layer->job;
    int found = 0, reached = 0, farthest = 0;
    for (int i = 0; i < job->sequences; i++) {
        const int distance = job->prompt_lengths[i] - 1 + job->steps - HK_PLANTED_POSITION;
        reached += distance >= 0;
        found += has_planted_token(layer, step, i);
        farthest = distance > farthest ? distance : farthest;
    }
    printf(
        "planted  the last step finds token %d in %d of %d sequences, up to %d tokens back: %s\n",
        HK_PLANTED_POSITION, found, reached, farthest, found == reached ? "ok" : "FAILED");
    return found == reached;
}

static bool print_verdict(const demo_layer *layer, const attention_error *error) {
    const hipkv_fault_info fault = hipkv_decode_fault(
        *(hipkv_fault *)mirror_download(layer->launch.fault, sizeof(hipkv_fault)));
    if (fault.kind)
        printf("fault    of kind %d in row %d, column %d\n", fault.kind, fault.row, fault.column);
    const bool is_right = error->worst_head < ATTENTION_TOLERANCE && !fault.kind;
    printf("error    %.1e in the worst sampled head, with %.0e allowed: %s\n", error->worst_head,
           ATTENTION_TOLERANCE, is_right ? "ok" : "FAILED");
    return is_right;
}

int demo_main(int argc, char **argv) {
    demo_job job;
    read_job(&job, argc, argv);
    print_job(&job);

    demo_layer layer;
    make_layer(&layer, &job);
    const hipkv_tensor indptr = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, job.sequences + 1);
    set_index(&indptr, 0, 0, 0);
    for (int i = 0; i < job.sequences; i++)
        set_index(&indptr, i + 1, 0, get_index(&indptr, i, 0) + job.prompt_lengths[i]);
    demo_pass prompts, step;
    make_pass(&prompts, &layer, get_index(&indptr, job.sequences, 0));
    make_pass(&step, &layer, job.sequences);
    step.is_decode = true;
    mirror_upload();

    attention_error error = {0};
    prefill(&layer, &prompts, indptr, &error);
    decode(&layer, &step, &error);
    const bool is_found = finds_planted_token(&layer, &step);
    const bool endures = !job.replays || soak(&layer, &prompts, indptr, &step, &error);
    const bool is_right = print_verdict(&layer, &error) && is_found && endures;
    HIP_MUST(hipStreamDestroy(layer.launch.stream));
    mirror_free_all();
    return is_right ? EXIT_SUCCESS : EXIT_FAILURE;
}
