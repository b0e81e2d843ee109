#include "harness/prologue_samples.h"
#include "reference/kv_cache.h"
#include "tool/selftest/selftest.h"

enum { ROWS = 6, HEADS = 3, PAGES = 3, PAGE_SIZE = 16, POSITIONS = 5 };

/* The last slot, padding, the first, one past the last, and both sides of a page boundary. */
static hipkv_tensor new_slots(void) {
    return NEW_INDICES(HIPKV_INT64, 47, -1, 0, 48, 15, 16);
}

static hipkv_cache new_cache(hipkv_format format, hipkv_dtype dtype) {
    hipkv_cache cache = describe_cache(format, dtype, PAGE_SIZE, PAGES);
    if (format == HIPKV_FORMAT_PLAIN && hipkv_dtype_size(dtype) == 1)
        cache.scale = new_scale(0.3F);
    allocate_cache(&cache, 0);
    return cache;
}

static const char *check_rotation(hipkv_mla_set_args set, tensor_layout layout) {
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    set.rope_out = set.rope;
    set.query = set.query_out =
        fill_normal(NEW_TENSOR(HIPKV_BF16, layout, ROWS, HEADS, set.cache->rope_dim), 1);
    hipkv_rotation rotation = HIPKV_MAKE(
        hipkv_rotation, .positions = NEW_INDICES(HIPKV_INT32, 4, 0, 1, 2, -1, 3),
        .cos_sin = fill_normal(NEW_TENSOR(HIPKV_FP32, layout, POSITIONS, set.cache->rope_dim), 1));
    set.rotation = &rotation;
    for (rotation.pairing = HIPKV_PAIRING_HALVES; rotation.pairing <= HIPKV_PAIRING_ADJACENT;
         rotation.pairing++)
        RETURN_PROBLEM(MIRROR_RUN(mla_set, &set, &launch));
    return NULL;
}

/* Writes with and without RoPE, gathers by slots and by sequences, and converts. */
static const char *check_mla_format(const hipkv_cache *cache, tensor_layout layout) {
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    hipkv_mla_set_args set =
        HIPKV_MAKE(hipkv_mla_set_args, .cache = cache, .slots = new_slots(),
                   .nope = fill_normal(NEW_TENSOR(HIPKV_BF16, layout, ROWS, cache->nope_dim), 1));
    if (cache->rope_dim)
        set.rope = fill_normal(NEW_TENSOR(HIPKV_BF16, layout, ROWS, cache->rope_dim), 1);
    RETURN_PROBLEM(MIRROR_RUN(mla_set, &set, &launch));

    if (cache->rope_dim)
        RETURN_PROBLEM(check_rotation(set, layout));

    hipkv_mla_get_args get = HIPKV_MAKE(hipkv_mla_get_args, .cache = cache, .slots = set.slots,
                                        .nope = set.nope, .rope = set.rope);
    RETURN_PROBLEM(MIRROR_RUN(mla_get, &get, &launch));

    const hipkv_tensor pages = NEW_INDICES(HIPKV_INT32, 2, 0, 0, 1);
    const hipkv_block_table table =
        HIPKV_MAKE(hipkv_block_table, .pages = hipkv_tensor_2d(pages.data, pages.dtype, 2, 2));
    const hipkv_sequences sequences =
        HIPKV_MAKE(hipkv_sequences, .table = &table, .indptr = NEW_INDICES(HIPKV_INT32, 0, 2, 5),
                   .starts = NEW_INDICES(HIPKV_INT32, 15, 14));
    get.slots = (hipkv_tensor){0};
    get.sequences = &sequences;
    RETURN_PROBLEM(MIRROR_RUN(mla_get, &get, &launch));

    hipkv_cache plain = new_cache(HIPKV_FORMAT_PLAIN, HIPKV_FP16);
    plain.nope_dim = cache->nope_dim;
    plain.rope_dim = cache->rope_dim;
    const hipkv_mla_convert_args convert = HIPKV_MAKE(
        hipkv_mla_convert_args, .source = cache, .destination = &plain, .source_slots = set.slots,
        .destination_slots = NEW_INDICES(HIPKV_INT32, 0, 1, 2, 3, 4, 5));
    return MIRROR_RUN(mla_convert, &convert, &launch);
}

static const char *selftest_mla_formats(void) {
    hipkv_format_info info = HIPKV_INIT(hipkv_format_info);
    for (hipkv_dtype dtype = HIPKV_FP8_E4M3; dtype <= HIPKV_FP8_E4M3_FNUZ; dtype++)
        for (hipkv_format format = 0; !hipkv_get_format_info(format, 0, &info); format++) {
            if (info.family != HIPKV_FAMILY_MLA)
                continue;
            const hipkv_cache cache = new_cache(format, dtype);
            RETURN_PROBLEM(check_mla_format(&cache, LAYOUT_DENSE));
            RETURN_PROBLEM(check_mla_format(&cache, LAYOUT_MISALIGNED));
            mirror_free_all();
        }
    return NULL;
}

static const char *selftest_prologues(void) {
    const hipkv_cache cache = new_cache(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FP8_E4M3);
    RETURN_PROBLEM(check_mla_prologue(&cache, HIPKV_BF16, LAYOUT_DENSE));
    RETURN_PROBLEM(check_mla_prologue(&cache, HIPKV_FP32, LAYOUT_MISALIGNED));
    const hipkv_cache v4 = new_cache(HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FP8_E4M3);
    RETURN_PROBLEM(check_mla_prologue(&v4, HIPKV_BF16, LAYOUT_DENSE));
    const hipkv_cache v41 = new_cache(HIPKV_FORMAT_DEEPSEEK_V41, HIPKV_FP8_E4M3);
    RETURN_PROBLEM(check_mla_prologue(&v41, HIPKV_BF16, LAYOUT_DENSE));
    return check_indexer_prologue(HIPKV_BF16, LAYOUT_DENSE);
}

/* Enough rows for tiles: one run of slots, which starts and ends inside a page. */
static hipkv_tensor new_prefilled_slots(void) {
    const hipkv_tensor slots = NEW_TENSOR(HIPKV_INT32, LAYOUT_DENSE, 70);
    for (int64_t row = 0; row < slots.shape[0]; row++)
        set_index(&slots, row, 0, 3 + row);
    return slots;
}

static const char *check_kv_layout(hipkv_kv_layout layout, hipkv_dtype dtype, kv_scale_kind scales,
                                   hipkv_tensor slots) {
    const int64_t rows = slots.shape[0];
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    hipkv_kv_cache cache =
        HIPKV_MAKE(hipkv_kv_cache, .layout = layout, .dtype = dtype, .page_size = PAGE_SIZE,
                   .num_pages = PAGES + rows / PAGE_SIZE, .num_heads = HEADS, .key_dim = 48);
    allocate_kv_cache(&cache, scales, 0);
    const hipkv_kv_set_args set = HIPKV_MAKE(
        hipkv_kv_set_args, .cache = &cache, .slots = slots,
        .keys = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, rows, HEADS, 48), 1),
        .values = fill_normal(NEW_TENSOR(HIPKV_BF16, LAYOUT_PADDED, rows, HEADS, 48), 1));
    RETURN_PROBLEM(MIRROR_RUN(kv_set, &set, &launch));
    hipkv_kv_get_args get = HIPKV_MAKE(hipkv_kv_get_args, .cache = &cache, .slots = set.slots,
                                       .keys = set.values, .values = set.keys);
    RETURN_PROBLEM(MIRROR_RUN(kv_get, &get, &launch));
    const hipkv_tensor pages = NEW_INDICES(HIPKV_INT32, 0, 1);
    const hipkv_block_table table =
        HIPKV_MAKE(hipkv_block_table, .pages = hipkv_tensor_2d(pages.data, pages.dtype, 1, 2));
    const hipkv_sequences sequences =
        HIPKV_MAKE(hipkv_sequences, .table = &table, .indptr = NEW_INDICES(HIPKV_INT32, 0, 2),
                   .starts = NEW_INDICES(HIPKV_INT32, 15));
    get.slots = (hipkv_tensor){0};
    get.sequences = &sequences;
    return MIRROR_RUN(kv_get, &get, &launch);
}

static const char *selftest_kv_layouts(void) {
    const hipkv_dtype dtypes[] = {HIPKV_BF16, HIPKV_FP8_E5M2, HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ};
    for (hipkv_kv_layout layout = HIPKV_KV_NHD; layout <= HIPKV_KV_COMBINED; layout++) {
        RETURN_PROBLEM(check_kv_layout(layout, HIPKV_FP32, KV_NO_SCALES, new_slots()));
        for (kv_scale_kind scales = KV_NO_SCALES; scales <= KV_TOKEN_SCALES; scales++) {
            RETURN_PROBLEM(check_kv_layout(layout, dtypes[scales], scales, new_slots()));
            if (layout == HIPKV_KV_ROCM_PAGED || layout == HIPKV_KV_SHUFFLED)
                RETURN_PROBLEM(
                    check_kv_layout(layout, dtypes[scales], scales, new_prefilled_slots()));
            mirror_free_all();
        }
    }
    return NULL;
}

const selftest formats_selftests[] = {
    SELFTEST(mla_formats), SELFTEST(prologues), SELFTEST(kv_layouts), {0}};
