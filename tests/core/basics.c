/* The functions that are not operations, and the reference's own numbers. */
#include <math.h>
#include <stdio.h>

#include "check.h"

Test(basics, statuses_and_types_have_names) {
    for (hipkv_status status = HIPKV_ERROR_ARGUMENT; status <= HIPKV_ERROR_RUNTIME; status++)
        cr_assert_eq(strncmp(hipkv_status_name(status), "HIPKV_ERROR_", 12), 0);
    cr_assert_str_eq(hipkv_status_name(HIPKV_SUCCESS), "HIPKV_SUCCESS");
    cr_assert_str_eq(hipkv_status_name(-1), "unknown status");
    const size_t sizes[] = {0, 2, 2, 4, 1, 1, 1, 4, 8, 1};
    for (hipkv_dtype dtype = 0; dtype < COUNT_OF(sizes); dtype++) {
        cr_assert_eq(hipkv_dtype_size(dtype), sizes[dtype]);
        cr_assert_eq(strcmp(hipkv_dtype_name(dtype), "unknown") == 0, dtype == HIPKV_DTYPE_NONE);
    }
    FOR_EACH (hipkv_dtype, dtype, -1, 1000) {
        cr_assert_eq(hipkv_dtype_size(dtype), 0);
        cr_assert_str_eq(hipkv_dtype_name(dtype), "unknown");
    }
    cr_assert_eq(hipkv_decode_fault(0).kind, HIPKV_FAULT_NONE);
}

Test(basics, the_build_and_the_device_describe_themselves) {
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", HIPKV_VERSION_MAJOR, HIPKV_VERSION_MINOR,
             HIPKV_VERSION_PATCH);
    cr_assert_str_eq(hipkv_version(), version);
    cr_assert_str_eq(hipkv_platform(), HK_PLATFORM);
    cr_assert_str_eq(hipkv_architectures(), HK_ARCHITECTURES);

    hipkv_device_info info = HIPKV_INIT(hipkv_device_info);
    ASSERT_SUCCESS(hipkv_get_device_info(&info));
    cr_assert(*info.name && *info.architecture && info.compute_units > 0);
    cr_assert(info.wave_size == 32 || info.wave_size == 64);
    cr_assert_geq(info.shared_memory_bytes, 64 * 1024);
    cr_assert_eq(info.fp8_dtype,
                 strcmp(info.architecture, "gfx942") ? HIPKV_FP8_E4M3 : HIPKV_FP8_E4M3_FNUZ);
    cr_assert_eq(hipkv_get_device_info(NULL), HIPKV_ERROR_ARGUMENT);
    cr_assert_eq(hipkv_get_device_info(&(hipkv_device_info){0}), HIPKV_ERROR_ARGUMENT);
}

Test(basics, formats_have_their_documented_geometry) {
    static const hipkv_format_info expected[] = {
        {0, HIPKV_FAMILY_MLA, "plain", 0, 0, 0, 0, 1, 1, 0},
        {0, HIPKV_FAMILY_MLA, "deepseek_v32", 512, 64, 656, 0, 1, 1, 41984},
        {0, HIPKV_FAMILY_MLA, "deepseek_v4", 448, 64, 584, 8, 1, 576, 37440},
        {0, HIPKV_FAMILY_INDEXER, "indexer", 128, 0, 132, 4, 1, 1, 8448},
        {0, HIPKV_FAMILY_INDEXER, "indexer_shuffled", 128, 0, 132, 4, 16, 1, 8448},
        {0, HIPKV_FAMILY_INDEXER, "indexer_64", 64, 0, 68, 4, 1, 1, 4352},
        {0, HIPKV_FAMILY_INDEXER, "indexer_32", 32, 0, 36, 4, 1, 1, 2304},
        {0, HIPKV_FAMILY_INDEXER, "indexer_mxfp4", 128, 0, 68, 4, 1, 1, 4352},
        {0, HIPKV_FAMILY_INDEXER, "indexer_mxfp4_shuffled", 128, 0, 68, 4, 32, 1, 4352},
        {0, HIPKV_FAMILY_INDEXER, "indexer_mxfp4_codes", 128, 0, 64, 0, 64, 1, 4096},
        {0, HIPKV_FAMILY_INDEXER, "indexer_mxfp4_scales", 128, 0, 4, 4, 64, 1, 256},
        {0, HIPKV_FAMILY_MLA, "deepseek_v32_no_rope", 512, 0, 528, 0, 1, 1, 33792},
        {0, HIPKV_FAMILY_MLA, "deepseek_v32_zero_rope", 512, 0, 656, 0, 1, 1, 41984},
        {0, HIPKV_FAMILY_MLA, "deepseek_v41", 448, 64, 528, 0, 1, 1, 33792},
        {0, HIPKV_FAMILY_MLA, "deepseek_v41_split", 448, 64, 528, 16, 1, 512, 33792},
        {0, HIPKV_FAMILY_MLA, "deepseek_v41_fp4", 448, 64, 288, 0, 1, 1, 18432},
        {0, HIPKV_FAMILY_MLA, "deepseek_v41_fp4_split", 448, 64, 288, 32, 1, 256, 18432}};
    enum { FORMATS = sizeof expected / sizeof expected[0] };
    hipkv_format_info info = HIPKV_INIT(hipkv_format_info);
    for (hipkv_format format = 0; format < FORMATS; format++) {
        ASSERT_SUCCESS(hipkv_get_format_info(format, 64, &info));
        cr_assert_eq(info.family, expected[format].family);
        cr_assert_str_eq(info.name, expected[format].name);
        cr_assert_arr_eq(&info.nope_dim, &expected[format].nope_dim,
                         sizeof info - offsetof(hipkv_format_info, nope_dim), "%s", info.name);
    }
    ASSERT_SUCCESS(hipkv_get_format_info(HIPKV_FORMAT_DEEPSEEK_V32, INT32_MAX, &info));
    cr_assert_eq(info.page_bytes, INT64_C(656) * INT32_MAX);
    ASSERT_REFUSED(HIPKV_ERROR_UNSUPPORTED, "format is", hipkv_get_format_info(FORMATS, 0, &info));
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "page_size is -1", hipkv_get_format_info(0, -1, &info));
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "a multiple of 16",
                   hipkv_get_format_info(HIPKV_FORMAT_INDEXER_SHUFFLED, 24, &info));
    ASSERT_REFUSED(HIPKV_ERROR_ARGUMENT, "info", hipkv_get_format_info(0, 0, NULL));
}

Test(basics, device_memory_makes_a_round_trip) {
    const char sent[] = "there and back";
    char received[sizeof sent] = "";
    void *device = NULL;
    ASSERT_SUCCESS(hipkv_malloc(&device, sizeof sent));
    ASSERT_SUCCESS(hipkv_memcpy(device, sent, sizeof sent));
    ASSERT_SUCCESS(hipkv_memcpy(received, device, sizeof sent));
    cr_assert_str_eq(received, sent);
    ASSERT_SUCCESS(hipkv_memcpy(NULL, NULL, 0));
    cr_assert_eq(hipkv_memcpy(device, NULL, 1), HIPKV_ERROR_ARGUMENT);
    ASSERT_SUCCESS(hipkv_free(device));
    ASSERT_SUCCESS(hipkv_free(NULL));

    cr_assert_eq(hipkv_malloc(NULL, 1), HIPKV_ERROR_ARGUMENT);
    cr_assert_eq(hipkv_malloc(&device, (size_t)1 << 60), HIPKV_ERROR_RUNTIME);
    cr_assert_not_null(strstr(hipkv_last_error(), "hipkv_malloc: allocating"));
    cr_assert_eq(hipGetLastError(), hipSuccess);
}

/* A multiplication stands for the division, and is likeliest to be off at the last pages' edges. */
Test(basics, addressing_equals_division_at_every_edge) {
    for (int round = 0; round < 20000; round++) {
        const int64_t bound = INT64_C(1) << random_below(32);
        const int32_t page_size =
            (int32_t)(round % 2 && bound > 1 ? bound - 1 : 1 + random_below(bound) % INT32_MAX);
        const int64_t row_stride = 1 + random_below(2000),
                      page_stride = page_size * row_stride + random_below(100);
        const hipkv_addressing addressing = hipkv_addressing_of(page_size, page_stride, row_stride);
        const int32_t last_page = INT32_MAX / page_size * page_size;
        FOR_EACH (int32_t, slot, 0, page_size - 1, page_size, last_page - 1, last_page, INT32_MAX)
            if (hipkv_row_offset(addressing, slot) !=
                slot / page_size * page_stride + slot % page_size * row_stride)
                cr_assert_fail("slot %d in pages of %d", slot, page_size);
    }
    cr_assert_eq(hipkv_row_offset(hipkv_addressing_of(640, 640 * 512, 512), 6554 * 640),
                 INT64_C(2147614720));
}

/* Every kernel is held against these, so they are held against the formats' definitions. */
Test(basics, the_reference_s_numbers_have_their_known_codes) {
    const struct {
        hipkv_dtype dtype;
        double value;
        uint32_t code;
        double decoded;
    } known[] = {{HIPKV_FP8_E4M3, 1, 0x38, 1},
                 {HIPKV_FP8_E4M3, 1.0625, 0x38, 1},
                 {HIPKV_FP8_E4M3, 1.1875, 0x3A, 1.25},
                 {HIPKV_FP8_E4M3, -1e-6, 0x80, 0},
                 {HIPKV_FP8_E4M3, 0x1p-9, 0x01, 0x1p-9},
                 {HIPKV_FP8_E4M3, -1000, 0xFE, -448},
                 {HIPKV_FP8_E4M3_FNUZ, 1, 0x40, 1},
                 {HIPKV_FP8_E4M3_FNUZ, -1e-6, 0x00, 0},
                 {HIPKV_FP8_E4M3_FNUZ, 0x1p-10, 0x01, 0x1p-10},
                 {HIPKV_FP8_E4M3_FNUZ, INFINITY, 0x7F, 240},
                 {HIPKV_FP8_E5M2, 1, 0x3C, 1},
                 {HIPKV_FP8_E5M2, INFINITY, 0x7B, 57344},
                 {HIPKV_FP16, 65519, 0x7BFF, 65504},
                 {HIPKV_FP16, 65520, 0x7C00, INFINITY},
                 {HIPKV_FP16, 0x1.8p-24, 0x0002, 0x1p-23},
                 {HIPKV_BF16, -M_PI, 0xC049, -3.140625},
                 {HIPKV_BF16, 0x1p-133, 0x0001, 0x1p-133},
                 {HIPKV_FP32, 0.1, 0x3DCCCCCD, 0.1F},
                 {HIPKV_FP32, 0x1p-149, 1, 0x1p-149}};
    for (int i = 0; i < COUNT_OF(known); i++) {
        cr_assert_eq(encode_number(known[i].dtype, known[i].value), known[i].code, "case %d", i);
        cr_assert_eq(decode_number(known[i].dtype, known[i].code), known[i].decoded, "case %d", i);
    }
    for (hipkv_dtype dtype = HIPKV_BF16; dtype <= HIPKV_FP8_E5M2; dtype++)
        cr_assert(isnan(round_number(dtype, NAN)));
}
