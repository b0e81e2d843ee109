/* What `hipkv tune` makes of times, which here come from known costs. */
#include "tool/tune/fit.h"

#include "attention_check.h"
#include "harness/probe.h"
#include "tool/tune/verdict.h"

static tune_sample samples[1024];

/* bf16 rows of 576, in every variant that reads them. Returns how many. */
static int plan_samples(void) {
    int count = 0;
    const int units = current_device().compute_units;
    FOR_EACH (int, heads, 16, 64)
        FOR_EACH (int, rows, 1, units / 4, units, 8 * units)
            FOR_EACH (int, keys, 256, 2048)
                FOR_EACH_VARIANT (variant)
                    FOR_EACH (int, splits, 0, 1, 4, 16) {
                        attention_sample sample;
                        describe(&sample, rows, heads, keys, KEYS_DENSE);
                        sample.args.variant = variant;
                        sample.args.splits = splits;
                        hipkv_private_trace_attention(&samples[count].trace);
                        count += strcmp(plan_of(&sample.args).kernel, variant) == 0 &&
                                 strcmp(variant, "sparse_mla_plain") != 0;
                        cr_assert_lt(count, COUNT_OF(samples));
                    }
    hipkv_private_trace_attention(NULL);
    return count;
}

static void time_samples(const hk_costs *truth, int count, double noise) {
    for (int i = 0; i < count; i++) {
        samples[i].ns =
            hipkv_private_estimate_ns(&samples[i].trace, truth) * exp(noise * random_normal());
        samples[i].weight = 1;
    }
}

/* From half to three times as much. */
static float disturbed(float value) {
    return value * (float)(0.5 * pow(6, (double)random_below(1000) / 1000));
}

Test(fit, it_finds_known_costs_through_noise_and_stray_times) {
    const hk_costs *built_in = hipkv_private_built_in_costs();
    const int count = plan_samples();
    for (int device = 0; device < 8; device++) {
        hk_costs truth = *built_in;
        FOR_EACH (float *, cost, &truth.block_ns, &truth.block_head_ns, &truth.combine_ns,
                  &truth.unit_bytes_per_ns)
            *cost = disturbed(*cost);
        for (int i = 0; i < truth.num_kernels; i++) {
            truth.kernels[i].key_ns = disturbed(truth.kernels[i].key_ns);
            truth.kernels[i].start_ns = (float)random_below(2000);
        }
        /* The last ones are as slow as a laptop's. */
        const float slowdown = device < 5 ? 1 : 25;
        FOR_EACH (float *, ns, &truth.block_ns, &truth.block_head_ns, &truth.combine_ns)
            *ns *= sqrtf(slowdown);
        for (int i = 0; i < truth.num_kernels; i++)
            truth.kernels[i].key_ns *= slowdown;
        truth.unit_bytes_per_ns /= sqrtf(slowdown);
        time_samples(&truth, count, 0.03);
        for (int i = 0; i < count; i += 31)
            samples[i].ns *= 5;
        const hk_costs fitted = tune_fit(built_in, samples, count);

        time_samples(&truth, count, 0);
        cr_assert_gt(tune_model_error(built_in, samples, count), 0.08);
        cr_assert_lt(tune_model_error(&fitted, samples, count), 0.015);
        /* Memory can hide a fast kernel's cost, but not the slowest one's. */
        int slowest = samples[0].trace.choice.kernel_index;
        for (int i = 0; i < count; i++) {
            const int kernel = samples[i].trace.choice.kernel_index;
            slowest =
                truth.kernels[kernel].key_ns > truth.kernels[slowest].key_ns ? kernel : slowest;
        }
        cr_assert_float_eq(fitted.kernels[slowest].key_ns / truth.kernels[slowest].key_ns, 1, 0.05);
    }
}

Test(fit, right_costs_stay_as_they_are) {
    const hk_costs *built_in = hipkv_private_built_in_costs();
    const int count = plan_samples();
    time_samples(built_in, count, 0);
    FOR_EACH (int, used, 0, count) {
        const hk_costs fitted = tune_fit(built_in, samples, used);
        cr_assert_eq(fitted.combine_ns, built_in->combine_ns);
        for (int i = 0; i < fitted.num_kernels; i++)
            cr_assert_eq(fitted.kernels[i].key_ns, built_in->kernels[i].key_ns);
    }
}

Test(fit, kernels_that_were_not_timed_slow_down_with_the_others) {
    const hk_costs *built_in = hipkv_private_built_in_costs();
    hk_costs truth = *built_in;
    for (int i = 0; i < truth.num_kernels; i++)
        truth.kernels[i].key_ns *= 4;
    const int count = plan_samples();
    time_samples(&truth, count, 0);
    const hk_costs fitted = tune_fit(built_in, samples, count);
    for (int i = 0; i < truth.num_kernels; i++)
        cr_assert_float_eq(fitted.kernels[i].key_ns / truth.kernels[i].key_ns, 1, 0.03);
}

/* For three swept cases of one ratio, so many unseen ones of another, and a last unseen one. */
static const char *objection_to(double swept, int count, double unseen, double last) {
    tune_tally tally = {0};
    for (int i = 0; i < 3 + count; i++)
        tune_count(&tally, i < 3 ? swept : unseen, i >= 3);
    tune_count(&tally, last, true);
    return tune_objection(&tally);
}

Test(fit, fitted_costs_are_used_only_where_they_gain_and_never_lose) {
    ASSERT_NONE(objection_to(0.9, 5, 0.9, 1.02));
    cr_assert_str_eq(objection_to(0.9, 4, 0.9, 0.9), "too few cases ran");
    cr_assert_str_eq(objection_to(0.5, 8, 0.5, 1.04), "a case is slower");
    cr_assert_str_eq(objection_to(1.04, 8, 0.5, 0.5), "a case is slower");
    cr_assert_str_eq(objection_to(0.5, 8, 1, 1), "no gain");
    cr_assert_str_eq(objection_to(1.02, 5, 0.985, 0.985), "no gain");
}
