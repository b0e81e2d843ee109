/* Attention agrees with its reference on drawn calls, in every variant. Every tensor and both
 * caches draw their own layout, and garbage stands in slots, lengths and offsets. */
#include "attention_check.h"
#include "harness/draws.h"

TestSuite(sparse_mla_properties, .fini = mirror_free_all);

static hipkv_dtype any_fp8(hipkv_format format) {
    return (hipkv_dtype)ONE_OF(HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ,
                               format == HIPKV_FORMAT_PLAIN ? HIPKV_FP8_E5M2 : HIPKV_FP8_E4M3);
}

/* What two caches must have in common. */
static hipkv_cache any_kind_of_row(hipkv_dtype dtype) {
    if (one_in(8))
        return describe_cache(HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE, HIPKV_FP8_E4M3, 0, 0);
    if (dtype == HIPKV_BF16 && one_in(4))
        return describe_cache(HIPKV_FORMAT_DEEPSEEK_V41, HIPKV_FP8_E4M3, 0, 0);
    const hipkv_format format =
        one_in(3) ? (hipkv_format)ONE_OF(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FORMAT_DEEPSEEK_V4)
                  : HIPKV_FORMAT_PLAIN;
    const bool is_plain = format == HIPKV_FORMAT_PLAIN;
    const bool is_short = is_plain ? one_in(4) : format == HIPKV_FORMAT_DEEPSEEK_V4;
    return HIPKV_MAKE(
        hipkv_cache, .format = format, .dtype = is_plain && one_in(2) ? dtype : HIPKV_FP8_E4M3,
        .nope_dim = is_short ? 448 : 512, .rope_dim = is_plain && !is_short && one_in(2) ? 0 : 64);
}

/* Odd slots hold NaN, and no key names them. */
static hipkv_cache any_cache(hipkv_cache cache) {
    const int64_t size = (int64_t)hipkv_dtype_size(cache.dtype);
    cache.dtype = size == 1 ? any_fp8(cache.format) : cache.dtype;
    if (cache.format == HIPKV_FORMAT_DEEPSEEK_V41)
        cache = describe_cache(cache.format + (hipkv_format)random_below(4), cache.dtype, 0, 0);
    if (size == 1 && cache.format == HIPKV_FORMAT_PLAIN && !one_in(3))
        cache.scale = new_scale(0.01F * (float)(1 + random_below(9)));
    cache.page_size = (int32_t)ONE_OF(1, 16, 64, 1 + random_below(70));
    cache.num_pages = one_in(24) ? 0 : 1 + random_below(60) / cache.page_size;
    const int64_t gap = ONE_OF(0, 0, 16, 48, 1, 4);
    if (!cache_bytes_apart(&cache) && gap)
        cache.row_stride = (int64_t)cache_row_bytes(&cache) / size + gap;
    if (one_in(2))
        cache.page_stride = cache.page_size * INT64_C(704) + gap;
    if (cache.num_pages)
        allocate_cache(&cache, one_in(8));
    for (int64_t slot = 0; slot < cache_slots(&cache); slot++)
        if (slot % 2)
            set_cache_row(&cache, slot, NAN);
        else
            fill_cache_row(&cache, slot);
    return cache;
}

/* Padding comes in runs, so that whole tiles and spans have no key. */
static void draw_slots(const hipkv_keys *keys, bool has_garbage) {
    const hipkv_tensor *slots = &keys->slots;
    const int64_t bound = cache_slots(keys->cache), run = ONE_OF(2, 100, INT32_MAX);
    bool is_padding = false;
    for (int64_t i = 0; i < slots->shape[0]; i++)
        for (int64_t j = 0; j < (slots->rank == 2 ? slots->shape[1] : 1); j++) {
            is_padding ^= one_in(run);
            set_index(slots, i, j,
                      has_garbage && one_in(60) ? garbage(bound)
                      : is_padding || !bound    ? -1
                                                : random_below(bound));
            const int64_t stored = get_index(slots, i, j);
            if (stored > 0 && stored < bound)
                set_index(slots, i, j, stored / 2 * 2);
        }
}

static int64_t any_length(int64_t width) {
    return ONE_OF(width, random_below(width + 1), random_below(width + 1) / 32 * 32,
                  any_size(width + 1) % (width + 1));
}

static hipkv_keys any_keys(const hipkv_cache *cache, int64_t rows, int64_t width) {
    const key_form form = (key_form)random_below(KEY_FORM_COUNT);
    const bool has_garbage = one_in(2);
    hipkv_keys keys = HIPKV_MAKE(hipkv_keys, .cache = cache);
    keys.slots = form == KEYS_RAGGED ? any_vector(rows * width) : any_matrix(rows, width);
    draw_slots(&keys, has_garbage);
    if (form == KEYS_DENSE)
        return keys;
    const hipkv_tensor bounds = any_vector(rows + (form == KEYS_RAGGED));
    *(form == KEYS_RAGGED ? &keys.indptr : &keys.lengths) = bounds;
    set_index(&bounds, 0, 0, 0);
    for (int64_t row = 0; row < rows; row++)
        set_key_count(&keys, row, any_length(width));
    for (int64_t i = 0; has_garbage && i < bounds.shape[0]; i++)
        if (one_in(4 + rows / 4))
            set_index(&bounds, i, 0, garbage(1 + keys.slots.shape[keys.slots.rank - 1]));
    return keys;
}

static void draw_query(hipkv_sparse_mla_args *args, const hipkv_cache *cache) {
    const int64_t rows = args->out.shape[0], heads = args->out.shape[1];
    const hipkv_dtype dtype = one_in(4) ? any_fp8(HIPKV_FORMAT_PLAIN) : args->out.dtype;
    const int64_t apart = one_in(2) ? cache->rope_dim : 0;
    const int64_t width = cache->nope_dim + cache->rope_dim;
    args->q = fill_normal(any_tensor(dtype, 3, (int64_t[]){rows, heads, width - apart}), 1);
    if (apart)
        args->q_rope = fill_normal(any_tensor(dtype, 3, (int64_t[]){rows, heads, apart}), 1);
    args->q_scale = dtype != args->out.dtype && one_in(2) ? new_scale(0.7F) : NULL;
    args->softmax_scale = 1 / sqrtf((float)width);
}

static void check_drawn_call(int seed, int64_t rows, int64_t heads, int64_t width) {
    const hipkv_dtype dtype = one_in(2) ? HIPKV_BF16 : HIPKV_FP16;
    const hipkv_cache kind = any_kind_of_row(dtype);
    const hipkv_cache cache = any_cache(kind), extra_cache = any_cache(kind);
    const int64_t extra_width = one_in(2) ? random_below(width + 1) : 0;
    const hipkv_keys keys = any_keys(&cache, rows, width - extra_width);
    const hipkv_keys extra_keys = any_keys(&extra_cache, rows, extra_width);
    hipkv_sparse_mla_args args = HIPKV_MAKE(hipkv_sparse_mla_args, .keys = &keys);
    args.extra_keys = extra_width || one_in(4) ? &extra_keys : NULL;
    args.out = any_tensor(dtype, 3, (int64_t[]){rows, heads, VALUE_WIDTH});
    args.lse = optional(any_tensor(HIPKV_FP32, 2, args.out.shape));
    args.max_logit = optional(any_tensor(HIPKV_FP32, 2, args.out.shape));
    args.sinks = optional(fill_normal(any_tensor(HIPKV_FP32, 1, &heads), 1));
    args.live_count = any_live_count(rows);
    draw_query(&args, &kind);

    hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
    FOR_EACH_VARIANT (variant) {
        args.variant = variant;
        args.splits = one_in(2) ? 0 : (int32_t)ONE_OF(1, 2, 8, 9, 64, 1 + random_below(64));
        args.flags = one_in(5) ? HIPKV_SPARSE_MLA_BATCH_INVARIANT : 0;
        args.flags |= one_in(5) ? HIPKV_SPARSE_MLA_POSITIVE_EMPTY_LSE : 0;
        launch.flags = one_in(2) ? HIPKV_LAUNCH_PDL : 0;
        *(hipkv_fault *)mirror_host(launch.fault) = (hipkv_fault){0};
        const char *problem = mirror_run_sparse_mla(&args, &launch);
        cr_assert_null(problem, "seed %d, %s, %d splits, flags %u: %s", seed, variant, args.splits,
                       args.flags, problem);
    }
    mirror_free_all();
}

/* The sizes are the most that each draw can have. */
static void check_seeds(int seeds, int64_t rows, int64_t heads, int64_t width) {
    for (int seed = 1; seed <= seeds; seed++) {
        random_seed((uint64_t)(seed + (rows << 32)));
        const int64_t drawn_rows = 1 + random_below(rows), drawn_heads = 1 + random_below(heads);
        check_drawn_call(seed, drawn_rows, drawn_heads, one_in(16) ? 0 : random_below(width + 1));
    }
}

Test(sparse_mla_properties, small_calls) {
    check_seeds(60, 4, 10, 150);
}

Test(sparse_mla_properties, many_heads) {
    check_seeds(has_small_sizes() ? 12 : 30, 2, 128, 280);
}

Test(sparse_mla_properties, long_rows) {
    check_seeds(has_small_sizes() ? 12 : 30, 3, 3, 2500);
}

/* More rows than the device splits evenly, so that most of these are balanced. */
Test(sparse_mla_properties, uneven_batches) {
    check_seeds(12, has_small_sizes() ? 24 : 300, 2, has_small_sizes() ? 300 : 700);
}
