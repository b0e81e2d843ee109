#include "harness/step_samples.h"

#include "harness/draws.h"
#include "reference/reference.h"

/* What stays the same through one call. */
typedef struct draw {
    hipkv_launch launch;
    int64_t garbage_gap; /* one entry in this many is garbage */
    hipkv_block_table table;
    int64_t positions; /* that a row of the table covers */
} draw;

static draw new_draw(void) {
    draw d = {.launch = HIPKV_INIT(hipkv_launch), .garbage_gap = ONE_OF(3, 30, 1000, INT32_MAX)};
    d.launch.flags = one_in(2) ? HIPKV_LAUNCH_PDL : 0;
    d.launch.fault = one_in(8) ? NULL : new_fault();
    return d;
}

/* Entries below `bound`, and garbage. */
static hipkv_tensor filled(const draw *d, hipkv_tensor tensor, int64_t bound) {
    for (int64_t i = 0; i < tensor.shape[0]; i++)
        for (int64_t j = 0; j < (tensor.rank == 2 ? tensor.shape[1] : 1); j++)
            set_index(&tensor, i, j,
                      one_in(d->garbage_gap) || bound == 0 ? garbage(bound) : random_below(bound));
    return tensor;
}

static void draw_table(draw *d, int64_t requests) {
    hipkv_block_table *table = &d->table;
    const int64_t columns = any_size(24);
    *table = HIPKV_MAKE(hipkv_block_table, .page_size = (int32_t)ONE_OF(1, 2, 16, 33, 64, 640));
    table->slots_per_page = one_in(3) ? table->page_size * 3 + 1 : 0;
    table->num_pages = (int32_t)ONE_OF(0, 1, 1000);
    table->pages = filled(d, any_matrix(requests + random_below(2), columns),
                          table->num_pages ? table->num_pages : table_page_bound(table));
    d->positions = columns * table->page_size;
    if (one_in(2))
        return;
    table->world_size = (int32_t)ONE_OF(1, 2, 3, 8);
    table->rank = (int32_t)random_below(table->world_size);
    table->interleave = (int32_t)ONE_OF(0, 1, 5, table->page_size);
    d->positions *= table->world_size;
}

/* Ranges of up to `longest`. Garbage replaces some entries, but never makes two ranges overlap.
 * `end` gets where the last range would end. */
static hipkv_tensor any_indptr(const draw *d, int64_t rows, int64_t longest, int64_t *end) {
    const hipkv_tensor indptr = any_vector(rows + 1);
    *end = random_below(2);
    for (int64_t row = 0; row <= rows; row++) {
        *end += row ? random_below(longest + 1) : 0;
        set_index(&indptr, row, 0,
                  one_in(d->garbage_gap) ? ONE_OF(-1, INT32_MIN, INT32_MAX, 1 << 30) : *end);
    }
    return indptr;
}

const char *sample_advance_step(void) {
    draw d = new_draw();
    const int64_t queries = any_size(300), requests = queries + ONE_OF(0, 3, 70);
    const int64_t width = ONE_OF(1, 4);
    draw_table(&d, queries);
    const hipkv_advance_step_args args = HIPKV_MAKE(
        hipkv_advance_step_args, .flags = one_in(2) ? HIPKV_ADVANCE_RESET_PADDING : 0,
        .table = &d.table,
        .sampled = fill_bits(one_in(2) ? any_vector(queries) : any_matrix(queries, width)),
        .accepted = optional(filled(&d, any_vector(queries), width + 1)),
        .seq_lens = filled(&d, any_vector(requests), d.positions), .tokens = any_vector(requests),
        .positions = any_vector(requests), .slots = any_vector(requests),
        .live_count = any_live_count(queries));
    return MIRROR_RUN(advance_step, &args, &d.launch);
}

static bool has_bad_range(const hipkv_tensor *indptr, int64_t requests, int64_t tokens) {
    for (int64_t r = 0; indptr->rank && r < requests; r++) {
        const int64_t begin = get_index(indptr, r, 0), end = get_index(indptr, r + 1, 0);
        if (end >= 0 && (begin < 0 || begin > end || end > tokens))
            return true;
    }
    return false;
}

/* Where the device gave a token to no request, the mirrors take that answer too. */
static void accept_padding(const hipkv_slot_mapping_args *args) {
    for (int64_t token = 0; token < args->slots.shape[0]; token++) {
        const int64_t expected = get_index(&args->requests, token, 0);
        mirror_download(device_element(&args->requests, token, 0, 0),
                        hipkv_dtype_size(args->requests.dtype));
        if (get_index(&args->requests, token, 0) != -1) {
            set_index(&args->requests, token, 0, expected);
            continue;
        }
        set_index(&args->slots, token, 0, -1);
        if (args->positions.rank)
            set_index(&args->positions, token, 0, 0);
    }
}

const char *sample_slot_mapping(void) {
    draw d = new_draw();
    const int64_t requests = any_size(200), each = ONE_OF(1, 2, 9);
    int64_t tokens = requests * each;
    draw_table(&d, requests);
    hipkv_slot_mapping_args args =
        HIPKV_MAKE(hipkv_slot_mapping_args, .table = &d.table,
                   .seq_lens = filled(&d, any_vector(requests), d.positions + 1),
                   .live_count = any_live_count(requests));
    if (!one_in(3)) {
        args.query_indptr = any_indptr(&d, requests, each, &tokens);
        tokens += random_below(4);
    }
    args.slots = any_vector(tokens);
    args.positions = optional(any_vector(tokens));
    args.requests = optional(any_vector(tokens));
    if (!has_bad_range(&args.query_indptr, count_live(args.live_count, requests), tokens))
        return MIRROR_RUN(slot_mapping, &args, &d.launch);

    /* Tokens may now be left out, so no fault may depend on one: one page holds them all. */
    d.table =
        HIPKV_MAKE(hipkv_block_table, .page_size = INT32_MAX,
                   .pages = filled(&(draw){.garbage_gap = INT64_MAX}, any_matrix(requests, 1), 1));
    args.requests = any_vector(tokens);
    mirror_upload();
    if (hipkv_slot_mapping(&args, &d.launch) != HIPKV_SUCCESS)
        return hipkv_last_error();
    reference_slot_mapping(&args, &d.launch);
    accept_padding(&args);
    return mirror_difference();
}

const char *sample_slice_table(void) {
    const draw d = new_draw();
    const int64_t tokens = any_size(9000), run = ONE_OF(1, 5, 100, 10000);
    const hipkv_slice_table_args args = HIPKV_MAKE(
        hipkv_slice_table_args, .slots = filled(&d, any_vector(tokens), 100000),
        .slices = any_matrix(3, ONE_OF(tokens, tokens + 3, tokens / run)), .count = any_vector(1),
        .page_size = ONE_OF(1, 16, 33, 640, INT32_MAX), .live_count = any_live_count(tokens));
    for (int64_t i = 1; i < tokens; i++) {
        const int64_t previous = get_index(&args.slots, i - 1, 0);
        if (previous >= -1 && previous < INT32_MAX && !one_in(run))
            set_index(&args.slots, i, 0, previous + 1);
    }
    return MIRROR_RUN(slice_table, &args, &d.launch);
}

/* Draws the table too. */
static hipkv_tensor any_requests(draw *d, int64_t rows) {
    const bool is_given = !one_in(3);
    draw_table(d, is_given ? any_size(40) : rows);
    return is_given ? filled(d, any_vector(rows), d->table.pages.shape[0]) : (hipkv_tensor){0};
}

const char *sample_index_to_slot(void) {
    draw d = new_draw();
    const int64_t rows = random_below(5), width = any_size(5000);
    hipkv_index_to_slot_args args =
        HIPKV_MAKE(hipkv_index_to_slot_args, .flags = one_in(2) ? HIPKV_SLOTS_COMPACT : 0,
                   .table = &d.table, .requests = any_requests(&d, rows),
                   .counts = optional(any_vector(rows)), .live_count = any_live_count(rows));
    args.indices = filled(&d, any_matrix(rows, width), d.positions);
    args.slots = one_in(3) ? args.indices : any_matrix(rows, width);
    if (one_in(2)) {
        int64_t end = 0;
        args.indptr = any_indptr(&d, rows, width + width / 4 + 1, &end);
        args.slots = any_vector(ONE_OF(end, end + 5, end / 2));
    }
    return MIRROR_RUN(index_to_slot, &args, &d.launch);
}

const char *sample_window_slots(void) {
    draw d = new_draw();
    const int64_t rows = random_below(5), compression = ONE_OF(0, 1, 4, 128);
    hipkv_window_slots_args args =
        HIPKV_MAKE(hipkv_window_slots_args, .flags = one_in(2) ? HIPKV_SLOTS_COMPACT : 0,
                   .table = &d.table, .requests = any_requests(&d, rows),
                   .slots = any_matrix(rows, any_size(3000)), .counts = optional(any_vector(rows)),
                   .compression = compression, .live_count = any_live_count(rows));
    const int64_t tokens = d.positions * (compression ? compression : 1);
    args.positions = filled(&d, any_vector(rows), tokens);
    args.starts = optional(filled(&d, any_vector(rows), tokens));
    args.ends = optional(filled(&d, any_vector(rows), tokens));
    return MIRROR_RUN(window_slots, &args, &d.launch);
}

const char *sample_pack_indices(void) {
    const draw d = new_draw();
    const bool is_tall = one_in(4);
    const int64_t rows = any_size(is_tall ? 700 : 6), width = any_size(is_tall ? 6 : 3000);
    const hipkv_pack_indices_args args = HIPKV_MAKE(
        hipkv_pack_indices_args, .indices = filled(&d, any_matrix(rows, width), 5000),
        .lengths = filled(&d, any_vector(rows), width + 1),
        .packed = any_vector(rows * width / ONE_OF(1, 1, 3)), .indptr = any_vector(rows + 1),
        .num_slots = ONE_OF(0, 5000), .live_count = any_live_count(rows));
    return MIRROR_RUN(pack_indices, &args, &d.launch);
}

const char *sample_kpool_fit(void) {
    draw d = new_draw();
    const int64_t rows = random_below(5), topk = (1 + any_size(1200)) * ONE_OF(1, 4);
    d.garbage_gap = ONE_OF(1, d.garbage_gap);
    hipkv_kpool_fit_args args = HIPKV_MAKE(
        hipkv_kpool_fit_args, .topk_tokens = topk, .live_count = any_live_count(rows),
        .indices = filled(&d, any_matrix(rows, topk + ONE_OF(0, 1, 3, 4, 128, 600)), 1 << 20));
    args.out = args.indices;
    args.out.shape[1] = topk;
    if (args.indices.shape[1] > topk && !one_in(3))
        args.out = any_tensor(args.indices.dtype, 2, args.out.shape);
    return MIRROR_RUN(kpool_fit, &args, &d.launch);
}

const char *sample_row_offsets(void) {
    const draw d = new_draw();
    const int64_t rows = any_size(600);
    hipkv_cache cache =
        HIPKV_MAKE(hipkv_cache, .dtype = (hipkv_dtype)ONE_OF(HIPKV_BF16, HIPKV_FP8_E4M3),
                   .page_size = (int32_t)ONE_OF(1, 33, 64, 640), .num_pages = ONE_OF(1, 3000000),
                   .nope_dim = 512, .rope_dim = 64, .row_stride = ONE_OF(576, 577, 640));
    cache.page_stride = cache.page_size * cache.row_stride + ONE_OF(0, 1, 1 << 20);
    const hipkv_row_offsets_args args = HIPKV_MAKE(
        hipkv_row_offsets_args, .cache = &cache,
        .slots = filled(&d, any_vector(rows), cache_slots(&cache)),
        .offsets = any_tensor(HIPKV_INT64, 1, &rows), .live_count = any_live_count(rows));
    return MIRROR_RUN(row_offsets, &args, &d.launch);
}

const char *sample_list_pages(void) {
    draw d = new_draw();
    const int64_t rows = any_size(100);
    draw_table(&d, rows);
    const hipkv_list_pages_args args =
        HIPKV_MAKE(hipkv_list_pages_args, .table = &d.table,
                   .seq_lens = filled(&d, any_vector(rows), d.positions + 1),
                   .pages = any_vector(rows * d.table.pages.shape[1] / ONE_OF(1, 1, 3)),
                   .indptr = any_vector(rows + 1), .last_page_lens = optional(any_vector(rows)),
                   .live_count = any_live_count(rows));
    return MIRROR_RUN(list_pages, &args, &d.launch);
}

const char *sample_split_pages(void) {
    const draw d = new_draw();
    const int64_t rows = random_below(6), columns = any_size(600), factor = ONE_OF(1, 2, 5, 10);
    const hipkv_split_pages_args args = HIPKV_MAKE(
        hipkv_split_pages_args, .pages = filled(&d, any_matrix(rows, columns), INT32_MAX / factor),
        .out = any_matrix(rows, columns * factor), .factor = factor,
        .live_count = any_live_count(rows));
    return MIRROR_RUN(split_pages, &args, &d.launch);
}

const char *sample_block_table_transform(void) {
    const draw d = new_draw();
    const int64_t tiles = any_size(200), entries = ONE_OF(128, 128, 384);
    const int64_t factor = ONE_OF(1, 2, 32, entries), heads = ONE_OF(1, 3, 8);
    const hipkv_block_table_transform_args args = HIPKV_MAKE(
        hipkv_block_table_transform_args,
        .pages = filled(&d, any_matrix(tiles, entries / factor), INT32_MAX / factor / heads),
        .out =
            any_tensor(HIPKV_INT32, 3, (int64_t[]){entries / 128, 128, (tiles + 127) / 128 * 128}),
        .num_heads = (int32_t)heads, .head = (int32_t)random_below(heads), .factor = factor,
        .live_count = any_live_count(tiles));
    return MIRROR_RUN(block_table_transform, &args, &d.launch);
}
