/* The norms inside the writers, and the joined query. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "harness/indexer_samples.h"
#include "harness/prologue_samples.h"

TestSuite(prologue, .fini = mirror_free_all);

static hipkv_cache new_cache(hipkv_format format, hipkv_dtype dtype, int32_t nope, int32_t rope) {
    const bool has_scale = format == HIPKV_FORMAT_PLAIN && hipkv_dtype_size(dtype) == 1;
    hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .format = format, .dtype = dtype, .page_size = 4, .num_pages = 4,
                   .nope_dim = nope, .rope_dim = rope, .scale = has_scale ? new_scale(0.3F) : NULL);
    allocate_cache(&cache, 0);
    return cache;
}

Test(prologue, every_format_type_and_layout) {
    for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++)
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32) {
            FOR_EACH (hipkv_cache, cache, new_cache(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 512, 64),
                      new_cache(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 512, 0),
                      new_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP16, 37, 6),
                      new_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP16, 64, 32),
                      new_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3_FNUZ, 512, 64),
                      new_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 512, 64),
                      new_cache(HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FP8_E4M3, 448, 64),
                      new_cache(HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE, HIPKV_FP8_E4M3, 512, 0),
                      new_cache(HIPKV_FORMAT_DEEPSEEK_V41, HIPKV_FP8_E4M3, 448, 64),
                      new_cache(HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT, HIPKV_UINT8, 448, 64))
                ASSERT_NONE(check_mla_prologue(&cache, dtype, layout));
            ASSERT_NONE(check_indexer_prologue(dtype, layout));
            mirror_free_all();
        }
}

/* Here the sums are inexact, so only fp64 can judge them, and their order shows. */
Test(prologue, any_numbers_are_near_fp64_and_the_same_in_any_layout) {
    enum { ROWS = 4, WIDTH = 512 };
    FOR_EACH (hipkv_norm_kind, kind, HIPKV_NORM_RMS, HIPKV_NORM_LAYER) {
        double first[ROWS][WIDTH];
        for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++) {
            random_seed(1);
            const hipkv_cache cache = new_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP32, WIDTH, 0);
            const hipkv_norm norm =
                HIPKV_MAKE(hipkv_norm, .kind = kind, .epsilon = 0.01,
                           .weight = fill_normal(NEW_TENSOR(HIPKV_BF16, layout, WIDTH), 1));
            const hipkv_mla_set_args args =
                HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .norm = &norm,
                           .slots = NEW_INDICES(HIPKV_INT32, 0, 1, 2, 3),
                           .nope = fill_normal(NEW_TENSOR(HIPKV_FP32, layout, ROWS, WIDTH), 0.2));
            mirror_upload();
            ASSERT_SUCCESS(hipkv_mla_set(&args, NULL));
            const hipkv_tensor stored = hipkv_tensor_2d(cache.data, HIPKV_FP32, ROWS, WIDTH);
            for (int row = 0; row < ROWS; row++) {
                accept_row(&stored, row);
                double mean = 0, variance = 0;
                for (int i = 0; i < WIDTH && kind == HIPKV_NORM_LAYER; i++)
                    mean += get_value(&args.nope, row, i, 0) / WIDTH;
                for (int i = 0; i < WIDTH; i++)
                    variance += pow(get_value(&args.nope, row, i, 0) - mean, 2) / WIDTH;
                for (int i = 0; i < WIDTH; i++) {
                    const double got = get_value(&stored, row, i, 0);
                    const double expected = (get_value(&args.nope, row, i, 0) - mean) /
                                            sqrt(variance + 0.01) *
                                            get_value(&norm.weight, i, 0, 0);
                    first[row][i] = layout ? first[row][i] : got;
                    if (!(fabs(got - expected) < 1e-5) || got != first[row][i])
                        cr_assert_fail("element %d is %g; expected %g", i, got, expected);
                }
            }
            mirror_free_all();
        }
    }
}

Test(prologue, bad_arguments_are_named) {
    const hipkv_cache cache = new_cache(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 512, 64);
    mla_prologue_sample sample;
    make_mla_prologue_sample(&sample, &cache, HIPKV_BF16, LAYOUT_DENSE);
    const mla_prologue_sample good = sample;
#define REFUSED(change, status, fragment)                                                          \
    sample = good, change;                                                                         \
    ASSERT_REFUSED(HIPKV_ERROR_##status, fragment, hipkv_mla_set(&sample.args, NULL))
    REFUSED(sample.norm.kind = 0, ARGUMENT, "norm.kind is 0");
    REFUSED(sample.norm.kind = 3, UNSUPPORTED, "norm.kind is 3");
    REFUSED(sample.norm.epsilon = 0, ARGUMENT, "norm.epsilon is 0");
    REFUSED(sample.norm.epsilon = NAN, ARGUMENT, "norm.epsilon");
    REFUSED(sample.norm.weight.shape[0] = 511, ARGUMENT, "norm.weight");
    REFUSED(sample.args.query_nope.shape[1] = 1, ARGUMENT, "query_nope");
    REFUSED(sample.args.query_out.shape[2] = 64, ARGUMENT, "query_out");
    REFUSED(sample.args.query_scale = new_scale(1), ARGUMENT, "query_scale is set");
    REFUSED(sample.args.rotation = NULL, ARGUMENT, "expected a rotation");
    REFUSED(sample.args.query_norm = &sample.norm, UNSUPPORTED, "at most 512 in all");
    REFUSED((sample.args.query_norm = &sample.norm, sample.args.query_out.shape[2] = 64,
             sample.args.query_nope = (hipkv_tensor){0}),
            ARGUMENT, "query_norm is set");

    const hipkv_cache narrow = new_cache(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 448, 64);
    make_mla_prologue_sample(&sample, &narrow, HIPKV_BF16, LAYOUT_DENSE);
    sample.args.query_norm = &sample.norm;
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "query_norm.weight has shape [448]",
                   hipkv_mla_set(&sample.args, NULL));

    const hipkv_cache wide = new_cache(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 520, 64);
    make_mla_prologue_sample(&sample, &wide, HIPKV_BF16, LAYOUT_DENSE);
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "with a norm", hipkv_mla_set(&sample.args, NULL));
}
