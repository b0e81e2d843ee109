/* Every writer and gather agrees with its reference on drawn calls, in every byte of every buffer
 * and in the fault record: any format, type, geometry and alignment, and garbage in every index. */
#include "format_check.h"
#include "harness/draws.h"
#include "reference/kv_cache.h"

enum { SEEDS = 600, MOST_ROWS = 40 };

#define ANY_DTYPE(...) ((hipkv_dtype)ONE_OF(__VA_ARGS__))

/* Half of the calls are tidy, so that the kernels for usual pieces get their share. */
static bool is_tidy;

static hipkv_dtype any_real_type(void) {
    return ANY_DTYPE(HIPKV_BF16, HIPKV_FP16, is_tidy ? HIPKV_BF16 : HIPKV_FP32);
}

static hipkv_dtype any_fp8_type(void) {
    return ANY_DTYPE(HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ, HIPKV_FP8_E5M2);
}

static hipkv_dtype any_row_type(hipkv_dtype cache_dtype, bool has_given_scale,
                                bool has_own_scales) {
    if (has_own_scales || !one_in(4))
        return any_real_type();
    return has_given_scale || one_in(2) ? cache_dtype : any_fp8_type();
}

#define ANY_ROWS(dtype, ...)                                                                       \
    any_rows(dtype, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
static hipkv_tensor any_rows(hipkv_dtype dtype, int rank, const int64_t *shape) {
    const hipkv_tensor tensor =
        is_tidy || one_in(2)
            ? new_tensor(dtype, one_in(2) ? LAYOUT_DENSE : LAYOUT_PADDED, rank, shape)
            : any_tensor(dtype, rank, shape);
    return one_in(3) ? fill_bits(tensor) : fill_normal(tensor, ldexp(1, (int)ONE_OF(-20, 0, 0, 8)));
}

static int64_t any_gap(void) {
    return is_tidy ? ONE_OF(0, 16, 48) : ONE_OF(0, 1, 8, 16);
}

/* Garbage never names a real entry, so that no slot is written twice. */
static hipkv_tensor with_garbage(hipkv_tensor indices, int64_t bound) {
    const int64_t gap = ONE_OF(3, 30, INT32_MAX);
    for (int64_t i = 0; i < indices.shape[0]; i++)
        for (int64_t j = 0; j < (indices.rank == 2 ? indices.shape[1] : 1); j++)
            if (one_in(gap)) {
                set_index(&indices, i, j, garbage(bound));
                if ((uint64_t)get_index(&indices, i, j) < (uint64_t)bound)
                    set_index(&indices, i, j, -1);
            }
    return indices;
}

static hipkv_tensor any_indices(hipkv_tensor indices, int64_t bound) {
    for (int64_t i = 0; i < indices.shape[0]; i++)
        for (int64_t j = 0; j < (indices.rank == 2 ? indices.shape[1] : 1); j++)
            set_index(&indices, i, j, random_below(bound));
    return with_garbage(indices, bound);
}

static hipkv_tensor any_written_slots(int64_t slots) {
    const int64_t rows = any_size(MOST_ROWS);
    return with_garbage(fill_distinct(any_vector(rows < slots ? rows : slots), slots), slots);
}

static uint32_t any_write_flags(const hipkv_tensor *slots, int64_t *reserved_slot) {
    const bool reserves = slots->shape[0] > 0 && one_in(3);
    *reserved_slot = reserves ? get_index(slots, random_below(slots->shape[0]), 0) : 0;
    return (reserves ? HIPKV_WRITE_SKIP_RESERVED : 0) | (one_in(3) ? HIPKV_WRITE_SANITIZE : 0);
}

static hipkv_scaling any_scaling(bool makes_scales, hipkv_dtype dtype) {
    if (!makes_scales)
        return (hipkv_scaling){0};
    return (hipkv_scaling){(float)ONE_OF(0, 0, 2, dtype == HIPKV_UINT8 ? 5 : 240),
                           one_in(3) ? 0.5F : 0, one_in(3) ? 1e-4F : 0, one_in(3)};
}

static hipkv_launch any_launch(void) {
    return HIPKV_MAKE(hipkv_launch, .flags = one_in(2) ? HIPKV_LAUNCH_PDL : 0,
                      .fault = one_in(8) ? NULL : new_fault());
}

/* What a gather reads. */
typedef struct source {
    hipkv_tensor slots;
    hipkv_block_table table;
    hipkv_sequences storage;
    const hipkv_sequences *sequences;
    int64_t rows;
} source;

static void draw_source(source *s, int64_t rows, int32_t page_size, int64_t num_pages) {
    *s = (source){.rows = rows};
    if (one_in(2)) {
        s->slots = any_indices(any_vector(s->rows), page_size * num_pages);
        return;
    }
    const int64_t count = random_below(6), columns = 1 + random_below(8);
    s->table = HIPKV_MAKE(hipkv_block_table, .num_pages = (int32_t)ONE_OF(0, 0, 2),
                          .pages = any_indices(any_matrix(count, columns), num_pages),
                          .world_size = (int32_t)ONE_OF(0, 0, 2));
    s->storage =
        HIPKV_MAKE(hipkv_sequences, .table = &s->table, .indptr = any_vector(count + 1),
                   .starts = optional(any_indices(any_vector(count), columns * page_size)));
    int64_t end = ONE_OF(0, 0, 0, 1, -3);
    for (int64_t i = 0; i <= count; end += random_below(2 * s->rows / (count + 1) + 2), i++)
        set_index(&s->storage.indptr, i, 0, i == count && one_in(8) ? INT32_MAX : end);
    s->sequences = &s->storage;
}

static hipkv_format any_mla_format(void) {
    if (one_in(3))
        return HIPKV_FORMAT_PLAIN;
    return (hipkv_format)ONE_OF(HIPKV_FORMAT_DEEPSEEK_V32, HIPKV_FORMAT_DEEPSEEK_V4,
                                HIPKV_FORMAT_DEEPSEEK_V32_NO_ROPE,
                                HIPKV_FORMAT_DEEPSEEK_V32_ZERO_ROPE, HIPKV_FORMAT_DEEPSEEK_V41,
                                HIPKV_FORMAT_DEEPSEEK_V41_SPLIT, HIPKV_FORMAT_DEEPSEEK_V41_FP4,
                                HIPKV_FORMAT_DEEPSEEK_V41_FP4_SPLIT);
}

/* With the widths of `like`, unless that is null. It holds random bytes. */
static hipkv_cache any_mla_cache(const hipkv_cache *like) {
    hipkv_cache cache =
        describe_cache(any_mla_format(), ANY_DTYPE(HIPKV_FP8_E4M3, HIPKV_FP8_E4M3_FNUZ),
                       (int32_t)ONE_OF(1, 2, 16, 33), 1 + random_below(4));
    if (like && (like->nope_dim != cache.nope_dim || like->rope_dim != cache.rope_dim))
        cache.format = HIPKV_FORMAT_PLAIN;
    if (cache.format == HIPKV_FORMAT_PLAIN) {
        cache.dtype = one_in(3) ? any_real_type() : any_fp8_type();
        cache.nope_dim = like ? like->nope_dim : (int32_t)ONE_OF(512, 448, 16, is_tidy ? 2064 : 13);
        cache.rope_dim = like ? like->rope_dim : (int32_t)ONE_OF(0, 64, 64, 144, is_tidy ? 16 : 22);
        if (hipkv_dtype_size(cache.dtype) == 1 && !one_in(3))
            cache.scale = new_scale((float)random_normal());
    }
    const int64_t row = (int64_t)(cache_row_bytes(&cache) / hipkv_dtype_size(cache.dtype));
    if (one_in(2)) {
        cache.row_stride = row + (cache_bytes_apart(&cache) ? 0 : any_gap());
        cache.page_stride = cache.page_size * (cache.row_stride + 32) + any_gap();
    }
    allocate_cache(&cache, !is_tidy && one_in(3));
    random_bytes(mirror_host(cache.data), cache_bytes(&cache));
    return cache;
}

static hipkv_tensor any_part(const hipkv_cache *cache, int64_t rows, int32_t width) {
    return width ? ANY_ROWS(any_row_type(cache->dtype, cache->scale, cache->format), rows, width)
                 : (hipkv_tensor){0};
}

/* Also draws the outputs that go with it. */
static hipkv_rotation any_rotation(hipkv_mla_set_args *args) {
    const hipkv_tensor rope = args->rope;
    const int64_t rows = rope.shape[0], width = rope.shape[1], heads = random_below(4);
    args->rope_out = optional(one_in(2) ? rope : ANY_ROWS(rope.dtype, rows, width));
    args->query = optional(ANY_ROWS(any_real_type(), rows, heads, width));
    args->query_out = !args->query.dtype || one_in(2)
                          ? args->query
                          : ANY_ROWS(args->query.dtype, rows, heads, width);
    return HIPKV_MAKE(hipkv_rotation, .pairing = (hipkv_pairing)ONE_OF(1, 2),
                      .positions = any_indices(any_vector(rows), 7),
                      .cos_sin = ANY_ROWS(one_in(2) ? HIPKV_FP32 : any_real_type(), 7, width));
}

static const char *draw_mla_set(void) {
    const hipkv_cache cache = any_mla_cache(NULL);
    hipkv_mla_set_args args = HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache,
                                         .slots = any_written_slots(cache_slots(&cache)));
    const int64_t rows = args.slots.shape[0];
    args.nope = any_part(&cache, rows + random_below(2), cache.nope_dim);
    args.rope = any_part(&cache, rows, cache.rope_dim);
    args.flags = any_write_flags(&args.slots, &args.reserved_slot);
    args.live_count = any_live_count(rows);
    args.scaling = any_scaling(cache.format, cache.dtype);
    hipkv_rotation rotation;
    if (hipkv_dtype_size(args.rope.dtype) > 1 && one_in(2)) {
        rotation = any_rotation(&args);
        args.rotation = &rotation;
    }
    const hipkv_launch launch = any_launch();
    return MIRROR_RUN(mla_set, &args, &launch);
}

static const char *draw_mla_get(void) {
    const hipkv_cache cache = any_mla_cache(NULL);
    source s;
    draw_source(&s, any_size(MOST_ROWS), cache.page_size, cache.num_pages);
    hipkv_mla_get_args args =
        HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache, .slots = s.slots, .sequences = s.sequences);
    args.nope = any_part(&cache, s.rows, cache.nope_dim);
    args.rope = any_part(&cache, s.rows + random_below(2), cache.rope_dim);
    args.live_count = any_live_count(s.rows);
    const hipkv_launch launch = any_launch();
    return MIRROR_RUN(mla_get, &args, &launch);
}

static const char *draw_mla_convert(void) {
    const hipkv_cache from = any_mla_cache(NULL);
    hipkv_cache to = any_mla_cache(&from);
    if (from.scale && to.scale && one_in(2))
        to.scale = from.scale;
    hipkv_mla_convert_args args =
        HIPKV_MAKE(hipkv_mla_convert_args, .source = &from, .destination = &to,
                   .destination_slots = any_written_slots(cache_slots(&to)));
    args.source_slots =
        any_indices(any_vector(args.destination_slots.shape[0]), cache_slots(&from));
    args.flags = any_write_flags(&args.destination_slots, &args.reserved_slot);
    args.live_count = any_live_count(args.destination_slots.shape[0]);
    args.scaling = any_scaling(to.format, to.dtype);
    const hipkv_launch launch = any_launch();
    return MIRROR_RUN(mla_convert, &args, &launch);
}

static void draw_kv_strides(hipkv_kv_cache *cache) {
    const int64_t width = cache->key_dim > cache->value_dim ? cache->key_dim : cache->value_dim;
    const int64_t heads = cache->num_heads * (cache->layout == HIPKV_KV_COMBINED ? 2 : 1);
    if (cache->layout == HIPKV_KV_NHD || cache->layout == HIPKV_KV_COMBINED) {
        cache->head_stride = width + any_gap();
        cache->row_stride = heads * cache->head_stride + any_gap();
        cache->page_stride = cache->page_size * cache->row_stride + any_gap();
        return;
    }
    const int64_t row = width + any_gap();
    cache->row_stride = cache->layout == HIPKV_KV_HND ? row : 0;
    cache->head_stride = cache->page_size * row + any_gap();
    cache->page_stride = heads * cache->head_stride + any_gap();
}

static hipkv_kv_cache any_kv_cache(hipkv_kv_layout layout, int64_t least_slots) {
    hipkv_kv_cache cache =
        HIPKV_MAKE(hipkv_kv_cache, .layout = layout, .num_pages = 1 + random_below(3),
                   .num_heads = ONE_OF(1, 2, 3));
    const bool is_tiled = cache.layout == HIPKV_KV_ROCM_PAGED || cache.layout == HIPKV_KV_SHUFFLED;
    cache.dtype = one_in(3) ? any_real_type() : any_fp8_type();
    cache.page_size =
        (int32_t)(cache.layout == HIPKV_KV_SHUFFLED ? ONE_OF(16, 48) : ONE_OF(1, 16, 33));
    cache.num_pages += least_slots / cache.page_size;
    cache.key_dim = (int32_t)ONE_OF(16, 80, 128, 256, 272, is_tiled || is_tidy ? 64 : 13);
    if (cache.layout != HIPKV_KV_COMBINED && one_in(2))
        cache.value_dim = (int32_t)ONE_OF(8, 192, is_tidy ? 64 : 5);
    if (one_in(2))
        draw_kv_strides(&cache);
    allocate_kv_cache(&cache, hipkv_dtype_size(cache.dtype) == 1 ? ONE_OF(0, 1, 2, 3, 3) : 0,
                      !is_tidy && one_in(3));
    random_bytes(mirror_host(cache.keys), kv_bytes(&cache, KV_KEYS));
    if (cache.values)
        random_bytes(mirror_host(cache.values), kv_bytes(&cache, KV_VALUES));
    return cache;
}

static hipkv_tensor any_heads(const hipkv_kv_cache *cache, kv_half half, int64_t rows) {
    const int rank = cache->key_scales.rank;
    return ANY_ROWS(any_row_type(cache->dtype, rank == 1, rank == 3), rows, cache->num_heads,
                    kv_width(cache, half));
}

static hipkv_kv_layout any_kv_layout(void) {
    return 1 + (hipkv_kv_layout)random_below(5);
}

/* How many of the drawn calls have gone to the kernels for tiles. */
static int tiled_calls;
#define COUNT_IF_TILED(operation, args)                                                            \
    do {                                                                                           \
        hipkv_plan plan = HIPKV_INIT(hipkv_plan);                                                  \
        ASSERT_SUCCESS(hipkv_##operation(args, &HIPKV_MAKE(hipkv_launch, .plan = &plan)));         \
        tiled_calls += strcmp(plan.kernel, #operation "_tiles") == 0;                              \
    } while (0)

static const char *run_any_kv_set(const hipkv_kv_cache *cache, hipkv_tensor slots) {
    hipkv_kv_set_args args = HIPKV_MAKE(hipkv_kv_set_args, .cache = cache, .slots = slots);
    args.keys = any_heads(cache, KV_KEYS, args.slots.shape[0] + random_below(2));
    args.values = any_heads(cache, KV_VALUES, args.slots.shape[0]);
    args.flags = any_write_flags(&args.slots, &args.reserved_slot);
    args.live_count = any_live_count(args.slots.shape[0]);
    args.scaling = any_scaling(cache->key_scales.rank == 3, cache->dtype);
    const hipkv_launch launch = any_launch();
    COUNT_IF_TILED(kv_set, &args);
    return MIRROR_RUN(kv_set, &args, &launch);
}

static const char *run_any_kv_get(const hipkv_kv_cache *cache, const source *s) {
    hipkv_kv_get_args args =
        HIPKV_MAKE(hipkv_kv_get_args, .cache = cache, .slots = s->slots, .sequences = s->sequences);
    args.keys = any_heads(cache, KV_KEYS, s->rows);
    args.values = any_heads(cache, KV_VALUES, s->rows + random_below(2));
    args.live_count = any_live_count(s->rows);
    const hipkv_launch launch = any_launch();
    COUNT_IF_TILED(kv_get, &args);
    return MIRROR_RUN(kv_get, &args, &launch);
}

static const char *draw_kv_set(void) {
    const hipkv_kv_cache cache = any_kv_cache(any_kv_layout(), 0);
    return run_any_kv_set(&cache, any_written_slots(cache.num_pages * cache.page_size));
}

static const char *draw_kv_get(void) {
    const hipkv_kv_cache cache = any_kv_cache(any_kv_layout(), 0);
    source s;
    draw_source(&s, any_size(MOST_ROWS), cache.page_size, cache.num_pages);
    return run_any_kv_get(&cache, &s);
}

/* Prefills into the layouts with an x. Two thirds of the untidy draws are made tidy, since only
 * aligned 16-bit tensors go through tiles. */
enum { LEAST_PREFILL = 64, MOST_PREFILL = 130 };

static hipkv_kv_cache any_prefilled_cache(int64_t *rows) {
    is_tidy |= !one_in(3);
    *rows = LEAST_PREFILL + random_below(MOST_PREFILL - LEAST_PREFILL);
    return any_kv_cache(one_in(2) ? HIPKV_KV_ROCM_PAGED : HIPKV_KV_SHUFFLED, *rows);
}

/* Distinct slots: at random, or in order through shuffled pages, from anywhere and with gaps. */
static hipkv_tensor any_prefilled_slots(const hipkv_kv_cache *cache, int64_t rows) {
    const int64_t page = cache->page_size, bound = cache->num_pages * page;
    const hipkv_tensor slots = fill_distinct(any_vector(rows), bound);
    if (one_in(4))
        return with_garbage(slots, bound);
    const hipkv_tensor pages = fill_distinct(any_vector(cache->num_pages), cache->num_pages);
    for (int64_t row = 0, position = 0; row < rows; row++, position++) {
        if (one_in(row ? 40 : 2))
            position += random_below(bound - position - (rows - row) + 1);
        set_index(&slots, row, 0, get_index(&pages, position / page, 0) * page + position % page);
    }
    return with_garbage(slots, bound);
}

static const char *draw_kv_set_of_a_prefill(void) {
    int64_t rows = 0;
    const hipkv_kv_cache cache = any_prefilled_cache(&rows);
    return run_any_kv_set(&cache, any_prefilled_slots(&cache, rows));
}

static const char *draw_kv_get_of_a_prefill(void) {
    int64_t rows = 0;
    const hipkv_kv_cache cache = any_prefilled_cache(&rows);
    source s;
    draw_source(&s, rows, cache.page_size, cache.num_pages);
    if (!s.sequences && !one_in(4))
        s.slots = any_prefilled_slots(&cache, rows);
    return run_any_kv_get(&cache, &s);
}

/* An indptr that does not ascend has no one meaning. Each row must still be a row of the cache, or
 * zeros, and nothing else may change. */
static const char *draw_garbage_indptr(void) {
    enum { COUNT = 5, ROWS = 12 };
    const hipkv_cache cache = allocated(describe_cache(HIPKV_FORMAT_PLAIN, HIPKV_BF16, 4, 2));
    fill_value(hipkv_tensor_2d(cache.data, HIPKV_BF16, 8, 576), 1);
    const hipkv_block_table table =
        HIPKV_MAKE(hipkv_block_table, .pages = any_indices(any_matrix(COUNT, 2), 2));
    hipkv_mla_get_args args = blank_get(&cache, HIPKV_FP16, (hipkv_tensor){0}, ROWS);
    args.sequences = &HIPKV_MAKE(hipkv_sequences, .table = &table,
                                 .indptr = any_indices(any_vector(COUNT + 1), ROWS));
    mirror_upload();
    ASSERT_SUCCESS(hipkv_mla_get(&args, NULL));
    for (int row = 0; row < ROWS; row++) {
        char *nope = device_element(&args.nope, row, 0, 0);
        const bool is_real = read_number(HIPKV_FP16, mirror_download(nope, 2)) != 0;
        fill_value(hipkv_tensor_1d(nope, HIPKV_FP16, 512), is_real);
        fill_value(hipkv_tensor_1d(device_element(&args.rope, row, 0, 0), HIPKV_FP16, 64), is_real);
    }
    return mirror_difference();
}

#define PROPERTY(name, seeds, ...)                                                                 \
    Test(format_properties, name) {                                                                \
        for (int seed = 1; seed <= (seeds); seed++) {                                              \
            random_seed((uint64_t)seed);                                                           \
            is_tidy = seed % 2;                                                                    \
            const char *problem = draw_##name();                                                   \
            cr_assert_null(problem, "seed %d: %s", seed, problem);                                 \
            mirror_free_all();                                                                     \
        }                                                                                          \
        __VA_ARGS__;                                                                               \
    }

PROPERTY(mla_set, 2 * SEEDS)
PROPERTY(mla_get, SEEDS)
PROPERTY(mla_convert, SEEDS)
PROPERTY(kv_set, SEEDS)
PROPERTY(kv_get, SEEDS)
PROPERTY(kv_set_of_a_prefill, SEEDS / 4, cr_assert_geq(tiled_calls, SEEDS / 16))
PROPERTY(kv_get_of_a_prefill, SEEDS / 4, cr_assert_geq(tiled_calls, SEEDS / 16))
PROPERTY(garbage_indptr, SEEDS / 8)
