/* The bytes of each MLA format, worked out from docs/formats.md, and the numbers in them. */
#include <float.h>

#include "format_check.h"

TestSuite(mla_formats, .fini = mirror_free_all);

/* One row, to slot 3 of two pages of two. Columns 0, 128 and 256 hold their groups' amax. */
static hipkv_mla_set_args golden_row(const hipkv_cache *cache, hipkv_dtype dtype) {
    const hipkv_mla_set_args set = set_of_zeros(cache, dtype, INTS(3));
    PUT_VALUES(set.nope, 0, 0, 448, 1, -2);
    PUT_VALUES(set.nope, 0, 128, 7, -0.5);
    PUT_VALUES(set.nope, 0, 256, 3, 1.5);
    PUT_VALUES(set.rope, 0, 0, 1);
    PUT_VALUES(set.rope, 0, 63, -2);
    return set;
}

static void assert_golden_row_reads_back(const hipkv_mla_set_args *set) {
    const hipkv_mla_get_args get = blank_get(set->cache, set->nope.dtype, set->slots, 1);
    ASSERT_AGREES(mla_get, &get, NULL);
    for (int column = 0; column < set->cache->nope_dim; column++)
        cr_assert_float_eq(get_value(&get.nope, 0, column, 0), get_value(&set->nope, 0, column, 0),
                           3e-7);
    ASSERT_VALUES(get.rope, 0, 62, 0, -2);
}

/* FNUZ's divisor is half OCP's and its codes mean half as much: only the scales differ. */
Test(mla_formats, deepseek_v32_golden_bytes) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32) {
            uint8_t pool[4 * 656], *row = pool + 1968;
            memset(pool, MIRROR_SENTINEL, sizeof pool);
            memset(row, 0, 656);
            memcpy(row, BYTES(0x7E, 0x38, 0xC0));
            memcpy(row + 128, BYTES(0x7E, 0xE0));
            memcpy(row + 256, BYTES(0x7E, 0x76));
            const float factor = dtype == HIPKV_FP8_E4M3 ? 1 : 2;
            memcpy(row + 512, (float[]){factor, factor / 64, factor * 0x1.B6DB6Ep-8F, FLT_MIN}, 16);
            memcpy(row + 528, BYTES(0x80, 0x3F));
            memcpy(row + 654, BYTES(0x00, 0xC0));

            const hipkv_cache cache =
                allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V32, dtype, 2, 2));
            const hipkv_mla_set_args set = golden_row(&cache, row_dtype);
            ASSERT_AGREES(mla_set, &set, NULL);
            cr_assert_arr_eq(mirror_host(cache.data), pool, sizeof pool);
            assert_golden_row_reads_back(&set);
        }
}

Test(mla_formats, deepseek_v4_golden_bytes) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32) {
            uint8_t pool[2 * 1728], *row = pool + 1728 + 576, *scales = pool + 1728 + 1152 + 8;
            memset(pool, MIRROR_SENTINEL, sizeof pool);
            memset(row, 0, 576);
            memcpy(row, BYTES(0x7E, 0x38, 0xC0));
            memcpy(row + 128, BYTES(0x7E, 0xE0));
            memcpy(row + 256, BYTES(0x7C, 0x74));
            memcpy(row + 448, BYTES(0x80, 0x3F));
            memcpy(row + 574, BYTES(0x00, 0xC0));
            if (dtype == HIPKV_FP8_E4M3)
                memcpy(scales, BYTES(127, 105, 121, 105, 120, 105, 105, 0));
            else
                memcpy(scales, BYTES(128, 106, 122, 106, 121, 106, 106, 0));

            const hipkv_cache cache =
                allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V4, dtype, 2, 2));
            const hipkv_mla_set_args set = golden_row(&cache, row_dtype);
            ASSERT_AGREES(mla_set, &set, NULL);
            cr_assert_arr_eq(mirror_host(cache.data), pool, sizeof pool);
            assert_golden_row_reads_back(&set);
        }
}

Test(mla_formats, plain_golden_bytes) {
    static const struct {
        hipkv_dtype dtype;
        uint8_t one[2], minus_three[2];
    } codes[] = {{HIPKV_BF16, {0x80, 0x3F}, {0x40, 0xC0}},
                 {HIPKV_FP16, {0x00, 0x3C}, {0x00, 0xC2}},
                 {HIPKV_FP8_E4M3, {0x40}, {0xCC}}, /* fp8 has scale 0.5 */
                 {HIPKV_FP8_E4M3_FNUZ, {0x48}, {0xD4}},
                 {HIPKV_FP8_E5M2, {0x40}, {0xC6}}};
    for (int i = 0; i < COUNT_OF(codes); i++)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32) {
            const size_t size = hipkv_dtype_size(codes[i].dtype);
            uint8_t pool[4 * 576 * 2], *row = pool + 1728 * size;
            memset(pool, MIRROR_SENTINEL, sizeof pool);
            memset(row, 0, 576 * size);
            memcpy(row + 511 * size, codes[i].one, size);
            memcpy(row + 512 * size, codes[i].minus_three, size);

            hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_PLAIN, codes[i].dtype, 2, 2));
            cache.scale = size == 1 ? new_scale(0.5F) : NULL;
            const hipkv_mla_set_args set = set_of_zeros(&cache, row_dtype, INTS(3));
            PUT_VALUES(set.nope, 0, 511, 1);
            PUT_VALUES(set.rope, 0, 0, -3);
            ASSERT_AGREES(mla_set, &set, NULL);
            cr_assert_arr_eq(mirror_host(cache.data), pool, 2304 * size);
            const hipkv_mla_get_args get = blank_get(&cache, row_dtype, set.slots, 1);
            ASSERT_AGREES(mla_get, &get, NULL);
            ASSERT_VALUES(get.nope, 0, 510, 0, 1);
            ASSERT_VALUES(get.rope, 0, 0, -3, 0);
        }
}

Test(mla_formats, other_writers_formulas_are_arguments) {
    hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 2, 2));
    hipkv_mla_set_args set = golden_row(&cache, HIPKV_BF16);
    set.scaling = (hipkv_scaling){.least_scale = 1e-4F, .is_power_of_two = 1};
    ASSERT_AGREES(mla_set, &set, NULL);
    const hipkv_tensor scales = hipkv_tensor_2d(cache_row_scales(&cache, 3), HIPKV_FP32, 1, 4);
    ASSERT_VALUES(scales, 0, 0, 1, 0x1p-6, 0x1p-7, 0x1p-13);

    cache.dtype = HIPKV_FP8_E4M3_FNUZ;
    set.scaling = (hipkv_scaling){.divisor = 240, .least_amax = 0.9375F};
    ASSERT_AGREES(mla_set, &set, NULL);
    ASSERT_VALUES(scales, 0, 2, 3.0F / 240, 0x1p-8);
    ASSERT_BYTES(cache_row(&cache, 3), 0x7F);
}

Test(mla_formats, fp8_keeps_signs_saturates_and_has_one_nan) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2) {
        const hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_PLAIN, dtype, 1, 1));
        const hipkv_mla_set_args set = set_of_zeros(&cache, HIPKV_BF16, INTS(0));
        PUT_VALUES(set.nope, 0, 0, -1e-6, -0.0, 1, 1000, -1000, INFINITY, -INFINITY, NAN);
        ASSERT_AGREES(mla_set, &set, NULL);
        if (dtype == HIPKV_FP8_E4M3)
            ASSERT_BYTES(cache.data, 0x80, 0x80, 0x38, 0x7E, 0xFE, 0x7E, 0xFE, 0x7F);
        else if (dtype == HIPKV_FP8_E4M3_FNUZ)
            ASSERT_BYTES(cache.data, 0x00, 0x00, 0x40, 0x7F, 0xFF, 0x7F, 0xFF, 0x80);
        else
            ASSERT_BYTES(cache.data, 0x80, 0x80, 0x3C, 0x64, 0xE4, 0x7B, 0xFB, 0x7F);
    }
}

Test(mla_formats, the_cache_says_what_a_byte_means) {
    hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3, 1, 1));
    memset(mirror_host(cache.data), 0x38, cache_bytes(&cache));
    const hipkv_mla_get_args get = blank_get(&cache, HIPKV_BF16, INTS(0), 1);
    ASSERT_AGREES(mla_get, &get, NULL);
    ASSERT_VALUES(get.nope, 0, 0, 1);
    cache.dtype = HIPKV_FP8_E4M3_FNUZ;
    ASSERT_AGREES(mla_get, &get, NULL);
    ASSERT_VALUES(get.nope, 0, 0, 0.5);
}

Test(mla_formats, all_256_codes_decode_and_encode_again) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16, HIPKV_FP32) {
            const hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_PLAIN, dtype, 1, 2));
            uint8_t *codes = mirror_host(cache.data);
            for (int i = 0; i < 576; i++)
                codes[i] = (uint8_t)i;
            const hipkv_mla_get_args get = blank_get(&cache, row_dtype, INTS(0), 1);
            ASSERT_AGREES(mla_get, &get, NULL);
            const hipkv_mla_set_args set =
                HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = INTS(1), .nope = get.nope,
                           .rope = get.rope);
            ASSERT_AGREES(mla_set, &set, NULL);
            for (int i = 0; i < 576; i++)
                cr_assert(codes[576 + i] == codes[i] || !isfinite(read_number(dtype, codes + i)));
        }
}

/* Each 16-bit pattern once, in order. */
static hipkv_mla_set_args every_pattern(const hipkv_cache *cache, hipkv_dtype dtype) {
    const int64_t rows = cache_slots(cache);
    const hipkv_mla_set_args set =
        set_of_zeros(cache, dtype, fill_distinct(BLANK_INTS(rows), rows));
    uint16_t *patterns = mirror_host(set.nope.data);
    for (int i = 0; i <= UINT16_MAX; i++)
        patterns[i] = (uint16_t)i;
    return set;
}

/* A product with the reciprocal of 3, 7 or 0.3 would miss ties that a division hits. */
Test(mla_formats, all_65536_inputs_encode_under_any_scale) {
    FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2)
        FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16) {
            hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_PLAIN, dtype, 64, 2));
            const hipkv_mla_set_args set = every_pattern(&cache, row_dtype);
            ASSERT_AGREES(mla_set, &set, NULL);
            FOR_EACH (float, scale, 3, 7, 0.3F, -5, 0x1.8p-130F, 0x1.Cp126F, 0, INFINITY, NAN) {
                cache.scale = new_scale(scale);
                ASSERT_AGREES(mla_set, &set, NULL);
            }
            mirror_free_all();
        }
}

Test(mla_formats, all_65536_inputs_make_scales_and_read_back) {
    FOR_EACH (hipkv_format, format, HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FORMAT_DEEPSEEK_V4)
        FOR_EACH (hipkv_dtype, dtype, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ)
            FOR_EACH (hipkv_dtype, row_dtype, HIPKV_BF16, HIPKV_FP16) {
                const hipkv_cache cache = allocated(describe_cache(format, dtype, 49, 3));
                const hipkv_mla_set_args set = every_pattern(&cache, row_dtype);
                ASSERT_AGREES(mla_set, &set, NULL);
                const hipkv_mla_get_args get = blank_get(&cache, row_dtype, set.slots, 147);
                ASSERT_AGREES(mla_get, &get, NULL);
                mirror_free_all();
            }
}

Test(mla_formats, sanitizing_removes_nan_and_infinities) {
    static const struct {
        hipkv_dtype from, to;
        double largest;
    } cases[] = {{HIPKV_BF16, HIPKV_BF16, 0x1.FEp127},   {HIPKV_FP16, HIPKV_FP16, 65504},
                 {HIPKV_BF16, HIPKV_FP16, 65504},        {HIPKV_FP16, HIPKV_FP32, 65504},
                 {HIPKV_FP32, HIPKV_BF16, 0x1.FEp127},   {HIPKV_BF16, HIPKV_FP8_E4M3, 448},
                 {HIPKV_FP8_E5M2, HIPKV_FP8_E5M2, 57344}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_PLAIN, cases[i].to, 1, 1));
        hipkv_mla_set_args set = set_of_zeros(&cache, cases[i].from, INTS(0));
        PUT_VALUES(set.rope, 0, 0, NAN, INFINITY, -INFINITY, 1.5);
        if (cases[i].from == HIPKV_FP8_E5M2)
            memcpy(mirror_host(set.rope.data), BYTES(0x7F, 0x7C, 0xFC));
        set.flags = HIPKV_WRITE_SANITIZE;
        ASSERT_AGREES(mla_set, &set, NULL);
        const hipkv_tensor row = hipkv_tensor_2d(cache.data, cache.dtype, 1, 576);
        ASSERT_VALUES(row, 0, 512, 0, cases[i].largest, -cases[i].largest, 1.5);
    }
}

Test(mla_formats, nan_and_infinities_spoil_no_neighbour) {
    FOR_EACH (hipkv_format, format, HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FORMAT_DEEPSEEK_V4)
        FOR_EACH (uint32_t, flags, 0, HIPKV_WRITE_SANITIZE) {
            const hipkv_cache cache = allocated(describe_cache(format, HIPKV_FP8_E4M3, 1, 1));
            hipkv_mla_set_args set = set_of_zeros(&cache, HIPKV_BF16, INTS(0));
            PUT_VALUES(set.nope, 0, 0, NAN, -INFINITY, 7, 0.5);
            PUT_VALUES(set.nope, 0, 128, 7, 0, 0.5);
            memcpy(host_element(&set.nope, 0, 129, 0), BYTES(0x81, 0x7F)); /* a signalling NaN */
            set.flags = flags;
            ASSERT_AGREES(mla_set, &set, NULL);
            ASSERT_BYTES(cache.data, flags ? 0x00 : 0x7F, 0xFE, 0x7E, 0x60);
            ASSERT_BYTES((char *)cache.data + 128, 0x7E, flags ? 0x00 : 0x7F, 0x60);
        }
}

Test(mla_formats, conversion_requantizes_unless_the_scale_stays) {
    const hipkv_cache from =
        allocated(describe_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3, 2, 2));
    const hipkv_mla_set_args set = golden_row(&from, HIPKV_BF16);
    ASSERT_AGREES(mla_set, &set, NULL);
    hipkv_cache to = allocated(describe_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP8_E4M3_FNUZ, 3, 1));
    to.scale = new_scale(2);
    hipkv_mla_convert_args convert =
        HIPKV_MAKE(hipkv_mla_convert_args, .source = &from, .destination = &to,
                   .source_slots = INTS(3, -1), .destination_slots = INTS(1, 2));
    ASSERT_AGREES(mla_convert, &convert, NULL);
    ASSERT_BYTES(cache_row(&to, 1), 0x7E, 0x38, 0xC0);
    ASSERT_BYTES(cache_row(&to, 1) + 575, 0xC0, 0x00, 0x00);

    hipkv_cache other = to;
    convert = HIPKV_MAKE(hipkv_mla_convert_args, .source = &to, .destination = &other,
                         .source_slots = INTS(1), .destination_slots = INTS(0));
    ASSERT_AGREES(mla_convert, &convert, NULL);
    ASSERT_BYTES(to.data, 0x7E, 0x38, 0xC0);
    other.scale = new_scale(4);
    ASSERT_AGREES(mla_convert, &convert, NULL);
    ASSERT_BYTES(to.data, 0x76, 0x30, 0xB8);
}
