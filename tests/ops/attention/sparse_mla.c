/* Attention on random inputs, in every variant. */
#include "attention_check.h"

TestSuite(sparse_mla, .fini = mirror_free_all);

static void check_shape(attention_shape shape) {
    check_shape_in_splits(shape, 0);
}
#define CHECK_SHAPE(...) check_shape((attention_shape){__VA_ARGS__})

Test(sparse_mla, row_widths_types_and_query_parts) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16)
        FOR_EACH (bool, splits_q, false, true) {
            attention_shape shape = {
                .rows = 1, .heads = 5, .keys = 70, .dtype = dtype, .splits_q = splits_q};
            check_shape(shape);
            shape.rope_dim = 64;
            check_shape(shape);
            shape.nope_dim = 448;
            check_shape(shape);
        }
}

Test(sparse_mla, latents_of_256_with_and_without_rope) {
    FOR_EACH (attention_shape, shape, {.heads = 5}, {.heads = 20, .rope_dim = 64, .splits_q = true},
              {.heads = 64, .dtype = HIPKV_FP16, .rope_dim = 64, .layout = LAYOUT_MISALIGNED},
              {.heads = 33, .cache_dtype = HIPKV_FP8_E4M3},
              {.heads = 8,
               .cache_dtype = HIPKV_FP8_E4M3_FNUZ,
               .q_dtype = HIPKV_FP8_E4M3_FNUZ,
               .rope_dim = 64})
        FOR_EACH (int, splits, 1, 3, 9) {
            shape.rows = 1;
            shape.nope_dim = 256;
            shape.keys = splits == 9 && !has_small_sizes() ? 2000 : 330;
            shape.padding_percent = 10;
            check_shape_in_splits(shape, splits);
        }
}

Test(sparse_mla, any_head_count) {
    FOR_EACH (int, heads, 1, 4, 8, 12, 16, 17, 32, 48, 64, 65, 128, 256)
        CHECK_SHAPE(.rows = 1, .heads = heads, .keys = 40, .rope_dim = 64);
}

/* Loops for many heads map waves and tiles in their own way. */
Test(sparse_mla, many_heads_in_every_format) {
    FOR_EACH (attention_shape, shape, {.heads = 128, .rope_dim = 64, .splits_q = true},
              {.heads = 64, .dtype = HIPKV_FP16, .layout = LAYOUT_MISALIGNED},
              {.heads = 72, .format = HIPKV_FORMAT_DEEPSEEK_V32},
              {.heads = 64, .format = HIPKV_FORMAT_DEEPSEEK_V4},
              {.heads = 64, .format = HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE},
              {.heads = 20, .format = HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE, .dtype = HIPKV_FP16},
              {.heads = 64, .format = HIPKV_FORMAT_DEEPSEEK_V41_FP4},
              {.heads = 40, .cache_dtype = HIPKV_FP8_E4M3_FNUZ, .q_dtype = HIPKV_FP8_E4M3_FNUZ}) {
        shape.rows = has_small_sizes() ? 1 : 2;
        shape.keys = has_small_sizes() ? 70 : 330;
        shape.padding_percent = 10;
        shape.score_deviation = 3;
        check_shape(shape);
    }
}

Test(sparse_mla, any_index_width) {
    FOR_EACH (int, keys, 0, 1, 31, 33, 192, 256, 2051, 2176)
        CHECK_SHAPE(.rows = 1, .heads = 2, .keys = keys, .padding_percent = keys > 2051 ? 50 : 0);
}

/* The launch fails if the kernel wants more shared memory than the target has. */
Test(sparse_mla, the_widest_shape_fits_the_device) {
    MAKE_SAMPLE(sample, .rows = 1, .heads = 128, .keys = 2051, .rope_dim = 64);
    ASSERT_ATTENDS(&sample);
}

Test(sparse_mla, index_forms_and_padding) {
    for (key_form form = 0; form < KEY_FORM_COUNT; form++)
        FOR_EACH (hipkv_dtype, index_dtype, HIPKV_INT32, HIPKV_INT64)
            CHECK_SHAPE(.rows = 3, .heads = 3, .keys = 100, .form = form,
                        .index_dtype = index_dtype, .padding_percent = 30);
}

Test(sparse_mla, flat_and_peaked_scores) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16)
        FOR_EACH (double, deviation, 0.001, 6, 60) {
            MAKE_SAMPLE(sample, .rows = 1, .heads = 8, .keys = 200, .dtype = dtype, .rope_dim = 64,
                        .score_deviation = deviation);
            sample.args.splits = deviation == 6 ? 2 : 1;
            ASSERT_EVERY_VARIANT_ATTENDS(&sample);
            mirror_free_all();
        }
}

/* Their partial results are rounded to 16 bits, which must not cost the accuracy. */
Test(sparse_mla, many_heads_in_batch_invariant_mode) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16)
        FOR_EACH (double, deviation, 0.001, 4, 60) {
            MAKE_SAMPLE(sample, .rows = has_small_sizes() ? 1 : 16, .heads = 33,
                        .keys = has_small_sizes() ? 400 : 2051, .dtype = dtype,
                        .score_deviation = deviation);
            sample.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
            ASSERT_EVERY_VARIANT_ATTENDS(&sample);
            mirror_free_all();
        }
}

Test(sparse_mla, any_strides_and_alignment) {
    for (tensor_layout layout = LAYOUT_PADDED; layout < LAYOUT_COUNT; layout++) {
        CHECK_SHAPE(.rows = 2, .heads = 3, .keys = 40, .rope_dim = 64, .splits_q = true,
                    .form = KEYS_WITH_LENGTHS, .padding_percent = 10, .layout = layout);
        FOR_EACH (hipkv_format, format, HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FORMAT_DEEPSEEK_V4,
                  HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE)
            CHECK_SHAPE(.rows = 1, .heads = 3, .keys = 70, .format = format, .form = KEYS_RAGGED,
                        .q_dtype = HIPKV_FP8_E4M3, .padding_percent = 10, .layout = layout);
    }
}

/* A head is least exact when a few keys share most of the weight, and those weights round in
 * opposite directions. That is rare, so this takes many heads. */
Test(sparse_mla, many_draws_of_a_few_heavy_keys) {
    FOR_EACH (double, deviation, 1.5, 4) {
        MAKE_SAMPLE(sample, .rows = has_small_sizes() ? 4 : 64, .heads = 64, .keys = 70,
                    .score_deviation = deviation);
        sample.args.splits = 1;
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
        mirror_free_all();
    }
}

static hipkv_tensor head_major(hipkv_tensor tensor) {
    tensor.strides[0] = tensor.strides[1];
    tensor.strides[1] *= tensor.shape[0];
    return tensor;
}

Test(sparse_mla, transposed_reversed_and_shared_views) {
    MAKE_SAMPLE(sample, .rows = 3, .heads = 5, .keys = 70, .rope_dim = 64);
    hipkv_sparse_mla_args *args = &sample.args;
    args->q = args->q_rope = head_major(args->q);
    args->q.shape[2] = 512;
    args->q_rope.shape[2] = 64;
    args->q_rope.data = device_element(&args->q, 0, 0, 512);
    args->out = head_major(args->out);
    args->lse = head_major(args->lse);
    args->sinks.data = device_element(&args->sinks, 4, 0, 0);
    args->sinks.strides[0] = -1;
    sample.keys.slots.strides[0] = 0;
    FOR_EACH (int, splits, 1, 2) {
        args->splits = splits;
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    }
}

Test(sparse_mla, any_page_size_and_row_stride) {
    FOR_EACH (hipkv_cache, geometry, {.page_size = 1}, {.page_size = 33, .row_stride = 584},
              {.page_size = 640}, {.page_size = 16, .page_stride = 2 * 16 * 576},
              {.page_size = 64, .format = HIPKV_FORMAT_DEEPSEEK_V32, .row_stride = 660},
              {.page_size = 2, .format = HIPKV_FORMAT_DEEPSEEK_V4},
              {.page_size = 256, .format = HIPKV_FORMAT_DEEPSEEK_V4}) {
        MAKE_SAMPLE(sample, .rows = 1, .heads = 2, .keys = 40, .rope_dim = 64,
                    .format = geometry.format);
        hipkv_cache *cache = &sample.cache;
        cache->page_size = geometry.page_size;
        cache->page_stride = geometry.page_stride;
        cache->row_stride = geometry.row_stride;
        cache->num_pages = 2 + 50 / cache->page_size;
        allocate_cache(cache, 0);
        fill_distinct(sample.keys.slots, cache_slots(cache));
        for (int i = 0; i < 40; i++)
            fill_cache_row(cache, get_index(&sample.keys.slots, 0, i));
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
        mirror_free_all();
    }
}

Test(sparse_mla, every_fp8_format) {
    FOR_EACH (hipkv_dtype, encoding, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2)
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16) {
            attention_shape shape = {.rows = 1,
                                     .heads = 4,
                                     .keys = 70,
                                     .dtype = dtype,
                                     .cache_dtype = encoding,
                                     .padding_percent = 10,
                                     .score_deviation = 4};
            check_shape(shape);
            shape.rope_dim = 64;
            check_shape(shape);
            for (shape.format = HIPKV_FORMAT_DEEPSEEK_V32;
                 shape.format <= HIPKV_FORMAT_DEEPSEEK_V4 && encoding != HIPKV_FP8_E5M2;
                 shape.format++)
                check_shape(shape);
        }
}

Test(sparse_mla, fp8_query) {
    FOR_EACH (hipkv_dtype, encoding, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2) {
        CHECK_SHAPE(.rows = 1, .heads = 4, .keys = 40, .rope_dim = 64, .q_dtype = encoding,
                    .cache_dtype = encoding);
        CHECK_SHAPE(.rows = 1, .heads = 4, .keys = 40, .rope_dim = 64, .q_dtype = encoding,
                    .dtype = HIPKV_FP16, .splits_q = true);
    }
}

Test(sparse_mla, two_caches_share_one_softmax) {
    FOR_EACH (attention_shape, kind, {0}, {.cache_dtype = HIPKV_FP8_E5M2},
              {.format = HIPKV_FORMAT_DEEPSEEK_V32}, {.format = HIPKV_FORMAT_DEEPSEEK_V4}) {
        attention_shape shape = {.rows = 3,
                                 .heads = 4,
                                 .keys = 45,
                                 .format = kind.format,
                                 .cache_dtype = kind.cache_dtype,
                                 .form = KEYS_WITH_LENGTHS,
                                 .padding_percent = 5};
        attention_sample window, compressed;
        make_attention_sample(&window, shape);
        set_index(&window.keys.lengths, 1, 0, 0);
        shape.keys = 100;
        shape.form = KEYS_RAGGED;
        shape.index_dtype = HIPKV_INT64;
        shape.layout = LAYOUT_MISALIGNED;
        shape.cache_dtype = window.cache.dtype == HIPKV_BF16 ? HIPKV_BF16 : HIPKV_FP8_E4M3_FNUZ;
        make_attention_sample(&compressed, shape);
        window.args.extra_keys = &compressed.keys;
        FOR_EACH (int, splits, 0, 1) {
            window.args.splits = splits;
            ASSERT_EVERY_VARIANT_ATTENDS(&window);
        }
        mirror_free_all();
    }
}

Test(sparse_mla, only_one_of_two_fp8_caches_has_a_scale) {
    FOR_EACH (int, unscaled, 0, 1) {
        MAKE_SAMPLE(first, .rows = 1, .heads = 2, .keys = 40, .cache_dtype = HIPKV_FP8_E4M3);
        MAKE_SAMPLE(second, .rows = 1, .heads = 2, .keys = 40, .cache_dtype = HIPKV_FP8_E4M3);
        hipkv_cache *cache = unscaled ? &second.cache : &first.cache;
        cache->scale = NULL;
        for (int64_t slot = 0; slot < cache_slots(cache); slot += 2)
            fill_cache_row(cache, slot);
        first.args.extra_keys = &second.keys;
        ASSERT_EVERY_VARIANT_ATTENDS(&first);
    }
}

Test(sparse_mla, optional_outputs_and_sinks_may_be_left_out) {
    MAKE_SAMPLE(sample, .rows = 1, .heads = 4, .keys = 70);
    sample.args.sinks = sample.args.lse = sample.args.max_logit = (hipkv_tensor){0};
    sample.launch.fault = NULL;
    FOR_EACH (int, splits, 1, 2) {
        sample.args.splits = splits;
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
    }
}

/* The combine kernel takes splits 32 at a time. With 128 heads the workspace holds fewer than 512.
 */
Test(sparse_mla, any_count_of_splits) {
    MAKE_SAMPLE(sample, .rows = 1, .heads = 2, .keys = 130 * 64, .score_deviation = 3);
    FOR_EACH (int, splits, 32, 33, 65, 130, 512) {
        sample.args.splits = splits;
        ASSERT_ATTENDS(&sample);
    }
    MAKE_SAMPLE(many_heads, .rows = 1, .heads = 128, .keys = 240 * 64,
                .padding_percent = has_small_sizes() ? 99 : 0);
    many_heads.args.splits = 512;
    ASSERT_ATTENDS(&many_heads);
}
