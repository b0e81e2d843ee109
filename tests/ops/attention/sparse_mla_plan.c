/* What attention answers from shapes alone: variants, kernels and workspace. */
#include <stdlib.h>

#include "attention_check.h"
#include "harness/graph.h"
#include "harness/probe.h"

TestSuite(sparse_mla_plan, .fini = mirror_free_all);

/* Variants sum in different orders, and a short row alone has narrower slots than in a batch. */
Test(sparse_mla_plan, the_invariant_variant_is_the_same_for_any_batch_and_width) {
    attention_sample sample;
    FOR_EACH (int, heads, 1, 8, 16, 32, 64, 128) {
        const char *first = NULL;
        FOR_EACH (int64_t, rows, 1, 7, 4096)
            FOR_EACH (int, keys, 2051, 1, 20, 64, 100)
                FOR_EACH (key_form, form, KEYS_DENSE, KEYS_RAGGED) {
                    describe(&sample, rows, heads, keys, form);
                    sample.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
                    const char *kernel = plan_of(&sample.args).kernel;
                    first = first ? first : kernel;
                    cr_assert_str_eq(kernel, first, "%d heads, %d keys", heads, keys);
                }
    }
}

Test(sparse_mla_plan, each_listed_variant_can_be_forced) {
    attention_sample sample;
    describe(&sample, 8, 16, 2048, KEYS_DENSE);
    sample.args.flags = HIPKV_SPARSE_MLA_FP8_PRODUCTS;
    int plain = 0, others = 0;
    FOR_EACH_VARIANT (variant) {
        sample.args.variant = variant;
        int forced = 0;
        FOR_EACH (int, latent, 512, 256)
            FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ) {
                sample.cache.dtype = sample.args.q.dtype = dtype;
                sample.cache.nope_dim = latent;
                sample.args.q.shape[2] = latent + sample.cache.rope_dim;
                sample.args.out.shape[2] = latent;
                forced += strcmp(plan_of(&sample.args).kernel, variant) == 0;
            }
        cr_assert_gt(forced, 0, "%s", variant);
        cr_assert_not_null(strstr(variant, "sparse_mla"));
        ++*(strcmp(variant, "sparse_mla_plain") == 0 ? &plain : &others);
    }
    cr_assert(plain == 1 && others > 0);
    cr_assert_null(hipkv_sparse_mla_variant(-1));
    cr_assert_null(hipkv_sparse_mla_variant(INT32_MAX));
}

Test(sparse_mla_plan, the_largest_calls_still_find_their_kernel) {
    attention_sample sample;
    describe(&sample, 1 << 24, 128, 1 << 24, KEYS_DENSE);
    cr_assert_str_neq(plan_of(&sample.args).kernel, "sparse_mla_plain");
    sample.args.variant = "sparse_mla_plain";
    cr_assert_str_eq(plan_of(&sample.args).kernel, "sparse_mla_plain");
}

Test(sparse_mla_plan, the_default_uses_matrix_instructions) {
    attention_sample sample;
    for (int heads = 1; heads <= 128; heads++)
        FOR_EACH (int, rows, 1, 4096) {
            describe(&sample, rows, heads, 2048, KEYS_DENSE);
            cr_assert_str_neq(plan_of(&sample.args).kernel, "sparse_mla_plain");
        }
}

/* As sm_86, sm_89 and sm_120 have. A kernel that does not fit would be refused. */
Test(sparse_mla_plan, every_call_has_a_kernel_in_99_kib_of_shared_memory) {
    setenv("HIPKV_TEST_SHARED_KIB", "99", true);
    cr_assert_leq(current_device().shared_memory_bytes, 99 * 1024);
    attention_sample sample;
    for (int heads = 1; heads <= 128; heads++)
        FOR_EACH (int, rows, 1, 64, 4096)
            for (int kind = 0; kind < 8; kind++) {
                describe(&sample, rows, heads, 2048, KEYS_WITH_LENGTHS);
                sample.cache.dtype = kind & 1 ? HIPKV_FP8_E4M3 : HIPKV_BF16;
                sample.cache.rope_dim = kind & 2 ? 64 : 0;
                sample.args.q.shape[2] = 512 + sample.cache.rope_dim;
                sample.args.flags = kind & 4 ? HIPKV_SPARSE_MLA_BATCH_INVARIANT : 0;
                if (strcmp(plan_of(&sample.args).kernel, "sparse_mla_plain") == 0)
                    cr_assert_fail("%d heads fall back on the plain kernel", heads);
            }
    FOR_EACH (attention_shape, shape, {.heads = 8}, {.heads = 40, .rope_dim = 64}) {
        shape.rows = 1;
        shape.keys = 100;
        make_attention_sample(&sample, shape);
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    }
}

/* On gfx942, that variant has kernels for latents of 256, but not for those of 512. */
Test(sparse_mla_plan, a_forced_variant_without_a_kernel_for_the_call_leaves_the_choice) {
    if (strcmp(HK_ARCHITECTURES, "gfx942") != 0)
        cr_skip_test("the kernels are those of the gfx942 emulator");
    MAKE_SAMPLE(narrow, .rows = 1, .heads = 32, .keys = 100, .nope_dim = 256);
    MAKE_SAMPLE(wide, .rows = 1, .heads = 32, .keys = 100, .rope_dim = 64);
    const char *chosen = plan_of(&wide.args).kernel;
    cr_assert_str_neq(chosen, "sparse_mla_h32");
    narrow.args.variant = wide.args.variant = "sparse_mla_h32";
    cr_assert_str_eq(plan_of(&narrow.args).kernel, "sparse_mla_h32");
    cr_assert_str_eq(plan_of(&wide.args).kernel, chosen);
    ASSERT_EVERY_VARIANT_ATTENDS(&wide);
}

Test(sparse_mla_plan, a_device_with_too_little_shared_memory_is_refused) {
    setenv("HIPKV_TEST_SHARED_KIB", "16", true);
    MAKE_SAMPLE(sample, .rows = 1, .heads = 1, .keys = 1);
    hipkv_plan plan = HIPKV_INIT(hipkv_plan);
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "too little shared memory",
                   hipkv_sparse_mla(&sample.args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));
}

/* The most over all options. `kind` is a form, or past those, a form with shared keys. */
static size_t workspace_for(int64_t rows, int heads, int keys, int kind) {
    attention_sample sample;
    describe(&sample, rows, heads, keys, (key_form)(kind % KEY_FORM_COUNT));
    sample.keys.flags = kind < KEY_FORM_COUNT ? 0 : HIPKV_KEYS_SHARED;
    size_t most = 0;
    FOR_EACH (uint32_t, flags, 0, HIPKV_SPARSE_MLA_BATCH_INVARIANT)
        FOR_EACH (int, splits, 0, 1, 64) {
            sample.args.flags = flags;
            sample.args.splits = splits;
            const size_t bytes = plan_of(&sample.args).workspace_bytes;
            most = bytes > most ? bytes : most;
        }
    return most;
}

Test(sparse_mla_plan, the_workspace_never_shrinks_and_stays_under_64_mb) {
    for (int kind = 0; kind < 2 * KEY_FORM_COUNT; kind++)
        for (int rows = 4096; rows > 0; rows = rows * 2 / 3)
            for (int heads = 256; heads > 1; heads = heads * 2 / 3)
                for (int keys = 1 << 17; keys > 0; keys /= 7) {
                    const size_t bytes = workspace_for(rows, heads, keys, kind);
                    if (bytes >= 64000000 ||
                        bytes < workspace_for(rows * 2 / 3, heads, keys, kind) ||
                        bytes < workspace_for(rows, heads * 2 / 3, keys, kind) ||
                        bytes < workspace_for(rows, heads, keys / 7, kind))
                        cr_assert_fail("%zu bytes for %d rows, %d heads, %d keys", bytes, rows,
                                       heads, keys);
                }
}

Test(sparse_mla_plan, the_largest_shape_s_workspace_serves_smaller_ones) {
    MAKE_SAMPLE(sample, .rows = 6, .heads = 4, .keys = 300, .form = KEYS_WITH_LENGTHS);
    ASSERT_NONE(add_sparse_mla_workspace(&sample.args, &sample.launch));
    const void *workspace = sample.launch.workspace;
    FOR_EACH (int, rows, 6, 1, 3) {
        attention_slice slice;
        ASSERT_NONE(
            mirror_run_sparse_mla(slice_attention(&slice, &sample.args, 0, rows), &sample.launch));
        cr_assert_eq(sample.launch.workspace, workspace);
    }
}

Test(sparse_mla_plan, no_rows_need_no_memory_eagerly_or_in_a_capture) {
    hipStream_t stream = NULL;
    HIP_MUST(hipStreamCreate(&stream));
    for (key_form form = 0; form < KEY_FORM_COUNT; form++) {
        attention_sample sample;
        describe(&sample, 0, 16, 2048, form);
        const hipkv_plan plan = plan_of(&sample.args);
        cr_assert(plan.num_kernels == 0 && plan.workspace_bytes == 0 && !*plan.kernel);
        ASSERT_SUCCESS(hipkv_sparse_mla(&sample.args, NULL));
        begin_capture(stream);
        ASSERT_SUCCESS(hipkv_sparse_mla(&sample.args, &HIPKV_MAKE(hipkv_launch, .stream = stream)));
        HIP_MUST(hipGraphExecDestroy(end_capture(stream)));
    }
    cr_assert_eq(hipGetLastError(), hipSuccess);
    HIP_MUST(hipStreamDestroy(stream));
}
