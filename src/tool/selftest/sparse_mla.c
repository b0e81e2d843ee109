/* Every variant of attention in each of its instantiations, and every schedule. */
#include <stdio.h>

#include "harness/dense_samples.h"
#include "tool/selftest/selftest.h"

/* Long enough that a loop reuses each of its tile buffers. */
enum { KEYS = 200 };

static const char *check_variants(attention_sample *sample) {
    static char text[320];
    hipkv_sparse_mla_args *args = &sample->args;
    const hipkv_cache *cache = &sample->cache;
    for (int i = 0; (args->variant = hipkv_sparse_mla_variant(i)); i++) {
        const char *problem = mirror_run_sparse_mla(args, &sample->launch);
        if (!problem)
            continue;
        snprintf(text, sizeof text, "%s, %s out, %s cache of format %d, %d + %d, splits %d: %s",
                 args->variant, hipkv_dtype_name(args->out.dtype), hipkv_dtype_name(cache->dtype),
                 cache->format, cache->nope_dim, cache->rope_dim, args->splits, problem);
        return text;
    }
    mirror_free_all();
    return NULL;
}

static const char *check_shape(attention_shape shape, int splits) {
    attention_sample sample;
    make_attention_sample(&sample, shape);
    sample.args.splits = splits;
    return check_variants(&sample);
}

/* One row in one KV split, with both output types. */
static const char *check_formats(const attention_shape *formats, int count) {
    for (int i = 0; i < 2 * count; i++) {
        attention_shape shape = formats[i / 2];
        shape.dtype = i % 2 ? HIPKV_FP16 : HIPKV_BF16;
        shape.rows = 1;
        shape.heads = 5;
        shape.keys = i % 2 ? KEYS / 3 : KEYS;
        shape.padding_percent = 10;
        RETURN_PROBLEM(check_shape(shape, 1));
    }
    return NULL;
}

static const char *selftest_sparse_mla_16_bit(void) {
    const attention_shape formats[] = {
        {.rope_dim = 64, .splits_q = true},
        {.rope_dim = 0},
        {.nope_dim = 256},
        {.nope_dim = 256, .rope_dim = 64},
        {.nope_dim = 448, .rope_dim = 64, .layout = LAYOUT_MISALIGNED}};
    return check_formats(formats, COUNT_OF(formats));
}

static const char *selftest_sparse_mla_fp8(void) {
    const attention_shape formats[] = {
        {.cache_dtype = HIPKV_FP8_E4M3, .q_dtype = HIPKV_FP8_E4M3, .rope_dim = 64},
        {.cache_dtype = HIPKV_FP8_E4M3_FNUZ},
        {.cache_dtype = HIPKV_FP8_E5M2, .layout = LAYOUT_MISALIGNED},
        {.cache_dtype = HIPKV_FP8_E4M3, .nope_dim = 256},
        {.cache_dtype = HIPKV_FP8_E4M3_FNUZ, .nope_dim = 256, .rope_dim = 64},
        {.format = HIPKV_FORMAT_DEEPSEEK_V32},
        {.format = HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE},
        {.format = HIPKV_FORMAT_DEEPSEEK_V4}};
    return check_formats(formats, COUNT_OF(formats));
}

static const char *selftest_sparse_mla_fp8_products(void) {
    const attention_shape formats[] = {{.has_fp8_products = true},
                                       {.has_fp8_products = true, .rope_dim = 64}};
    /* These tiles may have 128 keys. */
    RETURN_PROBLEM(check_shape(
        (attention_shape){.has_fp8_products = true, .rows = 1, .heads = 5, .keys = 2 * KEYS}, 1));
    return check_formats(formats, COUNT_OF(formats));
}

static const char *selftest_sparse_mla_shared_keys(void) {
    return check_shape((attention_shape){.rows = 5, .heads = 9, .keys = 70, .overlap_percent = 90},
                       0);
}

static const char *selftest_unite_keys(void) {
    attention_sample sample;
    make_attention_sample(
        &sample, (attention_shape){.rows = 2, .heads = 3, .keys = 40, .overlap_percent = 90});
    const hipkv_tensor unions = allocate_unwatched(hipkv_tensor_2d(NULL, HIPKV_INT32, 2, 48));
    mirror_upload();
    if (hipkv_unite_keys(
            &HIPKV_MAKE(hipkv_unite_keys_args, .keys = &sample.keys, .heads = 3, .unions = unions),
            NULL))
        return hipkv_last_error();
    sample.keys.unions = unions;
    return check_variants(&sample);
}

static const char *selftest_sparse_mla_many_heads(void) {
    return check_shape((attention_shape){.rows = 1, .heads = 100, .keys = 70, .rope_dim = 64}, 1);
}

/* Each of the three merges. */
static const char *selftest_sparse_mla_splits(void) {
    attention_sample invariant;
    make_attention_sample(&invariant, (attention_shape){.rows = 1, .heads = 33, .keys = 2 * KEYS});
    invariant.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
    RETURN_PROBLEM(check_variants(&invariant));
    RETURN_PROBLEM(check_shape((attention_shape){.rows = 2, .heads = 3, .keys = KEYS}, 3));
    return check_shape((attention_shape){.rows = 1, .heads = 2, .keys = 6 * KEYS}, 32);
}

/* More rows than any device splits evenly, of which all but a few are dead. */
static const char *selftest_sparse_mla_uneven(void) {
    attention_sample sample;
    make_attention_sample(
        &sample, (attention_shape){.rows = 160, .heads = 2, .keys = 3 * KEYS, .form = KEYS_RAGGED});
    sample.args.live_count = new_count(3);
    return check_variants(&sample);
}

static const char *selftest_sparse_mla_two_caches(void) {
    attention_shape shape = {.rows = 2, .heads = 4, .keys = 45, .format = HIPKV_FORMAT_DEEPSEEK_V4};
    attention_sample window, compressed;
    make_attention_sample(&window, shape);
    shape.cache_dtype = HIPKV_FP8_E4M3_FNUZ;
    shape.form = KEYS_WITH_LENGTHS;
    make_attention_sample(&compressed, shape);
    window.args.extra_keys = &compressed.keys;
    const hipkv_rotation rotation = new_inverse_rotation(HIPKV_FP32, LAYOUT_DENSE, shape.rows, 64);
    window.args.inverse_rotation = &rotation;
    return check_variants(&window);
}

/* DeepSeek-V4.1's window beside its compressed rows, and a pair that takes the slower gather. */
static const char *selftest_sparse_mla_two_formats(void) {
    static const attention_shape pairs[][2] = {
        {{.format = HIPKV_FORMAT_DEEPSEEK_V41}, {.format = HIPKV_FORMAT_DEEPSEEK_V41_FP4}},
        {{.format = HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT},
         {.format = HIPKV_FORMAT_DEEPSEEK_V41_SPLIT, .cache_dtype = HIPKV_FP8_E4M3_FNUZ}},
        {{.format = HIPKV_FORMAT_DEEPSEEK_V4}, {.format = HIPKV_FORMAT_DEEPSEEK_V41_FP4}}};
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        attention_sample samples[2];
        for (int list = 0; list < 2; list++) {
            attention_shape shape = pairs[i][list];
            shape.rows = 1;
            shape.heads = 5;
            shape.keys = KEYS / 2;
            shape.padding_percent = 10;
            make_attention_sample(&samples[list], shape);
        }
        samples[0].args.extra_keys = &samples[1].keys;
        samples[0].args.splits = 1;
        RETURN_PROBLEM(check_variants(&samples[0]));
    }
    return NULL;
}

static const char *check_dense_variants(dense_sample *sample) {
    static char text[256];
    for (int i = 0; (sample->args.variant = hipkv_sparse_mla_variant(i)); i++) {
        const char *problem = mirror_run_dense_mla(&sample->args, &sample->launch);
        if (problem) {
            snprintf(text, sizeof text, "%s: %s", sample->args.variant, problem);
            return text;
        }
    }
    return NULL;
}

/* Causal queries of two requests, a window, and tiles that end within a token. Then lists of pages,
 * as AITER gives them. */
static const char *selftest_dense_mla(void) {
    dense_sample sample;
    make_dense_sample(&sample, (dense_shape){{{KEYS, 3}, {40, 1}}, {.heads = 9}, .window = 150});
    RETURN_PROBLEM(check_dense_variants(&sample));
    make_dense_sample(&sample, (dense_shape){{{40, 2}, {47, 2}},
                                             {.heads = 2, .rope_dim = 64, .splits_q = true},
                                             .has_page_indptr = true});
    sample.args.seq_lens = (hipkv_tensor){0};
    sample.args.last_page_lens = NEW_INDICES(HIPKV_INT32, 8, 15);
    return check_dense_variants(&sample);
}

const selftest sparse_mla_selftests[] = {SELFTEST(sparse_mla_16_bit),
                                         SELFTEST(sparse_mla_fp8),
                                         SELFTEST(sparse_mla_fp8_products),
                                         SELFTEST(sparse_mla_shared_keys),
                                         SELFTEST(sparse_mla_many_heads),
                                         SELFTEST(sparse_mla_splits),
                                         SELFTEST(sparse_mla_uneven),
                                         SELFTEST(sparse_mla_two_caches),
                                         SELFTEST(sparse_mla_two_formats),
                                         SELFTEST(unite_keys),
                                         SELFTEST(dense_mla),
                                         {0}};
