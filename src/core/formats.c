#include "core/formats.h"

#include <hipkv/format_info.h>
#include <hipkv/indexer.h>
#include <inttypes.h>

#include "params/select/indexer.h"

#define E4M3_CODES(width) .code_width = (width), .code_bits = 8, .code_types = HK_E4M3_TYPES
#define SCALES(type, width, place)                                                                 \
    .scale_type = (type), .group_width = (width), .scale_place = (place)
#define V32_CODES                                                                                  \
    .family = HIPKV_FAMILY_MLA, .nope_dim = 512, E4M3_CODES(512),                                  \
    SCALES(HK_SCALE_FP32, 128, HK_SCALES_AFTER_CODES)
#define V41_FP8_ROWS(place)                                                                        \
    .family = HIPKV_FAMILY_MLA, .nope_dim = 448, .rope_dim = 64, E4M3_CODES(512),                  \
    SCALES(HK_SCALE_E8M0, 32, place), .least_amax = HK_VLLM_LEAST_AMAX
#define V41_FP4_ROWS(place)                                                                        \
    .family = HIPKV_FAMILY_MLA, .nope_dim = 448, .rope_dim = 64, .code_width = 512,                \
    .code_bits = 4, .code_types = HK_TYPE(HIPKV_UINT8), SCALES(HK_SCALE_E4M3, 16, place)
#define FP8_INDEXER_KEYS(width)                                                                    \
    .family = HIPKV_FAMILY_INDEXER, .nope_dim = (width), E4M3_CODES(width),                        \
    SCALES(HK_SCALE_FP32, width, HK_SCALES_AFTER_ROWS), .least_amax = HK_VLLM_LEAST_AMAX
#define MXFP4_KEYS(bits, place, tile_rows)                                                         \
    .family = HIPKV_FAMILY_INDEXER, .nope_dim = HIPKV_INDEXER_DIM,                                 \
    .code_width = HIPKV_INDEXER_DIM, .code_bits = (bits), .code_types = HK_TYPE(HIPKV_UINT8),      \
    SCALES(HK_SCALE_E8M0, 32, place), .shuffled_rows = (tile_rows)

static const hk_format formats[] = {
    [HIPKV_FORMAT_PLAIN] = {.name = "plain", .family = HIPKV_FAMILY_MLA},
    [HIPKV_FORMAT_DEEPSEEK_V32] = {.name = "deepseek_v32", V32_CODES, .rope_dim = 64},
    [HIPKV_FORMAT_DEEPSEEK_V4] = {.name = "deepseek_v4",
                                  .family = HIPKV_FAMILY_MLA,
                                  .nope_dim = 448,
                                  .rope_dim = 64,
                                  E4M3_CODES(448),
                                  SCALES(HK_SCALE_E8M0, 64, HK_SCALES_AFTER_ROWS),
                                  .least_amax = HK_VLLM_LEAST_AMAX,
                                  .page_multiple = 576},
    [HIPKV_FORMAT_INDEXER] = {.name = "indexer", FP8_INDEXER_KEYS(HIPKV_INDEXER_DIM)},
    [HIPKV_FORMAT_INDEXER_SHUFFLED] = {.name = "indexer_shuffled",
                                       FP8_INDEXER_KEYS(HIPKV_INDEXER_DIM),
                                       .shuffled_rows = HK_SHUFFLED_ROWS},
    [HIPKV_FORMAT_INDEXER_64] = {.name = "indexer_64", FP8_INDEXER_KEYS(64)},
    [HIPKV_FORMAT_INDEXER_32] = {.name = "indexer_32", FP8_INDEXER_KEYS(32)},
    [HIPKV_FORMAT_INDEXER_MXFP4] = {.name = "indexer_mxfp4",
                                    MXFP4_KEYS(4, HK_SCALES_AFTER_ROWS, 0)},
    [HIPKV_FORMAT_INDEXER_MXFP4_SHUFFLED] = {.name = "indexer_mxfp4_shuffled",
                                             MXFP4_KEYS(4, HK_SCALES_AFTER_ROWS,
                                                        HK_MXFP4_SHUFFLED_ROWS)},
    [HIPKV_FORMAT_INDEXER_MXFP4_CODES] = {.name = "indexer_mxfp4_codes",
                                          MXFP4_KEYS(4, HK_SCALES_APART, HK_MXFP4_SPLIT_ROWS)},
    [HIPKV_FORMAT_INDEXER_MXFP4_SCALES] = {.name = "indexer_mxfp4_scales",
                                           MXFP4_KEYS(0, HK_SCALES_AFTER_ROWS,
                                                      HK_MXFP4_SPLIT_ROWS)},
    [HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE] = {.name = "deepseek_v32_no_rope", V32_CODES},
    [HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE] = {.name = "deepseek_v32_zero_rope",
                                             V32_CODES,
                                             .zero_bytes = 128},
    [HIPKV_FORMAT_DEEPSEEK_V41] = {.name = "deepseek_v41", V41_FP8_ROWS(HK_SCALES_AFTER_CODES)},
    [HIPKV_FORMAT_DEEPSEEK_V41_SPLIT] = {.name = "deepseek_v41_split",
                                         V41_FP8_ROWS(HK_SCALES_AFTER_ROWS),
                                         .page_multiple = 512},
    [HIPKV_FORMAT_DEEPSEEK_V41_FP4] = {.name = "deepseek_v41_fp4",
                                       V41_FP4_ROWS(HK_SCALES_AFTER_CODES)},
    [HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT] = {.name = "deepseek_v41_fp4_split",
                                             V41_FP4_ROWS(HK_SCALES_AFTER_ROWS),
                                             .page_multiple = 256},
};
enum { NUM_FORMATS = sizeof formats / sizeof formats[0] };

const hk_format *hk_check_format(hk_call *call, const char *name, hipkv_format format,
                                 hipkv_format_family family, int32_t page_size) {
    hk_check_supported(call, name, "format", format, INT32_MIN, 0, NUM_FORMATS - 1);
    if (call->status)
        return &formats[HIPKV_FORMAT_PLAIN];
    const hk_format *found = &formats[format];
    HK_SUPPORT(call, !family || found->family == family,
               "%s.format is %" PRId32 " (%s); expected an %s format", name, format, found->name,
               family == HIPKV_FAMILY_MLA ? "MLA" : "indexer");
    HK_REQUIRE(call, !found->shuffled_rows || page_size % found->shuffled_rows == 0,
               "%s.page_size is %" PRId32 "; expected a multiple of %" PRId32
               " in the shuffled format",
               name, page_size, found->shuffled_rows);
    return call->status ? &formats[HIPKV_FORMAT_PLAIN] : found;
}

static int64_t round_up(int64_t value, int64_t multiple) {
    return hk_ceil_div(value, multiple) * multiple;
}

hk_row_layout hk_row_layout_of(const hk_format *format) {
    if (!hk_has_own_scales(format))
        return (hk_row_layout){0};
    const int32_t scale_size = format->scale_type == HK_SCALE_FP32 ? 4 : 1;
    const int32_t groups = format->code_width / format->group_width;
    const int32_t scale_bytes = (int32_t)round_up((int64_t)groups * scale_size, 4);
    const int32_t in_row = format->scale_place == HK_SCALES_AFTER_CODES ? scale_bytes : 0;
    const int32_t code_bytes = format->code_width * format->code_bits / 8;
    const int32_t width_16bit = format->nope_dim + format->rope_dim - format->code_width;
    return (hk_row_layout){.code_bytes = code_bytes,
                           .offset_16bit = code_bytes + in_row,
                           .row_bytes = code_bytes + in_row + 2 * width_16bit + format->zero_bytes,
                           .page_scale_bytes =
                               format->scale_place == HK_SCALES_AFTER_ROWS ? scale_bytes : 0,
                           .num_scales = scale_bytes / scale_size};
}

int64_t hk_default_page_stride(const hk_format *format, int64_t page_size, int64_t row_stride) {
    return round_up(page_size * (row_stride + hk_row_layout_of(format).page_scale_bytes),
                    hk_max(format->page_multiple, 1));
}

hipkv_status hipkv_get_format_info(hipkv_format format, int32_t page_size,
                                   hipkv_format_info *info) {
    hk_call call = {.operation = __func__};
    hk_check_range(&call, "page_size", page_size, 0, INT32_MAX);
    const hk_format *found = hk_check_format(&call, "cache", format, 0, page_size);
    const hk_row_layout layout = hk_row_layout_of(found);
    const hipkv_format_info ours = {.family = found->family,
                                    .name = found->name,
                                    .nope_dim = found->nope_dim,
                                    .rope_dim = found->rope_dim,
                                    .row_bytes = layout.row_bytes + layout.page_scale_bytes,
                                    .scale_bytes_apart = layout.page_scale_bytes,
                                    .page_size_multiple = (int32_t)hk_max(found->shuffled_rows, 1),
                                    .page_alignment = (int32_t)hk_max(found->page_multiple, 1),
                                    .page_bytes =
                                        hk_default_page_stride(found, page_size, layout.row_bytes)};
    hk_write_struct(&call, "info", info, &ours, sizeof ours);
    return call.status;
}

bool hk_has_dense_rows(const hk_format *format) {
    return hk_row_layout_of(format).page_scale_bytes || format->shuffled_rows;
}
