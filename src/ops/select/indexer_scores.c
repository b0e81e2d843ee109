#include "ops/select/indexer_scores.h"

#include "ops/select/candidates.h"

static bool has_scale_words(const hk_key_view *keys, int64_t stride) {
    const hipkv_addressing *rows = &keys->scale_rows;
    return !keys->tile_rows && stride == 1 &&
           ((uintptr_t)keys->scales | (uint64_t)(rows->row_stride | rows->page_gap)) % 4 == 0;
}

hk_scores_params hk_check_scoring(hk_call *call, const hipkv_tensor *query,
                                  const hipkv_tensor *query_scales, const hipkv_tensor *weights,
                                  const hipkv_indexer_keys *keys, const int32_t *live_count,
                                  int64_t most_keys) {
    const bool is_mxfp4 = hk_is_given(query_scales);
    HK_SUPPORT(call, is_mxfp4 || !hk_is_mxfp4(query->dtype),
               "query has type uint8; expected e4m3, or query_scales with it for MXFP4");
    const int32_t width =
        is_mxfp4 ? HIPKV_INDEXER_DIM : hk_check_indexer_width(call, "query", query, 3);
    const hk_tensor checked =
        hk_check_tensor(call, "query", query, is_mxfp4 ? HK_TYPE(HIPKV_UINT8) : HK_E4M3_TYPES,
                        HK_SHAPE(HK_ANY, HK_ANY, hk_code_columns(query->dtype, width)));
    const int64_t rows = checked.shape[0], heads = checked.shape[1];
    hk_check_size(call, "the number of rows", rows, 0, HIPKV_MAX_INDEXER_ROWS);
    hk_check_size(call, "the number of heads", heads, 1, HIPKV_MAX_INDEXER_HEADS);
    hk_scores_params params = {.rows = hk_check_rows(call, rows, live_count),
                               .chunk = {.end_row = (int32_t)rows},
                               .query = checked.view,
                               .heads = (int32_t)heads};
    params.weights =
        hk_check_tensor(call, "weights", weights, HK_TYPE(HIPKV_FP32), HK_SHAPE(rows, heads)).view;
    params.query_scales =
        hk_check_tensor(call, "query_scales", query_scales, HK_TYPE(HIPKV_UINT8) | HK_OPTIONAL,
                        HK_SHAPE(rows, heads, HK_MXFP4_GROUPS))
            .view;
    params.visible = hk_check_visible_keys(call, keys, rows, most_keys, &params.key_scale_stride);
    params.has_scale_words = has_scale_words(&params.visible.keys, params.key_scale_stride);
    HK_REQUIRE(call, !is_mxfp4 || hk_is_mxfp4(params.visible.keys.dtype),
               "query_scales is set; expected MXFP4 keys with it");
    hk_check_dtype(call, "query", query->dtype, HK_SAME_TYPE(params.visible.keys.dtype));
    HK_REQUIRE(call, width == params.visible.keys.width,
               "query has a width of %d; expected that of the keys, %d", width,
               params.visible.keys.width);
    return params;
}

static int32_t units_a_row(const hk_scores_params *params) {
    return (int32_t)hk_ceil_div(params->heads, HK_SCORES_UNIT);
}

/* The rows that see the same keys. Where only the device knows, it is the mean over the table. */
static int64_t usual_run(const hk_scores_params *params) {
    const hk_visible_keys *visible = &params->visible;
    const int64_t rows = params->chunk.end_row - params->chunk.first_row;
    const int64_t mean =
        visible->requests.dtype
            ? hk_ceil_div(params->rows.count, hk_max(visible->table.num_requests, 1))
            : 1;
    return visible->is_paged ? hk_min(rows, hk_max(visible->ranges.rows_per_request.value, mean))
                             : rows;
}

/* The faster kernels load whole chunks, and slot 0 in place of a missing key. */
static bool has_usual_keys(const hk_visible_keys *visible) {
    return visible->keys.is_aligned && (!visible->is_paged || visible->table.num_pages > 0);
}

static hk_scores_variant *choose_variant(uint32_t target, const hk_scores_params *params,
                                         uint32_t flags) {
    const hk_traits traits = hk_traits_of(target);
    const hk_key_view *keys = &params->visible.keys;
    if (hk_is_mxfp4(keys->dtype))
        return traits.matrix == HK_MFMA_K32 ? &hk_scores_native_mxfp4
               : traits.features & HK_WGMMA ? &hk_scores_hopper_mxfp4
                                            : &hk_scores_decoded_mxfp4;
    if (flags & HIPKV_INDEXER_FP16_PRODUCTS || !has_usual_keys(&params->visible) ||
        keys->dtype != traits.native_fp8)
        return &hk_scores_fp16;
    if (traits.features & HK_WGMMA)
        return &hk_scores_hopper;
    if (target & HK_SCORES_SHORT_TARGETS &&
        usual_run(params) * units_a_row(params) <= hk_scores_fp8_short.units)
        return &hk_scores_fp8_short;
    return target & HK_SCORES_FP8_TARGETS ? &hk_scores_fp8 : &hk_scores_fp16;
}

/* A second block fills the stalls of the first, and keeps twice the keys on their way. */
static int blocks_a_unit(uint32_t target, const hk_scores_variant *variant) {
    const bool fits_twice =
        2 * variant->kernels->shared_bytes <= hk_traits_of(target).lds_kib * 1024;
    return target & variant->two_block_targets && fits_twice ? 2 : 1;
}

static bool has_narrow_strides(const hipkv_addressing *rows) {
    return (uint64_t)(rows->row_stride | rows->page_gap) <= UINT32_MAX;
}

static bool has_usual_mxfp4(uint32_t target, const hk_scores_params *params) {
    return has_usual_keys(&params->visible) &&
           (params->has_scale_words || !(target & HK_FLAT_MXFP4_TARGETS));
}

static bool is_usual(uint32_t target, const hk_scores_params *params) {
    const hk_visible_keys *visible = &params->visible;
    return params->scores.dtype == HIPKV_FP32 && params->scores.strides[1] == sizeof(float) &&
           visible->keys.width == HIPKV_INDEXER_DIM && has_narrow_strides(&visible->keys.rows) &&
           has_narrow_strides(&visible->keys.scale_rows) &&
           (!visible->is_paged || hk_is_dense_int32(&visible->table.pages)) &&
           (!hk_is_mxfp4(params->query.dtype) || has_usual_mxfp4(target, params));
}

const hk_scores_variant *hk_launch_scores(hk_call *call, hk_scores_params *params, uint32_t flags) {
    /* Batches differ in their work. With this many blocks for each compute unit, that evens out. */
    enum { ROUNDS = 8 };
    const hk_device *device = hk_current_device(call);
    const int32_t rows = params->chunk.end_row - params->chunk.first_row;
    if (!device || rows == 0)
        return NULL;
    hk_scores_variant *variant = choose_variant(device->target, params, flags);
    params->skips_folding = flags & HIPKV_INDEXER_FP16_PRODUCTS;
    const int32_t fitting = variant->units / units_a_row(params);
    const int32_t together = params->visible.ranges.rows_per_request.value;
    params->run_rows = hk_divisor_of(together < fitting ? fitting / together * together : fitting);
    params->reads_keys_once = usual_run(params) <= params->run_rows.value;

    const int64_t batches = hk_ceil_div(rows, HK_SCORES_BATCH);
    const int64_t steps = rows * hk_ceil_div(params->visible.ranges.columns, HK_SCORES_STEP);
    const int64_t resident = hk_max(
        hk_min((int64_t)device->compute_units * blocks_a_unit(device->target, variant), steps), 1);
    params->resident_blocks = (int32_t)resident;
    params->all_blocks = (int32_t)hk_max(
        hk_min(batches * resident, (int64_t)device->compute_units * ROUNDS), batches);
    params->blocks = hk_divisor_of(hk_blocks_a_batch(params, rows));
    hk_launch(call, &variant->kernels[!is_usual(device->target, params)], params->all_blocks,
              params);
    return variant;
}

hk_block_lists hk_check_scored_blocks(hk_call *call, const hk_scores_params *params,
                                      const hipkv_tensor *blocks, int64_t block_size) {
    const hk_table_view *table = &params->visible.table;
    HK_SUPPORT(call, !hk_is_given(blocks) || table->round.value == table->interleave,
               "keys.table is one rank's share; expected no blocks with it");
    return hk_check_block_lists(call, blocks, block_size, HK_OPTIONAL, params->rows.count);
}

void hk_launch_listed_scores(hk_call *call, hk_listed_scores_params params, uint32_t flags) {
    hk_scores_params *scoring = &params.scoring;
    const int64_t rows = scoring->chunk.end_row - scoring->chunk.first_row;
    const hk_device *device = rows ? hk_current_device(call) : NULL;
    if (!device)
        return;
    scoring->skips_folding = flags & HIPKV_INDEXER_FP16_PRODUCTS;
    scoring->width = hk_listed_columns(&params.lists);
    const int64_t steps = hk_max(hk_ceil_div(scoring->width, HK_SCORES_STEP), 1);
    /* Each block first stages its row's query, so rows are cut only until the device is full. */
    const hk_scores_variant *variant = choose_variant(device->target, scoring, flags);
    const int64_t blocks_each = device->target & variant->two_block_targets ? 2 : 1;
    const int64_t most_parts = hk_max(device->compute_units * blocks_each / rows, 1);
    const int64_t part_steps = hk_ceil_div(steps, most_parts);
    params.part_columns = (int32_t)part_steps * HK_SCORES_STEP;
    scoring->blocks = hk_divisor_of(hk_ceil_div(steps, part_steps));
    hk_launch(call, variant->listed, rows * scoring->blocks.value, &params);
}

hipkv_status hipkv_indexer_scores(const hipkv_indexer_scores_args *given,
                                  const hipkv_launch *launch) {
    hipkv_indexer_scores_args args;
    hk_call call =
        HK_BEGIN(args, given, HIPKV_INDEXER_FP16_PRODUCTS | HIPKV_INDEXER_FILL_REST, launch);
    const hk_tensor scores = hk_check_tensor(
        &call, "scores", &args.scores, HK_UNSCALED_TYPES | HK_OUTPUT, HK_SHAPE(HK_ANY, HK_ANY));
    const int64_t width = scores.shape[1];
    hk_check_size(&call, "the width of scores", width, 0, HIPKV_MAX_SCORES);
    const bool is_listed = hk_is_given(&args.blocks);
    hk_scores_params params =
        hk_check_scoring(&call, &args.query, &args.query_scales, &args.weights, args.keys,
                         args.live_count, is_listed ? HIPKV_MAX_SCORES : width);
    const hk_block_lists lists =
        hk_check_scored_blocks(&call, &params, &args.blocks, args.block_size);
    hk_check_range(&call, "the number of rows in scores", scores.shape[0], params.rows.count,
                   params.rows.count);
    params.scores = scores.view;
    params.chunk.row_bytes = scores.view.strides[0];
    params.width = (int32_t)width;
    const bool fills_rest = args.flags & HIPKV_INDEXER_FILL_REST;
    if (is_listed) {
        HK_REQUIRE(&call, width == hk_listed_columns(&lists),
                   "scores has a width of %d; expected %d, for the keys of a row's blocks",
                   params.width, hk_listed_columns(&lists));
        hk_launch_listed_scores(
            &call,
            (hk_listed_scores_params){.scoring = params, .lists = lists, .fills_rest = fills_rest},
            args.flags);
        return hk_end(&call);
    }
    hk_launch_scores(&call, &params, args.flags);
    if (fills_rest) {
        const int64_t blocks = hk_ceil_div(width, HK_FILL_COLUMNS);
        params.blocks = hk_divisor_of(blocks);
        hk_launch(&call, &hk_scores_fill_kernel, params.rows.count * blocks, &params);
    }
    return hk_end(&call);
}
