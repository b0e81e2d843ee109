/* The accuracy rule on fp8 caches: each head is within 5e-3 of fp64 on codes times scales. */
#include "attention_check.h"
#include "harness/draws.h"

TestSuite(sparse_mla_accuracy, .fini = mirror_free_all);

#define FOR_EACH_FP8_SHAPE(name)                                                                   \
    FOR_EACH (attention_shape, name, {.cache_dtype = HIPKV_FP8_E4M3, .rope_dim = 64},              \
              {.cache_dtype = HIPKV_FP8_E4M3_FNUZ}, {.cache_dtype = HIPKV_FP8_E5M2},               \
              {.format = HIPKV_FORMAT_DEEPSEEK_V32},                                               \
              {.format = HIPKV_FORMAT_DEEPSEEK_V32,                                                \
               .cache_dtype = HIPKV_FP8_E4M3_FNUZ,                                                 \
               .layout = LAYOUT_MISALIGNED},                                                       \
              {.format = HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE}, {.format = HIPKV_FORMAT_DEEPSEEK_V4})

/* The one query row lists every slot of a cache of its own. */
static void make_sample(attention_sample *sample, attention_shape shape, hipkv_dtype dtype,
                        int keys) {
    shape.dtype = dtype;
    shape.rows = 1;
    shape.heads = has_small_sizes() ? 4 : 128;
    shape.keys = keys;
    make_attention_sample(sample, shape);
    sample->args.sinks = (hipkv_tensor){0};
    sample->cache.num_pages = keys / sample->cache.page_size + 1;
    allocate_cache(&sample->cache, shape.layout == LAYOUT_MISALIGNED);
    for (int key = 0; key < keys; key++)
        set_index(&sample->keys.slots, 0, key, key);
}

/* Codes are 27 times normal. Each scale is within a factor of two of `scale`, as its format allows,
 * and the bf16 part is as large as the rest. */
static void fill_row(const hipkv_cache *cache, int64_t slot, double scale) {
    for (int column = 0; column < cache->nope_dim + cache->rope_dim; column++) {
        const bool is_code = hipkv_dtype_size(cache_element_dtype(cache, column)) == 1;
        set_cache_code(cache, slot, column, 27 * random_normal() * (is_code ? 1 : scale));
    }
    if (cache->format == HIPKV_FORMAT_PLAIN)
        return write_number(HIPKV_FP32, mirror_host(cache->scale), scale);
    uint8_t *scales = mirror_host(cache_row_scales(cache, slot));
    for (size_t i = 0; layout_of(cache->format).group_width == 128 && i < 4; i++)
        write_number(HIPKV_FP32, scales + 4 * i, scale * (double)(700 + random_below(700)) / 1000);
    for (int i = 0; cache->format == HIPKV_FORMAT_DEEPSEEK_V4 && i < 8; i++)
        scales[i] = (uint8_t)(i == 7 ? 0xFF : 127 + ilogb(scale) + random_below(2));
}

static void assert_accurate(attention_sample *sample) {
    FOR_EACH (int, splits, 1, 3) {
        sample->args.splits = splits;
        ASSERT_EVERY_VARIANT_ATTENDS(sample);
    }
    mirror_free_all();
}

Test(sparse_mla_accuracy, sharp_scores_on_keys_whose_scale_is_no_power_of_two) {
    FOR_EACH_FP8_SHAPE (shape) {
        attention_sample sample;
        make_sample(&sample, shape, HIPKV_BF16, 512);
        for (int slot = 0; slot < 512; slot++)
            fill_row(&sample.cache, slot, 0.037);
        fill_normal(sample.args.q, 3);
        sample.args.softmax_scale = 0.135F;
        assert_accurate(&sample);
    }
}

/* One key has all of the weight, and one of its channels most of the result. A weight that rounds
 * together with the channel's scale would then add its error to that of the output. */
Test(sparse_mla_accuracy, a_groups_scale_adds_no_rounding_to_a_lone_key) {
    attention_sample sample;
    make_sample(&sample, (attention_shape){.format = HIPKV_FORMAT_DEEPSEEK_V32}, HIPKV_BF16, 1);
    fill_row(&sample.cache, 0, 0.037);
    set_cache_code(&sample.cache, 0, 300, 416);
    /* The scale rounds up by nearly half a step, which would take the result a step further. */
    write_number(HIPKV_FP32, mirror_host(cache_row_scales(&sample.cache, 0) + 8),
                 1024 * (1 + 9.1 / 256));
    assert_accurate(&sample);
}

/* A few channels of both keys and query are far larger than the rest, and of one sign in all keys.
 */
Test(sparse_mla_accuracy, outlier_channels_under_flat_and_sharp_scores) {
    FOR_EACH_FP8_SHAPE (shape)
        FOR_EACH (float, softmax_scale, 1e-4F, 0.135F) {
            attention_sample sample;
            make_sample(&sample, shape, softmax_scale < 0.1 && one_in(2) ? HIPKV_FP16 : HIPKV_BF16,
                        150);
            for (int slot = 0; slot < 150; slot++)
                fill_row(&sample.cache, slot, 0.037);
            FOR_EACH (int, column, 5, 200, 300, 447) {
                for (int slot = 0; slot < 150; slot++)
                    set_cache_code(&sample.cache, slot, column, (double)(160 + random_below(70)));
                for (int head = 0; head < sample.args.q.shape[1]; head++)
                    set_value(&sample.args.q, 0, head, column, 20 * random_normal());
            }
            sample.args.softmax_scale = softmax_scale;
            assert_accurate(&sample);
        }
}

/* The scores stay ordinary, since the query or the softmax scale makes up for the keys. */
Test(sparse_mla_accuracy, keys_and_queries_far_from_fp16s_range) {
    FOR_EACH_FP8_SHAPE (shape)
        FOR_EACH (double, scale, 1e-15, 1e15) {
            attention_sample sample;
            make_sample(&sample, shape, HIPKV_BF16, 70);
            for (int slot = 0; slot < 70; slot++)
                fill_row(&sample.cache, slot, scale);
            fill_normal(sample.args.q, 0.1 / scale);
            assert_accurate(&sample);
        }
}

Test(sparse_mla_accuracy, rows_whose_scales_lie_far_apart) {
    FOR_EACH (hipkv_format, format, HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE,
              HIPKV_FORMAT_DEEPSEEK_V4)
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP16) {
            attention_sample sample;
            make_sample(&sample, (attention_shape){.format = format}, dtype, 150);
            for (int slot = 0; slot < 150; slot++)
                fill_row(&sample.cache, slot, ldexp(0.037, -(int)random_below(40)));
            sample.args.softmax_scale = 0.135F;
            assert_accurate(&sample);
        }
}

/* The first key's elements are past 65,504. It scores so low that the result is ordinary. */
Test(sparse_mla_accuracy, a_scaled_key_past_fp16s_largest_leaves_the_result_finite) {
    FOR_EACH_FP8_SHAPE (shape) {
        attention_sample sample;
        make_sample(&sample, shape, HIPKV_FP16, 70);
        const bool has_one_scale = sample.cache.format == HIPKV_FORMAT_PLAIN;
        const int width = sample.cache.nope_dim + sample.cache.rope_dim;
        for (int slot = 0; slot < 70; slot++) {
            fill_row(&sample.cache, slot, has_one_scale || slot == 0 ? 1111 : 1);
            for (int column = 0; column < width; column++) {
                const bool is_code =
                    hipkv_dtype_size(cache_element_dtype(&sample.cache, column)) == 1;
                set_cache_code(&sample.cache, slot, column,
                               slot      ? random_normal()
                               : is_code ? 200
                                         : 2e5);
            }
        }
        fill_value(sample.args.q, -0x1p-10);
        sample.args.softmax_scale = 1e-4F;
        sample.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
        ASSERT_EVERY_VARIANT_ATTENDS(&sample);
        sample.args.flags = 0;
        assert_accurate(&sample);
    }
}

Test(sparse_mla_accuracy, zero_and_negative_scales_and_two_caches_with_scales_of_their_own) {
    FOR_EACH (attention_shape, shape, {.cache_dtype = HIPKV_FP8_E4M3},
              {.format = HIPKV_FORMAT_DEEPSEEK_V32})
        FOR_EACH (double, other_scale, 0, -0.0123, 0.77) {
            attention_sample sample, other;
            make_sample(&sample, shape, HIPKV_BF16, 70);
            make_sample(&other, shape, HIPKV_BF16, 40);
            for (int slot = 0; slot < 70; slot++)
                fill_row(&sample.cache, slot, 0.037);
            for (int slot = 0; slot < 40; slot++)
                fill_row(&other.cache, slot, other_scale);
            sample.args.extra_keys = &other.keys;
            assert_accurate(&sample);
        }
}

/* Key 0 is zeros with the others' scale, and scores `gap` above them, so they alone make the
 * result. Their first element sets their score. */
static void hide_keys_behind_zeros(attention_sample *sample, int keys, double scale, double gap) {
    const int width = sample->cache.nope_dim + sample->cache.rope_dim;
    for (int slot = 0; slot < keys; slot++) {
        if (sample->cache.dtype != HIPKV_FP16)
            fill_row(&sample->cache, slot, scale);
        for (int column = 0; column < width; column++)
            set_cache_code(&sample->cache, slot, column, slot ? 128 * (column ? scale : 1) : 0);
    }
    fill_value(sample->args.q, 0);
    for (int head = 0; head < sample->args.q.shape[1]; head++)
        set_value(&sample->args.q, 0, head, 0, -1);
    sample->args.softmax_scale = (float)(gap / 128);
}

Test(sparse_mla_accuracy, faint_keys_count_beside_a_key_of_zeros) {
    FOR_EACH_FP8_SHAPE (shape)
        FOR_EACH (double, gap, 18, 25, 30) {
            attention_sample sample;
            make_sample(&sample, shape, HIPKV_BF16, 70);
            hide_keys_behind_zeros(&sample, 70, 1, gap);
            assert_accurate(&sample);
        }
    attention_sample sample;
    make_sample(&sample, (attention_shape){.rope_dim = 64}, HIPKV_FP16, 2);
    hide_keys_behind_zeros(&sample, 2, 64, 17.5);
    assert_accurate(&sample);
}

/* Writers give zeros the least normal scale, under which a faint key's scaled weight underflows. */
Test(sparse_mla_accuracy, faint_keys_of_zeros_count_in_the_denominator) {
    enum { KEYS = 200 };
    FOR_EACH (double, scale, 0x1p-126, 0x1p-122, 0x1p-93) {
        attention_sample sample;
        make_sample(&sample, (attention_shape){.format = HIPKV_FORMAT_DEEPSEEK_V32}, HIPKV_BF16,
                    KEYS);
        for (int slot = 0; slot < KEYS; slot++) {
            set_cache_row(&sample.cache, slot, slot == 0);
            uint8_t *scales = mirror_host(cache_row_scales(&sample.cache, slot));
            for (size_t i = 0; slot > 0 && i < 4; i++)
                write_number(HIPKV_FP32, scales + 4 * i, scale);
        }
        fill_value(sample.args.q, 1);
        sample.args.softmax_scale = 7.0F / 576;
        assert_accurate(&sample);
    }
}

/* No other key averages out the rounding of this one's weight. Cut off at eight bits, the scale
 * would lose 0.77%. */
Test(sparse_mla_accuracy, a_lone_key_keeps_its_scale) {
    FOR_EACH (double, scale, 0x1.01Fp-3, 0x1.01Fp-95, -0x1.01Fp+60) {
        attention_sample sample;
        make_sample(&sample, (attention_shape){.format = HIPKV_FORMAT_DEEPSEEK_V32}, HIPKV_BF16, 1);
        set_cache_row(&sample.cache, 0, 128);
        for (int column = VALUE_WIDTH; column < VALUE_WIDTH + 64; column++)
            set_cache_code(&sample.cache, 0, column, 0);
        uint8_t *scales = mirror_host(cache_row_scales(&sample.cache, 0));
        for (size_t i = 0; i < 4; i++)
            write_number(HIPKV_FP32, scales + 4 * i, scale);
        fill_value(sample.args.q, 0);
        assert_accurate(&sample);
    }
}

/* The heavy key has no values, and its weight is exact. So nothing cancels an error in the other's,
 * which lies just under the next bf16 number. */
Test(sparse_mla_accuracy, a_light_weight_is_not_cut_off) {
    FOR_EACH (int, exponent, -4, -5, -7) {
        attention_sample sample;
        make_sample(&sample, (attention_shape){.format = HIPKV_FORMAT_DEEPSEEK_V32}, HIPKV_BF16, 2);
        set_cache_row(&sample.cache, 0, 0);
        set_cache_row(&sample.cache, 1, 1);
        set_cache_code(&sample.cache, 0, VALUE_WIDTH, 2);
        fill_value(sample.args.q, 0);
        for (int head = 0; head < sample.args.q.shape[1]; head++)
            set_value(&sample.args.q, 0, head, VALUE_WIDTH, 1);
        sample.args.softmax_scale = (float)-log(ldexp(1.0077, exponent));
        assert_accurate(&sample);
    }
}

/* One channel makes the norm, so a second rounding to bf16 would show. Its mean over any long run
 * of keys is just past the midpoint of two bf16 numbers. */
Test(sparse_mla_accuracy, batch_invariant_partial_results_add_no_rounding_of_their_own) {
    attention_sample sample;
    make_attention_sample(&sample, (attention_shape){.rows = 1, .heads = 33, .keys = 768});
    sample.cache.num_pages = 768 / sample.cache.page_size + 1;
    allocate_cache(&sample.cache, false);
    for (int slot = 0; slot < 768; slot++) {
        set_index(&sample.keys.slots, 0, slot, slot);
        /* The halves' means are 129.52 and 128.52. Rounded first, they would give 130, not 129. */
        const double channel = (slot < 384 ? 129 : 128) + (slot % 48 < 25);
        for (int column = 0; column < sample.cache.nope_dim + sample.cache.rope_dim; column++)
            set_cache_code(&sample.cache, slot, column, column ? 0 : channel);
    }
    fill_value(sample.args.q, 0);
    sample.args.sinks = (hipkv_tensor){0};
    sample.args.flags = HIPKV_SPARSE_MLA_BATCH_INVARIANT;
    ASSERT_EVERY_VARIANT_ATTENDS(&sample);
}
